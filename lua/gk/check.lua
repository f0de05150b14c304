-- Checks of arguments for the parts of gk that are written in Lua, worded like the bindings' own.
--
-- A reader takes the name of the function, the name of an argument and its value. It returns the
-- value, normalised, or raises "function: argument must be ..., got ...".
local gk, internal = ...

---@alias gk.Reader fun(who: string, name: string, value: any): any

local check = {}

local LONGEST_QUOTE = 60

---Raises "who: message" at the nearest line outside gk's own Lua files, with no control character.
---@param who string
---@param format string
---@param ... any
function check.fail(who, format, ...)
  local level = 2
  local frame = debug and debug.getinfo(level, "S")
  while frame and (frame.what == "C" or frame.source:find("^@gk/")) do
    level = level + 1
    frame = debug.getinfo(level, "S")
  end
  error(who .. ": " .. format:format(...):gsub("%c", "?"), frame and level or 0)
end

---Gives the warning "who: message", unless it has been given before.
---@param who string
---@param format string
---@param ... any
function check.warn(who, format, ...)
  internal.warn(who .. ": " .. format:format(...):gsub("%c", "?"))
end

---A short description of a value: nil, 2.5, "text", a tensor.
---@param value any
---@return string
function check.describe(value)
  local kind = gk.type(value) or type(value)
  if kind == "string" then
    return #value > LONGEST_QUOTE and "a long string" or '"' .. value .. '"'
  end
  local is_plain = kind == "nil" or kind == "number" or kind == "boolean"
  return is_plain and tostring(value) or "a " .. kind
end

---Refuses arguments past a function's last, by the rule of the bindings. A public function ends its
---parameters in `...`, and passes on the last named one and those.
---@param who string
---@param ... any
function check.arity(who, ...)
  if select("#", ...) > 1 then
    local extra = internal.first_extra(...)
    if extra ~= nil then
      check.fail(who, "too many arguments, got %s after the last", check.describe(extra))
    end
  end
end

---"[2, 3]"
---@param shape integer[]
---@return string
function check.shape_text(shape)
  return "[" .. table.concat(shape, ", ") .. "]"
end

---Whether it is a table with no metatable, and so not a layer, an op or another object.
---@param value any
---@return boolean
function check.is_plain_table(value)
  return type(value) == "table" and getmetatable(value) == nil
end

---The keys of a table: its numbers, then the rest, each in rising order.
---@param map table
---@return any[]
function check.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    local a_counts, b_counts = type(a) == "number", type(b) == "number"
    if a_counts and b_counts then
      return a < b
    end
    return a_counts or not b_counts and tostring(a) < tostring(b)
  end)
  return keys
end

---Makes a reader of the values that pass a test.
---@param expected string completes "must be ..."
---@param test fun(value: any): any
---@return gk.Reader
function check.reader(expected, test)
  return function(who, name, value)
    if not test(value) then
      check.fail(who, "%s must be %s, got %s", name, expected, check.describe(value))
    end
    return value
  end
end

---Makes a reader of the numbers that pass a test.
---@param expected string
---@param test fun(value: number): boolean
---@return gk.Reader
function check.number_reader(expected, test)
  return check.reader(expected, function(value)
    return type(value) == "number" and test(value)
  end)
end

---Makes a reader of one of the given strings.
---@param ... string
---@return gk.Reader
function check.choice(...)
  local allowed = {}
  for _, choice in ipairs({ ... }) do
    allowed[choice] = true
  end
  return check.reader("one of " .. table.concat({ ... }, ", "), function(value)
    return allowed[value]
  end)
end

local function type_reader(expected, kind)
  return check.reader(expected, function(value)
    return (gk.type(value) or type(value)) == kind
  end)
end

local function integer_reader(expected, least, most)
  local read = check.number_reader(expected, function(value)
    return math.tointeger(value) ~= nil and value >= least and value <= most
  end)
  return function(who, name, value)
    return math.tointeger(read(who, name, value))
  end
end

---Makes a reader of the integers in a range. It takes 2.0, and gives 2.
---@param least integer
---@param most integer
---@return gk.Reader
function check.integer_from(least, most)
  return integer_reader(("an integer from %d to %d"):format(least, most), least, most)
end

check.boolean = type_reader("true or false", "boolean")
check.string = type_reader("a string", "string")
check.table = type_reader("a table", "table")
check.func = type_reader("a function", "function")
check.tensor = type_reader("a tensor", "tensor")

---@type fun(who: string, name: string, value: any): gk.Tensor
function check.plain_tensor(who, name, value)
  if check.tensor(who, name, value):is_quantized() then
    check.fail(who, "%s is quantised (%s): dequantize it first", name, value:dtype())
  end
  return value
end

check.optional_layout = check.reader("a layout or nil", function(value)
  return value == nil or gk.type(value) == "layout"
end)
check.integer = check.number_reader("an integer", math.tointeger)
check.size = integer_reader("an integer of at least 0", 0, math.huge)
check.count = integer_reader("an integer of at least 1", 1, math.huge)
check.float_type = check.choice("f32", "f16", "bf16")
check.positive = check.number_reader("a number above 0", function(value)
  return value > 0
end)
check.share = check.number_reader("from 0 to 1", function(value)
  return value >= 0 and value <= 1
end)
check.finite = check.number_reader("a finite number", function(value)
  return math.abs(value) < math.huge
end)
check.finite_positive = check.number_reader("a finite number above 0", function(value)
  return value > 0 and value < math.huge
end)
check.non_negative = check.number_reader("a finite number of at least 0", function(value)
  return value >= 0 and value < math.huge
end)

---For a value that is passed on to something that checks it.
---@type gk.Reader
function check.any(_, _, value)
  return value
end

---A table with the keys 1 .. its length, and no others.
---@type gk.Reader
function check.array(who, name, value)
  local count = 0
  for _ in pairs(check.table(who, name, value)) do
    count = count + 1
  end
  for i = 1, count do
    if value[i] == nil then
      check.fail(who, "%s must be an array without gaps, but has no entry %d", name, i)
    end
  end
  return value
end

---Reads an options table, or nil, into a new table with the defaults filled in.
---@param who string
---@param given table?
---@param known table<string, {[1]: gk.Reader, [2]: any}> each key's reader and its default
---@return table
function check.options(who, given, known)
  given = given == nil and {} or check.table(who, "options", given)
  for key in pairs(given) do
    if not known[key] then
      local names = table.concat(check.sorted_keys(known), ", ")
      check.fail(who, "unknown option %s; the options are %s", check.describe(key), names)
    end
  end
  local options = {}
  for key, option in pairs(known) do
    if given[key] == nil then
      options[key] = option[2]
    else
      options[key] = option[1](who, key, given[key])
    end
  end
  return options
end

return check
