-- Sparse tensors: conversions, rearrangements, elementwise ops, row ops, gather and scatter.
local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local call, positive, randn, sparse = inputs.call, inputs.positive, inputs.randn, inputs.sparse
local from_dense = gk.sparse.from_dense

local causal = call("layout.causal", { rows = 10, block = 4, batch = 2 })
local window = call("layout.window", { rows = 10, block = 4, left = 2, right = 1 })
local s = sparse(randn({ 2, 10, 10 }), causal)
local indices = sparse(inputs.below(2, { 2, 10, 10 }), causal)

-- The reference of an op whose result is on its first operand's layout, from that of a dense op.
local function on_present(dense_reference)
  return function(first, ...)
    local operands = { first, ... }
    for i, operand in ipairs(operands) do
      operands[i] = gk.type(operand) == "sparse" and operand:to_dense() or operand
    end
    return from_dense(dense_reference(table.unpack(operands)), first:layout())
  end
end

local function elementwise_cases(case)
  local function each_op(ops, arguments, dtypes)
    for _, op in ipairs(ops) do
      local reference = on_present(references.elementwise(op.definition))
      local options = { small = true, reference = reference, dtypes = dtypes }
      case("sparse." .. op.name, arguments, options)
    end
  end
  local above_zero = sparse(positive({ 2, 10, 10 }), causal)
  each_op(references.UNARY, { s })
  each_op(references.UNARY_OF_POSITIVE, { above_zero })
  each_op(references.BINARY, { above_zero, above_zero })
  each_op(references.BITWISE, { indices, 2 }, { "i64" })
  each_op(references.BITWISE_NOT, { indices }, { "i64" })
  local mask = call("sparse.gt", s, 0)
  case("sparse.where", { mask, s, 2 }, { small = true, reference = on_present(gk.where) })
  case("sparse.cast", { s, "bf16" }, { small = true, reference = on_present(gk.cast) })
end

local function transposed(a)
  return from_dense(a:to_dense():transpose(2, 3), a:layout():transpose())
end

local function tiled(a, times)
  local t = a:to_dense()
  for axis, count in ipairs(times) do
    local once = t
    for _ = 2, count do
      t = gk.cat({ t, once }, axis)
    end
  end
  return from_dense(t, a:layout():tile(times))
end

local function adapted(a, layout)
  return from_dense(a:to_dense(), layout)
end

local function rearranging_cases(case)
  case("sparse.new", { randn({ 12, 4, 4 }), causal }, { small = true })
  case("sparse.from_dense", { randn({ 2, 10, 10 }), causal }, { small = true })
  case("sparse.from_dense", { randn({ 10, 10 }), causal }, { small = true })
  case("sparse.to_dense", { s }, { small = true })
  case("sparse.split sparse.merge sparse.repeat_interleave", { s, 2 }, { small = true })
  case("sparse.transpose", { s }, { small = true, reference = transposed })
  case("sparse.tile", { s, { 1, 2, 3 } }, { small = true, reference = tiled })
  case("sparse.adapt", { s, window }, { small = true, reference = adapted })

  -- The sizes and the blocks decide how many bytes a GPU thread moves at a time.
  for _, block in ipairs({ 1, 2, 16 }) do
    for _, size in ipairs({ 32, 34, 36, 37 }) do
      local layout = call("layout.causal", { rows = size, block = block })
      local x = inputs.whole(9, { size, size })
      local words, dtypes = sparse(x, layout), inputs.WORDS
      case("sparse.from_dense", { x, layout }, { dtypes = dtypes })
      case("sparse.to_dense", { words }, { dtypes = dtypes })
      case("sparse.new", { inputs.view(words, "blocks"), layout }, { dtypes = dtypes })
      case("sparse.transpose", { words }, { dtypes = dtypes, reference = transposed })
      case("sparse.tile", { words, { 1, 1, 2 } }, { dtypes = dtypes, reference = tiled })
    end
  end
  local layout = call("layout.causal", { rows = 40, block = 16 })
  case("sparse.new", { randn({ 6, 16, 16 }), layout }, { dtypes = { "f32" } })
