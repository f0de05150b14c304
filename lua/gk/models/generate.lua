-- model:generate: its arguments, its draws, and what becomes of each token. batching.lua computes
-- the tokens, or unpaged.lua if a layer cannot use a paged cache.
local gk, internal = ...
local check = internal.load("check")
local paged = internal.load("models/paged")

local WHO = "generate"
local DEFAULT_TOKENS = 256

---@class gk.GenerateOptions
---@field max_tokens integer? new ones; 256 by default, or as many as the model's length leaves
---@field temperature number? 1 by default; 0 is greedy
---@field top_k integer? draws among so many likeliest tokens; 0, the default, means all
---@field top_p number? and among the fewest of those whose share of them reaches this; 1 by default
---@field seed integer? by default one is drawn from the CPU's generator
---@field stop integer[]? tokens that end a sequence; model.stop_tokens by default
---@field layout gk.Layout? at least as long as the longest prompt with its new tokens
---@field on_token (fun(sequence: integer, id: integer): boolean?)? false ends that sequence
---@field max_batch integer? the most sequences that run at once; 32 by default
---@field chunk integer? the most positions of prompts in one pass; 2048 by default

local OPTIONS = {
  max_tokens = { check.size },
  temperature = { check.non_negative, 1 },
  top_k = { check.size, 0 },
  top_p = { check.share, 1 },
  seed = { check.integer },
  stop = { check.array },
  layout = { check.optional_layout },
  on_token = { check.func },
  max_batch = { check.count, 32 },
  chunk = { check.count, 2048 },
}

-- ---- Arguments ----

---@return integer[] ids a copy
---@return integer count of new tokens
local function read_prompt(model, name, prompt, options)
  local ids = {}
  prompt = gk.type(prompt) == "tensor" and prompt:totable() or prompt
  for i, id in ipairs(check.array(WHO, name, prompt)) do
    ids[i] = math.type(id) and math.tointeger(id)
    if not (ids[i] and id >= 0 and id < model.vocabulary) then
      local format = "%s[%d] must be an id from 0 to %d, got %s"
      check.fail(WHO, format, name, i, model.vocabulary - 1, check.describe(id))
    end
  end
  local room, owner = model.max_length, "the model's"
  if options.layout and math.min(table.unpack(options.layout:shape(), 2)) < room then
    room, owner = math.min(table.unpack(options.layout:shape(), 2)), "the layout's"
  end
  local count = options.max_tokens or math.max(math.min(DEFAULT_TOKENS, room - #ids), 1)
  if #ids == 0 then
    check.fail(WHO, "%s is empty", name)
  elseif count > room - #ids then
    local format = "%s has %d tokens, and with max_tokens = %d that makes %.0f, but %s length is %d"
    check.fail(WHO, format, name, #ids, count, #ids + 0.0 + count, owner, room)
  end
  return ids, count
end

local function stop_set(model, options)
  local name, set = options.stop and "stop" or "stop_tokens", {}
  for i, id in ipairs(check.array(WHO, name, options.stop or model.stop_tokens)) do
    set[check.size(WHO, ("%s[%d]"):format(name, i), id)] = true
  end
  return set
end

-- ---- Sequences ----

---@class gk.Sequence
---@field number integer its place among the prompts
---@field ids integer[] the prompt, and then the new ones
---@field new integer[]
---@field count integer the most of those
---@field seed integer
---@field has_ended boolean?

---@class gk.GenerateRun
---@field options gk.GenerateOptions
---@field sequences gk.Sequence[]
---@field sample fun(logits: gk.Tensor, seeds: gk.Tensor, lengths: gk.Tensor): gk.Tensor
---@field sample_for fun(sequences: gk.Sequence[], logits: gk.Tensor): gk.Tensor
---@field emit fun(sequence: gk.Sequence, id: integer): boolean whether the sequence goes on

local GOLDEN = 0x9E3779B97F4A7C15

---SplitMix64's output function.
local function mix(z)
  z = (z ~ z >> 30) * 0xBF58476D1CE4E5B9
  z = (z ~ z >> 27) * 0x94D049BB133111EB
  return z ~ z >> 31
end

---A sequence's seed follows from the call's and from its prompt, so its neighbours in a batch
---change nothing. Equal prompts get different ones.
local function add_seeds(sequences, seed)
  local repeats = {}
  for _, sequence in ipairs(sequences) do
    local state = mix(seed + GOLDEN)
    for _, id in ipairs(sequence.ids) do
      state = mix(state + GOLDEN + id)
    end
    repeats[state] = (repeats[state] or 0) + 1
    sequence.seed = mix(state + repeats[state])
  end
end

---Both take logits of [rows, 1, vocabulary]. The second has its numbers from the host.
local function samplers(options)
  local function sample(logits, seeds, lengths)
    local rules =
      { temperature = options.temperature, top_k = options.top_k, top_p = options.top_p }
    rules.seeds, rules.positions = seeds, lengths
    return gk.sample(logits:squeeze(2), rules)
  end
  local function sample_for(sequences, logits)
    local seeds, lengths = {}, {}
    for i, sequence in ipairs(sequences) do
      seeds[i], lengths[i] = sequence.seed, #sequence.ids
    end
    return gk.scope(function()
      local numbers = gk.tensor({ seeds, lengths }, { dtype = "i64", device = logits:device() })
      return sample(logits, numbers[1], numbers[2])
    end)
  end
  return sample, sample_for
end

local function emitter(stops, on_token)
  return function(sequence, id)
    table.insert(sequence.ids, id)
    if id < 0 then
      local format = "the logits of prompts[%d] are NaN or infinite at its token %d"
      check.fail(
        WHO,
        format .. "; if f16 has overflowed, use bf16 or f32",
        sequence.number,
        #sequence.ids
      )
    end
    sequence.new[#sequence.new + 1] = not stops[id] and id or nil
    sequence.has_ended = stops[id]
      or on_token and on_token(sequence.number, id) == false
      or #sequence.new == sequence.count
    return not sequence.has_ended
  end
end

---@param model gk.Model
---@param prompts any
---@param given gk.GenerateOptions?
---@return integer[][]
return function(model, prompts, given)
  local options, sequences, results = check.options(WHO, given, OPTIONS), {}, {}
  local run = { options = options, sequences = sequences }
  run.emit = emitter(stop_set(model, options), options.on_token)
  run.sample, run.sample_for = samplers(options)
  prompts = gk.type(prompts) == "tensor" and prompts:totable() or prompts
  for i, prompt in ipairs(check.array(WHO, "prompts", prompts)) do
    local ids, count = read_prompt(model, ("prompts[%d]"):format(i), prompt, options)
    results[i] = {}
    sequences[i] = { number = i, ids = ids, count = count, new = results[i] }
  end
  local seed = options.seed
    or options.temperature == 0 and 0
    or gk.randint(1 << 62, {}, { device = "cpu" }):item()
  add_seeds(sequences, math.tointeger(seed))
  if #sequences > 0 and options.max_tokens ~= 0 then
    local is_paged = #model.blocks > 0 and not paged.obstacle(model)
    internal.load(is_paged and "models/batching" or "models/unpaged")(model, run)
  end
  return results
end
