-- The hashing loss and its gradient in f32, with 1024 labels. Every row has a positive.
local gk = require("gk")

local LABELS = 1024
local CASES = { { 1000, 20000, 31 }, { 2048, 2048, 12 }, { 8192, 65536, 16 }, { 8192, 262144, 31 } }

---@param bench bench.Bench
---@param case string
---@param rows integer
---@param count integer of codes
---@param bits integer
local function run(bench, case, rows, count, bits)
  local x, dy = gk.rand({ rows, bits, 2 }), gk.rand({ rows })
  local codes, code_labels = gk.randint(1 << bits, { count }), gk.randint(LABELS, { count })
  local x_labels = code_labels:narrow(1, 1, rows):clone()
  bench.time(case, function()
    local _, ctx = gk.gather_lse.forward(x, codes, x_labels, code_labels)
    gk.gather_lse.backward(ctx, dy)
  end, { flops = 4 * rows * count * bits })
end

---@param bench bench.Bench
return function(bench)
  for _, sizes in ipairs(CASES) do
    local case = ("gather_lse/%s/fwd+bwd"):format(table.concat(sizes, "x"))
    if bench.wants(case) then
      gk.scope(run, bench, case, table.unpack(sizes))
    end
  end
end
