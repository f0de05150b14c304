-- Labels. Whatever a file has, each row gets a list of names, so that two files agree on a label
-- however each spells it. For the loss and the search, the names become ids or bit masks.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local source = dofile(here .. "/source.lua")

local labels = {}

local WORD_BITS = 64
local MOST_IN_SETS = 256 -- as gk.gather_lse takes them
local USUAL_MISSING = "NA,N/A,#N/A,<NA>,NaN,nan,NULL,inf,-inf,Inf,-Inf"
local NONE = {}

labels.USUAL_NAMES = { "label", "labels", "class", "target", "y" } -- of their column or array

---@alias hash.Lists string[][] each row's labels. Rows may share a table

---@class hash.LabelRules
---@field separator? string between the labels in one text
---@field missing? string the texts that are no label, with commas between them
---@field are_optional? boolean a row may lack its label, as a query may
---@field are_guessed? boolean no flag named them, so a text such as 2.5 is taken for a mistake
---@field advice? string on that mistake

-- ---- From a file's values to lists of names ----

---@param text string
---@return number? number if it is written with a decimal mark, as in 3.0, 3,0 or 3.0e+00
local function float_of(text)
  local is_float = text:find("^[-+]?%d+[.,]%d+$") or text:find("^[-+]?%d[.,]%d+[eE][-+]%d+$")
  return is_float and tonumber((text:gsub(",", "."))) or nil
end

---One name for the ways in which programs write a whole number or a truth value. 1.000 could be a
---thousand, so it stays as it is.
---@param text string
---@return string
local function name_of(text)
  local whole = not text:find("[.,]%d%d%d$") and math.tointeger(float_of(text) or 0.5)
  local lower = text:lower()
  return whole and tostring(whole) or (lower == "true" or lower == "false") and lower or text
end

