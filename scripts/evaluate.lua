-- Measures a model's perplexity on a text, and its speed, under several patterns of attention.
local gk = require("gk")

local here = arg[0]:match("^(.*)/") or "."
local Folder = dofile(here .. "/text/folder.lua")
local batches = dofile(here .. "/text/batches.lua")
local command = dofile(here .. "/text/command.lua")
local console = dofile(here .. "/lib/console.lua")
local files = dofile(here .. "/text/files.lua")
local flags = dofile(here .. "/lib/flags.lua")
local patterns = dofile(here .. "/lib/patterns.lua")

local CONTEXT, GPU_BATCH_TOKENS = 2048, 16384
local MOST_BYTES_PER_TOKEN = 256 -- on average: --tokens bounds how much of a file is read

local USAGE = ([[
usage: gk [--device NAME] scripts/evaluate.lua FOLDER TEXT_FILE [flags]

Gives the perplexity of the model in FOLDER on TEXT_FILE, and its speed, for each pattern.

  --pattern A,B,...    of attention, such as causal,window:256,sinks:256 (default causal)
  --context N          the text is read in sequences of this length (default %d)
  --tokens N           predict only the first N tokens (default: all)
  --batch N            sequences at a time (default 1 on a CPU, and %d tokens on a GPU)
  --dtype TYPE         f32, bf16 or f16 (default bf16 on a GPU, f32 on a CPU)
%s
  --plot FILE.svg      save the plot of perplexity against position as a picture too
  -h, --help           print this

%s]]):format(CONTEXT, GPU_BATCH_TOKENS, command.QUANTIZE_HELP, patterns.HELP)

