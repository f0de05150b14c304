-- A dense gated MLP: down(silu(gate) value), where `up` makes the gates and then the values.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

---@class gk.SwiGLU: gk.Module
---@field up gk.Linear its weight is [2 hidden, width], with the gates' rows first
---@field down gk.Linear
local SwiGLU = common.layer("SwiGLU", { inputs = 1 })

---@param width integer
---@param hidden integer
---@param options? {bias: boolean?, tf32: boolean?, dtype: string?, device: string?}
function SwiGLU:init(width, hidden, options, ...)
  check.arity("SwiGLU", options, ...)
  width, hidden = check.size(self.name, "width", width), check.size(self.name, "hidden", hidden)
  local chosen =
    common.options(self, options, { bias = { check.boolean, false }, tf32 = { check.boolean } })
  self.up = gk.nn.Linear(width, 2 * hidden, chosen)
  self.down = gk.nn.Linear(hidden, width, chosen)
end

---@param x gk.Tensor [..., width]
---@return gk.Tensor y like x
---@return table ctx
function SwiGLU:forward(x)
  local h, up = self.up:forward(x)
  local s, swiglu = gk.swiglu.forward(h)
  local y, down = self.down:forward(s)
  return y, { up = up, swiglu = swiglu, down = down }
end

---@param ctx table
---@param dy gk.Tensor
---@return gk.Tensor dx
function SwiGLU:backward(ctx, dy)
  if type(ctx) ~= "table" or not ctx.swiglu then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  end
  local dh <close> = gk.swiglu.backward(ctx.swiglu, self.down:backward(ctx.down, dy))
  return self.up:backward(ctx.up, dh)
end

return SwiGLU
