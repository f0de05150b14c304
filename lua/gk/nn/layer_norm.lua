-- y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, over the last axis.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

---@class gk.LayerNorm: gk.Module
---@field weight gk.Tensor [width]
---@field bias gk.Tensor? [width]
---@field eps number
local LayerNorm = common.layer("LayerNorm", { inputs = 1, optional = { bias = true } })

---@param width integer
---@param options? {eps: number?, bias: boolean?, dtype: string?, device: string?}
function LayerNorm:init(width, options, ...)
  check.arity("LayerNorm", options, ...)
  local shape = { check.size(self.name, "width", width) }
  local chosen, placement = common.options(self, options, {
    eps = { check.non_negative, 1e-5 },
    bias = { check.boolean, true },
  })
  self.eps = chosen.eps
  self:add_parameter("weight", gk.ones(shape, placement))
  if chosen.bias then
    self:add_parameter("bias", gk.zeros(shape, placement))
  end
end

---@param x gk.Tensor
---@return gk.Tensor y
---@return any ctx
function LayerNorm:forward(x)
  common.check_input(self, x, self.weight:size(1))
  return gk.layer_norm.forward(x, self.weight, self.bias, { eps = self.eps })
end

---@param ctx any
---@param dy gk.Tensor
---@return gk.Tensor dx
function LayerNorm:backward(ctx, dy)
  return (gk.layer_norm.backward_into(ctx, dy, nil, self:grad("weight"), self:grad("bias")))
end

function LayerNorm:settings(...)
  check.arity("settings", self, ...)
  local options = { eps = self.eps, bias = self.bias ~= nil }
  return common.settings(self.weight:shape(), options, self.weight)
end

return LayerNorm
