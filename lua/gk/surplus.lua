-- Makes gk's Lua functions refuse arguments past their last, as the bindings do.
local _, internal = ...
local check = internal.load("check")

local surplus = {}

local latest = internal.latest_forward

---@type table<function, function> for each result of surplus.refuse, the function inside it
local lenient = setmetatable({}, { __mode = "k" })

---A function that takes `...`, is a user's own or is written in C comes back as it is.
---@generic F: function
---@param who string
---@param fn F
---@param like function? the function whose parameters count, if fn only passes them on
---@return F
function surplus.refuse(who, fn, like)
  local count = internal.parameter_count(like or fn)
  if not count then
    return fn
  end
  local function strict(...)
    if select("#", ...) > count then
      local extra = internal.first_surplus(count, ...)
      if extra ~= nil then
        check.fail(who, "too many arguments, got %s after the last", check.describe(extra))
      end
    end
    return fn(...)
  end
  lenient[strict] = fn
  return strict
end

---Applies surplus.refuse to each function in a table, and returns the table.
---@generic T: table
---@param prefix string for messages
---@param functions T
---@return T
function surplus.refuse_in(prefix, functions)
  for name, value in pairs(functions) do
    functions[name] = surplus.refuse(prefix .. name, value)
  end
  return functions
end

---The same function, for a caller that offers it more arguments than it may want.
---@param fn function
---@return function
function surplus.allow(fn)
  return lenient[fn] or fn
end

---Passes on the results of a forward, and notes that its ctx is no surplus in f(op.forward(x)).
---@param ... any
---@return any ...
function surplus.note_forward(...)
  latest[1], latest[2] = ...
  return ...
end

return surplus
