-- Qwen3-30B-A3B and its kin: Qwen3's attention, with experts in some layers or all.
local _, internal = ...
local namings = internal.load("models/namings")
local qwen3 = internal.load("models/architectures/qwen3")

---@type gk.Architecture
return {
  defaults = {
    vocab_size = 151936,
    hidden_size = 2048,
    intermediate_size = 6144,
    num_hidden_layers = 24,
    num_key_value_heads = 4,
    max_position_embeddings = 32768,
    sliding_window = 4096,
    moe_intermediate_size = 768,
    num_experts = 128,
    num_experts_per_tok = 8,
  },
  attention = qwen3.attention,
  window = function(c)
    return c.use_sliding_window and c.sliding_window or nil
  end,
  experts = {
    hidden = "moe_intermediate_size",
    older_count = "num_experts",
    namings = { namings.EACH, namings.FUSED },
    options = function(c)
      return { gate = c.norm_topk_prob and "softmax" or "softmax_all" }
    end,
    is_dense = function(c, layer)
      for _, listed in ipairs(c.mlp_only_layers) do
        if listed == layer then
          return true
        end
      end
      return c.num_experts == 0 or (layer + 1) % c.decoder_sparse_step ~= 0
    end,
  },
}
