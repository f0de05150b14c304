-- Groups of parameters, schedules, and steps on the touched rows of a table.
local gk = require("gk")
local support = require("support")

local nn, optim = gk.nn, gk.optim
local close, noise, refuses = support.close, support.noise, support.refuses

local function parameter(name, dtype)
  return { name = name, value = noise({ 3, 5 }, dtype), grad = noise({ 3, 5 }) }
end

local function copy_of(p)
  return { name = p.name, value = p.value:clone(), grad = p.grad:clone() }
end

local function seed()
  math.randomseed(13)
  gk.seed(13)
end

support.on_each_device("groups of parameters", function()
  before_each(seed)

  for name, momentum in pairs({ AdamW = false, SGD = 0.9 }) do
    it(("step as separate %ss do"):format(name), function()
      local given = { { lr = 0.5 }, { weight_decay = 0 }, { lr = 0.125, weight_decay = 0.5 }, {} }
      local twins, separate = {}, {}
      for i, group in ipairs(given) do
        group.params = { parameter("p" .. i, i == 3 and "bf16" or nil) }
        twins[i] = copy_of(group.params[1])
        separate[i] = optim[name]({ twins[i] }, {
          lr = group.lr or 0.25,
          weight_decay = group.weight_decay or 0.1,
          momentum = momentum or nil,
        })
      end
      local whole =
        optim[name](given, { lr = 0.25, weight_decay = 0.1, momentum = momentum or nil })
      local step = gk.capture(function()
        whole:step()
      end)
      for number = 1, 6 do
        if number == 4 then
          whole:set_lr(0.25)
          for i, lr in ipairs({ 0.25, 0.125, 0.0625, 0.125 }) do
            separate[i]:set_lr(lr)
          end
        elseif number == 5 then
          whole:set_lr(gk.tensor(0.75), 3)
          separate[3]:set_lr(0.75)
        end
        step()
        for i, twin in ipairs(twins) do
          separate[i]:step()
          assert.same(twin.value:totable(), given[i].params[1].value:totable())
        end
      end
      assert.equal(6, whole:state().step:item())
    end)
  end

  it("are clipped, and skipped, together", function()
    local a = { value = gk.zeros({ 1 }), grad = gk.full({ 1 }, 3) }
    local b = { value = gk.zeros({ 1 }), grad = gk.full({ 1 }, 4) }
    local optimizer = optim.SGD(
      { { params = { a } }, { params = { b }, lr = 10 } },
      { lr = 1, clip = 1 }
    )
    optimizer:step()
    close({ a.value:item(), b.value:item(), optimizer:grad_norm():item() }, { -0.6, -8, 5 })
    a.grad:fill_(0 / 0)
    optimizer:step()
    close({ a.value:item(), b.value:item(), optimizer:state().step:item() }, { -0.6, -8, 1 })
  end)

  it("resume with their rates, or in proportion from a state without groups", function()
    local a, b = parameter("a"), parameter("b")
    local function new()
      return optim.AdamW({
        { params = { a }, lr = 1 },
        { params = { b }, lr = 4, weight_decay = 0 },
      })
    end
    local saved, resumed = new(), new()
    saved:set_lr(0.5, 2)
    resumed:load_state(saved:state())
    assert.equal(0.5, resumed:state()["groups.2.lr"]:item())
    local plain = optim.AdamW({ a, b }, { lr = 0.5 })
    resumed:load_state(plain:state())
    assert.same({ 0.5, 2 }, { resumed:state().lr:item(), resumed:state()["groups.2.lr"]:item() })
    refuses("the state also has groups.2.lr", plain.load_state, plain, saved:state())
  end)

  it("explain wrong arguments", function()
    local a, b = parameter("a"), parameter("b")
    local first = { params = { a }, lr = 0 }
    refuses("parameters[2].params[1] is in two groups", optim.SGD, { first, { params = { a } } })
    refuses("parameters[2].params must be a table, got nil", optim.SGD, { first, b })
    for _, wrong in ipairs({ nn.Linear(2, 2), nn.Linear(2, 2):state(), b }) do
      refuses("parameters[2].params must be a list", optim.SGD, { first, { params = wrong } })
    end
    refuses("parameters[1]: lr must be a finite", optim.SGD, { { params = { a }, lr = -1 } })
    refuses('unknown option "decay"', optim.SGD, { { params = { a }, decay = 1 } })
    local optimizer = optim.SGD({ first, { params = { b } } })
    refuses("group must be at most 2, got 3", optimizer.set_lr, optimizer, 1, 3)
    refuses("group 2 is in no proportion", optimizer.set_lr, optimizer, 1)
  end)
end)

