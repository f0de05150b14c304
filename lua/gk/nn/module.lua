-- The base of every layer: classes, parameters and their gradients, state, and printing.
local gk, internal = ...
local check = internal.load("check")
local guards = internal.load("guards")
local masters = internal.load("masters")
local owners = internal.load("nn/owners")
local protocol = internal.load("protocol")
local states = internal.load("state")
local tree = internal.load("nn/tree")

---@class gk.Parameter
---@field name string such as "blocks.1.up.weight"
---@field value gk.Tensor
---@field grad gk.Tensor f32

---@class gk.Module
---@field name string of the class
---@field private _order any[] the fields, in the order in which they were first set
---@field _is_parameter table<any, boolean|"assigned"> by field; see `__optional`
---@field package __optional table<string, true> fields that become parameters when assigned
---@field __layouts table<string, string> for packed blocks, the field with their layout
local Module = { name = "Module", __optional = {}, __layouts = {} }

-- ---- Classes ----

local stores = tree.stores

local module = check.reader("a module (call its methods with a colon)", tree.is_layer)
internal.check_module = module

local function set_field(self, key, value)
  if self._is_parameter[key] == nil then
    self._is_parameter[key] = false
    table.insert(self._order, key)
  end
  if self.__optional[key] and gk.type(value) == "tensor" then
    self._is_parameter[key] = self._is_parameter[key] or "assigned"
  end
  if self._is_parameter[key] then
    guards.assignment(self, key)
    tree.set_parameter(self, key, value)
  else
    rawset(self, key, value)
  end
end

local function list_fields(self)
  local fields = {}
  for _, holder in ipairs({ stores[self] or {}, self }) do
    for key, value in next, holder do
      fields[key] = value
    end
  end
  return next, fields, nil
end

local getters = setmetatable({}, { __mode = "k" })

---An `__index` that finds a layer's parameters, and else asks `rest`: by default, its class.
---@param rest (table|function)?
local function getter(rest)
  local ask = type(rest) == "function" and rest
  local function get(self, key)
    local store = stores[self]
    local value = store and store[key]
    if value ~= nil then
      return value
    elseif ask then
      return ask(self, key)
    end
    return (rest or getmetatable(self))[key]
  end
  getters[get] = true
  return get
end

local get_field = getter()

local function call(self, ...)
  return (self:forward(...))
end

local function instantiate(class, ...)
  if not getters[class.__index] then -- the user has set it anew
    class.__index = getter(class.__index)
  end
  local self = setmetatable({ _order = {}, _is_parameter = {} }, class)
  self:init(...)
  return self
end

-- Ops are called as op.forward and layers as layer:forward, so the slip is an easy one.
local function define(class, key, value)
  local is_function, field = type(value) == "function", value
  if is_function and key == "forward" then
    local inputs = protocol.inputs[class]
    protocol.inputs[class] = nil -- a forward that replaces this one is the user's own
    field = function(self, ...)
      if inputs then
        check.arity(class.name, select(inputs, ...))
      end
      guards.layer(module(key, "self", self))
      return internal.note_forward(owners.note(self, (...), value(self, ...)))
    end
    protocol.inputs[field] = inputs
  elseif is_function and key == "backward" then
    field = function(self, ...)
      owners.check(module(key, "self", self), (...))
      guards.layer(self)
      return value(self, ...)
    end
  end
  rawset(class, key, field)
end

-- Lua does not inherit metamethods, so each class gets its own.
local function make_class(class, parent)
  class.__index, class.__newindex, class.__call = get_field, set_field, call
  class.__tostring, class.__pairs = (parent or class).__tostring, list_fields
  tree.classes[class] = true
  return setmetatable(class, { __index = parent, __newindex = define, __call = instantiate })
end

---Makes a subclass. Calling that makes a layer, and passes the arguments to its `init`.
---@param name string
---@return table
function Module:extend(name, ...)
  check.arity("extend", name, ...)
  if not tree.classes[self] then
    check.fail("extend", "self must be a class, as in gk.nn.Module:extend(name)")
  end
  return make_class({ name = check.string("extend", "name", name) }, self)
end

-- ---- What a subclass defines ----

---Sets up a new layer. Calling its class calls this.
function Module:init(...)
  check.arity("init", self, ...)
end

---The result, and a ctx for backward.
function Module:forward(...) -- luacheck: no unused args
  check.fail(module("forward", "self", self).name, "the class defines no forward")
