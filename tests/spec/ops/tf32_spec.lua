-- The option tf32 of the grouped GEMMs: how far it may move a result, and that nothing moves
-- without it.
local compare = require("support.compare")
local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local agree, case, close = gemm.agree, gemm.case, support.close

-- Cutting an operand to TF32 takes up to 2^-10 of it, and 3.5e-4 on average; rounding takes half.
-- A GEMM has two operands, and an expert layer up to eight on the way to a gradient.
local ONE_GEMM = { element = 3e-3, l2 = 1e-3 }
local EXPERTS = { element = 2e-2, l2 = 4e-3 }

local function bounds(device, tf32, loose)
  return tf32 and device ~= "cpu" and loose or {}
end

-- ---- References in f64 ----

-- a b^T, as Lua's numbers.
local function product(a, b)
  local rows, columns, result = a:totable(), b:totable(), {}
  for i, row in ipairs(rows) do
    result[i] = {}
    for j, column in ipairs(columns) do
      local sum = 0
      for k = 1, #row do
        sum = sum + row[k] * column[k]
      end
      result[i][j] = sum
    end
  end
  return gk.tensor(result, { dtype = "f32" }):reshape({ #a, #b })
end

local function transposed(t)
  return t:transpose(-1, -2)
end

-- x [M, K], w [N, K] and dy, with all 24 bits in use unless `draw` makes them, and what they give.
local function linear(m, k, n, draw)
  draw = draw or gk.randn
  local x, w, dy = draw({ m, k }), draw({ n, k }), draw({ m, n })
  local p = { x = x, w = w, dy = dy, y = product(x, w), dx = product(dy, transposed(w)) }
  p.dw = product(transposed(dy), transposed(x))
  return p
end

-- The same for each group, and stacked.
local function grouped(sizes, k, n, draw)
  local p = {}
  for _, size in ipairs(sizes) do
    for name, t in pairs(linear(size, k, n, draw)) do
      p[name] = p[name] or {}
      table.insert(p[name], name:find("w") and t:unsqueeze(1) or t)
    end
  end
  for name, parts in pairs(p) do
    p[name] = gk.cat(parts, 1)
  end
  return p
end

-- ---- Calls ----

local GMM_RESULTS = { "y", "plain", "dx", "dw", "added" }

-- Every form of GEMM. p.w and the weight's gradients are [G, N, K], whatever the call gets.
local function run_gmm(p, sizes, trans_b, tf32)
  local function ordered(t)
    return trans_b and t or transposed(t):clone()
  end
  local w, options = ordered(p.w), { trans_b = trans_b, tf32 = tf32 }
  local y, ctx = gk.gmm.forward(p.x, w, sizes, options)
  local dx, dw = gk.gmm.backward(ctx, p.dy)
  local sum = gk.ones(w:shape())
  gk.gmm.backward_into(ctx, p.dy, false, sum)
  local plain = gk.gmm(p.x, w, sizes, options)
  return { y = y, plain = plain, dx = dx, dw = ordered(dw), added = ordered(sum) }
end

-- For each problem, y, dx, dw, dbias and dw added to ones.
local function run_list(list, tf32)
  local problems, dys, buffers = {}, {}, {}
  for i, p in ipairs(list) do
    problems[i], dys[i] = { p.x, p.w, gk.zeros({ #p.w }) }, p.dy
    buffers[i] = { false, gk.ones(p.w:shape()), false }
  end
  local ys, ctx = gk.group_gemm.forward(problems, { tf32 = tf32 })
  local results = gk.group_gemm.backward(ctx, dys)
  gk.group_gemm.backward_into(ctx, dys, buffers)
  for i, g in ipairs(results) do
    results[i] = { y = ys[i], dx = g[1], dw = g[2], dbias = g[3], added = buffers[i][2] }
  end
  return results
end

-- `arguments` are those of gk.experts or gk.moe. Returns y, every gradient, and the ctx.
local function run_layer(op, arguments, dy, options, device)
  local function placed(values)
    local copy = {}
    for key, value in pairs(values) do
      copy[key] = gk.type(value) and value:to(device) or value
    end
    return copy
  end
  local all = placed(arguments)
  all[#all + 1] = placed(options)
  local y, ctx = op.forward(table.unpack(all))
  return { y, op.backward(ctx, dy:to(device)) }, ctx
end

local function expert_weights(experts, width, hidden)
  local up = gk.randn({ experts, 2 * hidden, width }) * width ^ -0.5
  return up, gk.randn({ experts, width, hidden }) * hidden ^ -0.5
end

local function agree_by_name(names, got, want, tolerance)
  local checks = {}
  for i, name in ipairs(names) do
    checks[i] = { name, got[name], want[name] }
  end
  agree(checks, tolerance)
end

local RAGGED = { 37, 0, 1, 131, 16, 0 }
local WIDTHS = { { 64, 64 }, { 8, 8 }, { 72, 36 }, { 4, 132 }, { 33, 7 }, { 12, 30 } } -- K, N

support.on_each_device("TF32", function(device)
  for _, width in ipairs(WIDTHS) do
    local k, n = table.unpack(width)
    case(("in gmm is within its bound, and only on request: K=%d N=%d"):format(k, n), function()
      local p = grouped(RAGGED, k, n)
      p.plain, p.added = p.y, p.dw + 1
      for _, tf32 in ipairs({ false, true }) do
        local tolerance = bounds(device, tf32, ONE_GEMM)
        agree_by_name(GMM_RESULTS, run_gmm(p, RAGGED, true, tf32), p, tolerance)
        agree_by_name(GMM_RESULTS, run_gmm(p, RAGGED, false, tf32), p, tolerance)
        local views = { x = gemm.sliced(p.x, 1, 3), w = p.w, dy = gemm.sliced(p.dy, 4, 4) }
        agree_by_name(GMM_RESULTS, run_gmm(views, RAGGED, true, tf32), p, tolerance)
      end
    end)

    case(("passes no NaN between groups: K=%d N=%d"):format(k, n), function()
      local sizes = { 5, 70, 3, 0, 41, 130 }
      local p = { x = gk.randn({ 249, k }), w = gk.randn({ 6, n, k }), dy = gk.randn({ 249, n }) }
      for _, trans_b in ipairs({ false, true }) do
        for spoiled = 1, 2 do -- the odd groups, then the even ones
          local want, first = run_gmm(p, sizes, trans_b, true), 1
          local q = { x = p.x:clone(), w = p.w:clone(), dy = p.dy:clone() }
          for g, size in ipairs(sizes) do
            if g % 2 == spoiled % 2 and size > 0 then
              for _, t in ipairs({ q.x, q.dy, want.y, want.plain, want.dx }) do
                t:narrow(1, first, size):fill_(0 / 0)
              end
              q.w[g], want.dw[g], want.added[g] = 0 / 0, 0 / 0, 0 / 0
            end
            first = first + size
          end
          for name, got in pairs(run_gmm(q, sizes, trans_b, true)) do
            close(got, want[name], 0, name)
          end
        end
      end
    end)
  end

  -- These operands are TF32 numbers, and their sums are exact. On a GPU, the last two shapes have
  -- more tiles than it has SMs.
  local SHAPES = { { { 300, 0, 129, 7 }, 328, 264 }, { { 1100, 2 }, 131, 67 } }
  if device ~= "cpu" then
    SHAPES[3], SHAPES[4] = { gemm.repeated(60, 70), 136, 1028 }, { { 9000, 4097 }, 1024, 520 }
  end
  for _, shape in ipairs(SHAPES) do
    local sizes, k, n = table.unpack(shape)
    case(("is exact on short numbers: G=%d K=%d N=%d"):format(#sizes, k, n), function()
      local rows = gk.tensor(sizes, { dtype = "i64" }):sum():item()
      local p = { x = gemm.random({ rows, k }, "f32"), dy = gemm.random({ rows, n }, "f32") }
      p.w = gemm.random({ #sizes, n, k }, "f32")
      for _, trans_b in ipairs({ false, true }) do
        local want = run_gmm(p, sizes, trans_b, false)
        agree_by_name(GMM_RESULTS, run_gmm(p, sizes, trans_b, true), want, 0)
      end
    end)
  end

  -- K, N and the groups' sizes are each the length of a reduction. NaN lies around every row.
  for i, k in ipairs({ 1, 5, 15, 17, 20, 31, 47, 100 }) do
    case(("is exact on unaligned rows, as f32 is: K=%d"):format(k), function()
      local function short(shape)
        return gemm.random(shape, "f32")
      end
      local function unaligned(p)
        p.x, p.w = gemm.sliced(p.x, i % 4, 1), gemm.sliced(p.w, (i + 1) % 4, 2)
        p.dy, p.plain, p.added = gemm.sliced(p.dy, (i + 2) % 4, 3), p.y, p.dw + 1
        return p
      end
      local sizes = { 13, 0, 131, 1, k }
      local p = unaligned(grouped(sizes, k, k + 34, short))
      local list = { unaligned(linear(131, k, 19, short)), unaligned(linear(k, k + 1, 132, short)) }
      for _, tf32 in ipairs({ false, true }) do
        agree_by_name(GMM_RESULTS, run_gmm(p, sizes, true, tf32), p, 0)
        agree_by_name(GMM_RESULTS, run_gmm(p, sizes, false, tf32), p, 0)
        for at, got in ipairs(run_list(list, tf32)) do
          agree_by_name({ "y", "dx", "dw", "added" }, got, list[at], 0)
        end
      end
    end)
  end

  case("has the range of f32", function()
    local p = grouped({ 40, 9 }, 16, 16)
    p.x, p.w, p.dx, p.dw = p.x * 2 ^ 100, p.w * 2 ^ -100, p.dx * 2 ^ -100, p.dw * 2 ^ 100
    local got = run_gmm(p, { 40, 9 }, true, true)
    for _, name in ipairs({ "y", "dx", "dw" }) do
      close(got[name], p[name], bounds(device, true, ONE_GEMM), name)
    end
  end)

  case("in group_gemm is within its bound, and only on request", function()
    local list = { linear(0, 8, 8) }
    for i, width in ipairs(WIDTHS) do
      list[i + 1] = linear(({ 131, 37, 20 })[i % 3 + 1], table.unpack(width))
    end
    for _, p in ipairs(list) do
      p.dbias, p.added = product(gk.ones({ 1, #p.dy }), transposed(p.dy))[1], p.dw + 1
    end
    for _, tf32 in ipairs({ false, true }) do
      for i, got in ipairs(run_list(list, tf32)) do
        local names = { "y", "dx", "dw", "dbias", "added" }
        agree_by_name(names, got, list[i], bounds(device, tf32, ONE_GEMM))
      end
    end
  end)

  -- The reference is the CPU in f32, which experts_spec.lua and moe_spec.lua check.
  for _, sizes in ipairs({ { 300, 136, 72, 5 }, { 70, 33, 10, 9 } }) do
    local t, d, h, e = table.unpack(sizes)

    local function check_layer(op, arguments, options)
      local dy = gk.randn({ t, d })
      local want = run_layer(op, arguments, dy, options, "cpu")
      local contexts = {}
      for i, tf32 in ipairs({ false, true }) do
        options.tf32 = tf32
        local checks, got, ctx = {}, run_layer(op, arguments, dy, options, device)
        contexts[i] = ctx
        for at, wanted in ipairs(want) do
          checks[at] = { "result " .. at, got[at], wanted:to(device) }
        end
        if tf32 and device ~= "cpu" then
          for _, check in ipairs(checks) do
            check[4] = { element = EXPERTS.element, l2 = EXPERTS.l2, floor = compare.rms(check[3]) }
          end
          agree(checks)
        else
          gemm.agree_as_experts(checks, "f32")
        end
      end
      return table.unpack(contexts)
    end

    case(("in experts is within its bound: T=%d D=%d H=%d"):format(t, d, h), function()
      local ids, weights = gk.randint(e, { t, 2 }) - 1, gk.rand({ t, 2 }) -- the last has no rows
      local arguments = { gk.randn({ t, d }), ids, weights, expert_weights(e, d, h) }
      local biases = { up_bias = gk.randn({ e, 2 * h }), down_bias = gk.randn({ e, d }) }
      check_layer(gk.experts, arguments, biases)
    end)

    case(("in moe leaves the router in f32: T=%d D=%d H=%d"):format(t, d, h), function()
      local router = gk.randn({ e, d }) * d ^ -0.5
      local arguments = { gk.randn({ t, d }), router, expert_weights(e, d, h) }
      local exact, rounded = check_layer(gk.moe, arguments, { top_k = 2 })
      close(rounded.logits, exact.logits, 0)
      close(rounded.logits, product(arguments[1], router))
    end)
  end

  case("changes nothing in 16 bits", function()
    for _, dtype in ipairs({ "f16", "bf16" }) do
      local like = { dtype = dtype }
      local p = { x = gk.randn({ 185, 72 }, like), w = gk.randn({ 6, 40, 72 }, like) }
      p.dy = gk.randn({ 185, 40 }, like)
      agree_by_name(GMM_RESULTS, run_gmm(p, RAGGED, true, true), run_gmm(p, RAGGED, true), 0)
    end
  end)

  case("reaches the ops from the layers", function()
    local nn, x, ON = gk.nn, gk.randn({ 20, 8 }), { tf32 = true }
    local function requests(op, layer, ...)
      local forward, seen = op.forward, {}
      op.forward = function(...)
        seen[#seen + 1] = select(-1, ...).tf32 or false
        return forward(...)
      end
      local succeeded, failure = pcall(layer.forward, layer, x, ...)
      op.forward = forward
      assert(succeeded, failure)
      return seen
    end
    local with_shared = nn.MoE(8, 4, 3, { shared = 4, tf32 = true })
    assert.same({ true }, requests(gk.moe, with_shared))
    assert.same({ true, true }, requests(gk.matmul, with_shared))
    assert.same({ true }, requests(gk.matmul, nn.Linear(8, 4, ON)))
    assert.same({ false }, requests(gk.matmul, nn.Linear(8, 4)))
    assert.same({ false }, requests(gk.moe, nn.MoE(8, 4, 3)))
    local layer = nn.GroupedLinear(8, 4, 2, { act = "relu", tf32 = true })
    assert.matches("tf32 = true", tostring(layer))
    assert.same({ true }, requests(gk.gmm, layer, { 9, 11 }))
    assert.same({ true, true, true }, requests(gk.gmm, nn.LoRA(layer), { 9, 11 }))
    layer.tf32 = false
    assert.same({ false }, requests(gk.gmm, layer, { 9, 11 }))
  end)

  it("must be a boolean", function()
    local x, w, text = gk.ones({ 1, 2 }), gk.ones({ 1, 2, 2 }), "tf32 must be true or false"
    local down, yes = gk.ones({ 1, 2, 1 }), { tf32 = "yes" }
    support.refuses(text, gk.gmm, x, w, { 1 }, yes)
    support.refuses(text, gk.group_gemm, { { x, x } }, yes)
    support.refuses(text, gk.experts, x, { { 0 } }, gk.ones({ 1, 1 }), w, down, yes)
    support.refuses(text, gk.moe, x, x, w, down, { top_k = 1, tf32 = 1 })
    support.refuses(text, gk.nn.GroupedLinear, 2, 2, 1, yes)
  end)
end)

-- The option is a permission, but a GPU takes it at least for aligned matrices of some size.
support.on_gpu("TF32 on a GPU", function()
  local function moves(name, rounded, exact)
    assert.is_not_nil(compare.fault(rounded, exact), name .. " is as in f32")
  end

  case("runs in every GEMM of gmm and group_gemm", function()
    local p =
      { x = gk.randn({ 256, 128 }), w = gk.randn({ 2, 128, 128 }), dy = gk.randn({ 256, 128 }) }
    for _, trans_b in ipairs({ false, true }) do
      local exact = run_gmm(p, { 100, 156 }, trans_b, false)
      for name, rounded in pairs(run_gmm(p, { 100, 156 }, trans_b, true)) do
        moves(name, rounded, exact[name])
      end
    end
    p.w = p.w[1]
    local exact, rounded = run_list({ p }, false)[1], run_list({ p }, true)[1]
    for _, name in ipairs({ "y", "dx", "dw", "added" }) do
      moves(name, rounded[name], exact[name])
    end
  end)

  case("runs in both passes of moe", function()
    local arguments =
      { gk.randn({ 256, 128 }), gk.randn({ 4, 128 }) / 8, expert_weights(4, 128, 128) }
    local dy = gk.randn({ 256, 128 })
    local exact = run_layer(gk.moe, arguments, dy, { top_k = 2 }, gk.device())
    local rounded = run_layer(gk.moe, arguments, dy, { top_k = 2, tf32 = true }, gk.device())
    for i, t in ipairs(rounded) do
      moves("result " .. i, t, exact[i])
    end
  end)
end)
