-- Layouts that a tensor chooses, against layouts that the host builds block by block; and attention
-- on them. Without a GPU, the mock of tests/mock/gpu.c runs the device's path on the CPU's kernels.
local gemm = require("support.gemm")
local gk = require("gk")
local problems = require("support.attention_problems")
local reference = require("support.dense_attention")
local mock = require("support.mock")
local support = require("support")

local L, array, case, refuses = gk.layout, support.array, gemm.case, support.refuses
local pick = support.pick

local function blocks_in(size, block)
  return (size + block - 1) // block
end

local function random_shape(largest)
  local block = pick(1, 4, 8, 16, 32, 64, 64, 128)
  local function size()
    local most = math.min(largest, 70 * block)
    return pick(math.random(most), math.random(most // block) * block, most)
  end
  return { batch = pick(1, 2), rows = size(), cols = size(), block = block }
end

local function with(shape, more)
  for key, value in pairs(shape) do
    more[key] = more[key] or key ~= "batch" and value or nil
  end
  return more
end

local function of_blocks(shape, has, within)
  local layout = L.from_function(has, shape)
  return within and layout & within or layout
end

-- ---- Each gives a chosen layout, and the same from the host. `outer` is such a pair. ----

local function by_indices(shape, outer)
  local across, batch = blocks_in(shape.cols, shape.block), shape.batch
  local count = math.random(6) + 24 // shape.block -- with one key a query, dq is only rounding
  batch = outer[2] and outer[2]:shape()[1] == batch and pick(1, batch) or batch
  local lists = array(batch, function()
    return array(blocks_in(shape.rows, shape.block), function(row)
      return array(count, function()
        return row % 5 == 3 and -1 or pick(-1, 0, across - 1, math.random(across) - 1, row % across)
      end)
    end)
  end)
  local indices = gk.tensor(batch == 1 and lists[1] or lists, { dtype = pick("i32", "i64") })
  indices = pick(indices, indices:transpose(-1, -2):clone():transpose(-1, -2))
  local got = L.select(indices, with(shape, { within = outer[1] }))
  indices:fill_(0)
  return got, of_blocks(shape, function(row, col, entry)
    for _, index in ipairs(lists[math.min(entry, batch)][row]) do
      if index == col - 1 then
        return true
      end
    end
  end, outer[2])
end

local function outranks(a, b)
  local x, y = a.score, b.score
  if (x ~= x) ~= (y ~= y) then
    return x ~= x
  end
  return x > y or (x == y or x ~= x) and a.place < b.place
end

local function by_scores(shape, outer)
  local down, across = blocks_in(shape.rows, shape.block), blocks_in(shape.cols, shape.block)
  local per, dtype = pick("row", "entry"), pick("f32", "bf16", "f64", "i32")
  local k = (math.random(0, 5) + 8 // shape.block) * (per == "row" and 1 or down)
  local allowed = outer[2] and outer[2]:to_blocks({ device = "cpu" }):totable()
  local values, teams, kept = {}, {}, {}
  for place = 1, shape.batch * down * across do
    local line, col = (place - 1) // across, (place - 1) % across + 1
    local score = math.random(-9, 9)
    values[place] = dtype == "i32" and score or pick(score, score, -math.huge, -math.huge, 0 / 0)
    local team = per == "row" and line or line // down
    if not allowed or allowed[math.min(line // down + 1, #allowed)][line % down + 1][col] then
      teams[team] = teams[team] or {}
      table.insert(teams[team], { score = values[place], place = place })
    end
  end
  for _, team in pairs(teams) do
    table.sort(team, outranks)
    for i = 1, math.min(k, #team) do
      kept[team[i].place] = true
    end
  end
  local scores = gk.tensor(values, { dtype = dtype }):reshape({ shape.batch, down, across })
  local got = L.topk(scores, with(shape, { k = k, per = per, within = outer[1] }))
  return got, of_blocks(shape, function(row, col, entry)
    return kept[((entry - 1) * down + row - 1) * across + col]
  end, outer[2])
end

local function by_lengths(shape, outer)
  local count, causal = math.random(7), pick(true, true, false)
  local room = math.max(shape.rows, shape.cols)
  local lists = array(shape.batch, function()
    local left = room
    return array(count, function()
      local length = pick(0, math.min(left, 3), math.random(0, left), math.random(0, left), left)
      left = left - length
      return length
    end)
  end)
  local lengths = gk.tensor(#lists == 1 and lists[1] or lists, { dtype = pick("i32", "i64") })
  local got = L.documents(with(shape, { lengths = lengths, causal = causal, within = outer[1] }))
  local want = L.stack(array(shape.batch, function(entry)
    return L.documents(with(shape, { lengths = lists[entry] }))
  end))
  want = causal and want & L.causal(with(shape, {})) or want
  return got, outer[2] and want & outer[2] or want
end

local BUILDERS = { select = by_indices, topk = by_scores, documents = by_lengths }

local function random_outer(shape)
  local kind, layout = math.random(6), nil
  if kind <= 2 then
    return { pick(by_indices, by_scores, by_lengths, by_lengths)(shape, random_outer(shape)) }
  elseif kind == 3 then
    layout = L.causal(with(shape, { offset = pick(0, shape.cols - shape.rows) }))
  elseif kind == 4 then
    layout = problems.random_layout(pick(1, shape.batch), shape.rows, shape.cols, shape.block, 0.8)
  end
  return { layout, layout }
end

local function attends_like(got, want, c)
  c.layout, c.batch, c.heads = want, 2, 2 * want:shape()[1]
  c.kv_heads, c.per = want:shape()[1], "kv_head"
  local p = problems.new(c)
  local wanted = reference(p)
  p.layout = got
  problems.compare(p, problems.run(p), wanted)
end

support.on_each_device("chosen layouts", function(device)
  for name, build in pairs(BUILDERS) do
    case(("from %s equal those from the host"):format(name), function()
      for _ = 1, 40 do
        local shape = random_shape(700)
        assert.equal(build(shape, random_outer(shape)))
      end
    end)

    for _, dtype in ipairs(device == "cpu" and { "f32" } or support.FLOAT_TYPES) do
      case(("from %s serve attention in %s"):format(name, dtype), function()
        for _ = 1, 10 do
          local shape = random_shape(400)
          local got, want = build(shape, random_outer(shape))
          local c = { dtype = dtype, dim = pick(16, 64, 128, 136) }
          c.relative_bias, c.sinks = pick("f32", nil, nil), pick("f32", nil, nil)
          attends_like(got, want, c)
        end
      end)
    end
  end

  case("serve attention over more than 32 tiles a side", function()
    local shape = { batch = 1, rows = 2150, cols = 2200, block = 64 }
    for _, build in ipairs({ by_indices, by_lengths }) do
      local got, want = build(shape, {})
      local p = problems.new({ dtype = "bf16", dim = 16, heads = 1, layout = want })
      local wanted = reference(p)
      p.layout = got
      problems.compare(p, problems.run(p), wanted)
    end
  end)

  case("serve one query a head, and a bias", function()
    local layout = L.select(gk.tensor({ { 2, 0 } }, { dtype = "i32" }), { rows = 1, cols = 150 })
    attends_like(layout, layout:fetch(), { dtype = "f16", dim = 64 })
    attends_like(layout, layout:fetch(), { dtype = "f16", dim = 64, bias = "f32" })
  end)

  case("are layouts like any other", function()
    local function fresh()
      return L.select(gk.tensor({ { 1, -1 }, { 0, 1 } }, { dtype = "i32" }), { block = 16 })
    end
    local want, x = L.from_blocks({ { 0, 1 }, { 1, 1 } }, 16), gk.randn({ 32, 32 })
    local s, path = gk.sparse.from_dense(x, want), os.tmpname()
    assert.same({ 3, 768, true }, { fresh():count(), fresh():elements(), fresh():has(1, 17) })
    assert.equal(tostring(want), tostring(fresh()))
    for _, derive in ipairs({
      function(a)
        return ~a | a:transpose() & a
      end,
      function(a)
        return L.matmul(a, a):reblock(8)
      end,
      function(a)
        return L.stack({ want, a }):narrow(2, 3, 20)
      end,
      function(a)
        gk.save(path, { a = a })
        return gk.load(path).a
      end,
    }) do
      assert.equal(derive(want), derive(fresh()))
    end
    os.remove(path)
    support.close(gk.sparse.from_dense(x, fresh()):blocks(), s:blocks(), 0)
    support.close(gk.sparse.new(s:blocks(), fresh()):to_dense(), s:to_dense(), 0)
    local sampled = gk.sparse.matmul(x, x, { layout = fresh() })
    support.close(sampled:blocks(), gk.sparse.matmul(x, x, { layout = want }):blocks(), 0)
    local on_cpu = x:to("cpu"):reshape({ 1, 1, 32, 32 })
    local y = gk.attention(on_cpu, on_cpu, on_cpu, fresh())
    support.close(y, gk.attention(on_cpu, on_cpu, on_cpu, want), 0)
  end)

  case("of documents cost what a window allows, or with no options what they hold", function()
    local rows = 1 << 17
    local lengths, x = gk.full({ rows // 64 }, 64, { dtype = "i32" }), gk.zeros({ 1, 1, rows, 1 })
    local window = L.window({ rows = rows, left = 63, right = 0 })
    for _, options in ipairs({ { rows = rows }, { within = window } }) do
      options.lengths = lengths
      local before = support.live_bytes()
      gk.reset_peak()
      gk.attention(x, x, x, L.documents(options))
      assert.is_true(gk.memory().peak - before < 40 << 20)
    end
  end)

  case("may be empty", function()
    local none = gk.zeros({ 2, 0 }, { dtype = "i32" })
    assert.equal(0, L.select(none, { block = 16 }):count())
    assert.same({ 1, 0, 0 }, L.select(none:transpose(1, 2)):shape())
    assert.equal(0, L.topk(gk.zeros({ 3, 0, 2 }), { k = 1 }):count())
    assert.equal(0, L.documents({ lengths = none, rows = 40 }):count())
    local layout = L.select(gk.full({ 2, 2 }, -1, { dtype = "i32" }), { block = 16 })
    local x = gk.randn({ 1, 1, 32, 8 })
    local y, ctx = gk.attention.forward(x, x, x, layout)
    for _, result in ipairs({ y, gk.attention.backward(ctx, x) }) do
      support.close(result, gk.zeros(x:shape()), 0)
    end
  end)

  case("report a wrong index or length, and go on", function()
    local x = gk.randn({ 1, 1, 128, 64 }, { dtype = "bf16" })
    local function use(layout)
      gk.attention.backward(select(2, gk.attention.forward(x, x, x, layout)), x)
    end
    for _, index in ipairs({ 2, -2, 1 << 40, math.mininteger }) do
      support.fails(function()
        use(L.select(gk.tensor({ { 0 }, { index } }, { dtype = "i64" })))
      end, ("layout.select: indices holds %d, outside 0 .. 1"):format(index))
    end
    for text, lengths in pairs({
      ["lengths holds -3, which is negative"] = { 5, -3 },
      ["lengths add up to more than the layout's 128 positions"] = { 5, math.maxinteger, 9 },
    }) do
      support.fails(function()
        local tensor = gk.tensor(lengths, { dtype = "i64" })
        use(L.documents({ lengths = tensor, rows = 128, causal = true }))
      end, "layout.documents: " .. text)
    end
    assert.equal(2, L.select(gk.tensor({ { 0 }, { 1 } }, { dtype = "i64" })):count())
  end)

  case("refuse what does not fit", function()
    local indices, causal = gk.zeros({ 2, 3, 1 }, { dtype = "i32" }), L.causal({ rows = 192 })
    refuses("rows = 200 does not fit 3 lists of indices", L.select, indices, { rows = 200 })
    refuses("indices must be i32 or i64, got f32", L.select, indices:to("f32"))
    refuses("within must be a layout, got 3", L.select, indices, { within = 3 })
    local text = "within is [1, 192, 192] in blocks of 64, but the layout is [2, 192, 100]"
    refuses(text, L.select, indices, { within = causal, cols = 100 })
    refuses("within is [3, 192, 192]", L.select, indices, { within = causal:repeat_interleave(3) })
    refuses("cols = 192 does not fit 1 scores", L.topk, indices, { within = causal, k = 1 })
    refuses("within is [1, 192, 192]", L.documents, { lengths = { 5 }, rows = 9, within = causal })
    refuses("rows must be given", L.documents, { lengths = indices[1] })
  end)
end)

describe("documents from an array", function()
  it("take causal and within too", function()
    local window = L.window({ rows = 48, block = 8, left = 9, right = 9 })
    local all = L.documents({ lengths = { 20, 28 }, block = 8 })
    local got = L.documents({ lengths = { 20, 28 }, causal = true, within = window })
    assert.equal(all & window & L.causal({ rows = 48, block = 8 }), got)
  end)
end)

support.on_gpu("a captured chosen layout #graph", function()
  local shape = { batch = 1, rows = 500, cols = 500, block = 64 }

  case("follows new scores, indices and lengths at each replay", function()
    local causal = L.causal(shape)
    local scores, indices = gk.zeros({ 2, 8, 8 }), gk.zeros({ 8, 6 }, { dtype = "i32" })
    local lengths = gk.zeros({ 3 }, { dtype = "i64" })
    local p = problems.new({ dtype = "bf16", dim = 64, layout = causal, relative_bias = "f32" })
    local function choose(where)
      local documents = L.documents({ lengths = lengths:to(where), within = causal })
      local listed = L.select(indices:to(where), { within = documents })
      return L.topk(scores:to(where), { k = 2, per = "row", within = listed })
    end
    local step = gk.capture(function()
      p.layout = choose("cuda")
      return problems.run(p), p.layout
    end)
    for _ = 1, 5 do
      scores:copy_(gk.randn(scores:shape()))
      indices:copy_(gk.randint(8, indices:shape()))
      lengths:copy_(gk.tensor({ math.random(100), 300, math.random(100) }))
      local got, layout = step()
      p.layout = choose("cpu")
      local want = reference(p)
      problems.compare(p, got, want)
      assert.equal(p.layout, layout)
      p.layout = layout
      problems.compare(p, problems.run(p), want)
    end
  end)

  case("makes an earlier ctx stale, and cannot be fetched while it is recorded", function()
    local scores, x = gk.randn({ 2, 2 }), gk.randn({ 1, 1, 128, 8 })
    local step = gk.capture(function()
      return L.topk(scores, { k = 1 })
    end)
    step()
    local _, ctx = gk.attention.forward(x, x, x, step())
    step()
    refuses("layout", gk.attention.backward, ctx, x)
    local layout = step()
    local counting = gk.capture(function()
      return layout:count()
    end)
    counting()
    refuses("fetching a layout that a GPU has chosen cannot be captured", counting)
  end)

  case("leaves a layout that was chosen within it as it was", function()
    local lengths = gk.tensor({ 300, 200 }, { dtype = "i32" })
    local step = gk.capture(function()
      return L.documents({ lengths = lengths, rows = 500, causal = true })
    end)
    step()
    local inner = L.topk(gk.ones({ 8, 8 }), { density = 1, within = step() })
    lengths:fill_(7)
    step()
    assert.equal(L.documents({ lengths = { 300, 200 }, causal = true }), inner)
  end)
end)

mock.repeat_spec("chosen layouts pass these tests on a mock GPU", ".", 10)
