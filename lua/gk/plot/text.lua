-- A plot as text. One line is drawn in braille characters, which have 2 by 4 dots each. Several
-- lines get a symbol each instead, since the text has no colours and so can go into any log.
local _, internal = ...
local scale = internal.load("plot/scale")
local units = internal.load("units")

local SYMBOLS = "*o+x#@%&=~"
local BRAILLE = 0x2800
-- The bit of each dot, at 2 * row + column, with the rows counted upwards.
local DOTS = { [0] = 0x40, 0x80, 0x04, 0x20, 0x02, 0x10, 0x01, 0x08 }
local FRAME = { side = "│", y_tick = "┤", corner = "└", base = "─", x_tick = "┬" }
local ASCII_FRAME = { side = "|", y_tick = "+", corner = "+", base = "-", x_tick = "+" }

local function nearest(value)
  return math.floor(value + 0.5)
end

local function symbol_of(number)
  local position = (number - 1) % #SYMBOLS + 1
  return SYMBOLS:sub(position, position)
end

---Calls mark(x, y) for each dot of a line, on a grid whose dots count from 0.
local function trace(figure, line, across, down, mark)
  for _, stretch in ipairs(scale.stretches(figure, line, across)) do
    for i, to in ipairs(stretch) do
      local from = stretch[i - 1] or to
      local x, y = nearest(from.x * (across - 1)), nearest(from.y * (down - 1))
      local dx, dy = nearest(to.x * (across - 1)) - x, nearest(to.y * (down - 1)) - y
      local steps = math.max(math.abs(dx), math.abs(dy), 1)
      for step = 0, steps do
        mark(x + nearest(dx * step / steps), y + nearest(dy * step / steps))
      end
    end
  end
end

---@return string[] rows from the bottom up, counting from 0
local function canvas(figure, columns, rows, in_braille)
  local cells, lines = {}, {}
  for number, line in ipairs(figure.lines) do
    if in_braille then
      trace(figure, line, 2 * columns, 4 * rows, function(x, y)
        local cell = y // 4 * columns + x // 2
        cells[cell] = (cells[cell] or BRAILLE) | DOTS[2 * (y % 4) + x % 2]
      end)
    else
      trace(figure, line, columns, rows, function(x, y)
        cells[y * columns + x] = symbol_of(number):byte()
      end)
    end
  end
  for row = 0, rows - 1 do
    local characters = {}
    for column = 1, columns do
      characters[column] = utf8.char(cells[row * columns + column - 1] or 32)
    end
    lines[row] = table.concat(characters)
  end
  return lines
end

---The character in which a tick's value would be drawn, counting from 0.
local function cell_of(tick, cells, dots)
  return nearest(tick.at * (cells * dots - 1)) // dots
end

---The base line, and below it the numbers that have room. The canvas starts after `margin` + 1.
local function x_axis(figure, frame, margin, columns, dots)
  local base, numbers = {}, ""
  for column = 1, columns do
    base[column] = frame.base
  end
  for _, tick in ipairs(scale.ticks(figure.x, math.max(columns // 10, 2))) do
    local column = cell_of(tick, columns, dots)
    local indent = margin + 1 + math.min(column - #tick.text // 2, columns - #tick.text)
    if numbers == "" or indent > #numbers then
      base[column + 1] = frame.x_tick
      numbers = numbers .. (" "):rep(indent - #numbers) .. tick.text
    end
  end
  return (" "):rep(margin) .. frame.corner .. table.concat(base), numbers
end

---As many entries on each line as fit.
local function legend(figure, in_braille, width)
  local lines = {}
  for number, line in ipairs(figure.lines) do
    local entry = (in_braille and "⠒" or symbol_of(number)) .. " " .. line.label
    local longer = lines[1] and lines[#lines] .. "   " .. entry
    if longer and utf8.len(longer) <= width then
      lines[#lines] = longer
    elseif line.label ~= "" then
      lines[#lines + 1] = entry
    end
  end
  return lines
end

---@param figure gk.Figure
---@param width integer of the whole text, in characters
---@param rows integer of the canvas
---@param ascii boolean
---@return string
return function(figure, width, rows, ascii)
  local frame, in_braille = ascii and ASCII_FRAME or FRAME, not ascii and #figure.lines == 1
  local labels, margin = {}, 0
  for _, tick in ipairs(scale.ticks(figure.y, math.max(rows // 3, 2))) do
    labels[cell_of(tick, rows, in_braille and 4 or 1)] = tick.text
    margin = math.max(margin, #tick.text + 1)
  end
  local columns, lines = width - margin - 1, {}
  local function add(text, indent)
    if text ~= "" then
      lines[#lines + 1] = units.clipped((" "):rep(indent) .. text, width)
    end
  end
  local function add_centred(text)
    add(text, math.max(margin + 1 + (columns - utf8.len(text)) // 2, 0))
  end

  add_centred(figure.title)
  add(figure.y_label, 0)
  local drawn = canvas(figure, columns, rows, in_braille)
  for row = rows - 1, 0, -1 do
    local label = labels[row] and labels[row] .. " " or ""
    local edge = labels[row] and frame.y_tick or frame.side
    add(label .. edge .. (drawn[row]:match("^.*[^ ]") or ""), margin - #label)
  end
  local base, numbers = x_axis(figure, frame, margin, columns, in_braille and 2 or 1)
  add(base, 0)
  add(numbers, 0)
  add_centred(figure.x_label)
  for _, text in ipairs(legend(figure, in_braille, columns)) do
    add(text, margin + 1)
  end
  add(figure.note, 0)
  return table.concat(lines, "\n")
end
