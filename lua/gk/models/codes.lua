-- A quantised weight, and the codes and scales of the pieces that a checkpoint cuts it into.
--
-- Between the two it is a pair of arrays with a row for each of the weight's, in which each row has
-- its own copy of its block's scales. A piece is then the same view of both as of a float weight,
-- so joining and cutting only move codes and scales, and round nothing.
local gk, internal = ...
local mapping = internal.load("models/mapping")
local sharded = internal.load("sharded")

local codes = {}

local FP8_BLOCK, MX_BLOCK = 128, 32
codes.FP8_BLOCK = FP8_BLOCK

---What a checkpoint adds to a weight's name, for its codes and for its scales.
codes.ENDINGS = { fp8 = { "", "_scale_inv" }, mxfp4 = { "_blocks", "_scales" } }

local function blocks_in(count)
  return (count + FP8_BLOCK - 1) // FP8_BLOCK
end

---The shapes of a piece's codes and scales. MXFP4 is never stored transposed.
---@param piece gk.Piece
---@param format gk.Format
---@param count integer? in the place of the first size
---@return integer[] codes
---@return integer[] scales
function codes.shapes(piece, format, count)
  local own, scales = { table.unpack(piece.shape) }, {}
  local last = #own
  own[1] = count or own[1]
  table.move(own, 1, last, 1, scales)
  if format == "fp8" then
    scales[last - 1], scales[last] = blocks_in(own[last - 1]), blocks_in(own[last])
    return own, scales
  end
  local rows, inputs = own[piece.arrange and last or last - 1], own[piece.arrange and 2 or last]
  scales[last - 1], scales[last] = rows, inputs // MX_BLOCK
  table.move(scales, 1, last, 1, own)[last + 1] = MX_BLOCK // 2
  return own, scales
end

