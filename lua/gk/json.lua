-- gk.json: the core's reader, and beside it writing and JSON Lines.
local _, internal = ...
local check = internal.load("check")

---JSON as Python's json module reads and writes it, with NaN and Infinity. Integers and floats stay
---apart, and null is the value `gk.json.null`.
---@class gk.json
local json = internal.json

local ARRAY, NULL = internal.json_array, json.null

-- The reader's limits, so that whatever is written can be read.
local MOST_BYTES, DEEPEST = 100000000, 2047

local BLOCK_BYTES = 1 << 16
local WIDEST_INDENT, SHOWN_KEYS = 16, 8

---Raises the error of a binding named `who` at the user's line, or returns its result.
local function relay(who, succeeded, result)
  if not succeeded then
    check.fail(who, "%s", tostring(result):gsub("^" .. who .. ": ", ""))
  end
  return result
end

---@param who string
---@param path any
---@return string
local function check_path(who, path)
  if check.string(who, "path", path):find("\0", 1, true) then
    check.fail(who, "path has a zero byte")
  end
  return path
end

-- ---- Writing ----

---@class gk.json.Writer
---@field who string
---@field indent? string one level's spaces
---@field keys any[] lead from the whole value to the table that is being written
---@field open table<table, boolean> the tables on that way
---@field written table<table, string>[] by depth: the texts of the tables that are done

---@param writer gk.json.Writer
---@param depth integer the number of keys that lead to the value
---@param format string completes a sentence about the value
---@param ... any
local function refuse(writer, depth, format, ...)
  local place = "value"
  for i = 1, math.min(depth, SHOWN_KEYS) do
    place = ("%s[%s]"):format(place, check.describe(writer.keys[i]))
  end
  check.fail(writer.who, "%s%s %s", place, depth > SHOWN_KEYS and "..." or "", format:format(...))
end

local function check_size(writer, bytes)
  if bytes > MOST_BYTES then
    check.fail(writer.who, "the text would pass the limit for JSON, %d bytes", MOST_BYTES)
  end
end

local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }
for code = 0, 31 do
  ESCAPES[string.char(code)] = ESCAPES[string.char(code)] or ("\\u%04x"):format(code)
end

