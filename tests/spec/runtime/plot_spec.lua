-- gk.plot, as text and as SVG.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local NAN, INF = 0 / 0, math.huge
local SMALL = { width = 30, height = 5, ascii = true }

local function lines_of(text)
  local lines = {}
  for line in text:gmatch("[^\n]+") do
    lines[#lines + 1] = line
  end
  return lines
end

-- Each polyline, as an array of {x, y} in pixels.
local function polylines(svg)
  local found = {}
  for points in svg:gmatch('<polyline points="(.-)"') do
    found[#found + 1] = {}
    for x, y in points:gmatch("(%S+),(%S+)") do
      table.insert(found[#found], { tonumber(x), tonumber(y) })
    end
  end
  return found
end

-- The height at which the y axis has this number.
local function height_of(svg, label)
  return tonumber(svg:match('y="([%d.]+)" text%-anchor="end">' .. label .. "<")) - 4
end

describe("gk.plot", function()
  local path = scratch.folder_per_test()

  it("draws values against their positions, with round numbers on the axes", function()
    local plot = gk.plot({ 0, 4, 4 }, { title = "rise", x_label = "step", y_label = "loss" })
    assert.same({
      "              rise",
      "loss",
      "4 +            ***************",
      "  |         ***",
      "2 +     ****",
      "  |  ***",
      "0 +**",
      "  ++------------+------------+",
      "   1            2            3",
      "              step",
    }, lines_of(plot:picture(SMALL)))
    assert.equal(plot:picture(), tostring(plot))
    assert.matches("7 ┤⣀⣀⣀", tostring(gk.plot({ 7, 7 })), 1, true)
  end)

  it("gives each of several lines a symbol, a colour and a place in the legend", function()
    local plot = gk.plot({ { y = { 1, 1 }, label = "low" }, { 2, 2 } })
    local lines = lines_of(plot:picture(SMALL))
    assert.same({ "2 +" .. ("o"):rep(27), "1 +" .. ("*"):rep(27) }, { lines[1], lines[5] })
    assert.equal("   * low   o 2", lines[8])
    local first, second = plot:svg():match('<polyline.-stroke="(.-)".*<polyline.-stroke="(.-)"')
    assert.not_equal(first, second)
    assert.matches(">low<.*>2</text>\n</svg>", plot:svg())
  end)

  it("puts points where the axis says, in the order of x, on either kind of axis", function()
    for log_y, y in pairs({ [false] = { 100, 0, 50 }, [true] = { 100, 1, 10 } }) do
      local svg = gk.plot({ x = { 5, 1, 2 }, y = y }, { log_y = log_y }):svg()
      local a, b, c = table.unpack(polylines(svg)[1])
      assert.near(height_of(svg, y[2]), a[2], 0.11)
      assert.near(height_of(svg, 100), c[2], 0.11)
      assert.near((a[2] + c[2]) / 2, b[2], 0.11)
      assert.near(a[1] + (c[1] - a[1]) / 4, b[1], 0.11)
    end
  end)

  it("leaves a gap for what it cannot draw, and says so", function()
    local plot = gk.plot({ 1, 2, NAN, 3, 4, INF, 5, -INF })
    assert.matches("\n3 of 8 points not shown: NaN or infinite$", plot:picture())
    assert.equal(2, #polylines(plot:svg()))
    assert.equal(5, select(2, plot:svg():gsub("<circle", "")))
    assert.matches("2 of 3 points .* not above 0", gk.plot({ 0, -1, 1 }, { log_y = true }):svg())
    assert.matches("\nno data$", gk.plot({}):picture())
    assert.equal(1, select(2, gk.plot({ 3 }):picture(SMALL):gsub("%*", "")))
  end)

  it("keeps a lone spike among a million points, in a small picture", function()
    local y = gk.zeros({ 1000000 }, { device = "cpu" })
    y[750001]:fill_(1)
    local plot = gk.plot(y)
    assert.equal("1 +" .. (" "):rep(20) .. "*", lines_of(plot:picture(SMALL))[1])
    assert.is_true(#plot:svg() < 50000)
  end)

  it("stays inside its frame for any data", function()
    math.randomseed(16)
    local odd = { 0, NAN, INF, -INF, 1.7e308, -1.7e308, 5e-324, math.mininteger, math.maxinteger }
    local function values(count)
      local centre, spread = 10.0 ^ math.random(-320, 308), 10.0 ^ math.random(-18, 2)
      local oddness = math.random(0, 2) / 4
      return support.array(count, function()
        local usual = centre * (1 + spread * (math.random() - 0.5))
        return math.random() < oddness and odd[math.random(#odd)] or usual
      end)
    end
    for _ = 1, 400 do
      local series = support.array(math.random(3), function()
        local count = math.random(0, 6)
        return { x = values(count), y = values(count) }
      end)
      local plot = gk.plot(series, { log_x = math.random(2) == 1, log_y = math.random(2) == 1 })
      local width, height = math.random(30, 60), math.random(3, 20)
      local lines = lines_of(plot:picture({ width = width, height = height }))
      assert.matches("└", lines[height + 1], 1, true)
      for _, line in ipairs(lines) do
        assert.is_true(utf8.len(line) <= width)
      end
      local svg = plot:svg({ width = 300, height = 200 })
      assert.is_nil((svg:gsub("infinite", ""):find("[^%a][ni][an][nf][^%a]")))
      for x, y in svg:gmatch('<circle cx="(.-)" cy="(.-)"') do
        assert.is_true(math.abs(x - 150) < 150 and math.abs(y - 100) < 100)
      end
    end
  end)

  it("keeps labels as text", function()
    local label = '</text><script>&%s"\27[2J\n\xFF\u{9B}\u{FFFF}é'
    local plot = gk.plot({ y = { 1 }, label = label }, { title = label, x_label = label })
    local svg = plot:svg({ width = 2000 })
    assert.equal(4, select(2, svg:gsub('&lt;/text&gt;&lt;script&gt;&amp;%%s"%?%[2J%?%?%?%?é', "")))
    assert.is_nil(svg:find("<script"))
    assert.equal(3, select(2, plot:picture():gsub('</text><script>&%%s"%?%[2J%?%?%?%?é', "")))
  end)

  it("saves its SVG, and harms no other kind of file", function()
    local plot = gk.plot({ 1, 2 })
    plot:save_svg(path("a.svg"), { width = 300 })
    assert.equal(plot:svg({ width = 300 }), scratch.read(path("a.svg")))
    support.refuses("plot.save_svg: " .. path("a.png"), plot.save_svg, plot, path("a.png"))
    support.refuses("cannot write " .. path("no/a.svg"), plot.save_svg, plot, path("no/a.svg"))
    assert.same({ "a.svg" }, scratch.list(path()))
  end)

  it("names a wrong argument", function()
    local function refuses(text, ...)
      support.refuses("plot: " .. text, gk.plot, ...)
    end
    refuses("series must be an array of numbers or a tensor, got 3", 3)
    refuses('series[2] must be a number, got "2"', { 1, "2" })
    refuses("series[2].y[1] must be a number, got true", { { 1 }, { y = { true } } })
    refuses("series has 1 values of x, but 2 of y", { x = { 1 }, y = { 1, 2 } })
    refuses('series has the unknown field "name"', { y = {}, name = "a" })
    refuses("series must have one axis, got shape [1, 2]", gk.ones({ 1, 2 }))
    refuses('unknown option "xlabel"', {}, { xlabel = "x" })
    local plot = gk.plot({})
    support.refuses("width must be an integer from 30 to 1000, got 5", plot.picture, plot, {
      width = 5,
    })
  end)
end)

support.on_each_device("gk.plot of tensors", function()
  it("takes any dtype and strides, and its own copy", function()
    local both = gk.tensor({ { 1, 5 }, { 2, 3 }, { 4, 8 } }):transpose(1, 2)
    local x, y = both[1]:to("i32"), both[2]
    local plots = { gk.plot({ x = x, y = y }), gk.plot({ x, y:to("bf16") }) }
    y:fill_(0)
    assert.equal(gk.plot({ x = { 1, 2, 4 }, y = { 5, 3, 8 } }):svg(), plots[1]:svg())
    assert.equal(gk.plot({ { 1, 2, 4 }, { 5, 3, 8 } }):svg(), plots[2]:svg())
  end)
end)
