-- A stand-in for a head whose rows of 16-bit logits would not start at multiples of 16 bytes, as
-- with a vocabulary of 49,155: on such rows a GPU's GEMMs take seven times as long. It has a few
-- more classes, whose logits are -inf, so the loss and its gradients stay the same.
local gk, internal = ...
local Linear = internal.load("nn/linear")
local plain = internal.load("nn/plain")

local ALIGNMENT = 8

---@class gk.PaddedHead
---@field head gk.Linear
---@field weight gk.Tensor
---@field grad gk.Tensor? of that weight, from the first backward pass on
local Padded = {}
Padded.__index = Padded

local function masked(self, logits, ...)
  local classes = self.head.weight:size(1)
  logits:narrow(2, classes + 1, logits:size(2) - classes):fill_(-math.huge)
  return logits, ...
end

function Padded:__call(x)
  return masked(self, gk.matmul(x, self.weight, { trans_b = true }))
end

---@param x gk.Tensor [rows, width]
---@return gk.Tensor logits
---@return gk.Ctx
function Padded:forward(x)
  return masked(self, gk.matmul.forward(x, self.weight, { trans_b = true }))
end

---@param ctx gk.Ctx
---@param dlogits gk.Tensor
---@return gk.Tensor dx
function Padded:backward(ctx, dlogits)
  if not self.grad and not self.head:is_frozen("weight") then
    self.grad = gk.keep(gk.zeros(self.weight:shape(), { device = self.weight:device() }))
  end
  return (gk.matmul.backward_into(ctx, dlogits, nil, self.grad or false))
end

---Hands the gradient to the head.
function Padded:__close()
  local _ <close> = self.weight
  local grad <close> = self.grad
  if grad then
    local own <close> = grad:narrow(1, 1, self.head.weight:size(1))
    self.head:grad("weight"):add_(own)
  end
end

---@param head any
---@param x gk.Tensor its input
---@param labels gk.Tensor
---@return gk.PaddedHead? padded nil if the head needs none, or is not a plain Linear
return function(head, x, labels)
  local weight = getmetatable(head) == Linear and plain.is_built_in(head) and head.weight
  if not weight or head.bias or x:dtype() == "f32" or weight:size(1) % ALIGNMENT == 0 then
    return nil
  elseif weight:is_quantized() then -- padding would widen it
    return nil
  end
  local classes, width = table.unpack(weight:shape())
  local extra, placement = -classes % ALIGNMENT, { dtype = x:dtype(), device = x:device() }
  local padded = gk.scope(function()
    -- The loss itself would no longer refuse a label just past the last class.
    gk.index_select(weight:narrow(2, 1, 1), 1, gk.maximum(labels, 0))
    return gk.cat({ weight:to(x:dtype()), gk.zeros({ extra, width }, placement) }, 1)
  end)
  return setmetatable({ head = head, weight = padded }, Padded)
end
