-- What the layers that choose their own blocks share: their classes, and their options and checks.
local gk, internal = ...
local Attention = internal.load("nn/attention")
local check = internal.load("check")
local methods = internal.load("nn/attention_methods")
local protocol = internal.load("protocol")

local base = {}

---@class gk.ChoosingAttention: gk.Attention
---@field block integer
---@field top_k integer
---@field first_blocks integer
---@field local_blocks integer
---@field causal boolean? only TopKAttention has it; the others are causal

---@class gk.ChoosingOptions: gk.AttentionLayerOptions
---@field block integer? the keys in a block
---@field top_k integer? the blocks that a query sees, with those that are always chosen
---@field first_blocks integer? always chosen, from the start of the sequence
---@field local_blocks integer? always chosen: the query's own block, and those just before it

---@param layer gk.ChoosingAttention
---@param chosen table its options
---@param names table<string, any> those that become its fields
local function take_options(layer, chosen, names)
  local forced = chosen.first_blocks + (chosen.local_blocks + 0.0) -- a float cannot wrap round
  if chosen.top_k < forced then
    local format = "top_k must be at least first_blocks + local_blocks, %d + %d, got %d"
    check.fail(layer.name, format, chosen.first_blocks, chosen.local_blocks, chosen.top_k)
  end
  for _, name in ipairs(check.sorted_keys(names)) do
    layer[name] = chosen[name]
  end
end

---@type fun(who: string, layer: any, layout: gk.Layout?, call: table, is_decoding: boolean)
local function check_call(who, layer, layout, call, is_decoding)
  local format = "%s must be nil, since the layer chooses its own blocks, got %s"
  if layout ~= nil then
    check.fail(who, format, "layout", check.describe(layout))
  end
  for _, name in ipairs({ "bias", "per" }) do
    if call[name] ~= nil then
      check.fail(who, format, name, check.describe(call[name]))
    end
  end
  if is_decoding and layer.causal == false then
    check.fail(who, "only a causal layer can decode, but this one has causal = false")
  end
end

---Makes a subclass of Attention with its own method. The method's `init` follows the shared checks,
---and its `decode` is by default its `forward`, whose input then has a cache.
---@param name string
---@param method table the fields of a gk.AttentionMethod
---@return table class
function base.class(name, method)
  local class, init = Attention:extend(name), method.init
  method.check_call, method.chooses_blocks = check_call, true
  function method.init(layer, chosen)
    take_options(layer, chosen, method.options)
    if init then
      init(layer, chosen)
    end
  end
  method.decode = method.decode
    or function(layer, input)
      return gk.scope(method.forward, layer, input, {})
    end
  methods.set(class, method)
  protocol.built_in[class] = Attention.forward
  return class
end

return base
