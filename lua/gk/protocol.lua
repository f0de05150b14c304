-- What ops and layers have in common. They differ in that a layer's functions are methods.
local _, internal = ...
local check = internal.load("check")

local protocol = {}

---How many arguments a built-in layer's forward takes after self: by class until that function
---is defined, and then by the function.
---A user's own layer has no entry, and takes any number.
---@type table<table|function, integer>
protocol.inputs = {}

---The built-in classes whose forward stores no tensor, each with that function; true until it is
---defined.
---@type table<table, function|true>
protocol.built_in = {}

---The script's own function, by the one that gk has put around it as a forward.
---@type table<function, function>
protocol.bodies = setmetatable({}, { __mode = "k" })

---The backward of a class that defines none.
---@type function?
protocol.no_backward = nil

---@type gk.Reader
protocol.reader = check.reader("an op or a layer", function(value)
  return type(value) == "table"
    and rawget(value, "__index") == nil -- a class is not yet a layer
    and type(value.forward) == "function"
    and type(value.backward) == "function"
end)

---@param stage gk.Op|gk.Module
---@return boolean
function protocol.is_layer(stage)
  return stage.parameters ~= nil
end

local function caller(name)
  return function(stage, ...)
    if protocol.is_layer(stage) then
      return stage[name](stage, ...)
    end
    return stage[name](...)
  end
end

protocol.forward = caller("forward")
protocol.backward = caller("backward")

return protocol
