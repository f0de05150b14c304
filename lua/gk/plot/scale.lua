-- From a plot's data to places on its axes: ranges, ticks, and the points that draw a long line.
local scale = {}

local LARGEST = 1.7976931348623157e308

---The ends are in the axis's own terms: on a logarithmic one they are powers of ten.
---@class gk.PlotAxis
---@field low number
---@field high number
---@field is_log boolean
---@field is_whole boolean whether every value is a whole number

---@class gk.PlotTick
---@field at number from 0 to 1 along the axis
---@field text string

-- ---- Ranges ----

local function can_draw(value, is_log)
  return value < math.huge and value > (is_log and 0 or -math.huge)
end

---Values that differ only by rounding are taken as one, and put in the middle of a wider range.
---@return gk.PlotAxis
local function axis_of(low, high, is_log, is_whole)
  if low > high then -- there are no points
    low, high = is_log and 1 or 0, is_log and 10 or 1
  end
  if is_log then
    low, high = math.log(low, 10), math.log(high, 10)
  end
  local size = math.max(math.abs(low), math.abs(high))
  if high - low <= math.max(1e-12 * size, is_log and 1e-12 or 1e-300) then
    local margin = (is_log or size < 1e-290) and 1 or math.max(size / 10, is_whole and 1 or 0)
    low, high = math.max(low - margin, -LARGEST), math.min(high + margin, LARGEST)
  end
  return { low = low, high = high, is_log = is_log, is_whole = is_whole }
end

---Gives a figure its axes, and its note.
---@param figure gk.Figure
function scale.fit(figure)
  local log_x, log_y = figure.log_x, figure.log_y
  local left, right, bottom, top = math.huge, -math.huge, math.huge, -math.huge
  local whole_x, whole_y, points, left_out = true, true, 0, 0
  for _, line in ipairs(figure.lines) do
    points = points + #line.y
    for i, y in ipairs(line.y) do
      local x = line.x[i]
      if can_draw(x, log_x) and can_draw(y, log_y) then
        left, right = x < left and x or left, x > right and x or right
        bottom, top = y < bottom and y or bottom, y > top and y or top
        whole_x, whole_y = whole_x and x % 1 == 0, whole_y and y % 1 == 0
      else
        left_out = left_out + 1
      end
    end
  end
  figure.x, figure.y = axis_of(left, right, log_x, whole_x), axis_of(bottom, top, log_y, whole_y)
  local why = (log_x or log_y) and "NaN, infinite, or not above 0" or "NaN or infinite"
  figure.note = points == 0 and "no data"
    or left_out > 0 and ("%d of %d points not shown: %s"):format(left_out, points, why)
    or ""
end

---Where a value lies along an axis, from 0 to 1. Halving keeps the widest range from overflowing.
---@param axis gk.PlotAxis
---@param value number
---@return number
local function place(axis, value)
  value = axis.is_log and math.log(value, 10) or value
  return (value / 2 - axis.low / 2) / (axis.high / 2 - axis.low / 2)
end

-- ---- Ticks ----

