-- The further rules of gk.route, ids of -1 in the balance loss, and the general form of SwiGLU.
local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local case, close, fails = gemm.case, support.close, support.fails

local GATES = { "softmax", "softmax_all", "sigmoid", "sigmoid_all" }

-- The keys of a map, by falling value.
local function ranked(values)
  local keys = {}
  for key in pairs(values) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    return values[a] > values[b] or values[a] == values[b] and a < b
  end)
  return keys
end

-- One token's ids and weights, in plain Lua.
local function route_token(logits, bias, o)
  local scores, merits, total = {}, {}, 0
  for _, logit in ipairs(logits) do
    total = total + math.exp(logit)
  end
  for e, logit in ipairs(logits) do
    scores[e] = o.gate:find("sigmoid") and 1 / (1 + math.exp(-logit)) or math.exp(logit) / total
    merits[e] = scores[e] + (bias and bias[e] or 0)
  end
  local size, groups = #logits // (o.expert_groups or 1), {}
  for g = 1, o.expert_groups or 1 do
    local own = table.move(merits, (g - 1) * size + 1, g * size, 1, {})
    table.sort(own)
    groups[g] = own[size] + (own[size - 1] or 0)
  end
  for place, g in ipairs(ranked(groups)) do
    for e = (g - 1) * size + 1, g * size do
      merits[e] = place <= (o.top_groups or 1) and merits[e] or nil
    end
  end
  local order, ids, weights, sum = ranked(merits), {}, {}, 0
  for i = 1, o.top_k do
    sum = sum + scores[order[i]]
  end
  for i = 1, o.top_k do
    ids[i] = order[i] - 1
    weights[i] = (o.scale or 1) * scores[order[i]] / (o.gate:find("_all") and 1 or sum)
  end
  return ids, weights
end

