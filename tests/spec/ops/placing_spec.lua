local gk = require("gk")
local support = require("support")

local refuses = support.refuses

local function same(want, got)
  assert.same(want, got:totable())
end

support.on_each_device("placing by index", function()
  it("lets the last of a repeated index win, and gives it alone a gradient", function()
    local y, ctx = gk.scatter.forward(gk.ones({ 3 }), 1, { 2, 0, 2 }, gk.tensor({ 5, 6, 7, 8 }))
    same({ 6, 1, 7 }, y)
    local dx, dsource = gk.scatter.backward(ctx, gk.tensor({ 10, 20, 30 }))
    same({ 0, 20, 0 }, dx)
    same({ 0, 10, 30, 0 }, dsource)
    local many = gk.zeros({ 50000 }, { dtype = "i32" })
    same({ 49999 }, gk.arange(1):index_copy_(1, many, gk.arange(50000)))
  end)

  it("sums 16-bit floats with one rounding, and integers exactly", function()
    local many, big = gk.zeros({ 1024 }, { dtype = "i64" }), (1 << 60) + 1
    same({ 1024 }, gk.zeros({ 1 }, { dtype = "bf16" }):scatter_add(1, many, 1))
    same({ 2 * big + 1 }, gk.arange(1, 2):scatter_add(1, { 0, 0 }, big))
    same({ 0 }, gk.zeros({ 1 }, { dtype = "u8" }):scatter_add(1, many, 1))
    same({ true, false }, gk.zeros({ 2 }, { dtype = "bool" }):scatter_add(1, many, true))
  end)

  it("copies into a view, from a source and an index that overlap it", function()
    local x = gk.arange(6):reshape({ 2, 3 })
    assert.equal(x, x:index_copy_(2, x[1]:flip(1), x))
    same({ { 2, 1, 0 }, { 5, 4, 3 } }, x)
    x:t():index_copy_(1, x[1], x:t())
    same({ { 0, 1, 2 }, { 3, 4, 5 } }, x)
  end)

  it("copies slices with memory that follows the source", function()
    local cache, source = gk.zeros({ 2048, 1024 }), gk.ones({ 3, 1024 })
    gk.reset_peak()
    local before = gk.memory().live
    cache:index_copy_(1, { 7, 2000, 7 }, source)
    assert.is_true(gk.memory().peak - before < cache:numel() // 16)
    assert.equal(2048, cache:sum():item())
  end)

  it("counts as a write for a backward pass that needs the target", function()
    local x = gk.ones({ 2 })
    local y, ctx = gk.exp.forward(x)
    x:index_copy_(1, { 0 }, gk.zeros({ 1 }))
    refuses("written to in place", gk.exp.backward, ctx, y)
  end)

  it("names a wrong argument", function()
    local x, two = gk.ones({ 3 }), gk.ones({ 2 })
    for _, dtype in ipairs({ "f32", "i32" }) do
      for name in ("scatter scatter_add index_add index_copy_"):gmatch("%S+") do
        for _, wrong in ipairs({ 3, -1 }) do
          local text = ("%s: index holds %d, outside 0 .. 2"):format(name, wrong)
          refuses(text, x[name], x:to(dtype), 1, { 0, wrong }, two:to(dtype))
          refuses("index holds 0", x[name], x[{ { 4 } }]:to(dtype), 1, { 0, 0 }, two:to(dtype))
        end
      end
    end
    refuses("larger than source of shape [2]", gk.scatter, x, 1, { 0, 1, 2 }, two)
    refuses("source must have shape [1], got [2]", gk.index_add, x, 1, { 0 }, two)
    refuses("f16", gk.index_add, x, 1, { 0, 1 }, two:to("f16"))
    refuses("source must be", gk.scatter, x:to("u8"), 1, { 0 }, 256)
  end)
end)

support.on_each_device("sorting and nonzero", function()
  it("sort stably in both directions, with NaN as the largest", function()
    local x = gk.tensor({ 2, 0 / 0, -math.huge, 2, 0.0, -0.0 })
    same({ 2, 4, 5, 0, 3, 1 }, select(2, x:sort()))
    same({ 1, 0, 3, 4, 5, 2 }, select(2, x:sort({ descending = true })))
    local ends = gk.tensor({ math.maxinteger, math.mininteger, math.maxinteger }, { dtype = "i64" })
    same({ 1, 0, 2 }, select(2, ends:sort()))
  end)

  it("find NaN but not -0, in a tensor of any rank", function()
    same({ { 1 }, { 3 } }, gk.tensor({ -0.0, 0 / 0, 0, 1e-40 }):nonzero())
    assert.same({ 1, 0 }, gk.ones({}):nonzero():shape())
    assert.same({ 0, 2 }, gk.zeros({ 2, 2 }):nonzero():shape())
  end)
end)

support.on_gpu("sorting long rows", function()
  it("gives the CPU's order, with many ties and with few", function()
    gk.seed(3)
    for _, shape in ipairs({ { 1, 20001 }, { 3, 300007 }, { 70, 41000 }, { 5, 1000003 } }) do
      for _, levels in ipairs({ 3, 1000000 }) do
        local x = gk.randint(levels, shape):to(levels == 3 and "i64" or "f32")
        local _, want = x:to("cpu"):sort({ descending = true })
        for _, k in ipairs({ 777, 12345, shape[2] }) do
          local _, got = x:topk(k)
          assert.is_true(got:to("cpu"):eq(want:narrow(2, 1, k)):all():item())
        end
      end
    end
  end)
end)
