-- Which of a model's weights are quantised: by default, as a caller asks, and as the
-- quantization_config of config.json declares it.
local gk, internal = ...
local check = internal.load("check")
local codes = internal.load("models/codes")
local mapping = internal.load("models/mapping")
local quantizing = internal.load("nn/quantizing")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")

local quantization = {}

local FP8_BLOCK = codes.FP8_BLOCK

-- ---- Quantising ----

---FP8 takes the blocks. Four bits cost more, so MXFP4 takes what is largest and bears them best:
---the routed experts, or the MLPs of a model that has none.
---@param model gk.Model
---@return gk.Targets
local function usual_targets(model, format)
  local function is_routed(_, layer)
    return layer.router ~= nil
  end
  for _, matrix in ipairs(format == "mxfp4" and quantizing.matrices(model) or {}) do
    if is_routed(matrix.name, matrix.layer) then
      return is_routed
    end
  end
  return { format == "fp8" and "blocks" or "mlp" }
end

---By a weight's name, the pieces in which a save would write it, and its shape.
---@param plan gk.Model as build.lua makes it
---@param naming gk.ExpertNaming?
local function pieces_by_name(plan, naming)
  local by_weight, by_name = {}, {}
  for _, matrix in ipairs(quantizing.matrices(plan)) do
    local weight = matrix.layer[matrix.key]
    by_weight[weight] = { shape = check.shape_text(sharded.whole_shape(weight)) }
    by_name[matrix.name] = by_weight[weight]
  end
  mapping.decoder(
    function(piece)
      table.insert(by_weight[piece.layer[piece.key]] or {}, piece)
    end,
    plan,
    function()
      return naming
    end
  )
  return by_name
end

---The naming under which a model's experts are saved.
---@param model gk.Model
---@param c gk.ModelConfig
---@return gk.ExpertNaming?
function quantization.naming(model, c)
  local namings = c.architecture.experts and c.architecture.experts.namings or {}
  return namings[model._naming] or namings[1]
end

---Quantises in a checkpoint's blocks, so that the model can be saved as it is.
---@param model gk.Model
---@param c gk.ModelConfig
---@param format gk.Format
---@return gk.Quantizer
function quantization.quantizer(model, c, format)
  local plan = internal.load("models/build").decoder(c, { device = "cpu" })
  local by_name = pieces_by_name(plan, quantization.naming(model, c))
  local function convert(name, weight)
    local pieces = by_name[name]
    local fits = pieces and pieces.shape == check.shape_text(sharded.whole_shape(weight))
    return codes.quantize(weight, fits and pieces or {}, format)
  end
  return { targets = usual_targets(model, format), convert = convert }
end

---For a model that is getting its values one weight at a time. Each float weight is freed as soon
---as it is quantised.
---@param model gk.Model
---@param c gk.ModelConfig
---@param options gk.ModelOptions
---@return fun(layer: gk.Module, key: string) finish quantises a weight, if it is among them
---@return gk.Matrix[] chosen
function quantization.as_made(model, c, options)
  local format, names = options.quantize, {}
  if not format then
    return function() end, {}
  end
  local quantizer = quantization.quantizer(model, c, format)
  local chosen = quantizing.choose(c.who, model, format, options.targets or quantizer.targets)
  for _, matrix in ipairs(chosen) do
    names[matrix.layer] = names[matrix.layer] or {}
    names[matrix.layer][matrix.key] = matrix.name
  end
  return function(layer, key)
    local name, weight = names[layer] and names[layer][key], layer[key]
    if name and not weight:is_quantized() then
      layer[key] = quantizer.convert(name, weight)
      local _ <close> = not rawequal(weight, tree.field(model.embed, "weight")) and weight or nil
    end
  end,
    chosen
end

