-- How tensors, sparse tensors and gk.info() print.
local gk, internal = ...

local MOST_SHOWN = 200 -- elements; a larger tensor shows only the ends of its long axes
local MOST_SHOWN_OF_SPARSE = 256 -- so that a pattern of 16 by 16 is seen whole
local LINE_WIDTH = 100
local GAP, ABSENT = "...", "."

local text = {}

---How many positions to show at each end of a long axis.
---@param t gk.Tensor
---@return number
local function edge_of(t)
  if t:numel() <= MOST_SHOWN then
    return math.huge
  end
  return ({ 3, 3, 2 })[#t:shape()] or 1
end

---The elements to show, as nested arrays with GAP where some are left out. Reads no others.
---@param t gk.Tensor
---@param edge number
---@return table
local function sample(t, edge)
  local size, rank = #t, #t:shape()
  if edge == math.huge or rank == 1 and size <= 2 * edge then
    return t:totable()
  end
  local rows = {}
  local function add(first, length)
    local part = t:narrow(1, first, length)
    for _, row in ipairs(rank == 1 and part:totable() or part) do
      rows[#rows + 1] = rank > 1 and sample(row, edge) or row
    end
  end
  if size <= 2 * edge then
    add(1, size)
  else
    add(1, edge)
    rows[#rows + 1] = GAP
    add(-edge, edge)
  end
  return rows
end

---@param rows table
---@param into any[]
---@return any[] elements
local function flatten(rows, into)
  for _, row in ipairs(rows) do
    if type(row) == "table" then
      flatten(row, into)
    elseif row ~= GAP and row ~= ABSENT then
      into[#into + 1] = row
    end
  end
  return into
end

---One format for all the floats, so that their points line up.
---@param values number[]
---@return string
local function float_format(values)
  local largest, whole = 0, true
  for _, value in ipairs(values) do
    if math.abs(value) < math.huge then
      largest = math.max(largest, math.abs(value))
      whole = whole and value % 1 == 0
    end
  end
  if largest >= (whole and 1e9 or 1e6) or largest > 0 and largest < 1e-2 then
    return "%.4e"
  end
  return whole and "%.0f" or "%.4f"
end

---@param values any[]
---@return fun(value: any): string cell writes an element, padded to the widest of `values`
local function cell_writer(values)
  local format = math.type(values[1] or 0) == "float" and float_format(values) or "%s"
  local function write(value)
    return value == ABSENT and ABSENT or value ~= value and "nan" or format:format(value)
  end
  local width = 0
  for _, value in ipairs(values) do
    width = math.max(width, #write(value))
  end
  return function(value)
    local cell = write(value)
    return (" "):rep(width - #cell) .. cell
  end
end

---@param cells string[]
---@param indent integer
---@return string
local function wrap(cells, indent)
  local per_line = math.max(1, math.floor((LINE_WIDTH - 2 * indent) / (#cells[1] + 2)))
  local lines = {}
  for first = 1, #cells, per_line do
    lines[#lines + 1] = table.concat(cells, ", ", first, math.min(first + per_line - 1, #cells))
  end
  return table.concat(lines, ",\n" .. (" "):rep(indent))
end

---@param rows table
---@param depth integer
---@param rank integer
---@param cell fun(value: any): string
---@return string
local function render(rows, depth, rank, cell)
  local parts = {}
  for i, row in ipairs(rows) do
    parts[i] = row == GAP and GAP
      or depth == rank and cell(row)
      or render(row, depth + 1, rank, cell)
  end
  if depth == rank then
    return "{" .. wrap(parts, depth) .. "}"
  end
  local separator = (rank - depth > 1 and ",\n\n" or ",\n") .. (" "):rep(depth)
  return "{" .. table.concat(parts, separator) .. "}"
end

---@param t gk.Tensor
---@return string
local function values_of(t)
  local rank = #t:shape()
  if t:numel() == 0 then
    return " (empty)"
  elseif rank == 0 then
    local value = t:item()
    return ": " .. cell_writer({ value })(value)
  end
  local rows = sample(t, edge_of(t))
  return "\n" .. render(rows, 1, rank, cell_writer(flatten(rows, {})))
end

---@param t gk.Tensor
---@return string
function text.tensor(t)
  local alive, shape = pcall(t.shape, t)
  if not alive then
    return "tensor (freed)"
  end
  local head = ("tensor %s [%s] on %s"):format(t:dtype(), table.concat(shape, ", "), t:device())
  if t:is_quantized() then
    return ("%s (quantised, %d bytes)"):format(head, t:nbytes())
  elseif internal.is_recording() then
    return head .. " (no values while a graph is recorded)"
  end
  return head .. gk.scope(values_of, t)
end

-- ---- Sparse tensors ----

---The position of a block among the packed ones, which are in the order of their coordinates.
---@param coordinates gk.Tensor [count, 3] on the CPU, as layout:indices gives them
---@param wanted integer[] batch entry, block row and block column, from 0
---@return integer
local function find_block(coordinates, wanted)
  local first, last = 1, #coordinates
  while first < last do
    local middle, axis = math.floor((first + last) / 2), 1
    local found = coordinates[middle]:totable()
    while axis < 3 and found[axis] == wanted[axis] do
      axis = axis + 1
    end
    if found[axis] < wanted[axis] then
      first = middle + 1
    else
      last = middle
    end
  end
  return first
end

---An array of item(position) for an axis, with GAP in the middle of a long one.
local function along(size, edge, item)
  local items, position = {}, 1
  while position <= size do
    if position == edge + 1 and size > 2 * edge then
      items[#items + 1], position = GAP, size - edge + 1
    end
    items[#items + 1], position = item(position), position + 1
  end
  return items
end

---It never makes the dense tensor, which may not fit the memory.
---@param s gk.Sparse
---@return string
local function sparse_values(s)
  local layout, blocks, batch, rows, cols = s:layout(), s:blocks(), table.unpack(s:shape())
  local side, coordinates = layout:block(), layout:indices({ device = "cpu" })
  local function element(entry, row, col)
    if not layout:has(row, col, entry) then
      return ABSENT
    end
    local place = { entry - 1, math.floor((row - 1) / side), math.floor((col - 1) / side) }
    return blocks[find_block(coordinates, place)][(row - 1) % side + 1][(col - 1) % side + 1]:item()
  end
  local is_small = 1.0 * batch * rows * cols <= MOST_SHOWN_OF_SPARSE
  local edge = is_small and math.huge or batch == 1 and 4 or 2
  local shown = along(batch, edge, function(entry)
    return along(rows, edge, function(row)
      return along(cols, edge, function(col)
        return element(entry, row, col)
      end)
    end)
  end)
  return "\n" .. render(shown, 1, 3, cell_writer(flatten(shown, {})))
end

---@param s gk.Sparse
---@return string
function text.sparse(s)
  local alive, shape = pcall(s.shape, s)
  if not alive then
    return "sparse (freed)"
  end
  local count = s:layout():count()
  local head = ("sparse %s [%s] on %s, %d block%s of %d"):format(
    s:dtype(),
    table.concat(shape, ", "),
    s:device(),
    count,
    count == 1 and "" or "s",
    s:layout():block()
  )
  if math.min(table.unpack(shape)) == 0 then
    return head
  elseif internal.is_recording() then
    return head .. " (no values while a graph is recorded)"
  end
  return head .. gk.scope(sparse_values, s)
end

-- ---- gk.info ----

---@param info table
---@return string
function text.info(info)
  local unit = info.capability and ("multiprocessors, sm_%d"):format(info.capability) or "threads"
  return table.concat({
    "gk " .. info.version,
    ("device: %s (%s, %d %s)"):format(info.device, info.model, info.processors, unit),
    "path:   " .. info.path,
    "GPUs:   " .. (info.why_no_gpu and ("none (%s)"):format(info.why_no_gpu) or info.gpus),
  }, "\n")
end

return text
