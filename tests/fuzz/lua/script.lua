-- Runs a script of scripts/ in this process, which is many times faster than starting one. Returns
-- its output. If it exits with a failure, its last line of errors is raised.
-- luacheck: globals arg print io os
local EXIT = {}

local function recorder(pieces)
  local function write(self, ...)
    table.move({ ... }, 1, select("#", ...), #pieces + 1, pieces)
    return self
  end
  local function nothing() end
  return { write = write, flush = nothing, setvbuf = nothing, read = nothing }
end

return function(name, words)
  local usual, out, errors = { arg, print, io.stdin, io.stdout, io.stderr, os.exit }, {}, {}
  arg = { [0] = "scripts/" .. name .. ".lua", table.unpack(words) }
  io.stdin, io.stdout, io.stderr = recorder({}), recorder(out), recorder(errors)
  print = function(text)
    io.stdout:write(tostring(text), "\n")
  end
  os.exit = function()
    error(EXIT)
  end
  local finished, problem = pcall(dofile, arg[0])
  arg, print, io.stdin, io.stdout, io.stderr, os.exit = table.unpack(usual)
  if not finished then
    error(problem == EXIT and table.concat(errors):match("([^\n]*)\n$") or problem, 0)
  end
  return table.concat(out)
end
