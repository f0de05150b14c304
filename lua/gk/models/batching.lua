-- Generating on a paged cache, with continuous batching: sequences leave the batch as they end, and
-- waiting prompts take their rows.
--
-- On a GPU a step is one graph, whose sampled ids are the next step's input. The host reads them
-- only after it has launched that next step, so the GPU does not wait for it.
local gk, internal = ...
local check = internal.load("check")
local guards = internal.load("guards")
local paged = internal.load("models/paged")
local scopes = internal.load("models/scopes")
local tree = internal.load("nn/tree")

local RECORDING_STEPS = 4 -- about what a new graph costs, in steps
local EXPECTED_TOKENS = 256 -- new ones, for which a sequence gets room at its start
local MOST_PADDING = 0.25 -- of a pass over several prompts, beside a few positions
local FEW_POSITIONS = { cpu = 8, gpu = 256 } -- that cost less than one more pass over the weights

---@class gk.Batch
---@field model gk.Model
---@field run gk.GenerateRun
---@field device string
---@field cache gk.PagedCache
---@field pass fun(ids: gk.Tensor): gk.Tensor
---@field is_current (fun(): boolean)? whether the model still has the layers that `pass` calls
---@field is_built_in boolean whether they run none of a script's code
---@field owns_logits boolean whether no script sees those
---@field can_record boolean
---@field admitted integer how many of the run's sequences have begun
---@field owed table<gk.Sequence, integer> for each in the cache, the most steps that it still needs
---@field live integer the number of those
---@field rows (gk.Sequence|false)[] of a step
---@field inputs gk.Tensor? i64 [2, the most rows]: the rows' latest ids, and their seeds
---@field idle number the steps' worth of work that empty rows have had since the recording
---@field is_warm boolean? whether a step with so many rows has run
---@field recording gk.Recording?
---@field unread {read: any, rows: (gk.Sequence|false)[]}? the ids of the latest launch
local Batch = {}

local IDS, SEEDS = 1, 2

local function drop_graph(self)
  local recording = self.recording
  self.recording, self.idle = nil, 0
  local _ <close> = recording and recording.graph
  local _ <close> = recording and recording.results[1]
end

function Batch:__close()
  local _ <close> = self.cache
  local _ <close> = self.inputs
  local _ <close> = self.unread and self.unread.read
  drop_graph(self)
end

-- ---- The model ----

---Ranks exchange rows through the host.
local function has_ranks(model)
  for _, mount in ipairs(tree.mounts(model)) do
    if mount.layer.parallel then
      return true
    end
  end
  return false
end

---Makes the pass, and again whenever on_token has replaced a layer or a parameter.
local function follow_model(self)
  local model, options = self.model, self.run.options
  if self.pass and (not self.is_current or self.is_current()) then
    return
  end
  local obstacle = paged.obstacle(model) or paged.mismatch(model, self.cache)
  if obstacle then
    check.fail("generate", "on_token has changed the model too much to go on: %s", obstacle)
  end
  drop_graph(self)
  local pass = paged.pass(model, self.cache, { layout = options.layout, last = true })
  self.pass = scopes.is_built_in(model.embed) and pass
    or function(ids)
      return pass(ids:clone()) -- a script's own layer may store them
    end
  self.is_warm, self.is_current = false, options.on_token and guards.watch(model)
  self.is_built_in = scopes.is_built_in(model)
  self.owns_logits = scopes.is_built_in(model.norm) and scopes.is_built_in(model.head)
  self.can_record = self.device ~= "cpu" and self.is_built_in and not has_ranks(model)
end

-- ---- Tokens ----

local function retire(self, sequence)
  if self.owed[sequence] then
    self.owed[sequence], self.live = nil, self.live - 1
    self.cache:release(sequence)
  end
end

