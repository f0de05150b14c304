-- gk.layout.topk: the blocks with the highest scores, as pruning keeps them.
local gk, internal = ...

local check = internal.load("check")
local block_size = internal.load("layout/block_size")

local WHO = "layout.topk"

local OPTIONS = {
  block = { block_size, internal.default_block },
  rows = { check.size },
  cols = { check.size },
  k = { check.size },
  density = {
    check.number_reader("from 0 to 1", function(value)
      return value >= 0 and value <= 1
    end),
  },
  per = { check.choice("entry", "row"), "entry" },
}

---@param scores any
---@return number[] values
---@return integer[] shape [batch, block rows, block columns]
local function read_scores(scores)
  if type(scores) == "table" then
    scores = gk.tensor(scores, { dtype = "f64", device = "cpu" })
  end
  local shape = check.tensor(WHO, "scores", scores):shape()
  if #shape ~= 2 and #shape ~= 3 then
    check.fail(WHO, "scores must have 2 or 3 axes, got shape %s", check.shape_text(shape))
  end
  local values = scores:to("cpu"):to("f64"):reshape({ scores:numel() }):totable()
  return values, #shape == 3 and shape or { 1, shape[1], shape[2] }
end

---The size of an axis in elements, which must need as many blocks as the scores have.
---@return integer
local function axis_size(o, name, blocks)
  local size = o[name] or blocks * o.block
  if math.ceil(size / o.block) ~= blocks then
    check.fail(WHO, "%s = %d does not fit %d scores for blocks of %d", name, size, blocks, o.block)
  end
  return size
end

---Marks the highest `k` of `count` scores from `first` on. NaN is highest; a tie goes to the first.
local function mark_highest(values, first, count, k, kept)
  local order = {}
  for i = 1, count do
    order[i] = first + i - 1
  end
  table.sort(order, function(i, j)
    local a, b = values[i], values[j]
    if (a ~= a) ~= (b ~= b) then
      return a ~= a
    end
    return a > b or (a == b or a ~= a) and i < j
  end)
  for i = 1, math.min(k, count) do
    kept[order[i]] = true
  end
end

---Keeps `k` blocks, or a share of them, in each batch entry or in each block row.
---@param scores gk.Tensor|table one per block: [R, C] or [B, R, C]
---@param options table
---@return gk.Layout
return function(scores, options, ...)
  check.arity(WHO, options, ...)
  local o = check.options(WHO, options, OPTIONS)
  if (o.k == nil) == (o.density == nil) then
    check.fail(WHO, "give one of k and density")
  end
  local values, shape = read_scores(scores)
  local batch, block_rows, block_cols = table.unpack(shape)
  local rows, cols = axis_size(o, "rows", block_rows), axis_size(o, "cols", block_cols)
  local rivals = o.per == "row" and block_cols or block_rows * block_cols
  local kept = {}
  for first = 1, #values, math.max(rivals, 1) do
    mark_highest(values, first, rivals, o.k or math.floor(o.density * rivals + 0.5), kept)
  end
  return internal.layout.from_function(function(row, col, entry)
    return kept[((entry - 1) * block_rows + row - 1) * block_cols + col]
  end, { batch = batch, rows = rows, cols = cols, block = o.block })
end
