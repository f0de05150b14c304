-- Self-attention on a layout, with rotary positions. One GEMM makes the queries, keys and
-- values. They are rotated where they lie, and gk.attention reads them through views.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")
local Linear = internal.load("nn/linear")

---@class gk.Attention: gk.Module
---@field qkv gk.Linear its rows are the query heads, then the key heads, then the value heads
---@field out gk.Linear
---@field heads integer
---@field kv_heads integer
---@field head_size integer
---@field rotary gk.RotarySettings|false
---@field scale number?
local Attention = common.layer("Attention", { inputs = 3 })

---@class gk.RotarySettings
---@field base number?
---@field features integer?
---@field interleaved boolean?

---@class gk.AttentionLayerOptions
---@field kv_heads integer? divides heads; as many by default
---@field head_size integer? width / heads by default
---@field rotary (boolean|gk.RotarySettings)? true by default
---@field bias boolean? of both linear layers; false by default
---@field scale number? as for gk.attention
---@field dtype string?
---@field device string?

---@class gk.AttentionCall
---@field offset integer? as for gk.rotary
---@field positions gk.Integers? as for gk.rotary
---@field bias any? a sparse tensor, as for gk.attention
---@field per ("head"|"batch")? as for gk.attention

---@class gk.AttentionCache
---@field keys gk.Tensor [batch, kv_heads, capacity, head_size], rotated
---@field values gk.Tensor the same shape
---@field length integer the positions that are filled; lower it to go back

local HEAD_AXIS = 3 -- of [batch, length, heads, head_size]
local MOST_HEAD_SIZE = 256 -- as gk.attention has it

local finite = check.number_reader("a finite number", function(value)
  return math.abs(value) < math.huge
end)

local a_layout = check.reader("a layout", function(value)
  return gk.type(value) == "layout"
end)

local switch_or_table = check.reader("true, false or a table", function(value)
  return type(value) == "boolean" or type(value) == "table"
end)

local a_cache = check.reader("what layer:cache gives", function(value)
  return type(value) == "table"
    and gk.type(value.keys) == "tensor"
    and gk.type(value.values) == "tensor"
end)

local ROTARY_OPTIONS = {
  base = {
    check.number_reader("a finite number of at least 1", function(value)
      return value >= 1 and value < math.huge
    end),
  },
  features = { check.count },
  interleaved = { check.boolean },
}

-- The ops check these.
local function passed_on(_, _, value)
  return value
end
local DECODE_OPTIONS = { per = { passed_on } }
local FORWARD_OPTIONS =
  { bias = { passed_on }, offset = { passed_on }, per = { passed_on }, positions = { passed_on } }

---@return gk.RotarySettings|false
local function rotary_settings(who, given, head_size)
  local rotary = given and check.options(who, given ~= true and given or nil, ROTARY_OPTIONS)
  local features = rotary and (rotary.features or head_size)
  if features and (features % 2 == 1 or features > head_size) then
    local format = "rotary positions turn an even number of a head's %d features, got %d"
    check.fail(who, format, head_size, features)
  end
  return rotary
end

---@param width integer
---@param heads integer
---@param options? gk.AttentionLayerOptions
function Attention:init(width, heads, options, ...)
  check.arity("Attention", options, ...)
  width, heads = check.count(self.name, "width", width), check.count(self.name, "heads", heads)
  local chosen = common.options(self, options, {
    kv_heads = { check.count, heads },
    head_size = { check.count, math.tointeger(width / heads) },
    rotary = { switch_or_table, true },
    bias = { check.boolean, false },
    scale = { finite },
  })
  if not chosen.head_size then
    check.fail(
      self.name,
      "heads must divide width, %d, or head_size be given; got %d",
      width,
      heads
    )
  elseif chosen.head_size > MOST_HEAD_SIZE then
    check.fail(self.name, "head_size must be at most %d, got %d", MOST_HEAD_SIZE, chosen.head_size)
  elseif heads % chosen.kv_heads ~= 0 then
    check.fail(self.name, "kv_heads must divide heads, %d, got %d", heads, chosen.kv_heads)
  end
  self.heads, self.kv_heads, self.head_size = heads, chosen.kv_heads, chosen.head_size
  self.rotary = rotary_settings(self.name, chosen.rotary, self.head_size)
  self.scale = chosen.scale
  local linear = { bias = chosen.bias, dtype = chosen.dtype, device = chosen.device }
  self.qkv = Linear(width, (heads + 2 * self.kv_heads) * self.head_size, linear)
  self.out = Linear(heads * self.head_size, width, linear)
