-- The layouts that a model's layers attend on: causal or a window, inside the caller's if there is
-- one. A repeated step builds none: the model keeps the plain ones, and a layout its intersections.
local gk, internal = ...
local cached = internal.load("nn/cached_layout")
local check = internal.load("check")

local layouts = {}

local BLOCK = 128

---The layouts that are only causal or a window, with nothing of a caller's.
---@type table<gk.Layout, true>
layouts.is_plain = setmetatable({}, { __mode = "k" })

local function plain(length, window, block)
  local shape = { rows = length, block = block }
  if window < length then
    shape.left, shape.right = window - 1, 0
  end
  local layout = (shape.left and gk.layout.window or gk.layout.causal)(shape)
  layouts.is_plain[layout] = true
  return layout
end

---@param model gk.Model
---@param length integer
---@param given gk.Layout? length by length
---@return gk.Layout[] layouts one for each block
function layouts.of_blocks(model, length, given)
  local by_window, list = {}, {}
  for i = 1, #model.blocks do
    local window = model.windows[i]
    window = window and check.count(model.name, ("windows[%d]"):format(i), window) or length
    if not by_window[window] then
      local own = cached(model, plain, length, window, given and given:block() or BLOCK)
      by_window[window] = given and internal.layout_within(given, own) or own
    end
    list[i] = by_window[window]
  end
  return list
end

return layouts
