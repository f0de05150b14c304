-- Wrong values for an argument. Each is {text, make}: make gets the valid value and returns the
-- wrong one. It runs for every call, because a call may change a table or tensor that it is given.
local gk = require("gk")

local values = { any = {}, tensor = {}, sparse = {} }

local function add(list, text, make)
  list[#list + 1] = { text = text, make = make }
end

local function any(text, make)
  add(values.any, text, make)
end

-- ---- For any argument ----

local HUGE = 1 << 40
-- stylua: ignore
local PLAIN = table.pack(
  nil, true, false, 0, 1, -1, 3, 129, 1 << 31, (1 << 31) - 1, (1 << 32) + 1, HUGE, -HUGE,
  math.maxinteger, math.mininteger, 0.5, 1e300, 0 / 0, math.huge, -math.huge,
  "", "%s%n%d", "f32\0", "f16", "f64", "bool", "mxfp4", "cuda:15", io.stdout,
  coroutine.create(print)
)
for i = 1, PLAIN.n do
  any(type(PLAIN[i]) == "string" and ("%q"):format(PLAIN[i]) or tostring(PLAIN[i]), function()
    return PLAIN[i]
  end)
end

for _, code in ipairs({
  "('x'):rep(100000)",
  "function() end",
  "function() return 0 / 0, {} end",
  "{}",
  "{ 0, 0 }",
  "{ -1, -1 }",
  "{ 0 / 0 }",
  "{ 1 << 40, 0 }",
  "{ 0, 1 << 40 }",
  "{ 1 << 31, 1 << 31, 1 << 31 }",
  "{ math.maxinteger, math.maxinteger, 2 }",
  "{ { 1, 2 }, { 3 } }",
  "{ 1, 1, 1, 1, 1, 1, 1, 1, 1 }",
  "{ [true] = 1, [{}] = 2, [0.5] = 3 }",
  "gk.tensor(1)",
  "gk.zeros({ 0 })",
  "gk.zeros({ 1 << 40, 0 })",
  "gk.zeros({ 0, 1 << 40 })",
  "gk.zeros({ (1 << 31) - 1, 0 }, { dtype = 'i64' })",
  "gk.ones({ 1, 1, 1, 1, 1, 1, 3, 4 })",
  "gk.zeros({ 1, 1, 1, 1, 1, 1, 1, 1 }, { dtype = 'i32' })",
  "gk.quantize(gk.ones({ 3, 4 }), 'fp8')",
  "gk.layout.full({ rows = 0, block = 4 })",
  "gk.layout.full({ rows = 10, batch = 0, block = 4 })",
  "gk.layout.full({ rows = 0, batch = (1 << 31) - 1, block = 4 })",
  "gk.layout.full({ rows = 10, batch = 3, block = 128 })",
  "gk.layout.random({ rows = 10, density = 0, block = 1 })",
  "gk.sparse.from_dense(gk.ones({ 10, 10 }), gk.layout.full({ rows = 10, block = 2 }))",
  "gk.groups({}, 1)",
  "gk.groups({ 0, 0, 0, 0, 0 }, 70000)",
  "select(2, gk.exp.forward(gk.ones({ 2 })))",
  "gk.op({ forward = gk.exp.forward, backward = gk.exp.backward })",
}) do
  any(code, assert(load("return " .. code, code, "t", { gk = gk, math = math, select = select })))
end

any("a freed object", function(valid)
  local object = gk.type(valid) and valid or gk.ones({ 2 })
  object:free()
  return object
end)

any("a freed ctx", function()
  local _, ctx <close> = gk.exp.forward(gk.ones({ 2 }))
  return ctx
end)

any("a table that contains itself", function()
  local loop = {}
  loop[1], loop.again = loop, loop
  return loop
end)

local function nested(levels, width)
  local inner = {}
  for _ = 1, levels do
    local outer = {}
    for i = 1, width do
      outer[i] = inner
    end
    inner = outer
  end
  return inner
end

any("tables 1,000 deep", function()
  return nested(1000, 1)
end)

any("7 tables that stand for 10^14", function()
  return nested(7, 100)
end)

-- Lua finds a table's length by doubling, so these 62 entries have a length of 2^61.
local keys = {}
for power = 61, 0, -1 do
  keys[#keys + 1] = ("[%d] = item"):format(1 << power)
end
local with_gaps = assert(load("local item = ... return {" .. table.concat(keys, ",") .. "}"))

any("a list with gaps", function(valid)
  return with_gaps(type(valid) == "table" and rawget(valid, 1) or 1)
end)

-- ---- For a tensor ----

local function tensor(text, make)
  add(values.tensor, text, make)
end

for _, dtype in ipairs({ "f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool" }) do
  local function convert(valid)
    return valid:to(dtype)
  end
  tensor("in " .. dtype, convert)
  add(values.sparse, "in " .. dtype, convert)
end

for _, value in ipairs({ 0 / 0, -math.huge, 0, -1, 1000, 1 << 31, math.mininteger }) do
  local function filled(valid)
    return gk.full(valid:shape(), value, { dtype = valid:dtype() })
  end
  tensor("full of " .. value, filled)
  add(values.sparse, "full of " .. value, function(valid)
    return gk.sparse.new(filled(valid:blocks()), valid:layout())
  end)
end

local function reshaped(text, change)
  tensor(text, function(valid)
    local shape = valid:shape()
    change(shape)
    return gk.ones(shape, { dtype = valid:dtype() })
  end)
end

reshaped("with an axis more", function(shape)
  table.insert(shape, 1, 2)
end)
reshaped("with an axis less", table.remove)
for axis = 1, 4 do
  for _, size in ipairs({ 0, 1, 11 }) do
    reshaped(("with %d along axis %d"):format(size, axis), function(shape)
      shape[axis] = size
    end)
  end
end

tensor("as one element, repeated", function(valid)
  return gk.ones({}, { dtype = valid:dtype() }):expand(valid:shape())
end)

tensor("with its axes reversed in memory", function(valid)
  return valid:transpose(1, -1):clone():transpose(1, -1)
end)

tensor("off alignment", function(valid)
  local longer = gk.zeros({ valid:numel() + 1 }, { dtype = valid:dtype() })
  return longer:narrow(1, 2, valid:numel()):reshape(valid:shape()):copy_(valid)
end)

return values
