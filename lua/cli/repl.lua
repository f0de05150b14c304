-- The read-eval-print loop.
local cli = ...
local gk = require("gk")
local entries, history, locals = cli.load("entries"), cli.load("history"), cli.load("locals")

local EINTR = 4

---@param message string
local function report(message)
  io.stdout:flush()
  io.stderr:write(message, "\n")
end

---A traceback, less the frames of this program; none if only the entry itself would be left.
---@param failure string
---@return string
local function trimmed(failure)
  local message, frames = failure:match("^(.*)\nstack traceback:(.*)$")
  if not message then
    return failure
  end
  frames = frames:gsub("\n\tcli/.*", ""):gsub("\n\t%(%.%.%.tail calls%.%.%.%)$", "")
  -- gk's own frames are of interest only if the error arose in them.
  local counted = message:find("^gk/") and frames or frames:gsub("\n\tgk/", "")
  local _, lua_frames = counted:gsub("\n\t[^%[(]", "")
  return lua_frames > 1 and message .. "\nstack traceback:" .. frames or message
end

local function print_results(...)
  local texts = table.pack(...)
  if texts[1] ~= nil then
    rawset(_G, "_", texts[1])
  end
  local separator = "\t"
  for i = 1, texts.n do
    texts[i] = cli.load("show")(texts[i])
    separator = texts[i]:find("\n") and "\n" or separator
  end
  if texts.n > 0 then
    io.stdout:write(table.concat(texts, separator), "\n")
  end
end

---Gives advice on the standard error, if there is any. Looking for it can run the user's __index,
---whose errors are of no interest here.
---@param kind "for_path"|"for_error"
local function advise(kind, ...)
  local succeeded, advice = pcall(function(...)
    return cli.load("suggest")[kind](...)
  end, ...)
  if succeeded and advice then
    report(advice)
  end
end

local PATH = "[%a_][%w_.:%[%]]*"
local HELP = rawget(_ENV, "help") -- the program's own, since this file has a copy of the globals

---The Lua for a bare `help`, and for `help NAME`, unless the user has given that name another use.
---@param source string
---@return string source
local function expanded(source)
  local word, rest = source:match("^%s*(%a+)%f[^%w_]%s*(.-)[%s;]*$")
  if word == "help" and rawequal(locals.visible().help, HELP) then
    local is_topic = rest:find("^" .. PATH .. "$")
    return rest == "" and "help()" or is_topic and ("help(%q)"):format(rest) or source
  end
  return source
end

---The status with which an entry asks to leave, as `exit`, `quit`, `exit()` and `exit(3)` do.
---@param source string
---@return integer?
local function exit_status(source)
  local word, rest = source:match("^%s*(%a+)%s*(.-)[%s;]*$")
  if (word == "exit" or word == "quit") and locals.visible()[word] == nil then
    local digits = rest == "" and "" or rest:match("^%(%s*(%d?%d?%d?)%s*%)$")
    return digits and (math.tointeger(tonumber(digits)) or 0)
  end
end

local function after_results(source, ...)
  print_results(...)
  local path = source:match("^%s*(" .. PATH .. ")%s*$")
  if path and ... == nil then
    advise("for_path", path)
  end
  -- help has been given nil, and so cannot know which name was meant.
  local topic = source:match("^%s*help%s*%(%s*(" .. PATH .. ")%s*%)%s*$")
  if topic then
    advise("for_path", topic)
  end
end

---@param text string
---@return boolean? leaves whether the user has asked to
local function evaluate(text)
  for _, source in ipairs(entries.split(text)) do
    local status = exit_status(source)
    if status == 0 then
      return true
    elseif status then
      os.exit(status, true)
    end
    local code, problem = entries.code(expanded(source))
    if not code then
      error(problem, 0)
    end
    after_results(source, locals.compile(code)())
    gk.sync() -- so that a kernel's fault is reported by the entry that caused it
  end
end

-- Stands in for the editor where there is no terminal.
local plain = {}

function plain.read(_, prompt)
  io.stdout:write(prompt):flush()
  local line, problem, code = io.stdin:read()
  if not line then
    io.stdout:write("\n")
  end
  if problem and code == EINTR then
    return false
  end
  return line
end

local function complete(text, after)
  return cli.load("complete")(text, after)
end

---Reads lines until they make a whole entry.
---@return string? text empty after Ctrl-C; nil at the end of input
local function read_entry(editor)
  local text
  repeat
    local line = editor:read(text and ">> " or "> ", complete)
    if line == false then
      return ""
    elseif not line then
      if text then
        report("the input ends inside an entry, which was not run")
      end
      return nil
    end
    text = text and text .. "\n" .. line or line:gsub("^\u{FEFF}", ""):gsub("^#![^\n]*", "")
    local parts = entries.split(text)
  until not entries.is_unfinished(expanded(parts[#parts]))
  return text
end

return function()
  local editor = cli.open_editor(history.SIZE)
  local remember = editor and history.open(editor)
  if editor then
    print(("gk %s (%s). Try help, or Tab. exit or Ctrl-D leaves."):format(gk.version, _VERSION))
  end
  for text in read_entry, editor or plain do
    if remember then
      remember(text)
    end
    local succeeded, outcome = cli.attempt(evaluate, text)
    if not succeeded then
      report(trimmed(outcome))
      cli.attempt(advise, "for_error", outcome, text)
    elseif outcome then
      return
    end
  end
end
