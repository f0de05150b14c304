-- The small-batch kernels, through gk.fused_linear, gk.matmul, gk.experts and gk.moe, and the paths
-- that those ops take beside them.
local gemm = require("support.gemm")
local gemv = require("support.gemv")
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local case, random, close, refuses = gemm.case, gemm.random, support.close, support.refuses
local check_linear, linear_problem = gemv.check_linear, gemv.linear_problem
local check_experts, run_experts = gemv.check_experts, gemv.run_experts

local NAN, HALVES = 0 / 0, { "bf16", "f16" }
local BLOCK, BODY = "norm residual scale", "up_bias down_bias clamp"
local ALL = BLOCK .. " bias swiglu"

local function linear(dtype, rows, n, k, words)
  gk.scope(function()
    local name = ("%s, %d rows, n %d, k %d, with {%s}"):format(dtype, rows, n, k, words)
    check_linear(linear_problem(dtype, rows, n, k, words), name)
  end)
end

local function layer(make, dtype, sizes, words, rules)
  gk.scope(function()
    local name = ("%s, sizes %s, with {%s}"):format(dtype, table.concat(sizes, " "), words)
    check_experts(make(dtype, sizes, words, rules), name)
  end)
end

local function experts(...)
  layer(gemv.experts_problem, ...)
end

local function moe(...)
  layer(gemv.moe_problem, ...)
end

