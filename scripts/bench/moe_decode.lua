-- The expert layer on a few tokens.
local gk = require("gk")
local moe_graph = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/moe_graph.lua")

---@param bench bench.Bench
return function(bench)
  gk.scope(moe_graph, bench, "moe_decode/qwen3-%d/fwd", { 1, 8, 64, 512 }, {})
end
