-- The cases of scaling.lua. Each is named for its op and for the size that grows. Its function
-- makes the inputs for `scale` times the usual work, and returns the call to be timed.
local gk = require("gk")

local BF16, I32 = { dtype = "bf16" }, { dtype = "i32" }
local VOCABULARY = 151936

---@param ... integer
---@return gk.Tensor
local function random(...)
  return gk.randn({ ... }, BF16)
end

---@param op any a function, or an op
---@param ... any its arguments
---@return function
local function call(op, ...)
  local arguments = table.pack(...)
  return function()
    op(table.unpack(arguments, 1, arguments.n))
  end
end

---@param op any one with forward and backward
---@param ... any its arguments
---@return function
local function both_passes(op, ...)
  return call(function(...)
    local y, ctx = op.forward(...)
    op.backward(ctx, y)
  end, ...)
end

---@param length integer
---@param dim integer
---@return gk.Tensor q, gk.Tensor k, gk.Tensor v 16 heads on 4 key heads
local function heads(length, dim)
  return random(1, 16, length, dim), random(1, 4, length, dim), random(1, 4, length, dim)
end

---@param length integer
---@return gk.Layout
local function window(length)
  return gk.layout.window({ rows = length, left = 1023, right = 0, block = 128 })
end

---@param batch integer
---@param length integer
---@return function
local function paged_attention(batch, length)
  local count = batch * length // 128
  local keys, values = random(count, 4, 128, 128), random(count, 4, 128, 128)
  local pages = gk.randperm(count):reshape({ batch, -1 }):to("i32")
  local lengths = gk.full({ batch }, length, I32)
  return call(gk.paged_attention, random(batch, 32, 1, 128), keys, values, pages, lengths)
end

---@param rows integer
---@param x_format gk.QuantizedDtype?
---@param w_format gk.QuantizedDtype
---@return function
local function quantized_gmm(rows, x_format, w_format)
  local x, w = random(rows, 2048), gk.quantize(random(64, 2048, 2048), w_format)
  local groups = gk.groups(gk.randint(64, { rows }), 64)
  return call(gk.gmm, x_format and gk.quantize(x, x_format) or x, w, groups, { trans_b = true })
end

---@param rows integer
---@param vocabulary integer
---@return function
local function sample(rows, vocabulary)
  return call(gk.sample, random(rows, vocabulary), { top_p = 0.9, seeds = gk.arange(rows) })
end

---@type {[1]: string, [2]: fun(scale: integer): function}[]
local cases = {}

