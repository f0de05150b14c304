-- Which tensors are one rank's shard of a larger one. The larger is split along its first axis,
-- as gk.dist.share says.
local gk = ...

local sharded = {}

local totals = setmetatable({}, { __mode = "k" })

---Notes that a tensor is this rank's shard of `total` rows. Without `total`, it notes nothing.
---@param t gk.Tensor
---@param total integer?
---@return gk.Tensor t
function sharded.mark(t, total)
  totals[t] = total
  return t
end

---The rows of all ranks together, or nil if the tensor is not sharded.
---@param t gk.Tensor
---@return integer?
function sharded.total_rows(t)
  return totals[t]
end

---The shape of all ranks' rows together.
---@param t gk.Tensor
---@return integer[]
function sharded.whole_shape(t)
  local shape = t:shape()
  shape[1] = totals[t] or shape[1]
  return shape
end

---fn(t), for a function that works along the first axis. A quantised stack of matrices has no
---views, so it passes as its codes and its scales.
---@param t gk.Tensor
---@param fn fun(t: gk.Tensor): gk.Tensor
---@return gk.Tensor
function sharded.by_parts(t, fn)
  if not t:is_quantized() then
    return fn(t)
  end
  return gk.scope(function()
    local codes, scales = t:parts()
    return gk.quantized(fn(codes), fn(scales), t:dtype())
  end)
end

---This rank's rows of a whole tensor: a view, unless it is quantised.
---@param t gk.Tensor
---@return gk.Tensor
function sharded.own_shard(t)
  return sharded.by_parts(t, function(whole)
    return whole:narrow(1, gk.dist.share(whole:size(1)))
  end)
end

return sharded
