-- Sparse tensors: the object, its conversions, and the ops that rearrange it.
local gk = require("gk")
local samples = require("support.sparse_samples")
local support = require("tests.support")

local sparse, fails = gk.sparse, support.fails
local same, holds = samples.same, samples.holds

-- A sparse tensor of blocks of 16 whose block n is filled with n.
local function numbered(grid)
  local layout = gk.layout.from_blocks(grid, 16)
  local count = layout:count()
  local numbers = (gk.arange(count) + 1):reshape({ count, 1, 1 })
  return sparse.new(gk.zeros({ count, 16, 16 }) + numbers, layout)
end

local function block_values(s)
  return s:blocks():reshape({ s:layout():count(), -1 }):max(2):totable()
end

local function ones(rows, block)
  return sparse.from_dense(gk.ones({ rows, rows }), gk.layout.full({ rows = rows, block = block }))
end

-- The packed blocks of x, by the definition.
local function pack_by_hand(x, mask, block)
  local shape, values, present, packed = x:shape(), x:totable(), mask:totable(), {}
  local function add_block(b, top, left)
    local elements, any = {}, false
    for i = top + 1, top + block do
      for j = left + 1, left + block do
        local has = present[b][i] and present[b][i][j]
        any, elements[#elements + 1] = any or has, has and values[b][i][j] or 0
      end
    end
    table.move(elements, 1, any and #elements or 0, #packed + 1, packed)
  end
  for b = 1, shape[1] do
    for top = 0, shape[2] - 1, block do
      for left = 0, shape[3] - 1, block do
        add_block(b, top, left)
      end
    end
  end
  return packed
end

support.on_each_device("a sparse tensor", function(device)
  before_each(function()
    samples.seed(1)
  end)

  it("tells its shape, dtype, device and layout", function()
    local layout = gk.layout.causal({ rows = 5, cols = 7, batch = 2, block = 4 })
    local s = sparse.from_dense(gk.ones({ 2, 5, 7 }, { dtype = "bf16" }), layout)
    assert.equal("sparse", gk.type(s))
    assert.same({ { 2, 5, 7 }, "bf16", gk.device() }, { s:shape(), s:dtype(), s:device() })
    assert.is_true(s:layout() == layout)
    assert.same({ 6, 4, 4 }, s:blocks():shape())
  end)

  it("prints a summary and its blocks", function()
    local s = sparse.new(gk.ones({ 1, 2, 2 }), gk.layout.causal({ rows = 2, block = 2 }))
    local head = ("sparse f32 [1, 2, 2] on %s, 1 block of 2"):format(gk.device())
    assert.equal(head .. "\n{{{1, .},\n  {1, 1}}}", tostring(s))
    s:free()
    assert.equal("sparse (freed)", tostring(s))
  end)

  it("cannot be changed through its blocks or through what it was made from", function()
    local blocks = gk.ones({ 1, 2, 2 })
    local s = sparse.new(blocks, gk.layout.full({ rows = 2, block = 2 }))
    blocks:fill_(5)
    fails(function()
      s:blocks()[1]:fill_(7)
    end, "read-only")
    assert.same({ { { 1, 1 }, { 1, 1 } } }, s:to_dense():totable())
  end)

  it("changes dtype and device", function()
    local s, x = samples.sparse({ 2, 9, 11 }, 4)
    local moved = s:to("cpu", "f16")
    assert.same({ "f16", "cpu" }, { moved:dtype(), moved:device() })
    assert.is_true(moved:layout() == s:layout())
    same(moved:to({ device = device, dtype = "f32" }):to_dense(), x)
    fails(function()
      s:to("f8")
    end, "the destination must be", '"f8"')
  end)

  it("is freed by free, <close> and scopes, but its blocks may outlive it", function()
    local s, kept = numbered({ { 1, 1 } }), nil
    local before = support.live_bytes()
    gk.scope(function()
      local closed <close> = s + 1
      local _, ctx = sparse.exp.forward(closed)
      kept = sparse.exp.backward(ctx, s)
    end)
    assert.equal(before, gk.memory().live)
    fails(function()
      kept:blocks()
    end, "has been freed")
    local blocks = s:blocks()
    s:free()
    assert.equal(3 * 256, blocks:sum():item())
  end)

  it("packs and unpacks by the definition, at every block size and in every dtype", function()
    samples.each(function(block, dtype)
      local shape = samples.shape(block)
      local mask, x = samples.mask(shape, block), samples.values(shape, dtype)
      local s = sparse.from_dense(x, gk.layout.from_mask(mask, block))
      if block <= 32 then
        local want = pack_by_hand(x:to("f32"), mask, block)
        assert.same(want, support.numbers(s:blocks():to("f32")))
      end
      same(s:to_dense(), gk.where(mask, x:to("f32"), 0):to(dtype))
      same(s:to_dense({ fill = 1 }), gk.where(mask, x:to("f32"), 1):to(dtype))
      local filled = gk.ones(s:blocks():shape(), { dtype = dtype })
      holds(sparse.new(filled, s:layout()), mask:to(dtype), mask)
    end)
  end)

  it("reads strided and misaligned views", function()
    local layout = gk.layout.causal({ rows = 32, block = 16 })
    local flat, mask = samples.values({ 1025 }, "bf16"), layout:to_mask()
    local shifted = flat:narrow(1, 2, 1024):reshape({ 1, 32, 32 })
    for _, x in ipairs({ shifted, shifted:transpose(2, 3) }) do
      holds(sparse.from_dense(x, layout), x, mask)
    end
    local blocks = flat:narrow(1, 2, 768):reshape({ 3, 16, 16 }):transpose(2, 3)
    same(sparse.new(blocks, layout):blocks(), sparse.new(blocks:clone(), layout):blocks())
  end)

  it("folds leading axes, and repeats a layout or a matrix of batch 1", function()
    local mask = samples.mask({ 1, 9, 10 }, 4)
    local x, six = samples.values({ 2, 3, 9, 10 }), gk.ones({ 6, 1, 1 }, { dtype = "bool" })
    local s, ctx = sparse.from_dense.forward(x, gk.layout.from_mask(mask, 4))
    holds(s, x:reshape({ 6, 9, 10 }), mask & six)
    same(sparse.from_dense.backward(ctx, s), x * mask)

    mask, x = samples.mask({ 3, 9, 10 }, 4), samples.values({ 9, 10 })
    s, ctx = sparse.from_dense.forward(x, gk.layout.from_mask(mask, 4))
    holds(s, x, mask)
    same(sparse.from_dense.backward(ctx, s), (x * mask):sum(1))
  end)

  it("has gradients through new and to_dense, from a strided dy too", function()
    local s, _, mask = samples.sparse({ 2, 9, 9 }, 4)
    local _, ctx = sparse.to_dense.forward(s, { fill = 3 })
    local dy = samples.values({ 2, 9, 9 }):transpose(2, 3)
    holds(sparse.to_dense.backward(ctx, dy), dy, mask)
    _, ctx = sparse.new.forward(gk.ones(s:blocks():shape()), s:layout())
    same(sparse.new.backward(ctx, s), s:blocks())
  end)

  it("keeps a block that holds one NaN", function()
    local x = gk.zeros({ 32, 32 })
    x[20][3] = 0 / 0
    local s = sparse.from_dense(x, gk.layout.from_dense(x, 16))
    assert.equal(1, s:layout():count())
    support.close(s:to_dense()[1], x, 0)
  end)

  it("round-trips one block at block column 70,000", function()
    local grid = gk.zeros({ 1, 70001 })
    grid[1][70001] = 1
    local blocks = samples.values({ 1, 16, 16 }, "u8")
    local s = sparse.new(blocks, gk.layout.from_blocks(grid, 16))
    local dense = s:to_dense()
    same(dense:narrow(3, 70000 * 16 + 1, 16), blocks)
    same(sparse.from_dense(dense, s:layout()):blocks(), blocks)
    same(s:transpose():transpose():blocks(), blocks)
  end)

  it("refuses bad arguments, and goes on", function()
    local s, x = numbered({ { 1, 0 } }), gk.ones({ 16, 32 })
    local layout, triple = s:layout(), s:repeat_interleave(3)
    local double = layout:repeat_interleave(2)
    for _, case in ipairs({
      { "blocks must have shape [1, 16, 16], got [16, 32]", sparse.new, x, layout },
      { "[16, 32], but the layout is [1, 32, 16]", sparse.from_dense, x, layout:transpose() },
      { "x must have at least 2 axes", sparse.from_dense, x[1], layout },
      { "batch of 3, but the layout has one of 2", sparse.from_dense, triple:to_dense(), double },
      { "layout must be a layout, got 16", sparse.from_dense, x, 16 },
      { "sparse.to_dense: s must be a sparse tensor, got a tensor", sparse.to_dense, x },
      { "fill", sparse.to_dense, s:to("u8"), { fill = 300 } },
      { "rows and columns must agree", sparse.adapt, s, layout:transpose() },
      { "s has a batch of 3", sparse.adapt, triple, double },
      { "32 columns do not divide into 3 parts", sparse.split, s, 3 },
      { "parts must be from 1", sparse.split, s, 0 },
      { "a batch of 1 does not divide", sparse.merge, s, 2 },
      { "got -1", sparse.repeat_interleave, s, -1 },
      { "times must have 3 counts, got 2", sparse.tile, s, { 1, 2 } },
      { "too many arguments, got 1 after the last", sparse.transpose, s, 1, 2 },
      { "got 0", gk.layout.from_dense, x, 0 },
      { "got 12", gk.layout.from_dense, x, 12 },
    }) do
      fails(function()
        case[2](table.unpack(case, 3))
      end, case[1])
    end
    assert.equal(256, s:to_dense():sum():item())
  end)
end)

support.on_each_device("the backward pass of a sparse op", function()
  it("needs a dy of the result's kind and layout", function()
    local s = numbered({ { 1, 0 } })
    local y, ctx = sparse.exp.forward(s)
    fails(function()
      sparse.exp.backward(ctx, y:blocks())
    end, "sparse.exp: dy must be sparse")
    fails(function()
      sparse.exp.backward(ctx, numbered({ { 0, 1 } }))
    end, "dy and the result must have the same layout")
    fails(function()
      sparse.to_dense.backward(select(2, sparse.to_dense.forward(s)), s)
    end, "dy must be dense")
    fails(function()
      gk.exp.backward(ctx, y)
    end, "ctx comes from sparse.exp.forward")
    assert.equal("f32", sparse.exp.backward(ctx, numbered({ { 1, 0 } }):to("bf16")):dtype())
  end)

  it("adds to a buffer of packed blocks, or skips a gradient", function()
    local s = numbered({ { 1, 1 } }):to("bf16")
    local _, ctx = sparse.mul.forward(s, s + 1)
    local buffer = gk.ones({ 2, 16, 16 })
    local da, db = sparse.mul.backward_into(ctx, s, buffer)
    assert.is_nil(da)
    assert.same({ 1, 4 }, block_values(db))
    assert.same({ 3, 7 }, block_values(sparse.new(buffer, s:layout())))
    assert.is_nil((select(2, sparse.mul.backward_into(ctx, s, nil, false))))
    fails(function()
      sparse.mul.backward_into(ctx, s, db:blocks())
    end, "read-only")
  end)

  it("is checked by gradcheck", function()
    samples.seed(2)
    local s, x = samples.sparse({ 2, 3, 4 }, 2)
    assert.is_true(gk.gradcheck(sparse.from_dense, x, s:layout()))
    assert.is_true(gk.gradcheck(sparse.to_dense, s))
    assert.is_true(gk.gradcheck(sparse.mul, s, s))
    local function doubling(backward)
      local function forward(t)
        return t * 2
      end
      return gk.op({ forward = forward, backward = backward })
    end
    for message, backward in pairs({
      ["of its blocks: backward gives"] = function(_, dy)
        return dy * 3
      end,
      ["must be sparse f32 [2, 3, 4]"] = function(_, dy)
        return dy:to_dense() * 2
      end,
      ["must have that argument's layout"] = function(_, dy)
        return (dy * 2):adapt(s:layout():reblock(4))
      end,
    }) do
      fails(function()
        gk.gradcheck(doubling(backward), s)
      end, message)
    end
  end)
end)

-- The same rearrangements of a dense [B, M, N].
local DENSE = {}

function DENSE.transpose(x)
  return x:transpose(2, 3)
end

function DENSE.split(x, parts)
  local b, m, n = table.unpack(x:shape())
  local cut = x:reshape({ b, m, parts, n // parts }):permute({ 1, 3, 2, 4 })
  return cut:reshape({ b * parts, m, n // parts })
end

function DENSE.merge(x, parts)
  local b, m, n = table.unpack(x:shape())
  local joined = x:reshape({ b // parts, parts, m, n }):permute({ 1, 3, 2, 4 })
  return joined:reshape({ b // parts, m, n * parts })
end

local function copies(x, count, axis)
  local list = {}
  for i = 1, count do
    list[i] = x
  end
  return gk.cat(list, axis)
end

function DENSE.tile(x, times)
  return copies(copies(copies(x, times[1], 1), times[2], 2), times[3], 3)
end

function DENSE.repeat_interleave(x, times)
  local b, m, n = table.unpack(x:shape())
  return copies(x, times, 2):reshape({ b * times, m, n })
end

-- Rearranging the elements' numbers gives an index, by which a dense gather is the same op.
local function check(name, shape, block, dtype, argument)
  local s, x, mask = samples.sparse(shape, block, dtype)
  local y, ctx = sparse[name].forward(s, argument)
  holds(y, DENSE[name](x, argument), DENSE[name](mask, argument))
  if support.TOLERANCE[dtype] then
    local index = DENSE[name](gk.arange(x:numel()):reshape(shape), argument)
    local _, dense_ctx = gk.index_select.forward(x:reshape({ -1 }), 1, index)
    local dy = sparse.from_dense(samples.values(y:shape(), dtype), y:layout())
    local want = gk.index_select.backward(dense_ctx, dy:to_dense()):reshape(shape)
    holds(sparse[name].backward(ctx, dy), want, mask)
  end
end

support.on_each_device("rearranging a sparse tensor", function()
  before_each(function()
    samples.seed(3)
  end)

  it("puts transposed and split blocks in order", function()
    assert.same({ 1, 3, 2 }, block_values(numbered({ { 1, 1 }, { 1, 0 } }):transpose()))
    local s = numbered({ { 1, 0, 1, 1 }, { 0, 1, 1, 0 } })
    assert.same({ 1, 4, 2, 3, 5 }, block_values(s:split(2)))
    assert.same({ 1, 2, 3, 4, 5 }, block_values(s:split(2):merge(2)))
  end)

  it("makes as many copies as it is asked for", function()
    local s = numbered({ { { 1 } }, { { 1 } } })
    assert.same({ 1, 2 }, block_values(s:repeat_interleave(1)))
    assert.same({ 1, 1, 2, 2 }, block_values(s:repeat_interleave(2)))
    assert.same({ 1, 1, 1, 1, 1, 2, 2, 2, 2, 2 }, block_values(s:repeat_interleave(5)))
  end)

  it("loses nothing to a change of block size", function()
    local small, large = ones(32, 32), ones(48, 16)
    assert.equal(1024, small:adapt(small:layout():reblock(16)):blocks():sum():item())
    assert.equal(2304, large:adapt(large:layout():reblock(32)):blocks():sum():item())
  end)

  it("transposes as a dense tensor does", function()
    samples.each(function(block, dtype)
      check("transpose", samples.shape(block), block, dtype)
    end)
  end)

  it("splits and merges as a dense tensor does, on and off the blocks' edges", function()
    samples.each(function(block, dtype)
      local parts, shape = math.random(3), samples.shape(block, 1)
      check("split", { shape[1], shape[2], shape[3] * parts }, block, dtype, parts)
      check("merge", { shape[1] * parts, shape[2], shape[3] }, block, dtype, parts)
    end)
  end)

  it("tiles and interleaves as a dense tensor does", function()
    samples.each(function(block, dtype)
      local most = block < 32 and 3 or 2
      local times = { math.random(2), math.random(most), math.random(most) }
      check("tile", samples.shape(block, 1), block, dtype, times)
      check("repeat_interleave", samples.shape(block, 1), block, dtype, math.random(most))
    end)
  end)

  it("adapts to any layout, block size and batch", function()
    samples.each(function(block, dtype)
      local batch, rows, cols = table.unpack(samples.shape(block))
      local new_block = math.random(2) == 1 and block or 1 << math.random(0, 7)
      local own_batch = math.random(2) == 1 and batch or 1
      local s, x, mask = samples.sparse({ own_batch, rows, cols }, block, dtype)
      local target = samples.mask({ batch, rows, cols }, new_block)
      local y, ctx = sparse.adapt.forward(s, gk.layout.from_mask(target, new_block))
      holds(y, x, target)
      if support.TOLERANCE[dtype] then
        local dy = sparse.from_dense(samples.values(y:shape(), dtype), y:layout())
        local want = dy:to_dense():reshape({ -1, own_batch, rows, cols }):sum(1)
        holds(sparse.adapt.backward(ctx, dy), want, mask)
      end
    end)
  end)

  it("adapts to a layout of batch 1 by repeating it", function()
    local s, x = samples.sparse({ 2, 8, 8 }, 4)
    local causal = gk.layout.causal({ rows = 8, block = 2 })
    holds(s:adapt(causal), x, causal:repeat_interleave(2):to_mask())
  end)

  it("sums the gradients of copies in f32", function()
    local y, ctx = sparse.repeat_interleave.forward(ones(2, 2):to("bf16"), 1024)
    assert.equal(4 * 1024, sparse.repeat_interleave.backward(ctx, y):blocks():sum():item())
  end)

  it("takes empty layouts and zero counts", function()
    for _, shape in ipairs({ { 2, 8, 8 }, { 0, 8, 8 }, { 2, 0, 8 }, { 2, 8, 0 } }) do
      local layout = gk.layout.from_dense(gk.zeros(shape), 4)
      local s = sparse.from_dense(gk.ones(shape), layout)
      same(s:to_dense({ fill = 2 }), gk.full(shape, 2))
      local arguments = { split = 2, merge = 2, repeat_interleave = 2, tile = { 2, 2, 2 } }
      arguments.adapt, arguments.transpose, arguments.mul = layout:reblock(2), false, s
      for name, argument in pairs(arguments) do
        local y, ctx = sparse[name].forward(s, argument or nil)
        assert.equal(0, y:layout():count())
        assert.is_true(sparse[name].backward(ctx, y):layout() == layout)
      end
      local filled = s:adapt(~layout)
      same(filled:to_dense({ fill = 2 }), gk.zeros(shape))
    end
    local s = ones(4, 4)
    for name, argument in pairs({ repeat_interleave = 0, tile = { 1, 0, 1 } }) do
      local y, ctx = sparse[name].forward(s, argument)
      same(sparse[name].backward(ctx, y):blocks(), gk.zeros({ 1, 4, 4 }))
    end
  end)

  it("runs in a captured graph", function()
    local mask = samples.mask({ 2, 20, 32 }, 8)
    local layout, x = gk.layout.from_mask(mask, 8), gk.zeros({ 2, 20, 32 })
    local step = gk.capture(function()
      return (sparse.from_dense(x, layout):split(2):transpose() + 1):to_dense()
    end)
    for _ = 1, 4 do
      x:copy_(samples.values(x:shape()))
      same(step(), DENSE.split((x + 1) * mask, 2):transpose(2, 3))
    end
  end)
end)

support.on_gpu("a sparse tensor of more than 2^31 elements", function()
  it("is packed, rearranged and unpacked to its last element", function()
    gk.scope(function()
      local rows, cols = 32768, 65536 + 256
      local x = gk.zeros({ rows, cols }, { dtype = "u8" })
      x[rows][cols - 1] = 7
      local s = sparse.from_dense(x, gk.layout.full({ rows = rows, cols = cols, block = 128 }))
      assert.equal(7, s:split(2):transpose():to_dense()[2][cols // 2 - 1][rows]:item())
    end)
    gk.trim_memory()
  end)
end)
