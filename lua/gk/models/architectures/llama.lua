-- Llama 2 and 3, SmolLM2 and their kin: the plain dense decoder.

---@type gk.Architecture
return {
  defaults = { intermediate_size = 11008, max_position_embeddings = 2048, eos_token_id = { 2 } },
  attention = function(c)
    return { bias = c.attention_bias }
  end,
  decoder = function(c)
    return { mlp_bias = c.mlp_bias }
  end,
}
