-- From documents to a model's arguments. A document is cut into pieces that fit the context, pieces
-- are packed into rows, and rows make a batch. All that happens on the host, so nothing waits for
-- a GPU.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local patterns = dofile(here .. "/../lib/patterns.lua")

local batches = {}

---The inputs are `start` and then the document's ids from `first` to `last`. Each of those ids has
---the next as its label, so every id but the document's first is predicted in one piece.
---@class text.Piece
---@field document text.Document
---@field start integer[]
---@field first integer
---@field last integer
---@field length integer of the inputs
---@field count integer of the labels that are scored

---@alias text.Row text.Piece[]

---@class text.Batch
---@field ids gk.Tensor
---@field options table for the model, which then gives the sum of the losses
---@field count integer of the terms in that sum
---@field tokens integer the inputs that are not padding

local NO_LABEL, PADDING = -100, 0

---Calls `visit` with the first and last places of each run of scored labels in a piece.
---@param piece text.Piece
---@param visit fun(first: integer, last: integer)
local function each_scored(piece, visit)
  local scored = piece.document.scored or { 1, math.maxinteger }
  for i = 1, #scored, 2 do
    visit(math.max(scored[i], piece.first + 1), math.min(scored[i + 1], piece.last + 1))
  end
end

---A piece with nothing to predict is left out.
---@param list text.Document[]
---@param context integer
---@param start integer[] goes before each later piece too, since models lean on their start token
---@return text.Piece[] pieces
---@return integer long the documents that did not fit in one
function batches.cut(list, context, start)
  local pieces, long = {}, 0
  for _, document in ipairs(list) do
    local first, before = 1, {}
    while first < #document.ids do
      local last = math.min(first + context - #before, #document.ids) - 1
      local piece = { document = document, start = before, first = first, last = last, count = 0 }
      piece.length = #before + last - first + 1
      each_scored(piece, function(from, to)
        piece.count = piece.count + math.max(to - from + 1, 0)
      end)
      pieces[#pieces + 1] = piece.count > 0 and piece or nil
      first, before = last + 1, start
    end
    long = long + (#document.ids - 1 > context and 1 or 0)
  end
  return pieces, long
end

---Best fit: each piece joins the fullest row that has room for it.
---@param pieces text.Piece[]
---@param context integer
---@return text.Row[]
function batches.pack(pieces, context)
  local rows, by_room = {}, {}
  for _, piece in ipairs(pieces) do
    local room = piece.length
    while room < context and not (by_room[room] and by_room[room][1]) do
      room = room + 1
    end
    local row = room < context and table.remove(by_room[room]) or {}
    rows[#rows + 1] = not row[1] and row or nil
    row[#row + 1], room = piece, room - piece.length
    by_room[room] = by_room[room] or {}
    table.insert(by_room[room], row)
  end
  return rows
end

---An endless sequence of rows, in which each pass has an order of its own. It depends only on the
---seed, so a run can resume anywhere in it.
---@param rows text.Row[]
---@param seed integer
---@return fun(number: integer): text.Row
function batches.shuffled(rows, seed)
  local order, ordered_pass = {}, nil
  return function(number)
    local pass = math.floor((number - 1) / #rows)
    if pass ~= ordered_pass then
      math.randomseed(seed, pass)
      for i, row in ipairs(rows) do
        local other = math.random(i)
        order[i] = order[other]
        order[other] = row
      end
      ordered_pass = pass
    end
    return order[(number - 1) % #rows + 1]
  end
end

---@param list text.Piece[]
---@param field "length"|"count"
---@return integer
function batches.total(list, field)
  local sum = 0
  for _, piece in ipairs(list) do
    sum = sum + piece[field]
  end
  return sum
end

---@param row text.Row
---@param length integer
local function fill(row, length)
  local ids, labels, positions, lengths, used = {}, {}, {}, {}, 0
  for i = 1, length do
    ids[i], labels[i], positions[i] = PADDING, NO_LABEL, 0
  end
  for number, piece in ipairs(row) do
    local source, at = piece.document.ids, used + #piece.start + 1
    table.move(piece.start, 1, #piece.start, used + 1, ids)
    table.move(source, piece.first, piece.last, at, ids)
    each_scored(piece, function(first, last)
      table.move(source, first, last, at + first - piece.first - 1, labels)
    end)
    for i = 1, piece.length do
      positions[used + i] = i - 1
    end
    lengths[number], used = piece.length, used + piece.length
  end
  return ids, labels, positions, lengths
end

---A batch as long as its longest row.
---@param rows text.Row[]
---@param pattern? patterns.Pattern holds inside each piece; with none, the caller gives a layout
---@return text.Batch
function batches.make(rows, pattern)
  local length, count, tokens = 0, 0, 0
  for _, row in ipairs(rows) do
    local used = batches.total(row, "length")
    length, tokens = math.max(length, used), tokens + used
    count = count + batches.total(row, "count")
  end
  local ids, labels, positions, layouts = {}, {}, {}, {}
  for i, row in ipairs(rows) do
    local lengths
    ids[i], labels[i], positions[i], lengths = fill(row, length)
    layouts[i] = pattern and patterns.layout(pattern, { rows = length }, lengths)
  end
  local as_ids = { dtype = "i32" }
  local options = { labels = gk.tensor(labels, as_ids), reduction = "sum" }
  if pattern then
    options.layout, options.per = gk.layout.stack(layouts), "batch"
    options.positions = gk.tensor(positions, as_ids)
  end
  return { ids = gk.tensor(ids, as_ids), options = options, count = count, tokens = tokens }
end

return batches
