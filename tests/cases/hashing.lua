-- The hashing loss, and binary codes.
local gk = require("gk")
local inputs = require("support.inputs")

local below, call, randn = inputs.below, inputs.call, inputs.randn

-- A GPU splits each value into two 16-bit terms, which leaves it a relative error of 8e-6, and the
-- gradient is a difference between the positives and the negatives.
local SPLIT_TERMS = { element = 2, l2 = 4, cancels = true }

local function pack_codes(x)
  local bits = x:narrow(3, 2, 1):gt(x:narrow(3, 1, 1)):reshape({ #x, -1 }):to("i64")
  return gk.shl(bits, gk.arange(x:size(2))):sum(2)
end

local function unpack_codes(codes, bits)
  local set = gk.band(gk.shr(codes:reshape({ -1, 1, 1 }), gk.arange(bits):reshape({ -1, 1 })), 1)
  return gk.cat({ 1 - set, set }, 3):to("f32")
end

local function share_a_bit(a, b)
  return gk.band(a:reshape({ #a, 1, -1 }), b:reshape({ #b, -1 })):ne(0):sum(3):gt(0)
end

local function gather_lse(x, codes, x_labels, code_labels, options)
  local states = unpack_codes(codes, x:size(2)):reshape({ #codes, -1 })
  local centred = (x - x:mean(3, { keepdim = true })):reshape({ #x, -1 })
  local z = gk.matmul(centred, states, { trans_b = true })
  local is_positive = options and share_a_bit(x_labels, code_labels)
    or x_labels:reshape({ -1, 1 }):eq(code_labels)
  local negatives = gk.where(is_positive, 0, z:exp()):sum(2)
  local positives = gk.where(is_positive, (-z):exp(), 0):sum(2)
  return (1 + negatives * positives / is_positive:sum(2):maximum(1)):log()
end

local function hamming_distances(queries, codes, k)
  local differing = gk.bxor(queries:reshape({ -1, 1 }), codes):reshape({ -1, 1 })
  local counts = gk.band(gk.shr(differing, gk.arange(64)), 1):sum(2)
  return -(-counts):reshape({ #queries, -1 }):topk(k)
end

-- For each length of code, the widths of its label sets in 32-bit words.
local SET_WORDS = { [12] = { 1, 8 }, [31] = { 2 }, [32] = { 3 }, [40] = { 4 }, [64] = { 1, 5, 8 } }

-- Each word has one label.
local function sparse_sets(count, words)
  return call("shl", 1, below(32, { count, words }, "i32"))
end

return function(case)
  local function add(name, arguments, reference, dtypes, is_small)
    local options = { reference = reference, dtypes = dtypes, small = is_small }
    options.slack = name == "gather_lse" and SPLIT_TERMS or nil
    case(name, arguments, options)
  end
  local x, codes, i64 = randn({ 3, 8, 2 }), below(256, { 5 }), { "i64" }
  add("gather_lse", { x, codes, below(2, { 3 }), below(2, { 5 }) }, gather_lse, nil, true)
  local sets = { label_sets = true }
  add(
    "gather_lse",
    { x, codes, below(4, { 3, 2 }), below(4, { 5, 2 }), sets },
    gather_lse,
    nil,
    true
  )
  local narrow = below(8, { 3 }, "i32")
  add("gather_lse", { x, codes, narrow, below(8, { 5 }), sets }, gather_lse, { "f32" }, true)
  add("pack_codes", { x }, pack_codes, nil, true)
  add("unpack_codes", { codes, 8 }, unpack_codes, i64, true)
  add("hamming_topk", { below(256, { 3 }), codes, 2 }, hamming_distances, i64, true)

  for _, bits in ipairs({ 12, 31, 32, 40, 64 }) do
    local rows, f32 = randn({ 70, bits, 2 }, { scale = 0.5 }), { "f32" }
    local many = call("pack_codes", randn({ 3000, bits, 2 }))
    add("gather_lse", { rows, many, below(5, { 70 }), below(5, { 3000 }) }, gather_lse, f32)
    for _, words in ipairs(SET_WORDS[bits]) do
      local of_rows, of_codes = sparse_sets(70, words), sparse_sets(3000, words)
      add("gather_lse", { rows, many, of_rows, of_codes, sets }, gather_lse, f32)
    end
    add("pack_codes", { rows }, pack_codes, f32)
    add("unpack_codes", { many, bits }, unpack_codes, f32)
    add("hamming_topk", { call("pack_codes", rows), many, 9 }, nil, f32)

    -- On Hopper, so many pairs take wgmma. Among many labels, most steps hold only negatives.
    local tall = randn({ 360, bits, 2 }, { scale = 0.5 })
    local large = { reference = gather_lse, dtypes = f32, slack = SPLIT_TERMS, large = true }
    case("gather_lse", { tall, many, below(999, { 360 }), below(999, { 3000 }) }, large)
    case("gather_lse", { tall, many, sparse_sets(360, 2), sparse_sets(3000, 2), sets }, large)
  end
end
