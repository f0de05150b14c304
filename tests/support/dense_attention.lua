-- Attention with every option and its gradients, out of dense ops in f32 on the CPU.
local gk = require("gk")

local sparse = gk.sparse

local function on_cpu(x)
  return x and x:to("cpu"):to("f32")
end

---For each head of the whole batch, fn(b, h). All count from 0.
---@return gk.Tensor
local function for_heads(p, fn)
  local heads, list = p.q:size(2), {}
  for n = 0, p.q:size(1) * heads - 1 do
    list[n + 1] = fn(n // heads, n % heads)
  end
  return gk.tensor(list, { dtype = "i64" })
end

local function entries_of(p, count)
  local per, heads = p.options.per or "head", p.q:size(2)
  local width = per == "kv_head" and p.k:size(2) or heads
  return for_heads(p, function(b, h)
    local own = h // (heads // width)
    if count == p.q:size(1) * width then
      return b * width + own
    end
    return count == 1 and 0 or per == "batch" and b or own
  end)
end

---The gradient of x:index_select(1, index), where x has `count` entries.
local function summed(dx, index, count)
  local chosen = gk.arange(count):reshape({ count, 1 }):eq(index):to("f32")
  local shape = dx:shape()
  local sums = gk.matmul(chosen, dx:reshape({ #index, -1 }))
  shape[1] = count
  return sums:reshape(shape)
end

---[Sq, Sk]: the column of the relative bias for each score.
local function relative_columns(p)
  local rows, cols, length = p.q:size(3), p.k:size(3), p.options.relative_bias:size(2)
  local positions = gk.arange(rows):reshape({ rows, 1 }) + (cols - rows)
  local first = p.options.relative_first or -((length - 1) // 2)
  return (gk.arange(cols) - positions - first):clamp(0, length - 1):to("i64")
end

---[B H, Sq, Sk] to [B H, Sq, n]: each query's sums for the columns of the relative bias.
local function by_column(x, columns, length)
  local one_hot = columns:reshape({ #columns, -1, 1 }):eq(gk.arange(length)):to("f32")
  return gk.matmul(x:transpose(1, 2), one_hot):transpose(1, 2)
end

---`f` gets what the backward pass needs. Heads of the whole batch are the first axis throughout.
local function forward(p, f)
  local options, count = p.options, p.q:size(1) * p.q:size(2)
  local scores = gk.matmul(f.q, f.k, { trans_b = true }) * f.scale
  if options.softcap then
    f.ratio = (scores / options.softcap):tanh()
    scores = f.ratio * options.softcap
  end
  if options.bias then
    scores = scores + on_cpu(options.bias):to_dense():index_select(1, f.entries)
  end
  if options.relative_bias then
    f.columns = relative_columns(p)
    f.table_rows = for_heads(p, function(_, h)
      return h % options.relative_bias:size(1)
    end)
    local tables = on_cpu(options.relative_bias):index_select(1, f.table_rows)
    scores = scores + tables:index_select(2, f.columns:reshape({ -1 })):reshape(scores:shape())
  end
  if f.layout then
    local present = sparse.from_dense(gk.ones(f.layout:shape()), f.layout):to_dense()
    scores = gk.where(present:index_select(1, f.entries):gt(0), scores, -math.huge)
  end
  local sinks = on_cpu(options.sinks) or gk.full({ p.q:size(2) }, -math.huge)
  sinks = sinks:index_select(1, f.heads):reshape({ count, 1, 1 })
  local all = gk.cat({ scores, sinks:expand({ count, p.q:size(3), 1 }) }, 3)
  local is_empty = all:max(3, { keepdim = true }):eq(-math.huge)
  local weights = gk.where(is_empty, 0, all:softmax())
  f.P, f.P_sink = weights:narrow(3, 1, p.k:size(3)), weights:narrow(3, p.k:size(3) + 1, 1)
  f.y, f.lse = gk.matmul(f.P, f.v), all:logsumexp(3)
end

local function backward(p, f)
  local options, count, rows = p.options, #f.q, p.q:size(3)
  local dy = on_cpu(p.dy):reshape(f.y:shape())
  local dlse = p.dlse and on_cpu(p.dlse):reshape({ count, rows, 1 }) or 0
  local products = dy * f.y
  local delta = products:sum(3, { keepdim = true }) - dlse
  local size = ((products * products):sum(3, { keepdim = true }) + dlse * dlse):sqrt()
  local dS = f.P * (gk.matmul(dy, f.v, { trans_b = true }) - delta)
  local ddots = (f.ratio and dS * (1 - f.ratio * f.ratio) or dS) * f.scale
  local function key_gradient(left, right, like)
    local each = gk.matmul(left, right, { trans_a = true })
    return summed(each, f.key_heads, p.k:size(1) * p.k:size(2)):reshape(like:shape())
  end
  local results = {
    f.y:reshape(p.dy:shape()),
    gk.matmul(ddots, f.k):reshape(p.q:shape()),
    key_gradient(ddots, f.q, p.k),
    key_gradient(f.P, dy, p.v),
    lse = f.lse:reshape({ p.q:size(1), p.q:size(2), rows }),
    terms = {},
  }
  if options.bias then
    results[5] = sparse.from_dense(summed(dS, f.entries, f.layout:shape()[1]), f.layout):blocks()
  end
  if options.sinks then
    local function total(x)
      return summed(x:sum(2), f.heads, p.q:size(2)):reshape({ -1 })
    end
    results.dsinks = -total(f.P_sink * delta)
    results.terms.dsinks = total((f.P_sink * size) ^ 2):sqrt()
  end
  if options.relative_bias then
    local length = options.relative_bias:size(2)
    local function total(x)
      return summed(x:sum(2), f.table_rows, options.relative_bias:size(1))
    end
    local squares = (by_column(f.P, f.columns, length) * size) ^ 2
      + by_column(dS * dS, f.columns, length)
    results.drelative_bias = total(by_column(dS, f.columns, length))
    results.terms.drelative_bias = total(squares):sqrt()
  end
  return results
end

local function both_passes(p)
  local group = p.q:size(2) // p.k:size(2)
  local f = { layout = p.options.bias and p.options.bias:layout() or p.layout }
  f.scale = p.options.scale or p.q:size(4) ^ -0.5
  f.entries = f.layout and entries_of(p, f.layout:shape()[1])
  f.heads = for_heads(p, function(_, h)
    return h
  end)
  f.key_heads = for_heads(p, function(b, h)
    return b * p.k:size(2) + h // group
  end)
  for _, name in ipairs({ "q", "k", "v" }) do
    local x = on_cpu(p[name]):reshape({ -1, p[name]:size(3), p[name]:size(4) })
    f[name] = name == "q" and x or x:index_select(1, f.key_heads)
  end
  forward(p, f)
  return backward(p, f)
end

---@param p AttentionProblem
---@return AttentionResults
return function(p)
  local device = gk.device()
  gk.set_device("cpu")
  local results = both_passes(p)
  gk.set_device(device)
  return results
end
