-- The hashing loss and its gradient in f32. Every row has a positive.
local gk = require("gk")

-- Rows, codes and bits. There are 1024 labels unless `labels` says otherwise.
local CASES = {
  { 1000, 20000, 31 },
  { 2048, 2048, 12 },
  { 8192, 65536, 16 },
  { 8192, 262144, 31 },
  { 8192, 65536, 16, suffix = "-labels10", labels = 10 },
  { 8192, 65536, 16, suffix = "-sets80", labels = 80, sets = true },
}

---Each set has three draws, which may repeat.
---@param labels integer at most 128
---@param count integer
---@return gk.Tensor masks i64 [count, 2]
local function random_sets(labels, count)
  local masks = {}
  for i, draws in ipairs(gk.randint(labels, { count, 3 }):totable()) do
    masks[i] = { 0, 0 }
    for _, label in ipairs(draws) do
      local word = label // 64 + 1
      masks[i][word] = masks[i][word] | 1 << label % 64
    end
  end
  return gk.tensor(masks, { dtype = "i64" })
end

---@param bench bench.Bench
---@param name string
---@param case table
local function run(bench, name, case)
  local rows, count, bits = table.unpack(case)
  local labels, options = case.labels or 1024, { label_sets = case.sets }
  local x, dy = gk.rand({ rows, bits, 2 }), gk.rand({ rows })
  local codes = gk.randint(1 << bits, { count })
  local code_labels = case.sets and random_sets(labels, count) or gk.randint(labels, { count })
  local x_labels = code_labels:narrow(1, 1, rows):clone()
  bench.time(name, function()
    local _, ctx = gk.gather_lse.forward(x, codes, x_labels, code_labels, options)
    gk.gather_lse.backward(ctx, dy)
  end, { flops = 4 * rows * count * bits })
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    local name = ("gather_lse/%s%s/fwd+bwd"):format(table.concat(case, "x"), case.suffix or "")
    if bench.wants(name) then
      gk.scope(run, bench, name, case)
    end
  end
end
