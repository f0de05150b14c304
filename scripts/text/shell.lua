-- What standard Lua cannot do with paths and streams, which the shell does.
local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local fail = dofile(here .. "/../lib/console.lua").fail

local shell = {}

---@param path string
---@return string
local function quoted(path)
  return "'" .. path:gsub("^%-", "./-"):gsub("'", [['\'']]) .. "'"
end
shell.quoted = quoted

---Whether two paths lead to one file or folder, by whatever links.
---@param a string
---@param b string
---@return boolean
function shell.are_same(a, b)
  return os.execute(("test %s -ef %s"):format(quoted(a), quoted(b))) == true
end

---@param descriptor integer 0 for the standard input, 1 for the output
---@return boolean
function shell.is_terminal(descriptor)
  return os.execute(("test -t %d"):format(descriptor)) == true
end

---Makes a folder and those above it, unless they exist.
---@param flag string that names it
---@param path string
function shell.make_folder(flag, path)
  local pipe = assert(io.popen(("mkdir -p %s 2>&1"):format(quoted(path))))
  local complaint = pipe:read("a")
  if not pipe:close() then
    fail("%s names a folder that cannot be made: %s: %s", flag, path, complaint:match(".*: (.-)\n"))
  end
end

return shell
