-- A model's config.json, read as transformers reads it. A field is checked when it is asked for, so
-- one that an architecture does not use may hold anything, there as here.
local gk, internal = ...
local check = internal.load("check")

local configs = {}

local NULL = gk.json.null

-- Each is a file in architectures/, named for its model_type.
configs.ARCHITECTURES = {
  "deepseek_v3",
  "glm4_moe",
  "gpt_oss",
  "granitemoe",
  "llama",
  "mixtral",
  "olmoe",
  "qwen3",
  "qwen3_moe",
}

---What a file in architectures/ returns. Its functions take a gk.ModelConfig, and layers count
---from 0.
---@class gk.Architecture
---@field defaults table<string, any> transformers' own, where they differ from those of FIELDS
---@field attention fun(c: table): table the options of gk.nn.Attention, apart from sizes and rotary
---@field is_latent boolean? they are all those of gk.nn.LatentAttention, but for `rotary.scaling`
---@field has_partial_rotary boolean?
---@field has_prediction_layers boolean? a checkpoint may have layers for further tokens
---@field has_own_activation boolean? hidden_act means nothing
---@field window (fun(c: table, layer: integer): integer?)? the keys that a query sees, if not all
---@field decoder (fun(c: table): table)? further settings, as build.lua reads them
---@field experts gk.ExpertArchitecture?

---@class gk.ExpertArchitecture
---@field options fun(c: table, hidden: integer): table those of gk.nn.MoE, apart from top_k
---@field hidden string the field with an expert's hidden size
---@field older_count string? transformers 4's field for the number of experts, if 5 writes another
---@field is_dense (fun(c: table, layer: integer): boolean)?
---@field namings gk.ExpertNaming[] the original one first

---A field's value, or its default, is `c[name]`.
---@class gk.ModelConfig
---@field who string the public function that is reading it
---@field path string for messages
---@field folder string|false
---@field fields table as in the file
---@field architecture gk.Architecture
---@field [string] any
local Config = {}

-- ---- The fields ----

local function array_of(reader)
  return function(who, name, value)
    for i, item in ipairs(check.array(who, name, value)) do
      reader(who, ("%s[%d]"):format(name, i), item)
    end
    return value
  end
end

local integers = array_of(check.integer)

