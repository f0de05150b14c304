-- Freeing a model's temporaries as it goes. A scope also frees what a script's own layer has stored
-- without gk.keep, so one is used only around gk's own layers. The collector frees the rest.
local gk, internal = ...
local plain = internal.load("nn/plain")
local tree = internal.load("nn/tree")

local scopes = {}

---By the forward of a model or a block, a function that lists its layers.
---@type table<function, fun(layer: any): gk.Module[]>
scopes.parts = {}

---The layer inside any wrappers. One with a script's own forward counts as a layer.
---@param layer any
---@return any
function scopes.unwrapped(layer)
  local inner = tree.wrapped(layer)
  local forward = inner and layer.forward
  local is_plain = inner and (forward == gk.nn.LoRA.forward or forward == gk.nn.Recompute.forward)
  return is_plain and scopes.unwrapped(inner) or layer
end

---Whether a layer runs none of a script's code.
---@param layer any
---@return boolean
function scopes.is_built_in(layer)
  layer = scopes.unwrapped(layer)
  local parts = tree.is_layer(layer) and scopes.parts[layer.forward]
  for _, part in ipairs(parts and parts(layer) or {}) do
    if not scopes.is_built_in(part) then
      return false
    end
  end
  return parts and true or tree.is_layer(layer) and plain.is_built_in(layer)
end

---Calls fn(...), in a scope if `is_scoped`.
---@param is_scoped boolean
---@param fn function
---@return any ...
function scopes.call(is_scoped, fn, ...)
  if is_scoped then
    return gk.scope(fn, ...)
  end
  return fn(...)
end

---Passes x through the blocks, forwards or backwards, as x = step(block, i, x, is_built_in). What a
---step returns second is collected. An x that no script has seen is freed once it has been read.
---@param blocks gk.Module[]
---@param direction 1|-1
---@param x gk.Tensor
---@param is_own boolean whether the given x is such a one
---@param step fun(block: any, i: integer, x: gk.Tensor, is_built_in: boolean): gk.Tensor, any
---@param built_in boolean[]? by block, if that is known
---@return gk.Tensor y
---@return any[] seconds by block
---@return boolean is_own whether y is such a one
function scopes.chain(blocks, direction, x, is_own, step, built_in)
  local seconds = {}
  for i = direction > 0 and 1 or #blocks, direction > 0 and #blocks or 1, direction do
    local is_scoped = built_in and built_in[i] or scopes.is_built_in(blocks[i])
    local y
    y, seconds[i] = scopes.call(is_scoped, step, blocks[i], i, x, is_scoped)
    if is_scoped and is_own then
      x:free()
    end
    x, is_own = y, is_scoped
  end
  return x, seconds, is_own
end

return scopes
