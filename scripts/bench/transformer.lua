-- A whole training step of train_lm.lua's model, at a size that fills an H100: forward, backward,
-- clipping and AdamW, replayed as a graph. scripts/twin.py is the same model in PyTorch.
local gk = require("gk")

local scripts = arg[0]:match("(.*)/") or "."
local Model = dofile(scripts .. "/lm/model.lua")
local step = dofile(scripts .. "/lm/step.lua")

local CASE = "transformer/window1024/step"
local BATCH, LENGTH, WINDOW = 4, 8192, 1024

---@type lm.Config
local CONFIG = {
  vocabulary = 32768,
  width = 1024,
  blocks = 8,
  heads = 8,
  kv_heads = 4,
  head_size = 128,
  experts = 32,
  hidden = 512,
  top_k = 8,
  balance = 0.01,
}

---@param bench bench.Bench
local function run(bench)
  local model = Model(CONFIG, "bf16")
  local optimizer = step.optimizer(model)
  local layout = gk.layout.window({ rows = LENGTH, block = 128, left = WINDOW - 1, right = 0 })
  local batch = {
    inputs = gk.randint(CONFIG.vocabulary, { BATCH, LENGTH }),
    targets = gk.randint(CONFIG.vocabulary, { BATCH, LENGTH }),
  }
  local take_step = gk.capture(function()
    return gk.scope(step.learn, model, optimizer, batch, layout)
  end)

  -- So small a rate leaves the routers as they are, and every sample with the same work.
  optimizer:set_lr(1e-6)
  local loss = take_step():item()
  print(("transformer: %d parameters, first loss %.3f"):format(model:parameter_count(), loss))
  gk.trim_memory() -- the graph takes memory of its own
  bench.time(CASE, take_step, { tokens = BATCH * LENGTH })
end

---@param bench bench.Bench
return function(bench)
  if bench.wants(CASE) and gk.device() == "cpu" then
    print(CASE .. " is left out: it needs a GPU")
  elseif bench.wants(CASE) then
    gk.scope(run, bench)
  end
end
