-- Launches each op's GPU kernels on small inputs, and reads every result. It waits for the device
-- once a family, where the specs wait thousands of times, which is slow under a sanitizer.
--
--   gk tests/sanitizer/tour.lua [FAMILY ...]
local gk = require("gk")

local FLOATS, HALVES = { "f32", "f16", "bf16" }, { "f16", "bf16" }
local WORDS = { "u8", "f16", "f32", "i64" } -- one of each size
local sums

local function randn(shape, dtype)
  return gk.randn(shape, { dtype = dtype })
end

-- Sums each tensor, sparse tensor or list of them, and returns them.
local function read(...)
  for _, value in pairs({ ... }) do
    if gk.type(value) == "sparse" then
      read(value:blocks())
    elseif gk.type(value) == "tensor" then
      sums[#sums + 1] = value:to("f32"):sum():reshape({ 1 })
    elseif type(value) == "table" then
      read(table.unpack(value))
    end
  end
  return ...
end

-- Runs an op forward, and backward with its result for a gradient.
local function both(op, ...)
  local y, ctx = op.forward(...)
  read(y, op.backward(ctx, y))
  return y, ctx
end

local families = {}

function families.dense()
  for _, dtype in ipairs(WORDS) do
    local x = gk.randint(100, { 48, 80 }):to(dtype)
    read(x:clone():fill_(1), x:transpose(1, 2):clone(), x:narrow(2, 2, 37):transpose(1, 2):clone())
    read(gk.cat({ x, x }, 2), x:index_select(1, { 3, 3, 0 }), x:to("f64"), x + x, x:sum(1))
    read(x:sum(2), x:max(1), x:max(2), x:argmin(1), x:argmin(2))
  end
  for _, size in ipairs({ 10, 500, 5000 }) do
    read(gk.tensor(gk.arange(size):totable()))
  end
  for _, dtype in ipairs(FLOATS) do
    for _, width in ipairs({ 37, 256, 40000 }) do
      local x, weight = randn({ 5, width }, dtype), gk.rand({ width })
      both(gk.silu, x)
      both(gk.mul, x, weight)
      both(gk.where, x:gt(0), x, weight)
      both(gk.max, x, 2)
      both(gk.softmax, x)
      both(gk.logsumexp, x, 2)
      both(gk.layer_norm, x, weight, weight)
      both(gk.cross_entropy, x, { 0, 1, 2, 3, 36 })
      both(gk.swiglu, gk.cat({ x, x }, 2))
    end
    both(gk.rotary, randn({ 2, 9, 32 }, dtype))
    both(gk.rotary, randn({ 2, 9, 6 }, dtype))
  end
  local x = randn({ 3, 5000 })
  both(gk.topk, x, 4)
  both(gk.topk, x, 3000)
  both(gk.gather, x, 2, gk.randint(5000, { 3, 7 }))
  both(gk.gather, x, 2, gk.randint(5000, { 3, 3000 }))
  both(gk.embedding, x:transpose(1, 2), gk.randint(5000, { 9000 }))
  for _, make in ipairs({ gk.optim.AdamW, gk.optim.SGD }) do
    local whole = { name = "whole", value = x:to("bf16"), grad = x:clone() }
    local optimizer = make({ whole }, { clip = 1 })
    optimizer:step()
    optimizer:zero_grad()
    read(whole.value, whole.grad)
  end
  local layer = gk.nn.MoE(8, 8, 2, { top_k = 1, parallel = "experts" })
  gk.optim.SGD(layer:parameters(), { clip = 1 }):step()
  read(layer.up)
end

function families.routing()
  for _, dtype in ipairs(FLOATS) do
    for _, width in ipairs({ 5, 64 }) do
      local logits = randn({ 300, 8 }, dtype)
      local weights, ctx = both(gk.route, logits, { top_k = 2 })
      local groups = gk.groups(ctx.ids, 8)
      both(gk.balance_loss, logits, ctx.ids)
      both(gk.combine, both(gk.dispatch, randn({ 300, width }, dtype), groups), groups, weights)
    end
  end
  local groups = gk.groups(gk.randint(3000, { 9000 }), 3000)
  for _, width in ipairs({ 1, 2, 4, 16 }) do
    read(gk.ungroup(gk.group(gk.ones({ 9000, width }, { dtype = "u8" }), groups), groups))
  end
end

local function gmm(dtype, sizes, k, n)
  local rows = gk.tensor(sizes, { device = "cpu" }):sum():item()
  local options = { trans_b = true, bias = randn({ #sizes, n }), act = "silu" }
  local x, w = randn({ math.tointeger(rows), k }, dtype), randn({ #sizes, n, k }, dtype)
  local y, ctx = both(gk.gmm, x, w, gk.tensor(sizes, { dtype = "i32" }), options)
  local sum = gk.zeros(w:shape())
  gk.gmm.backward_into(ctx, y, false, sum, false)
  read(sum)
end

local function moe(dtype, tokens, width, hidden, experts)
  local up = randn({ experts, 2 * hidden, width }, dtype) / width
  local down, router = randn({ experts, width, hidden }, dtype), randn({ experts, width })
  local y, ctx = both(gk.moe, randn({ tokens, width }, dtype), router, up, down, { top_k = 2 })
  local dup, ddown = gk.zeros(up:shape()), gk.zeros(down:shape())
  gk.moe.backward_into(ctx, y, false, false, dup, ddown)
  read(dup, ddown)
end

function families.products()
  for _, dtype in ipairs(FLOATS) do
    gmm(dtype, { 70, 0, 3, 300 }, 328, 136)
    gmm(dtype, { 2500, 9 }, 3, 5)
    moe(dtype, 90, 328, 72, 4)
  end
  for _, count in ipairs({ 3, 20, 40, 70 }) do
    local problems = {}
    for i = 1, count do
      local k, n = 8 * (i % 5 + 1), 8 * (i % 3 + 1)
      problems[i] = { randn({ i, k }, "bf16"), randn({ n, k }, "bf16"), randn({ n }) }
    end
    both(gk.group_gemm, problems, { act = "relu" })
  end
end

local function sparse_products(dtype, rows, block, width)
  local shape = { rows = rows, block = block, density = 0.6 }
  local layout = gk.layout.random(shape) & gk.layout.causal({ rows = rows, block = block })
  local s = gk.sparse.from_dense(randn({ rows, rows }, dtype) / rows, layout)
  local tall, wide = randn({ rows, width }, dtype) / 8, randn({ width, rows }, dtype) / 8
  for _, trans_a in ipairs({ false, true }) do
    both(gk.sparse.matmul, s, tall, { trans_a = trans_a })
    both(gk.sparse.matmul, s, s, { trans_a = trans_a, trans_b = trans_a, layout = layout })
  end
  both(gk.sparse.matmul, tall, wide, { layout = layout })
end

function families.sparse_products()
  sparse_products("f32", 88, 16, 24)
  sparse_products("f16", 88, 16, 24)
  sparse_products("bf16", 328, 64, 72)
end

function families.sparse()
  local sparse = gk.sparse
  for _, dtype in ipairs(WORDS) do
    for _, block in ipairs({ 1, 2, 16 }) do
      for _, size in ipairs({ 32, 34, 36, 37 }) do
        local layout = gk.layout.causal({ rows = size, block = block })
        local s = sparse.from_dense(gk.randint(9, { size, size }):to(dtype), layout)
        read(s:to_dense(), s:transpose(), s:tile({ 1, 1, 2 }), sparse.new(s:blocks(), layout))
      end
    end
  end
  for _, dtype in ipairs(FLOATS) do
    for _, block in ipairs({ 4, 32 }) do
      local layout = gk.layout.causal({ rows = 20, cols = 700, offset = 680, block = block })
      local s = sparse.from_dense(randn({ 20, 700 }, dtype), layout)
      both(sparse.softmax, s)
      both(sparse.row_max, s)
      both(sparse.broadcast_add, s:row_sum(), randn({ 700 }, dtype), layout)
    end
  end
  local layout = gk.layout.causal({ rows = 40, block = 16 })
  local s = sparse.from_dense(randn({ 40, 40 }), layout)
  local index = sparse.from_dense(gk.randint(40, { 40, 40 }), layout)
  both(sparse.gather, s, 3, index)
  both(sparse.scatter, s, 3, index, layout, { reduce = "none" })
  read(sparse.new(gk.ones({ 6, 16, 16 }), layout))
end

local function attention(dtype, heads, rows, cols, dim, has_bias)
  local layout = gk.layout.causal({ rows = rows, cols = cols, offset = cols - rows, block = 64 })
  local function keys()
    return randn({ 1, heads // 2, cols, dim }, dtype)
  end
  local bias = has_bias and gk.sparse.from_dense(randn({ rows, cols }), layout) or nil
  both(gk.attention, randn({ 1, heads, rows, dim }, dtype), keys(), keys(), layout, { bias = bias })
end

function families.attention()
  for _, dtype in ipairs(HALVES) do
    attention(dtype, 2, 300, 300, 64)
    attention(dtype, 2, 300, 300, 128)
  end
  attention("bf16", 2, 1, 2000, 64)
end

function families.biased_attention()
  for _, dtype in ipairs(FLOATS) do
    for _, dim in ipairs({ 21, 128, 136 }) do
      attention(dtype, 2, 70, 70, dim, true)
    end
  end
end

local function group_norm(dtype, pixels, channels, groups, algo)
  for _, shape in ipairs({ { 2, pixels, channels }, { 2, channels, pixels } }) do
    local options = { act = "silu", algo = algo, format = shape[2] == pixels and "nhwc" or "nchw" }
    local weight = randn({ channels })
    both(gk.group_norm, randn(shape, dtype), groups, weight, weight, options)
  end
end

function families.group_norm()
  for _, dtype in ipairs(FLOATS) do
    for _, algo in ipairs({ "one_pass", "two_pass" }) do
      group_norm(dtype, 200, 80, 2, algo)
      group_norm(dtype, 200, 40, 4, algo)
      group_norm(dtype, 33, 15, 3, algo)
    end
    group_norm(dtype, 8200, 8, 1, "one_pass")
  end
  group_norm("f16", 8201, 7, 1, "one_pass")
end

function families.hashing()
  for _, bits in ipairs({ 12, 31, 32, 40, 64 }) do
    local x, labels = gk.rand({ 70, bits, 2 }), gk.randint(5, { 3000 })
    local codes = gk.pack_codes(gk.rand({ 3000, bits, 2 }))
    both(gk.gather_lse, x, codes, labels:narrow(1, 1, 70), labels)
    read(gk.unpack_codes(codes, bits), gk.hamming_topk(gk.pack_codes(x), codes, 9))
  end
end

-- The rest fill an H100, so that a persistent block reuses its buffers, and clusters are large.

function families.large_gmm()
  gmm("bf16", gk.full({ 100 }, 9, { dtype = "i32" }):totable(), 8, 1024)
  gmm("bf16", gk.full({ 50 }, 70, { dtype = "i32" }):totable(), 8, 2048)
end

function families.large_moe()
  moe("bf16", 3000, 64, 64, 700)
  moe("bf16", 1500, 256, 64, 350)
end

function families.large_sparse_products()
  sparse_products("bf16", 1000, 16, 64)
end

function families.large_attention()
  attention("bf16", 400, 384, 384, 64)
end

function families.large_group_norm()
  for _, pixels in ipairs({ 40000, 90000 }) do
    both(gk.group_norm, randn({ 1, pixels, 8 }, "bf16"), 1, nil, nil, { algo = "one_pass" })
  end
end

local function visit(name)
  sums = {}
  assert(families[name], "there is no family " .. name)()
  local all = gk.cat(sums, 1)
  assert(all:ne(all):sum():item() == 0, name .. " gave a NaN")
  print(("%-24s%4d results"):format(name, #sums))
end

local names = { table.unpack(arg) }
if #names == 0 then
  for name in pairs(families) do
    names[#names + 1] = name
  end
  table.sort(names)
end
for _, name in ipairs(names) do
  gk.scope(visit, name)
end
