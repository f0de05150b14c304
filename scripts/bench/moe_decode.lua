-- The expert layer of moe.lua's case qwen3 on a few tokens, with its router, replayed as a graph.
local gk = require("gk")

local WIDTH, HIDDEN, EXPERTS, TOP_K = 2048, 768, 128, 8
local BF16 = { dtype = "bf16" }

---@param shape integer[]
---@return gk.Tensor
local function weight(shape)
  return gk.randn(shape, BF16):mul_(shape[#shape] ^ -0.5)
end

---@param bench bench.Bench
local function run(bench)
  local router, up, down
  for _, tokens in ipairs({ 1, 8, 64, 512 }) do
    local name = ("moe_decode/qwen3-%d/fwd"):format(tokens)
    if bench.wants(name) then
      router = router or weight({ EXPERTS, WIDTH })
      up, down =
        up or weight({ EXPERTS, 2 * HIDDEN, WIDTH }), down or weight({ EXPERTS, WIDTH, HIDDEN })
      local x, options = gk.randn({ tokens, WIDTH }, BF16), { top_k = TOP_K }
      local _, ctx = gk.moe.forward(x, router, up, down, options)
      local touched = ctx.counts:gt(0):sum():item()
      local graph = gk.capture(function()
        return gk.moe(x, router, up, down, options)
      end)
      print(("%s touches %d of %d experts"):format(name, touched, EXPERTS))
      bench.time(name, function()
        graph()
      end, { bytes = 2 * (router:numel() + touched * 3 * HIDDEN * WIDTH) })
    end
  end
end

---@param bench bench.Bench
return function(bench)
  gk.scope(run, bench)
end
