-- One linear layer per group of rows, all computed by one grouped GEMM.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

---@class gk.GroupedLinear: gk.Module
---@field weight gk.Tensor [n_groups, out_features, in_features]
---@field bias gk.Tensor? [n_groups, out_features]
---@field act string?
---@field fp8 boolean? as for gk.gmm
---@field tf32 boolean? likewise
local GroupedLinear =
  common.layer("GroupedLinear", { inputs = 2, optional = { bias = true }, matrices = { "weight" } })

---@param in_features integer
---@param out_features integer
---@param n_groups integer
---@param options? {bias: boolean?, act: string?, tf32: boolean?, dtype: string?, device: string?}
function GroupedLinear:init(in_features, out_features, n_groups, options, ...)
  check.arity("GroupedLinear", options, ...)
  local inputs = check.size(self.name, "in_features", in_features)
  local outputs = check.size(self.name, "out_features", out_features)
  local groups = check.count(self.name, "n_groups", n_groups)
  local chosen, placement = common.options(self, options, {
    bias = { check.boolean, true },
    act = { check.choice(table.unpack(internal.activations)) },
    tf32 = { check.boolean },
  })
  self.act, self.tf32 = chosen.act, chosen.tf32
  self:add_parameter("weight", common.uniform({ groups, outputs, inputs }, inputs, placement))
  if chosen.bias then
    self:add_parameter("bias", common.uniform({ groups, outputs }, inputs, placement))
  end
end

---@param x gk.Tensor [rows, in_features], sorted by group
---@param sizes any the rows of each group, as gk.gmm takes them
---@return gk.Tensor y
---@return any ctx
function GroupedLinear:forward(x, sizes)
  common.check_input(self, x, self.weight:size(3))
  local options = { trans_b = true, bias = self.bias, act = self.act }
  options.fp8, options.tf32 = common.fp8(self, self.weight), common.tf32(self)
  return gk.gmm.forward(x, self:cast("weight", x), sizes, options)
end

---@param ctx any
---@param dy gk.Tensor
---@return gk.Tensor dx
function GroupedLinear:backward(ctx, dy)
  return (gk.gmm.backward_into(ctx, dy, nil, self:grad("weight"), self:grad("bias")))
end

function GroupedLinear:settings(...)
  check.arity("settings", self, ...)
  local groups, outputs, inputs = table.unpack(self.weight:shape())
  local options = { bias = self.bias ~= nil, act = self.act, fp8 = common.fp8(self, self.weight) }
  options.tf32 = common.tf32(self)
  return common.settings({ inputs, outputs, groups }, options, self.weight)
end

return GroupedLinear
