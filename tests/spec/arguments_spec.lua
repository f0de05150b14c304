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
