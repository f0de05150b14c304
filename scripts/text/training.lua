-- The loop of finetune.lua. It waits for a GPU only when it reports: the losses stay on the device
-- until then, and the host knows how many tokens each step has.
local gk = require("gk")
local interrupt = require("gk.interrupt")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local batches = dofile(here .. "/batches.lua")
local checkpoint = dofile(here .. "/checkpoint.lua")
local fail = dofile(here .. "/../lib/console.lua").fail
local patterns = dofile(here .. "/../lib/patterns.lua")

local training = {}

---Prepares the model as the settings say, and makes its optimiser.
---@param model gk.Model
---@param settings table<string, any>
---@param recomputes boolean?
---@return gk.Optimizer optimizer
---@return gk.LoRA? lora
function training.prepare(model, settings, recomputes)
  gk.seed(settings.seed)
  local lora = settings.lora
    and gk.nn.LoRA(model, {
      rank = settings.lora,
      alpha = settings["lora-alpha"],
      targets = function(name)
        return name:find("^blocks%.") ~= nil -- the head may be the embedding too
      end,
    })
  for i, block in ipairs(recomputes and model.blocks or {}) do
    model.blocks[i] = gk.nn.Recompute(block) --[[@as any]]
  end
  local optimizer = gk.optim.AdamW(model:parameters(), {
    clip = 1,
    weight_decay = settings["weight-decay"],
    no_decay = function(parameter)
      return #parameter.value:shape() < 2 or parameter.name:find("bias$") ~= nil
    end,
  })
  return optimizer, lora
end

---The mean loss of a scored token.
---@param run text.Run
---@param rows text.Row[]
---@return number
function training.evaluate(run, rows)
  local size, pattern = run.settings.batch, patterns.parse(run.settings.pattern)
  local total <close>, count = gk.zeros({}), 0
  local bar <close> = gk.progress(#rows, { label = "held out", unit = "rows" })
  for first = 1, #rows, size do
    gk.scope(function()
      local some = table.move(rows, first, math.min(first + size - 1, #rows), 1, {})
      local batch = batches.make(some, pattern)
      local _ <close> = batch.options.layout
      total:add_(run.model(batch.ids, batch.options))
      count = count + batch.count
      bar:advance(#some)
    end)
  end
  return total:item() / count
end

---Every scored token of a step has the same weight, however they fall into its batches.
---@param run text.Run
---@param row_at fun(number: integer): text.Row
---@param loss gk.Tensor to add their mean loss to
---@return integer tokens
local function take_step(run, row_at, loss)
  local settings, model = run.settings, run.model
  local pattern, groups, count, tokens = patterns.parse(settings.pattern), {}, 0, 0
  local number = run.step * settings.accumulate * settings.batch -- of the rows so far
  for i = 1, settings.accumulate do
    groups[i] = {}
    for j = 1, settings.batch do
      number = number + 1
      groups[i][j] = row_at(number)
      count = count + batches.total(groups[i][j], "count")
      tokens = tokens + batches.total(groups[i][j], "length")
    end
  end
  for _, rows in ipairs(groups) do
    gk.scope(function()
      local batch = batches.make(rows, pattern)
      local _ <close> = batch.options.layout
      local sum, ctx = model:forward(batch.ids, batch.options)
      model:backward(ctx, 1 / count)
      loss:add_(sum / count)
    end)
  end
  run.optimizer:step()
  run.optimizer:zero_grad()
  run.step = run.step + 1
  return tokens
end

---@param settings table<string, any>
---@return fun(step: integer): number
local function schedule_of(settings)
  local options = { warmup = settings.warmup }
  if settings.schedule == "constant" then
    return gk.optim.constant_schedule(settings.lr, options)
  end
  -- The rate reaches 0 after the last step, which therefore still learns.
  options.warmup = math.min(settings.warmup, settings.steps)
  return gk.optim[settings.schedule .. "_schedule"](settings.lr, settings.steps + 1, options)
end

---@class text.Pace
---@field report integer steps between reports
---@field evaluate integer? steps between held-out losses
---@field save number seconds between checkpoints, at least

---Trains up to the last step or to Ctrl-C, and saves the checkpoint.
---@param run text.Run
---@param data {train: text.Row[], held_out: text.Row[]}
---@param path string of the checkpoint
---@param pace text.Pace
function training.train(run, data, path, pace)
  local steps, rate = run.settings.steps, schedule_of(run.settings)
  local row_at, saved_at = batches.shuffled(data.train, run.settings.seed), os.time()
  local bar <close> = gk.progress(steps, { initial = run.step, unit = "steps" })
  local function is_due(every)
    return every and run.step % every == 0
  end
  local function is_save_due()
    return run.step == steps or interrupt.is_pending() or os.time() - saved_at >= pace.save
  end
  interrupt.defer()
  repeat
    local first, tokens = run.step + 1, 0
    local losses <close> = gk.zeros({ math.min(pace.report, steps - run.step) })
    local seconds = gk.time(function()
      repeat
        run.optimizer:set_lr(rate(run.step + 1))
        tokens = tokens + gk.scope(take_step, run, row_at, losses[run.step - first + 2])
        bar:update(run.step)
      until is_save_due() or is_due(pace.report) or is_due(pace.evaluate)
    end, { samples = 1, warmup = 0 })
    local count, sum = run.step - first + 1, 0
    for i, loss in ipairs(losses:narrow(1, 1, count):totable()) do
      if loss ~= loss or loss == math.huge then
        fail("the loss of step %d is not finite; start again with a lower --lr", first + i - 1)
      end
      run.losses[first + i - 1], sum = loss, sum + loss
    end
    local form = "step %5d/%d   loss %.4f   %8.0f tokens/s"
    local line = form:format(run.step, steps, sum / count, tokens / seconds)
    local goes_on = run.step < steps and not interrupt.is_pending()
    if goes_on and is_due(pace.evaluate) and data.held_out[1] then
      line = ("%s   held out %.4f"):format(line, training.evaluate(run, data.held_out))
    end
    local is_saved = is_save_due()
    if is_saved then
      gk.scope(checkpoint.save, path, run)
      saved_at = os.time()
    end
    -- Ctrl-C also ends a reader such as tee, and a write to its pipe would then end the program.
    if not interrupt.is_pending() then
      bar:print(line)
      io.stdout:flush()
    end
  until is_saved and (run.step == steps or interrupt.is_pending())
end

return training
