local gk = require("gk")
local support = require("support")

local close, noise, refuses = support.close, support.noise, support.refuses
local pick = support.pick

-- A few units in the last place of f32, for a difference of two terms of size 1.
local LAST_BITS = { element = 5e-7, l2 = 5e-7, floor = 1 }

-- The definition, for x of shape [B, H, S, D] as nested arrays.
local function reference(x, options)
  local frequencies = options.frequencies and options.frequencies:totable()
  local scale = (options.scale or 1) ^ (options.inverse and -1 or 1)
  for b, heads in ipairs(x) do
    for _, rows in ipairs(heads) do
      for s, row in ipairs(rows) do
        local given = options.positions
        local features = options.features or frequencies and 2 * #frequencies or #row
        given = given and (type(given[1]) == "table" and given[b] or given)
        local position = (given and given[s] or s - 1) + (options.offset or 0)
        for i = 0, features // 2 - 1 do
          local frequency = frequencies and frequencies[i + 1]
            or (options.base or 10000) ^ (-2 * i / features)
          local angle = (options.inverse and -position or position) * frequency
          local cosine, sine = scale * math.cos(angle), scale * math.sin(angle)
          local one = options.interleaved and 2 * i + 1 or i + 1
          local two = one + (options.interleaved and 1 or features // 2)
          row[one], row[two] =
            row[one] * cosine - row[two] * sine, row[one] * sine + row[two] * cosine
        end
      end
    end
  end
  return x
end

local function agrees(x, options)
  local y, ctx = gk.rotary.forward(x, options)
  assert.same({ x:shape(), x:dtype() }, { y:shape(), y:dtype() })
  close(y, reference(x:totable(), options))
  close(gk.rotary(x, options), y, 0)

  -- A rotation's transpose is its inverse, and a scale is its own transpose.
  local dy = noise(x:shape(), x:dtype())
  local inverted = { inverse = not options.inverse, scale = 1 / (options.scale or 1) }
  setmetatable(inverted, { __index = options })
  close(gk.rotary.backward(ctx, dy), reference(dy:totable(), inverted))
end

local function random_positions(length)
  local positions = {}
  for s = 1, length do
    positions[s] = math.random(-50, 200000)
  end
  return positions
end

local function random_frequencies(count, dtype)
  local values = support.array(count, function()
    return 10 ^ (-5 * math.random())
  end)
  return gk.tensor(values, { dtype = dtype })
end

support.on_each_device("rotary", function()
  before_each(function()
    math.randomseed(8)
  end)

  it("leaves position 0, and turns the first pair by a radian a position", function()
    local y = gk.rotary(gk.tensor({ { 1, 0 }, { 1, 0 }, { 0, 2 } }))
    close(y, { { 1, 0 }, { math.cos(1), math.sin(1) }, { -2 * math.sin(2), 2 * math.cos(2) } })
  end)

  it("follows its definition for random shapes and options", function()
    for _ = 1, 40 do
      local batch, length, width = math.random(2), math.random(5), pick(2, 6, 16, 32, 48, 64)
      local each = { random_positions(length), batch > 1 and random_positions(length) or nil }
      agrees(noise({ batch, pick(1, 3, 5), length, width }, pick("f32", "f16", "bf16")), {
        base = pick(nil, 1, 500000),
        features = pick(nil, nil, 2, math.min(width, 16)),
        interleaved = pick(false, true),
        inverse = pick(false, true),
        offset = pick(nil, -3, 70000),
        positions = pick(nil, each[1], each),
      })
    end
  end)

  it("follows a table of frequencies and a scale, for random shapes and options", function()
    for _ = 1, 40 do
      local length, width = math.random(5), pick(2, 7, 16, 32, 48, 64)
      local pairs = pick(width // 2, width // 2, 1, math.min(width // 2, 8))
      agrees(noise({ 2, pick(1, 3, 5), length, width }, pick("f32", "f16", "bf16")), {
        frequencies = random_frequencies(pairs, pick("f64", "f32")),
        features = pick(nil, 2 * pairs),
        scale = pick(nil, 0.7, 1.35),
        interleaved = pick(false, true),
        inverse = pick(false, true),
        offset = pick(nil, -3, 70000),
        positions = pick(nil, random_positions(length)),
      })
    end
  end)

  it("reads a long table, and a strided one", function()
    agrees(noise({ 1, 2, 2, 1040 }), { offset = 9, frequencies = random_frequencies(520, "f64") })
    local column = random_frequencies(16, "f64"):reshape({ 8, 2 }):transpose(1, 2)[2]
    agrees(noise({ 1, 2, 3, 16 }), { offset = 9, frequencies = column })
  end)

  it("scales the rotated features alone, and undoes that too", function()
    local x = gk.tensor({ { 1, 2, 3, 4 } })
    close(gk.rotary(x, { features = 2, scale = 3 }), { { 3, 6, 3, 4 } }, 0)
    x = noise({ 2, 5, 32 })
    local y = gk.rotary(x, { scale = 1.5, offset = 7 })
    close(gk.rotary(y, { scale = 1.5, offset = 7, inverse = true }), x)
  end)

  it("takes rows of any length, and an odd one if only a part is turned", function()
    agrees(noise({ 1, 2, 2, 1040 }), { offset = 9 })
    agrees(noise({ 1, 2, 2, 518 }), { offset = 9, interleaved = true })
    agrees(noise({ 1, 2, 3, 7 }), { features = 4 })
  end)

  it("keeps its angles exact at far positions", function()
    for _, width in ipairs({ 128, 10 }) do
      local x = noise({ 1, 1, 3, width })
      for _, offset in ipairs({ 131071, (1 << 24) + 1 }) do
        for _, options in ipairs({
          { offset = offset },
          { offset = offset, frequencies = random_frequencies(width // 2, "f64") },
        }) do
          close(gk.rotary(x, options), reference(x:totable(), options), LAST_BITS)
        end
      end
      agrees(x, { offset = 1 << 32 })
      agrees(x, { offset = 1 << 32, frequencies = random_frequencies(width // 2, "f64") })
    end
  end)

  it("makes scores that depend on distance alone", function()
    local q, k = noise({ 6, 32 }), noise({ 6, 32 })
    local function scores(offset)
      local options = { offset = offset }
      return gk.matmul(gk.rotary(q, options), gk.rotary(k, options), { trans_b = true })
    end
    close(scores(1000000), scores(0))
  end)

  it("reads slices of a fused QKV projection, and other views", function()
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      local fused = noise({ 2, 3, 8, 32 }, dtype)
      local keys = fused:narrow(3, 3, 5)
      agrees(keys:transpose(2, 3), {})
      agrees(fused:narrow(4, 2, 16), {})
      agrees(fused:transpose(3, 4), { features = 4 })
      close(gk.rotary(keys, { axis = 2 }):transpose(2, 3), gk.rotary(keys:transpose(2, 3)), 0)
    end
  end)

  it("takes positions of either integer type, with any strides", function()
    local x, positions = noise({ 2, 2, 3, 16 }), { { 5, 0, 1 }, { 0, 1, 0 } }
    local turned = gk.tensor({ { 5, 0 }, { 0, 1 }, { 1, 0 } }, { dtype = "i32" }):transpose(1, 2)
    close(gk.rotary(x, { positions = turned }), reference(x:totable(), { positions = positions }))
  end)

  it("has a gradient, and does not keep x for it", function()
    gk.gradcheck(gk.rotary, noise({ 2, 3, 16 }), { offset = 5 })
    local options =
      { axis = 2, features = 4, interleaved = true, positions = { { 3, 1 }, { 0, 9 } } }
    gk.gradcheck(gk.rotary, noise({ 2, 2, 2, 7 }), options)
    for _, inverse in ipairs({ false, true }) do
      -- The table has no gradient, so it is kept out of gradcheck's arguments.
      options = { frequencies = random_frequencies(2, "f64"), scale = 1.5, inverse = inverse }
      local function forward(x)
        return gk.rotary.forward(x, options)
      end
      gk.gradcheck({ forward = forward, backward = gk.rotary.backward }, noise({ 2, 3, 6 }))
    end
    local x, dy = noise({ 3, 4 }), noise({ 4, 3 }):transpose(1, 2)
    local _, ctx = gk.rotary.forward(x)
    x:fill_(0)
    close(gk.rotary.backward(ctx, dy), gk.rotary(dy, { inverse = true }), 0)
  end)

  it("notices positions that changed before backward", function()
    local x, positions = noise({ 3, 4 }), gk.arange(3)
    local _, ctx = gk.rotary.forward(x, { positions = positions })
    positions:fill_(0)
    refuses("backward needs positions", gk.rotary.backward, ctx, x)
  end)

  it("notices frequencies that changed before backward", function()
    local x, frequencies = noise({ 3, 4 }), gk.ones({ 2 })
    local _, ctx = gk.rotary.forward(x, { frequencies = frequencies })
    frequencies:fill_(0)
    refuses("backward needs frequencies", gk.rotary.backward, ctx, x)
  end)

  it("follows its table and its positions in a graph", function()
    local x = noise({ 1, 2, 3, 16 })
    local options = { frequencies = random_frequencies(8, "f64"), positions = gk.arange(3) }
    local step = gk.capture(function()
      return gk.rotary(x, options)
    end)
    for _ = 1, 4 do
      options.positions:add_(3)
      options.frequencies:copy_(random_frequencies(8, "f64"))
      close(step(), gk.rotary(x, options), 0)
    end
  end)

  it("takes empty tensors", function()
    for _, shape in ipairs({ { 0, 3, 4 }, { 2, 0, 4 }, { 2, 3, 0 } }) do
      local y, ctx = gk.rotary.forward(gk.zeros(shape))
      assert.same(shape, gk.rotary.backward(ctx, y):shape())
    end
  end)

  it("refuses wrong arguments", function()
    local x, two = gk.zeros({ 2, 3, 4 }), gk.ones({ 2 })
    refuses("at least 2 axes, got shape [4]", gk.rotary, gk.zeros({ 4 }))
    refuses("even size, got shape [2, 3]", gk.rotary, gk.zeros({ 2, 3 }))
    refuses("i64", gk.rotary, gk.arange(4):reshape({ 2, 2 }))
    for message, options in pairs({
      ["axis must not be the last of x [2, 3, 4]"] = { axis = -1 },
      ["features must be even and from 2 to x's 4, got 6"] = { features = 6 },
      ["features must be even and from 2 to x's 4, got 3"] = { features = 3 },
      ["features must be even and at least 2, got 0"] = { features = 0 },
      ["base must be a finite number of at least 1, got 0"] = { base = 0 },
      ["base must be a finite number of at least 1, got inf"] = { base = math.huge },
      ["offset must be from -2^32 to 2^32, got 4294967297"] = { offset = (1 << 32) + 1 },
      ["positions must have shape [3] or [2, 3], got [2]"] = { positions = { 0, 1 } },
      ["positions must have shape [2], got [2, 2]"] = {
        axis = 1,
        positions = { { 0, 1 }, { 0, 1 } },
      },
      ["f32"] = { positions = gk.zeros({ 3 }) },
      ["base must be left out if there are frequencies, got 10000"] = {
        frequencies = two,
        base = 10000,
      },
      ["features must be twice the 2 frequencies, got 2"] = { frequencies = two, features = 2 },
      ["frequencies must have 1 to 2 elements for x [2, 3, 4], got 3"] = {
        frequencies = gk.ones({ 3 }),
      },
      ["frequencies must have 1 to 2 elements for x [2, 3, 4], got 0"] = {
        frequencies = gk.ones({ 0 }),
      },
      ["frequencies must have 1 ax"] = { frequencies = gk.ones({ 1, 2 }) },
      ["frequencies must be f32 or f64, got bf16"] = { frequencies = two:to("bf16") },
      ["frequencies must be a tensor, got a table"] = { frequencies = { 1, 2 } },
      ["scale must be above 0 and in the range of f32, got 0"] = { scale = 0 },
      ["scale must be above 0 and in the range of f32, got -1"] = { scale = -1 },
      ["scale must be above 0 and in the range of f32, got 1e+39"] = { scale = 1e39 },
      ["theta"] = { theta = 1 },
    }) do
      refuses(message, gk.rotary, x, options)
    end
  end)
end)
