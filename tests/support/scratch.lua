-- Scratch folders, raw files and runs of the real gk program, for the specs.
local assert = require("luassert")
local busted = require("busted")
local lfs = require("lfs")

local scratch = {}

function scratch.quote(word)
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

function scratch.write(path, bytes)
  local file = assert(io.open(path, "wb"))
  assert(file:write(bytes) and file:close())
  return path
end

function scratch.read(path)
  local file = assert(io.open(path, "rb"))
  local bytes = file:read("a")
  file:close()
  return bytes
end

-- The names in a folder, sorted.
function scratch.list(folder)
  local names = {}
  for name in lfs.dir(folder) do
    names[#names + 1] = name ~= "." and name ~= ".." and name or nil
  end
  table.sort(names)
  return names
end

-- Gives each test of the enclosing block an empty folder. Returns a function that makes a path in
-- it or, with no name, gives the folder.
function scratch.folder_per_test()
  local folder
  busted.before_each(function()
    folder = os.tmpname()
    assert(os.remove(folder) and lfs.mkdir(folder))
  end)
  busted.after_each(function()
    assert(os.execute("rm -r " .. scratch.quote(folder)))
  end)
  return function(name)
    return name and folder .. "/" .. name or folder
  end
end

-- GK_PROGRAM, else build/gk, else gk on the PATH; in a form that works from any folder.
function scratch.program()
  local program = os.getenv("GK_PROGRAM") or lfs.attributes("build/gk") and "build/gk" or "gk"
  return program:find("^[^/].*/") and lfs.currentdir() .. "/" .. program or program
end

-- Runs gk with these arguments, after the shell text `before`, and with the text `input` to read.
-- Returns out, err and status.
function scratch.run_gk(arguments, before, input)
  local words = { scratch.quote(scratch.program()) }
  for i, argument in ipairs(arguments) do
    words[i + 1] = scratch.quote(argument)
  end
  local feed, errors = scratch.write(os.tmpname(), input or ""), os.tmpname()
  local command = ("%s %s <%s 2>%s"):format(before or "", table.concat(words, " "), feed, errors)
  local pipe = assert(io.popen(command))
  local result = { out = pipe:read("a") }
  result.status = select(3, pipe:close())
  result.err = scratch.read(errors)
  os.remove(errors)
  os.remove(feed)
  return result
end

-- Makes an assertion that a run has failed with one line, which starts with the script's name and
-- contains a text. `script` is a pattern.
function scratch.refusal_by(script)
  return function(result, text)
    assert.equal(1, result.status)
    assert.matches("^" .. script .. ": [^\n]*\n$", result.err)
    assert.matches(text, result.err, 1, true)
  end
end

-- Shell text for run_gk, under which no file grows past so many blocks of 512 bytes or more. The
-- write that tries to fails, as on a full disk.
function scratch.room_for(blocks)
  return ("ulimit -f %d; trap '' XFSZ;"):format(blocks)
end

-- The same, but that write kills the program, with no cleaning up. Its status is scratch.KILLED.
function scratch.killed_after(blocks)
  return ("ulimit -c 0; ulimit -f %d; exec env --default-signal=XFSZ"):format(blocks)
end

scratch.KILLED = 25

return scratch
