-- Elementwise ops on sparse tensors, against the dense ones.
local gemm = require("support.gemm")
local gk = require("gk")
local samples = require("support.sparse_samples")
local support = require("support")

local sparse, fails, holds = gk.sparse, support.fails, samples.holds

local UNARY = "neg abs exp log sqrt rsqrt tanh sin cos relu sigmoid silu gelu"
local BINARY = "add sub mul div pow idiv mod maximum minimum"

-- Runs an op on dense operands, and on the same where the mask has them.
local function check(name, mask, block, ...)
  local layout, operands = gk.layout.from_mask(mask, block), { ... }
  for i, x in ipairs(operands) do
    operands[i] = gk.type(x) and sparse.from_dense(x, layout) or x
  end
  local want, dense_ctx = gk[name].forward(...)
  local y, ctx = sparse[name].forward(table.unpack(operands))
  holds(y, want, mask)
  local dy = samples.values(y:shape(), y:dtype())
  local wanted = { gk[name].backward(dense_ctx, dy) }
  local grads = { sparse[name].backward(ctx, sparse.from_dense(dy, layout)) }
  for i = 1, 2 do
    if wanted[i] then
      holds(grads[i], wanted[i], mask)
    else
      assert.is_nil(grads[i])
    end
  end
end

-- Calls test(mask, block, a, b) with positive operands, in each float type. The mask has enough
-- elements for either operand to be the larger somewhere.
local function each_sample(test)
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    local block, shape, mask
    repeat
      block = 1 << math.random(0, 5)
      shape = samples.shape(block)
      mask = samples.mask(shape, block)
    until mask:sum():item() >= 20
    local a, b = samples.values(shape, dtype) / 4 + 0.5, samples.values(shape, dtype) / 4 + 0.5
    gk.scope(test, mask, block, a, b)
  end
end

support.on_each_device("elementwise ops on sparse tensors", function()
  before_each(function()
    samples.seed(4)
  end)

  -- Declares a test of one op on each sample, with a seed of its own.
  local function matches_dense(name, test)
    gemm.case(name .. " matches the dense op where present, and leaves 0 elsewhere", function()
      each_sample(test)
    end)
  end

  for name in UNARY:gmatch("%S+") do
    matches_dense(name, function(mask, block, a)
      check(name, mask, block, a)
    end)
  end

  for name in BINARY:gmatch("%S+") do
    matches_dense(name, function(mask, block, a, b)
      check(name, mask, block, a, b)
      check(name, mask, block, a, 1.5)
      check(name, mask, block, 3, b)
    end)
  end

  matches_dense("where", function(mask, block, a, b)
    check("where", mask, block, a:lt(b), a, b)
    check("where", mask, block, a:lt(b), 7, b)
  end)

  matches_dense("a change of dtype", function(mask, block, a, b)
    check("add", mask, block, a, b:to("f32"))
    check("cast", mask, block, a, "f16")
  end)

  it("are operators and methods", function()
    local s, x, mask = samples.sparse({ 2, 9, 10 }, 4)
    local function formula(t)
      return -t + 2 * t - t / 4 + (t ^ 2) % 5 + t // 3
    end
    holds(formula(s), formula(x), mask)
    holds(s:exp():maximum(9), x:exp():maximum(9), mask)
    for _, name in ipairs({ "lt", "le", "gt", "ge", "eq", "ne" }) do
      holds(s[name](s, 5), x[name](x, 5), mask)
    end
    local n, dense = s:to("i32"), x:to("i32")
    holds(~n & 6 | n << 4 ~ n >> 1, ~dense & 6 | dense << 4 ~ dense >> 1, mask)
  end)

  it("divide integers without taking an absent element for a zero divisor", function()
    local layout = gk.layout.causal({ rows = 5, block = 4 })
    local n = sparse.from_dense(gk.full({ 5, 5 }, 3, { dtype = "i32" }), layout)
    local mask = layout:to_mask()
    holds(7 // n, gk.full({ 1 }, 2, { dtype = "i32" }), mask)
    holds((n + 4) % n, gk.full({ 1 }, 1, { dtype = "i32" }), mask)
    fails(function()
      return n // (n - 3)
    end, "idiv: b holds 0")
  end)

  it("repeat an operand of batch 1, and sum its gradient", function()
    local one, x, mask = samples.sparse({ 1, 9, 10 }, 4)
    local z = samples.values({ 3, 9, 10 })
    local three = sparse.from_dense(z, one:layout())
    local y, ctx = sparse.mul.forward(one, three)
    local masks = three:layout():to_mask()
    holds(y, x * z, masks)
    local d_one, d_three = sparse.mul.backward(ctx, three)
    holds(d_one, (z * z):sum(1), mask)
    holds(d_three, x * z, masks)

    y, ctx = sparse.mul.forward(one:repeat_interleave(0), one)
    holds(select(2, sparse.mul.backward(ctx, y)), x * 0, mask)
  end)

  it("take a dense operand on either side, at the present elements alone", function()
    local s = sparse.from_dense(gk.full({ 2, 2 }, 6), gk.layout.causal({ rows = 2 }))
    local dense = gk.tensor({ { 2, 0 / 0 }, { 3, 6 } })
    assert.same({ { { 12, 0 }, { 18, 36 } } }, (s * dense):to_dense():totable())
    assert.same({ { { -4, 0 }, { -3, 0 } } }, (dense - s):to_dense():totable())
    assert.same({ { { 3, 0 }, { 2, 1 } } }, (s:to("i32") // dense:to("i32")):to_dense():totable())
    assert.same({ 3, 2, 2 }, (s * gk.ones({ 3, 1, 1 })):shape())
    assert.same({ 18, 3 }, { s:sum():item(), s:gt(0):sum():item() })
    local y, ctx = sparse.div.forward(s, gk.tensor({ 1, 2 }))
    assert.same({ -72, -4.5 }, select(2, sparse.div.backward(ctx, y)):totable())
  end)

  it("refuse layouts that differ, even with equal counts", function()
    local function on(grid, block)
      local layout = gk.layout.from_blocks(grid, block)
      return sparse.from_dense(gk.ones(layout:shape()), layout)
    end
    local left = on({ { 1, 0 } }, 16)
    assert.equal(512, (left + on({ { 1, 0 } }, 16)):blocks():sum():item())
    for message, other in pairs({
      ["sparse.add: a and b must have the same layout"] = on({ { 0, 1 } }, 16),
      ["in blocks of 16 and [1, 16, 32] in blocks of 8"] = left:adapt(left:layout():reblock(8)),
      ["b of shape [32, 16] does not broadcast to a layout of [1, 16, 32]"] = gk.ones({ 32, 16 }),
      ["b must be a sparse tensor, a tensor or a number, got a table"] = {},
      ["is f64"] = left:to("f64"),
    }) do
      fails(function()
        return left + other
      end, message)
    end
    fails(function()
      return left:repeat_interleave(2) + left:repeat_interleave(3)
    end, "a has a batch of 2, but b has one of 3")
    fails(function()
      sparse.add(1, 2)
    end, "no operand is a sparse tensor")
    fails(function()
      return left < 1
    end, "use a:lt(b)")
  end)
end)
