-- Mixtral: experts in every layer, no biases, and one window for all layers or none.
local _, internal = ...
local namings = internal.load("models/namings")

---@type gk.ExpertNaming
local ORIGINAL = { block = "block_sparse_moe", router = "gate", each = { "w1", "w3", "w2" } }

---@type gk.Architecture
return {
  defaults = {
    intermediate_size = 14336,
    num_key_value_heads = 8,
    max_position_embeddings = 131072,
    rms_norm_eps = 1e-5,
    rope_theta = 1e6,
    eos_token_id = { 2 },
    num_experts = 8,
    num_experts_per_tok = 2,
  },
  attention = function()
    return {}
  end,
  window = function(c)
    return c.sliding_window
  end,
  decoder = function(c)
    return { jitter = c.router_jitter_noise }
  end,
  experts = {
    hidden = "intermediate_size",
    namings = { ORIGINAL, namings.fused(ORIGINAL.block, "gate"), namings.EACH, namings.FUSED },
    options = function()
      return { gate = "softmax" }
    end,
  },
}
