-- Tab completion of variables, fields and methods and, inside a string, of the names of files.
local cli = ...
local names = cli.load("names")

local MOST_LISTED = 200

local function is_continuation(byte)
  return byte and byte >= 0x80 and byte < 0xC0
end

---What all the choices have after the prefix. It ends between two characters.
---@param choices string[]
---@param prefix string
---@return string
local function common_rest(choices, prefix)
  local first = choices[1] or ""
  local length = #first
  for _, choice in ipairs(choices) do
    while
      choice:sub(1, length) ~= first:sub(1, length) or is_continuation(first:byte(length + 1))
    do
      length = length - 1
    end
  end
  return first:sub(#prefix + 1, length)
end

---@param choices string[] sorted
---@return string
local function listing(choices)
  local more = #choices > MOST_LISTED and ("\nand %d more"):format(#choices - MOST_LISTED) or ""
  return cli.load("columns")(table.move(choices, 1, math.min(#choices, MOST_LISTED), 1, {})) .. more
end

-- ---- Files ----

---The quoted string in which some code ends, if it does.
---@param code string
---@return string? quote
---@return string? typed the string so far, with its escapes
local function open_string(code)
  local at = 1
  while true do
    local start, mark = code:match("()([\"'%[%-])", at)
    if not start then
      return nil
    end
    local level = code:match("^%[(=*)%[", start) or code:match("^%-%-%[(=*)%[", start)
    if level or code:find("^%-%-", start) then
      at = select(2, code:find(level and "]" .. level .. "]" or "\n", start, true)) or #code
    elseif mark == "[" or mark == "-" then
      at = start
    else
      at = start + 1
      while at <= #code and code:sub(at, at) ~= mark do
        at = at + (code:sub(at, at) == "\\" and 2 or 1)
      end
      if at > #code then
        return mark, code:sub(start + 1)
      end
    end
    at = at + 1
  end
end

local function as_digits(bytes)
  return (bytes:gsub(".", function(byte)
    return ("\\%03d"):format(byte:byte())
  end))
end

---A file's name as it is written inside a string. No byte of it can steer the terminal.
local function escaped(name, quote)
  name = name:gsub("[\\" .. quote .. "]", "\\%0"):gsub("[\0-\31\127]", as_digits)
  return (name:gsub(utf8.len(name) and "\xC2[\x80-\x9F]" or "[\128-\255]", as_digits))
end

local function complete_path(quote, typed)
  local literal = load("return " .. quote .. typed .. quote, "=path", "t", {})
  if not literal then -- it ends inside an escape
    return ""
  end
  local folder, prefix = literal():match("^(.-)([^/]*)$")
  local choices = {}
  for _, name in ipairs(cli.list_folder(folder == "" and "." or folder)) do
    local is_hidden = prefix == "" and name:find("^%.")
    choices[#choices + 1] = not is_hidden and name:sub(1, #prefix) == prefix and name or nil
  end
  table.sort(choices)
  local insertion = escaped(common_rest(choices, prefix), quote)
  if #choices == 1 then
    return choices[1]:find("/$") and insertion or insertion .. quote
  end
  for i, name in ipairs(choices) do
    choices[i] = escaped(name, quote)
  end
  return insertion, insertion == "" and #choices > 1 and listing(choices) or nil
end

---@param text string what lies before the cursor
---@param after? string what follows it
---@return string insertion
---@return string? choices to print, if there are several and nothing to insert
return function(text, after)
  local quote, typed = open_string(text)
  if quote then
    local insertion, choices = complete_path(quote, typed)
    local is_closed = (after or ""):sub(1, 1) == quote
    return is_closed and insertion:gsub(quote .. "$", "") or insertion, choices
  elseif text == "" or text:find("%s$") then
    return "\t"
  end
  local head, prefix = names.last_path(text)
  local choices = head and names.of(names.follow(head), prefix, head:sub(-1) == ":") or {}
  local insertion = common_rest(choices, prefix)
  return insertion, insertion == "" and #choices > 1 and listing(choices) or nil
end
