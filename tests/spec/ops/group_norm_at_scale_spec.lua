-- gk.group_norm where a GPU's threads take several pieces in turn: thousands of tiny groups, and
-- images of 20 to 70 MB.
local gemm = require("support.gemm")
local gk = require("gk")
local reference = require("support.group_norm")
local support = require("support")

local case, close = gemm.case, support.close

local FORMATS, GROUPS = { "nhwc", "nchw" }, 32

-- Declares body(dtype, format) for every pair.
local function in_each_form(title, body)
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    for _, format in ipairs(FORMATS) do
      case(("%s: %s, %s"):format(title, dtype, format), function()
        body(dtype, format)
      end)
    end
  end
end

-- Returns the paths of both passes.
local function check(shape, groups, dtype, format, algo, act)
  local c = { shape = shape, groups = groups, dtype = dtype, format = format, algo = algo }
  c.weight, c.bias, c.act = "f32", "f32", act
  return { reference.check(c) }
end

-- What must hold whichever kernel takes `shape`, which is samples, pixels and channels.
local function check_properties(shape, format)
  local samples, pixels, channels = table.unpack(shape)
  local width = channels // GROUPS

  local function test(title, body)
    case(("%s: %s, %s"):format(title, table.concat(shape, "x"), format), body)
  end
  local function turn(t)
    return format == "nchw" and t:transpose(2, 3) or t
  end
  -- Tensors have the axes of `shape`, and lie in memory as the format says.
  local function inputs(dtype, act)
    local function image()
      return turn(turn(gk.randn(shape, { dtype = dtype })):clone())
    end
    local weight, bias = gk.randn({ channels }), gk.randn({ channels })
    return { x = image(), dy = image(), weight = weight, bias = bias, act = act }
  end
  local function forward(p)
    local options = { act = p.act, format = format, algo = "one_pass" }
    return gk.group_norm.forward(turn(p.x), GROUPS, p.weight, p.bias, options)
  end
  local function both_passes(p)
    local y, ctx = forward(p)
    local dx, dweight, dbias = gk.group_norm.backward(ctx, turn(p.dy))
    return turn(y), turn(dx), dweight, dbias
  end

  -- f16 holds these halves exactly. In f32, their squares would lose the variance.
  test("keeps the variance beside a large mean", function()
    local p = inputs("f16")
    local steps = gk.randint(4, shape, { dtype = "f16" }) / 2
    p.x:copy_(steps + 1000)
    p.weight, p.bias = nil, nil
    local want = reference.compute(steps, p.dy, GROUPS)
    local y, dx = both_passes(p)
    close(y, want.y, nil, "y")
    close(dx, want.dx, nil, "dx")
  end)

  test("keeps a NaN or an infinity inside its group, and its call", function()
    local p = inputs("bf16")
    local clean, x = { both_passes(p) }, p.x
    local y, dx, dweight = clean[1]:clone(), clean[2]:clone(), clean[3]:clone()
    p.x = x:clone()
    for _, spot in ipairs({
      { sample = 1, pixel = 1, group = 2, value = math.huge },
      { sample = samples // 2 + 1, pixel = pixels // 2 + 1, group = 7, value = -math.huge },
      { sample = samples, pixel = pixels, group = GROUPS, value = 0 / 0 },
    }) do
      local first = (spot.group - 1) * width + 1
      p.x[spot.sample][spot.pixel][first] = spot.value
      for _, t in ipairs({ y[spot.sample], dx[spot.sample], dweight }) do
        t:narrow(-1, first, width):fill_(0 / 0)
      end
    end
    local got = { both_passes(p) }
    for i, want in ipairs({ y, dx, dweight }) do
      close(got[i], want, 0, "result " .. i)
    end
    p.x = x
    for i, again in ipairs({ both_passes(p) }) do
      close(again, clean[i], 0, "later result " .. i)
    end
  end)

  test("repeats its bits", function()
    local p = inputs("bf16", "silu")
    gemm.repeats_exactly(6, function()
      return { both_passes(p) }
    end)
  end)

  test("replays with new values, between other calls", function()
    local p = inputs("bf16", "silu")
    local step = gk.capture(function()
      return both_passes(p)
    end)
    for time = 1, 4 do
      gk.scope(function()
        p.x:copy_(gk.randn(shape) * time + time)
        local got = { step() }
        for i, want in ipairs({ both_passes(p) }) do
          close(got[i], want, 0, ("result %d of replay %d"):format(i, time))
        end
      end)
    end
  end)

  test("computes any choice of gradients, and adds to buffers", function()
    local p = inputs("bf16", "silu")
    local _, ctx = forward(p)
    local all = { gk.group_norm.backward(ctx, turn(p.dy)) }
    for choice = 1, 6 do
      gk.scope(function()
        local requests = { false, false, false }
        for i = 1, 3 do
          if choice >> (i - 1) & 1 == 1 then
            requests[i] = nil
          end
        end
        local got = { gk.group_norm.backward_into(ctx, turn(p.dy), table.unpack(requests, 1, 3)) }
        for i = 1, 3 do
          if requests[i] == false then
            assert.is_nil(got[i])
          else
            close(got[i], all[i], nil, ("gradient %d of choice %d"):format(i, choice))
          end
        end
      end)
    end
    local dweight, dbias = all[2]:clone(), all[3]:clone()
    gk.group_norm.backward_into(ctx, turn(p.dy), false, dweight, dbias)
    close(dweight, all[2] * 2)
    close(dbias, all[3] * 2)
  end)

  test("takes an image that is not aligned", function()
    local p = inputs("f16")
    local want = { both_passes(p) }
    p.x = turn(gemm.shifted(turn(p.x), 1))
    for i, got in ipairs({ both_passes(p) }) do
      close(got, want[i], support.TOLERANCE.f16, "result " .. i)
    end
  end)
end

support.on_gpu("gk.group_norm on many tiny groups", function()
  local ONE_PASS = { "one_pass", "one_pass" }

  -- Pixels and a group's channels. Vectors need a multiple of 4 or 8 along the contiguous axis.
  -- stylua: ignore
  for i, size in ipairs({
    { 16, 1 }, { 7, 1 }, { 3, 3 }, { 16, 3 }, { 2, 4 }, { 13, 4 },
    { 1, 16 }, { 7, 16 }, { 8, 16 }, { 3, 24 }, { 16, 24 },
  }) do
    local pixels, width = table.unpack(size)
    in_each_form(("%d pixels of %d channels"):format(pixels, width), function(dtype, format)
      local groups, act = i % 2 == 0 and 5 or 8, i % 3 > 0 and "silu" or nil
      local shape = { 601, pixels, groups * width }
      assert.same(ONE_PASS, check(shape, groups, dtype, format, "auto", act))
    end)
  end

  for _, size in ipairs({ { 1, 16 }, { 3, 3 }, { 12, 1 }, { 8, 4 } }) do
    local shape = { 9001, size[1], GROUPS * size[2] }
    in_each_form("several samples a thread, " .. table.concat(shape, "x"), function(dtype, format)
      assert.same(ONE_PASS, check(shape, GROUPS, dtype, format, "auto", "silu"))
    end)
  end

  case("gives groups of one value exactly the bias, and no gradient", function()
    local x, weight, bias = gk.randn({ 9001, 37 }), gk.randn({ 37 }), gk.randn({ 37 })
    local y, ctx = gk.group_norm.forward(x, 37, weight, bias)
    close(y, bias:expand(x:shape()), 0)
    local dx, dweight = gk.group_norm.backward(ctx, gk.randn(x:shape()))
    assert.same({ 0, 0 }, { dx:abs():max():item(), dweight:abs():max():item() })
  end)

  check_properties({ 9001, 2, 512 }, "nhwc")
  check_properties({ 5001, 7, 96 }, "nhwc")
  check_properties({ 5001, 8, 128 }, "nchw")
end)

support.on_gpu("gk.group_norm on large images", function()
  teardown(gk.trim_memory)

  for i, image in ipairs({
    { pixels = 61 * 67, width = 4, megabytes = 20 },
    { pixels = 61 * 67, width = 10, megabytes = 30 },
    { pixels = 61 * 67, width = 30, megabytes = 60 },
    { pixels = 64 * 64, width = 10, megabytes = 40 },
    { pixels = 25 * 40, width = 30, megabytes = 25 },
    { pixels = 136 * 131, width = 4, megabytes = 60 },
    { pixels = 251 * 509, width = 4, megabytes = 30 },
  }) do
    local title = ("%d pixels of %d channels"):format(image.pixels, image.width)
    in_each_form(title, function(dtype, format)
      local channels = GROUPS * image.width
      local sample_bytes = image.pixels * channels * (dtype == "f32" and 4 or 2)
      local shape = { math.ceil(image.megabytes * 1e6 / sample_bytes), image.pixels, channels }
      check(shape, GROUPS, dtype, format, "one_pass", i % 3 > 0 and "silu" or nil)
      if dtype == "bf16" then
        check(shape, GROUPS, dtype, format, "auto", "silu")
      end
    end)
  end

  check_properties({ 11, 61 * 67, 320 }, "nhwc")
  check_properties({ 7, 136 * 131, 128 }, "nchw")
end)
