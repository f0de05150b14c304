-- What the families of grouped GEMM share: the sizes of published expert models, and the groups.
local gk = require("gk")

local CASES = {
  { name = "mixtral", groups = 8, rows = 16384, k = 4096, n = 14336 },
  { name = "olmoe", groups = 64, rows = 65536, k = 2048, n = 2048 },
  { name = "qwen3", groups = 128, rows = 65536, k = 2048, n = 1536 },
  { name = "granite", groups = 32, rows = 32768, k = 1024, n = 1024 },
  { name = "decode", groups = 128, rows = 512, k = 2048, n = 1536, forward_only = true },
}

---Uneven and unaligned groups: group g weighs 5 + (7 g + 3) mod 11, and the last takes the rest.
---They are built ahead, as the peers' offsets are.
---@param rows integer
---@param count integer
local function uneven_groups(rows, count)
  local weights, total, ids = {}, 0, {}
  for g = 0, count - 1 do
    weights[g] = 5 + (7 * g + 3) % 11
    total = total + weights[g]
  end
  for g = 0, count - 1 do
    for _ = 1, g < count - 1 and math.floor(rows * weights[g] / total) or rows - #ids do
      ids[#ids + 1] = g
    end
  end
  return gk.groups(ids, count)
end

return { CASES = CASES, uneven_groups = uneven_groups }
