-- The base of every layer: its parameters, buffers and gradients, its state, and printing.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local freezing = internal.load("nn/freezing")
local gradients = internal.load("nn/gradients")
local guards = internal.load("guards")
local loading = internal.load("nn/loading")
local make_class = internal.load("nn/class")
local protocol = internal.load("protocol")
local quantizing = internal.load("nn/quantizing")
local touched = internal.load("touched")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

---@class gk.Parameter
---@field name string such as "blocks.1.up.weight"
---@field value gk.Tensor
---@field grad gk.Tensor f32; absent if it is frozen, or has no values yet
---@field frozen true? only in a list of all parameters

---@class gk.Module
---@field name string of the class
---@field uses_ctx boolean? set it on a class whose forward needs its layers' ctxs in a plain call
---@field training boolean? `train` and `eval` set it in the layers that have it
---@field _order any[] the fields, in the order in which they were first set
---@field _is_parameter table<any, boolean|"assigned"> by field; see `__optional`
---@field __optional table<string, true> fields that become parameters when assigned
---@field __layouts table<string, string> for packed blocks, the field with their layout
---@field __matrices string[] the parameters that `quantize` may pick
---@field __quantizer (fun(self: any, who: string, format: gk.Format): gk.Quantizer)?
---@field __is_wrapper boolean? its field `layer` holds a layer that it stands for
local Module = { name = "Module", __optional = {}, __layouts = {}, __matrices = {} }

local module = internal.check_module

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

protocol.no_backward = Module.backward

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
  check.float_type(self.name, "the dtype of " .. name, tree.float_type(value))
  if tree.is_buffer(self, name) then
    check.fail(self.name, "%s is a buffer, and cannot become a parameter", name)
  end
  self[name] = gk.keep(value)
  self._is_parameter[name] = true
  tree.set_parameter(self, name, value)
end

local BUFFER_OPTIONS = { persistent = { check.boolean, true } }

---Stores a tensor of any dtype in the field `name`, as a buffer. That is not trained, but no scope
---frees it, `to` moves it, and `state` has it if it is persistent.
---@param name string
---@param value gk.Tensor
---@param options? {persistent: boolean?}
function Module:add_buffer(name, value, options, ...)
  check.arity("add_buffer", options, ...)
  module("add_buffer", "self", self)
  check.tensor(self.name, check.string(self.name, "a buffer's name", name), value)
  local is_persistent = check.options(self.name, options, BUFFER_OPTIONS).persistent
  if self._is_parameter[name] then
    check.fail(self.name, "%s is a parameter, and cannot become a buffer", name)
  end
  tree.set_buffer(self, name, nil, is_persistent)
  self[name] = gk.keep(value)
end

---The parameter `name` in the dtype of x, or nil if the layer has none. A quantised one stays so.
---@param name string
---@param x gk.Tensor
---@return gk.Tensor?
function Module:cast(name, x, ...)
  check.arity("cast", x, ...)
  module("cast", "self", self)
  local value, dtype = tree.field(self, name), check.plain_tensor(self.name, "x", x):dtype()
  if not value or value:dtype() == dtype or value:is_quantized() then
    return value
  end
  return value:to(check.float_type(self.name, "the dtype of x", dtype))
end

---The f32 gradient of the parameter `name`, or nil if the layer has none. For a frozen parameter
---it is a stand-in, which `backward_into` skips and which discards what is added to it.
---@param name string
---@return gk.Tensor?
function Module:grad(name, ...)
  check.arity("grad", name, ...)
  local value = module("grad", "self", self)[name]
  if gradients.by_value[value] then
    return gradients.by_value[value]
  elseif tree.is_frozen(value) then
    return freezing.NO_GRADIENT
  elseif tree.is_buffer(self, name) then
    check.fail(self.name, "%s is a buffer, which has no gradient", name)
  end
  unset.refuse(self.name, name, value)
  return value and gradients.of(check.tensor(self.name, name, value), self)
end

---In a forward: false if no backward pass will use its ctx, as in a plain call.
---@return boolean
function Module:needs_ctx(...)
  check.arity("needs_ctx", self, ...)
  module("needs_ctx", "self", self)
  return calls.mode() == nil
end

-- ---- The tree of layers ----

local function survey_of(who, self)
  local places, survey = tree.survey(module(who, "self", self))
  for _, place in ipairs(places) do
    check.tensor(place.layer.name, tostring(place.key), place.value)
    if unset.tensors[place.value] then
      place.value = unset.reach(place.layer, place.key, place.value)
    end
  end
  return places, survey
end

local LIST_OPTIONS = { all = { check.boolean, false } }

