-- Attention at every head size, with no layout, and with gradients that are skipped.
local gemm = require("support.gemm")
local gk = require("gk")
local problems = require("support.attention_problems")
local reference = require("support.dense_attention")
local support = require("support")

local attention, case, layouts = gk.attention, gemm.case, gk.layout
local problem, random_layout = problems.new, problems.random_layout

local function verify(p)
  return problems.verify(p, reference)
end

local function verify_with_path(c)
  local p = problem(c)
  local _, forward_path, backward_path = verify(p)
  assert.same({ problems.path(p), problems.path(p) }, { forward_path, backward_path })
end

support.on_each_device("attention of head size", function()
  for dim = 8, 256, 8 do
    local dtype = dim % 16 == 0 and "bf16" or "f16"
    case(("%d in %s"):format(dim, dtype), function()
      local layout = layouts.causal({ rows = 270, cols = 300, offset = 30, block = 64 })
      verify_with_path({ dtype = dtype, dim = dim, layout = layout, kv_heads = 1 })
    end)
  end

  for _, dims in ipairs({
    { 192, 128 },
    { 128, 192 },
    { 64, 256 },
    { 256, 8 },
    { 8, 64 },
    { 128, 64 },
    { 72, 136 },
    { 13, 130 },
    { 64, 3 },
  }) do
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      case(("%d, with values of %d, in %s"):format(dims[1], dims[2], dtype), function()
        local c = { dtype = dtype, dim = dims[1], value_dim = dims[2], heads = 4, kv_heads = 2 }
        c.layout, c.view = random_layout(1, 270, 290, 32, 0.7), problems.as_tokens
        verify_with_path(c)
      end)
    end
  end

  -- A column of zeros changes nothing, and gives the reference something to work on.
  for name, empty in pairs({ ["0"] = { "q", "k" }, ["0 for the values"] = { "v", "dy" } }) do
    case(name .. " still has an LSE and gradients", function()
      local c = { dtype = "f32", dim = 8, sinks = "f32", bias = "f32", dlse = true, scale = 0.5 }
      c.layout = random_layout(1, 70, 80, 16)
      local p = problem(c)
      for _, key in ipairs(empty) do
        p[key]:fill_(0)
      end
      local want = reference(p)
      for _, key in ipairs(empty) do
        p[key] = p[key]:narrow(4, 1, 0)
      end
      local got = problems.run(p)
      for i, like in ipairs({ p.dy, p.q, p.k, p.v }) do
        support.close(got[i], want[i]:narrow(4, 1, like:size(4)), nil, problems.NAMES[i])
      end
      for _, key in ipairs({ 5, "lse", "dsinks" }) do
        support.close(got[key], want[key], nil, key)
      end
    end)
  end
end)

-- A GPU takes a row's first scores as its base, and must notice when later ones are far higher.
support.on_each_device("attention follows scores that rise", function()
  for _, c in ipairs({
    { dtype = "f16", dim = 64, jump = 9 },
    { dtype = "f16", dim = 128, jump = 14 },
    { dtype = "bf16", dim = 64, jump = 120 },
    { dtype = "bf16", dim = 256, jump = 30, softcap = 200 },
    { dtype = "f16", dim = 40, jump = 120, bias = "f16" },
  }) do
    case(("by %d a tile, in %s at head size %d"):format(c.jump, c.dtype, c.dim), function()
      c.layout = layouts.causal({ rows = 150, cols = 600, offset = 450, block = 64 })
      local p = problem(c)
      local queries = gk.arange(150) % 3 - 1 -- for a third they fall, and for a third stay
      local keys = gk.idiv(gk.arange(600), 128) * (c.jump * c.dim ^ 0.5)
      p.q:narrow(4, 1, 1):copy_(queries:reshape({ 150, 1 }))
      p.k:narrow(4, 1, 1):copy_(keys:reshape({ 600, 1 }))
      local got, want = problems.run(p), reference(p)
      local bounds = { element = 4 * support.TOLERANCE[c.dtype], l2 = support.TOLERANCE[c.dtype] }
      gemm.agree({ { "y", got[1], want[1], bounds }, { "dv", got[4], want[4], bounds } })
      support.close(got.lse, want.lse, support.TOLERANCE.f16)
    end)
  end
end)

