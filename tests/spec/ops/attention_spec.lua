local gemm = require("support.gemm")
local gk = require("gk")
local problems = require("support.attention_problems")
local reference = require("support.attention")
local support = require("support")

local agree, case, fails = gemm.agree, gemm.case, support.fails
local pick = support.pick
local attention, layouts, sparse = gk.attention, gk.layout, gk.sparse
local problem, run, NAMES = problems.new, problems.run, problems.NAMES
local as_tokens, normal, random_layout = problems.as_tokens, problems.normal, problems.random_layout

local function verify(p)
  return problems.verify(p, reference)
end

support.on_each_device("attention agrees with the sparse ops", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, dim in ipairs({ 1, 7, 32, 40, 64, 72, 96, 128, 136, 203, 256 }) do
      case(("%s, head size %d"):format(dtype, dim), function()
        local layout = random_layout(1, 70, 150, 64, 0.8)
        local p = problem({ dtype = dtype, dim = dim, layout = layout, kv_heads = 1 })
        local _, forward_path, backward_path = verify(p)
        local path = problems.path(p)
        assert.same({ path, path }, { forward_path, backward_path })
      end)
    end

    for _, dim in ipairs({ 24, 128, 250 }) do
      case(("%s, head size %d, with a bias"):format(dtype, dim), function()
        local layout = random_layout(1, 70, 90, 16)
        verify(problem({ dtype = dtype, dim = dim, layout = layout, bias = dtype }))
      end)
    end
  end

  for round = 1, 24 do
    case("on random layout " .. round, function()
      local c = { dtype = pick("f32", "f16", "bf16", "bf16"), dim = pick(16, 64, 64, 128) }
      c.batch, c.kv_heads, c.per = pick(1, 2), pick(1, 2), pick("head", "batch")
      c.heads, c.bias = c.kv_heads * pick(1, 1, 2, 3), pick(nil, nil, c.dtype, "f32")
      c.scale, c.view = pick(nil, nil, 0.05, -0.1), pick(nil, as_tokens)
      local entries = pick(1, c.batch * c.heads, c.per == "head" and c.heads or c.batch)
      local rows, cols = pick(1, math.random(200), math.random(200)), math.random(20, 300)
      c.layout = random_layout(entries, rows, cols, 1 << round % 8, pick(0.3, 0.6, 1))
      verify(problem(c))
    end)
  end

  for _, dim in ipairs({ 64, 128 }) do
    for name, build in pairs({
      causal = function(rows)
        return layouts.causal({ rows = rows, block = 128 })
      end,
      window = function(rows)
        return layouts.window({ rows = rows, block = 64, left = 150, right = 0 })
      end,
      ["whole blocks, with an empty row and an empty column"] = function(rows)
        return layouts.from_function(function(row, col)
          return row ~= 2 and col ~= 3
        end, { rows = rows, block = 128 })
      end,
    }) do
      case(("%s, over many tiles of head size %d"):format(name, dim), function()
        local dtype = name == "causal" and "bf16" or "f16"
        verify(problem({ dtype = dtype, dim = dim, layout = build(515), kv_heads = 1 }))
      end)
    end
  end

  for _, per in ipairs({ "head", "batch" }) do
    case("with as many heads as batch entries, per " .. per, function()
      local layout = random_layout(2, 40, 40, 8)
      verify(problem({ dtype = "f16", dim = 64, layout = layout, batch = 2, per = per }))
    end)

    case("with a bias per " .. per .. " on a shared layout", function()
      local c = { dtype = "bf16", dim = 16, batch = 2, heads = 3, per = per, bias = "f32" }
      c.layout, c.bias_batch = random_layout(1, 70, 70, 64, 1), per == "head" and 3 or 2
      verify(problem(c))
    end)
  end

  for _, scale in ipairs({ 0, -0.25 }) do
    case("at a scale of " .. scale, function()
      local layout = layouts.causal({ rows = 140, block = 16 })
      verify(problem({ dtype = "f16", dim = 64, layout = layout, scale = scale }))
    end)
  end

  for _, c in ipairs({
    { dtype = "bf16", dim = 128, rows = 1, heads = 8, kv_heads = 2 },
    { dtype = "f16", dim = 20, rows = 1, heads = 2, bias = "f16" },
    { dtype = "f32", dim = 40, rows = 3, heads = 2, kv_heads = 1 },
    { dtype = "bf16", dim = 64, rows = 70, heads = 1 },
  }) do
    case(("%d queries against a long cache, in %s"):format(c.rows, c.dtype), function()
      local shape = { rows = c.rows, cols = 1500, block = 64, offset = 1400 }
      c.layout = layouts.causal(shape)
      local _, forward_path = verify(problem(c))
      assert.equal(gemm.path(c.dtype, false), forward_path)
    end)
  end

  case("where one head has a long cache, one a short one and one none", function()
    local layout = layouts.from_ranges(function(_, head)
      if head < 3 then
        return 1, head == 1 and 1200 or 3
      end
    end, { rows = 1, cols = 1200, batch = 3, block = 32 })
    verify(problem({ dtype = "f16", dim = 32, layout = layout, heads = 3, kv_heads = 1 }))
  end)

  for name, view in pairs({
    ["[B, S, H, D]"] = as_tokens,
    ["aligned slices"] = function(x)
      return gemm.sliced(x, 8, 16)
    end,
    ["unaligned slices"] = function(x)
      return gemm.sliced(x, 1, 2)
    end,
    ["strided heads"] = gemm.column_major,
    ["one batch entry expanded"] = function(x)
      return x:narrow(1, 1, 1):expand(x:shape())
    end,
    ["one row expanded"] = function(x)
      return x:size(2) == 2 and x:narrow(3, 1, 1):expand(x:shape()) or x
    end,
  }) do
    for _, dtype in ipairs({ "f32", "bf16" }) do
      case(("on %s in %s"):format(name, dtype), function()
        local c = { dtype = dtype, dim = 64, batch = 2, kv_heads = 1, view = view }
        c.layout = layouts.causal({ rows = 70, block = 32 })
        verify(problem(c))
      end)
    end
  end
end)

