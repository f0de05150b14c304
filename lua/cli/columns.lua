-- A list of names, laid out in columns.
local WIDTH = 80

local function length(name)
  return utf8.len(name) or #name
end

---@param names string[]
---@return string
return function(names)
  local width = 0
  for _, name in ipairs(names) do
    width = math.max(width, length(name) + 2)
  end
  local rows, lines = math.ceil(#names / math.max(1, math.floor(WIDTH / width))), {}
  for i, name in ipairs(names) do
    local row = (i - 1) % rows + 1
    local padding = i + rows <= #names and width - length(name) or 0
    lines[row] = (lines[row] or "") .. name .. (" "):rep(padding)
  end
  return table.concat(lines, "\n")
end
