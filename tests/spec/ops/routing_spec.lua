local gk = require("gk")
local support = require("support")

local GATES = { "softmax", "softmax_all", "sigmoid" }

local function map(list, fn)
  local result = {}
  for i, item in ipairs(list) do
    result[i] = fn(item, i)
  end
  return result
end

local function sum(list)
  local total = 0
  for _, value in ipairs(list) do
    total = total + value
  end
  return total
end

local function sigmoid(x)
  return 1 / (1 + math.exp(-x))
end

-- The gradient of fn(row), by central differences in Lua's f64.
local function gradient_of(row, fn)
  return map(row, function(value, i)
    row[i] = value + 1e-5
    local above = fn(row)
    row[i] = value - 1e-5
    local below = fn(row)
    row[i] = value
    return (above - below) / 2e-5
  end)
end

local function best_ids(row, top_k)
  local ids = map(row, function(_, i)
    return i - 1
  end)
  table.sort(ids, function(a, b)
    return row[a + 1] > row[b + 1] or row[a + 1] == row[b + 1] and a < b
  end)
  return { table.unpack(ids, 1, top_k) }
end

local function gate_weights(row, ids, gate)
  local terms = map(ids, function(id)
    return (gate == "sigmoid" and sigmoid or math.exp)(row[id + 1])
  end)
  local total = gate ~= "softmax_all" and sum(terms) or sum(map(row, math.exp))
  return map(terms, function(term)
    return term / total
  end)
end

local function dot(a, b)
  return sum(map(a, function(value, i)
    return value * b[i]
  end))
end

local function check_route(logits, top_k, gate)
  local dy = support.noise({ top_k, logits:size(1) }):transpose(1, 2)
  local dy_rows, want_ids, want_weights, want_gradient = dy:totable(), {}, {}, {}
  for t, row in ipairs(logits:totable()) do
    want_ids[t] = best_ids(row, top_k)
    want_weights[t] = gate_weights(row, want_ids[t], gate)
    want_gradient[t] = gradient_of(row, function(moved)
      return dot(gate_weights(moved, want_ids[t], gate), dy_rows[t])
    end)
  end
  local weights, ctx = gk.route.forward(logits, { top_k = top_k, gate = gate })
  assert.equal("f32", weights:dtype())
  assert.same(want_ids, ctx.ids:totable())
  support.close(weights, want_weights)
  local dlogits = gk.route.backward(ctx, dy)
  assert.equal(logits:dtype(), dlogits:dtype())
  support.close(dlogits, want_gradient)
end

