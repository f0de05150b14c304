-- Files of format version 1, which every later gk must read. Never write them anew: a new version
-- gets files of its own.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")
local text = require("support.text")
local tokenizers = require("support.tokenizer")

local FOLDER = "tests/fixtures/"
local SPARSE = FOLDER .. "sparse_v1.safetensors"
local CHECKPOINT = FOLDER .. "train_lm_v1.safetensors"

local function assert_same_bytes(fixture, path)
  assert.is_true(scratch.read(fixture) == scratch.read(path), fixture)
end

-- value(entry, row, col) for each element, with positions that count from 0.
local function tabulate(batch, rows, cols, value)
  local all = {}
  for at = 0, batch * rows * cols - 1 do
    all[at + 1] = value(math.floor(at / (rows * cols)), math.floor(at / cols) % rows, at % cols)
  end
  return all
end

support.on_each_device("the sparse file of version 1", function()
  local path = scratch.folder_per_test()

  it("has its sparse tensor, with full, partial and edge blocks", function()
    local w = gk.load(SPARSE).w
    local dense = w:to_dense({ fill = -1 })
    assert.same({ "f32", { 2, 8, 6 }, 4 }, { dense:dtype(), dense:shape(), w:layout():block() })
    local want = tabulate(2, 8, 6, function(entry, row, col)
      local in_second = row >= 4 and col < 4 or row == 1 and col == 5
      local present = entry == 0 and col <= row or entry == 1 and in_second
      return present and 100 * entry + 10 * row + col + 0.5 or -1
    end)
    assert.same(want, support.numbers(dense))
  end)

  it("has its layout, whose blocks share masks, and its metadata", function()
    local values, metadata = gk.load(SPARSE)
    assert.same({ about = "format version 1" }, metadata)
    local mask = values.mask:to_mask()
    assert.same({ { 1, 5, 5 }, 2 }, { mask:shape(), values.mask:block() })
    local want = tabulate(1, 5, 5, function(_, row, col)
      return col == row or col == row - 1
    end)
    assert.same(want, support.numbers(mask))
  end)

  it("is what gk still writes", function()
    local values, metadata = gk.load(SPARSE)
    gk.save(path("again"), values, { metadata = metadata })
    assert_same_bytes(SPARSE, path("again"))
  end)
end)

support.on_each_device("the quantised tensors of version 1", function()
  local FILE = FOLDER .. "quantized_v1.safetensors"
  local path = scratch.folder_per_test()

  local function e4m3(code)
    return code < 8 and code / 512 or (8 + code % 8) * 2 ^ (math.floor(code / 8) - 10)
  end

  local function e2m1(code)
    return ({ 0, 0.5, 1, 1.5, 2, 3, 4, 6 })[code % 8 + 1] * (code < 8 and 1 or -1)
  end

  -- The codes and the scales count upwards, in the order of the file.
  it("have their formats and values, with edge blocks", function()
    local values = gk.load(FILE, { quantized = true })
    local function check(q, format, shape, want)
      assert.same({ format, shape }, { q:dtype(), q:shape() })
      assert.same(want, support.numbers(gk.dequantize(q)))
    end
    local blocks = tabulate(2, 3, 130, function(entry, row, col)
      return e4m3((390 * entry + 130 * row + col) % 127) * (2 * entry + (col < 128 and 1 or 2))
    end)
    local rows = tabulate(1, 3, 130, function(_, row, col)
      return e4m3((130 * row + col) % 127) * (2 * row + (col < 128 and 1 or 2))
    end)
    local nibbles = tabulate(2, 4, 64, function(entry, row, col)
      local byte = 128 * entry + 32 * row + math.floor(col / 2)
      local high = math.floor(byte / 16)
      return e2m1(col % 2 == 0 and byte % 16 or high) * 2 ^ (high - 7)
    end)
    check(values.blocks, "fp8", { 2, 3, 130 }, blocks)
    check(values.rows, "fp8_rows", { 3, 130 }, rows)
    check(values.nibbles, "mxfp4", { 2, 4, 64 }, nibbles)
  end)

  it("are what gk still writes", function()
    gk.save(path("again"), (gk.load(FILE, { quantized = true })))
    assert_same_bytes(FILE, path("again"))
  end)
end)

describe("the npz files of version 1", function()
  local PLAIN, COMPRESSED = FOLDER .. "arrays_v1.npz", FOLDER .. "arrays_compressed_v1.npz"
  local path = scratch.folder_per_test()

  it("have their arrays", function()
    local halves = support.array(40, function(i)
      return (i - 1) % 2
    end)
    for _, file in ipairs({ PLAIN, COMPRESSED }) do
      local got = {}
      for name, t in pairs((gk.load(file))) do
        got[name] = { t:dtype(), t:totable() }
      end
      local counts = { "i64", { { 0, 1, 2 }, { 3, 4, 5 } } }
      assert.same({ counts = counts, ["a/half"] = { "f16", halves }, scalar = { "f32", 2.5 } }, got)
    end
  end)

  -- Compressed bytes may differ from one zlib to another.
  it("are what gk still writes, if it does not compress", function()
    gk.save(path("again.npz"), (gk.load(COMPRESSED)))
    assert_same_bytes(PLAIN, path("again.npz"))
  end)
end)

