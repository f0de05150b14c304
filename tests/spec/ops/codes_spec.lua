local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local refuses = support.refuses

local function random_codes(count)
  local codes = {}
  for i = 1, count do
    codes[i] = math.random(0)
  end
  return codes
end

local function nearest(query, codes, k, bits)
  local keys = {}
  for j, code in ipairs(codes) do
    local differing, distance = (query ~ code) << (64 - bits), 0
    while differing ~= 0 do
      differing, distance = differing & (differing - 1), distance + 1
    end
    keys[j] = distance * #codes + j - 1
  end
  table.sort(keys)
  local distances, indices = {}, {}
  for i = 1, k do
    distances[i], indices[i] = keys[i] // #codes, keys[i] % #codes
  end
  return { distances, indices }
end

support.on_each_device("binary codes", function()
  before_each(function()
    math.randomseed(6)
  end)

  it("set a bit only where its second value is the greater", function()
    local x = gk.tensor({ { 0, 1 }, { 1, 0 }, { 2, 2 }, { 0, 0 / 0 }, { -3, -2 } })
    assert.equal(17, gk.pack_codes(x):item())
    assert.equal(17, gk.pack_codes(x:transpose(1, 2):contiguous():transpose(1, 2)):item())
  end)

  it("unpack to one 1 for each bit", function()
    local x = gk.unpack_codes(gk.tensor({ { 6 } }, { dtype = "i32" }), 3)
    assert.same({ "f32", { { { { 1, 0 }, { 0, 1 }, { 0, 1 } } } } }, { x:dtype(), x:totable() })
  end)

  it("survive unpacking and packing at every length", function()
    for bits = 1, 64 do
      local codes = gk.tensor(random_codes(12), { dtype = "i64" }):reshape({ 3, 4 }):transpose(1, 2)
      local x = gk.unpack_codes(codes, bits, { dtype = support.FLOAT_TYPES[bits % 3 + 1] })
      assert.same({ 4, 3, bits, 2 }, x:shape())
      assert.same((codes & (-1 >> (64 - bits))):totable(), gk.pack_codes(x):totable())
    end
  end)

  it("are found nearest first, with a tie to the lower index", function()
    local distances, indices = gk.hamming_topk({ 0, -1 }, { 3, 4, -1, 1, 0 }, 5)
    assert.same({ "i32", "i64" }, { distances:dtype(), indices:dtype() })
    assert.same({ { 0, 1, 1, 2, 64 }, { 0, 62, 63, 63, 64 } }, distances:totable())
    assert.same({ { 4, 1, 3, 0, 2 }, { 2, 0, 1, 3, 4 } }, indices:totable())
  end)

  it("have 32 bits in a search where either side is i32", function()
    local narrow = gk.tensor({ -1 }, { dtype = "i32" })
    assert.equal(32, gk.hamming_topk(narrow, { 0 }, 1):item())
    assert.equal(0, gk.hamming_topk({ 0xFFFFFFFF }, narrow, 1):item())
  end)

  it("are searched as by sorting", function()
    for trial = 1, 24 do
      local count, bits = math.random(trial % 4 == 0 and 5000 or 200), math.random(64)
      local k = ({ 1, count, math.random(count) })[trial % 3 + 1]
      local queries, codes = random_codes(math.random(11)), random_codes(count)
      local distances, indices = gk.hamming_topk(queries, codes, k, { bits = bits })
      for i, query in ipairs(queries) do
        local found = { distances[i]:totable(), indices[i]:totable() }
        assert.same(nearest(query, codes, k, bits), found)
      end
    end
  end)

  it("are found in any order, among many ties, and at the edges of groups and blocks", function()
    local ORDERS = {
      function(j, count) -- every code is nearer than those before it, or ties with them
        return -1 >> (j * 65 // count)
      end,
      function(j, count)
        return ~(-1 >> (j * 65 // count))
      end,
      function()
        return 5
      end,
      function(j, count) -- only the last is near
        return j == count and 0 or -1
      end,
      function()
        return math.random(0) & math.random(0) & 0x8000000100000107
      end,
    }
    for _, count in ipairs({ 7, 63, 64, 65, 200, 2048, 2057 }) do
      for _, order in ipairs(ORDERS) do
        local codes = {}
        for j = 1, count do
          codes[j] = order(j, count)
        end
        local want = gk.tensor(nearest(0, codes, count, 64), { dtype = "i64" })
        for _, k in ipairs({ 1, 2, count // 5, count // 2, count - 1, count }) do
          local distances, indices = gk.hamming_topk({ 0 }, codes, k)
          support.close(gk.cat({ distances:to("i64"), indices }, 1), want:narrow(2, 1, k), 0)
        end
      end
    end
  end)

  it("may be none", function()
    assert.same({ 0 }, gk.pack_codes(gk.zeros({ 0, 5, 2 })):shape())
    assert.same({ 0, 5, 2 }, gk.unpack_codes({}, 5):shape())
    assert.same({ 0, 1 }, gk.hamming_topk({}, { 1 }, 1):shape())
    assert.same({ 2, 1, 0 }, gk.hamming_topk({ { 1 }, { 2 } }, {}, 0):shape())
  end)

  it("say what is wrong with an argument", function()
    refuses("1 to 64 bits, got shape [65, 2]", gk.pack_codes, gk.zeros({ 65, 2 }))
    refuses("got shape [2]", gk.pack_codes, gk.zeros({ 2 }))
    refuses("bits must be from 1 to 64, got 0", gk.unpack_codes, { 1 }, 0)
    refuses("dtype must", gk.unpack_codes, { 1 }, 4, { dtype = "i32" })
    local deep = gk.zeros({ 1, 1, 1, 1, 1, 1, 1, 1 }, { dtype = "i64" })
    refuses("codes must have at most 6 axes", gk.unpack_codes, deep, 4)
    refuses("queries must have at most 7 axes", gk.hamming_topk, deep, { 1 }, 1)
    refuses("the number of codes, 2, got 3", gk.hamming_topk, { 1 }, { 1, 2 }, 3)
    refuses("the number of codes, 2, got -1", gk.hamming_topk, { 1 }, { 1, 2 }, -1)
    refuses("bits must be from 1 to 64, got 65", gk.hamming_topk, { 1 }, { 1 }, 1, { bits = 65 })
    refuses("queries must", gk.hamming_topk, gk.zeros({ 1 }), { 1 }, 1)
    refuses("fewer than 2^31", gk.hamming_topk, { 1 }, gk.arange(1):expand({ 1 << 31 }), 1)
  end)
end)

describe("a search on the CPU", function()
  -- The shapes split the codes into parts, the queries into tiles, or both. The first of the sorted
  -- queries meets ever nearer codes. The reference is the top k of the keys (distance, index).
  local SCRIPT = [[
    gk.seed(3)
    local ones = gk.band(gk.shr(gk.arange(1024):unsqueeze(2), gk.arange(10)), 1):sum(2)
    local checked = 0
    for _, shape in ipairs({ { 1, 460001 }, { 3, 140000 }, { 33, 131073 }, { 70, 3001 } }) do
      local count = shape[2]
      local queries, random = gk.randint(1024, { shape[1] }), gk.randint(1024, { count })
      local function distances_to(query, codes)
        return ones:index_select(1, query ~ codes)
      end
      local _, order = distances_to(queries[1], random):topk(count)
      for _, codes in ipairs({ random, random:index_select(1, order) }) do
        local rows, keys = { 0, shape[1] - 1 }, {}
        for i = 1, math.min(2, shape[1]) do
          local each = distances_to(queries[rows[i] + 1], codes) * count + gk.arange(count)
          keys[i] = -(-each):topk(count)
        end
        for _, k in ipairs({ 1, 10, 1000, count // 3, shape[1] < 10 and count or nil }) do
          gk.scope(function()
            local distances, indices = gk.hamming_topk(queries, codes | -1024, k, { bits = 10 })
            for i, want in ipairs(keys) do
              local got = distances[rows[i] + 1]:to("i64") * count + indices[rows[i] + 1]
              assert(got:eq(want:narrow(1, 1, k)):min():item(), shape[1] .. " queries, k = " .. k)
              checked = checked + 1
            end
          end)
        end
      end
    end
    print(checked)]]

  for _, threads in ipairs({ 1, 2, 7 }) do
    it(("is exact on %d threads"):format(threads), function()
      local words = { "--device", "cpu", "-e", SCRIPT }
      local result = scratch.run_gk(words, "OMP_NUM_THREADS=" .. threads)
      assert.same({ "62\n", "" }, { result.out, result.err })
    end)
  end
end)
