-- A gradient that backward_into adds to an f32 buffer is never rounded to 16 bits.
local cases = require("support.cases")
local gk = require("gk")
local support = require("support")

local close, TOLERANCE = support.close, support.TOLERANCE

-- Their backward pass reads 16-bit values that the op has computed, such as a softmax's result, so
-- it cannot match f32 to the last bits. Nor can that of an op with a fused activation.
local READS_ROUNDED = "softmax log_softmax sparse.softmax attention selected_attention experts moe"

local function reads_rounded(case, arguments)
  local options = arguments[arguments.n]
  return (" " .. READS_ROUNDED .. " "):find(" " .. case.name .. " ", 1, true)
    or not gk.type(options) and type(options) == "table" and options.act
end

local function map(value, fn)
  if gk.type(value) then
    return fn(cases.tensors(value)[1], value)
  end
  local copy = {}
  for i, item in pairs(value) do
    copy[i] = map(item, fn)
  end
  return copy
end

-- Both passes, with a dy that `dtype` holds exactly. With `widen`, the same values run in f32.
local function passes(case, dtype, widen)
  gk.seed(1)
  local arguments = table.pack(cases.arguments(case, { dtype = dtype, widen = widen }))
  local y, ctx = case.op.forward(table.unpack(arguments, 1, arguments.n))
  local dy = map(y, function(t, value)
    local noise = gk.randn(t:shape(), { dtype = dtype }):to(t:dtype())
    return gk.type(value) == "sparse" and gk.sparse.new(noise, value:layout()) or noise
  end)
  return { ctx = ctx, dy = dy, gradients = { case.op.backward(ctx, dy) }, arguments = arguments }
end

local function is_held_by(dtype, t)
  return gk.allclose(t:to(dtype), t, { rtol = 0, atol = 0 })
end

-- Gives a buffer to the gradient at position `chosen`, and asks for the others back.
local function check_buffer(case, dtype, half, wide, chosen)
  local requests = {}
  requests[chosen] = map(half.gradients[chosen], function(t)
    return gk.zeros(t:shape())
  end)
  local returned = { case.op.backward_into(half.ctx, half.dy, table.unpack(requests, 1, chosen)) }
  local slack = case.slack or {}
  local function check(got, want, bound, name)
    local floor = slack.cancels and want:abs():max():item() or nil
    local element, l2 = bound * (slack.element or 1), bound * (slack.l2 or 1)
    close(got, want, { element = element, l2 = l2, floor = floor }, name)
  end
  local bound = TOLERANCE[reads_rounded(case, half.arguments) and dtype or "f32"]
  for i in pairs(half.gradients) do
    local name, results = "gradient " .. i, cases.tensors(requests[i] or returned[i])
    for j, want in ipairs(cases.tensors(wide.gradients[i])) do
      if i == chosen then
        check(results[j], want, bound, name)
        assert(is_held_by(dtype, want) or not is_held_by(dtype, results[j]), name .. " was rounded")
      else
        assert.equal(cases.tensors(half.gradients[i])[j]:dtype(), results[j]:dtype())
        check(results[j], want, TOLERANCE[dtype], name)
      end
    end
  end
end

