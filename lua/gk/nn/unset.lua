-- Parameters with no values, as gk.nn.skip_init leaves them. Each is one NaN, expanded to the
-- parameter's shape. So it takes no memory, and a use that slips past the checks gives no number.
--
-- A script's init may write to the weights of the layers that it has made. Reaching for one
-- therefore gives it memory, until skip_init ends.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local tree = internal.load("nn/tree")

local unset = {}

local WEAK_KEYS = { __mode = "k" }

---@type table<gk.Tensor, true>
unset.tensors = setmetatable({}, WEAK_KEYS)

---Those that have been given memory for the time being.
---@type table<gk.Tensor, true>
unset.reached = setmetatable({}, WEAK_KEYS)

local skipping = setmetatable({}, WEAK_KEYS) -- the coroutines that are inside skip_init
local has_been_used = false

internal.load("cancelled").on(function()
  skipping[coroutine.running()] = nil
end)

---@return boolean
function unset.is_skipping()
  return skipping[coroutine.running()] == true
end

---@param shape integer[]
---@param placement {dtype: string?, device: string?}
---@return gk.Tensor
function unset.new(shape, placement)
  local t = gk.scope(function()
    return gk.full({}, 0 / 0, placement):expand(shape)
  end)
  unset.tensors[t], has_been_used = t:numel() > 0 or nil, true
  return unset.tensors[t] and t or gk.empty(shape, placement)
end

---What a script gets when it reads a field that holds a parameter with no values.
---@param layer gk.Module
---@param key any
---@param value gk.Tensor
---@return gk.Tensor
function unset.reach(layer, key, value)
  if not unset.is_skipping() then
    return value
  end
  local real = gk.full(value:shape(), 0 / 0, { dtype = value:dtype(), device = value:device() })
  unset.reached[real] = true
  tree.set_parameter(layer, key, real)
  return real
end

---@param who string
---@param name any
---@param value any
function unset.refuse(who, name, value)
  if unset.tensors[value] then
    check.fail(who, "%s has no values, since skip_init made it; load a state that has it", name)
  end
end

---Raises an error if one of the layer's own parameters has no values.
---@param layer gk.Module
function unset.check(layer)
  local store = has_been_used and tree.stores[layer]
  if store then
    for _, key in ipairs(layer._order) do
      unset.refuse(layer.name, key, store[key])
    end
  end
end

---Calls make(...), in which the built-in layers draw no values.
---@param make function|table
---@return any ...
function unset.during(make, ...)
  local thread = coroutine.running()
  local before = skipping[thread]
  local function undo()
    skipping[thread] = before
  end
  return calls.finally(undo, function(...)
    skipping[thread] = true
    return make(...)
  end, ...)
end

return unset
