-- Reads what finetune.lua learns from: plain text, or JSON Lines of texts, of prompts with their
-- completions, and of conversations.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")
local files = dofile(here .. "/files.lua")
local parts = dofile(here .. "/parts.lua")
local fail = console.fail

local documents = {}

---@class text.Document
---@field ids integer[]
---@field scored integer[]? the first and last places, in pairs, of the ids that count in the loss.
---By default all do

local ROLES = { system = true, user = true, assistant = true }

local function described(value)
  local text = value == nil and "none" or gk.json.encode(value)
  return utf8.len(text) > 40 and text:sub(1, utf8.offset(text, 38) - 1) .. "..." or text
end

local function a_string(name, value)
  return type(value) == "string" and value
    or fail("%s must be a string, got %s", name, described(value))
end

-- ---- A line ----

---@return text.Message[]
local function read_messages(list)
  if type(list) ~= "table" or not list[1] then
    fail("messages must be an array of messages, got %s", described(list))
  end
  local messages, has_answer = {}, false
  for i, item in ipairs(list) do
    local name, role = ("message %d"):format(i), type(item) == "table" and item.role or nil
    if not ROLES[role or false] then
      fail("the role of %s must be system, user or assistant, got %s", name, described(role))
    elseif role == "system" and i > 1 then
      fail("%s is the system's, which only the first may be", name)
    elseif type(item.tool_calls) == "table" and item.tool_calls[1] then
      fail("%s has tool_calls, which cannot be learnt from", name)
    end
    local thoughts = item.reasoning_content or item.thinking
    messages[i] = {
      role = role,
      content = a_string("the content of " .. name, item.content),
      thoughts = thoughts and a_string("the reasoning of " .. name, thoughts),
    }
    has_answer = has_answer or role == "assistant"
  end
  return has_answer and messages or fail("no message is the assistant's, so nothing can be learnt")
end

---@param folder text.Folder
---@return integer[]
local function whole_text(folder, text)
  local ids = folder:encode(text)
  ids[#ids + 1] = folder.stop_tokens[1]
  return ids
end

---@param line string
local function decoded(line)
  local ok, value = pcall(gk.json.decode, line, { omit_null = true })
  if not ok then
    local cause = console.cause(value):gsub("^json.decode: text: ", ""):gsub("%(line 1, ", "(")
    fail("%s; each line must be one whole object", cause)
  end
  return value
end

---@param line string
---@param folder text.Folder
---@param chat fun(): text.Chat
---@return text.Document
local function read_record(line, folder, chat)
  local record = decoded(line)
  local fields = type(record) == "table" and record or {}
  if fields.messages then
    local messages = read_messages(fields.messages)
    return chat():document(messages)
  elseif fields.completion or fields.prompt and not fields.text then
    local prompt = a_string("prompt", fields.prompt)
    local ids = whole_text(folder, prompt .. a_string("completion", fields.completion))
    return { ids = ids, scored = { parts.common_length(folder:encode(prompt), ids) + 1, #ids } }
  elseif fields.text then
    return { ids = whole_text(folder, a_string("text", fields.text)) }
  end
  local form = 'it must be an object with "text", "messages", or "prompt" and "completion", got %s'
  return fail(form, described(record))
end

-- ---- A file ----

---It is read once, so it may be a pipe.
---@param path string
---@param folder text.Folder
---@param chat fun(): text.Chat called only if there is a conversation
---@return text.Document[] list
---@return boolean is_plain whether it is one plain text
function documents.read(path, folder, chat)
  local text, list = files.read_text(path), {}
  local ending = path:lower():match("%.(%a+)$")
  local is_json = ending == "jsonl" or ending == "json"
  if text:find(is_json and "^%s*%[" or '^%s*%[%s*{%s*"') then
    fail("%s is one JSON array; write it as JSON Lines, with an object on each line", path)
  elseif not (is_json or text:find('^%s*{%s*"')) then
    return { { ids = folder:encode(text) } }, true
  end
  local bar <close> = gk.progress(nil, { label = "reading", unit = "lines" })
  local number = 0
  for line in text:gmatch("[^\n]*") do
    number = number + 1
    if line:find("%S") then
      local ok, document = pcall(read_record, line, folder, chat)
      list[#list + 1] = ok and document
        or fail("%s, line %d: %s", path, number, console.cause(document))
    end
    bar:advance()
  end
  return list, false
end

---Divides a plain text before its last `share`.
---@param document text.Document
---@param share number
---@param start integer[] the ids before every text
---@return text.Document[] train
---@return text.Document[] held_out
function documents.split_text(document, share, start)
  local ids = document.ids
  local kept = math.max(#ids - math.max(math.ceil(#ids * share), 2), 0)
  local tail = table.move(ids, kept + 1, #ids, #start + 1, { table.unpack(start) })
  return { { ids = table.move(ids, 1, kept, 1, {}) } }, { { ids = tail } }
end

---Takes out a share of the documents, evenly spaced and ending with the last.
---@param list text.Document[]
---@param share number
---@return text.Document[] train
---@return text.Document[] held_out
function documents.split_list(list, share)
  local train, held_out, count = {}, {}, math.max(math.floor(#list * share + 0.5), 1)
  for i, document in ipairs(list) do
    table.insert(i * count % #list < count and held_out or train, document)
  end
  return train, held_out
end

---Tells one set of documents from another.
---@param list text.Document[]
---@return string
function documents.hash(list)
  local hash = 0
  for _, document in ipairs(list) do
    for _, numbers in ipairs({ document.ids, document.scored }) do
      for i = 1, #numbers do
        hash = hash * 1000003 + numbers[i] + 1
      end
      hash = hash * 1000003
    end
  end
  return ("%016x"):format(hash)
end

return documents