---Those of this layer and of all layers in it, in the order in which their fields were set. Frozen
---ones are left out, unless `all` is set.
---@param options? {all: boolean?}
---@return gk.Parameter[]
function Module:parameters(options, ...)
  check.arity("parameters", options, ...)
  local places, survey = survey_of("parameters", self)
  local lists_all, list = check.options("parameters", options, LIST_OPTIONS).all, {}
  for _, place in ipairs(places) do
    local parameter = { name = place.name, value = place.value }
    if tree.is_frozen(place.value) then
      parameter.frozen = true
    elseif not unset.tensors[place.value] then
      parameter.grad = gradients.of(place.value, self)
    end
    if lists_all or not parameter.frozen then
      list[#list + 1], tree.origins[parameter] = parameter, survey
    end
  end
  return list
end

---Sets the gradients of all parameters to 0.
function Module:zero_grad(...)
  check.arity("zero_grad", self, ...)
  guards.layer(module("zero_grad", "self", self))
  touched.zero_grad(self:parameters())
end

local function set_frozen(who, self, which, is_frozen)
  local places, survey = survey_of(who, self)
  local picked = freezing.pick(self.name .. ":" .. who, places, survey, which)
  local is_futile = not is_frozen and which and picked[1]
  for _, value in ipairs(picked) do
    is_futile = is_futile and value:is_quantized()
  end
  if is_futile then
    local format = "%s is quantised, and cannot be trained; dequantize it first"
    check.fail(self.name .. ":" .. who, format, survey.names[picked[1]])
  end
  for _, value in ipairs(picked) do
    gradients.set_frozen(value, is_frozen)
  end
  return self
end

---@alias gk.ParameterChoice string|fun(parameter: {name: string, value: gk.Tensor}): any

---Takes parameters out of training, and discards their gradients: all, or those at or under a name,
---or those that a function picks.
---@param which gk.ParameterChoice?
---@return self
function Module:freeze(which, ...)
  check.arity("freeze", which, ...)
  return set_frozen("freeze", self, which, true)
end

---Undoes `freeze`: for all parameters, or those at or under a name, or those that a function picks.
---@param which gk.ParameterChoice?
---@return self
function Module:unfreeze(which, ...)
  check.arity("unfreeze", which, ...)
  return set_frozen("unfreeze", self, which, false)
end

---Whether the parameters are frozen: all, or those at or under a name, or those that a function
---picks.
---@param which gk.ParameterChoice?
---@return boolean
function Module:is_frozen(which, ...)
  check.arity("is_frozen", which, ...)
  if module("is_frozen", "self", self)._is_parameter[which] then -- as a backward pass asks it
    return tree.is_frozen(tree.field(self, which))
  end
  local places, survey = survey_of("is_frozen", self)
  for _, value in ipairs(freezing.pick(self.name .. ":is_frozen", places, survey, which)) do
    if not tree.is_frozen(value) then
      return false
    end
  end
  return true
end

local function set_training(self, is_training)
  local mounts = tree.mounts(self)
  table.insert(mounts, { layer = self })
  for _, mount in ipairs(mounts) do
    if rawget(mount.layer, "training") ~= nil then
      mount.layer.training = is_training
    end
  end
  return self
end

---Switches dropout on or, with false, off: it sets `training` in every layer that has that field.
---@param mode boolean?
---@return self
function Module:train(mode, ...)
  check.arity("train", mode, ...)
  module("train", "self", self)
  return set_training(self, mode == nil or check.boolean("train", "mode", mode))
end

---The same as train(false).
---@return self
function Module:eval(...)
  check.arity("eval", self, ...)
  return set_training(module("eval", "self", self), false)
end

---Moves the parameters, their gradients and the buffers to a device, or casts the parameters and
---the float buffers to a dtype, or both. Those that change are new tensors.
---@param destination string|{dtype: string?, device: string?}
---@param second string? the other of the two
---@return self
function Module:to(destination, second, ...)
  check.arity("to", second, ...)
  loading.move(module("to", "self", self), destination, second)
  return self
end

---Quantises the weights of the Linear, GroupedLinear and MoE layers, which are then frozen.
---@param format gk.Format
---@param options? gk.QuantizeOptions
---@return self
function Module:quantize(format, options, ...)
  check.arity("quantize", options, ...)
  quantizing.quantize(module("quantize", "self", self), format, options)
  return self
end

---Widens every quantised weight to the dtype that it stands for.
---@return self
function Module:dequantize(...)
  check.arity("dequantize", self, ...)
  quantizing.dequantize(module("dequantize", "self", self))
  return self
end

---The parameters and persistent buffers themselves, not copies, by name, and a mark for each sparse
---weight's layout, with the layout itself if `set_layout` gave it.
---@return table<string, gk.Tensor>
function Module:state(...)
  check.arity("state", self, ...)
  return loading.state(survey_of("state", self))
end

---@class gk.LoadStateOptions
---@field strict boolean? whether a name that the layer lacks is an error; true by default
---@field partial boolean? whether the state may lack names
---@field assign boolean? adopts the state's tensors, with their dtypes and devices, without a copy

---Copies values into the parameters and buffers, and takes the layouts that the state holds. If a
---name, a shape or a layout is wrong, nothing changes.
---@param state table<string, gk.Tensor>
---@param options? gk.LoadStateOptions
function Module:load_state(state, options, ...)
  check.arity("load_state", options, ...)
  local places, survey = survey_of("load_state", self)
  loading.load(self, places, survey, state, options)
end

-- ---- Printing ----

---" quantised: weight (fp8)" for the layer's own parameters that are. Then, of the others,
---" frozen" if all are, or " frozen: bias" if some are.
local function traits_text(layer)
  local quantised, frozen, total = {}, {}, 0
  for _, key in ipairs(layer._order) do
    local value = layer._is_parameter[key] and tree.field(layer, key)
    if tree.is_frozen(value) and tree.traits[value].float_type then
      quantised[#quantised + 1] = ("%s (%s)"):format(key, value:dtype())
    elseif value then
      total, frozen[#frozen + 1] = total + 1, tree.is_frozen(value) and tostring(key) or nil
    end
  end
  local text = quantised[1] and " quantised: " .. table.concat(quantised, ", ") or ""
  if #frozen == 0 then
    return text
  end
  return text .. (#frozen == total and " frozen" or " frozen: " .. table.concat(frozen, ", "))
end

local function add_lines(layer, label, indent, lines, seen)
  seen[layer] = true
  lines[#lines + 1] = ("%s%s%s(%s)%s"):format(
    indent,
    label,
    getmetatable(layer).name,
    layer:settings(),
    traits_text(layer)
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