-- The logits are the first four that transformers gives for the last of IDS.
support.on_each_device("the model folders of version 1", function()
  local IDS = { { 1, 5, 2, 7, 0, 3 } }
  local path = scratch.folder_per_test()

  for name, logits in pairs({
    llama_v1 = { -0.8115687, -0.7403027, -0.0154019, 1.4506363 },
    qwen3_moe_fp8_v1 = { -0.4781639, -1.3699328, -1.7712598, -1.5774541 },
    gpt_oss_mxfp4_v1 = { 3.2290897, -3.1604142, 3.5264287, -1.9970807 },
  }) do
    it(name .. " gives its logits, and is what gk still writes", function()
      local model = gk.models.load(FOLDER .. name, { dtype = "f32" })
      local last = model(gk.tensor(IDS, { dtype = "i32" }))[1][6]
      support.close(last:narrow(1, 1, 4), logits, 1e-4)

      gk.models.load(FOLDER .. name, { dtype = "bf16" }):save(path("again"))
      assert.same(scratch.list(FOLDER .. name), scratch.list(path("again")))
      for _, file in ipairs(scratch.list(path("again"))) do
        assert_same_bytes(FOLDER .. name .. "/" .. file, path("again/" .. file))
      end
    end)
  end
end)

-- The run below after three steps from seed 7, with a set_layout before the last. It has masters,
-- adapters, a buffer, a saved layout, groups, and every setting of both optimisers.
describe("the states of version 1", function()
  local FILE = FOLDER .. "states_v1.safetensors"
  local nn = gk.nn
  local Shift = nn.Module:extend("Shift")

  function Shift:init()
    self:add_buffer("shift", gk.zeros({ 4 }))
  end

  function Shift:forward(x)
    return x + self.shift:add_(0.25)
  end

  function Shift.backward(_, _, dy)
    return dy
  end

  local function new_run()
    local model = nn.Sequential({
      nn.Linear(4, 4, { dtype = "bf16" }),
      nn.LoRA(nn.Linear(4, 4), { rank = 2 }),
      Shift(),
      nn.Dropout(0.25),
      nn.SparseLinear(gk.layout.causal({ rows = 4, block = 2 })),
    })
    local adamw = gk.optim.AdamW({
      { params = model[1]:parameters() },
      { params = model[2]:parameters(), lr = 0.125, weight_decay = 0.5 },
    })
    return { model = model, adamw = adamw, sgd = gk.optim.SGD(model[5]:parameters()) }
  end

  local function take_step(run)
    local y, ctx = run.model:forward(gk.randn({ 8, 4 }))
    run.model:backward(ctx, (y - 1) / 8)
    for _, optimizer in ipairs({ run.adamw, run.sgd }) do
      optimizer:step()
      optimizer:zero_grad()
    end
    return ((y - 1) ^ 2):mean()
  end

  local function save(run, file)
    local tensors = { rng = gk.rng_state() }
    for part, owner in pairs(run) do
      for name, t in pairs(owner:state()) do
        tensors[part .. "." .. name] = t
      end
    end
    gk.save(file, tensors)
  end

  local function state_of(part)
    local state = {}
    for name, t in pairs((gk.load(FILE, { only = part .. "." }))) do
      state[name:sub(#part + 2)] = t
    end
    return state
  end

  local path = scratch.folder_per_test()
  local run

  before_each(function()
    gk.set_device("cpu")
    run = new_run()
    for _, part in ipairs({ "model", "adamw", "sgd" }) do
      run[part]:load_state(state_of(part))
    end
    gk.set_rng_state(gk.load(FILE).rng)
  end)

  it("have their buffer, layout, settings and generator", function()
    assert.same({ 0.75, 0.75, 0.75, 0.75 }, run.model[3].shift:totable())
    assert.is_true(run.model[5].layout == gk.layout.causal({ rows = 4, block = 2 }):transpose())
    local settings = "beta1 = 0.8, beta2 = 0.9, clip = 2, eps = 1e-06, weight_decay = 0.25"
    assert.matches(settings, tostring(run.adamw), 1, true)
    assert.matches("momentum = 0.5", tostring(run.sgd), 1, true)
    assert.same({ 7, 64 }, gk.rng_state():totable())
  end)

  it("go on with the losses of the run that wrote them", function()
    for _, want in ipairs({ 1.4954045, 0.9740391, 0.5859192 }) do
      support.close(take_step(run), want, 9e-5)
    end
  end)

  it("are what gk still writes", function()
    save(run, path("again"))
    assert_same_bytes(FILE, path("again"))
  end)

  -- A state has no version: its names are its format, and a later gk adds new ones.
  it("are refused with an entry of a later gk, by its name", function()
    for part, owner in pairs(run) do
      local state = support.merged(state_of(part), { ["weight.later"] = gk.zeros({}) })
      support.refuses("weight.later", owner.load_state, owner, state)
    end
  end)
end)

-- Three steps on llama_v1, with --lora 2 --context 16 --batch 2 --lr 0.02 --warmup 2
-- --weight-decay 0.1 --held-out 0.2. finetune_spec.lua shows that a later version is refused.
describe("the checkpoint of finetune.lua of version 1", function()
  local FILE = FOLDER .. "finetune_lora_v1.ckpt"
  local path = scratch.folder_per_test()

  it("goes on with the losses of an unbroken run, and keeps its form", function()
    local form = "cp -r %sllama_v1 %s && mkdir %s"
    assert(os.execute(form:format(FOLDER, scratch.quote(path("m")), scratch.quote(path("out")))))
    tokenizers.write(path("m"), { special = { "<s>", "</s>" }, start = "<s>" })
    scratch.write(path("story"), ("The keeper lit the lamp.\n"):rep(8))
    local resumed = scratch.write(path("out/finetune.ckpt"), scratch.read(FILE))
    local words = { "m", "story", "--out=out", "--resume", "--steps=6" }
    assert.matches(
      "resuming from step 3",
      text.output_of(text.run("finetune", path(), "cpu", words))
    )
    local losses = { 6.0868206, 5.4888620, 5.7826943, 5.8088255, 5.4521418, 5.6362762 }
    support.close(gk.load(resumed, { device = "cpu" }).losses, losses, 9e-5)

    local entries, metadata = gk.inspect(FILE)
    entries.losses.shape, metadata.step = { 6 }, "6"
    metadata.settings = metadata.settings:gsub('"steps":3', '"steps":6')
    assert.same({ entries, metadata }, { gk.inspect(resumed) })
  end)
end)

-- The model, the text and the batches below, trained for three steps from seed 7.
describe("the checkpoint of version 1", function()
  local Model = dofile("scripts/lm/model.lua")
  local batches = dofile("scripts/lm/batches.lua")
  local checkpoint = dofile("scripts/lm/checkpoint.lua")
  local step = dofile("scripts/lm/step.lua")

  local CONFIG = {
    vocabulary = 5,
    width = 8,
    blocks = 1,
    heads = 2,
    kv_heads = 1,
    head_size = 4,
    experts = 3,
    hidden = 4,
    top_k = 2,
    balance = 0.01,
  }
  local TEXT = { 0, 1, 2, 3, 4, 4, 3, 2, 1, 0, 2, 4, 1, 3, 0, 0 }

  local path = scratch.folder_per_test()
  local run

  before_each(function()
    gk.set_device("cpu")
    gk.seed(1)
    local model = Model(CONFIG, "f32")
    run = { model = model, optimizer = step.optimizer(model), text_hash = "0123456789abcdef" }
    assert.equal("resuming from step 3", checkpoint.resume(CHECKPOINT, run))
  end)

  it("has its progress and its parameters", function()
    assert.same({ 3, "causal", { 7, 158 } }, { run.step, run.pattern, gk.rng_state():totable() })
    local optimizer, model = run.optimizer:state(), run.model:state()
    assert.same({ 3, 1 / 16 }, { optimizer.step:item(), optimizer.lr:item() })
    for name, sum in pairs({
      ["blocks.1.attention.out.weight"] = 0.199126,
      ["blocks.1.attention.qkv.weight"] = -1.100533,
      ["blocks.1.attention_norm.weight"] = 7.622901,
      ["blocks.1.experts.down"] = -2.803178,
      ["blocks.1.experts.router"] = -0.684488,
      ["blocks.1.experts.up"] = 2.905624,
      ["blocks.1.experts_norm.weight"] = 8.358351,
      ["embed.weight"] = -6.873518,
      ["head.weight"] = -0.598755,
      ["norm.weight"] = 7.937251,
    }) do
      support.close(model[name]:sum(), sum, 1e-5 / math.abs(sum), name)
    end
  end)

  it("goes on with the losses of the run that wrote it", function()
    local bytes, layout =
      gk.tensor(TEXT, { dtype = "u8" }), gk.layout.causal({ rows = 6, block = 4 })
    for _, want in ipairs({ 0.8807518, 1.1091541, 0.9540045 }) do
      local loss = step.learn(run.model, run.optimizer, batches.random(bytes, 4, 6), layout)
      support.close(loss, want, 9e-5)
    end
  end)

  it("is what the script still writes, but for the optimiser's settings", function()
    checkpoint.save(path("again"), run)
    local tensors, metadata = gk.load(path("again"))
    for _, name in ipairs({
      "beta1",
      "beta2",
      "eps",
      "weight_decay",
      "clip",
      "norm.weight.no_decay",
      "blocks.1.attention_norm.weight.no_decay",
      "blocks.1.experts_norm.weight.no_decay",
    }) do
      assert.is_not_nil(tensors["optimizer." .. name])
      tensors["optimizer." .. name] = nil
    end
    gk.save(path("again"), tensors, { metadata = metadata })
    assert_same_bytes(CHECKPOINT, path("again"))
  end)
end)
