-- Problems for the small-batch kernels, and their definitions by dense ops in f32.
--
-- The operands are those of gemm.random, so sums are exact in any order. A product therefore has
-- only one right result, and every path chooses the same experts.
local compare = require("support.compare")
local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local random = gemm.random

local gemv = {}

---@param words string
---@return table<string, boolean>
local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

-- Whether every GPU's shared memory holds so many rows of a product's input.
local function fits(rows, k)
  return k % 8 == 0 and (gk.device() == "cpu" or rows * k <= 32768)
end

-- Steps that run apart round their results.
local function bounds(dtype, is_fused, want)
  local bound = support.TOLERANCE[dtype]
  return is_fused and bound or { element = 4 * bound, l2 = 2 * bound, floor = compare.rms(want) }
end

-- ---- The block around a layer ----

-- The words "norm", "eps", "residual" and "scale" ask for those options, and "f32" for small
-- tensors of that dtype.
local function block_options(dtype, has, rows, n, k)
  return {
    norm = has.norm and random({ k }, has.f32 and "f32" or dtype) or nil,
    eps = has.eps and 7 or nil,
    residual = has.residual and random({ rows, n }, dtype) or nil,
    residual_scale = has.scale and -0.5 or nil,
  }
end

local function normed(x, o)
  local wide = x:to("f32")
  if not o.norm then
    return wide
  end
  local rms = ((wide * wide):mean(-1, { keepdim = true }) + (o.eps or 1e-5)):sqrt()
  return (wide / rms * o.norm:to("f32")):to(x:dtype()):to("f32")
end

local function finished(y, o)
  return y * (o.residual_scale or 1) + (o.residual and o.residual:to("f32") or 0)
end

local function swiglu(h, o)
  local half, limit = h:size(-1) / 2, o.swiglu_limit or 1e30
  local gate, value = h:narrow(-1, 1, half):minimum(limit), h:narrow(-1, half + 1, half)
  return gate
    * (gate * (o.swiglu_alpha or 1)):sigmoid()
    * (value:clamp(-limit, limit) + (o.swiglu_shift or 0))
end

-- ---- gk.fused_linear ----

---@param words string those of block_options, "bias" and "swiglu"
function gemv.linear_problem(dtype, rows, n, k, words)
  local has = set_of(words)
  local outputs, options = has.swiglu and 2 * n or n, block_options(dtype, has, rows, n, k)
  options.bias = has.bias and random({ outputs }, has.f32 and "f32" or dtype) or nil
  options.swiglu = has.swiglu
  local x = random({ rows, k }, dtype)
  if has.norm then -- each row gets a scale of its own
    x:mul_((2 ^ (gk.arange(rows) % 4):to(dtype)):unsqueeze(2))
  end
  return { x = x, weight = random({ outputs, k }, dtype, k), options = options }
end

function gemv.linear_definition(p)
  local o = p.options
  local y = gk.matmul(normed(p.x, o), p.weight:to("f32"), { trans_b = true })
  y = o.bias and y + o.bias:to("f32") or y
  return finished(o.swiglu and swiglu(y, o) or y, o)
end

---Compares y, or else a new call's result, with the definition.
function gemv.check_linear(p, name, y)
  local o, dtype, want = p.options, p.x:dtype(), gemv.linear_definition(p)
  local rows = p.x:numel() / p.x:size(-1)
  local is_fused = dtype ~= "f32" and rows <= 8 and fits(rows, p.x:size(-1)) and not p.is_apart
  y = y or gk.fused_linear(p.x, p.weight, o)
  assert(y:dtype() == dtype, "the result has another dtype")
  if is_fused and not (o.norm or o.swiglu) then
    return support.close(y, want:to(dtype), 0, name)
  end
  support.close(y, want, bounds(dtype, is_fused and want:numel() > 16, want), name)
end

-- ---- gk.experts and gk.moe ----

