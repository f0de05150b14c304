-- The command line of train_lm.lua: its flags, its output and its errors.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")

local cli = {
  say = console.say,
  printable = console.printable,
  check_writable = console.check_writable,
}

---@class lm.Flags
---@field text_file string?
---@field steps integer
---@field seed integer
---@field checkpoint string
---@field pattern string?
---@field parallel ("data"|"experts")?
---@field resume boolean?
---@field no_capture boolean?
---@field plot string?
---@field sizes table<string, integer> those that were given, by name

local DEFAULTS = { steps = 1500, seed = 0, checkpoint = "train_lm.safetensors" }

local USAGE = ([[
usage: gk [--device NAME] scripts/train_lm.lua [TEXT_FILE] [flags]

Trains a byte-level transformer of sparse attention and expert layers on TEXT_FILE or, with none,
on gk's own docs and sources. The last tenth of the text is held out.

  --steps N          train up to step N (default %d)
  --pattern NAME     of attention (default: the first below or, with --resume, the checkpoint's)
  --seed N           for the first weights and the batches of a new run (default %d)
  --checkpoint FILE  where the run is saved (default %s)
  --resume           go on from the checkpoint, with the losses of an unbroken run
  --no-capture       on a GPU, launch each step's kernels one by one, not as a graph
  --parallel KIND    under mpirun: the ranks divide the batch (data), or the experts too (experts)
  --plot FILE.svg    save the plot of the loss as a picture too
  -h, --help         print this

Without --resume a run starts afresh, and keeps the checkpoint before it as FILE.old.]]):format(
  DEFAULTS.steps,
  DEFAULTS.seed,
  DEFAULTS.checkpoint
)

-- ---- Output ----

local function fail(format, ...)
  console.quit("train_lm", format:format(...))
end

---Calls `fn`. Its error is one that the user can mend, so it ends the program with no traceback.
---@param fn function
---@param ... any
---@return any
function cli.try(fn, ...)
  local ok, result = pcall(fn, ...)
  if not ok then
    fail("%s", console.cause(result))
  end
  return result
end

---"0:42", or "1:05:09"
---@param seconds number
---@return string
function cli.duration(seconds)
  local whole = math.floor(seconds + 0.5)
  local hours, minutes = math.floor(whole / 3600), math.floor(whole / 60) % 60
  local start = hours > 0 and ("%d:%02d"):format(hours, minutes) or tostring(minutes)
  return ("%s:%02d"):format(start, whole % 60)
end

-- ---- Flags ----

local MOST = 1e12

local function whole_number(flag, word, least, most)
  least, most = least or 0, most or MOST
  local value = math.tointeger(tonumber(word))
  if not value or value < least or value > most then
    fail('%s must be a whole number from %d to %.7g, got "%s"', flag, least, most, word)
  end
  return value
end

local function as_given(_, word)
  return word
end

local function checkpoint_name(flag, word)
  local ending = word:lower():match("%.np[yz]$") or word:lower():match("%.json$")
  if ending then
    fail('%s names a safetensors file, so it cannot end in %s, got "%s"', flag, ending, word)
  end
  return word
end

local function picture_name(flag, word)
  if not word:lower():find("%.svg$") then
    fail('%s must name a file that ends in .svg, got "%s"', flag, word)
  end
  return word
end

local function parallel_kind(flag, word)
  if word ~= "data" and word ~= "experts" then
    fail('%s must be data or experts, got "%s"', flag, word)
  end
  return word
end

local READERS = {
  ["--steps"] = whole_number,
  ["--seed"] = whole_number,
  ["--checkpoint"] = checkpoint_name,
  ["--pattern"] = as_given,
  ["--plot"] = picture_name,
  ["--parallel"] = parallel_kind,
}
local SWITCHES = { ["--resume"] = "resume", ["--no-capture"] = "no_capture" }

---@param patterns lm.Patterns
---@param sizes lm.Size[]
local function print_help(patterns, sizes)
  cli.say("%s", USAGE)
  if sizes[1] then
    cli.say(
      "\nThe sizes. With --resume they are the checkpoint's, and only the last two can change:"
    )
  end
  for _, size in ipairs(sizes) do
    cli.say("  %-19s%s (default %s)", size.flag .. " N", size.about, size.rule or size.default)
  end
  cli.say("\nThe patterns, and what a byte sees in each:")
  for _, pattern in ipairs(patterns) do
    cli.say("  %-19s%s", pattern.name, pattern.about)
  end
  cli.say("A fixed pattern may have other sizes, as in window:64 or sinks:64:8.")
end

---The pattern of this name or, with none, the first.
---@param patterns lm.Patterns
---@param name string?
---@param source string where the name comes from, for the error
---@return lm.Pattern
function cli.pattern(patterns, name, source)
  local names, by_name = {}, {}
  for i, pattern in ipairs(patterns) do
    names[i], by_name[pattern.name] = pattern.name, pattern
  end
  name = name or names[1]
  local pattern = by_name[name] or patterns.fixed and patterns.fixed(name)
  if not pattern then
    fail('%s must be one of %s, got "%s"', source, table.concat(names, ", "), cli.printable(name))
  end
  return pattern --[[@as lm.Pattern]]
end

---Reads the flag `word` into `flags`. Its value follows an "=", or is the first of `rest`.
---@param sizes table<string, lm.Size> by flag
local function read_flag(flags, word, rest, sizes)
  local flag, value = word:match("^([^=]*)=(.*)$")
  flag = flag or word
  if SWITCHES[word] then
    flags[SWITCHES[word]] = true
  elseif READERS[flag] or sizes[flag] then
    value = value or table.remove(rest, 1) or ""
    if value == "" or value:find("^%-%-") then
      fail("%s needs a value", flag)
    end
    local size = sizes[flag]
    if size then
      flags.sizes[size.name] = whole_number(flag, value, size.least, size.most)
    else
      flags[flag:sub(3)] = READERS[flag](flag, value)
    end
  elseif flag == "--device" then
    fail("--device is a flag of gk: put it before the script's name, or set GK_DEVICE")
  else
    fail("%s is not a flag; --help lists them", word)
  end
end

---@param words string[]
---@param patterns lm.Patterns
---@param sizes? lm.Size[] a script copied from release 0.1 has no flags for its sizes
---@return lm.Flags
function cli.parse(words, patterns, sizes)
  local flags = setmetatable({ sizes = {} }, { __index = DEFAULTS })
  local rest, size_by_flag = { table.unpack(words) }, {}
  for _, size in ipairs(sizes or {}) do
    size_by_flag[size.flag] = size
  end
  while #rest > 0 do
    local word = table.remove(rest, 1)
    if word == "-h" or word == "--help" then
      print_help(patterns, sizes or {})
      os.exit(0)
    elseif word:find("^%-") then
      read_flag(flags, word, rest, size_by_flag)
    elseif flags.text_file then
      fail('it takes one text file, but got "%s" and "%s"', flags.text_file, word)
    else
      flags.text_file = word
    end
  end
  cli.pattern(patterns, flags.pattern, "--pattern")
  if gk.dist.size() > 1 and not flags.parallel then
    fail("%d ranks need --parallel data or --parallel experts", gk.dist.size())
  end
  return flags
end

return cli
