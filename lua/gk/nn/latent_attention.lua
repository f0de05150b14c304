-- Multi-head latent attention (MLA), as in DeepSeek-V2 and V3: an nn.Attention whose queries, keys
-- and values come through low-rank projections.
--
-- One GEMM, `qkv`, makes the queries' latent, that of the keys and values, and one rotary key that
-- all heads share. Each latent is normalised and projected up. A head's last features are turned.
local gk, internal = ...
local Attention = internal.load("nn/attention")
local check = internal.load("check")
local common = internal.load("nn/common")
local Linear = internal.load("nn/linear")
local methods = internal.load("nn/attention_methods")
local protocol = internal.load("protocol")
local qkv = internal.load("nn/attention_qkv")
local RMSNorm = internal.load("nn/rms_norm")
local rotary = internal.load("nn/attention_rotary")

---@class gk.LatentAttention: gk.Attention
---@field q_up gk.Linear from the queries' latent, or without `q_rank` from x
---@field kv_norm gk.RMSNorm
---@field kv_up gk.Linear for each head, the rows of its key and then those of its value
---@field q_rank integer?
---@field kv_rank integer
---@field rotary_size integer
local LatentAttention = Attention:extend("LatentAttention")
protocol.built_in[LatentAttention] = Attention.forward

---@class gk.LatentAttentionOptions
---@field q_rank integer? of the queries' latent; none by default
---@field kv_rank integer? of the latent of the keys and values; 512 by default
---@field head_size integer? of a query or a key, with its rotary part; 192 by default
---@field rotary_size integer? the last features of a head, which are turned; 64 by default
---@field value_size integer? head_size - rotary_size by default
---@field rotary (true|gk.RotarySettings)?
---@field bias boolean? of `qkv` and `out`; false by default
---@field eps number? of the latents' norms; 1e-5 by default
---@field scale number? as for gk.attention
---@field dtype string?
---@field device string?

local fits_a_head = check.number_reader("an integer from 1 to 256", function(value)
  return value >= 1 and value <= 256
end)

---@type gk.Reader
local function a_head_size(who, name, value)
  return check.count(who, name, fits_a_head(who, name, value))
end

local true_or_table = check.reader("true or a table", function(value)
  return value == true or type(value) == "table"
end)

---@param width integer
---@param heads integer
---@param options? gk.LatentAttentionOptions
function LatentAttention:init(width, heads, options, ...)
  check.arity("LatentAttention", options, ...)
  width, heads = check.count(self.name, "width", width), check.count(self.name, "heads", heads)
  local o = common.options(self, options, {
    q_rank = { check.count },
    kv_rank = { check.count, 512 },
    head_size = { a_head_size, 192 },
    rotary_size = { check.count, 64 },
    value_size = { a_head_size },
    rotary = { true_or_table, true },
    bias = { check.boolean, false },
    eps = { check.non_negative },
    scale = { check.finite },
  })
  local key_size = o.head_size - o.rotary_size
  if key_size < 1 then
    local format = "rotary_size must be less than head_size, %d, got %d"
    check.fail(self.name, format, o.head_size, o.rotary_size)
  end
  self.heads, self.kv_heads = heads, heads
  self.head_size, self.value_size = o.head_size, o.value_size or key_size
  self.q_rank, self.kv_rank, self.rotary_size = o.q_rank, o.kv_rank, o.rotary_size
  self.scale = o.scale
  rotary.add(self, o.rotary_size, o.rotary, o.device)
  local function linear(inputs, outputs, bias)
    return Linear(inputs, outputs, { bias = bias, dtype = o.dtype, device = o.device })
  end
  local norm_options = { eps = o.eps, dtype = o.dtype, device = o.device }
  self.qkv = linear(width, (o.q_rank or 0) + o.kv_rank + o.rotary_size, o.bias)
  self.q_norm = o.q_rank and RMSNorm(o.q_rank, norm_options)
  self.q_up = linear(o.q_rank or width, heads * o.head_size, false)
  self.kv_norm = RMSNorm(o.kv_rank, norm_options)
  self.kv_up = linear(o.kv_rank, heads * (key_size + self.value_size), false)
  self.out = linear(heads * self.value_size, width, o.bias)
