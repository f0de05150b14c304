-- gk.tokenizer on tiny files. tests/tokenizer/compare.py compares it with the `tokenizers` library.
local gk = require("gk")
local lfs = require("lfs")
local scratch = require("support.scratch")
local support = require("support")
local tiny = require("support.tokenizer")

local refuses, SPECIAL, BROKEN = support.refuses, { special = true }, "\u{FFFD}"

local function byte_level(options)
  return tiny.load(tiny.contents(options))
end

local function fallback()
  return tiny.load(tiny.fallback_contents())
end

-- The tokens of a text, with "|" between them.
local function cut(tokenizer, text, options)
  local tokens = {}
  for i, id in ipairs(tokenizer:encode(text, options)) do
    tokens[i] = tokenizer:token(id)
  end
  return table.concat(tokens, "|")
end

local function split_on(pattern, behavior, invert)
  behavior = behavior or "Isolated"
  return { type = "Split", pattern = { Regex = pattern }, behavior = behavior, invert = invert }
end

-- A tokenizer that shows the pieces of this step: each starts with "_".
local function showing(step)
  local contents = tiny.contents()
  local marks = { type = "Metaspace", replacement = "_", split = false }
  local bytes = { type = "ByteLevel", add_prefix_space = false, use_regex = false }
  contents.pre_tokenizer = { type = "Sequence", pretokenizers = { step, bytes, marks } }
  return tiny.load(contents)
end

local function pieces(step, text)
  local tokenizer = showing(step)
  return tokenizer:decode(tokenizer:encode(text))
end

