-- The reader of a pattern's `block`, so that a wrong one is reported under the pattern's name.
local _, internal = ...

return internal.load("check").number_reader("a power of two from 1 to 128", function(value)
  local size = math.tointeger(value)
  return size ~= nil and size >= 1 and size <= 128 and size & (size - 1) == 0
end)