---As mapping.view, with the elements in the order in which that format stores them.
---@param piece gk.Piece
---@param format gk.Format?
---@param t gk.Tensor
---@param total integer?
---@return gk.Tensor? view
---@return integer skipped
function codes.view(piece, format, t, total)
  local view, skipped = mapping.view(piece, t, total)
  if view and piece.arrange and format == "mxfp4" then
    view = view:permute(#view:shape() == 4 and { 1, 3, 4, 2 } or { 1, 3, 2 })
  end
  return view, skipped
end

-- ---- FP8's scales, for each block of rows or for each row ----

local function row_axis(piece)
  return piece.arrange and #piece.shape or #piece.shape - 1
end

local function for_each_row(scales, axis, rows)
  local shape, wide = scales:shape(), scales:shape()
  table.insert(wide, axis + 1, FP8_BLOCK)
  shape[axis] = shape[axis] * FP8_BLOCK
  return scales:unsqueeze(axis + 1):expand(wide):reshape(shape):narrow(axis, 1, rows)
end

local function for_each_block(scales, axis)
  local placement = { dtype = "i64", device = scales:device() }
  return gk.index_select(scales, axis, gk.arange(0, scales:size(axis), FP8_BLOCK, placement))
end

---Whether the pieces' blocks are those of the whole weight.
---@param pieces gk.Piece[]
local function are_aligned(pieces)
  for _, piece in ipairs(pieces) do
    if piece.arrange == mapping.interleaved or ((piece.first or 1) - 1) % FP8_BLOCK ~= 0 then
      return false
    end
  end
  return true
end

-- ---- Joining ----

---Gives the codes and the scales of `count` of a piece's first axis, after `skipped`.
---@alias gk.CodeSource fun(piece: gk.Piece, count: integer, skipped: integer): gk.Tensor, gk.Tensor

local function new_rows(like, width, dtype)
  local shape = like:shape()
  shape[#shape] = width
  return gk.empty(shape, { dtype = dtype, device = like:device() })
end

local function put(piece, format, arrays, total, source)
  local view, skipped = codes.view(piece, format, arrays[1], total)
  if view and view:numel() > 0 then
    local own, scales = source(piece, view:size(1), skipped)
    view:copy_(own:reshape(view:shape()))
    if format == "fp8" then
      scales = for_each_row(scales, row_axis(piece), piece.shape[row_axis(piece)])
    end
    view = codes.view(piece, format, arrays[2], total) --[[@as gk.Tensor]]
    view:copy_(scales:reshape(view:shape()))
  end
end

local function join(like, pieces, format, source)
  local shape, is_fp8 = like:shape(), format == "fp8"
  local inputs = shape[#shape]
  local own = new_rows(like, is_fp8 and inputs or inputs // 2, "u8")
  local scales = is_fp8 and new_rows(like, blocks_in(inputs), "f32")
    or new_rows(like, inputs // MX_BLOCK, "u8")
  for _, piece in ipairs(pieces) do
    gk.scope(put, piece, format, { own, scales }, sharded.total_rows(like), source)
  end
  if not is_fp8 then
    shape[#shape], shape[#shape + 1] = inputs // MX_BLOCK, MX_BLOCK // 2
    return gk.quantized(own:reshape(shape), scales, format)
  elseif are_aligned(pieces) then
    return gk.quantized(own, for_each_block(scales, #shape - 1), format)
  end
  return gk.quantized(own, scales, "fp8_rows")
end

---The quantised weight that has all these pieces.
---@param like gk.Tensor has its shape and device
---@param pieces gk.Piece[]
---@param format gk.Format
---@param source gk.CodeSource
---@return gk.Tensor
function codes.join(like, pieces, format, source)
  return gk.scope(join, like, pieces, format, source)
end

---Quantises a weight so that no block reaches from one piece into another.
---@param weight gk.Tensor
---@param pieces gk.Piece[]
---@param format gk.Format
---@return gk.Tensor
function codes.quantize(weight, pieces, format)
  if format == "mxfp4" or are_aligned(pieces) then
    return gk.quantize(weight, format)
  end
  return codes.join(weight, pieces, format, function(piece, count)
    local view = mapping.view(piece, weight, sharded.total_rows(weight)) --[[@as gk.Tensor]]
    return gk.quantize(view:reshape((codes.shapes(piece, format, count))), format):parts()
  end)
end

-- ---- Cutting ----

local scale_types = setmetatable({}, { __mode = "k" })

---Notes the dtype in which a weight's scales were stored, which may have 16 bits.
---@param weight gk.Tensor
---@param pieces gk.Piece[]
function codes.note_scales(weight, pieces)
  local dtype = pieces[1].scale_type
  for _, piece in ipairs(pieces) do
    dtype = piece.scale_type == dtype and dtype or "f32"
  end
  scale_types[weight] = { dtype = dtype, version = internal.tensor_version(weight) }
end

---That dtype, as long as it is sure to hold them.
---@param weight gk.Tensor
---@return string
function codes.scale_type(weight)
  local note = scale_types[weight]
  local is_current = note and note.version == internal.tensor_version(weight)
  return is_current and note.dtype or weight:dtype() == "mxfp4" and "u8" or "f32"
end

---A quantised weight's two arrays, whose views by `codes.view` are its pieces.
---@param weight gk.Tensor
---@return gk.Tensor codes
---@return gk.Tensor scales
function codes.rows_of(weight)
  local shape, own, scales = weight:shape(), weight:parts()
  if weight:dtype() == "mxfp4" then
    shape[#shape] = shape[#shape] // 2
    return own:reshape(shape), scales
  end
  local axis = #shape - 1
  return own, weight:dtype() == "fp8" and for_each_row(scales, axis, shape[axis]) or scales
end

---A piece's FP8 scales for each block, from its view of those for each row.
---@param piece gk.Piece
---@param view gk.Tensor
---@return gk.Tensor by_block
---@return gk.Tensor by_row in the order of the stored rows
function codes.block_scales(piece, view)
  local _, shape = codes.shapes(piece, "fp8", view:size(1))
  local axis = row_axis(piece)
  shape[axis] = piece.shape[axis]
  local by_row = view:reshape(shape)
  return for_each_block(by_row, axis), by_row
end

local function count_strays(weight, pieces)
  local _, scales = codes.rows_of(weight)
  local total, count = sharded.total_rows(weight), gk.zeros({}, { device = weight:device() })
  for _, piece in ipairs(pieces) do
    local view, axis = codes.view(piece, "fp8", scales, total), row_axis(piece)
    if view and view:numel() > 0 then
      local by_block, by_row = codes.block_scales(piece, view)
      local first = for_each_row(by_block, axis, by_row:size(axis))
      count:add_(gk.where(by_row:eq(by_row), first:ne(by_row), first:eq(first)):to("f32"):sum())
    end
  end
  return (total and gk.dist.all_reduce(count) or count):item()
end

---Whether each block of each of a quantised weight's pieces has one scale. All ranks call this for
---a divided weight.
---@param weight gk.Tensor
---@param pieces gk.Piece[]
---@return boolean
function codes.can_cut(weight, pieces)
  return weight:dtype() == "mxfp4"
    or weight:dtype() == "fp8" and are_aligned(pieces)
    or gk.scope(count_strays, weight, pieces) == 0
end

return codes