---@param name string
---@param make_call fun(scale: integer): function
local function add(name, make_call)
  cases[#cases + 1] = { name, make_call }
end

add("gmm-rows", function(scale)
  local rows = 65536 * scale
  local groups = gk.groups(gk.randint(64, { rows }), 64)
  return both_passes(gk.gmm, random(rows, 2048), random(64, 2048, 2048), groups)
end)
add("gmm_fp8-rows", function(scale)
  return quantized_gmm(65536 * scale, "fp8_rows", "fp8")
end)
add("gmm_mxfp4-rows", function(scale)
  return quantized_gmm(65536 * scale, nil, "mxfp4")
end)
add("quantize-rows", function(scale)
  return call(function(w)
    gk.dequantize(gk.quantize(w, "fp8"))
    gk.dequantize(gk.quantize(w, "mxfp4"))
  end, random(14336 * scale, 4096))
end)
add("moe-tokens", function(scale)
  local x, up, down = random(8192 * scale, 2048), random(128, 1536, 2048), random(128, 2048, 768)
  return both_passes(gk.moe, x, random(128, 2048), up, down, { top_k = 8 })
end)
add("experts-tokens", function(scale)
  local x, up, down = random(8192 * scale, 2048), random(128, 1536, 2048), random(128, 2048, 768)
  local weights, ids = gk.route(random(#x, 128), { top_k = 8 })
  return both_passes(gk.experts, x, ids, weights, up, down)
end)
add("fused_linear-outputs", function(scale)
  local options = { norm = random(2048), swiglu = true }
  return call(gk.fused_linear, random(1, 2048), random(12288 * scale, 2048), options)
end)
add("sparse_linear-rows", function(scale)
  local layout =
    gk.layout.random({ rows = 14336, cols = 4096, block = 32, density = 0.25, seed = 0 })
  local weight = gk.sparse.new(random(layout:count(), 32, 32), layout)
  return both_passes(gk.sparse.matmul, random(4096 * scale, 4096), weight, { trans_b = true })
end)
add("attention-length", function(scale)
  local q, k, v = heads(16384 * scale, 128)
  return both_passes(gk.attention, q, k, v, window(q:size(3)))
end)
add("attention_options-length", function(scale)
  local q, k, v = heads(16384 * scale, 96)
  return both_passes(gk.attention, q, k, v, window(q:size(3)), { softcap = 50, sinks = random(16) })
end)
add("layout_select-length", function(scale)
  local length = 32768 * scale
  local indices = gk.randint(length // 128, { 4, length // 128, 16 })
  return call(function(q, k, v)
    local layout <close> = gk.layout.select(indices, { rows = length, cols = length, block = 128 })
    both_passes(gk.attention, q, k, v, layout, { per = "kv_head" })()
  end, heads(length, 128))
end)
add("layout_topk-heads", function(scale)
  return call(function(scores)
    gk.layout.topk(scores, { block = 64, k = 32, per = "row" }):free()
  end, gk.rand({ 16 * scale, 512, 512 }))
end)
add("selected_attention-length", function(scale)
  local length = 32768 * scale
  local q, k, v = heads(length, 128)
  local indices = gk.randint(length // 64, { 1, 4, length, 16 })
  return both_passes(gk.selected_attention, q, k, v, indices, { causal = false })
end)
add("merge_attention-length", function(scale)
  local y, lse = random(1, 16, 32768 * scale, 128), gk.randn({ 1, 16, 32768 * scale })
  return both_passes(gk.merge_attention, { y, y }, { lse, lse })
end)
add("paged_attention-length", function(scale)
  return paged_attention(8, 32768 * scale)
end)
add("paged_attention-sequences", function(scale)
  return paged_attention(64 * scale, 4096)
end)
add("rotary-length", function(scale)
  return both_passes(gk.rotary, random(1, 16, 32768 * scale, 128))
end)
add("group_norm-batch", function(scale)
  return both_passes(gk.group_norm, random(16 * scale, 64, 64, 320), 32, random(320), random(320))
end)
add("gather_lse-codes", function(scale)
  local codes, labels = gk.randint(1 << 16, { 65536 * scale }), gk.randint(1024, { 65536 * scale })
  local x = gk.rand({ 8192, 16, 2 })
  return both_passes(gk.gather_lse, x, codes, labels:narrow(1, 1, #x), labels)
end)
add("hamming_topk-codes", function(scale)
  local codes = gk.randint(1 << 32, { 100000 * scale })
  return call(gk.hamming_topk, gk.randint(1 << 32, { 1000 }), codes, 100)
end)
add("sample-rows", function(scale)
  return sample(64 * scale, VOCABULARY)
end)
add("sample-vocabulary", function(scale)
  return sample(64, VOCABULARY * scale)
end)
add("topk-length", function(scale)
  return call(gk.topk, gk.randn({ 64, VOCABULARY * scale }), 50)
end)
add("sort-length", function(scale)
  return call(gk.sort, gk.randn({ 64, VOCABULARY * scale }))
end)
add("cumsum-length", function(scale)
  return both_passes(gk.cumsum, gk.randn({ scale << 25 }), 1)
end)
add("nonzero-length", function(scale)
  return call(gk.nonzero, gk.randint(2, { scale << 25 }))
end)
add("scatter_add-length", function(scale)
  local x = gk.randn({ scale << 22 })
  return both_passes(gk.scatter_add, x, 1, gk.randint(#x, { #x }), x)
end)
add("index_add-rows", function(scale)
  local x = random(32768 * scale, 2048)
  return both_passes(gk.index_add, x, 1, gk.randint(#x, { #x }), x)
end)
add("dropout-rows", function(scale)
  return both_passes(gk.dropout, random(32768 * scale, 2048), 0.1)
end)

return cases
