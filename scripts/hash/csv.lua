-- gk.csv.load under the command line's flags, and a table's header.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")

local fail = console.fail

local csv = {}

csv.OPTIONS = { "delimiter", "decimal", "encoding", "header", "skip", "rows" }

---@class hash.Table
---@field path string
---@field settings hash.DataSettings
---@field header? boolean overrules the settings
---@field columns gk.CsvColumn[] those with a name or, if there is no header, all
---@field named table<string, integer|false> positions by name; false if several have the name

---The reader's advice names its options, and the user has flags.
---@param message string
---@return string
local function in_flags(message)
  message = message:gsub("^csv%.load: ", "")
  local cause, advice = message:match("^(.*; )(.*)$")
  if message:find("^%l+ must be ") then
    return "--" .. message
  elseif not cause then
    return message
  end
  advice = advice:gsub(
    "^list the column in labels, .* in missing",
    "name the column in --labels or --ignore"
  )
  advice = advice:gsub("^give dtype = .*", "name the column in --labels or --ignore")
  for _, key in ipairs(csv.OPTIONS) do
    advice = advice:gsub("%f[%a]" .. key .. "%f[%A]", "--%0"):gsub("(%-%-" .. key .. ") =", "%1")
  end
  return cause .. advice
end

---@param t hash.Table
---@param options gk.CsvLoadOptions
---@return gk.Tensor values f64, which keeps the digits that follow a large offset
---@return gk.CsvColumn[] columns
---@return integer[] lines
function csv.read(t, options)
  options.dtype, options.lines, options.header = "f64", true, t.header
  for _, key in ipairs(csv.OPTIONS) do
    if options[key] == nil then
      options[key] = t.settings[key]
    end
  end
  local is_read, values, columns, lines = pcall(gk.csv.load, t.path, options)
  if not is_read then
    fail("%s", in_flags(console.cause(values)))
  end
  return values, columns, lines
end

---@param t hash.Table
---@return integer
function csv.width(t)
  return select(2, csv.read(t, { rows = 0, columns = { -1 } }))[1].position
end

---Reads the header alone.
---@param path string
---@param settings hash.DataSettings
---@param header? boolean
---@return hash.Table
function csv.open(path, settings, header)
  local t = { path = path, settings = settings, header = header, columns = {}, named = {} }
  t.columns = select(2, csv.read(t, { rows = 0 }))
  for _, column in ipairs(t.columns) do
    t.named[column.name] = t.named[column.name] == nil and column.position
  end
  for position = 1, #t.columns == 0 and csv.width(t) or 0 do
    t.columns[position] = { position = position }
  end
  return t
end

---A first row with the names that the index knows is a header, even if those are numbers.
---@param path string
---@param settings hash.DataSettings
---@param names string[]
---@return hash.Table?
function csv.open_by_names(path, settings, names)
  local opens, t = pcall(csv.open, path, settings, true)
  for _, name in ipairs(names) do
    opens = opens and t.named[name] ~= nil
  end
  return opens and t or nil
end

return csv
