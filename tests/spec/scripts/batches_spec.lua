-- The patterns of scripts/lib/patterns.lua, and the packing of scripts/text/batches.lua.
local support = require("support")

local batches = dofile("scripts/text/batches.lua")
local patterns = dofile("scripts/lib/patterns.lua")

-- Whether position i of a document sees its position j, which is not later. Both count from 0.
local RULES = {
  causal = function()
    return true
  end,
  ["window:5"] = function(i, j)
    return i - j < 5
  end,
  ["sinks:4:2"] = function(i, j)
    return i - j < 4 or j < 2
  end,
  ["strided:3"] = function(i, j)
    return i - j <= 3 or (i - j) % 3 == 0
  end,
  ["chunks:4"] = function(i, j)
    return math.floor(i / 4) - math.floor(j / 4) <= 1
  end,
}

describe("a pattern's name", function()
  it("has defaults for its sizes", function()
    assert.equal("window:256", patterns.parse("window").name)
    assert.equal("sinks:64:4", patterns.parse("sink_window:64").name)
    assert.equal("sinks:32:4", patterns.parse("sinks", { sinks = 32 }).name)
  end)

  it("is refused with a wrong size", function()
    for word in ("full causal:1 window: window:0 window:-1 window:1.5 window:1:2"):gmatch("%S+") do
      assert.is_nil(patterns.parse(word), word)
    end
    assert.is_nil(patterns.parse("window:" .. ("9"):rep(30)))
  end)
end)

support.on_each_device("packed batches", function()
  -- An id tells its document and its place. Some documents score only a few of theirs.
  local function random_documents()
    local list, wanted = {}, {}
    for number = 1, 12 do
      local ids, first = {}, math.random(6)
      local scored = number % 2 == 0 and { first, first + 3, first + 30, first + 32 } or nil
      for i = 1, math.random(45) do
        ids[i] = 1000 * number + i
        local is_scored = not scored or i >= first and (i - first) % 30 <= (i < 30 and 3 or 2)
        wanted[ids[i]] = i > 1 and is_scored or nil
      end
      list[number] = { ids = ids, scored = scored }
    end
    return list, wanted
  end

  for name, sees in pairs(RULES) do
    it("predict each scored token once, from its own document, under " .. name, function()
      math.randomseed(#name)
      for _, start in ipairs({ {}, { 7 } }) do
        local list, wanted = random_documents()
        local rows = batches.pack(batches.cut(list, 37, start), 37)
        local batch = batches.make(rows, patterns.parse(name))
        local ids, labels = batch.ids:totable(), batch.options.labels:totable()
        local positions, count = batch.options.positions:totable(), 0
        local mask = batch.options.layout:to_mask():to("i32"):totable()
        assert.is_true(#rows < #list and #ids[1] <= 37)
        for r, row in ipairs(ids) do
          for i, id in ipairs(row) do
            local label, at = labels[r][i], positions[r][i]
            if label ~= -100 then
              assert.is_true(label == id + 1 and wanted[label])
              wanted[label], count = nil, count + 1
            end
            assert.is_true(at == 0 or id == row[i - 1] + 1 or row[i - 1] == 7 and at == 1)
            for j = 1, #row do
              local is_seen = id ~= 0 and j <= i and j >= i - at and sees(at, positions[r][j])
              assert(mask[r][i][j] == (is_seen and 1 or 0), ("at %d, %d, %d"):format(r, i, j))
            end
          end
        end
        assert.same({ {}, count }, { wanted, batch.count })
      end
    end)
  end

  it("come in a new order at each pass, which can be entered anywhere", function()
    local rows, seen = { 1, 2, 3, 4, 5, 6, 7, 8 }, {}
    local row_at = batches.shuffled(rows, 3)
    for number = 1, 24 do
      seen[number] = row_at(number)
      assert.equal(seen[number], batches.shuffled(rows, 3)(number))
    end
    local first, second = { table.unpack(seen, 1, 8) }, { table.unpack(seen, 9, 16) }
    assert.are_not.same(first, second)
    table.sort(second)
    assert.same(rows, second)
  end)
end)
