-- Reads a script's command line: plain words, and flags as `--name value` or `--name=value`.
-- All words after `--` are plain.
local flags = {}

---@class flags.Flag
---@field read? fun(word: string): any gives nil for a wrong value
---@field expected? string completes "must be ..."
---@field is_switch? boolean in place of both: it takes no value, and its setting is true

---@param format string
---@param ... any
local function fail(format, ...)
  error(format:format(...):gsub("%c", "?"), 0)
end

---@param least integer
---@param most integer
---@return flags.Flag
function flags.integer(least, most)
  return {
    read = function(word)
      local number = math.tointeger(tonumber(word))
      return number and number >= least and number <= most and number or nil
    end,
    expected = ("a whole number from %d to %d"):format(least, most),
  }
end

---@param least number
---@param most number
---@return flags.Flag
function flags.number(least, most)
  return {
    read = function(word)
      local number = tonumber(word)
      return number and number >= least and number <= most and number + 0.0 or nil
    end,
    expected = ("a number from %g to %g"):format(least, most),
  }
end

---@param names string[]
---@return flags.Flag
function flags.choice(names)
  local known = {}
  for _, name in ipairs(names) do
    known[name] = name
  end
  return {
    read = function(word)
      return known[word]
    end,
    expected = "one of " .. table.concat(names, ", "),
  }
end

---@type flags.Flag
flags.switch = { is_switch = true }

---@type flags.Flag
flags.text = { read = tostring, expected = "text" }

---@type flags.Flag
flags.block_size = {
  read = function(word)
    local side = math.tointeger(tonumber(word))
    return side and side >= 1 and 128 % side == 0 and side or nil
  end,
  expected = "a power of two from 1 to 128",
}

---@type flags.Flag
flags.svg_name = {
  read = function(word)
    return word:lower():find("%.svg$") and word
  end,
  expected = "a name that ends in .svg",
}

---Reads the flag `word`. Its value follows an "=", or is taken from the front of `rest`.
---@param word string
---@param rest string[]
---@param known table<string, flags.Flag>
---@return string name
---@return any value
local function read_flag(word, rest, known)
  local name, value = word:match("^%-%-([^=]*)=(.*)$")
  name = name or word:match("^%-%-(.*)")
  if name == "device" then
    fail("--device is a flag of gk: put it before the script's name, or set GK_DEVICE")
  end
  local advice = word:find("%s") and "text that starts with - goes last, after --"
  local flag = known[name] or fail("%s is not a flag; %s", word, advice or "--help lists them")
  if flag.is_switch then
    return name, not value or fail('--%s takes no value, got "%s"', name, value)
  elseif not value and (not rest[1] or rest[1]:find("^%-%-")) then
    fail("%s needs a value", word)
  end
  value = value or table.remove(rest, 1)
  return name, flag.read(value) or fail('--%s must be %s, got "%s"', name, flag.expected, value)
end

---A wrong flag raises an error with no position.
---@param words string[]
---@param known table<string, flags.Flag> by name, without the dashes
---@param settings table<string, any> the defaults, which the flags replace
---@return string[]? plain the other words; nil if -h or --help asks for help
function flags.read(words, known, settings)
  local rest, plain = { table.unpack(words) }, {}
  while rest[1] do
    local word = table.remove(rest, 1)
    if word == "-h" or word == "--help" then
      return nil
    elseif word == "--" then
      return table.move(rest, 1, #rest, #plain + 1, plain)
    elseif word:find("^%-") then
      local name, value = read_flag(word, rest, known)
      settings[name] = value
    else
      plain[#plain + 1] = word
    end
  end
  return plain
end

return flags
