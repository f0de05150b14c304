-- Samples for layers, optimisers and ops of one's own.
local common = require("misuse.samples.common")
local gk = require("gk")
local inputs = require("support.inputs")

local below, call = inputs.below, inputs.call
local add, add_under, given = common.add, common.add_under, common.given
local floats, x, window = common.floats, common.x, common.window
local groups, parameters = common.groups, common.parameters
local backward_arguments = common.backward_arguments

local function layer(name, settings, ...)
  local new = call(gk.nn[name], table.unpack(settings))
  local prefix, forward = "gk.nn." .. name, given(new, ...)
  add(prefix, given(table.unpack(settings)))
  add(prefix .. ".init", given(new, table.unpack(settings)))
  add(prefix .. ".settings", given(new))
  add(prefix .. ".__index", given(new, "weight"))
  add(prefix .. ".forward " .. prefix .. ".__call", forward)
  add(prefix .. ".backward", function()
    local self = new()
    return self, backward_arguments(self.forward, self, select(2, forward()))
  end)
  return new
end

local linear = layer("Linear", { 4, 5 }, x)
local attention_options = {
  kv_heads = 1,
  value_size = 2,
  qkv_bias = true,
  qk_norm = "head",
  eps = 0.1,
  clamp = 2,
  softcap = 5,
  sinks = true,
  relative_bias = 3,
  relative_first = -2,
  rotary = { scaling = { rope_type = "linear", factor = 2 } },
}
local attention = layer("Attention", { 8, 2, attention_options }, floats(3, 10, 8), window)
local sparse_linear = layer("SparseLinear", { window }, floats(3, 10))
local sequential = layer("Sequential", { linear, gk.gelu }, x)
local lora = layer("LoRA", { linear, { rank = 2 } }, x)
layer("Recompute", { linear }, x)
layer("Embedding", { 3, 4 }, below(3, { 5 }))
add("gk.nn.LoRA.merge", given(lora))
add("gk.nn.skip_init", given(gk.nn.Linear, 4, 5))
layer("GroupNorm", { 2, 4 }, floats(3, 5, 4))
layer("GroupedLinear", { 4, 6, 3 }, floats(5, 4), groups)
layer("LayerNorm", { 4 }, x)
layer("MoE", { 4, 6, 3 }, floats(5, 4))
local latent_options = { q_rank = 3, kv_rank = 4, head_size = 6, rotary_size = 2, bias = true }
layer("LatentAttention", { 8, 2, latent_options }, floats(3, 10, 8), window)
layer("SwiGLU", { 4, 6 }, x)
layer("RMSNorm", { 4 }, x)
layer("Dropout", { 0.25 }, x)
add("gk.nn.Module.train", given(sequential, false))
add("gk.nn.Module.eval", given(sequential))
add("gk.nn.SparseLinear.sparse_weight", given(sparse_linear))
add("gk.nn.SparseLinear.set_layout", function()
  local self = sparse_linear()
  return self, ~self.layout
end)
add(
  "gk.rotary_frequencies",
  given(
    8,
    { rope_type = "yarn", factor = 4, original_max_position_embeddings = 64, beta_fast = 4 },
    { base = 100, features = 4 }
  )
)
add("gk.nn.Attention.cache", given(attention, 3, 10))
add("gk.nn.Attention.decode", function()
  local self = attention()
  return self, gk.rand({ 3, 2, 8 }), window(), self:cache(3, 10)
end)

---A cache that has one sequence, with a step of two more positions reserved or under way.
local function paged_cache(is_advanced)
  local cache = gk.nn.PagedCache(1, { page = 4 })
  cache:reserve({ 1 }, 2)
  if is_advanced then
    cache:advance()
  end
  return cache
