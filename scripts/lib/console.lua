-- A script's output and errors.
local gk = require("gk")

local console = {}

local ENOENT = 2

---Prints a line at once, into a pipe or a log too. Rank 0 speaks for all.
---@param format string
---@param ... any
function console.say(format, ...)
  if gk.dist.rank() == 0 then
    io.stdout:write(format:format(...), "\n")
    io.stdout:flush()
  end
end

---Makes any bytes safe for a terminal: control characters and broken UTF-8 become "?".
---@param bytes string
---@return string
function console.printable(bytes)
  local text = bytes:gsub("\r\n", "\n"):gsub("[\0-\8\11-\31\127]", "?"):gsub("\xC2[\x80-\x9F]", "?")
  local _, broken = utf8.len(text)
  while broken do
    text = text:sub(1, broken - 1) .. "?" .. text:sub(broken + 1)
    _, broken = utf8.len(text)
  end
  return text
end

---Raises an error that the user can mend, so it has no position.
---@param format string
---@param ... any
function console.fail(format, ...)
  error(format:format(...), 0)
end

---An error's message, without its position.
---@param problem any
---@return string
function console.cause(problem)
  return (tostring(problem):gsub("^[^:]*%.lua:%d+: ", ""))
end

---Ends the program with one line on the standard error.
---@param program string
---@param message string
---@param status? integer 1
function console.quit(program, message, status)
  local rank = gk.dist.size() > 1 and ("rank %d: "):format(gk.dist.rank()) or ""
  local line = console.printable(message):gsub("%c", "?")
  io.stdout:flush()
  io.stderr:write(program, ": ", rank, line, "\n")
  os.exit(status or 1)
end

---Raises an error now if a file could not be written after the training. It leaves none behind.
---@param flag string
---@param path string
function console.check_writable(flag, path)
  local file, problem, code = io.open(path, "r+b")
  local is_new = code == ENOENT
  if is_new then
    file, problem = io.open(path, "ab")
  end
  if not file then
    error(("%s names a file that cannot be written: %s"):format(flag, problem))
  end
  file:close()
  if is_new then
    os.remove(path)
  end
end

return console
