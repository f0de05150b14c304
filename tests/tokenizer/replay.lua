-- Checks gk.tokenizer against the records of compare.py. One with a path names the tokenizer of
-- those that follow.
local gk = require("gk")

local SHOWN = 3 -- differences for each tokenizer

local name, tokenizer
local tokenizers, checks, differences, shown = 0, 0, 0, 0

local function show(value)
  return value == nil and "nil" or gk.json.encode(value):sub(1, 600)
end

---@param what string
---@param input any
---@param got any
---@param wanted any
local function check(what, input, got, wanted)
  checks = checks + 1
  if type(got) == "table" then
    got, wanted = table.concat(got, " "), table.concat(wanted, " ")
  end
  if got ~= wanted then
    differences, shown = differences + 1, shown + 1
    if shown <= SHOWN then
      local message = "%s: %s of %s\n  gk:      %s\n  library: %s"
      print(message:format(name, what, show(input), show(got), show(wanted)))
    end
  end
end

local function check_vocabulary(record)
  check("the size", "it", #tokenizer, #record.tokens)
  for token, id in pairs(record.vocab) do
    check("id", token, tokenizer:id(token), id)
    check("token", id, tokenizer:token(id), record.tokens[id + 1])
  end
  for text, wanted in pairs({ [""] = record.template, ["a tao"] = record.wrapped }) do
    local ids, after = tokenizer:template()
    for _, more in ipairs({ tokenizer:encode(text, { special = true }), after }) do
      table.move(more, 1, #more, #ids + 1, ids)
    end
    check("template", text, ids, wanted)
  end
end

local function check_decoding(ids, options, wanted)
  check("decode", ids, tokenizer:decode(ids, options), wanted)
  local stream <close>, pieces = tokenizer:stream(options), {}
  for i, id in ipairs(ids) do
    pieces[i] = stream:push(id)
    assert(utf8.len(pieces[i]), "a stream has given part of a character")
  end
  check("stream", ids, table.concat(pieces) .. stream:finish(), wanted)
end

for record in gk.json.lines(arg[1]) do
  local text = record.text
  if record.path then
    name, tokenizer = record.name, gk.tokenizer.load(record.path)
    tokenizers, shown = tokenizers + 1, 0
  elseif record.vocab then
    check_vocabulary(record)
  elseif text then
    check("encode, special", text, tokenizer:encode(text, { special = true }), record.ids)
  end
  if record.ordinary then
    check("encode", text, tokenizer:encode(text), record.ordinary)
    check("encode, not added", text, tokenizer:encode(text, { added = false }), record.bare)
  end
  if record.decoded then
    check_decoding(record.ids, nil, record.decoded)
    check_decoding(record.ids, { special = false }, record.skipped)
  end
end

print(("%d tokenizers, %d checks, %d differences"):format(tokenizers, checks, differences))
os.exit(checks > 0 and differences == 0)
