-- The expert layer with its weights in each format, from one token to a prompt.
local gk = require("gk")
local moe_graph = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/moe_graph.lua")

local EXPERTS = {
  { name = "bf16" },
  { name = "fp8", format = "fp8" },
  { name = "fp8-activations", format = "fp8", fp8 = true },
  { name = "mxfp4", format = "mxfp4" },
}

---@param bench bench.Bench
return function(bench)
  for _, experts in ipairs(EXPERTS) do
    local pattern = "moe_quantized/" .. experts.name .. "-%d/fwd"
    gk.seed(1) -- so that the tokens choose the same experts
    gk.scope(moe_graph, bench, pattern, { 1, 16, 256, 8192 }, experts)
  end
end
