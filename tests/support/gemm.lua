-- What the specs of gmm, group_gemm and moe share: operands, a dense reference, and a way to
-- compare many results at once.
local assert = require("luassert")
local busted = require("busted")
local compare = require("support.compare")
local gk = require("gk")

local gemm = {}

gemm.ACTIVATIONS = { "relu", "sigmoid", "silu", "gelu" }

-- A test with its own seed, so that stale memory never holds its answer, and its own scope.
function gemm.case(name, body)
  busted.it(name, function()
    local seed = 0
    for _, byte in ipairs({ name:byte(1, -1) }) do
      seed = (seed * 31 + byte) % 1000003
    end
    math.randomseed(seed)
    gk.seed(seed)
    gk.scope(body)
  end)
end

-- Eighths in -1 .. 1. Their products add up exactly in f32, in any order. With `k`, a power of two
-- scales them so that the results of a GEMM with that K are near 1.
function gemm.random(shape, dtype, k)
  local halvings = math.floor(math.log(math.max(k or 1, 8) / 8, 4))
  return gk.randint(17, shape, { dtype = dtype }):sub_(8):mul_(2 ^ -halvings / 8)
end

-- A list of `count` times the value, or of value(i).
function gemm.repeated(count, value)
  local list = {}
  for i = 1, count do
    list[i] = type(value) == "function" and value(i) or value
  end
  return list
end

-- ---- Views with the values of `t` ----

-- Columns of a wider tensor, with NaN on both sides.
function gemm.sliced(t, before, after)
  local shape = t:shape()
  shape[#shape] = before + shape[#shape] + after
  return gk.full(shape, 0 / 0, { dtype = t:dtype() }):narrow(-1, before + 1, t:size(-1)):copy_(t)
end

-- A contiguous view that starts `offset` elements into a vector, with NaN on both sides.
function gemm.shifted(t, offset)
  return gemm.sliced(t:reshape({ -1 }), offset, 8):reshape(t:shape())
end

function gemm.column_major(t)
  return t:transpose(-1, -2):clone():transpose(-1, -2)
end

-- ---- The reference ----

-- act(a b^T + bias), and its gradients, from dense ops in f32. The activation's input and its
-- gradient are rounded to the operands' type, in which a backward pass holds them.
function gemm.linear(a, b, bias, act, dy)
  local dtype, dz = a:dtype(), dy
  a, b = a:to("f32"), b:to("f32")
  local y = gk.matmul(a, b, { trans_b = true })
  if bias then
    y:add_(bias)
  end
  if act then
    local _, ctx = gk[act].forward(y:to(dtype))
    y, dz = gk[act](y), gk[act].backward(ctx, dy)
  end
  dz = dz:to("f32")
  return y, gk.matmul(dz, b), gk.matmul(dz, a, { trans_a = true }), bias and dz:sum(1)
end

-- ---- Comparing ----

local MOST_REPORTED = 6

-- A GEMM on these operands sums exactly, so its large rows earn no more room than a typical one.
local function find_fault(got, want, tolerance)
  local typical = compare.rms(want)
  if typical ~= typical or typical == math.huge then
    return "the reference is not finite"
  elseif type(tolerance) ~= "table" then
    tolerance = { element = tolerance, l2 = tolerance, ceiling = typical }
  end
  return compare.fault(got, want, tolerance)
end

-- support.close for each {name, got, want, tolerance?}, with one message for all that fail. `got`
-- must be nil where `want` is, and finite elsewhere.
function gemm.agree(checks, tolerance)
  local faults = {}
  for _, check in ipairs(checks) do
    local name, got, want = check[1], check[2], check[3]
    assert.equal(gk.type(want), gk.type(got), name)
    local fault = want and gk.scope(find_fault, got, want, check[4] or tolerance)
    faults[#faults + 1] = fault and name .. ": " .. fault
  end
  if #faults > 0 then
    local listed = table.concat(faults, "\n", 1, math.min(#faults, MOST_REPORTED))
    error(("%s%d of %d results\n%s"):format(compare.MISMATCH, #faults, #checks, listed), 2)
  end
end

-- Up to six roundings to 16 bits lie between the arguments and a result, which makes a relative L2
-- error near 5e-3 in bf16. The router's gradient has more, since the gates' gradients cancel.
local ELEMENT = { f32 = 5e-5, f16 = 8e-3, bf16 = 6e-2 }
local L2 = { f32 = 1e-5, f16 = 2e-3, bf16 = 1.5e-2 }

-- Compares each {name, got, want} of an expert layer in `dtype`. `slack` multiplies an element's
-- bound. A token's or an expert's row may be one such cancelled sum times a vector, so every row
-- has the bound of a typical one.
function gemm.agree_as_experts(checks, dtype, slack)
  for _, check in ipairs(checks) do
    local typical, element = compare.rms(check[3]), ELEMENT[dtype] * (slack or 1)
    check[4] = { element = element, l2 = L2[dtype], floor = typical, ceiling = typical }
  end
  gemm.agree(checks)
end

-- Asserts that `run` returns a list of tensors with the same values each time.
function gemm.repeats_exactly(times, run)
  local first = run()
  for time = 2, times do
    gk.scope(function()
      local checks = {}
      for i, t in ipairs(run()) do
        checks[i] = { ("result %d of run %d"):format(i, time), t, first[i] }
      end
      gemm.agree(checks, 0)
    end)
  end
end

-- The kernels that a GEMM should take. `aligned`: all its rows start at multiples of 16 bytes. On
-- Hopper a grouped GEMM copies its operands so that they do, unless it gathers them.
function gemm.path(dtype, aligned)
  local best = gk.info().path
  return best == "hopper" and not (aligned and dtype ~= "f32") and "portable" or best
end

return gemm
