-- Well-known patterns, made from the builders and operators that C has. Each one's comment gives
-- its rule for row i and column j, counted from 1; p is i + offset, the row's place among the keys.
local gk, internal = ...

local check = internal.load("check")

local layout = internal.layout
local patterns = {}

local shift = check.number_reader("an integer between -2^32 and 2^32", function(value)
  return math.tointeger(value) ~= nil and -2 ^ 32 < value and value < 2 ^ 32
end)
local block_size = internal.load("layout/block_size")

---Reads an array, or a tensor, of integers from `least` to `most`.
---@return integer[]
local function integers_within(who, name, value, least, most)
  local list = gk.type(value) == "tensor" and value:totable() or value
  local read = check.integer_from(least, most)
  for i, item in ipairs(check.array(who, name, list)) do
    read(who, ("%s[%d]"):format(name, i), item)
  end
  return list
end

local function any(_, _, value)
  return value
end

---Reads the shape's options and the pattern's own. One with no default is required.
---@param who string
---@param given table?
---@param known table<string, {[1]: gk.Reader, [2]: any}>
---@return table
local function read(who, given, known)
  known.rows, known.block = { check.size }, { block_size, internal.default_block }
  known.cols, known.batch = { check.size, false }, known.batch or { check.size, 1 }
  local o = check.options(who, given, known)
  for _, key in ipairs(check.sorted_keys(known)) do
    if o[key] == nil then
      known[key][1](who, key, nil)
    end
  end
  o.cols = o.cols or o.rows
  return o
end

---The options of a builder: the shape from `o`, added to its own.
---@param o table
---@param own table?
---@return table
local function shaped(o, own)
  own = own or {}
  own.rows, own.cols, own.batch, own.block = o.rows, o.cols, o.batch, o.block
  return own
end

---Builds one batch entry from each row's ranges, and repeats it.
---@param o table
---@param ranges fun(row: integer): ...
---@return gk.Layout
local function by_rows(o, ranges)
  local one = layout.from_ranges(ranges, { rows = o.rows, cols = o.cols, block = o.block })
  return one:repeat_interleave(o.batch)
end

---@return gk.Layout
local function first_columns(o, count)
  return by_rows(o, function()
    return 1, count
  end)
end

---j = p + k * dilation, for some k from -left to right.
---@param options table
---@return gk.Layout
function patterns.dilated(options, ...)
  check.arity("layout.dilated", options, ...)
  local o = read("layout.dilated", options, {
    left = { check.size },
    right = { check.size },
    dilation = { check.count },
    offset = { shift, 0 },
  })
  return internal.dilated_band(shaped(o), o.left, o.right, o.dilation, o.offset)
end

---The Sparse Transformer's: j <= p, and p - j is at most the stride or a multiple of it.
---@param options table
---@return gk.Layout
function patterns.strided(options, ...)
  check.arity("layout.strided", options, ...)
  local o = read("layout.strided", options, { stride = { check.count }, offset = { shift, 0 } })
  local near = layout.window(shaped(o, { left = o.stride, right = 0, offset = o.offset }))
  local far = { left = math.maxinteger, right = 0, dilation = o.stride, offset = o.offset }
  return near | patterns.dilated(shaped(o, far))
end

---j <= p, and either j <= sinks or p - j <= left.
---@param options table
---@return gk.Layout
function patterns.sink_window(options, ...)
  check.arity("layout.sink_window", options, ...)
  local o = read("layout.sink_window", options, {
    sinks = { check.size },
    left = { check.size },
    offset = { shift, 0 },
  })
  return by_rows(o, function(row)
    local p = row + o.offset
    return 1, math.min(o.sinks, p), math.max(p, 0) - o.left, p
  end)
end

---A prefix language model's: j <= p, or j <= length.
---@param options table
---@return gk.Layout
function patterns.prefix(options, ...)
  check.arity("layout.prefix", options, ...)
  local o = read("layout.prefix", options, { length = { check.size }, offset = { shift, 0 } })
  return layout.causal(shaped(o, { offset = o.offset })) | first_columns(o, o.length)
end

---Rectangles of `size` rows and `width` columns along the diagonal.
---@param options table
---@return gk.Layout
function patterns.block_diagonal(options, ...)
  check.arity("layout.block_diagonal", options, ...)
  local o = read("layout.block_diagonal", options, {
    size = { check.count },
    width = { check.count, false },
  })
  local width = math.min(o.width or o.size, o.cols)
  return by_rows(o, function(row)
    local before = (row - 1) // o.size * width
    return before + 1, before + width
  end)