---Hands on the ids that are unread, in whose place `later` goes.
local function deliver(self, later)
  local unread = self.unread
  self.unread = later
  local read <close> = unread and unread.read
  for row, id in ipairs(read and read:wait() or {}) do
    local sequence = unread.rows[row]
    if sequence and not sequence.has_ended and not self.run.emit(sequence, id) then
      retire(self, sequence)
    end
  end
end

---Takes note of a launch that samples `ids`. A CPU has them at once, and so wastes no step.
local function launched(self, rows, ids)
  for _, sequence in ipairs(rows) do
    if sequence and self.owed[sequence] == 1 then
      retire(self, sequence)
    elseif sequence then
      self.owed[sequence] = self.owed[sequence] - 1
    end
  end
  deliver(self, { read = gk.keep(internal.start_read(ids)), rows = rows })
  if self.device == "cpu" then
    deliver(self)
  end
end

local function integers(self, values)
  return gk.tensor(values, { dtype = "i64", device = self.device })
end

-- ---- Prompts ----

local function read_chunk(self, group, done, count)
  local rows, counts = {}, {}
  for row, sequence in ipairs(group) do
    counts[row], rows[row] = math.min(#sequence.ids - done, count), {}
    for i = 1, count do
      local place = i - count + counts[row]
      rows[row][i] = place > 0 and sequence.ids[done + place] or 0
    end
  end
  self.cache:reserve(group, counts)
  local ids <close> = integers(self, rows)
  return self.pass(ids)
end

---Reads one prompt in chunks, or several in one padded pass, and samples their first tokens.
---@param group gk.Sequence[] with the longest first
local function prefill(self, group)
  local length, chunk = #group[1].ids, self.run.options.chunk
  follow_model(self)
  local ids <close> = gk.keep(scopes.call(self.is_built_in, function()
    for done = 0, length - 1, chunk do
      local logits = read_chunk(self, group, done, math.min(chunk, length - done))
      local _ <close> = self.owns_logits and logits
      if length - done <= chunk then
        return self.run.sample_for(group, logits)
      end
    end
  end))
  launched(self, group, ids)
end

---Grows the pools once for all the newcomers, and not chunk by chunk. Under a window, they take
---turns with the pages for a chunk.
local function make_room(self, newcomers)
  for _, pool in ipairs(self.cache._pools) do
    local pages, passing, longest = 0, 0, 0
    for _, sequence in ipairs(newcomers) do
      local length = #sequence.ids + math.min(sequence.count - 1, EXPECTED_TOKENS)
      local all = pool:pages_for(length)
      local kept = math.min(pool:pages_for(math.min(pool.window or length, length)) + 1, all)
      pages, longest = pages + kept, math.max(longest, length)
      passing = passing + math.max(pool:pages_for(#sequence.ids) - kept, 0)
    end
    passing = math.min(passing, pool:pages_for(self.run.options.chunk))
    pool:make_room(pages + passing, self.live, pool:pages_for(longest))
  end
end

local function is_longer(a, b)
  return #a.ids > #b.ids or #a.ids == #b.ids and a.number < b.number
end

---Begins as many waiting sequences as there is room for.
---@return gk.Sequence[] newcomers
local function admit(self)
  local all, options = self.run.sequences, self.run.options
  local last = self.admitted + math.min(#all - self.admitted, options.max_batch - self.live)
  local newcomers = table.move(all, self.admitted + 1, last, 1, {})
  if #newcomers == 0 then
    return newcomers
  end
  self.admitted, self.live = last, self.live + #newcomers
  make_room(self, newcomers)
  local sorted, few =
    table.move(newcomers, 1, #newcomers, 1, {}), FEW_POSITIONS[self.device] or FEW_POSITIONS.gpu
  table.sort(sorted, is_longer)
  local group, tokens = {}, 0
  for i, sequence in ipairs(sorted) do
    self.owed[sequence], group[#group + 1], tokens =
      sequence.count, sequence, tokens + #sequence.ids
    local next_one, padded = sorted[i + 1], (#group + 1) * #group[1].ids
    local padding = next_one and padded - tokens - #next_one.ids
    if not next_one or padded > options.chunk or padding > MOST_PADDING * padded + few then
      prefill(self, group)
      group, tokens = {}, 0
    end
  end
  return newcomers
end

-- ---- Steps ----

---Gives the live sequences the first rows. Empty ones follow if that keeps the graph.
local function regroup(self, newcomers, must_shrink)
  deliver(self)
  local rows, ids, seeds = {}, {}, {}
  for _, list in ipairs({ self.rows, newcomers }) do
    for _, sequence in ipairs(list) do
      rows[#rows + 1] = self.owed[sequence] and sequence or nil
    end
  end
  for row = 1, math.max(#rows, must_shrink and 0 or #self.rows) do
    local sequence = rows[row] or false
    rows[row], seeds[row] = sequence, sequence and sequence.seed or 0
    ids[row] = sequence and sequence.ids[#sequence.ids] or 0
  end
  if #rows ~= #self.rows then
    self.is_warm = false
    drop_graph(self)
  end
  self.rows = rows
  if #rows > 0 then
    local inputs <close> = self.inputs:narrow(2, 1, #rows)
    inputs:copy_({ ids, seeds })
  end
end

---The work of one step on the device. NaN logits give the id -1, which no embedding may read.
local function decode(self)
  local inputs <close> = self.inputs:narrow(2, 1, #self.rows)
  local latest <close> = inputs[IDS]
  local column <close> = latest:unsqueeze(2)
  local logits = self.pass(column)
  local _ <close> = self.owns_logits and logits
  return gk.scope(function()
    local ids = self.run.sample(logits, inputs[SEEDS], self.cache:lengths())
    latest:copy_(gk.maximum(ids, 0))
    return ids
  end)
end

local function step(self)
  local rows, most_owed = {}, 0
  for row, sequence in ipairs(self.rows) do
    rows[row] = self.owed[sequence] and sequence or false
    most_owed = math.max(most_owed, self.owed[sequence] or 0)
  end
  self.idle = self.idle + 1 - self.live / #rows
  follow_model(self)
  self.cache:reserve(rows)
  if self.recording and not self.recording.is_current() then -- the cache has grown
    drop_graph(self)
  end
  local will_last = most_owed > RECORDING_STEPS or self.admitted < #self.run.sequences
  if not self.recording and self.can_record and self.is_warm and will_last then
    self.recording = gk.keep(guards.record(function()
      return gk.scope(decode, self)
    end, self.device))
  end
  if self.recording then
    self.recording.replay()
    return launched(self, rows, self.recording.results[1])
  end
  local ids <close> = gk.keep(scopes.call(self.is_built_in, decode, self))
  self.is_warm = true
  launched(self, rows, ids)
end

---@param model gk.Model with a block or more, and no obstacle to a paged cache
---@param run gk.GenerateRun
return function(model, run)
  local device, options = model.blocks[1].attention.qkv.weight:device(), run.options
  local fields =
    { model = model, run = run, device = device, admitted = 0, owed = {}, live = 0, rows = {} }
  local self <close> = setmetatable(fields, Batch) --[[@as gk.Batch]]
  self.cache = gk.nn.PagedCache(#model.blocks, { windows = model.windows, device = device })
  follow_model(self)
  local shape = { 2, math.min(#run.sequences, options.max_batch) }
  self.inputs = gk.keep(gk.zeros(shape, { dtype = "i64", device = device }))
  repeat
    local newcomers = admit(self)
    local must_shrink = not self.recording or self.idle >= RECORDING_STEPS and #newcomers == 0
    if #newcomers > 0 or must_shrink and self.live < #self.rows then
      regroup(self, newcomers, must_shrink)
    end
    if self.live > 0 then
      step(self)
    end
  until self.live == 0 and self.admitted == #run.sequences
  deliver(self)
end
