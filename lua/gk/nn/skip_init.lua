-- gk.nn.skip_init: making a model whose values will come from a state.
local _, internal = ...
local check = internal.load("check")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local maker = check.reader("a layer's class, or a function that makes a layer", function(value)
  return type(value) == "function" or tree.classes[value]
end)

local function without_values(value)
  return unset.reached[value]
    and unset.new(value:shape(), { dtype = value:dtype(), device = value:device() })
end

---Returns make(...), in which the built-in layers draw no random values. Those parameters have no
---memory and cannot be used until `load_state` gives them values.
---@param make table|function a class, or a function that returns a layer
---@param ... any its arguments
---@return any layer
return function(make, ...)
  local layer = unset.during(maker("skip_init", "make", make), ...)
  if not tree.is_layer(layer) then
    check.fail("skip_init", "make must return a layer, got %s", check.describe(layer))
  elseif not unset.is_skipping() then
    tree.replace(layer, without_values)
  end
  return layer
end
