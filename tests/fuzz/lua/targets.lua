-- The targets of run.lua. Each takes a scratch folder, and gives `samples`, which are valid inputs,
-- and `read`, which takes an input and the number of the sample that it was made from. If that
-- accepts the input, it also uses the result.
local gk = require("gk")
local is_unclear = require("misuse.is_unclear")
local models = require("support.models")
local script = require("fuzz.lua.script")
local tokenizers = require("support.tokenizer")

local targets = {}

local function write(path, bytes)
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(bytes))
  return path
end

local function read(path)
  local file <close> = assert(io.open(path, "rb"))
  return file:read("a")
end

-- ---- Models ----

local function write_model(path, name, fields, options)
  gk.seed(1)
  gk.models.new(models.config(name, fields), options):save(path)
end

local function use_model(model, folder)
  local _, ctx = model:forward({ { 0, 1, 0 } }, { labels = { { 1, 0, 1 } } })
  model:backward(ctx, 1)
  model:generate({ { 0, 1 } }, { max_tokens = 2, seed = 1 })
  model:save(folder .. "/out", { dry_run = true })
end

local ORIGINAL = "original_max_position_embeddings"

-- Fields that the tiny models leave out. Each table goes to one architecture, in order.
-- stylua: ignore
local MORE_FIELDS = {
  { rope_scaling = { type = "yarn", factor = 4, mscale = 1, mscale_all_dim = 1, [ORIGINAL] = 64 },
    n_shared_experts = 1, routed_scaling_factor = 2, rope_interleave = true, moe_layer_freq = 1 },
  { partial_rotary_factor = 0.5, use_qk_norm = true, norm_topk_prob = true, num_mtp_layers = 1 },
  { layer_types = { "sliding_attention", "full_attention" }, swiglu_limit = 7, swiglu_alpha = 1.7,
    rope_parameters = { rope_type = "yarn", factor = 2, beta_fast = 32, beta_slow = 1,
      truncate = false, attention_factor = 1.1, rope_theta = 100, [ORIGINAL] = 64 } },
  { rope_scaling = { rope_type = "linear", factor = 2 }, eos_token_id = { 2 }, pad_token_id = 0 },
  { rope_scaling = { rope_type = "llama3", factor = 8, low_freq_factor = 1, high_freq_factor = 4,
    [ORIGINAL] = 64 }, mlp_bias = true, tie_word_embeddings = true, hidden_act = "silu" },
  { sliding_window = 2, router_jitter_noise = 0.1, rms_norm_eps = 1e-5, torch_dtype = "float32" },
  { clip_qkv = 2, rope_theta = 100, attention_dropout = 0, [ORIGINAL] = 64 },
  { use_sliding_window = true, sliding_window = 2, max_window_layers = 1, is_causal = true },
  { mlp_only_layers = { 0 }, decoder_sparse_step = 1, quantization_config = {
    quant_method = "fp8", fmt = "e4m3", weight_block_size = { 128, 128 } } },
}

function targets.config(folder)
  local samples = {}
  for i, name in ipairs(models.ARCHITECTURES) do
    samples[i] = models.config(name, MORE_FIELDS[i])
    gk.scope(write_model, folder .. "/" .. i, name, MORE_FIELDS[i])
  end
  local function load(config, number)
    write(("%s/%d/config.json"):format(folder, number), gk.json.encode(config))
    local is_loaded, model = pcall(gk.models.load, folder .. "/" .. number)
    if not is_loaded and not model:find("must have shape") then
      error(model, 0)
    end
    use_model(is_loaded and model or gk.models.new(config), folder)
  end
  return { samples = samples, read = load }
end

local BYTES = { F64 = 8, I64 = 8, F32 = 4, I32 = 4, F16 = 2, BF16 = 2 }

-- The offsets follow from the shapes and dtypes, so that the file's own checks are passed.
local function write_safetensors(path, entries)
  local header, size = {}, 0
  for name, entry in pairs(entries) do
    local has_shape = type(entry) == "table" and type(entry.shape) == "table"
    local bytes = has_shape and (BYTES[entry.dtype] or 1) or 0
    for _, length in ipairs(has_shape and entry.shape or {}) do
      bytes = math.min(bytes * math.max(math.type(length) == "integer" and length or 0, 0), 1 << 16)
    end
    if has_shape and bytes >= 0 then
      local offsets = { size, size + bytes }
      header[name] = { dtype = entry.dtype, shape = entry.shape, data_offsets = offsets }
      size = size + bytes
    end
  end
  write(path, ("<s8"):pack(gk.json.encode(header)) .. ("\x38"):rep(size))
end

