local gk = require("gk")
local samples = require("support.sparse_samples")
local support = require("support")

local sparse, close, fails, numbers = gk.sparse, support.close, support.fails, support.numbers
local AXES = { "batch", "row", "col" }

local function elements(s)
  return numbers(sparse.to_dense(s))
end

local function random_index(layout, size, dtype)
  return sparse.from_dense(gk.randint(size, layout:shape()):to(dtype or "i64"), layout)
end

-- Pairs of flat positions, from 1: each present element of `own`, in order, and the present element
-- of `other` that it points at.
local function pointers(own, indices, other)
  local from, to, values, list = own:shape(), other:shape(), {}, {}
  for axis, name in ipairs(AXES) do
    values[axis] = indices[name] and elements(indices[name]) or {}
  end
  local there = numbers(other:to_mask())
  for i, present in ipairs(numbers(own:to_mask())) do
    local b = values[1][i] or (i - 1) // (from[2] * from[3])
    local r, c = values[2][i] or (i - 1) // from[3] % from[2], values[3][i] or (i - 1) % from[3]
    local target = (b * to[2] + r) * to[3] + c + 1
    list[#list + 1] = present and there[target] and { own = i, other = target } or nil
  end
  return list
end

-- The sums of the elements of `s`, each sent from side `from` of its pair to side `to`.
local function sent(list, s, from, to, layout)
  local values, sums = elements(s), numbers(gk.zeros(layout:shape()))
  for _, pair in ipairs(list) do
    sums[pair[to]] = sums[pair[to]] + values[pair[from]]
  end
  return gk.tensor(sums):reshape(layout:shape())
end

local function only_last(list)
  local last, kept = {}, {}
  for _, pair in ipairs(list) do
    last[pair.other] = pair
  end
  for _, pair in pairs(last) do
    kept[#kept + 1] = pair
  end
  return kept
end

-- Every choice of indexed axes, between ragged layouts of two block sizes.
local function each_case(check)
  for turn = 1, 21 do
    local from, to, indices = { math.random(3), math.random(40), math.random(40) }, {}, {}
    local own = samples.layout(from, samples.BLOCKS[turn % 8 + 1])
    for axis, name in ipairs(AXES) do
      if (turn % 7 + 1) >> (axis - 1) & 1 == 1 then
        to[axis] = math.random(axis == 1 and 3 or 40)
        indices[name] = random_index(own, to[axis], math.random(2) == 1 and "i32" or "i64")
      else
        to[axis] = from[axis] + (axis > 1 and math.random(0, 3) or 0)
      end
    end
    local other = samples.layout(to, samples.BLOCKS[math.random(8)])
    check(own, indices, other, support.FLOAT_TYPES[turn % 3 + 1])
  end
end

support.on_each_device("sparse.gather and scatter", function()
  before_each(function()
    math.randomseed(1)
    gk.seed(1)
  end)

  it("gather matches its definition, with its gradient", function()
    each_case(function(own, indices, other, dtype)
      local s, dy = samples.on_layout(other, dtype), samples.on_layout(own, dtype)
      local list, y, ctx = pointers(own, indices, other), sparse.gather.forward(s, indices)
      assert.is_true(y:layout() == own)
      close(y, sent(list, s, "other", "own", own))
      close(sparse.gather.backward(ctx, dy), sent(list, dy, "own", "other", other))
    end)
  end)

  for _, reduce in ipairs({ "sum", "none" }) do
    it("scatter matches its definition, with its gradient, for reduce = " .. reduce, function()
      each_case(function(own, indices, other, dtype)
        local s, dy = samples.on_layout(own, dtype), samples.on_layout(other, dtype)
        local list = pointers(own, indices, other)
        list = reduce == "none" and only_last(list) or list
        local y, ctx = sparse.scatter.forward(s, indices, other, { reduce = reduce })
        assert.is_true(y:layout() == other)
        close(y, sent(list, s, "own", "other", other))
        close(sparse.scatter.backward(ctx, dy), sent(list, dy, "other", "own", own))
      end)
    end)
  end

  it("take one index with its axis", function()
    local layout = samples.layout({ 3, 9, 9 }, 4)
    local s, index = samples.on_layout(layout), random_index(layout, 3)
    for axis, name in ipairs(AXES) do
      local want = elements(sparse.gather(s, { [name] = index }))
      assert.same(want, elements(sparse.gather(s, axis, index)))
      want = elements(sparse.scatter(s, { [name] = index }, layout))
      assert.same(want, elements(sparse.scatter(s, axis - 4, index, layout)))
    end
  end)

  it("move every dtype exactly", function()
    local layout = gk.layout.full({ rows = 1, cols = 3, block = 2 })
    local index = sparse.from_dense(gk.tensor({ { 2, 0, 2 } }, { dtype = "i32" }), layout)
    local extremes = { bool = true, u8 = 255, i32 = -1 << 31, i64 = math.maxinteger, f64 = 0.1 }
    for dtype, value in pairs(extremes) do
      local x = gk.tensor({ { 0, 1, value } }, { dtype = dtype })
      local s, v = sparse.from_dense(x, layout), numbers(x)
      assert.same({ v[3], v[1], v[3] }, elements(sparse.gather(s, 3, index)))
      local stored = sparse.scatter(s, 3, index, layout, { reduce = "none" })
      assert.same({ v[2], v[1], v[3] }, elements(stored))
    end
  end)

  it("sum in f32", function()
    local layout = gk.layout.full({ rows = 1, cols = 4096, block = 16 })
    local s = sparse.from_dense(gk.ones({ 1, 4096 }, { dtype = "bf16" }), layout)
    local one = gk.layout.full({ rows = 1, block = 16 })
    assert.same({ 4096 }, elements(sparse.scatter(s, 3, random_index(layout, 1), one)))
  end)

  it("repeat a batch of 1 on either side", function()
    local one = gk.layout.full({ rows = 1, cols = 2, block = 2 })
    local function on_one(values, dtype)
      return sparse.from_dense(gk.tensor(values, { dtype = dtype }):reshape({ -1, 1, 2 }), one)
    end
    local s, wide = on_one({ 1, 2 }), on_one({ 1, 2, 3, 4 })
    local index, wide_index = on_one({ 1, 1 }, "i32"), on_one({ 1, 1, 0, 1 }, "i32")
    local y, ctx = sparse.gather.forward(s, 3, wide_index)
    assert.same({ 2, 2, 1, 2 }, elements(y))
    assert.same({ 3, 7 }, elements(sparse.gather.backward(ctx, wide)))
    assert.same({ 2, 2, 4, 4 }, elements(sparse.gather(wide, 3, index)))
    assert.same({ 0, 3, 3, 4 }, elements(sparse.scatter(wide, 3, wide_index, one)))
    y, ctx = sparse.scatter.forward(s, 3, index, wide:layout())
    assert.same({ 0, 3, 0, 3 }, elements(y))
    assert.same({ 6, 6 }, elements(sparse.scatter.backward(ctx, wide)))
  end)

  it("take a layout with no blocks on either side", function()
    local all = gk.layout.full({ rows = 5, block = 4 })
    for _, sides in ipairs({ { all, ~all }, { ~all, all } }) do
      local own, other = table.unpack(sides)
      local s, t, index = samples.on_layout(own), samples.on_layout(other), random_index(own, 5)
      local zeros, y, ctx = gk.zeros({ 5, 5 }), sparse.gather.forward(t, 2, index)
      close(y, zeros)
      close(sparse.gather.backward(ctx, s), zeros)
      for _, reduce in ipairs({ "sum", "none" }) do
        y, ctx = sparse.scatter.forward(s, 2, index, other, { reduce = reduce })
        close(y, zeros)
        close(sparse.scatter.backward(ctx, t), zeros)
      end
    end
  end)

  it("report an index out of range, and go on", function()
    local layout = gk.layout.full({ batch = 2, rows = 3, cols = 5, block = 4 })
    local s = samples.on_layout(layout)
    for axis, name in ipairs(AXES) do
      for _, wrong in ipairs({ -1, layout:shape()[axis], 1 << 32 }) do
        local index = sparse.from_dense(gk.full({ 2, 3, 5 }, wrong, { dtype = "i64" }), layout)
        fails(function()
          sparse.gather(s, axis, index)
        end, "sparse.gather", name .. " index", tostring(wrong))
        for _, reduce in ipairs({ "sum", "none" }) do
          fails(function()
            sparse.scatter(s, axis, index, layout, { reduce = reduce })
          end, "sparse.scatter", name .. " index", tostring(wrong))
        end
      end
    end
    close(sparse.gather(s, 1, random_index(layout, 1)), sparse.to_dense(s)[1])
  end)

  it("name a wrong argument", function()
    local layout = gk.layout.full({ rows = 4, block = 2 })
    local small = gk.layout.full({ rows = 2, block = 2 })
    local s, index = samples.on_layout(layout), random_index(layout, 2)
    for text, call in pairs({
      ["axis must be in 1 .. 3 or -3 .. -1, got 4"] = { sparse.gather, s, 4, index },
      ["axis must be an integer or a table of indices"] = { sparse.gather, s, index },
      ["index must be a sparse tensor"] = { sparse.gather, s, 1, gk.ones({ 4, 4 }) },
      ["there must be an index"] = { sparse.gather, s, {} },
      ["column"] = { sparse.gather, s, { column = index } },
      ["the row index must be i32 or i64"] = { sparse.gather, s, 2, s },
      ["the col index"] = { sparse.gather, s, { row = index, col = random_index(small, 2) } },
      ["along an axis with no index"] = { sparse.scatter, s, 2, index, small },
      ["the row index"] = { sparse.scatter, s, 2, random_index(small, 2), layout },
      ["layout must be a layout"] = { sparse.scatter, s, 2, index },
      ["mean"] = { sparse.scatter, s, 2, index, layout, { reduce = "mean" } },
      ["got f64"] = { sparse.scatter, s:to("f64"), 2, index, layout },
    }) do
      fails(function()
        call[1](table.unpack(call, 2))
      end, text)
    end
  end)
end)
