-- Conversations with a model: messages as its tokens, and its answer's tokens as text.
local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local FORMATS = dofile(here .. "/formats.lua")
local fail = dofile(here .. "/../lib/console.lua").fail
local parts = dofile(here .. "/parts.lua")

---@class text.Message
---@field role "system"|"user"|"assistant" only the first may be the system's
---@field content string
---@field thoughts? string by default, what the content has before "</think>"

---@class text.Chat
---@field folder text.Folder
---@field format text.Format
---@field stop_tokens integer[]
---@field time integer for formats that tell the date
---@field is_reserved table<integer, boolean>
local Chat = {}
Chat.__index = Chat

---The names that --format takes.
---@type string[]
Chat.FORMATS = {}
for i, format in ipairs(FORMATS) do
  Chat.FORMATS[i] = format.name
end

-- ---- Choosing the format ----

---By the template or, if there is none, by an end token that only chat models have.
---@param format text.Format
---@param folder text.Folder
---@param template string?
local function fits(format, folder, template)
  if template then
    return template:find(format.sign, 1, true) ~= nil
  end
  for _, id in ipairs(folder.stop_tokens) do
    if format.ends and id == folder.tokenizer:id(format.ends[1]) then
      return true
    end
  end
  return false
end

---@param folder text.Folder
---@param name string?
---@return text.Format
local function choose_format(folder, name)
  local template = folder.template and folder.template:gsub("\\(['n])", { n = "\n", ["'"] = "'" })
  for _, known in ipairs(FORMATS) do
    if known.name == name or not name and fits(known, folder, template) then
      local format = setmetatable({}, { __index = known })
      if template and fits(known, folder, template) then
        format.start = template:find("bos_token") and "{bos}" or ""
        if format.adapt then
          format.adapt(format, template)
        end
      end
      return format
    end
  end
  local advice = "--format names the turn marks: " .. table.concat(Chat.FORMATS, ", ")
  if template then
    return fail("the chat template of %s is of no known family; %s", folder.path, advice)
  end
  return fail("%s has no chat template, so it seems to be a base model; %s", folder.path, advice)
end

