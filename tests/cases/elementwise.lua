local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local call, positive, randn = inputs.call, inputs.positive, inputs.randn
local elementwise = references.elementwise

local where = elementwise(function(mask, a, b)
  return mask and a or b
end)

local clamp = elementwise(function(x, low, high)
  return math.min(math.max(x, low), high)
end)

local function gelu_tanh(x)
  return x * (1 + gk.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
end

local function reduced(losses, options)
  local how = options and options.reduction or "mean"
  return how == "none" and losses or losses[how](losses)
end

local function mse_loss(x, target, options)
  return reduced((x - target) ^ 2, options)
end

local function binary_loss(x, target, options)
  local p, o = x:sigmoid(), options or {}
  local likelihood = (o.pos_weight or 1) * target * p:log() + (1 - target) * (1 - p):log()
  return reduced(-(o.weight or 1) * likelihood, options)
end

return function(case)
  local function each_op(ops, arguments, dtypes)
    for _, op in ipairs(ops) do
      local reference = elementwise(op.definition)
      local options = { small = true, reference = reference, dtypes = dtypes, family = "dense" }
      case(op.name, arguments, options)
    end
  end
  local x, integers = randn({ 3, 4 }), inputs.whole(3, { 3, 4 })
  each_op(references.UNARY, { x })
  each_op(references.UNARY_OF_POSITIVE, { positive({ 3, 4 }) })
  each_op(references.BINARY, { positive({ 3, 4 }), positive({ 4 }) })
  each_op(references.BITWISE, { integers, 2 }, { "i64" })
  each_op(references.BITWISE_NOT, { integers }, { "i64" })
  case(
    "where",
    { call("gt", x, 0), x, randn({ 4 }) },
    { small = true, reference = where, family = "dense" }
  )

  local function small(name, arguments, reference)
    case(name, arguments, { small = true, reference = reference, family = "dense" })
  end
  local target, weights = positive({ 3, 4 }, { scale = 0.5 }), positive({ 4 }, { dtype = "f32" })
  small("gelu", { x, { approximate = "tanh" } }, gelu_tanh)
  small("clamp", { x, -0.5, 0.25 }, clamp)
  small("clamp", { x, randn({ 4 }), positive({ 3, 1 }) }, clamp)
  case(
    "clamp",
    { inputs.whole(9, { 3, 4 }), 2, 6 },
    { reference = clamp, dtypes = { "i64", "u8" }, family = "dense" }
  )
  local binary = "binary_cross_entropy_with_logits"
  for _, reduction in ipairs({ "mean", "none" }) do
    local options = { reduction = reduction, weight = weights, pos_weight = weights }
    small("mse_loss", { x, target, { reduction = reduction } }, mse_loss)
    small(binary, { x, target, { reduction = reduction } }, binary_loss)
    case(binary, { x, target, options }, { reference = binary_loss, family = "dense" })
  end

  local words = inputs.whole(100, { 48, 80 })
  case("add", { words, words }, { dtypes = inputs.WORDS, family = "dense" })
  for _, width in ipairs({ 37, 256, 40000 }) do
    local rows, weight = randn({ 5, width }), positive({ width }, { dtype = "f32" })
    case("silu", { rows }, { family = "dense" })
    case("mul", { rows, weight }, { family = "dense" })
    case("add mul", { rows, rows }, { family = "dense" })
    case("add mul", { rows, 0.3 }, { family = "dense" })
    case("div", { rows, 8 }, { family = "dense" })
    case("where", { call("gt", rows, 0), rows, weight }, { family = "dense" })
  end
end
