-- Buffers, layer:to, skip_init, and the ways of loading a state.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local nn, fails, noise, refuses = gk.nn, support.fails, support.noise, support.refuses

-- Subtracts a running mean, and counts its calls.
local Centre = nn.Module:extend("Centre")

function Centre:init(width)
  self.linear = nn.Linear(width, width)
  self:add_buffer("mean", gk.zeros({ width }))
  self:add_buffer("calls", gk.zeros({}, { dtype = "i64" }))
  self:add_buffer("table", gk.ones({ width }), { persistent = false })
end

function Centre:forward(x)
  self.mean = 0.5 * self.mean + 0.5 * x:mean(1)
  self.calls:add_(1)
  return self.linear:forward(x - self.mean)
end

function Centre:backward(ctx, dy)
  return self.linear:backward(ctx, dy)
end

local function names(state)
  local list = {}
  for name in pairs(state) do
    list[#list + 1] = name
  end
  table.sort(list)
  return list
end

local function values(layer)
  local all = {}
  for name, t in pairs(layer:state()) do
    all[name] = { t:dtype(), t:totable() }
  end
  return all
end

local function every_layer(dtype)
  local options = { dtype = dtype }
  local layout = gk.layout.window({ rows = 32, block = 16, left = 3, right = 0 })
  local model = nn.Sequential(
    nn.Embedding(9, 32, options),
    nn.LayerNorm(32, options),
    nn.SparseLinear(layout, options),
    nn.MoE(32, 8, 4, { dtype = dtype, parallel = "experts" }),
    nn.Linear(32, 9, options)
  )
  model[5].weight = model[1].weight
  model.attention, model.grouped = nn.Attention(32, 2, options), nn.GroupedLinear(3, 4, 2, options)
  return model
end

local function seed()
  math.randomseed(3)
  gk.seed(3)
end

support.on_each_device("buffers", function()
  local path = scratch.folder_per_test()
  before_each(seed)

  it("are saved and loaded, but not trained", function()
    local model, copy = nn.Sequential(Centre(2)), nn.Sequential(Centre(2))
    model(gk.tensor({ { 2, 4 } }))
    assert.same({ "1.calls", "1.linear.bias", "1.linear.weight", "1.mean" }, names(model:state()))
    assert.equal(2, #model:parameters({ all = true }))
    gk.save(path("state.safetensors"), model:state())
    copy:load_state(gk.load(path("state.safetensors")))
    assert.same({ { 1, 2 }, 1 }, { copy[1].mean:totable(), copy[1].calls:item() })
    refuses("the state lacks calls, mean", copy[1].load_state, copy[1], {
      ["linear.weight"] = noise({ 2, 2 }),
      ["linear.bias"] = noise({ 2 }),
    })
  end)

  it("outlive scopes, and may be assigned under an optimiser or a graph", function()
    local layer, x = Centre(2), gk.tensor({ { 8, 16 } })
    local optimizer = gk.optim.SGD(layer:parameters())
    local step = gk.capture(function()
      gk.scope(function()
        local y, ctx = layer:forward(x)
        layer:backward(ctx, y)
        optimizer:step()
      end)
    end)
    for _ = 1, 3 do
      step()
    end
    assert.same({ { 7, 14 }, 3 }, { layer.mean:totable(), layer.calls:item() })
  end)

  it("explain wrong arguments", function()
    local layer = Centre(2)
    refuses("Centre: mean must be a tensor, got 1", layer.add_buffer, layer, "mean", 1)
    refuses("mean is a buffer, and cannot", layer.add_parameter, layer, "mean", noise({ 2 }))
    refuses("bias is a parameter", layer.add_buffer, layer.linear, "bias", noise({ 2 }))
    refuses("mean is a buffer, which has no gradient", layer.grad, layer, "mean")
  end)
end)

support.on_each_device("layer:to", function(device)
  before_each(seed)

  it("casts parameters and float buffers, and keeps ties, gradients and freezing", function()
    local model = every_layer()
    model.centre = Centre(2)
    model[2]:freeze()
    model[1]:grad("weight"):fill_(3)
    local rounded = model[3].weight:to("bf16"):totable()
    assert.equal(model, model:to("bf16"))
    for name, t in pairs(model:state()) do
      assert.equal(name == "centre.calls" and "i64" or "bf16", t:dtype())
    end
    assert.equal("bf16", model.centre.table:dtype())
    assert.same(rounded, model[3].weight:totable())
    assert.is_true(rawequal(model[1].weight, model[5].weight))
    assert.equal(3, model[5]:grad("weight"):min():item())
    assert.same({ true, false }, { model[2]:is_frozen(), model[3]:is_frozen() })
  end)

  it("moves between devices", function()
    local layer = Centre(2)
    local before = values(layer)
    for _, target in ipairs({ "cpu", device }) do
      layer:to({ device = target })
      local where = { layer.table:device(), layer.calls:device(), layer.linear.bias:device() }
      assert.same({ target, target, target }, where)
      assert.equal(target, layer.linear:grad("weight"):device())
      assert.same(before, values(layer))
    end
  end)

  it("changes nothing that is in place, and else tells an optimiser", function()
    local layer = nn.Linear(2, 2)
    local weight, optimizer = layer.weight, gk.optim.SGD(layer:parameters())
    layer:to(device, "f32")
    assert.is_true(rawequal(weight, layer.weight))
    optimizer:step()
    layer:to("f16")
    refuses("weight was replaced", optimizer.step, optimizer)
  end)

  it("needs room for one more tensor, and not for a second model", function()
    local model = nn.Sequential(support.array(16, function()
      return nn.Linear(256, 256, { dtype = "f16" })
    end))
    gk.set_memory_limit(support.live_bytes() + 3 * 256 * 256 * 2)
    local succeeded, message = pcall(model.to, model, "bf16")
    gk.set_memory_limit(nil)
    assert(succeeded, message)
    assert.equal("bf16", model[16].weight:dtype())
  end)

  it("explains wrong arguments", function()
    local layer = nn.Linear(2, 2)
    refuses('or a dtype (f32, f16, bf16), got "i32"', layer.to, layer, "i32")
    refuses('a second dtype, "f32"', layer.to, layer, "f16", "f32")
    refuses("cuda:15", layer.to, layer, "f16", "cuda:15")
    assert.equal("f32", layer.weight:dtype())
  end)
end)

support.on_each_device("skip_init", function()
  before_each(seed)

  it("draws no number, and takes no memory for the weights", function()
    local generator, before = gk.rng_state():totable(), support.live_bytes()
    nn.skip_init(every_layer)
    gk.reset_peak()
    local huge = nn.skip_init(nn.Linear, 2 ^ 20, 2 ^ 20)
    huge:zero_grad()
    assert.equal(2 ^ 40, huge:parameters()[1].value:numel())
    assert.is_true(gk.memory().peak - before < 2 ^ 16)
    assert.same(generator, gk.rng_state():totable())
    assert.matches("Linear(1048576, 1048576", tostring(huge:to("bf16")), 1, true)
  end)

  for _, assign in ipairs({ false, true }) do
    it(("gives the saved model, with assign = %s"):format(assign), function()
      local saved, model = every_layer("bf16"), nn.skip_init(every_layer, "bf16")
      model:load_state(saved:state(), { assign = assign })
      assert.same(values(saved), values(model))
      assert.same(saved({ 1, 8, 3 }):totable(), model({ 1, 8, 3 }):totable())
      assert.is_true(rawequal(model[1].weight, model[5].weight))
      saved[1].weight:fill_(0)
      assert.equal(assign, model[1].weight:abs():sum():item() == 0)
    end)
  end

  it("refuses to use a weight that was never loaded", function()
    local model = nn.skip_init(function()
      return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    end)
    model:load_state(
      { ["1.weight"] = noise({ 2, 2 }), ["1.bias"] = noise({ 2 }) },
      { partial = true }
    )
    fails(function()
      model(noise({ 2 }))
    end, "weight has no values", "in layer 2")
    refuses("SGD: 2.weight has no values", gk.optim.SGD, model:parameters())
    local other = nn.Linear(2, 2)
    refuses("the state's bias has no values", other.load_state, other, model[2]:state())
    local direct = model[2].weight:sum():item()
    assert.is_true(direct ~= direct)
  end)

  it("lets an init write to its layers' weights", function()
    local Scaled = nn.Module:extend("Scaled")
    function Scaled:init()
      self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)
      self.a.weight:mul_(0.5)
      for _, parameter in ipairs(self.b:parameters()) do
        parameter.value:fill_(0)
      end
    end
    local before, layer = support.live_bytes(), nn.skip_init(Scaled)
    assert.is_true(support.live_bytes() - before < 64 * 64 * 4)
    refuses("has no values", layer.b, noise({ 64 }))
    local saved = Scaled()
    layer:load_state(saved:state())
    assert.same(values(saved), values(layer))
  end)

  it("ends with its function, even if that fails", function()
    refuses("in_features must be", nn.skip_init, nn.Linear, -1, 1)
    refuses("make must return a layer, got 3", nn.skip_init, math.abs, 3)
    refuses("make must be a layer's class", nn.skip_init, nn.Linear(1, 1))
    assert.is_true(math.abs(nn.Linear(1, 1).weight:item()) <= 1)
  end)
end)

support.on_each_device("load_state with assign", function()
  before_each(seed)

  it("takes the state's memory and dtype, and not its owner's gradients", function()
    local source = nn.Linear(512, 512, { dtype = "f16" })
    local layer = nn.skip_init(nn.Linear, 512, 512):freeze("bias")
    local before = support.live_bytes()
    gk.reset_peak()
    gk.scope(layer.load_state, layer, source:state(), { assign = true })
    assert.equal(before, gk.memory().peak)
    assert.same(values(source), values(layer))
    assert.same({ true, false }, { layer:is_frozen("bias"), source:is_frozen("bias") })
    assert.is_false(rawequal(layer:grad("weight"), source:grad("weight")))
  end)

  it("ties nothing that was apart", function()
    local t = noise({ 2 })
    local layer = nn.LayerNorm(2)
    layer:load_state({ weight = t, bias = t }, { assign = true })
    layer.bias:fill_(5)
    assert.is_true(layer.weight:max():item() <= 1)
  end)

  it("changes nothing if a tensor cannot be a parameter", function()
    local layer = nn.LayerNorm(2)
    local state = { bias = noise({ 2 }), weight = gk.arange(2) }
    refuses("the dtype of weight must be", layer.load_state, layer, state, { assign = true })
    assert.same({ 0, 0 }, layer.bias:totable())
  end)
end)

describe("gk.dist.broadcast_parameters", function()
  it("sends all of a layer's state, in one order on every rank", function()
    local layer, name_of, sent = Centre(2):freeze("linear.weight"), {}, {}
    for name, t in pairs(layer:state()) do
      name_of[t] = name
    end
    local broadcast = gk.dist.broadcast_
    finally(function()
      gk.dist.broadcast_ = broadcast
    end)
    function gk.dist.broadcast_(t)
      sent[#sent + 1] = name_of[t] or "another tensor"
    end
    gk.dist.broadcast_parameters(layer:parameters())
    assert.same({ "linear.bias", "linear.weight", "calls", "mean" }, sent)
  end)
end)
