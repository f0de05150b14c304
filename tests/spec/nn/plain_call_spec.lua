-- layer(x) keeps no activations, and an error in a container names the layer.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local nn, fails, noise = gk.nn, support.fails, support.noise

-- Prints the peak of a plain call and of a forward, in activations, for each kind of model. It runs
-- by itself because collections are paced by Lua's heap, which busted makes large.
local PEAKS = [[
local nn, DEPTH, WIDTH = gk.nn, 48, 16
local x = gk.randn({ gk.device() == "cpu" and 2 ^ 14 or 2 ^ 19, WIDTH })
local sine = gk.op({ forward = function(t) return t:sin(), t end, backward = print })

local Block = nn.Module:extend("Block")
function Block:init() self.linear = nn.Linear(WIDTH, WIDTH) end
function Block:forward(t)
  local h, linear = self.linear:forward(t)
  return h:tanh(), { linear = linear, own = { h } }
end
function Block:backward() end

local function chain(make, step)
  local Chain = nn.Module:extend("Chain")
  function Chain:init()
    self.stages = {}
    for i = 1, DEPTH do self.stages[i] = make() end
  end
  function Chain:forward(t)
    local ctx = {}
    for i, stage in ipairs(self.stages) do t, ctx[i] = step(stage, t) end
    return t, ctx
  end
  return Chain()
end
local function of_layer(stage, t) return stage:forward(t) end
local function of_op(stage, t) return stage.forward(t) end
local function linear() return nn.Linear(WIDTH, WIDTH) end

for name, model in pairs({
  sequential = nn.Sequential(chain(linear).stages),
  sequential_blocks = nn.Sequential(chain(Block).stages),
  layers = chain(linear, of_layer),
  blocks = chain(Block, of_layer),
  ops = chain(function() return gk.gelu end, of_op),
  own_ops = chain(function() return sine end, of_op),
}) do
  local function peak(run)
    gk.trim_memory()
    gk.reset_peak()
    local before = gk.memory().live
    local y = run(model, x):sum():item()
    return (gk.memory().peak - before) / (4 * x:numel()), y
  end
  local plain, y = peak(model.__call)
  local kept, same_y = peak(model.forward)
  assert(y == same_y, name)
  print(name, plain, kept)
end
]]

local function class_with(forward)
  local Class = nn.Module:extend("Own")
  function Class:init(inner)
    self.inner = inner or nn.Linear(2, 2)
  end
  Class.forward = forward
  function Class:backward(ctx, dy)
    return self.inner:backward(ctx, dy)
  end
  return Class
end

