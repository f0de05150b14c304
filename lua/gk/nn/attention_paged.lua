-- An attention layer's step on a paged cache. For a plain layer it is three ops: the norm with the
-- first projection, attention with all that happens to q and k, and the second projection with the
-- residual. Any other makes q, k and v as its forward does, at the positions that the cache gives.
local _, internal = ...
local fused = internal.load("nn/fused")
local methods = internal.load("nn/attention_methods")
local qkv = internal.load("nn/attention_qkv")
local rotary = internal.load("nn/attention_rotary")

internal.load("nn/paged_cache")

local paged = { a_cache = internal.paged_cache.read }

---What keeps a layer off a paged cache, if anything does.
---@param layer gk.Attention
---@return string?
function paged.obstacle(layer)
  return methods.of(layer).chooses_blocks and "chooses its own blocks"
    or layer.relative_bias and "has a relative_bias"
    or nil
end

---Whether gk.paged_attention can take all the steps after the projection.
local function has_plain_heads(layer, dtype)
  if methods.of(layer).projection or layer.clamp then
    return false
  end
  return not layer.qk_norm
    or layer.qk_norm == "head"
      and fused.takes_norm(layer.q_norm, dtype)
      and fused.takes_norm(layer.k_norm, dtype)
      and layer.q_norm.eps == layer.k_norm.eps
end

---@return fun(x: gk.Tensor, cache: gk.PagedCache): gk.Tensor, gk.Tensor, gk.Tensor
local function projector(layer, like, norm, options)
  if not has_plain_heads(layer, like:dtype()) then
    local projection = methods.of(layer).projection or qkv
    return function(x, cache)
      local call = { positions = layer.rotary and cache:positions() or nil }
      local q, k, v = projection.forward(layer, norm and norm(x) or x, call, false)
      return q, k, v
    end
  elseif layer.qk_norm then
    options.q_norm, options.k_norm = layer.q_norm.weight, layer.k_norm.weight
    options.eps = layer.q_norm.eps
  end
  options.rotary = layer.rotary and rotary.settings(layer, like) or nil
  local linear = fused.stage(layer.qkv, like:dtype(), norm, 1)
  return function(x)
    local parts = qkv.split(layer, linear(x))
    return parts[1], parts[2], parts[3]
  end
end

---@class gk.PagedAttentionPlace
---@field cache gk.PagedCache
---@field index integer the layer's number in the cache
---@field layout gk.Layout?
---@field per string?
---@field norm any? the layer before it
---@field scale number? of its result

---@param layer gk.Attention
---@param like gk.Tensor has the dtype and the device of x
---@param place gk.PagedAttentionPlace
---@return gk.Stage
function paged.stage(layer, like, place)
  local options = { scale = layer.scale, softcap = layer.softcap, sinks = layer.sinks }
  options.layout, options.per = place.layout, place.per
  local project = projector(layer, like, place.norm, options)
  local out = fused.stage(layer.out, like:dtype(), nil, place.scale or 1)
  return function(x, residual)
    local q, k, v = project(x, place.cache)
    return out(qkv.join_heads(place.cache:attention(place.index, q, k, v, options)), residual)
  end
end

return paged
