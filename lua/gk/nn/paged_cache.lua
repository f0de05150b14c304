-- gk.nn.PagedCache: the keys and values of all of a model's layers, for sequences that come and go.
--
-- A step has two halves. `reserve` runs on the host: it says which sequence each row of the batch
-- is, hands out pages, and uploads what has changed, which is mostly nothing. `advance` and
-- `attention` read the lengths and the page tables on the device, so a graph can hold them.
local gk, internal = ...
local check = internal.load("check")
local chunk_attention = internal.load("nn/paged_chunk")
local guards = internal.load("guards")
local new_pool = internal.load("nn/page_pool")

---@class gk.CacheStep
---@field sequences (gk.CachedSequence|false)[] by row
---@field before integer[] each row's length before the step
---@field counts integer[] of each row's new positions
---@field count integer the most of those
---@field longest integer of the sequences, after the step
---@field is_advanced boolean?
---@field layouts table those that chunks have made

---The keys and values of a model's attention layers, in pages, for sequences that come and go.
---@class gk.PagedCache
---@field _device string
---@field _pools gk.PagePool[] one for each window
---@field _pool_of gk.PagePool[] by layer
---@field _sequences table<any, gk.CachedSequence>
---@field _step gk.CacheStep?
---@field _numbers gk.Tensor? i32 [2, rows]: each row's length, and what `advance` adds to it
---@field _sent integer[][] the same on the host
---@field _is_freed boolean?
local Cache = { __name = "gk.PagedCache" }
Cache.__index = Cache

local LENGTHS, COUNTS = 1, 2
local MOST_LAYERS, MOST_POSITIONS = 10000, 1 << 29

-- gk.paged_attention serves a step with so few queries, or with no longer sequence.
local FEW_QUERIES, FEW_KEYS = 8, 128

local a_cache = check.reader("a paged cache", function(value)
  return getmetatable(value) == Cache
end)

---@type gk.Reader
local function open(who, name, value)
  if a_cache(who, name, value)._is_freed then
    check.fail(who, "the cache has been freed")
  end
  return value
end

local function up_to(most)
  local fits = check.number_reader("an integer from 1 to " .. most, function(value)
    return value >= 1 and value <= most
  end)
  return function(who, name, value)
    return check.count(who, name, fits(who, name, value))
  end
end

local a_length = up_to(MOST_POSITIONS)

local a_name = check.reader("a sequence's name, such as a number", function(value)
  return value and value == value
end)

-- ---- The host's half ----

local function on_host(who, self)
  if internal.is_recording() then
    check.fail(who, "it cannot be recorded; call it between the steps")
  end
  return open(who, "self", self)
end

