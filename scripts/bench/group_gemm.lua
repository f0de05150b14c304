-- Lists of unrelated f16 GEMMs, each with a bias.
local gk = require("gk")

-- Problem g has N = unit (1 + 3 g mod 8) and K = unit (1 + 5 g mod 7). With `odd`, every fourth
-- K is one more, so that those rows are not aligned to 16 bytes.
local CASES = {
  { name = "small", problems = 32, m = 256, unit = 64 },
  { name = "large", problems = 8, m = 4096, unit = 512 },
  { name = "small-odd", problems = 32, m = 256, unit = 64, odd = true },
  { name = "large-odd", problems = 8, m = 4096, unit = 512, odd = true },
}

---@param bench bench.Bench
---@param case table
local function run(bench, case)
  local name, f16 = ("group_gemm/%s/fwd"):format(case.name), { dtype = "f16" }
  if not bench.wants(name) then
    return
  end
  local problems, flops = {}, 0
  for g = 0, case.problems - 1 do
    local m, n, k = case.m, case.unit * (1 + 3 * g % 8), case.unit * (1 + 5 * g % 7)
    k = case.odd and g % 4 == 3 and k + 1 or k
    problems[g + 1] = { gk.randn({ m, k }, f16), gk.randn({ n, k }, f16), gk.randn({ n }, f16) }
    flops = flops + 2 * m * n * k
  end
  bench.time(name, function()
    gk.group_gemm(problems)
  end, { flops = flops })
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    gk.scope(run, bench, case)
  end
end
