-- y = x / sqrt(mean(x^2) + eps) * weight, over the last axis.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

---@class gk.RMSNorm: gk.Module
---@field weight gk.Tensor [width]
---@field eps number
local RMSNorm = common.layer("RMSNorm", { inputs = 1 })

---@param width integer
---@param options? {eps: number?, dtype: string?, device: string?}
function RMSNorm:init(width, options, ...)
  check.arity("RMSNorm", options, ...)
  local shape = { check.size(self.name, "width", width) }
  local chosen, placement = common.options(self, options, { eps = { check.non_negative, 1e-5 } })
  self.eps = chosen.eps
  self:add_parameter("weight", gk.ones(shape, placement))
end

---@param x gk.Tensor
---@return gk.Tensor y
---@return any ctx
function RMSNorm:forward(x)
  common.check_input(self, x, self.weight:size(1))
  return gk.rms_norm.forward(x, self.weight, { eps = self.eps })
end

---@param ctx any
---@param dy gk.Tensor
---@return gk.Tensor dx
function RMSNorm:backward(ctx, dy)
  return (gk.rms_norm.backward_into(ctx, dy, nil, self:grad("weight")))
end

function RMSNorm:settings(...)
  check.arity("settings", self, ...)
  return common.settings(self.weight:shape(), { eps = self.eps }, self.weight)
end

return RMSNorm
