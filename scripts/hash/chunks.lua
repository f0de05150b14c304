-- Working through a large tensor with bounded temporary memory.
local gk = require("gk")

local CHUNK_ELEMENTS = 1 << 22

---@param rows gk.Tensor
---@param width integer the elements that fn makes for each row
---@param fn fun(rows: gk.Tensor): gk.Tensor
---@return gk.Tensor results of fn on each run of rows, joined
return function(rows, width, fn)
  local parts, length = {}, math.max(CHUNK_ELEMENTS // width, 1)
  for first = 1, #rows, length do
    parts[#parts + 1] = gk.scope(fn, rows:narrow(1, first, math.min(length, #rows - first + 1)))
  end
  return gk.cat(parts, 1)
end
