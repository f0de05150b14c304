-- The pages of a paged cache's layers that have one window: which sequence holds which, the page
-- table on the device, and each layer's keys and values. A page has the same number in all of them.
-- Changes come in such an order that Ctrl-C may lose free pages, but never hands one out twice.
local gk = ...

---@class gk.CachedSequence
---@field length integer on the host

---@class gk.HeldPages a sequence's, by their place in it from 0
---@field first integer those before it have left the window
---@field after integer the place after the last
---@field [integer] integer

---@class gk.PageStore a layer's keys or values
---@field rows gk.Tensor [kv_heads, positions, size], so that pages in a row are one view
---@field pages gk.Tensor the same as [pages, kv_heads, page, size]

---@class gk.PagePool
---@field page integer positions in a page
---@field window integer?
---@field device string
---@field most number of pages
---@field on_move fun() is called before a tensor is replaced
---@field count integer of pages, free or held
---@field free integer[]
---@field held table<gk.CachedSequence, gk.HeldPages>
---@field stores table<string, gk.PageStore>
---@field table gk.Tensor? i32 [rows, width]
---@field sent {held: gk.HeldPages, after: integer}[] what each row of the table has
local Pool = {}
Pool.__index = Pool

local GROWTH = 1.5

local function grown(size, needed)
  return needed <= size and size or math.max(needed, math.ceil(size * GROWTH))
end

---@param positions integer
---@return integer pages
function Pool:pages_for(positions)
  return -(-positions // self.page)
end

-- ---- Memory ----

local function new_store(self, heads, size, dtype, count)
  local placement = { dtype = dtype, device = self.device }
  local rows = gk.zeros({ heads, count * self.page, size }, placement)
  local by_head <close> = rows:reshape({ heads, count, self.page, size })
  return { rows = rows, pages = by_head:transpose(1, 2) }
end

local function free_store(store)
  store.rows:free()
  store.pages:free()
end

local function larger_store(self, old, count)
  local new = new_store(self, old.rows:size(1), old.rows:size(3), old.rows:dtype(), count)
  new.rows:narrow(2, 1, self.count * self.page):copy_(old.rows:narrow(2, 1, self.count * self.page))
  return new
end

---The store of that name, which is made for rows like these at its first use.
---@param name string
---@param like gk.Tensor [batch, kv_heads, count, size]
---@return gk.PageStore
function Pool:store(name, like)
  if not self.stores[name] then
    local heads, size = like:size(2), like:size(4)
    self.stores[name] = gk.keep(gk.scope(new_store, self, heads, size, like:dtype(), self.count))
  end
  return self.stores[name]
end

---Makes room for so many more pages, and a table of at least this size. If memory runs out on the
---way, the pool stays good.
---@param more integer
---@param rows integer
---@param width integer
function Pool:make_room(more, rows, width)
  local needed = math.max(self.count - #self.free + more, 1)
  local count = math.min(grown(self.count, needed), self.most)
  if count > self.count then
    self.on_move()
    for name, old in pairs(self.stores) do
      self.stores[name] = gk.keep(gk.scope(larger_store, self, old, count))
      free_store(old)
    end
    local first = self.count
    self.count = count
    for page = first, count - 1 do
      table.insert(self.free, page)
    end
  end
  local old = self.table
  local shape = old and old:shape() or { 0, 0 }
  if rows > shape[1] or width > shape[2] then
    self.on_move()
    shape = { math.max(rows, shape[1]), grown(shape[2], math.max(width, 1)) }
    self.sent = {}
    self.table = gk.keep(gk.full(shape, -1, { dtype = "i32", device = self.device }))
    local _ <close> = old
  end
end

function Pool:close()
  for _, store in pairs(self.stores) do
    free_store(store)
  end
  local _ <close> = self.table
end

-- ---- Sequences ----

local function give_back(self, held, before)
  for place = held.first, before - 1 do
    held.first = place + 1
    table.insert(self.free, held[place])
    held[place] = nil
  end
end

---Frees the pages that no later query of the sequence sees.
---@param sequence gk.CachedSequence
function Pool:slide(sequence)
  local held = self.window and self.held[sequence]
  if held then
    give_back(self, held, (sequence.length + 1 - self.window) // self.page)
  end
end

---The shortest that the sequence could be, with all the keys that its next query would see.
---@param sequence gk.CachedSequence
---@return integer
function Pool:least_length(sequence)
  local held = self.held[sequence]
  return held and held.first > 0 and held.first * self.page + self.window - 1 or 0
end

---Frees the pages past the sequence's length.
---@param sequence gk.CachedSequence
function Pool:trim(sequence)
  local held, after = self.held[sequence], self:pages_for(sequence.length)
  for _, sent in pairs(self.sent) do
    sent.after = sent.held == held and math.min(sent.after, after) or sent.after
  end
  while held.after > after do
    held.after = held.after - 1
    table.insert(self.free, held[held.after])
  end
end

---@param sequence gk.CachedSequence
function Pool:release(sequence)
  local held = self.held[sequence]
  if held then
    give_back(self, held, held.after)
    self.held[sequence] = nil
  end
end

---The pages that the sequence lacks for `count` more positions.
---@param sequence gk.CachedSequence
---@param count integer
---@return integer
function Pool:lack(sequence, count)
  local held = self.held[sequence]
  return math.max(self:pages_for(sequence.length + count) - (held and held.after or 0), 0)
end

local function is_later(a, b)
  return a > b
end

---Hands those out, the lowest first so that they tend to lie in a row, and writes what a row of the
---table lacks of the sequence's pages. Stale entries stay, since no query reads them.
---@param sequence gk.CachedSequence
---@param count integer
---@param row integer
function Pool:hand_out(sequence, count, row)
  local lack, held = self:lack(sequence, count), self.held[sequence] or { first = 0, after = 0 }
  self.held[sequence] = held
  if lack > 0 then
    table.sort(self.free, is_later)
  end
  for _ = 1, lack do
    held[held.after] = table.remove(self.free)
    held.after = held.after + 1
  end
  local sent = self.sent[row]
  local from = math.max(sent and sent.held == held and sent.after or 0, held.first)
  if from < held.after then
    local entries <close> = self.table[{ row, { from + 1, held.after } }]
    self.sent[row] = nil
    entries:copy_(table.move(held, from, held.after - 1, 1, {}))
    self.sent[row] = { held = held, after = held.after }
  end
end

---Views of a store that hold a sequence's positions from `first` up to `after`, counted from 0.
---@param store gk.PageStore
---@param sequence gk.CachedSequence
---@param first integer
---@param after integer
---@return gk.Tensor[] runs each [kv_heads, some positions, size]
function Pool:runs(store, sequence, first, after)
  local held, page, runs = self.held[sequence], self.page, {}
  while first < after do
    local place = first // page
    local start = held[place] * page + first % page
    while (place + 1) * page < after and held[place + 1] == held[place] + 1 do
      place = place + 1
    end
    local stop = math.min((place + 1) * page, after)
    runs[#runs + 1], first = store.rows:narrow(2, start + 1, stop - first), stop
  end
  return runs
end

---@param fields {page: integer, window: integer?, device: string, most: number, on_move: function}
---@return gk.PagePool
return function(fields)
  local self = setmetatable(fields, Pool) --[[@as gk.PagePool]]
  self.count, self.free, self.held, self.stores, self.sent = 0, {}, {}, {}, {}
  return self
end
