-- The cross-entropy of a head's logits, a chunk of rows at a time, so that the logits never exist
-- all at once. Backward makes each chunk's logits again. The head may be any layer.
local gk, internal = ...
local padded_head = internal.load("models/padded_head")
local scopes = internal.load("models/scopes")

local loss = {}

local IGNORED = -100
local BY_ROW = { reduction = "none", ignore_index = IGNORED }

-- The logits in a chunk. A GPU needs many rows to be busy.
local CPU_CHUNK, GPU_CHUNK = 1 << 23, 1 << 27

local TILE = 128 -- rows that a GEMM takes at once

---Calls fn(head, first, count) on each chunk of rows. They are about equal.
local function each_chunk(head, ctx, fn)
  local total, is_scoped = ctx.x:size(1), scopes.is_built_in(head)
  local most = math.max((ctx.x:device() == "cpu" and CPU_CHUNK or GPU_CHUNK) // ctx.classes, 1)
  local unit = most >= TILE and TILE or 1
  local chunks = math.max(math.ceil(total / (most - most % unit)), 1)
  local rows = math.max(math.ceil(total / chunks / unit), 1) * unit
  local padded <close> = total >= TILE and padded_head(head, ctx.x, ctx.labels) or nil
  for first = 1, total, rows do
    scopes.call(is_scoped, fn, padded or head, first, math.min(rows, total - first + 1))
  end
end

---@param head gk.Module
---@param x gk.Tensor [batch, length, width]
---@param labels gk.Tensor [batch, length] on x's device, with -100 for none
---@param classes integer the size of the head's result
---@param reduction "mean"|"sum"|"none"
---@return gk.Tensor loss f32
---@return table ctx
function loss.forward(head, x, labels, classes, reduction)
  local rows = labels:numel()
  local ctx = { x = x:reshape({ rows, x:size(3) }), shape = x:shape(), classes = classes }
  ctx.labels, ctx.reduction = labels:clone():reshape({ rows }), reduction
  local losses = gk.empty({ rows }, { device = x:device() })
  each_chunk(head, ctx, function(layer, first, count)
    local logits = layer(ctx.x:narrow(1, first, count))
    local own = gk.cross_entropy(logits, ctx.labels:narrow(1, first, count), BY_ROW)
    losses:narrow(1, first, count):copy_(own)
  end)
  if reduction == "none" then
    return losses:reshape(labels:shape()), ctx
  elseif reduction == "sum" then
    return losses:sum(), ctx
  end
  ctx.counted = gk.maximum(gk.ne(ctx.labels, IGNORED):sum():to("f32"), 1)
  return losses:sum() / ctx.counted, ctx
end

---@param head gk.Module
---@param ctx table
---@param dloss number|gk.Tensor like the loss
---@return gk.Tensor dx
function loss.backward(head, ctx, dloss)
  local weights = gk.empty({ ctx.shape[1], ctx.shape[2] }, { device = ctx.x:device() })
  weights = weights:copy_(dloss):reshape(ctx.labels:shape())
  weights = ctx.counted and weights / ctx.counted or weights
  local dx = gk.empty_like(ctx.x)
  each_chunk(head, ctx, function(layer, first, count)
    local logits, head_ctx = layer:forward(ctx.x:narrow(1, first, count))
    local _, own = gk.cross_entropy.forward(logits, ctx.labels:narrow(1, first, count), BY_ROW)
    local dlogits = gk.cross_entropy.backward(own, weights:narrow(1, first, count))
    dx:narrow(1, first, count):copy_((layer:backward(head_ctx, dlogits)))
  end)
  return dx:reshape(ctx.shape)
end

return loss
