-- model:save. It builds the model that the configuration describes, with no values, and checks that
-- the real one is the same. That model's pieces then say what to write, and stored.lua gives each
-- tensor only as it is written.
local gk, internal = ...
local build = internal.load("models/build")
local check = internal.load("check")
local configs = internal.load("models/config")
local mapping = internal.load("models/mapping")
local metadata = internal.load("models/metadata")
local quantization = internal.load("models/quantization")
local quantizing = internal.load("nn/quantizing")
local scopes = internal.load("models/scopes")
local sharded = internal.load("sharded")
local stored = internal.load("models/stored")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local WHO = "save"

---@class gk.ModelSaveOptions
---@field shard_bytes integer? a larger model is saved in shards of up to this size; 5e9 by default
---@field progress boolean? false shows no bar, even on a terminal
---@field dry_run boolean? creates the folder, and only checks that the save could be made

local OPTIONS = {
  shard_bytes = { check.count, 5000000000 },
  progress = { check.boolean, true },
  dry_run = { check.boolean, false },
}

-- ---- Matching the model with its configuration ----

local function refuse(name, format, ...)
  local advice = "change model.config to match, or use gk.save with model:state()"
  check.fail(WHO, "%s %s; %s", name, format:format(...), advice)
end

---A layer as it prints, without the settings that leave its result alone.
local function summary(layer)
  local settings = layer:settings()
  for _, key in ipairs({ "dtype", "device", "balance", "fp8", "parallel", "sparse" }) do
    settings = settings:gsub(", " .. key .. " = [^,]*", "")
  end
  return ("%s(%s)"):format(getmetatable(layer).name, settings)
end

---By name, the layers and the tensors of a tree. A wrapper's layer hides the wrapper, whose adapter
---is listed by the weight's place.
local function members_of(model)
  local layers, adapters, is_open = {}, {}, {}
  local function add(name, layer)
    local inner = scopes.unwrapped(layer)
    while layer ~= inner do
      if tree.field(layer, "lora_a") then
        adapters[inner] = layer
      end
      layer = tree.wrapped(layer)
    end
    layers[name] = inner
    if is_open[inner] then -- a layer that refers back to one around it
      return
    end
    is_open[inner] = true
    tree.each_member(inner, name == "" and "" or name .. ".", function(path, value)
      if tree.is_layer(value) then
        add(path, value)
      elseif gk.type(value) then
        layers[path] = value
      end
    end, {})
    is_open[inner] = nil
  end
  add("", model)
  return layers, adapters
end

local function describe(member)
  if tree.is_layer(member) then
    return summary(member)
  end
  return "a tensor of shape " .. check.shape_text(sharded.whole_shape(member))
end

---A scaling rule's frequencies are in no checkpoint, and a layer prints only the rule's name.
local function turns_alike(mine, theirs)
  local function text_of(layer)
    return layer.frequencies and table.concat(layer.frequencies:totable(), " ")
  end
  return text_of(mine) == text_of(theirs)
end

---@return table<gk.Module, any> counterparts the model's layer for each of the plan's
---@return table<gk.Module, gk.LoRA> adapters by the model's layer
local function match(model, plan)
  local own, adapters = members_of(model)
  local wanted, counterparts = members_of(plan), {}
  for _, name in ipairs(check.sorted_keys(own)) do
    local mine, theirs, place = own[name], wanted[name], name == "" and "the model" or name
    local is_alike = getmetatable(mine) == getmetatable(theirs)
      and not (tree.is_layer(mine) and rawget(mine, "forward"))
    if not theirs then
      refuse(place, "has no place in a %s checkpoint", model.config.model_type)
    elseif not is_alike or describe(mine) ~= describe(theirs) then
      refuse(place, "is %s, but the checkpoint would load as %s", describe(mine), describe(theirs))
    elseif tree.is_layer(mine) and not turns_alike(mine, theirs) then
      refuse(place, "has other rotary frequencies than the checkpoint would load with")
    end
    unset.refuse(WHO, name, mine)
    counterparts[theirs] = mine
  end
  for _, name in ipairs(check.sorted_keys(wanted)) do
    if not own[name] then
      refuse(name, "is missing")
    end
  end
  for i, window in ipairs(plan.windows) do
    if (model.windows[i] or false) ~= window then
      local name = ("windows[%d]"):format(i)
      refuse(name, "is %s, but the checkpoint would load with %s", model.windows[i], window)
    end
  end
  return counterparts, adapters
