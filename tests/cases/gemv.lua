-- The small-batch kernels.
local inputs = require("support.inputs")

local randn = inputs.randn

return function(case)
  local block = {
    norm = randn({ 8 }),
    eps = 0.01,
    residual = randn({ 2, 3 }),
    residual_scale = 0.5,
    bias = randn({ 6 }),
    swiglu = true,
  }
  case(
    "fused_linear",
    { randn({ 2, 8 }), randn({ 6, 8 }), block },
    { small = true, dtypes = { "bf16", "f32" }, slack = { element = 4, l2 = 4 } }
  )
end
