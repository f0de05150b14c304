-- Products with quantised weights, against the same products with the dequantised weights, which
-- are computed in f32: by the CPU, unless they are large.
local compare = require("support.compare")
local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local case, close, merged, refuses = gemm.case, support.close, support.merged, support.refuses

local FORMATS, HALVES = { "fp8", "fp8_rows", "mxfp4" }, { "f16", "bf16" }
local BLOCKS = { fp8 = { 128, 128 }, fp8_rows = { 1, 128 }, mxfp4 = { 1, 32 } }
local CPU, TRANSPOSED = { device = "cpu" }, { trans_b = true }

-- ---- Operands ----

-- `k`, or the next width that the format holds.
local function width_for(format, k)
  return format == "mxfp4" and math.ceil(k / 32) * 32 or k
end

local function sum(sizes)
  return math.floor(gk.tensor(sizes, CPU):sum():item())
end

local function blocks_shape(shape, format)
  local blocks = { table.unpack(shape) }
  for axis, size in ipairs(BLOCKS[format]) do
    blocks[#shape - 2 + axis] = math.ceil(shape[#shape - 2 + axis] / size)
  end
  return blocks
end

-- Normal numbers whose magnitudes differ from block to block, by up to `octaves` powers of two.
local function uneven(shape, format, octaves)
  local factors = (gk.rand(blocks_shape(shape, format)) * -octaves * math.log(2)):exp()
  for axis, size in ipairs(BLOCKS[format]) do
    factors = factors:index_select(axis - 3, gk.arange(shape[#shape - 2 + axis]):idiv(size))
  end
  return gk.randn(shape) * factors
end

local function weight(shape, format, octaves)
  return gk.quantize(uneven(shape, format, octaves or 6) * (2 * shape[#shape] ^ -0.5), format)
end

local function randn(shape, dtype)
  return gk.randn(shape, { dtype = dtype })
end

local function rounded(x)
  return gk.quantize(x, "fp8_rows")
end

local reference_device = "cpu"

-- A value, or those in a table, on that device, with floats and codes as f32.
local function plain(value)
  if gk.type(value) then
    value = value:to(reference_device)
    return value:is_quantized() and gk.dequantize(value)
      or support.TOLERANCE[value:dtype()] and value:to("f32")
      or value
  elseif type(value) ~= "table" then
    return value
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = plain(item)
  end
  return copy
end

-- ---- One product ----

-- Each element is measured against the norm of its own terms, so that a block with a small scale
-- counts as much as any. A GPU may round those terms to the dtype, besides their sum.
local function close_to_terms(got, want, terms, tolerance, name)
  local size = gk.where(terms:gt(0), terms:sqrt(), 1)
  local bounds = { element = 2 * tolerance, l2 = tolerance, floor = 1, ceiling = 1 }
  assert.same(want:shape(), got:shape(), name)
  close(plain(got) / size, want / size, bounds, name)
end

---@class Product
---@field x gk.Tensor
---@field w gk.Tensor [G, rows, columns], or one matrix
---@field sizes? integer[] for gmm. Without them it is matmul
---@field options table
---@field seen? gk.Tensor what the forward pass makes of x, if that is not x

-- y, dx and the bias's gradient, and the squared norms of the terms of the first two.
---@param p Product
local function definition(p, dy)
  local x, w, o = plain(p.seen or p.x), plain(p.w), plain(p.options)
  local parts, first = { {}, {}, {}, {}, {} }, 1
  for g, size in ipairs(p.sizes or { #x }) do
    local a, d = x:narrow(1, first, size), plain(dy):narrow(1, first, size)
    local b, bias = p.sizes and w[g] or w, o.bias and (p.sizes and o.bias[g] or o.bias)
    b = o.trans_b and b or b:transpose(1, 2)
    local y, dx, _, dbias = gemm.linear(a, b, bias, o.act, d)
    local y_terms = gk.matmul(a * a, b * b, TRANSPOSED) + (bias and bias * bias or 0)
    for i, t in ipairs({ y, dx, y_terms, gk.matmul(d * d, b * b), bias and dbias:unsqueeze(1) }) do
      parts[i][g] = t
    end
    first = first + size
  end
  return table.unpack(support.array(o.bias and 5 or 4, function(i)
    return gk.cat(parts[i], 1)
  end))
end

---@param p Product
local function check_product(p)
  local op, o = p.sizes and gk.gmm or gk.matmul, p.options
  local name = ("%d rows by [%s]"):format(p.x:size(1), table.concat(p.w:shape(), ", "))
  local y, ctx = op.forward(p.x, p.w, table.unpack(p.sizes and { p.sizes, o } or { o }))
  local dtype = p.x:is_quantized() and "bf16" or p.x:dtype()
  assert.equal(dtype, y:dtype())
  local dy, tolerance = randn(y:shape(), dtype), support.TOLERANCE[dtype]
  local want_y, want_dx, y_terms, dx_terms, want_dbias = definition(p, dy)
  -- FP8 tensor cores keep about 14 bits of a block's sum.
  local least = p.seen and gk.device() ~= "cpu" and 2 ^ -10 or 0
  close_to_terms(y, want_y, y_terms, math.max(tolerance, least), "y of " .. name)
  if o.act == "relu" then
    return -- its gradient is not continuous
  end

  local dx, dw, dbias = op.backward(ctx, dy)
  assert.is_nil(dw)
  tolerance = o.act and 2 * math.max(tolerance, least) or tolerance -- it rounds twice more
  if p.x:is_quantized() then
    assert.is_nil(dx)
  else
    close_to_terms(dx, want_dx, dx_terms, tolerance, "dx of " .. name)
  end
  if o.bias then
    local bounds = { element = 2 * tolerance, l2 = tolerance }
    close(dbias, want_dbias:reshape(o.bias:shape()), bounds, "dbias of " .. name)
  end
end

-- `rows` is a number for matmul, and the groups' sizes for gmm. The weight's matrices are [n, k].
-- The option `bias` is a dtype.
---@return Product
local function product(dtype, format, rows, n, k, options)
  local sizes = type(rows) == "table" and rows or nil
  k = width_for(format, k)
  local inner, outer = options.trans_b and k or n, options.trans_b and n or k
  local bias = options.bias and randn(sizes and { #sizes, outer } or { outer }, options.bias)
  return {
    x = uneven({ sizes and sum(sizes) or rows, inner }, "fp8_rows", 3):to(dtype),
    w = weight(sizes and { #sizes, n, k } or { n, k }, format),
    sizes = sizes,
    options = merged(options, { bias = bias }),
  }
end

local function check(...)
  gk.scope(function(...)
    check_product(product(...))
  end, ...)
end

local function check_rounding(dtype, rows, n, k, options)
  gk.scope(function()
    local p = product(dtype, "fp8", rows, n, k, merged(options, { trans_b = true, fp8 = true }))
    p.seen = rounded(p.x)
    check_product(p)
    p.x, p.options.fp8 = p.seen, nil
    if dtype == "bf16" then
      check_product(p)
    end
  end)
end

-- ---- Single elements ----

-- Every finite code, in every position of a word, under `scales`.
local function every_code(format, n, k, scales)
  local rows = gk.arange(n):unsqueeze(2)
  if format == "mxfp4" then
    local bytes = (rows * 37 + gk.arange(math.floor(k / 2))) % 256
    return gk.quantized(bytes:to("u8"):reshape({ n, -1, 16 }), scales:to("u8"), format)
  end
  local codes = (rows * 37 + gk.arange(k)) % 254
  return gk.quantized((codes + codes:ge(0x7F):to("i64")):to("u8"), scales, format)
end

local function identity(n, dtype)
  return gk.arange(n):eq(gk.arange(n):unsqueeze(2)):to(dtype)
end

-- The weight's elements as each kernel sees them, by its name.
local function elements_by_kernel(q, dtype)
  local n, k = table.unpack(q:shape())
  local x, slices, first = identity(k, dtype), {}, 1
  while first <= k do
    local rows = math.min(#slices % 8 + 1, k - first + 1)
    slices[#slices + 1] = gk.matmul(x:narrow(1, first, rows), q, TRANSPOSED)
    first = first + rows
  end
  local function dx(dy, options)
    local x_of_dy = gk.zeros({ #dy, n + k - #dy }, { dtype = dtype })
    return (gk.matmul.backward(select(2, gk.matmul.forward(x_of_dy, q, options)), dy))
  end
  return {
    ["the GEMV"] = gk.cat(slices, 1):transpose(1, 2),
    ["the GEMM"] = gk.matmul(x, q, TRANSPOSED):transpose(1, 2),
    ["the GEMM without trans_b"] = gk.matmul(identity(n, dtype), q),
    ["dx"] = dx(identity(n, dtype), TRANSPOSED),
    ["dx without trans_b"] = dx(x):transpose(1, 2),
    ["FP8 activations"] = q:dtype() == "fp8"
        and gk.matmul(x * 448, q, { trans_b = true, fp8 = true }):transpose(1, 2):to("f32") / 448
      or nil,
  }
end

-- ---- Expert layers ----

local GRADIENTS =
  { "x", "the routing", "up", "down", "down_bias", "up_bias or router_bias", "up_bias" }

-- `sizes` is {T, D, H, E, top_k}, and `formats` has those of up and down; false is for a plain one.
-- The router's logits are exact, so that every dtype and device makes the same choices.
local function layer(dtype, formats, sizes, has_options)
  local t, d, h, e, k = table.unpack(sizes)
  d, h = width_for(formats[1], d), width_for(formats[2], h)
  local function matrices(shape, format)
    local q = weight(shape, format or "fp8", 2)
    return format and q or gk.dequantize(q, { dtype = dtype })
  end
  return {
    x = gemm.random({ t, d }, dtype) * 2,
    ids = (gk.randint(e + 1, { t, k }) - 1):to("i32"),
    weights = gk.rand({ t, k }) + 0.5,
    router = gemm.random({ e, d }, dtype, 4 * d),
    up = matrices({ e, 2 * h, d }, formats[1]),
    down = matrices({ e, d, h }, formats[2]),
    dy = randn({ t, d }, dtype),
    options = has_options and {
      up_bias = randn({ e, 2 * h }, dtype),
      down_bias = randn({ e, d }, "f32"),
      swiglu_alpha = 1.702,
      swiglu_limit = 50, -- which nothing comes near, as the clamp's gradient is not continuous
      swiglu_shift = 1,
    } or {},
  }
end

local function arguments(name, p, options)
  options = merged(p.options, options)
  if name == "moe" then
    return p.x, p.router, p.up, p.down, merged(options, { top_k = p.ids:size(2) })
  end
  return p.x, p.ids, p.weights, p.up, p.down, options
end

local function both_passes(name, p)
  local y, ctx = gk[name].forward(arguments(name, p))
  return y, { gk[name].backward(ctx, p.dy) }
end

local function gradient_checks(p, got, want)
  local checks = {}
  for i, name in ipairs(GRADIENTS) do
    if (name == "up" or name == "down") and p[name]:is_quantized() then
      assert.is_nil(got[i])
    elseif want[i] then
      checks[#checks + 1] = { "the gradient of " .. name, got[i], want[i] }
    end
  end
  return checks
end

-- The columns of a result differ in size as the weights' blocks do, which is twice the typical.
local function agree_as_experts(checks, dtype)
  gemm.agree_as_experts(checks, dtype, 2)
end

local function check_layer(name, dtype, ...)
  gk.scope(function(...)
    local p = layer(dtype, ...)
    local y, gradients = both_passes(name, p)
    local want, wanted = both_passes(name, plain(p))
    local checks, clamp = gradient_checks(p, gradients, wanted), { swiglu_limit = 0.7 }
    table.insert(checks, { "y", y, want })
    table.insert(checks, { "the plain call", gk[name](arguments(name, p)), want })
    local clamped = gk[name](arguments(name, p, clamp))
    table.insert(checks, { "a clamped call", clamped, gk[name](arguments(name, plain(p), clamp)) })
    agree_as_experts(checks, dtype)
  end, ...)
end

-- Rounding to e4m3 gives a relative L2 error near 0.027, and at most 1/16 in an element.
local E4M3_SUMS = { element = 0.3, l2 = 0.04 }

-- Backward never rounds, so it is that of the layer on the x that the first GEMM has seen.
local function check_rounded_layer(dtype, formats, sizes, has_options, rounds_x)
  local p = layer(dtype, formats, sizes, has_options)
  p.x = uneven(p.x:shape(), "fp8_rows", 2):to(dtype)
  local seen = plain(merged(p, { x = rounds_x and rounded(p.x) or nil }))
  p.options.fp8 = true
  local y, gradients = both_passes("experts", p)
  local want, wanted = both_passes("experts", seen)
  close(y, want, E4M3_SUMS, "y")
  close(gk.experts(arguments("experts", p)), y, nil, "the plain call")
  local is_coarse = dtype == "f32" and rounds_x and gk.device() ~= "cpu" -- sums of 14 bits
  agree_as_experts(gradient_checks(p, gradients, wanted), is_coarse and "f16" or dtype)
end

-- ---- The tests ----

local function each(dtypes, formats, title, body)
  for _, dtype in ipairs(dtypes) do
    for _, format in ipairs(formats) do
      case(("%s, in %s and %s"):format(title, dtype, format), function()
        body(dtype, format)
      end)
    end
  end
end

local FLOATS = support.FLOAT_TYPES
local RAGGED = { 70, 0, 3, 300, 1, 0, 129, 8 }

support.on_each_device("a quantised weight", function(device)
  each(FLOATS, FORMATS, "is multiplied by 1 to 8 rows", function(dtype, format)
    local shapes = { { 200, 160 }, { 37, 2880 }, { 300, 72 }, { 129, 1032 } }
    table.move({ { 260, 512 }, { 41, 13 }, { 33, 8 }, { 48, 600 } }, 1, 4, 5, shapes)
    for i, shape in ipairs(shapes) do
      check(
        dtype,
        format,
        i,
        shape[1],
        shape[2],
        { trans_b = true, bias = i % 2 == 0 and dtype or nil }
      )
      check(dtype, format, 9 - i, shape[1], shape[2], { trans_b = i % 4 > 0 })
    end
  end)

  each(FLOATS, FORMATS, "is multiplied by more rows", function(dtype, format)
    for i, size in ipairs({
      { 9, 200, 160 },
      { 33, 136, 2880 },
      { 700, 72, 200 },
      { 130, 600, 136 },
      { 65, 131, 277 },
      { 16, 256, 512 },
    }) do
      local rows, n, k = table.unpack(size)
      check(dtype, format, rows, n, k, { trans_b = true, bias = i % 2 == 0 and "f32" or nil })
      check(dtype, format, rows, n, k, { bias = i % 2 == 1 and dtype or nil })
    end
  end)

  each(FLOATS, FORMATS, "is multiplied by many long rows", function(dtype, format)
    local p = layer(dtype, { format, format }, { 70, 1120, 56, 2, 2 }, true)
    local got, want =
      gk.experts(arguments("experts", p)), gk.experts(arguments("experts", plain(p)))
    agree_as_experts({ { "gathered rows", got, want } }, dtype)
  end)

  each(FLOATS, FORMATS, "is multiplied in ragged groups", function(dtype, format)
    for _, trans_b in ipairs({ true, false }) do
      check(dtype, format, RAGGED, 200, 160, { trans_b = trans_b })
      check(dtype, format, { 2, 1, 0, 5 }, 264, 584, { trans_b = trans_b, bias = dtype })
      check(dtype, format, { 0, 40, 9 }, 131, 77, { trans_b = trans_b, bias = "f32" })
    end
  end)

  each(FLOATS, FORMATS, "is followed by any activation", function(dtype, format)
    for i, act in ipairs(gemm.ACTIVATIONS) do
      check(dtype, format, { 20, 0, 70 }, 136, 264, { trans_b = i ~= 2, bias = dtype, act = act })
    end
  end)

  each(FLOATS, FORMATS, "has every code under its own scale", function(dtype, format)
    local n, k = 264, 288
    local shape = blocks_shape({ n, k }, format)
    local function check_elements(scales, tolerance)
      local q = every_code(format, n, k, scales)
      for name, got in pairs(elements_by_kernel(q, dtype)) do
        local is_exact = tolerance == 0 and name ~= "FP8 activations"
        local bound = support.TOLERANCE[dtype]
        close(
          got,
          plain(q),
          is_exact and 0 or { element = bound, l2 = bound, ceiling = 2 ^ -20 },
          name
        )
      end
    end
    -- All the elements are normal numbers in f16, also 448 times as large.
    if format == "mxfp4" then
      check_elements(gk.randint(25, shape) + 115, 0)
    else
      check_elements(gk.pow(0.5, gk.randint(4, shape):to("f32") + 2), 0)
      check_elements((gk.rand(shape) * 8 + 1) / 32)
    end
  end)

  -- Under the lowest two scales elements are subnormal, and a GPU need not keep those.
  each({ "f32", "bf16" }, { "mxfp4" }, "has every scale with finite elements", function(dtype)
    local lowest = device == "cpu" and 0 or 2
    local scales = gk.arange(64 * 5):reshape({ 64, 5 }) % (253 - lowest) + lowest
    local q = every_code("mxfp4", 64, 160, scales)
    for name, got in pairs(elements_by_kernel(q, dtype)) do
      close(got, plain(q), 0, name)
    end
  end)

  each(FLOATS, FORMATS, "keeps a NaN code or scale to its row or block", function(dtype, format)
    for _, k in ipairs({ 160, 200 }) do
      local codes, scales = weight({ 3, 200, width_for(format, k) }, format):parts()
      local nan = format == "mxfp4" and 255 or 0 / 0
      scales[2]:fill_(nan)
      scales[3][#scales[3]]:narrow(1, scales:size(3), 1):fill_(nan)
      if format == "mxfp4" then
        scales[1][8][1]:fill_(nan)
      else
        codes[1][8][1]:fill_(0x7F)
        codes[1][131][k]:fill_(0xFF)
      end
      local function check_with(rows, w, options)
        local p = product(dtype, format, rows, 200, k, options)
        p.w, p.seen = w, options.fp8 and rounded(p.x) or nil
        check_product(p)
      end
      local stack = gk.quantized(codes, scales, format)
      check_with({ 70, 0, 3 }, stack, TRANSPOSED)
      check_with({ 5, 2, 40 }, stack, { trans_b = true, fp8 = format == "fp8" })
      for rows, g in ipairs({ 1, 3, 3, 1, 1 }) do
        check_with(rows, gk.quantized(codes[g], scales[g], format), TRANSPOSED)
      end
    end
  end)

  -- A GPU's GEMV scales each block of a bf16 input, to take it through f16.
  each({ "bf16" }, FORMATS, "takes inputs of any magnitude", function(dtype, format)
    local magnitudes = gk.tensor({
      { 1e15, 1e15, 1e15 },
      { 1e-15, 1e-15, 1e-15 },
      { 0, 1e-9, 0 },
      { 1e9, 1, 1e-9 },
    })
    local p = product(dtype, format, 4, 72, 384, TRANSPOSED)
    p.x = (p.x:reshape({ 4, 3, 128 }):to("f32") * magnitudes:unsqueeze(3))
      :reshape({ 4, 384 })
      :to(dtype)
    check_product(p)

    -- An outlier that meets zeros must leave its neighbours their precision.
    local x, w = randn({ 2, 256 }, dtype), gk.randn({ 40, 256 })
    x:narrow(2, 5, 1):fill_(2 ^ 25)
    w:narrow(2, 5, 1):fill_(0)
    check_product({ x = x, w = gk.quantize(w, format), options = TRANSPOSED })
  end)

  each(HALVES, FORMATS, "keeps NaN to the token that has it or chooses it", function(dtype, format)
    for _, tokens in ipairs({ 3, 20 }) do
      local p = layer(dtype, { format, format }, { tokens, 128, 128, 3, 1 })
      p.ids:fill_(0)
      p.ids[3]:fill_(2)
      local clean = gk.experts(arguments("experts", p, { fp8 = true }))
      local codes, scales = p.down:parts()
      scales[3]:fill_(format == "mxfp4" and 255 or 0 / 0)
      p.down = gk.quantized(codes, scales, format)
      p.x[2]:narrow(1, 7, 1):fill_(0 / 0)
      clean:narrow(1, 2, 2):fill_(0 / 0)
      close(gk.experts(arguments("experts", p, { fp8 = true })), clean, 0)
    end
  end)

  each(FLOATS, FORMATS, "takes the steps of fused_linear", function(dtype, format)
    for i, rows in ipairs({ 1, 3, 8, 9, 70 }) do
      local n, k, is_gated = ({ 200, 64, 37 })[i % 3 + 1], width_for(format, 328), i ~= 2
      local x, w = randn({ rows, k }, dtype), weight({ is_gated and 2 * n or n, k }, format, 2)
      local options = {
        bias = randn({ w:size(1) }, i % 2 == 0 and dtype or "f32"),
        swiglu = is_gated,
        norm = randn({ k }, dtype),
        residual = randn({ rows, n }, dtype),
        residual_scale = -0.5,
      }
      local want = gk.fused_linear(plain(x), plain(w), plain(options))
      agree_as_experts({ { rows .. " rows", gk.fused_linear(x, w, options), want } }, dtype)
    end
  end)

  for _, dtype in ipairs(FLOATS) do
    for _, formats in ipairs({
      { "fp8", "fp8" },
      { "mxfp4", "mxfp4" },
      { "fp8_rows", "fp8_rows" },
      { "fp8", "mxfp4" },
      { "mxfp4", false },
      { false, "fp8" },
    }) do
      local title = ("%s, with %s and %s"):format(dtype, formats[1] or dtype, formats[2] or dtype)
      case("makes the experts of a few tokens in " .. title, function()
        check_layer("experts", dtype, formats, { 1, 520, 200, 5, 4 }, true)
        check_layer("experts", dtype, formats, { 8, 136, 72, 6, 3 })
        check_layer("moe", dtype, formats, { 3, 256, 128, 4, 2 }, true)
      end)

      case("makes the experts of many tokens in " .. title, function()
        check_layer("experts", dtype, formats, { 150, 160, 200, 3, 2 }, true)
        check_layer("experts", dtype, formats, { 20, 75, 37, 9, 2 })
        check_layer("moe", dtype, formats, { 40, 264, 128, 4, 2 })
      end)
    end
  end

  each(HALVES, FORMATS, "takes moe's norm and residual", function(dtype, format)
    for _, tokens in ipairs({ 1, 8, 9 }) do
      local p = layer(dtype, { format, format }, { tokens, 288, 96, 4, 2 })
      p.x = p.x:ge(0):to(dtype) * 2 - 1 -- whose norm is exact
      p.options =
        { norm = gemm.random({ 288 }, dtype), eps = 0, residual = p.dy, residual_scale = 2 }
      local got, want = gk.moe(arguments("moe", p)), gk.moe(arguments("moe", plain(p)))
      agree_as_experts({ { tokens .. " tokens", got, want } }, dtype)
    end
  end)

  each({ "bf16" }, FORMATS, "takes batches, vectors and views of x", function(dtype, format)
    local w, wide = weight({ 40, 64 }, format, 1), randn({ 3, 5, 64 }, dtype)
    for name, x in pairs({
      batch = wide,
      ["small batch"] = wide:narrow(2, 2, 2),
      vector = wide[1][1],
      slice = gemm.sliced(wide, 3, 2),
      expanded = wide[1]:narrow(1, 1, 1):expand({ 12, 64 }),
      trans_a = randn({ 2, 64, 7 }, dtype),
    }) do
      local options = { trans_a = name == "trans_a", trans_b = true, bias = randn({ 40 }, dtype) }
      local y, ctx = gk.matmul.forward(x, w, options)
      local want, plain_ctx = gk.matmul.forward(plain(x), plain(w), plain(options))
      local dx, _, dbias = gk.matmul.backward(ctx, gemm.sliced(y, 1, 0))
      local want_dx, _, want_dbias = gk.matmul.backward(plain_ctx, plain(y))
      agree_as_experts(
        { { name, y, want }, { name, dx, want_dx }, { name, dbias, want_dbias } },
        dtype
      )
    end
  end)

  each({ "bf16" }, FORMATS, "may be empty, and so may x", function(dtype, format)
    for _, size in ipairs({ { 0, 8, 32 }, { 3, 0, 32 }, { 3, 8, 0 }, { 12, 8, 0 } }) do
      local rows, n, k = table.unpack(size)
      local x, bias = randn({ rows, k }, dtype), randn({ n }, dtype)
      local w = gk.quantize(gk.randn({ n, k }), format)
      local y, ctx = gk.matmul.forward(x, w, { trans_b = true, bias = bias, fp8 = true })
      close(y, bias:expand({ rows, n }), 0)
      close(gk.matmul.backward(ctx, y), gk.zeros({ rows, k }), 0)
    end
    local p = layer(dtype, { format, format }, { 12, 128, 128, 2, 2 })
    p.ids:fill_(-1)
    close(gk.experts(arguments("experts", p, { fp8 = true })), gk.zeros({ 12, 128 }), 0)
  end)

  each({ "bf16" }, FORMATS, "adds unrounded gradients to f32 buffers", function(dtype, format)
    for _, rows in ipairs({ 4, 30, { 20, 0, 9 } }) do
      local p = product(dtype, format, rows, 72, 160, { trans_b = true, bias = dtype })
      local op = p.sizes and gk.gmm or gk.matmul
      local y, ctx =
        op.forward(p.x, p.w, table.unpack(p.sizes and { p.sizes, p.options } or { p.options }))
      local _, want_dx, _, _, want_dbias = definition(p, y)
      local dx, dbias = gk.ones(p.x:shape()), gk.ones(p.options.bias:shape())
      op.backward_into(ctx, y, dx, false, dbias)
      close(dx, want_dx + 1)
      close(dbias, want_dbias:reshape(dbias:shape()) + 1)
    end
    local p = layer(dtype, { format, format }, { 30, 96, 64, 3, 2 }, true)
    local _, wanted = both_passes("moe", plain(p))
    local _, ctx = gk.moe.forward(arguments("moe", p))
    local dx, drouter, dbias =
      gk.zeros(p.x:shape()), gk.zeros(p.router:shape()), gk.zeros({ 3, 96 })
    gk.moe.backward_into(ctx, p.dy, dx, drouter, nil, false, dbias)
    agree_as_experts(
      { { "dx", dx, wanted[1] }, { "drouter", drouter, wanted[2] }, { "dbias", dbias, wanted[5] } },
      dtype
    )
  end)

  each({ "bf16", "f32" }, FORMATS, "is never copied whole", function(dtype, format)
    local function zeros(shape)
      local is_mx, blocks = format == "mxfp4", blocks_shape(shape, format)
      local codes = gk.zeros(is_mx and merged(blocks, { [4] = 16 }) or shape, { dtype = "u8" })
      return codes, gk.zeros(blocks, { dtype = is_mx and "u8" or "f32" })
    end
    local codes, scales = zeros({ 2, 4096, 2048 })
    local up, w = gk.quantized(codes, scales, format), gk.quantized(codes[1], scales[1], format)
    codes, scales = zeros({ 2, 2048, 2048 })
    local down = gk.quantized(codes, scales, format)
    -- In each GEMM, each of the CPU's threads has a workspace of a fixed size.
    local workspaces = device == "cpu" and gk.info().processors * 1200000 or 0
    local function check_peak(op, ...)
      local most = w:numel() / 4 + (op == gk.experts and 4 or 2) * workspaces
      gk.reset_peak()
      local before = gk.memory().live
      local y, ctx = op.forward(...)
      op.backward(ctx, y)
      assert.is_true(gk.memory().peak - before < most, tostring(op))
    end
    for _, rows in ipairs({ 1, 9 }) do
      local x, ids = randn({ rows, 2048 }, dtype), gk.zeros({ rows, 1 }, { dtype = "i32" })
      check_peak(gk.matmul, x, w, { trans_b = true, fp8 = true })
      check_peak(gk.gmm, x, up, { rows, 0 }, TRANSPOSED)
      check_peak(gk.experts, x, ids, gk.ones({ rows, 1 }), up, down)
    end
  end)

  case("is refused where it cannot serve", function()
    local x, w, stack = gk.ones({ 9, 32 }), weight({ 8, 32 }, "fp8"), weight({ 1, 8, 32 }, "mxfp4")
    refuses("b is mxfp4, so it must have 2 axes, got shape [1, 8, 32]", gk.matmul, x, stack)
    refuses("matmul: a is quantised", gk.matmul, w, x, TRANSPOSED)
    refuses("a [9, 32] has 32 columns, but b [8, 32] has 8 rows", gk.matmul, x, w)
    refuses("quantised", gk.group_gemm, { { x, w } })
    local message = "is fp8_rows, so %s must be fp8 with trans_b, got %s it"
    refuses(message:format("b", "fp8 without"), gk.matmul, rounded(x), w)
    refuses(message:format("b", "f32 with"), gk.matmul, rounded(x), x, TRANSPOSED)
    refuses(message:format("w", "mxfp4 with"), gk.gmm, rounded(x), stack, { 9 }, TRANSPOSED)
    refuses("trans_a cannot be set", gk.matmul, rounded(x), w, { trans_a = true, trans_b = true })
    refuses("fused_linear: x is quantised", gk.fused_linear, rounded(x), w)
    local p = layer("f32", { "fp8", "fp8" }, { 2, 32, 32, 2, 1 })
    refuses(
      "moe: router is quantised",
      gk.moe,
      arguments("moe", merged(p, { router = weight({ 2, 32 }, "fp8") }))
    )
  end)

  case("takes no gradient buffer, and must not change before backward", function()
    local x, w = gk.ones({ 9, 32 }), weight({ 8, 32 }, "fp8")
    local y, ctx = gk.matmul.forward(x, w, TRANSPOSED)
    local dx, message = gk.zeros({ 9, 32 }), "b is quantised and has no gradient"
    refuses(message, gk.matmul.backward_into, ctx, y, dx, gk.zeros({ 8, 32 }))
    close(dx, gk.zeros({ 9, 32 }), 0)
    x:fill_(0) -- which only a weight's gradient would need
    close(gk.matmul.backward(ctx, y), gk.matmul(plain(y), plain(w)))
    w:copy_(weight({ 8, 32 }, "fp8"))
    refuses("backward needs b, which has been written to", gk.matmul.backward, ctx, y)
  end)
end)

support.on_each_device("fp8 = true", function()
  each(FLOATS, { "fp8" }, "rounds the input of matmul and gmm", function(dtype)
    check_rounding(dtype, 9, 200, 160, {})
    check_rounding(dtype, 300, 136, 2880, { bias = dtype })
    check_rounding(dtype, 130, 131, 277, { bias = "f32" })
    check_rounding(dtype, RAGGED, 256, 512, {})
    check_rounding(dtype, RAGGED, 200, 136, { bias = dtype, act = "silu" })
    check_rounding(dtype, { 2, 1, 0, 5 }, 264, 584, { act = "relu" })
  end)

  case("takes batches and views, and serves fused_linear", function()
    local x, w = gemm.sliced(randn({ 3, 5, 200 }, "bf16"), 3, 2), weight({ 72, 200 }, "fp8", 1)
    local want = gk.matmul(rounded(x), w, TRANSPOSED)
    close(want, gk.matmul(plain(rounded(x)), plain(w), TRANSPOSED))
    close(gk.matmul(x, w, { trans_b = true, fp8 = true }), want, 0)
    close(gk.fused_linear(x, w, { fp8 = true }), want, 0)
  end)

  case("changes nothing where it does not apply", function()
    local x, w = randn({ 20, 128 }, "bf16"), randn({ 128, 128 }, "bf16")
    local function check_same(a, b, options)
      close(gk.matmul(a, b, merged(options, { fp8 = true })), gk.matmul(a, b, options), 0)
    end
    check_same(x:narrow(1, 1, 8), gk.quantize(w, "fp8"), TRANSPOSED)
    check_same(x, gk.quantize(w, "fp8"), {})
    check_same(x, gk.quantize(w, "fp8_rows"), TRANSPOSED)
    check_same(x, gk.quantize(w, "mxfp4"), TRANSPOSED)
    check_same(x, w, TRANSPOSED)
    for tokens, formats in pairs({ [8] = { "fp8", "fp8" }, [20] = { "fp8", "mxfp4" } }) do
      local p = layer("bf16", formats, { tokens, 128, 128, 3, 2 })
      close(gk.moe(arguments("moe", p, { fp8 = true })), gk.moe(arguments("moe", p)), 0)
    end
  end)

  each(FLOATS, { "fp8" }, "rounds the inputs of the experts' GEMMs that take FP8", function(dtype)
    check_rounded_layer(dtype, { "fp8", "fp8" }, { 150, 256, 128, 3, 2 }, false, true)
    check_rounded_layer(dtype, { "fp8", "fp8" }, { 20, 200, 384, 9, 2 }, true, true)
    check_rounded_layer(dtype, { "fp8", "fp8" }, { 20, 75, 128, 2, 1 }, true, true)
    check_rounded_layer(dtype, { "fp8", "fp8" }, { 70, 128, 200, 3, 2 }, true, false)
    check_rounded_layer(dtype, { "mxfp4", "fp8" }, { 70, 128, 128, 3, 2 }, false, false)
  end)

  -- With the identity for down and one choice, the result is SwiGLU's, as it was rounded.
  each(FLOATS, { "fp8" }, "rounds SwiGLU's result to the nearest codes", function(dtype)
    for _, width in ipairs({ 384, 200 }) do
      local p = layer(dtype, { "fp8", "fp8" }, { 200, width, width, 3, 1 }, true)
      p.down = gk.quantize(identity(width, "f32"):expand({ 3, width, width }) * 448, "fp8")
      p.weights, p.options.down_bias = gk.full({ 200, 1 }, 1 / 448), nil
      p.x, p.options.up_bias = p.x / 4, p.options.up_bias / 4 -- 448 s fits f16
      local seen = plain(merged(p, { x = width % 128 == 0 and rounded(p.x) or nil }))
      local s, want =
        gk.experts(arguments("experts", p, { fp8 = true })), gk.experts(arguments("experts", seen))
      close(s, want, { element = 1 / 16 + 0.01, l2 = 0.03, ceiling = compare.rms(want) / 4 }, "s")
      -- Two roundings to the dtype follow, and the largest element sets the scale again.
      local bound = 2 * math.max(support.TOLERANCE[dtype], 2 ^ -11)
      close(s, gk.dequantize(rounded(s)), { element = bound, l2 = bound / 2 }, "s rounded again")
    end
  end)

  case("serves moe as it does experts", function()
    local p = layer("bf16", { "fp8", "fp8" }, { 40, 128, 128, 4, 2 })
    local y, ctx = gk.moe.forward(arguments("moe", p, { fp8 = true }))
    p.weights, p.ids = gk.route(ctx.logits, { top_k = 2 })
    close(y, gk.experts(arguments("experts", p, { fp8 = true })), 0)
  end)
end)

-- Each SM takes several tiles, and so reuses its buffers. The references are the GPU's own f32
-- products, which other specs check.
support.on_gpu("a large quantised weight", function()
  local function each_large(dtypes, formats, title, body)
    each(dtypes, formats, title, function(...)
      reference_device = "cuda"
      local ok, failure = pcall(body, ...)
      reference_device = "cpu"
      if not ok then
        error(failure, 0)
      end
    end)
  end

  local function each_kind(title, body)
    each_large({ "bf16" }, { "fp8", "mxfp4" }, title, body)
    each_large({ "f16" }, { "fp8_rows", "mxfp4" }, title, body)
  end

  local sizes = support.array(16, function(g)
    return g == 5 and 0 or 100 + g * 389 % 1000
  end)

  each_kind("is multiplied in groups", function(dtype, format)
    check(dtype, format, sizes, 1536, 1024, TRANSPOSED)
    check(dtype, format, sizes, 1000, 840, { trans_b = true, bias = dtype, act = "silu" })
    check(dtype, format, gemm.repeated(150, 3), 1024, 640, TRANSPOSED)
  end)

  each_kind("is multiplied by few rows and by many", function(dtype, format)
    for _, size in ipairs({
      { 1, 20001, 2048 },
      { 8, 5120, 2880 },
      { 3, 300, 14336 },
      { 8, 200, 40000 },
      { 8, 200, 8704 }, -- the longest rows that an H100's GEMV takes eight of
      { 8, 200, 8736 },
      { 3000, 2880, 2880 },
      { 20000, 2304, 64 }, -- tiles of one step
    }) do
      check(dtype, format, size[1], size[2], size[3], TRANSPOSED)
    end
  end)

  each_kind("makes experts", function(dtype, format)
    check_layer("experts", dtype, { format, format }, { 3000, 1024, 768, 16, 3 })
    check_layer("moe", dtype, { format, format }, { 1000, 2880, 736, 8, 4 }, true)
    check_layer("moe", dtype, { format, format }, { 1, 2880, 2880, 5, 4 }, true)
    check_layer("moe", dtype, { format, format }, { 8, 2048, 768, 24, 8 })
    check_layer("experts", dtype, { format, format }, { 64, 1024, 384, 128, 8 })
  end)

  each_large(HALVES, { "fp8" }, "is multiplied in FP8", function(dtype)
    check_rounding(dtype, sizes, 1536, 1024, {})
    check_rounding(dtype, sizes, 1000, 840, { bias = dtype })
    check_rounding(dtype, gemm.repeated(150, 3), 1024, 640, {})
    check_rounding(dtype, sizes, 1001, 256, { act = "silu" })
    check_rounding(dtype, 3000, 2880, 2880, {})
    -- These widths leave one thread block of the last pair idle.
    check_rounding(dtype, 20000, 2304, 128, {})
    check_rounded_layer(dtype, { "fp8", "fp8" }, { 3000, 256, 1408, 16, 3 }, false, true)
    check_rounded_layer(dtype, { "fp8", "fp8" }, { 3000, 1024, 768, 16, 3 }, true, true)
  end)

  case("may have more than 4 GiB of codes", function()
    local last, x = weight({ 1, 4096, 4096 }, "fp8"), randn({ 20, 4096 }, "bf16")
    local parts = { last:parts() }
    for i, part in ipairs(parts) do
      parts[i] = gk.zeros(merged(part:shape(), { 260 }), { dtype = part:dtype() })
      parts[i][260]:copy_(part[1])
    end
    local stack = gk.quantized(parts[1], parts[2], "fp8")
    parts[1]:free()
    for _, options in ipairs({ {}, TRANSPOSED, { trans_b = true, fp8 = true } }) do
      local only_last = merged(gemm.repeated(260, 0), { [260] = 20 })
      close(gk.gmm(x, stack, only_last, options), gk.gmm(x, last, { 20 }, options), 0)
    end
    local down, ones = gk.ones({ 260, 4096, 2048 }, { dtype = "bf16" }), gk.ones({ 1, 1 })
    x = x:narrow(1, 1, 1)
    local want =
      gk.experts(x, gk.tensor({ { 0 } }, { dtype = "i32" }), ones, last, down:narrow(1, 1, 1))
    close(gk.experts(x, gk.tensor({ { 259 } }, { dtype = "i32" }), ones, stack, down), want, 0)
  end)

  each({ "bf16" }, FORMATS, "gives the same bits each time", function(dtype, format)
    local p = layer(dtype, { format, format }, { 3000, 1024, 768, 16, 3 })
    gemm.repeats_exactly(5, function()
      local y, gradients = both_passes("experts", p)
      return { y, gradients[1], gradients[2], gk.experts(arguments("experts", p, { fp8 = true })) }
    end)
  end)
end)
