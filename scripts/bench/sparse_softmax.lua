-- The softmax of attention scores in bf16: 16 heads of 8192 x 8192, with a quarter of the blocks.
local gk = require("gk")

local NAME = "sparse_softmax/b64-25pct"

---@param bench bench.Bench
local function run(bench)
  local layout = gk.layout.random({ batch = 16, rows = 8192, block = 64, density = 0.25, seed = 0 })
  local function noise()
    return gk.sparse.new(gk.randn({ layout:count(), 64, 64 }, { dtype = "bf16" }), layout)
  end
  local s, dy = gk.scope(noise), gk.scope(noise)
  local bytes = s:blocks():numel() * 2
  local function forward()
    return gk.sparse.softmax.forward(s)
  end

  bench.time(NAME .. "/fwd", forward, { bytes = 2 * bytes })
  local _, ctx = forward()
  bench.time(NAME .. "/bwd", function()
    gk.sparse.softmax.backward(ctx, dy)
  end, { bytes = 3 * bytes })
end

---@param bench bench.Bench
return function(bench)
  if bench.wants(NAME .. "/fwd", NAME .. "/bwd") then
    gk.scope(run, bench)
  end
end
