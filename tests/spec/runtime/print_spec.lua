-- How tensors print.
local gk = require("gk")
local support = require("support")

local function counting(count)
  local values = {}
  for i = 1, count do
    values[i] = i
  end
  return gk.tensor(values, { dtype = "i32" })
end

local function body(t)
  return tostring(t):match("\n(.*)")
end

support.on_each_device("printing a tensor", function(device)
  it("gives its dtype, shape, device and aligned values", function()
    local t = gk.tensor({ { 1, -2.5 }, { 30, 4 } }, { dtype = "bf16" })
    local values = "{{ 1.0000, -2.5000},\n {30.0000,  4.0000}}"
    assert.equal("tensor bf16 [2, 2] on " .. device .. "\n" .. values, tostring(t))
  end)

  it("chooses one format for all values", function()
    assert.equal("{ 1, 20}", body(gk.tensor({ 1, 20 })))
    assert.equal("{1.0000e-05, 0.0000e+00}", body(gk.tensor({ 1e-5, 0 })))
    assert.equal("{ nan, -inf,    1}", body(gk.tensor({ 0 / 0, -math.huge, 1 })))
    assert.equal("{ true, false}", body(gk.tensor({ true, false }, { dtype = "bool" })))
    assert.equal("{9007199254740993}", body(gk.tensor({ 9007199254740993 }, { dtype = "i64" })))
  end)

  it("takes one line if it has no axes, has no elements or is freed", function()
    local t = gk.tensor(0.5)
    assert.equal("tensor f32 [] on " .. device .. ": 0.5000", tostring(t))
    assert.equal("tensor f32 [2, 0] on " .. device .. " (empty)", tostring(gk.zeros({ 2, 0 })))
    t:free()
    assert.equal("tensor (freed)", tostring(t))
  end)

  it("wraps long rows", function()
    local lines = 0
    for line in body(counting(100)):gmatch("[^\n]+") do
      lines = lines + 1
      assert.is_true(#line <= 100)
    end
    assert.equal(6, lines)
  end)

  it("shows the ends of a large one", function()
    assert.equal("{   1,    2,    3, ...,  998,  999, 1000}", body(counting(1000)))
    local rows = "{{  1},\n {  2},\n {  3},\n ...,\n {298},\n {299},\n {300}}"
    assert.equal(rows, body(counting(300):reshape({ 300, 1 })))
  end)

  it("reads only what it shows", function()
    local huge = gk.ones({ 1 }, { dtype = "f16" }):expand({ 2 ^ 20, 2 ^ 20, 2 ^ 10 })
    assert.equal(4 * 4 * 4, select(2, body(huge):gsub("1", "")))
  end)
end)

support.on_each_device("printing a sparse tensor", function(device)
  it("puts each value in its place, and tells an absent element from 0", function()
    local layout = gk.layout.window({ rows = 3, block = 2, left = 1, right = 0 })
    local s = gk.sparse.from_dense(gk.tensor({ { 1, 9, 9 }, { 0, -20, 9 }, { 9, 4, 5 } }), layout)
    local head = "sparse f32 [1, 3, 3] on " .. device .. ", 3 blocks of 2\n"
    assert.equal(head .. "{{{  1,   .,   .},\n  {  0, -20,   .},\n  {  .,   4,   5}}}", tostring(s))
  end)

  it("agrees with the dense tensor on random layouts", function()
    math.randomseed(16)
    for seed = 1, 30 do
      local shape = { math.random(3), math.random(9), math.random(9) }
      local size = { batch = shape[1], rows = shape[2], cols = shape[3], block = 1 << seed % 3 }
      size.density, size.seed = math.random(0, 4) / 4, seed
      local x = counting(shape[1] * shape[2] * shape[3]):reshape(shape)
      local s = gk.sparse.from_dense(x, gk.layout.random(size))
      local shown = load("return " .. body(s):gsub("%.", "-1"))()
      assert.same(s:to_dense({ fill = -1 }):totable(), shown)
    end
  end)

  it("shows the corners of one whose dense form would not fit", function()
    local layout = gk.layout.window({ rows = 2 ^ 19, block = 8, left = 0, right = 0 })
    local s = gk.sparse.new(gk.ones({ 1, 1, 1 }):expand({ layout:count(), 8, 8 }), layout)
    assert.matches("^{{{1, %., %., %., %.%.%., %., %., %., %.},\n.*\n  %.%.%.,\n.*, 1}}}$", body(s))
    assert.equal(8, select(2, body(s):gsub("1", "")))
  end)
end)
