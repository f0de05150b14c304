local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local agree, case, random = gemm.agree, gemm.case, gemm.random
local close, fails, repeated = support.close, support.fails, gemm.repeated

local ORDERS = { { "[G,K,N]", false }, { "[G,N,K]", true } }

-- `c` has sizes, k, n and dtype, and may have trans_b, act, and the bias's dtype.
local function problem(c)
  local p = { sizes = c.sizes, k = c.k, n = c.n, dtype = c.dtype, rows = 0 }
  for _, size in ipairs(c.sizes) do
    p.rows = p.rows + size
  end
  p.x, p.dy = random({ p.rows, c.k }, c.dtype), random({ p.rows, c.n }, c.dtype)
  p.w = random(c.trans_b and { #c.sizes, c.n, c.k } or { #c.sizes, c.k, c.n }, c.dtype, c.k)
  p.bias = c.bias and random({ #c.sizes, c.n }, c.bias) or nil
  p.options = { trans_b = c.trans_b, act = c.act, bias = p.bias }
  return p
end

local function reference(p)
  local want = { y = gk.zeros(p.dy:shape()), dx = gk.zeros(p.x:shape()) }
  want.dw, want.dbias = gk.zeros(p.w:shape()), p.bias and gk.zeros(p.bias:shape())
  local function by_outputs(t)
    return p.options.trans_b and t or t:transpose(1, 2)
  end
  local first = 1
  for g, size in ipairs(p.sizes) do
    gk.scope(function()
      local x, dy = p.x:narrow(1, first, size), p.dy:narrow(1, first, size)
      local y, dx, dw, dbias =
        gemm.linear(x, by_outputs(p.w[g]), p.bias and p.bias[g], p.options.act, dy)
      want.y:narrow(1, first, size):copy_(y)
      want.dx:narrow(1, first, size):copy_(dx)
      by_outputs(want.dw[g]):copy_(dw)
      if dbias then
        want.dbias[g] = dbias
      end
    end)
    first = first + size
  end
  return want
end

-- Checks the call, forward, backward, and backward into f32 buffers. Returns the paths of the
-- forward GEMM and of the weight gradient.
local function verify(p, sizes)
  local want = reference(p)
  local y, ctx = gk.gmm.forward(p.x, p.w, sizes or p.sizes, p.options)
  local forward_path = gk.info().last_path
  local dx, dw, dbias = gk.gmm.backward(ctx, p.dy)
  local backward_path = gk.info().last_path
  local dw_sum, dbias_sum = gk.ones(p.w:shape()), p.bias and gk.ones(p.bias:shape())
  gk.gmm.backward_into(ctx, p.dy, false, dw_sum, dbias_sum)
  agree({
    { "y", y, want.y },
    { "y without a ctx", gk.gmm(p.x, p.w, sizes or p.sizes, p.options), want.y },
    { "dx", dx, want.dx },
    { "dw", dw, want.dw },
    { "dbias", dbias, want.dbias },
    { "added dw", dw_sum, want.dw + 1 },
    { "added dbias", dbias_sum, want.dbias and want.dbias + 1 },
  })
  assert.same({ p.dtype, p.dtype, p.dtype }, { y:dtype(), dx:dtype(), dw:dtype() })
  assert.equal(p.bias and p.bias:dtype(), dbias and dbias:dtype())
  return forward_path, backward_path
end

-- Declares a test for each order of the weights.
local function each_order(title, c, body)
  for _, order in ipairs(ORDERS) do
    local name = ("%s: %s, G=%d K=%d N=%d, w %s"):format(
      title,
      c.dtype,
      #c.sizes,
      c.k,
      c.n,
      order[1]
    )
    case(name, function()
      c.trans_b = order[2]
      body(problem(c))
    end)
  end
end

local function check_shape(title, c)
  each_order(title, c, function(p)
    local path = gemm.path(p.dtype, true)
    assert.same({ path, path }, { verify(p) })
  end)
end

-- The sums are exact. The buffer lies between two other matrices, which must not change.
local function check_added(c)
  each_order("adds dw to f32, and nothing beside it", c, function(p)
    local shape = p.w:shape()
    local whole = random({ shape[1] + 2, shape[2], shape[3] }, "f32")
    local want = whole:clone()
    want:narrow(1, 2, #p.w):add_(reference(p).dw)
    local _, ctx = gk.gmm.forward(p.x, p.w, p.sizes, p.options)
    gk.gmm.backward_into(ctx, p.dy, false, whole:narrow(1, 2, #p.w))
    assert.equal(gemm.path(p.dtype, shape[3] % 8 == 0), gk.info().last_path)
    agree({ { "the buffer and its neighbours", whole, want } }, 0)
  end)
end

local function cycling(count, sizes)
  return repeated(count, function(i)
    return sizes[(i - 1) % #sizes + 1]
  end)
end

local RAGGED = { 37, 0, 1, 70, 16 }
local WIDTHS = { { 128, 128 }, { 8, 8 }, { 72, 136 }, { 64, 60 }, { 3, 16 }, { 33, 1 } } -- K, N

support.on_each_device("gmm", function(device)
  case("matches the definition in plain Lua", function()
    local p = problem({ sizes = { 2, 0, 3 }, k = 5, n = 3, dtype = "f32", bias = "f32" })
    local x, w, want = p.x:totable(), p.w:totable(), {}
    for row, g in ipairs({ 1, 1, 3, 3, 3 }) do
      want[row] = p.bias[g]:totable()
      for j = 1, p.n do
        for i = 1, p.k do
          want[row][j] = want[row][j] + x[row][i] * w[g][i][j]
        end
      end
    end
    close(gk.gmm(p.x, p.w, p.sizes, p.options), want, 0)
  end)

  for _, act in ipairs({ false, "sigmoid", "silu", "gelu" }) do
    local c = { sizes = { 2, 0, 3 }, k = 4, n = 3, dtype = "f32", bias = "f32", act = act or nil }
    each_order("gradcheck, " .. (act or "linear"), c, function(p)
      assert.is_true(gk.gradcheck(gk.gmm, p.x, p.w, p.sizes, p.options))
    end)
  end

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    check_shape("one tile", { sizes = { 64 }, k = 64, n = 64, dtype = dtype })
    for _, kn in ipairs(WIDTHS) do
      check_shape("ragged", { sizes = RAGGED, k = kn[1], n = kn[2], dtype = dtype })
    end
    for _, bias in ipairs(support.FLOAT_TYPES) do
      check_shape(bias .. " bias", { sizes = RAGGED, k = 24, n = 72, dtype = dtype, bias = bias })
    end
    for _, act in ipairs(gemm.ACTIVATIONS) do
      check_shape(act, { sizes = RAGGED, k = 40, n = 72, dtype = dtype, act = act })
    end
    for _, n in ipairs({ 60, 13 }) do
      local c = { sizes = RAGGED, k = 16, n = n, dtype = dtype, bias = dtype, act = "silu" }
      check_shape("bias and silu", c)
    end
    check_shape("several tiles", { sizes = { 530, 3 }, k = 520, n = 264, dtype = dtype })
    local skewed = { 1500, 0, 2, 700, 1, 0, 0, 90 }
    check_shape("skewed bias", { sizes = skewed, k = 8, n = 136, dtype = dtype, bias = "f32" })
  end
  local many = cycling(1100, { 2, 0, 5, 1, 0, 0, 17 })
  check_shape("over 1024 groups", { sizes = many, k = 16, n = 24, dtype = "bf16", bias = "f32" })
  check_shape("over 16 rows of tiles", { sizes = { 5, 4500 }, k = 8, n = 264, dtype = "f16" })

  -- Hopper stores boxes of 64 rows, and cuts a group's last one short by starting it earlier. That
  -- cannot be done for a group that ends before row 64. In dw, K or N is the height of a group.
  for _, dtype in ipairs({ "f16", "bf16" }) do
    for _, sizes in ipairs({
      { 1, 5, 0, 57, 1, 1, 64, 130, 3 },
      { 63, 66 },
      { 20 },
      { 0, 64, 1, 0 },
    }) do
      local title = "groups of " .. table.concat(sizes, ", ")
      check_shape(title, { sizes = sizes, k = 24, n = 200, dtype = dtype })
    end
  end

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, kn in ipairs({ { 8, 24 }, { 40, 104 }, { 33, 72 }, { 264, 168 }, { 97, 35 } }) do
      check_added({ sizes = RAGGED, k = kn[1], n = kn[2], dtype = dtype })
    end
  end

  describe("takes sizes as", function()
    local forms = {
      { "an i64 tensor on the CPU", { dtype = "i64", device = "cpu" } },
      { "an i32 tensor on the CPU", { dtype = "i32", device = "cpu" } },
      { "an i64 tensor with x", { dtype = "i64" } },
      { "an i32 tensor with x", { dtype = "i32" } },
    }
    local c = { sizes = RAGGED, k = 16, n = 24, dtype = "bf16", bias = "bf16" }
    for _, form in ipairs(forms) do
      case(form[1], function()
        verify(problem(c), gk.tensor(RAGGED, form[2]))
      end)
    end
    case("a strided tensor", function()
      local sizes = gk.full({ #RAGGED, 2 }, -1, { dtype = "i32" }):transpose(1, 2)[2]
      verify(problem(c), sizes:copy_(RAGGED))
    end)
    case("groups", function()
      local groups = gk.groups(gk.randint(5, { 90 }), 6)
      verify(problem({ sizes = groups.sizes:totable(), k = 16, n = 24, dtype = "f16" }), groups)
    end)
    case("a tensor of 3000 groups", function()
      local sizes = cycling(3000, { 0, 3, 1, 0, 9 })
      verify(problem({ sizes = sizes, k = 8, n = 8, dtype = "f16" }), gk.tensor(sizes, forms[4][2]))
    end)
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    local c = { sizes = RAGGED, k = 40, n = 24, dtype = dtype, bias = dtype }
    for _, margins in ipairs({ { 8, 16 }, { 3, 5 }, { 0, 1 } }) do
      local before, after = margins[1], margins[2]
      each_order(("slices between %d and %d NaN columns"):format(before, after), c, function(p)
        for _, name in ipairs({ "x", "w", "dy", "bias" }) do
          p[name] = gemm.sliced(p[name], before, after)
        end
        p.options.bias = p.bias
        local path = gemm.path(dtype, true)
        assert.same({ path, path }, { verify(p) })
      end)
    end
    each_order("column-major operands", c, function(p)
      for _, name in ipairs({ "x", "w", "dy", "bias" }) do
        p[name] = gemm.column_major(p[name])
      end
      p.options.bias = p.bias
      verify(p)
    end)
    each_order("broadcast operands", c, function(p)
      for _, name in ipairs({ "x", "w", "dy" }) do
        p[name] = p[name]:narrow(1, 1, 1):expand(p[name]:shape())
      end
      verify(p)
    end)
    each_order("weights with NaN rows between the groups", c, function(p)
      p.w = gemm.sliced(p.w:transpose(2, 3), 1, 2):transpose(2, 3)
      verify(p)
    end)
    local odd = { sizes = RAGGED, k = 13, n = 21, dtype = dtype }
    each_order("odd widths in aligned rows", odd, function(p)
      for _, name in ipairs({ "x", "w", "dy" }) do
        p[name] = gemm.sliced(p[name], 8, 3)
      end
      local path = gemm.path(dtype, true)
      assert.same({ path, path }, { verify(p) })
    end)

    local empties = { { { 0, 0 }, 8, 8 }, { { 2, 1 }, 0, 8 }, { { 2, 1 }, 8, 0 }, { {}, 8, 8 } }
    for _, e in ipairs(empties) do
      local empty =
        { sizes = e[1], k = e[2], n = e[3], dtype = dtype, bias = dtype, act = "sigmoid" }
      each_order("empty", empty, verify)
    end
  end

  case("skips and adds gradients as asked, from one ctx", function()
    local p = problem({ sizes = RAGGED, k = 16, n = 24, dtype = "bf16", bias = "bf16" })
    local want = reference(p)
    local _, ctx = gk.gmm.forward(p.x, p.w, p.sizes, p.options)
    assert.same({}, { gk.gmm.backward_into(ctx, p.dy, false, false, false) })
    local dx, dw, dbias = gk.gmm.backward_into(ctx, p.dy, nil, false)
    agree({ { "dx", dx, want.dx }, { "dw", dw, nil }, { "dbias", dbias, want.dbias } })

    local dx_sum, dw_sum = gk.zeros(p.x:shape()), gemm.column_major(gk.zeros(p.w:shape()))
    local dbias_sum = gk.zeros(p.bias:shape(), { dtype = "bf16" })
    for _ = 1, 2 do
      assert.same({}, { gk.gmm.backward_into(ctx, p.dy, dx_sum, dw_sum, dbias_sum) })
    end
    agree({
      { "dx", dx_sum, want.dx * 2 },
      { "dw", dw_sum, want.dw * 2 },
      { "dbias", dbias_sum, want.dbias * 2 },
    }, support.TOLERANCE.bf16)
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    case("gives the same bits on each run: " .. dtype, function()
      local scale = device == "cpu" and 1 or 8
      local sizes, options = cycling(4 * scale, { 600, 0, 33, 200 }), { dtype = dtype }
      local x, dy = gk.randn({ 833 * scale, 72 }, options), gk.randn({ 833 * scale, 512 }, options)
      local w, bias = gk.randn({ #sizes, 72, 512 }, options), gk.randn({ #sizes, 512 })
      gemm.repeats_exactly(3 * scale, function()
        local y, ctx = gk.gmm.forward(x, w, sizes, { bias = bias, act = "gelu" })
        return { y, gk.gmm.backward(ctx, dy) }
      end)
    end)
  end

  describe("refuses", function()
    local function refuses(name, change, ...)
      local texts = { ... }
      case(name, function()
        local p = problem({ sizes = { 2, 1 }, k = 8, n = 16, dtype = "bf16" })
        fails(function()
          change(p)
          gk.gmm(p.x, p.w, p.sizes, p.options)
        end, table.unpack(texts))
        verify(problem({ sizes = { 2, 1 }, k = 8, n = 16, dtype = "bf16" }))
      end)
    end
    local function refuses_tensor(key, shape, dtype, ...)
      refuses(("%s of %s [%s]"):format(key, dtype, table.concat(shape, ", ")), function(p)
        local holder = key == "bias" and p.options or p
        holder[key] = gk.zeros(shape, { dtype = dtype })
      end, "gmm", key, ...)
    end
    refuses_tensor("x", { 3, 8 }, "f16", "f16", "bf16")
    refuses_tensor("x", { 3, 8 }, "i32", "i32")
    refuses_tensor("x", { 1, 3, 8 }, "bf16", "[1, 3, 8]")
    refuses_tensor("w", { 8, 16 }, "bf16", "[8, 16]")
    refuses_tensor("w", { 2, 16, 8 }, "bf16", "[G, K, N] with K = 8", "[2, 16, 8]")
    refuses_tensor("w", { 3, 8, 16 }, "bf16", "length 2", "[3, 8, 16]")
    refuses_tensor("bias", { 16 }, "bf16", "[2, 16]", "[16]")
    refuses_tensor("sizes", { 2 }, "f32", "f32")
    refuses_tensor("sizes", { 2, 1 }, "i32", "[2, 1]")

    local bad_sizes =
      { { 4, -1, "-1" }, { 2, 2, "4" }, { 1, 1, "2" }, { 2 ^ 32 + 2, 1, "429496729" } }
    for _, bad in ipairs(bad_sizes) do
      local title = ("sizes {%d, %d} "):format(bad[1], bad[2])
      refuses(title .. "in an array", function(p)
        p.sizes = { bad[1], bad[2] }
      end, "sizes", bad[3])
      refuses(title .. "in a tensor, by the next sync", function(p)
        p.sizes = gk.tensor({ bad[1], bad[2] }, { dtype = "i64" })
        local _, ctx = gk.gmm.forward(p.x, p.w, p.sizes)
        gk.gmm.backward(ctx, p.dy)
      end, "sizes", bad[3])
    end
    refuses("a fractional size", function(p)
      p.sizes = { 1.5, 1.5 }
    end, "sizes", "1.5")
    refuses("missing sizes", function(p)
      p.sizes = nil
    end, "sizes must be an array, an integer tensor or groups")
    refuses("groups of other rows", function(p)
      p.sizes = gk.groups({ 0, 1 }, 2)
    end, "add up to 2", "3 rows")
    refuses("an unknown activation", function(p)
      p.options.act = "tanh"
    end, "tanh", "relu", "gelu")
    refuses("an unknown option", function(p)
      p.options.trans_a = true
    end, "trans_a", "trans_b")
    refuses("a dy of another shape", function(p)
      gk.gmm.backward(select(2, gk.gmm.forward(p.x, p.w, p.sizes)), p.x)
    end, "dy", "[3, 16]", "[3, 8]")
    refuses("a backward after w has changed", function(p)
      local _, ctx = gk.gmm.forward(p.x, p.w, p.sizes)
      p.w:fill_(0)
      gk.gmm.backward(ctx, p.dy)
    end, "needs w", "written to in place")
  end)
end)

-- Sizes that fill a GPU of 132 SMs. Only then do tiles reach their full height, blocks
-- work in pairs, and one block takes many tiles.
support.on_gpu("gmm at scale", function()
  local heights = repeated(256, function(i)
    return i * 77 % 256 + 1
  end)
  local uneven = { 300, 0, 65, 513, 1, 256, 129, 700 }

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    local function check(title, sizes, k, n, bias, act)
      check_shape(title, { sizes = sizes, k = k, n = n, dtype = dtype, bias = bias, act = act })
    end
    check("every height, lone blocks", heights, 128, 128)
    check("every height, pairs", heights, 256, 256)
    check("every height, tails, bias and gelu", heights, 200, 456, dtype, "gelu")
    check("tiles of 128 rows", cycling(40, { 250, 130 }), 128, 128)
    check("pairs with an idle block", cycling(8, uneven), 1032, 1160, "f32")
    check("pairs, unaligned output", cycling(48, uneven), 64, 250, "f32", "relu")
    check("lone blocks, unaligned output", cycling(160, uneven), 64, 60)
    check("unaligned operands", cycling(24, uneven), 131, 261, dtype)
  end

  local function check(title, sizes, k, n, bias)
    check_shape(title, { sizes = sizes, k = k, n = n, dtype = "bf16", bias = bias })
  end
  for _, steps in ipairs({ 1, 2, 3, 5, 17 }) do
    local title = ("many tiles a block, reduction of %d x 64, "):format(steps)
    check(title .. "lone blocks", cycling(320, uneven), 64 * steps, 384)
    check(title .. "pairs", cycling(96, uneven), 64 * steps, 1024)
    check(title .. "in dw", repeated(96, 64 * steps), 512, 512)
  end
  for _, rows in ipairs({ 1, 7, 16, 40, 64 }) do
    check(("up to %d rows a group"):format(rows), cycling(128, { rows, 1, rows, 0 }), 512, 768)
  end
  check("over 16 rows of tiles, lone blocks", { 9000, 3, 4400 }, 72, 384)
  check("over 16 rows of tiles, pairs", { 9000, 3, 4400 }, 72, 512, "bf16")
  check("over 16 rows of tiles in dw", { 100, 70 }, 4360, 4360)
  check("one long group among empty ones", { 0, 0, 40000, 0, 0, 0, 0, 0 }, 256, 256, "f32")
  check("over 1024 groups, pairs", cycling(1500, { 70, 0, 200, 66 }), 64, 256, "f32")

  local short_first = cycling(83, { 7, 40, 17, 0, 321, 63, 257, 1, 600, 191 })
  check("short first groups, lone blocks", short_first, 72, 328)
  check("short first groups, pairs", short_first, 200, 456)
  check_added({ sizes = short_first, k = 296, n = 328, dtype = "bf16" })
  check_added({ sizes = short_first, k = 456, n = 488, dtype = "f16" })
  check_added({ sizes = short_first, k = 203, n = 488, dtype = "bf16" })

  case("reports wrong sizes at the next sync, not before", function()
    local p = problem({ sizes = cycling(64, uneven), k = 256, n = 256, dtype = "bf16" })
    local sizes = gk.tensor(p.sizes, { dtype = "i32" }) * 1000
    local _, ctx = gk.gmm.forward(p.x, p.w, sizes)
    gk.gmm.backward(ctx, p.dy)
    fails(gk.sync, "sizes", tostring(p.rows))
    verify(p)
  end)

  case("refuses operands on two devices", function()
    fails(function()
      gk.gmm(gk.ones({ 1, 8 }), gk.ones({ 1, 8, 8 }, { device = "cpu" }), { 1 })
    end, "cpu", "cuda")
  end)
end)

-- Mistakes that grouped GEMMs are prone to. Zeros pad the two features to `width`.
local function known_faults(device, dtype, width)
  local function padded(values)
    local t = gk.tensor(values)
    local shape = t:shape()
    shape[#shape] = width
    shape[2] = width
    local whole = gk.zeros(shape, { dtype = dtype })
    whole:narrow(2, 1, 2):narrow(-1, 1, 2):copy_(t)
    return whole
  end
  local function holds(t, values)
    close(t:narrow(2, 1, 2):narrow(-1, 1, 2), values, 0)
  end
  local function base()
    local w = padded({ { { 1, 0 }, { 0, 1 } }, { { 9, 9 }, { 9, 9 } }, { { 1, 1 }, { 2, 0 } } })
    return padded({ { 1, 2 }, { 3, 4 }, { 5, 6 } }), w, padded({ { 1, 1 }, { 1, 1 }, { 1, 1 } })
  end
  local function run(sizes, x, w, dy)
    local y, ctx = gk.gmm.forward(x, w, sizes, { trans_b = true })
    assert.equal(gemm.path(dtype, true), gk.info().last_path)
    return y, gk.gmm.backward(ctx, dy)
  end
  local ZERO = { { 0, 0 }, { 0, 0 } }

  describe(("%s, width %d:"):format(dtype, width), function()
    case("the base case", function()
      local y, dx, dw = run({ 2, 0, 1 }, base())
      holds(y, { { 1, 2 }, { 3, 4 }, { 11, 10 } })
      holds(dx, { { 1, 1 }, { 1, 1 }, { 3, 1 } })
      holds(dw, { { { 4, 6 }, { 4, 6 } }, ZERO, { { 5, 6 }, { 5, 6 } } })
    end)

    case("an empty group gets a zero weight gradient", function()
      local _, _, dw = run({ 0, 3, 0 }, base())
      agree({ { "dw", dw, padded({ ZERO, { { 9, 12 }, { 9, 12 } }, ZERO }) } }, 0)
    end)

    case("rows past the last group are an error", function()
      for _, sizes in ipairs({ { 2, 0, 0 }, gk.tensor({ 2, 0, 0 }, { dtype = "i32" }) }) do
        fails(function()
          run(sizes, base())
        end, "add up to 2", "3 rows")
      end
    end)

    case("a neighbour's NaN stays out of the weight gradient", function()
      local x, w, dy = base()
      x[3], dy[3] = 0 / 0, 0 / 0
      local _, _, dw = run({ 2, 0, 1 }, x, w, dy)
      agree({ { "dw", dw:narrow(1, 1, 2), padded({ { { 4, 6 }, { 4, 6 } }, ZERO }) } }, 0)
    end)

    case("a neighbour's NaN weights stay out of y and dx", function()
      local x, w, dy = base()
      w[2] = 0 / 0
      local y, dx = run({ 2, 0, 1 }, x, w, dy)
      holds(y, { { 1, 2 }, { 3, 4 }, { 11, 10 } })
      holds(dx, { { 1, 1 }, { 1, 1 }, { 3, 1 } })
    end)

    case("a replay reads the sizes again", function()
      local sizes, x, w, dy = gk.tensor({ 2, 0, 1 }, { dtype = "i32" }), base()
      local step = gk.capture(function()
        return run(sizes, x, w, dy)
      end)
      for _ = 1, 3 do
        holds(step(), { { 1, 2 }, { 3, 4 }, { 11, 10 } })
      end
      sizes:copy_({ 0, 0, 3 })
      local y, _, dw = step()
      holds(y, { { 3, 2 }, { 7, 6 }, { 11, 10 } })
      holds(dw, { ZERO, ZERO, { { 9, 12 }, { 9, 12 } } })
    end)

    case("no tile's output overwrites the one before it", function()
      local sizes = cycling(384, { 0, 1, 128 })
      local levels = (gk.arange(384) % 4):to(dtype)
      local w = levels:reshape({ 384, 1, 1 }):expand({ 384, width, 64 }):clone()
      local want = {}
      for g, size in ipairs(sizes) do
        table.move(repeated(size, 64 * ((g - 1) % 4)), 1, size, #want + 1, want)
      end
      want = gk.tensor(want):reshape({ -1, 1 })
      local x = gk.ones({ #want, 64 }, { dtype = dtype })
      for time = 1, device == "cpu" and 2 or 200 do
        gk.scope(function()
          local y = gk.gmm(x, w, sizes, { trans_b = true })
          agree({ { "y of run " .. time, y, want:expand(y:shape()) } }, 0)
        end)
      end
    end)
  end)
end

support.on_each_device("gmm avoids known faults,", function(device)
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    known_faults(device, dtype, 2)
    known_faults(device, dtype, 64)
  end

  case("rows keep their order inside a group", function()
    local groups = gk.groups({ 1, 0, 1, 0, 1 }, 2)
    assert.same({ 1, 3, 0, 2, 4 }, groups.order:totable())
    local x = gk.group(gk.arange(5, { dtype = "f32" }):reshape({ 5, 1 }), groups)
    close(gk.gmm(x, gk.tensor({ { { 1 } }, { { 10 } } }), groups), { 1, 3, 0, 20, 40 }, 0)
  end)

  case("offsets pass 32 bits" .. (device == "cpu" and " #slow" or ""), function()
    local rows, options = 524289, { dtype = "bf16" }
    local x, w = gk.ones({ rows, 64 }, options), gk.ones({ 1, 64, 4096 }, options)
    local y, ctx = gk.gmm.forward(x, w, { rows })
    close(y[rows], repeated(4096, 64), 0)
    assert.same({ 64, 64 }, { y:min():item(), y:max():item() })
    y:fill_(0)[rows] = 1
    local dx, dw = gk.gmm.backward(ctx, y)
    close(dx[rows], repeated(64, 4096), 0)
    agree({ { "dw", dw, w } }, 0)
    gk.trim_memory()
  end)
end)
