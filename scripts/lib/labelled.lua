-- Reads rows of features with a label each: from one table or archive, or from a file for each.
local gk = require("gk")

local labelled = {}

local LABEL_NAMES = { "label", "labels", "class", "target", "y" }
local CSV_OPTIONS = { "delimiter", "decimal", "encoding", "header", "skip", "rows" }

---@class labelled.Settings the options of gk.csv.load, and these
---@field files string[] one or two
---@field labels? string a column or an array
---@field features? string an array, or columns with commas between them

---@param format string
---@param ... any
local function fail(format, ...)
  error(format:format(...), 0)
end

---A file that gk.load can read is no table, whatever its name.
---@param path string
---@return boolean
local function is_table(path)
  local ending = path:lower():match("%.(%a+)$")
  return (ending == "csv" or ending == "tsv" or ending == "txt") and not pcall(gk.inspect, path)
end

-- ---- CSV ----

---@param word string
---@return string|integer column a name or, for digits, a position
local function column_of(word)
  return word:find("^%-?%d+$") and math.tointeger(tonumber(word)) or word
end

---@param path string
---@param settings labelled.Settings
---@param options gk.CsvLoadOptions
---@return gk.Tensor values f64, which keeps the digits that follow a large offset
---@return gk.CsvColumn[] columns
local function load_table(path, settings, options)
  for _, key in ipairs(CSV_OPTIONS) do
    if options[key] == nil then
      options[key] = settings[key]
    end
  end
  options.dtype = "f64"
  return gk.csv.load(path, options)
end

---@param column gk.CsvColumn
---@return string
local function column_text(column)
  return ("column %d%s"):format(
    column.position,
    column.name and (" %q"):format(column.name):gsub("\xC2[\x80-\x9F]", "?") or ""
  )
end

---@return gk.Tensor features
local function take_features(path, values, columns, label_index)
  local kept = {}
  for i, column in ipairs(columns) do
    if column.labels and i ~= label_index then
      fail("%s: %s holds text; choose the columns with --features", path, column_text(column))
    end
    kept[#kept + 1] = i ~= label_index and i - 1 or nil
  end
  return values:index_select(2, gk.tensor(kept, { dtype = "i64" }))
end

---@return gk.Tensor labels i64
local function take_labels(path, values, columns, index)
  local labels = values:transpose(1, 2)[index]:totable()
  for row, label in ipairs(labels) do
    labels[row] = math.tointeger(label)
      or fail("%s: row %d has no integer or text in %s", path, row, column_text(columns[index]))
  end
  return gk.tensor(labels, { dtype = "i64" })
end

---The column with a usual name for labels, else the last of text, else the last.
---@param columns gk.CsvColumn[]
---@return integer
local function guess_label_column(columns)
  for _, name in ipairs(LABEL_NAMES) do
    for i, column in ipairs(columns) do
      if column.name and column.name:lower() == name then
        return i
      end
    end
  end
  for i = #columns, 1, -1 do
    if columns[i].labels then
      return i
    end
  end
  return #columns
end

---@param path string
---@param settings labelled.Settings
local function split_table(path, settings)
  local label = settings.labels and column_of(settings.labels)
  local options = { labels = { label } }
  if settings.features then
    options.columns = { label or fail("--features needs --labels for a table") }
    for word in settings.features:gmatch("[^,]+") do
      table.insert(options.columns, column_of(word))
    end
  end
  local values, columns = load_table(path, settings, options)
  if #columns < 2 then
    fail("%s needs a column of labels and one of features, but has %d", path, #columns)
  end
  local index = label and #columns or guess_label_column(columns)
  for i, column in ipairs(label and columns or {}) do
    if column.name == label or column.position == label then
      index = i
    end
  end
  print(("the labels are %s"):format(column_text(columns[index])))
  return take_features(path, values, columns, index), take_labels(path, values, columns, index)
end

-- ---- Arrays ----

---Of two arrays, the labels are the one with a usual name, else the only vector of integers.
---@param entries table<string, gk.StoredEntry>
---@param names string[]
---@return string?
local function guess_label_array(entries, names)
  for _, name in ipairs(LABEL_NAMES) do
    if entries[name] then
      return name
    end
  end
  local vectors = {}
  for _, name in ipairs(names) do
    local entry = entries[name]
    vectors[#vectors + 1] = entry.shape and #entry.shape == 1 and not entry.dtype:find("f") and name
      or nil
  end
  return #vectors == 1 and vectors[1] or nil
end

---@param path string
---@param settings labelled.Settings
local function split_archive(path, settings)
  local entries, names = gk.inspect(path), {}
  if entries.type == "tensor" then
    fail("it takes two files, features and labels, unless one holds both; %s is one array", path)
  end
  for name in pairs(entries) do
    names[#names + 1] = name
  end
  table.sort(names)
  local labels = settings.labels or guess_label_array(entries, names)
  local features = settings.features or #names == 2 and names[names[1] == labels and 2 or 1] or nil
  if not (entries[labels] and entries[features]) then
    local listed = table.concat(names, ", ", 1, math.min(#names, 12))
    fail("%s has the arrays %s; name two with --features and --labels", path, listed)
  end
  local arrays = gk.load(path, { only = { features, labels } })
  return arrays[features], arrays[labels]
end

-- ---- A file for each ----

---@param path string
---@param settings labelled.Settings
---@return gk.Tensor
local function load_features(path, settings)
  return is_table(path) and take_features(path, load_table(path, settings, {})) or (gk.load(path))
end

---A column of texts does not show whether the first is a header, but the number of rows does.
---@param path string
---@param settings labelled.Settings
---@param rows integer of the features
---@return gk.Tensor
local function load_labels(path, settings, rows)
  if not is_table(path) then
    return (gk.load(path))
  end
  local loads, values, columns = pcall(load_table, path, settings, { header = true })
  if not loads or #values ~= rows then
    local loads_bare, bare, bare_columns = pcall(load_table, path, settings, { header = false })
    if loads_bare and #bare == rows then
      values, columns = bare, bare_columns
    else
      values, columns = load_table(path, settings, {}) -- for the error that fits
    end
  end
  if #columns ~= 1 then
    fail("%s must hold one label a row, but has %d columns", path, #columns)
  end
  return take_labels(path, values, columns, 1)
end

---The caller checks the shapes and dtypes.
---@param settings labelled.Settings
---@return any features
---@return any labels
function labelled.load(settings)
  local path, second = table.unpack(settings.files)
  if not second then
    return (is_table(path) and split_table or split_archive)(path, settings)
  elseif settings.labels or settings.features then
    fail("--features and --labels are for one file that holds both")
  end
  local features = load_features(path, settings)
  local rows = gk.type(features) == "tensor" and features:shape()[1] or 0
  return features, load_labels(second, settings, rows)
end

return labelled
