-- Times gk's ops. scripts/peers.py times the same cases in PyTorch, by the same method.
local gk = require("gk")

local FAMILIES = {
  "attention",
  "gather_lse",
  "gmm",
  "group_gemm",
  "group_norm",
  "moe",
  "sparse",
  "sparse_matmul",
  "sparse_softmax",
  "transformer",
}
local USAGE = ([[
usage: gk scripts/bench.lua [FAMILY ...] [--json FILE] [--match TEXT] [--samples N]

  FAMILY        %s (default: all)
  --json FILE   also write {case: microseconds}
  --match TEXT  only the cases whose name contains TEXT
  --samples N   timed calls of each case (default: 21)

Before each sample the caches are emptied, and the GPU idles while the host queues the work. The
median is reported. The cases are sized for a GPU; on a CPU they take minutes each.]]):format(
  table.concat(FAMILIES, ", ")
)

---@param message string
local function refuse(message)
  io.stderr:write("bench: ", message, "\n", USAGE, "\n")
  os.exit(2, true)
end

---@class bench.Settings
---@field families string[]
---@field json? string
---@field match string
---@field samples integer

---@param words string[]
---@return bench.Settings
local function read_flags(words)
  local settings, known = { families = {}, match = "", samples = "21" }, {}
  for _, family in ipairs(FAMILIES) do
    known[family] = true
  end
  local i = 1
  while words[i] do
    local word, flag = words[i], words[i]:match("^%-%-(.*)")
    if flag == "help" then
      print(USAGE)
      os.exit(0, true)
    elseif flag == "json" or flag == "match" or flag == "samples" then
      i = i + 1
      settings[flag] = words[i] or refuse(word .. " needs a value")
    elseif known[word] then
      table.insert(settings.families, word)
    else
      refuse(("unknown %s %q"):format(flag and "flag" or "family", word))
    end
    i = i + 1
  end
  local samples = math.tointeger(tonumber(settings.samples))
  if not samples or samples < 1 then
    refuse(("--samples must be a positive integer, got %q"):format(settings.samples))
  end
  return {
    families = #settings.families > 0 and settings.families or FAMILIES,
    json = settings.json,
    match = settings.match,
    samples = samples or 1,
  }
end

---@alias bench.Amount {flops: number?, bytes: number?, tokens: number?} one of them

---What a family's file is called with.
---@class bench.Bench
---@field wants fun(...: string): boolean whether any of these cases will be timed
---@field time fun(case: string, work: function, amount: bench.Amount)

local settings = read_flags(arg)
local entries = {}
local bench = {}

function bench.wants(...)
  for _, case in ipairs({ ... }) do
    if case:find(settings.match, 1, true) then
      return true
    end
  end
  return false
end

function bench.time(case, work, amount)
  if not bench.wants(case) then
    return
  end
  local seconds = gk.time(work, { samples = settings.samples, cold = true, lead = 1.7e-3 })
  local rate = amount.flops and ("%7.1f TFLOP/s"):format(amount.flops / seconds / 1e12)
    or amount.tokens and ("%7.0f tokens/s"):format(amount.tokens / seconds)
    or ("%7.2f TB/s"):format(amount.bytes / seconds / 1e12)
  print(("%-44s%10.1f us %s"):format(case, seconds * 1e6, rate))
  entries[#entries + 1] = (' "%s": %.1f'):format(case, seconds * 1e6)
end

-- Appending finds out now, and without harm, whether the file can be written.
if settings.json then
  local file, why = io.open(settings.json, "a")
  if not file then
    return refuse("cannot write " .. why)
  end
  file:close()
end

io.stdout:setvbuf("line")
print(("%s, %s kernels"):format(gk.info().model, gk.info().path))
gk.seed(0)
local folder = arg[0]:match("(.*)/") or "."
for _, family in ipairs(settings.families) do
  dofile(("%s/bench/%s.lua"):format(folder, family))(bench)
  gk.trim_memory()
end

if settings.json then
  local file = assert(io.open(settings.json, "w"))
  assert(file:write("{\n", table.concat(entries, ",\n"), "\n}\n"))
  assert(file:close())
end
