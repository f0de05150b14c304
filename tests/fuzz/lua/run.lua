-- Fuzzes the readers that are written in Lua. A reader may accept an input or refuse it, but must
-- not hang, leak, or fail with one of Lua's own messages. From the repository's root:
--
--   gk tests/fuzz/lua/run.lua TARGET FIRST_SEED LAST_SEED [SECONDS]
--
-- Each seed stands for one input, so a failure's seed, as both the first and the last, repeats it.
-- With no arguments, it lists the targets.
package.path = "tests/?.lua;" .. package.path
local gk = require("gk")
local is_unclear = require("misuse.is_unclear")
local mutate = require("fuzz.lua.mutate")
local targets = require("fuzz.lua.targets")

local ROOM = 64 << 20 -- for tensors, so that huge but valid sizes fail quickly
local MOST_SECONDS, MOST_LUA_KIB = 20, 512 << 10

-- Returns whether the input was accepted, and else the message.
local function attempt(target, input, number)
  local deadline, excess = os.clock() + MOST_SECONDS, nil
  debug.sethook(function()
    if os.clock() > deadline or collectgarbage("count") > MOST_LUA_KIB then
      excess = "it takes too much time or memory"
      debug.sethook()
      error(excess, 0)
    end
  end, "", 100000)
  local accepted, message = pcall(gk.scope, target.read, input, number)
  debug.sethook()
  if excess or not accepted and is_unclear(message) then
    return nil, excess or message
  end
  return accepted, message
end

local function live_bytes()
  collectgarbage()
  collectgarbage() -- a gradient becomes garbage only once its parameter has been collected
  gk.trim_memory()
  return gk.memory().live
end

local function shown(input)
  local is_json, text = pcall(gk.json.encode, input)
  return is_json and text or type(input) == "string" and ("%q"):format(input) or "with tensors"
end

local function fuzz(name, folder, first, last, seconds)
  local target = assert(targets[name], "there is no such target")(folder)
  gk.set_memory_limit(ROOM)
  for number, sample in ipairs(target.samples) do
    local accepted, message = attempt(target, sample, number)
    assert(accepted, ("sample %d is not valid: %s"):format(number, message))
  end
  local before, deadline = live_bytes(), os.time() + (seconds or math.huge)
  local counts = { accepted = 0, refused = 0, failed = 0 }
  for seed = first, last do
    gk.scope(function()
      math.randomseed(seed)
      local number = math.random(#target.samples)
      local input = mutate(target.samples[number], target.samples)
      local accepted, message = attempt(target, input, number)
      local outcome = accepted and "accepted" or accepted == false and "refused" or "failed"
      counts[outcome] = counts[outcome] + 1
      if outcome == "failed" then
        print(("seed %d: %s\n  input: %s"):format(seed, message, shown(input)))
      end
    end)
    if os.time() >= deadline then
      break
    end
  end
  local form = "%s: %d accepted, %d refused, %d failed"
  print(form:format(name, counts.accepted, counts.refused, counts.failed))
  assert(live_bytes() == before, "it leaks")
  return counts.failed == 0
end

if not arg[1] then
  local names = {}
  for name in pairs(targets) do
    names[#names + 1] = name
  end
  table.sort(names)
  return print(table.concat(names, "\n"))
end

gk.set_device("cpu")
local folder = assert(io.popen("mktemp -d")):read("l")
local first, last, seconds = tonumber(arg[2]), tonumber(arg[3]), tonumber(arg[4] or "")
local finished, result = xpcall(fuzz, debug.traceback, arg[1], folder, first, last, seconds)
os.execute(("rm -r '%s'"):format(folder))
assert(finished, result)
os.exit(result, true)
