-- Self-attention on a layout: the layer's options and parameters, its two passes, and decoding.
-- attention_qkv.lua makes the queries, keys and values, and attention_cache.lua keeps them.
-- attention_paged.lua decodes on a paged cache.
-- The attention between the projections is the class's method, as attention_methods.lua has it.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")
local guards = internal.load("guards")
local kv_cache = internal.load("nn/attention_cache")
local Linear = internal.load("nn/linear")
local methods = internal.load("nn/attention_methods")
local paged = internal.load("nn/attention_paged")
local plain = internal.load("nn/plain")
local qkv = internal.load("nn/attention_qkv")
local RMSNorm = internal.load("nn/rms_norm")
local rotary = internal.load("nn/attention_rotary")
local tree = internal.load("nn/tree")

---@class gk.Attention: gk.Module
---@field qkv gk.Linear its rows are the query heads, then the key heads, then the value heads
---@field out gk.Linear
---@field q_norm gk.RMSNorm?
---@field k_norm gk.RMSNorm?
---@field sinks gk.Tensor? [heads]
---@field relative_bias gk.Tensor? [heads, distances]
---@field frequencies gk.Tensor? f64, a buffer; only under a rotary scaling rule
---@field heads integer
---@field kv_heads integer
---@field head_size integer
---@field value_size integer
---@field rotary gk.RotaryState|false
---@field qk_norm ("head"|"all")?
---@field clamp number?
---@field scale number?
---@field softcap number?
---@field relative_first integer?
---@field __method string?
local Attention = common.layer("Attention", { inputs = 3 })

---@class gk.AttentionLayerOptions
---@field kv_heads integer? divides heads; as many by default
---@field head_size integer? width / heads by default
---@field value_size integer? of a value head; head_size by default
---@field rotary (boolean|gk.RotarySettings)? true by default
---@field bias boolean? of both linear layers; false by default
---@field qkv_bias boolean? `bias` by default
---@field out_bias boolean? `bias` by default
---@field qk_norm ("head"|"all")? RMSNorm on q and k, for each head or over all heads
---@field eps number? of those norms; 1e-5 by default
---@field clamp number? keeps q, k and v within ±clamp, after the norms
---@field scale number? as for gk.attention
---@field softcap number? as for gk.attention
---@field sinks boolean? learns a sink for each head
---@field relative_bias integer? learns a bias for each head and each of so many distances
---@field relative_first integer? as for gk.attention
---@field dtype string?
---@field device string?

---@class gk.AttentionCall
---@field offset integer? as for gk.rotary
---@field positions gk.Integers? as for gk.rotary
---@field bias any? a sparse tensor, as for gk.attention
---@field per ("head"|"batch"|"kv_head")? as for gk.attention

local MOST_HEAD_SIZE = 256 -- as gk.attention has it

local switch_or_table = check.reader("true, false or a table", function(value)
  return type(value) == "boolean" or type(value) == "table"
end)

local DECODE_OPTIONS = { per = { check.any } }
local FORWARD_OPTIONS =
  { bias = { check.any }, offset = { check.any }, per = { check.any }, positions = { check.any } }

-- ---- Making ----

local function read_options(self, width, heads, options)
  local known = {
    kv_heads = { check.count, heads },
    head_size = { check.count, math.tointeger(width / heads) },
    value_size = { check.count },
    rotary = { switch_or_table, true },
    bias = { check.boolean, false },
    qkv_bias = { check.boolean },
    out_bias = { check.boolean },
    qk_norm = { check.choice("head", "all") },
    eps = { check.non_negative },
    clamp = { check.finite_positive },
    scale = { check.finite },
    softcap = { check.finite_positive },
    sinks = { check.boolean, false },
    relative_bias = { check.count },
    relative_first = { check.integer },
  }
  for name, option in pairs(methods.of(self).options) do
    known[name] = option
  end
  local chosen, placement = common.options(self, options, known)
  if not chosen.head_size then
    local format = "heads must divide width, %d, or head_size be given; got %d"
    check.fail(self.name, format, width, heads)
  elseif heads % chosen.kv_heads ~= 0 then
    check.fail(self.name, "kv_heads must divide heads, %d, got %d", heads, chosen.kv_heads)
  elseif chosen.relative_first and not chosen.relative_bias then
    check.fail(self.name, "relative_first needs relative_bias, got %d alone", chosen.relative_first)
  end
  chosen.value_size = chosen.value_size or chosen.head_size
  for _, name in ipairs({ "head_size", "value_size" }) do
    if chosen[name] > MOST_HEAD_SIZE then
      check.fail(self.name, "%s must be at most %d, got %d", name, MOST_HEAD_SIZE, chosen[name])
    end
  end
  return chosen, placement
