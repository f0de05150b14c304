-- model:generate.
local gk = require("gk")
local mock = require("support.mock")
local models = require("support.models")
local support = require("support")
local refuses = support.refuses
local nn = gk.nn

local PROMPTS = { { 1, 2, 3, 4, 5, 6, 7 }, { 9 }, { 8, 0, 49, 4, 4, 30, 2 }, { 5, 6, 7 } }

---By whole forward passes, one prompt at a time.
local function greedy(model, count, layout)
  return support.array(#PROMPTS, function(i)
    local ids = { table.unpack(PROMPTS[i]) }
    return support.array(count, function()
      local own = layout and layout:narrow(2, 1, #ids):narrow(3, 1, #ids)
      ids[#ids + 1] = model({ ids }, { layout = own })[1][#ids]:argmax():item()
      return ids[#ids]
    end)
  end)
end

local function assert_greedy(model, layout)
  local options = { max_tokens = 6, temperature = 0, layout = layout }
  assert.same(greedy(model, 6, layout), model:generate(PROMPTS, options))
end

---A model whose logits are the logarithms of these chances, whatever it reads.
local function with_chances(chances)
  local model = models.new("llama", { vocab_size = #chances, num_hidden_layers = 1 })
  model.head.weight:fill_(0)
  model.head.bias = gk.tensor(chances):log()
  return model
end

support.on_each_device("generate", function()
  for _, architecture in ipairs(models.ARCHITECTURES) do
    it("gives ragged prompts the greedy tokens of forward, in " .. architecture, function()
      assert_greedy(models.new(architecture))
    end)
  end

  it("follows a layout", function()
    local model = models.new("gpt_oss")
    local layout = gk.layout.sink_window({ rows = 20, sinks = 1, left = 1, block = 4 })
    assert.are_not.same(greedy(model, 6), greedy(model, 6, layout))
    assert_greedy(model, layout)
  end)

  it("decodes through wrappers, and with a layer that chooses its blocks", function()
    local model = models.new("llama")
    model.blocks[1].attention = nn.TopKAttention(16, 4, { block = 2, top_k = 2 })
    model.blocks[2] = nn.Recompute(model.blocks[2])
    local adapted = nn.LoRA(model)
    model.blocks[2].attention.qkv.lora_b:fill_(0.3)
    assert_greedy(adapted)
    local lengths, norm = {}, model.blocks[1].mlp_norm
    function norm.forward(self, x)
      table.insert(lengths, x:size(2))
      return nn.RMSNorm.forward(self, x)
    end
    adapted:generate({ { 1, 2, 3 } }, { max_tokens = 3 })
    assert.same({ 3, 1, 1 }, lengths)
  end)

  it(
    "recomputes for a layer with no decode, or with one that its forward has left behind",
    function()
      local Mean, Negated = nn.Module:extend("Mean"), nn.Attention:extend("Negated")
      function Mean.forward(_, x)
        return x:cumsum(2) / (gk.arange(x:size(2)) + 1):to("f32"):unsqueeze(2), {}
      end
      function Negated:forward(...)
        local y, ctx = nn.Attention.forward(self, ...)
        return y * -20, ctx
      end
      local Louder = nn.Recompute:extend("Louder")
      function Louder:forward(...)
        return self.layer:forward(...) * 20, {}
      end
      local model = models.new("llama")
      local layers = { Mean(), nn.Recompute(Negated(16, 4)), Louder(nn.Attention(16, 4)) }
      for _, layer in ipairs(layers) do
        model.blocks[1].attention = layer
        assert_greedy(model)
      end
      model.blocks[1] = Mean()
      assert_greedy(model, gk.layout.window({ rows = 13, left = 2, right = 2 }))
    end
  )

  it("streams tokens, and ends a sequence at a stop token or when told", function()
    local model = models.new("llama")
    local whole = model:generate(PROMPTS, { max_tokens = 12, seed = 1, temperature = 5 })
    local stop, want, streamed = whole[1][4], {}, { {}, {}, {}, {} }
    for i, ids in ipairs(whole) do
      want[i] = {}
      for place, id in ipairs(ids) do
        if id == stop or i == 3 and place > 2 then
          break
        end
        want[i][place] = id
      end
    end
    local function on_token(sequence, id)
      table.insert(streamed[sequence], id)
      return not (sequence == 3 and #streamed[3] == 2) and nil
    end
    model.stop_tokens = { stop }
    local options = { max_tokens = 12, seed = 1, temperature = 5, on_token = on_token }
    assert.same(want, model:generate(PROMPTS, options))
    assert.same(want, streamed)
    options.on_token, options.stop = nil, {}
    assert.same(whole, model:generate(PROMPTS, options))
    assert.same({ {}, {} }, model:generate({ { 1 }, { 2 } }, { max_tokens = 0 }))
    assert.same({}, model:generate({}))
  end)

  it("draws by the temperature, top_k and top_p", function()
    local model = with_chances({ 0.1, 0.4, 0, 0.2, 0.3 })
    local prompts = support.array(200, function()
      return { 0 }
    end)
    for _, case in ipairs({
      { {}, { 1, 4, 0, 2, 3 } },
      { { temperature = 0.5 }, { 1, 16, 0, 4, 9 } },
      { { top_k = 3 }, { 0, 4, 0, 2, 3 } },
      { { top_k = 99, top_p = 0.65 }, { 0, 4, 0, 0, 3 } },
      { { top_k = 2, top_p = 0.55 }, { 0, 1, 0, 0, 0 } },
      { { top_p = 0 }, { 0, 1, 0, 0, 0 } },
      { { top_p = 1e-9 }, { 0, 1, 0, 0, 0 } },
      { { temperature = 1e-20 }, { 0, 1, 0, 0, 0 } },
      { { temperature = 1e-300 }, { 0, 1, 0, 0, 0 } },
    }) do
      local options, weights = case[1], gk.tensor(case[2])
      options.max_tokens, options.seed = 20, 7
      local ids = gk.tensor(model:generate(prompts, options), { dtype = "i64" }):reshape({ -1 })
      local shares, want = gk.one_hot(ids, 5, { dtype = "f32" }):mean(1), weights / weights:sum()
      assert.same(gk.gt(want, 0):totable(), gk.gt(shares, 0):totable())
      assert.is_true((shares - want):abs():max():item() < 0.03) -- 4 deviations
    end
  end)

  it(
    "repeats its draws from a seed, alone or in a batch, and leaves the generators alone",
    function()
      local model = models.new("llama")
      local function states()
        return { gk.rng_state():totable(), gk.rng_state("cpu"):totable() }
      end
      local options, before = { max_tokens = 10, seed = -3, temperature = 3 }, states()
      local together = model:generate(PROMPTS, options)
      for i, prompt in ipairs(PROMPTS) do
        assert.same(together[i], model:generate({ prompt }, options)[1])
      end
      assert.same(before, states())
      options.seed = 4
      assert.are_not.same(together, model:generate(PROMPTS, options))
      options.seed = nil
      gk.seed(2)
      local first, second = model:generate(PROMPTS, options), model:generate(PROMPTS, options)
      gk.seed(2)
      assert.same(first, model:generate(PROMPTS, options))
      assert.are_not.same(first, second)
    end
  )

  it("refuses to choose among logits that are NaN or infinite", function()
    for _, chances in ipairs({ { 0.5, 0 / 0, 0.5 }, { 1, math.huge, 1 }, { 0, 0, 0 } }) do
      local model = with_chances(chances)
      for _, options in ipairs({ {}, { temperature = 0 }, { top_k = 2 }, { top_p = 0.5 } }) do
        local text = "the logits of prompts[1] are NaN or infinite at its token 3"
        refuses(text, model.generate, model, { { 1, 2 } }, options)
      end
    end
  end)

  it("keeps memory flat, and frees its caches even after an error", function()
    local model, live = models.new("qwen3_moe"), {}
    model:generate({ { 1, 2 } }, { max_tokens = 201 })
    local before = support.live_bytes()
    local function on_token()
      table.insert(live, gk.memory().live)
      assert(#live < 200, "enough")
    end
    refuses(
      "enough",
      model.generate,
      model,
      { { 1, 2 } },
      { max_tokens = 201, on_token = on_token }
    )
    local caches = 2 * 2 * 2 * 202 * 4 * 4
    assert.is_true(gk.memory().live - before < live[200] - before - caches * 0.9)
    assert.is_true(live[200] - live[100] < 16384, live[200] .. " " .. live[100])
  end)

  it("fills the model's length by default, and refuses to pass it before any work", function()
    local model = models.new("llama", { max_position_embeddings = 10 })
    assert.equal(7, #model:generate({ { 1, 2, 3 } })[1])
    local function refuses_call(text, prompts, options)
      options = options or {}
      options.on_token = error
      refuses(text, model.generate, model, prompts, options)
    end
    local too_long = "prompts[2] has 3 tokens, and with max_tokens = 8 that makes 11, but the "
    refuses_call(too_long .. "model's length is 10", { { 1 }, { 1, 2, 3 } }, { max_tokens = 8 })
    local short = { max_tokens = 8, layout = gk.layout.full({ rows = 9 }) }
    refuses_call(too_long .. "layout's length is 9", { { 1 }, { 1, 2, 3 } }, short)
    refuses_call("model's length is 10", { { 1 } }, { max_tokens = math.maxinteger })
    refuses_call("prompts[2] is empty", { { 1 }, {} })
    refuses_call("prompts[1][2] must be an id from 0 to 49, got 50", { { 1, 50 } })
    refuses_call('prompts[1][1] must be an id from 0 to 49, got "1"', { { "1" } })
    refuses_call("prompts[1] must be a table, got 1", { 1, 2 })
    refuses_call("top_p must be from 0 to 1, got 90", { { 1 } }, { top_p = 90 })
    refuses_call(
      "temperature must be a finite number of at least 0",
      { { 1 } },
      { temperature = -1 }
    )
    refuses_call('stop[1] must be an integer of at least 0, got "x"', { { 1 } }, { stop = { "x" } })
  end)
end)

local function random_ids(count)
  return support.array(count, function()
    return math.random(0, 49)
  end)
end

local function calls_of(name, fn)
  for _, row in ipairs(gk.profile(fn).ops) do
    if row.name == name then
      return row.calls
    end
  end
  return 0
end

support.on_each_device("generate's batch", function(device)
  before_each(function()
    math.randomseed(7)
  end)

  for _, architecture in ipairs({ "gpt_oss", "deepseek_v3" }) do
    it("gives a sequence what it gets alone, as others come and go, in " .. architecture, function()
      local model, lengths = models.new(architecture), { 3, 120, 9, 1, 140, 8, 135, 2, 30 }
      local prompts, ends = {}, { 40, 20, 1, 7, 2, 33, 12, 40, 5 }
      local function new_options(own_ends)
        local counts = {}
        local function on_token(sequence)
          counts[sequence] = (counts[sequence] or 0) + 1
          return counts[sequence] < own_ends[sequence]
        end
        return { max_tokens = 40, seed = 2, temperature = 3, on_token = on_token }
      end
      local want = support.array(#lengths, function(i)
        prompts[i] = random_ids(lengths[i])
        return model:generate({ prompts[i] }, new_options({ ends[i] }))[1]
      end)
      for _, max_batch in ipairs({ 1, 3, 32 }) do
        local options = new_options(ends)
        options.max_batch = max_batch
        assert.same(want, model:generate(prompts, options))
      end
    end)
  end

  it("reads a prompt in chunks, across the edges of pages and windows", function()
    local model = models.new("gpt_oss", { sliding_window = 130, max_position_embeddings = 512 })
    for _, layout in ipairs({ false, gk.layout.strided({ rows = 400, stride = 9 }) }) do
      local prompt, options =
        random_ids(382), { max_tokens = 4, temperature = 0, layout = layout or nil }
      local new = model:generate({ prompt }, options)[1]
      local text = table.move(new, 1, 4, 383, { table.unpack(prompt) })
      local logits = model(
        { text },
        { layout = layout and layout:narrow(2, 1, 386):narrow(3, 1, 386) or nil }
      )
      assert.same(logits[1]:narrow(1, 382, 4):argmax(2):totable(), new)
      for _, chunk in ipairs({ 5, 100, 128, 381 }) do
        options.chunk = chunk
        assert.same(new, model:generate({ prompt }, options)[1])
      end
    end
  end)

  it("reads short prompts together, and a long one in bounded memory", function()
    local fields = { max_position_embeddings = 1 << 14, sliding_window = 100 }
    local model = models.new("mixtral", fields)
    local prompts = support.array(20, function(i)
      return random_ids(10 + i % 3)
    end)
    assert.equal(
      1,
      calls_of("embedding", function()
        model:generate(prompts, { max_tokens = 1 })
      end)
    )
    local function peak_of(length)
      local before = support.live_bytes()
      gk.reset_peak()
      model:generate({ random_ids(length) }, { max_tokens = 2, chunk = 256 })
      return gk.memory().peak - before
    end
    assert.is_true(peak_of(8192) < 1.2 * peak_of(1024))
  end)

  it("keeps memory flat over 10,000 tokens under a window", function()
    local fields = { max_position_embeddings = 1 << 30, sliding_window = 20, num_hidden_layers = 1 }
    local model, count, live = models.new("mixtral", fields), 0, {}
    local before = support.live_bytes()
    local function on_token()
      count = count + 1
      live[count] = count % 1000 == 0 and gk.memory().live or nil
      return count < 10000
    end
    model:generate({ { 1, 2 } }, { max_tokens = 1 << 29, on_token = on_token })
    assert.is_true(live[10000] - live[1000] <= 512) -- the page table gains 4 bytes a page
    assert.is_true(live[10000] - before < 65536)
    assert.equal(before, gk.memory().live)
  end)

  it("keeps only the windows of long prompts that have been read", function()
    local model = models.new("mixtral", { max_position_embeddings = 2048, sliding_window = 100 })
    local prompts = support.array(8, function()
      return random_ids(1000)
    end)
    local before, live = support.live_bytes(), 0
    local function on_token()
      live = gk.memory().live - before
    end
    model:generate(prompts, { max_tokens = 3, on_token = on_token })
    local position = 2 * 2 * 8 * 4 -- bytes
    assert.is_true(live < 1.2 * (8 * 256 + 2048) * position, live // position)
  end)

  it("frees each step's logits, though a block has a layer of a script's own", function()
    local model = models.new("llama", { vocab_size = 20000, num_hidden_layers = 1 })
    local mlp = model.blocks[1].mlp
    function mlp.forward(_, x)
      return x, {}
    end
    local before = support.live_bytes()
    gk.reset_peak()
    model:generate({ { 1 } }, { max_tokens = 60, temperature = 0 })
    assert.is_true(gk.memory().peak - before < 8 * 20000 * 4)
  end)

  it("follows the parameters and layers that on_token replaces", function()
    local function run(change)
      local model, count = models.new("llama"), 0
      local function on_token()
        count = count + 1
        return count == 8 and change(model) or nil
      end
      return model:generate({ { 1, 2 } }, { max_tokens = 20, seed = 1, on_token = on_token })[1]
    end
    local bias = gk.one_hot(gk.tensor(33, { dtype = "i64" }), 50, { dtype = "f32" }) * 1000
    local function new_bias(model)
      model.head.bias = bias
    end
    local function new_head(model)
      model.head = nn.Module:extend("Fixed")()
      function model.head.forward(_, x)
        return bias:expand({ #x, 1, 50 }), {}
      end
    end
    for _, change in ipairs({ new_bias, new_head }) do
      local new = run(change)
      assert.equal(("33"):rep(11), table.concat(new, "", 10))
      assert.are_not.equal(33, new[8])
    end
    refuses("too much to go on: blocks[2].attention chooses its own blocks", run, function(model)
      model.blocks[2].attention = nn.MoBA(16, 4)
    end)
  end)

  it("replays a graph for each token, but never a script's code", function()
    local model, options = models.new("qwen3_moe"), { max_tokens = 30, temperature = 0 }
    local function run()
      return model:generate(PROMPTS, options)
    end
    local want, calls = run(), 0
    assert.equal(device == "cpu" and 0 or 28, calls_of("graph", run))
    assert.equal(device == "cpu" and 0 or 1, calls_of("capture", run))
    gk.set_device("cpu")
    assert.same(want, run())
    gk.set_device(device)
    local Counted = nn.Recompute:extend("Counted")
    function Counted:forward(x)
      calls = calls + 1
      return self.layer:forward(x)
    end
    model.blocks[1].mlp = Counted(model.blocks[1].mlp)
    assert.same(want, run())
    assert.is_true(calls >= 30)
  end)

  it("drops the rows of sequences that have ended", function()
    local model, rows = models.new("llama"), {}
    local options = { max_tokens = 40, temperature = 0 }
    function options.on_token(sequence)
      rows[sequence] = (rows[sequence] or 0) + 1
      return sequence == 2 or rows[sequence] < 5
    end
    assert.equal(
      device == "cpu" and 0 or 2,
      calls_of("capture", function()
        model:generate(PROMPTS, options)
      end)
    )
    assert.same({ 5, 40, 5, 5 }, rows)
    local sizes = {}
    function model.embed.forward(self, ids)
      table.insert(sizes, #ids)
      return nn.Embedding.forward(self, ids)
    end
    rows = {}
    model:generate(PROMPTS, options)
    assert.same({ 4, 1 }, { sizes[#sizes - 35], sizes[#sizes - 33] })
  end)

  it("lets on_token yield, use gk and generate, and frees all if it is given up", function()
    local model, options = models.new("olmoe"), { max_tokens = 12, temperature = 0 }
    local want, before = model:generate(PROMPTS, options), support.live_bytes()
    local function run()
      return model:generate(PROMPTS, {
        max_tokens = 12,
        temperature = 0,
        on_token = function(sequence)
          assert.same(want[sequence], model:generate({ PROMPTS[sequence] }, options)[1])
          coroutine.yield()
        end,
      })
    end
    local go_on = coroutine.wrap(run)
    local got
    repeat
      got = gk.scope(go_on)
    until got
    assert.same(want, got)
    local given_up = coroutine.create(run)
    for _ = 1, 20 do
      assert(coroutine.resume(given_up))
    end
    assert.is_true(gk.memory().live > before)
    assert(coroutine.close(given_up))
    assert.equal(before, gk.memory().live)
  end)

  it(
    "frees all and works again after an error at any point, as Ctrl-C raises in the REPL",
    function()
      local model, options = models.new("gpt_oss"), { max_tokens = 9, seed = 1, max_batch = 3 }
      local want, before = model:generate(PROMPTS, options), support.live_bytes()
      local is_interrupted, instructions = true, 100
      while is_interrupted do
        is_interrupted = support.is_interrupted(instructions, function()
          model:generate(PROMPTS, options)
        end)
        instructions = instructions + math.random(8000)
      end
      assert.is_true(instructions > 40000)
      assert.equal(before, support.live_bytes())
      assert.same(want, model:generate(PROMPTS, options))
    end
  )

  it("leaves an embedding of a script's own the ids that it stores", function()
    local model, seen = models.new("llama"), {}
    function model.embed.forward(self, ids)
      table.insert(seen, ids)
      return nn.Embedding.forward(self, ids)
    end
    local new = model:generate({ { 4 } }, { max_tokens = 8 })[1]
    assert.same({ { 4, table.unpack(new, 1, 7) } }, gk.cat(seen, 2):totable())
  end)

  it("names NaN logits that arise in a later step", function()
    local model, count = models.new("llama"), 0
    local function on_token()
      count = count + 1
      model.norm.weight:mul_(count == 10 and 0 / 0 or 1)
    end
    local options = { max_tokens = 30, on_token = on_token }
    refuses("the logits of prompts[1] are NaN", model.generate, model, { { 1, 2 } }, options)
    gk.sync()
  end)
end)

mock.repeat_spec("generate replays its steps on a mock GPU", "batch", 15, true)
