local gk = require("gk")
local support = require("support")

local refuses = support.refuses

local function same(want, got)
  assert.same(want, got:totable())
end

-- Asserts that the ids fall as often as their chances say, within five standard deviations.
local function follow(chances, ids)
  local counts = gk.one_hot(ids:reshape({ -1 }), #chances):sum(1):totable()
  for i, chance in ipairs(chances) do
    local expected = chance * ids:numel()
    assert.near(expected, counts[i], 5 * math.sqrt(expected * (1 - chance)))
  end
end

support.on_each_device("sampling", function()
  before_each(function()
    gk.seed(3)
  end)

  it("gives each permutation equally often", function()
    local ranks = support.array(900, function()
      local p = gk.randperm(3):totable()
      return 2 * p[1] + (p[2] > p[3] and 1 or 0)
    end)
    follow({ 1 / 6, 1 / 6, 1 / 6, 1 / 6, 1 / 6, 1 / 6 }, gk.tensor(ranks, { dtype = "i64" }))
    same(gk.arange(5000):totable(), (gk.randperm(5000, { dtype = "i32" }):sort()))
    same({}, gk.randperm(0))
  end)

  it("draws in proportion to the weights, at any scale, and never a weight of 0", function()
    for _, scale in ipairs({ 1, 1e-38, 5e37 }) do
      local weights, chances =
        gk.tensor({ 0, 1, 0, 5, 2, 0 }) * scale, { 0, 1 / 8, 0, 5 / 8, 1 / 4, 0 }
      follow(chances, weights:multinomial(20000, { replacement = true }))
      follow(chances, weights:expand({ 20000, 6 }):multinomial(1))
    end
  end)

  it("draws without replacement from what is left", function()
    local ids = gk.tensor({ 1, 0, 1, 2 }):expand({ 20000, 4 }):multinomial(3)
    assert.is_true(ids:sort():eq(gk.tensor({ 0, 2, 3 })):all():item())
    follow({ 1 / 3, 0, 1 / 3, 1 / 3 }, ids[{ {}, 2 }])
  end)

  it("draws the same numbers when a lack of memory makes it start again", function()
    local weights = gk.rand({ 20000 })
    for _, call in ipairs({
      { gk.randperm, 20000 },
      { gk.multinomial, weights, 20000 },
      { gk.multinomial, weights, 20000, { replacement = true } },
      { gk.dropout, weights, 0.5 },
    }) do
      local states = {}
      for room = 0, 1500000, 50000 do
        gk.trim_memory()
        gk.seed(1)
        gk.set_memory_limit(gk.memory().live + room)
        local ok = pcall(table.unpack(call))
        gk.set_memory_limit(nil)
        states[ok] = gk.rng_state()[2]:item()
        assert.equal(ok, states[ok] > 0)
      end
      assert.is_true(states[true] > states[false])
    end
  end)

  it("passes gradcheck, which repeats the random numbers", function()
    assert.is_true(gk.gradcheck(gk.dropout, gk.randn({ 4, 5 }), 0.3))
  end)

  it("reports a row of weights that cannot be drawn from", function()
    for _, wrong in ipairs({ { 1, -1 }, { 1, 0 / 0 }, { 1, math.huge }, { 0, 0 } }) do
      for _, replacement in ipairs({ false, true }) do
        local weights = gk.tensor({ { 1, 1 }, wrong })
        refuses("row with index 1", gk.multinomial, weights, 1, { replacement = replacement })
      end
    end
    refuses("at least 2 above 0", gk.multinomial, gk.tensor({ 1, 0 }), 2)
    refuses("count is 3, but without replacement", gk.multinomial, gk.ones({ 2 }), 3)
    refuses("got shape [2, 0]", gk.multinomial, gk.ones({ 2, 0 }), 1)
  end)

  it("drops a share p, and scales the rest and the gradient alike", function()
    local x = gk.rand({ 20001 }) + 1
    local y, ctx = gk.dropout.forward(x, 0.75)
    follow({ 0.75, 0.25 }, ctx.mask:to("i64"))
    assert.is_true(y:eq(gk.where(ctx.mask, 4 * x, 0)):all():item())
    assert.is_true(y:eq(gk.dropout.backward(ctx, x)):all():item())
  end)

  it("drops the same elements from the same state, whatever the dtype and strides", function()
    local state, x = gk.rng_state(), gk.ones({ 9, 7 })
    local first = x:dropout(0.5):totable()
    assert.not_same(first, x:dropout(0.5):totable())
    gk.set_rng_state(state)
    same(first, gk.ones({ 7, 9 }, { dtype = "bf16" }):t():dropout(0.5))
  end)

  it("drops other elements in each replay of a graph", function()
    local x, y = gk.ones({ 64 }), gk.zeros({ 64 })
    local step = gk.capture(function()
      y:copy_(x:dropout(0.5))
    end)
    local seen = {}
    for _ = 1, 5 do
      step()
      local key = table.concat(y:totable())
      assert.is_nil(seen[key])
      seen[key] = true
    end
  end)

  it("draws nothing when nothing is dropped", function()
    local state, x = gk.rng_state():totable(), gk.ones({ 3 })
    same({ 1, 1, 1 }, x:dropout(0))
    same({ 1, 1, 1 }, x:dropout(0.9, { training = false }))
    same(state, gk.rng_state())
    same({ 0, 0, 0 }, x:dropout(1))
    refuses("p must be from 0 to 1, got 1.5", gk.dropout, x, 1.5, { training = false })
  end)
end)
