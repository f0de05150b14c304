-- Slips in a call that must not pass in silence, or with a puzzling message.
local gk = require("gk")
local refuses = require("support").refuses

describe("a list with a stray key", function()
  local m = gk.ones({ 2, 2 })

  it("is no shape", function()
    local message = 'shape must be an array without gaps, but has the key "dtype"'
    refuses(message, gk.zeros, { 2, dtype = "bf16" })
    refuses(message, gk.randn, { 2, dtype = "bf16" })
    refuses("shape", m.reshape, m, { 4, [3] = 1 })
  end)

  it("is no problem of group_gemm", function()
    local message = "problem 2 must be {a, b} or {a, b, bias}, but has the key "
    refuses(message .. '"bias"', gk.group_gemm, { { m, m }, { m, m, bias = m[1] } })
    refuses(message .. "4", gk.group_gemm, { { m, m }, { m, m, m[1], m[1] } })
  end)

  it("is no list of problems, sizes or parts", function()
    refuses('has the key "act"', gk.group_gemm, { { m, m }, act = "relu" })
    refuses('has the key "trans_b"', gk.gmm, m, gk.ones({ 1, 2, 2 }), { 2, trans_b = true })
    refuses('has the key "axis"', gk.cat, { m, m, axis = 2 }, 1)
  end)
end)

