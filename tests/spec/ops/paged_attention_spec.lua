-- gk.paged_attention. support.paged has its definition, and fills all that it must not read with
-- NaN. A GPU has one kernel for 16-bit rows on 16 bytes, and another for the rest. With one query
-- and no list of blocks, the first also takes the steps before the attention.
local gemm = require("support.gemm")
local gk = require("gk")
local paged = require("support.paged")
local support = require("support")

local case, close, refuses = gemm.case, support.close, support.refuses
local pick = support.pick
local attend, verify = gk.paged_attention, paged.verify

local EDGES = { 0, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129 }
local RAGGED = { 3, 2100, 0, 513, 64 }

local with = support.merged

-- Verifies a case on each of a GPU's kernels, with one query and with several. Its options may be
-- a function of the case.
local function on_each_kernel(c)
  for _, kernel in ipairs({
    { dtype = "bf16", queries = 1 },
    { dtype = "f16", queries = 5, size = 128 },
    { dtype = "f32", queries = 1, size = 32 },
    { dtype = "bf16", queries = 7, size = 20 },
  }) do
    local each = with(with({ heads = 4, kv_heads = 2, size = 64 }, kernel), c)
    each.options = type(c.options) == "function" and c.options(each) or c.options
    verify(each)
  end
end

-- Whole, partial and absent blocks, also past the diagonal, and rows with nothing.
local function random_layout(batch, rows, block)
  local side, on_cpu = -(-rows // block), { device = "cpu" }
  local of_row = gk.idiv(gk.arange(rows, on_cpu), block)
  local kinds = gk.randint(3, { batch, side, side }, on_cpu)
  kinds = kinds:index_select(2, of_row):index_select(3, of_row)
  local is_idle = gk.randint(12, { batch, rows, 1 }, on_cpu):eq(0)
  local has_bit = gk.randint(2, { batch, rows, rows }, on_cpu):eq(0)
  return gk.layout.from_mask(kinds:eq(2) | kinds:eq(1) & has_bit & ~is_idle, block)
end

-- With -1, repeats, and blocks past the query.
local function random_blocks(c, block, count)
  local shape = { #c.lengths, c.kv_heads, c.queries, count }
  local ends = gk.idiv(gk.tensor(c.lengths, { dtype = "i64" }), block) + 3
  local most = math.max(math.max(table.unpack(c.lengths)) - 1, 0) // block
  local blocks = gk.randint(1 << 20, shape) % ends:reshape({ -1, 1, 1, 1 }) - 1
  return blocks:minimum(most):to(pick("i32", "i64"))
end

local function random_case()
  local c = { dtype = pick("bf16", "bf16", "f16", "f32"), kv_heads = pick(1, 2, 3) }
  c.heads, c.queries = c.kv_heads * pick(1, 2, 4, 8, math.random(20)), pick(1, 1, math.random(40))
  c.size = pick(64, 128, 8 * math.random(32), 2 * math.random(40))
  c.value_size = pick(c.size, c.size, 8 * math.random(32), math.random(70))
  c.page, c.appends = pick(1, 16, 32, 128, math.random(100)), pick(true, true, false)
  c.norms, c.sinks = pick(nil, "qk", "q", "k"), pick(nil, nil, "f32", c.dtype)
  c.pools = pick("plain", "plain", "tokens", "joint", "unaligned")
  c.rows = pick("plain", "fused", "fused", "strided", "unaligned")
  local list = pick(nil, nil, nil, "layout", "blocks")
  c.lengths = gemm.repeated(math.random(4), function()
    return math.random(0, pick(40, 200, list == "layout" and 200 or 1200))
  end)
  local turn = { features = 2 * math.random(c.size // 2), interleaved = pick(true, false) }
  local o = { rotary = pick(nil, true, turn), window = pick(nil, nil, math.random(300)) }
  o.scale, o.softcap = pick(nil, nil, -0.07), pick(nil, nil, nil, 2)
  if list == "layout" then
    o.per = pick("head", "kv_head")
    local batch = o.per == "kv_head" and c.kv_heads or c.heads <= 8 and pick(1, c.heads) or 1
    o.layout = random_layout(batch, 200, 1 << math.random(0, 7))
  elseif list == "blocks" then
    o.block = 1 << math.random(4, 7)
    o.blocks = random_blocks(c, o.block, math.random(12))
  end
  c.options = o
  return c
end

support.on_each_device("paged attention", function()
  for _, dtype in ipairs(support.FLOAT_TYPES) do
    case("follows its definition at the edges of tiles and pages, in " .. dtype, function()
      for _, queries in ipairs({ 1, 3 }) do
        local c = { dtype = dtype, queries = queries, lengths = EDGES }
        verify(with(c, { appends = false }))
        verify(with(c, { norms = "qk", options = { rotary = true }, rows = "fused", page = 32 }))
      end
    end)

    case("takes thousands of keys beside a few, in " .. dtype, function()
      local c = { dtype = dtype, heads = 8, kv_heads = 1, size = 128, page = 128 }
      verify(with(c, { lengths = { 1, 5000, 0, 1024, 1025, 40 }, options = { rotary = true } }))
      verify(with(c, { lengths = { 2049, 7 }, queries = 4, gain = 4 }))
    end)
  end

  for _, sizes in ipairs({
    { 1, 1 },
    { 8, 8 },
    { 21, 13 },
    { 40, 72 },
    { 64, 8 },
    { 64, 256 },
    { 80, 80 },
    { 96, 96 },
    { 128, 64 },
    { 136, 136 },
    { 192, 128 },
    { 255, 250 },
    { 256, 256 },
  }) do
    case(("takes keys of %d and values of %d"):format(sizes[1], sizes[2]), function()
      local c = { size = sizes[1], value_size = sizes[2], lengths = { 600, 33, 2 }, norms = "qk" }
      c.options = { rotary = c.size > 1 and { features = c.size // 2 * 2 } }
      for i, dtype in ipairs({ "bf16", "f16", "f32", "bf16" }) do
        verify(with(c, { dtype = dtype, queries = i % 2 == 1 and 1 or 2 * i }))
      end
    end)
  end

  for _, group in ipairs({ 1, 2, 3, 5, 7, 8, 12, 15, 16, 17, 20, 33, 70 }) do
    case(("takes %d heads on a key head"):format(group), function()
      local c = { heads = 2 * group, lengths = { 300, 0, 17 }, sinks = "f32", norms = "qk" }
      on_each_kernel(with(c, { options = { rotary = true } }))
    end)
  end

  for _, queries in ipairs({ 2, 4, 8, 9, 15, 16, 17, 33, 40, 150 }) do
    case(("takes %d queries, of which some are padding"):format(queries), function()
      local c = { queries = queries, lengths = { queries, queries - 1, 1, queries + 1, 0, 600 } }
      verify(with(c, { heads = 2, options = { rotary = true } }))
      verify(with(c, { dtype = "f16", heads = 6, size = 128, options = { window = 20 } }))
      verify(with(c, { dtype = "f32", size = 24, appends = false }))
    end)
  end

  case("takes a batch of 300", function()
    local lengths = gemm.repeated(300, function(b)
      return b == 200 and 1500 or math.random(0, 40)
    end)
    verify({ lengths = lengths, options = { rotary = true } })
    verify({ lengths = lengths, queries = 2, dtype = "f32", size = 8, heads = 1, kv_heads = 1 })
  end)

  case("takes one long sequence, and a table far wider than its sequences", function()
    verify({ lengths = { 20001 }, heads = 4, kv_heads = 1, page = 64, gain = 2 })
    on_each_kernel({ lengths = { 70, 1 }, width = 5000 })
  end)

  case("gives 0 for a batch of empty slots", function()
    on_each_kernel({ lengths = { 0, 0 }, sinks = "f32" })
  end)

  for _, page in ipairs({ 1, 2, 3, 7, 8, 24, 100, 256 }) do
    case(("takes pages of %d"):format(page), function()
      on_each_kernel({ page = page, lengths = { page, page + 1, 2 * page - 1, 530 } })
    end)
  end

  case("takes a plain cache as a page for each sequence, and a full table", function()
    on_each_kernel({ page = 700, width = 1, lengths = { 700, 699, 1, 0 } })
    on_each_kernel({ page = 16, width = 4, lengths = { 64, 49 } })
  end)

  for _, name in ipairs({ "tokens", "joint", "unaligned" }) do
    case(("uses pools that lie as %s in place"):format(name), function()
      on_each_kernel({ pools = name, lengths = { 150, 16 }, options = { rotary = true } })
    end)
  end

  for _, name in ipairs({ "fused", "strided", "unaligned" }) do
    case(("takes q, k and v that are %s"):format(name), function()
      on_each_kernel({ rows = name, lengths = { 150, 3 } })
      on_each_kernel({ rows = name, lengths = { 150, 3 }, norms = "qk" })
    end)
  end

  for _, window in ipairs({ 1, 2, 16, 33, 128, 1000, 2100, math.maxinteger }) do
    case(("sees a window of %d"):format(window), function()
      on_each_kernel({ lengths = RAGGED, options = { window = window } })
    end)
  end

  for name, c in pairs({
    ["sinks in f32"] = { sinks = "f32" },
    ["sinks in bf16, with a window"] = { sinks = "bf16", options = { window = 5 } },
    ["a softcap"] = { gain = 3, options = { softcap = 4 } },
    ["a softcap and sinks"] = { sinks = "f16", options = { softcap = 30, scale = 0.3 } },
    ["a negative scale"] = { sinks = "f32", options = { scale = -0.2 } },
    ["a scale of 0"] = { options = { scale = 0 } },
    ["only a norm of q"] = { norms = "q", appends = false, gain = 5 },
    ["only a norm of k"] = { norms = "k", options = { eps = 0.5 } },
  }) do
    case("takes " .. name, function()
      on_each_kernel(with(c, { lengths = { 3, 700, 0, 64 } }))
    end)
  end

  case("takes sinks of any size, and scores far beyond the range of exp", function()
    local sinks = gk.tensor({ -math.huge, -1e4, 0, 1e4 })
    on_each_kernel({ lengths = { 700, 0, 2 }, options = { sinks = sinks } })
    verify({ lengths = RAGGED, gain = 64 })
    verify({ lengths = RAGGED, gain = 64, queries = 3, dtype = "f16", sinks = "f32" })
  end)

  case("takes the weights of norms in another dtype and with any stride", function()
    on_each_kernel({
      lengths = { 40, 9 },
      options = function(c)
        local weights = (gk.rand({ c.size, 2 }) + 1):to(c.dtype == "f32" and "f16" or "f32")
        weights = weights:transpose(1, 2)
        local sinks = gk.randn({ 4, 2 }):transpose(1, 2)[1]
        return { q_norm = weights[1], k_norm = weights[2], sinks = sinks }
      end,
    })
  end)

  for name, rotation in pairs({
    ["another base"] = { base = 1e6 },
    ["some features"] = { features = 12 },
    ["one pair"] = { features = 2 },
    ["interleaved pairs"] = { interleaved = true },
    ["some interleaved pairs, scaled"] = { interleaved = true, features = 16, scale = 1.25 },
    ["a table in f64"] = { frequencies = "f64", scale = 0.75 },
    ["a table in f32, interleaved"] = { frequencies = "f32", interleaved = true },
  }) do
    case("rotates by " .. name, function()
      local rotary = with(rotation, {})
      rotary.frequencies = rotary.frequencies and gk.rand({ 7 }):to(rotary.frequencies)
      local c = { lengths = { 1, 300, 32 }, options = { rotary = rotary } }
      on_each_kernel(with(c, { norms = "qk" }))
      on_each_kernel(with(c, { appends = false }))
    end)
  end

  case("rotates at a position past 100,000", function()
    local c = { lengths = { 100003 }, size = 8, heads = 1, kv_heads = 1, page = 4096 }
    verify(with(c, { options = { rotary = true, window = 9 } }))
  end)

  for shift = 0, 7 do
    case(("sees a layout in blocks of %d"):format(1 << shift), function()
      local c = { lengths = { 300, 0, 129, 2, 256 }, norms = "qk" }
      local layout = random_layout(1, 300, 1 << shift)
      on_each_kernel(with(c, { options = { layout = layout, rotary = true } }))
      on_each_kernel(with(c, { sinks = "f32", options = { layout = layout, window = 70 } }))
    end)
  end

  for per, batch in pairs({ head = 6, kv_head = 2 }) do
    case(("sees a layout for each %s"):format(per), function()
      for _, block in ipairs({ 4, 64 }) do
        local options = { layout = random_layout(batch, 150, block), per = per }
        on_each_kernel({ heads = 6, lengths = { 150, 64, 1 }, options = options })
      end
    end)
  end

  case("sees a layout that is larger than the table, not square, or empty", function()
    local layout = gk.layout.window({ rows = 90, cols = 500, left = 20, right = 50, block = 16 })
    on_each_kernel({ lengths = { 48, 30 }, width = 3, options = { layout = layout } })
    local none = gk.layout.from_mask(gk.zeros({ 50, 50 }), 16)
    on_each_kernel({ lengths = { 48, 30 }, sinks = "f32", options = { layout = none } })
  end)

  for _, block in ipairs({ 8, 16, 32, 64, 128 }) do
    case(("sees a layout that the device chose, in blocks of %d"):format(block), function()
      local side = -(-300 // block)
      local indices = gk.randint(side + 1, { 2, side, 4 }) - 1
      local layout = gk.layout.select(indices, { rows = 300, block = block })
      local options = { layout = layout, per = "kv_head" }
      on_each_kernel({ lengths = { 300, 131, 20 }, options = options })
    end)
  end

  case("sees documents whose lengths are on the device", function()
    local lengths = gk.tensor({ 70, 0, 130, 100 }, { dtype = "i32" })
    local layout = gk.layout.documents({ lengths = lengths, rows = 300 })
    on_each_kernel({ lengths = { 300, 73, 200, 70 }, options = { layout = layout } })
  end)

  for _, block in ipairs({ 16, 32, 64, 128 }) do
    case(("sees selected blocks of %d"):format(block), function()
      for _, count in ipairs({ 1, 5, 40 }) do
        on_each_kernel({
          lengths = { 900, 0, 130, 4 },
          page = 24,
          options = function(c)
            local o = { blocks = random_blocks(c, block, count), block = block, rotary = true }
            return with(o, { window = count == 5 and 400 or nil })
          end,
        })
      end
    end)
  end

  case("still appends with no selected block", function()
    for _, count in ipairs({ 0, 3 }) do
      local blocks = gk.full({ 2, 2, 1, count }, -1, { dtype = "i32" })
      verify({ lengths = { 70, 1 }, options = { blocks = blocks } })
    end
  end)

  case("merges splits in which every key is masked", function()
    for _, key in ipairs({ 0, 1400, 2990 }) do
      -- Row 2950 puts every block into the list of the queries' rows, which have one key or none.
      local layout = gk.layout.from_ranges(function(row)
        if row >= 2990 then
          return key, key + 1
        end
        return 0, row == 2950 and 3000 or 0
      end, { rows = 3000, block = 128 })
      on_each_kernel({ lengths = { 3000, 2980 }, options = { layout = layout } })
    end
    on_each_kernel({
      lengths = { 3000, 3000 },
      options = function(c)
        local blocks = gk.full({ 2, 2, c.queries, 60 }, -1, { dtype = "i32" })
        blocks[1]:narrow(3, 31, 1):fill_(7)
        blocks[2]:narrow(3, 20, 41):fill_(46)
        return { blocks = blocks }
      end,
    })
  end)

  for round = 1, 6 do
    case("follows its definition in random cases, round " .. round, function()
      for _ = 1, 15 do
        verify(random_case())
      end
    end)
  end

  case("gives the same bits again, and then needs no k and v", function()
    for _, c in ipairs({ {}, { queries = 6 }, { dtype = "f32" } }) do
      local p = paged.new(with(c, { lengths = RAGGED, options = { rotary = true } }))
      local y, keys = paged.run(p), p.keys:clone()
      for _ = 1, 3 do
        close(paged.run(p), y, 0)
      end
      p.options.k, p.options.v = nil, nil
      close(paged.run(p), p.want, paged.bounds(y:dtype()))
      close(p.keys, keys, 0)
    end
  end)

  case("leaves q, k and v as they are, and lays y out for joining the heads", function()
    for _, queries in ipairs({ 1, 3 }) do
      local c = { lengths = { 9, 40 }, queries = queries, norms = "qk", value_size = 24 }
      local p = paged.new(with(c, { options = { rotary = true } }))
      local y = paged.run(p)
      assert.same({ 2, 4, queries, 24 }, y:shape())
      y:transpose(2, 3):reshape({ -1 }):fill_(1) -- which reaches y only if it is a view
      close(y, gk.ones(y:shape()), 0)
      close(p.q, p.query, 0)
      close(p.options.k, p.new[1], 0)
      close(p.options.v, p.new[2], 0)
    end
  end)

  case("takes a table and lengths in i64, strided or as arrays", function()
    local p = paged.new({ lengths = { 40, 0, 17 } })
    paged.check(p, attend(p.q, p.keys, p.values, p.table, p.case.lengths, p.options))
    p.pages = gemm.column_major(p.pages)
    p.lengths = gk.stack({ p.lengths, p.lengths }, 2):transpose(1, 2)[1]
    paged.check(p, paged.run(p))
  end)

  case("lets sequences share pages, also of a pool that cannot be written", function()
    local p = paged.new({ lengths = { 100 }, appends = false })
    local function thrice(t)
      return t:expand(with(t:shape(), { 3 }))
    end
    local y = attend(thrice(p.q), p.keys, p.values, thrice(p.pages), thrice(p.lengths))
    close(y, thrice(p.want), paged.bounds("bf16"))
    local pool = gk.randn({ 1, 2, 1, 64 }, { dtype = "bf16" })
    local wide = pool:expand({ 9, 2, 16, 64 })
    close(attend(p.q, wide, wide, p.pages, p.lengths), pool:index_select(2, { 0, 0, 1, 1 }))
    local new = { k = pool, v = pool }
    refuses("keys is an expanded view", attend, p.q, wide, wide, p.pages, p.lengths, new)
  end)

  case("reads new rows that lie in the pools before it writes there", function()
    local keys, values = gk.randn({ 1, 1, 8, 8 }), gk.randn({ 1, 1, 8, 8 })
    local k, v, before = values:narrow(3, 2, 4), keys:narrow(3, 2, 4), keys:clone()
    local q, old_k, old_v = keys:narrow(3, 1, 4), k:clone(), v:clone()
    local y = attend(q, keys, values, { { 0 } }, { 4 }, { k = k, v = v })
    close(y, gk.attention(before:narrow(3, 1, 4), old_k, old_v, gk.layout.causal({ rows = 4 })))
    close(keys:narrow(3, 1, 4), old_k, 0)
    close(values:narrow(3, 1, 4), old_v, 0)
  end)

  case("counts as a write to the pools only if there are k and v", function()
    local p = paged.new({ lengths = { 5 }, dtype = "f32" })
    local _, ctx = gk.sin.forward(p.values)
    attend(p.q, p.keys, p.values, p.pages, p.lengths)
    gk.sin.backward(ctx, p.values)
    paged.run(p)
    refuses("written to in place", gk.sin.backward, ctx, p.values)
  end)

  case("takes no sequences and no queries", function()
    local pool = gk.ones({ 1, 1, 4, 8 })
    for _, shape in ipairs({ { 0, 2, 1, 8 }, { 3, 2, 0, 8 } }) do
      local pages = gk.zeros({ shape[1], 1 }, { dtype = "i32" })
      assert.same(shape, attend(gk.ones(shape), pool, pool, pages, pages:squeeze(2)):shape())
    end
  end)

  case("follows growing lengths and new pages in a graph", function()
    local starts, steps, page = { 0, 100, 500, 1010 }, 24, 16
    local batch, total = #starts, starts[#starts] + steps
    local width, x = -(-total // page), {}
    for i, heads in ipairs({ 4, 2, 2 }) do
      x[i] = gk.randn({ batch, heads, total, 64 }, { dtype = "bf16" })
    end
    local function exact(t, turns)
      t = t:to("cpu")
      return (turns and gk.rotary(t) or t):to("f32")
    end
    local causal = gk.layout.causal({ rows = total })
    local want = gk.attention(exact(x[1], true), exact(x[2], true), exact(x[3]), causal)
    local keys = gk.full({ (batch + 1) * width, 2, page, 64 }, 0 / 0, { dtype = "bf16" })
    local values, pages = keys:clone(), gk.arange(batch * width):reshape({ batch, width }):to("i32")
    local function call(rows, table_rows, lengths)
      local options = { k = rows[2], v = rows[3], rotary = true }
      return attend(rows[1], keys, values, table_rows, lengths, options)
    end
    for b = 2, batch do
      local prompt = gemm.repeated(3, function(i)
        return x[i]:narrow(1, b, 1):narrow(3, 1, starts[b])
      end)
      local y = call(prompt, pages:narrow(1, b, 1), { starts[b] })
      close(y[1], want[b]:narrow(2, 1, starts[b]), paged.bounds("bf16"))
    end

    local lengths = gk.tensor(starts, { dtype = "i32" })
    local rows = gemm.repeated(3, function(i)
      return x[i]:narrow(3, 1, 1):clone()
    end)
    local step = gk.capture(function()
      return call(rows, pages, lengths:add_(1))
    end)
    for number = 1, steps do
      if number == 10 then -- the third sequence starts again, on other pages
        starts[3] = 0
        lengths:narrow(1, 3, 1):fill_(0)
        pages[3]:copy_(gk.arange(width) + batch * width)
      end
      local wanted = {}
      for b = 1, batch do
        starts[b] = starts[b] + 1
        wanted[b] = want[b]:narrow(2, starts[b], 1)
        for i = 1, 3 do
          rows[i][b]:copy_(x[i][b]:narrow(2, starts[b], 1))
        end
      end
      close(step(), gk.stack(wanted, 1), paged.bounds("bf16"), "step " .. number)
    end
  end)

  case("follows a layout and blocks in a graph, also those that the graph chooses", function()
    local p = paged.new({ lengths = { 250, 90 }, appends = false, queries = 2 })
    local indices = gk.zeros({ 16, 3 }, { dtype = "i32" })
    local blocks, fixed = gk.zeros({ 2, 2, 2, 3 }, { dtype = "i64" }), random_layout(1, 256, 8)
    local function run()
      local chosen, ys = gk.layout.select(indices, { rows = 256, block = 16 }), {}
      for i, o in ipairs({ { layout = chosen }, { layout = fixed }, { blocks = blocks } }) do
        ys[i] = attend(p.q, p.keys, p.values, p.pages, p.lengths, o)
      end
      return gk.cat(ys, 1)
    end
    local step = gk.capture(run)
    for _ = 1, 4 do
      indices:copy_(gk.randint(8, { 16, 3 }))
      blocks:copy_(gk.randint(4, blocks:shape()))
      p.lengths:sub_(13)
      close(step(), run(), 0)
    end
  end)

  for _, kernel in ipairs({ {}, { queries = 3 }, { dtype = "f32" } }) do
    local title = ("%s, %d queries"):format(kernel.dtype or "bf16", kernel.queries or 1)

    -- The second of three sequences gets a wrong value. The others' rows must still be written.
    local function reports(text, make_options, spoil)
      local c = with(kernel, { lengths = { 40, 600, 9 }, width = 40 })
      c.options = make_options and make_options(c.queries or 1)
      local p = paged.new(c)
      local values = p.values:clone()
      local blocks = p.options.blocks
      local good = { p.pages:clone(), p.lengths:clone(), blocks and blocks:clone() }
      local is_absent = spoil(p)
      support.fails(function()
        paged.run(p)
      end, "paged_attention: " .. text)
      local is_kept = gk.zeros({ #values, 1, 1, 1 }, { dtype = "bool", device = "cpu" })
      is_kept[p.table[2][38] + 1]:fill_(is_absent or false)
      close(p.values:to("cpu"), gk.where(is_kept, values:to("cpu"), p.after[2]), 0)
      p.pages, p.lengths, p.options.blocks = table.unpack(good)
      paged.check(p, paged.run(p))
    end

    case("reports a wrong length and goes on, in " .. title, function()
      for _, length in ipairs({ -1, 641, 0x7FFFFFFF, -0x80000000 }) do
        reports(("lengths holds %d, outside 0 .. 640"):format(length), nil, function(p)
          p.lengths:narrow(1, 2, 1):fill_(length)
          return true
        end)
      end
      reports("lengths holds 2147483647, outside 0 .. 640", nil, function(p)
        p.lengths = gk.tensor({ 40, (1 << 32) + 600, 9 }, { dtype = "i64" })
        return true
      end)
      reports("lengths holds 611, outside 0 .. 610", function()
        return { layout = gk.layout.causal({ rows = 610 }) }
      end, function(p)
        p.lengths:narrow(1, 2, 1):fill_(611)
        return true
      end)
    end)

    case("reports a wrong page and goes on, in " .. title, function()
      for entry, page in pairs({ [1] = -1, [20] = 44, [37] = -0x80000000, [38] = 0x7FFFFFFF }) do
        reports(("pages holds %d, outside 0 .. 43"):format(page), nil, function(p)
          p.pages[2]:narrow(1, entry, 1):fill_(page)
          return entry == 38
        end)
      end
    end)

    case("reports a wrong block and goes on, in " .. title, function()
      for _, block in ipairs({ -2, 10, 0x7FFFFFFF }) do
        reports(("blocks holds %d, outside 0 .. 9"):format(block), function(queries)
          return { blocks = gk.randint(10, { 3, 2, queries, 4 }):to("i32") }
        end, function(p)
          p.options.blocks[2][2]:narrow(2, 3, 1):fill_(block)
        end)
      end
    end)
  end

  case("refuses what does not fit, and writes nothing then", function()
    local p = paged.new({ lengths = { 5, 20 }, size = 8, queries = 2, dtype = "f32" })
    local q, keys, k, before = p.q, p.keys, p.options.k, p.values:clone()
    local function refused(text, changes, options)
      local a = with({ q = q, keys = keys, values = p.values, pages = p.pages }, changes)
      options = with(p.options, options or {})
      options.k, options.v = options.k or nil, options.v or nil
      refuses(text, attend, a.q, a.keys, a.values, a.pages, a.lengths or p.lengths, options)
    end
    local function option(text, options)
      refused(text, {}, options)
    end
    refused("q must have 4 axes", { q = q[1] })
    refused("q is f32, but keys is bf16", { keys = keys:to("bf16") })
    refused("the head size must agree", { q = q:narrow(4, 1, 4) })
    refused("the 2 heads of keys do not divide the 3 heads of q", { q = q:narrow(2, 1, 3) })
    refused("q must have a head", { q = q:narrow(2, 1, 0) })
    refused("values must have shape [5, 2, 16, 8]", { values = keys:narrow(3, 1, 8):clone() })
    refused("keys must not be empty", { keys = keys:narrow(1, 1, 0) })
    refused("contiguous features, got a stride of 16", { keys = gemm.column_major(keys) })
    refused("keys and values are the same memory", { values = keys })
    refused("pages must be i32 or i64, got f32", { pages = p.pages:to("f32") })
    refused("pages must have shape [2, 3], got [1, 3]", { pages = p.pages:narrow(1, 1, 1) })
    refused("pages must have a column", { pages = p.pages:narrow(2, 1, 0) })
    refused("lengths must have shape [2], got [3]", { lengths = { 1, 2, 3 } })
    option("k and v go together, but there is only k", { v = false })
    option("k must have shape [2, 2, 2, 8], got [2, 2, 1, 8]", { k = k:narrow(3, 1, 1) })
    option("q is f32, but v is f16", { v = k:to("f16") })
    option("q_norm must have shape [8], got [4]", { q_norm = gk.ones({ 4 }) })
    option("there is a k_norm, but no k", { k = false, v = false, k_norm = gk.ones({ 8 }) })
    option("eps must be finite and not negative, got -1", { eps = -1 })
    option("rotary must be a boolean or a table, got 10000", { rotary = 10000 })
    option('unknown option "offset"', { rotary = { offset = 1 } })
    option("rotary.features must be even and from 2 to q's 8", { rotary = { features = 10 } })
    option("rotary.scale must be above 0", { rotary = { scale = -1 } })
    option("softcap must be positive", { softcap = -1 })
    option("sinks must have shape [4], got [2]", { sinks = gk.ones({ 2 }) })
    option("window must be at least 1, got 0", { window = 0 })
    option("window must be at least 1, got -3", { window = -3 })
    option('got "batch"', { per = "batch" })
    local pair = gk.layout.causal({ rows = 20, batch = 2 })
    local blocks = gk.zeros({ 2, 2, 2, 1 }, { dtype = "i32" })
    option('a batch of 2, but with per = "head" it must be 1 or 4', { layout = pair })
    option("both a layout and blocks", { layout = pair, per = "kv_head", blocks = blocks })
    option("blocks must have shape [2, 2, 2, 1]", { blocks = blocks:narrow(2, 1, 1) })
    option("block must be a power of two from 16 to 128, got 8", { blocks = blocks, block = 8 })
    option("block is 32, but there are no blocks", { block = 32 })
    close(p.values, before, 0)
  end)
end)

describe("paged attention on the CPU", function()
  case("gives a sequence the same bits in any batch", function()
    gk.set_device("cpu")
    for _, queries in ipairs({ 1, 20 }) do
      local p = paged.new({ lengths = RAGGED, queries = queries, appends = false })
      local y = paged.run(p)
      for b = 1, #RAGGED do
        local q, pages = p.q:narrow(1, b, 1), p.pages:narrow(1, b, 1)
        close(attend(q, p.keys, p.values, pages, { RAGGED[b] })[1], y[b], 0)
      end
    end
  end)

  case("takes a long list of blocks in about the time of its keys", function()
    gk.set_device("cpu")
    local count, block = 2048, 128
    local q, pool = gk.ones({ 1, 1, 1, 4 }), gk.ones({ 1, 1, count * block, 4 })
    local function seconds(options)
      local least = math.huge
      for _ = 1, 3 do
        local start = os.clock()
        attend(q, pool, pool, { { 0 } }, { count * block }, options)
        least = math.min(least, os.clock() - start)
      end
      return least
    end
    local all = gk.arange(count):reshape({ 1, 1, 1, count })
    local ratio = seconds({ blocks = all, block = block }) / seconds({})
    assert.is_true(ratio < 6, ratio)
  end)
end)