support.on_each_device("the rules of gk.route", function()
  for _, gate in ipairs(GATES) do
    for _, rule in ipairs({
      { 6, top_k = 2, scale = 2.5 },
      { 160, top_k = 8, bias = true },
      { 12, top_k = 3, expert_groups = 4, top_groups = 2 },
      { 256, top_k = 8, expert_groups = 8, top_groups = 4, bias = true, scale = 2.5 },
      { 64, top_k = 35, expert_groups = 64, top_groups = 40, bias = true },
    }) do
      case(("match plain Lua: %s, %d experts"):format(gate, rule[1]), function()
        local logits = gk.randn({ 20, rule[1] })
        local bias = rule.bias and gk.randn({ rule[1] }) * 0.2 - 1 -- so that merits are negative
        local options = { gate = gate, choice_bias = bias or nil }
        for _, key in ipairs({ "top_k", "scale", "expert_groups", "top_groups" }) do
          options[key] = rule[key]
        end
        local ids, weights = {}, {}
        for t, row in ipairs(logits:totable()) do
          ids[t], weights[t] = route_token(row, bias and bias:totable(), options)
        end
        local got, got_ids = gk.route(logits, options)
        assert.same(ids, got_ids:totable())
        close(got, gk.tensor(weights))
      end)
    end

    case("have the gradient of " .. gate, function()
      local options = { top_k = 3, gate = gate, scale = 2.5, expert_groups = 3, top_groups = 2 }
      options.choice_bias = gk.tensor({ 3, 0, 9, 6, 12, 15 })
      local route = gk.op({
        forward = function(logits)
          return gk.route.forward(logits, options)
        end,
        backward = gk.route.backward,
      })
      assert.is_true(gk.gradcheck(route, gk.randn({ 4, 6 })))
    end)

    case("keep ids valid and weights right at extreme logits: " .. gate, function()
      local logits = gk.tensor({ { 1e4, -200, -199, 0 }, { 0, 1, 0 / 0, 2 } })
      local bias = gk.tensor({ -9, 9, 8, 0 })
      local weights, ids = gk.route(logits, { top_k = 2, gate = gate, choice_bias = bias })
      assert.same({ 1, 2 }, ids[1]:totable())
      local share = 1 / (1 + math.exp(1))
      close(weights[1], gk.tensor(gate:find("_all") and { 0, 0 } or { share, 1 - share }), 1e-4)
      weights, ids = gk.route(logits, { top_k = 2, gate = gate, expert_groups = 2, top_groups = 1 })
      local first, second = table.unpack(ids[2]:totable())
      assert.is_true(first ~= second and first // 2 == second // 2 and first < 4)
      assert.is_true(weights[2][1]:item() ~= weights[2][1]:item())
    end)
  end

  case("are refused where they cannot hold", function()
    for message, options in pairs({
      ["divide the 6 experts, got 4"] = { expert_groups = 4, top_groups = 1 },
      ["expert_groups must be a positive integer"] = { expert_groups = 0, top_groups = 1 },
      ["top_groups must be an integer, got nil"] = { expert_groups = 3 },
      ["top_groups is 2, but expert_groups is missing"] = { top_groups = 2 },
      ["from 1 to expert_groups, 3, got 4"] = { expert_groups = 3, top_groups = 4 },
      ["top_k is 3, but top_groups = 1 leaves 2 experts"] = { expert_groups = 3, top_groups = 1 },
      ["choice_bias must have shape [6], got [3]"] = { choice_bias = gk.ones({ 3 }) },
      ["scale must be a positive number, got 0"] = { scale = 0 },
      ["scale must be a positive number that f32 can hold, got 1e+40"] = { scale = 1e40 },
    }) do
      options.top_k = 3
      fails(function()
        gk.route(gk.ones({ 2, 6 }), options)
      end, message)
    end
  end)
end)

support.on_each_device("an id of -1 in gk.balance_loss", function()
  for _, tokens in ipairs({ 3, 500 }) do
    case(("leaves padding out, beside %d tokens"):format(tokens), function()
      local logits, ids = gk.randn({ tokens, 5 }), gk.randint(4, { tokens, 2 })
      local want, want_ctx = gk.balance_loss.forward(logits, ids)
      local got, ctx = gk.balance_loss.forward(
        gk.cat({ gk.full({ 4, 5 }, 0 / 0), logits }, 1),
        gk.cat({ gk.full({ 4, 2 }, -1, { dtype = "i64" }), ids }, 1)
      )
      close(got, want)
      close(ctx.counts, want_ctx.counts, 0)
      local padded = gk.cat({ gk.zeros({ 4, 5 }), gk.balance_loss.backward(want_ctx, 3) }, 1)
      close(gk.balance_loss.backward(ctx, 3), padded)
    end)
  end

  case("is no part of the shares, and gives 0 if there is no other", function()
    local logits = gk.tensor({ { 0.75, 0.25 }, { 0.5, 0.5 } }):log()
    local loss = gk.balance_loss(logits, { { 0, 1 }, { -1, 0 } })
    close(loss, gk.tensor(2 * (2 / 3 * 0.625 + 1 / 3 * 0.375)))
    local none, ctx = gk.balance_loss.forward(logits, { { -1 }, { -1 } })
    assert.equal(0, none:item())
    assert.same({ { 0, 0 }, { 0, 0 } }, gk.balance_loss.backward(ctx, 1):totable())
  end)
end)

support.on_each_device("gk.swiglu with options", function()
  case("clamps the gate from above, and the value on both sides", function()
    local h = gk.tensor({ { 9, -9, 2, 1, 1, 1, 1, 1, 1, 9, -9, 2 } })
    local y, ctx = gk.swiglu.forward(h, { alpha = 1.5, limit = 2, shift = 1 })
    local function swish(g)
      return g / (1 + math.exp(-1.5 * g))
    end
    local one, two = swish(1), swish(2)
    local want = { 2 * two, 2 * swish(-9), 2 * two, 3 * one, -one, 3 * one }
    close(y, gk.tensor({ want }))
    local passes = gk.ne(gk.swiglu.backward(ctx, gk.ones({ 1, 6 })), 0):to("i32")
    assert.same({ { 0, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 1 } }, passes:totable())
  end)

  case("passes NaN through the clamp", function()
    local y = gk.swiglu(gk.tensor({ 0 / 0, 1, 1, 0 / 0 }), { limit = 2 })
    assert.same({ 1, 1 }, gk.ne(y, y):to("i32"):totable())
  end)
end)
