-- Attention over 8192 tokens in bf16, with a batch of 2 and 16 heads, on three layouts.
local gk = require("gk")

local BATCH, HEADS, LENGTH, BLOCK = 2, 16, 8192, 128

---A band of three blocks, the first row and column, and three scattered blocks a row.
---@param row integer
---@param col integer
---@return boolean
local function is_bigbird(row, col)
  row, col = row - 1, col - 1
  for step = 1, 3 do
    if col == (row * (10 * step + 7) + 5 * step) % (LENGTH // BLOCK) then
      return true
    end
  end
  return math.abs(row - col) <= 1 or row == 0 or col == 0
end

local PATTERNS = {
  { "causal", gk.layout.causal({ rows = LENGTH, block = BLOCK }) },
  { "window1024", gk.layout.window({ rows = LENGTH, block = BLOCK, left = 1023, right = 0 }) },
  { "bigbird", gk.layout.from_function(is_bigbird, { rows = LENGTH, block = BLOCK }) },
}

---@param bench bench.Bench
---@param name string
---@param layout gk.Layout
---@param dim integer
local function run(bench, name, layout, dim)
  if not bench.wants(name .. "/fwd", name .. "/bwd") then
    return
  end
  local function heads()
    return gk.randn({ BATCH, HEADS, LENGTH, dim }, { dtype = "bf16" })
  end
  local q, k, v, dy = heads(), heads(), heads(), heads()
  local flops = 4 * BATCH * HEADS * layout:density() * LENGTH ^ 2 * dim
  bench.time(name .. "/fwd", function()
    gk.attention(q, k, v, layout)
  end, { flops = flops })
  local _, ctx = gk.attention.forward(q, k, v, layout)
  bench.time(name .. "/bwd", function()
    gk.attention.backward(ctx, dy)
  end, { flops = 2.5 * flops })
end

---@param bench bench.Bench
return function(bench)
  for _, dim in ipairs({ 128, 64 }) do
    for _, pattern in ipairs(PATTERNS) do
      gk.scope(run, bench, ("attention/%s-d%d"):format(pattern[1], dim), pattern[2], dim)
    end
  end
end
