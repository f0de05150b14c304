-- Draws several layouts, and times attention on each. A pattern of your own takes one more entry
-- in PATTERNS.
local gk = require("gk")
local flags = dofile((arg[0]:match("^(.*)/") or ".") .. "/lib/flags.lua")
local L = gk.layout

local USAGE = [[
usage: gk [--device NAME] scripts/patterns.lua [PATTERN ...] [flags]

  PATTERN         %s (default: all)
  --length N      of the sequence (default 16384 on a GPU, 1024 on a CPU)
  --heads N       (default 16 on a GPU, 2 on a CPU)
  --head-size N   (default 128 on a GPU, 64 on a CPU)
  -h, --help      print this

The inputs are bf16 on a GPU, and f32 on a CPU.]]

local SHORTEST, LONGEST = 16, 1048576
local PICTURE_HEIGHT = 16

---Each builder takes the number of rows, the block size, and a sixteenth of the rows.
---@type {[1]: string, [2]: fun(rows: integer, block: integer, span: integer): gk.Layout}[]
local PATTERNS = {
  {
    "causal",
    function(rows, block)
      return L.causal({ rows = rows, block = block })
    end,
  },
  {
    "window",
    function(rows, block, span)
      return L.window({ rows = rows, block = block, left = 2 * span - 1, right = 0 })
    end,
  },
  {
    "sinks",
    function(rows, block, span)
      return L.sink_window({ rows = rows, block = block, left = 2 * span - 1, sinks = span })
    end,
  },
  {
    "documents",
    function(rows, block, span)
      local lengths = { 5 * span, 2 * span, 6 * span, rows - 13 * span }
      local shape = { rows = rows, block = block }
      return L.causal(shape) & L.documents({ lengths = lengths, block = block })
    end,
  },
  {
    "prefix",
    function(rows, block, span)
      return L.prefix({ rows = rows, block = block, length = 4 * span })
    end,
  },
  {
    "bigbird",
    function(rows, block)
      return L.bigbird({ rows = rows, block = block, global = 1, seed = 0 })
    end,
  },
  {
    "chunks", -- a query sees its own chunk so far, and the start of every chunk before
    function(rows, block, span)
      return L.from_ranges(function(row)
        local own = row - (row - 1) % (4 * span)
        local ranges = { own, row }
        for start = 1, own - 1, 4 * span do
          table.move({ start, start + span - 1 }, 1, 2, #ranges + 1, ranges)
        end
        return ranges
      end, { rows = rows, block = block })
    end,
  },
}

-- ---- Flags ----

local names, builders = {}, {}
for i, pattern in ipairs(PATTERNS) do
  names[i], builders[pattern[1]] = pattern[1], pattern[2]
end

---@param format string
---@param ... any
local function refuse(format, ...)
  io.stderr:write("patterns: ", format:format(...):gsub("%c", "?"), "\n")
  os.exit(1, true)
end

---@type table<string, flags.Flag>
local FLAGS = {
  length = flags.integer(SHORTEST, LONGEST),
  heads = flags.integer(1, 1024),
  ["head-size"] = flags.integer(1, 256),
}

---@param words string[]
---@param sizes table<string, integer> by flag: the defaults, which it replaces
---@return string[] chosen
local function read_flags(words, sizes)
  local ok, chosen = pcall(flags.read, words, FLAGS, sizes)
  if not ok then
    refuse("%s", chosen)
  elseif not chosen then
    print(USAGE:format(table.concat(names, ", ")))
    os.exit(0, true)
  end
  for _, word in ipairs(chosen) do
    if not builders[word] then
      refuse("%s is neither a pattern nor a flag; --help lists them", word)
    end
  end
  return #chosen > 0 and chosen or names
end

-- ---- Timing ----

---@param layout gk.Layout
---@param shape integer[] of q, k and v
---@param dtype gk.Dtype
---@return number forward seconds
---@return number backward seconds
local function time_attention(layout, shape, dtype)
  local function noise()
    return gk.randn(shape, { dtype = dtype })
  end
  local q, k, v, dy = noise(), noise(), noise(), noise()
  local options = { samples = 5, warmup = 1, lead = 1e-3 }
  local function forward()
    return gk.attention.forward(q, k, v, layout)
  end
  local _, ctx = forward()
  return gk.time(forward, options), gk.time(function()
    gk.attention.backward(ctx, dy)
  end, options)
end

local on_cpu = gk.device() == "cpu"
local sizes = {
  length = on_cpu and 1024 or 16384,
  heads = on_cpu and 2 or 16,
  ["head-size"] = on_cpu and 64 or 128,
}
local chosen = read_flags(arg, sizes)
local length, heads, head_size = sizes.length, sizes.heads, sizes["head-size"]
local dtype, block = on_cpu and "f32" or "bf16", on_cpu and 32 or 128

io.stdout:setvbuf("line")
local rows = {}
for i, bar in gk.progress(#chosen, { unit = "patterns" }) do
  local name = chosen[i]
  local layout <close> = builders[name](length, block, math.floor(length / 16))
  bar:set_note(name)
  bar:print(("%s: %s\n"):format(name, layout:picture({ height = PICTURE_HEIGHT })))
  local ok, forward, backward =
    pcall(gk.scope, time_attention, layout, { 1, heads, length, head_size }, dtype)
  if not ok then
    bar:close()
    refuse("%s", tostring(forward):gsub("^.-%.lua:%d+: ", ""))
  end
  -- Forward has two GEMMs over the present elements, and backward five.
  local flops = 14 * layout:elements() * heads * head_size
  rows[i] = ("%-12s%7.1f%%%12.3f%13.3f%10.3f"):format(
    name,
    100 * layout:density(),
    forward * 1e3,
    backward * 1e3,
    flops / (forward + backward) / 1e12
  )
end

local info = gk.info()
local title = "%s, %s path: %d heads of %d in %s, over %d positions"
print(title:format(info.model, info.last_path, heads, head_size, dtype, length))
print("pattern      density  forward ms  backward ms   TFLOP/s")
print(table.concat(rows, "\n"))
