-- The tensors of a model's folder: checking them against pieces by their headers alone, and then
-- reading each straight into its place. A shard is opened only when a tensor in it is asked about.
local gk, internal = ...
local check = internal.load("check")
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
  return self.is_expected[name] ~= nil
end

---The header's entry for a float tensor.
---@param name string
---@param axes integer? that it must have
---@return {dtype: string, shape: integer[]}
function Checkpoint:describe(name, axes)
  if not self:has(name) then
    self:fail("there is no tensor %s", name)
  end
  local entry = configs.relay(self.who, internal.describe_stored, self.reader, name)
  if not mapping.BYTES[entry.dtype] then
    local kind = entry.dtype or entry.stored_dtype or entry.type
    self:fail("%s is quantised (%s); use a float checkpoint", name, kind)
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
  return dtype == "f64" and "f32" or dtype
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

---Checks a piece against the header, and lists it for `read`.
---@param piece gk.Piece
function Checkpoint:expect(piece)
  local wanted = check.shape_text(piece.shape)
  local got = check.shape_text(self:describe(piece.name).shape)
  if got ~= wanted then
    self:fail("%s must have shape %s, got %s", piece.name, wanted, got)
  end
  self.is_expected[piece.name] = true
  table.insert(self.pieces, piece)
end

---A scale or a bias that was passed over would make the results silently wrong.
---@param place string where the tensors are going
---@param may_stay fun(name: string): any
function Checkpoint:refuse_the_rest(place, may_stay)
  for _, name in ipairs(self.names) do
    if not (self.is_expected[name] or may_stay(name)) then
      if name:find("scale") then
        self:fail("%s is the scale of a quantised weight", name)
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

---Gives the piece's parameter memory of its own. A buffer has that already.
local function allocate(self, piece)
  local old = piece.layer[piece.key]
  if not tree.is_buffer(piece.layer, piece.key) then
    local is_rounded = piece.is_router and self:describe(piece.name).dtype ~= old:dtype()
    local placement = { dtype = is_rounded and "f32" or old:dtype(), device = old:device() }
    piece.layer[piece.key] = gk.keep(gk.empty(old:shape(), placement))
  end
end

---A rearranged piece passes through a copy, so it goes one expert at a time.
local function read_piece(self, piece)
  local t = piece.layer[piece.key]
  local view, skipped = mapping.view(piece, t, sharded.total_rows(t))
  local row = view and view:numel() > 0 and view:numel() // view:size(1)
  for i, part in ipairs(not row and {} or piece.arrange and view or { view }) do
    self:read_part(piece.name, (skipped + i - 1) * row, part)
  end
end

---Reads all the pieces that were expected.
---@param shows_progress boolean
function Checkpoint:read(shows_progress)
  local sizes, total, is_allocated = {}, 0, {}
  for i, piece in ipairs(self.pieces) do
    sizes[i] = mapping.elements(piece.shape) * mapping.BYTES[self:describe(piece.name).dtype]
    total = total + sizes[i]
    if not is_allocated[piece.layer[piece.key]] then
      allocate(self, piece)
      is_allocated[piece.layer[piece.key]] = true
    end
  end
  local options = { label = "loading", unit = "bytes" }
  local bar <close> = shows_progress and gk.progress(total, options) or nil
  for i, piece in ipairs(self.pieces) do
    gk.scope(read_piece, self, piece)
    if bar then
      bar:advance(sizes[i])
    end
  end
end

---@param who string
---@param folder string
---@return gk.Checkpoint
return function(who, folder)
  local self = { who = who, folder = folder, is_expected = {}, pieces = {} }
  self.reader, self.names = configs.relay(who, internal.open_reader, folder)
  for _, name in ipairs(self.names) do
    self.is_expected[name] = false
  end
  return setmetatable(self, Checkpoint)
end
