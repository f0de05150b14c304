local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local write, read, refuses = scratch.write, scratch.read, support.refuses

local function npy(descr, shape, data, fortran_order)
  local header = "{'descr': %s, 'fortran_order': %s, 'shape': (%s), }\n"
  header = header:format(descr, fortran_order or "False", shape)
  return "\x93NUMPY\1\0" .. string.pack("<s2", header) .. data
end

local PAIR = npy("'<i4'", "2,", string.pack("<i4i4", 7, 8))

local function crc32(bytes)
  local crc = 0xFFFFFFFF
  for i = 1, #bytes do
    crc = crc ~ bytes:byte(i)
    for _ = 1, 8 do
      crc = crc >> 1 ~ (crc & 1) * 0xEDB88320
    end
  end
  return crc ~ 0xFFFFFFFF
end

-- An archive as NumPy writes it, whose local headers keep the sizes in a zip64 field. A member is
-- {name, bytes}, and may override its method, flags or size. Method 8 is one stored deflate block.
local function zip(members)
  local body, directory = "", ""
  for _, m in ipairs(members) do
    local name, data, method = m[1], m[2], m.method or 0
    local packed = method == 8 and string.pack("<BI2I2", 1, #data, #data ~ 0xFFFF) .. data or data
    local common = string.pack("<I2I2I2I4I4", 45, m.flags or 0, method, 0x210000, crc32(data))
    local sizes = string.pack("<I4I4I2c12I4", #packed, m.size or #data, #name, "", #body)
    directory = directory .. "PK\1\2\45\3" .. common .. sizes .. name
    local extra = string.pack("<I2I2I8I8", 1, 16, #data, #packed)
    local lengths = string.pack("<i4i4I2I2", -1, -1, #name, #extra)
    body = body .. "PK\3\4" .. common .. lengths .. name .. extra .. packed
  end
  local ending = string.pack("<I4I2I2I4I4I2", 0, #members, #members, #directory, #body, 0)
  return body .. directory .. "PK\5\6" .. ending
end

local function contents(tensors)
  local all = {}
  for name, t in pairs(tensors) do
    all[name] = { t:dtype(), t:shape(), t:totable() }
  end
  return all
end

support.on_each_device("npz files", function(device)
  local path = scratch.folder_per_test()

  local function load(members, options)
    return gk.load(write(path("file"), zip(members)), options)
  end

  it("keep every dtype and shape, stored or compressed", function()
    math.randomseed(1)
    local given, want = {}, {}
    for _, dtype in ipairs({ "f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool" }) do
      for i, shape in ipairs({ {}, { 0, 3 }, { 7 }, { 3, 5 }, { 2, 1, 3, 1, 1, 2, 1, 2 } }) do
        local t, name = (support.noise(shape):abs() * 100):to(dtype), "größe/" .. dtype .. i
        given[name] = #shape > 1 and t:transpose(1, 2) or t
        want[name] = given[name]:to(dtype == "bf16" and "f32" or dtype)
      end
    end
    given.__metadata__, want.__metadata__ = gk.ones({}), gk.ones({})
    for _, compress in ipairs({ false, true }) do
      gk.save(path("t.NPZ"), given, { compress = compress })
      local got, metadata = gk.load(path("t.NPZ"))
      assert.same({ contents(want), {} }, { contents(got), metadata })
      assert.equal(device, got.__metadata__:device():match("%a+"))
    end
    gk.save(path("none.npz"), {})
    assert.equal(zip({}), read(path("none.npz")))
    assert.same({}, (gk.load(path("none.npz"))))
  end)

  it("hold npy files, with the same bytes every time, and fewer if compressed", function()
    local x = gk.arange(1100000) % 7
    gk.save(path("x.npy"), x)
    gk.save(path("a.npz"), { x = x })
    gk.save(path("b.npz"), { x = x }, { compress = true })
    local stored = read(path("a.npz"))
    assert.is_truthy(stored:find("x.npy" .. read(path("x.npy")), 1, true))
    assert.equal(0x210000, (string.unpack("<I4", stored, 11))) -- the date
    assert.is_true(#read(path("b.npz")) < #stored / 100)
    local again = gk.load(path("b.npz"), { device = "cpu" }).x
    assert.equal(0, again:to(device):ne(x):sum():item())
  end)

  it("load as NumPy writes them, under any name", function()
    local columns = npy("'>f8'", "2, 2", string.pack(">dddd", 1, 3, 2, 4), "True")
    local tensors = load({
      { "arr_0.npy", PAIR },
      { "m.npy", columns, method = 8 },
      { "notes.txt", "no array" },
      { "__MACOSX/._m.npy", "attributes" },
    }, { dtype = "f32" })
    assert.same({
      arr_0 = { "i32", { 2 }, { 7, 8 } },
      m = { "f32", { 2, 2 }, { { 1, 2 }, { 3, 4 } } },
    }, contents(tensors))
  end)

  it("are described, and read in part, past arrays that gk cannot hold", function()
    local members = {
      { "pair.npy", PAIR },
      { "words.npy", npy("'<U1'", "1,", "a\0\0\0") },
      { "objects.npy", npy("'|O'", "1,", "\x80\4 a pickle") },
      { "records.npy", npy("[('x', '<f4')]", "0,", "") },
      { "deep.npy", npy("'|u1'", ("1,"):rep(9), "a") },
    }
    assert.same({ 7, 8 }, load(members, { only = "pa" }).pair:totable())
    assert.same({
      pair = { type = "tensor", stored_dtype = "I32", dtype = "i32", shape = { 2 } },
      words = { type = "tensor", stored_dtype = "<U1" },
      objects = { type = "tensor", stored_dtype = "|O" },
      records = { type = "tensor", stored_dtype = "structured" },
      deep = { type = "tensor", stored_dtype = "U8" },
    }, (gk.inspect(path("file"))))
    refuses('"objects" has dtype |O', load, members, { only = "o" })
    refuses('"deep" has 9 axes', load, members, { only = "d" })
  end)

  it("give their strings on request, as an npy file does", function()
    local wide =
      npy("'<U3'", "3,", string.pack("<" .. ("I4"):rep(9), 97, 0, 0, 0, 0, 0, 246, 0, 0x1F600))
    local got = load({
      { "wide.npy", wide, method = 8 },
      { "big.npy", npy("'>U1'", "2, 1", string.pack(">I4I4", 0x732B, 98), "True") },
      { "bytes.npy", npy("'|S2'", "2,", "a\0\xFFb") },
      { "none.npy", npy("'<U1'", "0,", "") },
      { "pair.npy", PAIR },
    }, { strings = true })
    got.pair = got.pair:totable()
    local texts = { "a", "", "ö\0\u{1F600}" }
    assert.same(
      { wide = texts, big = { "猫", "b" }, bytes = { "a", "\xFFb" }, none = {}, pair = { 7, 8 } },
      got
    )
    assert.same(texts, gk.load(write(path("t.npy"), wide), { strings = true }))
    refuses("cannot hold strings of dtype <U3; give strings = true", gk.load, path("t.npy"))
    for text, bytes in pairs({
      ["its 4 bytes are not 999999999999 strings"] = npy("'<U1'", "999999999999,", "a\0\0\0"),
      ["a vector or a column, not of shape [1, 2]"] = npy("'|S1'", "1, 2", "ab"),
      ["string 1 is not Unicode"] = npy("'<U1'", "1,", "\xFF\xFF\xFF\xFF"),
      ["has dtype <U0"] = npy("'<U0'", "9,", ""),
    }) do
      refuses(text, load, { { "a.npy", bytes } }, { strings = true })
    end
  end)

  it("are refused with the cause if they are damaged or something else", function()
    for text, members in pairs({
      ['two arrays are named "a"'] = { { "a.npy", PAIR }, { "a.npy", PAIR } },
      ["no npy array, such as a PyTorch .pt"] = { { "archive/data.pkl", "\x80\2" } },
      ['array "a": it is not in the npy format'] = { { "a.npy", "something else" } },
      ['array "a": it is truncated: shape [2] needs 8'] = { { "a.npy", PAIR:sub(1, -2) } },
      ['array "a": it is truncated: it ends before'] = { { "a.npy", "" } },
      ["it is encrypted"] = { { "a.npy", PAIR, flags = 1 } },
      ["zip's method 12"] = { { "a.npy", PAIR, method = 12 } },
      ["claims more bytes than the file"] = { { "a.npy", PAIR, method = 8, size = 1 << 30 } },
      ['"a.npy" has 2 GiB or more'] = { { "a.npy", PAIR, method = 8, size = 0xFFFFFFFF } },
      ["a member's name has 1025 bytes"] = { { ("n"):rep(1021) .. ".npy", PAIR } },
    }) do
      refuses(text, load, members)
    end
    local huge <close> = assert(io.open(path("huge"), "w"))
    assert(huge:write("PK\3\4") and huge:seek("set", 1 << 31) and huge:write("1") and huge:flush())
    refuses("of 2 GiB or more, which is past the limit for npz", gk.load, path("huge"))
    local good = zip({ { "a.npy", PAIR } })
    local changed = good:gsub("\7\0\0\0", "\9\0\0\0")
    refuses("its checksum is wrong", gk.load, write(path("file"), changed))
    for length = 4, #good - 20, 7 do
      refuses("truncated or damaged zip", gk.load, write(path("file"), good:sub(1, length)))
    end
  end)

  it("are not written with what they cannot hold", function()
    local x, many = gk.ones({ 2, 2 }), {}
    local s = gk.sparse.from_dense(x, gk.layout.causal({ rows = 2, block = 2 }))
    for i = 1, 65536 do
      many["t" .. i] = x
    end
    local function save(...)
      gk.save(path("t.npz"), ...)
    end
    refuses('"s" is a sparse tensor or a layout', save, { s = s })
    refuses("no metadata or shards", save, { x = x }, { metadata = {} })
    refuses("has 1021 bytes; the limit for npz is 1020", save, { [("n"):rep(1021)] = x })
    refuses("65536 tensors; the limit for npz is 65535", save, many, { dry_run = true })
    refuses("limit for npz, 2000000000 bytes", save, { x = x:expand({ 125000000, 2, 2 }) })
    refuses("compress is for", gk.save, path("t.safetensors"), { x = x }, { compress = true })
    save({ x = x }, { dry_run = true })
    assert.same({}, scratch.list(path()))
  end)
end)

describe("an npz file", function()
  local path = scratch.folder_per_test()

  it("holds the most arrays #slow", function()
    local x, many = gk.tensor(3, { device = "cpu" }), {}
    for i = 1, 65535 do
      many["t" .. i] = x
    end
    gk.save(path("t.npz"), many)
    assert.equal(3, gk.load(path("t.npz"), { only = { "t9999" } }).t9999:item())
  end)
end)

describe("a save to a full disk", function()
  local path = scratch.folder_per_test()

  it("leaves the old file, in every format", function()
    for code, name in pairs({
      ["gk.save(%q, { x = x })"] = "stored.npz",
      ["gk.save(%q, { x = x }, { compress = true })"] = "packed.npz",
      ["gk.save(%q, { x = x[1] }, { compress = true })"] = "short.npz",
      ["gk.csv.save(%q, x)"] = "t.csv",
      ["gk.json.save(%q, x:totable())"] = "t.json",
      ["gk.png.save(%q, x)"] = "t.png",
    }) do
      local script = "x = gk.randn({ 100, 900 }) " .. code:format(write(path(name), "old"))
      local result = scratch.run_gk({ "--device=cpu", "-e", script }, scratch.room_for(2))
      assert.matches(name .. ": cannot write it: File too large", result.err, 1, true)
      assert.same({ "old", { name } }, { read(path(name)), scratch.list(path()) })
      assert(os.remove(path(name)))
    end
  end)
end)
