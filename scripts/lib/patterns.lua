-- The fixed patterns of attention that --pattern names, such as "window" or "sinks:256:4". None
-- lets a position see a later one. A pattern of your own takes one more entry in KINDS.
local gk = require("gk")
local L = gk.layout

local patterns = {}

---A pattern that goes by distance alone has `build`. One that counts from the start of a document
---has `ranges`: the first and last keys, in pairs, that a position sees. Both count from 1.
---@class patterns.Kind
---@field name string
---@field alias? string
---@field sizes integer[] the defaults of N and M
---@field about string what a position sees
---@field build? fun(rows: integer, block: integer, ...: integer): gk.Layout
---@field ranges? fun(position: integer, ...: integer): ...

---@class patterns.Pattern
---@field name string with all its sizes
---@field kind patterns.Kind
---@field sizes integer[]

local MOST_SIZE = 0x7FFFFFFF

---@type patterns.Kind[]
local KINDS = {
  {
    name = "causal",
    sizes = {},
    about = "all UNITS so far",
    build = function(rows, block)
      return L.causal({ rows = rows, block = block })
    end,
  },
  {
    name = "window",
    sizes = { 256 },
    about = "the last N UNITS",
    build = function(rows, block, n)
      return L.window({ rows = rows, block = block, left = n - 1, right = 0 })
    end,
  },
  {
    name = "sinks",
    alias = "sink_window",
    sizes = { 256, 4 },
    about = "the last N UNITS, and the first M",
    ranges = function(position, n, m)
      return 1, math.min(m, position), position - n + 1, position
    end,
  },
  {
    name = "strided",
    sizes = { 64 },
    about = "itself, the N UNITS before, and one in N before them",
    build = function(rows, block, n)
      return L.strided({ rows = rows, block = block, stride = n })
    end,
  },
  {
    name = "chunks",
    sizes = { 128 },
    about = "its own chunk of N UNITS so far, and the chunk before",
    ranges = function(position, n)
      return position - (position - 1) % n - n, position
    end,
  },
}

-- ---- Names ----

---@param word string a kind's name, and any of its sizes after colons
---@param firsts? table<string, integer> by kind, other defaults of N
---@return patterns.Pattern? pattern nil if the word names none
function patterns.parse(word, firsts)
  local name, rest = word:match("^([^:]*)(.*)$")
  for _, kind in ipairs(KINDS) do
    if name == kind.name or name == kind.alias then
      local sizes, count = { table.unpack(kind.sizes) }, 0
      sizes[1] = firsts and firsts[kind.name] or sizes[1]
      for digits in rest:gmatch(":([^:]*)") do
        local size = digits:find("^%d+$") and math.tointeger(tonumber(digits))
        count = count + 1
        if not (size and size >= 1 and size <= MOST_SIZE and sizes[count]) then
          return nil
        end
        sizes[count] = size
      end
      local full_name = table.concat({ kind.name, table.unpack(sizes) }, ":")
      return { name = full_name, kind = kind, sizes = sizes }
    end
  end
end

---What a position sees.
---@param pattern patterns.Pattern
---@param units string such as "tokens"
---@return string
function patterns.about(pattern, units)
  local words = { UNITS = units, N = pattern.sizes[1], M = pattern.sizes[2] }
  return (pattern.kind.about:gsub("%u+", words))
end

local forms, lines = {}, {}
for i, kind in ipairs(KINDS) do
  forms[i] = kind.name .. (":N:M"):sub(1, 2 * #kind.sizes)
  local default = kind.sizes[1] and (" (default %s)"):format(table.concat(kind.sizes, ":")) or ""
  lines[i] = ("  %-21s%s%s"):format(forms[i], kind.about:gsub("UNITS", "tokens"), default)
end

---For --help.
patterns.HELP = "The patterns, and what a token sees in each:\n" .. table.concat(lines, "\n")

---Reads a pattern's full name.
---@type flags.Flag
patterns.flag = {
  read = function(word)
    return (patterns.parse(word) or {}).name
  end,
  expected = ("one of %s, with sizes from 1"):format(table.concat(forms, ", ")),
}

-- ---- Layouts ----

---@param before integer the positions before the document
---@param ... integer ranges in the document
---@return integer? ...
local function shifted(before, first, last, ...)
  if first then
    return before + math.max(first, 1), before + last, shifted(before, ...)
  end
end

---The pattern in each of the documents that are packed into one sequence. They do not see each
---other, and what is left after them sees nothing and is not seen.
---@param pattern patterns.Pattern
---@param shape {rows: integer, block: integer?} the block is by default what suits the device
---@param lengths? integer[] of the documents; by default there is one
---@return gk.Layout
function patterns.layout(pattern, shape, lengths)
  local rows, block = shape.rows, shape.block or gk.device() == "cpu" and 32 or 128
  local kind, sizes = pattern.kind, pattern.sizes
  if kind.build then
    local whole = kind.build(rows, block, table.unpack(sizes))
    return lengths and whole & L.documents({ lengths = lengths, rows = rows, block = block })
      or whole
  end
  local before_row, before = {}, 0
  for _, length in ipairs(lengths or { rows }) do
    for row = before + 1, before + length do
      before_row[row] = before
    end
    before = before + length
  end
  return L.from_ranges(function(row)
    if before_row[row] then
      return shifted(before_row[row], kind.ranges(row - before_row[row], table.unpack(sizes)))
    end
  end, { rows = rows, block = block })
end

return patterns
