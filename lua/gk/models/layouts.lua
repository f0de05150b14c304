-- The layouts that a model's layers attend on: causal or a window, inside the caller's if there is
-- one. A repeated step builds none: the plain ones are kept here, and a layout keeps its
-- intersections.
local gk, internal = ...
local check = internal.load("check")

local layouts = {}

local LATEST = 16 -- plain layouts that a model keeps
local BLOCK = 128

local by_key = setmetatable({}, { __mode = "v" })
local by_model = setmetatable({}, { __mode = "k" }) -- an array, with the latest first

---The layouts that are only causal or a window, with nothing of a caller's.
---@type table<gk.Layout, true>
layouts.is_plain = setmetatable({}, { __mode = "k" })

local function plain(model, length, window, block)
  window = window and window < length and window
  local key, shape = ("%d %s %d"):format(length, window, block), { rows = length, block = block }
  if window then
    shape.left, shape.right = window - 1, 0
  end
  local layout = by_key[key] or (window and gk.layout.window or gk.layout.causal)(shape)
  local latest = { layout }
  for _, other in ipairs(by_model[model] or {}) do
    latest[#latest + 1] = #latest < LATEST and not rawequal(other, layout) and other or nil
  end
  by_key[key], by_model[model], layouts.is_plain[layout] = layout, latest, true
  return layout
end

---@param model gk.Model
---@param length integer
---@param given gk.Layout? length by length
---@return gk.Layout[] layouts one for each block
function layouts.of_blocks(model, length, given)
  local by_window, list = {}, {}
  for i = 1, #model.blocks do
    local window = model.windows[i] or false
    if not by_window[window] then
      local size = window and check.count(model.name, ("windows[%d]"):format(i), window)
      local own = plain(model, length, size, given and given:block() or BLOCK)
      by_window[window] = given and internal.layout_within(given, own) or own
    end
    list[i] = by_window[window]
  end
  return list
end

return layouts
