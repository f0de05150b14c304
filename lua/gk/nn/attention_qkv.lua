-- The queries, keys and values of nn.Attention, and their backward pass. One GEMM makes all three.
-- Then come the norms on q and k, the clamp and rotary positions, each if the layer has it.
--
-- Without norms the three stay in the GEMM's result, so the clamp and the rotation are one launch
-- each. With norms, q and k become tensors of their own and go through those steps apart, or
-- through one kernel for the norm and the rotation. Backward then runs that norm again.
local gk, internal = ...
local check = internal.load("check")
local methods = internal.load("nn/attention_methods")
local plain = internal.load("nn/plain")
local RMSNorm = internal.load("nn/rms_norm")
local rotary = internal.load("nn/attention_rotary")

local qkv = {}

local LENGTH_AXIS, HEAD_AXIS = 2, 3 -- of [batch, length, heads, head_size]
local Q, K, V = 1, 2, 3

---@class gk.QkvCtx
---@field shape integer[] of the GEMM's result
---@field linear any
---@field clamp gk.Ctx? of all three at once
---@field norms table<integer, any> by part
---@field unnormed table<integer, gk.Tensor> by part, where the norm has left no ctx
---@field clamps table<integer, gk.Ctx> by part

---[batch, length, heads size] as [batch, heads, length, size]
---@param rows gk.Tensor
---@param heads integer
---@param size integer
---@return gk.Tensor
function qkv.split_heads(rows, heads, size)
  return rows:reshape({ rows:size(1), rows:size(2), heads, size }):transpose(LENGTH_AXIS, HEAD_AXIS)
end

---[batch, heads, length, size] as [batch, length, heads size]
---@param t gk.Tensor
---@return gk.Tensor
function qkv.join_heads(t)
  local batch, heads, length, size = table.unpack(t:shape())
  return t:transpose(LENGTH_AXIS, HEAD_AXIS):reshape({ batch, length, heads * size })
end

---The heads of keys that the layer projects, and of values: `kv_heads` for each branch.
---@param layer gk.Attention
---@return integer
function qkv.key_heads(layer)
  return methods.of(layer).branches * layer.kv_heads
end

---@param layer gk.Attention
---@param x any
---@return integer batch
---@return integer length
function qkv.check_input(layer, x)
  local shape, width = check.tensor(layer.name, "x", x):shape(), layer.qkv.weight:size(2)
  if #shape ~= 3 or shape[3] ~= width then
    local format = "x must have shape [batch, length, %d], got %s"
    check.fail(layer.name, format, width, check.shape_text(shape))
  end
  return shape[1], shape[2]
end

---Views of the GEMM's result, or of its gradient.
---@param layer gk.Attention
---@param fused gk.Tensor
---@return gk.Tensor[] parts q, k and v, each [batch, its heads, length, its size]
---@return gk.Tensor both the heads of q, then those of k
function qkv.split(layer, fused)
  local heads, kv_heads, size = layer.heads, qkv.key_heads(layer), layer.head_size
  local width = (heads + kv_heads) * size
  local both = qkv.split_heads(fused:narrow(3, 1, width), heads + kv_heads, size)
  local values = fused:narrow(3, width + 1, kv_heads * layer.value_size)
  local v = qkv.split_heads(values, kv_heads, layer.value_size)
  return { both:narrow(2, 1, heads), both:narrow(2, heads + 1, kv_heads), v }, both
end

-- ---- The steps. Each keeps a ctx only if it `saves`. ----

---@param sublayer gk.Module
---@param x gk.Tensor
---@param saves boolean
---@return any y
---@return any ctx
function qkv.run(sublayer, x, saves)
  if saves then
    return sublayer:forward(x)
  end
  return sublayer(x)
end

local function clamp(layer, x, saves)
  return (saves and gk.clamp.forward or gk.clamp)(x, -layer.clamp, layer.clamp)
end

---A part with its tokens first, and a row for each norm: a head, or all of a token's heads.
local function as_rows(layer, part)
  return layer.qk_norm == "all" and qkv.join_heads(part) or part:transpose(LENGTH_AXIS, HEAD_AXIS)
end

local function as_part(rows, like)
  return qkv.split_heads(rows, like:size(2), like:size(4))
