-- gk.nn.PagedCache, and the layers' and models' decode_paged.
local gk = require("gk")
local mock = require("support.mock")
local models = require("support.models")
local support = require("support")
local refuses, array = support.refuses, support.array
local nn = gk.nn

local function assert_near(want, got, share)
  want, got = want:to("f32"), got:to("f32")
  assert.same(want:shape(), got:shape())
  local off, size = (want - got):abs():max():item(), want:abs():max():item()
  assert(off <= (share or 1e-4) * size, ("off by %g of %g"):format(off, size))
end

local function own_layout(length, window)
  return gk.layout.window({ rows = length, left = (window or length) - 1, right = 0, block = 16 })
end

---Feeds x of [rows, length, width] to a layer in steps of these counts, and joins the results.
local function in_steps(layer, x, counts, options, layout)
  local cache <close> = nn.PagedCache(1, options)
  local parts, names = {}, array(#x, tostring)
  for i, count in ipairs(counts) do
    local new = x:narrow(2, cache:length("1") + 1, count)
    cache:reserve(names, count)
    cache:advance()
    parts[i] = layer:decode_paged(new, layout, cache, 1)
  end
  return gk.cat(parts, 2)
end

local function randomised(layer)
  for _, parameter in ipairs(layer:parameters()) do
    if #parameter.value:shape() == 1 then
      parameter.value:add_(gk.randn_like(parameter.value) * 0.3)
    end
  end
  return layer
end

local YARN = { rope_type = "yarn", factor = 4, original_max_position_embeddings = 32 }

local LAYERS = {
  plain = {},
  ["shared keys and biases"] = { kv_heads = 2, bias = true, value_size = 6 },
  ["no positions, a cap and sinks"] = { rotary = false, softcap = 2, scale = 0.7, sinks = true },
  ["a norm for each head"] = {
    qk_norm = "head",
    head_size = 8,
    eps = 0.1,
    rotary = { scaling = YARN },
  },
  ["a norm, and a part turned"] = {
    qk_norm = "head",
    head_size = 6,
    rotary = { features = 4, interleaved = true },
  },
  ["a norm and no positions"] = { qk_norm = "head", rotary = false },
  ["one norm for all heads, and a clamp"] = { qk_norm = "all", clamp = 0.8 },
  latent = { q_rank = 6, kv_rank = 8, head_size = 8, rotary_size = 4 },
}

support.on_each_device("a layer on a paged cache", function()
  before_each(function()
    gk.seed(3)
  end)

  local COUNTS = { 5, 1, 1, 122, 30, 1, 3, 17, 1 } -- both kernels, on either side of pages' edges

  for name, options in pairs(LAYERS) do
    it("agrees with forward: " .. name, function()
      local layer =
        randomised((options.q_rank and nn.LatentAttention or nn.Attention)(16, 4, options))
      local x = gk.randn({ 2, 181, 16 })
      for _, case in ipairs({ { 128, false }, { 16, 33 }, { 7, 3 } }) do
        local settings = { page = case[1], windows = { case[2] } }
        assert_near(layer(x, own_layout(181, case[2])), in_steps(layer, x, COUNTS, settings))
      end
    end)
  end

  it("follows a layout, inside causality and the window", function()
    local layer, x = nn.Attention(16, 4), gk.randn({ 1, 181, 16 })
    local given = gk.layout.stack(array(4, function(head)
      return gk.layout.longformer({ rows = 200, radius = 9, dilation = head, block = 16 })
    end))
    for _, window in ipairs({ false, 20 }) do
      local both = given:narrow(2, 1, 181):narrow(3, 1, 181) & own_layout(181, window)
      assert_near(
        layer(x, both),
        in_steps(layer, x, COUNTS, { page = 8, windows = { window } }, given)
      )
    end
  end)

  it("takes adapters, and f32 weights under 16-bit activations", function()
    local layer, x = nn.Attention(16, 4, { qk_norm = "head" }), gk.randn({ 1, 9, 16 })
    assert_near(layer(x, own_layout(9)), in_steps(layer, x:to("bf16"), { 7, 1, 1 }), 0.03)
    local adapted = nn.LoRA(layer)
    layer.qkv.lora_b:fill_(0.3)
    layer.out.lora_b:fill_(-0.2)
    assert_near(adapted(x, own_layout(9)), in_steps(adapted, x, { 7, 1, 1 }))
  end)

  it("gives each sequence of a changing batch what it gets alone", function()
    math.randomseed(5)
    local layer, cache = nn.Attention(16, 4), nn.PagedCache(2, { page = 4, windows = { 6 } })
    local x, want = gk.randn({ 5, 400, 16 }), {}
    want[1], want[2] = layer(x, own_layout(400, 6)), layer(x, own_layout(400))
    for _ = 1, 60 do
      local names, counts, count = { false }, { 0 }, ({ 1, 1, 1, 3, 140 })[math.random(5)]
      for name = 1, 5 do
        if math.random() < 0.15 or cache:length(name) + count > 400 then
          cache:release(name)
        end
        if name == 1 or math.random() < 0.6 then
          local row = math.random(#names + 1)
          table.insert(names, row, name)
          table.insert(
            counts,
            row,
            name > 1 and cache:length(name) == 0 and math.random(count) or count
          )
        end
      end
      local new = gk.zeros({ #names, count, 16 })
      cache:reserve(names, counts)
      cache:advance()
      local function own(t, row, last)
        return t:narrow(1, last - counts[row] + 1, counts[row])
      end
      for row, name in ipairs(names) do
        if name then
          own(new[row], row, count):copy_(own(x[name], row, cache:length(name)))
        end
      end
      for index = 1, 2 do
        local y = layer:decode_paged(new, nil, cache, index)
        for row, name in ipairs(names) do
          if name then
            assert_near(own(want[index][name], row, cache:length(name)), own(y[row], row, count))
          else
            assert.equal(0, y[row]:abs():max():item())
          end
        end
      end
    end
  end)

  it("refuses a step that a full cache has no room for, and loses no sequence", function()
    local layer, x = nn.Attention(16, 4), gk.randn({ 2, 12, 16 })
    local want, cache = layer(x, own_layout(12)), nn.PagedCache(1, { page = 4, capacity = 16 })
    local function step(names, first, count)
      cache:reserve(names, count)
      cache:advance()
      local range = { { names[1], names[#names] }, { first, first + count - 1 } }
      assert_near(want[range], layer:decode_paged(x[range], nil, cache, 1))
    end
    step({ 1, 2 }, 1, 8)
    local text =
      "the cache is full: 4 of its 4 pages of 4 positions are held, and the step needs 3 more"
    refuses(text, cache.reserve, cache, { 1, 2, 3 })
    refuses("no step is reserved", cache.advance, cache)
    assert.same({ 8, 8, 0 }, { cache:length(1), cache:length(2), cache:length(3) })
    cache:release(1)
    step({ 2 }, 9, 4)
  end)

  it("loses no sequence if memory runs out as it grows", function()
    local layer, x = nn.Attention(16, 4), gk.randn({ 1, 129, 16 })
    local want, cache = layer(x, own_layout(129)), nn.PagedCache(1)
    cache:reserve({ 1 }, 128)
    cache:advance()
    layer:decode_paged(x:narrow(2, 1, 128), nil, cache, 1)
    finally(function()
      gk.set_memory_limit(nil)
    end)
    gk.set_memory_limit(support.live_bytes() + 20000) -- room for new keys, but not for values
    refuses("memory", cache.reserve, cache, { 1 })
    gk.set_memory_limit(nil)
    cache:reserve({ 1 })
    cache:advance()
    assert_near(want:narrow(2, 129, 1), layer:decode_paged(x:narrow(2, 129, 1), nil, cache, 1))
  end)

  it("is replayed by gk.capture, as the cache grows and the batch changes #graph", function()
    local layer, x = nn.Attention(16, 4, { qk_norm = "all" }), gk.randn({ 2, 40, 16 })
    local want, cache = layer(x, own_layout(40)), nn.PagedCache(1, { page = 8 })
    local new, rows, runs = gk.empty({ 2, 1, 16 }), 2, 0
    local step = gk.capture(function()
      runs = runs + 1
      cache:advance()
      return layer:decode_paged(new:narrow(1, 1, rows), nil, cache, 1)
    end)
    for position = 1, 40 do
      rows = position < 30 and 2 or 1
      new:copy_(x:narrow(2, position, 1))
      cache:reserve({ table.unpack({ "a", "b" }, 1, rows) })
      assert_near(want[{ { 1, rows }, { position, position } }], step())
    end
    assert.same({ 40, 29 }, { cache:length("a"), cache:length("b") })
    assert.is_true(gk.device() == "cpu" or runs <= 12)
    refuses("no step is reserved", step)
  end)

  it("leaves no pages in a replayed graph, as it grows or is freed #graph", function()
    local layer, x = nn.Attention(128, 2), gk.randn({ 1, 1, 128 })
    local cache, before = nn.PagedCache(1, { page = 8, capacity = 400 }), support.live_bytes()
    local step = gk.capture(function()
      cache:advance()
      layer:decode_paged(x, nil, cache, 1):free()
    end)
    collectgarbage("stop")
    finally(function()
      collectgarbage("restart")
    end)
    for _ = 1, 400 do
      cache:reserve({ 1 })
      step()
    end
    local pool = 400 * 2 * 128 * 4
    assert.is_true(gk.memory().live - before < 1.2 * pool)
    cache:free()
    assert.is_true(gk.memory().live - before < 0.05 * pool)
    refuses("the cache has been freed", step)
  end)

  it("keeps its lengths right if a replayed step's other cache is not reserved #graph", function()
    local first, second = nn.PagedCache(1), nn.PagedCache(1)
    local step = gk.capture(function()
      first:advance()
      second:advance()
    end)
    for _ = 1, 4 do
      first:reserve({ 1 })
      second:reserve({ 1 })
      step()
    end
    first:reserve({ 1 })
    refuses("no step is reserved", step)
    first:reserve({ 1 })
    first:advance()
    assert.equal(first:length(1), first:lengths():item())
  end)

  it("keeps only the window of a sequence that waits", function()
    local layer, x = nn.Attention(16, 4), gk.randn({ 6, 33, 16 })
    local cache = nn.PagedCache(1, { windows = { 4 }, page = 4, capacity = 32 + 5 * 4 })
    for name = 1, 6 do
      cache:reserve({ name }, 32)
      cache:advance()
      layer:decode_paged(x[{ { name, name }, { 1, 32 } }], nil, cache, 1)
    end
    cache:reserve(array(6, math.tointeger))
    cache:advance()
    local want = layer(x, own_layout(33, 4)):narrow(2, 33, 1)
    assert_near(want, layer:decode_paged(x:narrow(2, 33, 1), nil, cache, 1))
  end)

  it("goes back, and gives the pages to others, also when replayed #graph", function()
    math.randomseed(9)
    local layer, x = nn.Attention(16, 4), gk.randn({ 2, 150, 16 })
    local cache = nn.PagedCache(2, { page = 2, windows = { 5 }, capacity = 300 })
    local want = { layer(x, own_layout(150, 5)), layer(x, own_layout(150)) }
    local new = gk.empty({ 2, 4, 16 })
    local step = gk.capture(function()
      cache:advance()
      return { layer:decode_paged(new, nil, cache, 1), layer:decode_paged(new, nil, cache, 2) }
    end)
    for _ = 1, 36 do
      local lengths, kept = { cache:length(1), cache:length(2) }, {}
      new:copy_(gk.randn_like(new))
      for row, length in ipairs(lengths) do
        kept[row] = math.random(length == 0 and 1 or 0, 4)
        new[row]:narrow(1, 1, kept[row]):copy_(x[row]:narrow(1, length + 1, kept[row]))
      end
      cache:reserve({ 1, 2 }, 4)
      local ys = step()
      for row, length in ipairs(lengths) do
        for i = 1, kept[row] > 0 and 2 or 0 do
          local y = ys[i][row]:narrow(1, 1, kept[row])
          assert_near(want[i][row]:narrow(1, length + 1, kept[row]), y)
        end
        cache:truncate(row, length + kept[row])
      end
    end
  end)

  it("refuses to go back to keys that have left a window, or to go ahead", function()
    local cache = nn.PagedCache(2, { page = 4, windows = { false, 6 }, capacity = 24 })
    for _, count in ipairs({ 20, 1 }) do
      cache:reserve({ 1 }, count)
      cache:advance()
    end
    refuses("at most the sequence's, 21, got 22", cache.truncate, cache, 1, 22)
    refuses("at most the sequence's, 0, got 1", cache.truncate, cache, 2, 1)
    refuses("at least 17, since a window of 6 has moved on; got 16", cache.truncate, cache, 1, 16)
    assert.equal(21, cache:length(1))
    refuses("the cache is full", cache.reserve, cache, { 2 })
    cache:truncate(1, 17)
    cache:reserve({ 2 })
    cache:truncate(1, 0)
    refuses("no step is reserved", cache.advance, cache)
    cache:reserve({ 2 }, 24)
  end)

  it("refuses the same options for a prompt as for a token", function()
    for _, count in ipairs({ 1, 200 }) do
      local cache, q = nn.PagedCache(1), gk.ones({ 1, 2, count, 8 })
      cache:reserve({ 1 }, 10)
      cache:advance()
      cache:reserve({ 1 }, count)
      cache:advance()
      for text, options in pairs({
        ['unknown option "offset"'] = { rotary = { offset = 3 } },
        ["per must be"] = { per = "batch" },
        ["layout is 10 by 10, but a sequence has " .. 10 + count] = { layout = own_layout(10) },
      }) do
        refuses(text, cache.attention, cache, 1, q, q, q, options)
      end
    end
  end)

  it("refuses calls that do not fit", function()
    local layer, cache, x = nn.Attention(16, 4), nn.PagedCache(1), gk.ones({ 1, 2, 16 })
    local function refuses_step(text, other, input, index)
      refuses(text, other.decode_paged, other, input, nil, cache, index or 1)
    end
    refuses_step("no step is reserved; call cache:reserve", layer, x)
    cache:reserve({ 1 }, 2)
    refuses_step("call cache:advance first", layer, x)
    cache:advance()
    layer:decode_paged(x, nil, cache, 1)
    refuses_step("q must have shape [1, heads, 2, size]", layer, x:narrow(2, 1, 1))
    refuses_step("layer must be from 1 to 1, got 2", layer, x, 2)
    refuses_step("layer 1 holds 4 heads of 4 in f32, but k has 2 of 8", nn.Attention(16, 2), x)
    refuses_step("has a relative_bias cannot", nn.Attention(16, 4, { relative_bias = 3 }), x)
    refuses_step("chooses its own blocks cannot", nn.MoBA(16, 4), x)
    refuses("sequences[2] repeats sequences[1]", cache.reserve, cache, { 1, 1 })
    refuses("counts[1] must be the largest, 3", cache.reserve, cache, { 1, 2 }, { 1, 3 })
    refuses("an entry for each of 2 sequences, got 1", cache.reserve, cache, { 1, 2 }, { 1 })
    refuses("windows[1] must be an integer of at least 1", nn.PagedCache, 1, { windows = { 0 } })
    cache:free()
    refuses_step("the cache has been freed", layer, x)
  end)
end)

---The logits of ids, from a prompt and then single tokens.
local function decoded(model, ids, prompt)
  local cache <close> = nn.PagedCache(#model.blocks, { windows = model.windows, page = 8 })
  local parts = {}
  while cache:length(1) < ids:size(2) do
    local count = #parts == 0 and prompt or 1
    cache:reserve({ 1, 2 }, count)
    parts[#parts + 1] = model:decode_paged(ids:narrow(2, cache:length(1) + 1, count), cache)
  end
  return gk.cat(parts, 2)
end

support.on_each_device("a model on a paged cache", function()
  local ids
  before_each(function()
    gk.seed(4)
    ids = gk.randint(50, { 2, 20 })
  end)

  for _, architecture in ipairs(models.ARCHITECTURES) do
    it("has the logits of forward, in " .. architecture, function()
      local model = models.new(architecture)
      assert_near(model(ids), decoded(model, ids, 6))
      -- Rounding sends a few tokens to other experts, so this goes by the median token.
      local exact = model:to("bf16"):to("f32")(ids)
      local function error_of(logits)
        return (logits:to("f32") - exact):abs():max(3):reshape({ -1 }):sort()[20]:item()
      end
      model:to("bf16")
      assert.is_true(error_of(decoded(model, ids, 6)) < 2 * error_of(model(ids)))
    end)
  end

  it("calls the layers that no op can stand for", function()
    local Doubled = nn.RMSNorm:extend("Doubled")
    function Doubled:forward(x)
      return nn.RMSNorm.forward(self, x) * 2, {}
    end
    for _, change in ipairs({
      function(block, model)
        block.attention_norm, block.mlp_norm, model.norm =
          nn.LayerNorm(16), Doubled(16), Doubled(16)
      end,
      function(block)
        block.mlp = nn.Sequential(nn.Linear(16, 8), gk.gelu, nn.Linear(8, 16))
      end,
      function(block, model)
        block.mlp, block.attention = nn.Recompute(block.mlp), nn.Recompute(block.attention)
        model.blocks[2], model.head.bias = nn.Recompute(block), gk.randn({ 50 })
      end,
      function(block)
        block.attention.q_norm, block.residual_scale = Doubled(8), 0.5
      end,
      function(block, model)
        block.residual_scale, model.head = 0, nn.Sequential(model.head, gk.tanh)
      end,
      function(block, model)
        nn.LoRA(model)
        block.mlp.shared.up.lora_b:fill_(0.3)
        model.head.lora_b:fill_(0.1)
      end,
    }) do
      local model = models.new("glm4_moe", { use_qk_norm = true })
      model.logit_scale = 0.5
      change(model.blocks[2], model)
      assert_near(model(ids), decoded(model, ids, 6))
    end
    local mixed = models.new("granitemoe")
    mixed.embed:to("bf16")
    local off = (mixed(ids):to("f32") - decoded(mixed, ids, 6):to("f32")):abs()
    assert.is_true(off:mean():item() < 0.02 * mixed(ids):to("f32"):abs():mean():item())
  end)

  it("takes four ops for a block, or five with a dense mlp", function()
    for architecture, want in pairs({
      qwen3_moe = { fused_linear = 5, moe = 2 },
      gpt_oss = { fused_linear = 5, moe = 2 },
      granitemoe = { fused_linear = 5, moe = 2, mul = 1 },
      llama = { fused_linear = 9 },
      glm4_moe = { fused_linear = 9, moe = 1 },
    }) do
      local model, got = models.new(architecture), {}
      local cache, token =
        nn.PagedCache(2, { windows = model.windows }), ids:narrow(2, 1, 1):clone()
      cache:reserve({ 1, 2 })
      model:decode_paged(token, cache)
      local profile = gk.profile(function()
        cache:reserve({ 1, 2 })
        model:decode_paged(token, cache, { last = true })
      end)
      for _, row in ipairs(profile.ops) do
        local is_view = (" narrow reshape select slice transpose "):find(" " .. row.name .. " ")
        got[row.name] = not is_view and row.calls or nil
      end
      want.paged_attention, want.embedding, want.add_ = 2, 1, 1
      assert.same(want, got)
    end
  end)

  it("loses no sequence to an error at any point of a step, as Ctrl-C raises", function()
    local model = models.new("gpt_oss")
    local want, is_interrupted, instructions = model(ids), true, 1
    while is_interrupted do
      local cache <close> = nn.PagedCache(2, { windows = model.windows, page = 2 })
      local function step()
        local done = cache:length(1)
        cache:reserve({ 1, 2 }, 6)
        return model:decode_paged(ids:narrow(2, done + 1, 6), cache), done
      end
      step()
      is_interrupted = support.is_interrupted(instructions, step)
      local logits, done = step()
      assert_near(want:narrow(2, done + 1, 6), logits)
      instructions = instructions + 61
    end
    assert.is_true(instructions > 3000)
  end)

  it("does not take back a step that is over, when the next is not reserved", function()
    local model, cache = models.new("llama"), nn.PagedCache(2)
    cache:reserve({ 1, 2 }, 20)
    model:decode_paged(ids, cache)
    refuses("no step is reserved", model.decode_paged, model, ids, cache)
    assert.equal(20, cache:length(1))
  end)

  it("refuses a cache or ids that do not fit, before the lengths advance", function()
    local model = models.new("gpt_oss")
    local cache = nn.PagedCache(2, { windows = model.windows })
    cache:reserve({ 1, 2 })
    refuses("ids must have shape [2, 1]", model.decode_paged, model, ids, cache)
    refuses("the cache has 3 layers", model.decode_paged, model, ids, nn.PagedCache(3))
    refuses(
      "windows[1] is false in the cache, but 4",
      model.decode_paged,
      model,
      ids,
      nn.PagedCache(2)
    )
    model.blocks[2].attention = nn.MoBA(16, 4)
    refuses("blocks[2].attention chooses its own blocks", model.decode_paged, model, ids, cache)
    assert.equal(0, cache:length(1))
  end)
end)

mock.repeat_spec("a paged cache's steps are replayed on a mock GPU", "replayed", 4, true)
