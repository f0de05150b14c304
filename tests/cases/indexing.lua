-- Joining, picking, placing and sorting.
local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local below, randn = inputs.below, inputs.randn

local function cat_columns(parts)
  local rows = parts[1]:totable()
  for i, row in ipairs(parts[2]:totable()) do
    table.move(row, 1, #row, #rows[i] + 1, rows[i])
  end
  return gk.tensor(rows)
end

local function gather_columns(x, _, index)
  local values, rows = x:totable(), index:totable()
  for i, row in ipairs(rows) do
    for j, column in ipairs(row) do
      row[j] = values[i][column + 1]
    end
  end
  return gk.tensor(rows)
end

local function embedding(weight, ids)
  local rows = weight:totable()
  local function look_up(id)
    if type(id) == "number" then
      return rows[id + 1]
    end
    local found = {}
    for i, inner in ipairs(id) do
      found[i] = look_up(inner)
    end
    return found
  end
  return gk.tensor(look_up(gk.type(ids) and ids:totable() or ids))
end

local function index_select(x, axis, index)
  return embedding(x:transpose(1, axis), index):transpose(1, axis)
end

local function topk(x, k, axis)
  local last = x:transpose(axis or -1, -1)
  local shape, rows = last:shape(), last:reshape({ -1, last:size(-1) }):totable()
  for _, row in ipairs(rows) do
    table.sort(row, function(a, b)
      return a > b
    end)
  end
  return gk.tensor(rows):reshape(shape):narrow(-1, 1, k):transpose(axis or -1, -1)
end

local function sort(x, axis)
  return -topk(-x, x:size(axis), axis)
end

-- Along axis 2 of a matrix, in order, with combine(old, new) for each element that is written.
local function scatter_by(combine)
  return function(x, _, index, source)
    local rows, values = x:totable(), source:totable()
    for i, row in ipairs(index:totable()) do
      for j, column in ipairs(row) do
        rows[i][column + 1] = combine(rows[i][column + 1], values[i][j])
      end
    end
    return gk.tensor(rows)
  end
end

local scatter = scatter_by(function(_, new)
  return new
end)

local scatter_add = scatter_by(function(old, new)
  return old + new
end)

local function by_slices(place)
  return function(x, axis, index, source)
    return place(x, axis, index:expand(source:shape()), source)
  end
end

local function one_hot(ids, classes)
  return references.tabulate({ #ids, classes }, function(p)
    return ids[p[1]]:item() == p[2] - 1 and 1 or 0
  end)
end

local function nonzero(x)
  local found = {}
  for i, row in ipairs(x:totable()) do
    for j, value in ipairs(row) do
      found[#found + 1] = value ~= 0 and { i - 1, j - 1 } or nil
    end
  end
  return gk.tensor(found)
end

return function(case)
  local function small(name, arguments, reference)
    case(name, arguments, { small = true, reference = reference, family = "dense" })
  end
  local x = randn({ 3, 4 })
  small("cat", { { x, randn({ 3, 2 }) }, 2 }, cat_columns)
  small("embedding", { x, below(3, { 2, 5 }) }, embedding)
  small("embedding", { x, { 0, 2 } }, embedding)
  small("gather", { x, 2, below(4, { 3, 5 }) }, gather_columns)
  small("index_select", { randn({ 3, 4, 2 }), 2, below(4, { 5 }) }, index_select)
  small("topk", { randn({ 3, 4, 5 }), 2, 2 }, topk)
  small("sort", { randn({ 3, 4, 5 }), 2 }, sort)
  small("scatter", { x, 2, below(4, { 2, 5 }), randn({ 3, 6 }) }, scatter)
  small("scatter_add", { x, 2, below(4, { 2, 5 }), randn({ 3, 6 }) }, scatter_add)
  small("index_add", { x, 2, below(4, { 5 }), randn({ 3, 5 }) }, by_slices(scatter_add))
  small("one_hot", { below(4, { 5 }), 4 }, one_hot)
  small("nonzero", { inputs.whole(2, { 3, 4 }) }, nonzero)

  local function add(name, arguments, dtypes, reference)
    case(name, arguments, { dtypes = dtypes, reference = reference, family = "dense" })
  end
  local words = inputs.whole(100, { 48, 80 })
  add("cat", { { words, words }, 2 }, inputs.WORDS, cat_columns)
  add("index_select", { words, 1, { 3, 3, 0 } }, inputs.WORDS, index_select)
  for _, width in ipairs({ 37, 256, 40000 }) do
    add("cat", { { randn({ 5, width }), randn({ 5, width }) }, 2 }, inputs.FLOATS)
  end

  local index, ids, source =
    below(80, { 48, 100 }), below(80, { 100 }), inputs.whole(5, { 48, 100 })
  add("scatter", { words, 2, index, source }, inputs.WORDS, scatter)
  add("scatter_add", { words, 2, index, source }, inputs.WORDS, scatter_add)
  add("index_add", { words, 2, ids, source }, inputs.WORDS, by_slices(scatter_add))
  add("nonzero", { inputs.whole(2, { 48, 80 }) }, inputs.WORDS, nonzero)
  case("index_copy_", { words, 2, ids, source }, {
    dtypes = inputs.WORDS,
    reference = by_slices(scatter),
    family = "dense",
    run = function(target, ...)
      return target:clone():index_copy_(...)
    end,
  })

  -- With and without a threshold, in one tile and in several, and with ties that defeat it.
  for _, k in ipairs({ 9, 200, 300 }) do
    add("topk", { inputs.exact({ 2, 9000 }), k }, { "f32", "f16", "bf16" }, topk)
    add("topk", { inputs.whole(2, { 2, 9000 }), k }, { "i64" }, topk)
    add("topk", { randn({ 140, 700 }), k }, { "f32" }, topk)
  end
  add("sort", { inputs.whole(1000, { 2, 5000 }), 2 }, { "i64", "f32" }, sort)

  local long, f32 = randn({ 3, 5000 }), { "f32" }
  add("topk", { long, 4 }, f32, topk)
  add("topk", { long, 3000 }, f32, topk)
  add("gather", { long, 2, below(5000, { 3, 7 }) }, f32, gather_columns)
  add("gather", { long, 2, below(5000, { 3, 3000 }) }, f32, gather_columns)
  add("embedding", { inputs.view(long, "transpose", 1, 2), below(5000, { 9000 }) }, f32, embedding)
end
