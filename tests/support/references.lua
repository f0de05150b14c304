-- Definitions in plain Lua that several files of cases share, and the means to apply them.
local gk = require("gk")

local references = {}

local function flat(t)
  return t:reshape({ t:numel() }):totable()
end

-- The reference of an elementwise op, from its definition on numbers. The first operand is a tensor
-- with the result's shape; the others may be numbers, or tensors that broadcast to that shape.
function references.elementwise(definition)
  return function(first, ...)
    local shape, operands = first:shape(), { first, ... }
    for i, operand in ipairs(operands) do
      operands[i] = flat(gk.type(operand) and operand:expand(shape) or gk.full(shape, operand))
    end
    local a, b, c, results = operands[1], operands[2] or {}, operands[3] or {}, {}
    for i = 1, #a do
      results[i] = definition(a[i], b[i], c[i])
    end
    local dtype = type(results[1]) == "boolean" and "bool" or "f32"
    return gk.tensor(results, { dtype = dtype }):reshape(shape)
  end
end

-- The error function, by its Taylor series. It is good to 1e-9 for |x| up to 4.
local function erf(x)
  if math.abs(x) > 4 then
    return x / math.abs(x)
  end
  local sum, term = x, x
  for n = 1, 80 do
    term = -term * x * x / n
    sum = sum + term / (2 * n + 1)
  end
  return 2 / math.sqrt(math.pi) * sum
end

local function from_text(expressions)
  local definitions = {}
  for name, expression in pairs(expressions) do
    local code = "local a, b = ... return " .. expression
    definitions[#definitions + 1] = {
      name = name,
      definition = assert(load(code, name, "t", setmetatable({ erf = erf }, { __index = math }))),
    }
  end
  table.sort(definitions, function(a, b)
    return a.name < b.name
  end)
  return definitions
end

-- The elementwise ops, which dense and sparse tensors have in common. Each is {name, definition}.
references.UNARY = from_text({
  neg = "-a",
  abs = "abs(a)",
  exp = "exp(a)",
  tanh = "1 - 2 / (exp(2 * a) + 1)",
  sin = "sin(a)",
  cos = "cos(a)",
  relu = "max(a, 0)",
  sigmoid = "1 / (1 + exp(-a))",
  silu = "a / (1 + exp(-a))",
  gelu = "a * (1 + erf(a / sqrt(2))) / 2",
  softplus = "log(1 + exp(a))",
  floor = "floor(a)",
  ceil = "ceil(a)",
  round = "a % 2 == 0.5 and a - 0.5 or floor(a + 0.5)",
  sign = "a > 0 and 1 or a < 0 and -1 or 0",
  isnan = "a ~= a",
  isinf = "abs(a) == huge",
  isfinite = "abs(a) < huge",
})
references.UNARY_OF_POSITIVE =
  from_text({ log = "log(a)", sqrt = "sqrt(a)", rsqrt = "a ^ -0.5", log1p = "log(1 + a)" })
references.BINARY = from_text({
  add = "a + b",
  sub = "a - b",
  mul = "a * b",
  div = "a / b",
  pow = "a ^ b",
  idiv = "a // b",
  mod = "a % b",
  maximum = "max(a, b)",
  minimum = "min(a, b)",
  lt = "a < b",
  le = "a <= b",
  gt = "a > b",
  ge = "a >= b",
  eq = "a == b",
  ne = "a ~= b",
})
references.BITWISE =
  from_text({ band = "a & b", bor = "a | b", bxor = "a ~ b", shl = "a << b", shr = "a >> b" })
references.BITWISE_NOT = from_text({ bnot = "~a" })

-- The f32 tensor of this shape whose element at each position, an array of subscripts from 1, is
-- definition(position).
function references.tabulate(shape, definition)
  local values, position = {}, {}
  local function fill(axis)
    if axis > #shape then
      values[#values + 1] = definition({ table.unpack(position) })
    end
    for i = 1, shape[axis] or 0 do
      position[axis] = i
      fill(axis + 1)
    end
  end
  fill(1)
  return gk.tensor(values):reshape(shape)
end

-- A function from such a position to the element of x there, or to nil if it is outside.
function references.reader(x)
  local nested = x:totable()
  return function(position)
    local value = nested
    for _, i in ipairs(position) do
      value = value and value[i]
    end
    return value
  end
end

-- act(a b + bias), by broadcasting and summing, so that it shares no kernel with any GEMM.
function references.linear(a, b, bias, act)
  local function with_axis(t, from_end)
    local shape = t:shape()
    table.insert(shape, #shape + 2 - from_end, 1)
    return t:reshape(shape)
  end
  local z = (with_axis(a, 1) * with_axis(b, 3)):sum(-2) + (bias or 0)
  return act and gk[act](z) or z
end

-- x with a mean of 0 and a variance of 1 along its last axis.
function references.standardised(x)
  local centred = x - x:mean(-1, { keepdim = true })
  return centred / ((centred * centred):mean(-1, { keepdim = true }) + 1e-5):sqrt()
end

return references
