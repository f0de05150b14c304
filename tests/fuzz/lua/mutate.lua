-- Makes a wrong input from valid ones, by math.random. An input is a string, or a tree of tables
-- with the values of JSON and tensors. What one sample has may be grafted onto another.
local gk = require("gk")
local wrong_tensors = require("misuse.values").tensor

local NULL = gk.json.null

-- stylua: ignore
local VALUES = {
  NULL, true, false, 0, 1, -1, 2, 3, 7, 64, 257, 1 << 31, 1 << 40, math.maxinteger, math.mininteger,
  0.0, 2.0, 0.5, -0.5, 1e-300, 1e300, 0 / 0, math.huge, "", "x", "1", "%s%n%", "\0", "é",
  {}, gk.json.array({}), { 1 }, { -1, 1 << 40 }, { "x" }, { NULL }, { {} }, { x = 1 },
}

-- stylua: ignore
local PIECES = {
  "\0", "\n", "\r", "\t", " ", '"', "'", ",", ";", ":", "-", ".", "%", "\\", "{", "}", "[", "]",
  "|", "0", "1", "99999999999999999999", "e9", "é", "\u{FEFF}", "<s>", "<think>", "</think>",
  "{bos}", "{date %Q}", "<|im_end|>",
}

local function any_of(list)
  return list[math.random(#list)]
end

local function is_branch(value)
  return type(value) == "table" and value ~= NULL
end

local function copy(value)
  if not is_branch(value) then
    return value
  end
  local result = setmetatable({}, getmetatable(value))
  for key, item in pairs(value) do
    result[key] = copy(item)
  end
  return result
end

-- Sorted, so that a seed gives the same input in every process.
local function keys_of(branch)
  local keys = {}
  for key in pairs(branch) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    return tostring(a) < tostring(b)
  end)
  return keys
end

local function edited(text, donor)
  local first = math.random(#text + 1)
  local from = math.random(#donor + 1)
  local piece = any_of({
    "",
    any_of(PIECES),
    any_of(PIECES),
    string.char(math.random(0, 255)),
    donor:sub(from, from + math.random(40)),
  })
  local removed = any_of({ 0, 0, 1, 1, math.random(10), #text })
  return text:sub(1, first - 1) .. piece .. text:sub(first + removed)
end

-- A string is edited as often as not, a number is moved a little, and a tensor stays a tensor.
local function changed(value, donor)
  local stays_alike = math.random(2) == 1
  if gk.type(value) then
    local succeeded, made = pcall(any_of(wrong_tensors).make, value)
    return succeeded and made or nil
  elseif stays_alike and type(value) == "string" then
    local text = edited(value, type(donor) == "string" and donor or value)
    return utf8.len(text) and text or ""
  elseif stays_alike and type(value) == "number" then
    return any_of({ value + 1, value - 1, value * 2, value // 2, -value })
  end
  return copy(any_of(VALUES))
end

local function change_tree(tree, donor)
  donor = is_branch(donor) and donor or {}
  local keys = keys_of(math.random(3) == 1 and next(donor) and donor or tree)
  local key = keys[1] and any_of(keys) or 1
  local roll = math.random(6)
  if tree[key] == nil then
    tree[key] = copy(donor[key])
  end
  if is_branch(tree[key]) and math.random(8) > 1 then
    change_tree(tree[key], donor[key])
  elseif roll == 1 and math.type(key) then
    table.remove(tree, math.min(key, #tree))
  elseif roll == 1 then
    tree[key] = nil
  elseif roll == 2 and donor[key] ~= nil then
    tree[key] = copy(donor[key])
  else
    tree[key] = changed(tree[key], donor[key])
  end
end

-- Changes a copy of `sample` in up to three places.
return function(sample, samples)
  local input = copy(sample)
  for _ = 1, any_of({ 1, 1, 2, 3 }) do
    if type(input) == "string" then
      input = edited(input, any_of(samples))
    else
      change_tree(input, any_of(samples))
    end
  end
  return input
end
