local gk = require("gk")
local lfs = require("lfs")
local scratch = require("support.scratch")
local support = require("support")

local DTYPES = { "f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool" }
local TERABYTE = 1099511627776
local INDEX = "model.safetensors.index.json"
local write, read, fails = scratch.write, scratch.read, support.fails

local function pack(format, values)
  return string.pack(format:sub(1, 1) .. format:sub(2):rep(#values), table.unpack(values))
end

local function npy_with(header, data)
  return "\x93NUMPY\1\0" .. string.pack("<s2", header) .. data
end

local function npy(descr, shape, data, fortran_order)
  local header = "{'descr': '%s', 'fortran_order': %s, 'shape': (%s), }\n"
  return npy_with(header:format(descr, fortran_order or "False", shape), data)
end

local function entry(name, dtype, shape, first, last)
  local text = '"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%s,%s]}'
  return text:format(name, dtype, shape, first, last)
end

local function safetensors(entries, data)
  return string.pack("<s8", "{" .. table.concat(entries, ",") .. "}") .. data
end

local function keys(map)
  local list = {}
  for key in pairs(map) do
    list[#list + 1] = key
  end
  table.sort(list)
  return list
end

local function same_tensor(want, got)
  assert.same({ want:dtype(), want:shape() }, { got:dtype(), got:shape() })
  assert.same(want:totable(), got:totable())
end

-- Three tensors of 16 bytes each.
local function model(value)
  return { ["a.w"] = gk.full({ 4 }, value), ["a.x"] = gk.ones({ 4 }), b = gk.full({ 4 }, -value) }
end

support.on_each_device("files", function(device)
  local path = scratch.folder_per_test()

  local function load(bytes, options)
    return gk.load(write(path("file"), bytes), options)
  end

  it("keep every dtype and shape, and views", function()
    math.randomseed(1)
    for _, dtype in ipairs(DTYPES) do
      local all = {}
      for i, shape in ipairs({ {}, { 0, 3 }, { 7 }, { 3, 5 }, { 2, 1, 3, 1, 1, 2, 1, 2 } }) do
        local t = (support.noise(shape):abs() * 100):to(dtype)
        t = #shape > 1 and t:transpose(1, 2) or t
        all["größe/" .. i] = t
        gk.save(path("t.npy"), t)
        same_tensor(dtype == "bf16" and t:to("f32") or t, gk.load(path("t.npy")))
      end
      gk.save(path("t.safetensors"), all)
      local loaded = gk.load(path("t.safetensors"))
      assert.same(keys(all), keys(loaded))
      for name, t in pairs(all) do
        same_tensor(t, loaded[name])
        assert.equal(device, loaded[name]:device())
      end
    end
  end)

  it("move tensors of several pieces, with and without a cast", function()
    local t = gk.arange(2 ^ 21 + 5):to("f32")
    gk.save(path("t.npy"), t)
    for _, dtype in ipairs({ "f32", "f64" }) do
      local loaded = gk.load(path("t.npy"), { dtype = dtype })
      assert.equal(dtype, loaded:dtype())
      assert.equal(0, (loaded:to("f32") - t):abs():max():item())
    end
  end)

  it("cast floats only, and go to and come from any device", function()
    local ids = gk.tensor({ TERABYTE }, { dtype = "i64", device = "cpu" })
    gk.save(path("t"), { x = gk.tensor({ 1.5 }), ids = ids })
    local loaded = gk.load(path("t"), { dtype = "bf16", device = "cpu" })
    same_tensor(gk.tensor({ 1.5 }, { dtype = "bf16" }), loaded.x)
    same_tensor(ids, loaded.ids)
    assert.equal("cpu", loaded.x:device())
  end)

  it("widen integers, in both byte orders", function()
    for _, case in ipairs({
      { "i1", "i1", "i32", { -128, 127 } },
      { "i2", "i2", "i32", { -32768, 258 } },
      { "u2", "I2", "i32", { 65535, 258 } },
      { "u4", "I4", "i64", { 0xFFFFFFFF, 258 } },
      { "u8", "I8", "i64", { math.maxinteger, 258 } },
      { "f8", "d", "f64", { 0.1, -1e300 } },
    }) do
      local descr, format, dtype, values = table.unpack(case)
      for order in ("<>"):gmatch(".") do
        local t = load(npy(order .. descr, "2,", pack(order .. format, values)))
        assert.same({ dtype, values }, { t:dtype(), t:totable() })
      end
    end
    assert.same({ 0, 1, 1 }, load(npy("|b1", "3,", "\0\1\7")):to("u8"):totable())
  end)

  it("widen fp8 exactly", function()
    for dtype, case in pairs({
      F8_E4M3 = { "\x01\x38\xFE\x7F", { 2 ^ -9, 1, -448 } },
      F8_E5M2 = { "\x01\x7B\xFC\x7F", { 2 ^ -16, 57344, -math.huge } },
      F8_E4M3FNUZ = { "\x01\x40\xFF\x80", { 2 ^ -10, 1, -240 } },
      F8_E5M2FNUZ = { "\x01\x40\xFF\x80", { 2 ^ -17, 1, -57344 } },
      F8_E8M0 = { "\x00\x7F\xFE\xFF", { 2 ^ -127, 1, 2 ^ 127 } },
    }) do
      local t = load(safetensors({ entry("t", dtype, 4, 0, 4) }, case[1])).t
      local values = t:totable()
      local nan = table.remove(values)
      assert.same({ "bf16", case[2], true }, { t:dtype(), values, nan ~= nan })
    end
  end)

  it("read Fortran order", function()
    local t = load(npy("|u1", "2, 3, 2", "\0\6\2\8\4\10\1\7\3\9\5\11", "True"))
    same_tensor(gk.arange(12):to("u8"):reshape({ 2, 3, 2 }), t)
  end)

  it("read unaligned data", function()
    local entries = { entry("b", "F32", 1, 1, 5), entry("a", "U8", "", 0, 1) }
    local loaded = load(safetensors(entries, "\9" .. pack("<f", { 2.5 })))
    assert.same({ 9, 2.5 }, { loaded.a:item(), loaded.b:item() })
  end)
end)

support.on_gpu("saving", function()
  local path = scratch.folder_per_test()

  it("reports a pending fault and keeps the old file", function()
    write(path("t.npy"), "old")
    local rows = gk.embedding(gk.zeros({ 2, 2 }), gk.tensor({ 9 }, { dtype = "i64" }))
    local ok, message = pcall(gk.save, path("t.npy"), rows)
    assert.is_false(ok)
    assert.matches("holds 9", message)
    assert.equal("old", read(path("t.npy")))
  end)
end)

describe("files", function()
  local path = scratch.folder_per_test()

  before_each(function()
    gk.set_device("cpu")
  end)

  local function load_fails(name, options, ...)
    fails(function()
      gk.load(path(name), options)
    end, ...)
  end

  local function refuses(bytes, ...)
    write(path("bad%s"), bytes)
    load_fails("bad%s", nil, path("bad%s"), ...)
  end

  local function save_fails(name, value, options, ...)
    fails(function()
      gk.save(path(name), value, options)
    end, ...)
  end

  describe("under gk.inspect", function()
    local FOUR = { type = "tensor", dtype = "f32", stored_dtype = "F32", shape = { 4 } }

    it("give names, types, shapes and metadata, with no tensor made", function()
      local odd = { entry("fp8", "F8_E4M3", "2,1", 0, 2), entry("complex", "C64", "1", 2, 10) }
      write(path("odd"), safetensors(odd, ("\0"):rep(10)))
      gk.save(
        path("t"),
        { w = gk.ones({ 4 }), l = gk.layout.full({ rows = 4, block = 2 }) },
        { metadata = { a = "b" } }
      )
      gk.save(path("t.npy"), gk.ones({ 4 }))
      gk.reset_peak()
      local peak = gk.memory().peak
      assert.same({ { w = FOUR, l = { type = "layout" } }, { a = "b" } }, { gk.inspect(path("t")) })
      assert.same(FOUR, gk.inspect(path("t.npy")))
      assert.same({
        fp8 = { type = "tensor", dtype = "bf16", stored_dtype = "F8_E4M3", shape = { 2, 1 } },
        complex = { type = "tensor", stored_dtype = "C64" },
      }, (gk.inspect(path("odd"))))
      assert.equal(peak, gk.memory().peak)
    end)

    it("leave out what is absent, and open only the shards that are asked for", function()
      gk.save(path(INDEX), model(1), { shard_bytes = 32 })
      write(path("model-00002-of-00002.safetensors"), "")
      assert.same({ "a.w", "a.x" }, keys(gk.inspect(path(), { only = "a" })))
      assert.same({ ["a.x"] = FOUR }, (gk.inspect(path(), { only = { "a.x", "c" } })))
      assert.same({}, (gk.inspect(path(), { only = "c" })))
      support.refuses("the file is empty", gk.inspect, path())
    end)
  end)

  describe("in npy format", function()
    it("are written as NumPy writes them", function()
      gk.save(path("t.npy"), gk.tensor({ 1, 2 }))
      local header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }"
      local padded = header .. (" "):rep(117 - #header) .. "\n"
      assert.equal(npy_with(padded, pack("<f", { 1, 2 })), read(path("t.npy")))
    end)

    it("may have other writers' headers", function()
      local header = '{"shape":(1L,2L,),"fortran_order":False,"descr":"u1"}'
      for _, start in ipairs({ "\1\0<s2", "\2\0<s4", "\3\0<s4" }) do
        local bytes = "\x93NUMPY" .. start:sub(1, 2) .. string.pack(start:sub(3), header) .. "\3\4"
        assert.same({ { 3, 4 } }, gk.load(write(path("t.npy"), bytes)):totable())
      end
    end)

    it("are refused with the cause", function()
      refuses(npy("<c8", "", ""), "complex numbers", "<c8")
      refuses(npy("<U1", "", ""), "strings")
      refuses(npy("|O", "", ""), "pickled")
      refuses(npy_with("{'descr': [('a', '<f4')]}", ""), "structured")
      refuses(npy("<u8", "", pack("<I8", { -1 })), "does not fit i64")
      refuses(npy("<f4", "1000000000000,", ""), "truncated", "4000000000000 bytes")
      refuses(npy("<f4", "99999999999999999999, 2", ""), "too large")
      refuses(npy("<f4", "-1,", ""), "expected a size")
      refuses(npy("<f4", ("1,"):rep(9), "1234"), "more than 8 axes")
      refuses(npy("|u1", "", "12"), "more than one array")
      refuses(npy("|u1", "", "1", "0"), "expected True or False")
      refuses(npy_with("{'descr': '<f4'}", ""), "lacks 'fortran_order'")
      refuses(npy_with("{'shape': (), 'shape': ()}", ""), "repeated key 'shape'")
      refuses("\x93NUMPY\4\0\0\0", "version 4.0")
      refuses("\x93NUMPY\1\1\0\0", "version 1.1")
      refuses("\x93NUMPY\2\0\xFF\xFF\xFF\xFF", "4294967295 bytes; the limit")
    end)
  end)

  describe("in safetensors format", function()
    it("are written aligned, with the widest elements first", function()
      local tensors = { a = gk.tensor({ 7 }, { dtype = "u8" }), b = gk.tensor(2) }
      gk.save(path("t.safetensors"), tensors)
      local header = ("{%s,%s}"):format(entry("b", "F32", "", 0, 4), entry("a", "U8", 1, 4, 5))
      local want = string.pack("<s8fB", header .. (" "):rep(-#header % 8), 2, 7)
      assert.equal(want, read(path("t.safetensors")))
    end)

    it("carry metadata, even with no tensors", function()
      local metadata = { step = "12", ['"é\n'] = "" }
      for _, name in ipairs({ "t.safetensors", INDEX }) do
        gk.save(path(name), {}, { metadata = metadata })
        assert.same({ {}, metadata }, { gk.load(path(name)) })
      end
    end)

    it("give the tensors of a prefix or a list", function()
      gk.save(path("t"), model(1))
      assert.same({ "a.w", "a.x" }, keys(gk.load(path("t"), { only = "a." })))
      assert.same({ "a.x", "b" }, keys(gk.load(path("t"), { only = { "b", "a.x", "b" } })))
      load_fails("t", { only = { "a" } }, 'it has no tensor "a"')
      load_fails("t", { only = "c" }, 'starts with "c"', '"a.w"')
      load_fails("t", { only = { b = true } }, 'got "b"')
      load_fails("t", { only = 1 }, "only must be a prefix or a list of names, got 1")
    end)

    it("may hold what gk lacks, until it is asked for", function()
      local entries = {
        entry("complex", "C64", 1, 0, 8),
        entry("deep", "U8", "1,1,1,1,1,1,1,1,1", 8, 9),
        entry("plain", "U8", 1, 9, 10),
      }
      write(path("t"), safetensors(entries, "123456789\5"))
      assert.equal(5, gk.load(path("t"), { only = "plain" }).plain:item())
      load_fails("t", nil, '"complex" has dtype C64')
      load_fails("t", { only = "deep" }, '"deep" has 9 axes')
    end)

    it("are refused with the cause", function()
      local one = entry("a", "U8", 1, 0, 1)
      refuses(string.pack("<i8", TERABYTE) .. "{}", "1099511627776 bytes; the limit")
      refuses(string.pack("<i8", 99) .. "{}", "truncated")
      refuses(safetensors({ one, one }, "1"), "duplicate")
      refuses(safetensors({ '"\xFF":1' }, ""), "not valid JSON")
      refuses(safetensors({ '"a":1' }, ""), '"a" lacks a dtype')
      refuses(safetensors({ entry("a", "U8", -1, 0, 1) }, "1"), "lacks a shape")
      refuses(safetensors({ entry("a", "U8", 1, 1, 0) }, "1"), "lacks data_offsets")
      refuses(safetensors({ entry("a", "F32", 2, 0, 4) }, "1234"), "needs 8 bytes", "span 4")
      refuses(safetensors({ entry("a", "U8", TERABYTE, 0, TERABYTE) }, "1"), "truncated")
      refuses(safetensors({ entry("a", "U8", "4294967296,4294967296", 0, 0) }, ""), "too large")
      refuses(safetensors({ one, entry("b", "U8", 1, 0, 1) }, "1"), "overlaps")
      refuses(safetensors({ entry("a", "U8", 1, 1, 2) }, "12"), "gap")
      refuses(safetensors({ one }, "123"), "2 stray bytes")
      refuses(safetensors({ '"__metadata__":{"n":1}' }, ""), 'metadata "n" is no string')
    end)
  end)

  it("of other kinds are named for what they are", function()
    refuses("", "empty")
    refuses("PK\3\4 and so on", "zip archive")
    refuses("version https://git-lfs", "Git LFS pointer")
    refuses("1, 2, 3, 4, 5", "neither safetensors nor npy")
    load_fails("absent", nil, path("absent"), "No such file")
    assert(os.execute("mkfifo " .. scratch.quote(path("pipe"))))
    load_fails("pipe", nil, "not a regular file")
  end)

  it("cannot put control characters into a message", function()
    refuses(safetensors({ '"\\u001b[2J\\n":1' }, ""), 'tensor "?[2J?" lacks')
    refuses(npy("\27[2J", "", ""), "dtype '?[2J'")
    write(path(INDEX), '{"weight_map": {"b": "\\r"}}')
    load_fails(INDEX, nil, path("?: cannot open"))
  end)

  it("are refused when cut at any byte, and survive any damaged byte", function()
    math.randomseed(2)
    gk.save(path("a.npy"), gk.ones({ 2, 3 }))
    gk.save(path("b.safetensors"), model(1), { metadata = { k = "v" } })
    for _, whole in ipairs({ read(path("a.npy")), read(path("b.safetensors")) }) do
      for at = 1, #whole do
        refuses(whole:sub(1, at - 1), at == 1 and "empty" or "truncated")
        local damaged = whole:sub(1, at - 1)
          .. string.char(math.random(0, 255))
          .. whole:sub(at + 1)
        local ok, message = pcall(gk.load, write(path("damaged"), damaged))
        assert(ok or message:find(path("damaged"), 1, true), message)
      end
    end
  end)

  describe("in shards", function()
    local FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"

    before_each(function()
      gk.save(path(INDEX), model(1), { shard_bytes = 32, metadata = { step = "1" } })
    end)

    it("load by their index or their folder", function()
      assert.same({ FIRST, SECOND, INDEX }, scratch.list(path()))
      assert.matches('"total_size": 48', read(path(INDEX)))
      for _, source in ipairs({ path(INDEX), path() }) do
        local tensors, metadata = gk.load(source)
        assert.same({ { "a.w", "a.x", "b" }, { step = "1" } }, { keys(tensors), metadata })
        same_tensor(model(1).b, tensors.b)
      end
    end)

    it("are opened only when needed, and all checked before a tensor is made", function()
      write(path(SECOND), read(path(SECOND)):sub(1, -2))
      assert.same({ "a.w", "a.x" }, keys(gk.load(path(), { only = "a" })))
      collectgarbage()
      gk.reset_peak()
      local peak = gk.memory().peak
      load_fails(INDEX, nil, SECOND, "truncated")
      assert.equal(peak, gk.memory().peak)
    end)

    it("load through links, as in a Hugging Face cache", function()
      assert(lfs.mkdir(path("snapshot")))
      for i, name in ipairs({ FIRST, SECOND, INDEX }) do
        assert(os.rename(path(name), path("blob" .. i)))
        assert(lfs.link("../blob" .. i, path("snapshot/" .. name), true))
      end
      same_tensor(model(1).b, gk.load(path("snapshot")).b)
    end)

    it("may outnumber the open files allowed", function()
      local code = [[
        local all = {}
        for i = 1, 40 do all["t" .. i] = gk.tensor(i) end
        gk.save(%q, all, { shard_bytes = 1 })
        print(gk.load(%q).t40:item())]]
      local arguments = { "--device=cpu", "-e", code:format(path(INDEX), path()) }
      assert.equal("40.0\n", scratch.run_gk(arguments, "ulimit -n 20;").out)
    end)

    it("replace the old ones, and nothing else", function()
      write(path("other.safetensors"), "kept")
      write(path(INDEX), (read(path(INDEX)):gsub('"b":', '"c": "other.safetensors", %0')))
      for value, shard_bytes in ipairs({ 32, 32, 1, 48 }) do
        gk.save(path(INDEX), model(value), { shard_bytes = shard_bytes })
        same_tensor(model(value).b, gk.load(path()).b)
      end
      local left = { "model-00001-of-00001.safetensors", INDEX, "other.safetensors" }
      assert.same(left, scratch.list(path()))
    end)

    it("may have an index from Windows", function()
      local text = read(path(INDEX))
      write(path(INDEX), "\xEF\xBB\xBF" .. text:gsub("\n", "\r\n"))
      same_tensor(model(1).b, gk.load(path()).b)
      write(path(INDEX), "\xFF\xFE" .. text:gsub(".", "%0\0"))
      load_fails(INDEX, nil, INDEX, "UTF-16")
    end)

    it("may have an index as Python writes it", function()
      local fields = [["a": NaN, "b": [Infinity, -Infinity], "c": 1000000000000000019884624838656,
        "zero": "a\u0000b", "k\u0000": "v",
        "half": "\ud800", "pair": "\ud83d\ude00", "step": "0", %0]]
      local text = read(path(INDEX)):gsub('"b":', '"b": "absent", %0'):gsub('"step"', fields)
      write(path(INDEX), text)
      local tensors, metadata = gk.load(path())
      same_tensor(model(1).b, tensors.b)
      assert.same({ half = "\u{FFFD}", pair = "\u{1F600}", step = "1" }, metadata)
    end)

    it("need an index that names plain files which hold the tensors", function()
      local function index_fails(text, ...)
        write(path(INDEX), text)
        load_fails(INDEX, nil, ...)
      end
      for _, shard in ipairs({ '"../x"', '"/x"', '"a/x"', '"a\\\\x"', '".."', '""', "1" }) do
        index_fails(('{"weight_map": {"b": %s}}'):format(shard), INDEX, "plain file name")
      end
      index_fails('{"weight_map": {"b": "absent"}}', path("absent"), "No such file")
      index_fails(('{"weight_map": {"b": "%s"}}'):format(FIRST), FIRST, 'no tensor "b"')
      index_fails(('{"weight_map": {"b\\u0000": "%s"}}'):format(SECOND), 'zero byte after "b"')
      index_fails(('{"weight_map": {"b": "%s\\u0000"}}'):format(SECOND), "plain file name")
      index_fails('{"weight_map": ["b"]}', INDEX, "weight_map")
      index_fails("null", INDEX, "weight_map")
      index_fails("[]", INDEX, "weight_map")
      index_fails('{\n"weight_map": {,}}', INDEX, "line 2")
    end)
  end)

  it("are found in a folder only if the choice is clear", function()
    load_fails(nil, nil, "no safetensors file")
    gk.save(path("one.safetensors"), model(1))
    same_tensor(model(1).b, gk.load(path()).b)
    gk.save(path("two.safetensors"), model(2))
    load_fails(nil, nil, "several *.safetensors files")
    gk.save(path("model.safetensors"), model(3))
    same_tensor(model(3).b, gk.load(path()).b)
  end)

  it("stay whole when a save runs out of room", function()
    for name, value in pairs({
      ["t.npy"] = "big",
      ["t.safetensors"] = "{ z = big }",
      [INDEX] = "{ a = gk.zeros({ 8 }), z = big }, { shard_bytes = 32 }",
    }) do
      local shard_bytes = name == INDEX and 32 or nil
      gk.save(
        path(name),
        name == "t.npy" and gk.ones({ 2 }) or model(1),
        { shard_bytes = shard_bytes }
      )
      local function snapshot()
        local files = {}
        for _, file in ipairs(scratch.list(path())) do
          files[file] = read(path(file))
        end
        return files
      end
      local before = snapshot()
      local code = ("local big = gk.zeros({ 10000 }) gk.save(%q, %s)"):format(path(name), value)
      local result = scratch.run_gk({ "--device=cpu", "-e", code }, scratch.room_for(8))
      assert.matches("cannot write it: File too large", result.err)
      assert.same(before, snapshot())
    end
  end)

  describe("after a killed save", function()
    -- The last tensor is too large. With `options`, those before it have filled shards by then.
    local function kill_save(name, tensors, options)
      local code = [[
        local all = { z = gk.zeros({ 10000 }) }
        for i = 2, %d do all["t" .. i] = gk.ones({ 1 }) end
        gk.save(%q, all, %s)]]
      local arguments = { "--device=cpu", "-e", code:format(tensors, path(name), options) }
      assert.equal(scratch.KILLED, scratch.run_gk(arguments, scratch.killed_after(8)).status)
    end

    it("are whole, and the next save clears up", function()
      gk.save(path("t"), model(1))
      for _ = 1, 2 do
        kill_save("t", 1)
        same_tensor(model(1).b, gk.load(path("t")).b)
        assert.equal(2, #scratch.list(path()))
      end
      gk.save(path("t"), model(2))
      assert.same({ "t" }, scratch.list(path()))
    end)

    it("are whole in shards too, and the next save clears up no one else's", function()
      local theirs = "model-00001-of-00009.safetensors"
      write(path(theirs), "kept")
      gk.save(path(INDEX), model(1))
      for shards = 4, 2, -1 do
        kill_save(INDEX, shards, "{ shard_bytes = 4 }")
        same_tensor(model(1).b, gk.load(path(INDEX)).b)
        assert.equal(3 + shards + 2, #scratch.list(path())) -- with its index and its lock
      end
      gk.save(path(INDEX), model(2))
      local left = { "model-00001-of-00001-2.safetensors", theirs, INDEX }
      assert.same(left, scratch.list(path()))
    end)

    it("are cleared up by a save of the whole file too", function()
      kill_save(INDEX, 3, "{ shard_bytes = 4 }")
      gk.save(path("model.safetensors"), model(1))
      assert.same({ "model.safetensors" }, scratch.list(path()))
    end)

    it("are cleared up if that save ran beside another", function()
      kill_save(INDEX, 3, "{ shard_bytes = 4 }")
      for _, name in ipairs(scratch.list(path())) do
        assert(os.rename(path(name), path((name:gsub("%-0%.tmp$", "-2.tmp")))))
      end
      gk.save(path(INDEX), model(1))
      assert.same({ "model-00001-of-00001.safetensors", INDEX }, scratch.list(path()))
    end)

    it("keep the shards that another index names", function()
      gk.save(path(INDEX), model(1))
      write(path("best.index.json"), read(path(INDEX)))
      gk.save(path(INDEX), model(2))
      same_tensor(model(1).b, gk.load(path("best.index.json")).b)
    end)

    it("keep a shard that the index has come to name", function()
      kill_save(INDEX, 2, "{ shard_bytes = 4 }")
      write(path(INDEX), '{"weight_map": {"t2": "model-00001-of-00002.safetensors"}}')
      kill_save(INDEX, 1)
      assert.same({ 1 }, gk.load(path(INDEX)).t2:totable())
    end)

    it("are not mistaken for those of a save in progress, which holds a lock", function()
      kill_save("t", 1)
      local temporary = scratch.list(path())[1]
      local arguments = { "--device=cpu", "-e", ("gk.save(%q, {})"):format(path("t")) }
      assert.equal(0, scratch.run_gk(arguments, "flock " .. scratch.quote(path(temporary))).status)
      assert.same({ temporary, "t" }, scratch.list(path()))
    end)
  end)

  it("keep their permissions, and a link's target is left alone", function()
    assert(os.execute("chmod 600 " .. scratch.quote(write(path("blob"), "old"))))
    assert(lfs.link("blob", path("t.npy"), true))
    gk.save(path("t.npy"), gk.ones({ 1 }))
    assert.equal("old", read(path("blob")))
    assert.equal("rw-------", lfs.attributes(path("t.npy"), "permissions"))
  end)

  it("are not made from wrong arguments", function()
    local t = gk.ones({ 1 })
    save_fails("t", 1, nil, "a tensor or a table of named tensors, got 1")
    save_fails("t", { t }, nil, "a name in tensors must be a string, got 1")
    save_fails("t", { w = {} }, nil, 'tensors["w"] must be a tensor, got a table')
    save_fails("t", { ["\xFF"] = t }, nil, "not valid UTF-8")
    save_fails("t", { ["a\0b"] = t }, nil, "zero byte")
    save_fails("t", { __metadata__ = t }, nil, "reserves")
    save_fails("t", {}, { metadata = { step = 1 } }, 'metadata["step"] must be a string, got 1')
    save_fails("t", t, { metadata = {} }, "an npy file has no metadata")
    save_fails("t.npy", { w = t }, nil, "cannot hold named tensors")
    save_fails("t.safetensors", t, nil, "needs a table of named tensors")
    save_fails("t.safetensors", {}, { shard_bytes = 8 }, "that of their index")
    save_fails(INDEX, {}, { shard_bytes = 0 }, "shard_bytes must be positive, got 0")
    save_fails("absent/t.npy", t, nil, path("absent/t.npy"), "No such file")
    save_fails(nil, t, nil, "it is a folder")
    assert.same({}, scratch.list(path()))
  end)

  it("are not loaded with wrong options", function()
    gk.save(path("t.npy"), gk.ones({ 1 }))
    load_fails("t.npy", { dtype = "i32" }, "dtype must be f32, f16, bf16 or f64, got i32")
    load_fails("t.npy", { only = "a" }, "one unnamed array")
    load_fails("t.npy", { prefix = "a" }, "the options are device, dtype, only")
  end)
end)