local function string_text(writer, depth, text)
  check_size(writer, #text)
  local is_valid, position = utf8.len(text)
  if not is_valid then
    refuse(writer, depth, "has text that is not UTF-8, from byte %d", position)
  end
  return '"' .. text:gsub('[\0-\31"\\]', ESCAPES) .. '"'
end

---Few digits that give the same float back. It never looks like an integer, and its point does not
---follow the locale.
---@param value number
---@return string
local function float_text(value)
  if value ~= value or math.abs(value) == math.huge then
    return value > 0 and "Infinity" or value < 0 and "-Infinity" or "NaN"
  end
  local text
  for _, format in ipairs({ "%.15g", "%.16g", "%.17g" }) do
    text = format:format(value)
    if tonumber(text) == value then
      break
    end
  end
  return text:find("^%-?%d+$") and text .. ".0" or (text:gsub("[^-+0-9e]+", "."))
end

---Compares by bytes, which `<` does only in the C locale.
local function precedes_by_bytes(a, b)
  local i = 1
  while i <= #a and a:byte(i) == b:byte(i) do
    i = i + 1
  end
  return (a:byte(i) or -1) < (b:byte(i) or -1)
end

---An object's keys, in order; or nil and the length for an array.
---@return string[]?
---@return integer
local function keys_of(writer, depth, value)
  local names, count = {}, 0
  for key in next, value do
    count = count + 1
    names[#names + 1] = type(key) == "string" and key or nil
  end
  local is_array = getmetatable(value) == ARRAY or #names < count
  for key in next, value do
    if is_array and not (math.type(key) == "integer" and key >= 1 and key <= count) then
      local rule = "an object has only strings, and an array 1 to its length"
      refuse(writer, depth, "has the key %s; %s", check.describe(key), rule)
    end
  end
  local has_collation = "B" > "a"
  table.sort(names, has_collation and precedes_by_bytes or nil)
  return not is_array and names or nil, count
end

local value_text

local function table_text(writer, depth, value)
  local names, count = keys_of(writer, depth, value)
  local outer = writer.indent and "\n" .. writer.indent:rep(depth) or ""
  local inner = outer .. (writer.indent or "")
  local parts, bytes = {}, 0
  for i = 1, count do
    local key = names and names[i] or i
    writer.keys[depth + 1] = key
    local label = names and string_text(writer, depth, key) .. (writer.indent and ": " or ":")
    parts[i] = value_text(writer, depth + 1, rawget(value, key))
    parts[i] = label and label .. parts[i] or parts[i]
    bytes = bytes + #inner + #parts[i] + 1
    check_size(writer, bytes)
  end
  local items = count > 0 and inner .. table.concat(parts, "," .. inner) .. outer or ""
  return names and "{" .. items .. "}" or "[" .. items .. "]"
end

---A table that occurs many times is written once, so that a few tables which stand for a huge text
---meet the limit at once.
local function shared_table_text(writer, depth, value)
  if writer.open[value] then
    refuse(writer, depth, "contains itself")
  elseif depth == DEEPEST then
    refuse(writer, depth, "nests past the greatest depth, %d", DEEPEST)
  end
  writer.written[depth] = writer.written[depth] or {}
  local written = writer.written[depth]
  if not written[value] then
    writer.open[value] = true
    written[value] = table_text(writer, depth, value)
    writer.open[value] = nil
    writer.written[depth + 2] = nil -- or each level would keep a copy of the text
  end
  return written[value]
end

---@param writer gk.json.Writer
---@param depth integer
---@param value any
---@return string
function value_text(writer, depth, value)
  local kind = math.type(value) or type(value)
  if kind == "string" then
    return string_text(writer, depth, value)
  elseif kind == "float" then
    return float_text(value)
  elseif kind == "table" then
    return shared_table_text(writer, depth, value)
  elseif kind ~= "integer" and kind ~= "boolean" and value ~= NULL then
    local what = check.describe(value)
    local advice = ({ ["a tensor"] = "; use totable", ["nil"] = "; use gk.json.null" })[what]
    refuse(writer, depth, "is %s, which JSON cannot hold%s", what, advice or "")
  end
  return tostring(value)
end

local indent_width = check.integer_from(0, WIDEST_INDENT)

---@param ending string
---@return string
local function encode(who, value, options, ending)
  local width = check.options(who, options, { indent = { indent_width } }).indent
  local indent = width and (" "):rep(width)
  local writer = { who = who, indent = indent, keys = {}, open = {}, written = {} }
  local text = value_text(writer, 0, value) .. ending
  check_size(writer, #text)
  return text
end

---@class gk.JsonWriteOptions
---@field indent? integer spaces for each level; without it, the text is one line

---The JSON text of a value. A table with the keys 1 to n is an array, and one with string keys an
---object, in the order of its keys.
---```lua
---gk.json.encode({ sizes = { 1, 2.0 } }) --> '{"sizes":[1,2.0]}'
---```
---@param value any
---@param options? gk.JsonWriteOptions
---@return string
function json.encode(value, options, ...)
  check.arity("json.encode", options, ...)
  return encode("json.encode", value, options, "")
end

---Writes the JSON text of a value and a newline. An old file is replaced only by a whole new one.
---@param path string
---@param value any
---@param options? gk.JsonWriteOptions
function json.save(path, value, options, ...)
  local who = "json.save"
  check.arity(who, options, ...)
  relay(who, pcall(internal.save_json, check_path(who, path), encode(who, value, options, "\n")))
end

---Marks a table as an array, so that it is written as [] when empty. Decoded arrays are marked.
---@param list? table a new one by default
---@return table list
function json.array(list, ...)
  check.arity("json.array", list, ...)
  list = list == nil and {} or check.table("json.array", "list", list)
  if getmetatable(list) ~= nil and getmetatable(list) ~= ARRAY then
    check.fail("json.array", "list already has a metatable")
  end
  return setmetatable(list, ARRAY)
end

-- ---- JSON Lines ----

---Makes a function that gives a file's next line and its number. It reads in blocks, since
---file:lines() would take a line of any length into memory.
---@param file file*
---@return fun(): string?, integer
local function line_reader(who, path, file)
  local block, position, number = "", 1, 0 ---@type string?, integer, integer
  return function()
    local parts, bytes = {}, 0
    number = number + 1
    while block do
      local newline = block:find("\n", position, true)
      parts[#parts + 1] = block:sub(position, (newline or 0) - 1)
      bytes = bytes + #parts[#parts]
      if bytes > MOST_BYTES then
        check.fail(who, "%s: line %d passes the limit for JSON, %d bytes", path, number, MOST_BYTES)
      elseif newline then
        position = newline + 1
        break
      end
      local problem
      position, block, problem = 1, file:read(BLOCK_BYTES)
      if problem then
        check.fail(who, "%s: cannot read it: %s", path, problem)
      elseif not block then
        file:close()
      end
    end
    return parts[1] and table.concat(parts), number
  end
end

---Goes through a file with a JSON value on each line, such as data.jsonl, and skips empty lines.
---The file may have any size.
---@param path string
---@param options? gk.JsonReadOptions
---@return fun(): any, integer iterator for a `for` loop: it gives a value and its line's number
---@return nil
---@return nil
---@return file* file which the loop closes
function json.lines(path, options, ...)
  local who = "json.lines"
  check.arity(who, options, ...)
  local omit_null = check.options(who, options, { omit_null = { check.boolean } }).omit_null
  local file, problem = io.open(check_path(who, path), "rb")
  if not file then
    check.fail(who, "%s: cannot open it: %s", path, tostring(problem):match("[^:]*$"):sub(2))
  end
  ---@cast file file*
  local next_line = line_reader(who, path, file)
  local function next_value()
    for line, number in next_line do
      if line:find("[^ \t\r]") then
        return relay(who, pcall(internal.decode_json_line, line, path, number, omit_null)), number
      end
    end
  end
  return next_value, nil, nil, file
end

return json
