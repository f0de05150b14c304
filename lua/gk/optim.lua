-- gk.optim: AdamW and SGD. This file owns the state; the steps are the core's.
local gk, internal = ...
local check = internal.load("check")
local guards = internal.load("guards")
local masters = internal.load("masters")
local new_watch = internal.load("watch")
local sharded = internal.load("sharded")
local states = internal.load("state")
local tree = internal.load("nn/tree")

---@class gk.Optimizer
---@field private name "AdamW"|"SGD"
---@field private slots table[] per parameter, its name and the fields of a gk_parameter
---@field private settings table the options, with lr, step and grad_norm as tensors
---@field private chosen table<string, true> the settings that were not left to their defaults
---@field private resumption gk.Resumption
---@field private watch gk.Watch
---@field private aliases table<string, string> a further name of a slot, and its first
---@field private restored integer how many settings a state has changed
local Optimizer = {}
Optimizer.__index = Optimizer

local STATE_FIELDS = { "master", "momentum", "variance" }

local fraction = check.number_reader("at least 0 and below 1", function(value)
  return value >= 0 and value < 1
end)

local function pair_of_fractions(who, name, value)
  if #check.table(who, name, value) ~= 2 then
    check.fail(who, "%s must hold 2 numbers, got %d", name, #value)
  end
  return { fraction(who, name .. "[1]", value[1]), fraction(who, name .. "[2]", value[2]) }
end

local function options_with(own)
  own.lr = { check.non_negative, 1e-3 }
  own.clip = { check.positive }
  own.no_decay = { check.func }
  return own
end

local ADAMW_OPTIONS = options_with({
  betas = { pair_of_fractions, { 0.9, 0.999 } },
  eps = { check.positive, 1e-8 },
  weight_decay = { check.non_negative, 0.01 },
})

local SGD_OPTIONS = options_with({
  momentum = { fraction, 0 },
  weight_decay = { check.non_negative, 0 },
})

-- The settings that a state holds, with their readers.
local HELD = {
  AdamW = { beta1 = fraction, beta2 = fraction, eps = check.positive },
  SGD = { momentum = fraction },
}
for _, readers in pairs(HELD) do
  readers.weight_decay, readers.clip = check.non_negative, check.positive
end

local function lasting_zeros(shape, device, dtype)
  return gk.keep(gk.zeros(shape, { device = device, dtype = dtype }))
end

local function check_parameter(who, place, parameter, device)
  local value = check.tensor(who, place .. ".value", parameter.value)
  local grad = check.tensor(who, place .. ".grad", parameter.grad)
  check.float_type(who, "the dtype of " .. place .. ".value", value:dtype())
  local wanted, got = check.shape_text(value:shape()), check.shape_text(grad:shape())
  if got ~= wanted then
    check.fail(who, "%s.grad must have shape %s, got %s", place, wanted, got)
  elseif device and value:device() ~= device then
    check.fail(who, "parameters[1] is on %s, but %s is on %s", device, place, value:device())
  end
end

---A parameter listed twice gets one slot. A name that is missing or taken gains the position.
local function make_slots(who, parameters, no_decay)
  local slots, taken, aliases, names = {}, {}, {}, {}
  for i = 1, #check.table(who, "parameters", parameters) do
    local place = ("parameters[%d]"):format(i)
    local parameter = check.table(who, place, parameters[i])
    check_parameter(who, place, parameter, slots[1] and slots[1].value:device())
    if taken[parameter.value] ~= parameter.grad then
      local name = tostring(parameter.name or i)
      while taken[name] do
        name = i .. "." .. name
      end
      taken[name], taken[parameter.value], names[parameter.value] = true, parameter.grad, name
      slots[#slots + 1] = {
        name = name,
        value = gk.keep(parameter.value),
        grad = gk.keep(parameter.grad),
        no_decay = no_decay and no_decay(parameter),
        sharded = sharded.total_rows(parameter.value),
      }
    elseif parameter.name then
      aliases[tostring(parameter.name)] = names[parameter.value]
    end
  end
  if #slots == 0 then
    check.fail(who, "parameters must be a list such as module:parameters() gives, and not empty")
  end
  return slots, aliases
end

---The moments that every parameter needs.
local function moments_of(name, momentum)
  return name == "AdamW" and { "momentum", "variance" } or momentum > 0 and { "momentum" } or {}
end

---Makes the tensors that the settings call for, if they are not yet there.
local function allocate(self)
  local settings, device = self.settings, self.slots[1].value:device()
  for _, field in ipairs(moments_of(self.name, settings.momentum)) do
    for _, slot in ipairs(self.slots) do
      slot[field] = slot[field]
        or sharded.mark(lasting_zeros(slot.value:shape(), device), slot.sharded)
    end
  end
  settings.grad_norm = settings.grad_norm or settings.clip and lasting_zeros({}, device)
end

---@return gk.Optimizer
local function new(name, parameters, settings, options)
  local slots, aliases = make_slots(name, parameters, settings.no_decay)
  local self = { name = name, slots = slots, settings = settings, chosen = {}, restored = 0 }
  for key in pairs(options or {}) do
    self.chosen[key] = true
  end
  self.chosen.beta1, self.chosen.beta2 = self.chosen.betas, self.chosen.betas
  allocate(self)
  local device = slots[1].value:device()
  settings.lr = gk.keep(gk.full({}, settings.lr, { device = device, dtype = "f32" }))
  settings.step = lasting_zeros({}, device, "i64")
  for _, slot in ipairs(slots) do
    if slot.value:dtype() ~= "f32" then
      slot.master = sharded.mark(gk.keep(slot.value:to("f32")), slot.sharded)
    end
  end
  self.resumption, self.watch = masters.start(slots), new_watch(name, parameters, slots)
  self.aliases = setmetatable(aliases, { __index = self.watch.aliases })
  return setmetatable(self, Optimizer)
end

local optimizer = check.reader("an optimiser (call its methods with a colon)", function(value)
  return getmetatable(value) == Optimizer
end)

---What the host does for a step, and so also before a graph replays one.
---@return integer revision which changes when a recorded step is out of date
local function begin_step(self)
  local stray = self.watch:review()[1]
  if stray then
    local format = "%s was %s after the parameters were listed, and would not be trained; %s"
    local advice = stray.kind == "replaced" and "write into the old tensor with copy_, or " or ""
    check.fail(self.name, format, stray.name, stray.kind, advice .. "make a new optimiser")
  end
  self.watch:note_step()
  masters.finish(self.resumption)
  return self.watch.changes + self.restored
end

---Updates every parameter from its gradient.
function Optimizer:step(...)
  check.arity("step", self, ...)
  guards.revision(self, begin_step, begin_step(optimizer("step", "self", self)))
  internal[self.name](self.slots, self.settings)
  -- No layer zeroes these any more, so they would count in the norm of every later step.
  if #self.watch.orphans > 0 then
    internal.zero_grad(self.watch.orphans)
  end
end

---Sets the gradients of its parameters to 0.
function Optimizer:zero_grad(...)
  check.arity("zero_grad", self, ...)
  internal.zero_grad(optimizer("zero_grad", "self", self).slots)
  for _, stray in ipairs(self.watch:review()) do
    if tree.gradients[stray.value] then
      tree.gradients[stray.value]:fill_(0)
    end
  end
end

---Sets the learning rate on the device, where a recorded step reads it too.
---@param lr number|gk.Tensor
function Optimizer:set_lr(lr, ...)
  check.arity("set_lr", lr, ...)
  local rate = optimizer("set_lr", "self", self).settings.lr
  if gk.type(lr) == "tensor" then
    rate:copy_(lr)
  else
    rate:fill_(check.non_negative("set_lr", "lr", lr))
  end
end

---The norm of all gradients at the latest step, before clipping.
---@return gk.Tensor
function Optimizer:grad_norm(...)
  check.arity("grad_norm", self, ...)
  if not optimizer("grad_norm", "self", self).settings.clip then
    check.fail("grad_norm", "the norm is measured only with clip; clip = math.huge never clips")
  end
  return self.settings.grad_norm:clone()
end

-- ---- State ----

local function own_tensors(self)
  local state = { lr = self.settings.lr, step = self.settings.step }
  for _, slot in ipairs(self.slots) do
    for _, field in ipairs(STATE_FIELDS) do
      state[slot.name .. "." .. field] = slot[field]
    end
    states.mark_layout(state, slot.name, self.watch.places[slot.value])
  end
  return state
end

---The optimiser's own tensors, not copies, and its settings as scalars.
---@return table<string, gk.Tensor>
function Optimizer:state(...)
  check.arity("state", self, ...)
  local state = own_tensors(optimizer("state", "self", self))
  local function scalar(value)
    return value and gk.keep(gk.full({}, value, { device = state.lr:device() })) or nil
  end
  for key in pairs(HELD[self.name]) do
    state[key] = scalar(self.settings[key])
  end
  for _, slot in ipairs(self.slots) do
    state[slot.name .. ".no_decay"] = scalar(slot.no_decay and 1)
  end
  return state
end

local function rounded(number, dtype)
  return gk.scope(function()
    return gk.full({}, number, { dtype = "f32", device = "cpu" }):to(dtype):item()
  end)
end

---The shortest decimal that rounds to a scalar's value: 0.999 for 0.99900001.
local function decimal_of(t)
  local value = t:item()
  for digits = 1, 9 do
    local number = tonumber(("%." .. digits .. "g"):format(value))
    if number and rounded(number + 0.0, t:dtype()) == value then
      return number + 0.0
    end
  end
  return value
end

---The changes that a state makes to the settings, as {table, key, value}. A setting that was chosen
---for this optimiser stays, and so does one that the state holds in too few bits.
local function read_settings(self, who, sources)
  local changes, settings = {}, self.settings
  for _, key in ipairs(check.sorted_keys(HELD[self.name])) do
    local t, own = sources[key], settings[key]
    local is_same = t and own and rounded(own, t:dtype()) == t:item()
    if t and not is_same or own and not t and key == "clip" then
      local saved = t and decimal_of(t)
      if self.chosen[key] or t and t:dtype():find("16") then
        local format = "%s is %s in the state, but stays %s as this optimiser was made"
        check.warn(who, format, key, saved or "unset", own or "unset")
      else
        changes[#changes + 1] = { settings, key, saved and HELD[self.name][key](who, key, saved) }
      end
    end
  end
  for _, slot in ipairs(self.slots) do
    local decayed, decays = not sources[slot.name .. ".no_decay"], not slot.no_decay
    if decayed ~= decays and self.chosen.no_decay then
      check.warn(who, "no_decay picks other parameters than in the state, and stays as it is")
    elseif decayed ~= decays then
      changes[#changes + 1] = { slot, "no_decay", not decayed }
    end
  end
  return changes
end

---Everything that a state may hold for this optimiser, whatever the dtypes and settings of the run
---that saved it. Where it has no such tensor, another of that shape stands in.
---@return table<string, gk.Tensor> targets
---@return gk.StateRules
local function loadable(self, needs_momentum)
  local targets = own_tensors(self)
  local rules = { aliases = self.aliases, expected = {}, optional = {} }
  for key in pairs(HELD[self.name]) do
    targets[key], rules.optional[key] = targets.lr, true
  end
  for _, slot in ipairs(self.slots) do
    local prefix = slot.name .. "."
    targets[prefix .. "momentum"] = slot.momentum or needs_momentum and slot.value or nil
    targets[prefix .. "master"], rules.optional[prefix .. "master"] = slot.value, true
    targets[prefix .. "no_decay"], rules.optional[prefix .. "no_decay"] = targets.lr, true
    local may_lack = states.was_assigned(self.watch.places[slot.value])
    rules.expected[prefix .. "momentum"], rules.expected[prefix .. "variance"] = may_lack, may_lack
  end
  return targets, rules
end

---Takes the state of a run in any dtype. If anything in it is wrong, nothing changes.
---@param state table<string, gk.Tensor>
---@param options? {strict: boolean?}
function Optimizer:load_state(state, options, ...)
  check.arity("load_state", options, ...)
  local who = optimizer("load_state", "self", self).name .. ":load_state"
  local momentum = self.name == "SGD" and check.table(who, "state", state).momentum
  local needs_momentum = momentum and check.tensor(who, "momentum", momentum):item() > 0
  local targets, rules = loadable(self, needs_momentum)
  local sources = states.match(who, targets, state, options, rules)
  if self.name == "SGD" and state.beta1 then
    check.warn(who, "the state is AdamW's, whose momenta are means of gradients, and not sums")
  end
  -- A state of release 0.1 holds no settings.
  local has_settings = sources.beta1 or sources.momentum
  for _, change in ipairs(has_settings and read_settings(self, who, sources) or {}) do
    change[1][change[2]], self.restored = change[3], self.restored + 1
  end
  allocate(self)
  self.settings.lr:copy_(sources.lr)
  self.settings.step:copy_(sources.step)
  for _, slot in ipairs(self.slots) do
    for _, field in ipairs({ "momentum", "variance" }) do
      local source = slot[field] and sources[slot.name .. "." .. field]
      if source then
        slot[field]:copy_(source)
      end
    end
  end
  masters.load(self.resumption, sources)
end

function Optimizer:__tostring()
  local parts = { #self.slots .. (#self.slots == 1 and " parameter" or " parameters") }
  for _, key in ipairs(check.sorted_keys(self.settings)) do
    if type(self.settings[key]) == "number" then
      parts[#parts + 1] = ("%s = %g"):format(key, self.settings[key])
    end
  end
  return ("%s(%s)"):format(self.name, table.concat(parts, ", "))
end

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
---@param parameters gk.Parameter[]
---@param options gk.OptimizerOptions?
---@return gk.Optimizer
function optim.AdamW(parameters, options, ...)
  check.arity("AdamW", options, ...)
  local settings = check.options("AdamW", options, ADAMW_OPTIONS)
  settings.beta1, settings.beta2 = table.unpack(settings.betas)
  return new("AdamW", parameters, settings, options)
end

---Stochastic gradient descent, with optional momentum.
---@param parameters gk.Parameter[]
---@param options gk.OptimizerOptions?
---@return gk.Optimizer
function optim.SGD(parameters, options, ...)
  check.arity("SGD", options, ...)
  local settings = check.options("SGD", options, SGD_OPTIONS)
  return new("SGD", parameters, settings, options)
end

return optim