end
local reserved, advanced = call(paged_cache, false), call(paged_cache, true)
local heads = floats(1, 2, 2, 4)
add("gk.nn.PagedCache", given(2, { windows = { 3, false }, page = 4, capacity = 16 }))
add("gk.nn.PagedCache.init", given(advanced, 1))
add("gk.nn.PagedCache.reserve", given(advanced, { 1, false, "new" }, { 3, 0, 2 }))
add_under("gk.nn.PagedCache", "advance free __close", given(reserved))
add_under("gk.nn.PagedCache", "lengths positions", given(advanced))
add_under("gk.nn.PagedCache", "length release", given(advanced, 1))
add("gk.nn.PagedCache.truncate", given(advanced, 1, 1))
add("gk.nn.PagedCache.attention", given(advanced, 1, heads, heads, heads, { rotary = true }))
add(
  "gk.nn.Attention.decode_paged",
  given(call(gk.nn.Attention, 8, 2), floats(1, 2, 8), window, advanced, 1, { per = "head" })
)

-- A subclass's methods are those of Attention, so its samples join theirs.
local function choosing(name, options, length)
  local new, samples = layer(name, { 8, 2, options }, floats(1, length, 8)), common.SAMPLES
  for _, method in ipairs({ ".forward", ".backward" }) do
    table.insert(samples["gk.nn.Attention" .. method], samples["gk.nn." .. name .. method][1])
  end
  table.insert(samples["gk.nn.Attention.cache"], given(new, 1, length))
  table.insert(samples["gk.nn.Attention.decode"], function()
    local self = new()
    return self, gk.rand({ 1, length, 8 }), nil, self:cache(1, length)
  end)
end
choosing("TopKAttention", { block = 2, top_k = 3, first_blocks = 1, causal = true }, 9)
choosing("MoBA", { kv_heads = 1, block = 16, top_k = 2, per = "head" }, 35)
choosing("NSA", { block = 16, top_k = 3, local_blocks = 1, pool = 8, stride = 4, window = 5 }, 51)

add("gk.nn.Attention.__newindex", given(linear, "field", x))
add("gk.nn.LoRA.__len gk.nn.Recompute.__len", given(lora))
add("gk.nn.Module.__index", given(linear, "weight"))
add("gk.nn.Attention.__pairs", given(linear))
add("gk.nn.Attention.__tostring", given(sequential))

local function with_own_state(new)
  return function()
    local self = new()
    return self, self:state()
  end
end

add("gk.nn.Module", given())
add_under("gk.nn.Module", "init settings forward backward", given(call(gk.nn.Module)))
add_under("gk.nn.Module", "parameters zero_grad state needs_ctx dequantize", given(sequential))
add_under("gk.nn.Module", "add_parameter cast", given(linear, "weight", x))
add_under("gk.nn.Module", "freeze unfreeze is_frozen", given(sequential, "1.weight"))
add("gk.nn.Module.add_buffer", given(linear, "mean", x, { persistent = false }))
add("gk.nn.Module.to", given(sequential, "bf16", "cpu"))
add("gk.nn.Module.quantize", given(sequential, "fp8", { targets = { "1" }, fp8 = true }))
add("gk.nn.Module.grad", given(linear, "weight"))
add("gk.nn.Module.extend", given(gk.nn.Module, "Mine"))
add("gk.nn.Module.load_state", with_own_state(sequential))

local adamw = call(gk.optim.AdamW, parameters, { clip = 1 })
local sgd = call(gk.optim.SGD, parameters, { momentum = 0.9 })
add("gk.optim.AdamW", given(parameters, { betas = { 0.9, 0.99 } }))
local groups_of_parameters =
  { { params = parameters, lr = 0.1, weight_decay = 0.5 }, { params = {} } }
add("gk.optim.SGD", given(parameters), given(groups_of_parameters))
add("gk.optim.constant_schedule", given(0.1, { warmup = 2 }))
add_under("gk.optim", "linear_schedule cosine_schedule", given(0.1, 9, { warmup = 2, min_lr = 0 }))
add_under("optimizer", "zero_grad grad_norm state __tostring", given(adamw))
add("optimizer.step", given(adamw), given(sgd))
add("optimizer.set_lr", given(adamw, 0.1, 1))
add("optimizer.load_state", with_own_state(adamw))

local definition = { forward = gk.exp.forward, backward = gk.exp.backward }
add("gk.op", given(definition))
add("op.__call op.__tostring", given(call(gk.op, definition), x))
add("gk.gradcheck", given(gk.mul, floats(2), floats(2)))
