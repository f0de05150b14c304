-- Decoding with whole models in bf16.
local decoding = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/decoding.lua")

return decoding("model_decode", {
  { name = "qwen3-30b-a3b", batches = { 1, 8 } },
  { name = "granite-1b-a400m", batches = { 1 } },
})
