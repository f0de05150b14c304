-- Pictures of layouts, as text and as SVG. Both cut each batch entry into square cells, as small as
-- the room allows, and shade a cell by the share of its elements that are present.
local gk, internal = ...

local check = internal.load("check")

local picture = {}

local any_layout = check.reader("a layout", function(value)
  return gk.type(value) == "layout"
end)

-- Only an empty cell has shade 0, and only a full one FULL.
local FULL = 4

---@class gk.Cells
---@field size integer the side of a cell, in elements: a power of two
---@field down integer
---@field across integer

---@param layout gk.Layout
---@param most_down number
---@param most_across number
---@return gk.Cells
local function fit_cells(layout, most_down, most_across)
  local _, rows, cols = table.unpack(layout:shape())
  local size = 1
  while math.ceil(rows / size) > most_down or math.ceil(cols / size) > most_across do
    size = 2 * size
  end
  return { size = size, down = math.ceil(rows / size), across = math.ceil(cols / size) }
end

---@param layout gk.Layout
---@param entry integer
---@param cells gk.Cells
---@return integer[][] shades by row and column
local function shades(layout, entry, cells)
  local _, rows, cols = table.unpack(layout:shape())
  local size, grid = cells.size, {}
  local counts = internal.coverage(layout, entry, size, cells.down * cells.across)
  for y = 1, cells.down do
    grid[y] = {}
    for x = 1, cells.across do
      local area = math.min(size, rows - (y - 1) * size) * math.min(size, cols - (x - 1) * size)
      local count = counts[(y - 1) * cells.across + x]
      grid[y][x] = count == area and FULL or math.ceil(count / area * (FULL - 1))
    end
  end
  return grid
end

---"layout [1, 48, 48] in blocks of 16: 6 blocks, density 51%"
---@param layout gk.Layout
---@return string
local function summary(layout)
  return ("layout %s in blocks of %d: %d block%s, density %.3g%%"):format(
    check.shape_text(layout:shape()),
    layout:block(),
    layout:count(),
    layout:count() == 1 and "" or "s",
    100 * layout:density()
  )
end

---The number of batch entries that have cells to draw.
---@return integer
local function entries_of(layout, cells)
  return cells.down * cells.across > 0 and layout:shape()[1] or 0
end

-- ---- Text. A character is about half as wide as it is high, so a cell takes two. ----

local GLYPHS = { [0] = "· ", "░░", "▒▒", "▓▓", "██" }
local ASCII_GLYPHS = { [0] = ". ", "--", "++", "**", "##" }
local GAP = "   "
local LINES_OF_TEXT = 4 -- the summary, the scale, and the prompts around them
local MOST_LINES = 32

local function text_options(options)
  local columns, lines = internal.terminal_size()
  return check.options("layout.picture", options, {
    width = { check.count, columns or 80 },
    height = {
      check.count,
      math.max(math.min((lines or math.huge) - LINES_OF_TEXT, MOST_LINES), 8),
    },
    ascii = { check.boolean, false },
  })
end