local function streamed(tokenizer, ids, options)
  local stream, texts = tokenizer:stream(options), {}
  for i, id in ipairs(ids) do
    texts[i] = stream:push(id)
  end
  texts[#ids + 1] = stream:finish()
  return texts
end

describe("gk.tokenizer.load", function()
  local path = scratch.folder_per_test()

  it("takes a folder, a file or a link, with a byte order mark and CRLF too", function()
    assert(lfs.mkdir(path("my 100% model")))
    local folder = tiny.write(path("my 100% model"), { merges = { { "a", "b" } } })
    local text = scratch.read(folder .. "/tokenizer.json")
    scratch.write(path("blob"), "\u{FEFF}" .. text:gsub("\n", "\r\n"))
    assert(lfs.link("blob", path("tokenizer.json"), true))
    for _, place in ipairs({ folder, folder .. "/", folder .. "/tokenizer.json", path() }) do
      assert.same({ 256, 99 }, gk.tokenizer.load(place):encode("abc"))
    end
  end)

  it("names the file that is missing or is something else", function()
    refuses(path() .. ": the folder has no tokenizer.json", gk.tokenizer.load, path())
    refuses(path("none") .. ": cannot open it", gk.tokenizer.load, path("none"))
    refuses("it is not a tokenizer", gk.tokenizer.load, scratch.write(path("c"), '{"a": 1}'))
    refuses("not valid JSON", gk.tokenizer.load, scratch.write(path("c"), '{"model": {'))
    local surrogate =
      scratch.write(path("c"), '{"model": {"type": "BPE", "vocab": {"\xED\xA0\x80": 0}}}')
    refuses("UTF-8", gk.tokenizer.load, surrogate)
  end)

  it("is timed by its benchmark", function()
    local script, text = "scripts/bench_tokenizer.lua", scratch.write(path("a.txt"), "some text")
    local result = scratch.run_gk({ script, tiny.write(path()), text, "--samples=1" })
    assert.matches("load\n.*MB/s  [^\n]*a%.txt\n.*a million digits\n$", result.out)
    assert.matches("none: No such file", scratch.run_gk({ script, path(), path("none") }).err)
  end)

  it("refuses by name what it does not know", function()
    local first = { type = "Metaspace", replacement = "_", prepend_scheme = "first" }
    local backwards = { { type = "Fuse" }, { type = "ByteFallback" } }
    for message, change in pairs({
      ["model Unigram is not supported"] = { model = { type = "Unigram" } },
      ["dropout is not supported"] = { model = { dropout = 0.1 } },
      ["end_of_word_suffix is not supported"] = { model = { end_of_word_suffix = "</w>" } },
      ['model BPE: the field "novel" is not'] = { model = { novel = true } },
      ["fuse_unk must be a boolean, got a number"] = { model = { fuse_unk = 1 } },
      ['merge 1 needs "ab", which vocab lacks'] = { model = { merges = { "a b" } } },
      ["merge 2 is not two tokens"] = { model = { merges = { "▁ a", "a b a" } } },
      ["both have the id 0"] = { model = { vocab = { a = 0, b = 0 } } },
      ["from 0 to 2097151, got -1"] = { model = { vocab = { a = -1 } } },
      ["normalizer Lowercase is not supported"] = { normalizer = { type = "Lowercase" } },
      ["pre_tokenizer Whitespace is not supported"] = { pre_tokenizer = { type = "Whitespace" } },
      ['behavior "Other" is not supported'] = { pre_tokenizer = split_on("a", "Other") },
      ['"first" is not supported after a step'] = { pre_tokenizer = first },
      ["decoder WordPiece is not supported"] = { decoder = { type = "WordPiece" } },
      ["ByteFallback: it is not supported in this place"] = { decoder = { decoders = backwards } },
      ["post_processor Other is not supported"] = { post_processor = { type = "Other" } },
      ["the limits are 1 and 256"] = { added_tokens = { { content = ("x"):rep(257) } } },
      ['two tokens are spelt "x"'] = { added_tokens = { { content = "x" }, { content = "x" } } },
    }) do
      local contents = tiny.fallback_contents()
      local part, fields = next(change)
      contents[part] = contents[part] or {}
      for key, value in pairs(fields) do
        contents[part][key] = value
      end
      refuses(message, tiny.load, contents)
    end
  end)

  it("encodes a text whole, whatever the file says of truncation and padding", function()
    local contents = tiny.fallback_contents()
    local want = tiny.load(contents):encode("a b a")
    contents.truncation, contents.padding = { max_length = 1 }, { strategy = { Fixed = 64 } }
    assert.is_true(#want > 1)
    assert.same(want, tiny.load(contents):encode("a b a"))
  end)

  it("refuses a pattern that PCRE2 would read differently", function()
    for pattern, construct in pairs({
      ["[a-z&&[^b]]"] = "&&",
      ["[a[b]]"] = "[",
      ["[[:alpha:]]"] = "[",
      ["a{1,3}+"] = "{1,3}+",
      ["a{2}?"] = "{2}?",
      ["a{,2}"] = "{,2}",
      ["\\h"] = "\\h",
      ["a\\b"] = "\\b",
      ["\\xE9"] = "\\x",
      ["\\p{Han}"] = "\\p{Han}",
      ["[\\P{L}]"] = "\\P",
      ["(?m:.)"] = "(?m:",
      ["(?i)a"] = "(?i)",
      ["(?i:ss)"] = "ss",
      ["(?i:é)"] = "é",
      ["(*UCP)a"] = "(*UC",
    }) do
      refuses(
        ('"%s" in its pattern is not supported'):format(construct),
        showing,
        split_on(pattern)
      )
    end
    refuses("can match empty text", showing, split_on("a*"))
    refuses("missing closing parenthesis", showing, split_on("(a"))
  end)
end)

describe("a tokenizer", function()
  it("has its vocabulary and its template", function()
    local tokenizer = byte_level({ merges = { { " ", "a" } }, special = { "<s>" }, start = "<s>" })
    assert.same({ 258, 256, 257 }, { #tokenizer, tokenizer:id("Ġa"), tokenizer:id("<s>") })
    assert.same({ "Ġa", "<s>" }, { tokenizer:token(256), tokenizer:token(257) })
    assert.is_nil(tokenizer:id(" a"))
    assert.is_nil(tokenizer:token(258))
    assert.same({ { 257 }, {} }, { tokenizer:template() })
    assert.same({ {}, {} }, { byte_level():template() })
    assert.same({ { 97 }, {} }, { tokenizer:encode("a"), tokenizer:encode("") })
  end)

  it("merges as the plain algorithm does: lowest rank first, then leftmost", function()
    math.randomseed(1)
    for _ = 1, 20 do
      local tokens, merges, ranks, known = { "a", "b", "c" }, {}, {}, {}
      for _ = 1, 12 do
        local left, right = tokens[math.random(#tokens)], tokens[math.random(#tokens)]
        if not known[left .. right] then
          table.insert(merges, math.random(#merges + 1), { left, right })
          tokens[#tokens + 1], known[left .. right] = left .. right, true
        end
      end
      for rank, pair in ipairs(merges) do
        ranks[table.concat(pair, " ")] = rank
      end
      local tokenizer = byte_level({ merges = merges })
      for _ = 1, 20 do
        local word = support.array(math.random(40), function()
          return tokens[math.random(3)]
        end)
        local text = table.concat(word)
        repeat
          local best, least = nil, math.huge
          for i = 1, #word - 1 do
            local rank = ranks[word[i] .. " " .. word[i + 1]] or math.huge
            best, least = rank < least and i or best, math.min(rank, least)
          end
          if best then
            word[best] = word[best] .. table.remove(word, best + 1)
          end
        until not best
        assert.equal(table.concat(word, "|"), cut(tokenizer, text))
      end
    end
  end)

  it("takes a whole word from the vocabulary with ignore_merges", function()
    local contents = tiny.contents()
    contents.model.vocab.ab = 256
    assert.equal("a|b", cut(tiny.load(contents), "ab"))
    contents.model.ignore_merges = true
    assert.equal("ab|!|a|b|c", cut(tiny.load(contents), "ab!abc"))
  end)

  it("normalises, and falls back to bytes and then to the unknown token", function()
    assert.equal("▁a|▁|<0xC3>|<0xA9>|<0x0A>|<unk>|b", cut(fallback(), "a e\u{301}\n中文b"))
    local contents = tiny.fallback_contents()
    contents.model.fuse_unk = false
    assert.equal("▁|<unk>|<unk>", cut(tiny.load(contents), "中文"))
    contents.model.unk_token = "<none>"
    refuses("U+4E2D needs the tokenizer's unk_token", cut, tiny.load(contents), "中")
  end)

  it("prepends Metaspace's mark by its scheme", function()
    local contents = tiny.fallback_contents()
    contents.normalizer = nil
    for scheme, wanted in pairs({
      always = "▁a|<s>|▁a",
      first = "▁a|<s>|a",
      never = "a|<s>|a",
    }) do
      contents.pre_tokenizer = { type = "Metaspace", replacement = "▁", prepend_scheme = scheme }
      assert.equal(wanted, cut(tiny.load(contents), "a<s>a", SPECIAL))
    end
  end)

  it("splits by each behaviour", function()
    for behavior, wanted in pairs({
      Removed = "_a_b_c",
      Isolated = "_a_-_b_-_-_c",
      MergedWithPrevious = "_a-_b-_-_c",
      MergedWithNext = "_a_-b_-_-c",
      Contiguous = "_a_-_b_--_c",
    }) do
      assert.equal(wanted, pieces(split_on("-", behavior), "a-b--c"))
    end
    assert.equal("_-_-_-", pieces(split_on("-", "Removed", true), "a-b--c"))
    assert.equal("_a_1_²_b", pieces({ type = "Digits", individual_digits = true }, "a1²b"))
  end)

  it("reads a pattern as Oniguruma does, with Unicode 16", function()
    for _, case in ipairs({
      { "\\s", "\u{180E}\u{85}", "_\u{85}" },
      { "\\w", "-\u{301}-²", "_\u{301}_²" },
      { ".$", "ab\ncd", "_b_d" },
      { "(?i:'s)", "'S'ſ't", "_'S_'ſ" },
      { "\\p{S}", "a\u{1FA77}", "_\u{1FA77}" },
      { "[^\\p{L}]", "\u{31350}1", "_1" },
    }) do
      assert.equal(case[3], pieces(split_on(case[1], "Removed", true), case[2]))
    end
  end)

  it("keeps the spelling of a special token as text, unless asked", function()
    local tokenizer = byte_level({ special = { "<s>" }, added = { "<t>", "<t>>" } })
    assert.equal("<|s|>|<t>|<t>>", cut(tokenizer, "<s><t><t>>"))
    assert.equal("<s>|<t>", cut(tokenizer, "<s><t>", SPECIAL))
    assert.equal("<|s|>|<|t|>", cut(tokenizer, "<s><t>", { added = false }))
    refuses("added cannot be false", cut, tokenizer, "", { special = true, added = false })
    assert.equal("<s><t>", tokenizer:decode({ 256, 257 }))
    assert.equal("<t>", tokenizer:decode({ 256, 257 }, { special = false }))
  end)

  it("applies the flags of added tokens", function()
    local tokenizer = byte_level({
      added = {
        { content = "<l>", lstrip = true },
        { content = "<r>", rstrip = true },
        { content = "ab", single_word = true },
      },
    })
    assert.equal("x|<l>|Ġ|<r>|y", cut(tokenizer, "x \t<l> <r>\u{3000}\ny"))
    assert.equal("ab|-|a|b|c|-|_|a|b", cut(tokenizer, "ab-abc-_ab"))
    assert.same({ 9 }, fallback():encode("b b"))
  end)

  it("names the offset of a byte that is not UTF-8", function()
    local tokenizer = byte_level()
    for wrong in ("\xFF \x80 \xC0\x80 \xE4\xB8 \xED\xA0\x80 \u{110000}"):gmatch("[^ ]+") do
      local message = ("the byte 0x%02X at offset 3"):format(wrong:byte())
      refuses(message, tokenizer.encode, tokenizer, "aé" .. wrong)
    end
  end)

  it("refuses steps that make a text grow without bound", function()
    local contents = tiny.fallback_contents()
    contents.normalizer.normalizers = support.array(50, function()
      return { type = "Replace", pattern = { String = "a" }, content = "aa" }
    end)
    refuses("make the text too long", cut, tiny.load(contents), "a")
    contents.added_tokens[2].content = "a"
    refuses('added_tokens: "a": normalizer: ', tiny.load, contents)
  end)

  it("names an id that is none", function()
    local tokenizer = byte_level()
    refuses("ids[2] must be an integer from 0", tokenizer.decode, tokenizer, { 1, -1 })
    refuses("got 1.5", tokenizer.token, tokenizer, 1.5)
  end)
end)

describe("decoding", function()
  it("gives back random text, streamed in whole characters", function()
    math.randomseed(2)
    local tokenizer = byte_level({ merges = { { "\xB8", "\xAD" }, { "\xAD", "\xE4" } } })
    local codes = { 0, 32, 10, 13, 65, 0xAD, 0xE9, 0x4E2D, 0x4E2D, 0x1F600, 0x10FFFF }
    for _ = 1, 200 do
      local text = utf8.char(table.unpack(support.array(math.random(0, 20), function()
        return codes[math.random(#codes)]
      end)))
      local ids = tokenizer:encode(text)
      assert.equal(text, tokenizer:decode(ids))
      assert.equal(text, table.concat(streamed(tokenizer, ids)))
    end
    assert.same({ "a", "", "", "中", "" }, streamed(tokenizer, { ("a中"):byte(1, -1) }))
  end)

  it("streams any ids to the text that decode gives", function()
    math.randomseed(3)
    for _, tokenizer in ipairs({ byte_level({ special = { "<s>" } }), fallback() }) do
      for round = 1, 300 do
        local options = { special = round % 2 == 0 }
        local ids = support.array(math.random(0, 12), function()
          return math.random(0, #tokenizer + 1)
        end)
        local texts = streamed(tokenizer, ids, options)
        assert.equal(tokenizer:decode(ids, options), table.concat(texts))
        assert.is_truthy(utf8.len(table.concat(texts, " ")))
      end
    end
  end)

  it("replaces broken characters, and skips ids that have no token", function()
    local ids = { 0xE4, 0xB8, 97, 0xFF, 0xC3, 9999, 0xA9, 0xF0 }
    assert.equal(BROKEN .. "a" .. BROKEN .. "é" .. BROKEN, byte_level():decode(ids))
    assert.same({ "a", "", "", "é a", "" }, streamed(fallback(), { 8, 3, 4, 8 }))
    assert.equal(BROKEN:rep(3), fallback():decode({ 3, 4, 3 }))
  end)

  it("starts afresh after finish, and outlives the tokenizer", function()
    local tokenizer = fallback()
    local stream = tokenizer:stream()
    tokenizer:free()
    local texts = { stream:push(8), stream:push(8), stream:finish(), stream:push(8) }
    assert.same({ "a", " a", "", "a" }, texts)
    refuses("has been freed", tokenizer.encode, tokenizer, "a")
  end)
end)

-- Quadratic time would be many minutes, so the bound leaves room for sanitizers.
describe("a long run", function()
  local LENGTH = 300000

  local function encodes_quickly(tokenizer, unit)
    local start = os.clock()
    local ids = tokenizer:encode(unit:rep(LENGTH))
    assert.is_true(os.clock() - start < 10, unit)
    return ids
  end

  it("of one kind of character encodes in linear time", function()
    local merges = { { "a", "a" }, { "aa", "aa" }, { " ", " " }, { "7", "7" } }
    local tokenizer = byte_level({ merges = merges })
    for unit, count in pairs({ a = LENGTH / 4, [" "] = LENGTH / 2, ["7"] = LENGTH / 2 }) do
      assert.equal(count, #encodes_quickly(tokenizer, unit))
    end
    assert.equal(2, #encodes_quickly(fallback(), "\u{301}\u{323}"))
  end)

  it("passes many added tokens, and those that strip", function()
    local added = support.array(2000, function(i)
      return ("<reserved %d>"):format(i)
    end)
    added[#added + 1] = { content = " ", lstrip = true, rstrip = true }
    local tokenizer = byte_level({ added = added })
    assert.equal(1, #encodes_quickly(tokenizer, " "))
    assert.equal(2 * LENGTH, #encodes_quickly(tokenizer, "<r"))
  end)

  it("overflows no stack in a pattern, and one that explodes is an error", function()
    assert.equal(2 * LENGTH + 1, #encodes_quickly(showing(split_on("(?:a|bc?)+")), "ab"))
    refuses("match limit", cut, showing(split_on("(?:a|aa)+(?=b)")), ("a"):rep(100))
  end)
end)
