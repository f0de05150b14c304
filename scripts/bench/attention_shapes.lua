-- Attention over 4096 tokens in bf16, with a batch of 2, at several head sizes and with options.
local gk = require("gk")

local BATCH, LENGTH = 2, 4096

---@class bench.AttentionShape
---@field name string which starts with "full" if the layout is not causal
---@field heads integer
---@field dim integer
---@field kv_heads? integer
---@field value_dim? integer
---@field softcap? number
---@field has_bias? boolean one for each head, in blocks of 64

---@type bench.AttentionShape[]
local SHAPES = {
  { name = "causal-gqa-d128", heads = 32, kv_heads = 4, dim = 128 },
  { name = "full-d64", heads = 16, dim = 64 },
  { name = "causal-d96", heads = 16, dim = 96 },
  { name = "causal-d192-v128", heads = 16, dim = 192, value_dim = 128 },
  { name = "causal-d256", heads = 8, dim = 256 },
  { name = "full-d40", heads = 8, dim = 40 },
  { name = "softcap-d128", heads = 16, dim = 128, softcap = 50 },
  { name = "bias-d64", heads = 16, dim = 64, has_bias = true },
}

---@param heads integer
---@param dim integer
---@return gk.Tensor
local function random_heads(heads, dim)
  return gk.randn({ BATCH, heads, LENGTH, dim }, { dtype = "bf16" })
end

---@param bench bench.Bench
---@param shape bench.AttentionShape
local function run(bench, shape)
  local name = "attention_shapes/" .. shape.name
  if not bench.wants(name .. "/fwd", name .. "/bwd") then
    return
  end
  local kv_heads, value_dim = shape.kv_heads or shape.heads, shape.value_dim or shape.dim
  local q, k = random_heads(shape.heads, shape.dim), random_heads(kv_heads, shape.dim)
  local v, dy = random_heads(kv_heads, value_dim), random_heads(shape.heads, value_dim)
  local layout, options = nil, { softcap = shape.softcap }
  if shape.has_bias then
    layout = gk.layout.causal({ rows = LENGTH, block = 64, batch = shape.heads })
    local dense = gk.randn({ shape.heads, LENGTH, LENGTH }, { dtype = "bf16" })
    options.bias = gk.sparse.from_dense(dense, layout)
  elseif not shape.name:find("^full") then
    layout = gk.layout.causal({ rows = LENGTH, block = 128 })
  end
  local scores = BATCH * shape.heads * LENGTH ^ 2 * (layout and layout:density() or 1)
  bench.time(name .. "/fwd", function()
    gk.attention(q, k, v, layout, options)
  end, { flops = 2 * scores * (shape.dim + value_dim) })
  local _, ctx = gk.attention.forward(q, k, v, layout, options)
  bench.time(name .. "/bwd", function()
    gk.attention.backward(ctx, dy)
  end, { flops = 2 * scores * (3 * shape.dim + 2 * value_dim) })
end

---@param bench bench.Bench
return function(bench)
  for _, shape in ipairs(SHAPES) do
    gk.scope(run, bench, shape)
  end
end