end

---j = i + k * dilation with |k| <= radius; or i or j is among the positions in `global`.
---@param options table
---@return gk.Layout
function patterns.longformer(options, ...)
  check.arity("layout.longformer", options, ...)
  local who = "layout.longformer"
  local o = read(who, options, {
    radius = { check.size },
    dilation = { check.count, 1 },
    global = { any, {} },
  })
  local is_global = {}
  for _, at in ipairs(integers_within(who, "global", o.global, 1, math.max(o.rows, o.cols))) do
    is_global[at] = true
  end
  local function global_rows(rows, cols)
    return by_rows({ rows = rows, cols = cols, block = o.block, batch = 1 }, function(row)
      return 1, is_global[row] and cols or 0
    end)
  end
  local global = global_rows(o.rows, o.cols) | global_rows(o.cols, o.rows):transpose()
  local near = { left = o.radius, right = o.radius, dilation = o.dilation }
  return patterns.dilated(shaped(o, near)) | global
end

---SplitMix64: a generator of its own leaves the script's math.random alone.
---@param state integer
---@return fun(count: integer): integer draw a number from 1 to count
local function generator(state)
  return function(count)
    state = state + 0x9E3779B97F4A7C15
    local z = (state ~ state >> 30) * 0xBF58476D1CE4E5B9
    z = (z ~ z >> 27) * 0x94D049BB133111EB
    return ((z ~ z >> 31) >> 1) % count + 1
  end
end

---One block row of BigBird, as ranges of elements.
---@return integer[]
local function bigbird_row(o, row, draw)
  local block_cols = (o.cols + o.block - 1) // o.block
  local global = row <= o.global and block_cols or math.min(o.global, block_cols)
  local radius = math.min(o.radius, row + block_cols)
  local first, last = math.max(row - radius, global + 1), math.min(row + radius, block_cols)
  local near = math.max(last - first + 1, 0)
  local ranges = { 1, global * o.block, (first - 1) * o.block + 1, last * o.block }
  -- Floyd's sampling, among the blocks that the row lacks.
  local free, taken = block_cols - global - near, {}
  for most = math.max(free - o.random, 0) + 1, free do
    local pick = draw(most)
    pick = taken[pick] and most or pick
    taken[pick] = true
    local col = global + pick < first and global + pick or global + pick + near
    table.move({ (col - 1) * o.block + 1, col * o.block }, 1, 2, #ranges + 1, ranges)
  end
  return ranges
end

---In whole blocks: those within `radius` of the diagonal, the first `global` rows and columns, and
---`random` more in each row, drawn anew for each batch entry.
---@param options table
---@return gk.Layout
function patterns.bigbird(options, ...)
  check.arity("layout.bigbird", options, ...)
  local o = read("layout.bigbird", options, {
    radius = { check.size, 1 },
    global = { check.size, 2 },
    random = { check.size, 3 },
    seed = { check.integer, false },
  })
  local seed = o.seed or gk.randint(math.maxinteger, {}, { device = "cpu" }):item()
  local draw, ranges = generator(math.tointeger(seed) --[[@as integer]]), nil
  return layout.from_ranges(function(row)
    if (row - 1) % o.block == 0 then
      ranges = bigbird_row(o, (row - 1) // o.block + 1, draw)
    end
    return ranges
  end, shaped(o))
end

---In batch entry b, i and j are at most lengths[b]; `axes` can limit the rows or the columns alone.
---@param options table
---@return gk.Layout
function patterns.valid_lengths(options, ...)
  check.arity("layout.valid_lengths", options, ...)
  local who = "layout.valid_lengths"
  local o = read(who, options, {
    lengths = { any },
    axes = { check.choice("both", "rows", "cols"), "both" },
    batch = { check.size, false },
  })
  local longest = o.axes == "both" and math.max(o.rows, o.cols) or o[o.axes]
  local lengths = integers_within(who, "lengths", o.lengths, 0, longest)
  o.batch = o.batch or #lengths
  if o.batch ~= #lengths then
    check.fail(who, "batch is %d, but there are %d lengths", o.batch, #lengths)
  end
  return layout.from_ranges(function(row, batch)
    if o.axes == "cols" or row <= lengths[batch] then
      return 1, o.axes == "rows" and o.cols or lengths[batch]
    end
  end, shaped(o))
end

return patterns
