-- Quantised tensors in safetensors files: the checkpoints' own layouts, and pairs that are wrong.
local gk = require("gk")
local mock = require("support.mock")
local scratch = require("support.scratch")
local support = require("support")

local fails, refuses = support.fails, support.refuses
local JOINED = { quantized = true }
local WIDTHS = { F64 = 8, F32 = 4, I32 = 4, F16 = 2, BF16 = 2 }

-- A file of {name, dtype, shape, bytes}, where the bytes are zeros if they are left out.
local function safetensors(tensors)
  local header, data = {}, ""
  for _, t in ipairs(tensors) do
    local name, dtype, shape, bytes = table.unpack(t)
    local size = WIDTHS[dtype] or 1
    for _, length in ipairs(shape) do
      size = size * length
    end
    header[name] = { dtype = dtype, shape = shape, data_offsets = { #data, #data + size } }
    data = data .. (bytes or ("\0"):rep(size))
  end
  local text = gk.json.encode(header):gsub('"shape": ?{}', '"shape":[]')
  return string.pack("<s8", text) .. data
end

-- By name, {dtype, shape, bytes}.
local function contents(bytes)
  local text, data_at = string.unpack("<s8", bytes)
  local tensors = {}
  for name, t in pairs(gk.json.decode(text)) do
    local first, last = data_at + t.data_offsets[1], data_at + t.data_offsets[2] - 1
    tensors[name] = { t.dtype, t.shape, bytes:sub(first, last) }
  end
  return tensors
end

local function same(want, got)
  assert.same({ want:dtype(), want:shape() }, { got:dtype(), got:shape() })
  local ours, theirs = { want:to("cpu"):parts() }, { got:to("cpu"):parts() }
  support.close(theirs[1], ours[1], 0)
  support.close(theirs[2], ours[2], 0)
end

local function one_of_each()
  gk.seed(1)
  return {
    ["a.weight"] = gk.quantize(gk.randn({ 200, 163 }), "fp8"),
    rows = gk.quantize(gk.randn({ 2, 3, 640 }), "fp8_rows"),
    ["größe"] = gk.quantize(gk.randn({ 2, 5, 160 }), "mxfp4"),
    empty = gk.quantize(gk.zeros({ 0, 4, 32 }), "mxfp4"),
  }
end

support.on_each_device("a file of quantised tensors", function(device)
  local path = scratch.folder_per_test()

  local function write(tensors)
    return scratch.write(path("t.safetensors"), safetensors(tensors))
  end

  it("has FP8 scales that multiply, in edge blocks too", function()
    local codes, scales = ("\x40"):rep(200 * 160), string.pack("<ffff", 0.5, 3, 5, 7)
    local file =
      write({ { "w", "F8_E4M3", { 200, 160 }, codes }, { "w_scale_inv", "F32", { 2, 2 }, scales } })
    local loaded = gk.load(file, { quantized = true, dtype = "f16" })
    assert.same({ "fp8", nil }, { loaded.w:dtype(), loaded.w_scale_inv })
    local want = gk.full({ 200, 160 }, 1)
    want[{ { 1, 128 }, { 129, 160 } }] = 6
    want[{ { 129, 200 }, { 1, 128 } }] = 10
    want[{ { 129, 200 }, { 129, 160 } }] = 14
    support.close(gk.dequantize(loaded.w), want, 0)
    gk.save(path("again.safetensors"), loaded)
    assert.same(contents(scratch.read(file)), contents(scratch.read(path("again.safetensors"))))
  end)

  it("has the even element of MXFP4 in the low four bits", function()
    local codes = "\x10\x32\x54\x76\x98\xBA\xDC\xFE" .. ("\0"):rep(8)
    local file = write({
      { "w_blocks", "U8", { 1, 1, 1, 16 }, codes },
      { "w_scales", "U8", { 1, 1, 1 }, "\128" },
    })
    local loaded = gk.load(file, JOINED)
    local want = { 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12 }
    assert.same(want, gk.dequantize(loaded.w)[{ 1, 1, { 1, 16 } }]:totable())
    gk.save(path("again.safetensors"), loaded)
    assert.same(contents(scratch.read(file)), contents(scratch.read(path("again.safetensors"))))
    assert.same(want, gk.dequantize(loaded.w)[{ 1, 1, { 1, 16 } }]:totable())
  end)

  it("may have scales of other types", function()
    for dtype, bytes in pairs({ BF16 = "\x80\x40", F16 = "\0\x44", F8_E8M0 = "\129" }) do
      local file =
        write({ { "w", "F8_E4M3", { 1, 1 }, "\x38" }, { "w_scale_inv", dtype, { 1, 1 }, bytes } })
      assert.equal(4, gk.dequantize(gk.load(file, JOINED).w):item())
    end
    local codes = { "w_blocks", "U8", { 1, 1, 16 }, ("\x22"):rep(16) }
    local file = write({ codes, { "w_scales", "F8_E8M0", { 1, 1 }, "\129" } })
    assert.equal(128, gk.dequantize(gk.load(file, JOINED).w):sum():item())
  end)

  it("loads as plain tensors unless asked", function()
    local tensors = one_of_each()
    gk.save(path("t.safetensors"), tensors)
    for _, options in ipairs({ {}, { quantized = false } }) do
      local plain = gk.load(path("t.safetensors"), options)
      local codes, scales = tensors["a.weight"]:parts()
      local unscaled = gk.quantized(codes, gk.ones_like(scales), "fp8")
      assert.equal("bf16", plain["a.weight"]:dtype())
      support.close(plain["a.weight"], gk.dequantize(unscaled, { dtype = "bf16" }), 0)
      support.close(plain["a.weight_scale_inv"], scales, 0)
      same(
        tensors["größe"],
        gk.quantized(plain["größe_blocks"], plain["größe_scales"], "mxfp4")
      )
    end
  end)

  it("comes back bit for bit beside other values, whole or with each half in a shard", function()
    local tensors, layout = one_of_each(), gk.layout.causal({ rows = 4, block = 2 })
    local values =
      support.merged(tensors, { l = layout, n_blocks = gk.tensor(3), o_scales = gk.tensor(4) })
    local ways = { ["t.safetensors"] = {}, ["m.index.json"] = { shard_bytes = 1 } }
    for name, options in pairs(ways) do
      gk.save(path(name), values, support.merged(options, { dry_run = true }))
      gk.save(path(name), values, options)
      local loaded, described = gk.load(path(name), JOINED), gk.inspect(path(name), JOINED)
      for key, q in pairs(tensors) do
        same(q, loaded[key])
        assert.equal(q:device(), loaded[key]:device())
        local stored = q:dtype() == "mxfp4" and "U8" or "F8_E4M3"
        local want =
          { type = "tensor", dtype = q:dtype(), shape = q:shape(), stored_dtype = stored }
        assert.same(want, described[key])
      end
      for key in pairs(loaded) do
        assert.truthy(values[key], key)
      end
      assert.same(
        { true, 3, 4 },
        { loaded.l == layout, loaded.n_blocks:item(), loaded.o_scales:item() }
      )
    end
    local map = gk.json.load(path("m.index.json")).weight_map
    assert.not_equal(map["a.weight"], map["a.weight_scale_inv"])
    assert(os.remove(path(map.rows_scale_inv)))
    local only =
      gk.load(path("m.index.json"), { quantized = true, only = { "größe" }, device = "cpu" })
    same(tensors["größe"], only["größe"])
    refuses(map.rows_scale_inv, gk.load, path("m.index.json"), JOINED)
    local half = { quantized = true, only = { "größe_blocks" } }
    refuses('"größe_blocks" is part of a quantised tensor', gk.load, path("m.index.json"), half)
  end)

  it("is the same from any device", function()
    local q = one_of_each()["größe"]
    gk.save(path("a.safetensors"), { q = q:to(device) })
    gk.save(path("b.safetensors"), { q = q:to("cpu") })
    assert.equal(scratch.read(path("a.safetensors")), scratch.read(path("b.safetensors")))
  end)

  it("says what is wrong with a pair, and lets `only` past it", function()
    local fp8, blocks = { "w", "F8_E4M3", { 200, 160 } }, { "w_blocks", "U8", { 3, 2, 16 } }
    local function scales(dtype, ...)
      return { "w_scale_inv", dtype, { ... } }
    end
    for cause, tensors in pairs({
      ['F8_E4M3 codes, but there is no "w_scale_inv"'] = { fp8, { "w_scale", "F32", {} } },
      ['"w" holds F8_E5M2 codes'] = { { "w", "F8_E5M2", { 2, 2 } } },
      ['"w_blocks" holds mxfp4 codes, but there is no "w_scales"'] = { blocks },
      ["[2, 2] for codes of shape [200, 160], got [4, 3]: gk reads blocks of 128 by 128"] = {
        fp8,
        scales("F32", 4, 3),
      },
      ["got [1, 1]: gk reads blocks"] = { fp8, scales("F32", 1, 1) },
      ["got [200, 1]: gk reads blocks"] = { fp8, scales("F32", 200, 1) },
      ["got []: gk reads blocks"] = { fp8, scales("F32") },
      ["must be F32, F16, BF16 or F8_E8M0, but are I32"] = { fp8, scales("I32", 2, 2) },
      ["but are F64"] = { fp8, scales("F64", 2, 2) },
      ["but are F8_E4M3"] = { fp8, scales("F8_E4M3", 2, 2) },
      ["has dtype F4"] = { fp8, scales("F4", 2, 2) },
      ["so it must be F8_E4M3, but is BF16"] = { { "w", "BF16", { 2, 2 } }, scales("F32", 1, 1) },
      ["but is F8_E4M3FNUZ"] = { { "w", "F8_E4M3FNUZ", { 2, 2 } }, scales("F32", 1, 1) },
      ["must be [..., out, in], got shape [4]"] = { { "w", "F8_E4M3", { 4 } }, scales("F32", 1) },
      ["at most 2^30 rows"] = { { "w", "F8_E4M3", { 0, 4294967297 } }, scales("F32", 0, 1) },
      ["got [3, 4]: gk reads blocks of 1 by 32"] = { blocks, { "w_scales", "U8", { 3, 4 } } },
      ["must be U8 or F8_E8M0, but are F32"] = { blocks, { "w_scales", "F32", { 3, 2 } } },
      ["in / 32, 16], got shape [3, 4, 8]"] = {
        { "w_blocks", "U8", { 3, 4, 8 } },
        { "w_scales", "U8", { 3, 4 } },
      },
    }) do
      local file = write({ { "other", "F32", { 1 } }, table.unpack(tensors) })
      fails(function()
        gk.load(file, JOINED)
      end, file, cause)
      assert.same({ 0 }, gk.load(file, { quantized = true, only = "other" }).other:totable())
      local described = gk.inspect(file, JOINED)
      assert.is_nil((described.w or described.w_blocks).dtype)
    end
    local twice = write({ blocks, { "w_scales", "U8", { 3, 2 } }, { "w", "F32", { 1 } } })
    refuses('"w" is stored twice', gk.load, twice, JOINED)
    refuses("quantized must be true or false", gk.load, twice, { quantized = "fp8" })
  end)

  it("is not written if names collide, or as npy or npz", function()
    local tensors, x, file = one_of_each(), gk.ones({ 1 }), path("t.safetensors")
    local fp8, mx = tensors.rows, tensors["größe"]
    for _, options in ipairs({ {}, { dry_run = true } }) do
      local taken = 'named "w_scale_inv": the quantised "w" keeps its scales there'
      refuses(taken, gk.save, file, { w = fp8, w_scale_inv = x }, options)
      refuses('"w" keeps its codes there', gk.save, file, { w = mx, w_blocks = fp8 }, options)
      refuses('"w" keeps its scales there', gk.save, file, { w = mx, w_scales = x }, options)
      local layout = gk.layout.full({ rows = 1, block = 1 })
      refuses('named "w.shape"', gk.save, file, { w = layout, ["w.shape"] = mx }, options)
      refuses("quantised (mxfp4), which npy cannot hold", gk.save, path("t.npy"), mx, options)
      refuses('"w" is quantised, which npz cannot', gk.save, path("t.npz"), { w = mx }, options)
    end
    assert.same({}, scratch.list(path()))
  end)
end)

mock.repeat_spec("quantised tensors load and save on a mock GPU", "a file of quantised", 8)
