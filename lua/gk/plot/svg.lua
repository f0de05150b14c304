-- A plot as an SVG document, with no script, style sheet or link in it.
local _, internal = ...
local scale = internal.load("plot/scale")
local units = internal.load("units")

-- Okabe and Ito's colours, which colour-blind readers can tell apart. Further lines get dashes.
local COLOURS = { "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000" }
local DASHES = { "none", "7 3", "2 3" }
local INK, GRID = "#1f2937", "#e5e7eb"

-- In pixels. A character's width is an estimate, since the viewer chooses the font.
local CHARACTER, LINE, PADDING, KEY = 7.2, 18, 8, 30
local MOST_MARKED = 30 -- a line of no more points has a dot on each

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }

local function escaped(text)
  return (text:gsub("[&<>]", ENTITIES))
end

---A number with a point, whatever the locale.
local function pixels(value)
  return (("%.1f"):format(value):gsub("[^-%d]+", "."))
end

---@class gk.PlotSheet
---@field parts string[] the elements so far
---@field width integer
---@field left number the sides of the frame
---@field right number
---@field top number
---@field bottom number

local function add(sheet, form, ...)
  local values = { ... }
  for i, value in ipairs(values) do
    values[i] = type(value) == "number" and pixels(value) or value
  end
  sheet.parts[#sheet.parts + 1] = form:format(table.unpack(values))
end

---Text that is cut to `room` pixels.
local function add_text(sheet, text, x, y, room, attributes)
  if text ~= "" then
    local shown = escaped(units.clipped(text, math.max(math.floor(room / CHARACTER), 4)))
    add(sheet, '<text x="%s" y="%s" %s>%s</text>', x, y, attributes, shown)
  end
end

-- The data stay a little inside the frame, so that it hides none of them.
local function x_of(sheet, at)
  return sheet.left + PADDING + at * (sheet.right - sheet.left - 2 * PADDING)
end

local function y_of(sheet, at)
  return sheet.bottom - PADDING - at * (sheet.bottom - sheet.top - 2 * PADDING)
end

local function add_axes(sheet, figure, y_ticks)
  local width, rule = sheet.right - sheet.left, '<path d="M%s %s%s%s" stroke="%s"/>'
  for _, tick in ipairs(y_ticks) do
    local y = y_of(sheet, tick.at)
    add(sheet, rule, sheet.left, y, "H", sheet.right, GRID)
    add_text(sheet, tick.text, sheet.left - 6, y + 4, sheet.width, 'text-anchor="end"')
  end
  local free_from = -math.huge
  for _, tick in ipairs(scale.ticks(figure.x, math.max(math.floor(width / 70), 2))) do
    local x, half = x_of(sheet, tick.at), #tick.text * CHARACTER / 2
    local middle = math.min(x, sheet.width - half)
    add(sheet, rule, x, sheet.top, "V", sheet.bottom, GRID)
    if middle - half >= free_from then
      add_text(sheet, tick.text, middle, sheet.bottom + LINE, sheet.width, 'text-anchor="middle"')
      free_from = middle + half + CHARACTER
    end
  end
  local frame = '<rect x="%s" y="%s" width="%s" height="%s" fill="none" stroke="%s"/>'
  add(sheet, frame, sheet.left, sheet.top, width, sheet.bottom - sheet.top, INK)
end

local function add_labels(sheet, figure)
  local middle, width = (sheet.left + sheet.right) / 2, sheet.right - sheet.left
  local centred = 'text-anchor="middle"'
  add_text(sheet, figure.title, middle, 24, width * 0.8, centred .. ' font-size="15"')
  add_text(sheet, figure.x_label, middle, sheet.bottom + 2 * LINE + 2, width, centred)
  local turned, height = centred .. ' transform="rotate(-90)"', sheet.bottom - sheet.top
  add_text(sheet, figure.y_label, -(sheet.top + height / 2), LINE, height, turned)
end

---@return string colour
---@return string attributes of a path
local function pen(number)
  local colour = COLOURS[(number - 1) % #COLOURS + 1]
  local dashes = DASHES[math.floor((number - 1) / #COLOURS) % #DASHES + 1]
  local form = 'fill="none" stroke="%s" stroke-width="1.5" stroke-dasharray="%s" %s'
  return colour, form:format(colour, dashes, 'stroke-linejoin="round"')
end

local function add_line(sheet, figure, number)
  local line, colour, attributes = figure.lines[number], pen(number)
  for _, stretch in ipairs(scale.stretches(figure, line, math.floor(sheet.right - sheet.left))) do
    local points = {}
    for i, point in ipairs(stretch) do
      local x, y = x_of(sheet, point.x), y_of(sheet, point.y)
      points[i] = pixels(x) .. "," .. pixels(y)
      if #line.y <= MOST_MARKED or #stretch == 1 then
        add(sheet, '<circle cx="%s" cy="%s" r="3" fill="%s"/>', x, y, colour)
      end
    end
    if #points > 1 then
      add(sheet, '<polyline points="%s" %s/>', table.concat(points, " "), attributes)
    end
  end
end

---To the right of the frame, where it covers no line.
local function add_legend(sheet, figure)
  local x, fitting = sheet.right + 12, math.max(math.floor((sheet.bottom - sheet.top) / LINE), 1)
  for number = 1, math.min(#figure.lines, fitting) do
    local y, label = sheet.top + (number - 0.5) * LINE, figure.lines[number].label
    if number == fitting and #figure.lines > fitting then
      label = ("and %d more"):format(#figure.lines - number + 1)
    else
      add(sheet, '<path d="M%s %sh%s" %s/>', x, y, KEY - 8, (select(2, pen(number))))
    end
    add_text(sheet, label, x + KEY, y + 4, sheet.width - x - KEY, 'text-anchor="start"')
  end
end

local function longest(items, key)
  local length = 0
  for _, item in ipairs(items) do
    length = math.max(length, utf8.len(item[key]))
  end
  return length * CHARACTER
end

---@param figure gk.Figure
---@param width integer
---@param height integer
---@return string
return function(figure, width, height)
  local function room_for(text)
    return text == "" and 0 or LINE + 2
  end
  local top = 16 + room_for(figure.title)
  local bottom = height - LINE - 12 - room_for(figure.x_label) - room_for(figure.note)
  local y_ticks = scale.ticks(figure.y, math.max(math.floor((bottom - top) / 40), 2))
  local legend = longest(figure.lines, "label")
  ---@type gk.PlotSheet
  local sheet = {
    parts = {},
    width = width,
    top = top,
    bottom = bottom,
    left = math.min(16 + longest(y_ticks, "text") + room_for(figure.y_label), width / 2),
    right = width - 16 - (legend > 0 and math.min(legend + KEY, width / 3) or 0),
  }
  local head = '<svg xmlns="http://www.w3.org/2000/svg" width="%s" height="%s" viewBox="0 0 %s %s"'
  local font = ' font-family="sans-serif" font-size="12" fill="%s">'
  add(sheet, head .. font, width, height, width, height, INK)
  add(sheet, "<title>%s</title>", escaped(figure.title ~= "" and figure.title or "plot"))
  add(sheet, '<rect width="%s" height="%s" fill="white"/>', width, height)
  add_axes(sheet, figure, y_ticks)
  add_labels(sheet, figure)
  for number in ipairs(figure.lines) do
    add_line(sheet, figure, number)
  end
  if legend > 0 then
    add_legend(sheet, figure)
  end
  add_text(sheet, figure.note, sheet.left, height - 10, width - sheet.left, 'font-style="italic"')
  return table.concat(sheet.parts, "\n") .. "\n</svg>\n"
end