function targets.weights(folder)
  local samples, sizes = {}, { hidden_size = 32, intermediate_size = 32, num_hidden_layers = 1 }
  local kinds = { "gpt_oss mxfp4", "gpt_oss", "qwen3_moe fp8", "granitemoe fp8", "mixtral mxfp4" }
  for i, kind in ipairs(kinds) do
    local options = { quantize = kind:match(" (.*)") }
    gk.scope(write_model, folder .. "/" .. i, kind:match("%S+"), sizes, options)
    samples[i] = gk.json.decode((("<s8"):unpack(read(folder .. "/" .. i .. "/model.safetensors"))))
    samples[i].__metadata__ = nil
    for _, entry in pairs(samples[i]) do
      entry.data_offsets = nil
    end
  end
  local function load(entries, number)
    local path = folder .. "/" .. number
    write_safetensors(path .. "/model.safetensors", entries)
    local has_experts, problem = pcall(gk.nn.MoE.load, path, "model.layers.0")
    assert(has_experts or not is_unclear(problem), problem)
    gk.models.load(path, { quantize = false })
    use_model(gk.models.load(path), folder)
  end
  return { samples = samples, read = load }
end

function targets.state()
  local function new_run()
    local nn, layout = gk.nn, gk.layout.causal({ rows = 32, block = 16 })
    local last = nn.Linear(32, 4)
    last:quantize("fp8")
    local adapted = nn.LoRA(nn.Linear(32, 32), { rank = 2 })
    local model = nn.Sequential(nn.SparseLinear(layout), adapted, last)
    return model, gk.optim.AdamW(model:parameters(), { clip = 1 })
  end
  local function step(model, optimizer)
    local y, ctx = model:forward(gk.ones({ 2, 32 }))
    model:backward(ctx, y)
    optimizer:step()
  end
  local model, optimizer = new_run()
  step(model, optimizer)
  local function load(states)
    local other, its_optimizer = new_run()
    other:load_state(states[1], { assign = states.assign })
    its_optimizer:load_state(states[2])
    step(other, its_optimizer)
  end
  local plain, assigned = { model:state(), optimizer:state() }, { model:state(), optimizer:state() }
  assigned.assign = false
  return { samples = { plain, assigned }, read = load }
end

-- ---- The scripts for text ----

local MARKS = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>"
  .. " <|start|> <|channel|> <|message|> <|end|> <|return|> <think> </think>"

