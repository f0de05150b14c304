-- Writes an SVG document to a file, for layouts and plots.
local _, internal = ...
local check = internal.load("check")

---@return any ok
---@return string? reason
local function write_file(path, text)
  local file, reason = io.open(path, "wb")
  if not file then
    return false, reason
  end
  local written, write_reason = file:write(text)
  local closed, close_reason = file:close()
  return written and closed, write_reason or close_reason
end

---Replaces an old file only once the new one is whole.
---@param who string
---@param path any
---@param document string
return function(who, path, document)
  if check.string(who, "path", path):find("\0", 1, true) then
    check.fail(who, "path has a zero byte")
  end
  local fits, problem = pcall(internal.check_svg_name, path)
  if not fits then
    check.fail(who, "%s", (tostring(problem):gsub("^.-save_svg: ", "")))
  end
  local draft = ("%s.%p.tmp"):format(path, document)
  local ok, reason = write_file(draft, document)
  if ok then
    ok, reason = os.rename(draft, path)
  end
  if not ok then
    os.remove(draft)
    check.fail(who, "cannot write %s: %s", path, (tostring(reason):gsub("^.*: ", "")))
  end
end
