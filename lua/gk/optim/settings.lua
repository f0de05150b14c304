-- The options of each optimiser, and the tensors that they call for.
local gk, internal = ...
local check = internal.load("check")
local sharded = internal.load("sharded")

local settings = {}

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

settings.OPTIONS = {}

settings.OPTIONS.AdamW = options_with({
  betas = { pair_of_fractions, { 0.9, 0.999 } },
  eps = { check.positive, 1e-8 },
  weight_decay = { check.non_negative, 0.01 },
})

settings.OPTIONS.SGD = options_with({
  momentum = { fraction, 0 },
  weight_decay = { check.non_negative, 0 },
})

-- The settings that a state holds, with their readers.
settings.HELD = {
  AdamW = { beta1 = fraction, beta2 = fraction, eps = check.positive },
  SGD = { momentum = fraction },
}
for _, readers in pairs(settings.HELD) do
  readers.weight_decay, readers.clip = check.non_negative, check.positive
end

local function lasting_zeros(shape, device, dtype)
  return gk.keep(gk.zeros(shape, { device = device, dtype = dtype }))
end

---The moments that every parameter needs.
local function moments_of(name, momentum)
  return name == "AdamW" and { "momentum", "variance" } or momentum > 0 and { "momentum" } or {}
end

---Makes the tensors that the settings call for, if they are not yet there.
---@param optimizer gk.OptimizerInside
function settings.allocate(optimizer)
  local own, device = optimizer.settings, optimizer.slots[1].value:device()
  for _, field in ipairs(moments_of(optimizer.name, own.momentum)) do
    for _, slot in ipairs(optimizer.slots) do
      slot[field] = slot[field]
        or sharded.mark(lasting_zeros(slot.value:shape(), device), slot.sharded)
    end
  end
  own.step = own.step or lasting_zeros({}, device, "i64")
  own.grad_norm = own.grad_norm or own.clip and lasting_zeros({}, device)
end

return settings
