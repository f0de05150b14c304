-- Problems for gk.paged_attention, and its definition in dense f32 ops on the CPU.
--
-- A problem has NaN in the rows of padding and wherever the pools hold no key that a query sees,
-- and -1 for each page that is neither seen nor written. So a kernel that reads too much fails.
local compare = require("support.compare")
local gemm = require("support.gemm")
local gk = require("gk")
local inputs = require("support.inputs")

local paged = {}

local NAN, CPU = 0 / 0, { device = "cpu" }

---@class PagedCase
---@field lengths integer[]
---@field dtype? string bf16 by default
---@field heads? integer
---@field kv_heads? integer
---@field queries? integer
---@field size? integer
---@field value_size? integer
---@field page? integer
---@field width? integer of the table; by default one more than the longest sequence needs
---@field appends? boolean whether there are k and v; true by default
---@field norms? string "q", "k" or "qk"
---@field sinks? string their dtype
---@field gain? number multiplies q
---@field pools? string a key of POOLS
---@field rows? string a key of ROWS
---@field options? table further options of the op, with tensors on the default device

local DEFAULTS = { dtype = "bf16", heads = 4, kv_heads = 2, queries = 1, size = 64, page = 16 }

local function on_cpu(t, dtype)
  return t and t:to("cpu", dtype or "f32")
end

local function random(shape, dtype)
  return gk.randn(shape, { device = "cpu", dtype = dtype })
end

local function shuffled(count)
  local list = {}
  for i = 1, count do
    local j = math.random(i)
    list[i] = list[j]
    list[j] = i - 1
  end
  return list
end

-- ---- The definition ----

-- Sequence b's queries that are not padding, along the third axis.
local function real_rows(t, b, count)
  return t:narrow(1, b, 1):narrow(3, t:size(3) - count + 1, count)
end

