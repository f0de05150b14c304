-- y = x weight^T + bias, for x of shape [..., in_features].
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

---@class gk.Linear: gk.Module
---@field weight gk.Tensor [out_features, in_features]
---@field bias gk.Tensor? [out_features]
---@field fp8 boolean? as for gk.matmul
---@field tf32 boolean? likewise
local Linear =
  common.layer("Linear", { inputs = 1, optional = { bias = true }, matrices = { "weight" } })

---@param in_features integer
---@param out_features integer
---@param options? {bias: boolean?, tf32: boolean?, dtype: string?, device: string?}
function Linear:init(in_features, out_features, options, ...)
  check.arity("Linear", options, ...)
  local inputs = check.size(self.name, "in_features", in_features)
  local outputs = check.size(self.name, "out_features", out_features)
  local chosen, placement =
    common.options(self, options, { bias = { check.boolean, true }, tf32 = { check.boolean } })
  self.tf32 = chosen.tf32
  self:add_parameter("weight", common.uniform({ outputs, inputs }, inputs, placement))
  if chosen.bias then
    self:add_parameter("bias", common.uniform({ outputs }, inputs, placement))
  end
end

---@param x gk.Tensor
---@return gk.Tensor y
---@return any ctx
function Linear:forward(x)
  common.check_input(self, x, self.weight:size(2))
  local weight = self:cast("weight", x) --[[@as gk.Tensor]]
  local options = { trans_b = true, bias = self:cast("bias", x), fp8 = common.fp8(self, weight) }
  options.tf32 = common.tf32(self)
  return gk.matmul.forward(x, weight, options)
end

---@param ctx any
---@param dy gk.Tensor
---@return gk.Tensor dx
function Linear:backward(ctx, dy)
  return (gk.matmul.backward_into(ctx, dy, nil, self:grad("weight"), self:grad("bias")))
end

function Linear:settings(...)
  check.arity("settings", self, ...)
  local sizes = { self.weight:size(2), self.weight:size(1) }
  local options = { bias = self.bias ~= nil, fp8 = common.fp8(self, self.weight) }
  options.tf32 = common.tf32(self)
  return common.settings(sizes, options, self.weight)
end

return Linear
