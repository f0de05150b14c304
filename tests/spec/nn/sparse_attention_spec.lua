-- The layers that choose their own blocks: nn.TopKAttention, nn.MoBA and nn.NSA.
local compare = require("support.compare")
local gk = require("gk")
local reference = require("support.dense_choosing")
local support = require("support")

local nn = gk.nn
local disturbed, pick = support.disturbed, support.pick
local close, noise, refuses = support.close, support.noise, support.refuses

local WIDTH, HEADS = 8, 4
local NAMES = { "TopKAttention", "MoBA", "NSA" }

local function merged(...)
  local all = {}
  for _, options in ipairs({ ... }) do
    for key, value in pairs(options) do
      all[key] = value
    end
  end
  return all
end

-- With these, a sequence of 50 leaves each layer a choice.
local COMMON = { kv_heads = 2, head_size = 4, block = 16, first_blocks = 0, local_blocks = 1 }
local SMALL = {
  TopKAttention = merged(COMMON, { block = 4, top_k = 3 }),
  MoBA = merged(COMMON, { top_k = 2 }),
  NSA = merged(COMMON, { top_k = 2, pool = 8, stride = 4, window = 5 }),
}

local function new_layer(name, options)
  options = merged(SMALL[name], options or {})
  return disturbed(nn[name](WIDTH, HEADS, options)), options
end

local function random_options(name)
  local o = {
    kv_heads = pick(1, 2, 4),
    value_size = pick(nil, 3),
    bias = pick(false, true),
    qk_norm = pick(nil, "head"),
    clamp = pick(nil, 1.5),
    rotary = pick(false, true),
    scale = pick(nil, 0.8, -0.4),
    first_blocks = pick(0, 1, 2),
    local_blocks = pick(1, 1, 2),
    block = pick(16, 16, 32, 48),
  }
  o.top_k = o.first_blocks + o.local_blocks + pick(0, 1, 1, 2)
  if name == "TopKAttention" then
    o.block, o.causal, o.sinks = pick(1, 4, 16), pick(true, true, false), pick(false, true)
    o.softcap, o.relative_bias = pick(nil, 2), pick(nil, 5)
  elseif name == "MoBA" then
    o.per = pick(nil, "head", "kv_head")
  else
    o.stride, o.window = pick(1, 2, 4), pick(1, 7, 1000)
    o.pool = o.stride * pick(1, 2, 3, 4)
  end
  return o
end

local function matches(layer, options, x)
  local y, ctx = layer:forward(x)
  close(y, reference(layer, options, x, ctx.blocks))
  return y, ctx
end

