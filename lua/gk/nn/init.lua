-- gk.nn: layers with parameters. Each class is compiled when it is first asked for.
local _, internal = ...

return internal.lazy({}, {
  Attention = "nn/attention",
  Dropout = "nn/dropout",
  Embedding = "nn/embedding",
  GroupNorm = "nn/group_norm",
  GroupedLinear = "nn/grouped_linear",
  LatentAttention = "nn/latent_attention",
  LayerNorm = "nn/layer_norm",
  Linear = "nn/linear",
  LoRA = "nn/lora",
  MoBA = "nn/sparse_attention/moba",
  MoE = "nn/moe",
  Module = "nn/module",
  NSA = "nn/sparse_attention/nsa",
  PagedCache = "nn/paged_cache",
  RMSNorm = "nn/rms_norm",
  Recompute = "nn/recompute",
  Sequential = "nn/sequential",
  SparseLinear = "nn/sparse_linear",
  SwiGLU = "nn/swiglu",
  TopKAttention = "nn/sparse_attention/topk_attention",
  skip_init = "nn/skip_init",
})
