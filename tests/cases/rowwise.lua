-- Softmax, the norms and cross-entropy.
local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local positive, randn = inputs.positive, inputs.randn

-- The backward pass of a softmax starts from its rounded result.
local FROM_RESULT = { element = 2 }

local REFERENCES = {}

function REFERENCES.softmax(x, axis)
  return x:exp() / x:exp():sum(axis or -1, { keepdim = true })
end

function REFERENCES.log_softmax(x, axis)
  return REFERENCES.softmax(x, axis):log()
end

function REFERENCES.logsumexp(x, axis)
  return x:exp():sum(axis):log()
end

function REFERENCES.rms_norm(x, weight)
  return x / ((x * x):mean(-1, { keepdim = true }) + 1e-5):sqrt() * weight
end

function REFERENCES.layer_norm(x, weight, bias)
  return references.standardised(x) * weight + bias
end

function REFERENCES.cross_entropy(logits, labels, options)
  labels = gk.type(labels) and labels or gk.tensor(labels, { dtype = "i64" })
  local losses, spread = -REFERENCES.log_softmax(logits), options and options.label_smoothing or 0
  return (1 - spread) * losses:gather(2, labels:reshape({ -1, 1 })):mean() + spread * losses:mean()
end

return function(case)
  local function add(names, arguments, is_small)
    for name in names:gmatch("%S+") do
      local options = { small = is_small, reference = REFERENCES[name], family = "dense" }
      options.slack = name:find("softmax") and FROM_RESULT
      case(name, arguments, options)
    end
  end
  local x, row = randn({ 3, 4 }), positive({ 4 })
  add("softmax log_softmax logsumexp", { randn({ 3, 4, 5 }), 2 }, true)
  add("softmax log_softmax logsumexp", { x, -1 }, true)
  add("rms_norm", { x, row }, true)
  add("layer_norm", { x, row, row }, true)
  add("cross_entropy", { x, inputs.below(4, { 3 }) }, true)
  add("cross_entropy", { x, inputs.below(4, { 3 }), { label_smoothing = 0.25 } }, true)

  -- Rows that start between vectors, with a label in the first and in the last of them.
  for _, width in ipairs({ 9, 4095, 9001 }) do
    local labels = { 0, 1, width - 1, 2, width - 2, 7, 8, width - 1, 0 }
    add("cross_entropy", { randn({ 9, width }), labels, { label_smoothing = 0.125 } })
  end
  -- The fused backward pass: teams of lanes, of an odd number of warps, and of a whole block, with
  -- more rows than one turn of the grid takes.
  for _, shape in ipairs({ { 5000, 136 }, { 37, 8 }, { 1400, 1400 }, { 150, 8192 } }) do
    local rows, weight = randn(shape), positive({ shape[2] })
    add("rms_norm", { rows, weight })
    add("layer_norm", { rows, weight, weight })
  end

  for _, width in ipairs({ 37, 256, 40000 }) do
    local rows, weight = randn({ 5, width }), positive({ width }, { dtype = "f32" })
    add("softmax", { rows })
    add("logsumexp", { rows, 2 })
    add("layer_norm", { rows, weight, weight })
    add("cross_entropy", { rows, { 0, 1, 2, 3, 36 } })
  end
end
