-- What the cases' references leave out: infinities, NaN, large means, ties and wrong arguments.
local gk = require("gk")
local support = require("support")

local refuses = support.refuses

local INF, NAN = math.huge, 0 / 0

local function same(want, got)
  support.close(got, want, 0)
end

local function gradient(op, x, ...)
  local y, ctx = op.forward(x, ...)
  return (op.backward(ctx, gk.ones_like(y)))
end

support.on_each_device("formulas at their limits", function()
  local function ends()
    return gk.tensor({ -INF, -1e30, 1e30, INF, NAN })
  end

  it("give the limits of softplus and of GELU's tanh form", function()
    local relu = ends():relu():totable()
    same(relu, ends():softplus())
    same(relu, ends():gelu({ approximate = "tanh" }))
    same({ 0, 0, 1, 1, NAN }, gradient(gk.softplus, ends()))
    same({ 0, 0, 1, 1, NAN }, gradient(gk.gelu, ends(), { approximate = "tanh" }))
    assert.near(1, gk.tensor(-30):softplus():item() / math.exp(-30), 1e-6)
    assert.near(1, gk.tensor(1e-20):log1p():item() / 1e-20, 1e-6)
    refuses("approximate must be one of none, tanh", gk.gelu, ends(), { approximate = true })
  end)

  it("classify, and round ties to even", function()
    same({ 0, 0, 0, 0, 1 }, ends():isnan():to("f32"))
    same({ 1, 0, 0, 1, 0 }, ends():isinf():to("f32"))
    same({ 0, 1, 1, 0, 0 }, ends():isfinite():to("f32"))
    same({ -1, -1, 1, 1, 0 }, ends():sign())
    same({ -2, 0, 0, 2, 2 }, gk.tensor({ -1.5, -0.5, 0.5, 1.5, 2.5 }):round())
    assert.equal(math.maxinteger, gk.tensor(math.maxinteger, { dtype = "i64" }):floor():item())
  end)

  it("clamp with one bound, with crossed ones and with NaN", function()
    local x = gk.tensor({ -INF, 1, 2, NAN })
    same({ 1, 1, 2, NAN }, x:clamp(1))
    same({ -INF, 1, 1, NAN }, x:clamp(nil, 1))
    same({ 0, 0, 0, NAN }, x:clamp(5, 0))
    same({ NAN, NAN, NAN, NAN }, x:clamp(NAN, 1))
    same({ 0, 1, 1, 0 }, gradient(gk.clamp, x, 1, 2))
    same({ 1 }, gradient(gk.clamp, gk.tensor({ 0.1 }, { dtype = "bf16" }), nil, 0.1))
    local y, ctx = gk.clamp.forward(x, gk.tensor(INF))
    same(3, (select(2, gk.clamp.backward(ctx, gk.ones_like(y)))))
    assert.same({ 0.5, 1 }, gk.arange(2):clamp(0.5):totable())
    refuses("there must be a min or a max", gk.clamp, x)
    refuses("max is 300, which does not fit u8", gk.clamp, x:to("u8"), 0, 300)
    refuses("min of shape [3] does not broadcast", gk.clamp, x, gk.ones({ 3 }))
  end)

  it("keep a variance exact beside a large mean", function()
    same(0.25, gk.tensor({ 1e7, 1e7 + 1 }):var({ correction = 0 }))
    same(1, (gk.arange(3) + (1 << 60)):std())
    same({ NAN, NAN }, gk.ones({ 2, 1 }):var(2))
    same({ NAN, NAN }, gk.ones({ 2, 0 }):std(2))
    same({ 0, 0 }, gradient(gk.std, gk.ones({ 2 })))
    refuses("correction must be finite", gk.var, gk.ones({ 2 }), { correction = INF })
  end)

  it("take every kind of norm, with no gradient at 0", function()
    local x = gk.tensor({ -4, 0, 4, 2 })
    for p, want in pairs({ [0] = 3, [1] = 10, [2] = 6, [INF] = 4, [-INF] = 0 }) do
      same(want, x:norm(p))
      same({ 0, 0 }, gradient(gk.norm, gk.zeros({ 2 }), p))
    end
    same({ -0.5, 0, 0.5, 0 }, gradient(gk.norm, x, INF))
    same({ 6 }, x:norm({ keepdim = true }))
    same(60000, gk.full({ 4 }, 30000, { dtype = "f16" }):norm())
    refuses("no elements to choose from", gk.norm, gk.ones({ 0 }), INF)
  end)

  it("reduce any set of axes, empty ones too", function()
    local x = gk.arange(24):reshape({ 2, 3, 4 })
    assert.same({ { { 60 }, { 92 }, { 124 } } }, x:sum({ -1, 1 }, { keepdim = true }):totable())
    assert.equal(276, x:sum({}):item())
    assert.same({ false, true }, { gk.ones({ 0 }):any():item(), gk.zeros({ 0 }):all():item() })
    assert.is_true(gk.tensor({ NAN }):all():item())
    refuses("names axis 3 twice", gk.sum, x, { 3, -1 })
    refuses('has the key "keepdim"', gk.sum, x, { 1, keepdim = true })
  end)

  it("keep running sums exact past the precision of their dtype", function()
    same(70144, gk.ones({ 70144 }, { dtype = "bf16" }):cumsum(1)[-1])
    same({ 1, INF, INF, NAN }, gk.tensor({ 1, INF, 1, -INF }):cumsum(1))
  end)

  it("give a binary cross-entropy of 0 for a certain and right logit", function()
    local loss = gk.binary_cross_entropy_with_logits
    local x = gk.tensor({ -INF, INF, -INF, NAN })
    local target = gk.tensor({ 0, 1, 1, 1 }, { dtype = "bool" })
    same({ 0, 0, INF, NAN }, loss(x, target, { reduction = "none" }))
    same({ 0, 0, -1, NAN }, gradient(loss, x, target, { reduction = "sum" }))
    refuses("target must have shape [4, 1], got [4]", gk.mse_loss, x:unsqueeze(2), x)
    refuses("weight of shape [3] does not broadcast", loss, x, target, { weight = gk.ones({ 3 }) })
    refuses("label_smoothing must be from 0 to 1, got 2", gk.cross_entropy, x, gk.arange(1)[1], {
      label_smoothing = 2,
    })
  end)
end)
