-- The options of nn.Attention, alone and in random combinations, against dense ops.
local compare = require("support.compare")
local gk = require("gk")
local support = require("support")

local L, nn = gk.layout, gk.nn
local disturbed, pick = support.disturbed, support.pick
local close, noise, refuses = support.close, support.noise, support.refuses

local WIDTH, HEADS = 8, 4
local YARN =
  { rope_type = "yarn", factor = 8, original_max_position_embeddings = 16, beta_fast = 2 }
local LLAMA3 = {
  rope_type = "llama3",
  rope_theta = 50,
  factor = 8,
  low_freq_factor = 1,
  high_freq_factor = 4,
  original_max_position_embeddings = 32,
}

local OPTIONS = {
  { "a bias on the first linear layer", { qkv_bias = true } },
  { "a bias on the last linear layer", { bias = true, qkv_bias = false } },
  { "norms for each head", { qk_norm = "head", eps = 0.1 } },
  { "norms over all heads", { qk_norm = "all" } },
  { "a clamp", { clamp = 0.75 } },
  { "norms and then a clamp", { qk_norm = "all", clamp = 0.75 } },
  { "norms and a clamp with no positions", { qk_norm = "head", clamp = 0.75, rotary = false } },
  { "YaRN", { rotary = { base = 50, scaling = YARN } } },
  {
    "YaRN on some features, after norms",
    { qk_norm = "head", rotary = { features = 2, scaling = YARN } },
  },
  { "the Llama 3 rule", { rotary = { scaling = LLAMA3, interleaved = true } } },
  {
    "the default rule",
    { rotary = { scaling = { rope_theta = 9, partial_rotary_factor = 0.7 } } },
  },
  { "a softcap", { softcap = 0.5 } },
  { "sinks", { sinks = true } },
  { "smaller values", { value_size = 3 } },
  { "larger values, and norms", { value_size = 10, qk_norm = "all", clamp = 1 } },
  { "a relative bias", { relative_bias = 4 } },
  { "a relative bias for the past", { relative_bias = 3, relative_first = -3 } },
}

local EVERYTHING = {
  qkv_bias = true,
  qk_norm = "head",
  clamp = 1.5,
  rotary = { scaling = YARN },
  softcap = 2,
  sinks = true,
  value_size = 4,
  relative_bias = 3,
}

local function window(rows, left)
  return L.window({ rows = rows, block = 4, left = left or 4, right = 0 })
end

local function settings_of(options)
  local settings = { kv_heads = 2, head_size = 6 }
  for key, value in pairs(options) do
    settings[key] = value
  end
  return settings
end

local function new_layer(options)
  return disturbed(nn.Attention(WIDTH, HEADS, settings_of(options)))
end

-- ---- The layer from dense ops, its options and its state ----

local function linear(state, name, x, has_bias)
  local y = gk.matmul(x, state[name .. ".weight"], { trans_b = true })
  assert.equal(has_bias, state[name .. ".bias"] ~= nil)
  return has_bias and y + state[name .. ".bias"] or y
end

local function rms_norm(x, weight, eps)
  return x / ((x * x):mean(-1, { keepdim = true }) + (eps or 1e-5)):sqrt() * weight
end

local function rotated(x, rotary)
  if rotary == false then
    return x
  end
  rotary = rotary or {}
  local own = { base = rotary.base, features = rotary.features }
  local frequencies, scale = gk.rotary_frequencies(x:size(-1), rotary.scaling, own)
  return gk.rotary(
    x,
    { frequencies = frequencies, scale = scale, interleaved = rotary.interleaved }
  )
end

-- An array of heads, each [batch, length, size].
local function heads_of(rows, size, weight, o)
  rows = weight and o.qk_norm == "all" and rms_norm(rows, weight, o.eps) or rows
  return support.array(rows:size(3) // size, function(h)
    local head = rows:narrow(3, (h - 1) * size + 1, size)
    head = weight and o.qk_norm == "head" and rms_norm(head, weight, o.eps) or head
    return o.clamp and head:clamp(-o.clamp, o.clamp) or head
  end)
