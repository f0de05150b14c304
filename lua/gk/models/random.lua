-- A model with random weights.
--
-- With one deviation for all weights, the blocks soon drown the embeddings, every position comes to
-- look alike, and the routers send all tokens to the same experts. So the layers that write to the
-- residual stream start small: together they add about as much as the embedding holds.
local gk, internal = ...
local build = internal.load("models/build")
local check = internal.load("check")
local quantization = internal.load("models/quantization")
local quantizing = internal.load("nn/quantizing")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local DTYPES = { bfloat16 = "bf16", float16 = "f16" }

local function deviation_of(name, shape, c, model)
  if name == "embed.weight" or name == "head.weight" then
    return c.initializer_range
  elseif name:find("bias$") then
    return nil
  end
  local is_output = name:find("%.out%.weight$") or name:find("%.down%f[.\0]")
  local share = c.initializer_range * model.embedding_scale / math.sqrt(2 * #model.blocks)
  return (is_output and share or 1) / math.sqrt(shape[#shape])
end

---All ranks draw all experts, so that they get the weights of one process.
local function draw(like, deviation)
  local shape, total = sharded.whole_shape(like), sharded.total_rows(like)
  local make = deviation and gk.randn or gk.zeros
  local values = make(shape, { dtype = like:dtype(), device = like:device() })
  values = total and sharded.own_shard(values):clone() or values
  return deviation and values:mul_(deviation) or values
end

---@param c gk.ModelConfig
---@param options gk.ModelOptions
---@return gk.Model
return function(c, options)
  options.dtype = options.dtype or DTYPES[c.dtype] or "f32"
  local model, draws = build.decoder(c, options), not unset.is_skipping()
  if options.quantize == nil and draws then
    options.quantize = c:quantization()
  elseif options.quantize and not draws then
    local advice = "load_state with assign takes the formats of a state"
    check.fail(c.who, "under skip_init there are no values to quantise; %s", advice)
  end
  local finish = quantization.as_made(model, c, options)
  for _, place in ipairs((tree.survey(model))) do
    if place.name == "head.weight" and c.tie_word_embeddings then
      model.head.weight = tree.field(model.embed, "weight")
    elseif draws and (unset.tensors[place.value] or sharded.total_rows(place.value)) then
      local deviation = deviation_of(place.name, place.value:shape(), c, model)
      place.layer[place.key] = gk.keep(gk.scope(draw, place.value, deviation))
    end
    if draws then
      finish(place.layer, place.key)
    end
  end
  quantizing.allow_fp8(model, options.fp8)
  return model
end
