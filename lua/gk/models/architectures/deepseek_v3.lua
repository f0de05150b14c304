-- DeepSeek-V3 and R1: latent attention; sigmoid routing among groups of experts, with a bias for
-- choosing; and shared experts.
local _, internal = ...
local namings = internal.load("models/namings")

local LATENT_EPS = 1e-6 -- whatever rms_norm_eps is

---YaRN also sharpens the scores of the features that are not turned.
local function score_scale(c, head_size)
  local rope = c:rope()
  local factor, mscale = tonumber(rope.factor) or 1, tonumber(rope.mscale_all_dim) or 0
  return (1 + 0.1 * mscale * math.log(math.max(factor, 1))) ^ 2 / math.sqrt(head_size)
end

---@type gk.Architecture
return {
  defaults = {
    vocab_size = 129280,
    hidden_size = 7168,
    intermediate_size = 18432,
    num_hidden_layers = 61,
    num_attention_heads = 128,
    max_position_embeddings = 4096,
    eos_token_id = { 1 },
    q_lora_rank = 1536,
    kv_lora_rank = 512,
    qk_nope_head_dim = 128,
    qk_rope_head_dim = 64,
    v_head_dim = 128,
    rope_interleave = true,
    moe_intermediate_size = 2048,
    num_experts = 256,
    num_experts_per_tok = 8,
    first_k_dense_replace = 3,
    n_group = 8,
    topk_group = 4,
    norm_topk_prob = true,
    routed_scaling_factor = 2.5,
  },
  is_latent = true,
  has_prediction_layers = true,
  attention = function(c)
    local head_size = c.qk_nope_head_dim + c.qk_rope_head_dim
    return {
      q_rank = c.q_lora_rank,
      kv_rank = c.kv_lora_rank,
      head_size = head_size,
      rotary_size = c.qk_rope_head_dim,
      value_size = c.v_head_dim,
      rotary = { interleaved = c.rope_interleave },
      bias = c.attention_bias,
      eps = LATENT_EPS,
      scale = score_scale(c, head_size),
    }
  end,
  experts = {
    hidden = "moe_intermediate_size",
    namings = { namings.EACH, namings.FUSED },
    options = function(c, hidden)
      local _ = { c.scoring_func, c.topk_method } -- reading them refuses DeepSeek-V2's rules
      local shared, is_grouped = (c.n_shared_experts or 0) * hidden, c.n_group > 1
      return {
        gate = c.norm_topk_prob and "sigmoid" or "sigmoid_all",
        scale = c.routed_scaling_factor,
        choice_bias = true,
        expert_groups = is_grouped and c.n_group or nil,
        top_groups = is_grouped and c.topk_group or nil,
        shared = shared > 0 and shared or nil,
      }
    end,
    is_dense = function(c, layer)
      if c.moe_layer_freq ~= 1 then
        c:fail("moe_layer_freq must be 1, got %d", c.moe_layer_freq)
      end
      return layer < c.first_k_dense_replace
    end,
  },
}
