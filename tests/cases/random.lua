-- Random choices about a tensor. From one seed, every device must make the same ones.
local inputs = require("support.inputs")
local gk = require("gk")

-- The arguments are drawn on the CPU, so each case puts all generators in one state after them.
local function seeded(recipe)
  return inputs.call(function(value)
    gk.seed(5)
    return value
  end, recipe)
end

return function(case)
  local small, f32 = { small = true, family = "dense" }, { dtypes = { "f32" }, family = "dense" }
  case("dropout", { inputs.randn({ 3, 4 }), 0 }, small)
  case(
    "multinomial",
    { seeded(inputs.positive({ 3, 4 })), 2 },
    { small = true, dtypes = { "f32" }, family = "dense" }
  )
  case(
    "multinomial",
    { seeded(inputs.positive({ 3, 4 })), 9, { replacement = true } },
    { small = true, dtypes = { "f32" }, family = "dense" }
  )
  case("multinomial", { seeded(inputs.positive({ 2, 9000 })), 30 }, f32)
  case("multinomial", { seeded(inputs.positive({ 2, 9000 })), 30, { replacement = true } }, f32)
  case("both passes of dropout", { seeded(inputs.randn({ 5, 37 })) }, {
    family = "dense",
    run = function(x)
      local y, ctx = gk.dropout.forward(x, 0.25)
      return y, ctx.mask, gk.dropout.backward(ctx, x)
    end,
  })
  case("randperm", { seeded(5000) }, f32)
  case("linspace", { -1, 3, 37 }, f32)
  case("arange", { 40, -3, -2 }, f32)
end
