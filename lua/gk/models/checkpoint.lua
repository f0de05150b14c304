-- The tensors of a model's folder: checking them against pieces by their headers alone, and then
-- reading each straight into its place. A shard is opened only when a tensor in it is asked about.
local gk, internal = ...
local check = internal.load("check")
local codes = internal.load("models/codes")
local configs = internal.load("models/config")
local mapping = internal.load("models/mapping")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")

---@class gk.Checkpoint
---@field who string
---@field folder string
---@field reader any
---@field names string[] in order
---@field is_expected table<string, boolean> by stored name, whether a piece has claimed it
---@field pieces gk.Piece[] those that have been claimed
---@field pieces_of table<gk.Tensor, gk.Piece[]> the same, by the parameter that they will replace
---@field is_quantized boolean whether config.json says so
local Checkpoint = {}
Checkpoint.__index = Checkpoint

function Checkpoint:__close()
  local _ <close> = self.reader
end

---@param format string
---@param ... any
function Checkpoint:fail(format, ...)
  check.fail(self.who, "%s: %s", self.folder, format:format(...))
end

---@param name string
---@return boolean
function Checkpoint:has(name)
  return self.is_expected[name] ~= nil or self.is_expected[name .. "_blocks"] ~= nil
end

local function header_of(self, name)
  if self.is_expected[name] == nil then
    self:fail("there is no tensor %s", name)
  end
  return configs.relay(self.who, internal.describe_stored, self.reader, name)
end

---The format of a weight, if it is stored in one that gk knows.
---@param name string
---@return gk.Format?
function Checkpoint:format_of(name)
  if self.is_expected[name] == nil then
    return self:has(name) and "mxfp4" or nil
  end
  local has_scales = self.is_quantized or self:has(name .. "_scale_inv")
  return has_scales and header_of(self, name).stored_dtype == "F8_E4M3" and "fp8" or nil
end

