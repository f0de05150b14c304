local gk = require("gk")
local inputs = require("support.inputs")

local randn = inputs.randn

local function sum(line)
  local total = 0
  for _, value in ipairs(line) do
    total = total + value
  end
  return total
end

-- The first value that beats all the others, and its position from 0.
local function extreme(line, sign)
  local best = 1
  for i, value in ipairs(line) do
    best = sign * value > sign * line[best] and i or best
  end
  return line[best], best - 1
end

local function variance(line)
  local mean, squares = sum(line) / #line, {}
  for i, value in ipairs(line) do
    squares[i] = (value - mean) ^ 2
  end
  return sum(squares) / (#line - 1)
end

local function definition(name, line)
  if name == "var" or name == "std" then
    return variance(line) ^ (name == "std" and 0.5 or 1)
  end
  if name == "sum" or name == "mean" then
    return sum(line) / (name == "mean" and #line or 1)
  end
  local value, position = extreme(line, name:find("max") and 1 or -1)
  return name:find("arg") and position or value
end

local function reference(name)
  return function(x, axis)
    local shape, order = axis and x:shape() or {}, {}
    for i = 1, #x:shape() do
      order[i] = i
    end
    table.insert(order, table.remove(order, axis))
    local length = axis and table.remove(shape, axis) or x:numel()
    local results = x:permute(order):reshape({ -1, length }):totable()
    for i, line in ipairs(results) do
      results[i] = definition(name, line)
    end
    return gk.tensor(results):reshape(shape)
  end
end

-- Over axes 1 and 3 of three.
local function of_outer_axes(name)
  return function(x)
    return reference(name)(x:transpose(1, 2):reshape({ x:size(2), -1 }), 2)
  end
end

local function norm(x, p, axis)
  return p == math.huge and x:abs():max(axis) or (x:abs() ^ p):sum(axis) ^ (1 / p)
end

local function cumsum(x, axis)
  local lines = x:transpose(axis, -1)
  local sums = lines:reshape({ -1, lines:size(-1) }):totable()
  for _, line in ipairs(sums) do
    for i = 2, #line do
      line[i] = line[i - 1] + line[i]
    end
  end
  return gk.tensor(sums):reshape(lines:shape()):transpose(axis, -1)
end

return function(case)
  for _, name in ipairs({ "sum", "mean", "max", "min", "argmax", "argmin", "var", "std" }) do
    local options = { small = true, reference = reference(name), family = "dense" }
    case(name, { inputs.positive({ 3, 4 }) }, options)
    case(name, { randn({ 3, 4, 5 }), 2 }, options)
    options.reference = of_outer_axes(name)
    case(name, { randn({ 3, 4, 5 }), { 1, 3 } }, options)
  end
  for _, p in ipairs({ 1, 2, 3, math.huge }) do
    case("norm", { randn({ 3, 4, 5 }), p, 2 }, { small = true, reference = norm, family = "dense" })
  end
  for least, name in ipairs({ "any", "all" }) do
    case(name, { inputs.whole(2, { 9, 2 }), 2 }, {
      small = true,
      family = "dense",
      reference = function(x)
        return x:sum(2):ge(least)
      end,
    })
  end

  case("cumsum", { randn({ 3, 4, 5 }), 2 }, { small = true, reference = cumsum, family = "dense" })
  -- Rows and columns, whole and in parts.
  for _, shape in ipairs({ { 3, 37 }, { 2, 5000 }, { 300, 260 }, { 1, 2000, 3 } }) do
    local options =
      { reference = cumsum, dtypes = { "f32", "bf16", "u8", "i64" }, family = "dense" }
    case("cumsum", { inputs.whole(100, shape), 2 }, options)
    case("cumsum", { inputs.whole(100, shape), 1 }, options)
  end
  for _, name in ipairs({ "sum", "max", "argmin" }) do
    for axis = 1, 2 do
      local options = { dtypes = inputs.WORDS, reference = reference(name), family = "dense" }
      case(name, { inputs.whole(100, { 48, 80 }), axis }, options)
    end
  end
  for _, width in ipairs({ 37, 256, 40000 }) do
    case("max", { randn({ 5, width }), 2 }, { reference = reference("max"), family = "dense" })
  end
end