---@type table<string, flags.Flag>
local FLAGS = {
  pattern = {
    read = function(word)
      local list = {}
      for name in (word .. ","):gmatch("%s*(.-)%s*,") do
        list[#list + 1] = patterns.parse(name) or false
        if not list[#list] then
          return nil
        end
      end
      return list
    end,
    expected = "names with commas between them, each " .. patterns.flag.expected,
  },
  context = command.count,
  tokens = command.count,
  batch = command.count,
  dtype = command.dtype,
  quantize = command.quantize,
  ["quantize-targets"] = flags.text,
  ["fp8-activations"] = flags.switch,
  plot = flags.svg_name,
}

-- ---- Measuring ----

---Batches of sequences of one length, so that none is padded.
---@param pieces text.Piece[]
---@param size integer
---@return text.Row[][]
local function group(pieces, size)
  local groups = {}
  for i, piece in ipairs(pieces) do
    if i == 1 or #groups[#groups] == size or piece.length ~= pieces[i - 1].length then
      groups[#groups + 1] = {}
    end
    table.insert(groups[#groups], { piece })
  end
  return groups
end

---@class evaluate.Result
---@field pattern patterns.Pattern
---@field density number of a whole sequence
---@field seconds number
---@field sums number[] of the losses at each position in a sequence

---@param model gk.Model
---@param inputs text.Batch[] the first is the longest
---@param pattern patterns.Pattern
---@param bar gk.Progress
---@return evaluate.Result
local function measure(model, inputs, pattern, bar)
  local longest, layouts = inputs[1].ids:size(2), {}
  for _, batch in ipairs(inputs) do
    local length = batch.ids:size(2)
    layouts[length] = layouts[length] or patterns.layout(pattern, { rows = length })
  end
  local function losses_of(batch)
    local layout = layouts[batch.ids:size(2)]
    local options = { layout = layout, labels = batch.options.labels, reduction = "none" }
    return model(batch.ids, options):sum(1)
  end
  bar:set_note(pattern.name)
  gk.scope(losses_of, inputs[1]) -- the warm-up
  bar:advance(inputs[1].tokens)
  local sums = gk.zeros({ longest })
  local seconds = gk.time(function()
    for _, batch in ipairs(inputs) do
      local losses <close> = gk.scope(losses_of, batch)
      sums:narrow(1, 1, #losses):add_(losses)
      bar:advance(batch.tokens)
    end
  end, { samples = 1, warmup = 0 })
  local density = layouts[longest]:density()
  return { pattern = pattern, density = density, seconds = seconds, sums = sums:totable() }
end

-- ---- The report ----

local BANDS = 16

---@param pieces text.Piece[]
---@return integer[] counts of the labels at each position
local function count_labels(pieces)
  local counts = {}
  for _, piece in ipairs(pieces) do
    for i = 1, piece.length do
      counts[i] = (counts[i] or 0) + (i > #piece.start and 1 or 0)
    end
  end
  return counts
end

---@return number
local function mean_loss(sums, counts, first, last)
  local sum, count = 0, 0
  for i = first, last do
    sum, count = sum + sums[i], count + counts[i]
  end
  return sum / count
end

---A sparse pattern shows its cost from the position at which it starts to hide tokens.
---@param results evaluate.Result[]
---@param counts integer[]
---@return gk.Plot
local function plot_of(results, counts)
  local series, width = {}, math.ceil(#counts / BANDS)
  for i, result in ipairs(results) do
    series[i] = { x = {}, y = {}, label = result.pattern.name }
    for first = 1, #counts, width do
      local last = math.min(first + width - 1, #counts)
      table.insert(series[i].x, (first + last) / 2)
      table.insert(series[i].y, math.exp(mean_loss(result.sums, counts, first, last)))
    end
  end
  return gk.plot(series, { title = "perplexity", x_label = "position", log_y = true })
end

local function run(given, path, text_path)
  local folder, limit = Folder.open(path), given.tokens
  local context = folder:context(given.context, CONTEXT)
  local ids =
    folder:encode(files.read_text(text_path, limit and MOST_BYTES_PER_TOKEN * (limit + 64)))
  ids = limit and table.move(ids, 1, math.min(#ids, limit + 1), 1, {}) or ids
  local pieces = batches.cut({ { ids = ids } }, context, folder.start)
  if #pieces == 0 then
    console.fail("%s has only one token, so there is none to predict", text_path)
  elseif given.plot then
    console.check_writable("--plot", given.plot)
  end

  local options, info = command.model_options(given), gk.info()
  local model, weights = folder:load(options)
  local size = given.batch or info.device == "cpu" and 1 or math.ceil(GPU_BATCH_TOKENS / context)
  local inputs, tokens = {}, batches.total(pieces, "length")
  for i, rows in ipairs(group(pieces, size)) do
    inputs[i] = batches.make(rows)
  end
  local title = "%d tokens in sequences of %d, in %s on %s\n%s\n"
  console.say(
    title,
    batches.total(pieces, "count"),
    pieces[1].length,
    options.dtype,
    info.model,
    weights
  )
  console.say("pattern            density     loss  perplexity   tokens/s")

  local chosen, results = given.pattern or { patterns.parse("causal") }, {}
  local counts = count_labels(pieces)
  local bar <close> = gk.progress(#chosen * (tokens + inputs[1].tokens), { unit = "tokens" })
  for i, pattern in ipairs(chosen) do
    local result = gk.scope(measure, model, inputs, pattern, bar)
    local loss, form = mean_loss(result.sums, counts, 1, #counts), "%-18s%7.1f%%%9.4f%12.3f%11.0f"
    bar:print(
      form:format(pattern.name, 100 * result.density, loss, math.exp(loss), tokens / result.seconds)
    )
    io.stdout:flush()
    results[i] = result
  end
  local plot = plot_of(results, counts)
  console.say("\n%s", plot)
  if given.plot then
    plot:save_svg(given.plot)
    console.say("\nSaved the plot as %s.", console.printable(given.plot))
  end
end

local words = { "FOLDER", "TEXT_FILE" }
command.main({ name = "evaluate", usage = USAGE, flags = FLAGS, words = words, run = run })
