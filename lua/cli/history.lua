-- The history file: one entry a line, with \n and \\ escaped. Each entry is appended before it
-- runs, so neither a crash nor a second REPL loses it. Without a usable file, history is not saved.
local cli = ...

local history = { SIZE = 1000 }

local ESCAPES = { ["\n"] = "\\n", ["\\"] = "\\\\" }
local UNESCAPES = { n = "\n", ["\\"] = "\\" }

---@return string path empty if there is none
local function find_path()
  local home = os.getenv("HOME")
  return os.getenv("GK_HISTORY") or home and home .. "/.gk_history" or ""
end

---@param path string
---@param mode "a"|"w"
---@param lines string[]
local function write(path, mode, lines)
  cli.create_private(path)
  local file = io.open(path, mode)
  if file then
    file:write(table.concat(lines, "\n"), "\n")
    file:close()
  end
end

---The latest lines. A file that has grown to twice as many is cut back to them.
---@param path string
---@return string[]
local function read(path)
  local file, lines = io.open(path), {}
  if file then
    for line in (file:read("a") or ""):gmatch("[^\n]+") do
      lines[#lines + 1] = line
    end
    file:close()
  end
  local latest = table.move(lines, math.max(1, #lines - history.SIZE + 1), #lines, 1, {})
  if #lines > 2 * history.SIZE then
    write(path, "w", latest)
  end
  return latest
end

---Gives the editor the saved entries.
---@param editor any
---@return fun(entry: string) remember adds an entry, unless it is blank or a repeat
function history.open(editor)
  local path, last = find_path(), nil
  for _, line in ipairs(read(path)) do
    last = line:gsub("\\(.)", UNESCAPES)
    editor:remember(last)
  end
  return function(entry)
    if entry:find("%S") and entry ~= last then
      last = entry
      editor:remember(entry)
      write(path, "a", { (entry:gsub("[\n\\]", ESCAPES)) })
    end
  end
end

return history
