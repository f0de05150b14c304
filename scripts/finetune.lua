-- Trains a model from a Hugging Face folder on your text, and saves a folder that transformers
-- loads. This file holds the settings and the checks. The data and the loop are in text/.
local gk = require("gk")

local here = arg[0]:match("^(.*)/") or "."
local Chat = dofile(here .. "/text/chat.lua")
local Folder = dofile(here .. "/text/folder.lua")
local batches = dofile(here .. "/text/batches.lua")
local checkpoint = dofile(here .. "/text/checkpoint.lua")
local command = dofile(here .. "/text/command.lua")
local console = dofile(here .. "/lib/console.lua")
local documents = dofile(here .. "/text/documents.lua")
local files = dofile(here .. "/text/files.lua")
local flags = dofile(here .. "/lib/flags.lua")
local patterns = dofile(here .. "/lib/patterns.lua")
local training = dofile(here .. "/text/training.lua")
local shell = dofile(here .. "/text/shell.lua")
local fail, say = console.fail, console.say

local USAGE = ([[
usage: gk [--device NAME] scripts/finetune.lua FOLDER TEXT_OR_JSONL [flags]

Trains the model in FOLDER on plain text, or on JSON Lines of these forms:
  {"text": ...}   {"prompt": ..., "completion": ...}   {"messages": [{"role": ..., "content": ...}]}

  --out FOLDER         for the checkpoint and the trained model (default finetuned)
  --resume             go on from the checkpoint there, exactly and with its settings
  --lora RANK          train adapters of this rank, not all the weights
  --lora-alpha X       their scale, times the rank (default: the rank)
  --epochs X           passes over the data (default 1)
  --steps N            train up to step N instead
  --context N          tokens in a row, into which documents are packed (default 1024)
  --batch N            rows at a time (default 8 on a GPU, 1 on a CPU)
  --accumulate N       batches in a step (default 1)
  --recompute          save memory by running each block again in the backward pass
  --pattern NAME       of attention, inside each document (default causal)
  --lr X               AdamW's learning rate (default 2e-5, or 2e-4 with --lora)
  --warmup N           steps in which it rises to that (default 10)
  --schedule NAME      after them: constant, linear or cosine (default constant)
  --weight-decay X     (default 0)
  --seed N             for the order of the data, and the adapters (default 0)
  --dtype TYPE         f32, or bf16 with f32 masters (default bf16 on a GPU, f32 on a CPU)
%s
  --format NAME        the turn marks of messages (default: those of the folder's chat template):
                       %s
  --held-out SHARE     of the data, which is only evaluated on (default 0.05)
  --held-out-file FILE evaluate on this file instead
  --evaluate-every N   steps between held-out losses (default: at the start and the end)
  --report-every N     steps between lines of progress (default 10)
  --save-every SECONDS between checkpoints (default 600). Ctrl-C and the last step save too
  -h, --help           print this

%s]]):format(command.QUANTIZE_HELP, table.concat(Chat.FORMATS, ", "), patterns.HELP)

-- These change the result, so a checkpoint holds them.
---@type table<string, flags.Flag>
local SETTINGS = {
  lora = flags.integer(1, 4096),
  ["lora-alpha"] = flags.number(1e-6, 1e6),
  steps = command.count,
  context = command.count,
  batch = flags.integer(1, 65536),
  accumulate = flags.integer(1, 65536),
  pattern = patterns.flag,
  lr = flags.number(0, 1000),
  warmup = flags.integer(0, command.MOST),
  schedule = flags.choice({ "constant", "linear", "cosine" }),
  ["weight-decay"] = flags.number(0, 1000),
  seed = command.seed,
  dtype = flags.choice({ "f32", "bf16" }),
  quantize = command.quantize,
  ["quantize-targets"] = flags.text,
  ["fp8-activations"] = flags.switch,
  format = flags.choice(Chat.FORMATS),
  ["held-out"] = flags.number(0, 0.9),
}

---@type table<string, flags.Flag>
local FLAGS = setmetatable({
  out = flags.text,
  resume = flags.switch,
  epochs = flags.number(1e-6, 1e6),
  recompute = flags.switch,
  ["held-out-file"] = flags.text,
  ["evaluate-every"] = command.count,
  ["report-every"] = flags.integer(1, 1000000),
  ["save-every"] = flags.integer(0, command.MOST),
}, { __index = SETTINGS })

-- ---- Settings ----

local function check_flags(given)
  for _, pair in ipairs({ { "steps", "epochs" }, { "held-out", "held-out-file" } }) do
    if given[pair[1]] and given[pair[2]] then
      fail("it takes --%s or --%s, but got both", pair[1], pair[2])
    end
  end
  if given["lora-alpha"] and not (given.lora or given.resume) then
    fail("--lora-alpha is for adapters; add --lora RANK")
  elseif given.out == "" then
    fail("--out needs a value")
  end
end

---@param folder text.Folder
---@return table<string, any>
local function new_settings(given, folder)
  local settings = {
    ["lora-alpha"] = given.lora,
    context = folder:context(given.context, 1024),
    batch = gk.device() == "cpu" and 1 or 8,
    accumulate = 1,
    pattern = "causal",
    lr = given.lora and 2e-4 or 2e-5,
    warmup = 10,
    schedule = "constant",
    ["weight-decay"] = 0,
    seed = 0,
    dtype = command.default_dtype(),
    ["held-out"] = 0.05,
    date = os.date("%Y-%m-%d"), -- which some system prompts tell
  }
  for name in pairs(SETTINGS) do
    settings[name] = given[name] or settings[name]
  end
  return settings
end

---Whether a flag, or the clock, could have given this value.
local function is_valid_setting(name, value)
  local flag = FLAGS[name] or flags.text
  if name == "date" then
    return type(value) == "string" and value:find("^%d%d%d%d%-%d%d%-%d%d$") ~= nil
  elseif name == "steps" then -- --epochs can give more than --steps takes
    return math.type(value) == "integer" and value > 0
  elseif flag.is_switch then
    return value == true
  end
  local read = flag.read(tostring(value))
  return read ~= nil and type(read) == type(value)
end

---@param saved table<string, any> the checkpoint's settings
---@param folder text.Folder
local function check_undamaged(path, saved, folder)
  for _, names in ipairs({ saved, new_settings({ lora = saved.lora, steps = 1 }, folder) }) do
    for name in pairs(names) do
      if not is_valid_setting(name, saved[name]) then
        fail("%s has damaged settings: %s is %s", path, name, saved[name] or "missing")
      end
    end
  end
end

---@param saved table<string, any> the checkpoint's settings
local function check_unchanged(given, saved)
  for name in pairs(SETTINGS) do
    if given[name] and given[name] ~= saved[name] and name ~= "steps" then
      local form = "--%s is %s, but the run has %s; leave it out, or start a run with another --out"
      fail(form, name, given[name], saved[name] or "none")
    end
  end
end

---Quantised weights are frozen, so training all the rest would train little but the norms.
---@param folder text.Folder
local function check_trainable(settings, folder)
  local is_quantized = (settings.quantize or folder.is_quantized) and settings.quantize ~= "none"
  if is_quantized and not settings.lora then
    local remedy = folder.is_quantized and "widen them with --quantize none"
      or "leave out --quantize"
    fail("quantised weights cannot be trained; add --lora RANK, or %s", remedy)
  end
end

---A run whose rate does not depend on its length may get another.
local function choose_steps(given, settings, saved, rows)
  local passes = given.epochs or not (given.steps or saved) and 1
  local steps = passes and math.ceil(passes * rows / (settings.batch * settings.accumulate))
    or given.steps
    or settings.steps
  if saved and steps ~= settings.steps and settings.schedule ~= "constant" then
    fail("the run's %s schedule is for %d steps, not %d", settings.schedule, settings.steps, steps)
  elseif saved and steps < saved.step then
    fail("the run is at step %d already, so it cannot end at step %d", saved.step, steps)
  end
  settings.steps = steps
end

-- ---- The output ----

---No model and no run is replaced, but for the run that is resumed.
local function check_out(out, source, path, resumes)
  if shell.are_same(out, source) then
    fail("--out is %s, the folder of the source model; name another", out)
  elseif resumes and not files.exists(path) then
    fail("there is no checkpoint %s to resume; --out names another folder", path)
  elseif not resumes and files.exists(path) then
    fail("%s holds a run already; add --resume, or name another folder with --out", out)
  end
  for _, name in ipairs({ "config.json", "model.safetensors", "model.safetensors.index.json" }) do
    if not resumes and files.exists(out .. "/" .. name) then
      fail("%s holds a model already, with %s; name another folder with --out", out, name)
    end
  end
end

-- ---- The data ----

---@param folder text.Folder
---@return {train: text.Row[], held_out: text.Row[], about: string, identity: table}
local function read_data(path, folder, settings)
  local chat
  local function get_chat()
    local year, month, day = settings.date:match("(%d+)-(%d+)-(%d+)")
    local time = os.time({ year = year, month = month, day = day })
    chat = chat or Chat.new(folder, { format = settings.format, time = time })
    return chat
  end
  local train, is_plain = documents.read(path, folder, get_chat)
  local held_out, share, context = {}, settings["held-out"], settings.context
  if settings["held-out-file"] then
    held_out = documents.read(settings["held-out-file"], folder, get_chat)
  elseif share > 0 and is_plain then
    train, held_out = documents.split_text(train[1], share, folder.start)
  elseif share > 0 then
    train, held_out = documents.split_list(train, share)
  end
  local pieces, long = batches.cut(train, context, folder.start)
  local held_pieces = batches.cut(held_out, context, folder.start)
  if #pieces == 0 then
    fail("%s leaves nothing to train on%s", path, held_out[1] and "; try --held-out 0" or "")
  end
  local rows = batches.pack(pieces, context)
  local about = ("%d tokens to learn in %d rows of %d, and %d held out"):format(
    batches.total(pieces, "count"),
    #rows,
    context,
    batches.total(held_pieces, "count")
  )
  if long > 0 and not is_plain then
    about = ("%s; %d of %d documents are longer, and were cut"):format(about, long, #train)
  end
  return {
    train = rows,
    held_out = batches.pack(held_pieces, context),
    about = about,
    identity = { data = documents.hash(train), ["held-out data"] = documents.hash(held_out) },
  }
end

local function check_identity(identity, saved)
  for _, name in ipairs({ "data", "held-out data", "source model" }) do
    if saved and identity[name] and identity[name] ~= saved.identity[name] then
      fail("the %s is not what the run began with; start a run with another --out", name)
    end
  end
end

-- ---- The run ----

local function count_of(parameters)
  local count = 0
  for _, parameter in ipairs(parameters) do
    count = count + parameter.value:numel()
  end
  return count
end

local function say_held_out(run, rows, when)
  if rows[1] then
    local loss = training.evaluate(run, rows)
    say("held-out loss %s  %.4f (perplexity %.3f)", when, loss, math.exp(loss))
  end
end

local function main(given, source, data_path)
  check_flags(given)
  local folder, out = Folder.open(source), given.out or "finetuned"
  local path = out .. "/" .. checkpoint.NAME
  check_out(out, source, path, given.resume)
  local saved = given.resume and checkpoint.describe(path)
  local settings = saved and saved.settings or new_settings(given, folder)
  if saved then
    check_undamaged(path, settings, folder)
  end
  check_unchanged(given, settings)
  check_trainable(settings, folder)
  settings["held-out-file"] = given["held-out-file"] or settings["held-out-file"]
  local data = read_data(data_path, folder, settings)
  check_identity(data.identity, saved)
  choose_steps(given, settings, saved, #data.train)
  shell.make_folder("--out", out)
  gk.save(path, {}, { dry_run = true }) -- before the wait for the weights

  local model, weights = folder:load(command.model_options(settings))
  data.identity["source model"] = gk.scope(checkpoint.fingerprint, model)
  check_identity(data.identity, saved)
  local optimizer, lora = training.prepare(model, settings, given.recompute)
  ---@type text.Run
  local run = {
    model = model,
    optimizer = optimizer,
    settings = settings,
    identity = data.identity,
    step = 0,
    losses = {},
  }
  if saved then
    gk.scope(checkpoint.resume, path, run)
  end
  gk.scope(checkpoint.check, path, run)
  model:save(out, { dry_run = true })

  local info, shown = gk.info(), console.printable(out)
  say("device      %s (%s), %s", info.device, info.model, settings.dtype)
  local trained, all = count_of(model:parameters()), count_of(model:parameters({ all = true }))
  say("model       %d parameters, of which %d are trained; %s", all, trained, weights)
  say("data        %s", data.about)
  local sight = patterns.about(patterns.parse(settings.pattern), "tokens")
  say("pattern     %s: in its document, a token sees %s", settings.pattern, sight)
  say("output      %s: %s\n", shown, saved and "resuming from step " .. run.step or "a new run")
  if not saved then
    say_held_out(run, data.held_out, "before")
  end
  if run.step < settings.steps then
    training.train(run, data, path, {
      report = given["report-every"] or 10,
      evaluate = given["evaluate-every"],
      save = given["save-every"] or 600,
    })
  end
  if run.step < settings.steps then
    local message = "interrupted; step %d is saved in %s, and --resume goes on from it"
    console.quit("finetune", message:format(run.step, path), command.INTERRUPTED)
  end

  if lora then
    lora:merge() -- first, so that the loss is that of the weights as they are saved
  end
  model:save(out)
  say_held_out(run, data.held_out, "after ")
  local labels = { title = "training loss", x_label = "steps", y_label = "nats per token" }
  say("\n%s\n", gk.plot(run.losses, labels))
  say("Saved the %s model in %s. Only --resume needs %s.", settings.dtype, shown, checkpoint.NAME)
  if settings.pattern ~= "causal" then
    say("Generate and evaluate with --pattern %s: the model does not record it.", settings.pattern)
  end
end

local words = { "FOLDER", "TEXT_OR_JSONL" }
command.main({ name = "finetune", usage = USAGE, flags = FLAGS, words = words, run = main })
