-- What the families moe_decode and moe_quantized share: the expert layer of moe.lua's case qwen3,
-- with its router, replayed as a graph.
local gk = require("gk")

local WIDTH, HIDDEN, EXPERTS, TOP_K = 2048, 768, 128, 8
local BF16 = { dtype = "bf16" }

---@param shape integer[]
---@param format? string
---@return gk.Tensor
local function weight(shape, format)
  local w = gk.randn(shape, BF16):mul_(shape[#shape] ^ -0.5)
  return format and gk.quantize(w, format) or w
end

---@param bench bench.Bench
---@param pattern string the name of a case, with %d for its tokens
---@param token_counts integer[]
---@param experts {format?: string, fp8?: boolean}
local function run(bench, pattern, token_counts, experts)
  local router, up, down
  for _, tokens in ipairs(token_counts) do
    local name = pattern:format(tokens)
    if bench.wants(name) then
      router = router or weight({ EXPERTS, WIDTH })
      up = up or weight({ EXPERTS, 2 * HIDDEN, WIDTH }, experts.format)
      down = down or weight({ EXPERTS, WIDTH, HIDDEN }, experts.format)
      local x, options = gk.randn({ tokens, WIDTH }, BF16), { top_k = TOP_K, fp8 = experts.fp8 }
      local _, ctx = gk.moe.forward(x, router, up, down, options)
      local touched = ctx.counts:gt(0):sum():item()
      local graph = gk.capture(function()
        return gk.moe(x, router, up, down, options)
      end)
      print(("%s touches %d of %d experts"):format(name, touched, EXPERTS))
      bench.time(name, function()
        graph()
      end, { bytes = router:nbytes() + touched * (up:nbytes() + down:nbytes()) / EXPERTS })
    end
  end
end

return run