describe("a list with gaps", function()
  -- Lua takes this table's length for 2^61, and 8 bytes for each entry come to 0.
  local function with_gaps(item)
    local entries = {}
    for power = 61, 0, -1 do
      entries[#entries + 1] = ("[%d] = ..."):format(2 ^ power)
    end
    return assert(load("return {" .. table.concat(entries, ", ") .. "}"))(item)
  end

  it("is refused before its length is believed", function()
    local m, layout = gk.ones({ 2, 2 }), gk.layout.full({ rows = 1, block = 1 })
    local gap = " must be an array without gaps, but has no entry 3"
    refuses("sizes" .. gap, gk.gmm, m, gk.ones({ 1, 2, 2 }), with_gaps(1))
    refuses("parts" .. gap, gk.cat, with_gaps(m), 1)
    refuses("layouts" .. gap, gk.layout.stack, with_gaps(layout))
    refuses("stages" .. gap, gk.nn.Sequential, with_gaps(gk.exp))
    for _, pattern in ipairs({ gk.layout.documents, gk.layout.valid_lengths }) do
      refuses("lengths" .. gap, pattern, { lengths = with_gaps(1), rows = 4, block = 1 })
    end
  end)
end)

describe("a tensor with many rows and no elements", function()
  it("has a softmax, and a gradient", function()
    local x = gk.zeros({ 2 ^ 50, 0 })
    for _, op in ipairs({ gk.softmax, gk.log_softmax }) do
      local y, ctx = op.forward(x)
      assert.same(x:shape(), op.backward(ctx, y):shape())
    end
  end)
end)

describe("a control character in an argument", function()
  it("is shown as a question mark, by the core, the bindings and the Lua modules", function()
    refuses('"?[2J?"', gk.set_device, "\27[2J\n")
    refuses('"?[2J?"', gk.zeros, { 1 }, { dtype = "\27[2J\127" })
    refuses('"?[2J"', gk.nn.GroupNorm, 2, 4, { act = "\27[2J" })
  end)
end)

describe("a layer that is called with a dot", function()
  it("asks for a colon", function()
    local layer, x = gk.nn.Linear(2, 2), gk.ones({ 1, 2 })
    local y, ctx = layer:forward(x)
    local advice = ": self must be a module (call its methods with a colon)"
    refuses("forward" .. advice, layer.forward, x)
    refuses("backward" .. advice, layer.backward, ctx, y)
    refuses("grad" .. advice, layer.grad, "weight")
    refuses("cache" .. advice, gk.nn.Attention(2, 1).cache, 1, 8)
  end)
end)

describe("an argument past the last", function()
  local x = gk.tensor({ { 1, -2 }, { -3, 4 } })
  local s = gk.sparse.from_dense(x, gk.layout.full({ rows = 2, block = 2 }))
  local norm = gk.nn.RMSNorm(2)

  it("is refused where another library would take it", function()
    for _, case in ipairs({
      { "logsumexp", "a table", x.logsumexp, x, 1, { keepdim = true } },
      { "softmax", "a table", x.softmax, x, 1, { scale = 2 } },
      { "swiglu", "1", gk.swiglu, x, {}, 1 },
      { "add", "a tensor", gk.add, x, x, x },
      { "exp", "a tensor", gk.exp, x, x },
      { "gelu", '"tanh"', gk.gelu, x, "tanh" },
      { "topk", "false", x.topk, x, 1, 2, false },
      { "sum", "2", x.sum, x, 1, {}, 2 },
      { "shape", "1", x.shape, x, 1 },
      { "to", '"bf16"', x.to, x, { device = "cpu" }, "bf16" },
      { "sparse.gather", "3", s.gather, s, { row = s:to("i32") }, 3 },
      { "layout.of_indices", "a table", gk.layout.of_indices, { row = s:to("i32") }, {}, {} },
      { "RMSNorm", "a tensor", norm, x, x },
      { "SGD", "0.9", gk.optim.SGD, norm:parameters(), {}, 0.9 },
    }) do
      local message = ("%s: too many arguments, got %s after the last"):format(case[1], case[2])
      refuses(message, table.unpack(case, 3))
    end
  end)

  it("is refused before anything is written", function()
    refuses("too many arguments", x.fill_, x, 0, 1)
    assert.same({ { 1, -2 }, { -3, 4 } }, x:totable())
  end)

  it("may be nil, or the ctx of a nested forward", function()
    local own = gk.op({
      forward = function(t)
        return -t, t
      end,
      backward = print,
    })
    local stages = gk.nn.Sequential(gk.neg)
    local want = { { 0, 2 }, { 3, 0 } }
    assert.same(want, gk.relu(-x, nil):totable())
    assert.same(want, gk.relu(gk.neg.forward(x)):totable())
    assert.same(want, gk.relu(own.forward(x)):totable())
    assert.same(want, gk.maximum(0, stages:forward(x)):totable())
    assert.same(norm(-x):totable(), norm(gk.neg.forward(x)):totable())
    assert.same(norm(-x):totable(), norm(stages:forward(x)):totable())
    own.forward(x)
    refuses("too many arguments", gk.add, x, x, x)
  end)

  it("may be any value that a forward written in Lua gives as its ctx", function()
    local Own = gk.nn.Module:extend("Own")
    function Own.forward(_, y, ctx)
      return y, ctx
    end
    local layer = Own()
    local op = gk.op({
      forward = function(...)
        return ...
      end,
      backward = print,
    })
    for _, ctx in ipairs({ "tanh", 0.1, false, x, { x }, print }) do
      assert.same(gk.gelu(x):totable(), gk.gelu(op.forward(x, ctx)):totable())
      assert.same(norm(x):totable(), norm(layer:forward(x, ctx)):totable())
      assert.same((x * 2):totable(), gk.mul(x, layer:forward(2, ctx)):totable())
      gk.optim.SGD(norm:parameters()):set_lr(op.forward(0.5, ctx))
      refuses("silu: too many arguments", gk.silu, x, ctx)
      refuses("gelu: ", gk.gelu, x, ctx)
      refuses("RMSNorm: too many arguments", norm, x, ctx)
    end
  end)

  it("is only offered to the stages of a Sequential, and to a user's own layer", function()
    local Own = gk.nn.Module:extend("Own")
    function Own.forward(_, t)
      return t
    end
    assert.same(norm(x):totable(), gk.nn.Sequential(norm, Own())(x, { 2 }):totable())
    assert.equal(x, Own()(x, 1))

    local Heir, Scaled = gk.nn.RMSNorm:extend("Heir"), gk.nn.RMSNorm:extend("Scaled")
    function Scaled.forward(_, t, factor)
      return t * factor
    end
    assert.same((norm(x) * 3):totable(), gk.nn.Sequential(Heir(2), Scaled(2))(x, 3):totable())
  end)

  it("is offered to a forward that replaces a built-in layer's", function()
    local class, built_in = gk.nn.RMSNorm, gk.nn.RMSNorm.forward
    finally(function()
      rawset(class, "forward", built_in)
    end)
    class.forward = nil
    function class.forward(_, t, factor)
      return t * factor
    end
    assert.same((x * 3):totable(), norm(x, 3):totable())
  end)
end)
