-- The whole expert layer in bf16: routing, both GEMMs and the combine. The forward pass saves
-- what backward needs, as in training.
local gk = require("gk")

local CASES = {
  { name = "qwen3", tokens = 8192, width = 2048, hidden = 768, experts = 128, top_k = 8 },
  { name = "olmoe", tokens = 8192, width = 2048, hidden = 1024, experts = 64, top_k = 8 },
  { name = "granite", tokens = 4096, width = 1024, hidden = 512, experts = 32, top_k = 8 },
  { name = "mixtral", tokens = 8192, width = 4096, hidden = 14336, experts = 8, top_k = 2 },
  { name = "gpt-oss", tokens = 8192, width = 2880, hidden = 2880, experts = 32, top_k = 4 },
}

---@param shape integer[]
---@return gk.Tensor
local function weight(shape)
  return gk.randn(shape, { dtype = "bf16" }):mul_(shape[#shape] ^ -0.5)
end

---@param bench bench.Bench
---@param case table
local function run(bench, case)
  local name, bf16 = "moe/" .. case.name, { dtype = "bf16" }
  if not bench.wants(name .. "/fwd", name .. "/bwd") then
    return
  end
  local d, h, e = case.width, case.hidden, case.experts
  local x, dy = gk.randn({ case.tokens, d }, bf16), gk.randn({ case.tokens, d }, bf16)
  local router, up, down = weight({ e, d }), weight({ e, 2 * h, d }), weight({ e, d, h })
  local flops = 6 * case.tokens * case.top_k * d * h
  local function forward()
    return gk.moe.forward(x, router, up, down, { top_k = case.top_k })
  end

  bench.time(name .. "/fwd", forward, { flops = flops })
  local _, ctx = forward()
  bench.time(name .. "/bwd", function()
    gk.moe.backward(ctx, dy)
  end, { flops = 2 * flops })
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    gk.scope(run, bench, case)
  end
end
