-- The dense product, which cuBLAS runs on a GPU unless it is one of gemv.lua's. Initcheck takes
-- some of cuBLAS's results for unwritten, so its cases stay out of the tour.
local inputs = require("support.inputs")
local references = require("support.references")

local randn = inputs.randn

local function reference(a, b, options)
  options = options or {}
  a = options.trans_a and a:transpose(-2, -1) or a
  b = options.trans_b and b:transpose(-2, -1) or b
  return references.linear(a, b, options.bias)
end

return function(case)
  local options = { small = true, reference = reference, tour = false }
  local both_transposed = { trans_a = true, trans_b = true }
  case("matmul", { randn({ 3, 4 }), randn({ 4, 5 }), { bias = randn({ 5 }) } }, options)
  case("matmul", { randn({ 2, 4, 3 }), randn({ 2, 5, 4 }), both_transposed }, options)
  case("matmul", { randn({ 2, 3, 4 }), randn({ 4, 5 }) }, options)

  for _, k in ipairs({ 256, 1000, 9000 }) do
    case("matmul", { randn({ 1, 37 }), randn({ 37, k }) }, { reference = reference, tour = false })
  end
end
