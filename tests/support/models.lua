-- Tiny models of every architecture, and folders of them, for the specs.
local gk = require("gk")

local models = {}

local COMMON = {
  vocab_size = 50,
  hidden_size = 16,
  intermediate_size = 12,
  num_hidden_layers = 2,
  num_attention_heads = 4,
  num_key_value_heads = 2,
  max_position_embeddings = 256,
  initializer_range = 0.5,
  bos_token_id = gk.json.null,
  eos_token_id = gk.json.null,
}

local GROUPED = {
  moe_intermediate_size = 8,
  n_routed_experts = 6,
  num_experts_per_tok = 2,
  first_k_dense_replace = 1,
  n_group = 3,
  topk_group = 2,
}

-- Each architecture's own fields, in one table or several.
local OWN = {
  llama = { {} },
  qwen3 = { { head_dim = 8 } },
  qwen3_moe = { { moe_intermediate_size = 8, num_experts = 5, num_experts_per_tok = 2 } },
  mixtral = { { num_local_experts = 3 } },
  olmoe = { { num_experts = 5, num_experts_per_tok = 2 } },
  granitemoe = {
    { num_local_experts = 3, attention_multiplier = 0.3, embedding_multiplier = 2.0 },
    { residual_multiplier = 0.7, logits_scaling = 1.5 },
  },
  glm4_moe = { GROUPED, { head_dim = 8, attention_bias = true } },
  deepseek_v3 = {
    GROUPED,
    { q_lora_rank = 6, kv_lora_rank = 8, num_key_value_heads = 4 },
    { qk_nope_head_dim = 6, qk_rope_head_dim = 4, v_head_dim = 5 },
  },
  gpt_oss = {
    { head_dim = 8, num_local_experts = 5, num_experts_per_tok = 2, sliding_window = 4 },
  },
}

models.ARCHITECTURES = {}
for name in pairs(OWN) do
  table.insert(models.ARCHITECTURES, name)
end
table.sort(models.ARCHITECTURES)

local function add(config, fields)
  for key, value in pairs(fields) do
    config[key] = value
  end
end

---The configuration of a tiny model: 50 tokens, a width of 16, 2 blocks and no stop token.
---@param architecture string a model_type
---@param fields table? replace the usual ones
---@return table
function models.config(architecture, fields)
  local config = { model_type = architecture }
  add(config, COMMON)
  for _, own in ipairs(OWN[architecture]) do
    add(config, own)
  end
  add(config, fields or {})
  return config
end

---Such a model, the same each time. Its biases, norms and sinks are random too, and its blocks
---outweigh its embeddings, so that a result depends on everything. It leaves the generator alone.
---@param architecture string
---@param fields table?
---@param options gk.ModelOptions?
---@return gk.Model
function models.new(architecture, fields, options)
  local device = options and options.device
  local before = gk.rng_state(device)
  gk.set_rng_state(gk.tensor({ 19, 0 }, { dtype = "i64", device = "cpu" }), device)
  local model = gk.models.new(models.config(architecture, fields), options)
  local state, names = model:state(), {}
  for name in pairs(state) do
    table.insert(names, name)
  end
  table.sort(names)
  for _, name in ipairs(names) do
    if #state[name]:shape() == 1 then
      state[name]:add_(gk.randn_like(state[name]) * 0.2)
    elseif name:find("_bias$") then -- of experts, which ranks may divide
      state[name]:copy_(gk.randn_like(gk.empty({ state[name]:size(2) }, { device = device })) * 0.2)
    elseif name:find("%.out%.weight$") or name:find("%.down") then
      state[name]:mul_(4)
    end
  end
  gk.set_rng_state(before, device)
  return model
end

---Writes such a model's config.json and model.safetensors.
---@param folder string it is created if need be
---@param architecture string
---@param fields table? such as { vocab_size = 300, eos_token_id = 2 }
---@param options gk.ModelOptions?
---@return gk.Model model what was written
function models.write(folder, architecture, fields, options)
  local model = models.new(architecture, fields, options)
  model:save(folder, { progress = false })
  return model
end

return models
