-- Freeing a model's temporaries as it goes. A scope also frees what a script's own layer has stored
-- without gk.keep, so one is used only around gk's own layers. The collector frees the rest.
local gk, internal = ...
local plain = internal.load("nn/plain")
local tree = internal.load("nn/tree")

local scopes = {}

---By the forward of a model or a block, a function that lists its layers.
---@type table<function, fun(layer: any): gk.Module[]>
scopes.parts = {}

---The layer inside any wrappers.
---@param layer any
---@return any
function scopes.unwrapped(layer)
  local inner = tree.wrapped(layer)
  return inner and scopes.unwrapped(inner) or layer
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

---Passes x through the blocks from `first` to `last`, as x = step(block, i, x). What a step returns
---second is collected. Each x but the given one is freed once it has been read.
---@param blocks gk.Module[]
---@param first integer
---@param last integer
---@param direction 1|-1
---@param x gk.Tensor
---@param step fun(block: any, i: integer, x: gk.Tensor): gk.Tensor, any
---@return gk.Tensor
---@return any[] seconds by block
function scopes.chain(blocks, first, last, direction, x, step)
  local seconds, is_own = {}, false
  for i = first, last, direction do
    local is_scoped = scopes.is_built_in(blocks[i])
    local y
    y, seconds[i] = scopes.call(is_scoped, step, blocks[i], i, x)
    if is_scoped and is_own then
      x:free()
    end
    x, is_own = y, is_scoped
  end
  return x, seconds
end

return scopes