---The multiples of 1, 2 or 5 times a power of ten that lie in a range: as many as possible up to
---`most`, but at least two.
---@return number[]
local function round_numbers(low, high, most, least_step)
  local power = math.floor(math.log(high / most - low / most, 10))
  local chosen = { low, high }
  for _, factor in ipairs({ 0.2, 0.5, 1, 2, 5, 10, 20 }) do
    local step, values = math.max(factor * 10.0 ^ power, least_step), {}
    if step < math.huge then
      for multiple = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) do
        values[#values + 1] = multiple * step
      end
    end
    chosen = #values >= 2 and values or chosen
    if #values <= most then
      break
    end
  end
  return chosen
end

---Powers of ten, with 2 and 5 between them where there is room. A narrow range has too few.
---@return number[]
local function log_numbers(axis, most)
  if axis.high - axis.low < 1 then
    local low, high = math.max(10.0 ^ axis.low, 1e-300), math.min(10.0 ^ axis.high, LARGEST)
    return low < high and round_numbers(low, high, most, axis.is_whole and 1 or 0) or {}
  end
  local values = {}
  local stride = math.ceil((axis.high - axis.low + 0.5) / most)
  local is_short = axis.high - axis.low < math.max(2, most / 3)
  for power = math.floor(axis.low), math.ceil(axis.high) do
    for _, factor in ipairs(is_short and { 1, 2, 5 } or { power % stride == 0 and 1 or nil }) do
      values[#values + 1] = factor * 10.0 ^ power
    end
  end
  return values
end

---The fewest digits that give each value to within a hundredth of the way to its neighbour.
---@param values number[]
---@return string[]
local function texts_of(values)
  local texts = {}
  for i, value in ipairs(values) do
    local gap = math.abs(value / 100 - (values[i - 1] or values[i + 1] or 0) / 100)
    for digits = 6, 17 do
      texts[i] = ("%." .. digits .. "g"):format(value)
      if math.abs(tonumber(texts[i]) - value) <= gap then
        break
      end
    end
    local is_plain = value % 1 == 0 and math.abs(value) < 1e7
    texts[i] = is_plain and ("%.0f"):format(value) or texts[i]:gsub("e%+?(%-?)0*", "e%1")
  end
  return texts
end

---About `most` round numbers along an axis, in rising order.
---@param axis gk.PlotAxis
---@param most integer at least 2
---@return gk.PlotTick[]
function scale.ticks(axis, most)
  local candidates = axis.is_log and log_numbers(axis, most)
    or round_numbers(axis.low, axis.high, most, axis.is_whole and 1 or 0)
  local values, ticks = {}, {}
  for _, value in ipairs(candidates) do
    local is_inside = can_draw(value, axis.is_log) and math.abs(place(axis, value) - 0.5) < 0.501
    values[#values + 1] = is_inside and value or nil
  end
  for i, text in ipairs(texts_of(values)) do
    ticks[i] = { at = math.min(math.max(place(axis, values[i]), 0), 1), text = text }
  end
  return ticks
end

-- ---- Lines ----

---@class gk.PlotPoint
---@field x number from 0 to 1
---@field y number from 0 to 1

---For each column, the positions in the line of its first, last, lowest and highest points. The
---first and the last may be points that cannot be drawn.
---@return table<integer, { first: integer, last: integer, low: integer?, high: integer? }>
local function extremes_by_column(figure, line, columns)
  local xs, ys, found = line.x, line.y, {}
  for i, x in ipairs(xs) do
    local at = can_draw(x, figure.log_x) and place(figure.x, x)
    if at and at >= 0 and at <= 1 then
      local column, y = math.floor(at * (columns - 1) + 0.5), ys[i]
      local e = found[column] or { first = i, last = i }
      found[column] = e
      e.first, e.last = x < xs[e.first] and i or e.first, x >= xs[e.last] and i or e.last
      if can_draw(y, figure.log_y) then
        e.low = e.low and ys[e.low] <= y and e.low or i
        e.high = e.high and ys[e.high] >= y and e.high or i
      end
    end
  end
  return found
end

---The unbroken stretches of a line, for a picture with so many columns. Of each column they keep
---the first, last, lowest and highest point, which draw the same pixels as all the points would
---(M4 aggregation). So no spike is lost, and a picture's size does not grow with the data.
---@param figure gk.Figure
---@param line gk.PlotLine
---@param columns integer
---@return gk.PlotPoint[][]
function scale.stretches(figure, line, columns)
  local found, stretches, stretch = extremes_by_column(figure, line, columns), {}, nil
  local function in_order(a, b)
    return line.x[a] < line.x[b] or line.x[a] == line.x[b] and a < b
  end
  for column = 0, columns - 1 do
    local e = found[column] or {}
    local kept = { e.first, e.last, e.low, e.high }
    table.sort(kept, in_order)
    for k, i in ipairs(kept) do
      if not can_draw(line.y[i], figure.log_y) then
        stretch = nil
      elseif i ~= kept[k - 1] then
        stretches[#stretches + 1] = not stretch and {} or nil
        stretch = stretches[#stretches]
        stretch[#stretch + 1] = { x = place(figure.x, line.x[i]), y = place(figure.y, line.y[i]) }
      end
    end
  end
  return stretches
end

return scale