local function pick(list)
  return list[math.random(#list)]
end

local function some_of(words)
  return (words:gsub("%S+", function(word)
    return math.random(2) == 1 and word or ""
  end))
end

-- A contiguous copy that starts one element past an aligned address.
local function unaligned(t)
  local room = gk.full({ t:numel() + 1 }, NAN, { dtype = t:dtype() })
  return room:narrow(1, 2, t:numel()):reshape(t:shape()):copy_(t)
end

local function strided(t)
  return gemm.sliced(t:unsqueeze(-1), 1, 0):squeeze(-1)
end

local function padded(t)
  return gemm.sliced(t, 8, 8)
end

-- Calls `check` with each tensor of a problem in turn replaced by a view of the same values.
local function with_each_view(p, check)
  for _, holder in ipairs({ p, p.options }) do
    for name, t in pairs(holder) do
      for _, view in
        ipairs(gk.type(t) and t:dtype() ~= "i32" and { unaligned, strided, padded } or {})
      do
        holder[name] = view(t)
        p.is_apart = name == "weight" or name == "up" or name == "down"
        check(p, name)
        holder[name] = t
      end
    end
  end
end

-- Every tensor of `to` takes the values of the one in `from`.
local function overwrite(to, from)
  for name, t in pairs(to) do
    if gk.type(t) then
      t:copy_(from[name])
    elseif name == "options" then
      overwrite(t, from.options)
    end
  end
end

support.on_each_device("gk.fused_linear", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    case("follows its definition with any options, in " .. dtype, function()
      for subset = 0, 31 do
        local place = 1 / 2
        local words = ALL:gsub("%S+", function(word)
          place = 2 * place
          return subset % (2 * place) >= place and word or ""
        end)
        for _, rows in ipairs({ 1, 5, 9 }) do
          linear(dtype, rows, 37, 136, words)
        end
      end
      for _, rows in ipairs({ 1, 8, 40 }) do
        for _, words in ipairs({
          "norm eps",
          "norm f32",
          "bias f32",
          "bias swiglu f32",
          ALL .. " f32",
        }) do
          linear(dtype, rows, 37, 136, words)
        end
      end
    end)
  end

  for _, dtype in ipairs(HALVES) do
    for _, k in ipairs({ 8, 72, 128, 1024, 1032, 2880, 8192 }) do
      case(("takes 1 to 9 rows of %d in %s"):format(k, dtype), function()
        for rows = 1, 9 do
          linear(dtype, rows, 19, k, "")
          linear(dtype, rows, 19, k, ALL)
        end
      end)
    end

    case("takes one output, and more than a GPU has warps for, in " .. dtype, function()
      for _, n in ipairs({ 1, 2, 7, 8, 15, 16, 17, 131, 1057, 132 * 8 * 8 + 11, 20001 }) do
        for _, rows in ipairs({ 1, 8 }) do
          linear(dtype, rows, n, 72, "bias residual scale")
          linear(dtype, rows, n, 8, ALL)
        end
      end
      linear(dtype, 3, 132 * 8 * 8 + 11, 264, "norm")
      linear(dtype, 2, 1100, 1032, "swiglu")
    end)

    case("takes rows that fill shared memory, or are too long for it, in " .. dtype, function()
      -- An H100 holds 8 rows of 9,088, with the norm's weight 8 of 8,064, and 1 of 73,216.
      for _, size in ipairs({
        { 8, 8064 },
        { 8, 9088 },
        { 8, 9096 },
        { 1, 73216 },
        { 1, 120000 },
      }) do
        linear(dtype, size[1], 9, size[2], "bias")
        linear(dtype, size[1], 9, size[2], ALL)
      end
    end)

    case("rounds once, in " .. dtype, function()
      local x, weight = gk.ones({ 1, 8 }, { dtype = dtype }), gk.zeros({ 1, 8 }, { dtype = dtype })
      weight[1]:narrow(1, 1, 2):copy_(gk.tensor({ 4096, 1 }))
      local residual = gk.full({ 1, 1 }, -4096, { dtype = dtype })
      assert.equal(1, gk.fused_linear(x, weight, { residual = residual }):item())
    end)
  end

  case("holds on random problems", function()
    for _ = 1, 150 do
      local k = pick({ 8 * math.random(40), 8 * math.random(300), math.random(100) })
      linear(
        pick(HALVES),
        math.random(10),
        math.random(pick({ 20, 200 })),
        k,
        some_of(ALL .. " eps f32")
      )
    end
  end)

  case("takes any strides and addresses", function()
    for _, rows in ipairs({ 3, 11 }) do
      with_each_view(linear_problem("bf16", rows, 21, 40, ALL), check_linear)
    end
  end)

  case("takes any number of leading axes, and empty tensors", function()
    for _, shape in ipairs({ {}, { 2, 1, 3 }, { 3, 4 } }) do
      local p = linear_problem("f16", gk.zeros(shape):numel(), 21, 40, ALL)
      shape[#shape + 1] = -1
      p.x, p.options.residual = p.x:reshape(shape), p.options.residual:reshape(shape)
      check_linear(p)
    end
    for _, size in ipairs({ { 0, 5, 8 }, { 2, 0, 8 } }) do
      local p = linear_problem("bf16", size[1], size[2], size[3], ALL)
      assert.same({ size[1], size[2] }, gk.fused_linear(p.x, p.weight, p.options):shape())
    end
    local p = linear_problem("bf16", 2, 5, 0, BLOCK .. " bias")
    close(gk.fused_linear(p.x, p.weight, p.options), p.options.residual - p.options.bias / 2, 0)
  end)

  case("takes a scale of 0, an eps of 0, and x as the residual", function()
    for _, rows in ipairs({ 2, 9 }) do
      local p = linear_problem("bf16", rows, 16, 16, "norm")
      p.options.residual, p.options.eps = p.x:mul_(2 ^ -12), 0
      check_linear(p)
      p.options.residual_scale = 0
      close(gk.fused_linear(p.x, p.weight, p.options), p.x, 0)
    end
  end)

  case("keeps NaN and infinity to their own row and column", function()
    for _, value in ipairs({ NAN, math.huge }) do
      for _, k in ipairs({ 8, 136 }) do
        local p = linear_problem("bf16", 5, 21, k, "norm")
        local want = gk.fused_linear(p.x, p.weight, p.options)
        p.x[3][1]:fill_(value)
        p.weight[8][1]:fill_(NAN)
        want[3]:fill_(NAN)
        want:narrow(2, 8, 1):fill_(NAN)
        close(gk.fused_linear(p.x, p.weight, p.options), want, 0)
      end
    end
  end)

  case("reads nothing past the end of x or of the weight", function()
    local p = linear_problem("f16", 4, 22, 72, "norm")
    p.x[4]:fill_(NAN)
    p.weight[22]:fill_(NAN)
    p.x, p.weight = p.x:narrow(1, 1, 3), p.weight:narrow(1, 1, 21)
    check_linear(p)
  end)

  -- A GPU's kernel may start before the one ahead of it has ended.
  case("sees what the op before it has written", function()
    local p, others, ys = linear_problem("bf16", 2, 300, 1024, ALL), {}, {}
    for i = 1, 4 do
      others[i] = linear_problem("bf16", 2, 300, 1024, ALL)
    end
    local graph = gk.capture(function()
      for i, other in ipairs(others) do
        overwrite(p, other)
        p.weight:mul_(-1):mul_(-1)
        ys[i] = (ys[i] or gk.empty({ 2, 300 }, { dtype = "bf16" })):copy_(
          gk.fused_linear(p.x, p.weight, p.options)
        )
      end
    end)
    for _ = 1, 3 do
      graph()
      for i, other in ipairs(others) do
        check_linear(other, "call " .. i, ys[i])
        ys[i]:fill_(0)
      end
    end
  end)

  case("takes the result of the call before it as its weight", function()
    local p = linear_problem("bf16", 8, 1024, 2048, "")
    local x = random({ 3, 1024 }, "bf16")
    for _ = 1, 4 do
      p.x:copy_(random({ 8, 2048 }, "bf16"))
      local weight = gk.fused_linear(p.x, p.weight)
      local y = gk.fused_linear(x, weight)
      close(y, gemv.linear_definition({ x = x, weight = weight, options = {} }))
    end
  end)

  it("refuses wrong arguments by name", function()
    local p = linear_problem("bf16", 2, 3, 8, "")
    local function refused(text, options, x, weight)
      refuses("fused_linear: " .. text, gk.fused_linear, x or p.x, weight or p.weight, options)
    end
    refused("x must have at least one axis", nil, p.x[1][1])
    refused("weight must have shape [3, 7]", nil, p.x:narrow(2, 1, 7))
    refused("x is bf16, but weight is f32", nil, nil, p.weight:to("f32"))
    refused("with swiglu, weight must have an even number of rows", { swiglu = true })
    refused("bias must have shape [3]", { bias = p.x[1] })
    refused("norm must have shape [8]", { norm = p.x })
    refused("eps must be finite and not negative, got -1", { norm = p.x[1], eps = -1 })
    refused("residual must have shape [2, 3]", { residual = p.x })
    refused("x is bf16, but residual is f32", { residual = gk.zeros({ 2, 3 }) })
    refused("residual_scale must be finite, got inf", { residual_scale = math.huge })
  end)
end)

support.on_each_device("gk.matmul of a few rows", function()
  for _, dtype in ipairs(HALVES) do
    case("is exact, with its gradients, in " .. dtype, function()
      for rows = 1, 9 do
        for _, size in ipairs({ { 1, 256 }, { 37, 1032 }, { 264, 264 } }) do
          local p = linear_problem(dtype, rows, size[1], size[2], rows % 2 == 0 and "bias" or "")
          local bias, dy = p.options.bias, random({ rows, size[1] }, dtype)
          local y, ctx = gk.matmul.forward(p.x, p.weight, { trans_b = true, bias = bias })
          check_linear(p, "y", y)
          local _, want_dx, want_dweight = gemm.linear(p.x, p.weight, bias, nil, dy)
          local dx, dweight = gk.matmul.backward(ctx, dy)
          gemm.agree({ { "dx", dx, want_dx }, { "dweight", dweight, want_dweight } })
        end
      end
    end)
  end

  case("takes stacks, vectors and views", function()
    local p = linear_problem("bf16", 6, 21, 256, "")
    local want, weight = gemv.linear_definition(p):to("bf16"), p.weight:transpose(1, 2)
    close(gk.matmul(p.x:reshape({ 3, 2, -1 }), weight), want:reshape({ 3, 2, -1 }), 0)
    close(gk.matmul(gemm.column_major(p.x), weight), want, 0)
    close(gk.matmul(p.x[2], weight), want[2], 0)
    close(gk.matmul(p.x, p.weight[5]), want:transpose(1, 2)[5], 0)
    with_each_view(p, function(_, name)
      close(gk.matmul(p.x, p.weight, { trans_b = true }), want, 0, name)
    end)
  end)
end)

support.on_each_device("the experts of a few tokens", function()
  for _, dtype in ipairs(HALVES) do
    case("take 1 to 9 tokens, in " .. dtype, function()
      for tokens = 1, 9 do
        experts(dtype, { tokens, 72, 40, 6, 3 }, "")
        experts(dtype, { tokens, 136, 8, 6, 4 }, BODY)
        moe(dtype, { tokens, 72, 40, 6, 3 }, "")
        moe(dtype, { tokens, 136, 136, 12, 8 }, BLOCK)
      end
    end)

    case("take 1 to 17 choices among 200 experts, in " .. dtype, function()
      for top_k = 1, 17 do
        local sizes = { top_k < 15 and top_k % 4 + 1 or 8, 16, 8, 200, top_k }
        experts(dtype, sizes, "down_bias")
        moe(dtype, sizes, "norm")
      end
      moe(dtype, { 1, 16, 8, 200, 128 }, "")
      moe(dtype, { 2, 16, 8, 1500, 4 }, "router_bias")
      moe(dtype, { 3, 16, 8, 1, 1 }, "")
    end)

    case("take narrow and wide experts, in " .. dtype, function()
      for _, size in ipairs({
        { 8, 8 },
        { 128, 128 },
        { 1024, 72 },
        { 72, 1032 },
        { 2880, 8 },
        { 8, 2880 },
        { 8192, 8 },
        { 8, 8192 },
        { 132 * 8 * 8 + 8, 16 },
        { 8, 14336 },
        { 14336, 8 },
        { 20, 12 },
      }) do
        for _, tokens in ipairs({ 1, 8 }) do
          moe(dtype, { tokens, size[1], size[2], 3, 2 }, BLOCK .. " up_bias down_bias")
        end
      end
      moe(dtype, { 8, 64, 768, 16, 8 }, BLOCK)
      moe(dtype, { 1, 1024, 512, 3, 2 }, BLOCK)
    end)
  end

  for _, dtype in ipairs(support.FLOAT_TYPES) do
    case("take each option alone, and all together, in " .. dtype, function()
      local all = ("%s %s router_bias choice_bias"):format(BLOCK, BODY)
      for _, tokens in ipairs({ 1, 5, 20 }) do
        local sizes = { tokens, 72, 24, 8, 3 }
        for word in all:gmatch("%S+") do
          moe(dtype, sizes, word)
        end
        for _, more in ipairs({ "", "eps", "f32", "f32_router" }) do
          moe(dtype, sizes, all .. " " .. more)
        end
        experts(dtype, sizes, BODY .. " f32")
      end
    end)
  end

  for _, gate in ipairs({ "softmax", "softmax_all", "sigmoid", "sigmoid_all" }) do
    case("route by the gate " .. gate, function()
      for _, tokens in ipairs({ 1, 8 }) do
        for _, words in ipairs({ "norm", "choice_bias router_bias" }) do
          local sizes = { tokens, 72, 8, 72, 6 }
          moe("bf16", sizes, words, { gate = gate })
          moe("f16", sizes, words, { gate = gate, expert_groups = 8, top_groups = 3, scale = 2.5 })
        end
      end
    end)
  end

  case("take the norm of rows of mixed magnitudes", function()
    for _, width in ipairs({ 8, 136, 2880 }) do
      local p = gemv.moe_problem("bf16", { 7, width, 16, 3, 3 }, BLOCK) -- which leaves no choice
      p.x:mul_(gk.randn({ 7, width }) * gk.arange(width):to("f32"):div_(width):add_(0.1))
      check_experts(p)
    end
  end)

  case("hold on random problems", function()
    for _ = 1, 60 do
      local count = math.random(pick({ 4, 40 }))
      local sizes = {
        math.random(9),
        8 * math.random(24),
        8 * math.random(20),
        count,
        math.random(math.min(count, 10)),
      }
      experts(pick(HALVES), sizes, some_of(BODY .. " f32"))
      moe(
        pick(HALVES),
        sizes,
        some_of(("%s %s eps f32 router_bias choice_bias"):format(BLOCK, BODY))
      )
    end
  end)

  case("take repeats, the same experts for all tokens, and no expert", function()
    for _, row in ipairs({
      { 4, 0, 2 },
      { 1, 1, 1 },
      { -1, 3, -1 },
      { -1, -1, -1 },
      gemm.repeated(16, 2),
    }) do
      for _, tokens in ipairs({ 1, 3, 8 }) do
        local p = gemv.experts_problem("bf16", { tokens, 72, 40, 5, #row }, BODY)
        p.ids:copy_(gk.tensor(row, { dtype = "i32" }))
        p.weights = gk.where(p.ids:lt(0), NAN, p.weights)
        check_experts(p, table.concat(row, " "))
        local y = run_experts(p)
        p.ids = p.ids:to("i64")
        close(run_experts(p), y, 0)
      end
    end
  end)

  case("report an id that is out of range, and go on", function()
    local p = gemv.experts_problem("bf16", { 2, 16, 8, 5, 2 }, "")
    local right = p.ids
    for _, wrong in ipairs({
      { "i32", 5 },
      { "i32", -2 },
      { "i64", 5 },
      { "i64", 0x100000000 },
      { "i64", 0xFFFFFFFF },
    }) do
      p.ids = gk.tensor({ { 0, 1 }, { wrong[2], 2 } }, { dtype = wrong[1] })
      local text = ("experts: ids holds %d, outside 0 .. 4"):format(wrong[2])
      refuses(text, run_experts, p)
      refuses(text, run_experts, p, "forward")
    end
    p.ids = right
    check_experts(p)
  end)

  case("keep NaN in an expert from the tokens that do not choose it", function()
    for _, name in ipairs({ "up", "down", "up_bias", "down_bias" }) do
      local p = gemv.experts_problem("bf16", { 4, 72, 40, 5, 2 }, BODY)
      p.ids = gk.tensor({ { 1, 3 }, { 2, 3 }, { 3, -1 }, { -1, -1 } }, { dtype = "i32" })
      local want, t = run_experts(p), p[name] or p.options[name]
      for _, id in ipairs({ 0, 2, 4 }) do
        t[id + 1]:fill_(NAN)
      end
      want[2]:fill_(NAN)
      close(run_experts(p), want, 0, name)
    end
  end)

  case("keep NaN and infinity in a token from the others", function()
    for _, value in ipairs({ NAN, math.huge }) do
      for _, top_k in ipairs({ 2, 5 }) do
        local p = gemv.moe_problem("f16", { 8, 72, 40, 5, top_k }, BLOCK)
        local want = run_experts(p)
        p.x[4][1]:fill_(value)
        want[4]:fill_(NAN)
        close(run_experts(p), want)
      end
    end
  end)

  case("round the sum with the residual once", function()
    local p = gemv.moe_problem("bf16", { 1, 8, 8, 2, 2 }, "residual down_bias f32")
    p.router:fill_(0)
    p.down:fill_(0)
    p.options.down_bias:fill_(4097)
    p.options.residual:fill_(-4096)
    close(run_experts(p), gemm.repeated(8, 1), 0)
  end)

  case("take any strides, addresses and leading axes", function()
    with_each_view(gemv.experts_problem("bf16", { 3, 24, 16, 4, 2 }, BODY), check_experts)
    local p = gemv.moe_problem("bf16", { 6, 24, 16, 4, 2 }, BLOCK .. " router_bias")
    with_each_view(p, check_experts)
    local want = run_experts(p):reshape({ 2, 3, -1 })
    p.x, p.options.residual = p.x:reshape({ 2, 3, -1 }), p.options.residual:reshape({ 2, 3, -1 })
    close(run_experts(p), want, 0)
  end)

  for name, make in pairs({ experts = gemv.experts_problem, moe = gemv.moe_problem }) do
    case(("give gk.%s.forward a plain call's bits, and its gradients"):format(name), function()
      for tokens = 1, 8 do
        local dtype = HALVES[tokens % 2 + 1]
        local p = make(dtype, { tokens, 72, 136, 6, 3 }, tokens > 4 and "up_bias down_bias" or "")
        p.weights = p.weights and p.weights:abs() -- so that a repeat's gradients do not cancel
        local y, ctx = run_experts(p, "forward")
        close(y, run_experts(p), 0)
        local dy, checks = random({ tokens, 72 }, dtype), {}
        local got = { gk[name].backward(ctx, dy) }
        for _, key in ipairs({ "x", "weights", "router", "up", "down" }) do
          p[key] = p[key] and p[key]:to("f32")
        end
        local _, wide_ctx = run_experts(p, "forward")
        for i, want in pairs({ gk[name].backward(wide_ctx, dy:to("f32")) }) do
          table.insert(checks, { ("gradient %d of %d tokens"):format(i, tokens), got[i], want })
        end
        assert.equal(tokens > 4 and 6 or 4, #checks)
        gemm.agree_as_experts(checks, dtype, 3)
      end
    end)

    case(("follow new inputs and weights in a graph of gk.%s"):format(name), function()
      local sizes, words = { 3, 136, 72, 8, 4 }, name == "moe" and BLOCK .. " " .. BODY or BODY
      local p, new, y = make("bf16", sizes, words), make("bf16", sizes, words), nil
      local graph = gk.capture(function()
        overwrite(p, new)
        p.up:mul_(-1):mul_(-1)
        y = (y or gk.empty({ 3, 136 }, { dtype = "bf16" })):copy_(run_experts(p))
      end)
      for replay = 1, 4 do
        overwrite(new, make("bf16", sizes, words))
        graph()
        check_experts(new, "replay " .. replay, y)
      end
    end)
  end

  case("see weights that were changed just before the call", function()
    for _, make in ipairs({ gemv.experts_problem, gemv.moe_problem }) do
      local p = make("bf16", { 2, 264, 136, 4, 2 }, "")
      for _, name in ipairs({ "up", "down", "x", p.router and "router" or "weights" }) do
        p[name]:mul_(-1)
        check_experts(p, name, run_experts(p))
      end
    end
  end)

  case("give the same bits on every run", function()
    local p = gemv.moe_problem("bf16", { 8, 264, 136, 12, 8 }, BLOCK)
    p.up, p.down = p.up * gk.randn(p.up:shape(), { dtype = "bf16" }), p.down * 0.3
    gemm.repeats_exactly(20, function()
      return { run_experts(p), gk.fused_linear(p.x, p.up[1], { swiglu = true }) }
    end)
  end)

  it("leave the block to a plain call of gk.moe, and check it", function()
    for _, word in ipairs({ "norm", "eps", "residual", "scale" }) do
      local text = ("moe: %s has no backward pass"):format(
        word == "scale" and "residual_scale" or word
      )
      refuses(text, run_experts, gemv.moe_problem("bf16", { 2, 8, 8, 3, 2 }, word), "forward")
    end
    local p = gemv.moe_problem("bf16", { 2, 8, 8, 3, 2 }, BLOCK)
    p.options.residual = p.x[1]
    refuses("moe: residual must have shape [2, 8]", run_experts, p)
    p.options.norm = p.x
    refuses("moe: norm must have shape [8]", run_experts, p)
  end)
end)

support.on_gpu("a graph after a warm-up on the GEMV alone", function()
  it("can hold the first call of cuBLAS", function()
    local code = [[
      local x, rows = gk.ones({ 64, 256 }, { dtype = "bf16" }), 1
      local step = gk.capture(function()
        return gk.matmul(x:narrow(1, 1, rows), x, { trans_b = true })
      end)
      step()
      rows = 64
      step()
      print(step():eq(256):sum():item())]]
    local result = scratch.run_gk({ "--device", "cuda", "-e", code })
    assert.same({ 0, "4096\n", "" }, { result.status, result.out, result.err })
  end)
end)

describe("products of 16-bit weights on the CPU", function()
  it("have the same bits with any number of threads", function()
    local code = [[
      gk.seed(1)
      local function draw(...) return gk.randn({ ... }, { dtype = "bf16" }) / 4 end
      local router, up, down = draw(5, 264), draw(5, 528, 264), draw(5, 264, 264)
      for _, rows in ipairs({ 1, 7, 70 }) do
        local x = draw(rows, 264)
        local y = gk.moe(x, router, up, down, { top_k = 3 })
        y = gk.cat({ y, gk.fused_linear(x, up[1]) }, 2)
        print(table.concat(y:reshape({ -1 }):totable(), " "))
      end]]
    local function output(threads)
      return scratch.run_gk({ "--device", "cpu", "-e", code }, "OMP_NUM_THREADS=" .. threads).out
    end
    local alone = output(1)
    assert.is_true(#alone > 100000)
    assert.is_true(alone == output(2) and alone == output(7))
  end)
end)
