-- What gk.paged_attention does, for a step with many queries, such as a chunk of a prompt. One
-- sequence at a time, the new keys are copied into its pages, and gk.attention reads those. This
-- goes by the lengths on the host, so it cannot be replayed.
local gk, internal = ...
local cached = internal.load("nn/cached_layout")
local check = internal.load("check")

local BLOCK = 128

-- gk.rotary has more options than gk.paged_attention's `rotary`.
local ROTARY_OPTIONS = {}
for name in ("base features frequencies interleaved scale"):gmatch("%S+") do
  ROTARY_OPTIONS[name] = { check.any }
end

---q or k after its norm and its rotation. Tokens stay before heads in memory, as the result's will.
local function prepared(t, norm, options, offset)
  local _, heads, count, size = table.unpack(t:shape())
  local given = type(options.rotary) == "table" and options.rotary or nil
  local turn = check.options("PagedCache:attention", given, ROTARY_OPTIONS)
  turn.offset = offset
  local turned = options.rotary
    and (turn.features or turn.frequencies and 2 * #turn.frequencies or size)
  if norm and turned == size and size & (size - 1) == 0 then
    return internal.normed_rotary(t, norm, options.eps, turn)
  elseif norm then
    t = gk.rms_norm(t:transpose(2, 3), norm, { eps = options.eps }):transpose(2, 3)
  end
  if not options.rotary then
    return t
  end
  local placement = { dtype = t:dtype(), device = t:device() }
  local target = norm and t or gk.empty({ 1, count, heads, size }, placement):transpose(2, 3)
  internal.rotary_into(target, t, turn)
  return target
end

local function last_rows(rows, cols, window, block)
  local shape = { rows = rows, cols = cols, offset = cols - rows, block = block }
  if window >= cols then
    return gk.layout.causal(shape)
  end
  shape.left, shape.right = window - 1, 0
  return gk.layout.window(shape)
end

---The layout of a sequence's last `count` positions, on its keys from `first` on.
local function layout_of(pool, given, first, length, count)
  local cols = length - first
  local own =
    cached(pool, last_rows, count, cols, pool.window or cols, given and given:block() or BLOCK)
  return given and given:narrow(2, length - count + 1, count):narrow(3, first + 1, cols) & own
    or own
end

---Writes a sequence's last positions, and gives all from `first` on.
local function appended(pool, store, sequence, first, new)
  local done, before = 0, sequence.length - new:size(3)
  for _, run in ipairs(pool:runs(store, sequence, before, sequence.length)) do
    run:copy_(new[1]:narrow(2, done + 1, run:size(2)))
    done = done + run:size(2)
  end
  local runs = pool:runs(store, sequence, first, sequence.length)
  return (#runs == 1 and runs[1] or gk.cat(runs, 2)):unsqueeze(1)
end

local function of_row(pool, step, row, keys, values, q, options)
  local sequence, count = step.sequences[row], step.counts[row]
  local function own(t)
    return t:narrow(1, row, 1):narrow(3, step.count - count + 1, count)
  end
  local first, before = pool.held[sequence].first * pool.page, sequence.length - count
  local k =
    appended(pool, keys, sequence, first, prepared(own(options.k), options.k_norm, options, before))
  local v = appended(pool, values, sequence, first, own(options.v))
  local id = ("%p %p %d"):format(pool, options.layout, row)
  step.layouts[id] = step.layouts[id]
    or { layout_of(pool, options.layout, first, sequence.length, count), options.layout }
  local scores = { scale = options.scale, softcap = options.softcap, sinks = options.sinks }
  scores.per = options.per
  return gk.attention(
    prepared(own(q), options.q_norm, options, before),
    k,
    v,
    step.layouts[id][1],
    scores
  )
end

---@param pool gk.PagePool
---@param step gk.CacheStep
---@param keys gk.PageStore
---@param values gk.PageStore
---@param q gk.Tensor
---@param options table of gk.paged_attention, with k and v
---@return gk.Tensor y
return function(pool, step, keys, values, q, options)
  local batch, heads, count = table.unpack(q:shape())
  if batch == 1 then
    return of_row(pool, step, 1, keys, values, q, options)
  end
  local placement = { dtype = q:dtype(), device = q:device() }
  local y = gk.zeros({ batch, count, heads, options.v:size(4) }, placement):transpose(2, 3)
  for row, own in ipairs(step.counts) do
    if own > 0 then
      local mixed <close> = gk.scope(of_row, pool, step, row, keys, values, q, options)
      y:narrow(1, row, 1):narrow(3, count - own + 1, own):copy_(mixed)
    end
  end
  return y
end
