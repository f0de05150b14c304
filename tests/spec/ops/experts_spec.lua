-- gk.experts against its definition, and the options that gk.moe shares with it and with gk.route.
local compare = require("support.compare")
local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local agree, case, random = gemm.agree, gemm.case, gemm.random
local close, fails = support.close, support.fails

local GRADIENTS = { "x", "weights", "up", "down", "down_bias", "up_bias" }

-- Halfway between 1 and the next number, so that rounding moves no input across the limit.
local LIMIT = { f32 = 1, f16 = 1 + 2 ^ -11, bf16 = 1 + 2 ^ -8 }

-- `sizes` is {T, D, H, E, top_k}. Some ids are -1, and some repeat within a token.
local function problem(dtype, sizes, kinds)
  local t, d, h, e, k = table.unpack(sizes)
  local options = {}
  if kinds:find("up") then
    options.up_bias = random({ e, 2 * h }, dtype)
  end
  if kinds:find("down") then
    options.down_bias = random({ e, d }, kinds:find("f32") and "f32" or dtype)
  end
  if kinds:find("clamp") then
    options.swiglu_alpha, options.swiglu_limit, options.swiglu_shift = 1.702, LIMIT[dtype], 1
  end
  return {
    x = random({ t, d }, dtype),
    ids = (gk.randint(e + 1, { t, k }) - 1):to(t % 2 == 0 and "i32" or "i64"),
    weights = random({ t, k }, kinds:find("f32") and "f32" or dtype),
    up = random({ e, 2 * h, d }, dtype, d),
    down = random({ e, d, h }, dtype, h),
    dy = random({ t, d }, dtype),
    options = options,
  }
end

local function forward(p)
  return gk.experts.forward(p.x, p.ids, p.weights, p.up, p.down, p.options)
end

-- Every expert on every token, in f32, by dense ops. Returns y and the gradients.
local function definition(p)
  local o, x, dy = p.options, p.x:to("f32"), p.dy:to("f32")
  local up, down, experts, hidden = p.up:to("f32"), p.down:to("f32"), #p.up, p.down:size(3)
  local alpha, limit, shift = o.swiglu_alpha or 1, o.swiglu_limit or 1e30, o.swiglu_shift or 0
  local is_chosen = gk.eq(p.ids, gk.arange(experts):reshape({ -1, 1, 1 })):to("f32") -- [E, T, k]
  local weight = (is_chosen * p.weights:to("f32")):sum(3):unsqueeze(3)
  local h = gk.matmul(x, up, { trans_b = true })
  h = o.up_bias and h + o.up_bias:to("f32"):unsqueeze(2) or h
  local raw_gate, raw_value = h:narrow(3, 1, hidden), h:narrow(3, hidden + 1, hidden)
  local gate, value = gk.minimum(raw_gate, limit), raw_value:clamp(-limit, limit) + shift
  local sigmoid = (gate * alpha):sigmoid()
  local s = gate * sigmoid * value
  local results = gk.matmul(s, down, { trans_b = true })
  results = o.down_bias and results + o.down_bias:to("f32"):unsqueeze(2) or results

  local dresults = weight * dy
  local ds = gk.matmul(dresults, down)
  local dgate = ds * value * sigmoid * (1 + alpha * gate * (1 - sigmoid))
  local dh = gk.cat({
    dgate * gk.le(raw_gate, limit):to("f32"),
    ds * gate * sigmoid * gk.le(raw_value:abs(), limit):to("f32"),
  }, 3)
  return (weight * results):sum(1),
    {
      gk.matmul(dh, up):sum(1),
      (is_chosen * (results * dy):sum(3):unsqueeze(3)):sum(1),
      gk.matmul(dh, x, { trans_a = true }),
      gk.matmul(dresults, s, { trans_a = true }),
      o.down_bias and dresults:sum(2),
      o.up_bias and dh:sum(2),
    }
end

