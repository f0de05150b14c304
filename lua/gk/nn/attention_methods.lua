-- A method is what an attention layer does between its projections. That of nn.Attention is here:
-- gk.attention on the caller's layout. The classes in sparse_attention/ have their own.
local gk = ...

---@class gk.AttentionInput
---@field x gk.Tensor [batch, count, width]
---@field q gk.Tensor [batch, heads, count, head_size], for the last `count` positions
---@field k gk.Tensor [batch, branches kv_heads, length, head_size]
---@field v gk.Tensor [batch, branches kv_heads, length, value_size]
---@field layout gk.Layout? of the whole sequence
---@field cache gk.AttentionCache? in decoding. Without one, count is length

---@class gk.AttentionGrads
---@field q gk.Tensor
---@field k gk.Tensor
---@field v gk.Tensor
---@field x gk.Tensor? if the method reads x itself
---@field bias any?

---@class gk.AttentionMethod
---@field branches integer the sets of keys and values that the layer projects
---@field options table as for check.options, beside the layer's. Each is a field of the layer
---@field chooses_blocks boolean? it takes no layout
---@field projection table? makes q, k and v in the place of attention_qkv.lua's two passes
local method = { branches = 1, options = {} }

---Checks the method's options, and adds its fields and parameters to the layer.
---@type fun(layer: any, chosen: table)
function method.init() end

---Refuses what the method cannot honour in a call.
---@type fun(who: string, layer: any, layout: gk.Layout?, call: table, is_decoding: boolean)
function method.check_call() end

---By name, the shapes of the tensors that a cache has beside its keys and values.
---@type fun(layer: any, batch: integer, capacity: integer): table<string, integer[]>
function method.cache_shapes()
  return {}
end

---The options of gk.attention.
---@param layer gk.Attention
---@param call gk.AttentionCall
---@return table
function method.score_options(layer, call)
  return {
    scale = layer.scale,
    softcap = layer.softcap,
    sinks = layer.sinks,
    relative_bias = layer.relative_bias,
    relative_first = layer.relative_first,
    bias = call.bias,
    per = call.per,
  }
end

---@param layer gk.Attention
---@param input gk.AttentionInput
---@param ctx table the layer's, which has `call` and gains what backward needs
---@return gk.Tensor mixed [batch, heads, count, value_size]
function method.forward(layer, input, ctx)
  local options = method.score_options(layer, ctx.call)
  local mixed
  mixed, ctx.attention = gk.attention.forward(input.q, input.k, input.v, input.layout, options)
  return mixed
end

---@param layer gk.Attention
---@param ctx table
---@param dmixed gk.Tensor
---@return gk.AttentionGrads
function method.backward(layer, ctx, dmixed)
  local dsinks, drelative = layer:grad("sinks"), layer:grad("relative_bias")
  local dq, dk, dv, dbias =
    gk.attention.backward_into(ctx.attention, dmixed, nil, nil, nil, nil, dsinks, drelative)
  return { q = dq, k = dk, v = dv, bias = dbias }
end

---@param layer gk.Attention
---@param input gk.AttentionInput
---@param call gk.AttentionCall
---@return gk.Tensor mixed
function method.decode(layer, input, call)
  local count, length, layout = input.q:size(3), input.k:size(3), input.layout
  local seen = layout and layout:narrow(2, length - count + 1, count):narrow(3, 1, length)
  return gk.attention(input.q, input.k, input.v, seen, method.score_options(layer, call))
end

-- ---- A class with another method names it, and its subclasses inherit the name ----

local methods, by_name = { on_layout = method }, {}

---@param class table a built-in one
---@param own gk.AttentionMethod
function methods.set(class, own)
  class.__method, by_name[class.name] = class.name, own
end

---@param layer gk.Attention
---@return gk.AttentionMethod
function methods.of(layer)
  return by_name[layer.__method] or method
end

return methods
