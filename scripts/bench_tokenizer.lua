-- Times gk.tokenizer in CPU time, so that other work on the machine matters little.
local gk = require("gk")

local flags = dofile((arg[0]:match("(.*)/") or ".") .. "/lib/flags.lua")

local USAGE = [[
usage: gk scripts/bench_tokenizer.lua FOLDER [TEXT_FILE ...] [--samples N]

Times loading the folder's tokenizer.json, encoding each file, and encoding a million letters,
spaces and digits. Each time is the least of N samples (default: 5).]]

local settings = { samples = 5 }

---@param work function
---@param ... any
---@return number seconds
local function time(work, ...)
  local least = math.huge
  for _ = 1, settings.samples do
    local start = os.clock()
    gk.scope(work, ...)
    least = math.min(least, os.clock() - start)
    collectgarbage()
  end
  return least
end

local function main()
  local paths = flags.read(arg, { samples = flags.integer(1, 1000) }, settings)
  if not paths then
    return print(USAGE)
  end
  local tokenizer = gk.tokenizer.load(paths[1] or error("FOLDER is missing\n" .. USAGE, 0))
  print(("%8.3f s               load"):format(time(gk.tokenizer.load, paths[1])))
  local function report(name, text)
    local seconds = time(tokenizer.encode, tokenizer, text)
    print(("%8.3f s %7.1f MB/s  %s"):format(seconds, #text / seconds / 1e6, name))
  end
  for i = 2, #paths do
    local file <close>, why = io.open(paths[i], "rb")
    report(paths[i], file and file:read("a") or error(why or paths[i] .. ": cannot read it", 0))
  end
  report("a million letters", ("a"):rep(1000000))
  report("a million spaces", (" "):rep(1000000))
  report("a million digits", ("7"):rep(1000000))
end

local ok, problem = pcall(main)
if not ok then
  io.stderr:write("bench_tokenizer: ", problem, "\n")
  os.exit(2, true)
end