-- bool [H, count, length]: the keys that each of the last `count` positions sees.
local function seen_keys(p, b, length, count)
  local c, o = p.case, p.options
  local keys = gk.arange(length, CPU)
  local distances = keys:narrow(1, length - count + 1, count):unsqueeze(-1) - keys
  local seen = (distances:ge(0) & distances:lt(o.window or length)):unsqueeze(1)
  if o.layout then
    seen = seen & p.mask:narrow(2, length - count + 1, count):narrow(3, 1, length)
  elseif o.blocks then
    local blocks = real_rows(on_cpu(o.blocks, "i64"), b, count)[1]:unsqueeze(-1)
    seen = seen & blocks:eq(gk.idiv(keys, o.block or 64)):sum(3):gt(0)
  end
  return seen:index_select(1, gk.idiv(gk.arange(c.heads, CPU), c.heads // seen:size(1)))
end

-- The norm and the rotation, rounded once.
local function after_steps(p, x, norm, first)
  local o, y = p.options, on_cpu(x)
  if norm then
    y = gk.rms_norm(y, on_cpu(on_cpu(norm, x:dtype())), { eps = o.eps })
  end
  if o.rotary then
    local rotary = { offset = first }
    for key, value in pairs(o.rotary == true and {} or o.rotary) do
      rotary[key] = gk.type(value) and value:to("cpu") or value
    end
    y = gk.rotary(y, rotary)
  end
  return y:to(x:dtype())
end

-- q is [H, count, D], and k and v are [Hkv, length, .].
local function attend(p, q, k, v, seen)
  local c, o = p.case, p.options
  local function grouped(t)
    return t:reshape({ c.kv_heads, -1, t:size(-1) })
  end
  local scores = gk.matmul(grouped(on_cpu(q)), on_cpu(k), { trans_b = true }):reshape(seen:shape())
  scores = scores * (o.scale or c.size ^ -0.5)
  scores = o.softcap and (scores / o.softcap):tanh() * o.softcap or scores
  scores = gk.where(seen, scores, -math.huge)
  local sinks = o.sinks and on_cpu(o.sinks):reshape({ -1, 1, 1 }) or -math.huge
  local base = scores:max(-1, { keepdim = true }):maximum(sinks):maximum(-1e30)
  local weights = (scores - base):exp()
  local total = weights:sum(-1, { keepdim = true }) + (sinks - base):exp()
  local y = gk.matmul(grouped(weights / total:maximum(1e-30)), on_cpu(v))
  return y:reshape({ c.heads, -1, c.value_size })
end

-- ---- How tensors lie in memory ----

local function as_tokens(t)
  return t:transpose(2, 3):clone():transpose(2, 3)
end

local function shifted(t)
  return gemm.sliced(t, 1, 2)
end

local function each(view)
  return function(a, b, c)
    return view(a), b and view(b), c and view(c)
  end
end

local POOLS = {
  plain = each(function(t)
    return t:clone()
  end),
  tokens = each(as_tokens),
  unaligned = each(shifted),
  joint = function(keys, values)
    local both = gk.cat({ keys, values }, 4)
    return both:narrow(4, 1, keys:size(4)), both:narrow(4, keys:size(4) + 1, values:size(4))
  end,
}

local ROWS = {
  plain = POOLS.plain,
  unaligned = each(shifted),
  strided = each(gemm.column_major),
  -- Parts of one projection's result.
  fused = function(...)
    local parts, flat = { ... }, {}
    for i, t in ipairs(parts) do
      flat[i] = t:transpose(2, 3):reshape({ t:size(1), t:size(3), -1 })
    end
    local all, first = gk.cat(flat, 3), 1
    for i, t in ipairs(parts) do
      local columns = all:narrow(3, first, flat[i]:size(3))
      parts[i] = columns:reshape({ t:size(1), t:size(3), t:size(2), -1 }):transpose(2, 3)
      first = first + flat[i]:size(3)
    end
    return table.unpack(parts)
  end,
}

-- ---- Problems ----

local function options_for(c)
  local o = {}
  for key, value in pairs(c.options or {}) do
    o[key] = value
  end
  for name in (c.norms or ""):gmatch(".") do
    if name == "q" or c.appends then
      o[name .. "_norm"] = (gk.rand({ c.size }) + 0.5):to(c.dtype)
    end
  end
  o.sinks = c.sinks and (gk.randn({ c.heads }) * 2 + 1):to(c.sinks) or o.sinks
  return o
end

-- Computes a sequence's result, and gives its keys and values their places in the pools.
local function add_sequence(p, b, free)
  local c, length = p.case, p.case.lengths[b]
  local count = math.min(c.queries, length)
  local old, seen = c.appends and length - count or length, seen_keys(p, b, length, count)
  local is_read = seen:reshape({ c.kv_heads, -1, length }):sum(2):gt(0)
  local is_used = is_read:sum(1):gt(0):totable()
  local history = {}
  for i, size in ipairs({ c.size, c.value_size }) do
    history[i] = random({ c.kv_heads, length, size }, c.dtype)
  end
  if c.appends then
    local k = after_steps(p, real_rows(p.new[1], b, count), p.options.k_norm, old)
    history[1]:narrow(2, old + 1, count):copy_(k[1])
    history[2]:narrow(2, old + 1, count):copy_(real_rows(p.new[2], b, count)[1])
  end
  local q = after_steps(p, real_rows(p.query, b, count), p.options.q_norm, length - count)
  real_rows(p.want, b, count)[1]:copy_(attend(p, q[1], history[1], history[2], seen))

  local sources, rows = p.sources, p.table[b]
  for position = 0, length - 1 do
    if is_used[position + 1] or position >= old then
      local entry = position // c.page + 1
      rows[entry] = rows[entry] >= 0 and rows[entry] or table.remove(free)
      sources[rows[entry] * c.page + position % c.page + 1] = p.row_count + position
    end
  end
  p.row_count = p.row_count + length
  local is_new = gk.arange(length, CPU):ge(old)
  table.insert(p.is_new, is_new)
  for i = 1, 2 do
    local kept = gk.where((is_read | is_new):unsqueeze(-1), history[i], NAN)
    table.insert(p.histories[i], kept)
  end
end

---A problem on the default device, with the result and the pools that the op should leave.
---@param c PagedCase
---@return table
function paged.new(c)
  setmetatable(c, { __index = DEFAULTS })
  c.value_size, c.appends = c.value_size or c.size, c.appends ~= false
  local batch, page_count, longest = #c.lengths, 2, 0
  for _, length in ipairs(c.lengths) do
    page_count, longest = page_count - (-length // c.page), math.max(longest, length)
  end
  local function rows(heads, size)
    local lengths = gk.tensor(c.lengths, CPU):reshape({ -1, 1, 1, 1 })
    local is_padding = (c.queries - gk.arange(c.queries, CPU)):unsqueeze(-1):to("f32"):gt(lengths)
    return gk.where(is_padding, NAN, random({ batch, heads, c.queries, size }, c.dtype))
  end
  local p = { case = c, options = options_for(c), query = rows(c.heads, c.size) * (c.gain or 1) }
  p.new = { rows(c.kv_heads, c.size), rows(c.kv_heads, c.value_size) }
  p.want = gk.zeros({ batch, c.heads, c.queries, c.value_size }, CPU)
  p.mask = p.options.layout and p.options.layout:to_mask({ device = "cpu" })

  -- Each place of the pools takes a row of the joined histories, the first of which is NaN.
  p.sources, p.row_count = gemm.repeated(page_count * c.page, 0), 1
  p.is_new, p.histories = { gk.zeros({ 1 }, { dtype = "bool", device = "cpu" }) }, {}
  for i, size in ipairs({ c.size, c.value_size }) do
    p.histories[i] = { gk.full({ c.kv_heads, 1, size }, NAN, { dtype = c.dtype, device = "cpu" }) }
  end
  p.table = gemm.repeated(batch, function()
    return gemm.repeated(c.width or 1 - (-longest // c.page), -1)
  end)
  local free = shuffled(page_count)
  for b, length in ipairs(c.lengths) do
    if length > 0 then
      add_sequence(p, b, free)
    end
  end

  local device = gk.device()
  local sources = gk.tensor(p.sources, { dtype = "i64", device = "cpu" })
  p.is_written = gk.cat(p.is_new, 1):index_select(1, sources):reshape({ -1, 1, c.page, 1 })
  local before = {}
  p.after = {}
  for i, history in ipairs(p.histories) do
    local pool = gk.cat(history, 2):index_select(2, sources)
    p.after[i] = pool:reshape({ c.kv_heads, page_count, c.page, -1 }):transpose(1, 2)
    before[i] = gk.where(p.is_written, NAN, p.after[i]):to(device)
  end
  p.keys, p.values = POOLS[c.pools or "plain"](before[1], before[2])
  local lay_out = ROWS[c.rows or "plain"]
  local q, k, v = lay_out(p.query:to(device), p.new[1]:to(device), p.new[2]:to(device))
  p.q, p.options.k, p.options.v = q, c.appends and k or nil, c.appends and v or nil
  p.pages = gk.tensor(p.table, { dtype = "i32" })
  p.lengths = gk.tensor(c.lengths, { dtype = "i32" })
  return p
end

---@return gk.Tensor y
function paged.run(p)
  return gk.paged_attention(p.q, p.keys, p.values, p.pages, p.lengths, p.options)
end

---The bounds for a result. As in gk.attention, a GPU rounds P before it weighs the values.
---@return Bounds
function paged.bounds(dtype)
  return { element = 2 * compare.TOLERANCE[dtype] }
end

---Compares the pools, of which only rows of k that took a step may differ at all, and then y.
function paged.check(p, y)
  local keys, o = p.keys:to("cpu"), p.options
  if o.k and (o.k_norm or o.rotary) then
    local function written(t)
      return gk.where(p.is_written, t, NAN)
    end
    compare.close(written(keys), written(p.after[1]), nil, "the new keys")
    keys = gk.where(p.is_written, p.after[1], keys)
  end
  compare.close(keys, p.after[1], 0, "keys")
  compare.close(p.values:to("cpu"), p.after[2], 0, "values")
  compare.close(y, p.want, paged.bounds(p.case.dtype), "y")
  local is_empty = p.want:abs():max(-1, { keepdim = true }):eq(0)
  compare.close(gk.where(is_empty, y:to("cpu"), 0), p.want * 0, 0, "y of queries with no key")
end

---Runs a case and checks it. A failure's message describes the case.
---@param c PagedCase
function paged.verify(c)
  gk.scope(function()
    local p = paged.new(c)
    local ok, problem = pcall(paged.check, p, paged.run(p))
    if not ok then
      local lengths = table.concat(c.lengths, " ", 1, math.min(#c.lengths, 12))
      error(("%s\nin %s with lengths %s"):format(problem, inputs.describe(c), lengths), 0)
    end
  end)
end

return paged
