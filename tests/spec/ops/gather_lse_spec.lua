local gk = require("gk")
local support = require("support")

local close, refuses = support.close, support.refuses

local function logsumexp(values)
  local peak, sum = -math.huge, 0
  for _, value in pairs(values) do
    peak = math.max(peak, value)
  end
  for _, value in pairs(values) do
    sum = sum + math.exp(value - peak)
  end
  return peak + math.log(sum)
end

-- Whether two sets have a label in common.
local function meet(a, b)
  for label in pairs(a) do
    if b[label] then
      return true
    end
  end
  return false
end

-- A tensor of labels as a list. A mask becomes a table whose keys are its labels.
local function label_list(labels, options)
  if not options.label_sets then
    return labels:totable()
  end
  local width, list = labels:dtype() == "i32" and 32 or 64, {}
  for i, mask in ipairs(labels:reshape({ #labels, -1 }):totable()) do
    list[i] = {}
    for at, element in ipairs(mask) do
      for bit = 0, element == 0 and -1 or width - 1 do
        list[i][(at - 1) * width + bit] = element >> bit & 1 == 1 or nil
      end
    end
  end
  return list
end

-- One row's loss and its gradient, from the definition, in f64.
local function reference_row(row, label, codes, labels, options)
  local scale, negatives, positives, count = options.scale or 1, {}, {}, 0
  for j, code in ipairs(codes) do
    local z = 0
    for k = 1, #row do
      z = z + scale * row[k][(code >> (k - 1) & 1) + 1]
    end
    if labels[j] == label or options.label_sets and meet(label, labels[j]) then
      positives[j], count = -z, count + 1
    else
      negatives[j] = z
    end
  end
  local gradient = {}
  for k = 1, #row do
    gradient[k] = { 0, 0 }
  end
  if count == 0 or count == #codes then
    return 0, gradient
  end
  local n, p = logsumexp(negatives), logsumexp(positives)
  local v = n + p - (options.use_count == false and 0 or math.log(count))
  local slope = scale / (1 + math.exp(-v))
  for j, code in ipairs(codes) do
    local dz = slope * (negatives[j] and math.exp(negatives[j] - n) or -math.exp(positives[j] - p))
    for k = 1, #row do
      local state = (code >> (k - 1) & 1) + 1
      gradient[k][state] = gradient[k][state] + dz
    end
  end
  return v < -20 and math.exp(v) or math.max(v, 0) + math.log(1 + math.exp(-math.abs(v))), gradient
end

local function integers(count, draw)
  local values = {}
  for i = 1, count do
    values[i] = draw(i)
  end
  return gk.tensor(values, { dtype = "i64" })
end

-- The arguments of a call. Codes have random bits above those that count.
local function problem(rows, count, bits, labels)
  local function label()
    return math.random(labels)
  end
  local codes = integers(count, function()
    return math.random(0)
  end)
  return { gk.randn({ rows, bits, 2 }), codes, integers(rows, label), integers(count, label) }
end

-- Masks of `words` 32-bit words, where set i has the labels that draw(i) returns.
local function masks(count, words, dtype, draw)
  local width, rows = dtype == "i32" and 32 or 64, {}
  for i = 1, count do
    local row = {}
    for at = 1, words * 32 // width do
      row[at] = 0
    end
    for _, label in ipairs({ draw(i) }) do
      row[label // width + 1] = row[label // width + 1] | 1 << label % width
    end
    rows[i] = row
  end
  return gk.tensor(rows, { dtype = "i64" }):to(dtype)
end

-- A problem whose sets have up to `most` labels each, or none.
local function set_problem(rows, count, bits, words, dtype, most)
  local function draw()
    local labels = {}
    for i = 1, math.random(0, most or 3 + words) do
      labels[i] = math.random(0, 32 * words - 1)
    end
    return table.unpack(labels)
  end
  local p = problem(rows, count, bits, 1)
  return { p[1], p[2], masks(rows, words, dtype, draw), masks(count, words, dtype, draw) }
end

local function run(p, options)
  local loss, ctx = gk.gather_lse.forward(p[1], p[2], p[3], p[4], options)
  return loss, (gk.gather_lse.backward(ctx, gk.ones(loss:shape(), { device = loss:device() })))
end

-- An element of dx is a difference of two probabilities, times the scale. The f32 error of a score
-- becomes a relative error of its probability, so a large scale needs a larger `tolerance`.
local function gradient_bounds(dx, scale, tolerance)
  local own = support.TOLERANCE[dx:dtype()]
  tolerance = tolerance or 2 * support.TOLERANCE.f32
  local element, l2 = math.max(tolerance, 2 * own), math.max(2 * tolerance, own)
  return { element = element, l2 = l2, floor = math.abs(scale or 1) }
end

local function check(p, options, tolerance, rows)
  local loss, dx = run(p, options)
  local codes, labels = p[2]:totable(), label_list(p[4], options)
  local row_labels = label_list(p[3], options)
  local got, want = { {}, {} }, { {}, {} }
  for n, i in ipairs(rows or (gk.arange(#loss) + 1):totable()) do
    got[1][n], got[2][n] = loss[i]:item(), dx[i]:totable()
    want[1][n], want[2][n] =
      reference_row(p[1][i]:totable(), row_labels[i], codes, labels, options)
  end
  close(got[1], want[1], tolerance or 1e-5)
  close(got[2], want[2], gradient_bounds(dx, options.scale, tolerance))
end

local function seed()
  math.randomseed(6)
  gk.seed(6)
end

support.on_each_device("gather_lse", function(device)
  before_each(seed)

  local function on_one_row(bits)
    local LOSS, SLOPE = 0.3132617, 0.2689414

    local function single(values, bit)
      local x = gk.zeros({ 1, bits, 2 })
      x[1][(bit or 0) + 1] = values
      return { x, { 1 << (bit or 0), 0 }, { 0 }, { 0, 1 } }
    end

    local function expect(p, loss, slope, bit)
      local got, dx = run(p)
      local want = gk.zeros(dx:shape())
      want[1][(bit or 0) + 1] = { slope, -slope }
      close(got, { loss }, 2e-5)
      close(dx, want, 2e-5)
    end

    it("depends only on the difference of a bit's two values", function()
      for _, low in ipairs({ 0, 200, -100000 }) do
        expect(single({ low, low + 1 }), LOSS, SLOPE)
      end
    end)

    it("reads every bit of a code", function()
      for bit = 0, bits - 1 do
        expect(single({ 0, 1 }, bit), LOSS, SLOPE, bit)
      end
    end)

    it("takes long stretches with no negative", function()
      local p = single({ 0, 1 })
      p[2] = integers(4097, function(j)
        return j <= 4096 and 1 or 0
      end)
      p[4] = 1 - p[2]
      expect(p, LOSS, SLOPE)
      p[1][1][1] = { 500, 0 }
      expect(p, 500, 1)
    end)

    it("keeps a tiny loss, and a huge one", function()
      expect(single({ 0, 20 }), 2.0611536e-9, 2.0611536e-9)
      expect(single({ 0, 1000 }), 0, 0)
      expect(single({ 3e30, 0 }), 3e30, 1)
    end)

    it("gives 0 without a positive, or without a negative", function()
      local p = single({ 0, 1 })
      expect({ p[1], p[2], { 2 }, p[4] }, 0, 0)
      expect({ p[1], p[2], p[3], { 0, 0 } }, 0, 0)
    end)

    it("compares all 64 bits of a label", function()
      local p = single({ 0, 1 })
      expect({ p[1], p[2], { -1 }, { -1, 0xFFFFFFFF } }, LOSS, SLOPE)
      expect({ p[1], p[2], { math.mininteger }, { math.mininteger, 0 } }, LOSS, SLOPE)
    end)
  end

  -- A GPU has a kernel for each of these lengths.
  for _, bits in ipairs({ 8, 31, 32, 48, 64 }) do
    describe(("on one row of %d bits"):format(bits), function()
      on_one_row(bits)
    end)
  end

  it("matches the definition at every length of code", function()
    for bits = 1, 64 do
      local options = { scale = (math.random() - 0.3) * 3, use_count = bits % 3 > 0 }
      check(problem(math.random(3, 20), math.random(20, 70), bits, 3), options, 3e-5)
    end
  end)

  it("matches it with few rows and many codes, and with scores of any size", function()
    for _, bits in ipairs({ 5, 31, 64 }) do
      local p = problem(3, 17001, bits, 4)
      check(p, { scale = 0.5 })
      check(p, { scale = -40 }, 3e-4)
    end
  end)

  it("matches it with few labels and many, in any order and sorted", function()
    for i, labels in ipairs({ 2, 10, 300 }) do
      local p = problem(35, 1100, 16 * i, labels)
      check(p, {}, nil, { 1, 17, 35 })
      check({ p[1], p[2], p[3]:sort(), (p[4]:sort()) }, {}, nil, { 1, 17, 35 })
    end
  end)

  it("takes 16-bit values, and integers of both widths", function()
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      local p = problem(19, 100, 40, 3)
      p = { p[1]:to(dtype), p[2]:to("i32"), (-p[3]):to(dtype == "f16" and "i64" or "i32"), -p[4] }
      p[4] = p[4]:to(dtype == "f32" and "i64" or "i32")
      local loss, dx = run(p)
      assert.same({ "f32", dtype }, { loss:dtype(), dx:dtype() })
      check(p, {})
    end
  end)

  it("takes strided views", function()
    local p = problem(14, 120, 9, 3)
    local function every_other(t)
      return t:reshape({ -1, 2 }):transpose(1, 2)[2]
    end
    p = { gk.randn({ 2, 9, 7 }):permute({ 3, 2, 1 }), table.unpack(p, 2) }
    p[2], p[3], p[4] = every_other(p[2]), every_other(p[3]), every_other(p[4])
    check(p, {})
    local _, ctx = gk.gather_lse.forward(table.unpack(p))
    local dy = every_other(gk.randn({ 14 }))
    close(gk.gather_lse.backward(ctx, dy), select(2, run(p)) * dy:reshape({ 7, 1, 1 }), 0)
  end)

  it("takes no rows, and no codes", function()
    local loss, dx = run({ gk.zeros({ 0, 4, 2 }), { 1 }, {}, { 0 } })
    assert.same({ { 0 }, { 0, 4, 2 } }, { loss:shape(), dx:shape() })
    loss, dx = run({ gk.ones({ 2, 1, 2 }), {}, { 0, 1 }, {} })
    close({ loss:totable(), dx:totable() }, { 0, 0, 0, 0, 0, 0 }, 0)
  end)

  it("keeps NaN and infinity to their own rows", function()
    for _, count in ipairs({ 50, 17000 }) do
      local p = problem(5, count, 12, 2)
      local loss, dx = run(p)
      p[1][2][3], p[1][4][12] = { 0 / 0, 0 }, { 0, math.huge }
      for _, row in ipairs({ 2, 4 }) do
        loss[row], dx[row] = 0 / 0, 0 / 0
      end
      local got, gradient = run(p)
      close(got, loss)
      close(gradient, dx)
    end
  end)

  it("passes gradcheck", function()
    local p = problem(3, 20, 5, 2)
    assert.is_true(gk.gradcheck(gk.gather_lse, p[1], p[2], p[3], p[4], { scale = 0.7 }))
  end)

  it("ignores the order of the codes, and which state of a bit is 1", function()
    local p = problem(40, 900, 23, 5)
    local loss, dx = run(p)
    local _, order = gk.rand({ 900 }):topk(900)
    local swapped = p[1]:index_select(3, { 1, 0 })
    local got, gradient =
      run({ swapped, ~p[2]:index_select(1, order), p[3], p[4]:index_select(1, order) })
    close(got, loss)
    close(gradient, -dx)
  end)

  it("gives the same bits on every run, and as a graph", function()
    local p = problem(70, 5000, 20, 7)
    local step = gk.capture(function()
      return run(p)
    end)
    for i = 1, 4 do
      p[1]:copy_(gk.randn(p[1]:shape()) * (i % 2 == 0 and 30 or 1))
      p[3]:copy_(gk.randint(8, { 70 }))
      local loss, dx = step()
      local want, gradient = run(p)
      close(loss, want, 0)
      close(dx, gradient, 0)
    end
  end)

  it("says what is wrong with an argument", function()
    local f, x = gk.gather_lse, gk.zeros({ 1, 8, 2 })
    for _, shape in ipairs({ { 1, 65, 2 }, { 1, 0, 2 }, { 1, 8, 3 }, { 8, 2 } }) do
      local text = "1 to 64 bits, got shape [" .. table.concat(shape, ", ")
      refuses(text, f, gk.zeros(shape), { 1 }, { 0 }, { 0 })
    end
    refuses("x_labels must have shape [1], got [2]", f, x, { 1 }, { 0, 1 }, { 0 })
    refuses("code_labels must have shape [2], got [1]", f, x, { 1, 2 }, { 0 }, { 0 })
    refuses("codes must", f, x, gk.zeros({ 1 }), { 0 }, { 0 })
    refuses("codes must", f, x, { { 1 } }, { 0 }, { 0 })
    refuses("scale must be finite in f32, got 1e+300", f, x, { 1 }, { 0 }, { 0 }, { scale = 1e300 })
    refuses("use_count", f, x, { 1 }, { 0 }, { 0 }, { count = true })
    local endless = gk.arange(1):expand({ 1 << 31 })
    refuses("fewer than 2^31, got 2147483648", f, x, endless, { 0 }, endless)
  end)

  it("scores 8192 x 262144 x 31 in under 64 MiB" .. (device == "cpu" and " #slow" or ""), function()
    local labels = gk.randint(1024, { 262144 })
    local codes = gk.randint(1 << 31, { 262144 })
    local p = { gk.rand({ 8192, 31, 2 }), codes, labels:narrow(1, 1, 8192), labels }
    local inputs = support.live_bytes()
    gk.reset_peak()
    check(p, {}, nil, { 1, 4242, 8192 })
    assert.is_true(gk.memory().peak - inputs < 64 << 20)
  end)
end)

support.on_each_device("gather_lse with label sets", function()
  before_each(seed)

  local SETS = { label_sets = true }
  local WIDTHS = { i32 = { 1, 2, 3, 4, 5, 8 }, i64 = { 2, 4, 6, 8 } }

  local function each_width(fn)
    for _, dtype in ipairs({ "i32", "i64" }) do
      for _, words in ipairs(WIDTHS[dtype]) do
        fn(words, dtype)
      end
    end
  end

  it("gives the result of plain labels where each set has one", function()
    each_width(function(words, dtype)
      local p = problem(37, 700, 20, 32 * words)
      local function one_each(labels)
        local list = labels:totable()
        return masks(#list, words, dtype, function(i)
          return list[i] - 1
        end)
      end
      local want, gradient = run(p)
      local loss, dx = run({ p[1], p[2], one_each(p[3]), one_each(p[4]) }, SETS)
      close(loss, want, 1e-5)
      close(dx, gradient, gradient_bounds(dx))
    end)
  end)

  -- Row i and code i alone have label i - 1, so each row has one positive.
  it("tells every label from every other, the top bit of each word too", function()
    each_width(function(words, dtype)
      local count = 32 * words
      local p = problem(count, count, 9, 1)
      local own = masks(count, words, dtype, function(i)
        return i - 1
      end)
      local want, gradient = run({ p[1], p[2], gk.arange(count), gk.arange(count) })
      local loss, dx = run({ p[1], p[2], own, own }, SETS)
      close(loss, want, 1e-5)
      close(dx, gradient, gradient_bounds(dx))
      check({ p[1], p[2], own, own }, SETS, nil, { 32, count })
    end)
  end)

  it("matches the definition at every width, and with scores of any size", function()
    each_width(function(words, dtype)
      for _, bits in ipairs({ 8, 31, 32, 48, 64 }) do
        local p = set_problem(math.random(3, 20), math.random(30, 70), bits, words, dtype)
        local rows = { 1, 2, #p[1] }
        check(p, { label_sets = true, scale = 0.7, use_count = bits ~= 32 }, 3e-5, rows)
        check(p, { label_sets = true, scale = -40 }, 3e-4, rows)
      end
    end)
  end)

  it("matches it with few rows and many codes, and with many rows", function()
    for words, bits in pairs({ [1] = 5, [3] = 24 }) do
      local p = set_problem(3, 17001, bits, words, "i32")
      p[3][1], p[3][3] = 1 << 30, 5
      check(p, { label_sets = true, scale = 0.5 }, nil, { 1, 3 })
      check(p, { label_sets = true, scale = -40 }, 3e-4, { 3 })
    end
    check(set_problem(1031, 45, 6, 8, "i64", 20), SETS, 3e-5)
  end)

  it("counts a code once, however many labels it shares", function()
    local p = problem(2, 3, 8, 1)
    local want, gradient = run({ p[1], p[2], { 1, 1 }, { 1, 1, 0 } })
    local all = { -1, -1, -1, -1 }
    local of_codes = { all, { 0, 0, 0, 4 }, { 0, 0, 0, 0 } }
    local loss, dx = run({ p[1], p[2], { all, all }, of_codes }, SETS)
    close(loss, want, 1e-5)
    close(dx, gradient, gradient_bounds(dx))
  end)

  it("gives 0 to an empty set, and without a positive or without a negative", function()
    for _, scale in ipairs({ 1, 100 }) do
      for _, lists in ipairs({ { { 0, 8 }, { 0, 1, 7 } }, { { 3, 6 }, { 2, 7, 5 } } }) do
        local p = problem(2, 3, 8, 1)
        p[3], p[4] = lists[1], lists[2]
        local loss, dx = run(p, { label_sets = true, scale = scale })
        close(loss, { 0, 0 }, 0)
        close(dx, gk.zeros(dx:shape()), 0)
      end
    end
  end)

  it("mixes i32 with i64, and does not extend its sign", function()
    for words = 1, 8 do
      local narrow = set_problem(9, 40, 10, words, "i32")
      local wide = set_problem(9, 40, 10, words + words % 2, "i64", 12)
      narrow[3][1], narrow[4][1] = -(1 << 31), -1
      check({ narrow[1], narrow[2], narrow[3], wide[4] }, SETS, 3e-5)
      check({ narrow[1], narrow[2], wide[3], narrow[4] }, SETS, 3e-5)
    end
    local x, top = gk.randn({ 1, 4, 2 }), gk.tensor({ -(1 << 31) }, { dtype = "i32" })
    local loss = gk.gather_lse(x, { 3, 5, 9 }, top, { 1 << 31, 1 << 32, 1 << 63 }, SETS)
    close(loss, gk.gather_lse(x, { 3, 5, 9 }, { 1 }, { 1, 0, 0 }), 1e-5)
  end)

  it("takes strided views, masks that start at any word, and empty lists", function()
    local p = set_problem(11, 90, 7, 4, "i32")
    local function by_columns(t)
      return t:transpose(1, 2):clone():transpose(1, 2)
    end
    local function shifted(t)
      local padded = gk.cat({ t[1]:narrow(1, 1, 1), t:reshape({ -1 }) }, 1)
      return padded:narrow(1, 2, t:numel()):reshape(t:shape())
    end
    check({ p[1], p[2], by_columns(p[3]), by_columns(p[4]) }, SETS, 3e-5)
    check({ p[1], p[2], shifted(p[3]), shifted(p[4]) }, SETS, 3e-5)
    check({ p[1], p[2], p[3]:transpose(1, 2)[2], p[4]:narrow(2, 3, 1) }, SETS, 3e-5)
    close(gk.gather_lse(p[1], {}, p[3], {}, SETS), gk.zeros({ 11 }), 0)
    assert.same({ 0 }, gk.gather_lse(gk.zeros({ 0, 7, 2 }), p[2], {}, p[4], SETS):shape())
  end)

  it("says what is wrong with the sets", function()
    local function refuses_sets(text, x_labels, code_labels, options)
      local x = gk.zeros({ 1, 8, 2 })
      refuses(text, gk.gather_lse, x, { 1 }, x_labels, code_labels, options or SETS)
    end
    local pair = gk.ones({ 1, 2 }, { dtype = "i32" })
    refuses_sets("x_labels must have shape [1], got [1, 2]", pair, pair, {})
    refuses_sets("x_labels must have shape [1] or [1, W], got [2]", { 1, 2 }, { 1 })
    refuses_sets("code_labels must have shape [1] or [1, W], got [1, 1, 1]", { 1 }, { { { 1 } } })
    refuses_sets("in 1 to 4 elements of i64, got shape [1, 0]", { {} }, { 1 })
    refuses_sets("got 64 bits (i32 [1, 2]) and 128 bits (i64 [1, 2])", pair, { { 1, 1 } })
    refuses_sets("got 32 bits (i32 [1, 1]) and 64 bits (i32 [1, 2])", pair:narrow(2, 1, 1), pair)
    refuses_sets("code_labels must", { 1 }, gk.ones({ 1 }))
    refuses_sets("label_sets must be true or false", { 1 }, { 1 }, { label_sets = 1 })
  end)
end)

support.on_gpu("gather_lse against the CPU", function()
  before_each(seed)

  -- With small scores, and with large ones that need the shifts.
  local function agree(p, are_sets)
    local on_cpu = { p[1]:to("cpu"), p[2]:to("cpu"), p[3]:to("cpu"), p[4]:to("cpu") }
    for scale, tolerance in pairs({ [0.5] = 2e-5, [16] = 3e-4 }) do
      local options = { scale = scale, label_sets = are_sets }
      local loss, dx = run(p, options)
      local want, gradient = run(on_cpu, options)
      close(loss, want, 1e-5)
      close(dx, gradient, gradient_bounds(dx, scale, tolerance))
    end
  end

  -- From short blocks with one part of the codes to tall ones with several.
  local SIZES = { { 2100, 300 }, { 1, 60000 }, { 250, 9000 }, { 17000, 200 }, { 1500, 30000 } }
  for _, sizes in ipairs(SIZES) do
    it(("agrees at %d x %d"):format(table.unpack(sizes)), function()
      for i, bits in ipairs({ 16, 31, 32, 48, 64 }) do
        agree(problem(sizes[1], sizes[2], bits, i % 2 == 0 and 2 or 300))
      end
    end)

    it(("agrees at %d x %d with label sets"):format(table.unpack(sizes)), function()
      for i, bits in ipairs({ 16, 31, 32, 48, 64 }) do
        agree(set_problem(sizes[1], sizes[2], bits, ({ 8, 1, 4, 3, 2 })[i], "i32"), true)
      end
    end)
  end

  -- The labels decide how many positives a tile has: all, about half, a few, or mostly none.
  for _, bits in ipairs({ 8, 16, 31, 32, 48, 64 }) do
    it(("agrees at %d bits with few labels and many, also sorted"):format(bits), function()
      for _, labels in ipairs({ 2, 10, 100, 5000 }) do
        local p = problem(333, 20011, bits, labels)
        agree(p)
        agree({ p[1], p[2], p[3], (p[4]:sort()) })
        agree({ p[1], p[2], p[3]:sort(), (p[4]:sort()) })
      end
    end)

    it(("agrees at %d bits with sets of every width, sparse and dense"):format(bits), function()
      for _, words in ipairs({ 1, 2, 3, 4, 7, 8 }) do
        agree(set_problem(333, 5003, bits, words, "i32", 2), true)
        agree(set_problem(333, 5003, bits, words, words % 2 == 0 and "i64" or "i32", 24), true)
      end
    end)
  end
end)
