local gk = require("gk")
local inputs = require("support.inputs")

local randn = inputs.randn

local function reference(x, options)
  options = options or {}
  local half = x:size(-1) / 2
  local positions = options.positions or gk.arange(x:size(-2)):reshape({ 1, -1 })
  local frequencies = options.frequencies and options.frequencies:to("f32")
    or 10000 ^ (gk.arange(half) / -half)
  local angles = positions:reshape({ #positions, -1, 1 }) * frequencies
  local a, b = x:narrow(-1, 1, half), x:narrow(-1, half + 1, half)
  local cosine, sine = angles:cos() * (options.scale or 1), angles:sin() * (options.scale or 1)
  return gk.cat({ a * cosine - b * sine, a * sine + b * cosine }, -1)
end

local function scaled(pairs, dtype)
  local frequencies = inputs.positive({ pairs }, { dtype = "f32", scale = 0.25 })
  return { frequencies = inputs.view(frequencies, "to", dtype), scale = 1.25 }
end

-- The keys that a layer caches are normed and turned by one kernel. Its projection only copies x.
local function cached_keys(x, weight)
  local batch, length, width = table.unpack(x:shape())
  local layer = gk.nn.Attention(width, width // #weight, { qk_norm = "head" })
  local identity = gk.eq(gk.arange(width), gk.arange(width):unsqueeze(2))
  layer.qkv.weight:copy_(gk.cat({ identity, identity, identity }, 1))
  layer.k_norm.weight:copy_(weight)
  local cache = layer:cache(batch, length)
  layer:decode(x, nil, cache)
  return cache.keys
end

local function normed_reference(x, weight)
  local heads = x:reshape({ x:size(1), x:size(2), -1, #weight }):transpose(2, 3)
  return reference(gk.rms_norm(heads, weight))
end

return function(case)
  for _, size in ipairs({ 8, 16, 128 }) do
    case(
      "normed_rotary",
      { randn({ 2, 9, 5 * size }), inputs.positive({ size }) },
      { run = cached_keys, reference = normed_reference, dtypes = { "f32" }, family = "dense" }
    )
  end
  local small = { small = true, reference = reference, family = "dense" }
  case("rotary", { randn({ 2, 3, 4 }) }, small)
  case("rotary", { randn({ 2, 3, 4 }), { positions = inputs.below(9, { 2, 3 }) } }, small)
  case(
    "rotary",
    { randn({ 2, 3, 4 }), scaled(2, "f32") },
    { small = true, gradcheck = false, reference = reference, family = "dense" }
  )
  case(
    "rotary",
    { randn({ 2, 9, 32 }), scaled(16, "f64") },
    { reference = reference, family = "dense" }
  )
  case(
    "rotary",
    { randn({ 2, 9, 6 }), scaled(3, "f64") },
    { reference = reference, family = "dense" }
  )
  case("rotary", { randn({ 2, 9, 32 }) }, { reference = reference, family = "dense" })
  case("rotary", { randn({ 2, 9, 6 }) }, { reference = reference, family = "dense" })
end
