-- Qwen3: a norm on each head of the queries and keys, and windows in the later layers if asked for.

---@type gk.Architecture
return {
  defaults = {
    vocab_size = 151936,
    intermediate_size = 22016,
    num_key_value_heads = 32,
    head_dim = 128,
    max_position_embeddings = 32768,
    sliding_window = 4096,
    max_window_layers = 28,
  },
  attention = function(c)
    return { bias = c.attention_bias, qk_norm = "head", eps = c.rms_norm_eps }
  end,
  window = function(c, layer)
    local size = c.use_sliding_window and c.sliding_window or nil
    local slides = c:is_listed_sliding(layer)
    return (slides or slides == nil and layer >= c.max_window_layers) and size or nil
  end,
}
