local gemm = require("support.gemm")
local gk = require("gk")
local problems = require("support.attention_problems")
local reference = require("support.dense_attention")
local support = require("support")

local attention, merge = gk.attention, gk.merge_attention
local case, close, normal = gemm.case, support.close, problems.normal

local function parts(count, shape, dtype, view)
  local rows = table.move(shape, 1, #shape - 1, 1, {})
  local ys = support.array(count, function(i)
    local y = normal(shape, dtype)
    return view and i % 3 > 0 and view(y) or y
  end)
  return ys, support.array(count, function()
    return normal(rows) + 3
  end)
end

-- y, the LSE and the stacked gradients of both lists, from softmax's own backward pass.
local function definition(ys, lses, dy, dlse)
  local all, logs = gk.stack(ys, 1):to("f32"), gk.stack(lses, 1)
  local weights, ctx = gk.softmax.forward(logs, 1)
  local column = weights:unsqueeze(-1)
  dy = dy:to("f32")
  local dlses = gk.softmax.backward(ctx, (all * dy):sum(-1)) + weights * dlse
  return (all * column):sum(1), logs:logsumexp(1), column * dy, dlses
end

local function verify(ys, lses)
  local y, ctx = merge.forward(ys, lses)
  local dy, dlse = normal(y:shape(), y:dtype()), normal(lses[1]:shape())
  local dys, dlses = merge.backward(ctx, { dy, dlse })
  local want = { definition(ys, lses, dy, dlse) }
  assert.same({ ys[1]:dtype(), ys[1]:dtype() }, { y:dtype(), dys[1]:dtype() })
  close(y, want[1], nil, "y")
  close(ctx.lse, want[2], nil, "lse")
  close(gk.stack(dys, 1), want[3], nil, "dys")
  close(gk.stack(dlses, 1), want[4], { floor = 1 }, "dlses")
  return y, dys
end

support.on_each_device("merge_attention", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, c in ipairs({
      { 2, { 2, 3, 70, 64 } },
      { 1, { 5, 8 } },
      { 3, { 128 } },
      { 4, { 3, 33, 21 } },
      { 2, { 2, 2, 3, 5, 1 } },
      { 2, { 7, 600 } },
      { 40, { 3, 9, 40 } },
    }) do
      local title = "follows its definition on %d of [%s] in %s"
      case(title:format(c[1], table.concat(c[2], ", "), dtype), function()
        verify(parts(c[1], c[2], dtype))
      end)
    end
  end

  for name, view in pairs({
    ["unaligned slices"] = function(y)
      return gemm.sliced(y, 1, 2)
    end,
    ["strided rows"] = gemm.column_major,
    ["expanded parts"] = function(y)
      return y:narrow(2, 1, 1):expand(y:shape())
    end,
  }) do
    case("reads " .. name, function()
      verify(parts(3, { 2, 3, 10, 16 }, "bf16", view))
    end)
  end

  case("returns [B, S, H, D] for such parts", function()
    local y, dys = verify(parts(3, { 2, 3, 10, 16 }, "f16", problems.as_tokens))
    for _, result in ipairs({ y, dys[2] }) do
      result:transpose(2, 3):contiguous():fill_(7) -- a copy would leave the result as it was
      assert.equal(7, result:min():item())
    end
  end)

  case("ignores a part whose LSE is -inf", function()
    local nan, none = 0 / 0, -math.huge
    local ys =
      { gk.tensor({ { 1, 2 }, { nan, 1 } }), gk.tensor({ { nan, math.huge }, { nan, 1 } }) }
    local y, ctx = merge.forward(ys, { gk.tensor({ 5, none }), gk.tensor({ none, none }) })
    local dys, dlses = merge.backward(ctx, { gk.ones({ 2, 2 }), gk.tensor({ 3, 3 }) })
    close(y, { 1, 2, 0, 0 }, 0)
    close(ctx.lse, { 5, none }, 0)
    close(gk.stack(dys, 1), { 1, 1, 0, 0, 0, 0, 0, 0 }, 0)
    close(gk.stack(dlses, 1), { 3, 0, 0, 0 })
  end)

  case("takes LSEs of any size", function()
    local ys = { gk.ones({ 3, 1 }), gk.full({ 3, 1 }, 3) }
    local lses = { gk.tensor({ -3e38, 3e38, -1e9 }), gk.tensor({ -3e38, -3e38, 1e4 }) }
    close(merge(ys, lses), { 2, 1, 3 })
  end)

  case("takes LSEs of 16 bits", function()
    local ys, lses = parts(2, { 9, 16 }, "f32")
    local narrow = lses[2]:to("bf16")
    local want, want_ctx = merge.forward(ys, { lses[1], narrow:to("f32") })
    local y, ctx = merge.forward(ys, { lses[1], narrow })
    local _, want_dlses = merge.backward(want_ctx, y)
    local _, dlses = merge.backward(ctx, y)
    close(y, want, 0)
    assert.equal("bf16", dlses[2]:dtype())
    close(dlses[2], want_dlses[2]:to("bf16"), 0)
  end)

  case("takes no queries, and no columns", function()
    for _, shape in ipairs({ { 0, 4 }, { 3, 0 } }) do
      verify(parts(2, shape, "f32"))
    end
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    case("equals attention over all keys in " .. dtype, function()
      local layout = gk.layout.causal({ rows = 150, cols = 300, offset = 150, block = 64 })
      local c = { dtype = dtype, dim = 64, value_dim = 32, kv_heads = 1, layout = layout }
      c.softcap, c.sinks, c.dlse = 4, "f32", true
      local p = problems.new(c)
      local ys, lses, ctxs = {}, {}, {}
      for i, range in ipairs({ { 1, 70 }, { 71, 130 }, { 201, 100 } }) do
        local function keys(x)
          return x:narrow(3, range[1], range[2])
        end
        local options = { softcap = 4, sinks = i == 2 and p.options.sinks or nil }
        ys[i], ctxs[i] = attention.forward(p.q, keys(p.k), keys(p.v), keys(layout), options)
        lses[i] = ctxs[i].lse
      end
      local y, ctx = merge.forward(ys, lses)
      local dys, dlses = merge.backward(ctx, { p.dy, p.dlse })
      local dq, dks, dvs, dsinks = gk.zeros(p.q:shape()), {}, {}, gk.zeros({ 2 })
      for i, part in ipairs(ctxs) do
        local own =
          { attention.backward_into(part, { dys[i], dlses[i] }, nil, nil, nil, nil, dsinks) }
        dq, dks[i], dvs[i] = dq + own[1]:to("f32"), own[2], own[3]
      end
      local got = { y, dq, gk.cat(dks, 3), gk.cat(dvs, 3), lse = ctx.lse, dsinks = dsinks }
      problems.compare(p, got, reference(p))
    end)
  end

  case("skips gradients, or adds them to buffers", function()
    local ys, lses = parts(3, { 9, 16 }, "f32")
    local y, ctx = merge.forward(ys, lses)
    local want_dys, want_dlses = merge.backward(ctx, y)
    local dy, dlse = gk.ones({ 9, 16 }), gk.ones({ 9 })
    local dys, dlses = merge.backward_into(ctx, y, { false, dy }, { dlse, false })
    assert.same({ 3, 3 }, { next(dys), (next(dlses)) })
    close(dy, want_dys[2] + 1)
    close(dlse, want_dlses[1] + 1)
    close(dlses[3], want_dlses[3], 0)
    dys, dlses = merge.backward_into(ctx, y, nil, false)
    assert.same({}, dlses)
    close(dys[1], want_dys[1], 0)
  end)

  case("can be captured", function()
    local ys, lses = parts(20, { 9, 16 }, "bf16")
    local step = gk.capture(function()
      return merge(ys, lses)
    end)
    for _ = 1, 4 do
      lses[19]:add_(1)
      close(step(), merge(ys, lses), 0)
    end
  end)

  case("names bad arguments", function()
    local y, lse = gk.ones({ 3, 4 }), gk.ones({ 3 })
    support.refuses("ys must be an array of tensors", merge, y, lse)
    support.refuses("ys must hold 1 to", merge, {}, {})
    support.refuses("ys holds 2 tensors, but lses 1", merge, { y, y }, { lse })
    support.refuses("ys must have shape [3, 4], got [3]", merge, { y, lse }, { lse, lse })
    support.refuses("lses must have shape [3], got [3, 4]", merge, { y }, { y })
    support.refuses("f16", merge, { y, y:to("f16") }, { lse, lse })
    support.refuses("i32", merge, { y }, { lse:to("i32") })
    support.refuses("at least 1 axis", merge, { lse[1] }, { lse[1] })
    local _, ctx = merge.forward({ y }, { lse })
    support.refuses("the buffers for ys must be a list", merge.backward_into, ctx, y, y)
  end)
end)
