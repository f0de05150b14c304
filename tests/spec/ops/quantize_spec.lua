-- gk.quantize and gk.dequantize against the formats' definitions, which are written out here.
local gk = require("gk")
local mock = require("support.mock")
local support = require("support")

local array, refuses = support.array, support.refuses
local floor, NAN, INF = math.floor, 0 / 0, math.huge

local FORMATS = { "fp8", "fp8_rows", "mxfp4" }
local BLOCKS = { fp8 = { 128, 128 }, fp8_rows = { 1, 128 }, mxfp4 = { 1, 32 } }
local F32_MAX = (2 - 2 ^ -23) * 2 ^ 127

-- ---- The definitions ----

local function f32(value)
  local overflows = math.abs(value) >= 2 ^ 128 - 2 ^ 103
  return overflows and value * INF or (string.unpack("f", string.pack("f", value)))
end

-- The finite magnitudes in rising order, so that code c is at c + 1; and the sign's bit.
local E2M1 = { 0, 0.5, 1, 1.5, 2, 3, 4, 6, sign = 8 }
local E4M3 = array(127, function(i)
  local exponent, mantissa = floor((i - 1) / 8), (i - 1) % 8
  return exponent == 0 and mantissa / 8 * 2 ^ -6 or (1 + mantissa / 8) * 2 ^ (exponent - 7)
end)
E4M3.sign = 128

local function magnitudes_of(format)
  return format == "mxfp4" and E2M1 or E4M3
end

local function value_of(format, code)
  local magnitudes = magnitudes_of(format)
  return (magnitudes[code % magnitudes.sign + 1] or NAN) * (code < magnitudes.sign and 1.0 or -1.0)
end

local function code_of(format, value)
  if value ~= value then
    return format == "mxfp4" and 0 or 127
  end
  local magnitudes, size = magnitudes_of(format), math.abs(value)
  local low, high = 1, #magnitudes
  while high - low > 1 do
    local middle = floor((low + high) / 2)
    low, high =
      magnitudes[middle] <= size and middle or low, magnitudes[middle] <= size and high or middle
  end
  local tie = (magnitudes[low] + magnitudes[high]) / 2
  local code = (size < tie or size == tie and low % 2 == 1) and low - 1 or high - 1
  return code + ((value < 0 or 1 / value < 0) and magnitudes.sign or 0)
end

-- A scale as it is stored, for a block whose largest magnitude is this.
local function scale_for(format, largest)
  if format ~= "mxfp4" then
    local scale = largest == 0 and 1 or math.max(f32(largest * f32(1 / 448)), 2 ^ -126)
    return largest < INF and scale or NAN
  end
  local byte = 0
  while largest / 2 ^ (byte - 127) >= 7 and byte < 252 do
    byte = byte + 1
  end
  return largest < INF and byte or 255
end

local function scale_value(format, scale)
  return format ~= "mxfp4" and scale or scale == 255 and NAN or 2 ^ (scale - 127)
end