end

---The configuration to write, and the pieces with the model's own layers.
---@return table fields
---@return gk.Piece[] pieces
local function plan_of(model)
  local c = configs.copy(WHO, check.table(WHO, "config", model.config))
  local plan = build.decoder(c, { device = "cpu" })
  local counterparts, adapters = match(model, plan)
  local embedding, head = counterparts[plan.embed].weight, counterparts[plan.head]
  local is_tied, pieces = rawequal(embedding, head.weight) and not adapters[head], {}
  local function add(piece)
    piece.layer = counterparts[piece.layer]
    piece.adapter = piece.key == "weight" and adapters[piece.layer] or nil
    piece.format = not piece.adapter and quantizing.format_of(piece.layer[piece.key]:dtype()) or nil
    pieces[#pieces + 1] = not (is_tied and piece.name == mapping.HEAD) and piece or nil
  end
  mapping.decoder(add, plan, function()
    return quantization.naming(model, c)
  end)
  quantization.widen_misfits(pieces)
  quantization.update(c.fields, model, pieces)
  return metadata.config(c, embedding:dtype(), is_tied), pieces
end

-- ---- Writing ----

-- Rank 0 tells the others which tensor it is about to write, or one of these.
local DONE, FAILED = 0, -1

local function announce(number)
  return gk.dist.broadcast(gk.tensor(number, { dtype = "i64", device = "cpu" })):item()
end

local function serve_first_rank(tensors)
  local number = announce(DONE)
  while number > 0 do
    gk.scope(tensors.rows, tensors, tensors[number])
    number = announce(DONE)
  end
  if number == FAILED then
    check.fail(WHO, "it has failed on rank 0")
  end
end

---@param tensors gk.StoredTensors
---@param before_last function is called before the last tensor is written, and so before any old
---weight is replaced
local function write_weights(folder, tensors, options, before_last)
  local shapes, numbers, bytes = {}, {}, 0
  for i, t in ipairs(tensors) do
    shapes[t.name] = gk.empty({}, { dtype = t.dtype, device = "cpu" }):expand(t.shape)
    numbers[t.name] = i
    bytes = bytes + shapes[t.name]:nbytes()
  end
  local shard_bytes = bytes > options.shard_bytes and options.shard_bytes or nil
  local path = folder .. "/model.safetensors" .. (shard_bytes and ".index.json" or "")
  if options.dry_run then
    return configs.relay(WHO, gk.save, path, shapes, { dry_run = true })
  end
  local label = { label = "saving", unit = "bytes" }
  local bar <close> = options.progress and gk.progress(bytes, label) or nil
  local left, latest = #tensors, nil
  local function values_of(name)
    local t = tensors[numbers[name]]
    left = left - 1
    if left == 0 then
      before_last()
    end
    if latest then
      latest:free()
    end
    if t.is_divided then
      announce(numbers[name])
    end
    latest = gk.scope(tensors.values, tensors, t)
    if bar then
      bar:advance(shapes[name]:nbytes())
    end
    return latest
  end
  configs.relay(WHO, internal.save_checkpoint, path, shapes, shard_bytes or 0, values_of)
end

local function write(model, folder, fields, tensors, options)
  configs.relay(WHO, internal.make_folder, folder)
  metadata.check(model)
  write_weights(folder, tensors, options, function()
    metadata.begin(folder, fields)
  end)
  if not options.dry_run then
    metadata.write(model, folder, fields)
  end
end

local function save(model, folder, options)
  local fields, pieces = plan_of(model)
  local is_shared = model._parallel ~= nil
  quantization.warn_if_foreign(pieces)
  local tensors <close> = stored(pieces)
  for _, t in ipairs(tensors) do
    is_shared = is_shared or t.is_divided
  end
  if is_shared and gk.dist.rank() > 0 then
    return serve_first_rank(tensors)
  end
  local succeeded, failure = pcall(write, model, folder, fields, tensors, options)
  if is_shared then
    announce(succeeded and DONE or FAILED)
  end
  if not succeeded then
    error(failure, 0)
  end
end

---@param model gk.Model
---@param folder string
---@param options gk.ModelSaveOptions?
return function(model, folder, options)
  gk.scope(save, model, check.string(WHO, "folder", folder), check.options(WHO, options, OPTIONS))
end
