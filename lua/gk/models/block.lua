-- One pre-norm block of a decoder:
--   h = x + residual_scale attention(attention_norm(x))
--   y = h + residual_scale mlp(mlp_norm(h))
-- A script may put any layer in the place of the four. The decoder frees the temporaries.
local gk, internal = ...
local check = internal.load("check")
local layouts = internal.load("models/layouts")
local methods = internal.load("nn/attention_methods")
local scopes = internal.load("models/scopes")

---@class gk.Block: gk.Module
---@field attention_norm gk.Module
---@field attention any
---@field mlp_norm gk.Module
---@field mlp any
---@field residual_scale number
---@field jitter number in training, the mlp's input is multiplied by noise within 1 ± jitter
local Block = gk.nn.Module:extend("Block")

---@param parts table its fields
function Block:init(parts)
  for _, key in ipairs({ "attention_norm", "attention", "mlp_norm", "mlp" }) do
    self[key] = parts[key]
  end
  self.residual_scale, self.jitter, self.training = parts.residual_scale, parts.jitter, false
end

local function scaled(self, t)
  return self.residual_scale == 1 and t or t * self.residual_scale
end

local function plus_scaled(self, x, t)
  return self.residual_scale == 1 and x + t or internal.add_scaled(x, t, self.residual_scale)
end

---A layer that chooses its own blocks takes no layout. It is causal, and refuses a caller's.
local function layout_for(attention, layout)
  return not (methods.of(attention).chooses_blocks and layouts.is_plain[layout]) and layout or nil
end

---@param x gk.Tensor [batch, length, width]
---@param layout gk.Layout?
---@param options gk.AttentionCall?
---@param is_last_only boolean? gives y at the last position alone, and a ctx that is of no use
---@return gk.Tensor y like x
---@return table ctx with the ctx of each layer under its name
function Block:forward(x, layout, options, is_last_only, ...)
  check.arity(self.name, is_last_only, ...)
  local ctx = {}
  local t
  t, ctx.attention_norm = self.attention_norm:forward(x)
  t, ctx.attention = self.attention:forward(t, layout_for(self.attention, layout), options)
  if is_last_only then
    x, t = x:narrow(2, x:size(2), 1), t:narrow(2, t:size(2), 1)
  end
  local h = plus_scaled(self, x, t)
  t, ctx.mlp_norm = self.mlp_norm:forward(h)
  if self.training and self.jitter > 0 then
    ctx.noise = gk.rand_like(t):mul_(2 * self.jitter):add_(1 - self.jitter)
    t = t * ctx.noise
  end
  t, ctx.mlp = self.mlp:forward(t)
  return plus_scaled(self, h, t), ctx
end

---@param ctx table
---@param dy gk.Tensor
---@return gk.Tensor dx
function Block:backward(ctx, dy)
  if type(ctx) ~= "table" then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  end
  check.tensor(self.name, "dy", dy)
  local dt = self.mlp:backward(ctx.mlp, scaled(self, dy))
  local dh = dy + self.mlp_norm:backward(ctx.mlp_norm, ctx.noise and dt * ctx.noise or dt)
  dt = self.attention:backward(ctx.attention, scaled(self, dh))
  return dh + self.attention_norm:backward(ctx.attention_norm, dt)
end

---An empty cache for `decode`: the attention's.
---@param batch integer
---@param capacity integer
---@param options? {dtype: string?}
---@return any
function Block:cache(batch, capacity, options, ...)
  check.arity("cache", options, ...)
  return internal.check_module("cache", "self", self).attention:cache(batch, capacity, options)
end

---The result for the next positions, as an attention layer's `decode` gives it.
---@param x gk.Tensor [batch, count, width]
---@param layout gk.Layout?
---@param cache any
---@return gk.Tensor y like x
function Block:decode(x, layout, cache, ...)
  check.arity("decode", cache, ...)
  internal.check_module("decode", "self", self)
  local t = self.attention:decode(self.attention_norm(x), layout_for(self.attention, layout), cache)
  local h = plus_scaled(self, x, t)
  return plus_scaled(self, h, self.mlp(self.mlp_norm(h)))
end

function Block:settings(...)
  check.arity("settings", self, ...)
  local parts = { self.residual_scale ~= 1 and "residual_scale = " .. self.residual_scale or nil }
  parts[#parts + 1] = self.jitter > 0 and "jitter = " .. self.jitter or nil
  return table.concat(parts, ", ")
end

scopes.parts[Block.forward] = function(self)
  return { self.attention_norm, self.attention, self.mlp_norm, self.mlp }
end

return Block
