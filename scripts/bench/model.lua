-- Whole models with random bf16 weights, through the public calls and with the host's time counted:
-- a prompt through Qwen3-30B-A3B, and a training step of Granite 3.1 1B-A400M.
local gk = require("gk")

local LENGTH = 2048

-- The fields of their config.json that shape the work. scripts/peers.py reads them too.
local CONFIGS = gk.json.load((arg[0]:match("(.*)/") or ".") .. "/bench/models.json")

---Says how the tokens spread, since experts that get none cost no time.
---@param case string
---@param model gk.Model
---@param ids gk.Tensor
local function report_spread(case, model, ids)
  local _, ctx = model:forward(ids, { last = true })
  local used, all, busiest = 0, 0, 0
  for _, block in ipairs(ctx.blocks) do
    local counts = block.mlp.counts:to("f32")
    used, all = used + gk.gt(counts, 0):sum():item(), all + counts:numel()
    busiest = math.max(busiest, (counts:max() / counts:mean()):item())
  end
  local format = "%s touches %d of %d experts; the busiest has %.1f times its share"
  print(format:format(case, used, all, busiest))
end

---@param model gk.Model
---@param ids gk.Tensor
---@return function step
local function prefill(model, ids)
  return function()
    model(ids, { last = true })
  end
end

---@param model gk.Model
---@param ids gk.Tensor
---@return function step
local function training(model, ids)
  -- So small a rate leaves the routers as they are, and every sample with the same work.
  local optimizer = gk.optim.AdamW(model:parameters(), { lr = 1e-7 })
  local labels = gk.randint(model.vocabulary, ids:shape())
  return function()
    local _, ctx = model:forward(ids, { labels = labels })
    model:backward(ctx, 1)
    optimizer:step()
    optimizer:zero_grad()
  end
end

local CASES = {
  { model = "qwen3-30b-a3b", step = "prefill", batch = 1, make_step = prefill },
  { model = "granite-1b-a400m", step = "train", batch = 4, make_step = training },
}

---@param bench bench.Bench
---@param case table
local function run(bench, case)
  local model = gk.models.new(CONFIGS[case.model], { dtype = "bf16" })
  local ids = gk.randint(model.vocabulary, { case.batch, LENGTH })
  gk.scope(report_spread, case.name, model, ids)
  gk.trim_memory()
  gk.reset_peak()
  local amount = { tokens = ids:numel(), warm = true, no_lead = true }
  bench.time(case.name, case.make_step(model, ids), amount)
  local memory = gk.memory()
  local format = "%s peaks at %.1f GiB, with %.1f GiB reserved"
  print(format:format(case.name, memory.peak / 2 ^ 30, memory.reserved / 2 ^ 30))
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    case.name = ("model/%s-%s"):format(case.model, case.step)
    if bench.wants(case.name) and gk.device() == "cpu" then
      print(case.name .. " is left out: it needs a GPU")
    elseif bench.wants(case.name) then
      gk.trim_memory()
      gk.scope(run, bench, case)
    end
  end
end
