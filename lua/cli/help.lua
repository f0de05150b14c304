-- help(value): a page made from the annotations.
local cli = ...
local gk = require("gk")
local lookup = cli.load("lookup")

---@type table<string, gk.cli.Topic>
local topics = cli.load("annotations")

local WIDTH, LIST_WIDTH = 80, 100

local MIRRORS = { ["gk.Tensor"] = "gk", ["gk.Sparse"] = "gk.sparse", ["gk.sparse"] = "gk" }

local ON_THE_REPL = { help = true, exit = true, quit = true } -- topics of the introduction

local INTRODUCTION = [[
help(gk.gmm)    a function or op: its signature, shapes, options and an example
help(gk)        a line on each name; also gk.sparse, gk.layout, gk.nn, gk.optim, gk.dist
help(x)         the methods of a tensor, layout or layer; help(x.reshape) for one
help("Dtype")   a type, or anything above, by name

An expression is printed and kept in _. Locals last. Tab completes, Up recalls,
Ctrl-R searches, Ctrl-C stops a loop or drops the entry, and exit leaves, as
Ctrl-D does. Inside a string, Tab completes the name of a file.]]

---A topic's public members, then those that it inherits.
---@param topic gk.cli.Topic?
---@return gk.cli.Topic[]
local function members_of(topic)
  local members, seen = {}, {}
  while topic do
    for _, member in ipairs(topic.members) do
      local is_hidden = seen[member.key] or member.key:find("^_")
      members[#members + 1] = not is_hidden and member or nil
      seen[member.key] = true
    end
    topic = topics[topic.parent or topic.type]
  end
  return members
end

-- The layers' classes are gk.Linear and so on, but are reached through gk.nn.
local function is_layer(topic)
  return topic.name == "gk." .. topic.key and gk.nn[topic.key] ~= nil
end

---The function types by which a topic can be called.
---@param topic gk.cli.Topic?
---@return string[]
local function call_types(topic)
  if not topic then
    return {}
  elseif is_layer(topic) then
    return { (topics[topic.name .. ".init"].type:gsub("^fun%(self,? ?", "fun(")) }
  elseif #topic.overloads > 0 then
    return topic.overloads
  end
  return (topic.type or ""):find("^fun%(") and { topic.type } or call_types(topics[topic.type])
end

---On one line if that fits, else with a parameter on each.
---@param name string
---@param call_type string
---@return string
local function signature(name, call_type)
  local brackets, results = call_type:match("^fun(%b())(.*)")
  local params, selves = brackets:sub(2, -2):gsub("^self[^,]*,? ?", "")
  name = selves > 0 and name:gsub("%.([^.]*)$", ":%1") or name
  if #name + #params + #results + 2 > WIDTH then
    local function protect(part)
      return (part:gsub(" ", "\0"))
    end
    params = params:gsub("%b()", protect):gsub("%b{}", protect):gsub("%b<>", protect)
    params = "\n  " .. params:gsub(", ", ",\n  "):gsub("\0", " ") .. "\n"
  end
  return ("%s(%s)%s"):format(name, params, results)
end

---A topic's own text or else that of the function which it mirrors: a sparse tensor's method is an
---op of gk.sparse, and that does what gk's does.
---@param topic gk.cli.Topic
---@return string[]
local function text_of(topic)
  local owner = topic.owner and topic.owner.name or ""
  local model = topics[topic.type and topic.type:match("^[%w_.]+")]
  if #topic.text > 0 then
    return topic.text
  elseif model and model.key == topic.key and model ~= topic then -- a layer in gk.nn
    return model.text
  end
  local parent = MIRRORS[owner] or topic.owner and topic.owner.parent
  local mirrored = parent and topics[parent .. "." .. topic.key]
  return mirrored and text_of(mirrored) or {}
end

---The first sentence of a topic's text, cut to a width.
---@param topic gk.cli.Topic
---@param width integer
---@return string
local function summary(topic, width)
  local text = table.concat(text_of(topic), " "):gsub("%s+", " "):gsub(" ?```.*", "") .. " "
  text = text:match("^(.-[^.])%. ") or text:sub(1, -2)
  text = text:gsub("^%u%l*%f[%A]", string.lower) -- a word, but not a name such as GroupNorm
  if #text <= width then
    return text
  end
  return text:sub(1, width + 2):match("^(.*); ")
    or text:sub(1, width - 3):gsub(",? %S*$", "") .. "..."
end

-- ---- The sections of a page. Each gives its lines. ----

local function heading(topic)
  local is_in_nn = is_layer(topic) or topic.owner and is_layer(topic.owner)
  local name, lines = is_in_nn and topic.name:gsub("^gk", "gk.nn") or topic.name, {}
  for i, call_type in ipairs(call_types(topic)) do
    lines[i] = signature(name, call_type)
  end
  local kind = topic.type ~= "table" and topic.type
  return #lines > 0 and lines or { kind and name .. ": " .. kind or name }
end

local function description(topic)
  local lines, indent = {}, ""
  for _, line in ipairs(text_of(topic)) do
    if line:find("^```") then
      indent = indent == "" and "  " or ""
      lines[#lines + 1] = indent ~= "" and "\nExample:" or nil
    else
      lines[#lines + 1] = indent .. line
    end
  end
  return lines
end

local function notes(topic)
  local lines = {}
  for _, variables in ipairs({ topic.params, topic.returns }) do
    for _, variable in ipairs(variables) do
      lines[#lines + 1] = variable.note ~= "" and variable.name .. ": " .. variable.note or nil
    end
  end
  return lines
end

local function field_line(field)
  local note = field.text[1] and "  -- " .. field.text[1] or ""
  return ("  %s%s: %s%s"):format(field.key, field.optional and "?" or "", field.type, note)
end

local function field_lines(topic)
  local lines = {}
  for _, field in ipairs(members_of(topic)) do
    lines[#lines + 1] = field_line(field)
  end
  return lines
end

-- Adds the option tables and the aliases that a type mentions, and those that they mention.
local function explain(text, lines, seen)
  for name in text:gmatch("gk%.[%w_]+") do
    local mentioned = not seen[name] and topics[name]
    seen[name] = true
    if mentioned and name:find("Options$") then
      local fields = table.concat(field_lines(mentioned), "\n")
      lines[#lines + 1] = name .. "\n" .. fields
      explain(fields, lines, seen)
    elseif mentioned and mentioned.type and not mentioned.owner then
      lines[#lines + 1] = field_line(mentioned):gsub("^  ", "gk.")
    end
  end
  return lines
end

local function types(topic)
  return explain(table.concat(call_types(topic), " "), {}, {})
end

local function contents(topic)
  if topic.name:find("Options$") then
    return field_lines(topic)
  end
  local members, width = members_of(topic), 0
  table.sort(members, function(a, b)
    return a.key < b.key
  end)
  for _, member in ipairs(members) do
    width = math.max(width, #member.key + 2)
  end
  local lines = { members[1] and "Has:" }
  for _, member in ipairs(members) do
    local line = summary(member, LIST_WIDTH - 2 - width)
    local padding = line == "" and "" or (" "):rep(width - #member.key)
    lines[#lines + 1] = "  " .. member.key .. padding .. line
  end
  return lines
end

---@param topic gk.cli.Topic
---@return string
local function page(topic)
  local sections = {}
  for _, section in ipairs({ heading, description, notes, types, contents }) do
    local lines = section(topic)
    sections[#sections + 1] = #lines > 0 and table.concat(lines, "\n") or nil
  end
  return table.concat(sections, "\n\n")
end

---@param ... any a value or a name, or nothing
return function(...)
  local value = ...
  local topic = value ~= nil and lookup(value)
  if select("#", ...) == 0 or ON_THE_REPL[value] or rawequal(value, rawget(_ENV, "help")) then
    print(INTRODUCTION)
  elseif topic then
    print(page(topic))
  else
    local what = type(value) == "string" and ("%q"):format(value) or "this " .. type(value)
    print(("There is no help for %s. help(gk) lists what gk has."):format(what))
    local path = type(value) == "string" and value:gsub("^gk%.", "")
    local advice = path and cli.load("suggest").for_path("gk." .. path)
    if advice then
      print(advice)
    end
  end
end
