-- A request's text as tokens, for service.lua. A model whose answers end in <|im_end|>, as those of
-- SmolLM2 and Qwen3 do, gets it as a user's turn. Any other continues it.

---@param ids integer[]
---@param more integer[]
local function append(ids, more)
  table.move(more, 1, #more, #ids + 1, ids)
end

---@param tokenizer gk.Tokenizer
---@param stop_tokens integer[]
---@param text string stays plain text, even where it spells a turn mark
---@return integer[]
return function(tokenizer, stop_tokens, text)
  local is_chat = false
  for _, id in ipairs(stop_tokens) do
    is_chat = is_chat or id == tokenizer:id("<|im_end|>")
  end
  local before, after = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
  local ids = tokenizer:template()
  append(ids, tokenizer:encode(is_chat and before or "", { special = true }))
  append(ids, tokenizer:encode(text, { added = false }))
  append(ids, tokenizer:encode(is_chat and after or "", { special = true }))
  return ids
end
