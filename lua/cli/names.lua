-- The names that a value has, and the values of paths, for completion and suggestions. It indexes
-- values, which may run an __index, but runs none of the user's text.
local cli = ...
local gk = require("gk")

local names = {}

local MAX_CHAIN = 16 -- of __index tables, which may form a loop

local function index(value, key)
  return value[key]
end

---@param value any
---@param key any
---@return any field nil if indexing fails
function names.field(value, key)
  local found, result = pcall(index, value, key)
  if found then
    return result
  end
end

---The value of a path such as `model.blocks[1].up` among the REPL's variables, or nil. That of an
---empty path is the table of those variables.
---@param path string
---@return any
function names.follow(path)
  local value = cli.load("locals").visible()
  for bracket, word in path:gmatch("(%[?)([%w_]+)") do
    value = names.field(value, bracket == "" and word or tonumber(word))
  end
  return value
end

---Splits the path at the end of some code: "f(a.b[1]:re" gives "a.b[1]:" and "re".
---@param code string
---@return string? head nil if it does not start at a variable, as after a call
---@return string last
function names.last_path(code)
  local expression = code:reverse():match("^[%w_.:%[%]]*"):reverse():gsub(".*%.%.", "")
  local head, last = expression:gsub(".*%[([^%]]*)$", "%1"):match("^(.-)([%w_]*)$")
  return (head == "" or head:find("^[%a_][^:]*[.:]$")) and head or nil, last
end

---The keys that a value may have, as a set.
---@param value any
---@return table<any, boolean>
local function possible_keys(value)
  local keys, holder = {}, value
  for _ = 1, MAX_CHAIN do
    for key in next, type(holder) == "table" and holder or {} do
      keys[key] = true
    end
    holder = rawget(debug.getmetatable(holder) or {}, "__index")
  end
  -- A layer finds its parameters and its class's methods by a function.
  if type(value) == "table" and rawget(value, "_order") then
    keys = possible_keys(debug.getmetatable(value))
    for key in pairs(value) do
      keys[key] = true
    end
  end
  -- These find their fields by a function, so every annotated name is tried.
  if gk.type(value) or rawequal(value, gk) or rawequal(value, rawget(gk, "nn")) then
    for name in pairs(cli.load("annotations")) do
      keys[name:match("[^.]*$")] = true
    end
  end
  return keys
end

---The names of a value's fields. Those that start with "_" come only with a prefix.
---@param value any
---@param prefix string with which they start
---@param methods_only boolean
---@return string[] sorted
function names.of(value, prefix, methods_only)
  local found = {}
  for key in pairs(possible_keys(value)) do
    local is_name = type(key) == "string" and key:find(prefix == "" and "^%a[%w_]*$" or "^[%w_]+$")
    if is_name and key:sub(1, #prefix) == prefix then
      local member = names.field(value, key)
      if type(member) == "function" or member ~= nil and not methods_only then
        found[#found + 1] = key
      end
    end
  end
  table.sort(found)
  return found
end

return names
