-- Grouped GEMM in bf16, at the sizes of published expert models.
local gk = require("gk")

local CASES = {
  { name = "mixtral", groups = 8, rows = 16384, k = 4096, n = 14336 },
  { name = "olmoe", groups = 64, rows = 65536, k = 2048, n = 2048 },
  { name = "qwen3", groups = 128, rows = 65536, k = 2048, n = 1536 },
  { name = "granite", groups = 32, rows = 32768, k = 1024, n = 1024 },
  { name = "decode", groups = 128, rows = 512, k = 2048, n = 1536, forward_only = true },
}

---Uneven and unaligned groups: group g weighs 5 + (7 g + 3) mod 11, and the last takes the rest.
---They are built ahead, as the peers' offsets are.
---@param rows integer
---@param count integer
local function uneven_groups(rows, count)
  local weights, total, ids = {}, 0, {}
  for g = 0, count - 1 do
    weights[g] = 5 + (7 * g + 3) % 11
    total = total + weights[g]
  end
  for g = 0, count - 1 do
    for _ = 1, g < count - 1 and math.floor(rows * weights[g] / total) or rows - #ids do
      ids[#ids + 1] = g
    end
  end
  return gk.groups(ids, count)
end

---@param bench bench.Bench
---@param case table
local function run(bench, case)
  local name, bf16 = "gmm/" .. case.name, { dtype = "bf16" }
  if not bench.wants(name .. "/fwd", name .. "/dgrad", name .. "/wgrad") then
    return
  end
  local groups = uneven_groups(case.rows, case.groups)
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
  for _, case in ipairs(CASES) do
    gk.scope(run, bench, case)
  end
end