---Reads one id or several. Some files give -1 for none.
---@type gk.Reader
function configs.tokens(who, name, value)
  local given = type(value) == "table" and integers(who, name, value)
  local ids = {}
  for _, id in ipairs(given or { check.integer(who, name, value) }) do
    ids[#ids + 1] = id >= 0 and math.tointeger(id) or nil
  end
  return ids
end

local LARGEST = 1 << 30 -- of a size, so that the product of two is exact

local function bounded(reader)
  return function(who, name, value)
    if reader(who, name, value) > LARGEST then
      check.fail(who, "%s must be at most %d, got %d", name, LARGEST, value)
    end
    return math.tointeger(value)
  end
end

local boolean, count, size = check.boolean, bounded(check.count), bounded(check.size)
local non_negative, positive = check.non_negative, check.finite_positive

-- A reader and a default. Null gives the default too, unless the field is `nullable`, when it
-- means none, or is a boolean, when it means false. `aliases` count if the field is absent.
local FIELDS = {
  attention_bias = { boolean, false },
  attention_dropout = { non_negative, 0 },
  attention_multiplier = { check.finite, 1 },
  clip_qkv = { positive },
  decoder_sparse_step = { count, 1 },
  dtype = { check.string, aliases = { "torch_dtype" } },
  embedding_multiplier = { check.finite, 1 },
  eos_token_id = { configs.tokens, nullable = true },
  first_k_dense_replace = { size },
  head_dim = { count, nullable = true },
  hidden_act = { check.choice("silu", "swish"), "silu" },
  hidden_size = { count, 4096 },
  initializer_range = { non_negative, 0.02 },
  intermediate_size = { count },
  kv_lora_rank = { count },
  layer_types = { array_of(check.choice("full_attention", "sliding_attention")) },
  logits_scaling = { positive, 1 },
  max_position_embeddings = { check.count },
  max_window_layers = { check.integer },
  mlp_bias = { boolean, false },
  mlp_only_layers = { integers, {} },
  moe_intermediate_size = { count },
  moe_layer_freq = { count, 1 },
  n_group = { count, 1 },
  n_shared_experts = { size, 1, nullable = true },
  norm_topk_prob = { boolean, false },
  num_attention_heads = { count, 32 },
  num_experts = { size, aliases = { "num_local_experts", "n_routed_experts" } },
  num_experts_per_tok = { count },
  num_hidden_layers = { size, 32 },
  num_key_value_heads = { count, nullable = true },
  num_nextn_predict_layers = { size, 1, aliases = { "num_mtp_layers" } },
  original_max_position_embeddings = { count },
  pad_token_id = { check.integer, nullable = true },
  partial_rotary_factor = { positive, nullable = true },
  q_lora_rank = { count, nullable = true },
  qk_nope_head_dim = { count },
  qk_rope_head_dim = { count },
  residual_multiplier = { check.finite, 1 },
  rms_norm_eps = { non_negative, 1e-6 },
  rope_interleave = { boolean },
  rope_parameters = { check.table },
  rope_scaling = { check.table },
  rope_theta = { positive, 10000 },
  routed_scaling_factor = { positive, 1 },
  router_jitter_noise = { non_negative, 0 },
  scoring_func = { check.choice("sigmoid") },
  sliding_window = { check.count, nullable = true },
  swiglu_alpha = { positive },
  swiglu_limit = { positive },
  tie_word_embeddings = { boolean, false },
  topk_group = { count, 1 },
  topk_method = { check.choice("noaux_tc") },
  use_qk_norm = { boolean, false },
  use_sliding_window = { boolean, false },
  v_head_dim = { count },
  vocab_size = { count, 32000 },
}

local function read_field(c, key)
  local field, name = assert(FIELDS[key], key), key
  for _, alias in ipairs(field.aliases or {}) do
    name = (c.fields[name] == nil or c.fields[name] == NULL) and alias or name
  end
  local value, default = c.fields[name], c.architecture.defaults[key]
  if value ~= nil and value ~= NULL then
    return field[1](c.who, c.path .. ": " .. name, value)
  elseif value == NULL and field.nullable then
    return nil
  elseif value == NULL and field[1] == boolean then
    return false
  elseif default ~= nil then
    return default
  end
  return field[2]
end

function Config:__index(key)
  return Config[key] or read_field(self, key)
end

---Raises an error about the file.
---@param format string
---@param ... any
function Config:fail(format, ...)
  check.fail(self.who, "%s: %s", self.path, format:format(...))
end

---Whether a layer, from 0, is listed as one with a window; nil if there is no list.
---@param layer integer
---@return boolean?
function Config:is_listed_sliding(layer)
  local types = self.layer_types
  if types and #types ~= self.num_hidden_layers then
    self:fail("layer_types must have %d entries, got %d", self.num_hidden_layers, #types)
  end
  return types and types[layer + 1] == "sliding_attention"
end

-- Published files have these for other engines, and transformers passes over them.
local FOREIGN_ROPE_FIELDS = { attn_factor = true, extrapolation_factor = true }

---The rotary rule, from the old fields or the new, as gk.rotary_frequencies takes it.
---@return gk.RotaryScaling
function Config:rope()
  local rope, old = {}, self.rope_scaling
  for key, value in pairs(old and next(old) and old or self.rope_parameters or {}) do
    if FOREIGN_ROPE_FIELDS[key] then
      check.warn(self.who, "%s: the rotary field %s is ignored, as in transformers", self.path, key)
    elseif value ~= NULL or key == "truncate" then -- whose null means false
      rope[key] = value
    end
  end
  rope.rope_theta = rope.rope_theta or self.rope_theta
  rope.max_position_embeddings = self.max_position_embeddings
  rope.original_max_position_embeddings = self.original_max_position_embeddings
    or rope.original_max_position_embeddings
  local share = rope.partial_rotary_factor or self.partial_rotary_factor
  local is_default = (rope.rope_type or rope.type or "default") == "default"
  rope.factor = not is_default and rope.factor or nil
  rope.partial_rotary_factor = self.architecture.has_partial_rotary and share or nil
  -- Elsewhere transformers ignores the share under the default rule, and fails under any other.
  if (share or 1) ~= (rope.partial_rotary_factor or 1) and not is_default then
    local format = "a %s model cannot have a partial_rotary_factor, got %s"
    self:fail(format, self.fields.model_type, share)
  end
  return rope
end

-- ---- Reading ----

---Calls a function that reads or writes a file, and raises its error as that of `who`.
---@param who string
---@param fn function
---@param ... any
---@return any ...
function configs.relay(who, fn, ...)
  local succeeded, result, second = pcall(fn, ...)
  if not succeeded then
    check.fail(who, "%s", (tostring(result):gsub("^[^\n]-:%d+: ", ""):gsub("^[%l_.]+: ", "")))
  end
  return result, second
end

local QUANTISATION_KEYS = { "quantization_config", "compression_config", "quantization" }

-- As JSON, the one value that each of these may have under the method fp8.
local FP8_FIELDS = {
  activation_scheme = '"dynamic"',
  expert_dtype = '"fp8"',
  fmt = '"e4m3"',
  weight_block_size = "[128,128]",
}

---The format that the file declares, if any. Which weights have it shows in the tensors' headers,
---so modules_to_not_convert is not needed.
---@return gk.Format?
function Config:quantization()
  local format
  for i, key in ipairs(QUANTISATION_KEYS) do
    local value = self.fields[key]
    local given = type(value) == "table" and value ~= NULL and value or {}
    local is_bnb = given.load_in_4bit == true or given.load_in_8bit == true
    local method = given.quant_method or is_bnb and "bitsandbytes" or key
    if i == 1 and (method == "fp8" or method == "mxfp4") then
      format = method --[[@as gk.Format]]
    elseif value and value ~= NULL then
      self:fail("the checkpoint is quantised (%s); use a float one, or one in fp8 or mxfp4", method)
    end
  end
  for _, key in ipairs(format == "fp8" and check.sorted_keys(FP8_FIELDS) or {}) do
    local value = self.fields.quantization_config[key]
    local text = value ~= nil and gk.json.encode(value):gsub("%s", "")
    if text and text ~= FP8_FIELDS[key] then
      self:fail("quantization_config.%s must be %s, got %s", key, FP8_FIELDS[key], text)
    end
  end
  return format
end

local function new_config(who, path, fields, folder, names)
  local known = check.choice(table.unpack(names or configs.ARCHITECTURES))
  local name = known(who, path .. ": model_type", check.table(who, path, fields).model_type)
  local c = { who = who, path = path, folder = folder, fields = fields }
  c.architecture = internal.load("models/architectures/" .. name)
  setmetatable(c, Config):quantization()
  if not c.architecture.has_own_activation then
    read_field(c, "hidden_act")
  end
  return c
end

local NO_ENTRY, NOT_A_FOLDER = 2, 20 -- errno

local function check_folder(who, folder)
  local _ <close>, _, errno = io.open(folder .. "/.")
  if folder == "" or errno == NO_ENTRY then
    check.fail(who, 'there is no folder "%s" with a config.json; gk downloads nothing', folder)
  elseif errno == NOT_A_FOLDER then
    check.fail(who, "%s is a file; name the model's folder, which has config.json", folder)
  end
end

---@param who string
---@param folder string
---@param names string[]? the architectures to accept
---@return gk.ModelConfig
function configs.load(who, folder, names)
  check_folder(who, folder)
  local path = folder .. "/config.json"
  return new_config(who, path, configs.relay(who, gk.json.load, path), folder, names)
end

---A configuration with a copy of a script's table.
---@param who string
---@param fields table
---@return gk.ModelConfig
function configs.copy(who, fields)
  local copy = gk.json.decode(configs.relay(who, gk.json.encode, fields))
  for _, key in ipairs({ "eos_token_id", "layer_types", "mlp_only_layers" }) do
    if type(copy[key]) == "table" and not next(copy[key]) then
      gk.json.array(copy[key])
    end
  end
  return new_config(who, "config", copy, false)
end

---The fields of the folder's generation_config.json, which may be absent.
---@return table
---@return string path
function Config:generation()
  local path = (self.folder or "") .. "/generation_config.json"
  local file <close> = self.folder and io.open(path) or nil
  local fields = not file and {} or configs.relay(self.who, gk.json.load, path)
  return check.table(self.who, path, fields), path
end

---The tokens that end a text: those of generation_config.json, or else of config.json.
---@return integer[]
function Config:stop_tokens()
  local fields, path = self:generation()
  local own = fields.eos_token_id
  if own == nil or own == NULL then
    own = self.eos_token_id or {}
  end
  return configs.tokens(self.who, path .. ": eos_token_id", own)
end

return configs