local function verify(p)
  local want, wanted = definition(p)
  local y, ctx = forward(p)
  local path = gk.info().last_path
  local grads, sums = { gk.experts.backward(ctx, p.dy) }, {}
  for i in ipairs(GRADIENTS) do
    sums[i] = wanted[i] and wanted[i]:clone()
  end
  gk.experts.backward_into(ctx, p.dy, table.unpack(sums, 1, #GRADIENTS))
  local checks = {
    { "y", y, want },
    { "y without a ctx", gk.experts(p.x, p.ids, p.weights, p.up, p.down, p.options), want },
  }
  for i, name in ipairs(GRADIENTS) do
    assert.equal(gk.type(wanted[i]), gk.type(grads[i]), name)
    if wanted[i] then
      assert.equal((p[name] or p.options[name]):dtype(), grads[i]:dtype())
      table.insert(checks, { "d" .. name, grads[i], wanted[i] })
      table.insert(checks, { "added d" .. name, sums[i] - wanted[i], wanted[i] })
    end
  end
  gemm.agree_as_experts(checks, p.x:dtype(), 2)
  local ids = gk.arange(#p.up):reshape({ -1, 1 })
  close(ctx.counts, gk.eq(p.ids:reshape({ 1, -1 }), ids):to("i32"):sum(2), 0)
  return path
end

support.on_each_device("gk.experts", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, each in ipairs({
      { { 70, 64, 40, 5, 3 }, "none" },
      { { 70, 64, 40, 5, 3 }, "up down clamp" },
      { { 33, 21, 13, 3, 2 }, "up down clamp f32" },
      { { 301, 136, 200, 2, 5 }, "up f32" },
      { { 700, 72, 16, 2, 1 }, "down f32" },
      { { 48, 264, 136, 4, 8 }, "clamp" },
    }) do
      local sizes, kinds = each[1], each[2]
      local name = "follows its definition: %s, %s, %s"
      case(name:format(kinds, dtype, table.concat(sizes, " ")), function()
        assert.equal(gemm.path(dtype, true), verify(problem(dtype, sizes, kinds)))
      end)
    end
  end

  -- The id -1 takes one more bin in the sort, which has one pass up to 1024 of them.
  for _, experts in ipairs({ 1023, 1024, 1500 }) do
    case(("sorts -1 among %d experts"):format(experts), function()
      local p = problem("f32", { 400, 2, 1, experts, 8 }, "up down")
      p.ids:narrow(2, 3, 1):fill_(-1)
      local want, wanted = definition(p)
      local y, ctx = forward(p)
      close(y, want)
      for i, grad in ipairs({ gk.experts.backward(ctx, p.dy) }) do
        close(grad, wanted[i], { element = 1e-5, l2 = 1e-5, floor = compare.rms(wanted[i]) })
      end
    end)
  end

  case("lets nothing of a choice with no expert reach a result", function()
    local p = problem("bf16", { 40, 64, 32, 4, 2 }, "up down")
    p.ids[1]:fill_(-1)
    local function results()
      local y, ctx = forward(p)
      return { y, gk.experts.backward(ctx, p.dy) }
    end
    local want = results()
    assert.equal(0, want[1][1]:abs():max():item())
    p.weights = gk.where(gk.lt(p.ids, 0), 0 / 0, p.weights)
    p.x[1]:fill_(0 / 0)
    p.dy[1]:fill_(0 / 0)
    for i, got in ipairs(results()) do
      close(got, want[i], 0)
    end
    p.ids:fill_(-1)
    for _, got in ipairs(results()) do
      assert.equal(0, got:abs():max():item())
    end
  end)

  case("takes leading axes, views and empty tensors", function()
    local p = problem("f16", { 12, 16, 8, 3, 2 }, "up down")
    local want, ctx = forward(p)
    local wanted = { gk.experts.backward(ctx, p.dy) }
    for _, name in ipairs({ "x", "ids", "weights", "dy" }) do
      p[name] = gemm.column_major(p[name]:reshape({ 3, 4, -1 }))
    end
    for name, bias in pairs(p.options) do
      p.options[name] = gemm.column_major(bias)
    end
    local y, viewed = forward(p)
    close(y:reshape(want:shape()), want, 0)
    for i, grad in ipairs({ gk.experts.backward(viewed, p.dy) }) do
      close(grad:reshape(wanted[i]:shape()), wanted[i], 0)
    end
    for _, sizes in ipairs({ { 0, 8, 8, 2, 2 }, { 4, 8, 8, 2, 0 }, { 4, 8, 0, 2, 2 } }) do
      verify(problem("f32", sizes, "up down"))
    end
  end)

  case("repeats exactly, and follows new ids in a graph", function()
    local p = problem("bf16", { 600, 64, 64, 3, 4 }, "up down clamp")
    gemm.repeats_exactly(3, function()
      local y, ctx = forward(p)
      return { y, gk.experts.backward(ctx, p.dy) }
    end)
    local step = gk.capture(function()
      return (forward(p))
    end)
    for _ = 1, 3 do
      p.ids:copy_(gk.randint(4, { 600, 4 }) - 1)
      close(step(), (forward(p)), 0)
    end
  end)

  case("refuses wrong arguments", function()
    local p = problem("f32", { 4, 8, 6, 3, 2 }, "none")
    local function refuses(message, changes)
      fails(function()
        forward(setmetatable(changes, { __index = p }))
        gk.sync()
      end, message)
    end
    refuses("ids holds 3, outside 0 .. 2", { ids = gk.full({ 4, 2 }, 3, { dtype = "i32" }) })
    refuses("ids holds -2", { ids = gk.full({ 4, 2 }, -2, { dtype = "i32" }) })
    refuses("got ids of shape [3, 2] and x of shape [4, 8]", { ids = p.ids:narrow(1, 1, 3) })
    refuses("weights must have shape [4, 2], got [4, 1]", { weights = gk.ones({ 4, 1 }) })
    refuses("at least one expert", { down = gk.ones({ 0, 8, 6 }) })
    refuses("up_bias must have shape [3, 12]", { options = { up_bias = gk.ones({ 3, 6 }) } })
    refuses("down_bias must have shape [3, 8]", { options = { down_bias = gk.ones({ 8 }) } })
    refuses("swiglu_limit must be a positive number", { options = { swiglu_limit = 0 } })
    refuses("swiglu_alpha must be a positive number", { options = { swiglu_alpha = -1 } })
    refuses("swiglu_shift must be finite", { options = { swiglu_shift = 1 / 0 } })
  end)
end)

-- On a GPU of 132 SMs, pairs of blocks share their gathered rows if the groups average over 192
-- rows, the tiles are enough for every SM, and the columns leave few of the blocks idle.
support.on_gpu("gk.experts at scale", function()
  local COUNTS =
    { 7, 0, 1, 9, 17, 255, 257, 700, 513, 300, 129, 64, 16, 8, 256, 385, 900, 0, 193, 450 }
  local TOP_K = 8

  -- The experts get COUNTS rows in turn, from shuffled tokens. The other choices have no expert.
  local function ragged(dtype, width, hidden, experts, kinds)
    local ids = {}
    for e = 0, experts - 1 do
      for _ = 1, COUNTS[e % #COUNTS + 1] do
        ids[#ids + 1] = e
      end
    end
    local tokens = math.ceil(#ids / TOP_K) + 10
    for i = 1, tokens * TOP_K do
      local other = math.random(i)
      ids[i], ids[other] = ids[other] or -1, ids[i] or -1
    end
    local p = problem(dtype, { tokens, width, hidden, experts, TOP_K }, kinds)
    p.ids = gk.tensor(ids, { dtype = "i32" }):reshape({ tokens, TOP_K })
    return p
  end

  for _, each in ipairs({
    { "whole tiles", "bf16", 256, 512, 40, "none" },
    { "tails", "f16", 456, 456, 40, "up down clamp" },
    { "a pair with an idle block", "bf16", 200, 1096, 20, "up f32" },
    { "a short tile in ddown", "f16", 264, 512, 40, "none" },
    { "a reduction of one step", "bf16", 64, 1024, 40, "down" },
  }) do
    case(("shares ragged groups, %s: %s, D=%d H=%d E=%d, %s"):format(table.unpack(each)), function()
      assert.equal(gemm.path(each[2], true), verify(ragged(table.unpack(each, 2))))
    end)
  end

  case("shares ragged groups with the same bits on each run", function()
    local p = ragged("bf16", 456, 512, 40, "up down")
    gemm.repeats_exactly(20, function()
      local y, ctx = forward(p)
      return { y, gk.experts.backward(ctx, p.dy) }
    end)
  end)

  case("lets nothing of the rows after the last group reach a result", function()
    local p = ragged("bf16", 256, 512, 40, "none")
    p.ids:narrow(1, 1, 9):fill_(-1)
    gemm.repeats_exactly(2, function()
      local y, ctx = forward(p)
      local results = { y, gk.experts.backward(ctx, p.dy) }
      p.x:narrow(1, 1, 9):fill_(0 / 0)
      p.dy:narrow(1, 1, 9):fill_(0 / 0)
      return results
    end)
  end)
end)

support.on_each_device("gk.moe with every option", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, gate in ipairs({ "softmax", "softmax_all", "sigmoid", "sigmoid_all" }) do
      case(("is gk.route and then gk.experts: %s, %s"):format(gate, dtype), function()
        local p = problem(dtype, { 90, 64, 24, 8, 3 }, "up down clamp")
        local router, bias = random({ 8, 64 }, "f32", 64), random({ 8 }, dtype)
        local rules = { top_k = 3, gate = gate, expert_groups = 4, top_groups = 3, scale = 2.5 }
        rules.choice_bias = gk.randn({ 8 }) * 0.1
        local options, dlogits = { router_bias = bias }, gk.randn({ 90, 8 })
        for _, part in ipairs({ rules, p.options }) do
          for key, value in pairs(part) do
            options[key] = value
          end
        end
        local y, ctx = gk.moe.forward(p.x, router, p.up, p.down, options)
        local grads = { gk.moe.backward(ctx, { p.dy, dlogits }) }

        local logits = gk.matmul(p.x:to("f32"), router, { trans_b = true }) + bias:to("f32")
        local weights, route_ctx = gk.route.forward(logits, rules)
        p.weights, p.ids = weights, route_ctx.ids
        local want, wanted = definition(p)
        dlogits = dlogits + gk.route.backward(route_ctx, wanted[2])
        agree({ { "logits", ctx.logits, logits }, { "ids", ctx.ids, p.ids } }, 0)
        gemm.agree_as_experts({
          { "y", y, want },
          { "dx", grads[1], wanted[1] + gk.matmul(dlogits, router) },
          { "drouter", grads[2], gk.matmul(dlogits, p.x:to("f32"), { trans_a = true }) },
          { "dup", grads[3], wanted[3] },
          { "ddown", grads[4], wanted[4] },
          { "ddown_bias", grads[5], wanted[5] },
          { "drouter_bias", grads[6], dlogits:sum(1) },
          { "dup_bias", grads[7], wanted[6] },
        }, dtype, 2)
      end)
    end
  end

  case("has four gradients unless it has a bias, and logits with the axes of x", function()
    local p = problem("f32", { 6, 8, 4, 3, 2 }, "none")
    local x = p.x:reshape({ 2, 3, 8 })
    local y, ctx = gk.moe.forward(x, gk.randn({ 3, 8 }), p.up, p.down, { top_k = 2 })
    assert.equal(4, select("#", gk.moe.backward(ctx, y)))
    assert.same({ 2, 3, 3 }, ctx.logits:shape())
    fails(function()
      gk.moe.backward(ctx, { y, y })
    end, "the gradient of logits must have shape [2, 3, 3]")
  end)
end)