---Takes the format from the pieces of each weight that has other blocks than theirs. Widening such
---a weight keeps its values, where quantising it again would not.
---@param pieces gk.Piece[] with their formats
function quantization.widen_misfits(pieces)
  local weights, by_weight, misfit = {}, {}, nil
  for _, piece in ipairs(pieces) do
    local weight = piece.layer[piece.key]
    if piece.format then
      weights[#weights + 1] = not by_weight[weight] and weight or nil
      by_weight[weight] = by_weight[weight] or {}
      table.insert(by_weight[weight], piece)
    end
  end
  for _, weight in ipairs(weights) do
    for _, piece in ipairs(codes.can_cut(weight, by_weight[weight]) and {} or by_weight[weight]) do
      piece.format, misfit = nil, misfit or piece.name
    end
  end
  if misfit then
    local format = "%s has other blocks than a checkpoint's, so such weights are saved widened; %s"
    check.warn("save", format, misfit, "quantize a float model as a whole to save them in fp8")
  end
end

-- ---- Declaring ----

---The module of transformers that holds a piece.
local function module_of(piece)
  local is_routed = piece.layer.router and piece.key ~= "router"
  return is_routed and piece.name:match("^model%.layers%.%d+%.[^.]+") .. ".experts"
    or (piece.name:gsub("%.weight$", ""))
end

---The quantization_config of a checkpoint with these pieces; nil if none is quantised.
---@param pieces gk.Piece[] with their formats
---@return table?
local function declare(pieces)
  local method
  for _, piece in ipairs(pieces) do
    method = method ~= "mxfp4" and piece.format or method
  end
  local is_plain = { lm_head = true } -- also if it is tied, and so is no piece
  for _, piece in ipairs(pieces) do
    if #piece.shape > 1 and not piece.key:find("bias$") then
      is_plain[module_of(piece)] = piece.format ~= method or nil
    end
  end
  local fields = { quant_method = method }
  fields.modules_to_not_convert = check.sorted_keys(is_plain)
  if method == "fp8" then
    fields.fmt, fields.activation_scheme = "e4m3", "dynamic"
    fields.weight_block_size = { FP8_BLOCK, FP8_BLOCK }
  end
  return method and fields
end

---The same as text, which shows at a save whether the checkpoint's own declaration still holds.
---@param pieces gk.Piece[]
---@return string
function quantization.summary(pieces)
  return gk.json.encode(declare(pieces) or false)
end

---Whether the blocks along one of a piece's axes could all have one size, which is not 128.
local function has_even_edge(piece)
  for _, size in ipairs(piece.shape) do
    if size > FP8_BLOCK and size % FP8_BLOCK ~= 0 and size % (size // FP8_BLOCK + 1) == 0 then
      return true
    end
  end
  return false
end

---transformers has MXFP4 only for the experts of gpt-oss, which are the stacks that are arranged.
---When it widens FP8, it drops the scales of a stack, and takes all blocks to have one size. It has
---one format for all the experts of a layer. In each case it goes on with a wrong model.
---@param pieces gk.Piece[] with their formats
function quantization.warn_if_foreign(pieces)
  local is_mx, formats = (declare(pieces) or {}).quant_method == "mxfp4", {}
  for _, piece in ipairs(pieces) do
    local is_stack = #piece.shape == 3
    local known = is_mx and is_stack and piece.arrange and "mxfp4" or nil
    local first = formats[piece.layer] or piece.format or "floats"
    formats[piece.layer] = piece.expert and first or formats[piece.layer]
    if
      (is_mx or is_stack) and piece.format ~= known
      or piece.format == "fp8" and has_even_edge(piece)
      or piece.expert and first ~= (piece.format or "floats")
    then
      local format = "transformers may misread %s in %s, so load this folder only with gk"
      return check.warn("save", format, piece.name, piece.format or "floats")
    end
  end
end

---Brings quantization_config up to date. The checkpoint's own stays while it holds.
---@param fields table of config.json
---@param model gk.Model
---@param pieces gk.Piece[] with their formats
function quantization.update(fields, model, pieces)
  if not fields.quantization_config or model._declared ~= quantization.summary(pieces) then
    fields.quantization_config = declare(pieces)
  end
end

return quantization
