-- Text files, as people really save them.
local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local fail = dofile(here .. "/../lib/console.lua").fail

local files = {}

---@param path string
---@return boolean
function files.exists(path)
  local file = io.open(path, "rb")
  return file ~= nil and file:close() == true
end

---Text as an editor shows it: with no byte order mark, and with "\n" for the ends of lines.
---@param bytes string
---@param name string of their source, for errors
---@return string
function files.clean(bytes, name)
  local _, broken = utf8.len(bytes)
  if bytes:find("^\xFF\xFE") or bytes:find("^\xFE\xFF") then
    fail("%s is UTF-16; save it as UTF-8", name)
  elseif bytes:find("\0", 1, true) then
    fail("%s has zero bytes, so it is not UTF-8 text", name)
  elseif broken then
    local line = select(2, bytes:sub(1, broken):gsub("\n", "")) + 1
    fail("%s is not UTF-8: line %d has the byte 0x%02X", name, line, bytes:byte(broken))
  end
  return (bytes:gsub("^\u{FEFF}", ""):gsub("\r\n?", "\n"))
end

---@param path string of UTF-8 text that is not blank
---@param most? integer bytes to read, or a few less
---@return string
function files.read_text(path, most)
  local file, problem = io.open(path, "rb")
  if not file then
    fail("cannot read %s", problem)
  end
  ---@cast file -nil
  local bytes, cause = file:read(most or "a")
  file:close()
  if cause then
    fail("cannot read %s: %s", path, cause)
  elseif bytes and #bytes == most then -- the last character may be cut
    bytes = bytes:sub(1, most - 4) .. bytes:sub(-4):gsub("[\xC0-\xFF][\x80-\xBF]*$", "")
  end
  local text = files.clean(bytes or "", path)
  if not text:find("%S") then
    fail("%s is empty", path)
  end
  return text
end

return files
