-- gk.selected_attention, against dense attention on the mask that its indices stand for.
local gemm = require("support.gemm")
local gk = require("gk")
local problems = require("support.attention_problems")
local reference = require("support.dense_attention")
local support = require("support")

local case, refuses, selected = gemm.case, support.refuses, gk.selected_attention
local pick = support.pick

-- With -1, repeats, tokens that have nothing, and one block that most tokens have.
local function random_indices(c)
  local shape, blocks = { c.batch or 1, c.kv_heads, c.rows, c.count }, -(-c.cols // c.block)
  local indices = gk.randint(blocks + 1, shape) - 1
  indices:narrow(4, c.count, 1):mul_(gk.randint(4, { c.rows, 1 }):eq(0):to("i64"))
  local is_idle = gk.randint(20, { c.rows, 1 }):eq(0)
  return gk.where(is_idle, -1, indices):to(pick("i32", "i64"))
end

local function layout_of(indices, c)
  local keys = gk.arange(c.cols, { device = "cpu" })
  local mask = indices:to("cpu", "i64"):unsqueeze(-1):eq(gk.idiv(keys, c.block)):to("f32"):max(4)
  if c.causal ~= false then
    local last = gk.arange(c.rows, { device = "cpu" }):unsqueeze(-1) + (c.cols - c.rows)
    mask = mask * keys:le(last):to("f32")
  end
  return gk.layout.from_mask(mask, 16)
end

local function run(p, indices, c)
  local options = { block = c.block, causal = c.causal, scale = c.scale }
  local y, ctx = selected.forward(p.q, p.k, p.v, indices, options)
  return { y, lse = ctx.lse, selected.backward(ctx, p.dlse and { p.dy, p.dlse } or p.dy) }, ctx
end

local function verify(c)
  c.per = "kv_head"
  local p, indices = problems.new(c), random_indices(c)
  local got, ctx = run(p, indices, c)
  assert.equal(gemm.path(c.dtype, true), gk.info().last_path)
  p.layout = layout_of(indices, c)
  problems.compare(p, got, reference(p))
  return p, indices, got, ctx
end

local function usual(c)
  local defaults = { dtype = "bf16", dim = 64, heads = 4, kv_heads = 2, block = 32, count = 3 }
  defaults.rows, defaults.cols = 200, 200
  return setmetatable(c, { __index = defaults })
end

support.on_each_device("selected attention", function(device)
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, block in ipairs({ 16, 32, 64, 128 }) do
      case(("matches dense attention in %s, in blocks of %d"):format(dtype, block), function()
        for _ = 1, 4 do
          local c = { dtype = dtype, block = block, batch = pick(1, 2), kv_heads = pick(1, 2) }
          c.heads, c.dim = c.kv_heads * pick(1, 2, 3, 7), pick(16, 21, 64, 96, 128, 136, 256)
          c.value_dim = pick(c.dim, c.dim, 13, 64, 192)
          c.rows = pick(1, math.random(260), math.random(260))
          c.cols, c.count = pick(c.rows, c.rows + math.random(200), 256), math.random(6)
          c.causal, c.dlse = pick(true, nil, false), pick(true, false)
          c.view, c.scale = pick(problems.as_tokens, nil), pick(nil, nil, -0.05)
          verify(c)
        end
      end)
    end
  end

  for _, group in ipairs({ 16, 70 }) do
    case(("takes %d heads on a key head"):format(group), function()
      verify(usual({ heads = group, kv_heads = 1, dim = 128, block = 64, rows = 150 }))
    end)
  end

  case("takes more queries than keys, and more indices than blocks", function()
    verify(usual({ rows = 300, cols = 70, count = 40 }))
  end)

  case("gives the same bits again, and skips gradients", function()
    local c = usual({ rows = 700, cols = 700 })
    local p, indices, got, ctx = verify(c)
    problems.same(run(p, indices, c), got)
    for wanted = 1, 3 do
      local requests = { false, false, false }
      requests[wanted] = gk.zeros(got[wanted + 1]:shape(), { dtype = c.dtype })
      selected.backward_into(ctx, p.dy, table.unpack(requests))
      support.close(requests[wanted], got[wanted + 1], 0)
    end
  end)

  case("gives 0 where there is no index or no key", function()
    local q = gk.randn({ 1, 2, 5, 8 })
    for _, sizes in ipairs({ { cols = 9, count = 0 }, { cols = 0, count = 2 } }) do
      local k = gk.randn({ 1, 1, sizes.cols, 8 })
      local none = gk.full({ 1, 1, 5, sizes.count }, -1, { dtype = "i32" })
      local y, ctx = selected.forward(q, k, k, none)
      support.close(ctx.lse, gk.full({ 1, 2, 5 }, -math.huge), 0)
      for _, result in ipairs({ y, selected.backward(ctx, q) }) do
        support.close(result, gk.zeros(result:shape()), 0)
      end
    end
  end)

  case("reports an index out of range, and goes on", function()
    local x = gk.randn({ 1, 1, 100, 64 }, { dtype = "f16" })
    local indices = gk.zeros({ 1, 1, 100, 2 }, { dtype = "i64" })
    for _, index in ipairs({ 2, -2, 1 << 58, math.mininteger }) do
      indices:narrow(3, 99, 1):narrow(4, 2, 1):fill_(index)
      support.fails(function()
        selected.backward(select(2, selected.forward(x, x, x, indices)), x)
      end, ("selected_attention: indices holds %d, outside 0 .. 1"):format(index))
    end
    verify(usual({}))
  end)

  case("refuses what does not fit, and indices that have changed", function()
    local x, indices = gk.randn({ 1, 2, 9, 8 }), gk.zeros({ 1, 2, 9, 3 }, { dtype = "i32" })
    refuses("[1, 2, 9, 3], got [1, 1, 9, 3]", selected, x, x, x, indices:narrow(2, 1, 1))
    refuses("indices must be i32 or i64, got f32", selected, x, x, x, x)
    for _, block in ipairs({ 0, 8, 48, 256 }) do
      local text = "block must be a power of two from 16 to 128, got " .. block
      refuses(text, selected, x, x, x, indices, { block = block })
    end
    local _, ctx = selected.forward(x, x, x, indices)
    indices:fill_(-1)
    refuses("indices", selected.backward, ctx, x)
  end)

  -- The dense reference is too large here, so all tokens of a block row select alike.
  case("matches attention on a layout over several sections and launches", function()
    local rows = device == "cpu" and 1100 or 20000
    local blocks = -(-rows // 64)
    local by_row = gk.randint(blocks, { 2, blocks, 16 }) % (gk.arange(blocks) + 1):unsqueeze(-1)
    local indices = by_row:index_select(2, gk.idiv(gk.arange(rows), 64)):unsqueeze(1)
    local c = usual({ heads = 16, dim = 128, rows = rows, cols = rows, block = 64 })
    local p = problems.new(c)
    local got = run(p, indices, c)
    p.options.per = "kv_head"
    p.layout = gk.layout.select(by_row, { within = gk.layout.causal({ rows = rows }) })
    local dtype = p.q:dtype()
    for _, name in ipairs({ "q", "k", "v", "dy" }) do
      p[name] = p[name]:to("f32")
    end
    local want = problems.run(p)
    p.q = p.q:to(dtype)
    problems.compare(p, got, want)
  end)
end)

support.on_gpu("selected attention", function()
  case("follows new indices at each replay", function()
    local c = usual({ per = "kv_head" })
    local p, indices = problems.new(c), random_indices(c)
    local step = gk.capture(function()
      return (run(p, indices, c))
    end)
    for _ = 1, 4 do
      p.layout = layout_of(indices:copy_(random_indices(c)), c)
      problems.compare(p, step(), reference(p))
    end
  end)

  case("takes memory that is linear in the length", function()
    local function peak(rows)
      return gk.scope(function()
        local c = usual({ rows = rows, cols = rows, heads = 1, kv_heads = 1, block = 16 })
        local p, indices = problems.new(c), random_indices(c)
        local before = support.live_bytes()
        gk.reset_peak()
        run(p, indices, c)
        return gk.memory().peak - before
      end)
    end
    assert.is_true(peak(1 << 20) < 5 * peak(1 << 18))
  end)
end)