support.on_each_device("a plain call", function(device)
  before_each(function()
    math.randomseed(4)
    gk.seed(4)
  end)

  it("peaks at a few activations, however deep the model", function()
    local result, models = scratch.run_gk({ "--device", device, "-e", PEAKS }), 0
    assert.same({ 0, "" }, { result.status, result.err })
    for name, plain, kept in result.out:gmatch("(%S+)\t(%S+)\t(%S+)") do
      assert.is_true(tonumber(kept) >= 48, name .. " keeps " .. kept)
      assert.is_true(tonumber(plain) <= (name == "sequential" and 3 or 9), name .. ": " .. plain)
      models = models + 1
    end
    assert.equal(6, models)
  end)

  it("of a built-in layer leaves only its result, which is that of forward", function()
    local x, layout = noise({ 2, 32, 64 }, "bf16"), gk.layout.causal({ rows = 32, block = 16 })
    for _, case in ipairs({ { nn.MoE(64, 64, 4), x }, { nn.Attention(64, 1), x, layout } }) do
      local want = case[1]:forward(table.unpack(case, 2)):totable()
      collectgarbage()
      local before = gk.memory().live
      local y = case[1](table.unpack(case, 2))
      assert.same(want, y:totable())
      y:free()
      assert.equal(before, gk.memory().live)
    end
  end)

  it("lets a forward read counts and scalars, use second results, and store tensors", function()
    local Pair = nn.Module:extend("Pair")
    function Pair.forward(_, x)
      return x, { x * 2 }
    end
    local Inner = class_with(function(self, x)
      local y, moe = self.inner:forward(x)
      return y, { moe = moe, x = x, mean = x:mean(), rows = x:size(1) }
    end)
    local runs, seen = 0, nil
    local Outer = class_with(function(self, x)
      runs = runs + 1
      local y, ctx = self.inner:forward(x)
      local _, top = gk.topk.forward(x, 1)
      seen = { ctx.moe.counts:sum(), ctx.mean, top.indices, select(2, Pair():forward(x))[1] }
      assert(
        ctx.rows == 2
          and ctx.absent == nil
          and top.counts == nil
          and ctx.moe.balance_loss:item() > 0
      )
      return gk.neg(self.inner:forward(y))
    end)
    Outer(Inner(nn.MoE(2, 4, 4)))(gk.tensor({ { 1, 2 }, { 4, 3 } }))
    collectgarbage()
    assert.same({ 4, 2.5 }, { seen[1]:item(), seen[2]:item() })
    assert.same(
      { { { 1 }, { 0 } }, { { 2, 4 }, { 8, 6 } } },
      { seen[3]:totable(), seen[4]:totable() }
    )
    assert.equal(1, runs)
  end)

  for title, forward in pairs({
    ["a layer's backward"] = function(self, x)
      local y, ctx = self.inner:forward(x)
      return self.inner:backward(ctx, y)
    end,
    ["an op's backward"] = function(_, x)
      local y, ctx = gk.exp.forward(x)
      return gk.exp.backward(ctx, y)
    end,
    ["an activation in a ctx"] = function(_, x)
      local Keeper = class_with(function(_, t)
        return t, { twice = t * 2 }
      end)
      return select(2, Keeper():forward(x)).twice
    end,
  }) do
    it("starts again, once, for a forward that needs " .. title, function()
      for _, uses_ctx in ipairs({ false, true }) do
        local runs, x = 0, noise({ 3, 2 })
        local Class = class_with(function(...)
          runs = runs + 1
          return forward(...)
        end)
        Class.uses_ctx = uses_ctx
        local model = nn.Sequential(Class())
        local want = model:forward(x):totable()
        local grad = model[1].inner:grad("bias"):clone()
        assert.same({ want, want }, { model(x):totable(), model(x):totable() })
        support.close(model[1].inner:grad("bias"), 3 * grad)
        assert.equal(3, runs)
      end
    end)
  end

  -- Each case runs three times by plain calls, and three times by forward, which drops nothing.
  local function round_trip(self, x)
    local y, ctx = self.inner:forward(x)
    return self.inner:backward(ctx, y)
  end
  local function second_result(make)
    return function(x, ...)
      return select(2, class_with(make)():forward(x, ...))
    end
  end
  local list_of = second_result(function(_, x)
    return x, { x * 2, x * 3 }
  end)
  local count, kept
  for title, forward in pairs({
    ["draws random numbers"] = function(self, x)
      return round_trip(self, x * gk.rand({ 2 }) * math.random())
    end,
    ["counts its calls"] = function(self, x)
      count, self.count, self.log[#self.log + 1] = count + 1, self.count + 1, true
      return round_trip(self, x * (count + self.count + #self.log))
    end,
    ["updates statistics"] = function(self, x)
      self.mean:mul_(0.5):add_(x:mean(1))
      self.peak = self.peak + x:max()
      return round_trip(self, x - self.mean + self.peak)
    end,
    ["writes to its input"] = function(self, x)
      return round_trip(self, x:mul_(2))
    end,
    ["swaps a weight"] = function(self, x)
      local weight = self.inner.weight
      self.inner.weight = weight * 2
      x = round_trip(self, x)
      self.inner.weight = weight
      return x
    end,
    ["makes a layer on first use"] = function(self, x)
      self.lazy = self.lazy or nn.Linear(2, 2)
      return round_trip(self, self.lazy(x) * gk.rand({ 2 }))
    end,
    ["catches errors"] = function(self, x)
      local succeeded, dx = pcall(round_trip, self, x)
      return succeeded and dx or x
    end,
    ["uses a ctx in a coroutine"] = function(self, x)
      local y, ctx = self.inner:forward(x)
      local succeeded, dx =
        coroutine.resume(coroutine.create(self.inner.backward), self.inner, ctx, y)
      return succeeded and dx or x
    end,
    ["keeps a ctx in an upvalue for its next call"] = function(self, x)
      x = kept and self.inner:backward(kept, x) or x
      x, kept = self.inner:forward(x)
      return x
    end,
    ["reads a dropout's mask"] = function(_, x)
      local y, ctx = gk.dropout.forward(x)
      return y + ctx.mask:to("f32")
    end,
    ["frees a by-product, and closes a ctx"] = function(_, x)
      local y, ctx = gk.topk.forward(x, 1)
      local _ <close> = ctx
      ctx.indices:free()
      return y + ctx.indices:to("f32")
    end,
    ["uses a second result that is the first"] = function(_, x)
      local h = second_result(function(_, t)
        t = t * 2
        return t, t
      end)(x)
      return gk.type(h) == "tensor" and x + h or x
    end,
    ["walks a list of second results"] = function(_, x)
      for _, t in next, list_of(x) do
        x = x + t
      end
      return x
    end,
    ["joins a list of second results"] = function(_, x)
      return gk.cat(list_of(x), 1)
    end,
    ["gets its own table back"] = function(_, x)
      local state = { h = x, gain = 1 }
      second_result(function(_, t, given)
        return t, given
      end)(x, state).gain = 5
      return x * state.gain
    end,
    ["raises an error about a table"] = function(self)
      self.log[#self.log + 1] = true
      error("wanted a number, got a table", 0)
    end,
  }) do
    it("gives the results of forward if that " .. title, function()
      local function run(method)
        gk.seed(1)
        math.randomseed(1)
        count, kept = 0, nil
        local layer, log = class_with(forward)(), {}
        layer.count, layer.log, layer.mean, layer.peak = 0, {}, gk.zeros({ 2 }), gk.zeros({})
        for i = 1, 3 do
          local succeeded, y = pcall(layer[method], layer, gk.randn({ 3, 2 }))
          log[i] = succeeded and y:totable() or y
        end
        local grad = layer.inner:grad("weight"):totable()
        return { log, #layer.log, grad, gk.rng_state():totable(), math.random() }
      end
      assert.same(run("forward"), run("__call"))
    end)
  end

  it("draws the same numbers if it is a later call that starts again", function()
    local layer = class_with(function(self, x, needs_ctx)
      x = x * gk.rand({ 2 }) * math.random()
      return needs_ctx and round_trip(self, x) or x
    end)()
    local x = layer(noise({ 3, 2 }))
    local function run(method)
      gk.seed(1)
      math.randomseed(1)
      return layer[method](layer, x, true):totable()
    end
    assert.same(run("forward"), run("__call"))
  end)

  it("fails rather than repeat a write that it cannot undo", function()
    local layer = class_with(function(self, x)
      self.large:add_(1)
      return round_trip(self, x)
    end)()
    layer.large = gk.zeros({ 20000 })
    support.refuses("having written to a tensor of 20000 elements", layer, noise({ 2 }))
    assert.equal(1, layer.large:max():item())
  end)

  it("keeps a ctx that a forward leaves in an upvalue", function()
    local last
    local layer = class_with(function(self, x)
      x, last = self.inner:forward(x)
      return x
    end)()
    local y = layer(noise({ 3, 2 }))
    assert.same({ 3, 2 }, layer:backward(last, y):shape())
  end)

  it("takes built-in layers that refer to each other", function()
    local a, b, x = nn.Linear(2, 2), nn.Linear(2, 2), noise({ 2 })
    a._twin, b._twin = b, a
    assert.same(a:forward(x):totable(), a(x):totable())
  end)

  it("tells a forward whether its ctx is wanted", function()
    local answers = {}
    local Asking = class_with(function(self, x)
      answers[#answers + 1] = self:needs_ctx()
      return self.inner:forward(x)
    end)
    local model = nn.Sequential(Asking(), nn.Recompute(Asking()))
    local y, ctx = model:forward(model(noise({ 2 })))
    model:backward(ctx, y)
    assert.same({ false, false, true, false, true }, answers)
  end)

  it("keeps the ctx of a layer that stores it for its backward", function()
    local layer = class_with(function(self, x)
      local y, ctx = self.inner:forward(x)
      self.last = { ctx }
      return y
    end)()
    local y = layer(noise({ 3, 2 }))
    assert.same({ 3, 2 }, layer:backward(layer.last[1], y):shape())
  end)

  it("says why a ctx that has escaped from it is of no use", function()
    local escaped
    local layer = class_with(function(self, x, leaks)
      local y, ctx = self.inner:forward(x)
      escaped = leaks and ctx
      return y
    end)()
    local y = layer(layer(noise({ 2 })), true)
    support.refuses("set uses_ctx = true", layer.backward, layer, escaped, y)
  end)

  it("affects no other coroutine, and nothing after its error", function()
    local layer = class_with(function(self, x)
      coroutine.yield()
      return self.inner:forward(x)
    end)()
    local resume = coroutine.wrap(layer.__call)
    resume(layer, noise({ 5 }))
    assert.is_true(gk.gradcheck(nn.Sequential(nn.Linear(2, 2), gk.gelu), noise({ 2 })))
    fails(resume, "x must have shape [..., 2]", "in layer inner")
    assert.is_true(gk.gradcheck(nn.Sequential(nn.Linear(2, 2), gk.gelu), noise({ 2 })))
  end)
end)

support.on_each_device("an error in a container", function()
  local Through = class_with(function(self, ...)
    local y, ctx = self.inner:forward(...)
    return y, ctx
  end)

  local function message_of(...)
    local succeeded, message = pcall(...)
    assert.is_false(succeeded)
    return message
  end

  it("names the path once", function()
    local model = nn.Sequential(nn.Linear(2, 3), nn.Recompute(Through(Through(nn.Linear(4, 2)))))
    local outer = Through(model)
    for _, run in ipairs({ outer.__call, outer.forward }) do
      local message = message_of(run, outer, noise({ 2 }))
      assert.matches("got [3] (in layer inner.2.inner.inner", message, 1, true)
      assert.equal(1, select(2, message:gsub("in layer", "")))
    end
  end)

  it("covers ops, backward passes and a script's own errors", function()
    local model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(gk.relu, gk.matmul))
    assert.matches("matmul: .*%(in layer 2%.2", message_of(model, noise({ 2 })))
    model = Through(nn.Sequential(nn.Linear(2, 2), nn.Attention(2, 1)))
    local y, ctx = model:forward(noise({ 1, 3, 2 }), gk.layout.causal({ rows = 3, block = 16 }))
    model.inner[2].qkv.weight:fill_(0)
    assert.matches(
      "written to.*%(in layer inner%.2%.qkv",
      message_of(model.backward, model, ctx, y)
    )
    local function helper()
      error("100% wrong")
    end
    model = Through(class_with(function()
      helper()
    end)())
    local lines = "called from .*plain_call_spec.lua:%d+, .*plain_call_spec.lua:%d+%)$"
    assert.matches(":%d+: 100%% wrong %(in layer inner; " .. lines, message_of(model, y))
  end)

  it("leaves other values, and the errors of a layer by itself, as they are", function()
    local raising, token = class_with(function(_, value)
      error(value, 0)
    end)(), {}
    assert.equal(token, message_of(Through(raising), token))
    assert.equal("stop", message_of(raising, "stop"))
    assert.matches("got %[3%]$", message_of(nn.Linear(2, 2), noise({ 3 })))
  end)

  it("is not misled by an error that a forward has caught", function()
    local model = nn.Sequential(class_with(function(self)
      pcall(self.inner.forward, self.inner, 1)
      error("later", 0)
    end)())
    assert.matches("^later %(in layer 1;", message_of(model, 1))
  end)
end)

support.on_each_device("a plain call whose forward catches errors", function()
  it("starts again if that forward has used a stand-in", function()
    local Slope = nn.Module:extend("Slope")
    function Slope.forward(_, x)
      local y, ctx = gk.exp.forward(x)
      local ok, slope = pcall(gk.exp.backward, ctx, y)
      return ok and slope or x
    end
    assert.same({ 1, 1 }, Slope()(gk.zeros({ 2 })):totable())
  end)
end)

-- Ctrl-C raises its error from a hook, and so at any instruction.
describe("an interrupt at any instruction", function()
  local Own = class_with(function(self, x)
    return self.inner:forward(x)
  end)

  local function each_interrupt(work, verify)
    local instructions = 0
    work()
    repeat
      instructions = instructions + 1
      local is_done = not support.is_interrupted(instructions, work)
      verify("after instruction " .. instructions)
    until is_done
    assert.is_true(instructions > 50)
  end

  it("of a call leaves no layer running", function()
    local x, linear, own = noise({ 2 }), nn.Linear(2, 2), Own()
    local failing, stand_in = nn.Sequential(nn.Linear(3, 3)), nil
    local leaking = class_with(function(self, leaks)
      local y, ctx = self.inner:forward(x)
      stand_in = leaks and ctx or nil
      return y
    end)()
    leaking(false) -- only a first call is searched for what has leaked
    leaking(true)
    local function verify(when)
      assert.is_true(linear:needs_ctx(), when)
      assert.matches("(in layer 1", select(2, pcall(failing, x)), 1, true)
      assert.equal("dropped ctx", tostring(stand_in), when)
    end
    each_interrupt(function()
      linear(x)
      own(x)
      own:forward(x)
    end, verify)
  end)

  it("of skip_init leaves later layers their values", function()
    each_interrupt(function()
      nn.skip_init(nn.Module)
    end, function(when)
      assert.is_true(pcall(nn.Linear(2, 2), noise({ 2 })), when)
    end)
  end)
end)
