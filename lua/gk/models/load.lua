-- Loading a whole model, or the experts of one layer. Both make the layers without values, check
-- every stored tensor's header, and only then read.
local gk, internal = ...
local build = internal.load("models/build")
local check = internal.load("check")
local configs = internal.load("models/config")
local mapping = internal.load("models/mapping")
local metadata = internal.load("models/metadata")
local open_checkpoint = internal.load("models/checkpoint")
local quantization = internal.load("models/quantization")
local quantizing = internal.load("nn/quantizing")

local load = {}

local EMBEDDING, HEAD = mapping.EMBEDDING, mapping.HEAD
local COMPARED_ELEMENTS = 1 << 16 -- at a time

---Whether the stored head has the stored embedding's values.
---@param checkpoint gk.Checkpoint
local function is_head_a_copy(checkpoint)
  local shape = checkpoint:describe(EMBEDDING).shape
  local total = mapping.elements(shape)
  local function are_equal(skipped)
    local both = gk.empty({ 2, math.min(COMPARED_ELEMENTS, total - skipped) }, { device = "cpu" })
    checkpoint:read_part(EMBEDDING, skipped, both[1])
    checkpoint:read_part(HEAD, skipped, both[2])
    return gk.ne(both[1], both[2]):sum():item() == 0
  end
  for skipped = 0, total - 1, COMPARED_ELEMENTS do
    if not gk.scope(are_equal, skipped) then
      return false
    end
  end
  return true
end

---Stored tensors that the model does not use: the rotary frequencies of old checkpoints, and the
---layers that predict further tokens.
---@param c gk.ModelConfig
local function is_unused(c, name)
  local layer = c.architecture.has_prediction_layers and name:match("^model%.layers%.(%d+)%.")
  local past = layer and tonumber(layer) - c.num_hidden_layers
  return name:find("%.rotary_emb%.inv_freq$")
    or past and past >= 0 and past < math.max(c.num_nextn_predict_layers, 1)
end

---The naming of a layer's experts. Quantised ones will be saved under it again, since another would
---cut them into other blocks.
---@param checkpoint gk.Checkpoint
local function naming_of(checkpoint, model, namings, layer)
  local found, _, down = checkpoint:find_naming(layer, namings)
  for i, naming in ipairs(namings) do
    if naming == found and checkpoint:format_of(down) then
      model._naming = i
    end
  end
  return found
end

---@param chosen gk.Matrix[]
---@param checkpoint gk.Checkpoint
local function refuse_other_formats(who, chosen, checkpoint, format)
  for _, matrix in ipairs(chosen) do
    local pieces = checkpoint.pieces_of[matrix.layer[matrix.key]]
    quantizing.refuse_another(who, matrix.name, pieces and pieces[1].format, format)
  end
end

---@param c gk.ModelConfig
---@param options gk.ModelLoadOptions
---@return gk.Model
function load.model(c, options)
  metadata.warn_if_unfinished(c)
  local checkpoint <close> = open_checkpoint(c)
  local is_tied = c.tie_word_embeddings
  local has_both = checkpoint:has(EMBEDDING) and checkpoint:has(HEAD)
  local embedding = is_tied and not has_both and checkpoint:has(HEAD) and HEAD or EMBEDDING
  options.dtype = options.dtype or checkpoint:dtype_of(embedding)
  local model = build.decoder(c, options)
  local function expect(piece)
    if piece.name ~= HEAD or has_both or not is_tied then
      piece.name = piece.name == EMBEDDING and embedding or piece.name
      checkpoint:expect(piece)
    end
  end
  mapping.decoder(expect, model, function(layer)
    return naming_of(checkpoint, model, c.architecture.experts.namings, layer)
  end)
  checkpoint:refuse_the_rest("the model that config.json describes", function(name)
    return is_unused(c, name)
  end)
  if is_tied and has_both and is_head_a_copy(checkpoint) then
    checkpoint.pieces_of[model.head.weight] = nil
    table.remove(checkpoint.pieces)
  elseif is_tied and has_both then
    local format = "%s: tie_word_embeddings is true, but %s has other values, so it stays apart"
    check.warn(c.who, format, c.folder, HEAD)
    is_tied = false
  end
  local finish, chosen = quantization.as_made(model, c, options)
  refuse_other_formats(c.who, chosen, checkpoint, options.quantize)
  model._declared = c:quantization() and quantization.summary(checkpoint.pieces)
  checkpoint:read({
    progress = options.progress,
    widens = options.quantize == false,
    finish = finish,
  })
  if is_tied then
    model.head.weight = model.embed.weight
    finish(model.head, "weight")
  end
  quantizing.allow_fp8(model, options.fp8)
  return model
end

local function architectures_with_experts()
  local names = {}
  for _, name in ipairs(configs.ARCHITECTURES) do
    names[#names + 1] = internal.load("models/architectures/" .. name).experts and name or nil
  end
  return names
end

---The sizes are the tensors' own, so config.json need not give them.
local function load_experts(folder, layer, options)
  local c = configs.load("MoE.load", folder, architectures_with_experts())
  metadata.warn_if_unfinished(c)
  local checkpoint <close> = open_checkpoint(c)
  local naming, router, down = checkpoint:find_naming(layer, c.architecture.experts.namings)
  local count, width = table.unpack(checkpoint:describe(router, 2).shape)
  local shape = checkpoint:describe(down, naming.each and 2 or 3).shape
  options.dtype = options.dtype or checkpoint:dtype_of(down)
  local is_transposed = naming.is_interleaved and checkpoint:format_of(down) ~= "mxfp4"
  local moe = build.experts(c, width, shape[is_transposed and 2 or #shape], count, options)
  mapping.experts(function(piece)
    checkpoint:expect(piece)
  end, layer, moe, naming)
  local prefix = ("%s.%s."):format(layer, naming.block)
  checkpoint:refuse_the_rest("MoE", function(name)
    return name:sub(1, #prefix) ~= prefix
  end)
  checkpoint:read({})
  return moe
end

---@param folder string
---@param layer string such as "model.layers.1"
---@param options gk.MoELoadOptions
---@return gk.MoE
function load.experts(folder, layer, options)
  return gk.scope(load_experts, folder, (layer:gsub("%.$", "")), options)
end

return load
