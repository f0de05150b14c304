local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local agree, case, random = gemm.agree, gemm.case, gemm.random
local close, fails = support.close, support.fails

local GATES = { "softmax", "softmax_all", "sigmoid" }
local ARGUMENTS = { "x", "router", "up", "down" }

-- `c` has dtype, and the sizes t, d, h, e and k. It may have gate, balance and the router's dtype.
-- The logits are exact, so every implementation makes the same choices, ties included.
local function layer(c)
  return {
    x = random({ c.t, c.d }, c.dtype),
    router = random({ c.e, c.d }, c.router or c.dtype, c.d),
    up = random({ c.e, 2 * c.h, c.d }, c.dtype, c.d),
    down = random({ c.e, c.d, c.h }, c.dtype, c.h),
    dy = random({ c.t, c.d }, c.dtype),
    options = { top_k = c.k, gate = c.gate, balance = c.balance },
  }
end

local function forward(p)
  return gk.moe.forward(p.x, p.router, p.up, p.down, p.options)
end

-- The layer from its pieces, in f32.
local function scripted(p)
  local x, dy = p.x:to("f32"), p.dy:to("f32")
  local by_rows, route = { trans_b = true }, { top_k = p.options.top_k, gate = p.options.gate }
  local logits, logits_ctx = gk.matmul.forward(x, p.router:to("f32"), by_rows)
  local weights, route_ctx = gk.route.forward(logits, route)
  local groups = gk.groups(route_ctx.ids, #p.router)
  local rows, dispatch_ctx = gk.dispatch.forward(x, groups)
  local h, up_ctx = gk.gmm.forward(rows, p.up:to("f32"), groups, by_rows)
  local s, swiglu_ctx = gk.swiglu.forward(h)
  local results, down_ctx = gk.gmm.forward(s, p.down:to("f32"), groups, by_rows)
  local y, combine_ctx = gk.combine.forward(results, groups, weights)
  local loss, loss_ctx = gk.balance_loss.forward(logits, route_ctx.ids)

  local dresults, dweights = gk.combine.backward(combine_ctx, dy)
  local ds, ddown = gk.gmm.backward(down_ctx, dresults)
  local drows, dup = gk.gmm.backward(up_ctx, gk.swiglu.backward(swiglu_ctx, ds))
  local dlogits = gk.route.backward(route_ctx, dweights)
    + gk.balance_loss.backward(loss_ctx, p.options.balance or 0)
  local dx, drouter = gk.matmul.backward(logits_ctx, dlogits)
  dx:add_(gk.dispatch.backward(dispatch_ctx, drows))
  return { dx, drouter, dup, ddown, y = y, ids = route_ctx.ids, counts = groups.sizes, loss = loss }
end

-- Keeps the experts that have tokens in a check of their gradients: the others' zeros would pass
-- for its typical value. Those must be exact.
local function of_used_experts(check, counts)
  local name, got, want = table.unpack(check)
  local used, unused = {}, {}
  for e, count in ipairs(counts:totable()) do
    table.insert(count > 0 and used or unused, e - 1)
  end
  if #used == 0 or #unused == 0 then
    return check
  end
  agree({ { name, gk.index_select(got, 1, unused), gk.index_select(want, 1, unused) } }, 0)
  return { name, gk.index_select(got, 1, used), gk.index_select(want, 1, used) }
end

-- Checks the call, forward, backward, and backward into f32 buffers. Returns the paths of the last
-- GEMM of forward and of backward. `slack` is as for gemm.agree_as_experts.
local function verify(p, slack)
  local want = scripted(p)
  local y, ctx = forward(p)
  local forward_path = gk.info().last_path
  local grads = { gk.moe.backward(ctx, p.dy) }
  local backward_path = gk.info().last_path
  local sums = gemm.repeated(#ARGUMENTS, function(i)
    return want[i]:clone()
  end)
  gk.moe.backward_into(ctx, p.dy, table.unpack(sums))

  agree({ { "ids", ctx.ids, want.ids }, { "counts", ctx.counts, want.counts } }, 0)
  local checks = {
    { "y", y, want.y },
    { "y without a ctx", gk.moe(p.x, p.router, p.up, p.down, p.options), want.y },
  }
  for i, name in ipairs(ARGUMENTS) do
    assert.equal(p[name]:dtype(), grads[i]:dtype())
    local written = { "d" .. name, grads[i], want[i] }
    local added = { "added d" .. name, sums[i] - want[i], want[i] }
    if name == "up" or name == "down" then
      written, added = of_used_experts(written, want.counts), of_used_experts(added, want.counts)
    end
    table.insert(checks, 2 + i, written)
    table.insert(checks, added)
  end
  gemm.agree_as_experts(checks, p.x:dtype(), slack)
  close(ctx.balance_loss, want.loss)
  return forward_path, backward_path
end

local function name_of(title, c)
  return ("%s: %s, T=%d D=%d H=%d E=%d top %d"):format(title, c.dtype, c.t, c.d, c.h, c.e, c.k)
end

-- `sizes` is {T, D, H, E, top_k}, and `c` has the other settings of a layer.
local function settings(dtype, sizes, c)
  c = c or {}
  c.dtype, c.t, c.d, c.h, c.e, c.k = dtype, table.unpack(sizes)
  return c
end

local function check_layer(title, ...)
  local c = settings(...)
  case(name_of(title, c), function()
    local forward_path, backward_path = verify(layer(c), c.slack)
    local is_gemv = c.t <= 8 and c.d % 8 == 0 -- which has one kernel for every GPU
    assert.equal(gemm.path(c.dtype, not is_gemv), forward_path)
    assert.equal(gemm.path(c.dtype, c.d % 8 == 0), backward_path) -- it gathers x
  end)
end

-- A constant first feature draws most tokens to the first expert, and none to the last two.
local function skew(p)
  local experts = #p.router
  p.x:narrow(2, 1, 1):fill_(2)
  p.router[1][1] = 0.75
  p.router:narrow(2, 1, 1):narrow(1, experts - 1, 2):fill_(-64)
  return p
end

local SMALL = { 50, 64, 64, 4, 2 }

support.on_each_device("moe", function(device)
  case("matches the definition in plain Lua", function()
    local p = layer(settings("f32", { 4, 3, 2, 3, 2 }))
    local function times(matrix, vector)
      return gemm.repeated(#matrix, function(i)
        return matrix[i][1] * vector[1]
          + matrix[i][2] * vector[2]
          + (matrix[i][3] or 0) * (vector[3] or 0)
      end)
    end
    local want = {}
    for t, x in ipairs(p.x:totable()) do
      local logits, best = times(p.router:totable(), x), { 1, 2, 3 }
      table.sort(best, function(a, b)
        return logits[a] > logits[b] or logits[a] == logits[b] and a < b
      end)
      want[t] = { 0, 0, 0 }
      for choice = 1, 2 do
        local e, other = best[choice], best[3 - choice]
        local h = times(p.up[e]:totable(), x)
        local s = { h[1] / (1 + math.exp(-h[1])) * h[3], h[2] / (1 + math.exp(-h[2])) * h[4] }
        for i, value in ipairs(times(p.down[e]:totable(), s)) do
          want[t][i] = want[t][i] + value / (1 + math.exp(logits[other] - logits[e]))
        end
      end
    end
    close(forward(p), want)
  end)

  for _, gate in ipairs(GATES) do
    case("passes gradcheck: " .. gate, function()
      local p = layer(settings("f32", { 3, 3, 2, 3, 2 }, { gate = gate }))
      -- Logits well apart, so that no step changes a choice.
      p.x = gk.tensor({ { 1, 0.5, -0.5 }, { -1, 1, 0.25 }, { 0.5, -0.75, 1 } })
      p.router = gk.tensor({ { 1, 0, 0 }, { 0, 1, 0 }, { 0, 0, 1 } })
      assert.is_true(gk.gradcheck(gk.moe, p.x, p.router, p.up, p.down, p.options))
    end)
  end

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, gate in ipairs(GATES) do
      check_layer(gate, dtype, SMALL, { gate = gate })
      check_layer(gate .. " with balance", dtype, SMALL, { gate = gate, balance = 40 })
    end
    check_layer("f32 router", dtype, SMALL, { router = "f32", balance = 40 })
    for _, h in ipairs({ 8, 32, 40, 72, 128, 200, 12, 7 }) do
      check_layer("hidden width", dtype, { 45, 64, h, 3, 2 })
    end
    for _, d in ipairs({ 8, 72, 200, 60, 5 }) do
      check_layer("width", dtype, { 45, d, 64, 3, 2 })
    end
    check_layer("odd widths", dtype, { 45, 13, 67, 5, 3 })
    check_layer("one token", dtype, { 1, 32, 16, 8, 2 })
    check_layer("one choice", dtype, { 40, 32, 16, 4, 1 }, { gate = "softmax_all" })
    check_layer("every expert", dtype, { 40, 32, 16, 4, 4 })
    check_layer("several tiles", dtype, { 400, 264, 136, 3, 2 })
    check_layer("fine experts", dtype, { 60, 16, 8, 130, 8 })

    case("experts without tokens get zero gradients: " .. dtype, function()
      local p = skew(layer(settings(dtype, { 90, 32, 24, 6, 2 })))
      verify(p)
      local _, ctx = forward(p)
      local _, _, dup, ddown = gk.moe.backward(ctx, p.dy)
      assert.same({ 0, 0 }, ctx.counts:narrow(1, 5, 2):totable())
      assert.equal(0, dup:narrow(1, 5, 2):abs():max():item())
      assert.equal(0, ddown:narrow(1, 5, 2):abs():max():item())
    end)
  end

  -- From 4096 bf16 tokens on, the router is split into bf16 terms. Half as many use f32 products.
  check_layer("split router", "bf16", { 4100, 24, 8, 5, 2 }, { router = "f32", balance = 40 })
  check_layer("split f16 router", "bf16", { 4096, 16, 8, 4, 2 }, { router = "f16" })

  case("a split router keeps all its bits", function()
    local p = layer(settings("bf16", { 4096, 8, 8, 5, 2 }))
    p.x = (gk.randint(3, p.x:shape()) - 1):to("bf16")
    local function digits(unit)
      return gk.randint(4, { 8, 5 }):to("f32") * unit
    end
    p.router = (digits(2 ^ -10) + digits(2 ^ -20) + 1):transpose(1, 2) -- in bf16, all ones
    local function passes(first, count, drouter)
      local x, dy = p.x:narrow(1, first, count), p.dy:narrow(1, first, count)
      local _, ctx = gk.moe.forward(x, p.router, p.up, p.down, p.options)
      gk.moe.backward_into(ctx, dy, false, drouter, false, false)
      return ctx.ids, gk.moe.backward(ctx, dy)
    end
    local added, want = gk.ones({ 5, 8 }), gk.ones({ 5, 8 })
    local ids, dx, drouter = passes(1, 4096, added)
    local first, second = { passes(1, 2048, want) }, { passes(2049, 2048, want) }
    agree({ { "ids", ids, gk.cat({ first[1], second[1] }, 1) } }, 0)
    gemm.agree_as_experts({ { "drouter", drouter, want - 1 }, { "added", added, want } }, "f32")
    close(dx, gk.cat({ first[2], second[2] }, 1))
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    for _, sizes in ipairs({ { 0, 16, 8, 4, 2 }, { 5, 0, 8, 4, 2 }, { 5, 16, 0, 4, 2 } }) do
      local c = settings(dtype, sizes, { balance = 1 })
      case(name_of("empty", c), function()
        verify(layer(c))
      end)
    end

    local function check_views(title, view)
      case(title .. ": " .. dtype, function()
        local p = layer(settings(dtype, { 45, 40, 24, 3, 2 }))
        for _, name in ipairs({ "dy", table.unpack(ARGUMENTS) }) do
          p[name] = view(p[name])
        end
        verify(p)
      end)
    end
    for _, before in ipairs({ 8, 3 }) do
      check_views(("slices after %d NaN columns"):format(before), function(t)
        return gemm.sliced(t, before, 16 - before)
      end)
    end
    check_views("column-major operands", gemm.column_major)

    case("takes any leading axes: " .. dtype, function()
      local p = layer(settings(dtype, { 24, 16, 8, 4, 2 }))
      local x, dy = p.x, p.dy
      p.x, p.dy = x:reshape({ 2, 3, 4, 16 }):transpose(1, 3), dy:reshape({ 4, 3, 2, 16 })
      verify(p)
      p.x, p.dy = x[1], dy[1]
      verify(p)
    end)

    case("a token of NaN gets valid experts, and affects no other: " .. dtype, function()
      local p = layer(settings(dtype, { 9, 64, 64, 4, 2 }))
      local want = scripted(p)
      p.x[9] = 0 / 0
      local y, ctx = forward(p)
      local first, second = table.unpack(ctx.ids[9]:totable())
      assert.is_true(
        first ~= second and math.min(first, second) >= 0 and math.max(first, second) < 4
      )
      gemm.agree_as_experts({
        { "y", y:narrow(1, 1, 8), want.y:narrow(1, 1, 8) },
        { "dx", gk.moe.backward(ctx, p.dy):narrow(1, 1, 8), want[1]:narrow(1, 1, 8) },
      }, dtype)
    end)

    case("the balance loss follows the routing: " .. dtype, function()
      local p = layer(settings(dtype, { 2, 8, 8, 2, 1 }, { router = "f32" }))
      p.router:fill_(0)
      p.router[1][1], p.router[2][2] = math.log(3), math.log(3)
      p.x:fill_(0):narrow(2, 1, 1):fill_(1)
      close(select(2, forward(p)).balance_loss, { 1.5 })
      p.x[2][1], p.x[2][2] = 0, 1
      close(select(2, forward(p)).balance_loss, { 1 })
    end)

    case("lets the caller scale the balance loss in place: " .. dtype, function()
      local p = layer(settings(dtype, SMALL, { balance = 1 }))
      local _, ctx = forward(p)
      local before = gk.moe.backward(ctx, p.dy)
      ctx.balance_loss:mul_(0.01)
      agree({ { "dx", (gk.moe.backward(ctx, p.dy)), before } }, 0)
    end)

    case("gives the same bits on each run: " .. dtype, function()
      local scale = device == "cpu" and 1 or 8
      local p = layer(settings(dtype, { 500 * scale, 64 * scale, 136, 8, 3 }, { balance = 1 }))
      gemm.repeats_exactly(3 * scale, function()
        local y, ctx = forward(p)
        return { y, ctx.balance_loss, gk.moe.backward(ctx, p.dy) }
      end)
    end)

    case("replays with new tokens and new routes: " .. dtype, function()
      local p = layer(settings(dtype, SMALL, { balance = 40 }))
      local step = gk.capture(function()
        local y, ctx = forward(p)
        return y, ctx.counts, gk.moe.backward(ctx, p.dy)
      end)
      for _ = 1, 4 do
        p.x:copy_(random(p.x:shape(), dtype))
        local got, want = { step() }, scripted(p)
        agree({ { "counts", got[2], want.counts } }, 0)
        local checks = { { "y", got[1], want.y } }
        for i, name in ipairs(ARGUMENTS) do
          checks[i + 1] = { "d" .. name, got[i + 2], want[i] }
        end
        gemm.agree_as_experts(checks, dtype)
      end
    end)
  end

  case("a tie goes to the lower id", function()
    local p = layer(settings("bf16", { 3, 8, 8, 5, 2 }))
    p.router:fill_(0)
    local _, ctx = forward(p)
    assert.same({ { 0, 1 }, { 0, 1 }, { 0, 1 } }, ctx.ids:totable())
    assert.same({ 3, 3, 0, 0, 0 }, ctx.counts:totable())
  end)

  case("computes each gradient alone, from one ctx", function()
    local p = layer(settings("bf16", SMALL))
    local _, ctx = forward(p)
    local all = { gk.moe.backward(ctx, p.dy) }
    for wanted in ipairs(ARGUMENTS) do
      local requests = gemm.repeated(#ARGUMENTS, false)
      requests[wanted] = nil
      local grads = { gk.moe.backward_into(ctx, p.dy, table.unpack(requests, 1, #ARGUMENTS)) }
      for i, name in ipairs(ARGUMENTS) do
        agree({ { "d" .. name, grads[i], i == wanted and all[i] or nil } }, 0)
      end
    end
  end)

  case("saves no tensor of tokens times top_k rows of D", function()
    local c = settings("bf16", { 256, 512, 8, 8, 4 })
    local p = layer(c)
    local before = support.live_bytes()
    local y, ctx = forward(p)
    y:free()
    local saved, hidden_bytes = support.live_bytes() - before, c.t * c.k * 2 * c.h * 2
    assert.is_true(saved >= hidden_bytes)
    assert.is_true(saved < c.t * c.d * 2, "the ctx holds " .. saved .. " bytes")
    ctx:free()
    assert.equal(before, support.live_bytes())
  end)

  describe("refuses", function()
    local function refuses(name, change, ...)
      local texts = { ... }
      case(name, function()
        local c = settings("bf16", { 3, 16, 8, 4, 2 })
        fails(function()
          local p = layer(c)
          change(p)
          forward(p)
        end, "moe", table.unpack(texts))
        verify(layer(c))
      end)
    end
    local function refuses_tensor(key, shape, dtype, ...)
      refuses(("%s of %s [%s]"):format(key, dtype, table.concat(shape, ", ")), function(p)
        p[key] = gk.zeros(shape, { dtype = dtype })
      end, key, ...)
    end
    local function refuses_option(key, value, ...)
      refuses(("%s = %s"):format(key, value), function(p)
        p.options[key] = value
      end, key, ...)
    end
    refuses_tensor("x", {}, "bf16", "at least one axis")
    refuses_tensor("x", { 3, 16 }, "i32", "i32")
    refuses_tensor("router", { 4, 8 }, "bf16", "[4, 16]", "[4, 8]")
    refuses_tensor("router", { 4, 16 }, "i32", "got i32")
    refuses_tensor("up", { 4, 8, 16 }, "bf16", "[4, 16, 16]", "[4, 8, 16]")
    refuses_tensor("up", { 4, 16, 16 }, "f32", "f32", "bf16")
    refuses_tensor("down", { 4, 8, 16 }, "bf16", "[4, 8, 16]")
    refuses_tensor("down", { 16, 8 }, "bf16", "[16, 8]")
    refuses_option("top_k", nil, "nil")
    refuses_option("top_k", 0, "got 0")
    refuses_option("top_k", 5, "4", "got 5")
    refuses_option("gate", "relu", "softmax_all")
    refuses_option("balance", math.huge, "finite")
    refuses_option("topk", 2, "top_k")
    refuses("a backward after down has changed", function(p)
      local _, ctx = forward(p)
      p.down:fill_(0)
      gk.moe.backward(ctx, p.dy)
    end, "needs down", "written to in place")
  end)
end)

-- Layers that fill a GPU of 132 SMs, so that blocks take many tiles, and pair up.
support.on_gpu("moe at scale", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    check_layer("many tiles a block, pairs", dtype, { 4096, 1024, 512, 32, 4 }, { balance = 40 })
    check_layer("tails", dtype, { 3000, 456, 200, 48, 4 }, { router = "f32", gate = "sigmoid" })
    check_layer("odd widths", dtype, { 3000, 131, 77, 16, 4 })
  end
  for _, steps in ipairs({ 1, 2, 3, 5 }) do
    local title = ("many tiles a block, reduction of %d x 64"):format(steps)
    check_layer(title, "bf16", { 16384, 64 * steps, 64 * steps, 64, 8 })
  end
  -- With a token or two an expert, a row of its gradient can be 40 times the typical one, and where
  -- its terms cancel their roundings remain.
  for _, tokens in ipairs({ 4, 9 }) do
    local rules = { gate = "softmax_all", slack = 3 }
    check_layer("short groups", "bf16", { tokens, 512, 384, 64, 8 }, rules)
  end
  for _, tokens in ipairs({ 100, 400, 1000, 1800 }) do
    check_layer("short groups", "bf16", { tokens, 512, 384, 64, 8 }, { gate = "softmax_all" })
  end
  check_layer("over 16 rows of tiles", "bf16", { 9000, 256, 256, 3, 2 })
  check_layer("over 1024 experts", "bf16", { 4000, 64, 40, 1100, 4 })

  case("skewed, with empty experts: bf16, T=6000 D=512 H=256 E=40 top 4", function()
    -- The crowded expert's gradients, and so their roundings, are far above the typical ones.
    verify(skew(layer(settings("bf16", { 6000, 512, 256, 40, 4 }))), 2)
  end)
end)
