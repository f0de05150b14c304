-- What the specs of attention share: making a problem, running it, and comparing the results.
local assert = require("luassert")
local compare = require("support.compare")
local gemm = require("support.gemm")
local gk = require("gk")

local layouts, TOLERANCE = gk.layout, compare.TOLERANCE

local problems = {}

---@class AttentionProblem
---@field q gk.Tensor
---@field k gk.Tensor
---@field v gk.Tensor
---@field dy gk.Tensor
---@field dlse? gk.Tensor
---@field layout? gk.Layout
---@field options gk.AttentionOptions

---The array has those of NAMES; dbias is its blocks.
---@class AttentionResults
---@field [integer] gk.Tensor
---@field lse? gk.Tensor
---@field dsinks? gk.Tensor
---@field drelative_bias? gk.Tensor
---@field terms? table<string, gk.Tensor> of a reference: the size of what the last two sum

problems.NAMES = { "y", "dq", "dk", "dv", "dbias" }

-- ---- Problems ----

---@return gk.Tensor
function problems.normal(shape, dtype)
  return gk.randn(shape, { dtype = dtype })
end

---The same values, lying in memory as [B, S, H, D].
---@param x gk.Tensor
---@return gk.Tensor
function problems.as_tokens(x)
  return x:transpose(2, 3):clone():transpose(2, 3)
end

-- Whole blocks at random, less a band of elements and some whole rows.
---@param density? number of the blocks; 0.6 by default
---@return gk.Layout
function problems.random_layout(batch, rows, cols, block, density)
  local function shape(more)
    more.rows, more.cols, more.block = rows, cols, block
    return more
  end
  local blocks = layouts.from_function(function()
    return math.random() < (density or 0.6)
  end, shape({ batch = batch }))
  local most_rows = layouts.from_ranges(function(row)
    if row % 37 ~= 5 then
      return 1, cols
    end
  end, shape({}))
  return blocks & most_rows & ~layouts.window(shape({ left = 2, right = 3, offset = 9 }))
end

---`c` has dtype, dim, and a layout or rows and cols. It may have batch, heads, kv_heads, value_dim,
---a `view` for the dense tensors, dlse = true, and the op's options. Of those, `bias`, `sinks` and
---`relative_bias` are dtypes, with a `bias_batch` and a `relative_shape`.
---@param c table
---@return AttentionProblem
function problems.new(c)
  local normal, batch, heads = problems.normal, c.batch or 1, c.heads or 2
  local shape = c.layout and c.layout:shape() or { 1, c.rows, c.cols }
  local function tensor(of_heads, rows, dim)
    local x = normal({ batch, of_heads, rows, dim }, c.dtype)
    return c.view and c.view(x) or x
  end
  local kv_heads, value_dim = c.kv_heads or heads, c.value_dim or c.dim
  local bias = c.bias and normal({ c.bias_batch or shape[1], shape[2], shape[3] }, c.bias)
  local on = bias and (c.layout or layouts.full({ rows = c.rows, cols = c.cols, block = 32 }))
  return {
    q = tensor(heads, shape[2], c.dim),
    k = tensor(kv_heads, shape[3], c.dim),
    v = tensor(kv_heads, shape[3], value_dim),
    dy = tensor(heads, shape[2], value_dim),
    dlse = c.dlse and normal({ batch, heads, shape[2] }) or nil,
    layout = c.layout,
    options = {
      scale = c.scale,
      per = c.per,
      softcap = c.softcap,
      bias = bias and gk.sparse.from_dense(bias, on),
      sinks = c.sinks and normal({ heads }, c.sinks) + 2,
      relative_bias = c.relative_bias
        and normal(c.relative_shape or { heads, 21 }, c.relative_bias),
      relative_first = c.relative_first,
    },
  }
end

-- ---- Running ----

---@param p AttentionProblem
---@return AttentionResults results
---@return string forward_path
---@return string backward_path
function problems.run(p)
  local y, ctx = gk.attention.forward(p.q, p.k, p.v, p.layout, p.options)
  local forward_path = gk.info().last_path
  local dq, dk, dv, dbias, dsinks, drelative =
    gk.attention.backward(ctx, p.dlse and { p.dy, p.dlse } or p.dy)
  local results = { y, dq, dk, dv, dbias and dbias:blocks() }
  results.lse, results.dsinks, results.drelative_bias = ctx.lse, dsinks, drelative
  return results, forward_path, gk.info().last_path
