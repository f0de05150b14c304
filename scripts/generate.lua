-- Continues a text with a model from a Hugging Face folder, or holds a conversation with it.
local gk = require("gk")
local interrupt = require("gk.interrupt")

local here = arg[0]:match("^(.*)/") or "."
local Chat = dofile(here .. "/text/chat.lua")
local Folder = dofile(here .. "/text/folder.lua")
local command = dofile(here .. "/text/command.lua")
local console = dofile(here .. "/lib/console.lua")
local files = dofile(here .. "/text/files.lua")
local flags = dofile(here .. "/lib/flags.lua")
local patterns = dofile(here .. "/lib/patterns.lua")
local shell = dofile(here .. "/text/shell.lua")
local fail = console.fail

local MOST_TOKENS, MOST_IN_CHAT = 256, 2048

local USAGE = ([[
usage: gk [--device NAME] scripts/generate.lua FOLDER PROMPT [flags]
       gk [--device NAME] scripts/generate.lua FOLDER --chat [PROMPT] [flags]

Prints what the model in FOLDER writes after PROMPT. One that starts with - goes last, after --.

  --prompt-file FILE   take the prompt from a file
  --max-tokens N       the most that it writes (default %d, or %d in each answer)
  --temperature X      0 takes the likeliest token
  --top-k N            draw among the N likeliest tokens; 0 means all
  --top-p X            draw among the likeliest tokens that together have this probability
  --seed N             repeats a run's draws (default: a new one, which is printed)
  --pattern NAME       of attention (default causal)
  --dtype TYPE         f32, bf16 or f16 (default bf16 on a GPU, f32 on a CPU)
%s
  --chat               answer PROMPT, and then each line of the standard input
  --system TEXT        the conversation's system prompt (default: the model's own, if any)
  --no-thinking        a model that can think aloud answers at once
  --format NAME        the turn marks (default: those of the folder's chat template):
                       %s
  -h, --help           print this

Sampling is by default as the folder's generation_config.json says, and otherwise greedy.

%s]]):format(
  MOST_TOKENS,
  MOST_IN_CHAT,
  command.QUANTIZE_HELP,
  table.concat(Chat.FORMATS, ", "),
  patterns.HELP
)

---@type table<string, flags.Flag>
local FLAGS = {
  ["prompt-file"] = flags.text,
  ["max-tokens"] = command.count,
  temperature = flags.number(0, 100),
  ["top-k"] = flags.integer(0, command.MOST),
  ["top-p"] = flags.number(0, 1),
  seed = command.seed,
  pattern = patterns.flag,
  dtype = command.dtype,
  quantize = command.quantize,
  ["quantize-targets"] = flags.text,
  ["fp8-activations"] = flags.switch,
  chat = flags.switch,
  system = flags.text,
  ["no-thinking"] = flags.switch,
  format = flags.choice(Chat.FORMATS),
}

-- ---- Settings ----

---A flag of sampling asks for it, even of a model that is greedy by default.
---@param folder text.Folder
---@return table options of model:generate
local function read_sampling(given, folder)
  local usual = folder.generation.do_sample == true and folder.generation
  local is_asked = given["top-k"] or given["top-p"] or given.seed
  local function setting(flag, field)
    return given[flag] or usual and usual[field] and FLAGS[flag].read(tostring(usual[field])) or nil
  end
  return {
    temperature = setting("temperature", "temperature") or (usual or is_asked) and 1 or 0,
    top_k = setting("top-k", "top_k"),
    top_p = setting("top-p", "top_p"),
    seed = given.seed or math.random(0, 999999),
  }
end

---@return string?
local function read_prompt(given, word)
  if word and given["prompt-file"] then
    fail("it takes PROMPT or --prompt-file, but got both")
  end
  return word and files.clean(word, "PROMPT")
    or given["prompt-file"] and files.read_text(given["prompt-file"])
end

-- ---- Writing ----

---@class generate.Writer
---@field folder text.Folder
---@field given table<string, any> the flags
---@field options table of model:generate
---@field model gk.Model?

local is_to_terminal = shell.is_terminal(1)

---A model's control characters must not steer a terminal. A pipe gets them as they are.
local function show(text)
  io.stdout:write(is_to_terminal and console.printable((text:gsub("\r", ""))) or text)
  io.stdout:flush()
end

