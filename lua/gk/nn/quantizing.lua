-- Quantising a layer's weights, and widening them again. A class lists in `__matrices` the
-- parameters that its products can take quantised.
local gk, internal = ...
local check = internal.load("check")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local quantizing = {}

local MX_BLOCK = 32

---@alias gk.Format "fp8"|"mxfp4"
---@alias gk.Targets string[]|fun(name: string, layer: gk.Module): any

---@class gk.QuantizeOptions
---@field targets gk.Targets? parts of the weights' names, or a test of a weight's name and layer
---@field fp8 boolean? lets the products with FP8 weights round their activations to FP8 too

---A weight that can be quantised.
---@class gk.Matrix
---@field name string
---@field layer gk.Linear|gk.GroupedLinear|gk.MoE
---@field key string

quantizing.format = check.choice("fp8", "mxfp4")

quantizing.targets = check.reader("an array of names or a function", function(value)
  return type(value) == "table" or type(value) == "function"
end)

---In order, and under every name that each has.
---@param root gk.Module
---@return gk.Matrix[]
function quantizing.matrices(root)
  local mounts, matrices = tree.mounts(root), {}
  table.insert(mounts, 1, { name = "", layer = root })
  for _, mount in ipairs(mounts) do
    for _, key in ipairs(mount.layer.__matrices) do
      local name = mount.name == "" and key or mount.name .. "." .. key
      check.tensor(mount.layer.name, key, tree.field(mount.layer, key))
      matrices[#matrices + 1] = { name = name, layer = mount.layer, key = key }
    end
  end
  return matrices
end

local function has_part(name, part)
  return ("." .. name .. "."):find("." .. part .. ".", 1, true) ~= nil
end

---@param matrices gk.Matrix[]
---@return fun(name: string, layer: gk.Module): any
local function test_of(who, matrices, targets)
  if type(targets) ~= "table" then
    return targets or function()
      return true
    end
  end
  local is_picked = {}
  for i, part in ipairs(check.array(who, "targets", targets)) do
    local place, is_used = ("targets[%d]"):format(i), false
    check.string(who, place, part)
    for _, matrix in ipairs(matrices) do
      if has_part(matrix.name, part) then
        is_picked[matrix.name], is_used = true, true
      end
    end
    if not is_used then
      local format = "%s must be part of the name of a weight that can be quantised, got %s"
      check.fail(who, format, place, check.describe(part))
    end
  end
  return function(name)
    return is_picked[name]
  end
end

---The weights that `targets` picks, if the format can hold them all.
---@param who string
---@param root gk.Module
---@param format gk.Format
---@param targets gk.Targets?
---@return gk.Matrix[]
function quantizing.choose(who, root, format, targets)
  local matrices, chosen = quantizing.matrices(root), {}
  local picks = test_of(who, matrices, targets)
  for _, matrix in ipairs(matrices) do
    if picks(matrix.name, matrix.layer) then
      local shape = tree.field(matrix.layer, matrix.key):shape()
      if format == "mxfp4" and shape[#shape] % MX_BLOCK ~= 0 then
        local form = "mxfp4 needs rows of a multiple of %d, but %s has shape %s"
        check.fail(who, form, MX_BLOCK, matrix.name, check.shape_text(shape))
      end
      chosen[#chosen + 1] = matrix
    end
  end
  if #chosen == 0 then
    local form = "the %s has no weight of a Linear, a GroupedLinear or an MoE%s"
    check.fail(who, form, root.name, targets and " that targets picks" or "")
  end
  return chosen
end

---The format that a user would ask for, to get this dtype; nil for a plain one.
---@param dtype string
---@return gk.Format?
function quantizing.format_of(dtype)
  return ({ fp8 = "fp8", fp8_rows = "fp8", mxfp4 = "mxfp4" })[dtype]
end

---Quantising twice would round twice, so a weight in another format is refused.
---@param who string
---@param name string
---@param present gk.Format?
---@param format gk.Format
function quantizing.refuse_another(who, name, present, format)
  if present and present ~= format then
    local form = "%s is in %s already; leave it out of targets, or dequantize it, to get %s"
    check.fail(who, form, name, present, format)
  end
end

---Sets the field `fp8` of the layers that have quantised weights.
---@param root gk.Module
---@param is_allowed boolean?
function quantizing.allow_fp8(root, is_allowed)
  for _, matrix in ipairs(is_allowed ~= nil and quantizing.matrices(root) or {}) do
    if tree.field(matrix.layer, matrix.key):is_quantized() then
      matrix.layer.fp8 = is_allowed or nil
    end
  end
end

---@class gk.Quantizer how a class wants its tree quantised
---@field targets gk.Targets? those by default
---@field convert fun(name: string, weight: gk.Tensor): gk.Tensor

---@return gk.Quantizer
local function quantizer_of(who, root, format)
  while tree.wrapped(root) do
    root = tree.wrapped(root)
  end
  return root.__quantizer and root:__quantizer(who, format)
    or {
      convert = function(_, weight)
        return gk.quantize(weight, format)
      end,
    }
end

local OPTIONS = { targets = { quantizing.targets }, fp8 = { check.boolean } }

---@param root gk.Module
---@param format gk.Format
---@param options gk.QuantizeOptions?
function quantizing.quantize(root, format, options)
  local who = root.name .. ":quantize"
  local quantizer = quantizer_of(who, root, quantizing.format(who, "format", format))
  local given = check.options(who, options, OPTIONS)
  local chosen = quantizing.choose(who, root, format, given.targets or quantizer.targets)
  for _, matrix in ipairs(chosen) do
    local weight = tree.field(matrix.layer, matrix.key)
    unset.refuse(who, matrix.name, weight)
    quantizing.refuse_another(who, matrix.name, quantizing.format_of(weight:dtype()), format)
  end
  local successors = setmetatable({}, { __mode = "k" }) -- so that ties stay
  for _, matrix in ipairs(chosen) do
    local weight = tree.field(matrix.layer, matrix.key)
    if not weight:is_quantized() then
      successors[weight] = successors[weight] or quantizer.convert(matrix.name, weight)
      matrix.layer[matrix.key] = successors[weight]
    end
  end
  quantizing.allow_fp8(root, given.fp8)
end

---A tensor's values in a float dtype, whether it is quantised or not.
---@param t gk.Tensor
---@param dtype string
---@return gk.Tensor
function quantizing.widened(t, dtype)
  return t:is_quantized() and gk.dequantize(t, { dtype = dtype }) or t:to(dtype)
end

---@param root gk.Module
function quantizing.dequantize(root)
  quantizing.allow_fp8(root, false)
  tree.replace(root, function(value)
    return value:is_quantized() and gk.dequantize(value, { dtype = tree.float_type(value) })
  end)
end

return quantizing