end

function LatentAttention:settings(...)
  check.arity("settings", self, ...)
  local own = { q_rank = self.q_rank, kv_rank = self.kv_rank, rotary_size = self.rotary_size }
  return common.settings({ Attention.settings(self) }, own)
end

-- ---- The projection ----

local projection = {}
local method = setmetatable({ projection = projection }, { __index = methods.on_layout })
methods.set(LatentAttention, method)

---Views of the first GEMM's result, or of its gradient.
---@return gk.Tensor q_latent
---@return gk.Tensor kv_latent
---@return gk.Tensor shared_key [batch, 1, length, rotary_size]
local function split_latents(layer, latents)
  local parts = latents:split({ layer.q_rank or 0, layer.kv_rank, layer.rotary_size }, 3)
  return parts[1], parts[2], parts[3]:unsqueeze(2)
end

---The features of heads that are not turned, and the rest.
local function split_features(layer, t)
  local first = layer.head_size - layer.rotary_size
  return t:narrow(4, 1, first), t:narrow(4, first + 1, t:size(4) - first)
end

local function split_kv(layer, rows)
  local size = layer.head_size - layer.rotary_size + layer.value_size
  return split_features(layer, qkv.split_heads(rows, layer.heads, size))
end

local function empty(like, shape)
  return gk.empty(shape, { dtype = like:dtype(), device = like:device() })
end

function projection.forward(layer, x, call, saves)
  local ctx, q = {}, x
  local latents, kv
  latents, ctx.qkv = qkv.run(layer.qkv, x, saves)
  local q_latent, kv_latent, shared_key = split_latents(layer, latents)
  if layer.q_rank then
    q, ctx.q_norm = qkv.run(layer.q_norm, q_latent, saves)
  end
  q, ctx.q_up = qkv.run(layer.q_up, q, saves)
  q = qkv.split_heads(q, layer.heads, layer.head_size)
  local _, q_turned = split_features(layer, q)
  rotary.rotate(layer, q_turned, q_turned, call, false)

  kv, ctx.kv_norm = qkv.run(layer.kv_norm, kv_latent, saves)
  kv, ctx.kv_up = qkv.run(layer.kv_up, kv, saves)
  local own_key, v = split_kv(layer, kv)
  local turned_key, k = gk.empty_like(shared_key), gk.empty_like(q)
  rotary.rotate(layer, turned_key, shared_key, call, false)
  local k_own, k_turned = split_features(layer, k)
  k_own:copy_(own_key)
  k_turned:copy_(turned_key)
  ctx.latents_shape, ctx.kv_shape = latents:shape(), kv:shape()
  return q, k, v, ctx
end

function projection.backward(layer, ctx, call, grads)
  local dq, dk, dv = table.unpack(grads)
  local dlatents, dkv = empty(dq, ctx.latents_shape), empty(dq, ctx.kv_shape)
  local dq_latent, dkv_latent, dshared_key = split_latents(layer, dlatents)
  local dk_own, dk_turned = split_features(layer, dk)
  rotary.rotate(layer, dshared_key, dk_turned:sum(2):unsqueeze(2), call, true)
  local down_key, dvalue = split_kv(layer, dkv)
  down_key:copy_(dk_own)
  dvalue:copy_(dv)
  dkv_latent:copy_((layer.kv_norm:backward(ctx.kv_norm, (layer.kv_up:backward(ctx.kv_up, dkv)))))

  local _, dq_turned = split_features(layer, dq)
  rotary.rotate(layer, dq_turned, dq_turned, call, true)
  local dq_input = layer.q_up:backward(ctx.q_up, qkv.join_heads(dq))
  if layer.q_rank then
    dq_latent:copy_((layer.q_norm:backward(ctx.q_norm, dq_input)))
  end
  local dx = layer.qkv:backward(ctx.qkv, dlatents)
  return layer.q_rank and dx or dx:add_(dq_input)
end

return LatentAttention
