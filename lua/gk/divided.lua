-- Which tensors are one rank's part of a larger one. Such a tensor is divided along its first axis,
-- as gk.dist.share says.
local gk = ...

local divided = {}

local wholes = setmetatable({}, { __mode = "k" })

---Notes that a tensor is this rank's part of `whole` rows. Without `whole`, it notes nothing.
---@param t gk.Tensor
---@param whole integer?
---@return gk.Tensor t
function divided.mark(t, whole)
  wholes[t] = whole
  return t
end

---The rows of all ranks together, or nil if the tensor is not divided.
---@param t gk.Tensor
---@return integer?
function divided.whole(t)
  return wholes[t]
end

---A view of this rank's rows of a whole tensor.
---@param t gk.Tensor
---@return gk.Tensor
function divided.own_part(t)
  return t:narrow(1, gk.dist.share(t:size(1)))
end

return divided
