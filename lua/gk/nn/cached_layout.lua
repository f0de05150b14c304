-- The fixed layouts that a layer makes for itself. Each is built once, so that a step does no work
-- on the host. Layers with the same sizes share it, and it lives while among one's latest.
local LATEST = 16 -- layouts that a layer keeps

local by_key = setmetatable({}, { __mode = "v" })
local by_layer = setmetatable({}, { __mode = "k" }) -- an array, with the latest first

---The layout that build(...) gives.
---@param layer gk.Module
---@param build fun(...: integer): gk.Layout
---@param ... integer
---@return gk.Layout
return function(layer, build, ...)
  local key = tostring(build) .. " " .. table.concat({ ... }, " ")
  local layout = by_key[key] or build(...)
  local latest = { layout }
  for _, other in ipairs(by_layer[layer] or {}) do
    if #latest < LATEST and not rawequal(other, layout) then
      latest[#latest + 1] = other
    end
  end
  by_key[key], by_layer[layer] = layout, latest
  return layout
end