---@return string?
local function scale_note(cells, shown, entries)
  local notes = {}
  if cells.size > 1 and shown > 0 then
    notes[1] = ("a cell is %d x %d elements"):format(cells.size, cells.size)
  end
  if shown < entries then
    notes[#notes + 1] = ("the first %d of %d batch entries"):format(shown, entries)
  end
  return notes[1] and table.concat(notes, "; ")
end

---The summary, then as many batch entries as fit side by side.
---@param layout gk.Layout
---@param options? { width?: integer, height?: integer, ascii?: boolean }
---@return string
function picture.picture(layout, options, ...)
  check.arity("layout.picture", options, ...)
  any_layout("layout.picture", "self", layout)
  local o = text_options(options)
  local glyphs = o.ascii and ASCII_GLYPHS or GLYPHS
  local wanted = math.max(math.min(layout:shape()[1], 4), 1)
  local across = math.max(((o.width + #GAP) / wanted - #GAP) / 2, math.min(o.width / 2, 8), 1)
  local cells = fit_cells(layout, o.height, across)
  local entries = entries_of(layout, cells)
  local fitting = math.max(math.floor((o.width + #GAP) / (2 * cells.across + #GAP)), 1)
  local shown, lines = math.min(entries, fitting), { summary(layout) }
  for entry = 1, shown do
    for y, row in ipairs(shades(layout, entry, cells)) do
      local drawn = {}
      for x, shade in ipairs(row) do
        drawn[x] = glyphs[shade]
      end
      lines[y + 1] = (entry > 1 and lines[y + 1] .. GAP or "") .. table.concat(drawn)
    end
  end
  lines[#lines + 1] = scale_note(cells, shown, entries)
  return (table.concat(lines, "\n"):gsub(" \n", "\n"):gsub(" $", ""))
end

---@param layout gk.Layout
---@return string
function picture.__tostring(layout)
  return pcall(layout.block, layout) and picture.picture(layout) or "layout (freed)"
end

-- ---- SVG. Inside a panel, the unit is one cell. ----

local PAPER, GRID_LINE = "#f3f4f6", "#9ca3af"
local INKS = { "#bfd3f2", "#8aaee6", "#5585d6", "#1f56b5" }
local MARGIN, PANELS_ACROSS, LEAST_GRID_PIXELS = 4, 4, 6

local SVG_OPTIONS = {
  size = { check.count, 256 },
  cells = { check.count, 128 },
  entries = { check.count, 16 },
}

---The outlines of the runs of cells that have one shade.
---@return string
local function runs(grid, shade)
  local outlines = {}
  for y, row in ipairs(grid) do
    local length = 0
    for x = 1, #row + 1 do
      if row[x] ~= shade and length > 0 then
        outlines[#outlines + 1] = ("M%d %dh%dv1h-%dz"):format(x - 1 - length, y - 1, length, length)
      end
      length = row[x] == shade and length + 1 or 0
    end
  end
  return table.concat(outlines)
end

---The edges of the blocks, unless they would crowd the picture.
---@return string
local function block_edges(layout, cells, scale)
  local step, edges = layout:block() / cells.size, {}
  if step * scale < LEAST_GRID_PIXELS then
    return ""
  end
  for y = 0, cells.down, step do
    edges[#edges + 1] = ("M0 %gh%d"):format(y, cells.across)
  end
  for x = 0, cells.across, step do
    edges[#edges + 1] = ("M%g 0v%d"):format(x, cells.down)
  end
  local path = '<path stroke="%s" stroke-width="%g" d="%s"/>\n'
  return path:format(GRID_LINE, 1 / scale, table.concat(edges))
end

---@return string
local function panel(layout, entry, cells, scale)
  local grid = shades(layout, entry, cells)
  local parts =
    { ('<path fill="%s" d="M0 0h%dv%dH0z"/>\n'):format(PAPER, cells.across, cells.down) }
  for shade, ink in ipairs(INKS) do
    local outlines = runs(grid, shade)
    if outlines ~= "" then
      parts[#parts + 1] = ('<path fill="%s" d="%s"/>\n'):format(ink, outlines)
    end
  end
  return table.concat(parts) .. block_edges(layout, cells, scale)
end

---@param layout gk.Layout
---@param options? gk.SvgOptions
---@return string
function picture.svg(layout, options, ...)
  check.arity("layout.svg", options, ...)
  any_layout("layout.svg", "self", layout)
  local o = check.options("layout.svg", options, SVG_OPTIONS)
  local most = math.min(o.cells, o.size)
  local cells = fit_cells(layout, most, most)
  local shown = math.min(entries_of(layout, cells), o.entries)
  local scale = o.size / math.max(cells.down, cells.across, 1)
  local width, height = cells.across * scale + 2 * MARGIN, cells.down * scale + 2 * MARGIN
  local parts = {
    ('<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" %s>\n'):format(
      width * math.max(math.min(shown, PANELS_ACROSS), 1),
      height * math.max(math.ceil(shown / PANELS_ACROSS), 1),
      'shape-rendering="crispEdges"'
    ),
    ("<title>%s</title>\n"):format(summary(layout)),
  }
  for n = 0, shown - 1 do
    parts[#parts + 1] = ('<g transform="translate(%g %g) scale(%g)">\n%s</g>\n'):format(
      MARGIN + n % PANELS_ACROSS * width,
      MARGIN + math.floor(n / PANELS_ACROSS) * height,
      scale,
      panel(layout, n + 1, cells, scale)
    )
  end
  return table.concat(parts) .. "</svg>\n"
end

---Replaces an old file only once the new one is whole.
---@param layout gk.Layout
---@param path string
---@param options? gk.SvgOptions
function picture.save_svg(layout, path, options, ...)
  check.arity("layout.save_svg", options, ...)
  internal.load("svg_file")("layout.save_svg", path, picture.svg(layout, options))
end

return picture
