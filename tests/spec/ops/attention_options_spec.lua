-- Attention's cap, sinks, relative bias, layouts per key head and LSE, against a dense reference.
local gemm = require("support.gemm")
local gk = require("gk")
local problems = require("support.attention_problems")
local reference = require("support.dense_attention")
local support = require("support")

local attention, case, layouts = gk.attention, gemm.case, gk.layout
local pick = support.pick
local problem, random_layout = problems.new, problems.random_layout

local function verify(p)
  return problems.verify(p, reference)
end

local function every_option(c)
  c.softcap, c.dlse = 3, true
  c.bias, c.sinks, c.relative_bias = c.dtype, c.dtype, c.dtype
  return c
end

support.on_each_device("attention agrees with dense ops", function()
  for name, settings in pairs({
    ["a cap"] = { softcap = 1.5 },
    ["a cap and a negative scale"] = { softcap = 2, scale = -0.125 },
    ["sinks"] = { sinks = "f32" },
    ["a gradient of the LSE"] = { dlse = true },
    ["a bias"] = { bias = "f32" },
    ["a relative bias"] = { relative_bias = "f32" },
    ["every option"] = false,
  }) do
    for _, dims in ipairs({ { 40, 40 }, { 64, 64 }, { 128, 128 }, { 192, 128 }, { 256, 256 } }) do
      for _, dtype in ipairs(support.FLOAT_TYPES) do
        case(("with %s, in %s of size %d"):format(name, dtype, dims[1]), function()
          local c = { dtype = dtype, dim = dims[1], value_dim = dims[2], batch = 2, kv_heads = 1 }
          c.layout = random_layout(1, 140, 270, 32, 0.7)
          for key, value in pairs(settings or every_option({ dtype = dtype })) do
            c[key] = value
          end
          local p = problem(c)
          local _, forward_path, backward_path = verify(p)
          assert.same({ problems.path(p), problems.path(p) }, { forward_path, backward_path })
        end)
      end
    end
  end

  for _, c in ipairs({
    { relative_shape = { 1, 33 } },
    { relative_shape = { 2, 1 } },
    { relative_shape = { 2, 2 } },
    { relative_shape = { 2, 8 } },
    { relative_shape = { 2, 300 }, relative_first = -250 },
    { relative_shape = { 1, 64 }, relative_first = 100 },
    { relative_shape = { 2, 5 }, relative_first = 1 << 40 },
    { relative_shape = { 2, 5 }, relative_first = -(1 << 40) },
  }) do
    local shape = table.concat(c.relative_shape, ", ")
    for _, size in ipairs({ { 150, 270 }, { 270, 130 } }) do
      local title = "with a relative bias of [%s] from %s, for %d queries"
      case(title:format(shape, c.relative_first or "the default", size[1]), function()
        c.dtype, c.dim, c.batch, c.relative_bias = size[1] == 150 and "f32" or "f16", 16, 3, "f32"
        c.layout, c.dlse = random_layout(6, size[1], size[2], 64), true
        verify(problem(c))
      end)
    end
  end

  case("with a relative bias in a narrow window", function()
    local layout = layouts.window({ rows = 700, block = 16, left = 40, right = 0, offset = -130 })
    local c = { dtype = "bf16", dim = 64, layout = layout, relative_bias = "bf16", batch = 2 }
    c.relative_first = -160
    verify(problem(c))
  end)

  for _, entries in ipairs({ 1, 2, 6 }) do
    for _, rows in ipairs({ 1, 140 }) do
      for _, bias in ipairs({ false, "f16" }) do
        local title = "with %d entries per key head, %d queries and %s"
        case(title:format(entries, rows, bias and "a bias" or "sinks"), function()
          local c = { dtype = "f16", dim = 64, batch = 3, heads = 6, kv_heads = 2, per = "kv_head" }
          c.layout, c.bias = random_layout(entries, rows, 200, 16), bias or nil
          c.sinks, c.dlse = not bias and "f16" or nil, true
          verify(problem(c))
        end)
      end
    end
  end

  for name, c in pairs({
    ["sinks"] = { dtype = "bf16", sinks = "f32", dlse = true },
    ["sinks and a cap"] = { dtype = "f16", sinks = "bf16", softcap = 2, value_dim = 24 },
    ["every option"] = every_option({ dtype = "f32", value_dim = 136 }),
  }) do
    case("on one query against a long cache, with " .. name, function()
      c.dim, c.batch, c.heads, c.kv_heads = 64, 2, 6, 2
      c.layout = layouts.causal({ rows = 1, cols = 1500, offset = 1400, block = 64 })
      local p = problem(c)
      p.options.sinks:add_(5) -- as much weight as all the keys have
      local _, forward_path = verify(p)
      assert.equal(gemm.path(c.dtype, false), forward_path)
    end)
  end

  case("with sinks on many queries", function()
    verify(problem({ dtype = "f16", dim = 8, rows = 2200, cols = 9, batch = 3, sinks = "f32" }))
  end)

  for round = 1, 40 do
    case("on random options " .. round, function()
      local c = { dtype = pick("f32", "f16", "bf16"), dim = pick(20, 32, 64, 96, 128, 192) }
      c.value_dim, c.batch, c.kv_heads = pick(nil, nil, 16, 128), pick(1, 2), pick(1, 2)
      c.heads, c.per = c.kv_heads * pick(1, 2, 3), pick("head", "batch", "kv_head")
      c.softcap, c.scale, c.dlse = pick(nil, 1, 30), pick(nil, nil, 0.05, -0.1), pick(false, true)
      c.bias, c.sinks = pick(nil, nil, c.dtype, "f32"), pick(nil, "f32", "bf16")
      c.relative_bias, c.view = pick(nil, nil, "f32", "f16"), pick(nil, problems.as_tokens)
      c.relative_shape = { pick(1, c.heads), math.random(3, 70) }
      c.relative_first = c.relative_bias and pick(nil, math.random(-80, 10))
      c.rows, c.cols = pick(1, math.random(300), math.random(300)), math.random(40, 300)
      local width = c.per == "kv_head" and c.kv_heads or c.heads
      local entries = pick(1, c.batch * width, c.per == "batch" and c.batch or width)
      c.layout = round % 5 > 0 and random_layout(entries, c.rows, c.cols, 4 << round % 6, 0.8)
        or nil
      verify(problem(c))
    end)
  end

  -- Every third query is masked throughout. Its weight goes to the sink, unless that is masked too.
  for _, c in ipairs({
    { mask = -1e9, dtype = "f32", dim = 8, rows = 70, cols = 70 },
    { mask = -1e9, dtype = "bf16", dim = 64, rows = 140, cols = 150 },
    { mask = -3.4028234e38, dtype = "f16", dim = 128, rows = 140, cols = 150, softcap = 5 },
    { mask = -math.huge, dtype = "bf16", dim = 256, rows = 70, cols = 150 },
    { mask = -1e30, dtype = "bf16", dim = 64, rows = 4, cols = 2100 },
  }) do
    case(("with sinks and a mask of %g, at head size %d"):format(c.mask, c.dim), function()
      c.bias, c.sinks, c.heads, c.dlse = "f32", "f32", 3, true
      c.layout = random_layout(1, c.rows, c.cols, 16, 0.9)
      local p = problem(c)
      local dense = p.options.bias:to_dense()
      for row = 1, c.rows, 3 do
        dense:narrow(2, row, 1):fill_(c.mask)
      end
      p.options.bias = gk.sparse.from_dense(dense, c.layout)
      p.options.sinks[2], p.options.sinks[3] = c.mask, -math.huge
      local function unmasked(lse) -- huge elements would hide the others' errors
        return gk.where(lse:lt(-1e8), 0, lse)
      end
      local got, want = verify(p).lse, reference(p).lse
      support.close(unmasked(got), unmasked(want), c.softcap and support.TOLERANCE.f16)
    end)
  end
end)

