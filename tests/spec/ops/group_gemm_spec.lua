local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local agree, case, random = gemm.agree, gemm.case, gemm.random
local close, fails, repeated = support.close, support.fails, gemm.repeated

local PARTS = { "da", "db", "dbias" }

-- A problem for each {M, N, K}. `bias` is a dtype, which two of every three problems then have.
local function problems_of(shapes, dtype, bias)
  return repeated(#shapes, function(i)
    local m, n, k = table.unpack(shapes[i])
    local own_bias = bias and i % 3 ~= 0 and random({ n }, bias) or nil
    return { random({ m, k }, dtype), random({ n, k }, dtype, k), own_bias }
  end)
end

local function random_dy(problems)
  return repeated(#problems, function(i)
    return random({ #problems[i][1], #problems[i][2] }, problems[i][1]:dtype())
  end)
end

local function ones_like(problem)
  return repeated(#problem, function(part)
    return gk.ones(problem[part]:shape())
  end)
end

-- The results, a tensor each, whether or not they came side by side.
local function as_list(y, problems)
  local first = 1
  return not gk.type(y) and y
    or repeated(#problems, function(i)
      first = first + #problems[i][2]
      return y:narrow(2, first - #problems[i][2], #problems[i][2])
    end)
end

-- Checks the call, forward, backward, and backward into f32 buffers. Returns forward's path.
local function verify(problems, options, dy)
  options, dy = options or {}, dy or random_dy(problems)
  local y, ctx = gk.group_gemm.forward(problems, options)
  local path = gk.info().last_path
  local given = options.concat and gk.cat(dy, 2) or dy
  assert.same(options.concat and given:shape() or #dy, options.concat and y:shape() or #y)
  local grads = gk.group_gemm.backward(ctx, given)
  local sums = repeated(#problems, function(i)
    return { false, table.unpack(ones_like(problems[i]), 2) }
  end)
  gk.group_gemm.backward_into(ctx, given, sums)

  local alone, checks = as_list(gk.group_gemm(problems, options), problems), {}
  for i, result in ipairs(as_list(y, problems)) do
    local a, b, bias = table.unpack(problems[i])
    local want_y, da, db, dbias = gemm.linear(a, b, bias, options.act, dy[i])
    local function check(name, got, want)
      local title = ("%s of problem %d (M=%d N=%d K=%d)"):format(name, i, #a, #b, a:size(2))
      checks[#checks + 1] = { title, got, want }
    end
    check("y", result, want_y)
    check("y without a ctx", alone[i], want_y)
    for part, want in ipairs({ da, db, dbias or false }) do
      check(PARTS[part], grads[i][part], want or nil)
      assert.equal(
        want and problems[i][part]:dtype() or nil,
        want and grads[i][part]:dtype() or nil
      )
    end
    check("added db", sums[i][2], db + 1)
    check("added dbias", sums[i][3], dbias and dbias + 1)
  end
  agree(checks)
  return path
end

-- The tuned launch comes last, so one problem that is not empty is enough to show in the path.
local function check_shapes(title, shapes, dtype, bias, options)
  local has_work = false
  for _, shape in ipairs(shapes) do
    has_work = has_work or shape[1] * shape[2] * shape[3] > 0
  end
  case(("%s: %s%s"):format(title, dtype, bias and ", bias " .. bias or ""), function()
    assert.equal(gemm.path(dtype, has_work), verify(problems_of(shapes, dtype, bias), options))
  end)
end

-- The sums are exact. Each buffer lies between two rows, which must not change.
local function check_added(title, shapes, dtype)
  case(("adds db to f32, and nothing beside it, %s: %s"):format(title, dtype), function()
    local problems, requests, checks = problems_of(shapes, dtype), {}, {}
    local dy = random_dy(problems)
    for i, p in ipairs(problems) do
      local n, k = #p[2], p[2]:size(2)
      local whole = random({ n + 2, k }, "f32")
      local want = whole:clone()
      want:narrow(1, 2, n):add_((select(3, gemm.linear(p[1], p[2], nil, nil, dy[i]))))
      requests[i] = { false, whole:narrow(1, 2, n) }
      checks[i] = { ("problem %d (N=%d K=%d)"):format(i, n, k), whole, want }
    end
    gk.group_gemm.backward_into(select(2, gk.group_gemm.forward(problems)), dy, requests)
    assert.equal(gemm.path(dtype, true), gk.info().last_path)
    agree(checks, 0)
  end)
end

-- `count` shapes that step through the sizes given for M, N and K at different rates.
local function varied(count, ms, ns, ks)
  return repeated(count, function(i)
    return { ms[i % #ms + 1], ns[i % #ns + 1], ks[i % #ks + 1] }
  end)
end

local ALIGNED = { { 70, 136, 72 }, { 1, 8, 8 }, { 300, 64, 200 }, { 33, 264, 128 } }
local MIXED = { { 20, 60, 3 }, { 70, 64, 64 }, { 0, 8, 8 }, { 9, 7, 130 }, { 5, 60, 16 } }

support.on_each_device("group_gemm", function(device)
  case("gives a known result and known gradients", function()
    local problems = {
      { gk.tensor({ { 1, 2 }, { 3, 4 } }), gk.tensor({ { 1, -1 } }), gk.tensor({ 10 }) },
      { gk.tensor({ { 2 }, { 5 } }), gk.tensor({ { 1 }, { 2 }, { 3 } }) },
    }
    local y = gk.group_gemm(problems)
    assert.same(
      { { { 9 }, { 9 } }, { { 2, 4, 6 }, { 5, 10, 15 } } },
      { y[1]:totable(), y[2]:totable() }
    )
    local joined, ctx = gk.group_gemm.forward(problems, { concat = true })
    assert.same({ { 9, 2, 4, 6 }, { 9, 5, 10, 15 } }, joined:totable())
    local grads = gk.group_gemm.backward(ctx, gk.ones({ 2, 4 }))
    close(grads[1][1], { { 1, -1 }, { 1, -1 } }, 0)
    close(grads[1][2], { { 4, 6 } }, 0)
    close(grads[1][3], { 2 }, 0)
    close(grads[2][1], { { 6 }, { 6 } }, 0)
    close(grads[2][2], { { 7 }, { 7 }, { 7 } }, 0)
    assert.is_nil(grads[2][3])
  end)

  for _, concat in ipairs({ false, true }) do
    case("passes gradcheck, concat = " .. tostring(concat), function()
      local problems = problems_of({ { 3, 2, 4 }, { 3, 5, 1 }, { 3, 1, 2 } }, "f32", "f32")
      assert.is_true(gk.gradcheck(gk.group_gemm, problems, { act = "silu", concat = concat }))
    end)
  end

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    check_shapes("one tile", { { 64, 64, 64 } }, dtype)
    check_shapes("aligned", ALIGNED, dtype)
    for _, bias in ipairs(support.FLOAT_TYPES) do
      check_shapes("aligned", ALIGNED, dtype, bias)
    end
    check_shapes("N = 60", { { 50, 60, 64 }, { 130, 60, 24 } }, dtype, dtype)
    check_shapes("K = 3", { { 50, 16, 3 }, { 130, 5, 3 } }, dtype, dtype)
    check_shapes("M = 0", { { 0, 16, 8 }, { 4, 8, 8 }, { 0, 3, 5 } }, dtype, dtype)
    check_shapes("N = 0", { { 5, 0, 8 }, { 4, 8, 8 } }, dtype, dtype)
    check_shapes("K = 0", { { 5, 16, 0 }, { 4, 8, 8 }, { 2, 3, 0 } }, dtype, dtype)
    check_shapes("aligned and unaligned", MIXED, dtype, dtype)
    check_shapes("several tiles", { { 530, 264, 520 }, { 3, 8, 8 } }, dtype, dtype)
    for _, act in ipairs(gemm.ACTIVATIONS) do
      check_shapes(act, MIXED, dtype, dtype, { act = act })
    end

    local aligned = { { 70, 64, 72 }, { 70, 8, 8 }, { 70, 136, 24 } }
    local odd = { { 70, 60, 64 }, { 70, 3, 5 }, { 70, 0, 8 }, { 70, 64, 16 }, { 70, 9, 0 } }
    for _, act in ipairs({ false, "gelu" }) do
      local options, suffix = { concat = true, act = act or nil }, act and ", " .. act or ""
      check_shapes("concat at aligned columns" .. suffix, aligned, dtype, dtype, options)
      check_shapes("concat at odd columns" .. suffix, odd, dtype, "f32", options)
    end
  end

  local hundreds = varied(300, { 1, 17, 0, 40, 70 }, { 8, 60, 24, 1 }, { 8, 72, 3, 16, 40, 64, 0 })
  check_shapes("300 problems", hundreds, "bf16", "bf16")
  check_shapes("300 problems", hundreds, "f32", "f32", { act = "relu" })
  local joined = varied(300, { 19 }, { 8, 16, 24 }, { 8, 72, 16, 40 })
  check_shapes("300 problems, concat", joined, "f16", "f16", { concat = true })

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    local shapes = varied(20, { 70, 1, 130 }, { 33, 8, 100, 264 }, { 40, 8, 104, 35, 168 })
    check_added("20 problems", shapes, dtype)
  end

  -- Hopper copies unaligned operands, 32 in a launch. In turn a, b, both or neither are such views.
  for _, dtype in ipairs({ "f16", "bf16" }) do
    for _, count in ipairs({ 32, 33, 70 }) do
      case(("views at odd offsets in %d problems: %s"):format(count, dtype), function()
        local shapes = varied(count, { 9, 70, 1 }, { 24, 13, 72, 8, 60 }, { 8, 72, 16, 40, 136 })
        local problems = problems_of(shapes, dtype, dtype)
        local dy = random_dy(problems)
        for i, p in ipairs(problems) do
          local offset = 1 + i % 7
          p[1] = i % 2 == 1 and gemm.shifted(p[1], offset) or p[1]
          p[2] = i % 4 >= 2 and gemm.sliced(p[2], offset, i % 3) or p[2]
          dy[i] = i % 3 == 0 and gemm.shifted(dy[i], offset) or dy[i]
        end
        assert.equal(gemm.path(dtype, true), verify(problems, {}, dy))
      end)
    end
    local odd = varied(50, { 40, 3, 130 }, { 16, 21 }, { 1, 64, 7, 65, 131 })
    check_shapes("50 problems, most with an odd K", odd, dtype, dtype)
  end

  for _, dtype in ipairs({ "f32", "bf16" }) do
    local function check_views(title, view)
      case(title .. ": " .. dtype, function()
        local problems = problems_of(ALIGNED, dtype, dtype)
        local dy = random_dy(problems)
        for i, p in ipairs(problems) do
          p[1], p[2], dy[i] = view(p[1]), view(p[2]), view(dy[i])
          p[3] = p[3] and gemm.sliced(p[3]:reshape({ -1, 1 }), 1, 0):transpose(1, 2)[1]
        end
        assert.equal(gemm.path(dtype, true), verify(problems, {}, dy))
      end)
    end
    for _, before in ipairs({ 8, 3 }) do
      check_views(("slices after %d NaN columns"):format(before), function(t)
        return gemm.sliced(t, before, 16 - before)
      end)
    end
    check_views("column-major operands", gemm.column_major)

    case("neighbouring slices of one tensor, concat: " .. dtype, function()
      local x, first = random({ 90, 200 }, dtype), 1
      local problems = repeated(5, function(i)
        local k = ({ 64, 13, 3, 40, 80 })[i]
        first = first + k
        return { x:narrow(2, first - k, k), random({ 24, k }, dtype, k), random({ 24 }, dtype) }
      end)
      verify(problems, { concat = true, act = "relu" })
    end)

    case("nothing but empty problems: " .. dtype, function()
      verify(problems_of({ { 0, 8, 8 }, { 0, 0, 0 }, { 3, 0, 8 } }, dtype, dtype))
    end)

    case("gives the same bits on each run: " .. dtype, function()
      local scale, options = device == "cpu" and 1 or 8, { dtype = dtype }
      local problems = repeated(3 * scale, function(i)
        local k = 67 + i % 3 * 5
        return { gk.randn({ 600, k }, options), gk.randn({ 512, k }, options), gk.randn({ 512 }) }
      end)
      local dy = gk.randn({ 600, 512 * #problems }, options)
      gemm.repeats_exactly(3 * scale, function()
        local y, ctx = gk.group_gemm.forward(problems, { act = "silu", concat = true })
        local results = { y }
        for _, grads in ipairs(gk.group_gemm.backward(ctx, dy)) do
          table.move(grads, 1, #PARTS, #results + 1, results)
        end
        return results
      end)
    end)

    case("replays with new values, after other lists have run: " .. dtype, function()
      local problems = problems_of(MIXED, dtype, dtype)
      local dy = random_dy(problems)
      local step = gk.capture(function()
        local y, ctx = gk.group_gemm.forward(problems, { act = "silu" })
        return y, gk.group_gemm.backward(ctx, dy)
      end)
      for _ = 1, 4 do
        gk.group_gemm(problems_of(ALIGNED, dtype))
        for _, p in ipairs(problems) do
          p[1]:copy_(random(p[1]:shape(), dtype))
        end
        local y, grads = step()
        for i, p in ipairs(problems) do
          local want, da, db = gemm.linear(p[1], p[2], p[3], "silu", dy[i])
          agree({ { "y", y[i], want }, { "da", grads[i][1], da }, { "db", grads[i][2], db } })
        end
      end
    end)
  end

  case("writes, adds and skips each gradient as asked", function()
    local problems = problems_of(ALIGNED, "bf16", "bf16")
    local dy = random_dy(problems)
    local _, ctx = gk.group_gemm.forward(problems)
    local all = gk.group_gemm.backward(ctx, dy)
    local sums = ones_like(problems[1])
    local grads = gk.group_gemm.backward_into(ctx, dy, { sums, { false, nil, false } })
    assert.same({}, grads[1])
    agree({
      { "added da", sums[1], all[1][1]:to("f32") + 1 },
      { "added db", sums[2], all[1][2]:to("f32") + 1 },
      { "added dbias", sums[3], all[1][3]:to("f32") + 1 },
      { "skipped da", grads[2][1], nil },
      { "written db", grads[2][2], all[2][2] },
      { "skipped dbias", grads[2][3], nil },
      { "da with no request", grads[4][1], all[4][1] },
      { "dbias with no request", grads[4][3], all[4][3] },
    }, support.TOLERANCE.bf16)
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    case("adds the gradients of shared weights to one buffer: " .. dtype, function()
      local b, bias = random({ 136, 72 }, dtype), random({ 136 }, dtype)
      local problems = repeated(24, function()
        return { random({ 40, 72 }, dtype), b, bias }
      end)
      local dy, sums = random_dy(problems), { false, gk.zeros({ 136, 72 }), gk.zeros({ 136 }) }
      local _, ctx = gk.group_gemm.forward(problems)
      gk.group_gemm.backward_into(ctx, dy, repeated(#problems, sums))
      local a = gk.cat(
        repeated(#problems, function(i)
          return problems[i][1]
        end),
        1
      )
      local _, _, db, dbias = gemm.linear(a, b, bias, nil, gk.cat(dy, 1))
      agree({ { "db", sums[2], db }, { "dbias", sums[3], dbias } }, support.TOLERANCE[dtype])
    end)
  end

  describe("refuses", function()
    local function refuses(name, change, ...)
      local texts = { ... }
      case(name, function()
        local problems, options = problems_of({ { 3, 8, 16 }, { 2, 4, 8 } }, "f16", "f16"), {}
        fails(function()
          change(problems, options)
          gk.group_gemm(problems, options)
        end, "group_gemm", table.unpack(texts))
        verify(problems_of({ { 3, 8, 16 } }, "f16"))
      end)
    end
    local function refuses_part(name, part, shape, dtype, ...)
      refuses(name, function(problems)
        problems[2][part] = shape and gk.zeros(shape, { dtype = dtype })
      end, "problem 2", ...)
    end
    refuses_part("unequal K", 2, { 4, 9 }, "f16", "[2, 8]", "[4, 9]")
    refuses_part("two dtypes in a problem", 2, { 4, 8 }, "f32", "f16", "f32")
    refuses_part("integers", 1, { 2, 8 }, "i32", "i32")
    refuses_part("three axes", 1, { 1, 2, 8 }, "f16", "[1, 2, 8]")
    refuses_part("a bias of another length", 3, { 5 }, "f16", "bias", "[4]", "[5]")
    refuses_part("a missing b", 2, nil, nil, "b must be a tensor, got nil")
    refuses("two dtypes in a list", function(problems)
      problems[2] = problems_of({ { 1, 1, 1 } }, "bf16")[1]
    end, "f16", "bf16", "problem 2")
    refuses("a problem that is no table", function(problems)
      problems[2] = problems[2][1]
    end, "problem 2 must be {a, b}")
    refuses("a freed operand", function(problems)
      problems[1][2]:free()
    end, "freed", "problem 1")
    refuses("no problems", function()
      gk.group_gemm({})
    end, "1 to 65536 problems, got 0")
    refuses("too many problems", function(problems)
      gk.group_gemm(repeated(65537, problems[1]))
    end, "65537", "65536")
    refuses("concat with unequal M", function(_, options)
      options.concat = true
    end, "concat", "[3, 16]", "[2, 8]")
    refuses("an unknown option", function(_, options)
      options.bias = true
    end, "bias", "act, concat")
    refuses("too few gradients", function(problems)
      gk.group_gemm.backward(select(2, gk.group_gemm.forward(problems)), random_dy(problems)[1])
    end, "1", "2")
    refuses("a gradient of another shape", function(problems)
      local dy = random_dy(problems)
      gk.group_gemm.backward(select(2, gk.group_gemm.forward(problems)), { dy[2], dy[1] })
    end, "dy", "[3, 8]", "[2, 4]")
    refuses("a backward after an operand has changed", function(problems)
      local _, ctx = gk.group_gemm.forward(problems)
      problems[2][1]:fill_(0)
      gk.group_gemm.backward(ctx, random_dy(problems))
    end, "needs a", "written to in place")
  end)
end)

-- Lists that fill a GPU of 132 SMs, so that blocks take many tiles, and pair up.
support.on_gpu("group_gemm at scale", function()
  local heights = repeated(256, function(i)
    return i * 77 % 256 + 1
  end)
  local ks = { 64, 128, 192, 8, 1096, 72, 320 }
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    check_shapes("every height, lone blocks", varied(256, heights, { 128, 72, 384 }, ks), dtype)
    check_shapes("every height, pairs", varied(256, heights, { 256, 456, 512 }, ks), dtype, dtype)
    local wide = varied(24, { 1000, 513, 2048 }, { 1024, 1160 }, { 512, 1032, 256, 768, 2048 })
    check_shapes("pairs in every GEMM, gelu", wide, dtype, "f32", { act = "gelu" })
    local mixed = varied(200, { 700, 0, 300 }, { 60, 256, 250, 512 }, { 64, 3, 200, 131, 256 })
    check_shapes("aligned and unaligned", mixed, dtype, dtype)
    local joined = varied(64, { 1030 }, { 256, 512, 200 }, ks)
    check_shapes("concat, relu", joined, dtype, dtype, { concat = true, act = "relu" })
  end
  check_shapes("over 16 rows of tiles", { { 9000, 512, 72 }, { 4400, 1024, 64 } }, "bf16", "bf16")
  for _, count in ipairs({ 16, 17, 32, 33, 64, 65 }) do
    local title = ("%d problems in about two rounds of tiles"):format(count)
    check_shapes(title .. ", lone blocks", varied(count, { 256, 200 }, { 384, 72 }, ks), "f16")
    check_shapes(title .. ", pairs", varied(count, { 700 }, { 256, 512 }, ks), "bf16", "bf16")
  end
  check_added("lone blocks", varied(40, { 300, 70 }, { 297, 520, 40 }, { 328, 72, 104 }), "f16")
  check_added("pairs", varied(40, { 300, 70 }, { 297, 520, 456 }, { 488, 200, 456 }), "bf16")
  check_shapes("3000 problems", varied(3000, { 5, 70 }, { 8, 24, 16 }, { 8, 16, 72 }), "bf16")

  case("unaligned operands need no memory for copies", function()
    local a, b = table.unpack(problems_of({ { 4, 4096, 4095 } }, "bf16")[1])
    local want = gk.matmul(a, b, { trans_b = true })
    local problems = repeated(80, function()
      return { a, b }
    end)
    finally(gk.set_memory_limit)
    for _, room in ipairs({ 8 << 20, 100 << 20, 4 << 30 }) do
      gk.scope(function()
        gk.set_memory_limit(gk.memory().live + room)
        local results = gk.group_gemm(problems)
        gk.set_memory_limit()
        agree({ { "the first", results[1], want }, { "the last", results[80], want } })
      end)
    end
  end)

  case("many lists in flight keep their own problems", function()
    local lists = repeated(200, function(i)
      return problems_of(varied(1 + i % 40, { 9, 30 }, { 8, 16, 24 }, { 8, 3, 16 }), "bf16")
    end)
    local results = repeated(#lists, function(i)
      return gk.group_gemm(lists[i])
    end)
    agree(repeated(#lists, function(i)
      local last = #lists[i]
      local a, b = table.unpack(lists[i][last])
      return { "list " .. i, results[i][last], gk.matmul(a, b, { trans_b = true }) }
    end))
  end)
end)
