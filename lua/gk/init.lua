-- Adds the parts of gk that are written in Lua. Each is compiled when it is first asked for, which
-- keeps start-up short.
local gk, internal = ...

---Gives a module fields that are loaded when they are first asked for, or listed by `pairs`.
---@param module table
---@param parts table<string, string> a field, and the file under lua/gk that returns it
---@return table module
function internal.lazy(module, parts)
  local function load_part(_, key)
    if parts[key] then
      module[key] = internal.load(parts[key])
    end
    return rawget(module, key)
  end
  local function list_all()
    for key in pairs(parts) do
      local _ = module[key]
    end
    return next, module, nil
  end
  return setmetatable(module, { __index = load_part, __pairs = list_all })
end

internal.lazy(gk, {
  capture = "capture",
  dist = "dist",
  gradcheck = "gradcheck",
  json = "json",
  layout = "layout/init",
  models = "models/init",
  nn = "nn/init",
  op = "op",
  optim = "optim",
  plot = "plot/init",
  profile = "profile",
  progress = "progress",
  rotary_frequencies = "rotary/frequencies",
  time = "time",
})
