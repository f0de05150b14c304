-- Decoding with whole models, quantised as their published checkpoints are.
local decoding = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/decoding.lua")

return decoding("model_quantized", {
  { name = "qwen3-30b-a3b", quantize = "fp8", batches = { 1 } },
  { name = "gpt-oss-20b", quantize = "mxfp4", batches = { 1 } },
})