describe("a schedule", function()
  local function rates(schedule, steps)
    return support.array(#steps, function(i)
      return schedule(steps[i])
    end)
  end

  it("warms up, decays, and then stays", function()
    local steps, options = { 0, 1, 4, 6, 8, 12, 99 }, { warmup = 4, min_lr = 2 }
    local quarter = 2 + 4 * (1 + math.sqrt(0.5))
    close(
      rates(optim.cosine_schedule(10, 12, options), steps),
      { 0, 2.5, 10, quarter, 6, 2, 2 },
      1e-9
    )
    assert.same({ 0, 2.5, 10, 8, 6, 2, 2 }, rates(optim.linear_schedule(10, 12, options), steps))
    assert.same(
      { 0, 5, 10, 10 },
      rates(optim.constant_schedule(10, { warmup = 2 }), { 0, 1, 2, 9 })
    )
    assert.same({ 8, 4, 0 }, rates(optim.linear_schedule(8, 2), { 0, 1, 2 }))
    assert.same({ 4, 8, 0 }, rates(optim.cosine_schedule(8, 2, { warmup = 2 }), { 1, 2, 3 }))
  end)

  it("explains wrong arguments", function()
    refuses("warmup must be at most steps, 5, got 6", optim.cosine_schedule, 1, 5, { warmup = 6 })
    refuses("min_lr must be at most lr, 1, got 2", optim.linear_schedule, 1, 5, { min_lr = 2 })
    refuses("step must be an integer of at least 0, got 0.5", optim.constant_schedule(1), 0.5)
  end)
end)

local function learn(layer, ids, dy)
  layer:backward(select(2, layer:forward(ids)), dy)
end

