local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local json, refuses = gk.json, support.refuses

describe("gk.json", function()
  local path = scratch.folder_per_test()

  local function nested(depth, width, inner)
    for _ = 1, depth do
      inner = support.array(width, function()
        return inner
      end)
    end
    return inner
  end

  it("reads what Python writes", function()
    local value = json.decode([[{"n": 1, "n": 9007199254740993, "x": [1.0, 1e-05, -Infinity, NaN],
      "text": "\u00e9\ud83d\ude00\u0000\/\n", "yes": true, "no": false, "none": null,
      "model_max_length": 1000000000000000019884624838656, "low": -92233720368547758081}]])
    assert.is_true(value.x[4] ~= table.remove(value.x))
    assert.same({
      n = 9007199254740993,
      x = { 1, 1e-5, -math.huge },
      text = "é😀\0/\n",
      yes = true,
      no = false,
      none = json.null,
      model_max_length = 1e30,
      low = -92233720368547758081.0,
    }, value)
    assert.same({ "integer", "float" }, { math.type(value.n), math.type(value.x[1]) })
    for text, bare in pairs({ ["7"] = 7, null = json.null, ["false"] = false }) do
      assert.equal(bare, json.decode(text))
    end
  end)

  it("keeps zero bytes in keys, every escaped character, and the size of any integer", function()
    local keys = json.decode([[{"": 1, "\u0000": 2, "a\u0000b": 3, "a": 4, "\\u0000": 5}]])
    assert.same({ [""] = 1, ["\0"] = 2, ["a\0b"] = 3, a = 4, ["\\u0000"] = 5 }, keys)
    for code = 0x10000, 0x10FFFF, 0x101 do
      local pair = ('"\\u%04x\\u%04X"'):format(0xD7C0 + (code >> 10), 0xDC00 + code % 1024)
      assert.equal(utf8.char(code), json.decode(pair), pair)
    end
    for text, value in pairs({
      ["9223372036854775808"] = 2.0 ^ 63,
      ["18446744073709551615"] = 2.0 ^ 64,
      ["-9223372036854775809"] = -2.0 ^ 63,
      ["-9223372036854775808"] = math.mininteger,
      ["0.10000000000000000000001"] = 0.1,
      ["100000000000000000000e-20"] = 1.0,
      ['"\\" 100000000000000000000"'] = '" 100000000000000000000',
    }) do
      local got = json.decode(("[%s, %s]"):format(text, text))[2]
      assert.same({ value, math.type(value) }, { got, math.type(got) })
    end
  end)

  it("writes a text back as it was", function()
    for _, text in ipairs({
      '{"":[],"B":{},"a":[[],{},null,[null]]}',
      "[0,-0.0,1.0,0.1,1e+100,0.30000000000000004,NaN,Infinity,-Infinity]",
      "[9223372036854775807,-9223372036854775808]",
      '"%s %d \\"\\\\ \\u0000\\u001f\\n\\t é"',
    }) do
      assert.equal(text, json.encode(json.decode(text)))
    end
    local list = json.decode("[1]")
    list[1] = nil
    assert.equal("[[],[],{}]", json.encode({ list, json.array(), {} }))
    local indented = '{\n  "a": [\n    1,\n    {}\n  ],\n  "b": []\n}'
    assert.equal(indented, json.encode(json.decode(indented), { indent = 2 }))
  end)

  it("gives random values back exactly", function()
    math.randomseed(5)
    local function text()
      return table.concat(support.array(math.random(0, 4), function()
        return utf8.char(({ math.random(0, 127), math.random(0xD7FF), 0x1F600 })[math.random(3)])
      end))
    end
    local function random(depth)
      local kind, value = math.random(depth > 0 and 6 or 4), {}
      if kind <= 4 then
        local float = string.unpack("d", string.pack("j", math.random(0)))
        return ({ math.random(0), float == float and float or 0.0, text(), json.null })[kind]
      end
      for i = 1, math.random(0, 5) do
        value[kind == 5 and i or text()] = random(depth - 1)
      end
      return kind == 5 and json.array(value) or value
    end
    for i = 1, 500 do
      local value = random(4)
      local again = json.decode(json.encode(value, { indent = i % 2 == 0 and 1 or nil }))
      assert.same(value, again)
      assert.equal(json.encode(value), json.encode(again))
    end
  end)

  it("can leave out the members that are null", function()
    local value = json.decode('{"a": null, "b": [null, {"c": null}]}', { omit_null = true })
    assert.same({ b = { json.null, {} } }, value)
  end)

  it("says where a text is wrong", function()
    refuses("text: it is not valid JSON", json.decode, "")
    refuses("(line 2, column 4)", json.decode, '{"a":\n[1,]}')
    refuses("not valid JSON", json.decode, "[1] [2]")
    refuses("more follows its value", json.decode, "[1, 2]\0 3")
    refuses("invalid utf-8", json.decode, '"caf\xE9 "')
    refuses("UTF-16", json.decode, "\xFF\xFE[\0]\0")
    refuses("text must be a string, got 5", json.decode, 5)
  end)

  it("says which value it cannot write", function()
    local loop = { a = {} }
    loop.a[1] = loop
    for text, value in pairs({
      ['value["w"][2] is a tensor, which JSON cannot hold'] = { w = { 1, gk.ones({}) } },
      ["value[1] is a function"] = { print },
      ["value has the key 3"] = { [1] = 1, [3] = 3 },
      ["value has the key 0"] = { [0] = "cat" },
      ['value has the key "a"'] = { 1, a = 2 },
      ["value[1] has text that is not UTF-8, from byte 4"] = { "caf\xE9" },
      ['value["a"][1] contains itself'] = loop,
    }) do
      refuses(text, json.encode, value)
    end
    refuses("value is nil, which JSON cannot hold; use gk.json.null", json.encode, nil)
  end)

  it("has the same limits in both directions", function()
    local deepest = json.encode(nested(2047, 1, 0))
    assert.equal(deepest, json.encode(json.decode(deepest)))
    refuses("greatest depth", json.encode, nested(2048, 1, 0))
    refuses("greatest depth", json.decode, "[" .. deepest .. "]")
    refuses("the limit for JSON, 100000000 bytes", json.encode, nested(7, 100, 0))
    local file <close> = assert(io.open(path("huge.json"), "w"))
    assert(file:seek("set", 100000000) and file:write("1") and file:flush())
    refuses("it has 100000001 bytes; the limit", json.load, path("huge.json"))
    refuses("line 1 passes the limit", (json.lines(path("huge.json"))))
  end)

  it("saves and loads files", function()
    json.save(path("a.json"), { steps = 3 })
    refuses("is a function", json.save, path("a.json"), { print })
    assert.equal('{"steps":3}\n', scratch.read(path("a.json")))
    assert.same({ steps = 3 }, json.load(path("a.json")))
    assert.same({ 1 }, json.load(scratch.write(path("b.json"), "\xEF\xBB\xBF[1]\r\n")))
    refuses("end the name in .json", json.save, path("a.npy"), {})
    refuses("json.load: " .. path("absent.json: cannot open it"), json.load, path("absent.json"))
    refuses("json.save: " .. path("no/a.json: cannot create it"), json.save, path("no/a.json"), {})
  end)

  it("goes through JSON Lines", function()
    local function all(text, options)
      local found = {}
      for value, line in json.lines(scratch.write(path("a.jsonl"), text), options) do
        found[line] = value
      end
      return found
    end
    local long = ("x"):rep(200000)
    local text = '\xEF\xBB\xBF{"a": null}\r\n\r\nfalse\n"' .. long .. '"\nnull'
    assert.same({ {}, nil, false, long, json.null }, all(text, { omit_null = true }))
    assert.same({}, all(""))
    support.fails(function()
      all("1\n\n[1,\n2]\n")
    end, "json.lines: " .. path("a.jsonl"), "(line 3, column 4)")
    refuses("absent: cannot open it: No such file", json.lines, path("absent"))
    refuses("cannot read it: Is a directory", (json.lines(path())))
  end)
end)
