-- The gradients of parameters: making them, and giving them up while a parameter is frozen.
local gk, internal = ...
local tree = internal.load("nn/tree")

local gradients = {}

local WEAK_KEYS, WEAK = { __mode = "k" }, { __mode = "kv" }

---A gradient belongs to a tensor, not to a layer, so layers that share a weight share its gradient.
---It is made on first use, so inference pays for none.
---@type table<gk.Tensor, gk.Tensor>
gradients.by_value = setmetatable({}, WEAK_KEYS)
gradients.made = 0

---The layer that gave out a gradient.
---@type table<gk.Tensor, gk.Module>
gradients.givers = setmetatable({}, WEAK)

---The gradient that a frozen parameter had, for as long as a list or an optimiser holds it. They
---are then still right when the parameter is unfrozen.
local shelved = setmetatable({}, WEAK)

---@param value gk.Tensor
---@param grad gk.Tensor
---@param layer gk.Module?
function gradients.set(value, grad, layer)
  gradients.by_value[value], gradients.givers[grad] = grad, layer
  gradients.made = gradients.made + 1
end

---@param value gk.Tensor
---@param layer gk.Module
---@return gk.Tensor
function gradients.of(value, layer)
  if not gradients.by_value[value] then
    gradients.set(value, gk.keep(gk.zeros(value:shape(), { device = value:device() })), layer)
  end
  return gradients.by_value[value]
end

---The gradient that a parameter has, or will have again when it is unfrozen.
---@param value gk.Tensor
---@return gk.Tensor?
function gradients.kept(value)
  return gradients.by_value[value] or shelved[value]
end

---Gives a parameter's successor the successor of its gradient.
---@param value gk.Tensor
---@param successors gk.Successors
function gradients.succeed(value, successors)
  local grad = gradients.kept(value)
  if grad and tree.is_frozen(value) then
    shelved[successors[value]] = successors[grad]
    gradients.givers[successors[grad]] = gradients.givers[grad]
  elseif grad then
    gradients.set(successors[value], successors[grad], gradients.givers[grad])
  end
end

---How often a parameter has been frozen or unfrozen.
gradients.freezes = 0

---@param value gk.Tensor a parameter
---@param is_frozen boolean
function gradients.set_frozen(value, is_frozen)
  if (tree.traits[value].is_frozen or false) == is_frozen then
    return
  end
  local grad = shelved[value]
  if is_frozen then
    shelved[value], gradients.by_value[value] = gradients.by_value[value], nil
  elseif grad then
    gradients.set(value, grad:fill_(0), gradients.givers[grad])
  end
  tree.traits[value].is_frozen, gradients.freezes = is_frozen, gradients.freezes + 1
end

return gradients