support.on_each_device("a sparse Embedding", function()
  before_each(seed)

  it("steps each touched row as a dense step would, and leaves the others", function()
    for trial = 1, 12 do
      local count, width = math.random(600), ({ 1, 5, 64, 1030 })[trial % 4 + 1]
      local dtype, name = trial % 3 == 0 and "bf16" or "f32", trial > 6 and "SGD" or "AdamW"
      local options =
        { lr = 0.1, weight_decay = 0.1, clip = 2, momentum = trial > 6 and 0.9 or nil }
      local sparse = nn.Embedding(count, width, { sparse = true, dtype = dtype })
      local dense = nn.Embedding(count, width, { dtype = dtype })
      dense:load_state(sparse:state())
      local own, reference =
        optim[name](sparse:parameters(), options), optim[name](dense:parameters(), options)
      for _ = 1, 3 do
        reference:load_state(own:state())
        dense:load_state(sparse:state())
        local want, is_touched = { weight = sparse.weight:clone() }, gk.zeros({ count, 1 })
        for key, t in pairs(own:state()) do
          want[key] = key:find("^weight%.") and t:clone() or nil
        end
        for _ = 1, 2 do
          local ids, dy = gk.randint(count, { 2, 6 }), gk.randn({ 2, 6, width })
          learn(sparse, ids, dy)
          learn(dense, ids, dy)
          for _, id in ipairs(support.numbers(ids)) do
            is_touched[math.tointeger(id) + 1] = 1
          end
        end
        own:step()
        reference:step()
        close(own:grad_norm(), reference:grad_norm())
        local got, stepped = own:state(), reference:state()
        got.weight, stepped.weight = sparse.weight, dense.weight
        for key, before in pairs(want) do
          close(got[key], gk.where(is_touched:gt(0), stepped[key], before), nil, key)
          assert.equal(0, (got[key]:ne(before):to("f32") * (1 - is_touched)):sum():item())
        end
        local owner = trial % 2 == 0 and own or sparse
        owner:zero_grad()
        reference:zero_grad()
        assert.equal(0, sparse:grad("weight"):abs():sum():item())
      end
    end
  end)

  it("sees what others add to its gradient, in graphs too", function()
    -- `stir` writes to the gradient without changing it, after which no flag can be trusted.
    local function train(wrap, stir)
      seed()
      local layer = nn.Embedding(300, 4, { sparse = true })
      local optimizer = optim.AdamW(layer:parameters(), { lr = 0.1, clip = 1 })
      local grad = layer:grad("weight")
      local backward = wrap(function()
        learn(layer, gk.randint(200, { 8 }), gk.randn({ 8, 4 }))
        if stir then
          grad:mul_(1)
        end
      end)
      local update = wrap(function()
        optimizer:step()
        optimizer:zero_grad()
      end)
      local start = layer.weight[300]:clone()
      for step = 1, 8 do
        backward()
        backward()
        if step == 5 then
          grad[300]:fill_(1)
        end
        update()
        assert.equal(0, grad:abs():sum():item())
      end
      assert.is_true((start - layer.weight[300]):min():item() > 0.01)
      return layer.weight:totable()
    end
    local function eager(fn)
      return fn
    end
    local want = train(eager, true)
    assert.same(want, train(eager, false))
    assert.same(want, train(gk.capture, false))
    assert.same(want, train(gk.capture, true))
  end)

  it("flags only the rows of its ids, which are all that a step reads", function()
    local internal = require("support.internal")
    local layer, ids =
      nn.Embedding(1000, 4, { sparse = true }), gk.tensor({ 7, 900, 7 }, { dtype = "i32" })
    local optimizer = optim.AdamW(layer:parameters(), { clip = 1 })
    local function flagged()
      return internal.load("touched").of(layer.weight, layer:grad("weight")).flags:sum():item()
    end
    local step = gk.capture(function()
      optimizer:zero_grad()
      learn(layer, ids, gk.ones({ 3, 4 }))
      optimizer:step()
    end)
    for _ = 1, 4 do
      step()
      assert.equal(2, flagged())
    end
    layer:grad("weight"):mul_(2)
    assert.equal(1000, flagged())
  end)

  it("trains all of a table that is tied to a head", function()
    local function train(sparse)
      seed()
      local model = nn.Sequential(nn.Embedding(7, 4, { sparse = sparse }), nn.Linear(4, 7))
      model[2].weight = model[1].weight
      local optimizer = optim.AdamW(model:parameters(), { lr = 0.1 })
      for _ = 1, 3 do
        learn(model, { 1, 2 }, gk.randn({ 2, 7 }))
        optimizer:step()
        model:zero_grad()
      end
      return model[1].weight
    end
    close(train(true), train(false))
  end)

  it("stays sparse when it is moved or loaded", function()
    local layer = nn.skip_init(nn.Embedding, 3, 2, { sparse = true })
    layer:load_state({ weight = gk.ones({ 3, 2 }) }, { assign = true })
    assert.matches("sparse = true", tostring(layer:to("f16")))
    local optimizer = optim.SGD(layer:parameters(), { lr = 0.5, weight_decay = 1 })
    learn(layer, { 1 }, gk.ones({ 1, 2 }))
    optimizer:step()
    assert.same({ { 1, 1 }, { 0, 0 }, { 1, 1 } }, layer.weight:totable())
  end)
end)
