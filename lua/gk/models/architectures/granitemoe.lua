-- Granite 3 with experts: constant factors on the embeddings, scores, residuals and logits.
local _, internal = ...
local namings = internal.load("models/namings")

---@type gk.ExpertNaming
local ORIGINAL = {
  block = "block_sparse_moe",
  router = "router.layer",
  up = "input_linear.weight",
  down = "output_linear.weight",
}

---@type gk.Architecture
return {
  defaults = {
    intermediate_size = 11008,
    max_position_embeddings = 2048,
    eos_token_id = { 2 },
    num_experts = 8,
    num_experts_per_tok = 2,
  },
  attention = function(c)
    return { bias = c.attention_bias, scale = c.attention_multiplier }
  end,
  decoder = function(c)
    return {
      embedding_scale = c.embedding_multiplier,
      residual_scale = c.residual_multiplier,
      logit_scale = 1 / c.logits_scaling,
    }
  end,
  experts = {
    hidden = "intermediate_size",
    namings = { ORIGINAL, namings.fused(ORIGINAL.block, "router") },
    options = function()
      return { gate = "softmax" }
    end,
  },
}