---pandas writes a list as ['cat', 'dog'], whose brackets and quotes belong to no label.
---@param text string
---@param separator string
---@return string[]
local function split(text, separator)
  local list, seen, inside = {}, {}, text:match("^%[(.*)%]$")
  for _, piece in ipairs(source.split(inside or text, separator)) do
    local name = name_of(inside and select(2, piece:match("^(['\"])(.*)%1$")) or piece)
    list[#list + 1], seen[name] = not seen[name] and name or nil, true
  end
  return list
end

---@param value string|number|boolean
---@param rules hash.LabelRules
---@param is_missing table<string, boolean>
---@return string[]? list
---@return string? problem if there is no list
local function list_of(value, rules, is_missing)
  local text = tostring(math.type(value) and math.tointeger(value) or value)
  local number = type(value) == "number" and value or float_of(text)
  if value == "" or value ~= value then
    local may_lack = rules.are_optional or rules.separator and value == ""
    return may_lack and NONE or nil, value == "" and "has no label" or "is NaN"
  elseif type(value) == "string" and is_missing[text] then
    local problem = 'is %s, which counts as no label; if it is one, give --missing ""'
    return rules.are_optional and NONE or nil, problem:format(source.quoted(text))
  elseif not utf8.len(text) then
    return nil, "is not UTF-8"
  elseif type(value) == "string" and rules.separator then
    return split(text, rules.separator)
  elseif number and not math.tointeger(number) and (rules.are_guessed or number == value) then
    local shown = number == value and source.number(number) or text
    return nil,
      ("is %s, but a label is a whole number or a text%s"):format(shown, rules.advice or "")
  end
  return { name_of(text) }
end

---@param values (string|number|boolean)[] one for each row
---@param from hash.Source
---@param rules hash.LabelRules
---@return hash.Lists
function labels.from_values(values, from, rules)
  local is_missing, known, lists = {}, {}, {}
  for _, text in ipairs(source.split(rules.missing or USUAL_MISSING, ",")) do
    is_missing[text] = true
  end
  for row, value in ipairs(values) do
    local list, problem = known[value], nil
    if not list then
      list, problem = list_of(value, rules, is_missing)
    end
    lists[row] = list or source.fail_at(from, row, 1, problem)
    if value == value then
      known[value] = list
    end
  end
  return lists
end

---One-hot or multi-hot labels.
---@param matrix gk.Tensor [N, C] of 0 and 1
---@param names string[] of its columns
---@param from hash.Source
---@param rules hash.LabelRules
---@return hash.Lists
function labels.from_indicators(matrix, names, from, rules)
  local x = matrix:to("f32")
  local is_wrong = x:ne(0) & x:ne(1)
  local row, column = source.first_of(rules.are_optional and is_wrong & ~x:isnan() or is_wrong)
  if row then
    local problem = "is %s, but labels in several columns must be 0 or 1"
    source.fail_at(from, row, column, problem:format(source.number(matrix[row][column]:item())))
  end
  local lists, places = {}, x:eq(1):nonzero():transpose(1, 2):totable()
  for i = 1, #x do
    lists[i] = {}
  end
  for i, at in ipairs(places[1]) do
    table.insert(lists[at + 1], names[places[2][i] + 1])
  end
  return lists
end

---The names of one-hot columns that have no header: those of the training's, or their numbers from
---0, as whole-number labels have them.
---@param count integer
---@param schema? hash.Schema
---@return string[]
function labels.name_indicators(count, schema)
  local names = schema and schema.indicators or {}
  if #names ~= count then
    names = {}
    for i = 1, count do
      names[i] = tostring(i - 1)
    end
  end
  return names
end

-- ---- From lists of names to tensors, and back ----

---@param names string[]
---@return table<string, integer> ids from 0
local function ids_of(names)
  local ids = {}
  for i, name in ipairs(names) do
    ids[name] = i - 1
  end
  return ids
end

---@param lists hash.Lists
---@param names string[]
---@return gk.Tensor ids i64 [N, the longest list], with -1 for a gap or an unknown name
function labels.as_ids(lists, names)
  local ids, width, flat = ids_of(names), 1, {}
  for _, list in ipairs(lists) do
    width = math.max(width, #list)
  end
  for _, list in ipairs(lists) do
    for i = 1, width do
      flat[#flat + 1] = ids[list[i]] or -1
    end
  end
  return gk.tensor(flat, { dtype = "i64" }):reshape({ #lists, width })
end

---@param lists hash.Lists
---@param names string[]
---@return gk.Tensor sets i64 [N, W], where id k is bit k % 64 of word k // 64
function labels.as_sets(lists, names)
  local ids, words, flat = ids_of(names), math.max((#names + WORD_BITS - 1) // WORD_BITS, 1), {}
  for row, list in ipairs(lists) do
    local first = (row - 1) * words + 1
    for at = first, row * words do
      flat[at] = 0
    end
    for _, name in ipairs(list) do
      if ids[name] then
        local at = first + ids[name] // WORD_BITS
        flat[at] = flat[at] | 1 << ids[name] % WORD_BITS
      end
    end
  end
  return gk.tensor(flat, { dtype = "i64" }):reshape({ #lists, words })
end

---Whole numbers in their order, then texts in theirs.
---@param a string
---@param b string
---@return boolean
local function comes_before(a, b)
  local x, y =
    tonumber(a:match("^%-?%d+$")) or math.huge, tonumber(b:match("^%-?%d+$")) or math.huge
  return x < y or x == y and a < b
end

---The training's labels as ids or, unless every row has exactly one, as sets.
---@param lists hash.Lists
---@param from hash.Source
---@return gk.Tensor labels i64: [N] of ids, or [N, W] of sets
---@return string[] names
function labels.number(lists, from)
  local names, seen, odd_row = {}, {}, nil
  for row, list in ipairs(lists) do
    odd_row = odd_row or #list ~= 1 and row or nil
    for _, name in ipairs(list) do
      names[#names + 1], seen[name] = not seen[name] and name or nil, true
    end
  end
  table.sort(names, comes_before)
  if not odd_row then
    return labels.as_ids(lists, names):reshape({ -1 }), names
  elseif #names > MOST_IN_SETS then
    local problem =
      "has %d labels; unless every row has one, there may be %d different ones, not %d"
    source.fail_at(from, odd_row, nil, problem:format(#lists[odd_row], MOST_IN_SETS, #names))
  end
  return labels.as_sets(lists, names), names
end

---Two names that differ only in letter case or a final full stop, as slips of typing do.
---@param names string[]
---@return string? first
---@return string? second
function labels.find_lookalikes(names)
  local seen = {}
  for _, name in ipairs(names) do
    local key = name:lower():gsub("%.$", "")
    if seen[key] and #key > 1 then -- a and A are classes of handwriting
      return seen[key], name
    end
    seen[key] = name
  end
end

---@param lists hash.Lists
---@param names string[]
---@return string[] unknown the labels that are not among the names, in quotes
function labels.find_unknown(lists, names)
  local ids, unknown = ids_of(names), {}
  for _, list in ipairs(lists) do
    for _, name in ipairs(list) do
      unknown[#unknown + 1], ids[name] = not ids[name] and source.quoted(name) or nil, -1
    end
  end
  return unknown
end

---The reverse of labels.number.
---@param numbered gk.Tensor
---@param names string[]
---@return hash.Lists
function labels.as_lists(numbered, names)
  local lists = numbered:totable()
  for row, value in ipairs(lists) do
    lists[row] = { math.type(value) and names[value + 1] or nil }
    for id = 0, math.type(value) and -1 or #names - 1 do
      if value[id // WORD_BITS + 1] >> id % WORD_BITS & 1 == 1 then
        table.insert(lists[row], names[id + 1])
      end
    end
  end
  return lists
end

return labels
