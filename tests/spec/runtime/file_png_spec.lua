local gk = require("gk")
local png = require("support.png")
local scratch = require("support.scratch")
local support = require("support")

local DARK, MIDDLE, BRIGHT = "100c38", "1c8c94", "fcf060"
local BLUE, WHITE, BROWN = "10347c", "fafaf8", "843408"
local ABSENT, NAN, INFINITE, MINUS_INFINITE = "9498a8", "ff00ff", "ff0000", "00ffff"

support.on_each_device("gk.png.save", function()
  local path = scratch.folder_per_test()

  -- Returns the pixels, and the range in a table.
  local function drawn(x, options)
    local range = { gk.png.save(path("x.png"), gk.type(x) and x or gk.tensor(x), options) }
    return png.pixels(scratch.read(path("x.png"))), range
  end

  local function size_of(x, options)
    gk.png.save(path("x.png"), x, options)
    return { png.size(scratch.read(path("x.png"))) }
  end

  local function gray(level)
    return ("%02x"):format(level):rep(3)
  end

  it("spreads the colours over the values, and around 0 if they have both signs", function()
    local pixels, range = drawn({ { 1, 2 }, { 3, 3 } }, { size = 2 })
    assert.same({ { { DARK, MIDDLE }, { BRIGHT, BRIGHT } }, { 1, 3 } }, { pixels, range })
    pixels, range = drawn({ -4, 0, 2, 4 }, { size = 4 })
    assert.same({ { { BLUE, WHITE, "ec9c44", BROWN } }, { -4, 4 } }, { pixels, range })
    assert.same({ { MIDDLE } }, (drawn(gk.tensor(7), { size = 1 })))
    local widest = gk.tensor({ -1.7e308, 0, 1.7e308 }, { dtype = "f64" })
    assert.same({ { BLUE, WHITE, BROWN } }, (drawn(widest, { size = 3 })))
  end)

  it("takes either end of the range, and cuts off beyond it", function()
    local x = { -9, 0, 1, 2, 9 }
    local pixels = drawn(x, { size = 5, min = 0, max = 2 })
    assert.same({ { DARK, DARK, MIDDLE, BRIGHT, BRIGHT } }, pixels)
    assert.same({ 0, 9 }, select(2, drawn(x, { size = 5, min = 0 })))
    assert.same({ -9, -1 }, select(2, drawn(x, { size = 5, max = -1 })))
    assert.same({ 20, 20 }, select(2, drawn(x, { size = 5, min = 20 })))
  end)

  it("marks what is not finite, and leaves it out of the range", function()
    local pixels, range = drawn({ 0 / 0, math.huge, -math.huge, 1, 3 }, { size = 5 })
    assert.same({ { NAN, INFINITE, MINUS_INFINITE, DARK, BRIGHT } }, pixels)
    assert.same({ 1, 3 }, range)
    pixels = drawn({ 1, 0 / 0, math.huge, 9, -math.huge, math.huge, 5, -math.huge }, { size = 4 })
    assert.same({ { NAN, INFINITE, INFINITE, MINUS_INFINITE } }, pixels)
    assert.same({ { NAN, "000000" } }, (drawn({ { 0 / 0, 0 } }, { mode = "hwc" })))
  end)

  it("reduces every dtype and view as a plain loop does", function()
    math.randomseed(3)
    for _, dtype in ipairs({ "f32", "f16", "bf16", "f64", "i32", "i64", "u8" }) do
      local rows, cols, side = math.random(9, 14), math.random(9, 14), math.random(3, 8)
      local x = (support.noise({ cols, rows }):abs() * 128):to(dtype):transpose(1, 2)
      local span, values = math.ceil(math.max(rows, cols) / side), x:totable()
      local options = { size = side, min = 0, max = 255, colormap = "gray" }
      local peaks = drawn(x, options)
      options.reduce = "mean"
      local means = drawn(x, options)
      assert.same({ math.ceil(rows / span), math.ceil(cols / span) }, { #peaks, #peaks[1] })
      for y, row in ipairs(peaks) do
        for at, pixel in ipairs(row) do
          local peak, sum, count = 0, 0, 0
          for i = (y - 1) * span + 1, math.min(y * span, rows) do
            for j = (at - 1) * span + 1, math.min(at * span, cols) do
              peak, sum, count = math.max(peak, values[i][j]), sum + values[i][j], count + 1
            end
          end
          assert.equal(gray(peak), pixel)
          assert.near(sum / count, tonumber(means[y][at]:sub(1, 2), 16), 1) -- both ends round
        end
      end
    end
  end)

  it("keeps one outlier of a matrix that takes many chunks, in its place", function()
    for _, shape in ipairs({ { 1200, 1200 }, { 2, 600000 } }) do
      local x = gk.zeros(shape, { dtype = "bf16" })
      x[2]:narrow(1, shape[2] * 3 // 4 + 1, 1):fill_(-1)
      local pixels, marked = drawn(x, { size = 32 }), {}
      for y, row in ipairs(pixels) do
        for at, pixel in ipairs(row) do
          marked[#marked + 1] = pixel ~= BRIGHT and { y, at, pixel } or nil
        end
      end
      assert.same({ shape[1] == 2 and { 2, 25, DARK } or { 1, 24, DARK } }, marked)
    end
  end)

  it("writes an image's own pixels, in either order of axes", function()
    local rgb = gk.tensor({ { { 1, 2, 3 }, { 250, 0, 16 } } }, { dtype = "u8" })
    assert.same({ { "010203", "fa0010" } }, (drawn(rgb)))
    assert.same({ { "010203", "fa0010" } }, (drawn(rgb:permute({ 3, 1, 2 }), { mode = "chw" })))
    assert.same({ { "00ff8040" } }, (drawn({ { { 0, 1, 0.5, 0.25 } } })))
    local mask = gk.tensor({ { 0 }, { 1 } }):gt(0)
    assert.same({ { "00" }, { "ff" } }, (drawn(mask, { mode = "hwc" })))
    local pixels, range = drawn({ { -1, 0, 1 } }, { mode = "hwc" })
    assert.same({ { { "00", "80", "ff" } }, { -1, 1 } }, { pixels, range })
  end)

  it("enlarges by a whole factor, and stretches a thin heat map", function()
    local pixels = drawn({ { 0, 1 } }, { size = 5 })
    assert.same({ { DARK, DARK, BRIGHT, BRIGHT }, { DARK, DARK, BRIGHT, BRIGHT } }, pixels)
    assert.same({ 1020, 612, 3 }, size_of(gk.ones({ 3, 5 })))
    assert.same({ 64, 1021, 3 }, size_of(gk.ones({ 100000, 2 })))
  end)

  it("sets panels in a grid, with transparent gaps", function()
    local pixels = drawn(gk.tensor({ 1, 2, 3 }):reshape({ 3, 1, 1 }), { size = 6 })
    local gap = "00000000"
    assert.same({ DARK .. "ff", gap, gap, gap, gap, MIDDLE .. "ff" }, pixels[1])
    assert.same({ BRIGHT .. "ff", gap, gap, gap, gap, gap }, pixels[6])
  end)

  it("draws a sparse tensor as the dense one, but for the absent elements", function()
    math.randomseed(4)
    for _, block in ipairs({ 1, 4, 16 }) do
      local shape = { batch = 2, rows = 21, cols = 19, block = block }
      local layout = gk.layout.causal(shape)
      local x = support.noise({ 2, 21, 19 })
      local options = { size = 46, min = -1, max = 1 }
      local s = gk.sparse.from_dense(x, layout)
      local want = drawn(gk.sparse.to_dense(s, { fill = 0 / 0 }), options)
      for _, row in ipairs(want) do
        for at, pixel in ipairs(row) do
          row[at] = pixel:gsub(NAN, ABSENT)
        end
      end
      assert.equal(ABSENT .. "ff", want[1][19])
      assert.same(want, (drawn(s, options)))
    end
  end)

  it("draws a sparse tensor that could never be dense, and a stored 0 as present", function()
    local layout = gk.layout.window({ rows = 1 << 18, block = 4, left = 0, right = 0 })
    local s = gk.sparse.new(gk.zeros({ layout:count(), 4, 4 }), layout)
    assert.same({ { MIDDLE, ABSENT }, { ABSENT, MIDDLE } }, (drawn(s, { size = 2 })))
  end)

  it("refuses what it cannot draw, and keeps the old file", function()
    local x, one = gk.ones({ 2, 5, 2 }), gk.ones({})
    scratch.write(path("x.png"), "old")
    for text, case in pairs({
      ["no elements to draw: its shape is [0, 3]"] = { gk.ones({ 0, 3 }) },
      ["x of shape [2, 5, 2] has 2 in mode chw"] = { x, { mode = "chw" } },
      ["min must be below max, got 2 and 1"] = { x, { min = 2, max = 1 } },
      ["max must be a finite number, got inf"] = { x, { max = math.huge } },
      ["size is 8193 pixels; the limit is 8192"] = { x, { size = 8193 } },
      ["size 5 is too small for 2 panels"] = { x, { size = 5 } },
      ["colormap is for the mode heatmap"] = { gk.ones({ 2, 2, 3 }), { colormap = "gray" } },
      ["the limit for a picture is 2^32"] = { one:expand({ 1 << 20, 1 << 20 }) },
      ["1025 matrices or images"] = { one:expand({ 1025, 2, 2 }) },
      ["9000 x 2 pixels; the limit is 8192"] = { one:expand({ 2, 9000, 3 }) },
      ["x must be a tensor or a sparse tensor, got a table"] = { { 1 } },
    }) do
      support.refuses(text, gk.png.save, path("x.png"), case[1], case[2])
    end
    support.refuses("end the name in .png", gk.png.save, path("x.jpg"), x)
    assert.same({ { "x.png" }, "old" }, { scratch.list(path()), scratch.read(path("x.png")) })
  end)
end)
