-- The patterns of attention that train_lm.lua offers. None lets a position see a later one, which
-- would give the answer away. A pattern is a fixed layout, or a layer that chooses its own blocks.
local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local shared = dofile(here .. "/../lib/patterns.lua")

local BLOCK = 16
local SIZES = { window = 32, sinks = 32, strided = 8, chunks = 16 } -- where a name gives none

---@class lm.Pattern
---@field name string for --pattern
---@field about string what a byte sees
---@field build (fun(rows: integer): gk.Layout)? a fixed pattern's layout
---@field layer string? else the class in gk.nn that takes the place of Attention
---@field options table? of that class

---@class lm.Patterns
---@field [integer] lm.Pattern the first is the default
---@field fixed? fun(name: string): lm.Pattern?

---One of lib/patterns.lua, by a name such as "window" or "window:64".
---@param name string
---@return lm.Pattern?
local function fixed(name)
  local pattern = shared.parse(name, SIZES)
  return pattern
    and {
      name = name,
      about = shared.about(pattern, "bytes"),
      build = function(rows)
        return shared.layout(pattern, { rows = rows, block = BLOCK })
      end,
    }
end

---@type lm.Patterns
local patterns = {
  fixed = fixed,
  assert(fixed("window")),
  assert(fixed("causal")),
  assert(fixed("sinks")),
  assert(fixed("strided")),
  assert(fixed("chunks")),
  {
    name = "topk",
    about = "its own block of 8 bytes so far, the block before, and 2 that its block chooses",
    layer = "TopKAttention",
    options = { block = 8, top_k = 4, local_blocks = 2 },
  },
  {
    name = "moba",
    about = "its own block of 16 bytes so far, and 2 that it chooses",
    layer = "MoBA",
    options = { block = BLOCK, top_k = 3 },
  },
  {
    name = "nsa",
    about = "the last 16 bytes, means of 8, and 4 blocks of 16, of which it chooses 1",
    layer = "NSA",
    options = { block = BLOCK, top_k = 4, pool = 8, stride = 4, window = 16 },
  },
}

return patterns
