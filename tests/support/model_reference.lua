-- A language model in dense ops, straight from a checkpoint's tensors under their original names.
-- It shares no code with gk.models, and knows only the options of support/models.lua's configs.
local gk = require("gk")

local function present(value)
  return value ~= gk.json.null and value or nil
end

local function linear(w, name, x)
  return gk.matmul(x, w[name .. ".weight"], { trans_b = true, bias = w[name .. ".bias"] })
end

local function norm(w, name, x, eps)
  return x * ((x * x):mean(-1):unsqueeze(-1) + eps):rsqrt() * w[name .. ".weight"]
end

---[length, heads size] as [heads, length, size]
local function split(x, heads)
  return x:reshape({ x:size(1), heads, -1 }):transpose(1, 2)
end

local function usual_qkv(w, c, at, x)
  local parts = {}
  for i, name in ipairs({ "q", "k", "v" }) do
    local t, norm_name = linear(w, at .. name .. "_proj", x), at .. name .. "_norm"
    local has_norm = w[norm_name .. ".weight"]
    t = has_norm and c.model_type == "olmoe" and norm(w, norm_name, t, c.rms_norm_eps) or t
    t = split(t, i == 1 and c.num_attention_heads or c.num_key_value_heads)
    t = has_norm and c.model_type ~= "olmoe" and norm(w, norm_name, t, c.rms_norm_eps) or t
    local features = t:size(3) // (c.model_type == "glm4_moe" and 2 or 1)
    t = i < 3 and gk.rotary(t, { base = c.rope_theta, features = features }) or t
    local heads = gk.arange(c.num_attention_heads) * t:size(1) // c.num_attention_heads
    parts[i] = t:index_select(1, heads)
  end
  return table.unpack(parts)
end

local function latent_qkv(w, c, at, x)
  local heads, own = c.num_attention_heads, c.qk_nope_head_dim
  local turn = { base = c.rope_theta, interleaved = true }
  local q = norm(w, at .. "q_a_layernorm", linear(w, at .. "q_a_proj", x), 1e-6)
  q = split(linear(w, at .. "q_b_proj", q), heads):split({ own, c.qk_rope_head_dim }, 3)
  local latent = linear(w, at .. "kv_a_proj_with_mqa", x):split(c.kv_lora_rank, 2)
  local kv = linear(w, at .. "kv_b_proj", norm(w, at .. "kv_a_layernorm", latent[1], 1e-6))
  kv = split(kv, heads):split({ own, c.v_head_dim }, 3)
  local k = gk.cat({ kv[1], gk.rotary(latent[2], turn):expand(q[2]:shape()) }, 3)
  return gk.cat({ q[1], gk.rotary(q[2], turn) }, 3), k, kv[2]
end

local function attention(w, c, at, x, window)
  local q, k, v = (c.kv_lora_rank and latent_qkv or usual_qkv)(w, c, at, x)
  local length = x:size(1)
  local scores = gk.matmul(q, k, { trans_b = true }) * (c.attention_multiplier or q:size(3) ^ -0.5)
  local seen = gk.ones({ length, length }):tril():triu(1 - (window or length))
  local weights = (scores + seen:log()):exp()
  local sinks = w[at .. "sinks"] and w[at .. "sinks"]:exp():reshape({ -1, 1, 1 }) or 0
  local mixed = gk.matmul(weights / (weights:sum(3):unsqueeze(3) + sinks), v)
  return linear(w, at .. "o_proj", mixed:transpose(1, 2):reshape({ length, -1 }))
end

local function mlp(w, at, x, names)
  local gate, up, down = table.unpack(names or { "gate_proj", "up_proj", "down_proj" })
  return linear(w, at .. down, linear(w, at .. gate, x):silu() * linear(w, at .. up, x))
end

local function expert(w, c, at, e, x)
  if c.model_type == "granitemoe" then
    local h = gk.matmul(x, w[at .. "input_linear.weight"][e]:t()):split(c.intermediate_size, 2)
    return gk.matmul(h[1]:silu() * h[2], w[at .. "output_linear.weight"][e]:t())
  elseif c.model_type == "gpt_oss" then
    local up, down = at .. "experts.gate_up_proj", at .. "experts.down_proj"
    local h = gk.matmul(x, w[up][e]) + w[up .. "_bias"][e]
    local gate, value = gk.minimum(h[{ {}, { 1, -1, 2 } }], 7), h[{ {}, { 2, -1, 2 } }]:clamp(-7, 7)
    local hidden = gate * (gate * 1.702):sigmoid() * (value + 1)
    return gk.matmul(hidden, w[down][e]) + w[down .. "_bias"][e]
  end
  local names = c.model_type == "mixtral" and { "w1", "w3", "w2" } or nil
  return mlp(w, ("%sexperts.%d."):format(at, e - 1), x, names)
end

---1 at the k highest of each row, and else 0.
local function highest(scores, k)
  return gk.zeros_like(scores):scatter(2, select(2, scores:topk(k)), 1)
end

local ROUTERS = { granitemoe = "router.layer", gpt_oss = "router" }

local function experts(w, c, at, x)
  local logits = linear(w, at .. (ROUTERS[c.model_type] or "gate"), x)
  local bias = w[at .. "gate.e_score_correction_bias"]
  local scores = bias and logits:sigmoid() or logits:softmax()
  local choice = scores
  if bias then
    local groups = (scores + bias):reshape({ x:size(1), c.n_group, -1 })
    local best = highest((groups:topk(2)):sum(3), c.topk_group):unsqueeze(3)
    choice = (groups + best:log()):reshape(scores:shape())
  end
  local weights = scores * highest(choice, c.num_experts_per_tok or 2)
  if c.model_type ~= "olmoe" and c.model_type ~= "qwen3_moe" then
    weights = weights / weights:sum(2):unsqueeze(2) * (c.kv_lora_rank and 2.5 or 1)
  end
  local y = bias and mlp(w, at .. "shared_experts.", x) or 0
  for e = 1, logits:size(2) do
    y = y + weights:narrow(2, e, 1) * expert(w, c, at, e, x)
  end
  return y
end

---@param folder string with a config.json that gives rms_norm_eps and rope_theta
---@param ids integer[]
---@return gk.Tensor logits [length, vocabulary]
return function(folder, ids)
  local w, c = gk.load(folder, { dtype = "f32" }), gk.json.load(folder .. "/config.json")
  local x = gk.embedding(w["model.embed_tokens.weight"], ids) * (c.embedding_multiplier or 1)
  local share = c.residual_multiplier or 1
  local is_sparse = c.model_type == "mixtral" or c.model_type == "granitemoe"
  for layer = 0, c.num_hidden_layers - 1 do
    local at = ("model.layers.%d."):format(layer)
    local window = (c.model_type ~= "gpt_oss" or layer % 2 == 0) and present(c.sliding_window)
    local h = norm(w, at .. "input_layernorm", x, c.rms_norm_eps)
    x = x + attention(w, c, at .. "self_attn.", h, window) * share
    h = norm(w, at .. "post_attention_layernorm", x, c.rms_norm_eps)
    at = at .. (is_sparse and "block_sparse_moe." or "mlp.")
    x = x + (w[at .. "down_proj.weight"] and mlp(w, at, h) or experts(w, c, at, h)) * share
  end
  local head = w["lm_head.weight"] and "lm_head" or "model.embed_tokens"
  return linear(w, head, norm(w, "model.norm", x, c.rms_norm_eps)) / (c.logits_scaling or 1)
end
