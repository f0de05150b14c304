local gk = require("gk")
local support = require("support")

local refuses = support.refuses

local function same(want, got)
  assert.same(want, got:totable())
end

support.on_each_device("slicing", function()
  it("takes what string.sub takes, for any ends and step", function()
    local letters, x = "abcdef", gk.arange(6) + ("a"):byte()
    for first = -8, 8 do
      for last = -8, first ~= 0 and 8 or -9 do
        for step = 1, 3 do
          local part, want = letters:sub(first, last), {}
          for i = 1, #part, step do
            want[#want + 1] = part:byte(i)
          end
          same(want, x[{ { first, last, step } }])
        end
      end
    end
    same({ 97 }, x[{ { math.mininteger, math.maxinteger, math.maxinteger } }])
  end)

  it("drops the axis of a position, and keeps those that it does not name", function()
    local x = gk.arange(24):reshape({ 2, 3, 4 })
    same({ { 16, 17, 18, 19 }, { 20, 21, 22, 23 } }, x[{ 2, { 2 } }])
    same({ { 3, 7, 11 }, { 15, 19, 23 } }, x[{ {}, {}, -1 }])
    assert.equal(6, x[{ 1, 2, 3 }]:item())
    same(x:totable(), x[{}])
  end)

  it("gives views, which can be assigned to", function()
    local x = gk.zeros({ 2, 4 })
    x[{ {}, { 1, -1, 2 } }] = { 1, 2 }
    x:split(3, 2)[2]:fill_(3)
    x:t():unsqueeze(2):squeeze()[2]:fill_(4)
    same({ { 1, 4, 2, 3 }, { 1, 4, 2, 3 } }, x)
  end)

  it("adds its gradient to the slice of a buffer alone", function()
    local buffer = gk.ones({ 4 })
    local _, ctx = gk.slice.forward(gk.ones({ 4 }, { dtype = "bf16" }), { { 2, 4, 2 } })
    gk.slice.backward_into(ctx, gk.tensor({ 257, 3 }), buffer)
    same({ 1, 258, 1, 4 }, buffer)
  end)

  it("names a wrong range", function()
    local x = gk.ones({ 2, 3 })
    refuses("cannot start at 0", gk.slice, x, { { 0, 1 } })
    refuses("step must be at least 1, got -1", gk.slice, x, { { 2, 1, -1 } })
    refuses("no position 4 in an axis of size 3", gk.slice, x, { {}, 4 })
    refuses("3 positions or ranges, but the tensor has 2 axes", gk.slice, x, { 1, 1, 1 })
    refuses('has the key "step"', gk.slice, x, { { 1, step = 2 } })
    refuses("first must be an integer, got 1.5", gk.slice, x, { { 1.5 } })
  end)
end)

support.on_each_device("the other ops on shapes", function()
  it("split into parts of one size, the last of which may be shorter", function()
    local parts = gk.arange(5):split(2)
    assert.same({ 3, { 0, 1 }, { 4 } }, { #parts, parts[1]:totable(), parts[3]:totable() })
    assert.same({ 0, 3 }, gk.ones({ 0, 3 }):split(2)[1]:shape())
  end)

  it("keep the bits of what they move", function()
    local x = gk.tensor({ { math.maxinteger, -3 }, { 5, math.mininteger } }, { dtype = "i64" })
    same({ { math.maxinteger, 0 }, { 5, math.mininteger } }, x:tril())
    same({ { math.mininteger, 5 }, { -3, math.maxinteger } }, x:flip({ 1, 2 }))
    same({ 0.1, 0.3 }, gk.tensor({ 0.1 }, { dtype = "f64" }):pad({ 0, 1 }, { value = 0.3 }))
  end)

  it("put 0 outside a triangle, whatever was there", function()
    same({ { 1, 0 }, { 2, 3 } }, gk.tensor({ { 1, 0 / 0 }, { 2, 3 } }):tril())
    same({ { 0, 0 } }, gk.ones({ 1, 2 }):triu(math.maxinteger))
    same({ { 1, 1 } }, gk.ones({ 1, 2 }):triu(math.mininteger))
  end)

  it("pad a tensor that is cut away whole", function()
    local y, ctx = gk.pad.forward(gk.ones({ 2 }), { 3, -2 }, { value = 5 })
    same({ 5, 5, 5 }, y)
    same({ 0, 0 }, gk.pad.backward(ctx, y))
  end)

  it("name a wrong argument", function()
    local x = gk.ones({ 2, 3 })
    refuses("sizes add up to 2, but the axis has 3", gk.split, x, { 1, 1 }, 2)
    refuses("a size of 3 does not fit", gk.split, x, { 1, 3 }, 2)
    refuses("size must be at least 1, got 0", gk.split, x, 0)
    refuses("no axis 4 in a result with 3 axes", gk.unsqueeze, x, 4)
    refuses("at most 8 axes", gk.unsqueeze, gk.ones({ 1, 1, 1, 1, 1, 1, 1, 1 }), 1)
    refuses("must have shape [2, 3], got [3, 2]", gk.stack, { x, x:t() })
    refuses("axes is empty", gk.squeeze, x, {})
    refuses("names axis 2 twice", gk.flip, x, { 2, -1 })
    refuses("must be pairs", gk.pad, x, { 1 })
    refuses("cut more than an axis of 3 has", gk.pad, x, { -2, -2 })
    refuses("got shape [1, 2, 3]", gk.t, x:unsqueeze(1))
    refuses("at least 2 axes, got shape [3]", gk.tril, x[1])
  end)
end)
