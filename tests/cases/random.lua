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
  -- Greedy, all tokens, and the three kinds of cutoff. On a GPU: one block for a row, several with
  -- rows that are not aligned, several passes of one block, and two batches of rows.
  local function sample(shape, options, seed_of_row)
    local logits = inputs.randn(shape, { scale = 3 })
    if seed_of_row then
      options.seeds = inputs.below(1 << 40, { shape[1] })
      options.positions = inputs.below(9000, { shape[1] }, "i32")
    end
    return { seeded(logits), options }
  end
  local dense = { family = "dense" }
  case("sample", sample({ 3, 9 }, { temperature = 0.7, top_k = 5, top_p = 0.9 }, true), small)
  for _, shape in ipairs({ { 3, 49155 }, { 1100, 4500 } }) do
    local options = shape[1] > 3 and { family = "dense", dtypes = { "bf16" } } or dense
    case("sample", sample(shape, { temperature = 0 }), options)
    case("sample", sample(shape, { temperature = 2 }, true), options)
    case("sample", sample(shape, { temperature = 2, top_k = 3000, top_p = 0.8 }, true), options)
  end
  case("sample", sample({ 2, 3, 5000 }, {}), dense)
  case("sample", sample({ 5, 9000 }, { top_k = 40 }), dense)
  case("sample", sample({ 5, 9000 }, { temperature = 3, top_p = 0.9 }), dense)
  case("randperm", { seeded(5000) }, f32)
  case("linspace", { -1, 3, 37 }, f32)
  case("arange", { 40, -3, -2 }, f32)
end
