-- Features and labels from CSV.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local choosing = dofile(here .. "/choosing.lua")
local csv = dofile(here .. "/csv.lua")
local fail = dofile(here .. "/../lib/console.lua").fail
local labels = dofile(here .. "/labels.lua")
local source = dofile(here .. "/source.lua")

local tables = {}

---A file that gk.load can read is no table, whatever its name.
---@param path string
---@return boolean
function tables.is_table(path)
  local ending = path:lower():match("%.(%a+)$")
  return (ending == "csv" or ending == "tsv" or ending == "txt") and not pcall(gk.inspect, path)
end

---@class hash.Columns some of a table
---@field values gk.Tensor
---@field from hash.Source

---@param all hash.Columns
---@param positions integer[]
---@return hash.Columns
local function take(all, positions)
  local place_of, places, columns = {}, {}, {}
  for i, column in ipairs(all.from.columns) do
    place_of[column.position] = i
  end
  for i, position in ipairs(positions) do
    places[i], columns[i] = place_of[position] - 1, all.from.columns[place_of[position]]
  end
  return {
    values = all.values:index_select(2, gk.tensor(places, { dtype = "i64" })),
    from = { name = all.from.name, lines = all.from.lines, columns = columns },
  }
end

---@param path string
---@param values gk.Tensor
---@param columns gk.CsvColumn[]
---@param lines integer[]
---@return hash.Columns
local function as_columns(path, values, columns, lines)
  return { values = values, from = { name = path, columns = columns, lines = lines } }
end

---@param from hash.Source
---@param advice string
local function refuse_text(from, advice)
  for _, column in ipairs(from.columns) do
    if column.labels then
      fail("%s: %s holds text%s", from.name, source.column(column), advice)
    end
  end
end

---@param columns gk.CsvColumn[]
---@return string[]? names nil unless each column has one of its own
local function names_of(columns)
  local names, seen = {}, { [""] = true }
  for i, column in ipairs(columns) do
    if seen[column.name or ""] then
      return nil
    end
    names[i], seen[column.name] = column.name, true
  end
  return names
end

---@param part hash.Columns one of text, or any number of 0 and 1
---@param rules hash.LabelRules
---@param schema? hash.Schema
---@return hash.Labels
local function take_labels(part, rules, schema)
  local from, columns = part.from, part.from.columns --[[@as gk.CsvColumn[] ]]
  local names, texts = names_of(columns), columns[1].labels
  if #columns == 1 and texts then
    local values = part.values:reshape({ -1 }):totable()
    for row, code in ipairs(values) do
      values[row] = texts[code + 1] or ""
    end
    return { lists = labels.from_values(values, from, rules), from = from, columns = names }
  end
  refuse_text(from, ", but labels in several columns must be 0 or 1")
  local goes_by_name = not (schema and schema.indicators and not schema.label_columns)
  local indicators = goes_by_name and names or labels.name_indicators(#columns, schema)
  local lists = labels.from_indicators(part.values, indicators, from, rules)
  return { lists = lists, from = from, columns = names, indicators = indicators }
end

---@param path string
---@param settings hash.DataSettings
---@param rules hash.LabelRules
---@param schema? hash.Schema the training's, if these are queries
---@return hash.Features
---@return hash.Labels? labels nil if a second file has them, or if queries have none
function tables.load(path, settings, rules, schema)
  local names = settings.header == nil and schema and schema.feature_columns
  local t = names and csv.open_by_names(path, settings, names) or csv.open(path, settings)
  local choice = choosing.choose(t, rules, schema, #settings.files == 1)
  local all = as_columns(path, choosing.read(t, choice))
  if not choice.features[1] then
    fail("%s needs a column of labels and one of features, but has %d", path, #all.from.columns)
  end
  local features = take(all, choice.features) --[[@as hash.Features]]
  local given = choice.labels and take(all, choice.labels)
  local whose = given and (", but the labels are %s"):format(source.column(given.from.columns[1]))
  refuse_text(features.from, (whose or "") .. "; choose with --ignore, --labels or --features")
  features.columns, features.places = names_of(features.from.columns), choosing.places(t, choice)
  return features, given and take_labels(given, rules, schema)
end

---A table of labels alone. A column of texts does not show whether the first is a header, but the
---number of rows does.
---@param path string
---@param settings hash.DataSettings
---@param rules hash.LabelRules
---@param schema? hash.Schema
---@param rows integer of the features
---@return hash.Labels
function tables.load_labels(path, settings, rules, schema, rows)
  local t = { path = path, settings = settings, columns = {}, named = {} }
  for _, header in ipairs({ true, false }) do
    t.header = header
    local is_read, values = pcall(csv.read, t, { labels = { -1 } })
    if is_read and #values == rows then
      break
    end
    t.header = nil -- for the error that fits
  end
  local all = as_columns(path, csv.read(t, { labels = { -1 } }))
  all = #all.from.columns == 1 and all or as_columns(path, csv.read(t, {}))
  return take_labels(all, rules, schema)
end

return tables
