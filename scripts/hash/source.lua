-- Words for a place in a user's file, and for the texts that come from it.
local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")

local source = {}

local MOST_LISTED = 12

---@class hash.Source where some values lie
---@field name string of the file, with that of its array
---@field lines? integer[] for a table: each row's line in the file
---@field columns? gk.CsvColumn[] for a table

---A text that stays on its line, and can neither drive a terminal nor reverse what follows it.
---@param text string
---@return string
function source.shown(text)
  local printable = console.printable(text):gsub("%c", "?")
  return (printable:gsub("\xE2\x80[\xA8-\xAE]", "?"):gsub("\xE2\x81[\xA6-\xA9]", "?"))
end

---@param text string
---@return string
function source.quoted(text)
  return source.shown(("%q"):format(text))
end

---@param value number|boolean
---@return string
function source.number(value)
  return value ~= value and "missing or NaN" or ("%.7g"):format(value)
end

---@param texts string[]
---@return string
function source.listed(texts)
  local first = table.concat(texts, ", ", 1, math.min(#texts, MOST_LISTED))
  return #texts > MOST_LISTED and ("%s and %d more"):format(first, #texts - MOST_LISTED) or first
end

---@param text string
---@param separator string plain text, not empty
---@return string[] pieces without the spaces around them, and without the empty ones
function source.split(text, separator)
  local pieces, at = {}, 1
  repeat
    local stop = text:find(separator, at, true) or #text + 1
    pieces[#pieces + 1] = text:sub(at, stop - 1):match("[^ \t].*$")
    at = stop + #separator
  until at > #text
  for i, piece in ipairs(pieces) do
    pieces[i] = piece:match("^.*[^ \t]")
  end
  return pieces
end

---@param row integer from 1
---@param lines? integer[]
---@return string
function source.row(row, lines)
  return lines and ("row %d (line %d)"):format(row, lines[row]) or ("row %d"):format(row)
end

---@param column gk.CsvColumn
---@return string
function source.column(column)
  return ("column %d%s"):format(
    column.position,
    column.name and " " .. source.quoted(column.name) or ""
  )
end

---@param from hash.Source
---@param row integer
---@param column? integer among the source's
---@param problem string
function source.fail_at(from, row, column, problem)
  local place = source.row(row, from.lines)
  if column then
    place = place
      .. ", "
      .. source.column(from.columns and from.columns[column] or { position = column })
  end
  console.fail("%s: %s%s %s", from.name, place, from.lines and "" or " (counting from 1)", problem)
end

---@param mask gk.Tensor bool [N, C]
---@return integer? row of the first true element, from 1
---@return integer column
function source.first_of(mask)
  if mask:numel() == 0 or not mask:any():item() then
    return nil, 0
  end
  local at, width =
    mask:argmax():item(), --[[@as integer]]
    mask:size(2)
  return at // width + 1, at % width + 1
end

return source
