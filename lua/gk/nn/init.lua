-- gk.nn: layers with parameters. Each class is compiled when it is first asked for.
local _, internal = ...

---@type table<string, string> a class, and the file under lua/gk that returns it
local CLASSES = {
  Attention = "nn/attention",
  Embedding = "nn/embedding",
  GroupNorm = "nn/group_norm",
  GroupedLinear = "nn/grouped_linear",
  LayerNorm = "nn/layer_norm",
  Linear = "nn/linear",
  MoE = "nn/moe",
  Module = "nn/module",
  RMSNorm = "nn/rms_norm",
  Sequential = "nn/sequential",
  SparseLinear = "nn/sparse_linear",
}

return setmetatable({}, {
  __index = function(nn, key)
    if CLASSES[key] then
      nn[key] = internal.load(CLASSES[key])
    end
    return rawget(nn, key)
  end,
})
