-- OLMoE: a norm over all heads of the queries and of the keys, and Qwen3's experts in every layer.
local _, internal = ...
local experts = internal.load("models/architectures/qwen3_moe").experts

---@type gk.Architecture
return {
  defaults = {
    vocab_size = 50304,
    hidden_size = 2048,
    intermediate_size = 2048,
    num_hidden_layers = 16,
    num_attention_heads = 16,
    max_position_embeddings = 4096,
    rms_norm_eps = 1e-5,
    pad_token_id = 1,
    eos_token_id = { 50279 },
    num_experts = 64,
    num_experts_per_tok = 8,
  },
  attention = function(c)
    return { bias = c.attention_bias, qk_norm = "all", eps = c.rms_norm_eps, clamp = c.clip_qkv }
  end,
  experts = { hidden = "intermediate_size", namings = experts.namings, options = experts.options },
}
