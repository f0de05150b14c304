-- gk.group_norm and gk.nn.GroupNorm.
local gk = require("gk")
local reference = require("support.group_norm")
local support = require("support")
local close, noise, refuses = support.close, support.noise, support.refuses

local ALGOS, FORMATS = { "one_pass", "two_pass" }, { "nhwc", "nchw" }
local RAMP = { -1.341635, -0.447212, 0.447212, 1.341635 }

local function pick(list)
  return list[math.random(#list)]
end

local function assert_same_bits(a, b)
  assert.equal(a:numel(), a:eq(b):to("i32"):sum():item())
end

-- Calls body(image, options) for every kernel. image(values) has them, in turn, in every group.
local function on_each_path(body)
  for _, algo in ipairs(ALGOS) do
    for _, format in ipairs(FORMATS) do
      for _, channels in ipairs({ 1, 8 }) do
        body(function(values)
          local x = gk.tensor(values):reshape({ 1, -1, 1 }) * gk.ones({ channels })
          return format == "nchw" and x:transpose(2, 3) or x
        end, { algo = algo, format = format }, channels)
      end
    end
  end
end

support.on_each_device("gk.group_norm", function(device)
  before_each(function()
    math.randomseed(5)
    gk.seed(5)
  end)

  it("keeps the variance beside a large mean", function()
    on_each_path(function(image, options, groups)
      local x = image({ 10000, 10001, 10002, 10003 })
      close(gk.group_norm(x, groups, nil, nil, options), image(RAMP))
    end)
  end)

  it("keeps it, and a constant group's bias, where warps or blocks share a group", function()
    for _, pixels in ipairs({ 132, 4096, 16384 }) do
      local steps = (gk.arange(pixels) & 3):reshape({ 1, -1, 1 }) * gk.ones({ 8 })
      local want, bias = (steps - 1.5) * (RAMP[3] * 2), gk.full({ 8 }, 0.3)
      for _, algo in ipairs(ALGOS) do
        for _, format in ipairs(FORMATS) do
          local function norm(x, shift)
            local axis, options = format == "nchw" and 2 or 3, { algo = algo, format = format }
            return gk.group_norm(x:transpose(axis, 3), 2, nil, shift, options):transpose(axis, 3)
          end
          close(norm(steps + 10000), want, 2e-5 / RAMP[4])
          assert_same_bits(norm(gk.full(steps:shape(), 1234.567), bias), bias)
        end
      end
    end
  end)

  it("keeps the variance when the first pixel is far from the rest", function()
    for _, pixels in ipairs({ 1000, 4096, 8192 }) do
      local x = gk.full({ 1, pixels, 8 }, 0.1)
      x:narrow(2, 1, 1):fill_(1234.567)
      for _, algo in ipairs(ALGOS) do
        local first = gk.group_norm(x, 2, nil, nil, { algo = algo })[1][1][1]
        close(first, { math.sqrt(pixels - 1) }, 1e-4)
      end
    end
  end)

  it("gives a constant group exactly the bias, and its true gradient", function()
    on_each_path(function(image, options, groups)
      local bias = gk.full({ groups }, 0.3)
      local y, ctx = gk.group_norm.forward(image({ 5, 5, 5, 5 }), groups, nil, bias, options)
      close(y, image({ 0.3, 0.3, 0.3, 0.3 }), 0)
      local dx = gk.group_norm.backward(ctx, image({ 1, 0, 0, 0 }))
      close(dx, image({ 237.171, -79.057, -79.057, -79.057 }))
      options.eps = 0
      local x = gk.full({ 3, 40, 40 }, 1234.567)
      bias = noise({ 40 })
      local want = options.format == "nchw" and bias:reshape({ 40, 1 }) or bias
      assert_same_bits(gk.group_norm(x, 4, noise({ 40 }), bias, options), want)
    end)
  end)

  it("gives groups of one value exactly the bias, and no gradient", function()
    on_each_path(function(_, options, samples)
      local x = gk.tensor({ 3, -7 }) * gk.ones({ samples, 1 })
      local weight, bias = gk.tensor({ 0.7, 1.3 }), gk.tensor({ 0.1, -2 })
      local y, ctx = gk.group_norm.forward(x, 2, weight, bias, options)
      assert_same_bits(y, bias)
      local dx, dweight, dbias = gk.group_norm.backward(ctx, gk.full(x:shape(), 0.3))
      assert.same({ 0, 0 }, { dx:abs():max():item(), dweight:abs():max():item() })
      close(dbias, { 0.3 * samples, 0.3 * samples })
    end)
  end)

  it("takes a bias without a weight, and a weight without a bias", function()
    on_each_path(function(image, options, groups)
      local x, ones = image({ 1, 2, 3, 4 }), gk.ones({ groups })
      local y, ctx = gk.group_norm.forward(x, groups, nil, ones, options)
      close(y, image(RAMP) + 1)
      local _, dweight, dbias = gk.group_norm.backward(ctx, x)
      assert.is_nil(dweight)
      close(dbias, ones * 10)
      y, ctx = gk.group_norm.forward(x, groups, ones * 2, nil, options)
      close(y, image(RAMP) * 2)
      _, dweight, dbias = gk.group_norm.backward(ctx, x)
      assert.is_nil(dbias)
      close(dweight, ones * 4.472118)
    end)
  end)

  local function check_alternating(shape, algo)
    gk.scope(function()
      local signs = ((gk.arange(shape[#shape]) & 1) * 2 - 1):to("f16")
      local x = gk.zeros(shape, { dtype = "f16" }):copy_(signs)
      local y, ctx = gk.group_norm.forward(x, 32, nil, signs, { algo = algo })
      local last = y:reshape({ -1, shape[#shape] })[-1]
      close(last, signs:to("f32") * 1.999995)
      y:mul_(signs)
      assert.same({ 2, 2 }, { y:min():item(), y:max():item() })
      y:fill_(0)
      last:fill_(1)
      close(select(3, gk.group_norm.backward_into(ctx, y, false)), signs:abs(), 0)
    end)
  end

  it("takes a batch of 65,536", function()
    for _, algo in ipairs(ALGOS) do
      check_alternating({ 65536, 1, 64 }, algo)
    end
  end)

  it("takes offsets past 32 bits" .. (device == "cpu" and " #slow" or ""), function()
    check_alternating({ 1, 16128, 1200, 128 }, "auto")
    if device == "cuda" then
      check_alternating({ 16400, 1024, 128 }, "one_pass")
    end
    gk.trim_memory()
  end)

  it("takes all nine pairs of input and weight type", function()
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      for _, other in ipairs(support.FLOAT_TYPES) do
        for _, algo in ipairs(ALGOS) do
          local case = { shape = { 2, 9, 40 }, groups = 4, dtype = dtype, algo = algo }
          case.weight, case.bias, case.act = other, other, "silu"
          reference.check(case)
        end
      end
    end
  end)

  it("agrees with its definition on random shapes", function()
    for _ = 1, 80 do
      local groups = pick({ 1, 2, 3, 4, 8, 32 })
      local width = pick({ 1, 2, 3, 4, 5, 6, 8, 10, 17, 30 })
      reference.check({
        shape = { math.random(3), pick({ 7, 8, 24, 33, 64, 200 }), groups * width },
        groups = groups,
        dtype = pick(support.FLOAT_TYPES),
        weight = pick({ "f32", "f16", "bf16", false }) or nil,
        bias = pick({ "f32", "f16", "bf16", false }) or nil,
        act = pick({ "silu", false }) or nil,
        format = pick(FORMATS),
        algo = pick({ "auto", "one_pass", "two_pass" }),
      })
    end
  end)

  it("takes wide groups, long images and many samples", function()
    for _, size in ipairs({
      { 2, 8, 1100, 1 },
      { 2, 1, 2048, 2 },
      { 1, 70001, 1, 1 },
      { 2, 3001, 24, 4 },
      { 1, 5000, 16, 2 },
      { 600, 4, 8, 2 },
    }) do
      for i, format in ipairs(FORMATS) do
        for _, algo in ipairs(ALGOS) do
          local case = { shape = { table.unpack(size, 1, 3) }, groups = size[4], algo = algo }
          case.dtype, case.format = i == 1 and "f32" or "f16", format
          case.weight, case.bias, case.act = "f32", "f32", "silu"
          reference.check(case)
        end
      end
    end
  end)

  it("has the gradients of finite differences, with any number of spatial axes", function()
    for _, shape in ipairs({ { 3, 6 }, { 2, 6, 6 }, { 1, 6, 2, 1, 6 } }) do
      for _, format in ipairs(FORMATS) do
        local options = { act = "silu", format = format, eps = 0.1 }
        assert.is_true(
          gk.gradcheck(gk.group_norm, noise(shape), 2, noise({ 6 }), noise({ 6 }), options)
        )
      end
    end
  end)

  it("takes views at any address and with any strides", function()
    for _, algo in ipairs(ALGOS) do
      local x = noise({ 161 }, "f16"):narrow(1, 2, 160):reshape({ 2, 5, 16 })
      local weight, bias = noise({ 16, 2 }):transpose(1, 2)[2], noise({ 17 }):narrow(1, 2, 16)
      local dy = noise({ 16, 5, 2 }, "f16"):permute({ 3, 2, 1 })
      local y, ctx = gk.group_norm.forward(x, 4, weight, bias, { act = "SiLU", algo = algo })
      local want = reference.compute(x, dy, 4, weight, bias, "silu")
      close(y, want.y)
      close(gk.group_norm.backward(ctx, dy), want.dx)
    end
  end)

  it("keeps a NaN, an infinity or a variance past f32 inside its group", function()
    for _, algo in ipairs(ALGOS) do
      for _, poison in ipairs({ 0 / 0, math.huge, 1e25 }) do
        for _, width in ipairs({ 6, 8 }) do
          local x, dy = noise({ 2, 6, 4 * width }), noise({ 2, 6, 4 * width })
          local want = reference.compute(x, dy, 4)
          x[1][1][width + 1] = poison
          want.y[1]:narrow(2, width + 1, width):fill_(0 / 0)
          want.dx[1]:narrow(2, width + 1, width):fill_(0 / 0)
          local y, ctx = gk.group_norm.forward(x, 4, nil, nil, { algo = algo })
          close(y, want.y)
          close(gk.group_norm.backward(ctx, dy), want.dx)
        end
      end
    end
  end)

  it("takes empty tensors", function()
    for _, shape in ipairs({ { 0, 3, 4 }, { 2, 0, 4 }, { 2, 3, 0 } }) do
      local ones = gk.ones({ shape[3] })
      local y, ctx = gk.group_norm.forward(gk.zeros(shape), 2, ones, ones)
      local kept = ones:clone()
      local dx, dweight = gk.group_norm.backward_into(ctx, y, nil, nil, kept)
      assert.same({ shape, shape }, { y:shape(), dx:shape() })
      close(dweight, ones * 0, 0)
      close(kept, ones, 0)
    end
  end)

  it("repeats its bits, adds to buffers, and skips gradients", function()
    local x, dy = gk.randn({ 3, 400, 40 }), gk.randn({ 3, 400, 40 })
    local weight, bias = noise({ 40 }, "bf16"), noise({ 40 })
    for _, algo in ipairs(ALGOS) do
      local options = { act = "swish", algo = algo }
      local y, ctx = gk.group_norm.forward(x, 4, weight, bias, options)
      local dx, dweight, dbias = gk.group_norm.backward(ctx, dy)
      for _ = 1, 3 do
        assert_same_bits(gk.group_norm(x, 4, weight, bias, options), y)
        assert_same_bits(gk.group_norm.backward_into(ctx, dy, nil, false, false), dx)
        local sum = gk.ones({ 40 })
        assert_same_bits(select(3, gk.group_norm.backward_into(ctx, dy, false, sum)), dbias)
        close(dweight, sum - 1)
      end
    end
  end)

  it("saves two floats for each group", function()
    local x = gk.randn({ 2, 1024, 64 })
    local before = support.live_bytes()
    local y, ctx = gk.group_norm.forward(x, 32, nil, nil, { act = "silu" })
    y:free()
    assert.is_true(support.live_bytes() - before <= 1024)
    x:fill_(0)
    refuses("x", gk.group_norm.backward, ctx, x)
  end)

  it("runs in a captured step", function()
    for _, algo in ipairs(ALGOS) do
      local x, weight = gk.zeros({ 2, 2048, 16 }), noise({ 16 })
      local step = gk.capture(function()
        local y, ctx = gk.group_norm.forward(x, 2, weight, nil, { act = "silu", algo = algo })
        return y, select(2, gk.group_norm.backward(ctx, x))
      end)
      for _ = 1, 4 do
        x:copy_(gk.randn(x:shape()))
        local y, dweight = step()
        local want = reference.compute(x, x, 2, weight, nil, "silu")
        close(y[2][-1], want.y[2][-1])
        close(dweight, want.dweight)
      end
    end
  end)

  it("names the argument that is wrong", function()
    local x, norm = gk.zeros({ 2, 3, 6 }), gk.group_norm
    refuses("n_groups must be at least 1, got 0", norm, x, 0)
    refuses("divide the 6 channels of x ([2, 3, 6] as [N, ..., C]), got 4", norm, x, 4)
    refuses("divide the 3 channels", norm, x, 2, nil, nil, { format = "nchw" })
    refuses("n_groups must be an integer, got 2.5", norm, x, 2.5)
    refuses("x must have shape [N, ..., C], got [6]", norm, x[1][1], 2)
    refuses("i32", norm, x:to("i32"), 2)
    refuses("weight must have shape [6], got [3]", norm, x, 2, gk.ones({ 3 }))
    refuses("bias must have shape [6], got [1, 6]", norm, x, 2, nil, gk.ones({ 1, 6 }))
    for text, options in pairs({
      ['act must be "silu", "swish" or "", got "relu"'] = { act = "relu" },
      ['got "silus"'] = { act = "silus" },
      ['got "hwc"'] = { format = "hwc" },
      ['got "fast"'] = { algo = "fast" },
      ["eps must be finite and not negative, got -1"] = { eps = -1 },
      ["eps, act, format, algo"] = { passes = 2 },
    }) do
      refuses(text, norm, x, 2, nil, nil, options)
    end
  end)
end)

support.on_gpu("gk.group_norm's algorithms", function()
  before_each(function()
    gk.seed(5)
  end)

  local function paths(shape, groups, algo, dtype, format)
    local case = { shape = shape, groups = groups, algo = algo, dtype = dtype, format = format }
    case.weight, case.bias, case.act = "f32", "f32", "silu"
    return { reference.check(case) }
  end

  -- stylua: ignore
  for i, channels in ipairs({
    128, 256, 320, 448, 512, 640, 768, 896, 960, 1024, 1280, 1344,
    1536, 1792, 1920, 2048, 2240, 2560, 2688, 3072, 3136, 3584, 4096,
  }) do
    it(("both serve %d channels"):format(channels), function()
      for _, groups in ipairs({ 16, 32 }) do
        for _, algo in ipairs(ALGOS) do
          for j, dtype in ipairs(support.FLOAT_TYPES) do
            local shape = { j, 9 + (i + 7 * j) % 12, channels }
            assert.same({ algo, algo }, paths(shape, groups, algo, dtype))
          end
        end
      end
    end)
  end

  it("both serve the images of a diffusion model, in every size of cluster", function()
    for _, shape in ipairs({
      { 2, 4096, 320 },
      { 2, 256, 1280 },
      { 5, 4090, 320 },
      { 9, 1024, 640 },
      { 16, 256, 2560 },
      { 3, 1000, 960 },
      { 2, 16384, 512 },
    }) do
      for _, format in ipairs(FORMATS) do
        local taken = paths(shape, 32, "one_pass", "bf16", format)
        if gk.info().path == "hopper" then
          assert.same({ "one_pass", "one_pass" }, taken)
        end
        paths(shape, 32, "one_pass", "f32", format)
        paths(shape, 32, "two_pass", "f16", format)
      end
    end
  end)

  it("run two passes where one cannot hold a slab", function()
    local two = { "two_pass", "two_pass" }
    assert.same(two, paths({ 1, 2000000, 8 }, 1, "one_pass", "f16"))
    assert.same(two, paths({ 1, 4, 1024 }, 1, "one_pass", "f16"))
  end)

  it("are left to one pass on a small image", function()
    assert.same({ "one_pass", "one_pass" }, paths({ 2, 64, 640 }, 32, "auto", "bf16"))
  end)
end)

support.on_each_device("gk.nn.GroupNorm", function()
  local GroupNorm = gk.nn.GroupNorm

  it("starts as the plain norm, and keeps its parameters' type beside any x", function()
    local layer, x = GroupNorm(2, 8, { act = "Swish", format = "nchw" }), noise({ 2, 8, 3 }, "bf16")
    close(layer(x), gk.group_norm(x, 2, nil, nil, { act = "silu", format = "nchw" }), 0)
    layer.bias:fill_(1 + 2 ^ -10)
    close(layer(x), gk.group_norm(x, 2, nil, layer.bias, { act = "silu", format = "nchw" }), 0)
  end)

  it("has the gradients of finite differences", function()
    for _, options in ipairs({ { act = "silu" }, { affine = false }, { format = "nchw" } }) do
      assert.is_true(gk.gradcheck(GroupNorm(2, 4, options), noise({ 2, 4, 4 })))
    end
  end)

  it("prints its settings", function()
    local layer = GroupNorm(2, 4, { affine = false, act = "SWISH" })
    assert.same({}, layer:parameters())
    assert.equal(
      "GroupNorm(2, 4, act = silu, affine = false, eps = 1e-05, format = nhwc)",
      tostring(layer)
    )
    assert.matches("dtype = f16, device = ", tostring(GroupNorm(2, 4, { dtype = "f16" })), 1, true)
  end)

  it("names the argument that is wrong", function()
    refuses("n_groups must be an integer of at least 1, got 0", GroupNorm, 0, 6)
    refuses("n_groups must divide the 6 channels, got 4", GroupNorm, 4, 6)
    refuses('act must be "silu", "swish" or "", got "relu"', GroupNorm, 2, 6, { act = "relu" })
    refuses("x must have shape [N, ..., 6], got [2, 6, 4]", GroupNorm(2, 6), gk.zeros({ 2, 6, 4 }))
  end)
end)