---Streams the text after `prompt`, and tells the speed on the standard error.
---@param writer generate.Writer
---@param prompt integer[]
---@param most integer tokens, or as many as the model has room for
---@param reader text.Reader
---@return string text
local function write(writer, prompt, most, reader)
  local options, texts, room = writer.options, {}, writer.folder.max_length - #prompt
  options.max_tokens = math.min(most, room)
  local pattern = patterns.parse(writer.given.pattern or "causal")
  options.layout = pattern.name ~= "causal"
      and patterns.layout(pattern, { rows = #prompt + options.max_tokens })
    or nil
  function options.on_token(_, id)
    if #texts == 0 and not interrupt.is_pending() then
      interrupt.defer() -- from here on, Ctrl-C waits for the next token
    end
    texts[#texts + 1] = reader:push(id)
    show(texts[#texts])
    return not interrupt.is_pending()
  end
  local seconds = gk.time(function()
    writer.model:generate({ prompt }, options)
  end, { samples = 1, warmup = 0 })
  local count, rest = #texts, reader:finish()
  show(rest .. "\n")
  local notes = { ("%d tokens after %d, in %.1f s"):format(count, #prompt, seconds) }
  notes[#notes + 1] = options.temperature > 0 and "seed " .. options.seed or nil
  notes[#notes + 1] = count == options.max_tokens
      and (count == most and "stopped by --max-tokens" or "stopped by the model's length")
    or nil
  io.stderr:write("[", table.concat(notes, "; "), "]\n")
  if interrupt.is_pending() then
    os.exit(command.INTERRUPTED)
  end
  return table.concat(texts) .. rest
end

---@param writer generate.Writer
local function load_model(writer)
  writer.model = writer.model or writer.folder:load(command.model_options(writer.given))
end

---@param writer generate.Writer
---@param text string
local function continue(writer, text)
  local folder, most = writer.folder, writer.given["max-tokens"]
  local prompt = folder:encode(text)
  if #prompt == 0 then
    fail("PROMPT is empty, and the model has no start token to go on from")
  elseif #prompt + (most or 1) > folder.max_length then
    local form = "the prompt's %d tokens and %d more pass the model's length of %d"
    fail(form, #prompt, most or 1, folder.max_length)
  end
  load_model(writer)
  -- The reader starts at the prompt, since the first token of a text may lose its space.
  local reader = folder.tokenizer:stream({ special = false })
  for _, id in ipairs(prompt) do
    reader:push(id)
  end
  writer.options.stop = folder.stop_tokens
  write(writer, prompt, most or MOST_TOKENS, reader)
end

-- ---- A conversation ----

---The next line that is not blank, or nil at the end of the input.
---@param is_typed boolean
---@return string?
local function read_turn(is_typed)
  repeat
    io.stderr:write(is_typed and "> " or "")
    local line = not interrupt.is_pending() and io.stdin:read("l")
    if not line or interrupt.is_pending() then
      io.stderr:write(is_typed and "\n" or "")
      return interrupt.is_pending() and os.exit(command.INTERRUPTED) or nil
    end
    line = files.clean(line:gsub("\r$", ""), "the standard input")
    if line:find("%S") then
      return line
    end
  until false
end

---@param writer generate.Writer
---@param first string? the user's first turn
local function converse(writer, first)
  local folder, given = writer.folder, writer.given
  local chat = Chat.new(folder, { format = given.format, no_thinking = given["no-thinking"] })
  local system = given.system and files.clean(given.system, "--system")
  local messages, is_typed =
    { system and { role = "system", content = system } }, shell.is_terminal(0)
  writer.options.stop = chat.stop_tokens
  if not first then
    load_model(writer)
  end
  local turn = first or read_turn(is_typed)
  while turn do
    messages[#messages + 1] = { role = "user", content = turn }
    local prompt = chat:prompt(messages)
    if #prompt >= folder.max_length then
      local form =
        "the conversation has %d tokens, which leaves no room in the model's length of %d"
      fail(form, #prompt, folder.max_length)
    end
    load_model(writer)
    local reader, begun = chat:reader()
    show(begun)
    local answer = begun .. write(writer, prompt, given["max-tokens"] or MOST_IN_CHAT, reader)
    messages[#messages + 1] = { role = "assistant", content = answer }
    writer.options.seed = writer.options.seed + 1
    turn = read_turn(is_typed)
  end
end

local function run(given, path, word)
  for _, name in ipairs(given.chat and {} or { "system", "format", "no-thinking" }) do
    if given[name] then
      fail("--%s is for a conversation; add --chat", name)
    end
  end
  local prompt = read_prompt(given, word)
  if not (prompt or given.chat) then
    fail("PROMPT is missing; give one, or --chat")
  end
  local folder = Folder.open(path)
  local writer = { folder = folder, given = given, options = read_sampling(given, folder) }
  if given.chat then
    converse(writer, prompt)
  else
    continue(writer, prompt --[[@as string]])
  end
end

local words = { "FOLDER", "[PROMPT]" }
command.main({ name = "generate", usage = USAGE, flags = FLAGS, words = words, run = run })