end

---Adds to the parameters' gradients, and gives the input's.
function Module:backward(...) -- luacheck: no unused args
  check.fail(module("backward", "self", self).name, "the class defines no backward")
end

---The text between the brackets when the layer is printed.
---@return string
function Module:settings(...)
  check.arity("settings", self, ...)
  return ""
end

-- ---- What a subclass uses ----

---Stores a tensor in the field `name`, as a parameter that no scope frees.
---@param name string
---@param value gk.Tensor
function Module:add_parameter(name, value, ...)
  check.arity("add_parameter", value, ...)
  module("add_parameter", "self", self)
  check.tensor(self.name, check.string(self.name, "a parameter's name", name), value)
  check.float_type(self.name, "the dtype of " .. name, value:dtype())
  self[name] = gk.keep(value)
  self._is_parameter[name] = true
  tree.set_parameter(self, name, value)
end

---The parameter `name` in the dtype of x, or nil if the layer has none.
---@param name string
---@param x gk.Tensor
---@return gk.Tensor?
function Module:cast(name, x, ...)
  check.arity("cast", x, ...)
  module("cast", "self", self)
  local value, dtype = tree.field(self, name), check.tensor(self.name, "x", x):dtype()
  if not value or value:dtype() == dtype then
    return value
  end
  return value:to(check.float_type(self.name, "the dtype of x", dtype))
end

---The f32 gradient of the parameter `name`, or nil if the layer has none.
---@param name string
---@return gk.Tensor?
function Module:grad(name, ...)
  check.arity("grad", name, ...)
  local value = module("grad", "self", self)[name]
  return value and tree.gradient_of(check.tensor(self.name, name, value), self)
end

-- ---- The tree of layers ----

local function survey_of(who, self)
  local places, survey = tree.survey(module(who, "self", self))
  for _, place in ipairs(places) do
    check.tensor(place.layer.name, tostring(place.key), place.value)
  end
  return places, survey
end

---Those of this layer and of all layers in it, in the order in which their fields were set.
---@return gk.Parameter[]
function Module:parameters(...)
  check.arity("parameters", self, ...)
  local places, survey = survey_of("parameters", self)
  local list = {}
  for i, place in ipairs(places) do
    list[i] = { name = place.name, value = place.value, grad = tree.gradient_of(place.value, self) }
    tree.origins[list[i]] = survey
  end
  return list
end

---Sets the gradients of all parameters to 0.
function Module:zero_grad(...)
  check.arity("zero_grad", self, ...)
  guards.layer(module("zero_grad", "self", self))
  internal.zero_grad(self:parameters())
end

---The parameters themselves, not copies, by name, and a mark for each sparse weight's layout.
---@return table<string, gk.Tensor>
function Module:state(...)
  check.arity("state", self, ...)
  local state = {}
  for _, place in ipairs((survey_of("state", self))) do
    state[place.name] = place.value
    states.mark_layout(state, place.name, place)
  end
  return state
end

---Copies values into the parameters. If a name, a shape or a layout is wrong, nothing changes.
---@param state table<string, gk.Tensor>
---@param options? {strict: boolean?}
function Module:load_state(state, options, ...)
  check.arity("load_state", options, ...)
  local places, survey = survey_of("load_state", self)
  local rules = { aliases = survey.aliases, expected = {} }
  for _, place in ipairs(places) do
    rules.expected[place.name] = states.was_assigned(place)
  end
  local targets = self:state()
  local sources = states.match(self.name .. ":load_state", targets, state, options, rules)
  for name, source in pairs(sources) do
    masters.load_value(targets[name], source)
  end
end

local function add_lines(layer, label, indent, lines, seen)
  seen[layer] = true
  lines[#lines + 1] = ("%s%s%s(%s)"):format(
    indent,
    label,
    getmetatable(layer).name,
    layer:settings()
  )
  tree.each_member(layer, "", function(name, value)
    if tree.is_layer(value) then
      if not seen[value] then
        add_lines(value, name .. ": ", indent .. "  ", lines, seen)
      end
    elseif type(value) == "table" and getmetatable(value) then
      lines[#lines + 1] = ("%s  %s: %s"):format(indent, name, value)
    end
  end, seen)
  return lines
end

function Module:__tostring()
  return table.concat(add_lines(self, "", "", {}, {}), "\n")
end

return make_class(Module)
