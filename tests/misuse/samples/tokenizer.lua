-- Samples for tokenizers and their streams.
local add = require("misuse.samples.common").add
local tiny = require("support.tokenizer")

local function tokenizer()
  return tiny.load(tiny.fallback_contents())
end

local function stream()
  return tokenizer():stream()
end

add("gk.tokenizer.load", tiny.write)
add("tokenizer.encode", function()
  return tokenizer(), "<s>a b b é", { special = true, added = true }
end)
add("tokenizer.decode", function()
  return tokenizer(), { 1, 8, 3, 4 }, { special = false }
end)
add("tokenizer.stream", function()
  return tokenizer(), { special = false }
end)
add("tokenizer.id", function()
  return tokenizer(), "a"
end)
add("tokenizer.token", function()
  return tokenizer(), 1
end)
add("tokenizer.template tokenizer.free tokenizer.__len tokenizer.__gc tokenizer.__close", tokenizer)
add("stream.push", function()
  return stream(), 8
end)
add("stream.finish stream.free stream.__gc stream.__close", stream)
