-- For the families model_decode and model_quantized: one greedy step of model:generate after
-- prompts of 2048, with random weights and with the host's time counted. The call runs in a
-- coroutine, so that a sample is some steps in its middle.
local gk = require("gk")

local LENGTH, STEPS = 2048, 128

local CONFIGS = gk.json.load((arg[0]:match("(.*)/") or ".") .. "/bench/models.json")

---@class bench.DecodedModel
---@field name string in models.json
---@field quantize gk.Format? of the weights that this format usually covers; the others are bf16
---@field batches integer[]

---The experts of each block at a text's last positions: [blocks, STEPS, top_k].
---@param model gk.Model
---@param text integer[]
---@return gk.Tensor
local function last_choices(model, text)
  local _, ctx = model:forward(gk.tensor({ text }, { dtype = "i64" }), { last = true })
  local ids = {}
  for i, block in ipairs(ctx.blocks) do
    ids[i] = block.mlp.ids:reshape({ #text, -1 }):narrow(1, #text - STEPS + 1, STEPS)
  end
  return gk.stack(ids)
end

---Says how the tokens spread, since experts that get none cost no time.
---@param case string
---@param model gk.Model
---@param texts integer[][]
local function report_spread(case, model, texts)
  local choices, experts = {}, model.blocks[1].mlp.router:size(1)
  for i, text in ipairs(texts) do
    choices[i] = gk.scope(last_choices, model, text)
  end
  local is_used = gk.zeros({ #model.blocks, STEPS, experts }):scatter(3, gk.cat(choices, 3), 1)
  local used = is_used:mean():item() * experts
  print(("%s touches %.1f of a layer's %d experts in a step"):format(case, used, experts))
end

---@param bench bench.Bench
---@param case string
---@param model gk.Model
---@param batch integer
local function run(bench, case, model, batch)
  local texts = gk.randint(model.vocabulary, { batch, LENGTH }):totable()
  local options, is_timed = { max_tokens = 8 * STEPS, temperature = 0, stop = {} }, true
  function options.on_token(sequence, id)
    table.insert(texts[sequence], id)
    if is_timed and sequence == batch and (#texts[sequence] - LENGTH) % STEPS == 1 then
      coroutine.yield()
    end
    return is_timed
  end
  local go_on = coroutine.wrap(function()
    model:generate(texts, options)
  end)
  go_on() -- the prompts
  local amount = { tokens = batch, steps = STEPS, warm = true, no_lead = true, slow = true }
  bench.time(case, go_on, amount)
  is_timed = false
  go_on()
  gk.scope(report_spread, case, model, texts)
end

---@param bench bench.Bench
---@param family string
---@param entry bench.DecodedModel
local function run_model(bench, family, entry)
  local name, model = entry.name .. (entry.quantize and "-" .. entry.quantize or ""), nil
  for _, batch in ipairs(entry.batches) do
    local case = ("%s/%s-b%d"):format(family, name, batch)
    if bench.wants(case) and gk.device() == "cpu" then
      print(case .. " is left out: it needs a GPU")
    elseif bench.wants(case) then
      model = model
        or gk.models.new(CONFIGS[entry.name], { dtype = "bf16", quantize = entry.quantize })
      run(bench, case, model, batch)
    end
  end
end

---@param family string
---@param models bench.DecodedModel[]
---@return fun(bench: bench.Bench)
return function(family, models)
  return function(bench)
    for _, entry in ipairs(models) do
      gk.trim_memory()
      run_model(bench, family, entry)
    end
  end
end
