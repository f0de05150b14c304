-- gk.dropout as a layer, which `eval` switches off.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

---@class gk.Dropout: gk.Module
---@field p number
local Dropout = common.layer("Dropout", { inputs = 1 })

---@param p number? the share of elements that become 0; 0.5 by default
function Dropout:init(p, ...)
  check.arity("Dropout", p, ...)
  self.p, self.training = p == nil and 0.5 or check.share(self.name, "p", p), true
end

---@param x gk.Tensor
---@return gk.Tensor y
---@return any ctx
function Dropout:forward(x)
  return gk.dropout.forward(x, self.p, { training = self.training })
end

---@param ctx any
---@param dy gk.Tensor
---@return gk.Tensor dx
function Dropout:backward(ctx, dy) -- luacheck: no unused args
  return (gk.dropout.backward(ctx, dy))
end

function Dropout:settings(...)
  check.arity("settings", self, ...)
  return ("%s%s"):format(self.p, self.training and "" or ", off")
end

return Dropout
