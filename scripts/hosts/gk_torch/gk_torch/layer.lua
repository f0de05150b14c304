-- Makes an op of a layer, whose parameters and buffers PyTorch then owns. The op's arguments are
-- those tensors, whether it is training, and the layer's own. Between calls the layer holds
-- placeholders, which take no memory.
local gk = require("gk")
local internal = debug.getregistry()["gk.internal"]
local check = internal.load("check")
local gradients = internal.load("nn/gradients")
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

---Calls fn(...) while the layer has these tensors. A buffer that it assigns is copied back.
---@param self gk_torch.Layer
---@param tensors gk.Tensor[]
local function with_tensors(self, tensors, fn, ...)
  local function put(slot, value)
    for _, field in ipairs(slot.fields) do
      field.layer[field.key] = value
    end
  end
  local function take_back()
    for _, slot in ipairs(self.slots) do
      put(slot, slot.placeholder)
    end
  end
  local _ <close> = setmetatable({}, { __close = take_back })
  for i, slot in ipairs(self.slots) do
    put(slot, tensors[i])
  end
  local results = table.pack(fn(...))
  for i, slot in ipairs(self.slots) do
    local field = slot.fields[1]
    if not slot.is_parameter and not rawequal(field.layer[field.key], tensors[i]) then
      tensors[i]:copy_(field.layer[field.key])
    end
  end
  return table.unpack(results, 1, results.n)
end

---@param self gk_torch.Layer
---@param training boolean
local function set_mode(self, training)
  if self.training ~= training then
    self.layer:train(training)
    self.training = training
  end
end

---@param tensors gk.Tensor[]
---@param training boolean
function Layer:__call(tensors, training, ...)
  set_mode(self, training)
  return with_tensors(self, tensors, self.layer, ...)
end

---The gradients' buffers belong to the caller's scope, where the layer would keep them for good.
---@param self gk_torch.Layer
---@param inputs gk_torch.Input[] the slots' tensors come first
local function find_gradients(self, ctx, dy, inputs, pair_in_order)
  local tensors = {}
  local function forget()
    for _, t in ipairs(tensors) do
      gradients.by_value[t] = nil
    end
  end
  local _ <close> = setmetatable({}, { __close = forget })
  for i, slot in ipairs(self.slots) do
    local input = inputs[i]
    tensors[i] = input.value
    if slot.is_parameter then
      tree.traits[input.value].is_frozen = not input.is_wanted
      input.grad = input.is_wanted and gk.zeros_like(input.value, { dtype = "f32" }) or nil
      gradients.by_value[input.value] = input.grad
    end
  end
  local others = table.move(inputs, #tensors + 1, #inputs, 1, {})
  pair_in_order(others, with_tensors(self, tensors, self.layer.backward, self.layer, ctx, dy))
end

---@param layer gk.Module
---@param slots gk_torch.Slot[]
---@return gk_torch.Layer
local function new_op(layer, slots)
  local self = { layer = layer, slots = slots }
  function self.forward(tensors, training, ...)
    set_mode(self, training)
    return with_tensors(self, tensors, layer.forward, layer, ...)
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
    unset.refuse("Module", place.name, value)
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