end

local function new_linear(inputs, outputs, chosen, bias)
  if bias == nil then
    bias = chosen.bias
  end
  return Linear(inputs, outputs, { bias = bias, dtype = chosen.dtype, device = chosen.device })
end

local function new_norm(heads, chosen)
  local width = (chosen.qk_norm == "all" and heads or 1) * chosen.head_size
  return RMSNorm(width, { eps = chosen.eps, dtype = chosen.dtype, device = chosen.device })
end

---@param width integer
---@param heads integer
---@param options? gk.AttentionLayerOptions
function Attention:init(width, heads, options, ...)
  check.arity("Attention", options, ...)
  width, heads = check.count(self.name, "width", width), check.count(self.name, "heads", heads)
  local chosen, placement = read_options(self, width, heads, options)
  local kv_heads, head_size, value_size = chosen.kv_heads, chosen.head_size, chosen.value_size
  self.heads, self.kv_heads, self.head_size, self.value_size =
    heads, kv_heads, head_size, value_size
  self.qk_norm, self.clamp = chosen.qk_norm, chosen.clamp
  self.scale, self.softcap = chosen.scale, chosen.softcap
  self.rotary = false
  if chosen.rotary then
    rotary.add(self, head_size, chosen.rotary, chosen.device)
  end
  local key_heads = qkv.key_heads(self)
  local rows = (heads + key_heads) * head_size + key_heads * value_size
  self.qkv = new_linear(width, rows, chosen, chosen.qkv_bias)
  self.out = new_linear(heads * value_size, width, chosen, chosen.out_bias)
  if chosen.qk_norm then
    self.q_norm, self.k_norm = new_norm(heads, chosen), new_norm(key_heads, chosen)
  end
  if chosen.sinks then
    self:add_parameter("sinks", gk.zeros({ heads }, placement))
  end
  if chosen.relative_bias then
    self:add_parameter("relative_bias", gk.zeros({ heads, chosen.relative_bias }, placement))
    self.relative_first = math.tointeger(chosen.relative_first)
  end
  methods.of(self).init(self, chosen)
end

-- ---- The two passes ----

local function projection_of(self)
  return methods.of(self).projection or qkv
end

---@param x gk.Tensor [batch, length, width]
---@param layout gk.Layout? length by length; nil means every key
---@param options? gk.AttentionCall
---@return gk.Tensor y like x
---@return table ctx
function Attention:forward(x, layout, options)
  local call = check.options(self.name, options, FORWARD_OPTIONS)
  methods.of(self).check_call(self.name, self, layout, call, false)
  check.optional_layout(self.name, "layout", layout)
  qkv.check_input(self, x)
  local ctx = { layer = self, call = call }
  local q, k, v, mixed, y
  q, k, v, ctx.qkv = projection_of(self).forward(self, x, call, true)
  -- The positions are kept apart from the caller's, which may change before backward.
  if gk.type(call.positions) == "tensor" then
    call.positions = call.positions:clone()
  elseif call.positions and self.rotary then
    call.positions = gk.tensor(call.positions, { dtype = "i64", device = x:device() })
  end
  mixed = methods.of(self).forward(self, { x = x, q = q, k = k, v = v, layout = layout }, ctx)
  y, ctx.out = self.out:forward(qkv.join_heads(mixed))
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
  local dmixed = qkv.split_heads(self.out:backward(ctx.out, dy), self.heads, self.value_size)
  local grads = methods.of(self).backward(self, ctx, dmixed)
  local dx = projection_of(self).backward(self, ctx.qkv, ctx.call, { grads.q, grads.k, grads.v })
  if grads.x then
    dx:add_(grads.x)
  end
  if grads.bias then
    return dx, grads.bias
  end
  return dx