local function write_text_model(folder)
  local path, special = folder .. "/model", {}
  for mark in MARKS:gmatch("%S+") do
    special[#special + 1] = mark
  end
  local fields = { vocab_size = 272, num_hidden_layers = 1, max_position_embeddings = 512 }
  gk.scope(write_model, path, "llama", fields)
  tokenizers.write(path, { special = special })
  gk.json.save(path .. "/tokenizer_config.json", { chat_template = "<|im_start|></think>" })
  return path, write(folder .. "/story", ("The keeper lit the lamp.\n"):rep(4))
end

local function finetune(folder, ...)
  for _, name in ipairs({ "finetune.ckpt", "config.json", "model.safetensors" }) do
    os.remove(folder .. "/out/" .. name)
  end
  return script("finetune", { folder .. "/model", "--out", folder .. "/out", ... })
end

function targets.chat(folder)
  local model, samples = write_text_model(folder), {}
  for i, template in ipairs({
    "<|im_start|>system\nBe brief.<|im_end|> enable_thinking assistant\n<think>\n</think>",
    "bos_token <|start_header_id|> Cutting Knowledge Date strftime_now",
    "' [INST] ' + ' ' + message + ' [/INST]'",
    "<<SYS>>",
    "<|user|>\n' + message['content'] + eos_token",
    { { name = "tools", template = "" }, { name = "default", template = "<|channel|>" } },
  }) do
    local settings = { chat_template = template, add_bos_token = true, bos_token = "<s>" }
    settings.eos_token = { content = "</s>" }
    local generation = { do_sample = true, temperature = 0.7, top_k = 5, top_p = 0.9 }
    generation.eos_token_id = { 257, 259 }
    samples[i] = { tokenizer_config = settings, generation_config = generation }
  end
  local function chat(files)
    for _, name in ipairs({ "tokenizer_config", "generation_config" }) do
      write(("%s/%s.json"):format(model, name), gk.json.encode(files[name] or {}))
    end
    script("generate", { model, "--chat", "Hello", "--max-tokens=2", "--seed=1" })
  end
  return { samples = samples, read = chat }
end

function targets.lines(folder)
  write_text_model(folder)
  local messages = {
    { role = "system", content = "Be brief." },
    { role = "user", content = "é<|im_end|>?" },
    { role = "assistant", content = "<think>Hm</think>\nNo" },
    { role = "user", content = "Why?" },
    { role = "assistant", content = "So.", thinking = "Hm", tool_calls = gk.json.array({}) },
  }
  local samples =
    { { text = "a é b" }, { prompt = "Q", completion = " A" }, { messages = messages } }
  local function train(record)
    local path = write(folder .. "/data.jsonl", gk.json.encode(record))
    finetune(folder, path, "--steps=1", "--held-out=0")
  end
  return { samples = samples, read = train }
end

function targets.checkpoint(folder)
  local model, story = write_text_model(folder)
  local path, samples = folder .. "/out/finetune.ckpt", {}
  for i, flag in ipairs({ "--dtype=bf16", "--lora=2" }) do
    gk.scope(finetune, folder, story, "--steps=1", "--context=16", flag)
    local tensors, metadata = gk.load(path)
    samples[i] = { tensors = tensors, step = metadata.step }
    samples[i].settings = gk.json.decode(metadata.settings)
    samples[i].identity = gk.json.decode(metadata.identity)
  end
  local function resume(saved)
    local metadata = { program = "finetune", version = "1", step = saved.step }
    metadata.settings = gk.json.encode(saved.settings or {})
    metadata.identity = gk.json.encode(saved.identity or {})
    gk.save(path, saved.tensors, { metadata = metadata })
    script("finetune", { model, story, "--out", folder .. "/out", "--resume", "--steps=2" })
  end
  return { samples = samples, read = resume }
end

-- ---- The scripts for hashing ----

-- stylua: ignore
local TABLES = {
  "x,y,label\n" .. ("1,2.5,a\n3,-4,b\n"):rep(5),
  "id;size;cost;tags\r\n" .. ("7;0,5;1.200 €;a|b\r\n8;1,5;3 €;c\r\n"):rep(5),
  ("1\t2\t0\n3\t4\t1\n"):rep(5),
}

local function learn(folder, text, ...)
  local path, out = write(folder .. "/table.csv", text), folder .. "/codes.npy"
  script("learn_hash", { path, "--steps=0", "--bits=4", "--out", out, ... })
  return folder .. "/codes.index.safetensors", path
end

function targets.table(folder)
  local function learn_and_search(text, number)
    local index, path = learn(folder, text)
    script("search_hash", { index, path })
    script("search_hash", { index, write(path, TABLES[number]) })
  end
  return { samples = TABLES, read = learn_and_search }
end

function targets.hash_index(folder)
  local index = gk.scope(learn, folder, TABLES[1])
  local function search(parts)
    gk.save(index, parts[1], { metadata = parts[2] })
    script("search_hash", { index })
  end
  return { samples = { { gk.load(index) } }, read = search }
end

-- ---- Command lines ----

-- Flags that name a file, or ask for more work, come after the fuzzed ones and so override them.
function targets.flags(folder)
  local model, story = write_text_model(folder)
  local index = gk.scope(learn, folder, TABLES[1])
  local shared = " dtype=f32 quantize=fp8 quantize-targets=blocks,head pattern="
  local samples = {}
  for i, line in ipairs({
    "temperature=0.5 top-k=3 top-p=0.9 seed=1 system=Hi format=chatml" .. shared .. "window:2",
    "context=16 tokens=40 batch=2" .. shared .. "strided:3,chunks:4,sinks:4:1",
    "lora=2 lora-alpha=3 context=16 lr=0.1 warmup=1 schedule=cosine weight-decay=0.1 held-out=0.2"
      .. (" evaluate-every=1 report-every=1%ssinks:4:1"):format(shared),
    "bits=8 seed=1 held-out=0.3 labels=label features=x,2 delimiter=, header=true decimal=. skip=0",
    "count=3",
  }) do
    samples[i] = {}
    for name, value in line:gmatch("([^ =]+)=(%S+)") do
      samples[i][name] = value
    end
  end
  local function run(flags, number)
    local words = {}
    for name, value in pairs(flags) do
      local text = type(value) == "string" and value or gk.json.encode(value)
      words[#words + 1] = ("--%s=%s"):format(name, (text:gsub("\0", "")))
    end
    table.sort(words)
    local function with(...)
      return table.move({ ... }, 1, select("#", ...), #words + 1, words)
    end
    if number == 1 then
      script("generate", with(model, "--chat", "Hello", "--max-tokens=2"))
    elseif number == 2 then
      script("evaluate", with(model, story))
    elseif number == 3 then
      finetune(folder, table.unpack(with(story, "--steps=1", "--batch=1")))
    elseif number == 4 then
      learn(folder, TABLES[1], table.unpack(words))
    else
      script("search_hash", with(index))
    end
  end
  return { samples = samples, read = run }
end

-- ---- The example service, which is in C, and is built with the tests ----

local SERVICE = arg[-1]:gsub("gk$", "tests/host_service")

local function service(folder)
  local model = write_text_model(folder)
  local code = 'local M = require("service") M.max_tokens = 2 return M'
  local script_path = write(folder .. "/main.lua", code)
  local form = "LUA_PATH='scripts/hosts/?.lua' GK_DEVICE=cpu timeout 60 '%s' '%s' '%s' <'%s' 2>&1"
  local function serve(lines)
    local input = write(folder .. "/input", lines .. "\ngenerate last.one Hello\n")
    local pipe = assert(io.popen(form:format(SERVICE, script_path, model, input)))
    local out = pipe:read("a")
    local rest = out:gsub("%l+ [%w_.-]+[^%c]*\n", "")
    assert(pipe:close() and rest == "" and utf8.len(out) and out:find("\ndone last.one\n"))
    local complaint = out:match("\nrefused [^\n]*") or out:match("\nerror [^\n]*")
    assert(not complaint, complaint)
  end
  local samples = { "generate a Hello\ngenerate b-2 é <s>\r\nreload\n\n generate c\tx y" }
  return { samples = samples, read = serve }
end
targets.service = io.open(SERVICE) and service or nil

return targets
