-- Reads rows of features with their labels: from one table or archive, or from a file for each.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local arrays = dofile(here .. "/arrays.lua")
local csv = dofile(here .. "/csv.lua")
local fail = dofile(here .. "/../lib/console.lua").fail
local flags = dofile(here .. "/../lib/flags.lua")
local source = dofile(here .. "/source.lua")
local tables = dofile(here .. "/tables.lua")

local data = {}

local FEWEST_ROWS = 5 -- to train on

---@class hash.DataSettings the flags below, by name
---@field files string[] one or two
---@field labels? string
---@field features? string
---@field ignore? string
---@field missing? string
---@field header? boolean
---@field [string] any

---@class hash.Features
---@field values gk.Tensor in the dtype of the file
---@field from hash.Source
---@field columns? string[] their names
---@field places? hash.Places
---@field array? string its name

---@class hash.Labels
---@field lists hash.Lists
---@field from hash.Source
---@field columns? string[] their names
---@field array? string its name
---@field indicators? string[] the label that each one-hot column stands for

---@class hash.Places counted from 1, without a column of row names
---@field count integer of all the columns
---@field features integer[]
---@field labels integer[]

---How the training's files held their data, so that queries can be read alike. An index stores it.
---@class hash.Schema
---@field width integer the number of features
---@field feature_columns? string[]
---@field label_columns? string[]
---@field places? hash.Places
---@field feature_array? string
---@field label_array? string
---@field indicators? string[]
---@field separator? string
---@field missing? string

---@type table<string, flags.Flag>
data.FLAGS = {
  labels = flags.text,
  features = flags.text,
  ignore = flags.text,
  ["label-separator"] = {
    read = function(word)
      return word ~= "" and utf8.len(word) and word or nil
    end,
    expected = "one or more characters",
  },
  missing = flags.text,
  delimiter = {
    read = function(word)
      return word == "\\t" and "\t" or word
    end,
  },
  decimal = flags.text,
  encoding = flags.text,
  header = flags.choice({ "true", "false" }),
  skip = flags.integer(0, 1 << 40),
  rows = flags.integer(0, 1 << 40),
}

data.HELP = [[
  --ignore NAMES    columns that are neither, such as an id. NAMES has commas between names,
                    positions from 1, and ranges such as cat:zebra or 3:66
  --label-separator TEXT
                    splits a text into several labels, as "|" does with cat|dog
  --missing TEXTS   the texts that mean that a label is missing, in place of NA, NaN and their kin
  --delimiter, --decimal, --encoding, --header, --skip, --rows
                    the options of gk.csv.load, for a table that needs them, as in --decimal ,]]

---@param settings hash.DataSettings
---@param names string[] of flags that would have no effect
---@param purpose string
local function refuse_flags(settings, names, purpose)
  for _, name in ipairs(names) do
    if settings[name] ~= nil then
      local value = source.quoted(tostring(settings[name]))
      fail("--%s is for %s, but none was given; leave out --%s %s", name, purpose, name, value)
    end
  end
end

---For a run that reads no data.
---@param settings hash.DataSettings
---@param purpose string
function data.refuse_flags(settings, purpose)
  for name in pairs(data.FLAGS) do
    refuse_flags(settings, { name }, purpose)
  end
end

---@param settings hash.DataSettings
local function check_files(settings)
  local has_table = false
  for _, path in ipairs(settings.files) do
    local file <close>, why = io.open(path, "rb")
    if not file then
      fail("cannot read %s", why)
    elseif tables.is_table(path) then
      has_table = true
    else
      local is_read, problem = pcall(gk.inspect, path)
      if not is_read and problem:find("but something else", 1, true) then
        fail("%s; a table's name ends in .csv, .tsv or .txt", problem:gsub("^load: ", ""))
      end
    end
  end
  refuse_flags(settings, has_table and {} or csv.OPTIONS, "a table")
end

