-- gk.optim: AdamW and SGD, and schedules for their learning rate.
local _, internal = ...
local check = internal.load("check")
local new_optimizer = internal.load("optim/optimizer")

---@class gk.OptimizerOptions
---@field lr number?
---@field weight_decay number?
---@field clip number? the most that the norm of all gradients together may be
---@field no_decay (fun(parameter: gk.Parameter): boolean)? picks the parameters that never decay
---@field betas number[]? AdamW only
---@field eps number? AdamW only
---@field momentum number? SGD only

---Optimisers, which update parameters from their gradients.
---@class gk.optim
local optim = {}

---Adam with decoupled weight decay.
---@param parameters gk.Parameter[]|gk.ParameterGroup[]
---@param options gk.OptimizerOptions?
---@return gk.Optimizer
function optim.AdamW(parameters, options, ...)
  check.arity("AdamW", options, ...)
  return new_optimizer("AdamW", parameters, options)
end

---Stochastic gradient descent, with optional momentum.
---@param parameters gk.Parameter[]|gk.ParameterGroup[]
---@param options gk.OptimizerOptions?
---@return gk.Optimizer
function optim.SGD(parameters, options, ...)
  check.arity("SGD", options, ...)
  return new_optimizer("SGD", parameters, options)
end

-- ---- Schedules ----
--
-- A schedule is a function from the number of a step to a rate, for set_lr. It has no state, so a
-- resumed run and a captured step need nothing more.

---@alias gk.Schedule fun(step: integer): number

local WARMUP = { check.size, 0 }

---Rises in a line to `lr` at step `warmup`. From there on it gives after(step).
local function with_warmup(who, lr, warmup, after)
  return function(step, ...)
    check.arity(who, step, ...)
    step = check.size(who, "step", step)
    return step < warmup and lr * step / warmup or after(step)
  end
end

---`shape` falls from 1 to 0 as its argument rises from 0 to 1.
local function decaying(who, shape, lr, steps, options)
  lr, steps = check.non_negative(who, "lr", lr), check.count(who, "steps", steps)
  local chosen =
    check.options(who, options, { warmup = WARMUP, min_lr = { check.non_negative, 0 } })
  local warmup, least = chosen.warmup, chosen.min_lr
  if warmup > steps then
    check.fail(who, "warmup must be at most steps, %d, got %d", steps, warmup)
  elseif least > lr then
    check.fail(who, "min_lr must be at most lr, %s, got %s", lr, least)
  end
  return with_warmup(who, lr, warmup, function(step)
    local progress = math.min((step - warmup) / math.max(steps - warmup, 1), 1)
    return least + (lr - least) * shape(progress)
  end)
end

---A rate that rises in a line to `lr` at step `warmup`, and stays there.
---@param lr number
---@param options? {warmup: integer?}
---@return gk.Schedule
function optim.constant_schedule(lr, options, ...)
  local who = "constant_schedule"
  check.arity(who, options, ...)
  check.non_negative(who, "lr", lr)
  return with_warmup(who, lr, check.options(who, options, { warmup = WARMUP }).warmup, function()
    return lr
  end)
end

---A rate that rises in a line to `lr` at step `warmup`, and falls in a line to `min_lr` at `steps`.
---@param lr number
---@param steps integer
---@param options? {warmup: integer?, min_lr: number?}
---@return gk.Schedule
function optim.linear_schedule(lr, steps, options, ...)
  check.arity("linear_schedule", options, ...)
  return decaying("linear_schedule", function(progress)
    return 1 - progress
  end, lr, steps, options)
end

---A rate that rises in a line to `lr` at step `warmup`, and falls along half a cosine to `min_lr`
---at `steps`.
---@param lr number
---@param steps integer
---@param options? {warmup: integer?, min_lr: number?}
---@return gk.Schedule
function optim.cosine_schedule(lr, steps, options, ...)
  check.arity("cosine_schedule", options, ...)
  return decaying("cosine_schedule", function(progress)
    return (1 + math.cos(math.pi * progress)) / 2
  end, lr, steps, options)
end

return optim