end

---The shape of x's queries, keys and values: [batch, length, all their heads, head_size].
local function fused_shape(self, x)
  local shape, width = check.tensor(self.name, "x", x):shape(), self.qkv.weight:size(2)
  if #shape ~= 3 or shape[3] ~= width then
    local format = "x must have shape [batch, length, %d], got %s"
    check.fail(self.name, format, width, check.shape_text(shape))
  end
  return { shape[1], shape[2], self.heads + 2 * self.kv_heads, self.head_size }
end

---Views of the queries, the keys and the values, each [batch, its heads, length, head_size].
local function split(self, fused)
  local by_head, heads, kv_heads = fused:transpose(2, HEAD_AXIS), self.heads, self.kv_heads
  return by_head:narrow(2, 1, heads),
    by_head:narrow(2, heads + 1, kv_heads),
    by_head:narrow(2, heads + kv_heads + 1, kv_heads)
end

---The options of gk.rotary for one call, or false.
local function rotary_options(self, call, inverse)
  local rotary = self.rotary
  return rotary
    and {
      base = rotary.base,
      features = rotary.features,
      interleaved = rotary.interleaved,
      offset = call.offset,
      positions = call.positions,
      inverse = inverse,
    }
end

---@return gk.Tensor fused with the queries and keys rotated, in one launch
---@return any ctx of the GEMM, unless `is_plain`
local function project(self, x, call, is_plain)
  local shape = fused_shape(self, x)
  local flat, ctx
  if is_plain then
    flat = self.qkv(x)
  else
    flat, ctx = self.qkv:forward(x)
  end
  local fused = flat:reshape(shape)
  if self.rotary then
    local rotated = fused:transpose(2, HEAD_AXIS):narrow(2, 1, self.heads + self.kv_heads)
    internal.rotary_into(rotated, rotated, rotary_options(self, call, false))
  end
  return fused, ctx
end

local function attention_options(self, call)
  return {
    scale = self.scale,
    bias = call.bias,
    per = call.per,
  }
end

---[batch, heads, length, head_size] as [batch, length, heads head_size]
local function join_heads(y)
  local batch, heads, length, size = table.unpack(y:shape())
  return y:transpose(2, HEAD_AXIS):reshape({ batch, length, heads * size })
end

---@param x gk.Tensor [batch, length, width]
---@param layout gk.Layout length by length
---@param options? gk.AttentionCall
---@return gk.Tensor y like x
---@return table ctx
function Attention:forward(x, layout, options)
  a_layout(self.name, "layout", layout)
  local call = check.options(self.name, options, FORWARD_OPTIONS)
  local ctx = { layer = self, call = call }
  local fused, mixed, y
  fused, ctx.qkv = project(self, x, call)
  -- The positions are kept apart from the caller's, which may change before backward.
  if gk.type(call.positions) == "tensor" then
    call.positions = call.positions:clone()
  elseif call.positions and self.rotary then
    call.positions = gk.tensor(call.positions, { dtype = "i64", device = x:device() })
  end
  local q, k, v = split(self, fused)
  mixed, ctx.attention = gk.attention.forward(q, k, v, layout, attention_options(self, call))
  y, ctx.out = self.out:forward(join_heads(mixed))
  ctx.shape = fused:shape()
  return y, ctx
end

---@param ctx table
---@param dy gk.Tensor
---@return gk.Tensor dx
---@return any dbias if forward was given a bias
function Attention:backward(ctx, dy)
  if type(ctx) ~= "table" or ctx.layer ~= self then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  end
  local batch, length, all_heads, size = table.unpack(ctx.shape)
  local dmixed = self.out:backward(ctx.out, dy):reshape({ batch, length, self.heads, size })
  local dq, dk, dv, dbias = gk.attention.backward(ctx.attention, dmixed:transpose(2, HEAD_AXIS))
  local dfused = gk.empty(ctx.shape, { dtype = dq:dtype(), device = dq:device() })
  local q_part, k_part, v_part = split(self, dfused)
  local back = rotary_options(self, ctx.call, true)
  if back then
    internal.rotary_into(q_part, dq, back)
    internal.rotary_into(k_part, dk, back)
  else
    q_part:copy_(dq)
    k_part:copy_(dk)
  end
  v_part:copy_(dv)
  local dx = self.qkv:backward(ctx.qkv, dfused:reshape({ batch, length, all_heads * size }))
  if dbias then
    return dx, dbias
  end
  return dx
