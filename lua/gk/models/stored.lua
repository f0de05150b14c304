-- The tensors that a save writes. Each is rearranged, merged with its adapter or gathered from the
-- ranks only when its values are asked for.
local gk, internal = ...
local codes = internal.load("models/codes")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")

local CODES, SCALES = 1, 2

---@class gk.StoredTensor
---@field name string
---@field shape integer[]
---@field dtype string
---@field piece gk.Piece
---@field part integer? of a quantised piece: 1 for its codes, and 2 for its scales
---@field is_divided boolean among the ranks

---@class gk.StoredTensors
---@field [integer] gk.StoredTensor
---@field layer gk.Module? whose quantised weights were last asked for
---@field arrays table<string, gk.Tensor[]> by field, their codes and scales, or their elements
local Stored = {}
Stored.__index = Stored

function Stored:__close()
  for _, arrays in pairs(self.arrays) do
    for _, t in ipairs(arrays) do
      t:free()
    end
  end
  self.arrays = {}
end

---A layer's pieces are written one after another, so its weights are taken apart, or widened, once.
local function arrays_of(self, piece)
  if self.layer ~= piece.layer then
    self:__close()
    self.layer = piece.layer
  end
  local weight = piece.layer[piece.key]
  if piece.format and not self.arrays[piece.key] then
    local own, scales = codes.rows_of(weight)
    self.arrays[piece.key] = { gk.keep(own), gk.keep(scales) }
  elseif not self.arrays[piece.key] then
    self.arrays[piece.key] = { gk.keep(gk.dequantize(weight, { dtype = tree.float_type(weight) })) }
  end
  return self.arrays[piece.key]
end

---The piece's rows of its weight, or of that one's codes or scales. All ranks call this for a
---divided tensor, and rank 0 gets it.
---@param stored gk.StoredTensor
---@return gk.Tensor?
function Stored:rows(stored)
  local piece = stored.piece
  local weight = piece.layer[piece.key]
  local total = sharded.total_rows(weight)
  local t = piece.adapter and internal.merged_weight(piece.adapter)
    or weight:is_quantized() and arrays_of(self, piece)[stored.part or 1]
    or weight
  local view = codes.view(piece, piece.format, t, total)
  if not total then
    return view
  end
  local shape = view and view:shape() or { 0, table.unpack(t:shape(), 3) }
  local own = gk.empty(shape, { dtype = t:dtype(), device = "cpu" })
  sharded.mark(view and own:copy_(view) or own, total)
  local whole = gk.dist.gather_state({ rows = own })
  return whole and whole.rows
end

---@param stored gk.StoredTensor
---@return gk.Tensor values a handle of their own, with the elements in their stored order
function Stored:values(stored)
  local values, piece = self:rows(stored), stored.piece ---@cast values gk.Tensor
  if stored.part == SCALES and piece.format == "fp8" then
    return (codes.block_scales(piece, values))
  end
  return values:to(values:dtype())
end

---@param pieces gk.Piece[] with the model's own layers, and their formats
---@return gk.StoredTensors
return function(pieces)
  local self = setmetatable({ arrays = {} }, Stored)
  for _, piece in ipairs(pieces) do
    local weight = piece.layer[piece.key]
    local function add(ending, shape, dtype, part)
      self[#self + 1] = {
        name = piece.name .. ending,
        shape = shape,
        dtype = dtype,
        piece = piece,
        part = part,
        is_divided = sharded.total_rows(weight) ~= nil,
      }
    end
    if piece.format then
      local endings, own, scales = codes.ENDINGS[piece.format], codes.shapes(piece, piece.format)
      add(endings[CODES], own, "u8", CODES)
      add(endings[SCALES], scales, codes.scale_type(weight), SCALES)
    else
      add("", piece.shape, tree.float_type(weight))
    end
  end
  return self
end
