-- The dense ops around a language model's blocks: RMSNorm and the loss in training, and in decoding
-- a projection of one token and the choice of the next.
local gk = require("gk")

local BF16 = { dtype = "bf16" }
local WIDTH, VOCABULARY = 2048, 151936

---Times an op's forward pass as in training, and its backward pass.
---@param bench bench.Bench
---@param name string
---@param op any one with forward and backward
---@param x gk.Tensor
---@param other gk.Tensor the second argument
local function both_passes(bench, name, op, x, other)
  local y, ctx = op.forward(x, other)
  local dy = gk.randn(y:shape(), { dtype = y:dtype() })
  local bytes = 2 * (x:numel() + y:numel())
  bench.time(name .. "/fwd", function()
    op.forward(x, other)
  end, { bytes = bytes })
  bench.time(name .. "/bwd", function()
    op.backward(ctx, dy)
  end, { bytes = bytes + 2 * x:numel() })
end

local function sampling(temperature, top_p)
  return function(bench, name)
    local logits = gk.randn({ 1, VOCABULARY }, BF16)
    local options = { temperature = temperature, top_p = top_p, seeds = gk.arange(1) }
    bench.time(name .. "/fwd", function()
      gk.sample(logits, options)
    end, {})
  end
end

---@type {[1]: string, [2]: fun(bench: bench.Bench, name: string)}[]
local CASES = {
  {
    "rms_norm",
    function(bench, name)
      local x, weight = gk.randn({ 32768, WIDTH }, BF16), gk.randn({ WIDTH }, BF16)
      both_passes(bench, name, gk.rms_norm, x, weight)
    end,
  },
  {
    "cross_entropy",
    function(bench, name)
      local logits, labels = gk.randn({ 8192, VOCABULARY }, BF16), gk.randint(VOCABULARY, { 8192 })
      both_passes(bench, name, gk.cross_entropy, logits, labels)
    end,
  },
  {
    "top50",
    function(bench, name)
      local logits = gk.randn({ 1, VOCABULARY })
      bench.time(name .. "/fwd", function()
        logits:topk(50)
      end, {})
    end,
  },
  {
    "argmax",
    function(bench, name)
      local logits = gk.randn({ 1, VOCABULARY })
      bench.time(name .. "/fwd", function()
        logits:argmax(2)
      end, {})
    end,
  },
  { "sample-greedy", sampling(0, 1) },
  { "sample-top_p", sampling(1, 0.9) },
  {
    "gemv",
    function(bench, name)
      local x, weight = gk.randn({ 1, WIDTH }, BF16), gk.randn({ 5120, WIDTH }, BF16)
      bench.time(name .. "/fwd", function()
        gk.matmul(x, weight, { trans_b = true })
      end, { bytes = 2 * weight:numel() })
    end,
  },
}

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    local name = "dense/" .. case[1]
    if bench.wants(name .. "/fwd", name .. "/bwd") then
      gk.scope(case[2], bench, name)
    end
  end
end
