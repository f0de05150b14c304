-- Groups, and the pieces of an expert layer.
local gk = require("gk")
local inputs = require("support.inputs")

local below, call, randn = inputs.below, inputs.call, inputs.randn

local function group(x, groups)
  return x:index_select(1, groups.order)
end

-- The inverse of groups.order.
local function sorted_positions(groups)
  local positions = {}
  for position, source in ipairs(groups.order:totable()) do
    positions[source + 1] = position - 1
  end
  return positions
end

local function ungroup(y, groups)
  return y:index_select(1, sorted_positions(groups))
end

local function route(logits, options)
  return logits:topk(options.top_k):softmax()
end

local function balance_loss(logits, ids)
  return logits:softmax():mean(1):index_select(1, ids):mean() * logits:size(2)
end

local function dispatch(x, groups)
  return x:index_select(1, gk.idiv(groups.order, 2))
end

local function combine(y, groups, weights)
  local choices = ungroup(y, groups):reshape({ #weights, 2, -1 })
  return (choices * weights:reshape({ -1, 2, 1 })):sum(2)
end

local function swiglu(h)
  local half = h:size(-1) / 2
  return h:narrow(-1, 1, half):silu() * h:narrow(-1, half + 1, half)
end

return function(case)
  local function expert_layer(tokens, experts, width, ids_dtype, weights_dtype, is_small)
    local function add(name, arguments, reference)
      case(name, arguments, { small = is_small, reference = reference })
    end
    local logits, ids = randn({ tokens, experts }), below(experts, { tokens, 2 }, ids_dtype)
    local groups = call("groups", ids, experts)
    local weights = inputs.positive({ tokens, 2 }, { dtype = weights_dtype })
    add("route", { logits, { top_k = 2 } }, route)
    -- The gradient is a difference of the experts' loads, which even loads would make cancel.
    add("balance_loss", { logits, below(experts - 1, { tokens, 2 }, ids_dtype) }, balance_loss)
    add("dispatch", { randn({ tokens, width }), groups }, dispatch)
    add("combine", { randn({ 2 * tokens, width }), groups, weights }, combine)
  end
  expert_layer(5, 3, 4, "i64", nil, true)
  expert_layer(300, 8, 5, "i32", "f32")
  expert_layer(300, 8, 64, "i32", "f32")

  case("swiglu", { randn({ 3, 4 }) }, { small = true, reference = swiglu })
  case("swiglu", { randn({ 3, 22 }), { alpha = 1.702, limit = 50, shift = 1 } }, { small = true })
  case("balance_loss", { randn({ 3, 4 }), { { 0, 1 }, { -1, -1 }, { 1, -1 } } }, { small = true })
  for _, width in ipairs({ 37, 256, 40000 }) do
    case("swiglu", { randn({ 5, 2 * width }) }, { reference = swiglu, family = "dense" })
  end

  local few = call("groups", below(3, { 5 }), 3)
  case("groups", { below(3, { 5, 2 }), 3 }, { small = true, dtypes = { "i64" } })
  case("groups", { { 1, 0, 1 }, 2 }, { small = true, dtypes = { "i64" } })
  case("group", { randn({ 5, 4 }), few }, { small = true, reference = group })
  case("ungroup", { randn({ 5, 4 }), few }, { small = true, reference = ungroup })

  local ids = below(3000, { 9000 })
  case("groups", { ids, 3000 }, { dtypes = { "i64" } })
  for _, width in ipairs({ 1, 2, 4, 16 }) do
    local arguments = { inputs.whole(256, { 9000, width }), call("groups", ids, 3000) }
    case("group", arguments, { dtypes = { "u8" }, reference = group })
    case("ungroup", arguments, { dtypes = { "u8" }, reference = ungroup })
  end
end
