-- One step of each optimiser, with clipping.
local gk = require("gk")
local inputs = require("support.inputs")

-- Returns the parameter after a step, and its gradient after zero_grad.
local function step(name, lr)
  return function(value, grad)
    local parameter = { name = "whole", value = value:clone(), grad = grad:clone() }
    local optimizer = gk.optim[name]({ parameter }, { lr = lr, clip = 1 })
    optimizer:step()
    optimizer:zero_grad()
    return parameter.value, parameter.grad
  end
end

local function clipped(grad)
  return grad / (grad * grad):sum():sqrt()
end

local function adamw(value, grad)
  return value * (1 - 0.5 * 0.01) - 0.5 * clipped(grad) / (clipped(grad):abs() + 1e-8)
end

local function sgd(value, grad)
  return value - 50 * clipped(grad)
end

-- The norm of sharded parameters is summed apart from that of the others.
local function step_of_sharded_experts()
  local layer = gk.nn.MoE(8, 8, 2, { top_k = 1, parallel = "experts" })
  for _, parameter in ipairs(layer:parameters()) do
    parameter.grad:copy_(parameter.value)
  end
  gk.optim.SGD(layer:parameters(), { lr = 1, clip = 1 }):step()
  return layer.up:clone()
end

-- A row-sparse table and a dense parameter, in groups with rates of their own. Returns the table
-- after a step, and its gradient after zero_grad.
local function step_of_rows(value, ids, dy)
  local device = value:device()
  local layer = gk.nn.Embedding(value:size(1), value:size(2), { sparse = true, device = device })
  layer.weight = value:clone()
  local other =
    { value = gk.ones({ 5 }, { device = device }), grad = gk.ones({ 5 }, { device = device }) }
  local optimizer = gk.optim.SGD({
    { params = { other }, lr = 1 },
    { params = layer:parameters(), lr = 50, weight_decay = 0.01 },
  }, { clip = 1 })
  optimizer:zero_grad() -- from here on the flags are exact
  layer:backward(select(2, layer:forward(ids)), dy)
  optimizer:step()
  optimizer:zero_grad()
  return layer.weight:clone(), layer:grad("weight"):clone()
end

local function sgd_of_rows(value, ids, dy)
  local grad = gk.embedding.backward(select(2, gk.embedding.forward(value, ids)), dy)
  local is_touched = grad:abs():sum(2, { keepdim = true }):gt(0)
  return gk.where(is_touched, value * 0.5 - 50 * clipped(grad), value)
end

return function(case)
  local arguments = { inputs.randn({ 3, 5000 }), inputs.randn({ 3, 5000 }, { dtype = "f32" }) }
  case("AdamW", arguments, { run = step("AdamW", 0.5), reference = adamw, family = "dense" })
  case("SGD", arguments, { run = step("SGD", 50), reference = sgd, family = "dense" })
  case("SGD", {}, { run = step_of_sharded_experts, dtypes = { "f32" }, family = "dense" })
  -- Rows that lie off 16 bytes, that a warp takes in one round, and that it takes in several.
  for _, width in ipairs({ 3, 64, 1100 }) do
    case("SGD", {
      inputs.randn({ 700, width }),
      inputs.below(700, { 200 }),
      inputs.randn({ 200, width }, { dtype = "f32" }),
    }, { run = step_of_rows, reference = sgd_of_rows, family = "dense" })
  end
end
