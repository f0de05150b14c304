local gk = require("gk")
local support = require("support")

local nn, noise, refuses = gk.nn, support.noise, support.refuses

-- x + down(mask * gelu(up(x - shift))), with a random mask and a shift that each call moves.
local Block = nn.Module:extend("Block")

function Block:init(width, hidden)
  self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
  self:add_buffer("shift", gk.zeros({ width }))
end

function Block:forward(x)
  local ctx, h = {}, x - self.shift
  self.shift:add_(0.25)
  h, ctx.up = self.up:forward(h)
  h, ctx.gelu = gk.gelu.forward(h)
  ctx.mask = gk.rand(h:shape()):lt(0.5):to("f32")
  h, ctx.down = self.down:forward(h * ctx.mask)
  return x + h, ctx
end

function Block:backward(ctx, dy)
  local dh = self.down:backward(ctx.down, dy) * ctx.mask
  return dy + self.up:backward(ctx.up, gk.gelu.backward(ctx.gelu, dh))
end

local function same(value)
  return value
end

local function stack(wrap, count, width, hidden)
  return nn.Sequential(support.array(count, function()
    return wrap(Block(width, hidden))
  end))
end

-- Everything that some steps of training leave behind.
local function train(wrap, wrap_step)
  gk.seed(9)
  local model, log = stack(wrap, 3, 4, 16), {}
  local optimizer = gk.optim.AdamW(model:parameters(), { lr = 0.01 })
  local step = wrap_step(function()
    return gk.scope(function()
      local y, ctx = gk.scope(function()
        return model:forward(gk.randn({ 6, 4 }))
      end)
      local dx = model:backward(ctx, y + gk.randn({ 6, 4 }))
      optimizer:step()
      optimizer:zero_grad()
      return dx
    end)
  end)
  for i = 1, 5 do
    log[i] = step():totable()
  end
  for name, t in pairs(model:state()) do
    log[name] = t:totable()
  end
  log.generator = gk.rng_state():totable()
  return log
end