-- The function from the number of an element to that of its block.
local function blocks_of(format, shape)
  local rows, cols = shape[#shape - 1], shape[#shape]
  local height, width = table.unpack(BLOCKS[format])
  local down, across = math.ceil(rows / height), math.ceil(cols / width)
  return function(i)
    local matrix, row = floor((i - 1) / (rows * cols)), floor((i - 1) / cols) % rows
    return (matrix * down + floor(row / height)) * across + floor((i - 1) % cols / width) + 1
  end
end

-- ---- Comparing ----

local function flat(t)
  return t:reshape({ t:numel() }):totable()
end

-- An array with a code for each element, and one of the scales.
local function parts_of(q)
  local codes, scales = q:parts()
  local bytes = flat(codes)
  return q:dtype() ~= "mxfp4" and bytes or array(2 * #bytes, function(i)
    local byte = bytes[math.ceil(i / 2)]
    return i % 2 == 1 and byte % 16 or floor(byte / 16)
  end),
    flat(scales)
end

-- NaN equals NaN, and the zeros differ.
local function identical(want, got, what)
  assert.equal(#want, #got, what)
  for i, a in ipairs(want) do
    local b = got[i]
    if not (a == b and 1 / a == 1 / b or a ~= a and b ~= b) then
      error(("%s %d is %.9g, not %.9g"):format(what, i, b, a), 2)
    end
  end
end

local function check_dequantize(q)
  local format, codes, scales = q:dtype(), parts_of(q)
  local block_of = blocks_of(format, q:shape())
  local want = array(#codes, function(i)
    return f32(value_of(format, codes[i]) * scale_value(format, scales[block_of(i)]))
  end)
  local y = gk.dequantize(q)
  assert.same({ "f32", q:shape(), q:device() }, { y:dtype(), y:shape(), y:device() })
  identical(want, flat(y), "element")
  for _, dtype in ipairs({ "f16", "bf16" }) do
    identical(flat(y:to(dtype)), flat(gk.dequantize(q, { dtype = dtype })), dtype .. " element")
  end
end

local function check_quantize(w, format)
  local values, block_of, largest = flat(w), blocks_of(format, w:shape()), {}
  for i, value in ipairs(values) do
    local block = block_of(i)
    largest[block] = math.max(largest[block] or 0, value == value and math.abs(value) or INF)
  end
  local scales = array(#largest, function(block)
    return scale_for(format, largest[block])
  end)
  local codes = array(#values, function(i)
    return code_of(format, f32(values[i] * f32(1 / scale_value(format, scales[block_of(i)]))))
  end)
  local q = gk.quantize(w, format)
  assert.same({ format, w:shape(), w:device() }, { q:dtype(), q:shape(), q:device() })
  local got_codes, got_scales = parts_of(q)
  identical(scales, got_scales, "scale")
  identical(codes, got_codes, "code")
  return q
end

local function same_parts(a, b)
  local ours, theirs = { a:to("cpu"):parts() }, { b:to("cpu"):parts() }
  support.close(ours[1], theirs[1], 0, "the codes")
  support.close(ours[2], theirs[2], 0, "the scales")
end

-- Rows and columns differ widely in size, so a scale from the wrong block shows.
local function uneven(shape, dtype)
  local rows, cols = gk.randn({ shape[#shape - 1], 1 }), gk.randn({ shape[#shape] })
  return (gk.randn(shape) * (rows * 1.5):exp() * cols:exp()):to(dtype or "f32")
end

local function bytes(values, shape)
  return gk.tensor(values, { dtype = "u8" }):reshape(shape)
end

local ALL_BYTES = array(256, function(i)
  return i - 1
end)

support.on_each_device("quantising", function(device)
  before_each(function()
    gk.seed(1)
    math.randomseed(1)
  end)

  it("gives every e4m3 code its value", function()
    for _, scale in ipairs({ 1, 0.37, -3, 0, 2 ^ -140, 2 ^ 122, INF, NAN }) do
      local codes = bytes(ALL_BYTES, { 2, 128 })
      check_dequantize(gk.quantized(codes, gk.full({ 1, 1 }, scale), "fp8"))
      check_dequantize(gk.quantized(codes, gk.tensor({ { 1 }, { scale } }), "fp8_rows"))
    end
    local some = gk.quantized(bytes({ 1, 8, 0x38, 0xFE, 0x7F }, { 1, 5 }), gk.ones({ 1, 1 }), "fp8")
    identical({ 2 ^ -9, 2 ^ -6, 1, -448, NAN }, flat(gk.dequantize(some)), "element")
  end)

  it("gives every e2m1 code its value, under every scale and at every place in a word", function()
    local codes = array(256 * 4 * 16, function(i)
      local at = 2 * (i - 1) + floor((i - 1) / 8)
      return at % 16 + (at + 1) % 16 * 16
    end)
    local scales = array(256 * 4, function(i)
      return (floor((i - 1) / 4) + 67 * (i % 4)) % 256
    end)
    check_dequantize(gk.quantized(bytes(codes, { 256, 4, 16 }), bytes(scales, { 256, 4 }), "mxfp4"))
    local first = gk.zeros({ 1, 1, 16 }, { dtype = "u8" })
    first[{ 1, 1, 1 }] = 0xF1
    local y = gk.dequantize(gk.quantized(first, bytes({ 128 }, { 1, 1 }), "mxfp4"))
    assert.same({ 1, -12, 0 }, y[{ 1, { 1, 3 } }]:totable())
  end)

  for _, format in ipairs(FORMATS) do
    local magnitudes, width = magnitudes_of(format), BLOCKS[format][2]
    local highest = magnitudes[#magnitudes]

    it("rounds to the nearest code of " .. format .. ", and a tie to the even one", function()
      local rows = array(#magnitudes - 1, function(i)
        local tie = (magnitudes[i] + magnitudes[i + 1]) / 2
        local row = { highest, magnitudes[i], tie, tie * (1 - 2 ^ -23), tie * (1 + 2 ^ -23), 1e-30 }
        return array(width, function(j)
          return j <= 6 and row[j] or -(row[j - 6] or 0.0)
        end)
      end)
      local codes, scales = parts_of(check_quantize(gk.tensor(rows), format))
      assert.equal(1, scale_value(format, scales[1]))
      assert.same({ #magnitudes - 1, 0, 0, 0, 1, 0 }, { table.unpack(codes, 1, 6) })
      assert.same({ #magnitudes - 1, 1, 2, 1, 2, 0 }, { table.unpack(codes, width + 1, width + 6) })
    end)

    it("scales a block of any size in " .. format, function()
      local sizes =
        { 0, 2 ^ -149, 3 * 2 ^ -140, 2 ^ -127, 2 ^ -126, 2 ^ -120, 447 * 2 ^ -126, F32_MAX }
      for _, size in ipairs({ 3.5, 4, 6, 6.5, 7 - 2 ^ -21, 7, 8 - 2 ^ -21 }) do
        for _, power in ipairs({ -127, -126, 0, 125 }) do
          sizes[#sizes + 1] = size * 2 ^ power
        end
      end
      local w = gk.rand({ #sizes, 1, width }) * 2 - 1
      w[{ {}, 1, 5 }] = -1
      w = w * gk.tensor(sizes):reshape({ -1, 1, 1 })
      local q = check_quantize(w, format)
      check_dequantize(q)
      local y = gk.dequantize(q)
      assert.equal(0, y[1]:abs():max():item())
      assert.is_true(y:abs():max():item() < INF and y:eq(y):sum():item() == y:numel())
    end)

    it("makes NaN of a block of " .. format .. " that is not finite, and of no other", function()
      local w = gk.randn({ 3, 2, 2 * width })
      w[{ 1, 1, 3 }], w[{ 2, 2, width + 1 }], w[{ 3, 1, -1 }] = NAN, INF, -INF
      local y = gk.dequantize(check_quantize(w, format))
      assert.equal(3 * math.min(2, BLOCKS[format][1]) * width, y:ne(y):sum():item())
    end)

    it("follows the definition of " .. format .. " in edge blocks", function()
      local odd = format == "mxfp4" and 0 or 1
      for shape, dtype in pairs({
        [{ 200, 160 }] = "bf16",
        [{ 2, 129, 32 + odd }] = "f16",
        [{ 2, 1, 3, 1056 + 7 * odd }] = "f32",
        [{ 1, 32 - 31 * odd }] = "f32",
      }) do
        gk.seed(#shape)
        check_dequantize(check_quantize(uneven(shape, dtype), format))
      end
    end)

    it("keeps " .. format .. " within its step, and gives the same codes a second time", function()
      local w = gk.randn({ 2, 200, 672 })
      local q = gk.quantize(w, format)
      local y = gk.dequantize(q)
      local bound = format == "mxfp4" and w:abs():max() * (2 / 7) or w:abs() / 15.9 + 2e-5
      assert.equal(w:numel(), (y - w):abs():le(bound):sum():item())
      local again = gk.quantize(y, format)
      support.close((again:parts()), (q:parts()), 0)
      support.close(gk.dequantize(again), y, format == "mxfp4" and 0 or 3e-7)
    end)

    it("takes any strides for " .. format, function()
      local w = uneven({ 3, 140, 163 }, "bf16")
      for _, view in ipairs({
        w:narrow(3, 2, 160),
        w:narrow(3, 1, 96):narrow(2, 3, 131),
        w:narrow(2, 1, 128):transpose(2, 3),
        w:narrow(3, 1, 32):transpose(1, 2),
        w[{ 2, { 1, -1, 2 }, { 1, 128, 2 } }],
        w[{ 1, { 5, 5 }, { 2, 33 } }],
        w[{ 1, 1, { 1, 64 } }]:expand({ 2, 130, 64 }),
        w[{ 1, {}, { 1, 1 } }]:expand({ 140, 64 }),
      }) do
        same_parts(gk.quantize(view, format), gk.quantize(view:clone(), format))
      end
    end)

    it("takes empty tensors in " .. format, function()
      for _, shape in ipairs({ { 0, 32 }, { 5, 0 }, { 0, 0 }, { 0, 130, 64 } }) do
        local q = gk.quantize(gk.zeros(shape), format)
        local codes, scales = q:parts()
        assert.same({ shape, 0 }, { q:shape(), q:nbytes() })
        assert.same(shape, gk.dequantize(gk.quantized(codes, scales, format):clone()):shape())
      end
    end)

    it("gives back the parts of " .. format .. " bit for bit, whatever their strides", function()
      local codes, scales = gk.quantize(gk.zeros({ 2, 130, 672 }), format):parts()
      local function scattered(like)
        local t = gk.randint(256, like:transpose(1, -1):shape()):to(like:dtype())
        return t:transpose(1, -1)
      end
      codes, scales = scattered(codes), scattered(scales)
      local got = { gk.quantized(codes, scales, format):parts() }
      support.close(got[1], codes, 0)
      support.close(got[2], scales, 0)
    end)

    if device ~= "cpu" then
      it("gives the CPU's bits in " .. format, function()
        for _, dtype in ipairs(support.FLOAT_TYPES) do
          local w = uneven({ 3, 300, format == "mxfp4" and 2880 or 2883 }, dtype)
          local q = gk.quantize(w, format)
          same_parts(q, gk.quantize(w:to("cpu"), format))
          support.close(gk.dequantize(q):to("cpu"), gk.dequantize(q:to("cpu")), 0)
        end
      end)
    end
  end

  it("widens scales of 16 bits", function()
    for _, dtype in ipairs({ "f16", "bf16" }) do
      local scales = gk.tensor({ { 0.5, 3 } }, { dtype = dtype })
      local _, got = gk.quantized(gk.ones({ 2, 130 }, { dtype = "u8" }), scales, "fp8"):parts()
      assert.same({ "f32", { { 0.5, 3 } } }, { got:dtype(), got:totable() })
    end
  end)

  it("says what is wrong with its arguments", function()
    local w, u8 = gk.ones({ 200, 160 }), gk.ones({ 200, 160 }, { dtype = "u8" })
    local q, blocks = gk.quantize(w, "fp8"), u8:reshape({ 200, 10, 16 })
    refuses('format must be one of fp8, fp8_rows, mxfp4, got "int4"', gk.quantize, w, "int4")
    refuses('got "bf16"', gk.quantize, w, "bf16")
    refuses("w must be [..., out, in], got shape [160]", gk.quantize, w[1], "fp8")
    refuses("multiple of 32 columns for mxfp4, got shape [160, 200]", gk.quantize, w:t(), "mxfp4")
    refuses("w must be f32, f16 or bf16, got u8", gk.quantize, u8, "fp8")
    refuses("w is quantised (fp8): dequantize it first", gk.quantize, q, "mxfp4")
    refuses("q must be fp8, fp8_rows or mxfp4, got f32", gk.dequantize, w)
    refuses("q must be fp8, fp8_rows or mxfp4, got f32", w.parts, w)
    refuses("dtype must be f32, f16 or bf16, got i32", gk.dequantize, q, { dtype = "i32" })
    refuses("codes must be u8, got f32", gk.quantized, w, w, "fp8")
    refuses("scales must have shape [2, 2], got [1, 1]", gk.quantized, u8, gk.ones({ 1, 1 }), "fp8")
    refuses("scales must have shape [200, 2]", gk.quantized, u8, gk.ones({ 2, 2 }), "fp8_rows")
    refuses("in / 32, 16], got shape [200, 160]", gk.quantized, u8, u8, "mxfp4")
    refuses("scales must be u8, got f32", gk.quantized, blocks, gk.ones({ 200, 10 }), "mxfp4")
    refuses("scales must have shape [200, 10]", gk.quantized, blocks, u8, "mxfp4")
  end)
end)

mock.repeat_spec("quantising gives the CPU's bits on a mock GPU", "CPU's bits", 3)
