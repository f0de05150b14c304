-- Generating with a layer that cannot use a paged cache, such as a script's attention. Prompts of
-- one length run as a batch, and the batches one after another, so no padding or mask can change a
-- result. A token costs one `decode` of each block or, if a layer has none, a whole forward pass.
local gk, internal = ...
local Block = internal.load("models/block")
local Decoder = internal.load("models/decoder")
local layouts = internal.load("models/layouts")
local scopes = internal.load("models/scopes")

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

---A sequence that has ended goes on unseen.
---@param batch gk.Sequence[]
local function run_batch(model, batch, run)
  local rows, open, layout = {}, #batch, run.options.layout
  for i, sequence in ipairs(batch) do
    rows[i] = table.move(sequence.ids, 1, #sequence.ids, 1, {})
  end
  local caches <close> = setmetatable({ is_built_in = scopes.is_built_in(model) }, Caches)
  local logits_after = can_decode(model)
      and decoding(model, layout, #rows[1] + batch[1].count - 1, caches)
    or recomputing(model, layout)
  local function next_ids()
    local ids <close> = run.sample_for(batch, logits_after(rows))
    return ids:totable()
  end
  while open > 0 do
    for i, id in ipairs(scopes.call(caches.is_built_in, next_ids)) do
      table.insert(rows[i], math.max(id, 0))
      if not batch[i].has_ended and not run.emit(batch[i], id) then
        open = open - 1
      end
    end
  end
end

---@param model gk.Model
---@param run gk.GenerateRun
return function(model, run)
  local batches, by_length = {}, {}
  for _, sequence in ipairs(run.sequences) do
    local batch = by_length[#sequence.ids]
    if not batch or #batch == run.options.max_batch then
      batch = {}
      batches[#batches + 1], by_length[#sequence.ids] = batch, batch
    end
    table.insert(batch, sequence)
  end
  for _, batch in ipairs(batches) do
    run_batch(model, batch, run)
  end
end
