-- Tiny byte-level tokenizers, as tokenizer.json files.
local gk = require("gk")

local tokenizer = {}

---A text in byte-level BPE's alphabet, in which a space is "Ġ".
---@param text string
---@return string
function tokenizer.spell(text)
  return (
    text:gsub("[\0- \127-\255]", function(character)
      local byte = character:byte()
      local moved = byte <= 32 and 0x100 + byte or byte <= 0xA0 and 0xA2 + byte
      return utf8.char(moved or byte == 0xAD and 0x143 or byte)
    end)
  )
end

---@class TinyTokenizer
---@field merges? string[][] pairs of plain texts
---@field special? string[] added tokens that are special
---@field added? (string|table)[] other added tokens; a table is an entry of added_tokens
---@field start? string a special token that the template puts before a text

---The contents of a file. Each byte's id is its value. The merges' ids follow from 256, then the
---special tokens', then the other added tokens'.
---@param options? TinyTokenizer
---@return table
function tokenizer.contents(options)
  options = options or {}
  local vocab, merges, added, count = {}, gk.json.decode("[]"), gk.json.decode("[]"), 256
  for byte = 0, 255 do
    vocab[tokenizer.spell(string.char(byte))] = byte
  end
  for i, pair in ipairs(options.merges or {}) do
    merges[i] = { tokenizer.spell(pair[1]), tokenizer.spell(pair[2]) }
    vocab[table.concat(merges[i])], count = count, count + 1
  end
  local ids = {}
  for kind, list in ipairs({ options.special or {}, options.added or {} }) do
    for _, token in ipairs(list) do
      local entry = { id = count, special = kind == 1, normalized = false }
      entry.single_word, entry.lstrip, entry.rstrip = false, false, false
      for key, value in pairs(type(token) == "table" and token or { content = token }) do
        entry[key] = value
      end
      added[#added + 1], ids[entry.content], count = entry, count, count + 1
    end
  end
  local start, text = options.start, { Sequence = { id = "A", type_id = 0 } }
  return {
    version = "1.0",
    added_tokens = added,
    pre_tokenizer = { type = "ByteLevel", add_prefix_space = false, trim_offsets = true },
    model = { type = "BPE", vocab = vocab, merges = merges },
    decoder = { type = "ByteLevel", add_prefix_space = false, trim_offsets = true },
    post_processor = start and {
      type = "TemplateProcessing",
      single = { { SpecialToken = { id = start, type_id = 0 } }, text },
      pair = { text, { Sequence = { id = "B", type_id = 1 } } },
      special_tokens = { [start] = { id = start, ids = { ids[start] }, tokens = { start } } },
    },
  }
end

---The contents of a file in the form of Llama 2, with byte fallback for "\n" and "é" alone, and
---with a normalizer and an added token of each kind.
---@return table
function tokenizer.fallback_contents()
  local vocab = {}
  for i, token in ipairs({ "<unk>", "<s>", "<0x0A>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a" }) do
    vocab[token] = i - 1
  end
  local contents = tokenizer.contents({
    special = { "<s>" },
    added = { { content = "b b", normalized = true, single_word = true, rstrip = true } },
    start = "<s>",
  })
  contents.post_processor.special_tokens["<s>"].ids = { 1 }
  contents.added_tokens[1].id, contents.added_tokens[2].id = 1, 9
  contents.pre_tokenizer = nil
  contents.model = { type = "BPE", vocab = vocab, merges = { "▁ a" }, unk_token = "<unk>" }
  contents.model.byte_fallback, contents.model.fuse_unk = true, true
  contents.normalizer = {
    type = "Sequence",
    normalizers = {
      { type = "NFC" },
      { type = "Prepend", prepend = "▁" },
      { type = "Replace", pattern = { String = " " }, content = "▁" },
    },
  }
  contents.decoder = {
    type = "Sequence",
    decoders = {
      { type = "Replace", pattern = { String = "▁" }, content = " " },
      { type = "ByteFallback" },
      { type = "Fuse" },
      { type = "Strip", content = " ", start = 1, stop = 0 },
    },
  }
  return contents
end

---Loads a file of these contents.
---@param contents table
---@return gk.Tokenizer
function tokenizer.load(contents)
  local path = os.tmpname()
  local _ <close> = setmetatable({}, {
    __close = function()
      os.remove(path)
    end,
  })
  local file = assert(io.open(path, "wb"))
  assert(file:write(gk.json.encode(contents)) and file:close())
  return gk.tokenizer.load(path)
end

---Writes tokenizer.json into a folder, and returns the folder.
---@param folder string
---@param options? TinyTokenizer
---@return string
function tokenizer.write(folder, options)
  gk.json.save(folder .. "/tokenizer.json", tokenizer.contents(options))
  return folder
end

return tokenizer
