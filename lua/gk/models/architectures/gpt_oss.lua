-- gpt-oss: attention with sinks and a window in every other layer; experts with biases and a
-- clamped SwiGLU, whose matrices are stored transposed, with gates and values taking turns.
local _, internal = ...
local namings = internal.load("models/namings")

local NAMING = namings.fused("mlp", "router")
NAMING.is_interleaved = true

---@type gk.Architecture
return {
  defaults = {
    vocab_size = 201088,
    hidden_size = 2880,
    intermediate_size = 2880,
    num_hidden_layers = 36,
    num_attention_heads = 64,
    num_key_value_heads = 8,
    head_dim = 64,
    max_position_embeddings = 131072,
    rms_norm_eps = 1e-5,
    attention_bias = true,
    sliding_window = 128,
    rope_theta = 150000,
    rope_parameters = {
      rope_type = "yarn",
      factor = 32,
      truncate = false,
      original_max_position_embeddings = 4096,
    },
    num_experts = 128,
    num_experts_per_tok = 4,
    swiglu_alpha = 1.702,
    swiglu_limit = 7,
  },
  has_own_activation = true,
  attention = function(c)
    return { bias = c.attention_bias, sinks = true }
  end,
  window = function(c, layer)
    local slides = c:is_listed_sliding(layer)
    return (slides or slides == nil and layer % 2 == 0) and c.sliding_window or nil
  end,
  experts = {
    hidden = "intermediate_size",
    namings = { NAMING },
    options = function(c)
      return {
        gate = "softmax",
        router_bias = true,
        bias = true,
        swiglu_alpha = c.swiglu_alpha,
        swiglu_limit = c.swiglu_limit,
        swiglu_shift = 1,
      }
    end,
  },
}
