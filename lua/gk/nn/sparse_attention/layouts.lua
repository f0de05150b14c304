-- The fixed layouts of the layers that choose blocks. Each is built once.
local gk, internal = ...
local cached = internal.load("nn/cached_layout")
local pooling = internal.load("nn/sparse_attention/pooling")

local layouts = {}

local BLOCK = 128 -- of those whose block size does not matter

local function causal(rows, cols, block)
  return gk.layout.causal({ rows = rows, cols = cols, offset = cols - rows, block = block })
end

local function window(rows, cols, size)
  local shape = { rows = rows, cols = cols, offset = cols - rows, block = BLOCK }
  shape.left, shape.right = size - 1, 0
  return gk.layout.window(shape)
end

local function pooled(rows, length, size, stride)
  return gk.layout.from_ranges(function(row)
    return 1, pooling.count(length - rows + row, size, stride)
  end, { rows = rows, cols = pooling.count(length, size, stride), block = BLOCK })
end

-- In all three, the queries are the last `rows` of `length` positions. The last query alone sees
-- every key, so it gets nil.

---@param layer gk.ChoosingAttention
---@param rows integer
---@param length integer
---@return gk.Layout? layout in the layer's blocks
function layouts.causal(layer, rows, length)
  return rows > 1 and cached(layer, causal, rows, length, layer.block) or nil
end

---@param layer gk.NSA
---@param rows integer
---@param length integer at most `rows + layer.window - 1`
---@return gk.Layout?
function layouts.window(layer, rows, length)
  return rows > 1 and cached(layer, window, rows, length, math.min(layer.window, length)) or nil
end

---A query sees the pooled keys whose windows end at or before it.
---@param layer gk.NSA
---@param rows integer
---@param length integer
---@return gk.Layout?
function layouts.pooled(layer, rows, length)
  return rows > 1 and cached(layer, pooled, rows, length, layer.pool, layer.stride) or nil
end

return layouts
