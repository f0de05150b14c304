-- Products with quantised weights: each kernel in each format, on aligned and on ragged shapes.
-- quantized_products_spec.lua compares them with the products of the dequantised weights.
local gk = require("gk")
local inputs = require("support.inputs")

local call, exact, randn = inputs.call, inputs.exact, inputs.randn

local HALVES, BF16 = { "bf16", "f16" }, { "bf16" }
local ROUNDED = { element = 4, l2 = 1.5, cancels = true }
-- Where two dtypes or devices round one number to different FP8 codes, those are 1/8 apart.
local IN_FP8 = { element = 20, l2 = 4, cancels = true }

-- The codes are made from f32, so every dtype gets the same ones.
local function weight(shape, format)
  local w = randn(shape, { dtype = "f32", scale = shape[#shape] ^ -0.5 })
  return call("quantize", w, format)
end

-- No backward pass is run, so the tour meets none of cuBLAS's kernels.
local function plain_moe(...)
  return gk.moe(...)
end

local function gmm(case, format, sizes, n, k, options, settings)
  local rows = 0
  for _, size in ipairs(sizes) do
    rows = rows + size
  end
  options.trans_b, options.bias = true, options.bias ~= false and randn({ #sizes, n }) or nil
  settings.slack, settings.gradcheck = ROUNDED, false
  case("gmm", { randn({ rows, k }), weight({ #sizes, n, k }, format), sizes, options }, settings)
end

local function experts(case, formats, sizes, options, settings)
  local tokens, width, hidden, count, top_k = table.unpack(sizes)
  options.up_bias, options.down_bias = randn({ count, 2 * hidden }), randn({ count, width })
  settings.slack, settings.gradcheck = settings.slack or ROUNDED, false
  case("experts", {
    randn({ tokens, width }),
    call("sub", inputs.below(count + 1, { tokens, top_k }, "i32"), 1),
    inputs.positive({ tokens, top_k }),
    weight({ count, 2 * hidden, width }, formats[1]),
    weight({ count, width, hidden }, formats[2]),
    options,
  }, settings)
end

local function format_cases(case, format)
  local ragged, odd = format == "mxfp4" and 160 or 136, format == "mxfp4" and 32 or 21
  for _, size in ipairs({ { 1, 128, 1024 }, { 7, 37, ragged } }) do
    local rows, n, k = table.unpack(size)
    local options = { bias = randn({ 2 * n }), swiglu = true, norm = randn({ k }) }
    local x, w = randn({ rows, k }), weight({ 2 * n, k }, format)
    case("fused_linear", { x, w, options }, { dtypes = HALVES, slack = ROUNDED })
    case("matmul", { x, w, { trans_b = true } }, { dtypes = HALVES, slack = ROUNDED })
  end
  gmm(case, format, { 130, 0, 3 }, 256, 256, {}, { dtypes = HALVES })
  gmm(case, format, { 70, 0, 3, 300 }, 200, ragged, { act = "silu" }, {})
  gmm(case, format, { 9, 2 }, 13, odd, {}, { dtypes = HALVES })

  local both = { format, format }
  experts(case, both, { 1, 512, 128, 3, 4 }, {}, { dtypes = HALVES })
  experts(case, both, { 8, ragged, ragged, 5, 3 }, {}, { dtypes = HALVES })
  experts(case, both, { 200, 128, 128, 2, 2 }, {}, { dtypes = HALVES })
  experts(case, both, { 30, ragged, ragged, 5, 2 }, {}, {})
  experts(case, both, { 12, odd, odd, 2, 2 }, {}, { dtypes = HALVES })
  case("moe_of_few_tokens", {
    exact({ 2, ragged }),
    exact({ 4, ragged }, { scale = 0.25 }),
    weight({ 4, 64, ragged }, format),
    weight({ 4, ragged, 32 }, format),
    { top_k = 2 },
  }, { dtypes = HALVES, slack = ROUNDED, run = plain_moe })
end

local function fp8_cases(case)
  local both = { "fp8", "fp8" }
  gmm(case, "fp8", { 130, 0, 3 }, 256, 256, { fp8 = true }, { dtypes = HALVES })
  gmm(case, "fp8", { 70, 0, 3, 300 }, 200, 136, { fp8 = true, act = "silu" }, { dtypes = HALVES })
  gmm(case, "fp8", { 9, 2 }, 13, 21, { fp8 = true }, { dtypes = BF16 })
  local layers = { { 200, 128, 128, 2, 2 }, { 15, 136, 256, 5, 2 }, { 30, 136, 72, 5, 2 } }
  for _, sizes in ipairs(layers) do
    experts(case, both, sizes, { fp8 = true }, { dtypes = BF16, slack = IN_FP8 })
  end
end

local function equal_groups(count, size)
  local sizes = {}
  for g = 1, count do
    sizes[g] = size
  end
  return sizes
end

-- These have more tiles than an H100 has SMs, so a persistent block reuses its buffers.
local function large_cases(case)
  local function large(slack)
    return { dtypes = BF16, large = true, family = "large_quantized", slack = slack }
  end
  local sizes = {}
  for g = 1, 40 do
    sizes[g] = 9 + g % 2 * 61
  end
  gmm(case, "mxfp4", sizes, 2048, 32, {}, large())
  gmm(case, "fp8", sizes, 2048, 32, {}, large())
  gmm(case, "fp8", sizes, 2048, 32, { fp8 = true }, large())
  -- Tall groups are shared by pairs of blocks. Without a bias, FP8's stores overlap its steps.
  gmm(case, "fp8", equal_groups(10, 130), 2048, 32, {}, large())
  gmm(case, "fp8", equal_groups(20, 170), 2048, 256, { fp8 = true, bias = false }, large())
  gmm(case, "mxfp4", equal_groups(150, 3), 256, 160, {}, large())
  experts(case, { "fp8", "fp8" }, { 1000, 64, 128, 300, 2 }, {}, large())
  experts(case, { "fp8", "fp8" }, { 1000, 64, 128, 300, 2 }, { fp8 = true }, large(IN_FP8))
end

return function(case)
  for _, format in ipairs({ "fp8", "fp8_rows", "mxfp4" }) do
    format_cases(case, format)
  end
  experts(case, { "fp8", "mxfp4" }, { 3, 136, 96, 4, 2 }, {}, { dtypes = BF16 })
  experts(case, { "mxfp4", "fp8" }, { 3, 96, 136, 4, 2 }, {}, { dtypes = BF16 })
  fp8_cases(case)
  large_cases(case)

  local small = { small = true, gradcheck = false, dtypes = BF16, slack = ROUNDED, tour = false }
  local options = { trans_b = true, bias = randn({ 3 }), fp8 = true }
  case("matmul", { randn({ 9, 4 }), weight({ 3, 4 }, "fp8"), options }, small)
  gmm(case, "mxfp4", { 2, 1 }, 3, 32, {}, { small = true, dtypes = BF16, tour = false })
  experts(
    case,
    { "fp8", "fp8" },
    { 9, 4, 128, 2, 2 },
    { fp8 = true },
    { small = true, dtypes = BF16, slack = IN_FP8, tour = false }
  )
end
