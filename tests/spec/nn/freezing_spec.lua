local gk = require("gk")
local support = require("support")

local nn, noise, refuses = gk.nn, support.noise, support.refuses
local names = support.parameter_names

local function backward_of(layer, ...)
  local y, ctx = layer:forward(...)
  return layer:backward(ctx, y)
end

-- Each gives a layer and the arguments of its forward.
local function built_in_layers()
  local window = gk.layout.window({ rows = 32, block = 16, left = 5, right = 0 })
  local x = noise({ 1, 32, 32 })
  return {
    { nn.Linear(32, 32), x },
    { nn.GroupedLinear(32, 32, 2, { act = "silu" }), x[1], { 12, 20 } },
    { nn.SparseLinear(window), x },
    { nn.MoE(32, 16, 4, { balance = 0.1 }), x },
    { nn.Attention(32, 2, { bias = true }), x, window },
    { nn.Embedding(5, 32), { 1, 4, 1 } },
    { nn.Embedding(5, 32, { sparse = true }), { 1, 4, 1 } },
    { nn.RMSNorm(32), x },
    { nn.LayerNorm(32), x },
    { nn.GroupNorm(4, 32), x },
  }
end

support.on_each_device("frozen parameters", function()
  before_each(function()
    math.randomseed(7)
    gk.seed(7)
  end)

  it("leave the other gradients of every built-in layer as they were", function()
    local function gradients(layer, ...)
      layer:zero_grad()
      local dx = backward_of(layer, ...)
      local all = { dx = dx }
      for _, p in ipairs(layer:parameters()) do
        all[p.name] = p.grad:clone()
      end
      return all
    end
    for _, case in ipairs(built_in_layers()) do
      local layer, want = case[1], gradients(table.unpack(case))
      for _, name in ipairs(names(layer)) do
        layer:freeze(name)
        local got = gradients(table.unpack(case))
        assert.is_nil(got[name])
        got[name] = want[name]
        for key, grad in pairs(want) do
          support.close(got[key], grad, 1e-6, layer.name .. " " .. key)
        end
        layer:unfreeze()
      end
    end
  end)

  it("have no gradient memory, and give up what they had", function()
    for _, case in ipairs(built_in_layers()) do
      local layer = case[1]:freeze()
      gk.scope(backward_of, table.unpack(case)) -- a layout makes its tables
      local before = support.live_bytes()
      layer:unfreeze()
      gk.scope(backward_of, table.unpack(case))
      assert.is_true(support.live_bytes() > before)
      layer:freeze()
      gk.scope(backward_of, table.unpack(case))
      layer:zero_grad()
      assert.equal(before, support.live_bytes())
    end
  end)

  it("get no gradient even for a moment", function()
    local Own = nn.Linear:extend("Own")
    function Own:backward(ctx, dy)
      return (gk.matmul.backward_into(ctx, dy, nil, self:grad("weight"), self:grad("bias")))
    end
    local x, gradient_bytes = noise({ 1, 1024 }), 2048 * 1024 * 4 -- of each layer's weights
    for _, case in ipairs({
      { nn.Linear(1024, 2048), x },
      { Own(1024, 2048), x },
      { nn.GroupedLinear(1024, 2048, 1), x, { 1 } },
      { nn.MoE(1024, 512, 4), x },
      { nn.Embedding(2048, 1024), { 3 } },
    }) do
      local layer = case[1]:freeze()
      local y, ctx = layer:forward(table.unpack(case, 2))
      local before = support.live_bytes()
      gk.reset_peak()
      layer:backward(ctx, y)
      assert.is_true(gk.memory().peak - before < gradient_bytes, layer.name)
    end
  end)

  it("suit a backward pass that adds to its gradients by hand", function()
    local Gain = nn.Module:extend("Gain")
    function Gain:init()
      self:add_parameter("gain", gk.full({ 2 }, 3))
    end
    function Gain:forward(x)
      return x * self.gain, x
    end
    function Gain:backward(x, dy)
      local grad, sum = self:grad("gain"), (x * dy):sum(1)
      grad:narrow(1, 1, 1):add_(sum[1])
      grad[2] = grad[2] + sum[2]
      return dy * self.gain
    end
    local layer = Gain()
    assert.is_true(gk.gradcheck(layer, noise({ 3, 2 })))
    assert.is_true(gk.gradcheck(layer:freeze(), noise({ 3, 2 })))
    refuses("frozen, so it has no gradient", function()
      return layer:grad("gain"):sum()
    end)
  end)

  it("are picked by name or by a function, stay in the state, and print", function()
    local model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.Linear(2, 3))
    model[3].weight = model[1].weight
    model:freeze("3")
    assert.same({ "2.weight", "2.bias" }, names(model))
    model:freeze():unfreeze(function(p)
      return p.name:find("bias")
    end)
    assert.same({ "2.bias", "3.bias" }, names(model))
    assert.same({ "1.weight", "2.weight", "2.bias", "3.bias" }, names(model, { all = true }))
    local first = model:parameters({ all = true })[1]
    assert.same({ true, nil }, { first.frozen, first.grad })
    assert.is_not_nil(model:state()["2.weight"])
    assert.matches("%) frozen\n.*%) frozen: weight\n", tostring(model))
    assert.same({ true, false }, { model:is_frozen("3.weight"), model:is_frozen("3") })
    model[2].weight = noise({ 2, 2 })
    assert.is_true(model[2]:is_frozen("weight"))
    refuses('which must name a parameter or a layer, got "2.w"', model.freeze, model, "2.w")
    refuses("which must be a name, a function or nil, got true", model.freeze, model, true)
  end)

  it("rest under an optimiser, even a captured one, and train again when unfrozen", function()
    local model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), noise({ 4, 2 })
    local optimizer = gk.optim.AdamW(model:parameters(), { weight_decay = 0.5, clip = 1 })
    local step = gk.capture(function()
      backward_of(model, x)
      optimizer:step()
      optimizer:zero_grad()
    end)
    local function moved()
      local before = { model[1].weight:clone(), model[2].weight:clone() }
      for _ = 1, 3 do
        step()
      end
      return support.array(2, function(i)
        return (before[i] - model[i].weight):abs():sum():item() > 0
      end)
    end
    assert.same({ true, true }, moved())
    model:freeze("1")
    assert.same({ false, true }, moved())
    collectgarbage()
    model:freeze():unfreeze("1")
    assert.same({ true, false }, moved())
    backward_of(model, x)
    optimizer:step()
    local grads = model:parameters()
    local norm = ((grads[1].grad ^ 2):sum() + (grads[2].grad ^ 2):sum()):sqrt()
    support.close(optimizer:grad_norm(), norm)
  end)

  it("get no optimiser state, and are missed if they are unfrozen later", function()
    local model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)):freeze("1")
    local list = model:parameters({ all = true })
    local optimizer = gk.optim.AdamW(list)
    assert.is_nil(optimizer:state()["1.weight.momentum"])
    assert.is_not_nil(optimizer:state()["2.weight.momentum"])
    gk.dist.broadcast_parameters(list)
    gk.dist.average_gradients(list)
    model[1]:to("bf16")
    optimizer:step()
    optimizer = gk.optim.AdamW(model:parameters())
    backward_of(model:unfreeze(), noise({ 2 }))
    refuses("1.weight was unfrozen after the parameters were listed", optimizer.step, optimizer)
    refuses("not empty or all frozen", gk.optim.SGD, model:freeze():parameters())
  end)
end)