support.on_each_device("gk.route", function()
  before_each(function()
    math.randomseed(1)
  end)

  it("returns weights and ids, the best first and ties to the lower id", function()
    local logits = gk.tensor({ { { 0, math.log(3), -1, 0 } }, { { -0.0, -5, 0, 0 } } })
    local weights, ids = gk.route(logits, { top_k = 2 })
    assert.same({ { { 1, 0 } }, { { 0, 2 } } }, ids:totable())
    assert.equal("i32", ids:dtype())
    support.close(weights, { 0.75, 0.25, 0.5, 0.5 })
  end)

  for _, gate in ipairs(GATES) do
    it(("matches a reference with the %s gate"):format(gate), function()
      for _, dtype in ipairs(support.FLOAT_TYPES) do
        check_route(support.noise({ 19, 6 }, dtype), 2, gate)
      end
      check_route(support.noise({ 5, 9 }):transpose(1, 2), 5, gate)
      check_route(support.noise({ 3, 1 }), 1, gate)
      check_route(support.noise({ 2, 128 }), 8, gate)
      check_route(support.noise({ 2, 171 }), 40, gate) -- more than a warp holds, of both
    end)

    it(("keeps NaN logits to their token with the %s gate"):format(gate), function()
      local nan = 0 / 0
      local logits = gk.tensor({ { nan, nan, nan, nan }, { 1, 2, 4, 3 }, { 1, 2, -nan, 3 } })
      local weights, ctx = gk.route.forward(logits, { top_k = 2, gate = gate })
      assert.same({ { 0, 1 }, { 2, 3 }, { 2, 3 } }, ctx.ids:totable())
      support.close(weights, { nan, nan, gate_weights({ 1, 2, 4, 3 }, { 2, 3 }, gate), nan, nan })
      local _, alone = gk.route.forward(logits[2], { top_k = 2, gate = gate })
      local dy = support.noise({ 3, 2 })
      support.close(gk.route.backward(ctx, dy)[2], gk.route.backward(alone, dy[2]), 0)
    end)

    it(("stays finite on extreme logits with the %s gate"):format(gate), function()
      local inf = math.huge
      local logits = gk.tensor({ { 1e4, 1e4, -1e4 }, { -500, -inf, -500 }, { -inf, -inf, 0 } })
      local weights, ctx = gk.route.forward(logits, { top_k = 2, gate = gate })
      assert.same({ { 0, 1 }, { 0, 2 }, { 2, 0 } }, ctx.ids:totable())
      support.close(weights, { 0.5, 0.5, 0.5, 0.5, 1, 0 })
      local dlogits = gk.route.backward(ctx, gk.tensor({ { 1, 1 }, { 1, 0 }, { 1, 2 } }))
      support.close(dlogits, { 0, 0, 0, 0.25, 0, -0.25, 0, 0, 0 })
    end)
  end

  it("takes no tokens", function()
    local weights, ctx = gk.route.forward(gk.zeros({ 0, 4 }), { top_k = 2 })
    assert.same({ 0, 2 }, weights:shape())
    assert.same({ 0, 4 }, gk.route.backward(ctx, weights):shape())
  end)

  it("refuses wrong arguments", function()
    local logits = gk.zeros({ 2, 4 })
    for _, case in ipairs({
      { logits, nil, "top_k must be an integer, got nil" },
      { logits, { top_k = 0 }, "top_k must be from 1 to the number of experts, 4, got 0" },
      { logits, { top_k = 5 }, "top_k must be from 1 to the number of experts, 4, got 5" },
      {
        logits,
        { top_k = 1, gate = "relu" },
        'softmax, softmax_all, sigmoid, sigmoid_all, got "relu"',
      },
      { logits, { k = 1 }, 'unknown option "k"; the options are top_k, gate' },
      { logits:to("i32"), { top_k = 1 }, "logits must be f32, f16 or bf16, got i32" },
      { gk.zeros({}), { top_k = 1 }, "at least one expert, got shape []" },
    }) do
      support.fails(function()
        gk.route(case[1], case[2])
      end, case[3])
    end
  end)
end)

local function check_balance(logits, top_k)
  local tokens, experts = logits:size(1), logits:size(2)
  local _, ids = gk.route(logits, { top_k = top_k })
  local counts = gk.zeros({ experts }):totable()
  for _, id in ipairs(support.numbers(ids)) do
    counts[id + 1] = counts[id + 1] + 1
  end
  local function token_loss(row)
    local terms = map(row, math.exp)
    return experts * dot(terms, counts) / sum(terms) / (tokens * top_k) / tokens
  end
  local rows = logits:totable()
  local loss, ctx = gk.balance_loss.forward(logits, ids)
  support.close(loss, { sum(map(rows, token_loss)) })
  assert.same(counts, ctx.counts:totable())
  local want = map({ rows[1], rows[tokens] }, function(row)
    return gradient_of(row, function(moved)
      return 3 * token_loss(moved)
    end)
  end)
  local dlogits = gk.balance_loss.backward(ctx, 3)
  local tolerance = math.max(support.TOLERANCE[logits:dtype()], 1e-4)
  support.close({ dlogits[1]:totable(), dlogits[tokens]:totable() }, want, tolerance)
end

