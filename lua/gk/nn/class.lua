-- How classes of layers work: making a layer, reading and assigning its fields, and what runs
-- around the forward and backward that a class defines.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local guards = internal.load("guards")
local owners = internal.load("nn/owners")
local plain = internal.load("nn/plain")
local protocol = internal.load("protocol")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local classes, stores, has_no_values = tree.classes, tree.stores, unset.tensors

local a_module = check.reader("a module (call its methods with a colon)", tree.is_layer)

---The same reader, with fewer calls on the way that every forward and backward takes.
---@type gk.Reader
local function module(who, name, value)
  return classes[getmetatable(value)] and value or a_module(who, name, value)
end

internal.check_module = module

-- ---- Fields ----

local function has_field(layer, key)
  local inner = tree.wrapped(layer)
  return layer._is_parameter[key] ~= nil or layer.__optional[key] or inner and has_field(inner, key)
end

local function set_field(self, key, value)
  if self._is_parameter[key] == nil then
    local inner = tree.wrapped(self)
    if inner and has_field(inner, key) then
      inner[key] = value
      return
    end
    self._is_parameter[key] = false
    table.insert(self._order, key)
  end
  if self.__optional[key] and gk.type(value) == "tensor" and not tree.is_buffer(self, key) then
    self._is_parameter[key] = self._is_parameter[key] or "assigned"
  end
  if self._is_parameter[key] then
    guards.assignment(self, key)
    tree.set_parameter(self, key, value)
  elseif tree.is_buffer(self, key) then
    guards.assignment(self, key)
    tree.set_buffer(self, key, value)
  else
    rawset(self, key, value)
  end
end

local function list_fields(self)
  local fields = {}
  for _, holder in ipairs({ stores[self] or {}, self }) do
    for key, value in next, holder do
      fields[key] = has_no_values[value] and unset.reach(self, key, value) or value
    end
  end
  return next, fields, nil
end

---A field that a wrapper lacks is that of the layer in it, and a method is called on that layer.
local function field_of_wrapped(self, key)
  local inner = tree.wrapped(self)
  local value = inner and inner[key]
  if type(value) ~= "function" then
    return value
  end
  return function(first, ...)
    return value(rawequal(first, self) and inner or first, ...)
  end
end

local getters = setmetatable({}, { __mode = "k" }) -- the class of each

---The `__index` of a class, which finds a layer's parameters and buffers, and else asks `rest`.
---@param class table
---@param rest table|function
local function getter(class, rest)
  local ask = type(rest) == "function" and rest
  local function get(self, key)
    local store = stores[self]
    local value = store and store[key]
    if value ~= nil then
      return has_no_values[value] and unset.reach(self, key, value) or value
    elseif ask then
      return ask(self, key)
    end
    value = rest[key]
    if value == nil and class.__is_wrapper then
      return field_of_wrapped(self, key)
    end
    return value
  end
  getters[get] = class
  return get
end

-- ---- Classes ----

local function instantiate(class, ...)
  local index = class.__index
  if getters[index] ~= class then -- the user has set it anew, or copied another class's
    class.__index = getter(class, getters[index] and class or index or class)
  end
  local self = tree.new_layer(class)
  self:init(...)
  return self
end

local function forward_method(class, forward)
  local inputs = protocol.inputs[class]
  protocol.inputs[class] = nil -- a forward that replaces this one is the user's own
  local function checked(self, ...)
    if inputs and select("#", ...) > inputs then
      check.arity(class.name, select(inputs, ...))
    end
    unset.check(self)
    return forward(self, ...)
  end
  local function method(self, ...)
    guards.layer(module("forward", "self", self))
    return internal.note_forward(plain.forward(checked, self, ...))
  end
  protocol.inputs[method], protocol.bodies[method] = inputs, forward
  if protocol.built_in[class] == true then
    protocol.built_in[class] = method
  end
  return method
end

local function backward_method(backward)
  local function checked(self, ...)
    owners.check(self, (...))
    return backward(self, ...)
  end
  return function(self, ...)
    guards.layer(module("backward", "self", self))
    plain.check_backward((...))
    return calls.run(self, nil, checked, self, ...)
  end
end

-- Ops are called as op.forward and layers as layer:forward, so the slip is an easy one.
local function define(class, key, value)
  if type(value) == "function" and key == "forward" then
    value = forward_method(class, value)
  elseif type(value) == "function" and key == "backward" then
    value = backward_method(value)
  end
  rawset(class, key, value)
end

---Turns a table into a class. Lua does not inherit metamethods, so each class gets its own.
---@param class table
---@param parent table?
---@return table class
return function(class, parent)
  class.__index, class.__newindex, class.__call = getter(class, class), set_field, plain.call
  class.__tostring, class.__pairs = (parent or class).__tostring, list_fields
  tree.classes[class] = true
  return setmetatable(class, { __index = parent, __newindex = define, __call = instantiate })
end
