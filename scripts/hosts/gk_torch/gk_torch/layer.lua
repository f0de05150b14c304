-- Makes an op of a layer, whose parameters and buffers PyTorch then owns. Between calls the layer
-- holds placeholders, which take no memory.
--
-- The op's arguments are those tensors, whether it is training, and the layer's own. It changes
-- none of them: the layer gets copies of the buffers. If there are any, the op's result is a list
-- of the layer's, and for each buffer its new value or false.
local gk = require("gk")
local internal = debug.getregistry()["gk.internal"]
local check = internal.load("check")
local gradients = internal.load("nn/gradients")
local pairing = require("gk_torch.pairing")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

---@class gk_torch.Slot a parameter or a buffer
---@field fields {layer: gk.Module, key: any}[] several if it is tied
---@field is_parameter boolean
---@field placeholder gk.Tensor

---@class gk_torch.Layer
---@field layer gk.Module
---@field slots gk_torch.Slot[]
---@field training boolean?
local Layer = {}

---@alias gk_torch.State {[integer]: gk.Tensor, training: boolean} a tensor for each slot

---@param slot gk_torch.Slot
---@param value gk.Tensor
local function put(slot, value)
  for _, field in ipairs(slot.fields) do
    field.layer[field.key] = value
  end
end

---Calls fn(...) while the layer is in this state, and leaves in that the buffers as they end.
---@param self gk_torch.Layer
---@param state gk_torch.State
---@return (gk.Tensor|false)[] changes of the buffers
---@return any ... the results
local function in_state(self, state, fn, ...)
  if self.training ~= state.training then
    self.layer:train(state.training)
    self.training = state.training
  end
  local function take_back()
    for _, slot in ipairs(self.slots) do
      put(slot, slot.placeholder)
    end
  end
  local _ <close> = setmetatable({}, { __close = take_back })
  local versions, changes = {}, {}
  for i, slot in ipairs(self.slots) do
    put(slot, state[i])
    versions[i] = not slot.is_parameter and internal.tensor_version(state[i])
  end
  local results = table.pack(fn(...))
  for i, slot in ipairs(self.slots) do
    if versions[i] then
      local value = slot.fields[1].layer[slot.fields[1].key]
      local is_same = rawequal(value, state[i]) and internal.tensor_version(value) == versions[i]
      changes[#changes + 1], state[i] = not is_same and value, value
    end
  end
  return changes, table.unpack(results, 1, results.n)
end

---@param self gk_torch.Layer
---@param tensors gk.Tensor[]
---@param training boolean
local function run(self, fn, tensors, training, ...)
  local state = { training = training }
  for i, slot in ipairs(self.slots) do
    state[i] = slot.is_parameter and tensors[i] or tensors[i]:clone()
  end
  local changes, y, ctx = in_state(self, state, fn, self.layer, ...)
  local has_buffers = #changes > 0
  return has_buffers and { y, table.unpack(changes) } or y, { ctx, state, has_buffers }
end

local function call(layer, ...)
  return layer(...)
end

function Layer:__call(...)
  return (run(self, call, ...))
end

local function refuse_changes(self, changes, ...)
  for _, change in ipairs(changes) do
    if change then
      check.fail(self.layer.name, "under PyTorch, only forward may change a buffer")
    end
  end
  return ...
end

---The gradients' buffers belong to the caller's scope, where the layer would keep them for good.
---@param self gk_torch.Layer
---@param inputs gk_torch.Input[] the slots' tensors come first
local function find_gradients(self, whole_ctx, dy, inputs)
  local ctx, state, has_buffers = table.unpack(whole_ctx, 1, 3)
  local function forget()
    for _, t in ipairs(state) do
      gradients.by_value[t] = nil
    end
  end
  local _ <close> = setmetatable({}, { __close = forget })
  local others, layer = {}, self.layer
  for i, input in ipairs(inputs) do
    if not self.slots[i] then
      others[#others + 1], input.position = input, input.position - 2
    elseif self.slots[i].is_parameter then
      tree.traits[input.value].is_frozen = not input.is_wanted
      input.grad = input.is_wanted and gk.zeros_like(input.value, { dtype = "f32" }) or nil
      gradients.by_value[input.value] = input.grad
    end
  end
  local function backward()
    return layer:backward(ctx, has_buffers and dy[1] or dy)
  end
  pairing.assign(others, refuse_changes(self, in_state(self, state, backward)))
end

---@param layer gk.Module
---@param slots gk_torch.Slot[]
---@return gk_torch.Layer
local function new_op(layer, slots)
  local self = { layer = layer, slots = slots }
  function self.forward(...)
    return run(self, layer.forward, ...)
  end
  function self.find_gradients(...)
    find_gradients(self, ...)
  end
  return setmetatable(self, Layer)
end

---Every field of a tree, by the tensor that it holds.
---@param root gk.Module
local function fields_by_tensor(root)
  local fields, mounts = {}, tree.mounts(root)
  mounts[#mounts + 1] = { layer = root }
  for _, mount in ipairs(mounts) do
    for key, value in pairs(tree.stores[mount.layer] or {}) do
      fields[value] = fields[value] or {}
      table.insert(fields[value], { layer = mount.layer, key = key })
    end
  end
  return fields
end

---Takes the tensors out of a layer. PyTorch has no dtype for quantised weights, so those stay.
---@param layer gk.Module
---@return {op: gk_torch.Layer, tensors: table[], description: string}
return function(layer)
  if not tree.is_layer(layer) then
    check.fail("Module", "the source must give a layer, got %s", check.describe(layer))
  end
  local description, places, survey = tostring(layer), tree.survey(layer)
  local buffers = tree.buffers(survey)
  local fields, slots, tensors = fields_by_tensor(layer), {}, {}
  for _, place in ipairs(table.move(buffers, 1, #buffers, #places + 1, places)) do
    local value = place.value
    if unset.tensors[value] then
      check.fail("Module", "%s has no values: skip_init made it, or a Module took them", place.name)
    end
    if fields[value] and not value:is_quantized() then
      local kind = tree.is_frozen(value) and "frozen" or "parameter"
      if place.is_persistent ~= nil then
        kind = place.is_persistent and "buffer" or "transient"
      end
      local placeholder = gk.keep(unset.new(value:shape(), { device = "cpu" }))
      slots[#slots + 1] = {
        fields = fields[value],
        is_parameter = place.is_persistent == nil,
        placeholder = placeholder,
      }
      tensors[#tensors + 1] = { name = place.name, kind = kind, value = value }
      for _, field in ipairs(fields[value]) do
        field.layer[field.key] = placeholder
      end
      tree.traits[placeholder], fields[value] = {}, nil
    end
  end
  return { op = new_op(layer, slots), tensors = tensors, description = description }
end
