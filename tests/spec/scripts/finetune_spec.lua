-- scripts/finetune.lua, run as a user runs it: by the real program, from another folder.
local gk = require("gk")
local lfs = require("lfs")
local scratch = require("support.scratch")
local support = require("support")
local text = require("support.text")

local CHATML = { ["tokenizer_config.json"] = { chat_template = "<|im_start|>" } }
local EXPERTS = { model_type = "mixtral", num_local_experts = 4, num_key_value_heads = 2 }
local STORY = ("The keeper lit the lamp, and read his letters twice.\n"):rep(8)
local LINES = table.concat({
  '\u{FEFF}{"text": "a </s> b", "id": 1}',
  "",
  '{"prompt": "two and two", "completion": " four"}',
  '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "yes"}]}',
}, "\r\n")

local function number_after(label, out)
  return assert(tonumber(out:match(label .. " +([%d.]+)")), out)
end

-- The mean loss of LINES, with each document alone.
local function loss_of_lines(folder, left)
  local model, sum, count = gk.models.load(folder, { dtype = "f32" }), 0, 0
  local talk = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nyes"
  for _, document in ipairs({
    { text.ids("a </s> b"), text.END, 9 },
    { text.ids("two and two four"), text.END, 6 },
    { gk.tokenizer.load(folder):encode(talk, { special = true }), text.TURN_END, 4 },
  }) do
    local ids, last, scored = table.unpack(document)
    ids[#ids + 1] = last
    local layout = gk.layout.sink_window({ rows = #ids - 1, left = left, sinks = 1 })
    sum, count = sum + text.loss_sum(model, ids, #ids - scored + 1, layout), count + scored
  end
  return sum / count
end

support.on_each_device("finetune.lua", function(device)
  local path = scratch.folder_per_test()
  before_each(function()
    text.write_model(path("m"), { files = CHATML })
    scratch.write(path("story"), STORY)
    scratch.write(path("lines.JSONL"), LINES)
  end)

  local function run(words)
    return text.run("finetune", path(), device, words)
  end

  local function train(...)
    return text.output_of(run({ ... }))
  end

  local function assert_same_results(a, b)
    for _, name in ipairs({ "/model.safetensors", "/finetune.ckpt" }) do
      assert.is_true(scratch.read(path(a .. name)) == scratch.read(path(b .. name)), name)
    end
  end

  it(
    "trains adapters over quantised weights, and all weights only once they are widened",
    function()
      text.write_model(path("experts"), { files = CHATML, config = EXPERTS })
      local data = { "lines.JSONL", "--held-out-file=lines.JSONL", "--dtype=f32", "--lr=0.02" }
      local function words(source, ...)
        return table.move(data, 1, #data, 2 + select("#", ...), { source, ... })
      end
      local refusal = "quantised weights cannot be trained; add --lora RANK, or "
      text.assert_refused(refusal .. "leave out", run(words("experts", "--quantize=fp8")))
      local first =
        text.output_of(run(words("experts", "--quantize=fp8", "--lora=4", "--steps=5", "--out=a")))
      local log = text.output_of(run(words("experts", "--resume", "--steps=10", "--out=a")))
      assert.matches("of weights in f32 and fp8", log)
      local after = number_after("held%-out loss after", log)
      assert.is_true(after < number_after("held%-out loss before", first) - 0.1)
      assert.near(loss_of_lines(path("a"), 100), after, 1e-3)
      assert.equal("fp8", gk.models.load(path("a")).blocks[1].mlp.down:dtype())
      text.assert_refused(refusal .. "widen them", run(words("a", "--out=b")))
      text.output_of(run(words("a", "--quantize=none", "--steps=1", "--out=b")))
      assert.equal("f32", gk.models.load(path("b")).blocks[1].mlp.down:dtype())
    end
  )

  for name, flag in pairs({ ["in full"] = "--recompute", ["with LoRA"] = "--lora=4" }) do
    it("learns " .. name .. " from packed lines, and saves a model with its last loss", function()
      text.write_model(path("experts"), { files = CHATML, config = EXPERTS })
      for _, source in ipairs({ "m", "experts" }) do
        local before, out =
          scratch.read(path(source .. "/model.safetensors")), "new/it's " .. source
        local data = { source, "lines.JSONL", "--held-out-file=lines.JSONL", "--out", out, flag }
        local log = train(
          "--steps=12",
          "--lr=0.02",
          "--warmup=2",
          "--dtype=f32",
          "--pattern=sinks:4:1",
          "--evaluate-every=5",
          table.unpack(data)
        )
        assert.matches("19 tokens to learn in 1 rows of 128, and 19 held out", log)
        assert.matches("step +5/12 .* held out .*step +10/12 .*training loss", log)
        assert.matches("Saved the f32 model in new/.*with %-%-pattern sinks:4:1: ", log)
        local first, last = number_after("loss before", log), number_after("loss after", log)
        assert.near(loss_of_lines(path(source), 3), first, 1e-4)
        assert.near(first, gk.load(path(out .. "/finetune.ckpt")).losses[1]:item(), 1e-4)
        assert.near(loss_of_lines(path(out), 3), last, 1e-4)
        assert.is_true(last < first - 1)
        assert.is_true(before == scratch.read(path(source .. "/model.safetensors")))
      end
    end)
  end

  it("reads lines from a pipe, whatever ends them", function()
    scratch.write(path("old"), (LINES:gsub("\r\n", "\r")))
    local words = { "m", "/dev/fd/3", "--held-out=0", before = "cat old | 3<&0" }
    assert.matches("19 tokens to learn", text.output_of(run(words)))
  end)

  it("takes the same step however the rows are divided into batches", function()
    local function moments(out, ...)
      local flags = { "--context=26", "--held-out=0", "--steps=1", "--dtype=f32", ... }
      train("m", "lines.JSONL", "--out", out, table.unpack(flags))
      return (gk.load(path(out .. "/finetune.ckpt"), { only = "optimizer." }))
    end
    local whole, checked = moments("whole", "--batch=4"), 0
    for name, tensor in pairs(moments("parts", "--batch=1", "--accumulate=4", "--recompute")) do
      if name:find("momentum$") then
        assert.is_true((tensor - whole[name]):norm():item() < 1e-4 * tensor:norm():item(), name)
        checked = checked + 1
      end
    end
    assert.is_true(checked > 10)
  end)

  local KINDS = { { "--dtype=f32" }, { "--dtype=bf16" }, { "--dtype=bf16", "--lora=2" } }
  for _, kind in ipairs(KINDS) do
    it("resumes to the bits of an unbroken run, with " .. table.concat(kind, " "), function()
      local flags = { "--context=100", "--batch=2", "--lr=0.01", "--seed=5", table.unpack(kind) }
      local unbroken = train("m", "story", "--out=a", "--steps=7", table.unpack(flags))
      train("m", "story", "--out=b", "--steps=3", table.unpack(flags))
      local resumed = train("m", "story", "--out=b", "--resume", "--steps=7", "--recompute")
      assert.matches("resuming from step 3\n", resumed)
      assert.equal(number_after("loss after", unbroken), number_after("loss after", resumed))
      assert_same_results("a", "b")
    end)
  end

  it("saves at Ctrl-C, and loses nothing to a kill during a save", function()
    local words = { "m", "story", "--context=16", "--lr=0.001", "--steps=1000000", "--out=b" }
    local log, status = text.interrupt("finetune", path(), device, words, "^step")
    local step = assert(tonumber(log:match("interrupted; step (%d+) is saved in b/")), log)
    assert.same({ 130, { "finetune.ckpt" } }, { status, scratch.list(path("b")) })

    local saved, steps = scratch.read(path("b/finetune.ckpt")), "--steps=" .. step + 3
    local resume = { "m", "story", "--out=b", "--resume", steps, before = scratch.killed_after(8) }
    assert.equal(scratch.KILLED, run(resume).status)
    assert.is_true(saved == scratch.read(path("b/finetune.ckpt")))
    train(table.unpack(resume))
    train("m", "story", "--context=16", "--lr=0.001", steps, "--out=a", "--save-every=0")
    assert_same_results("a", "b")
    assert.same(scratch.list(path("a")), scratch.list(path("b")))
  end)

  it("saves at a Ctrl-C that has ended the reader of its output too", function()
    -- This reader closes the pipe first, and the signal comes long before the next report.
    local reader = "{ read -r id; grep -q '^held-out'; exec <&-; sleep 1; kill -INT $id; }"
    local form = "cd %s && sh -c 'echo $$; exec \"$@\"' sh %s m story %s 2>errors | %s"
    local flags = "--context=16 --steps=1000000 --report-every=1000000"
    os.execute(form:format(scratch.quote(path()), text.command("finetune", device), flags, reader))
    assert.matches("interrupted; step %d+ is saved", scratch.read(path("errors")))
    assert.same({ "finetune.ckpt" }, scratch.list(path("finetuned")))
  end)

  it("saves when that is due, however rarely it reports", function()
    local words = { "m", "story", "--steps=1000000", "--report-every=1000000", "--save-every=1" }
    words.before = "ulimit -t 60; " .. scratch.killed_after(8)
    assert.equal(scratch.KILLED, run(words).status)
  end)

  it("reads from the device only when it reports", function()
    local function reads(steps)
      local words = { "m", "story", "--context=16", "--report-every=50", "--steps=" .. steps }
      table.insert(words, "--out=" .. steps)
      words.before = "LUA_INIT="
        .. scratch.quote([[
        local try = pcall
        function pcall(...) -- the first holds the whole run
          pcall = try
          local run = table.pack(...)
          local profile, ok, problem = gk.profile(function() return try(table.unpack(run)) end)
          for _, row in ipairs(profile.ops) do print(row.name, row.device, row.calls) end
          return ok, problem
        end]])
      return number_after("\nread " .. device, (text.output_of(run(words)):gsub("\t", " ")))
    end
    assert.equal(reads(2), reads(9))
  end)

  it("notices what has changed since the checkpoint", function()
    local function refuses(message, source, data, ...)
      text.assert_refused(message, run({ source, data, "--resume", ... }))
    end
    refuses("there is no checkpoint finetuned/finetune.ckpt to resume", "m", "story")
    train("m", "story", "--steps=2", "--schedule=cosine", "--pattern=window")
    train("m", "story", "--resume", "--pattern=window:256", "--steps=2")
    refuses("--lr is 0.5, but the run has 2e-05", "m", "story", "--lr=0.5")
    refuses("--lora is 4, but the run has none", "m", "story", "--lora=4")
    refuses("the run's cosine schedule is for 2 steps, not 3", "m", "story", "--steps=3")
    scratch.write(path("other"), "the" .. STORY:sub(4))
    refuses("the data is not what the run began with", "m", "other")
    scratch.write(path("other"), STORY:sub(1, -2) .. "!")
    refuses("the held-out data is not what the run began with", "m", "other")
    text.write_model(path("n"), { seed = 2 })
    refuses("the source model is not what the run began with", "n", "story")

    local tensors, metadata = gk.load(path("finetuned/finetune.ckpt"))
    local function save_with(field, old, new)
      local usual = metadata[field]
      metadata[field] = usual:gsub(old, new)
      gk.save(path("finetuned/finetune.ckpt"), tensors, { metadata = metadata })
      metadata[field] = usual
    end
    save_with("settings", '"steps": ?%d+', '"steps": 3000000000') -- as from many epochs
    refuses("the run's cosine schedule is for 3000000000 steps, not 3", "m", "story", "--steps=3")
    save_with("settings", '"batch": ?%d+', '"batch": 0')
    refuses("finetune.ckpt has damaged settings: batch is 0", "m", "story")
    save_with("settings", '"warmup"', '"warmip"')
    refuses("finetune.ckpt has damaged settings: warm", "m", "story")
    save_with("step", "2", "1")
    refuses("finetune.ckpt is at step 1, but its losses have shape [2]", "m", "story")
    metadata.version = "2"
    gk.save(path("finetuned/finetune.ckpt"), tensors, { metadata = metadata })
    refuses('of version "2", and this script knows only version 1', "m", "story")
  end)

  it("stops at a loss that is not finite, and saves no model", function()
    local tensors, metadata = gk.load(path("m"))
    tensors["model.norm.weight"]:fill_(0 / 0)
    gk.save(path("m/model.safetensors"), tensors, { metadata = metadata })
    local result = run({ "m", "story" })
    assert.matches("the loss of step 1 is not finite", result.err)
    assert.same({ 1, {} }, { result.status, scratch.list(path("finetuned")) })
  end)
end)

describe("finetune.lua", function()
  local path = scratch.folder_per_test()
  before_each(function()
    text.write_model(path("m"))
    scratch.write(path("m/model.safetensors"), "damaged") -- each refusal comes before the weights
    scratch.write(path("story"), STORY)
  end)

  local function refuses(message, ...)
    text.assert_refused(message, text.run("finetune", path(), "cpu", { "m", ... }))
  end

  it("has help", function()
    local out = text.output_of(text.run("finetune", path(), "cpu", { "-h" }))
    assert.matches("^usage: .*%-%-lora.*window:N", out)
  end)

  it("replaces no model and no run", function()
    assert(lfs.link("m", path("link"), true) and lfs.mkdir(path("old")))
    refuses("--out is link/, the folder of the source model", "story", "--out=link/")
    refuses("the folder of the source model", "story", "--out=old/../m", "--resume")
    scratch.write(path("old/config.json"), "{}")
    refuses("old holds a model already", "story", "--out=old")
    gk.save(path("old/finetune.ckpt"), { x = gk.ones({ 1 }) })
    refuses("old holds a run already; add --resume", "story", "--out=old")
    refuses("is not a checkpoint of finetune.lua", "story", "--out=old", "--resume")
    refuses("cannot be made: story/out: Not a directory", "story", "--out=story/out")
  end)

  it("refuses wrong flags", function()
    refuses("it takes --steps or --epochs, but got both", "story", "--steps=1", "--epochs=1")
    refuses('--dtype must be one of f32, bf16, got "f16"', "story", "--dtype=f16")
    refuses("--lora-alpha is for adapters", "story", "--lora-alpha=2")
    refuses("--context is 1, which leaves no room after the start token", "story", "--context=1")
  end)

  it("names a wrong line", function()
    local answer = '{"role": "assistant", "content": "A"}'
    for line, message in pairs({
      ['{"text": "a",'] = "line 3: it is not valid JSON: unexpected end of data (column 14); each",
      ['{"text": 5}'] = "line 3: text must be a string, got 5",
      ['{"body": "%s"}'] = 'line 3: it must be an object with "text", "messages", or "prompt"',
      ["null"] = "line 3: it must be an object",
      ['{"prompt": "a"}'] = "line 3: completion must be a string, got none",
      ['{"messages": []}'] = "line 3: messages must be an array of messages, got []",
      ['{"messages": [{"role": "tool"}]}'] = "line 3: the role of message 1 must be system, user",
      ['{"messages": [{"role": "user"}]}'] = "line 3: the content of message 1 must be a string",
      ['{"messages": [{"role": "user", "content": ""}]}'] = "line 3: no message is the assistant's",
      ['{"messages": [' .. answer .. ', {"role": "system"}]}'] = "message 2 is the system's",
      ['{"messages": [' .. answer .. "]}"] = "line 3: m has no chat template",
    }) do
      scratch.write(path("data.txt"), '{"text": "a"}\n\n' .. line)
      refuses(message, "data.txt")
    end
    for _, name in ipairs({ "data.json", "data.jsonl", "data.txt" }) do
      scratch.write(path(name), '[\n  {"text": "a"}\n]')
      refuses(name .. " is one JSON array; write it as JSON Lines", name)
    end
    scratch.write(path("data.json"), '{"text": "a"}')
    refuses("leaves nothing to train on; try --held-out 0", "data.json")
    assert.is_nil(lfs.attributes(path("finetuned")))
  end)
end)