end

local ROW_REFERENCES = {}

function ROW_REFERENCES.softmax(a)
  return from_dense(a:to_dense({ fill = -math.huge }):softmax(), a:layout())
end

function ROW_REFERENCES.row_sum(a)
  return a:to_dense():sum(3)
end

function ROW_REFERENCES.row_max(a)
  return a:to_dense({ fill = -math.huge }):max(3)
end

function ROW_REFERENCES.sum(a)
  return a:to_dense():sum()
end

for _, name in ipairs({ "add", "sub", "mul", "div" }) do
  ROW_REFERENCES["row_" .. name] = on_present(function(a, v)
    return gk[name](a, v:reshape({ #v, -1, 1 }))
  end)
end

for _, name in ipairs({ "add", "sub" }) do
  ROW_REFERENCES["broadcast_" .. name] = function(x, y, layout)
    local column, row = x:reshape({ -1, x:size(-1), 1 }), y:reshape({ -1, 1, y:size(-1) })
    return from_dense(gk[name](column, row), layout)
  end
end

local function row_cases(case)
  local function add(names, arguments, is_small)
    for name in names:gmatch("%S+") do
      local options = { small = is_small, reference = ROW_REFERENCES[name] }
      -- The backward pass of a softmax starts from its rounded result.
      options.slack = name == "softmax" and { element = 2 } or nil
      case("sparse." .. name, arguments, options)
    end
  end
  local v = randn({ 2, 10 })
  add("softmax row_sum row_max sum", { s }, true)
  add("row_mul row_div", { s, inputs.positive({ 2, 10 }) }, true)
  add("row_mul", { s, randn({ 1, 10 }) }, true)
  add("row_add row_sub", { s, v }, true)
  add("broadcast_add broadcast_sub", { v, v, causal }, true)
  for _, block in ipairs({ 4, 32 }) do
    local layout = call("layout.causal", { rows = 20, cols = 700, offset = 680, block = block })
    add("softmax row_sum row_max", { sparse(randn({ 20, 700 }), layout) })
    add("broadcast_add", { randn({ 1, 20 }), randn({ 700 }), layout })
  end
end

local function indexing_cases(case)
  local gathered = on_present(gk.gather)
  case("sparse.gather", { s, 3, indices }, { small = true, reference = gathered })
  case("sparse.gather", { s, { row = indices } }, { small = true })
  case("sparse.scatter", { s, 3, indices, causal }, { small = true })
  case("sparse.scatter", { s, { col = indices }, causal }, { small = true })

  local layout, f32 = call("layout.causal", { rows = 40, block = 16 }), { "f32" }
  local values = sparse(randn({ 40, 40 }), layout)
  local index = sparse(inputs.below(40, { 40, 40 }), layout)
  case("sparse.gather", { values, 3, index }, { dtypes = f32, reference = gathered })
  case("sparse.scatter", { values, 3, index, layout, { reduce = "none" } }, { dtypes = f32 })
  case("sparse.scatter", { sparse(inputs.whole(9, { 40, 40 }), layout), 3, index, layout }, {
    dtypes = { "i64", "i32", "u8" },
    reference = function(counts, ...)
      return counts:to("f32"):scatter(...)
    end,
  })
end

-- A dense operand of each shape that broadcasts, on either side.
local function dense_operand_cases(case)
  for _, shape in ipairs({ { 2, 10, 10 }, { 10, 10 }, { 2, 10, 1 }, { 10 }, { 2, 1, 1 }, {} }) do
    local dense = inputs.positive(shape)
    case("sparse.mul", { s, dense }, { small = true, reference = on_present(gk.mul) })
    case("sparse.sub", { dense, s }, {
      gradcheck = true,
      reference = function(a, b)
        return from_dense(a - b:to_dense(), b:layout())
      end,
    })
  end
end

return function(case)
  dense_operand_cases(case)
  elementwise_cases(case)
  rearranging_cases(case)
  row_cases(case)
  indexing_cases(case)
end
