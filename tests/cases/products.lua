-- The grouped GEMMs: gmm, group_gemm, experts and moe.
local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local call, exact, randn = inputs.call, inputs.exact, inputs.randn

local F32, BF16 = { dtype = "f32" }, { "bf16" }

-- With an activation, its input and that input's gradient are rounded too: three roundings in all.
local ACTIVATED = { element = 3 }
-- An expert layer rounds up to six times on the way to a gradient, and the gates' gradients cancel.
local EXPERTS = { element = 4, l2 = 1.5, cancels = true }

local function gmm_reference(x, w, sizes, options)
  options = options or {}
  sizes = gk.type(sizes) == "groups" and sizes.sizes or sizes
  local parts, first = {}, 1
  for g, size in ipairs(gk.type(sizes) and sizes:totable() or sizes) do
    local b = options.trans_b and w[g]:transpose(1, 2) or w[g]
    local bias = options.bias and options.bias[g]
    parts[g] = references.linear(x:narrow(1, first, size), b, bias, options.act)
    first = first + size
  end
  return gk.cat(parts, 1)
end

local function group_gemm_reference(problems, options)
  local results = {}
  for i, problem in ipairs(problems) do
    results[i] = references.linear(problem[1], problem[2]:transpose(1, 2), problem[3], options.act)
  end
  return options.concat and gk.cat(results, 2) or results
end

