-- help(value): a page made from the annotations.
local cli = ...
local gk = require("gk")
local columns, lookup = cli.load("columns"), cli.load("lookup")

---@type table<string, gk.cli.Topic>
local topics = cli.load("annotations")

local WIDTH = 80

local INTRODUCTION = [[
help(gk.gmm)    a function or op: its signature, shapes, options and an example
help(gk)        what a module has; also gk.sparse, gk.layout, gk.nn, gk.optim, gk.dist
help(x)         the methods of a tensor, layout or layer; help(x.reshape) for one
help("Dtype")   a type, or anything above, by name

An expression is printed and kept in _. Locals last. Tab completes, Up recalls,
Ctrl-R searches, Ctrl-C stops a loop or drops the entry, and Ctrl-D leaves.]]

---A topic's members, then those that it inherits.
---@param topic gk.cli.Topic?
---@return gk.cli.Topic[]
local function members_of(topic)
  local members, seen = {}, {}
  while topic do
    for _, member in ipairs(topic.members) do
      members[#members + 1] = not seen[member.key] and member or nil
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
  for _, line in ipairs(topic.text) do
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
  local names = {}
  for i, member in ipairs(members_of(topic)) do
    names[i] = member.key
  end
  table.sort(names)
  return #names > 0 and { "Has:", "  " .. columns(names):gsub("\n", "\n  ") } or {}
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
  if select("#", ...) == 0 then
    print(INTRODUCTION)
  elseif topic then
    print(page(topic))
  else
    local what = type(value) == "string" and ("%q"):format(value) or "this " .. type(value)
    print(("There is no help for %s. help(gk) lists what gk has."):format(what))
  end
end