end

---An empty store for the keys and values of `capacity` positions, which `decode` fills.
---@param batch integer
---@param capacity integer
---@param options? {dtype: string?} that of x; the weights' by default
---@return gk.AttentionCache
function Attention:cache(batch, capacity, options, ...)
  check.arity("cache", options, ...)
  internal.check_module("cache", "self", self)
  local who, weight = self.name .. ":cache", self.qkv.weight
  batch, capacity = check.size(who, "batch", batch), check.size(who, "capacity", capacity)
  local placement = check.options(who, options, { dtype = { check.float_type, weight:dtype() } })
  placement.device = weight:device()
  local shape = { batch, self.kv_heads, capacity, self.head_size }
  return { keys = gk.zeros(shape, placement), values = gk.zeros(shape, placement), length = 0 }
end

---@return integer before the positions in the cache
---@return integer count those of x
local function check_room(self, who, x, layout, cache)
  local shape = fused_shape(self, x)
  local before, count = check.size(who, "cache.length", cache.length), shape[2]
  local keys, _, rows, cols = cache.keys, table.unpack(layout:shape())
  if keys:size(2) ~= self.kv_heads or keys:size(4) ~= self.head_size then
    local format = "the cache has %d heads of %d, but the layer has %d of %d"
    check.fail(who, format, keys:size(2), keys:size(4), self.kv_heads, self.head_size)
  elseif keys:size(1) ~= shape[1] or keys:dtype() ~= x:dtype() then
    local format = "the cache is for a batch of %d in %s, but x has one of %d in %s"
    check.fail(who, format, keys:size(1), keys:dtype(), shape[1], x:dtype())
  elseif count > keys:size(3) - before then
    local format = "the cache holds %d of %d positions, so %d more do not fit"
    check.fail(who, format, before, keys:size(3), count)
  elseif before + count > math.min(rows, cols) then
    check.fail(who, "the layout is %d by %d, but x ends at position %d", rows, cols, before + count)
  end
  return before, count
end

local writers = setmetatable({}, { __mode = "kv" }) -- by a cache's keys, the last layer to add some

---Another layer may be a copy of this one, so its keys are not refused.
---@param self gk.Attention
---@param who string
---@param cache gk.AttentionCache
local function claim(self, who, cache)
  local writer = cache.length > 0 and writers[cache.keys]
  if writer and writer.qkv.weight ~= self.qkv.weight then
    check.warn(who, "the cache holds the keys of another layer; give each layer a cache of its own")
  end
  writers[cache.keys] = self
end

---The result for the next positions of sequences whose earlier ones are in the cache, which grows.
---@param x gk.Tensor [batch, count, width]
---@param layout gk.Layout of the whole sequence; a query sees no key past x's last
---@param cache gk.AttentionCache
---@param options? {per: ("head"|"batch")?}
---@return gk.Tensor y like x
function Attention:decode(x, layout, cache, options, ...)
  check.arity("decode", options, ...)
  local who = internal.check_module("decode", "self", self).name .. ":decode"
  local call = check.options(who, options, DECODE_OPTIONS)
  layout, cache = a_layout(who, "layout", layout), a_cache(who, "cache", cache)
  local before, count = check_room(self, who, x, layout, cache)
  claim(self, who, cache)
  local q, k, v = split(self, (project(self, x, { offset = before }, true)))
  cache.keys:narrow(3, before + 1, count):copy_(k)
  cache.values:narrow(3, before + 1, count):copy_(v)
  local length = before + count
  local keys, values = cache.keys:narrow(3, 1, length), cache.values:narrow(3, 1, length)
  local seen = layout:narrow(2, before + 1, count):narrow(3, 1, length)
  local y = self.out(join_heads(gk.attention(q, keys, values, seen, attention_options(self, call))))
  cache.length = length
  return y
end

function Attention:settings(...)
  check.arity("settings", self, ...)
  local options = { kv_heads = self.kv_heads, head_size = self.head_size, scale = self.scale }
  options.rotary = self.rotary ~= false
  for key, value in pairs(self.rotary or {}) do
    options["rotary." .. key] = value
  end
  return common.settings({ self.qkv.weight:size(2), self.heads }, options, self.qkv.weight)
end

return Attention
