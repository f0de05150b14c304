-- The forward cases of gmm, with both operands already in block-scaled FP8 and a bf16 result.
local gk = require("gk")

local shared = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/gmm_cases.lua")

---@param shape integer[]
---@param format gk.Format
local function random(shape, format)
  return gk.quantize(gk.randn(shape, { dtype = "bf16" }), format)
end

---@param bench bench.Bench
---@param case table
local function run(bench, case)
  local name = ("gmm_fp8/%s/fwd"):format(case.name)
  if not bench.wants(name) then
    return
  end
  local groups = shared.uneven_groups(case.rows, case.groups)
  local x = gk.scope(random, { case.rows, case.k }, "fp8_rows")
  local w = gk.scope(random, { case.groups, case.n, case.k }, "fp8")
  local amount = case.forward_only and { bytes = w:numel() }
    or { flops = 2 * case.rows * case.k * case.n }
  bench.time(name, function()
    gk.gmm(x, w, groups, { trans_b = true })
  end, amount)
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(shared.CASES) do
    gk.scope(run, bench, case)
  end
end
