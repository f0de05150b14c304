-- Rearranging a sparse tensor: 16 matrices of 8192 x 8192, in bf16 blocks of 64, a quarter present.
local gk = require("gk")

local TRANSPOSE, SPLIT = "sparse_transpose/b64-25pct/fwd", "sparse_split/b64-25pct/fwd"

---@param bench bench.Bench
local function run(bench)
  local layout = gk.layout.random({ batch = 16, rows = 8192, block = 64, density = 0.25, seed = 0 })
  local blocks = gk.randn({ layout:count(), 64, 64 }, { dtype = "bf16" })
  local s, moved = gk.sparse.new(blocks, layout), { bytes = 4 * blocks:numel() }
  bench.time(TRANSPOSE, function()
    gk.sparse.transpose(s)
  end, moved)
  bench.time(SPLIT, function()
    gk.sparse.split(s, 4)
  end, moved)
end

---@param bench bench.Bench
return function(bench)
  if bench.wants(TRANSPOSE, SPLIT) then
    gk.scope(run, bench)
  end
end