support.on_each_device("Recompute", function()
  before_each(function()
    math.randomseed(9)
    gk.seed(9)
  end)

  it("changes no bit of training, nor a name, a buffer or the generator", function()
    local want = train(same, same)
    assert.same(want, train(nn.Recompute, same))
    assert.same(want, train(nn.Recompute, gk.capture))
    assert.same(
      want,
      train(function(block)
        return nn.Recompute(nn.Recompute(block))
      end, same)
    )
  end)

  it("holds one block's activations at a time", function()
    local function peak(wrap)
      local model, x = stack(wrap, 16, 8, 512), gk.randn({ 256, 8 })
      model:zero_grad()
      local before = support.live_bytes()
      gk.reset_peak()
      local y, ctx = model:forward(x)
      model:backward(ctx, y)
      return gk.memory().peak - before
    end
    local hidden_bytes = 256 * 512 * 4
    assert.is_true(peak(same) > 16 * 3 * hidden_bytes)
    assert.is_true(peak(nn.Recompute) < 16 * hidden_bytes)
  end)

  it("passes on arguments, results, fields and the small parts of a ctx", function()
    local attention, x = nn.Attention(8, 2), noise({ 1, 5, 8 })
    local layout = gk.layout.causal({ rows = 5, block = 16 })
    local layer, options = nn.Recompute(attention), { positions = { 4, 0, 9, 2, 2 } }
    local y, ctx = attention:forward(x, layout, options)
    local want = attention:backward(ctx, y):totable()
    y, ctx = layer:forward(x, layout, options)
    options.positions[1] = 0
    x:free()
    assert.same(want, layer:backward(ctx, y):totable())
    assert.same(want, layer:backward(ctx, y):totable())
    layer.scale = 0.5
    assert.same({ 2, 0.5 }, { layer.heads, attention.scale })

    local moe = nn.Recompute(nn.MoE(8, 4, 4))
    assert.equal(10, select(2, moe:forward(y)).counts:sum():item())
    local mixed = nn.Sequential(nn.Recompute(nn.Linear(8, 4)), nn.GroupedLinear(4, 2, 2))
    assert.equal(2, #nn.Recompute(mixed))
    assert.is_true(gk.gradcheck(mixed, y[1], { 2, 3 }))
  end)

  it("draws the same numbers for a forward that has to start again", function()
    local Inspecting = Block:extend("Inspecting")
    function Inspecting:forward(x)
      local y, ctx = Block.forward(self, x)
      self.up:backward(ctx.up, ctx.mask * 0)
      return y, ctx
    end
    local function run(wrap)
      gk.seed(2)
      local layer = wrap(Inspecting(4, 8))
      local y, ctx = layer:forward(gk.ones({ 3, 4 }))
      return { y:totable(), layer:backward(ctx, y):totable(), layer.shift:totable() }
    end
    assert.same(run(same), run(nn.Recompute))
  end)

  it("repeats gk.dropout and math.random", function()
    local Scaled = nn.Module:extend("Scaled")
    function Scaled.forward(_, x)
      local gain = math.random()
      return x * gain, gain
    end
    function Scaled.backward(_, gain, dy)
      return dy * gain
    end
    local function run(wrap)
      gk.seed(2)
      math.randomseed(2)
      local layer = wrap(nn.Sequential(nn.Dropout(), Scaled()))
      local y, ctx = layer:forward(gk.ones({ 32 }))
      return { math.random(), layer:backward(ctx, y):totable(), math.random() }
    end
    assert.same(run(same), run(nn.Recompute))
  end)

  it("runs again in the mode of its forward", function()
    local dropout = nn.Dropout()
    local layer = nn.Recompute(nn.Sequential(dropout))
    local y, ctx = layer:forward(gk.ones({ 32 }))
    assert.same(y:totable(), layer:eval():backward(ctx, gk.ones({ 32 })):totable())
    assert.is_false(dropout.training)
  end)

  it("refuses to go back through what has changed", function()
    local layer = nn.Recompute(nn.Linear(2, 2))
    for complaint, change in pairs({
      ["argument 1, which has been written to"] = function(x)
        x[1]:fill_(0)
      end,
      ["bias, which has been written to"] = function()
        layer.bias:fill_(0)
      end,
      ["weight, which has been replaced"] = function()
        layer.weight = noise({ 2, 2 })
      end,
    }) do
      local x = noise({ 3, 2 })
      local y, ctx = layer:forward(x)
      change(x)
      refuses("Recompute: backward needs " .. complaint, layer.backward, layer, ctx, y)
    end
    refuses("ctx must come from this layer's forward", layer.backward, layer, {}, noise({ 2 }))
    refuses("Recompute: layer must be a layer, got a table", nn.Recompute, gk.gelu)
  end)

  it("puts the generator and the buffers back if the second run fails", function()
    local layer = nn.Recompute(Block(2, 4))
    local y, ctx = layer:forward(noise({ 3, 2 }))
    gk.rand({ 9 })
    local generator = gk.rng_state():totable()
    layer.down.forward = error
    assert.is_false(pcall(layer.backward, layer, ctx, y))
    assert.same({ generator, { 0.25, 0.25 } }, { gk.rng_state():totable(), layer.shift:totable() })
  end)

  it("puts them and the mode back after Ctrl-C at any instruction", function()
    local Small = nn.Module:extend("Small")
    function Small:forward(x)
      self.count:add_(1)
      return x * math.random() + gk.rand({ 1 })
    end
    function Small.backward(_, _, dy)
      return dy
    end
    local inner = Small()
    inner:add_buffer("count", gk.zeros({}))
    inner.training = true
    local layer = nn.Recompute(inner)
    local y, ctx = layer:forward(gk.ones({ 1 }))
    layer:eval()
    gk.rand({ 9 })
    math.randomseed(5)
    local generator, drawn, instructions = gk.rng_state():totable(), math.random(), 0
    repeat
      instructions = instructions + 1
      math.randomseed(5)
      local is_done = not support.is_interrupted(instructions, function()
        layer:backward(ctx, y)
      end)
      local left = { gk.rng_state():totable(), math.random(), inner.count:item(), inner.training }
      assert.same({ generator, drawn, 1, false }, left, "after instruction " .. instructions)
    until is_done
    assert.is_true(instructions > 200)
  end)
end)
