-- In a graph, the decoding kernels read weights, pages and x while the kernel before them still
-- runs. Here that kernel writes just those, and a replay must give the bits of an ordinary run.
--
--   gk --device cuda tests/support/early_reads.lua CASE
local gk = require("gk")

local BF16 = { dtype = "bf16" }

local function weight(shape)
  return gk.randn(shape, BF16):mul_(shape[#shape] ^ -0.5)
end

-- `fn` reads `input`, which is new at each replay.
local function replays_exactly(input, fn)
  local step = gk.capture(fn)
  for run = 1, 8 do
    input:copy_(gk.randn(input:shape(), BF16))
    local y = step():clone()
    local wrong = gk.ne(y, fn()):sum():item()
    assert(wrong == 0, ("%d elements differ in run %d"):format(wrong, run))
  end
end

local cases = {}

function cases.weight()
  local x, slow, row = weight({ 8, 4096 }), weight({ 4096, 4096 }), weight({ 2, 4096 })
  replays_exactly(x, function()
    return gk.fused_linear(row, gk.fused_linear(x, slow))
  end)
end

function cases.quantized_weight()
  local w, row = weight({ 4096, 4096 }), weight({ 2, 4096 })
  replays_exactly(w, function()
    local y = gk.fused_linear(row, gk.quantize(w, "fp8"))
    return gk.fused_linear(y, gk.quantize(w, "mxfp4"))
  end)
end

function cases.pages()
  local x, slow, q = weight({ 8, 4096 }), weight({ 4096, 4096 }), weight({ 1, 4, 1, 64 })
  local pages, lengths = gk.arange(8):to("i32"):reshape({ 1, 8 }), gk.tensor({ 512 }):to("i32")
  replays_exactly(x, function()
    local pool = gk.fused_linear(x, slow):reshape({ 8, 1, 64, 64 })
    return gk.paged_attention(q, pool, pool, pages, lengths)
  end)
end

function cases.appended_key()
  local new, q = weight({ 1, 1, 1, 64 }), weight({ 1, 4, 1, 64 })
  local keys, values = weight({ 1, 1, 1024, 64 }), weight({ 1, 1, 1024, 64 })
  local pages, lengths = gk.zeros({ 1, 1 }, { dtype = "i32" }), gk.tensor({ 700 }):to("i32")
  local x, slow = weight({ 8, 4096 }), weight({ 4096, 4096 })
  replays_exactly(new, function()
    gk.fused_linear(x, slow)
    gk.paged_attention(q, keys, values, pages, lengths, { k = new, v = new })
    return gk.paged_attention(q, keys, values, pages, lengths, { window = 2 })
  end)
end

function cases.experts_input()
  local x, slow = weight({ 2, 8192 }), weight({ 1024, 8192 })
  local up, down = weight({ 4, 128, 1024 }), weight({ 4, 1024, 64 })
  local ids, weights = gk.tensor({ { 0, 1 }, { 3, 1 } }):to("i32"), gk.ones({ 2, 2 })
  replays_exactly(x, function()
    return gk.experts(gk.fused_linear(x, slow), ids, weights, up, down)
  end)
end

function cases.whole_block()
  local x, norm = weight({ 1, 1, 512 }), gk.ones({ 512 }, BF16)
  local qkv, out, router = weight({ 768, 512 }), weight({ 512, 512 }), weight({ 16, 512 })
  local up, down = weight({ 16, 256, 512 }), weight({ 16, 512, 128 })
  local keys, values = weight({ 8, 2, 128, 64 }), weight({ 8, 2, 128, 64 })
  local pages, lengths = gk.arange(8):to("i32"):reshape({ 1, 8 }), gk.tensor({ 999 }):to("i32")
  replays_exactly(x, function()
    local h = x
    for _ = 1, 3 do
      local heads = gk.fused_linear(h, qkv, { norm = norm }):reshape({ 1, 12, 1, 64 })
      local new = { k = heads:narrow(2, 9, 2), v = heads:narrow(2, 11, 2), rotary = true }
      local mixed = gk.paged_attention(heads:narrow(2, 1, 8), keys, values, pages, lengths, new)
      h = gk.fused_linear(mixed:reshape({ 1, 1, 512 }), out, { residual = h })
      h = gk.moe(h, router, up, down, { top_k = 4, norm = norm, residual = h })
    end
    return h
  end)
end

cases[arg[1]]()
