-- The table of samples, the means to fill it, and arguments that many samples share.
local gk = require("gk")
local inputs = require("support.inputs")

local below, call = inputs.below, inputs.call

local SAMPLES = {}

local function add(names, ...)
  for name in names:gmatch("%S+") do
    local list = SAMPLES[name] or {}
    SAMPLES[name] = table.move({ ... }, 1, select("#", ...), #list + 1, list)
  end
end

local function add_under(prefix, names, ...)
  add((names:gsub("%S+", prefix .. ".%0")), ...)
end

-- The sample of these arguments, which may be recipes.
local function given(...)
  local arguments = table.pack(...)
  return function()
    return table.unpack(inputs.build(arguments), 1, arguments.n)
  end
end

local function floats(...)
  return inputs.positive({ ... })
end

local function identity(...)
  return ...
end

local x, row = floats(3, 4), floats(4)
local causal = call("layout.causal", { rows = 10, block = 4, batch = 2 })
local window = call("layout.window", { rows = 10, block = 4, left = 2, right = 1 })
local s = inputs.sparse(floats(2, 10, 10), causal)
local sparse_ints = inputs.sparse(below(2, { 2, 10, 10 }), causal)
local groups = call("groups", below(3, { 5 }), 3)
local parameters = { { name = "w", value = x, grad = x }, { value = row, grad = row } }

local ctx = call(function()
  return select(2, gk.topk.forward(x(), 2))
end)

local OPAQUE = {} -- a metatable, which keeps the fields of a layer's ctx from being mutated

local function backward_arguments(forward, ...)
  local y, saved = forward(...)
  return type(saved) == "table" and setmetatable(saved, OPAQUE) or saved, y
end

return {
  SAMPLES = SAMPLES,
  add = add,
  add_under = add_under,
  given = given,
  floats = floats,
  identity = identity,
  x = x,
  row = row,
  causal = causal,
  window = window,
  s = s,
  sparse_ints = sparse_ints,
  groups = groups,
  parameters = parameters,
  ctx = ctx,
  backward_arguments = backward_arguments,
}
