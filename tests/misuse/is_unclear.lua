-- Whether an error is one of Lua's own, which means that gk used a value without checking it.
local PARTS = {
  "attempt to ",
  "bad argument",
  "stack overflow",
  "too many results",
  "no integer representation",
  "not enough memory",
  "block too big",
  "'for' ",
  "invalid value",
  "index is nil",
  "index is NaN",
  "assertion failed",
  "malformed pattern",
  "invalid capture",
  "invalid conversion",
  "invalid order function",
  "continuation byte",
  "in date table",
  "field '",
  "cannot be represented",
}

return function(message)
  for _, part in ipairs(PARTS) do
    if type(message) ~= "string" or message:find(part, 1, true) then
      return true
    end
  end
  return false
end