-- Decodes the rest of x, in pieces whose lengths `next_count` gives.
local function decoded(layer, x, cache, next_count)
  local parts = {}
  while cache.length < x:size(2) do
    local count = math.min(next_count(), x:size(2) - cache.length)
    parts[#parts + 1] = layer:decode(x:narrow(2, cache.length + 1, count), nil, cache)
  end
  return gk.cat(parts, 2)
end

local function uneven()
  return pick(0, 1, 1, 2, 7, 16, 37)
end

-- y, dx, and the gradient of each parameter.
local function both_passes(layer, x, dy)
  layer:zero_grad()
  local y, ctx = layer:forward(x)
  local results = { y, (layer:backward(ctx, dy)) }
  for _, parameter in ipairs(layer:parameters()) do
    results[#results + 1] = parameter.grad:clone()
  end
  return results, ctx
end

-- Finite differences would wait for a GPU at every element, so it is compared with the CPU.
local function has_gradients(layer, x)
  local device = gk.device()
  if device == "cpu" then
    return gk.gradcheck(layer, x)
  end
  local dy = noise(x:shape())
  local got = both_passes(layer, x, dy)
  for i, want in ipairs((both_passes(layer:to("cpu"), x:to("cpu"), dy:to("cpu")))) do
    close(got[i], want, { floor = compare.rms(want) })
  end
  layer:to(device)
end

local function seed()
  math.randomseed(3)
  gk.seed(3)
end

for _, name in ipairs(NAMES) do
  support.on_each_device("nn." .. name, function(device)
    before_each(seed)

    it("matches dense attention, and decodes to the same, with random options", function()
      for _ = 1, device == "cpu" and 16 or 4 do
        local layer, options = new_layer(name, random_options(name))
        local length = math.min(options.block * (options.top_k + 2), 150) + pick(0, 1, 5, 15)
        local x = noise({ pick(1, 2), length, WIDTH }) * 2
        local y = matches(layer, options, x)
        if options.causal ~= false then
          close(decoded(layer, x, layer:cache(#x, length + pick(0, 20)), uneven), y)
        end
      end
    end)

    it("takes lengths around a block, and below one", function()
      local layer, options = new_layer(name, { block = 16 })
      for _, length in ipairs({ 1, 2, 7, 8, 15, 16, 17, 32, 33 }) do
        local x = noise({ 1, length, WIDTH })
        local y, ctx = matches(layer, options, x)
        assert.same(x:shape(), layer:backward(ctx, y):shape())
      end
      has_gradients(layer, noise({ 1, 3, WIDTH }))
    end)

    it("takes an empty batch, and a sequence with no positions", function()
      for _, shape in ipairs({ { 0, 50, WIDTH }, { 2, 0, WIDTH } }) do
        local layer = new_layer(name)
        local y, ctx = layer:forward(gk.zeros(shape))
        assert.same(shape, layer:backward(ctx, y):shape())
      end
    end)

    it("has its gradients", function()
      local own = {
        TopKAttention = { { sinks = true, relative_bias = 3, softcap = 2 }, { causal = false } },
        MoBA = { { per = "head" }, { per = "kv_head", block = 48, top_k = 1 } },
        NSA = { { bias = true, qk_norm = "all" }, { pool = 6, stride = 2, value_size = 3 } },
      }
      for _, options in ipairs(own[name]) do
        has_gradients(new_layer(name, options), noise({ 1, 53, WIDTH }) * 2)
      end
    end)

    it("lets no token change an earlier result or choice", function()
      local layer, x = new_layer(name), noise({ 2, 70, WIDTH }) * 2
      local y, ctx = layer:forward(x)
      local tokens_per_row = name == "TopKAttention" and layer.block or 1
      for _, kept in ipairs({ 1, 16, 33, 34, 47, 48, 49, 55, 65 }) do
        local other = gk.cat({ x:narrow(2, 1, kept), noise({ 2, 70 - kept, WIDTH }) * 50 }, 2)
        local other_y, other_ctx = layer:forward(other)
        local rows = math.ceil(kept / tokens_per_row)
        close(other_y:narrow(2, 1, kept), y:narrow(2, 1, kept), 0)
        close(other_ctx.blocks:narrow(3, 1, rows), ctx.blocks:narrow(3, 1, rows), 0)
      end
    end)

    it("goes back in a cache, and on with other tokens", function()
      local layer, x = new_layer(name), noise({ 2, 90, WIDTH }) * 2
      local cache, y = layer:cache(2, 90), layer(x)
      layer:decode(gk.cat({ x:narrow(2, 1, 21), noise({ 2, 69, WIDTH }) * 9 }, 2), nil, cache)
      cache.length = 21
      close(decoded(layer, x, cache, uneven), y:narrow(2, 22, 69))
    end)

    it("follows a 16-bit input", function()
      -- Two GEMMs around the attention mix the rounding errors of all rows and heads.
      local function near(got, want)
        local tolerance, floor = support.TOLERANCE[got:dtype()], compare.largest(want) / 2
        close(got, want, { element = 2 * tolerance, l2 = tolerance, floor = floor })
      end
      local x, dy = noise({ 2, 70, WIDTH }), noise({ 2, 70, WIDTH })
      for _, dtype in ipairs({ "f16", "bf16" }) do
        local layer, options = new_layer(name, { head_size = 64 })
        local y, ctx = layer:to(dtype):forward(x:to(dtype))
        assert.equal(dtype, y:dtype())
        near(y, reference(layer, options, x:to(dtype), ctx.blocks))
        -- With no free choice, rounding cannot change it.
        layer = new_layer(name, { head_size = 64, first_blocks = 1, top_k = 2 }):to(dtype):to("f32")
        local want, got = both_passes(layer, x, dy), both_passes(layer, x:to(dtype), dy:to(dtype))
        assert.equal(dtype, got[2]:dtype())
        near(got[2], want[2])
        near(decoded(layer, x:to(dtype), layer:cache(2, 70, { dtype = dtype }), uneven), want[1])
      end
    end)

    it("can run one backward pass twice, and again under Recompute", function()
      local layer, x = new_layer(name), noise({ 2, 50, WIDTH })
      local y, ctx = layer:forward(x)
      local dx = layer:backward(ctx, y)
      close(layer:backward(ctx, y), dx, 0)
      close(both_passes(nn.Recompute(layer), x, y)[2], dx, 0)
    end)

    it("trains and decodes under LoRA", function()
      local layer = disturbed(nn.LoRA(new_layer(name), { rank = 2 }))
      local x = noise({ 1, 50, WIDTH })
      assert.equal(name == "NSA" and 6 or 4, #layer:parameters())
      has_gradients(layer, x)
      local y = layer(x)
      close(decoded(layer, x, layer:cache(1, 50), uneven), y)
      close(layer:merge()(x), y)
    end)

    it("loads its state into a layer that was made without values", function()
      local layer, x = new_layer(name), noise({ 1, 50, WIDTH })
      local copy = nn.skip_init(nn[name], WIDTH, HEADS, SMALL[name])
      copy:load_state(layer:state())
      close(copy(x), layer(x), 0)
    end)

    it("leaves the collector nothing to free after a scoped step", function()
      local layer, x = new_layer(name), noise({ 2, 50, WIDTH })
      local function live_after_step()
        gk.scope(function()
          both_passes(layer, x, x)
        end)
        return gk.memory().live
      end
      live_after_step()
      collectgarbage()
      collectgarbage("stop")
      finally(function()
        collectgarbage("restart")
      end)
      local live = live_after_step()
      assert.equal(live, live_after_step())
    end)

    it("keeps nothing from a plain call, and builds no layout twice", function()
      local layer, x = new_layer(name), noise({ 2, 50, WIDTH })
      local want = layer:forward(x)
      local live, built, originals = support.live_bytes(), 0, {}
      for _, builder in ipairs({ "causal", "window", "from_ranges" }) do
        originals[builder] = gk.layout[builder]
        gk.layout[builder] = function(...)
          built = built + 1
          return originals[builder](...)
        end
      end
      finally(function()
        for builder, original in pairs(originals) do
          gk.layout[builder] = original
        end
      end)
      close(layer(x), want, 0)
      assert.same({ 0, live }, { built, support.live_bytes() })
    end)
  end)

  support.on_gpu("a captured training step of nn." .. name, function()
    it("follows new inputs, and the choices that they bring", function()
      for _, dtype in ipairs({ "f32", "bf16" }) do
        local function train(wrap)
          seed()
          local layer = new_layer(name, { head_size = 64, block = 16, top_k = 3 })
          local optimizer = gk.optim.SGD(layer:parameters(), { lr = 1e-4 })
          local x, log = gk.empty({ 2, 150, WIDTH }, { dtype = dtype }), {}
          local step = wrap(function()
            local y, ctx = layer:forward(x)
            local dx = layer:backward(ctx, y - x)
            optimizer:step()
            optimizer:zero_grad()
            return y, dx, ctx.blocks
          end)
          for i = 1, 5 do
            x:copy_(gk.randn(x:shape()))
            local y, dx, blocks = step()
            log[i] = { y = y:clone(), dx = dx:clone(), blocks = blocks:clone() }
          end
          return log
        end
        local want = train(function(fn)
          return fn
        end)
        local got = train(function(fn)
          return gk.capture(function()
            return gk.scope(fn)
          end)
        end)
        assert.is_true(got[4].blocks:ne(got[5].blocks):any():item())
        for i, results in ipairs(want) do
          for key, value in pairs(results) do
            close(got[i][key], value, 0, key)
          end
        end
      end
    end)
  end)
end

support.on_each_device("a layer that chooses blocks", function(device)
  before_each(seed)

  it("is Attention if there is room for every block, and takes its state and positions", function()
    local dense = disturbed(nn.Attention(WIDTH, HEADS, { kv_heads = 2, head_size = 4 }))
    local x, call = noise({ 2, 50, WIDTH }), { positions = gk.randint(99, { 2, 50 }) }
    local causal = gk.layout.causal({ rows = 50 })
    for _, case in ipairs({
      { "MoBA", { top_k = 4 }, causal },
      { "TopKAttention", { top_k = math.maxinteger }, causal },
      { "TopKAttention", { top_k = 13, causal = false } },
    }) do
      local layer = new_layer(case[1], case[2])
      layer:load_state(dense:state())
      close(layer(x, nil, call), dense(x, case[3], call))
    end
  end)

  it("finds the one block whose keys match the query", function()
    local x = gk.zeros({ 1, 100, 2 })
    x[{ 1, {}, 1 }], x[{ 1, { 33, 48 }, 2 }] = 1, 5
    for _, name in ipairs(NAMES) do
      local sizes = { head_size = 1, rotary = false, block = 16, top_k = 2 }
      local layer = nn[name](2, 1, merged(COMMON, { kv_heads = 1 }, sizes))
      layer.qkv.weight:copy_({ 0, 1 }) -- keys and values are the second feature
      layer.qkv.weight[1] = { 1, 0 }
      local _, ctx = layer:forward(x)
      assert.same({ 6, 2 }, ctx.blocks[1][1][-1]:totable(), name)
    end
  end)

  it("takes blocks that are larger than those of gk.selected_attention", function()
    local layer, options = new_layer("MoBA", { block = 256, kv_heads = 1, per = "kv_head" })
    matches(layer, options, noise({ 1, device == "cpu" and 530 or 300, WIDTH }))
  end)

  it("makes its scores in pieces, which choose as one would", function()
    local length, heads = device == "cpu" and 1500 or 6000, 16
    local options = { kv_heads = 1, pool = 1, stride = 1, top_k = 4, first_blocks = 1 }
    local layer = nn.NSA(WIDTH, heads, merged(SMALL.NSA, options))
    local x, live = gk.randn({ 1, length, WIDTH }), support.live_bytes()
    gk.reset_peak()
    local y = layer(x)
    assert.is_true(gk.memory().peak - live < 4 * heads * length * length / 2)
    local cache = layer:cache(1, length)
    layer:decode(x, nil, cache)
    for _, before in ipairs({ length - 40, length // 2, 170 }) do
      cache.length = before
      close(layer:decode(x:narrow(2, before + 1, 8), nil, cache), y:narrow(2, before + 1, 8))
    end
  end)
end)

describe("a layer that chooses blocks", function()
  before_each(function()
    gk.set_device("cpu")
  end)

  it("prints its settings, which for NSA are by default those of the paper", function()
    local function settings(name)
      return tostring(nn[name](8, 2)):match("^[^\n]*")
    end
    local shared = "head_size = 4, kv_heads = 2, local_blocks = "
    local place = ", dtype = f32, device = cpu)"
    local nsa = "2, pool = 32, rotary = true, stride = 16, top_k = 16, window = 512"
    assert.equal(
      "NSA(8, 2, block = 64, first_blocks = 1, " .. shared .. nsa .. place,
      settings("NSA")
    )
    local moba = "1, per = head, rotary = true, top_k = 8"
    assert.equal(
      "MoBA(8, 2, block = 128, first_blocks = 0, " .. shared .. moba .. place,
      settings("MoBA")
    )
  end)

  it("refuses wrong options", function()
    for _, case in ipairs({
      { "MoBA", { block = 24 }, "block must be a multiple of 16, from 16 to 1048576, got 24" },
      { "NSA", { block = 0 }, "block must be a multiple of 16, from 16 to 1048576, got 0" },
      { "TopKAttention", { block = 48 }, "block must be a power of two from 1 to 128, got 48" },
      { "NSA", { top_k = 2 }, "top_k must be at least first_blocks + local_blocks, 1 + 2, got 2" },
      { "MoBA", { first_blocks = math.maxinteger }, "top_k must be at least first_blocks" },
      { "MoBA", { local_blocks = 0 }, "local_blocks must be an integer of at least 1, got 0" },
      { "MoBA", { per = "batch" }, 'per must be one of head, kv_head, got "batch"' },
      { "MoBA", { window = 8 }, 'unknown option "window"' },
      { "NSA", { causal = false }, 'unknown option "causal"' },
      { "NSA", { pool = 128 }, "pool must be at most block, 64, got 128" },
      { "NSA", { stride = 5 }, "stride must divide pool, 32, and block, 64, got 5" },
      { "NSA", { pool = 6 }, "stride must divide pool, 6, and block, 64, got 3" },
      { "NSA", { window = 0 }, "window must be an integer of at least 1, got 0" },
      {
        "NSA",
        { softcap = 2 },
        "softcap cannot be used, since gk.selected_attention has none, got 2",
      },
      { "MoBA", { sinks = true }, "sinks cannot be used" },
      { "MoBA", { relative_bias = 4 }, "relative_bias cannot be used" },
    }) do
      refuses(case[1] .. ": " .. case[3], nn[case[1]], 8, 2, case[2])
    end
    refuses('Attention: unknown option "top_k"', nn.Attention, 8, 2, { top_k = 2 })
  end)

  it("refuses a layout, and the options of a call that belong to one", function()
    local x, layout = gk.zeros({ 1, 4, WIDTH }), gk.layout.causal({ rows = 4 })
    local bias = gk.sparse.from_dense(gk.zeros({ 1, 4, 4 }), layout)
    local why = " must be nil, since the layer chooses its own blocks, got "
    for _, name in ipairs(NAMES) do
      local layer = new_layer(name)
      refuses(name .. ": layout" .. why .. "a layout", layer, x, layout)
      refuses(name .. ": bias" .. why .. "a sparse", layer, x, nil, { bias = bias })
      refuses(name .. ": per" .. why .. '"batch"', layer, x, nil, { per = "batch" })
      refuses(name .. ":decode: layout" .. why, layer.decode, layer, x, layout, layer:cache(1, 4))
      refuses(name .. ": layout" .. why .. "a table", layer, x, { offset = 1 })
      refuses(":decode: layout" .. why .. "a table", layer.decode, layer, x, layer:cache(1, 4))
    end
  end)

  it("refuses to decode with another kind of cache, or if it is not causal", function()
    local x, moba = gk.zeros({ 1, 4, WIDTH }), new_layer("MoBA")
    local plain = nn.Attention(WIDTH, HEADS, { kv_heads = 2, head_size = 4 }):cache(1, 64)
    local wanted = "cache.pooled_keys must be [1, 2, 4, 4], as layer:cache makes it, got "
    refuses(wanted .. "nil", moba.decode, moba, x, nil, plain)
    local coarse = new_layer("MoBA", { block = 32 }):cache(1, 64)
    refuses(wanted .. "[1, 2, 2, 4]", moba.decode, moba, x, nil, coarse)
    assert.same({ 0, 0 }, { plain.length, coarse.length })
    local layer = new_layer("TopKAttention", { causal = false })
    refuses("this one has causal = false", layer.decode, layer, x, nil, layer:cache(1, 4))
  end)
end)
