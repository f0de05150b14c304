-- A result as text. Tables are written out, within limits that keep a large one to a screen or two.
local WIDTH = 80
local MAX_DEPTH = 4
local MAX_ITEMS = 100 -- in all the tables of one result
local MAX_NESTED_LINES = 8 -- of a tensor or layout in a table, beyond which its first line serves
local MAX_NESTED_BYTES = 200 -- of a string in a table

---@param text string
---@return string
local function quoted(text)
  local shown = ("%q"):format(text:sub(1, MAX_NESTED_BYTES)):gsub("\\\n", "\\n")
  if not utf8.len(shown) then
    shown = shown:gsub("[\128-\255]", function(byte)
      return "\\" .. byte:byte()
    end)
  end
  return #text > MAX_NESTED_BYTES and ("%s... (%d bytes)"):format(shown, #text) or shown
end

local function is_plain_table(value)
  local metatable = debug.getmetatable(value)
  return type(value) == "table" and not (metatable and rawget(metatable, "__tostring"))
end

local function in_order(a, b)
  if type(a) ~= type(b) then
    return type(a) < type(b)
  end
  return (type(a) == "number" or type(a) == "string") and a < b
end

---@param t table
---@return any[] keys those of the array part, then the others in order
---@return integer length of the array part
local function keys_of(t)
  local keys, others = {}, {}
  while rawget(t, #keys + 1) ~= nil do
    keys[#keys + 1] = #keys + 1
  end
  local length = #keys
  for key in next, t do
    if not keys[key] then
      others[#others + 1] = key
    end
  end
  table.sort(others, in_order)
  return table.move(others, 1, #others, length + 1, keys), length
end

---On one line if that fits; else an item a line or, with `fill`, as many as fit.
---@param items string[]
---@param fill boolean
---@return string
local function braced(items, fill)
  local line = table.concat(items, ", ")
  if #line + 4 <= WIDTH and not line:find("\n") then
    return #items == 0 and "{}" or "{ " .. line .. " }"
  end
  local lines = {}
  for _, item in ipairs(items) do
    if fill and #lines > 0 and #lines[#lines] + #item + 4 <= WIDTH then
      lines[#lines] = lines[#lines] .. " " .. item .. ","
    else
      lines[#lines + 1] = item .. ","
    end
  end
  return "{\n  " .. table.concat(lines, "\n"):gsub("\n", "\n  ") .. "\n}"
end

local nested

---@class gk.cli.Showing
---@field open table<table, boolean> the tables round the current value
---@field depth integer how many they are
---@field budget integer items left

---@param key any
---@param state gk.cli.Showing
---@return string
local function key_text(key, state)
  return type(key) == "string" and key:match("^[%a_][%w_]*$") or "[" .. nested(key, state) .. "]"
end

---@param t table
---@param state gk.cli.Showing
---@return string
local function table_text(t, state)
  local keys, length = keys_of(t)
  local items, fill = {}, #keys == length
  state.open[t], state.depth = true, state.depth + 1
  for i, key in ipairs(keys) do
    if state.budget == 0 then
      items[i] = ("... (%d more)"):format(#keys - i + 1)
      break
    end
    state.budget = state.budget - 1
    local value = rawget(t, key)
    items[i] = (i > length and key_text(key, state) .. " = " or "") .. nested(value, state)
    fill = fill and type(value) ~= "table" and type(value) ~= "userdata"
  end
  state.open[t], state.depth = nil, state.depth - 1
  return braced(items, fill)
end

---@param value any
---@param state gk.cli.Showing
---@return string
function nested(value, state)
  if type(value) == "string" then
    return quoted(value)
  elseif not is_plain_table(value) then
    local text = tostring(value)
    return select(2, text:gsub("\n", "")) < MAX_NESTED_LINES and text or text:match("[^\n]*")
  elseif state.open[value] then
    return "<cycle>"
  end
  return state.depth < MAX_DEPTH and table_text(value, state) or "{...}"
end

---@param value any
---@return string
return function(value)
  if is_plain_table(value) then
    return table_text(value, { open = {}, depth = 0, budget = MAX_ITEMS })
  end
  return tostring(value)
end
