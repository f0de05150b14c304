-- The sizes of train_lm.lua's model and batches. Each has a flag, and is saved in the checkpoint.
local sizes = {}

---@class lm.Size
---@field name string in the model's configuration, and in the checkpoint's metadata
---@field flag string
---@field default integer? nil if it follows from the others
---@field rule string? the default in words, if it is no fixed number
---@field least integer
---@field most integer
---@field about string
---@field is_free boolean whether a resumed run may change it, since the model does not depend on it

local MOST = 1048576

---@param more? table fields that replace the usual ones
---@return lm.Size
local function size(name, default, about, more)
  local usual = { name = name, default = default, about = about, least = 1, most = MOST }
  usual.flag, usual.is_free = "--" .. name:gsub("_", "-"), false
  return setmetatable(more or {}, { __index = usual })
end

---@type lm.Size[] The defaults are release 0.1's, whose checkpoints do not hold their sizes.
sizes.ALL = {
  size("width", 128, "of the model"),
  size("blocks", 2, "of attention and experts", { most = 1024 }),
  size("heads", 2, "of attention", { most = 1024 }),
  size("kv_heads", nil, "heads of keys and values", { most = 1024, rule = "as many as --heads" }),
  size("head_size", 64, "an even number", { least = 2, most = 256 }),
  size("experts", 8, "in each block", { most = 1024 }),
  size("hidden", 128, "the width of an expert"),
  size("top_k", nil, "experts for each byte", { most = 1024, rule = "2, or 1 of a single expert" }),
  size("batch", 8, "sequences in a step", { is_free = true }),
  size("context", 96, "bytes in a sequence", { least = 2, is_free = true }),
}

local function fail(format, ...)
  error(format:format(...), 0)
end

---@param entry lm.Size
---@return integer? saved nil if the checkpoint does not say
local function read_saved(entry, metadata, path)
  local word = metadata[entry.name]
  local value = word and math.tointeger(tonumber(word))
  if word and not (value and value >= entry.least and value <= entry.most) then
    fail('%s is damaged: its %s is "%s"', path, entry.name, word)
  end
  return value
end

local function check_together(s, text_bytes)
  if s.heads % s.kv_heads ~= 0 then
    fail("--kv-heads must divide the %d heads, got %d", s.heads, s.kv_heads)
  elseif s.head_size % 2 ~= 0 then
    fail("--head-size must be even, since positions rotate pairs of features, got %d", s.head_size)
  elseif s.top_k > s.experts then
    fail("--top-k must be at most the %d experts, got %d", s.experts, s.top_k)
  elseif s.context >= text_bytes then
    fail("--context must be less than the %d bytes of training text, got %d", text_bytes, s.context)
  end
end

---Each size is the flag's, or else the checkpoint's, or else the default.
---@param given table<string, integer> by flags
---@param metadata table<string, string> of the checkpoint to resume; empty for a new run
---@param path string of that checkpoint
---@param text_bytes integer to train on
---@return table<string, integer>
function sizes.choose(given, metadata, path, text_bytes)
  local chosen = {}
  for _, entry in ipairs(sizes.ALL) do
    local flagged, saved = given[entry.name], read_saved(entry, metadata, path)
    if flagged and saved and flagged ~= saved and not entry.is_free then
      local form = "%s is %d, but the model in %s has %d; leave out the flag, or --resume"
      fail(form, entry.flag, flagged, path, saved)
    end
    chosen[entry.name] = flagged or saved or entry.default
  end
  chosen.kv_heads = chosen.kv_heads or chosen.heads
  chosen.top_k = chosen.top_k or math.min(2, chosen.experts)
  check_together(chosen, text_bytes)
  return chosen
end

return sizes