---@param features hash.Features
local function check_finite(features)
  local is_wrong = ~features.values:to("f32"):isfinite()
  local row, column = source.first_of(is_wrong)
  if row then
    local value, count = features.values[row][column]:item(), is_wrong:sum():item()
    local problem = "is %s, but a feature must be a finite number that fits f32%s"
    local more = count > 1 and ("; %d values are not"):format(count) or ""
    source.fail_at(features.from, row, column, problem:format(source.number(value), more))
  end
end

---Gives the features the shape [N, D]. A query may also come without the axis of the rows.
---@param features hash.Features
---@param schema? hash.Schema
local function flatten(features, schema)
  local x, name = features.values, features.from.name
  local shape = table.concat(x:shape(), ", ")
  if not schema and (#x < FEWEST_ROWS or x:numel() == 0) then
    fail("%s needs %d rows and a column, but is [%s]", name, FEWEST_ROWS, shape)
  elseif x:numel() == 0 then
    fail("%s has no queries: it is [%s]", name, shape)
  end
  local is_one_row = schema and x:numel() == schema.width and not features.from.lines
  features.values = x:reshape({ is_one_row and 1 or #x, -1 })
  if schema and features.values:size(2) ~= schema.width then
    local advice = features.from.lines
      and "; choose the columns with --features, --labels or --ignore"
    local form = "%s has %d features a row, but the index has %d%s"
    fail(form, name, features.values:size(2), schema.width, advice or "")
  end
end

---@param settings hash.DataSettings
---@param schema? hash.Schema the training's, if these are queries
---@return hash.Features features finite, and [N, D]
---@return hash.Labels? labels nil only for queries
function data.load(settings, schema)
  check_files(settings)
  local path, second = table.unpack(settings.files)
  local rules = {
    separator = settings["label-separator"] or schema and schema.separator,
    missing = settings.missing or schema and schema.missing,
    are_optional = schema ~= nil,
    advice = not second and "; name the labels with --labels" or nil,
  }
  local features, labels
  if second and settings.labels then
    fail("--labels is for one file that holds both features and labels")
  elseif tables.is_table(path) then
    features, labels = tables.load(path, settings, rules, schema)
  elseif settings.ignore or second and settings.features then
    fail(
      "--%s chooses columns, but %s is no table",
      settings.ignore and "ignore" or "features",
      path
    )
  elseif second then
    features = arrays.load_features(path)
  else
    features, labels = arrays.load(path, settings, rules, schema)
  end
  flatten(features, schema)
  local rows = #features.values
  if second then
    rules.are_guessed = not schema
    labels = tables.is_table(second) and tables.load_labels(second, settings, rules, schema, rows)
      or arrays.load_labels(second, nil, rules, schema)
  end
  if labels and #labels.lists ~= rows then
    fail("%s has %d rows, but %s has %d", features.from.name, rows, labels.from.name, #labels.lists)
  end
  check_finite(features)
  return features, labels
end

---@param features hash.Features
---@param labels hash.Labels
---@param settings hash.DataSettings
---@return hash.Schema
function data.schema(features, labels, settings)
  return {
    width = features.values:size(2),
    feature_columns = features.columns,
    label_columns = labels.columns,
    places = #settings.files == 1 and features.places or nil,
    feature_array = features.array,
    label_array = labels.array,
    indicators = labels.indicators,
    separator = settings["label-separator"],
    missing = settings.missing,
  }
end

---Says which columns of a table were taken for the labels, since that may have been a guess.
---@param labels hash.Labels
---@param settings hash.DataSettings
function data.announce(labels, settings)
  local columns = #settings.files == 1 and labels.from.columns
  if columns and #columns == 1 then
    print(("the labels are %s"):format(source.column(columns[1])))
  elseif columns then
    local first, last = source.column(columns[1]), source.column(columns[#columns])
    print(("the labels are %d columns, from %s to %s"):format(#columns, first, last))
  end
end

return data
