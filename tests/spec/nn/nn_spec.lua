local gk = require("gk")
local support = require("support")

local nn, close, refuses, noise = gk.nn, support.close, support.refuses, support.noise
local names = support.parameter_names

-- A user's layer: x + scale * linear(norm(x)).
local Block = nn.Module:extend("Block")

function Block:init(width)
  self.norm = nn.RMSNorm(width)
  self:add_parameter("scale", gk.full({}, 0.5))
  self.branches = { nn.Linear(width, width, { bias = false }) }
end

function Block:forward(x)
  local normed, norm = self.norm:forward(x)
  local branch, linear = self.branches[1]:forward(normed)
  local scaled, product = gk.mul.forward(branch, self:cast("scale", x))
  return x + scaled, { norm = norm, linear = linear, product = product }
end

function Block:backward(ctx, dy)
  local dbranch = gk.mul.backward_into(ctx.product, dy, nil, self:grad("scale"))
  return dy + self.norm:backward(ctx.norm, self.branches[1]:backward(ctx.linear, dbranch))
end

support.on_each_device("layers", function(device)
  before_each(function()
    math.randomseed(11)
    gk.seed(11)
  end)

  it("Linear computes x weight^T + bias, and adds up its gradients", function()
    local layer = nn.Linear(2, 6 / 2)
    layer:load_state({
      weight = gk.tensor({ { 1, 0 }, { 0, 1 }, { 1, 1 } }),
      bias = gk.tensor({ 0, 0, 10 }),
    })
    assert.same({ 1, 2, 13 }, layer(gk.tensor({ 1, 2 })):totable())
    local y, first = layer:forward(gk.tensor({ { 1, 2 }, { 3, 4 } }))
    local _, second = layer:forward(gk.tensor({ { { 10, 20 } } }, { dtype = "bf16" }))
    assert.same({ { 2, 2 }, { 2, 2 } }, layer:backward(first, gk.ones(y:shape())):totable())
    assert.equal("bf16", layer:backward(second, gk.ones({ 1, 1, 3 })):dtype())
    assert.same({ 14, 26 }, layer:grad("weight")[1]:totable())
    assert.same({ 3, 3, 3 }, layer:grad("bias"):totable())
    layer:zero_grad()
    assert.same({ 0, 0, 0 }, layer:grad("bias"):totable())
  end)

  it("starts uniform in ±1/sqrt(in_features)", function()
    local layer = nn.GroupedLinear(16, 32, 8, { dtype = "bf16" })
    assert.same({ { 8, 32, 16 }, { 8, 32 } }, { layer.weight:shape(), layer.bias:shape() })
    assert.same({ "bf16", "f32" }, { layer.weight:dtype(), layer:grad("weight"):dtype() })
    close({ layer.weight:max():item(), layer.weight:min():item() }, { 0.25, -0.25 }, 0.01)
  end)

  it("has the gradients of finite differences", function()
    local x = noise({ 2, 3, 4 })
    for _, layer in ipairs({
      nn.Linear(4, 3),
      nn.RMSNorm(4),
      nn.LayerNorm(4),
      nn.LayerNorm(4, { bias = false }),
      Block(4),
    }) do
      assert.is_true(gk.gradcheck(layer, x))
      assert.equal(0, layer:parameters()[1].grad:abs():sum():item())
    end
    local model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3), gk.gelu, nn.Linear(3, 2))
    assert.is_true(gk.gradcheck(model, { 0, 4, 4, 2 }))
  end)

  it("lets gradcheck name a parameter whose gradient was forgotten", function()
    local Forgetful = nn.Linear:extend("Forgetful")
    function Forgetful:backward(ctx, dy)
      return (gk.matmul.backward_into(ctx, dy, nil, self:grad("weight")))
    end
    refuses(
      "the gradient of parameter bias is wrong",
      gk.gradcheck,
      Forgetful(2, 2),
      noise({ 3, 2 })
    )
  end)

  it("GroupedLinear applies each group's own layer", function()
    local layer, x = nn.GroupedLinear(4, 3, 3, { act = "silu" }), noise({ 5, 4 })
    local last =
      gk.matmul(x:narrow(1, 3, 3), layer.weight[3], { trans_b = true, bias = layer.bias[3] })
    close(layer(x, { 2, 0, 3 }):narrow(1, 3, 3), gk.silu(last))
    assert.is_true(
      gk.gradcheck(nn.Sequential({ layer, gk.sigmoid, nn.GroupedLinear(3, 2, 3) }), x, { 2, 0, 3 })
    )
  end)

  it("does not round a norm's weight, or a bias, to the input's type", function()
    local x, fine = gk.tensor({ { 1, -1 } }, { dtype = "bf16" }), 1 + 2 ^ -10
    local grouped, norm = nn.GroupedLinear(2, 1, 1), nn.LayerNorm(2, { eps = 0 })
    local sparse = nn.SparseLinear(gk.layout.full({ rows = 1, cols = 2, block = 16 }))
    for _, layer in ipairs({ grouped, sparse }) do
      layer.weight:fill_(0):narrow(3, 2, 1):fill_(1)
      layer.bias:fill_(fine)
    end
    assert.same({ 2 ^ -10, 2 ^ -10 }, { grouped(x, { 1 }):item(), sparse(x):item() })
    norm.weight:fill_(fine)
    norm.bias:fill_(-1)
    assert.equal(2 ^ -10, norm(x)[1][1]:item())
    local rms = nn.RMSNorm(64)
    rms.weight:copy_(gk.randn({ 64 }))
    x = noise({ 4, 64 }, "bf16")
    assert.same(gk.rms_norm(x, rms.weight, { eps = rms.eps }):totable(), rms(x):totable())
  end)

  it("lists parameters in the order in which they were set, and prints its settings", function()
    local model = nn.Sequential(Block(4), gk.relu, nn.Linear(4, 2))
    assert.same(
      { "1.norm.weight", "1.scale", "1.branches.1.weight", "3.weight", "3.bias" },
      names(model)
    )
    local text = [[
Sequential()
  1: Block()
    norm: RMSNorm(4, eps = 1e-05, dtype = f32, device = D)
    branches.1: Linear(4, 4, bias = false, dtype = f32, device = D)
  2: op: gk.relu
  3: Linear(4, 2, bias = true, dtype = f32, device = D)]]
    assert.equal(text:gsub("= D", "= " .. device), tostring(model))
  end)

  it("gives a shared weight one name and one gradient", function()
    local model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, { bias = false }))
    model[2].weight = model[1].weight
    assert.same({ "1.weight" }, names(model))
    assert.is_true(gk.gradcheck(model, { 1, 3 }))
  end)

  it("loads all of a state or none of it", function()
    local layer, source = nn.Linear(2, 3), nn.Linear(2, 3, { dtype = "f16", device = "cpu" })
    local before, state, load = layer.weight:totable(), source:state(), layer.load_state
    refuses(
      "Linear:load_state: the state lacks bias; it has b",
      load,
      layer,
      { weight = state.weight, b = state.bias }
    )
    refuses(
      "bias must have shape [3], got []",
      load,
      layer,
      { weight = state.weight, bias = gk.ones({}) }
    )
    state.step = gk.ones({})
    refuses("the state also has step", load, layer, state)
    assert.same(before, layer.weight:totable())
    layer:load_state(state, { strict = false })
    assert.same(source.weight:totable(), layer.weight:totable())
  end)

  it("trains in scopes and graphs, with steady memory", function()
    local model, x, live = nil, noise({ 16, 4 }), nil
    gk.scope(function()
      model = nn.Sequential(nn.Linear(4, 16), gk.relu, nn.Linear(16, 4))
    end)
    local opt = gk.optim.AdamW(model:parameters(), { lr = 0.02, clip = 1 })
    local function train()
      local y, ctx = model:forward(x)
      model:backward(ctx, y - x)
      opt:step()
      opt:zero_grad()
    end
    local step = gk.capture(function()
      gk.scope(train)
    end)
    for i = 1, 100 do
      step()
      live = i == 3 and gk.memory().live or live
    end
    assert.is_true(gk.memory().live <= live)
    assert.is_true((model(x) - x):abs():mean():item() < 0.05)
  end)

  it("explains wrong arguments, at the caller's line", function()
    local layer = nn.Linear(2, 3)
    refuses("Linear: in_features must be an integer of at least 0, got 2.5", nn.Linear, 2.5, 1)
    refuses(
      'unknown option "biases"; the options are bias, device, dtype',
      nn.Linear,
      1,
      1,
      { biases = true }
    )
    refuses('dtype must be one of f32, f16, bf16, got "i32"', nn.RMSNorm, 1, { dtype = "i32" })
    refuses(
      'act must be one of relu, sigmoid, silu, gelu, got "tanh"',
      nn.GroupedLinear,
      1,
      1,
      1,
      { act = "tanh" }
    )
    refuses("Linear: x must have shape [..., 2], got [2, 3]", layer, gk.ones({ 2, 3 }))
    refuses("the dtype of x must be one of", layer, gk.ones({ 2 }, { dtype = "i64" }))
    refuses("Sequential: stage 2 must be an op or a layer, got nil", nn.Sequential, layer, nil)
    refuses("stage 1 must be an op or a layer", nn.Sequential, nn.Linear)
    refuses("call its methods with a colon", layer.parameters)
    refuses("Bare: the class defines no forward", nn.Module:extend("Bare")(), 1)
    refuses("nn_spec.lua:", function()
      nn.Linear(-1, 1)
    end)
  end)
end)
