-- Grouped GEMM in bf16, at the sizes of published expert models.
local gk = require("gk")

local shared = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/gmm_cases.lua")

---@param bench bench.Bench
---@param case table
local function run(bench, case)
  local name, bf16 = "gmm/" .. case.name, { dtype = "bf16" }
  if not bench.wants(name .. "/fwd", name .. "/dgrad", name .. "/wgrad") then
    return
  end
  local groups = shared.uneven_groups(case.rows, case.groups)
  local x, dy = gk.randn({ case.rows, case.k }, bf16), gk.randn({ case.rows, case.n }, bf16)
  local w = gk.randn({ case.groups, case.n, case.k }, bf16)
  local amount = case.forward_only and { bytes = 2 * w:numel() }
    or { flops = 2 * case.rows * case.k * case.n }

  bench.time(name .. "/fwd", function()
    gk.gmm(x, w, groups, { trans_b = true })
  end, amount)
  if case.forward_only then
    return
  end
  local _, ctx = gk.gmm.forward(x, w, groups, { trans_b = true })
  bench.time(name .. "/dgrad", function()
    gk.gmm.backward_into(ctx, dy, nil, false)
  end, amount)
  bench.time(name .. "/wgrad", function()
    gk.gmm.backward_into(ctx, dy, false, nil)
  end, amount)
  local sum = gk.zeros(w:shape())
  bench.time(name .. "/wgrad-add-f32", function()
    gk.gmm.backward_into(ctx, dy, false, sum)
  end, amount)
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(shared.CASES) do
    gk.scope(run, bench, case)
  end
end
