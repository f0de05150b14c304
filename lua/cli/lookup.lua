-- Finds the topic of the annotations that describes a value, or that a string names.
local cli = ...
local gk = require("gk")

---@type table<string, gk.cli.Topic>
local topics = cli.load("annotations")

local PASSES = { "forward", "backward", "backward_into" }

---The tables and objects whose fields are annotated, each with its topic's name.
---@return [string, any][]
local function holders()
  local registry = debug.getregistry()
  local list = {
    { "gk", gk },
    { "gk.sparse", gk.sparse },
    { "gk.csv", gk.csv },
    { "gk.dist", gk.dist },
    { "gk.json", gk.json },
    { "gk.png", gk.png },
    { "gk.tokenizer", gk.tokenizer },
    { "gk.layout", gk.layout },
    { "gk.Tensor", gk.empty({ 0 }, { device = "cpu" }) },
    { "gk.Sparse", registry["gk.Sparse"].__index },
    { "gk.Layout", registry["gk.Layout"].__index },
    { "gk.Tokenizer", registry["gk.Tokenizer"].__index },
    { "gk.TextStream", registry["gk.TextStream"].__index },
  }
  for name, class in pairs(gk.nn) do
    list[#list + 1] = topics["gk." .. name] and { "gk." .. name, class }
  end
  return list
end

-- An op's forward and backward are described with the op.
local function is_or_belongs_to(value, field)
  for _, key in ipairs(type(field) == "table" and PASSES or {}) do
    if rawequal(value, rawget(field, key)) then
      return true
    end
  end
  return rawequal(value, field)
end

local function as_field(value)
  for _, holder in ipairs(holders()) do
    for _, member in ipairs(topics[holder[1]].members) do
      if is_or_belongs_to(value, holder[2][member.key]) then
        return member
      end
    end
  end
end

local function as_lua_function(value)
  local info = type(value) == "function" and debug.getinfo(value, "S")
  local place = info and info.source .. ":" .. info.linedefined
  for _, topic in pairs(place and topics or {}) do
    if topic.place == place then
      return topic
    end
  end
end

-- A class that is written in Lua is known by its methods.
local function as_class(value)
  for _, method in next, type(value) == "table" and value or {} do
    local topic = as_lua_function(method)
    if topic and topic.owner and topic.owner.key:find("^%u") then
      return topic.owner
    end
  end
end

local function as_instance(value)
  local class = debug.getmetatable(value)
  return class and (topics[rawget(class, "__name")] or as_class(class))
end

---@param value any not nil
---@return gk.cli.Topic?
return function(value)
  if type(value) == "string" then
    local name = value:gsub(":", "."):gsub("^gk%.", ""):gsub("^nn%.", "")
    return topics["gk." .. name] or topics[value] or topics["gk.Tensor." .. name]
  elseif rawequal(value, gk) then
    return topics.gk
  end
  return as_field(value) or as_lua_function(value) or as_class(value) or as_instance(value)
end