---The header's entry for a float tensor, or what stands for it if it is quantised.
---@param name string
---@param axes integer? that it must have
---@return {dtype: string, shape: integer[]}
function Checkpoint:describe(name, axes)
  local format = self:format_of(name)
  local entry = header_of(self, name .. (format and codes.ENDINGS[format][1] or ""))
  local is_e5m2 = self.is_quantized and entry.stored_dtype == "F8_E5M2"
  if format == "mxfp4" and entry.shape and #entry.shape > 2 then
    local bytes = table.remove(entry.shape)
    entry.shape[#entry.shape] = entry.shape[#entry.shape] * bytes * 2
  end
  entry.dtype = format and entry.shape and format or entry.dtype
  if is_e5m2 or not mapping.BYTES[entry.dtype] then
    local kind = is_e5m2 and "e5m2" or entry.dtype or entry.stored_dtype or entry.type
    self:fail("%s is quantised (%s); use a float checkpoint, or one in fp8 or mxfp4", name, kind)
  elseif axes and #entry.shape ~= axes then
    self:fail("%s must have %d axes, got shape %s", name, axes, check.shape_text(entry.shape))
  end
  return entry
end

---The dtype to compute in by default, which is that of a large weight.
---@param name string
---@return string
function Checkpoint:dtype_of(name)
  local dtype = self:describe(name).dtype
  return dtype == "f64" and "f32" or codes.ENDINGS[dtype] and "bf16" or dtype
end

---The name of the tensor by which a naming is known, after the router's.
---@param naming gk.ExpertNaming
local function first_expert(naming)
  return naming.down or ("experts.0.%s.weight"):format(naming.each[3])
end

---The naming of a layer's experts. If only a router matches, checking the pieces names the gap.
---@param layer string such as "model.layers.1"
---@param namings gk.ExpertNaming[]
---@return gk.ExpertNaming
---@return string router the name of that tensor
---@return string down the name of the first down projection
function Checkpoint:find_naming(layer, namings)
  local routers, best = {}, {} ---@type string[], any[]
  for _, naming in ipairs(namings) do
    local prefix = ("%s.%s."):format(layer, naming.block)
    local router, down = prefix .. naming.router .. ".weight", prefix .. first_expert(naming)
    routers[#routers + 1] = router ~= routers[#routers] and router or nil
    local has_experts = self:has(down) or naming.up and self:has(prefix .. naming.up)
    if self:has(router) and (has_experts or not best[1]) then
      best = { naming, router, down }
    end
  end
  if not best[1] and self:has(layer .. ".mlp.down_proj.weight") then
    self:fail("%s is a dense layer, with no experts", layer)
  elseif not best[1] then
    self:fail("there is no tensor %s", table.concat(routers, " or "))
  end
  return best[1], best[2], best[3]
end

local function claim(self, name, shape, wanted_shape)
  local got, wanted = check.shape_text(shape), check.shape_text(wanted_shape)
  if got ~= wanted then
    self:fail("%s must have shape %s, got %s", name, wanted, got)
  end
  self.is_expected[name] = true
end

-- By format, the stored dtypes of its codes and of its scales.
local STORED_DTYPES = {
  fp8 = { { "F8_E4M3" }, { "F32", "BF16", "F16" } },
  mxfp4 = { { "U8" }, { "U8" } },
}

local function claim_quantised(self, piece)
  local inputs = piece.layer[piece.key]:size(#piece.layer[piece.key]:shape())
  if
    #piece.shape < 2
    or piece.key:find("bias$")
    or piece.format == "mxfp4" and inputs % 32 ~= 0
  then
    self:fail(
      "%s, of shape %s, cannot be in %s",
      piece.name,
      check.shape_text(piece.shape),
      piece.format
    )
  end
  for i, shape in ipairs({ codes.shapes(piece, piece.format) }) do
    local name = piece.name .. codes.ENDINGS[piece.format][i]
    local entry = header_of(self, name)
    local a_dtype = check.choice(table.unpack(STORED_DTYPES[piece.format][i]))
    a_dtype(self.who, ("%s: the dtype of %s"):format(self.folder, name), entry.stored_dtype)
    claim(self, name, entry.shape, shape)
    piece.scale_type = entry.dtype
  end
end

---Checks a piece against the header, and lists it for `read`.
---@param piece gk.Piece
function Checkpoint:expect(piece)
  piece.format = self:format_of(piece.name)
  if piece.format then
    claim_quantised(self, piece)
  else
    claim(self, piece.name, self:describe(piece.name).shape, piece.shape)
  end
  local parameter = piece.layer[piece.key]
  self.pieces_of[parameter] = self.pieces_of[parameter] or {}
  table.insert(self.pieces_of[parameter], piece)
  table.insert(self.pieces, piece)
end

---A scale or a bias that was passed over would make the results silently wrong.
---@param place string where the tensors are going
---@param may_stay fun(name: string): any
function Checkpoint:refuse_the_rest(place, may_stay)
  for _, name in ipairs(self.names) do
    if not (self.is_expected[name] or may_stay(name)) then
      if name:find("scale") then
        self:fail("%s is the scale of a quantised weight of a kind that gk does not read", name)
      elseif mapping.elements(self:describe(name).shape) > 0 then
        self:fail("%s has no place in %s", name, place)
      end
    end
  end
end

---Fills `target` with a stored tensor's elements, from number `skipped` + 1 on.
---@param name string
---@param skipped integer
---@param target gk.Tensor
function Checkpoint:read_part(name, skipped, target)
  configs.relay(self.who, internal.read_part, self.reader, name, skipped, target)
end

---The codes and the scales of a quantised piece.
---@return gk.CodeSource
local function code_source(self, device)
  return function(piece, count, skipped)
    local arrays = {}
    for i, shape in ipairs({ codes.shapes(piece, piece.format, count) }) do
      local dtype = i == 2 and piece.format == "fp8" and "f32" or "u8"
      arrays[i] = gk.empty(shape, { dtype = dtype, device = device })
      local name = piece.name .. codes.ENDINGS[piece.format][i]
      self:read_part(name, skipped * mapping.elements({ table.unpack(shape, 2) }), arrays[i])
    end
    return arrays[1], arrays[2]
  end
end

---Reads a piece into a float parameter. A rearranged one passes through a copy, so it goes one
---expert at a time.
local function read_piece(self, piece)
  local t = piece.layer[piece.key]
  local view, skipped = codes.view(piece, piece.format, t, sharded.total_rows(t))
  local row = view and view:numel() > 0 and view:numel() // view:size(1)
  if view and row and piece.format then
    local own, scales = code_source(self, t:device())(piece, view:size(1), skipped)
    local stored = gk.quantized(own, scales, piece.format)
    view:copy_(gk.dequantize(stored, { dtype = t:dtype() }):reshape(view:shape()))
    return
  end
  for i, part in ipairs(not row and {} or piece.arrange and view or { view }) do
    self:read_part(piece.name, (skipped + i - 1) * row, part)
  end
end

---The format in which a parameter can stay: that of all its pieces, if its layer can take it.
---@param pieces gk.Piece[]
local function kept_format(self, pieces)
  local first, is_matrix = pieces[1], false
  for _, piece in ipairs(pieces) do
    if piece.format ~= first.format then
      local format = "%s: %s and %s are one weight, but are not quantised alike, so it is widened"
      return check.warn(self.who, format, self.folder, first.name, piece.name)
    end
  end
  for _, key in ipairs(first.layer.__matrices) do
    is_matrix = is_matrix or key == first.key
  end
  return is_matrix and first.format or nil
end

---Gives a parameter its memory and its values. A buffer has the memory already.
---@param pieces gk.Piece[]
local function read_parameter(self, pieces, widens)
  local first = pieces[1]
  local layer, key, old = first.layer, first.key, first.layer[first.key]
  local format = not widens and kept_format(self, pieces)
  if format then
    layer[key] = codes.join(old, pieces, format, code_source(self, old:device()))
    return codes.note_scales(layer[key], pieces)
  elseif not tree.is_buffer(layer, key) then
    local is_rounded = first.is_router and self:describe(first.name).dtype ~= old:dtype()
    local placement = { dtype = is_rounded and "f32" or old:dtype(), device = old:device() }
    layer[key] = gk.keep(gk.empty(old:shape(), placement))
  end
  for _, piece in ipairs(pieces) do
    gk.scope(read_piece, self, piece)
  end
end

---@class gk.CheckpointReading
---@field progress boolean?
---@field widens boolean? gives quantised weights their layers' dtype
---@field finish fun(layer: gk.Module, key: string)? is told of each parameter once it is whole

---Reads all the pieces that were expected, a parameter at a time.
---@param reading gk.CheckpointReading
function Checkpoint:read(reading)
  local parameters, sizes, total = {}, {}, 0
  for _, piece in ipairs(self.pieces) do
    local pieces = self.pieces_of[piece.layer[piece.key]]
    local kind = piece.format or self:describe(piece.name).dtype
    local size = math.ceil(mapping.elements(piece.shape) * mapping.BYTES[kind])
    parameters[#parameters + 1] = piece == pieces[1] and pieces or nil
    sizes[pieces], total = (sizes[pieces] or 0) + size, total + size
  end
  local options = { label = "loading", unit = "bytes" }
  local bar <close> = reading.progress and gk.progress(total, options) or nil
  for _, pieces in ipairs(parameters) do
    read_parameter(self, pieces, reading.widens)
    if reading.finish then
      reading.finish(pieces[1].layer, pieces[1].key)
    end
    if bar then
      bar:advance(sizes[pieces])
    end
  end
end

---@param c gk.ModelConfig
---@return gk.Checkpoint
return function(c)
  local self = { who = c.who, folder = c.folder, is_expected = {}, pieces = {}, pieces_of = {} }
  self.is_quantized = c:quantization() ~= nil
  self.reader, self.names = configs.relay(c.who, internal.open_reader, c.folder)
  for _, name in ipairs(self.names) do
    self.is_expected[name] = false
  end
  return setmetatable(self, Checkpoint)
end