---@return gk.CacheStep
local function read_step(who, self, names, counts)
  local step = { sequences = {}, before = {}, counts = {}, count = 0, longest = 0, layouts = {} }
  local rows = {}
  local each = type(counts) ~= "table" and a_length(who, "counts", counts == nil and 1 or counts)
  if #check.array(who, "sequences", names) == 0 then
    check.fail(who, "sequences is empty")
  elseif not each and #check.array(who, "counts", counts) ~= #names then
    check.fail(who, "counts must have an entry for each of %d sequences, got %d", #names, #counts)
  end
  for row, name in ipairs(names) do
    local sequence, count = false, 0 ---@type gk.CachedSequence|false, integer
    if name and rows[a_name(who, ("sequences[%d]"):format(row), name)] then
      check.fail(who, "sequences[%d] repeats sequences[%d]", row, rows[name])
    elseif name then
      sequence, rows[name] = self._sequences[name] or { length = 0 }, row
      count = each or a_length(who, ("counts[%d]"):format(row), counts[row])
      step.longest = math.max(step.longest, sequence.length + count)
    end
    step.sequences[row], step.counts[row] = sequence, count
    step.before[row] = sequence and sequence.length or 0
    step.count = math.max(step.count, each or count, 1)
  end
  for row, sequence in ipairs(step.sequences) do
    if sequence and sequence.length > 0 and step.counts[row] < step.count then
      local format =
        "counts[%d] must be the largest, %d, since only a new sequence can be padded; got %d"
      check.fail(who, format, row, step.count, step.counts[row])
    end
  end
  if step.longest > MOST_POSITIONS then
    check.fail(who, "a sequence may have %d positions, got %d", MOST_POSITIONS, step.longest)
  end
  return step
end

local function pages_lacking(who, pool, step)
  local lack = 0
  for row, sequence in ipairs(step.sequences) do
    if sequence then
      pool:slide(sequence)
      lack = lack + pool:lack(sequence, step.counts[row])
    end
  end
  if lack > #pool.free then -- those that wait still hold all of their latest step
    for sequence in pairs(pool.held) do
      pool:slide(sequence)
    end
  end
  local held = pool.count - #pool.free
  if held + lack > pool.most then
    local format =
      "the cache is full: %d of its %d pages of %d positions are held, and the step needs %d more"
    check.fail(who, format, held, pool.most, pool.page, lack)
  end
  return lack
end

local function send_numbers(self, step)
  local rows, old = #step.counts, self._numbers
  if not old or old:size(2) < rows then
    guards.free_graphs(self)
    self._sent = { {}, {} }
    self._numbers = gk.keep(gk.zeros({ 2, rows }, { dtype = "i32", device = self._device }))
    local _ <close> = old
  end
  local sent, is_sent = self._sent, true
  for row, length in ipairs(step.before) do
    is_sent = is_sent and sent[LENGTHS][row] == length and sent[COUNTS][row] == step.counts[row]
  end
  if not is_sent then
    local numbers <close> = self._numbers:narrow(2, 1, rows)
    self._sent = { {}, {} } -- in case of Ctrl-C
    numbers:copy_({ step.before, step.counts })
    self._sent = { table.move(step.before, 1, rows, 1, {}), step.counts }
  end
end

---Prepares a step, whose row i adds counts[i] positions to the sequence named sequences[i]. A new
---name starts a sequence, and false leaves a row empty. An error changes no sequence.
---@param sequences any[]
---@param counts (integer|integer[])? 1 by default
function Cache:reserve(sequences, counts, ...)
  local who = "PagedCache:reserve"
  check.arity(who, counts, ...)
  local step, lacks = read_step(who, on_host(who, self), sequences, counts), {}
  self._step = nil
  for i, pool in ipairs(self._pools) do
    lacks[i] = pages_lacking(who, pool, step)
  end
  for i, pool in ipairs(self._pools) do
    pool:make_room(lacks[i], #sequences, pool:pages_for(step.longest))
  end
  send_numbers(self, step)
  for row, sequence in ipairs(step.sequences) do
    if sequence then
      self._sequences[sequences[row]] = sequence
      for _, pool in ipairs(self._pools) do
        pool:hand_out(sequence, step.counts[row], row)
      end
    end
  end
  self._step = step
end

---Ends a sequence, and frees its pages for others.
---@param sequence any its name
function Cache:release(sequence, ...)
  local who = "PagedCache:release"
  check.arity(who, sequence, ...)
  local own = on_host(who, self)._sequences[a_name(who, "sequence", sequence)]
  if own then
    self._sequences[sequence], self._step = nil, nil
    for _, pool in ipairs(self._pools) do
      pool:release(own)
    end
  end
end

---Shortens a sequence to its first positions, and frees the pages after them.
---@param sequence any its name
---@param length integer
function Cache:truncate(sequence, length, ...)
  local who = "PagedCache:truncate"
  check.arity(who, length, ...)
  local own = on_host(who, self)._sequences[a_name(who, "sequence", sequence)]
  length = check.size(who, "length", length)
  if length == 0 then
    return self:release(sequence)
  elseif length > self:length(sequence) then
    local format = "length must be at most the sequence's, %d, got %d"
    check.fail(who, format, self:length(sequence), length)
  end
  for _, pool in ipairs(self._pools) do
    if length < pool:least_length(own) then
      local format = "length must be 0 or at least %d, since a window of %d has moved on; got %d"
      check.fail(who, format, pool:least_length(own), pool.window, length)
    end
  end
  own.length, self._step = length, nil
  for _, pool in ipairs(self._pools) do
    pool:trim(own)
  end
end

---The positions that a sequence has, or 0. It does not wait for the device.
---@param sequence any its name
---@return integer
function Cache:length(sequence, ...)
  local who = "PagedCache:length"
  check.arity(who, sequence, ...)
  local own = open(who, "self", self)._sequences[a_name(who, "sequence", sequence)]
  return own and own.length or 0
end

---Frees the cache's memory at once.
function Cache:free(...)
  check.arity("PagedCache:free", self, ...)
  if not a_cache("PagedCache:free", "self", self)._is_freed then
    self._is_freed, self._step = true, nil
    guards.free_graphs(self)
    for _, pool in ipairs(self._pools) do
      pool:close()
    end
    local _ <close> = self._numbers
  end
end

function Cache:__close()
  self:free()
end

-- ---- The device's half ----

---A graph is good for the same shape of step, at the same stage.
local function revision(self)
  local step = self._step
  return step and ("%d %d %s"):format(#step.counts, step.count, step.is_advanced)
end

---@return gk.CacheStep
local function step_of(who, self, is_advanced)
  local step, is_recording = open(who, "self", self)._step, internal.is_recording()
  if not step or step.is_advanced and not is_advanced then
    check.fail(who, "no step is reserved; call cache:reserve before each")
  elseif is_recording then
    guards.revision(self, revision, revision(self))
  elseif is_advanced and not step.is_advanced then
    check.fail(who, "the step has not begun; call cache:advance first")
  end
  return step
end

local function numbers_of(self, which)
  return self._numbers[{ which, { 1, #self._step.counts } }]
end

local function advance_on_host(self)
  local step = step_of("PagedCache:advance", self, false)
  step.is_advanced = true
  for row, sequence in ipairs(step.sequences) do
    if sequence then
      sequence.length = sequence.length + step.counts[row]
      self._sent[LENGTHS][row] = sequence.length
    end
  end
end

---Takes back the `advance` of its `step`, if it is closed by an error.
local Undo = {}

function Undo:__close(failure)
  local step = failure ~= nil and self.step
  if step and step.is_advanced then
    self.cache._step = nil
    for row, sequence in ipairs(step.sequences) do
      if sequence then
        sequence.length = step.before[row]
      end
    end
  end
end

internal.paged_cache = { read = open }

---A value to close around a whole step, so that an error leaves no position without its keys.
---@param cache gk.PagedCache
---@return table
function internal.paged_cache.undo_on_error(cache)
  local step = cache._step
  return setmetatable({ cache = cache, step = step and not step.is_advanced and step }, Undo)
end

---Begins the step that was reserved: adds its counts to the lengths, on the device.
function Cache:advance(...)
  check.arity("PagedCache:advance", self, ...)
  step_of("PagedCache:advance", self, false)
  local lengths <close> = numbers_of(self, LENGTHS)
  local counts <close> = numbers_of(self, COUNTS)
  guards.each_run(advance_on_host, self) -- first, so that the device is never ahead unnoticed
  lengths:add_(counts)
end

---The lengths of the step's rows with its tokens, as a view that follows them.
---@return gk.Tensor lengths i32 [rows]
function Cache:lengths(...)
  check.arity("PagedCache:lengths", self, ...)
  step_of("PagedCache:lengths", self, true)
  return numbers_of(self, LENGTHS)
end

---The positions of the step's tokens, from 0. Those of padding are negative.
---@return gk.Tensor positions i32 [rows, count]
function Cache:positions(...)
  check.arity("PagedCache:positions", self, ...)
  local count = step_of("PagedCache:positions", self, true).count
  return gk.scope(function()
    local placement = { dtype = "i32", device = self._device }
    local back = count == 1 and -1 or gk.arange(-count, 0, 1, placement)
    return numbers_of(self, LENGTHS):unsqueeze(2) + back
  end)
end

local ATTENTION_OPTIONS = { eps = { check.non_negative, 1e-5 }, layout = { check.optional_layout } }
ATTENTION_OPTIONS.per = { check.choice("head", "kv_head") }
for name in ("q_norm k_norm scale softcap sinks blocks block"):gmatch("%S+") do
  ATTENTION_OPTIONS[name] = { check.any }
end
ATTENTION_OPTIONS.rotary = {
  check.reader("true, false or a table", function(value)
    return type(value) == "boolean" or type(value) == "table"
  end),
}

local function check_heads(who, step, name, t)
  local shape = check.tensor(who, name, t):shape()
  if #shape ~= 4 or shape[1] ~= #step.counts or shape[3] ~= step.count then
    local format = "%s must have shape [%d, heads, %d, size], as the step was reserved, got %s"
    check.fail(who, format, name, #step.counts, step.count, check.shape_text(shape))
  end
end

local function store_for(who, pool, name, layer, t)
  local key = name .. layer
  if not pool.stores[key] and internal.is_recording() then
    check.fail(
      who,
      "the first step of layer %d cannot be recorded, since it makes its pages",
      layer
    )
  elseif t:device() ~= pool.device then
    check.fail(who, "the cache is on %s, but %s is on %s", pool.device, name, t:device())
  end
  local store = pool:store(key, t)
  local heads, size, dtype = store.rows:size(1), store.rows:size(3), store.rows:dtype()
  if t:size(2) ~= heads or t:size(4) ~= size or t:dtype() ~= dtype then
    local format = "layer %d holds %d heads of %d in %s, but %s has %d of %d in %s"
    check.fail(who, format, layer, heads, size, dtype, name, t:size(2), t:size(4), t:dtype())
  end
  return store
end

---Adds the step's keys and values to a layer's, and gives its queries' causal attention on them.
---@param layer integer
---@param q gk.Tensor [rows, heads, count, size]
---@param k gk.Tensor [rows, kv_heads, count, size]
---@param v gk.Tensor [rows, kv_heads, count, value_size]
---@param options table? those of gk.paged_attention, but for k, v and window
---@return gk.Tensor y [rows, heads, count, value_size]
function Cache:attention(layer, q, k, v, options, ...)
  local who = "PagedCache:attention"
  check.arity(who, options, ...)
  local step, call = step_of(who, self, true), check.options(who, options, ATTENTION_OPTIONS)
  layer = check.count(who, "layer", layer)
  local pool = self._pool_of[layer]
    or check.fail(who, "layer must be from 1 to %d, got %d", #self._pool_of, layer)
  check_heads(who, step, "q", q)
  check_heads(who, step, "k", k)
  check_heads(who, step, "v", v)
  local sizes = call.layout and call.layout:shape()
  if sizes and math.min(sizes[2], sizes[3]) < step.longest then
    local format = "layout is %d by %d, but a sequence has %d positions with this step"
    check.fail(who, format, sizes[2], sizes[3], step.longest)
  end
  local keys, values = store_for(who, pool, "k", layer, k), store_for(who, pool, "v", layer, v)
  call.k, call.v, call.window = k, v, pool.window and math.min(pool.window, MOST_POSITIONS)
  local is_large = step.count > FEW_QUERIES and step.longest > FEW_KEYS
  if is_large and not (call.blocks or call.block or internal.is_recording()) then
    return gk.scope(chunk_attention, pool, step, keys, values, q, call)
  end
  local pages <close> = pool.table:narrow(1, 1, #step.counts)
  local lengths <close> = numbers_of(self, LENGTHS)
  return gk.paged_attention(q, keys.pages, values.pages, pages, lengths, call)
end

-- ---- Making ----

---@class gk.PagedCacheOptions
---@field windows (integer|false)[]? for each layer, the keys that a query sees, its own included
---@field page integer? positions in a page; 128 by default
---@field capacity integer? the most positions that a layer holds of all sequences; any by default
---@field device string?

local OPTIONS = {
  windows = { check.array, {} },
  page = { a_length, 128 },
  capacity = { check.count },
  device = { check.string },
}

---Makes an empty cache of keys and values in pages, for a model with so many attention layers.
---@param layers integer
---@param options? gk.PagedCacheOptions
function Cache:init(layers, options, ...)
  local who = "PagedCache"
  check.arity(who, options, ...)
  layers = up_to(MOST_LAYERS)(who, "layers", layers)
  local chosen = check.options(who, options, OPTIONS)
  local probe <close> = gk.empty({ 0 }, { device = chosen.device })
  a_cache(who, "self", self)._device = probe:device()
  self._pools, self._pool_of, self._sequences = {}, {}, {}
  local by_window = {} ---@type table<integer|false, gk.PagePool>
  for i = 1, layers do
    local window = chosen.windows[i] or false ---@type any
    window = window and check.count(who, ("windows[%d]"):format(i), window)
    if not by_window[window] then
      by_window[window] = new_pool({
        page = chosen.page,
        window = window or nil,
        device = self._device,
        most = chosen.capacity and -(-chosen.capacity // chosen.page) or math.maxinteger,
        on_move = function()
          guards.free_graphs(self)
        end,
      })
      table.insert(self._pools, by_window[window])
    end
    self._pool_of[i] = by_window[window]
  end
end

return setmetatable(Cache, {
  __call = function(_, ...)
    local self = setmetatable({}, Cache)
    self:init(...)
    return self
  end,
})
