-- The files of a saved folder beside its weights: config.json, and those of the model's source.
local gk, internal = ...
local check = internal.load("check")
local configs = internal.load("models/config")

local metadata = {}

local WHO = "save"

local COPIED = {
  "added_tokens.json",
  "chat_template.jinja",
  "chat_template.json",
  "generation_config.json",
  "merges.txt",
  "special_tokens_map.json",
  "tokenizer.json",
  "tokenizer.model",
  "tokenizer_config.json",
  "vocab.json",
}

-- Two files cannot be replaced at once. While the weights may not be those of config.json, this
-- file holds the configuration that is on its way.
local PENDING = "/config.json.new"

local TORCH_DTYPES = { f32 = "float32", f16 = "float16", bf16 = "bfloat16" }

---transformers 4 does not know rope_parameters, and would silently take its defaults.
---@param c gk.ModelConfig
local function add_older_rope_fields(c)
  local fields, rope, rule = c.fields, c:rope(), {}
  if type(fields.rope_parameters) ~= "table" or next(c.rope_scaling or {}) then
    return
  end
  for key, value in pairs(fields.rope_parameters) do
    rule[key] = value
  end
  rule.rope_theta, rule.partial_rotary_factor = nil, nil
  rule.rope_type = rope.rope_type or rope.type or "default"
  if rule.rope_type ~= "default" or c.architecture.defaults.rope_parameters then
    fields.rope_scaling = rule
  end
  fields.rope_theta = rope.rope_theta
  fields.partial_rotary_factor = rope.partial_rotary_factor or fields.partial_rotary_factor
end

---Brings a configuration's fields up to date, under the names of both transformers 4 and 5.
---@param c gk.ModelConfig
---@param dtype string
---@param is_tied boolean
---@return table fields
function metadata.config(c, dtype, is_tied)
  local fields, experts = c.fields, c.architecture.experts
  fields.tie_word_embeddings = is_tied
  fields.torch_dtype = (fields.torch_dtype or not fields.dtype) and TORCH_DTYPES[dtype] or nil
  fields.dtype = fields.dtype and TORCH_DTYPES[dtype]
  add_older_rope_fields(c)
  if experts and experts.older_count then
    fields[experts.older_count] = c.num_experts
  end
  return fields
end

---Warns if the folder that the model came from has gone, since its tokenizer then cannot be copied.
---@param model gk.Model
function metadata.check(model)
  local file <close> = model._folder and io.open(model._folder .. "/config.json") or nil
  if model._folder and not file then
    check.warn(WHO, "%s is gone, so its tokenizer cannot be copied", model._folder)
  end
  configs.tokens(WHO, "stop_tokens", check.array(WHO, "stop_tokens", model.stop_tokens))
end

---A script may have changed them, or the folder may hold another model's generation_config.json.
local function write_stop_tokens(model, folder, fields)
  local own = configs.tokens(WHO, "stop_tokens", model.stop_tokens)
  local c = configs.copy(WHO, fields)
  c.folder = folder
  if table.concat(c:stop_tokens(), " ") ~= table.concat(own, " ") then
    local settings, path = c:generation()
    settings.eos_token_id = gk.json.array(own)
    configs.relay(WHO, gk.json.save, path, settings, { indent = 2 })
  end
end

---@return string?
local function contents(path)
  local file <close> = io.open(path, "rb")
  return file and file:read("a")
end

---Call it before the weights are replaced, but late, so that an early failure leaves no doubt.
---@param folder string
---@param fields table
function metadata.begin(folder, fields)
  local old = contents(folder .. "/config.json")
  if old and old ~= gk.json.encode(fields, { indent = 2 }) .. "\n" then
    configs.relay(WHO, gk.json.save, folder .. PENDING, fields, { indent = 2 })
  elseif old then -- only to remove what a kill during that has left
    configs.relay(WHO, gk.save, folder .. PENDING, {}, { dry_run = true })
  end
end

---@param c gk.ModelConfig of a folder
function metadata.warn_if_unfinished(c)
  local pending = contents(c.folder .. PENDING)
  if pending and pending ~= contents(c.path) then
    local format = "a save did not finish, so the weights may belong to %s and not to config.json;"
      .. " save again, or keep only the right one, as config.json"
    check.warn(c.who, format, c.folder .. PENDING)
  end
end

---config.json goes last, so a new folder that has it is whole.
---@param model gk.Model
---@param folder string
---@param fields table
function metadata.write(model, folder, fields)
  for _, name in ipairs(model._folder and COPIED or {}) do
    configs.relay(WHO, internal.copy_file, model._folder .. "/" .. name, folder .. "/" .. name)
  end
  write_stop_tokens(model, folder, fields)
  configs.relay(WHO, gk.json.save, folder .. "/config.json", fields, { indent = 2 })
  os.remove(folder .. PENDING)
end

return metadata
