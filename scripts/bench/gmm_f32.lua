-- Grouped GEMM in f32, with exact products and in TF32.
local gk = require("gk")

local shared = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/gmm_cases.lua")

local CASES = {
  { name = "qwen3", groups = 128, rows = 65536, k = 2048, n = 1536 },
  { name = "granite", groups = 32, rows = 32768, k = 1024, n = 1024 },
  { name = "square", groups = 8, rows = 16384, k = 4096, n = 4096 },
}

---@param bench bench.Bench
---@param case table
---@param tf32 boolean
local function run(bench, case, tf32)
  local name = "gmm_f32/" .. case.name .. (tf32 and "-tf32" or "")
  if not bench.wants(name .. "/fwd", name .. "/dgrad", name .. "/wgrad") then
    return
  end
  local groups = shared.uneven_groups(case.rows, case.groups)
  local x, dy = gk.randn({ case.rows, case.k }), gk.randn({ case.rows, case.n })
  local w = gk.randn({ case.groups, case.n, case.k })
  local amount = { flops = 2 * case.rows * case.k * case.n, slow = true }
  local function forward()
    return gk.gmm.forward(x, w, groups, { trans_b = true, tf32 = tf32 })
  end

  bench.time(name .. "/fwd", forward, amount)
  local _, ctx = forward()
  bench.time(name .. "/dgrad", function()
    gk.gmm.backward_into(ctx, dy, nil, false)
  end, amount)
  bench.time(name .. "/wgrad", function()
    gk.gmm.backward_into(ctx, dy, false, nil)
  end, amount)
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    gk.scope(run, bench, case, false)
    gk.scope(run, bench, case, true)
  end
end
