-- What the built-in layers share: their classes, options, first values, checks and settings.
local gk, internal = ...
local check = internal.load("check")
local protocol = internal.load("protocol")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local common = {}

---Makes the class of a built-in layer, whose forward refuses arguments past its `inputs`.
---@param name string
---@param signature {inputs: integer, optional: table<string, true>?, matrices: string[]?} with the
---parameters that a layer may be made without, and those that may be quantised
---@return table class
function common.layer(name, signature)
  local class = internal.load("nn/module"):extend(name)
  protocol.inputs[class], protocol.built_in[class] = signature.inputs, true
  class.__optional, class.__matrices = signature.optional, signature.matrices
  return class
end

---Makes the class of a layer that stands for the one in its field `layer`: it adds nothing to that
---one's names, and has its fields and methods.
---@param name string
---@return table class
function common.wrapper(name)
  local class = internal.load("nn/module"):extend(name)
  class.__is_wrapper = true
  function class:__len()
    return #self.layer
  end
  return class
end

---@type gk.Reader
common.a_layer = check.reader("a layer", tree.is_layer)

---Reads a layer's options: those in `own`, and dtype and device.
---@param layer gk.Module
---@param given table?
---@param own table as for check.options
---@return table options
---@return {dtype: string, device: string?} placement the options for the layer's tensors
function common.options(layer, given, own)
  own.dtype, own.device = { check.float_type, "f32" }, { check.string }
  local options = check.options(layer.name, given, own)
  return options, { dtype = options.dtype, device = options.device }
end

---A tensor that is uniform in ±1/sqrt(fan_in).
---@param shape integer[]
---@param fan_in integer
---@param placement {dtype: string, device: string?}
---@return gk.Tensor
function common.draw_uniform(shape, fan_in, placement)
  local bound = fan_in > 0 and 1 / math.sqrt(fan_in) or 0
  return gk.scope(function()
    local values = gk.rand(shape, { device = placement.device })
    values:mul_(2 * bound)
    values:add_(-bound)
    return values:to(placement.dtype)
  end)
end

---The same as a weight's first values, of which there are none under skip_init.
---@param shape integer[]
---@param fan_in integer
---@param placement {dtype: string, device: string?}
---@return gk.Tensor
function common.uniform(shape, fan_in, placement)
  if unset.is_skipping() then
    return unset.new(shape, placement)
  end
  return common.draw_uniform(shape, fan_in, placement)
end

---The layer's permission to round its activations. Beside a plain weight, a subclass may have its
---own use for the field.
---@param layer gk.Linear|gk.GroupedLinear|gk.MoE
---@param weight gk.Tensor
---@return boolean?
function common.fp8(layer, weight)
  return weight:is_quantized() and layer.fp8 or nil
end

---The layer's permission to multiply in TF32. Any value but true is a subclass's own.
---@param layer gk.Linear|gk.GroupedLinear|gk.MoE
---@return true?
function common.tf32(layer)
  return layer.tf32 == true or nil
end

---Checks that x is a plain tensor whose last axis has `width` elements.
---@param layer gk.Module
---@param x any
---@param width integer
function common.check_input(layer, x, width)
  local shape = check.plain_tensor(layer.name, "x", x):shape()
  if shape[#shape] ~= width then
    check.fail(layer.name, "x must have shape [..., %d], got %s", width, check.shape_text(shape))
  end
end

---"4, 8, bias = true, dtype = f32, device = cpu"
---@param sizes integer[]
---@param options table<string, any>
---@param weight gk.Tensor? gives the dtype and the device
---@return string
function common.settings(sizes, options, weight)
  local parts = { table.concat(sizes, ", ") }
  for _, key in ipairs(check.sorted_keys(options)) do
    parts[#parts + 1] = ("%s = %s"):format(key, options[key])
  end
  if weight then
    parts[#parts + 1] = ("dtype = %s, device = %s"):format(tree.float_type(weight), weight:device())
  end
  return table.concat(parts, ", ")
end

return common
