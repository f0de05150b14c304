-- Features and labels from npy files, or from the arrays of an npz or safetensors file.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local fail = dofile(here .. "/../lib/console.lua").fail
local labels = dofile(here .. "/labels.lua")
local source = dofile(here .. "/source.lua")

local arrays = {}

local USUAL_FEATURES = { "features", "x", "data" }

---@param path string
---@param name? string of the array, unless it is an npy file
---@return any array a tensor with an axis, or an array of strings
---@return hash.Source
local function read(path, name)
  local from = { name = name and ("%s, array %s"):format(path, source.quoted(name)) or path }
  local is_read, array = pcall(gk.load, path, { only = name and { name }, strings = true })
  if not is_read then
    local advice = array:find("dtype '?|O")
      and "; save texts with .astype(str), and numbers with .astype(float)"
    fail("%s%s", array, advice or "")
  end
  local is_archive = not name and select(2, gk.inspect(path)) ~= nil
  array = name and array[name] or array
  if is_archive or gk.type(array) and (gk.type(array) ~= "tensor" or #array:shape() == 0) then
    fail("%s must be an npy file with at least one axis, or a CSV table", from.name)
  end
  return array, from
end

---@param path string
---@param name? string
---@return hash.Features
function arrays.load_features(path, name)
  local array, from = read(path, name)
  if not gk.type(array) then
    fail("%s holds strings, but features must be numbers", from.name)
  end
  return { values = array, from = from, array = name }
end

---@param path string
---@param name? string
---@param rules hash.LabelRules
---@param schema? hash.Schema
---@return hash.Labels
function arrays.load_labels(path, name, rules, schema)
  local array, from = read(path, name)
  if not gk.type(array) or array:numel() == #array then
    local values = gk.type(array) and array:reshape({ #array }):totable() or array
    return { lists = labels.from_values(values, from, rules), from = from, array = name }
  elseif #array:shape() ~= 2 or array:numel() == 0 then
    local form = "%s must hold one label a row, or a column of 0 and 1 for each label, but is [%s]"
    fail(form, from.name, table.concat(array:shape(), ", "))
  end
  local indicators = labels.name_indicators(array:size(2), schema)
  local lists = labels.from_indicators(array, indicators, from, rules)
  return { lists = lists, from = from, array = name, indicators = indicators }
end

---@param names string[]
---@param usual string[] in lower case
---@param other? string a name that is taken
---@return string?
local function usual_among(names, usual, other)
  for _, wanted in ipairs(usual) do
    for _, name in ipairs(names) do
      if name:lower() == wanted and name ~= other then
        return name
      end
    end
  end
end

---@param entries table<string, gk.StoredEntry>
---@param names string[]
---@param other? string a name that is taken
---@return string? name of the only vector of integers or, if there is none, of anything
local function only_vector(entries, names, other)
  local integers, vectors = {}, {}
  for _, name in ipairs(names) do
    local entry = entries[name]
    if name ~= other and (not entry.shape or #entry.shape == 1) then
      vectors[#vectors + 1] = name
      integers[#integers + 1] = entry.dtype and not entry.dtype:find("f") and name or nil
    end
  end
  return #integers == 1 and integers[1] or #vectors == 1 and vectors[1] or nil
end

---@param names string[]
---@param taken? string
---@return string? other if there are just two
local function other_of(names, taken)
  return taken and #names == 2 and names[names[1] == taken and 2 or 1] or nil
end

---One file with the features and, unless they are queries, the labels.
---@param path string
---@param settings hash.DataSettings
---@param rules hash.LabelRules
---@param schema? hash.Schema the training's, if these are queries
---@return hash.Features
---@return hash.Labels?
function arrays.load(path, settings, rules, schema)
  local entries, metadata = gk.inspect(path)
  if not metadata and (not schema or settings.features or settings.labels) then
    fail("it takes two files, features and labels, unless one holds both; %s is one array", path)
  elseif not metadata then
    return arrays.load_features(path)
  end
  local names = {}
  for name in pairs(entries) do
    names[#names + 1] = name
  end
  table.sort(names)
  for _, flag in ipairs({ "features", "labels" }) do
    if settings[flag] and not entries[settings[flag]] then
      local form = "--%s has %s, which is no array of %s; its arrays are %s"
      fail(form, flag, source.quoted(settings[flag]), path, source.listed(names))
    end
  end
  local x, y = settings.features, settings.labels
  if schema and not x and entries[schema.feature_array] then
    x, y = schema.feature_array, y or entries[schema.label_array] and schema.label_array
  end
  y = y or usual_among(names, labels.USUAL_NAMES, x)
  y = y or (not schema or #names == 2 and not x) and only_vector(entries, names, x) or nil
  x = x
    or other_of(names, y)
    or usual_among(names, USUAL_FEATURES, y)
    or #names == 1 and names[1]
    or nil
  y = y or not schema and other_of(names, x) or nil
  if not entries[x] or x == y or (y or not schema) and not entries[y] then
    local advice = schema and "name one with --features, and any labels with --labels"
    local form = "%s has the arrays %s; %s"
    fail(form, path, source.listed(names), advice or "name two with --features and --labels")
  end
  return arrays.load_features(path, x), y and arrays.load_labels(path, y, rules, schema)
end

return arrays
