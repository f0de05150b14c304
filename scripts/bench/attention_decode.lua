-- One query for each sequence on a paged cache in bf16: 32 heads of 128 on 4 key heads, and pages
-- of 128, in order as the peers' keys are. "8x4096" is 8 sequences of 4096 keys.
local gk = require("gk")

local HEADS, KV_HEADS, DIM, PAGE = 32, 4, 128, 128

---@param bench bench.Bench
---@param batch integer
---@param length integer
local function run(bench, batch, length)
  local name = ("attention_decode/%dx%d/fwd"):format(batch, length)
  if not bench.wants(name) then
    return
  end
  local count, bf16 = batch * length // PAGE, { dtype = "bf16" }
  local q = gk.randn({ batch, HEADS, 1, DIM }, bf16)
  local keys = gk.randn({ count, KV_HEADS, PAGE, DIM }, bf16)
  local values = gk.randn(keys:shape(), bf16)
  local pages = gk.arange(count):reshape({ batch, -1 }):to("i32")
  local lengths = gk.full({ batch }, length, { dtype = "i32" })
  bench.time(name, function()
    gk.paged_attention(q, keys, values, pages, lengths)
  end, { bytes = 4 * keys:numel() })
end

---@param bench bench.Bench
return function(bench)
  for _, batch in ipairs({ 1, 8, 64 }) do
    for _, length in ipairs({ 4096, 32768 }) do
      gk.scope(run, bench, batch, length)
    end
  end
end
