local gk = require("gk")
local rules = require("support.layout_rules")
local support = require("tests.support")

local L, fails = gk.layout, support.fails

describe("the pattern", function()
  before_each(function()
    math.randomseed(6)
  end)

  it("dilated follows its rule", function()
    rules.over_sizes(function(options, check)
      local o = options({ left = math.random(0, 9), right = math.random(0, 2) })
      o.dilation, o.offset = math.random(4), math.random(-5, 12)
      check(L.dilated(o), function(i, j)
        local k = (j - i - o.offset) / o.dilation
        return k % 1 == 0 and -o.left <= k and k <= o.right
      end)
    end)
  end)

  it("strided follows its rule", function()
    rules.over_sizes(function(options, check)
      local o = options({ stride = math.random(5), offset = math.random(-2, 4) })
      check(L.strided(o), function(i, j)
        local back = i + o.offset - j
        return back >= 0 and (back <= o.stride or back % o.stride == 0)
      end)
    end)
  end)

  it("dilated follows its rule at steps about the size of a block, and at the largest", function()
    for _, block in ipairs({ 4, 16 }) do
      for _, step in ipairs({ block - 1, block, 2 * block - 1, 2 * block + 1, (1 << 32) - 9 }) do
        local offset, left = math.random(-4, 4) + step, math.random(2) == 1 and 3 or math.maxinteger
        local o = { rows = 70, cols = 83, block = block, left = left, right = 1 }
        o.dilation, o.offset = step, offset
        rules.check(L.dilated(o), { 1, 70, 83 }, block, function(i, j)
          local k = (j - i - offset) // step
          return (j - i - offset) % step == 0 and -left <= k and k <= 1
        end)
      end
    end
  end)

  -- Each has billions of separate elements or tiles, which could not be visited one by one.
  it("takes time for its blocks, not its elements", function()
    local n = 1 << 17
    local half = n // 2
    local strided = L.strided({ rows = n, block = 128, stride = 2 })
    assert.equal(half * (half + 1) + n - 1, strided:elements())
    local global = gk.arange(half) + 1
    local longformer = L.longformer({ rows = n, block = 128, radius = 0, global = global })
    assert.equal(3 * half * half + half, longformer:elements())
    local tiled = L.causal({ rows = 2, block = 128 }):tile({ 1, half, half })
    assert.equal(3 * half * half, tiled:elements())
  end)

  it("sink_window and prefix follow their rules", function()
    rules.over_sizes(function(options, check)
      local n, left, offset = math.random(0, 5), math.random(0, 4), math.random(-2, 4)
      check(L.sink_window(options({ sinks = n, left = left, offset = offset })), function(i, j)
        return j <= i + offset and (j <= n or i + offset - j <= left)
      end)
      check(L.prefix(options({ length = n, offset = offset })), function(i, j)
        return j <= i + offset or j <= n
      end)
    end)
  end)

  it("block_diagonal follows its rule", function()
    rules.over_sizes(function(options, check)
      local o = options({ size = math.random(5), width = math.random(2) == 1 and 3 or nil })
      check(L.block_diagonal(o), function(i, j)
        return math.ceil(i / o.size) == math.ceil(j / (o.width or o.size))
      end)
    end)
  end)

  it("longformer follows its rule", function()
    rules.over_sizes(function(options, check)
      local o = options({ radius = math.random(0, 2), dilation = math.random(3), global = {} })
      local is_global = {}
      for k = 1, math.min(math.random(0, 2), o.rows) do
        o.global[k] = math.random(math.max(o.rows, o.cols))
        is_global[o.global[k]] = true
      end
      check(L.longformer(o), function(i, j)
        local k = math.abs(i - j) / o.dilation
        return k % 1 == 0 and k <= o.radius or is_global[i] or is_global[j]
      end)
    end)
  end)

  it("bigbird has its fixed blocks, and so many more in each row", function()
    rules.over_sizes(function(options, check)
      local o = options({ radius = math.random(0, 2), global = math.random(0, 2) })
      o.random, o.seed = math.random(0, 3), math.random(1000)
      local layout = L.bigbird(o)
      local grid = layout:to_blocks():totable()
      local function is_fixed(r, c)
        return math.abs(r - c) <= o.radius or r <= o.global or c <= o.global
      end
      check(layout, function(i, j, b)
        local r, c = math.ceil(i / o.block), math.ceil(j / o.block)
        return is_fixed(r, c) or grid[b][r][c]
      end)
      for _, entry in ipairs(grid) do
        for r, row in ipairs(entry) do
          local free, drawn = 0, 0
          for c, present in ipairs(row) do
            if not is_fixed(r, c) then
              free, drawn = free + 1, drawn + (present and 1 or 0)
            end
          end
          assert(drawn == math.min(o.random, free), "a row has the wrong number of random blocks")
        end
      end
    end)
    local function draw(seed)
      return L.bigbird({ rows = 64, block = 2, batch = 2, seed = seed })
    end
    assert.is_true(draw(1) == draw(1) and draw(1) ~= draw(2) and draw() ~= draw())
    assert.not_equal(draw(1):narrow(1, 1, 1), draw(1):narrow(1, 2, 1))
  end)

  it("valid_lengths follows its rule", function()
    rules.over_sizes(function(options, check)
      local o = options({ axes = ({ "both", "rows", "cols" })[math.random(3)], lengths = {} })
      for b = 1, o.batch do
        o.lengths[b] = math.random(0, o[o.axes] or math.max(o.rows, o.cols))
      end
      check(L.valid_lengths(o), function(i, j, b)
        return (o.axes == "cols" or i <= o.lengths[b]) and (o.axes == "rows" or j <= o.lengths[b])
      end)
    end)
    local lengths = gk.tensor({ 1, 3, 2 }, { dtype = "i64" })
    assert.equal(14, L.valid_lengths({ lengths = lengths, rows = 4, block = 2 }):elements())
  end)

  it("topk keeps the blocks that fewer than k others beat", function()
    rules.over_sizes(function(options, check)
      local o = options({ k = math.random(0, 6), per = math.random(2) == 1 and "row" or "entry" })
      local down, across = math.ceil(o.rows / o.block), math.ceil(o.cols / o.block)
      local values, kept = {}, {}
      for at = 1, o.batch * down * across do
        values[at] = math.random(4)
      end
      local rivals = o.per == "row" and across or down * across
      for at, value in ipairs(values) do
        local first, ahead = at - (at - 1) % rivals, 0
        for other = first, first + rivals - 1 do
          local wins = values[other] > value or values[other] == value and other < at
          ahead = ahead + (wins and 1 or 0)
        end
        kept[at] = ahead < o.k
      end
      local scores = gk.tensor(values):reshape({ o.batch, down, across })
      o.batch = nil
      check(L.topk(scores, o), function(i, j, b)
        return kept[((b - 1) * down + math.ceil(i / o.block) - 1) * across + math.ceil(j / o.block)]
      end)
    end)
    local pruned = L.topk({ { 1, 0 / 0 }, { math.huge, 2 } }, { block = 16, density = 0.25 })
    assert.equal(L.from_blocks({ { 0, 1 }, { 0, 0 } }, 16), pruned)
  end)

  it("names itself and the option that is wrong", function()
    local function refuses(name, options, text)
      options.rows, options.block = 8, options.block or 4
      fails(function()
        L[name](options)
      end, ("layout.%s: %s"):format(name, text))
    end
    refuses("strided", {}, "stride must be an integer of at least 1, got nil")
    refuses("prefix", { length = 2, block = 12 }, "block must be a power of two")
    fails(function()
      L.topk({ { 1 } }, { block = 12, k = 1 })
    end, "layout.topk: block must be a power of two")
    refuses("bigbird", { window = 3 }, 'unknown option "window"')
    refuses(
      "longformer",
      { radius = 1, global = { 0 } },
      "global[1] must be an integer from 1 to 8"
    )
    refuses(
      "valid_lengths",
      { lengths = { 9 } },
      "lengths[1] must be an integer from 0 to 8, got 9"
    )
    refuses("valid_lengths", { lengths = { 1 }, batch = 2 }, "batch is 2, but there are 1 lengths")
    fails(function()
      L.topk({ { 1 } }, { block = 4 })
    end, "give one of k and density")
    fails(function()
      L.topk({ { 1 } }, { block = 4, k = 1, rows = 5 })
    end, "rows = 5 does not fit 1 scores for blocks of 4")
  end)
end)

describe("a layout with no block size", function()
  it("has blocks of 64, from every builder", function()
    local ones = gk.ones({ 2, 2 })
    assert.is_true(L.causal({ rows = 100 }) == L.causal({ rows = 100, block = 64 }))
    assert.equal(64, L.strided({ rows = 99, stride = 7 }):block())
    for _, layout in ipairs({ L.from_blocks(ones), L.from_mask(ones), L.topk(ones, { k = 1 }) }) do
      assert.equal(64, layout:block())
    end
  end)
end)