---@param folder text.Folder
---@param options {format: string?, time: integer?, no_thinking: boolean?}
---@return text.Chat
function Chat.new(folder, options)
  local format, tokenizer = choose_format(folder, options.format), folder.tokenizer
  for _, mark in ipairs(format.marks) do
    if not tokenizer:id(mark) then
      fail("the format %s needs the token %s, which %s lacks", format.name, mark, folder.path)
    end
  end
  if options.no_thinking and (format.cue or format.has_channels) and not format.no_thinking then
    fail("--no-thinking does not apply to %s, which always thinks", folder.path)
  end
  for key, text in pairs(options.no_thinking and format.no_thinking or {}) do
    format[key] = text
  end
  local stop_tokens = { table.unpack(folder.stop_tokens) }
  for _, mark in ipairs(format.ends or {}) do
    stop_tokens[#stop_tokens + 1] = tokenizer:id(mark)
  end
  return setmetatable({
    folder = folder,
    format = format,
    stop_tokens = stop_tokens,
    time = options.time or os.time(),
    is_reserved = parts.reserved(tokenizer, { "<think>", "</think>", table.unpack(format.marks) }),
  }, Chat)
end

-- ---- Messages as tokens ----

---@param text string
---@param class string of the characters to take off both ends
local function trimmed(text, class)
  local first = text:find("[^" .. class .. "]")
  return first and text:match(".*[^" .. class .. "]", first) or ""
end

---Appends a string of the format. A value is a message, or a function that appends parts itself.
---@param list text.Part[]
---@param form string?
---@param values? table<string, string|function>
---@param is_scored? boolean
function Chat:_add(list, form, values, is_scored)
  for literal, key, rest in ((form or "") .. "{}"):gmatch("(.-){(%a*) ?(.-)}") do
    local value = values and values[key]
    if key == "date" then
      literal = literal .. os.date(rest, self.time)
    elseif key == "bos" or key == "eos" then
      local lack = "the format %s needs a %s_token, which %s lacks"
      literal = literal .. (self.folder[key] or fail(lack, self.format.name, key, self.folder.path))
    end
    list[#list + 1] = { text = literal, is_scored = is_scored }
    if type(value) == "function" then
      value()
    elseif value then
      list[#list + 1] = { text = value, is_message = true, is_scored = is_scored }
    end
  end
end

---@param message text.Message
---@param content? string
function Chat:_text_of(message, content)
  content = content or message.content
  return (self.format.trims or {})[message.role] and trimmed(content, "%s") or content
end

---A model that thinks aloud sees only the thoughts of its last answer.
---@param message text.Message
---@param is_last boolean
function Chat:_add_answer(list, message, is_last)
  local format, thoughts, content = self.format, message.thoughts, message.content
  local thinks = format.last_answer or (self.folder.template or ""):find("</think>", 1, true)
  if thinks and content:find("</think>", 1, true) then
    local before = content:match("^(.-)</think>")
    thoughts = thoughts or before:match("^.*<think>(.*)") or before
    content = content:match("^.*</think>\n*(.*)")
  end
  local form = is_last and (thoughts and format.thoughtful_answer or format.last_answer)
  local values =
    { text = self:_text_of(message, content), thoughts = trimmed(thoughts or "", "\n") }
  self:_add(list, format.opening)
  self:_add(list, form or format.answer, values, true)
  self:_add(list, format.after)
end

---@param messages text.Message[]
---@return text.Part[]
function Chat:_parts(messages)
  local format, list = self.format, {}
  local first = messages[1].role == "system" and messages[1]
  local function add_system()
    local text = first and self:_text_of(first)
      or function()
        self:_add(list, format.default_system)
      end
    self:_add(list, (first or format.default_system) and format.system or "", { text = text })
  end
  self:_add(list, format.start)
  self:_add(list, format.preface)
  local is_system_due = format.system_in_user
  if not is_system_due then
    add_system()
  end
  -- Where the user's mark is what ends an answer, it is written once.
  local shared_mark = format.answer:match("<|user|>$") or ""
  for i, message in ipairs(messages) do
    if message.role == "assistant" then
      self:_add_answer(list, message, i == #messages)
    elseif message.role == "user" then
      local follows_answer = i > 1 and messages[i - 1].role == "assistant"
      self:_add(list, format.user:sub(follows_answer and #shared_mark + 1 or 1), {
        text = function()
          if is_system_due then
            add_system()
          end
          is_system_due = false
          self:_add(list, "{text}", { text = self:_text_of(message) })
        end,
      })
    end
  end
  return list
end

---A conversation to learn from, in which the assistant's turns are scored.
---@param messages text.Message[]
---@return text.Document
function Chat:document(messages)
  return parts.encode(self.folder.tokenizer, self:_parts(messages), self.is_reserved)
end

---The ids after which the model answers.
---@param messages text.Message[]
---@return integer[]
function Chat:prompt(messages)
  local list = self:_parts(messages)
  self:_add(list, self.format.opening .. (self.format.cue or ""))
  for _, part in ipairs(list) do
    part.is_scored = nil
  end
  return parts.encode(self.folder.tokenizer, list, self.is_reserved).ids
end

-- ---- An answer's tokens as text ----

---@alias text.Reader gk.TextStream|{push: (fun(_, id: integer): string), finish: fun(): string}

---Harmony's answer is messages, each after a header that names its channel. Those before the final
---one are shown as other models show their thoughts.
---@param tokenizer gk.Tokenizer
---@return text.Reader
local function channel_reader(tokenizer)
  local stream, reader = tokenizer:stream({ special = false }), {}
  local header, is_thinking = {}, false ---@type integer[]?, boolean
  function reader.push(_, id)
    if id == tokenizer:id("<|message|>") and header then
      is_thinking, header = not tokenizer:decode(header):find("final", 1, true), nil
      return is_thinking and "<think>\n" or ""
    elseif header then
      header[#header + 1] = id
      return ""
    elseif id == tokenizer:id("<|end|>") then
      header = {}
      return is_thinking and "\n</think>\n\n" or ""
    end
    return stream:push(id)
  end
  function reader.finish()
    return stream:finish()
  end
  return reader
end

---@return text.Reader reader of the next answer
---@return string begun the text that the prompt has begun it with
function Chat:reader()
  local tokenizer, cue = self.folder.tokenizer, self.format.cue
  if self.format.has_channels then
    return channel_reader(tokenizer), ""
  end
  return tokenizer:stream({ special = false }), cue == "<think>\n" and cue or ""
end

return Chat