support.on_each_device("attention", function(device)
  -- With q = k = 0 and v[j] = j, a row's result is the mean position of its keys, from 0.
  local function assert_mean_keys(layout, wanted)
    local rows, cols = layout:shape()[2], layout:shape()[3]
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      for _, dim in ipairs({ 1, 64, 128 }) do
        local q = gk.zeros({ 1, 1, rows, dim }, { dtype = dtype })
        local k = gk.zeros({ 1, 1, cols, dim }, { dtype = dtype })
        local y = attention(q, k, k:clone():copy_(gk.arange(cols):reshape({ cols, 1 })), layout)
        for row, mean in pairs(wanted) do
          support.close(y[1][1][row + 1], gemm.repeated(dim, mean), 1e-6)
        end
      end
    end
  end

  case("keeps to a window that is no multiple of the block", function()
    local window = layouts.window({ rows = 48, block = 16, left = 19, right = 0 })
    assert_mean_keys(window, { [31] = 21.5 })
  end)

  case("keeps documents apart", function()
    local documents = layouts.documents({ lengths = { 20, 12, 16 }, block = 16 })
    local wanted = { [19] = 9.5, [20] = 20, [31] = 25.5, [47] = 39.5 }
    assert_mean_keys(documents & layouts.causal({ rows = 48, block = 16 }), wanted)
  end)

  case("gives no NaN where the first keys are absent", function()
    assert_mean_keys(layouts.from_blocks({ { 0, 1 } }, 16), { [0] = 23.5, [15] = 23.5 })
    local late = layouts.from_ranges(function(row)
      return row == 1 and 1 or 138, 144
    end, { rows = 2, cols = 144, block = 16 })
    assert_mean_keys(late, { [0] = 71.5, [1] = 140 })
  end)

  case("gives 0 and no gradient to a query with no key", function()
    local p = problem({ dtype = "bf16", dim = 64, layout = random_layout(1, 50, 50, 16, 1) })
    local got = run(p)
    assert.equal(0, got[1]:narrow(3, 5, 1):abs():max():item())
    assert.equal(0, got[2]:narrow(3, 5, 1):abs():max():item())
    p.dy:narrow(3, 5, 1):fill_(100)
    local again = run(p)
    agree({ { "dk", again[3], got[3] }, { "dv", again[4], got[4] } }, 0)
  end)

  case("treats a bias of -inf as absent", function()
    local causal = layouts.causal({ rows = 40, block = 16, offset = -3 })
    local p = problem({ dtype = "f32", dim = 8, layout = causal })
    local want = run(p)
    p.layout = layouts.full({ rows = 40, block = 16 })
    local zeros = sparse.from_dense(gk.zeros({ 40, 40 }), causal)
    p.options.bias = sparse.from_dense(sparse.to_dense(zeros, { fill = -math.huge }), p.layout)
    local got = run(p)
    for i = 1, 4 do
      agree({ { NAMES[i], got[i], want[i] } })
    end
    assert.equal(0, got[5]:ne(got[5]):sum():item())
  end)

  -- Every third query is masked throughout, and the others from a random key on.
  for _, c in ipairs({
    { mask = -1e9, dtype = "f32", dim = 8, rows = 70, cols = 70 },
    { mask = -3.4028234e38, dtype = "f32", dim = 200, rows = 40, cols = 70 },
    { mask = -3.4028234e38, dtype = "f16", bias = "f32", dim = 64, rows = 130, cols = 100 },
    { mask = -3.3895313e38, dtype = "bf16", dim = 128, rows = 70, cols = 130, bias_batch = 2 },
    { mask = -65504, dtype = "f16", dim = 16, rows = 70, cols = 70 },
    { mask = -1e30, dtype = "bf16", dim = 64, rows = 3, cols = 2100 }, -- a GPU splits its keys
    { mask = 3e38, dtype = "f32", dim = 8, rows = 9, cols = 70 },
  }) do
    case(("takes a mask of %g in %s, head size %d"):format(c.mask, c.dtype, c.dim), function()
      c.bias, c.layout = c.bias or c.dtype, random_layout(1, c.rows, c.cols, 16, 0.9)
      local p = problem(c)
      local dense = sparse.to_dense(p.options.bias)
      for row = 1, c.rows do
        local first = row % 3 == 1 and 1 or math.random(c.cols)
        dense:narrow(2, row, 1):narrow(3, first, c.cols - first + 1):fill_(c.mask)
      end
      p.options.bias = sparse.from_dense(dense, c.layout)
      verify(p)
    end)
  end

  case("tells two huge masks apart", function()
    local all = layouts.full({ rows = 1, cols = 3, block = 16 })
    local bias = sparse.from_dense(gk.tensor({ { -3.4e38, -3e38, -3e38 } }), all)
    local v = gk.tensor({ 1, 2, 4 }):reshape({ 1, 1, 3, 1 })
    local y, ctx = attention.forward(gk.ones({ 1, 1, 1, 1 }), v, v, all, { bias = bias })
    local _, _, dv = attention.backward(ctx, gk.ones(y:shape()))
    support.close(y, { 3 })
    support.close(dv, { 0, 0.5, 0.5 })
  end)

  case("never takes a query with a huge score for one with no key", function()
    for _, dtype in ipairs({ "f32", "bf16" }) do
      local q = gk.zeros({ 1, 1, 64, 64 }, { dtype = dtype })
      q:narrow(4, 1, 1):copy_((gk.arange(64):reshape({ 64, 1 }) + 100) * 1e10)
      local k = gk.ones({ 1, 1, 1, 64 }, { dtype = dtype })
      local y = attention(q, k, k, layouts.full({ rows = 64, cols = 1, block = 16 })):to("f32")
      assert.equal(0, (y - 1):abs():gt(0.01):sum():item()) -- 1, or NaN
    end
  end)

  case("stays finite at scores in the thousands", function()
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      local q = gk.full({ 1, 1, 2, 64 }, 8, { dtype = dtype })
      q[1][1][2] = -8
      local k = gk.zeros({ 1, 1, 200, 64 }, { dtype = dtype })
      k:copy_(gk.arange(200):reshape({ 200, 1 }))
      local y = attention(q, k, k, layouts.full({ rows = 2, cols = 200, block = 8 }))
      support.close(y:narrow(4, 1, 1), { 199, 0 }, 1e-3)
    end
  end)

  case("keeps a NaN to the queries that see it", function()
    local causal = layouts.causal({ rows = 300, block = 16 })
    local p = problem({ dtype = "bf16", dim = 64, layout = causal })
    p.k[1][1][200] = 0 / 0
    p.v[1][2][257] = 0 / 0
    local y = attention(p.q, p.k, p.v, p.layout)
    local nans = y:ne(y):sum(4)[1]
    assert.equal(0, nans[1]:narrow(1, 1, 199):sum():item())
    assert.equal(101 * 64, nans[1]:sum():item())
    assert.equal(0, nans[2]:narrow(1, 1, 256):sum():item())
    assert.equal(44 * 64, nans[2]:sum():item())
  end)

  case("passes gradcheck", function()
    local layout = random_layout(2, 6, 9, 4, 1)
    local p = problem({ dtype = "f32", dim = 3, layout = layout, kv_heads = 1, bias = "f32" })
    assert.is_true((gk.gradcheck(attention, p.q, p.k, p.v, layout, p.options)))
  end)

  case("returns [B, S, H, D] for slices of one projection", function()
    local packed = normal({ 2, 20, 3, 4, 8 }, "f16")
    local function part(i)
      return packed:narrow(3, i, 1):reshape({ 2, 20, 4, 8 }):transpose(2, 3)
    end
    local p = { q = part(1), k = part(2), v = part(3), dy = part(1), options = {} }
    p.layout = layouts.causal({ rows = 20, block = 16 })
    for i, result in ipairs((verify(p))) do
      result:transpose(2, 3):contiguous():fill_(7) -- a copy would leave the result as it was
      assert.equal(7, result:min():item(), NAMES[i])
    end
  end)

  case("takes empty tensors and empty layouts", function()
    for _, c in ipairs({
      { batch = 0 },
      { heads = 0 },
      { heads = 0, kv_heads = 2 },
      { dim = 0 },
      { layout = layouts.full({ rows = 0, cols = 5, block = 16 }) },
      { layout = layouts.full({ rows = 5, cols = 0, block = 16 }) },
      { layout = ~layouts.full({ rows = 5, block = 16 }) },
    }) do
      c.dtype, c.bias, c.dim = "bf16", "bf16", c.dim or 64
      c.layout = c.layout or layouts.full({ rows = 5, block = 16 })
      local p = problem(c)
      local got = run(p)
      for i, like in ipairs({ p.q, p.q, p.k, p.v, p.options.bias:blocks() }) do
        agree({ { NAMES[i], got[i], gk.zeros(like:shape()) } }, 0)
      end
    end
  end)

  case("gives the same bits on every run", function()
    local layout = layouts.causal({ rows = 400, block = 128 })
    local c = { dtype = "bf16", dim = 64, layout = layout, kv_heads = 1 }
    local p = problem(c)
    gemm.repeats_exactly(3, function()
      return (run(p))
    end)
  end)

  case("can be captured", function()
    for _, c in ipairs({
      { dim = 64, layout = layouts.causal({ rows = 130, block = 16 }) },
      { dim = 12, layout = random_layout(1, 1, 700, 16), bias = "f32" },
      { dim = 64, layout = random_layout(1, 1, 700, 16), heads = 4, kv_heads = 2 },
    }) do
      c.dtype = "bf16"
      local p = problem(c)
      local step = gk.capture(function()
        return table.unpack((run(p)))
      end)
      for _ = 1, 3 do
        p.q:copy_(normal(p.q:shape()))
        local got = { step() }
        for i, want in ipairs((run(p))) do
          agree({ { NAMES[i], got[i], want } }, 0)
        end
      end
    end
  end)

  case("skips gradients, or adds them to buffers", function()
    local layout = random_layout(1, 30, 30, 16, 1)
    local p = problem({ dtype = "f16", dim = 8, layout = layout, bias = "f16", view = as_tokens })
    local want = run(p)
    local _, ctx = attention.forward(p.q, p.k, p.v, layout, p.options)
    local dk, dbias = gk.ones(p.k:shape()), gk.ones(want[5]:shape())
    local dq, _, dv = attention.backward_into(ctx, p.dy, false, dk, nil, dbias)
    assert.is_nil(dq)
    agree({
      { "dk", dk, want[3]:to("f32") + 1 },
      { "dv", dv, want[4] },
      { "dbias", dbias, want[5]:to("f32") + 1 },
    }, support.TOLERANCE.f16) -- `want` is rounded to f16, and the buffers are not
  end)

  case("runs a window over 131,072 tokens in linear memory", function()
    local dim = device == "cpu" and 8 or 64
    local function peak(rows)
      local layout = layouts.window({ rows = rows, block = 128, left = 99, right = 0 })
      local zeros = gk.zeros({ 1, 1, rows, dim }, { dtype = "bf16" })
      local v, before = zeros + 3, support.live_bytes()
      gk.reset_peak()
      local y, ctx = attention.forward(zeros, zeros, v, layout)
      local _, _, dv = attention.backward(ctx, v)
      local bytes = gk.memory().peak - before
      support.close(y[1][1][rows], gemm.repeated(dim, 3))
      support.close(dv[1][1][rows - 200], gemm.repeated(dim, 3))
      return bytes
    end
    local short, long = gk.scope(peak, 32768), gk.scope(peak, 131072)
    assert.is_true(long <= 4.2 * short, ("%d bytes, against %d"):format(long, short))
    assert.is_true(long <= 131072 * 256 * 4, ("%d bytes"):format(long))
  end)

  case("notices a write to its result", function()
    local p = problem({ dtype = "f32", dim = 4, layout = layouts.full({ rows = 3, block = 4 }) })
    local y, ctx = attention.forward(p.q, p.k, p.v, p.layout)
    y:fill_(0)
    support.refuses("backward needs y", attention.backward, ctx, p.dy)
  end)

  case("names bad arguments", function()
    local x, layout = gk.ones({ 2, 4, 8, 16 }), layouts.causal({ rows = 8, block = 4 })
    local function refuses(text, changes)
      fails(function()
        local k = changes.k or x
        attention(changes.q or x, k, changes.v or k, changes.layout or layout, changes.options)
      end, "attention", text)
    end
    local function batch_of(batch)
      return layouts.causal({ rows = 8, block = 4, batch = batch })
    end
    local function bias_on(where, dtype)
      return { bias = sparse.from_dense(gk.ones({ 8, 8 }, { dtype = dtype }), where) }
    end
    local wide = gk.ones({ 1, 1, 8, 257 })
    refuses("q must have 4 axes", { q = x[1] })
    refuses("i32", { q = x:to("i32") })
    refuses("f16", { v = x:to("f16") })
    refuses("k is [1, 4, 8, 16]", { k = x:narrow(1, 1, 1) })
    refuses("k is [2, 4, 8, 8]", { k = x:narrow(4, 1, 8) })
    refuses("[2, 4, 7, 16]", { v = x:narrow(3, 1, 7) })
    refuses("the 3 heads of k do not divide the 4 heads of q", { k = x:narrow(2, 1, 3) })
    refuses("the 0 heads of k", { k = x:narrow(2, 1, 0) })
    refuses("257, but the most is 256", { q = wide, k = wide })
    refuses("8 queries and 6 keys, but the layout is [1, 8, 8]", { k = x:narrow(3, 1, 6) })
    refuses("layout must be", { layout = x })
    refuses('a batch of 2, but a batch of 2 with 4 heads takes 1, 8 or, with per = "head", 4', {
      layout = batch_of(2),
    })
    refuses('with per = "batch", 2', { layout = batch_of(4), options = { per = "batch" } })
    refuses('"row"', { options = { per = "row" } })
    refuses("scale must be finite", { options = { scale = math.huge } })
    refuses("scale must be finite", { options = { scale = 0 / 0 } })
    refuses("bias must be", { options = { bias = x } })
    refuses("must have the same layout", { options = bias_on(layout:transpose()) })
    refuses("bf16", { options = bias_on(layout, "bf16") })
    refuses("scale", { options = { causal = true } })
  end)
end)
