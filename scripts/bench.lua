-- Times gk's ops. scripts/peers.py times the same cases in PyTorch, by the same method.
local gk = require("gk")

local folder = arg[0]:match("(.*)/") or "."
local flags = dofile(folder .. "/lib/flags.lua")

local FAMILIES = {
  "attention",
  "attention_decode",
  "attention_dynamic",
  "attention_shapes",
  "cpu",
  "cpu_hamming",
  "dense",
  "gather_lse",
  "gmm",
  "gmm_f32",
  "gmm_fp8",
  "group_gemm",
  "group_norm",
  "model",
  "model_decode",
  "model_quantized",
  "moe",
  "moe_decode",
  "moe_quantized",
  "scaling",
  "selected_attention",
  "sparse",
  "sparse_linear",
  "sparse_matmul",
  "sparse_softmax",
  "transformer",
}
local USAGE = ([[
usage: gk scripts/bench.lua [FAMILY ...] [--json FILE] [--match TEXT] [--samples N]

  FAMILY        %s (default: all)
  --json FILE   also write {case: microseconds}
  --match TEXT  only the cases whose name contains TEXT
  --samples N   timed calls of each case (default: 21); the slowest take at most 3

Before each sample the caches are emptied, and the GPU idles while the host queues the work. The
median is reported. The cases are sized for a GPU; on a CPU they take minutes each. The families cpu
and cpu_hamming are for the CPU alone, and leave the caches warm; the second reports the least CPU
time of at most 3 samples. In attention_dynamic and the families of whole models the GPU does not
idle first, so the host's time counts.]]):format(table.concat(FAMILIES, ", "))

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

---@type table<string, flags.Flag>
local FLAGS = { json = flags.text, match = flags.text, samples = flags.integer(1, 1000000) }

---@param words string[]
---@return bench.Settings
local function read_flags(words)
  local settings, known = { match = "", samples = 21 }, {}
  local ok, families = pcall(flags.read, words, FLAGS, settings)
  if not ok then
    refuse(families)
  elseif not families then
    print(USAGE)
    os.exit(0, true)
  end
  for _, family in ipairs(FAMILIES) do
    known[family] = true
  end
  for _, word in ipairs(families) do
    if not known[word] then
      refuse(("unknown family %q"):format(word))
    end
  end
  settings.families = #families > 0 and families or FAMILIES
  return settings
end

local LEAD_SECONDS, SLOW_SAMPLES = 1.7e-3, 3

---The work of one call, as at most one of flops, bytes and tokens, and how to time it.
---@class bench.Amount
---@field flops? number
---@field bytes? number
---@field tokens? number
---@field steps? integer a call is so many steps, and the time and the work are those of one
---@field warm? boolean leave the caches as they are
---@field no_lead? boolean count the time in which the host queues the work
---@field slow? boolean a call takes so long that one warm-up and a few samples do
---@field least_of? integer report the least CPU time, summed over the threads, of so many samples

---What a family's file is called with.
---@class bench.Bench
---@field wants fun(...: string): boolean whether any of these cases will be timed
---@field time fun(case: string, work: function, amount: bench.Amount): number? seconds, if timed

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

---@param work function
---@param amount bench.Amount
---@return number seconds
local function measure(work, amount)
  if amount.least_of then
    local least = math.huge
    for _ = 1, math.min(settings.samples, amount.least_of) do
      local start = os.clock()
      work()
      least = math.min(least, os.clock() - start)
    end
    return least
  end
  return gk.time(work, {
    samples = amount.slow and math.min(settings.samples, SLOW_SAMPLES) or settings.samples,
    warmup = amount.slow and 1 or nil,
    cold = not amount.warm,
    lead = amount.no_lead and 0 or LEAD_SECONDS,
  })
end

function bench.time(case, work, amount)
  if not bench.wants(case) then
    return
  end
  local seconds = measure(work, amount) / (amount.steps or 1)
  local rate = amount.flops and ("%7.1f TFLOP/s"):format(amount.flops / seconds / 1e12)
    or amount.tokens and ("%7.0f tokens/s"):format(amount.tokens / seconds)
    or amount.bytes and ("%7.2f TB/s"):format(amount.bytes / seconds / 1e12)
    or ""
  print(("%-44s%10.1f us %s"):format(case, seconds * 1e6, rate))
  entries[#entries + 1] = (' "%s": %.1f'):format(case, seconds * 1e6)
  return seconds
end

---gk.save knows other formats' endings: a name is free if both of its own formats may take it.
---@param path string
---@return boolean
local function suits_json(path)
  local ending = path:lower():match("%.(%w+)$")
  return (ending == nil or ending == "json" or ending == "txt")
    or pcall(gk.save, path, {}, { dry_run = true })
      and pcall(gk.save, path, gk.zeros({}), { dry_run = true })
end

-- Appending finds out now, and without harm, whether the file can be written.
if settings.json then
  if not suits_json(settings.json) then
    refuse(
      ("--json needs a writable path with no other format's ending, got %q"):format(settings.json)
    )
  end
  local file, why = io.open(settings.json, "a")
  if not file then
    return refuse("cannot write " .. why)
  end
  file:close()
end

io.stdout:setvbuf("line")
print(("%s, %s kernels"):format(gk.info().model, gk.info().path))
gk.seed(0)
for _, family in ipairs(settings.families) do
  dofile(("%s/bench/%s.lua"):format(folder, family))(bench)
  gk.trim_memory()
end

if #entries == 0 and settings.match ~= "" then
  refuse(("no case was timed whose name contains %q"):format(settings.match))
end
if settings.json then
  local file = assert(io.open(settings.json, "w"))
  assert(file:write("{\n", table.concat(entries, ",\n"), "\n}\n"))
  assert(file:close())
end
