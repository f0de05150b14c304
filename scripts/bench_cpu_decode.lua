-- Times model:generate on the CPU, beside the speed at which the same threads can read memory.
local gk = require("gk")

local here = arg[0]:match("(.*)/") or "."
local flags = dofile(here .. "/lib/flags.lua")
local shell = dofile(here .. "/text/shell.lua")

local USAGE = [[
usage: gk scripts/bench_cpu_decode.lua FOLDER [--quantize F] [--prompt N] [--tokens N] [--samples N]

  FOLDER       a model, which is loaded in bf16
  --quantize F fp8 or mxfp4, for the weights that this format usually covers
  --prompt N   tokens of the prompt (default: 256)
  --tokens N   greedy tokens to decode after the first (default: 128)
  --samples N  rounds (default: 5); that with the median share of the bandwidth is reported

The read bandwidth comes from bench/read_bandwidth.c, which is built with cc. A round takes the
mean of a run before it and one after it.]]

local settings = { prompt = 256, tokens = 128, samples = 5 }
local COUNT = flags.integer(1, 1000000)
local FLAGS =
  { prompt = COUNT, tokens = COUNT, samples = COUNT, quantize = flags.choice({ "fp8", "mxfp4" }) }

---A token reads all the parameters, but for the experts that it does not choose, and the table of
---embeddings unless the head shares it.
---@param model gk.Model
---@return number
local function bytes_of_token(model)
  local shares, bytes = { [model.embed.weight] = 0 }, 0
  shares[model.head.weight] = 1
  for _, block in ipairs(model.blocks) do
    local mlp = block.mlp
    for _, name in ipairs(mlp.top_k and { "up", "down", "up_bias", "down_bias" } or {}) do
      if mlp[name] then
        shares[mlp[name]] = mlp.top_k / mlp[name]:size(1)
      end
    end
  end
  for _, parameter in ipairs(model:parameters({ all = true })) do
    bytes = bytes + (shares[parameter.value] or 1) * parameter.value:nbytes()
  end
  return bytes
end

---@return number bytes a second
local function read_bandwidth()
  local program = os.tmpname()
  local source = shell.quoted(here .. "/bench/read_bandwidth.c")
  local command = "cc -O3 -march=native -D_GNU_SOURCE -pthread %s -o %s && %s %d"
  local quoted = shell.quoted(program)
  local pipe = assert(io.popen(command:format(source, quoted, quoted, gk.info().processors)))
  local bandwidth = pipe:read("n")
  pipe:close()
  os.remove(program)
  return bandwidth or error("cannot build and run read_bandwidth.c", 0)
end

---@param model gk.Model
---@param prompt integer[]
---@return number prompt_seconds up to the first token
---@return number decoding_seconds for the others
local function time(model, prompt)
  local count = 0
  local resume = coroutine.wrap(function()
    local options = { max_tokens = 1 + settings.tokens, temperature = 0, stop = {} }
    function options.on_token()
      count = count + 1
      return count > 1 or coroutine.yield()
    end
    model:generate({ prompt }, options)
  end)
  local once = { samples = 1, warmup = 0, cold = false }
  return gk.time(resume, once), gk.time(resume, once)
end

local function main()
  local paths = flags.read(arg, FLAGS, settings)
  if not paths then
    return print(USAGE)
  elseif #paths ~= 1 then
    error("give one FOLDER\n" .. USAGE, 0)
  end
  gk.set_device("cpu")
  gk.seed(0)
  local model = gk.models.load(paths[1], { dtype = "bf16", quantize = settings.quantize })
  local prompt = gk.randint(model.vocabulary, { settings.prompt }):totable()
  local bytes, before, rounds = bytes_of_token(model), read_bandwidth(), {}
  for i = 1, settings.samples do
    local first, rest = time(model, prompt)
    local after = read_bandwidth()
    rounds[i] =
      { first = first, decoded = settings.tokens / rest, bandwidth = (before + after) / 2 }
    before = after
  end
  table.sort(rounds, function(a, b)
    return a.decoded / a.bandwidth < b.decoded / b.bandwidth
  end)
  local median = rounds[math.ceil(#rounds / 2)]
  local first, decoded, bandwidth = median.first, median.decoded, median.bandwidth
  print(("%8.1f tokens/s  prompt of %d"):format(settings.prompt / first, settings.prompt))
  print(("%8.1f tokens/s  decoding %d more"):format(decoded, settings.tokens))
  print(("%8.1f MB        of weights for each token"):format(bytes / 1e6))
  print(("%8.1f GB/s      of weights in decoding"):format(bytes * decoded / 1e9))
  print(
    ("%8.1f GB/s      read bandwidth of %d threads"):format(bandwidth / 1e9, gk.info().processors)
  )
  print(("%8.1f %%         of it in decoding"):format(100 * bytes * decoded / bandwidth))
end

local ok, problem = pcall(main)
if not ok then
  io.stderr:write("bench_cpu_decode: ", problem, "\n")
  os.exit(2, true)
end
