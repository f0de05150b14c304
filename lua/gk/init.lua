-- Adds the parts of gk that are written in Lua. Each is compiled when it is first asked for, which
-- keeps start-up short.
local gk, internal = ...

---@type table<string, string> a field of gk, and the file under lua/gk that returns it
local PARTS = {
  capture = "capture",
  dist = "dist",
  gradcheck = "gradcheck",
  layout = "layout/init",
  nn = "nn/init",
  op = "op",
  optim = "optim",
  time = "time",
}

setmetatable(gk, {
  __index = function(_, key)
    if PARTS[key] then
      gk[key] = internal.load(PARTS[key])
    end
    return rawget(gk, key)
  end,
})
