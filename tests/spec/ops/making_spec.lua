local gk = require("gk")
local support = require("support")

local refuses = support.refuses

local function same(want, got)
  assert.same(want, got:totable())
end

support.on_each_device("making tensors", function(device)
  it("takes the shape, dtype and device of a model, unless told", function()
    local model = gk.ones({ 2, 3 }, { dtype = "bf16" }):t()
    gk.set_device("cpu")
    for name in ("zeros ones empty rand randn"):gmatch("%S+") do
      local t = gk[name .. "_like"](model)
      assert.same({ { 3, 2 }, "bf16", model:device() }, { t:shape(), t:dtype(), t:device() })
    end
    gk.set_device(device)
    same({ true, true }, gk.full_like(model[1], true, { dtype = "bool" }))
    same({ 0, 0 }, gk.zeros_like(model[1]))
    same({ 1, 1 }, gk.ones_like(model[1]))
  end)

  it("counts exactly with integers, up to an end that is left out", function()
    local most = math.maxinteger
    same({ most - 3, most - 1 }, gk.arange(most - 3, most, 2))
    same({ math.mininteger, -1, most - 1 }, gk.arange(math.mininteger, most, most))
    same({ 5, 3 }, gk.arange(5, 1, -2))
    same({ 254, 255 }, gk.arange(254, 256, { dtype = "u8" }))
    same({ 0, 1, 2 }, gk.arange(0, 2.5, { dtype = "i32" }))
    assert.same({ "i64", "f32" }, { gk.arange(1, 2):dtype(), gk.arange(1, 2.0):dtype() })
    same({ 1, 0.75, 0.5 }, gk.arange(1, 0.25, -0.25))
  end)

  it("meets both ends of a linspace exactly", function()
    for count = 2, 40 do
      local t = gk.linspace(0.1, 0.7, count, { dtype = "f64" })
      assert.same({ 0.1, 0.7 }, { t[1]:item(), t[-1]:item() })
    end
    same({ 3 }, gk.linspace(3, 9, 1))
    same({ -2, -0.5, 1, 2.5, 4 }, gk.linspace(-2, 4, 5))
  end)

  it("makes identity matrices and one-hot rows", function()
    same({ { 1, 0, 0 }, { 0, 1, 0 } }, gk.eye(2, 3))
    same({ { true }, { false } }, gk.eye(2, 1, { dtype = "bool" }))
    same({ { 0, 0, 1 }, { 1, 0, 0 } }, gk.one_hot({ 2, 0 }))
    assert.equal("f16", gk.one_hot({ 2, 0 }, { dtype = "f16" }):dtype())
  end)

  it("names a wrong argument", function()
    refuses("step must not be 0", gk.arange, 1, 2, 0)
    refuses("a step of 1 does not lead from 3 to 1", gk.arange, 3, 1)
    refuses("last must be finite, got inf", gk.arange, 0, math.huge)
    refuses("too many", gk.arange, 0, 1, 1e-300)
    refuses("step must be an integer for i64, got 0.5", gk.arange, 0, 2, 0.5, { dtype = "i64" })
    refuses("last value is 256, which does not fit u8", gk.arange, 250, 257, { dtype = "u8" })
    refuses("count must be at least 0, got -1", gk.linspace, 0, 1, -1)
    refuses("columns must be at least 0, got -2", gk.eye, 2, -2)
    refuses("ids holds 3, outside 0 .. 2", gk.one_hot, { 3 }, 3)
    refuses("ids holds -1", gk.one_hot, { -1 })
    refuses("classes must be given", gk.one_hot, {})
  end)
end)