support.on_each_device("attention with no layout", function()
  for _, c in ipairs({
    { dtype = "f32", dim = 16, rows = 5, cols = 7 },
    { dtype = "f32", dim = 200, rows = 70, cols = 96 },
    { dtype = "bf16", dim = 64, rows = 256, cols = 384, batch = 2 },
    { dtype = "f16", dim = 128, rows = 300, cols = 290, kv_heads = 1 },
    { dtype = "bf16", dim = 64, rows = 1, cols = 1500, heads = 8, kv_heads = 2 },
    { dtype = "f16", dim = 64, rows = 140, cols = 150, bias = "f16", bias_batch = 2 },
    { dtype = "bf16", dim = 64, rows = 140, cols = 270, relative_bias = "f32" },
  }) do
    case(("takes all %d keys for %d queries"):format(c.cols, c.rows), function()
      verify(problem(c))
    end)
  end

  local function decode(cache, length)
    local keys = cache:narrow(3, 1, length)
    return attention(cache:narrow(3, length, 1), keys, keys)
  end

  local function live_bytes()
    collectgarbage()
    return gk.memory("cpu").live + gk.memory().live
  end

  case("follows a cache that grows", function()
    local cache = gk.randn({ 1, 2, 200, 8 })
    for length = 1, 200 do
      local keys, all = cache:narrow(3, 1, length), { rows = 1, cols = length, block = 16 }
      local want = attention(cache:narrow(3, length, 1), keys, keys, layouts.full(all))
      support.close(decode(cache, length), want)
    end
  end)

  case("keeps a few layouts, uses them again, and gives them up when trimmed", function()
    local cache = gk.randn({ 1, 1, 2048, 8 })
    local function after(first, last)
      for length = first, last do
        decode(cache, length):free()
      end
      return live_bytes()
    end
    local function trimmed()
      gk.trim_memory("cpu")
      gk.trim_memory()
      return live_bytes()
    end
    local bare, one = trimmed(), after(1985, 1985)
    assert.is_true(one > bare)
    assert.equal(one, after(1985, 1985))
    assert.equal(after(1986, 2010), after(2011, 2047))
    assert.equal(bare, trimmed())
  end)
end)

support.on_each_device("attention skips", function()
  for _, c in ipairs({
    { dtype = "f16", dim = 64 },
    { dtype = "bf16", dim = 128 },
    { dtype = "bf16", dim = 256 },
    { dtype = "f32", dim = 24, value_dim = 136 },
    { dtype = "bf16", dim = 64, bias = "bf16", sinks = "f32", relative_bias = "f32", softcap = 4 },
  }) do
    local title = "any of dq, dk and dv in %s at head size %d%s"
    case(title:format(c.dtype, c.dim, c.bias and ", with options" or ""), function()
      c.layout, c.kv_heads = layouts.causal({ rows = 270, block = 64 }), 1
      local p = problem(c)
      local all, want = problems.run(p), reference(p)
      local y, ctx = attention.forward(p.q, p.k, p.v, p.layout, p.options)
      for skipped = 1, 7 do
        local requests = {}
        for i = 1, 3 do
          if skipped >> (i - 1) & 1 == 1 then
            requests[i] = false
          end
        end
        local grads = { attention.backward_into(ctx, p.dy, table.unpack(requests, 1, 3)) }
        local got = { y, lse = ctx.lse, dsinks = grads[5], drelative_bias = grads[6] }
        for i = 1, 3 do
          assert.equal(requests[i] == false, grads[i] == nil)
          got[i + 1] = grads[i] or all[i + 1]
        end
        got[5] = grads[4] and grads[4]:blocks()
        problems.compare(p, got, want)
      end
    end)
  end
end)
