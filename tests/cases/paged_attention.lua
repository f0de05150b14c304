local gk = require("gk")
local inputs = require("support.inputs")

local call, positive, randn = inputs.call, inputs.positive, inputs.randn

-- A GPU rounds P, and every device rounds q and k after their steps.
local SLACK = { element = 3 }

-- gk.attention on each sequence's gathered keys. No length is below the number of queries.
local function reference(q, keys, values, pages, lengths, options)
  local o, count, ys = options or {}, q:size(3), {}
  for b, length in ipairs(lengths:totable()) do
    local old = length - count
    local function new_rows(x, norm)
      x = norm and gk.rms_norm(x, norm) or x
      return (o.rotary and gk.rotary(x, { offset = old }) or x):narrow(1, b, 1)
    end
    local function gathered(pool)
      local rows = pool:index_select(1, pages[b]):transpose(1, 2)
      return rows:reshape({ 1, pool:size(2), -1, pool:size(4) }):narrow(3, 1, length)
    end
    local k, v = gathered(keys), gathered(values)
    if o.k then
      k:narrow(3, old + 1, count):copy_(new_rows(o.k, o.k_norm))
      v:narrow(3, old + 1, count):copy_(o.v:narrow(1, b, 1))
    end
    local band = gk.layout.window({ rows = length, left = (o.window or length) - 1, right = 0 })
    local layout, scores = band:narrow(2, old + 1, count), { softcap = o.softcap, sinks = o.sinks }
    ys[b] = gk.attention(new_rows(q, o.q_norm), k, v, layout, scores)
  end
  return gk.cat(ys, 1)
end

-- The sequences take the pages in turn, from the last.
local function page_table(batch, width)
  local count = batch * width
  return (count - 1 - gk.arange(count)):reshape({ width, batch }):transpose(1, 2):to("i32"):clone()
end

return function(case)
  -- Two key heads. `s` has heads, queries, size, value_size, page and lengths.
  local function add(s, options, settings)
    local batch, value_size = #s.lengths, s.value_size or s.size
    local width = -(-math.max(table.unpack(s.lengths)) // s.page)
    if s.appends then
      options.k = randn({ batch, 2, s.queries, s.size })
      options.v = randn({ batch, 2, s.queries, value_size })
      options.q_norm, options.k_norm = positive({ s.size }), positive({ s.size })
      options.rotary = true
    end
    settings.slack = SLACK
    settings.reference = not (options.layout or options.blocks) and reference or nil
    case("paged_attention", {
      randn({ batch, s.heads, s.queries, s.size }),
      randn({ batch * width, 2, s.page, s.size }),
      randn({ batch * width, 2, s.page, value_size }),
      call(page_table, batch, width),
      call("tensor", s.lengths, { dtype = "i32" }),
      options,
    }, settings)
  end

  local function tiny(appends)
    return { heads = 4, queries = 2, size = 8, page = 4, lengths = { 7, 3 }, appends = appends }
  end
  add(tiny(true), { window = 5, softcap = 3, sinks = randn({ 4 }) }, { small = true })
  add(tiny(), { layout = call("layout.causal", { rows = 8, block = 4 }) }, { small = true })
  add(tiny(), { blocks = inputs.below(1, { 2, 2, 2, 1 }), block = 16 }, { small = true })

  -- One query and several, in each size of a GPU's tiles and in an odd one.
  for i, size in ipairs({ 64, 128, 256, 22 }) do
    for _, queries in ipairs({ 1, 5 }) do
      local s = { heads = 8, queries = queries, size = size, page = 16, appends = true }
      s.lengths = { 700, 5, 33 }
      add(s, {}, { dtypes = { i % 2 == 0 and "f16" or "bf16", size == 64 and "f32" or nil } })
    end
  end

  local function sparse()
    return { heads = 4, queries = 2, size = 64, page = 32, lengths = { 600, 40 }, appends = true }
  end
  local chosen = call("layout.select", inputs.below(38, { 4, 38, 9 }), { rows = 600, block = 16 })
  add(sparse(), { layout = chosen }, { dtypes = { "bf16" } })
  add(sparse(), { blocks = inputs.below(10, { 2, 2, 2, 9 }, "i32") }, { dtypes = { "bf16" } })
end