end

-- ---- The two passes ----

---Whether one kernel can norm a part and turn it. It is fast for heads of a power of two.
local function turns_with_norm(layer, norm)
  local size = layer.head_size
  return layer.qk_norm == "head"
    and not layer.clamp
    and layer.rotary
    and (layer.rotary.features or size) == size
    and size & (size - 1) == 0
    and getmetatable(norm) == RMSNorm
    and plain.is_built_in(norm)
end

local function step_by_step(layer, part, i, norm, call, ctx, saves)
  local rows = as_rows(layer, part)
  if norm then
    rows, ctx.norms[i] = qkv.run(norm, rows, saves)
  end
  if layer.clamp then
    rows, ctx.clamps[i] = clamp(layer, rows, saves)
  end
  part = as_part(rows, part)
  if layer.rotary and i ~= V then
    rotary.rotate(layer, part, part, call, false)
  end
  return part
end

local function normalised_parts(layer, fused, call, ctx, saves)
  local parts, norms = qkv.split(layer, fused), { layer.q_norm, layer.k_norm }
  for i = Q, layer.clamp and V or K do
    if turns_with_norm(layer, norms[i]) then
      ctx.unnormed[i], parts[i] = parts[i], rotary.after_norm(layer, norms[i], parts[i], call)
    else
      parts[i] = step_by_step(layer, parts[i], i, norms[i], call, ctx, saves)
    end
  end
  return parts
end

local function fused_parts(layer, fused, call, ctx, saves)
  if layer.clamp then
    fused, ctx.clamp = clamp(layer, fused, saves)
  end
  local parts, both = qkv.split(layer, fused)
  if layer.rotary then
    rotary.rotate(layer, both, both, call, false)
  end
  return parts
end

---@param layer gk.Attention
---@param x gk.Tensor [batch, length, width], already checked
---@param call gk.AttentionCall
---@param saves boolean whether a backward pass may follow
---@return gk.Tensor q [batch, heads, length, head_size]
---@return gk.Tensor k [batch, kv_heads, length, head_size]
---@return gk.Tensor v [batch, kv_heads, length, value_size]
---@return gk.QkvCtx
function qkv.forward(layer, x, call, saves)
  local fused, linear = qkv.run(layer.qkv, x, saves)
  local ctx = { shape = fused:shape(), linear = linear, norms = {}, clamps = {}, unnormed = {} }
  local parts = (layer.qk_norm and normalised_parts or fused_parts)(layer, fused, call, ctx, saves)
  return parts[Q], parts[K], parts[V], ctx
end

---Takes the gradient of one part back through that part's own steps, and into `target`.
local function part_backward(layer, ctx, call, i, target, grad)
  local norm, norm_ctx = i == Q and layer.q_norm or layer.k_norm, ctx.norms[i]
  if ctx.unnormed[i] then
    norm_ctx = select(2, norm:forward(as_rows(layer, ctx.unnormed[i])))
  end
  local has_steps = norm_ctx or ctx.clamps[i]
  if layer.rotary and i ~= V then
    rotary.rotate(layer, has_steps and grad or target, grad, call, true)
  elseif not has_steps then
    target:copy_(grad)
  end
  if has_steps then
    local rows = as_rows(layer, grad)
    if ctx.clamps[i] then
      rows = gk.clamp.backward(ctx.clamps[i], rows)
    end
    if norm_ctx then
      rows = norm:backward(norm_ctx, rows)
    end
    target:copy_(as_part(rows, target))
  end
end

---@param layer gk.Attention
---@param ctx gk.QkvCtx
---@param call gk.AttentionCall
---@param grads gk.Tensor[] dq, dk and dv, which it may overwrite
---@return gk.Tensor dx
function qkv.backward(layer, ctx, call, grads)
  local dfused = gk.empty(ctx.shape, { dtype = grads[Q]:dtype(), device = grads[Q]:device() })
  for i, target in ipairs((qkv.split(layer, dfused))) do
    part_backward(layer, ctx, call, i, target, grads[i])
  end
  if ctx.clamp then
    dfused = gk.clamp.backward(ctx.clamp, dfused)
  end
  return (layer.qkv:backward(ctx.linear, dfused))
end

return qkv
