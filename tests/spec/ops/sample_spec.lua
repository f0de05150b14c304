-- gk.sample. Its agreement between devices is checked through tests/cases/random.lua.
local gk = require("gk")
local support = require("support")

local INF, NAN = math.huge, 0 / 0
local array, refuses = support.array, support.refuses

local with = support.merged

local function integers(values)
  return gk.tensor(values, { dtype = "i64" })
end

-- The ids that one row gives for seeds 0 .. count - 1, or for the given seeds.
local function draws(row, seeds, options)
  seeds = math.type(seeds) and gk.arange(seeds) or seeds
  return gk.sample(row:expand({ seeds:numel(), row:numel() }), with(options, { seeds = seeds }))
end

-- By sorting: all ids from the likeliest on, how many of them stay, and their weights.
local function reference(row, options)
  local x, weights, total = row:totable(), {}, 0
  local ids = select(2, row:topk(#x)):totable()
  local count = math.min(options.top_k or #x, #x)
  for i = 1, count do
    weights[i] = math.exp((x[ids[i] + 1] - x[ids[1] + 1]) / (options.temperature or 1))
    total = total + weights[i]
  end
  local kept, sum = 0, 0
  repeat
    kept = kept + 1
    sum = sum + weights[kept]
  until kept == count or sum >= (options.top_p or 1) * total
  return ids, kept, weights, sum
end

local function set_of(ids, count)
  local set = {}
  for i = 1, count or #ids do
    set[ids[i]] = true
  end
  return set
end

-- Asserts that each token is drawn as often as the reference says, within five standard deviations.
local function follows(row, options, ids)
  local order, kept, weights, sum = reference(row, options)
  local counts = gk.one_hot(ids, row:numel()):sum(1):totable()
  for i, id in ipairs(order) do
    local chance = i <= kept and weights[i] / sum or 0
    local expected = chance * ids:numel()
    assert.near(expected, counts[id + 1], 5 * math.sqrt(expected * (1 - chance)))
  end
end

support.on_each_device("sample", function()
  before_each(function()
    gk.seed(11)
  end)

  it("takes the first of the largest at a temperature of 0, and draws nothing", function()
    for _, dtype in ipairs({ "f32", "f16", "bf16" }) do
      for _, length in ipairs({ 1, 7, 1025, 49155 }) do
        local x = (gk.randint(length // 3 + 1, { 5, length }) - length):to(dtype)
        local state = gk.rng_state():totable()
        assert.same(x:argmax(2):totable(), gk.sample(x, { temperature = 0 }):totable())
        assert.same(state, gk.rng_state():totable())
        assert.same(x:argmax(2):totable(), gk.sample(x, { top_k = 1 }):totable())
        assert.same(x:argmax(2):totable(), gk.sample(x, { top_p = 0 }):totable())
      end
    end
    assert.equal(1, gk.sample(gk.tensor({ -1, -0.0, 0.0 }), { temperature = 0 }):item())
  end)

  it("draws by the softmax of what stays, from seeds, positions or the generator", function()
    local row, count = gk.tensor({ 1, -INF, 0.5, 2, -1, 0.5, -3, 1.5, 0 }), 20000
    local rows = row:expand({ count, 9 })
    for _, options in ipairs({
      {},
      { temperature = 0.4 },
      { temperature = 3, top_k = 4 },
      { top_p = 0.85 },
      { temperature = 2, top_k = 6, top_p = 0.7 },
      { top_k = 1 << 40 },
    }) do
      follows(row, options, draws(row, count, options))
      follows(row, options, gk.sample(rows, options))
      local one_seed = { seeds = integers({ 5 }):expand({ count }), positions = gk.arange(count) }
      follows(row, options, gk.sample(rows, with(options, one_seed)))
    end
  end)

  it("draws a large tail of unlikely tokens as often as its mass says", function()
    local row, count = gk.full({ 50000 }, -13), 1000
    row:narrow(1, 1, 1):fill_(0)
    local chance = 1 - 1 / (1 + 49999 * math.exp(-13))
    local from_tail = draws(row, count, {}):gt(0):sum():item()
    assert.near(chance * count, from_tail, 5 * math.sqrt(count * chance * (1 - chance)))
  end)

  it("keeps exactly the reference's tokens, and of equal ones the lower ids", function()
    math.randomseed(4)
    for trial = 1, 24 do
      -- Up to 24 tokens of nearly one chance, anywhere in a row of unlikely ones.
      local length = ({ 24, 300, 4099, 9001 })[trial % 4 + 1]
      local step = ({ 0, 1 / 16, 2 ^ -22 })[trial % 3 + 1]
      local x = (gk.randn({ length }) - 18):totable()
      for _ = 1, 24 do
        x[math.random(length)] = math.random(-4, 4) * step
      end
      local row = gk.tensor(x, { dtype = trial > 12 and "bf16" or "f32" })
      local options = { top_k = math.random(2, 10), top_p = 0.1 + 0.8 * math.random() }
      options[({ "top_k", "top_p", "neither" })[math.random(3)]] = nil
      local ids, kept = reference(row, options)
      assert.same(set_of(ids, kept), set_of(draws(row, 400, options):totable()), "trial " .. trial)
    end
    assert.same(set_of({ 0, 1 }), set_of(draws(gk.ones({ 4 }), 99, { top_p = 0.5 }):totable()))
    local zeros = gk.tensor({ -0.0, 0.0, -0.0, 0.0 })
    assert.same(set_of({ 0, 1, 2 }), set_of(draws(zeros, 99, { top_k = 3 }):totable()))
    local flat = draws(gk.zeros({ 9001 }), 99, { top_k = 12, top_p = 0.25 })
    assert.same(set_of({ 0, 1, 2 }), set_of(flat:totable()))
  end)

  it("cuts at the very token in a large vocabulary, where thousands stay", function()
    -- Seeds with which token 0 gets so much noise that it wins whenever it stays, or nearly so.
    local tried = draws(gk.tensor({ -11, 0 }), 400000, {})
    local lucky = tried:eq(0):nonzero():reshape({ -1 })
    for _, options in ipairs({
      { top_k = 5000 },
      { top_p = 0.4 },
      { temperature = 1.5, top_k = 9000, top_p = 0.6 },
    }) do
      local row = gk.randn({ 49155 })
      local ids, kept = reference(row, options)
      for place, stays in pairs({ [kept] = true, [kept + 1] = false }) do
        local x = row:totable()
        x[1], x[ids[place] + 1] = x[ids[place] + 1], x[1]
        assert.equal(stays, draws(gk.tensor(x), lucky, options):eq(0):any():item())
      end
    end
  end)

  it("draws what it would if the tokens that go had logits of -inf", function()
    for _, dtype in ipairs({ "f32", "f16", "bf16" }) do
      for _, options in ipairs({ { top_k = 700 }, { top_p = 0.6 }, { top_k = 99, top_p = 0.9 } }) do
        local row = (gk.randn({ 5003 }) * 2):to(dtype)
        local ids, kept = reference(row, options)
        local x = row:totable()
        for i = kept + 1, #x do
          x[ids[i] + 1] = -INF
        end
        assert.same(draws(gk.tensor(x), 60, {}):totable(), draws(row, 60, options):totable())
      end
    end
  end)

  it("takes huge and tiny temperatures and logits", function()
    local function drawn(x, options)
      return set_of(draws(gk.tensor(x), 200, options):totable())
    end
    for _, cut in ipairs({ {}, { top_k = 4 }, { top_p = 0.999 } }) do
      for _, temperature in ipairs({ 5e-324, 1e-60 }) do
        local options = with(cut, { temperature = temperature })
        assert.same(set_of({ 1, 3 }), drawn({ 1, 3e38, -3e38, 3e38, 0 }, options))
        assert.same(set_of({ 2 }), drawn({ 0, -INF, 1e-37, -1, 0 }, options))
      end
      for _, temperature in ipairs({ 1e60, 1.7e308 }) do
        local options = with(cut, { temperature = temperature })
        assert.same(set_of({ 0, 2, 3 }), drawn({ 3e38, -INF, -3e38, 0, -INF }, options))
      end
      assert.same(set_of({ 0, 4 }), drawn({ -1e30, -2e30, -3e38, -INF, -1e30 }, cut))
    end
    local far = gk.tensor({ 2 ^ 23, 2 ^ 23 + 1, 2 ^ 23 - 1 })
    follows(far, { temperature = 1.3 }, draws(far, 20000, { temperature = 1.3 }))
  end)

  it("gives -1 for a row with a NaN or no finite maximum, and serves the others", function()
    for _, length in ipairs({ 3, 9001 }) do
      local x = gk.full({ 6, length }, -INF)
      for row, value in pairs({ [2] = NAN, [3] = -NAN, [4] = INF, [5] = 9, [6] = -INF }) do
        x[{ row, 1 }] = -90
        x[{ row, length }] = value
      end
      for _, options in ipairs({ { temperature = 0 }, {}, { top_k = 2 }, { top_p = 0.5 } }) do
        assert.same({ -1, -1, -1, -1, length - 1, 0 }, gk.sample(x, options):totable())
      end
    end
  end)

  it("gives a row what it gets alone, in any shape and with any strides", function()
    local padded = gk.randn({ 2, 3, 5008 }, { dtype = "bf16" })
    local x, state = padded:narrow(3, 2, 5003), gk.rng_state():totable()
    local seeds = integers({ { 1, -2 }, { math.mininteger, 1 }, { 1 << 40, 1 } }):transpose(1, 2)
    local positions = gk.arange(6, { dtype = "i32" }):reshape({ 2, 3 })
    for _, options in ipairs({ {}, { top_k = 50, top_p = 0.9 } }) do
      local alone = array(2, function(i)
        return array(3, function(j)
          local own = { seeds = seeds[{ i, j }], positions = positions[{ i, j }]:to("i64") }
          return gk.sample(x[{ i, j }]:to("f32"), with(options, own)):item()
        end)
      end)
      local all = with(options, { seeds = seeds, positions = positions })
      assert.same(alone, gk.sample(x, all):totable())
      assert.same(alone, gk.sample(x:transpose(1, 3):clone():transpose(1, 3), all):totable())
    end
    assert.same(state, gk.rng_state():totable())
    assert.same({ 0, 4 }, gk.sample(gk.zeros({ 0, 4, 9 })):shape())
  end)

  it("rarely changes the token when the logits change a little", function()
    local row, options = gk.randn({ 3000 }), { top_p = 0.9 }
    local same = draws(row, 300, options):eq(draws(row + gk.randn({ 3000 }) * 0.002, 300, options))
    assert.is_true(same:sum():item() >= 294)
  end)

  it("follows gk.seed, and draws anew at each call and each replay", function()
    local x, options = gk.zeros({ 8, 5000 }), { top_p = 0.9 }
    local ids = gk.zeros({ 8 }, { dtype = "i64" })
    local step = gk.capture(function()
      ids:copy_(gk.sample(x, options))
    end)
    step()
    step()
    gk.seed(2)
    local calls = array(3, function()
      return gk.sample(x, options):totable()
    end)
    assert.are_not.same(calls[1], calls[2])
    gk.seed(2)
    for _, want in ipairs(calls) do
      step()
      assert.same(want, ids:totable())
    end
  end)

  it("reads new logits, seeds and positions at each replay", function()
    local x, seeds, positions = gk.randn({ 3, 9001 }), gk.arange(3), gk.arange(3)
    local options = { top_k = 500, top_p = 0.9, seeds = seeds, positions = positions }
    local ids = gk.zeros({ 3 }, { dtype = "i64" })
    local step = gk.capture(function()
      ids:copy_(gk.sample(x, options))
    end)
    for _, changed in ipairs({ x, seeds, positions, x, seeds, positions }) do
      changed:copy_(gk.randn(changed:shape()) * (changed == x and 1 or 1000))
      step()
      assert.same(gk.sample(x, options):totable(), ids:totable())
    end
  end)

  it("refuses wrong arguments", function()
    local x, seeds = gk.zeros({ 2, 5 }), gk.arange(2)
    for message, options in pairs({
      ["temperature must be finite and not negative, got -1"] = { temperature = -1 },
      ["temperature must be finite and not negative, got inf"] = { temperature = INF },
      ["top_k must be at least 0, got -3"] = { top_k = -3 },
      ["top_p must be from 0 to 1, got 1.5"] = { top_p = 1.5 },
      ["positions need seeds"] = { positions = seeds },
      ["seeds must be i64, got i32"] = { seeds = seeds:to("i32") },
      ["seeds must have shape [2], got [3]"] = { seeds = gk.arange(3) },
      ["positions must have shape [2], got [1]"] = { seeds = seeds, positions = gk.arange(1) },
    }) do
      refuses("sample: " .. message, gk.sample, x, options)
    end
    refuses("logits must have a last axis of 1 to 16777216 tokens", gk.sample, gk.zeros({ 2, 0 }))
    refuses("logits must have a last axis of 1 to 16777216 tokens", gk.sample, gk.zeros({}))
  end)
end)
