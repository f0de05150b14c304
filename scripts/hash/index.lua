-- The index: all that a search needs, as one safetensors file. docs/search.md gives the format.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")

local fail = console.fail

local index = {}

local PROGRAM, VERSION = "learn_hash", 1
local GROUPS = { "encoder", "scaling" }
local TENSORS = { "codes", "labels", "order", "lines" }
local FNV_BASIS, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
local RUN = 1 << 16 -- the elements that the checksum reads at a time

---@class hash.Description
---@field source string the name of the training's file
---@field bits integer
---@field held_out integer how many rows
---@field label_names string[]
---@field schema hash.Schema

---@class hash.Index: hash.Rows
---@field description hash.Description
---@field encoder table<string, gk.Tensor> the network's state
---@field scaling hash.Scaling
---@field order gk.Tensor i64 [N]: the rows in random order, with the held-out ones first
---@field lines? gk.Tensor i64 [N]: each row's line, if the source is a table

---@param hash integer
---@param text string
---@return integer
local function hash_text(hash, text)
  for i = 1, #text do
    hash = (hash ~ text:byte(i)) * FNV_PRIME
  end
  return hash
end

---@param hash integer
---@param t gk.Tensor
---@return integer
local function hash_elements(hash, t)
  local flat = t:reshape({ t:numel() })
  for first = 1, #flat, RUN do
    for _, value in ipairs(flat:narrow(1, first, math.min(RUN, #flat - first + 1)):totable()) do
      local bits = math.type(value) == "float" and ("<i8"):unpack(("<d"):pack(value)) or value
      hash = (hash ~ bits) * FNV_PRIME
      hash = hash ~ hash >> 32 -- or two flipped signs would cancel
    end
  end
  return hash
end

---safetensors has no checksum, and a damaged weight would only show as worse neighbours.
---@param tensors table<string, gk.Tensor>
---@param description string
---@return string
local function checksum(tensors, description)
  local names, hash = {}, hash_text(FNV_BASIS, description)
  for name in pairs(tensors) do
    names[#names + 1] = name
  end
  table.sort(names)
  for _, name in ipairs(names) do
    local t = tensors[name]
    hash = hash_elements(hash_text(hash, name .. t:dtype() .. table.concat(t:shape(), ",")), t)
  end
  return ("%016x"):format(hash)
end

---@param path string
---@param it hash.Index
---@param is_dry boolean
local function write(path, it, is_dry)
  local tensors, description = {}, gk.json.encode(it.description)
  for _, name in ipairs(TENSORS) do
    tensors[name] = it[name]
  end
  for _, group in ipairs(GROUPS) do
    for name, t in pairs(it[group]) do
      tensors[group .. "." .. name] = t
    end
  end
  local metadata = {
    program = PROGRAM,
    version = tostring(VERSION),
    description = description,
    checksum = checksum(is_dry and {} or tensors, description),
  }
  gk.save(path, tensors, { metadata = metadata, dry_run = is_dry })
end

---Reads the header alone.
---@param path string of a file that exists
---@return string? problem nil for an index of this version
local function identify(path)
  local is_read, problem, metadata = pcall(gk.inspect, path)
  if not is_read then
    local cause = console.cause(problem):gsub("^inspect: ", ""):gsub("^load: ", "")
    return ("%s is not an index of learn_hash.lua, or is damaged (%s)"):format(path, cause)
  elseif not metadata or metadata.program ~= PROGRAM then
    return ("%s is not an index of learn_hash.lua"):format(path)
  elseif metadata.version ~= tostring(VERSION) then
    local version = math.tointeger(tonumber(metadata.version or "") or 0) or 0
    local later = "%s is an index of version %d, which needs a later gk: this one reads version %d"
    return version > VERSION and later:format(path, version, VERSION)
      or ("%s is damaged: it has no valid version"):format(path)
  end
end

---Fails now if index.save would fail later. It replaces no file but an index.
---@param path string
---@param it hash.Index with tensors of the final sizes
function index.check_save(path, it)
  local old <close> = io.open(path, "rb")
  local problem = old and old:read(0) and identify(path)
  if problem then
    fail("%s; remove it, or name another file with --index", problem)
  end
  local can_save, why = pcall(write, path, it, true)
  if not can_save then
    fail("cannot write %s", console.cause(why):gsub("^save: ", ""))
  end
end

---@param path string
---@param it hash.Index
function index.save(path, it)
  write(path, it, false)
end

---@param path string
---@return hash.Index index on the default device, whichever made it
function index.load(path)
  local file <close>, why = io.open(path, "rb")
  local problem = file and identify(path) or why and "cannot read " .. why
  if problem then
    fail("%s", problem)
  end
  local tensors, metadata = gk.load(path)
  local is_summed, sum = pcall(checksum, tensors, metadata.description)
  if not is_summed or sum ~= metadata.checksum then
    fail("%s is damaged: its contents do not match its checksum", path)
  end
  local it = { description = gk.json.decode(metadata.description), encoder = {}, scaling = {} }
  for name, t in pairs(tensors) do
    local group, member = name:match("^(%a+)%.(.*)$");
    (group and it[group] or it)[member or name] = t
  end
  return it
end

return index
