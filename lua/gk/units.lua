-- Quantities and users' text, as they are shown to a reader.
local units = {}

---Three digits, or the whole number if it has more.
---@param value number at least 0
---@return string
function units.figure(value)
  return (value >= 99.95 and "%.0f" or value >= 9.995 and "%.1f" or "%.2f"):format(value)
end

---"12.3 us", "1.50 s"
---@param seconds number
---@return string
function units.seconds(seconds)
  if seconds >= 0.9995 then
    return units.figure(seconds) .. " s"
  elseif seconds >= 0.9995e-3 then
    return units.figure(seconds * 1e3) .. " ms"
  end
  return units.figure(seconds * 1e6) .. " us"
end

---"512 B", "1.50 MiB"
---@param bytes number
---@return string
function units.bytes(bytes)
  local prefixes, power = { "K", "M", "G", "T" }, 0
  while bytes >= 1024 and power < #prefixes do
    bytes, power = bytes / 1024, power + 1
  end
  return power == 0 and ("%.0f B"):format(bytes)
    or ("%s %siB"):format(units.figure(bytes), prefixes[power])
end

---"0:42", "1:05:09"
---@param seconds number finite, and at least 0
---@return string
function units.clock(seconds)
  local whole = math.floor(seconds + 0.5) * 1.0
  local hours, minutes = math.floor(whole / 3600), math.floor(whole / 60) % 60
  local start = hours > 0 and ("%.0f:%02d"):format(hours, minutes) or tostring(minutes)
  return ("%s:%02d"):format(start, whole % 60)
end

---One line that is safe for a terminal and for XML: control characters, broken UTF-8 and the two
---code points that XML forbids become "?".
---@param text string
---@return string
function units.printable(text)
  local parts, from = {}, 1
  local _, broken = utf8.len(text)
  while broken do
    parts[#parts + 1], from = text:sub(from, broken - 1), broken + 1
    _, broken = utf8.len(text, from)
  end
  parts[#parts + 1] = text:sub(from)
  local whole = table.concat(parts, "?"):gsub("[\0-\31\127]", "?")
  return (whole:gsub("\xC2[\x80-\x9F]", "?"):gsub("\xEF\xBF[\xBE\xBF]", "?"))
end

---The text, or its start and "..." if it has more characters than `width`.
---@param text string valid UTF-8
---@param width integer at least 3
---@return string
function units.clipped(text, width)
  return utf8.len(text) <= width and text or text:sub(1, utf8.offset(text, width - 2) - 1) .. "..."
end

return units
