-- model:generate. Prompts of one length run as a batch, and the batches one after another, so no
-- padding or mask can change a result. A token costs one `decode` of each block or, if a layer has
-- none, a whole forward pass.
local gk, internal = ...
local Block = internal.load("models/block")
local check = internal.load("check")
local Decoder = internal.load("models/decoder")
local layouts = internal.load("models/layouts")
local sampling = internal.load("models/sampling")
local scopes = internal.load("models/scopes")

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

local OPTIONS = {
  max_tokens = { check.size },
  temperature = { check.non_negative, 1 },
  top_k = { check.size, 0 },
  top_p = { check.share, 1 },
  seed = { check.number_reader("an integer", math.tointeger) },
  stop = { check.array },
  layout = { check.optional_layout },
  on_token = { check.func },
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

-- ---- The logits after a batch's latest tokens ----

---A subclass with its own forward cannot use the decode that it inherits.
local function has_decode(layer)
  local holder = scopes.unwrapped(layer)
  while type(holder) == "table" and not rawget(holder, "decode") do
    if rawget(holder, "forward") then
      return false
    end
    holder = holder == scopes.unwrapped(layer) and getmetatable(holder)
      or (getmetatable(holder) or {}).__index
  end
  return type(holder) == "table" and layer.cache ~= nil
end

local function can_decode(model)
  for _, block in ipairs(model.blocks) do
    local is_own = scopes.unwrapped(block).decode == Block.decode
    if not has_decode(block) or is_own and not has_decode(block.attention) then
      return false
    end
  end
  return model.forward == Decoder.forward
end

local function cut(layout, length)
  return layout and layout:narrow(2, 1, length):narrow(3, 1, length)
end

---@return fun(rows: integer[][]): gk.Tensor
local function recomputing(model, layout)
  return function(rows)
    return model(rows, { layout = cut(layout, #rows[1]), last = true })
  end
end

---One query with no window sees every key, which needs no layout.
---@return fun(rows: integer[][]): gk.Tensor
local function decoding(model, layout, capacity, caches)
  local by_block, done = layouts.of_blocks(model, capacity, cut(layout, capacity)), 0
  local function decode(block, i, x)
    if not caches[i] then
      caches[i] = gk.keep(block:cache(x:size(1), capacity, { dtype = x:dtype() }))
    end
    local sees_all = x:size(2) == 1 and not layout and not model.windows[i]
    return block:decode(x, not sees_all and by_block[i] or nil, caches[i])
  end
  return function(rows)
    local fresh = {}
    for i, row in ipairs(rows) do
      fresh[i] = table.move(row, done + 1, #row, 1, {})
    end
    done = #rows[1]
    local x = model.embed(fresh) * model.embedding_scale
    x = scopes.chain(model.blocks, 1, x, false, decode)
    return model.head(model.norm(x:narrow(2, #fresh[1], 1)) * model.logit_scale)
  end
end

-- ---- The loop ----

---The caches of gk's own layers are freed at once, however a batch ends.
local Caches = {}

function Caches:__close()
  for _, cache in ipairs(self.is_built_in and self or {}) do
    for _, value in pairs(cache) do
      local _ <close> = gk.type(value) and value or nil
    end
  end
end

---@class gk.GenerateBatch
---@field sequences integer[] their places among the prompts
---@field rows integer[][] which grow. One that has ended goes on unseen
---@field count integer of new tokens

---@param batch gk.GenerateBatch
local function run_batch(model, batch, options, run)
  local rows, has_ended, open = batch.rows, {}, #batch.rows
  local caches <close> = setmetatable({ is_built_in = scopes.is_built_in(model) }, Caches)
  local logits_after = can_decode(model)
      and decoding(model, options.layout, #rows[1] + batch.count - 1, caches)
    or recomputing(model, options.layout)
  local function next_ids()
    local uniforms = {}
    for i, sequence in ipairs(batch.sequences) do
      uniforms[i] = run.generators[sequence]()
    end
    return sampling.choose(logits_after(rows):squeeze(2), options, uniforms)
  end
  for _ = 1, batch.count do
    for i, id in ipairs(scopes.call(caches.is_built_in, next_ids)) do
      local sequence = batch.sequences[i]
      table.insert(rows[i], math.max(id, 0))
      if not has_ended[i] then
        if id < 0 then
          local format = "the logits of prompts[%d] are NaN or infinite at its token %d"
          check.fail(WHO, format .. "; if f16 has overflowed, use bf16 or f32", sequence, #rows[i])
        end
        local new = run.results[sequence]
        new[#new + 1] = not run.stops[id] and id or nil
        if run.stops[id] or options.on_token and options.on_token(sequence, id) == false then
          has_ended[i], open = true, open - 1
        end
      end
    end
    if open == 0 then
      return
    end
  end
end

---@param model gk.Model
---@param prompts any
---@param given gk.GenerateOptions?
---@return integer[][]
return function(model, prompts, given)
  local options = check.options(WHO, given, OPTIONS)
  local run = { results = {}, stops = stop_set(model, options) }
  local rows, batches, by_length = {}, {}, {}
  prompts = gk.type(prompts) == "tensor" and prompts:totable() or prompts
  for i, prompt in ipairs(check.array(WHO, "prompts", prompts)) do
    local ids, count = read_prompt(model, ("prompts[%d]"):format(i), prompt, options)
    if not by_length[#ids] then
      by_length[#ids] = { sequences = {}, rows = {}, count = count }
      table.insert(batches, by_length[#ids])
    end
    table.insert(by_length[#ids].sequences, i)
    table.insert(by_length[#ids].rows, ids)
    rows[i], run.results[i] = ids, {}
  end
  local seed = options.seed
    or sampling.is_greedy(options) and 0
    or gk.randint(1 << 62, {}, { device = "cpu" }):item()
  run.generators = sampling.generators(math.tointeger(seed), rows)
  for _, batch in ipairs(options.max_tokens ~= 0 and batches or {}) do
    run_batch(model, batch, options, run)
  end
  return run.results
end
