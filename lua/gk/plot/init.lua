-- gk.plot: a line plot, for a terminal or as SVG. This file reads the data; scale.lua fits them to
-- a grid, and text.lua and svg.lua draw.
local gk, internal = ...
local check = internal.load("check")
local units = internal.load("units")

---@alias gk.PlotValues number[]|gk.Tensor an array of numbers, or a tensor with one axis

---One line of a plot. Its points are joined in the order of x.
---@class gk.PlotSeries
---@field y gk.PlotValues the heights
---@field x? gk.PlotValues 1, 2, 3 and so on
---@field label? string for the legend

---@class gk.PlotOptions
---@field title? string
---@field x_label? string
---@field y_label? string
---@field log_x? boolean a logarithmic axis
---@field log_y? boolean

local OPTIONS = {
  title = { check.string, "" },
  x_label = { check.string, "" },
  y_label = { check.string, "" },
  log_x = { check.boolean, false },
  log_y = { check.boolean, false },
}

---A series with its own copy of the data.
---@class gk.PlotLine
---@field x number[]
---@field y number[]
---@field label string

---All that is drawn, whatever the medium.
---@class gk.Figure: gk.PlotOptions
---@field lines gk.PlotLine[]
---@field x gk.PlotAxis
---@field y gk.PlotAxis
---@field note string on the points that cannot be drawn, or empty

---A line plot. It prints as text.
---@class gk.Plot
local Plot = { __name = "gk.Plot" }
Plot.__index = Plot

---@type table<gk.Plot, gk.Figure>
local figures = setmetatable({}, { __mode = "k" })

local any_plot = check.reader("a plot", function(value)
  return figures[value]
end)

-- ---- Drawing ----

local LEAST_COLUMNS, MOST_COLUMNS = 30, 100

---The plot as text: 16 lines high and as wide as the terminal, unless told.
---@param options? { width?: integer, height?: integer, ascii?: boolean }
---@return string
function Plot:picture(options, ...)
  local who = "plot.picture"
  check.arity(who, options, ...)
  local figure = figures[any_plot(who, "self", self)]
  local columns = math.max(math.min(internal.terminal_size() or 80, MOST_COLUMNS), LEAST_COLUMNS)
  local o = check.options(who, options, {
    width = { check.integer_from(LEAST_COLUMNS, 1000), columns },
    height = { check.integer_from(3, 1000), 16 },
    ascii = { check.boolean, false },
  })
  return internal.load("plot/text")(figure, o.width, o.height, o.ascii)
end

function Plot:__tostring()
  return self:picture()
end

local SVG_OPTIONS = {
  width = { check.integer_from(240, 10000), 720 },
  height = { check.integer_from(160, 10000), 420 },
}

local function svg_of(who, plot, options)
  local figure = figures[any_plot(who, "self", plot)]
  local o = check.options(who, options, SVG_OPTIONS)
  return internal.load("plot/svg")(figure, o.width, o.height)
end

---The plot as an SVG document: 720 by 420 pixels, unless told.
---@param options? { width?: integer, height?: integer }
---@return string
function Plot:svg(options, ...)
  check.arity("plot.svg", options, ...)
  return svg_of("plot.svg", self, options)
end

---Writes the SVG document to a file. An old file is replaced only once the new one is whole.
---@param path string
---@param options? { width?: integer, height?: integer }
function Plot:save_svg(path, options, ...)
  local who = "plot.save_svg"
  check.arity(who, options, ...)
  internal.load("svg_file")(who, path, svg_of(who, self, options))
end

-- ---- Reading the data ----

---@type gk.Reader
local function read_values(who, name, values)
  local kind = gk.type(values) or type(values)
  if kind == "tensor" then
    if #values:shape() ~= 1 then
      check.fail(who, "%s must have one axis, got shape %s", name, check.shape_text(values:shape()))
    end
    return gk.scope(function()
      return values:to("cpu"):to("f64"):totable()
    end)
  elseif kind ~= "table" then
    local form = "%s must be an array of numbers or a tensor, got %s"
    check.fail(who, form, name, check.describe(values))
  end
  local copy = {}
  for i, value in ipairs(check.array(who, name, values)) do
    if type(value) ~= "number" then
      check.fail(who, "%s[%d] must be a number, got %s", name, i, check.describe(value))
    end
    copy[i] = value + 0.0 -- so that a difference cannot wrap round
  end
  return copy
end

local function is_series(value)
  return type(value) == "table" and (value.y or value.x or value.label) ~= nil
end

local SERIES_KEYS = { x = true, y = true, label = true }

---@param name string
---@param given any a series, or its y alone
---@return gk.PlotLine
local function read_line(name, given)
  local series = is_series(given) and given or { y = given }
  for key in pairs(series) do
    if not SERIES_KEYS[key] then
      local form = "%s has the unknown field %s; a series has x, y and label"
      check.fail("plot", form, name, check.describe(key))
    end
  end
  local y = read_values("plot", is_series(given) and name .. ".y" or name, series.y)
  local x = series.x ~= nil and read_values("plot", name .. ".x", series.x) or {}
  for i = 1, series.x == nil and #y or 0 do
    x[i] = i + 0.0
  end
  if #x ~= #y then
    check.fail("plot", "%s has %d values of x, but %d of y", name, #x, #y)
  end
  local label = series.label ~= nil and check.string("plot", name .. ".label", series.label) or ""
  return { x = x, y = y, label = units.printable(label) }
end

---@param data any
---@return gk.PlotLine[]
local function read_lines(data)
  ---@type any
  local first = type(data) == "table" and not is_series(data) and data[1]
  if type(first) ~= "table" and not (gk.type(first) == "tensor" and #first:shape() > 0) then
    return { read_line("series", data) }
  end
  local lines = {}
  for i, series in ipairs(check.array("plot", "series", data)) do
    lines[i] = read_line(("series[%d]"):format(i), series)
    lines[i].label = lines[i].label == "" and #data > 1 and tostring(i) or lines[i].label
  end
  return lines
end

---A line plot of some values, of one series, or of an array of either. It copies the data.
---NaN, infinities and, on a logarithmic axis, values up to 0 leave a gap. A note counts them.
---```lua
---print(gk.plot({ 4, 2, 1.5, 1.2 }, { title = "loss" }))
---local train = { y = { 4, 2, 1 }, label = "train" }
---gk.plot({ train, { x = { 1, 3 }, y = { 4, 2 }, label = "test" } }):save_svg("loss.svg")
---```
---@param series gk.PlotValues|gk.PlotSeries|(gk.PlotValues|gk.PlotSeries)[]
---@param options? gk.PlotOptions
---@return gk.Plot
return function(series, options, ...)
  check.arity("plot", options, ...)
  local figure = check.options("plot", options, OPTIONS)
  for _, key in ipairs({ "title", "x_label", "y_label" }) do
    figure[key] = units.printable(figure[key])
  end
  figure.lines = read_lines(series)
  internal.load("plot/scale").fit(figure)
  local plot = setmetatable({}, Plot)
  figures[plot] = figure
  return plot
end