support.on_each_device("gk.balance_loss", function()
  before_each(function()
    math.randomseed(2)
  end)

  it("is 1 when balanced, and more when not", function()
    local high = math.log(3)
    support.close(
      gk.balance_loss(gk.tensor({ { high, 0 }, { high, 0 } }), { { 0 }, { 0 } }),
      { 1.5 }
    )
    support.close(gk.balance_loss(gk.tensor({ { high, 0 }, { 0, high } }), { { 0 }, { 1 } }), { 1 })
  end)

  it("matches a reference", function()
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      check_balance(support.noise({ 7, 5 }, dtype), 2)
    end
    check_balance(support.noise({ 70, 21 }):transpose(1, 2), 3)
    local skewed = support.noise({ 8300, 3 }) -- more tokens than a GPU has warps for
    skewed:narrow(2, 1, 1):fill_(0.875)
    check_balance(skewed, 1)
  end)

  it("is 0 for no tokens", function()
    local loss, ctx = gk.balance_loss.forward(gk.zeros({ 0, 3 }), gk.zeros({ 0, 2 }):to("i64"))
    assert.equal(0, loss:item())
    assert.same({ 0, 3 }, gk.balance_loss.backward(ctx, 1):shape())
  end)

  it("refuses ids that do not fit the logits", function()
    support.fails(function()
      gk.balance_loss(gk.zeros({ 2, 3 }), { { 0 }, { 3 } })
    end, "balance_loss: ids holds 3, outside 0 .. 2")
    support.fails(function()
      gk.balance_loss(gk.zeros({ 2, 3 }), { 0, 1 })
    end, "got ids of shape [2] and logits of shape [2, 3]")
  end)
end)

local function check_swiglu(h)
  local width = math.floor(h:size(2) / 2)
  local dy = support.noise({ h:size(1), width }, h:dtype())
  local dy_rows, want, want_dh = dy:totable(), {}, {}
  for r, row in ipairs(h:totable()) do
    want[r], want_dh[r] = {}, {}
    for i = 1, width do
      local gate, value, s = row[i], row[width + i], sigmoid(row[i])
      want[r][i] = gate * s * value
      want_dh[r][i] = dy_rows[r][i] * value * (s + gate * s * (1 - s))
      want_dh[r][width + i] = dy_rows[r][i] * gate * s
    end
  end
  local y, ctx = gk.swiglu.forward(h)
  support.close(y, want)
  support.close(gk.swiglu.backward(ctx, dy), want_dh)
end

support.on_each_device("gk.swiglu", function()
  it("matches a reference", function()
    math.randomseed(3)
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      for _, width in ipairs({ 1, 12, 16, 1031 }) do
        check_swiglu(support.noise({ 3, 2 * width }, dtype))
      end
      check_swiglu(support.noise({ 5, 20 }, dtype):narrow(2, 2, 16))
    end
  end)

  it("halves the last axis, which must be even", function()
    assert.same({ 2, 3, 2 }, gk.swiglu(gk.zeros({ 2, 3, 4 })):shape())
    assert.same({ 0, 2 }, gk.swiglu(gk.zeros({ 0, 4 })):shape())
    assert.same({ 2, 0 }, gk.swiglu(gk.zeros({ 2, 0 })):shape())
    support.fails(function()
      gk.swiglu(gk.zeros({ 2, 5 }))
    end, "h must have a last axis of even size, got shape [2, 5]")
  end)
end)

local function random_groups(tokens, top_k)
  local _, ids = gk.route(support.noise({ tokens, 12 }), { top_k = top_k })
  return gk.groups(ids, 12)
end

-- combine and its gradients in Lua. `weights` is flat.
local function combine_reference(rows, groups, weights, dout)
  local top_k = #rows / #dout
  local out, drows, dweights = {}, {}, {}
  for row, position in ipairs(groups.order:totable()) do
    local token, weight = math.floor(position / top_k) + 1, weights[position + 1] or 1
    out[token] = map(rows[row], function(value, i)
      return weight * value + (out[token] and out[token][i] or 0)
    end)
    drows[row] = map(dout[token], function(value)
      return weight * value
    end)
    dweights[position + 1] = dot(rows[row], dout[token])
  end
  return out, drows, dweights
end

