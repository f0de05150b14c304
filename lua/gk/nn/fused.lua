-- A layer with the norm before it and the residual after it, as decoding runs it: in the fused ops
-- if both are gk's own plain layers in the activations' dtype, and else by calling them.
local gk, internal = ...
local common = internal.load("nn/common")
local Linear = internal.load("nn/linear")
local plain = internal.load("nn/plain")
local RMSNorm = internal.load("nn/rms_norm")
local SwiGLU = internal.load("nn/swiglu")
local unset = internal.load("nn/unset")

local fused = {}

---residual + scale layer(norm(x)), on the parameters that the layers had when it was made.
---@alias gk.Stage fun(x: gk.Tensor, residual: gk.Tensor?): gk.Tensor

---Whether all these parameters have values in that dtype, are quantised, or are absent.
---@param dtype string
---@param ... gk.Tensor?
---@return boolean
function fused.are_in(dtype, ...)
  for _, t in pairs({ ... }) do
    if t:dtype() ~= dtype and not t:is_quantized() or unset.tensors[t] then
      return false
    end
  end
  return true
end

---Whether an op can stand for this norm.
---@param norm any
---@param dtype string
---@return boolean
function fused.takes_norm(norm, dtype)
  return getmetatable(norm) == RMSNorm
    and plain.is_built_in(norm)
    and fused.are_in(dtype, norm.weight)
end

---The stage that calls op(x, options), with the norm and the residual among the options.
---@param op fun(x: gk.Tensor, options: table): gk.Tensor
---@param options table
---@param norm gk.RMSNorm?
---@param scale number
---@return gk.Stage
function fused.stage_of_op(op, options, norm, scale)
  options.norm, options.eps = norm and norm.weight, norm and norm.eps
  options.residual_scale = scale ~= 1 and scale or nil
  return function(x, residual)
    options.residual = residual
    return op(x, options)
  end
end

local function of_linear(layer, dtype, norm, scale, is_swiglu)
  local weight = getmetatable(layer) == Linear and layer.weight
  local function op(x, options)
    return gk.fused_linear(x, weight, options)
  end
  return weight
    and fused.are_in(dtype, weight, layer.bias)
    and fused.stage_of_op(
      op,
      { bias = layer.bias, swiglu = is_swiglu, fp8 = common.fp8(layer, weight) },
      norm,
      scale
    )
end

---By class, what makes the fused stage of a layer that runs none of a script's code, if it has one.
---@type table<table, fun(layer: any, dtype: string, norm: gk.RMSNorm?, scale: number): gk.Stage?>
fused.makers = { [Linear] = of_linear }

fused.makers[SwiGLU] = function(layer, dtype, norm, scale)
  local up, down =
    of_linear(layer.up, dtype, norm, 1, true), of_linear(layer.down, dtype, nil, scale)
  return up and down and function(x, residual)
    return down(up(x), residual)
  end or nil
end

---@param layer any
---@param dtype string of the activations
---@param norm any? a layer
---@param scale number
---@return gk.Stage
function fused.stage(layer, dtype, norm, scale)
  local make = fused.makers[getmetatable(layer)]
  local can_fuse = make and plain.is_built_in(layer) and (not norm or fused.takes_norm(norm, dtype))
  return can_fuse and scale ~= 0 and make(layer, dtype, norm, scale)
    or function(x, residual)
      local y = layer(norm and norm(x) or x)
      if scale == 1 then
        return residual and residual + y or y
      end
      return residual and internal.add_scaled(residual, y, scale) or y * scale
    end
end

return fused
