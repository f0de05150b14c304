-- Quantised tensors from and to floats, and from and to their parts.
local inputs = require("support.inputs")

local call, randn, view = inputs.call, inputs.randn, inputs.view

local F32 = { "f32" }

local function part(index, q)
  return (select(index, q:parts()))
end

return function(case)
  for _, format in ipairs({ "fp8", "fp8_rows", "mxfp4" }) do
    -- The second has edge blocks and padded scales, and the third padded codes.
    for i, shape in ipairs({
      { 3, 32 },
      { 2, 200, 672 },
      format ~= "mxfp4" and { 129, 1031 } or nil,
    }) do
      local w, small = randn(shape), i == 1
      local q = call("quantize", w, format)
      case("quantize", { w, format }, { small = small })
      for _, dtype in ipairs(small and F32 or inputs.FLOATS) do
        case("dequantize", { q, { dtype = dtype } }, { dtypes = F32, small = small })
      end
      local parts = { call(part, 1, q), call(part, 2, q), format }
      case("quantized", parts, { dtypes = F32, small = small })
    end
    case("quantize", { view(randn({ 130, 163 }), "narrow", 2, 2, 160), format })
  end
end