---@param sizes integer[] tokens, width, hidden, experts and top_k
---@param words string "up_bias", "down_bias", "clamp", "f32", and for gk.moe those of block_options
function gemv.experts_problem(dtype, sizes, words)
  local has, tokens, width, hidden, experts, top_k = set_of(words), table.unpack(sizes)
  local options, small = block_options(dtype, has, tokens, width, width), has.f32 and "f32" or dtype
  options.up_bias = has.up_bias and random({ experts, 2 * hidden }, small) or nil
  options.down_bias = has.down_bias and random({ experts, width }, small) or nil
  if has.clamp then
    options.swiglu_alpha, options.swiglu_limit, options.swiglu_shift = 1.702, 0.7, 1
  end
  return {
    x = random({ tokens, width }, dtype),
    ids = (gk.randint(experts + 1, { tokens, top_k }) - 1):to("i32"),
    weights = random({ tokens, top_k }, small),
    up = random({ experts, 2 * hidden, width }, dtype, width),
    down = random({ experts, width, hidden }, dtype, hidden),
    options = options,
  }
end

---@param words string also "router_bias", "choice_bias" and "f32_router"
---@param rules table? of gk.route
function gemv.moe_problem(dtype, sizes, words, rules)
  local has, p = set_of(words), gemv.experts_problem(dtype, sizes, words)
  local tokens, width, _, experts, top_k = table.unpack(sizes)
  p.router, p.ids, p.weights =
    random({ experts, width }, has.f32_router and "f32" or dtype, width), nil, nil
  p.rules = { top_k = top_k, choice_bias = has.choice_bias and random({ experts }, "f32") or nil }
  for key, value in pairs(rules or {}) do
    p.rules[key] = value
  end
  for key, value in pairs(p.rules) do
    p.options[key] = value
  end
  p.options.router_bias = has.router_bias and random({ experts }, has.f32 and "f32" or dtype) or nil
  if has.norm then -- a row of one magnitude has an exact norm: with eps, it is 3/4 of the weight
    local magnitudes = has.eps and 3 or (gk.arange(tokens) + 1):to(dtype):unsqueeze(2)
    p.x = (p.x:ge(0):to(dtype) * 2 - 1) * magnitudes
  end
  return p
end

function gemv.run_experts(p, how)
  if p.router then
    return (how and gk.moe[how] or gk.moe)(p.x, p.router, p.up, p.down, p.options)
  end
  return (how and gk.experts[how] or gk.experts)(p.x, p.ids, p.weights, p.up, p.down, p.options)
end

-- One choice after another, so that it reads no other expert.
function gemv.experts_definition(p)
  local o, ids, weights = p.options, p.ids, p.weights
  local x = normed(p.x, o)
  if p.router then
    local logits = gk.matmul(x, p.router:to("f32"), { trans_b = true })
    weights, ids = gk.route(logits + (o.router_bias and o.router_bias:to("f32") or 0), p.rules)
  end
  local function product(stack, biases, id, row)
    local y = gk.matmul(stack[id + 1]:to("f32"), row)
    return biases and y + biases[id + 1]:to("f32") or y
  end
  local y, factors = gk.zeros(x:shape()), weights:totable()
  for token, chosen in ipairs(ids:totable()) do
    for choice, id in ipairs(chosen) do
      if id >= 0 then
        gk.scope(function()
          local s = swiglu(product(p.up, o.up_bias, id, x[token]), o):to(p.x:dtype()):to("f32")
          y[token]:add_(product(p.down, o.down_bias, id, s) * factors[token][choice])
        end)
      end
    end
  end
  return finished(y, o)
end

---Compares y, or else a new plain call's result, with the definition.
function gemv.check_experts(p, name, y)
  local dtype, want, tokens = p.x:dtype(), gemv.experts_definition(p), #p.x
  local rows = tokens * (p.options.top_k or p.ids:size(2))
  local is_fused = tokens <= 8
    and rows <= 128
    and fits(tokens, p.x:size(2))
    and fits(rows, p.down:size(3))
  y = y or gemv.run_experts(p)
  assert(y:dtype() == dtype, "the result has another dtype")
  support.close(y, want, bounds(dtype, is_fused and dtype ~= "f32" and not p.is_apart, want), name)
end

return gemv