end

local function relative_scores(biases, length, first)
  first = first or -((#biases - 1) // 2)
  return gk.tensor(
    support.array(length, function(query)
      return support.array(length, function(key)
        return biases[math.min(math.max(key - query - first + 1, 1), #biases)]
      end)
    end),
    { dtype = "f32" }
  )
end

local function probabilities(state, o, h, scores, layout)
  local batch, length = scores:size(1), scores:size(2)
  scores = o.softcap and (scores / o.softcap):tanh() * o.softcap or scores
  if o.relative_bias then
    scores = scores + relative_scores(state.relative_bias[h]:totable(), length, o.relative_first)
  end
  scores = layout and gk.where(layout:to_mask(), scores, -math.huge) or scores
  if o.sinks then
    scores = gk.cat({ scores, state.sinks:narrow(1, h, 1):expand({ batch, length, 1 }) }, 3)
  end
  return gk.softmax(scores):narrow(3, 1, length)
end

local function split(fused, state, o)
  local size, value_size = o.head_size, o.value_size or o.head_size
  local q_width, k_width = HEADS * size, o.kv_heads * size
  local values = fused:narrow(3, q_width + k_width + 1, o.kv_heads * value_size)
  return heads_of(fused:narrow(3, 1, q_width), size, state["q_norm.weight"], o),
    heads_of(fused:narrow(3, q_width + 1, k_width), size, state["k_norm.weight"], o),
    heads_of(values, value_size, nil, o)
end

-- `layouts` has the layout of each key head, or one for all, or none.
local function reference(state, options, x, layouts)
  local o = settings_of(options)
  local scale = o.scale or o.head_size ^ -0.5
  local function has_bias(own)
    return own or own == nil and o.bias == true
  end
  local q, k, v = split(linear(state, "qkv", x, has_bias(o.qkv_bias)), state, o)
  local outputs = support.array(HEADS, function(h)
    local shared = math.ceil(h * o.kv_heads / HEADS)
    local scores =
      gk.matmul(rotated(q[h], o.rotary), rotated(k[shared], o.rotary), { trans_b = true })
    local layout = layouts[shared] or layouts[1]
    return gk.matmul(probabilities(state, o, h, scores * scale, layout), v[shared])
  end)
  return linear(state, "out", gk.cat(outputs, 3), has_bias(o.out_bias))
end

-- ---- Checks ----

local function decodes(layer, x, layout, options)
  local whole, cache = layer(x, layout, options), layer:cache(x:size(1), x:size(2) + 2)
  for _, count in ipairs({ 3, 1, 0, x:size(2) - 4 }) do
    local first = cache.length + 1
    local new = layer:decode(x:narrow(2, first, count), layout, cache, options)
    close(new, whole:narrow(2, first, count))
  end
end

-- Finite differences fail at a kink, so a clamp's bound first moves into the widest gap near it.
local function gradcheck(layer, x, ...)
  local bound = layer.clamp
  if bound then
    local o =
      { head_size = layer.head_size, value_size = layer.value_size, kv_heads = layer.kv_heads }
    o.qk_norm, o.eps = layer.qk_norm, layer.q_norm and layer.q_norm.eps
    local q, k, v = split(layer.qkv(x), layer:state(), o)
    local all = gk.cat({ gk.cat(q, 3), gk.cat(k, 3), gk.cat(v, 3) }, 3)
    local sizes, widest = support.numbers(all:abs():clamp(0.8 * bound, 1.2 * bound)), 0
    table.sort(sizes)
    for i = 2, #sizes do
      if sizes[i] - sizes[i - 1] > widest then
        widest, layer.clamp = sizes[i] - sizes[i - 1], (sizes[i] + sizes[i - 1]) / 2
      end
    end
  end
  gk.gradcheck(layer, x, ...)
  layer.clamp = bound
end

local function works(options)
  local layer, x, layout = new_layer(options), noise({ 2, 9, WIDTH }) * 2, window(9)
  close(layer(x, layout), reference(layer:state(), options, x, { layout }))
  decodes(layer, x, layout)
  gradcheck(layer, noise({ 2, 4, WIDTH }) * 2, window(4), { offset = 3 })
end

support.on_each_device("nn.Attention", function(device)
  before_each(function()
    math.randomseed(8)
    gk.seed(8)
  end)

  for _, case in ipairs(OPTIONS) do
    it("has the result, the gradients and the decoding of " .. case[1], function()
      works(case[2])
    end)
  end

  it("has them for random combinations", function()
    for _ = 1, device == "cpu" and 12 or 2 do -- finite differences wait for a GPU at every element
      local rotary = { features = pick(nil, 2), interleaved = pick(false, true) }
      rotary.scaling = pick(nil, YARN, LLAMA3, { rope_type = "linear", factor = 3 })
      works({
        kv_heads = pick(1, 2, 4),
        head_size = pick(4, 6, 16),
        bias = pick(false, true),
        qkv_bias = pick(nil, false, true),
        out_bias = pick(nil, false, true),
        qk_norm = pick(nil, "head", "all"),
        eps = pick(nil, 0.01),
        clamp = pick(nil, 1),
        rotary = pick(false, rotary, rotary),
        scale = pick(nil, 0.3),
        value_size = pick(nil, 3, 8),
        softcap = pick(nil, 1.5),
        sinks = pick(false, true),
        relative_bias = pick(nil, 1, 5),
      })
    end
  end)

  it("sees every key if there is no layout", function()
    local layer, x = new_layer(EVERYTHING), noise({ 2, 7, WIDTH }) * 2
    close(layer(x), reference(layer:state(), EVERYTHING, x, {}))
    gradcheck(layer, x:narrow(2, 1, 3):clone())
    local cache = layer:cache(2, 7)
    close(layer:decode(x:narrow(2, 1, 5), nil, cache), layer(x:narrow(2, 1, 5)))
    close(layer:decode(x:narrow(2, 6, 2), nil, cache), layer(x):narrow(2, 6, 2))
  end)

  it("takes a layout for each key head", function()
    local layer, x = new_layer(EVERYTHING), noise({ 3, 9, WIDTH }) * 2
    local layouts, per = { window(9, 1), window(9, 6) }, { per = "kv_head" }
    close(layer(x, L.stack(layouts), per), reference(layer:state(), EVERYTHING, x, layouts))
    decodes(layer, x, L.stack(layouts), per)
    gradcheck(layer, x:narrow(1, 1, 1):clone(), L.stack(layouts), per)
  end)

  it("gives the gradient of a sparse bias beside those of its own parameters", function()
    local bias = gk.sparse.from_dense(noise({ 1, 4, 4 }), window(4))
    gradcheck(new_layer(EVERYTHING), noise({ 1, 4, WIDTH }), window(4), { bias = bias })
  end)

  it("takes an empty batch, and a sequence with no positions", function()
    for _, options in ipairs({ EVERYTHING, { qk_norm = "all" }, { clamp = 1 } }) do
      for _, shape in ipairs({ { 0, 5, WIDTH }, { 2, 0, WIDTH } }) do
        local layer = new_layer(options)
        local y, ctx = layer:forward(gk.zeros(shape), window(shape[2]))
        assert.same(shape, layer:backward(ctx, y):shape())
      end
    end
  end)

  it("can run one backward pass twice", function()
    local layer, x = new_layer(EVERYTHING), noise({ 2, 5, WIDTH })
    local _, ctx = layer:forward(x, window(5))
    close(layer:backward(ctx, x), layer:backward(ctx, x), 0)
  end)

  it("norms and turns a head in one kernel as it does in two", function()
    local OwnNorm = nn.RMSNorm:extend("OwnNorm") -- which the layer cannot fuse
    for turn, size in ipairs({ 2, 8, 16, 32, 64, 128, 256 }) do
      local dtype, rotary = support.FLOAT_TYPES[turn % 3 + 1], { interleaved = turn % 2 == 0 }
      rotary.scaling = turn > 4 and YARN or nil
      local options = { head_size = size, kv_heads = 1, qk_norm = "head", eps = 0.1 }
      options.rotary = rotary
      local fused, apart = new_layer(options), new_layer(options)
      apart.q_norm, apart.k_norm = OwnNorm(size, { eps = 0.1 }), OwnNorm(size, { eps = 0.1 })
      apart:load_state(fused:state())
      local x, call = noise({ 2, 7, WIDTH }):to(dtype), { positions = gk.randint(99, { 2, 7 }) }
      local function run(layer)
        local y, ctx = layer:forward(x, nil, call)
        return { y, layer:backward(ctx, x), layer.q_norm:grad("weight") }
      end
      local got, tolerance = run(fused), support.TOLERANCE[dtype]
      for i, want in ipairs(run(apart)) do
        local floor = compare.largest(want) / 2
        close(got[i], want, { element = 2 * tolerance, l2 = tolerance, floor = floor })
      end
    end
  end)

  it("follows a 16-bit input, with 16-bit parameters or f32 ones", function()
    -- Without a clamp, whose gradient jumps where a rounding crosses its bound.
    local options = settings_of(EVERYTHING)
    options.head_size, options.value_size, options.clamp = 64, nil, nil
    local x, dy, layout = noise({ 2, 20, WIDTH }), noise({ 2, 20, WIDTH }), window(20)
    local function run(layer, dtype)
      layer:zero_grad()
      local y, ctx = layer:forward(x:to(dtype), layout)
      return { y, layer:backward(ctx, dy:to(dtype)), layer.k_norm:grad("weight"):clone() }
    end
    for _, dtype in ipairs({ "f16", "bf16" }) do
      local layer = new_layer(options):to(dtype):to("f32")
      local want = run(layer, "f32")
      for _, parameters in ipairs({ "f32", dtype }) do
        local got, tolerance = run(layer:to(parameters), dtype), support.TOLERANCE[dtype]
        assert.same({ dtype, dtype }, { got[1]:dtype(), got[2]:dtype() })
        for i = 1, #want do
          -- Two GEMMs around the attention mix the rounding errors of all rows and heads.
          local floor = compare.largest(want[i]) / 2
          close(got[i], want[i], { element = 2 * tolerance, l2 = tolerance, floor = floor })
        end
      end
    end
  end)

  it("keeps its frequencies exact through casts, and on the device of its weights", function()
    local layer, x = new_layer(EVERYTHING), noise({ 1, 5, WIDTH })
    local y, frequencies = layer(x, window(5)), layer.frequencies:totable()
    close(layer:to("cpu")(x:to("cpu"), window(5)), y)
    close(layer:to(device)(x, window(5)), y, 0)
    local settings = settings_of(EVERYTHING)
    settings.device = "cpu"
    local adopter = nn.skip_init(nn.Attention, WIDTH, HEADS, settings)
    adopter:load_state(layer:state(), { assign = true })
    close(adopter(x, window(5)), y, 0)
    close(adopter(x, window(5)), y, 0)
    assert.same(frequencies, layer:to("bf16").frequencies:totable())
  end)

  it("trains and decodes under LoRA, which freezes the rest", function()
    local layer = disturbed(nn.LoRA(new_layer(EVERYTHING), { rank = 2 }))
    local x = noise({ 2, 6, WIDTH })
    assert.equal(4, #layer:parameters())
    gradcheck(layer, x, window(6))
    decodes(layer, x, window(6))
    local y = layer(x, window(6))
    close(reference(layer:merge():state(), EVERYTHING, x, { window(6) }), y)
  end)

  it("trains in a graph as it does without one", function()
    local function train(wrap)
      math.randomseed(3)
      gk.seed(3)
      local layer, x, layout = new_layer(EVERYTHING), noise({ 2, 6, WIDTH }), window(6)
      local optimizer, positions = gk.optim.SGD(layer:parameters(), { lr = 0.01 }), gk.arange(6)
      local step = wrap(function()
        local y, ctx = layer:forward(x, layout, { positions = positions })
        layer:backward(ctx, y)
        optimizer:step()
        optimizer:zero_grad()
      end)
      for _ = 1, 4 do
        step()
        positions:mul_(2)
      end
      return layer:state()
    end
    local want = train(function(step)
      return step
    end)
    for name, got in pairs(train(gk.capture)) do
      close(got, want[name], 0)
    end
  end)
end)

describe("nn.Attention", function()
  before_each(function()
    gk.set_device("cpu")
  end)

  it("has a state with the names of its options' parameters, and no frequencies", function()
    local function shapes(options)
      local by_name = {}
      for name, value in pairs(new_layer(options):state()) do
        by_name[name] = value:shape()
      end
      return by_name
    end
    local options = { out_bias = true, qk_norm = "all", sinks = true, relative_bias = 3 }
    options.value_size, options.rotary = 5, { scaling = YARN }
    assert.same({
      ["qkv.weight"] = { 46, 8 },
      ["out.weight"] = { 8, 20 },
      ["out.bias"] = { 8 },
      ["q_norm.weight"] = { 24 },
      ["k_norm.weight"] = { 12 },
      sinks = { 4 },
      relative_bias = { 4, 3 },
    }, shapes(options))
    assert.same({ 6 }, shapes({ qk_norm = "head" })["k_norm.weight"])
  end)

  it("prints them", function()
    local options = { qk_norm = "head", eps = 0.5, clamp = 8, sinks = true, value_size = 2 }
    options.rotary = { scaling = LLAMA3 }
    local text = tostring(new_layer(options))
    local parts = { "clamp = 8", "qk_norm = head", "sinks = true", "value_size = 2" }
    for _, part in ipairs({
      "rotary.rule = llama3",
      "q_norm: RMSNorm(6, eps = 0.5",
      table.unpack(parts),
    }) do
      assert.matches(part, text, 1, true)
    end
  end)

  it("refuses wrong options", function()
    for message, options in pairs({
      ["qk_norm must be one of head, all, got true"] = { qk_norm = true },
      ["eps must be a finite number of at least 0, got -1"] = { qk_norm = "head", eps = -1 },
      ["clamp must be a finite number above 0, got 0"] = { clamp = 0 },
      ["softcap must be a finite number above 0, got inf"] = { softcap = math.huge },
      ["out_bias must be true or false, got 1"] = { out_bias = 1 },
      ["sinks must be true or false, got 4"] = { sinks = 4 },
      ["value_size must be an integer of at least 1, got 0"] = { value_size = 0 },
      ["relative_bias must be an integer of at least 1, got true"] = { relative_bias = true },
      ["relative_first must be an integer, got 0.5"] = { relative_bias = 3, relative_first = 0.5 },
      ["relative_first needs relative_bias, got -2 alone"] = { relative_first = -2 },
      ['Attention: rope_type must be one of default, linear, llama3, yarn, got "dynamic"'] = {
        rotary = { scaling = { rope_type = "dynamic", factor = 2 } },
      },
      ["base is 100, but rope_theta makes it 50"] = { rotary = { base = 100, scaling = LLAMA3 } },
    }) do
      refuses(message, new_layer, options)
    end
  end)

  it("starts its sinks at 0, even under skip_init", function()
    local layer = nn.skip_init(nn.Attention, WIDTH, HEADS, { sinks = true })
    layer:load_state(nn.Attention(WIDTH, HEADS):state(), { partial = true })
    close(layer.sinks, { 0, 0, 0, 0 }, 0)
  end)

  it("refuses a cache with values of another size", function()
    local layer, cache = new_layer({ value_size = 4 }), new_layer({}):cache(1, 4)
    local message = "the cache has values of 6 features, but the layer's value_size is 4"
    refuses(message, layer.decode, layer, noise({ 1, 2, WIDTH }), window(4), cache)
  end)
end)
