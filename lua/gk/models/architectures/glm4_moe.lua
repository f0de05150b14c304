-- GLM-4.5: DeepSeek-V3's experts, with grouped-query attention that turns half of each head.
local _, internal = ...
local deepseek = internal.load("models/architectures/deepseek_v3")

---@type gk.Architecture
return {
  defaults = {
    vocab_size = 151552,
    intermediate_size = 10944,
    num_hidden_layers = 46,
    num_attention_heads = 96,
    num_key_value_heads = 8,
    max_position_embeddings = 131072,
    rms_norm_eps = 1e-5,
    partial_rotary_factor = 0.5,
    moe_intermediate_size = 1408,
    num_experts = 128,
    num_experts_per_tok = 8,
    first_k_dense_replace = 1,
    norm_topk_prob = true,
  },
  has_partial_rotary = true,
  has_prediction_layers = true,
  attention = function(c)
    local qk_norm = c.use_qk_norm and "head" or nil
    return { qkv_bias = c.attention_bias, qk_norm = qk_norm, eps = c.rms_norm_eps }
  end,
  experts = deepseek.experts,
}