end

---The path of a problem whose views are aligned, unless the forward pass splits its keys.
---@param p AttentionProblem
---@return string
function problems.path(p)
  return gemm.path(p.q:dtype(), p.q:size(4) % 8 == 0 and p.v:size(4) % 8 == 0)
end

-- ---- Comparing ----

-- A few long sums of terms that may cancel. Each term has the rounding error of its query's y.
local function compare_sums(name, got, want, terms, tolerance)
  assert.same(want:shape(), got:shape(), name)
  tolerance = math.max(tolerance, TOLERANCE[got:dtype()])
  local miss = (got:to("cpu", "f32") - want) / (want:abs() + terms * 2 + 1e-30)
  compare.close(miss + 1, gk.ones(want:shape()), tolerance, name)
end

-- The LSE is never rounded to 16 bits. For those types a GPU's tanh is as exact as f16.
local function compare_lse(p, got, want)
  local is_approximate = p.options.softcap and p.q:dtype() ~= "f32" and p.q:device() ~= "cpu"
  local bound = is_approximate and TOLERANCE.f16 or TOLERANCE.f32
  assert.equal("f32", got:dtype())
  compare.close(got, want, { element = bound, l2 = bound, floor = 1 }, "lse")
end

-- A GPU rounds P and dS to 16 bits before the GEMMs that take them, so a result has about three
-- roundings: a relative L2 error of 3e-3 in bf16, and six times that in the worst of 10^8 elements.
--
-- dS = P (dP - dy . y) cancels where a query has few keys, and keeps the rounding error of y. The
-- terms that cancel in a row of dq are as large as that row of y, and in dk as that of dv, times
-- the gain of the scores. Such an error is a product of two random ones and has a longer tail, so
-- what comes from dS has twice the bound for an element.
---@param p AttentionProblem
---@param got AttentionResults
---@param want AttentionResults
function problems.compare(p, got, want)
  local tolerance = TOLERANCE[p.q:dtype()]
  local gain = math.abs(p.options.scale or p.q:size(4) ^ -0.5) * p.v:size(4) ^ 0.5
  local floors = { dq = compare.row_rms(want[1]) * gain, dk = compare.row_rms(want[4]) * gain }
  local checks = {}
  local function add(name, result, wanted)
    local room = (name == "y" or name == "dv") and 2 or 4
    -- The few rows that are far above the rest get less than their share.
    local ceiling = (4 * compare.rms(wanted) + compare.largest(wanted) / 2) / room
    local floor = name:find("bias") and ceiling or floors[name]
    local bounds = { element = room * tolerance, l2 = tolerance, floor = floor, ceiling = ceiling }
    checks[#checks + 1] = { name, result, wanted, bounds }
  end
  for i, wanted in ipairs(want) do
    add(problems.NAMES[i], got[i], wanted)
  end
  for _, name in ipairs({ "dsinks", "drelative_bias" }) do
    if want[name] and want.terms then
      compare_sums(name, got[name], want[name], want.terms[name], tolerance)
    elseif want[name] then
      add(name, got[name], want[name])
    end
  end
  gemm.agree(checks)
  if want.lse then
    compare_lse(p, got.lse, want.lse)
  end
end

---Asserts that two runs have given the same values.
---@param got AttentionResults
---@param want AttentionResults
function problems.same(got, want)
  for key, wanted in pairs(want) do
    compare.close(got[key], wanted, 0, problems.NAMES[key] or key)
  end
end

---Runs a problem, compares it with a reference, and returns what `run` does.
---@param p AttentionProblem
---@param reference fun(p: AttentionProblem): AttentionResults
function problems.verify(p, reference)
  local got, forward_path, backward_path = problems.run(p)
  local want, options = reference(p), p.options
  assert.equal(#want, #got)
  local arguments = { p.q, p.q, p.k, p.v, options.bias }
  arguments.dsinks, arguments.drelative_bias = options.sinks, options.relative_bias
  for key, argument in pairs(arguments) do
    assert.equal(argument:dtype(), got[key]:dtype(), problems.NAMES[key] or key)
  end
  problems.compare(p, got, want)
  return got, forward_path, backward_path
end

return problems