local function moe_reference(x, router, up, down, options)
  local logits = gk.matmul(x, router, { trans_b = true })
  local weights, ids = gk.route(logits, { top_k = options.top_k })
  local groups = gk.groups(ids, #router)
  local h = gk.gmm(gk.dispatch(x, groups), up, groups, { trans_b = true })
  return gk.combine(gk.gmm(gk.swiglu(h), down, groups, { trans_b = true }), groups, weights)
end

local function repeated(count, value)
  local list = {}
  for i = 1, count do
    list[i] = value
  end
  return list
end

local function gmm_cases(case)
  local x, w = randn({ 5, 4 }), randn({ 3, 4, 6 })
  local small = { small = true, reference = gmm_reference, slack = ACTIVATED }
  local groups = call("groups", inputs.below(3, { 5 }), 3)
  case("gmm", { x, w, { 4, 0, 1 }, { bias = randn({ 3, 6 }), act = "gelu" } }, small)
  case("gmm", { x, randn({ 3, 6, 4 }), groups, { trans_b = true } }, small)
  case("gmm", { x, w, call("tensor", { 4, 0, 1 }, { dtype = "i32" }) }, small)

  local function add(sizes, k, n, options)
    local rows = 0
    for _, size in ipairs(sizes) do
      rows = rows + size
    end
    options.into, options.slack = { false, true, false }, ACTIVATED
    case("gmm", {
      randn({ rows, k }),
      randn({ #sizes, n, k }, { scale = k ^ -0.5 }),
      call("tensor", sizes, { dtype = "i32" }),
      { trans_b = true, bias = randn({ #sizes, n }, F32), act = "silu" },
    }, options)
  end
  add({ 70, 0, 3, 300 }, 328, 136, { reference = gmm_reference })
  add({ 2500, 9 }, 3, 5, { reference = gmm_reference })
  add({ 1500, 100 }, 40, 72, { dtypes = BF16, reference = gmm_reference }) -- TMA adds to dw
  -- These have more tiles than an H100 has SMs, so a persistent block reuses its buffers.
  add(repeated(100, 9), 8, 1024, { dtypes = BF16, large = true, family = "large_gmm" })
  add(repeated(50, 70), 8, 2048, { dtypes = BF16, large = true, family = "large_gmm" })
end

local function group_gemm_cases(case)
  local two = {
    { randn({ 3, 4 }), randn({ 5, 4 }), randn({ 5 }) },
    { randn({ 3, 2 }), randn({ 6, 2 }) },
  }
  local small = { small = true, reference = group_gemm_reference, slack = ACTIVATED }
  case("group_gemm", { two, { act = "silu" } }, small)
  case("group_gemm", { two, { concat = true } }, small)

  for _, count in ipairs({ 3, 20, 40, 70 }) do
    local problems = {}
    for i = 1, count do
      local k, n = 8 * (i % 5 + 1), 8 * (i % 3 + 1)
      problems[i] = { exact({ i, k }), exact({ n, k }), exact({ n }, F32) }
    end
    local options = { dtypes = BF16, reference = group_gemm_reference }
    case("group_gemm", { problems, { act = "relu" } }, options)
  end
end

local function moe_cases(case)
  -- The router is f32, which keeps cuBLAS's 16-bit kernels out of the tour.
  local function add(tokens, width, hidden, experts, balance, options)
    options.reference, options.slack = moe_reference, EXPERTS
    options.into = not options.small and { false, false, true, true } or nil
    case("moe", {
      exact({ tokens, width }),
      exact({ experts, width }, { dtype = "f32", scale = 0.25 }),
      randn({ experts, 2 * hidden, width }, { scale = 2 * width ^ -0.5 }),
      randn({ experts, width, hidden }),
      { top_k = 2, balance = balance },
    }, options)
  end
  add(5, 4, 6, 3, 0.1, { small = true, gradcheck = false }) -- the balance loss is not part of y
  add(5, 4, 6, 3, nil, { gradcheck = true })
  add(90, 328, 72, 4, nil, {})
  add(3000, 64, 64, 700, nil, { dtypes = BF16, large = true, family = "large_moe" })
  add(1500, 256, 64, 350, nil, { dtypes = BF16, large = true, family = "large_moe" })
  add(2200, 320, 512, 10, nil, { dtypes = BF16, large = true, family = "large_moe" }) -- in pairs
end

-- Every option at once. The limit is one that no input comes near, as the clamp is not smooth.
local function experts_cases(case)
  local function add(tokens, width, hidden, experts, options)
    options.slack = EXPERTS
    local x, up =
      exact({ tokens, width }), randn({ experts, 2 * hidden, width }, { scale = 2 * width ^ -0.5 })
    local down, ids = randn({ experts, width, hidden }), inputs.below(experts + 1, { tokens, 2 })
    local function with_body(rules)
      rules.up_bias, rules.down_bias = randn({ experts, 2 * hidden }), randn({ experts, width })
      rules.swiglu_alpha, rules.swiglu_limit, rules.swiglu_shift = 1.702, 50, 1
      return rules
    end
    local weights = inputs.positive({ tokens, 2 })
    case("experts", { x, call("sub", ids, 1), weights, up, down, with_body({}) }, options)
    local rules = { top_k = 2, gate = "sigmoid_all", expert_groups = 2, top_groups = 1, scale = 2 }
    rules.router_bias, rules.choice_bias = exact({ experts }), randn({ experts }, F32)
    options.gradcheck = false -- choice_bias has no gradient
    local router = exact({ experts, width }, { dtype = "f32", scale = 0.25 })
    case("moe", { x, router, up, down, with_body(rules) }, options)
  end
  add(5, 4, 6, 4, { small = true })
  add(600, 136, 72, 4, {})
end

-- Each operand loses up to 2^-10 of itself, which is 98 times the tolerance of f32, and an expert
-- layer rounds up to eight on the way to a gradient. The sizes are aligned to 16 bytes, and not.
local function tf32_cases(case)
  local function options(slack, more)
    more.dtypes, more.slack = { "f32" }, { element = 2 * slack, l2 = slack, cancels = true }
    return more
  end
  local function add(rows, k, n, is_small)
    local x, scaled = randn({ rows, k }), { scale = k ^ -0.5 }
    local sizes = { rows // 4, 0, rows - rows // 4 }
    for _, trans_b in ipairs({ false, true }) do
      local w = randn(trans_b and { 3, n, k } or { 3, k, n }, scaled)
      local given = { trans_b = trans_b, bias = randn({ 3, n }), tf32 = true }
      case("gmm", { x, w, sizes, given }, options(200, { reference = gmm_reference }))
    end
    local problems = { { x, randn({ n, k }), randn({ n }) }, { randn({ 9, n }), randn({ k, n }) } }
    local listed = { reference = group_gemm_reference, small = is_small }
    case("group_gemm", { problems, { tf32 = true } }, options(200, listed))
    local up, down = randn({ 3, 2 * n, k }, scaled), randn({ 3, k, n })
    local ids, weights = call("sub", inputs.below(4, { rows, 2 }), 1), inputs.positive({ rows, 2 })
    case("experts", { x, ids, weights, up, down, { tf32 = true } }, options(500, {}))
    local router, routed = exact({ 3, k }, { scale = 0.25 }), options(500, {})
    case("moe", { exact({ rows, k }), router, up, down, { top_k = 2, tf32 = true } }, routed)
  end
  add(13, 5, 7, true)
  add(300, 136, 72)
end

return function(case)
  gmm_cases(case)
  group_gemm_cases(case)
  moe_cases(case)
  experts_cases(case)
  tf32_cases(case)
end
