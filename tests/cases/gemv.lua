-- The small-batch kernels, through each op that chooses them. gemv_spec.lua has their edge cases.
local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local call, exact, randn = inputs.call, inputs.exact, inputs.randn

local HALVES, F32 = { "bf16", "f16" }, { dtype = "f32" }
-- The norm and the SwiGLU are rounded, and a residual may cancel the rest.
local ROUNDED = { element = 4, l2 = 1.5, cancels = true }

local function linear(x, weight, o)
  if o.norm then
    x = x / ((x * x):mean(-1, { keepdim = true }) + (o.eps or 1e-5)):sqrt() * o.norm
  end
  local y = references.linear(x, weight:transpose(1, 2), o.bias)
  return (o.swiglu and gk.swiglu(y) or y) * (o.residual_scale or 1) + (o.residual or 0)
end

-- The tour runs forward and backward where an op has them, and cuBLAS's kernels are not for it.
local function plainly(name)
  return function(...)
    return gk[name](...)
  end
end

local function linear_cases(case)
  local function add(rows, n, k, options)
    options.reference, options.slack = linear, ROUNDED
    case("fused_linear", {
      randn({ rows, k }),
      randn({ 2 * n, k }, { scale = k ^ -0.5 }),
      {
        bias = randn({ 2 * n }),
        swiglu = true,
        norm = randn({ k }),
        eps = 0.25,
        residual = randn({ rows, n }),
        residual_scale = 0.5,
      },
    }, options)
  end
  add(2, 3, 8, { small = true, dtypes = HALVES })
  add(2, 3, 4, { small = true, tour = false })
  add(9, 5, 16, { tour = false })
  add(1, 37, 1032, { dtypes = HALVES })
  add(7, 300, 72, { dtypes = HALVES })

  for _, size in ipairs({ { 1, 256 }, { 3, 1000 }, { 8, 9000 } }) do
    local rows, k = table.unpack(size)
    local options = { trans_b = true, bias = randn({ 37 }) }
    local arguments = { randn({ rows, k }), randn({ 37, k }), options }
    case(
      "matmul_of_few_rows",
      arguments,
      { reference = linear, dtypes = HALVES, run = plainly("matmul") }
    )
  end
  local tall = { randn({ 2, 8 }), randn({ 9001, 8 }), { bias = randn({ 9001 }, F32) } }
  case("fused_linear", tall, { reference = linear, dtypes = HALVES })
end

-- With magnitudes of 1, the norm's result is its weight but for the signs. The logits are then
-- exact, and every dtype chooses the same experts.
local function signs(x)
  return x:ge(0):to(x:dtype()) * 2 - 1
end

local function experts_cases(case)
  local function add(tokens, width, hidden, experts, top_k, is_small)
    local options = { small = is_small, gradcheck = false, dtypes = HALVES, slack = ROUNDED }
    local x = call(signs, randn({ tokens, width }))
    local router = exact({ experts, width }, { scale = 0.25 })
    local up = randn({ experts, 2 * hidden, width }, { scale = 2 * width ^ -0.5 })
    local down = randn({ experts, width, hidden }, { scale = hidden ^ -0.5 })
    local biases =
      { up_bias = randn({ experts, 2 * hidden }), down_bias = randn({ experts, width }, F32) }
    local ids = call("sub", inputs.below(experts + 1, { tokens, top_k }, "i32"), 1)
    case("experts", { x, ids, inputs.positive({ tokens, top_k }), up, down, biases }, options)

    local block = {
      top_k = top_k,
      router_bias = exact({ experts }),
      norm = exact({ width }),
      eps = 0,
      residual = randn({ tokens, width }),
      residual_scale = 0.5,
    }
    case(
      "moe_with_residual",
      { x, router, up, down, block },
      { dtypes = HALVES, slack = ROUNDED, run = plainly("moe") }
    )
  end
  add(4, 8, 8, 3, 3, true)
  add(1, 264, 72, 9, 8)
  add(8, 72, 136, 20, 16)
end

return function(case)
  linear_cases(case)
  experts_cases(case)
end