end

-- ---- Decoding ----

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
  local placement =
    check.options(who, options, { dtype = { check.float_type, tree.float_type(weight) } })
  placement.device = weight:device()
  return kv_cache.new(self, batch, capacity, placement)
end

---The result for the next positions of sequences whose earlier ones are in the cache, which grows.
---@param x gk.Tensor [batch, count, width]
---@param layout gk.Layout? of the whole sequence; a query sees no key past x's last
---@param cache gk.AttentionCache
---@param options? {per: ("head"|"batch"|"kv_head")?}
---@return gk.Tensor y like x
function Attention:decode(x, layout, cache, options, ...)
  check.arity("decode", options, ...)
  local who = internal.check_module("decode", "self", self).name .. ":decode"
  local call = check.options(who, options, DECODE_OPTIONS)
  methods.of(self).check_call(who, self, layout, call, true)
  local before, count =
    kv_cache.check_room(who, self, cache, x, check.optional_layout(who, "layout", layout))
  kv_cache.claim(who, self, cache)
  local q, k, v = projection_of(self).forward(self, x, { offset = before }, false)
  local input = { x = x, q = q, layout = layout, cache = cache }
  input.k, input.v =
    kv_cache.append(cache.keys, before, k), kv_cache.append(cache.values, before, v)
  local y = self.out(qkv.join_heads(methods.of(self).decode(self, input, call)))
  cache.length = before + count
  return y
end

---The causal result for the tokens of a paged cache's step, whose keys and values it adds there.
---@param x gk.Tensor [rows, count, width]
---@param layout gk.Layout? of the whole sequence; it is intersected with causality and the window
---@param cache gk.PagedCache
---@param index integer this layer's number in the cache
---@param options? {per: ("head"|"kv_head")?}
---@return gk.Tensor y like x
function Attention:decode_paged(x, layout, cache, index, options, ...)
  check.arity("decode_paged", options, ...)
  local who = internal.check_module("decode_paged", "self", self).name .. ":decode_paged"
  local place = check.options(who, options, DECODE_OPTIONS)
  place.cache, place.index = paged.a_cache(who, "cache", cache), check.count(who, "index", index)
  place.layout = check.optional_layout(who, "layout", layout)
  qkv.check_input(self, x)
  if paged.obstacle(self) then
    check.fail(who, "a layer that %s cannot use a paged cache; use decode", paged.obstacle(self))
  end
  guards.layer(self)
  local stage = paged.stage(self, x, place)
  return plain.is_built_in(self) and gk.scope(stage, x) or stage(x)
end

function Attention:settings(...)
  check.arity("settings", self, ...)
  local options = {
    kv_heads = self.kv_heads,
    head_size = self.head_size,
    value_size = self.value_size ~= self.head_size and self.value_size or nil,
    rotary = self.rotary ~= false,
    qk_norm = self.qk_norm,
    clamp = self.clamp,
    scale = self.scale,
    softcap = self.softcap,
    sinks = self.sinks and true,
    relative_bias = self.relative_bias and self.relative_bias:size(2),
    relative_first = self.relative_first,
  }
  for name in pairs(methods.of(self).options) do
    options[name] = self[name]
  end
  for key, value in pairs(self.rotary or {}) do
    options["rotary." .. key] = value
  end
  return common.settings({ self.qkv.weight:size(2), self.heads }, options, self.qkv.weight)
end

return Attention
