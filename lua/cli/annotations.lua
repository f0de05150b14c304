-- The LuaCATS annotations of lua/meta and lua/gk, as a table of topics by name: "gk.gmm",
-- "gk.GmmOptions", "gk.Tensor.reshape". It reads the forms that those files use.
local cli = ...
local gk = require("gk")

---@class gk.cli.Variable a parameter or result
---@field name string
---@field type string
---@field note string

---@class gk.cli.Topic
---@field name string
---@field key string the last part of the name
---@field text string[] lines of Markdown
---@field members gk.cli.Topic[]
---@field overloads string[] function types
---@field params gk.cli.Variable[]
---@field returns gk.cli.Variable[]
---@field owner? gk.cli.Topic
---@field type? string of a field, function or alias
---@field optional? boolean
---@field parent? string of a class
---@field place? string of a function, as "@gk/time.lua:48"

---@type table<string, gk.cli.Topic>
local topics = {}

---@param name string
---@return gk.cli.Topic
local function topic(name)
  topics[name] = topics[name]
    or {
      name = name,
      key = name:match("[^.]*$"),
      text = {},
      members = {},
      overloads = {},
      params = {},
      returns = {},
    }
  return topics[name]
end

---@param name string
---@return gk.cli.Topic
local function member(name)
  local found = topic(name)
  if not found.owner then
    found.owner = topic(name:match("^(.*)%."))
    table.insert(found.owner.members, found)
  end
  return found
end

---Parts a type from the words after it. It ends at a space outside brackets, unless : or , goes on.
---@param text string
---@return string type
---@return string rest
local function split_type(text)
  local masked = text
  for _, pattern in ipairs({ "%b()", "%b{}", "%b<>", "[:,] " }) do
    masked = masked:gsub(pattern, function(part)
      return ("x"):rep(#part)
    end)
  end
  local length = #masked:match("^%S*")
  return text:sub(1, length), text:sub(length + 2)
end

-- ---- Tags. Each adds to the block: what the comment lines so far have said. ----

local function new_block()
  return { text = {}, params = {}, returns = {} }
end

local function take_text(block, into)
  into.text, block.text = #block.text > 0 and block.text or into.text, {}
end

local TAGS = {}

function TAGS.class(block, rest)
  block.class = topic(rest:match("^[%w_.]+"))
  block.class.parent = rest:match(": *([%w_.]+)") or block.class.parent
  take_text(block, block.class)
end

function TAGS.field(block, rest)
  local key, optional, tail = rest:match("^([%w_]+)(%??) (.*)")
  if key and key ~= "private" and key ~= "package" then
    local field = member(block.class.name .. "." .. key)
    local kind, note = split_type(tail)
    field.type = kind ~= field.name and kind or nil -- a module's class has the name of its field
    field.optional = optional == "?"
    if note ~= "" then
      table.insert(block.text, 1, note)
    end
    take_text(block, field)
  end
end

function TAGS.alias(_, rest)
  local name, tail = rest:match("^(%S+) (.*)")
  local kind, note = split_type(tail)
  topic(name).type, topic(name).text = kind, { note ~= "" and note or nil }
end

function TAGS.overload(block, rest)
  table.insert(block.class and block.class.overloads or {}, rest)
end

function TAGS.type(block, rest)
  block.type = split_type(rest)
end

function TAGS.param(block, rest)
  local name, tail = rest:match("^(%S+) (.*)")
  local kind, note = split_type(tail)
  table.insert(block.params, { name = name, type = kind, note = note })
end

TAGS["return"] = function(block, rest)
  local kind, tail = split_type(rest)
  local name, note = tail:match("^(%S*) ?(.*)")
  table.insert(block.returns, { name = name, type = kind, note = note })
end

-- ---- The line of code that follows a block ----

local function function_type(block, is_method)
  local params, returns = { is_method and "self" or nil }, {}
  for _, param in ipairs(block.params) do
    params[#params + 1] = param.name .. ": " .. param.type
  end
  for i, result in ipairs(block.returns) do
    returns[i] = result.type
  end
  local results = #returns > 0 and ": " .. table.concat(returns, ", ") or ""
  return ("fun(%s)%s"):format(table.concat(params, ", "), results)
end

-- The name, if gk has such a field: the modules also hold what users cannot reach.
local function if_public(name)
  local value = { gk = gk }
  for key in name:gmatch("[^.]+") do
    value = type(value) == "table" and value[key] or nil
  end
  return value and name
end

---The topic that a line of code defines, if any.
---@param line string
---@param file { name: string, classes: table<string, string> } with the classes of its variables
---@return string?
local function defined_name(line, file)
  if line:find("^return function%(") then
    return if_public((file.name:gsub("/init$", ""):gsub("/", ".")))
  end
  local variable, key = line:gsub("^function ", ""):match("^([%w_]+)[.:](%a[%w_]*) ?[(=]")
  if variable and file.classes[variable] then
    return file.classes[variable] .. "." .. key
  end
  return variable and if_public(("gk.%s.%s"):format(file.name:match("/([^/]*)"), key))
end

-- A module's opening comment describes the layer or function that the module is named for.
local function describe_by_file(subject, file)
  local is_named_for = file.name:match("[^/]*$"):gsub("_", "") == subject.key:lower()
  if is_named_for and #subject.text == 0 then
    subject.text = { file.summary }
  end
end

local function read_code(line, block, file, number)
  local variable, name = line:match("^local ([%w_]+) ="), defined_name(line, file)
  if variable and block.class then
    describe_by_file(block.class, file)
    file.classes[variable] = block.class.name
  elseif name then
    local defined = member(name)
    take_text(block, defined)
    describe_by_file(defined, file)
    defined.type = block.type or defined.type
    if line:find("^function ") or line:find("^return function") then
      defined.type = function_type(block, line:find("^function [%w_]+:"))
      defined.params, defined.returns = block.params, block.returns
      defined.place = ("@%s.lua:%d"):format(file.name, number)
    end
  end
end

local function read_file(source)
  local file, block, number = { name = source.name, classes = {} }, new_block(), 0
  file.summary = source.text:match("^%-%- (.-)\n[^-]")
  file.summary = file.summary and file.summary:gsub("\n%-%- ", "\n")
  for line in source.text:gmatch("(.-)\n") do
    number = number + 1
    local tag, rest = line:match("^%-%-%-@(%a+) ?(.*)")
    if TAGS[tag] then
      TAGS[tag](block, rest)
    elseif line:find("^%-%-%-") then
      block.text[#block.text + 1] = not tag and line:sub(4) or nil
    else
      read_code(line, block, file, number)
      block = new_block()
    end
  end
end

-- The modules come last: where both describe a function, theirs is the fuller account.
for _, folder in ipairs({ "^meta/", "^gk/" }) do
  for _, source in ipairs(cli.sources()) do
    if source.name:find(folder) then
      read_file(source)
    end
  end
end

return topics