local function check_combine(y, top_k, weights_dtype)
  local tokens = math.floor(y:size(1) / top_k)
  local groups = random_groups(tokens, top_k)
  local weights = support.noise({ top_k, tokens }, weights_dtype):transpose(1, 2)
  local dout = support.noise({ tokens, y:size(2) }, y:dtype())
  local rows, dout_rows = y:totable(), dout:totable()

  local want, want_dy, want_dw =
    combine_reference(rows, groups, support.numbers(weights), dout_rows)
  local out, ctx = gk.combine.forward(y, groups, weights)
  local dy, dweights = gk.combine.backward(ctx, dout)
  assert.equal(weights_dtype, dweights:dtype())
  support.close(out, want)
  support.close(dy, want_dy)
  support.close(dweights, want_dw)
  support.close(gk.combine.backward_into(ctx, dout, nil, false), dy, 0)
  support.close(select(2, gk.combine.backward_into(ctx, dout, false)), dweights, 0)

  -- Without weights, dispatch and combine are each other's backward.
  local sums, copies = combine_reference(rows, groups, {}, dout_rows)
  local dispatched, dispatch_ctx = gk.dispatch.forward(dout, groups)
  support.close(dispatched, copies, 0)
  support.close(gk.dispatch.backward(dispatch_ctx, y), sums)
  out, ctx = gk.combine.forward(y, groups)
  support.close(out, sums)
  support.close(gk.combine.backward(ctx, dout), copies, 0)
end

support.on_each_device("gk.dispatch and gk.combine", function()
  before_each(function()
    math.randomseed(4)
  end)

  it("send tokens to their experts and back", function()
    local groups = gk.groups({ { { 1, 0 }, { 2, 1 } } }, 3)
    local rows = gk.dispatch(gk.tensor({ { { 1, 2 }, { 3, 4 } } }), groups)
    assert.same({ { 1, 2 }, { 1, 2 }, { 3, 4 }, { 3, 4 } }, rows:totable())
    local y = gk.tensor({ { 1 }, { 10 }, { 100 }, { 1000 } })
    local weights = gk.tensor({ { { 2, 3 }, { 4, 5 } } })
    assert.same({ { { 23 }, { 4500 } } }, gk.combine(y, groups, weights):totable())
  end)

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    it(("match a reference in %s"):format(dtype), function()
      for _, top_k in ipairs({ 1, 2, 7, 8 }) do
        check_combine(support.noise({ 5 * top_k, 16 }, dtype), top_k, "f32")
      end
      check_combine(support.noise({ 9, 5 }, dtype), 3, dtype)
      check_combine(support.noise({ 4, 1048 }, dtype), 2, "f32")
      check_combine(support.noise({ 8, 6 }, dtype):transpose(1, 2), 2, "f32")
      check_combine(support.noise({ 49 }, dtype):narrow(1, 2, 48):reshape({ 6, 8 }), 2, "f32")
    end)
  end

  it("take no tokens, no choices and no columns", function()
    for _, size in ipairs({ { 0, 2, 8 }, { 3, 0, 8 }, { 3, 2, 0 } }) do
      local tokens, top_k, width = table.unpack(size)
      local groups = gk.groups(gk.zeros({ tokens, top_k }, { dtype = "i32" }), 2)
      local x, weights = gk.zeros({ tokens, width }), gk.zeros({ tokens, top_k })
      local out, ctx = gk.combine.forward(gk.dispatch(x, groups), groups, weights)
      support.close(out, x, 0)
      support.close(select(2, gk.combine.backward(ctx, x)), weights, 0)
    end
  end)

  it("refuse what does not fit the groups", function()
    local groups = gk.groups({ { 1, 0 }, { 2, 1 }, { 0, 2 } }, 3)
    support.fails(function()
      gk.dispatch(gk.zeros({ 4, 8 }), groups)
    end, "got x of shape [4, 8] and ids of shape [3, 2]")
    support.fails(function()
      gk.combine(gk.zeros({ 3, 8 }), groups)
    end, "y must have shape [6, 8], got [3, 8]")
    support.fails(function()
      gk.combine(gk.zeros({ 6, 8 }), groups, gk.zeros({ 6 }))
    end, "weights must have shape [3, 2], got [6]")
    support.fails(function()
      gk.combine(gk.zeros({ 1, 8 }), gk.groups(gk.zeros({}, { dtype = "i32" }), 1))
    end, "groups must come from ids of shape [..., top_k], got shape []")
  end)
end)