support.on_each_device("an f32 gradient buffer", function()
  for _, case in ipairs(cases.all) do
    for _, dtype in ipairs(case.dtypes) do
      if dtype ~= "f32" and cases.has_backward(case, dtype) and not case.large then
        it(("of %s in %s gets what f32 computes"):format(case.title, dtype), function()
          gk.scope(function()
            local half, wide = passes(case, dtype), passes(case, dtype, true)
            for chosen in pairs(half.gradients) do
              check_buffer(case, dtype, half, wide, chosen)
            end
          end)
        end)
      end
    end
  end

  local F16 = { dtype = "f16" }
  local function ones(...)
    return gk.ones({ ... }, F16)
  end

  -- Asserts that every element of the gradient at `position` becomes `want`.
  local function reaches(want, position, buffer, dy, op, ...)
    local y, ctx = op.forward(...)
    local requests = { false, false, false }
    requests[position] = buffer
    if gk.type(y) == "sparse" then
      dy = gk.sparse.new(gk.full(y:blocks():shape(), dy, F16), y:layout())
    elseif not gk.type(dy) then
      dy = gk.full(y:shape(), dy, F16)
    end
    op.backward_into(ctx, dy, table.unpack(requests, 1, position))
    close(buffer, gk.full(buffer:shape(), want))
  end

  it("takes sums and products past the range of f16", function()
    local large, zeros = gk.full({ 3 }, 1000, F16), gk.zeros({ 1, 100 }, { dtype = "i64" })
    reaches(1e5, 2, gk.zeros({ 1 }), 1, gk.mul, ones(100000, 1), ones(1))
    reaches(1e5, 2, gk.zeros({ 2 }), 1000, gk.add, ones(100, 2), ones(2))
    reaches(1e6, 1, gk.zeros({ 3 }), 1000, gk.mul, ones(3), large)
    reaches(2e6, 1, gk.zeros({ 3 }), 1000, gk.pow, large, 2)
    reaches(1e5, 1, gk.zeros({ 1, 1 }), 1000, gk.gather, ones(1, 1), 2, zeros)
    local groups = gk.groups(zeros, 1)
    reaches(1e5, 1, gk.zeros({ 1, 2 }), 1000, gk.dispatch, ones(1, 2), groups)
    reaches(1e5, 1, gk.zeros({ 2, 3 }), 1000, gk.gmm, ones(2, 3), ones(1, 3, 100), { 2 })
    local stack = gk.layout.full({ rows = 16, cols = 16, block = 16, batch = 100 })
    reaches(1e5, 1, gk.zeros({ 16, 16 }), 1000, gk.sparse.from_dense, ones(16, 16), stack)
  end)

  it("keeps a gradient that is too small for f16", function()
    reaches(2 ^ -14 / 5000, 1, gk.zeros({ 5000 }), 2 ^ -14, gk.mean, ones(5000))
  end)

  it("takes an f32 dy unrounded, as loss scaling needs", function()
    reaches(1e5 / 4, 1, gk.zeros({ 4 }), gk.tensor(1e5), gk.mean, ones(4))
    reaches(2e5, 1, gk.zeros({ 4 }), gk.full({ 4 }, 1e5), gk.mul, ones(4), 2)
    reaches(1e5, 1, gk.zeros({ 4 }), gk.full({ 4 }, 1e5), gk.cast, gk.ones({ 4 }), "f16")
  end)

  it("may be strided, or serve two gradients", function()
    local strided = gk.zeros({ 3, 2 }):transpose(1, 2)
    reaches(1e5, 2, strided, 1000, gk.matmul, ones(100, 2), ones(2, 3))
    local w, shared = gk.full({ 2, 2 }, 100, F16), gk.zeros({ 2, 2 })
    local _, ctx = gk.matmul.forward(w, w)
    gk.matmul.backward_into(ctx, gk.full({ 2, 2 }, 1000, F16), shared, shared)
    close(shared, gk.full({ 2, 2 }, 4e5))
  end)

  it("gets a sparse product's gradients from the 16-bit kernels, at every block size", function()
    for _, block in ipairs({ 16, 32, 64, 128 }) do
      local layout = gk.layout.causal({ rows = 392, block = block })
      local a = gk.sparse.from_dense(support.noise({ 392, 392 }, "f16"), layout)
      local b = support.noise({ 2, 392, 392 }, "f16")
      for _, pair in ipairs({ { a, b }, { b, a } }) do
        local options = { trans_a = block % 64 == 0, trans_b = block == 32 or block == 128 }
        local y, ctx = gk.sparse.matmul.forward(pair[1], pair[2], options)
        local path, dy = gk.info().last_path, support.noise(y:shape(), "f16")
        local _, wide = gk.sparse.matmul.forward(pair[1]:to("f32"), pair[2]:to("f32"), options)
        local want = cases.tensors({ gk.sparse.matmul.backward(wide, dy) })
        local got = { gk.zeros(want[1]:shape()), gk.zeros(want[2]:shape()) }
        gk.sparse.matmul.backward_into(ctx, dy, got[1], got[2])
        assert.equal(path, gk.info().last_path)
        close(got[1], want[1])
        close(got[2], want[2])
      end
    end
  end)
end)
