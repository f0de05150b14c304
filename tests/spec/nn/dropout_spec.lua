local gk = require("gk")
local support = require("support")

local nn = gk.nn

support.on_each_device("nn.Dropout", function()
  it("drops until eval, at any depth and under a wrapper, and again after train", function()
    local own = nn.Module:extend("Own")()
    own.training = true
    local model = nn.Sequential(nn.Recompute(nn.Sequential(nn.Dropout(0.75))), gk.relu)
    model.own = own
    local x = gk.ones({ 1000 })
    assert.equal(4, model(x):max():item())
    assert.equal(model, model:eval())
    assert.is_true(model(x):eq(1):all():item())
    assert.same({ false }, { own.training, model.training })
    assert.matches("Dropout(0.75, off)", tostring(model), 1, true)
    local y, ctx = model:train():forward(x)
    assert.is_true(y:eq(0):any():item())
    assert.same(y:totable(), model:backward(ctx, x):totable())
  end)

  it("names a wrong argument, as the op does in a Sequential", function()
    support.refuses("Dropout: p must be from 0 to 1, got 10", nn.Dropout, 10)
    support.refuses("mode must be true or false, got 0", nn.Module.train, nn.Dropout(), 0)
    support.refuses("p must be a number, got nil", nn.Sequential(gk.dropout), gk.ones({ 2 }))
  end)
end)
