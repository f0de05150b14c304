-- Which columns of a table are the features and which the labels, in training and in a search.
-- A column is known by its position in the file.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local csv = dofile(here .. "/csv.lua")
local fail = dofile(here .. "/../lib/console.lua").fail
local labels = dofile(here .. "/labels.lua")
local source = dofile(here .. "/source.lua")

local choosing = {}

---@param t hash.Table
---@return string
local function describe_header(t)
  local names = {}
  for i, column in ipairs(t.columns) do
    names[i] = column.name and source.quoted(column.name)
  end
  return names[1] and "its columns are " .. source.listed(names) or "it has no header"
end

---@param t hash.Table
---@param word string a position, where -1 is the last, or a name
---@return integer?
local function find(t, word)
  local position = math.tointeger(tonumber(word:match("^%-?%d+$")) or 0.5)
  if position then
    local width = (position < 0 or position > #t.columns) and csv.width(t) or #t.columns
    position = position < 0 and position + width + 1 or position
    if position >= 1 and position <= width then
      return position
    end
  end
  if t.named[word] == false then
    fail("%s has several columns named %s; give a position", t.path, source.quoted(word))
  end
  return t.named[word] or nil
end

---@param t hash.Table
---@param flag string one that lists columns, and ranges of them as FIRST:LAST
---@return integer[]?
local function listed_by(t, flag)
  local text, positions = t.settings[flag], {}
  for _, word in ipairs(text and (t.named[text] and { text } or source.split(text, ",")) or {}) do
    local first, last = word:match("^(.+):(.+)$")
    if not first or t.named[word] then
      first, last = word, word
    end
    first, last = find(t, first), find(t, last)
    if not (first and last and first <= last) then
      local form = "--%s has %s, which is no column or range of %s; %s"
      fail(form, flag, source.quoted(word), t.path, describe_header(t))
    end
    for position = first, last do
      positions[#positions + 1] = position
    end
  end
  return positions[1] and positions or text and fail("--%s names no column", flag)
end

---@param ... integer[]?
---@return integer[] joined
---@return table<integer, boolean> has
local function union(...)
  local joined, has = {}, {}
  for i = 1, select("#", ...) do
    for _, position in ipairs(select(i, ...) or {}) do
      joined[#joined + 1], has[position] = not has[position] and position or nil, true
    end
  end
  return joined, has
end

---@param columns gk.CsvColumn[]
---@param is_taken table<integer, boolean>
---@return gk.CsvColumn[]
local function without(columns, is_taken)
  local rest = {}
  for _, column in ipairs(columns) do
    rest[#rest + 1] = not is_taken[column.position] and column or nil
  end
  return rest
end

---@param columns gk.CsvColumn[]
---@return integer[]? labels the column with a usual name for them
local function usual_labels(columns)
  for _, name in ipairs(labels.USUAL_NAMES) do
    for _, column in ipairs(columns) do
      if column.name and column.name:lower() == name then
        return { column.position }
      end
    end
  end
end

---The last column alone, unless the last few are one-hot: the others would give its value away.
---@param values gk.Tensor
---@param columns gk.CsvColumn[] those of the values
---@param is_taken table<integer, boolean>
---@return integer[] labels
local function last_labels(values, columns, is_taken)
  local rest, run, sums = without(columns, is_taken), {}, gk.zeros({ #values })
  for i = #columns, 1, -1 do
    if not is_taken[columns[i].position] then
      local column = values:transpose(1, 2)[i]:to("f32")
      if not (column:eq(0) | column:eq(1)):all():item() then
        break
      end
      table.insert(run, 1, columns[i].position)
      if sums:add_(column):eq(1):all():item() and #run < #rest then
        return run
      end
    end
  end
  if #run > 1 then
    local form = "the last %d columns hold only 0 and 1; if all are labels, give --labels %d:%d"
    print(form:format(#run, run[1], run[#run]))
  end
  return { rest[#rest].position }
end

---@param t hash.Table
---@param taken integer[]
---@return integer[]? labels the last of the other columns that holds text, else the last ones
local function guess_labels(t, taken)
  local values, columns = csv.read(t, { labels = taken })
  local _, is_taken = union(taken)
  local rest = without(columns, is_taken)
  for i = #rest, 1, -1 do
    if rest[i].labels then
      return { rest[i].position }
    end
  end
  return rest[1] and last_labels(values, columns, is_taken)
end

---@param t hash.Table
---@param names string[]
---@return integer[] positions of those that the table has
---@return string[] absent the others, in quotes
local function by_names(t, names)
  local positions, absent = {}, {}
  for _, name in ipairs(names) do
    if t.named[name] == false then
      fail("%s has several columns named %s", t.path, source.quoted(name))
    end
    positions[#positions + 1] = t.named[name]
    absent[#absent + 1] = not t.named[name] and source.quoted(name) or nil
  end
  return positions, absent
end

---@class hash.Choice
---@field features? integer[] nil for all the rest
---@field labels? integer[]
---@field ignored? integer[]
---@field are_indicators? boolean the labels are one-hot, even if only one of their columns is here

---@param t hash.Table
---@param choice hash.Choice
---@return gk.CsvColumn[]
local function unchosen(t, choice)
  return without(t.columns, select(2, union(choice.features, choice.labels, choice.ignored)))
end

---Fills in what the flags leave open, from what the training's table had.
---@param t hash.Table
---@param choice hash.Choice
---@param schema hash.Schema
local function match_training(t, choice, schema)
  if not choice.features and schema.feature_columns and next(t.named) then
    local found, absent = by_names(t, schema.feature_columns)
    if absent[1] then
      local form = "%s lacks %d of the index's columns: %s. To take others, list them in --features"
      fail(form, t.path, #absent, source.listed(absent))
    end
    choice.features = found
  end
  local found = not choice.labels and by_names(t, schema.label_columns or {})
  if found and found[1] then
    choice.labels, choice.are_indicators = found, schema.indicators ~= nil
  end
  choice.labels = choice.labels or usual_labels(unchosen(t, choice))
  local places = not (choice.features or choice.labels or choice.ignored) and schema.places
  if places and places.count == #t.columns then
    for _, kind in ipairs({ "features", "labels" }) do
      choice[kind] = {}
      for i, place in ipairs(places[kind]) do
        choice[kind][i] = t.columns[place].position
      end
    end
  end
end

---Where the chosen columns lie among the table's, for queries that cannot be matched by name.
---@param t hash.Table
---@param choice hash.Choice
---@return hash.Places?
function choosing.places(t, choice)
  local places, place_of = { count = #t.columns, features = {}, labels = {} }, {}
  for i, column in ipairs(t.columns) do
    place_of[column.position] = i
  end
  for _, kind in ipairs({ "features", "labels" }) do
    for i, position in ipairs(choice[kind] or {}) do
      if not place_of[position] then
        return nil
      end
      places[kind][i] = place_of[position]
    end
  end
  return places
end

---@param t hash.Table
---@param rules hash.LabelRules
---@param schema? hash.Schema
---@param has_labels boolean
---@return hash.Choice
function choosing.choose(t, rules, schema, has_labels)
  local choice = {
    features = listed_by(t, "features"),
    labels = listed_by(t, "labels"),
    ignored = listed_by(t, "ignore"),
  }
  rules.are_guessed = not choice.labels and not (schema and schema.label_columns)
  if schema then
    match_training(t, choice, schema)
  elseif has_labels then
    choice.labels = choice.labels or usual_labels(unchosen(t, choice))
  end
  local has_spare = not schema or not choice.features and #unchosen(t, choice) == schema.width + 1
  if has_labels and not choice.labels and has_spare then
    if choice.features then
      fail("--features needs --labels for a table")
    end
    choice.labels = guess_labels(t, choice.ignored or {})
  end
  choice.labels = has_labels and choice.labels or nil
  return choice
end

---Reads the chosen columns, and lists the features in the choice.
---@param t hash.Table
---@param choice hash.Choice
---@return gk.Tensor values
---@return gk.CsvColumn[] columns
---@return integer[] lines
function choosing.read(t, choice)
  local is_text = choice.labels and #choice.labels == 1 and not choice.are_indicators
  local values, columns, lines = csv.read(t, {
    columns = choice.features and union(choice.features, choice.labels),
    labels = union(is_text and choice.labels or nil, choice.ignored),
  })
  local _, is_other = union(choice.labels, choice.ignored)
  choice.features = {}
  for i, column in ipairs(without(columns, is_other)) do
    choice.features[i] = column.position
  end
  return values, columns, lines
end

return choosing
