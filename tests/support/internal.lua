-- The table of functions that gk keeps for its own Lua files. It needs only gk, not busted.
local load_part = getmetatable(require("gk")).__index

for i = 1, debug.getinfo(load_part, "u").nups do
  local name, value = debug.getupvalue(load_part, i)
  if name == "internal" then
    return value
  end
end
error("gk's loader has no upvalue named internal")