support.on_each_device("attention", function()
  for name, layout in pairs({
    ["an empty row"] = layouts.causal({ rows = 5, block = 16, offset = -2 }),
    ["an empty layout"] = ~layouts.full({ rows = 5, block = 16 }),
    ["no keys"] = false,
  }) do
    case("gives the sink as the LSE, with " .. name, function()
      local c = { dtype = "bf16", dim = 64, batch = 3, rows = 5, cols = 0, relative_bias = "f32" }
      c.layout = layout or nil
      local p = problem(c)
      local function first_lses()
        return problems.run(p).lse:narrow(3, 1, 1)
      end
      support.close(first_lses(), gemm.repeated(6, -math.huge))
      p.options.sinks = gk.tensor({ 1.5, -math.huge })
      support.close(first_lses(), gemm.repeated(3, { 1.5, -math.huge }))
      p.dy:fill_(0)
      p.dlse = gk.zeros({ 3, 2, 5 })
      p.dlse:narrow(3, 1, 2):fill_(0.5)
      local got = problems.run(p)
      support.close(got.dsinks, { 3, 0 })
      support.close(got.drelative_bias, gk.zeros({ 2, 21 }), 0)
      support.close(got[1]:narrow(3, 1, 2), gk.zeros({ 3, 2, 2, 64 }), 0)
    end)
  end

  case("takes a sink of -inf for none, and gives all to a huge one", function()
    local p = problem({ dtype = "bf16", dim = 64, rows = 140, cols = 140 })
    local want = problems.run(p)
    p.options.sinks = gk.full({ 2 }, -math.huge)
    want.dsinks = gk.zeros({ 2 })
    problems.same(problems.run(p), want)
    p.options.sinks:fill_(1e30)
    local got = problems.run(p)
    support.close(got[1], gk.zeros(p.dy:shape()), 0)
    support.close(got.lse, gk.full({ 1, 2, 140 }, 1e30))
    support.close(got.dsinks, { 0, 0 }, 0)
  end)

  local function small()
    local layout = random_layout(2, 6, 9, 4, 1)
    local c = { dtype = "f32", dim = 3, value_dim = 2, layout = layout, kv_heads = 1 }
    c.relative_shape = { 2, 5 }
    return problem(every_option(c))
  end

  case("passes gradcheck with every option", function()
    local p = small()
    assert.is_true(gk.gradcheck(attention, p.q, p.k, p.v, p.layout, p.options))
  end)

  case("passes gradcheck with its LSE as a result", function()
    local with_lse = gk.op({
      forward = function(...)
        local y, ctx = attention.forward(...)
        return { y, ctx.lse }, ctx
      end,
      backward = attention.backward,
    })
    local p = small()
    assert.is_true(gk.gradcheck(with_lse, p.q, p.k, p.v, p.layout, p.options))
  end)

  case("adds the small gradients to buffers, and leaves the pass in 16 bits", function()
    local p = problem(every_option({ dtype = "bf16", dim = 64, rows = 70, cols = 90 }))
    local want = problems.run(p)
    local _, ctx = attention.forward(p.q, p.k, p.v, nil, p.options)
    ctx.lse:fill_(0) -- the backward pass does not read it
    local dsinks, drelative = gk.ones({ 2 }), gk.ones({ 21, 2 }):transpose(1, 2)
    local dq = attention.backward_into(ctx, { p.dy, p.dlse }, nil, nil, nil, nil, dsinks, drelative)
    support.close(dq, want[2], 0)
    support.close(dsinks - 1, want.dsinks, support.TOLERANCE.bf16)
    support.close(drelative - 1, want.drelative_bias, support.TOLERANCE.bf16)
  end)

  case("gives four gradients, and more only for sinks or a relative bias", function()
    local x, sinks, by_distance = gk.ones({ 1, 2, 3, 4 }), gk.ones({ 2 }), gk.ones({ 2, 3 })
    for options, count in pairs({
      [{ softcap = 2 }] = 4,
      [{ sinks = sinks }] = 5,
      [{ relative_bias = by_distance }] = 6,
      [{ sinks = sinks, relative_bias = by_distance }] = 6,
    }) do
      local y, ctx = attention.forward(x, x, x, nil, options)
      local function only_dq(...)
        return attention.backward_into(ctx, y, nil, false, false, false, false, false, ...)
      end
      assert.equal(count, select("#", attention.backward(ctx, y)))
      assert.equal(count, select("#", only_dq()))
      support.refuses("too many arguments", only_dq, false)
    end
  end)

  case("reads sinks, a table and a bias that are views", function()
    local layout = layouts.causal({ rows = 70, block = 64 })
    local p = problem(every_option({ dtype = "f16", dim = 64, layout = layout }))
    local want, options = problems.run(p), p.options
    options.sinks = gemm.sliced(options.sinks:reshape({ 2, 1 }), 1, 1):reshape({ 2 })
    options.relative_bias, p.dlse =
      gemm.column_major(options.relative_bias), gemm.sliced(p.dlse, 1, 0)
    local blocks = options.bias:blocks()
    local shifted = gemm.sliced(blocks:reshape({ -1 }), 1, 0):reshape(blocks:shape())
    options.bias = gk.sparse.new(shifted, layout)
    problems.same(problems.run(p), want)
  end)

  for name, c in pairs({
    ["every option"] = every_option({ dtype = "bf16", rows = 140, cols = 270 }),
    ["no layout"] = { rows = 140, cols = 270, value_dim = 32 },
    ["one query and sinks"] = { rows = 1, cols = 900, kv_heads = 1, sinks = "bf16" },
  }) do
    case("can be captured, and repeats its bits, with " .. name, function()
      c.dtype, c.dim = "bf16", 64
      local p = problem(c)
      local step = gk.capture(function()
        local got = problems.run(p)
        return got.lse, got.dsinks, got.drelative_bias, table.unpack(got)
      end)
      for _ = 1, 4 do
        p.q:copy_(problems.normal(p.q:shape()))
        local returned = table.pack(step())
        local got = { table.unpack(returned, 4, returned.n) }
        got.lse, got.dsinks, got.drelative_bias = table.unpack(returned, 1, 3)
        problems.same(got, (problems.run(p)))
        gk.trim_memory("cpu")
        gk.trim_memory()
      end
    end)
  end

  case("names bad options", function()
    local q, kv = gk.ones({ 2, 4, 8, 16 }), gk.ones({ 2, 2, 8, 16 })
    local function refuses(text, options, layout)
      support.refuses(text, attention, q, kv, kv, layout, options)
    end
    local function causal(batch, rows)
      return layouts.causal({ rows = rows or 8, block = 4, batch = batch })
    end
    support.refuses("head size of v is 257", attention, q, kv, gk.ones({ 2, 2, 8, 257 }))
    support.refuses("v must have 4 axes", attention, q, kv, kv[1])
    refuses("softcap must be positive, got 0", { softcap = 0 })
    for _, softcap in ipairs({ -1, math.huge, 0 / 0, 1e-50 }) do
      refuses("softcap must be positive and finite", { softcap = softcap })
    end
    refuses("sinks must have shape [4], got [2]", { sinks = gk.ones({ 2 }) })
    refuses("i32", { sinks = gk.ones({ 4 }, { dtype = "i32" }) })
    refuses("relative_bias must have 2 axes", { relative_bias = gk.ones({ 4 }) })
    refuses("[4, n] or [1, n] with n at least 1, got [2, 3]", { relative_bias = gk.ones({ 2, 3 }) })
    refuses("got [4, 0]", { relative_bias = gk.ones({ 4, 0 }) })
    refuses("too long", { relative_bias = gk.ones({ 1, 1 }):expand({ 1, (1 << 31) - 9 }) })
    refuses("relative_first is 3, but there is no relative_bias", { relative_first = 3 })
    refuses("relative_first must be", { relative_bias = gk.ones({ 1, 3 }), relative_first = 0.5 })
    refuses('2 key heads takes 1, 4 or, with per = "kv_head", 2', { per = "kv_head" }, causal(8))
    local three = gk.sparse.from_dense(gk.ones({ 3, 8, 8 }), layouts.full({ rows = 8 }))
    refuses("the bias has a batch of 3", { bias = three })
    refuses("the bias has a batch of 3", { bias = three }, layouts.full({ rows = 8 }))
    refuses("the layout has a batch of 3", { bias = three }, three:layout())
    refuses("bias must have every element, but it has 36 of [1, 8, 8]", {
      bias = gk.sparse.from_dense(gk.ones({ 8, 8 }), causal(1)),
    })
    refuses("8 keys, but the bias is [1, 4, 4]", {
      bias = gk.sparse.from_dense(gk.ones({ 4, 4 }), causal(1, 4)),
    })

    local y, ctx = attention.forward(q, kv, kv)
    support.refuses("dlse must have shape [2, 4, 8]", attention.backward, ctx, { y, y })
    support.refuses("1 to 2 results, got 3", attention.backward, ctx, { y, ctx.lse, y })
    support.refuses("dy[2] must be", attention.backward, ctx, { y, 1 })
  end)
end)
