-- Tokenises a conversation, in which turn marks and people's messages alternate. It is encoded as
-- one text, since tokens may span its parts. Only where a message spells a special token or a mark
-- is the text cut, inside that spelling, which therefore stays text.
local parts = {}

---@class text.Part
---@field text string
---@field is_message? boolean
---@field is_scored? boolean whether the model is to learn it

---How many ids two arrays start with in common.
---@param a integer[]
---@param b integer[]
---@return integer
function parts.common_length(a, b)
  local count = 0
  while a[count + 1] and a[count + 1] == b[count + 1] do
    count = count + 1
  end
  return count
end

---Tells by id whether a token is special, or among `marks`, which need not be.
---@param tokenizer gk.Tokenizer
---@param marks string[]
---@return table<integer, boolean>
function parts.reserved(tokenizer, marks)
  local is_reserved = {}
  for _, mark in ipairs(marks) do
    is_reserved[tokenizer:id(mark) or -1] = true
  end
  return setmetatable(is_reserved, {
    __index = function(_, id)
      is_reserved[id] = tokenizer:decode({ id }, { special = false }) ~= tokenizer:decode({ id })
      return is_reserved[id]
    end,
  })
end

---Adds the places after the first character of each reserved spelling in a message.
local function add_cuts(cuts, before, message, tokenizer, is_reserved)
  local from = 1
  for _, id in ipairs(tokenizer:encode(message, { special = true })) do
    local first, last
    if is_reserved[id] then
      first, last = message:find(tokenizer:token(id), from, true)
    end
    if first then
      cuts[#cuts + 1], from = before + utf8.offset(message, 2, first) - 1, last + 1
    end
  end
end

---Some tokenizers put a space before every text. The rest of a word gets none if it is encoded
---after a line's end, whose ids are then left out.
local function append_rest(ids, tokenizer, text)
  local rest = tokenizer:encode("\n" .. text, { special = true })
  table.move(rest, #tokenizer:encode("\n") + 1, #rest, #ids + 1, ids)
end

local function encode_cut(tokenizer, text, cuts)
  local ids = tokenizer:encode(text:sub(1, cuts[1]), { special = true })
  for i, cut in ipairs(cuts) do
    append_rest(ids, tokenizer, text:sub(cut + 1, cuts[i + 1]))
  end
  return ids
end

---@param tokenizer gk.Tokenizer
---@param list text.Part[]
---@param is_reserved table<integer, boolean>
---@return text.Document
function parts.encode(tokenizer, list, is_reserved)
  local texts, cuts, edges, length = {}, {}, {}, 0
  for i, part in ipairs(list) do
    if part.is_message then
      add_cuts(cuts, length, part.text, tokenizer, is_reserved)
    end
    texts[i], length = part.text, length + #part.text
    if (part.is_scored or false) ~= (list[i + 1] and list[i + 1].is_scored or false) then
      edges[#edges + 1] = length
    end
  end
  local text = table.concat(texts)
  local ids, scored = encode_cut(tokenizer, text, cuts), {}
  for i, edge in ipairs(edges) do
    local count = parts.common_length(encode_cut(tokenizer, text:sub(1, edge), cuts), ids)
    scored[i] = count + i % 2 -- a span's first, or its last
  end
  return { ids = ids, scored = scored }
end

return parts
