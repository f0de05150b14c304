-- Activation checkpointing: a layer whose forward keeps only its arguments, and runs again in
-- backward. The second run sees the random numbers, the buffers and the mode that the first saw.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local common = internal.load("nn/common")
local dropped = internal.load("nn/dropped")
local plain = internal.load("nn/plain")
local rewinding = internal.load("nn/rewinding")
local tree = internal.load("nn/tree")

---@class gk.Recompute: gk.Module
---@field layer gk.Module
local Recompute = common.wrapper("Recompute")

---@param layer gk.Module
function Recompute:init(layer, ...)
  check.arity("Recompute", layer, ...)
  self.layer = common.a_layer(self.name, "layer", layer)
end

-- ---- What the first run started from ----

---@class gk.Snapshot
---@field arguments table
---@field reads {name: string, value: gk.Tensor, version: integer, layer: gk.Module?, key: any}[]
---@field buffers gk.Buffer[] with copies as their values
---@field modes table<gk.Module, boolean> the field `training`, where a layer has it
---@field devices table<string, true>
---@field generators gk.Generators

local function note_read(snapshot, read)
  read.version = internal.tensor_version(read.value)
  snapshot.devices[read.value:device()] = true
  table.insert(snapshot.reads, read)
end

---A copy that the caller cannot free or rearrange. Its tensors share the memory of the originals.
local function own_copy(snapshot, value, name, copies)
  if copies[value] then
    return copies[value]
  elseif gk.type(value) == "tensor" then
    copies[value] = value:to(value:dtype())
    note_read(snapshot, { name = name, value = copies[value] })
  elseif check.is_plain_table(value) then
    local copy = {}
    copies[value] = copy
    for key, item in next, value do
      copy[key] = own_copy(snapshot, item, name, copies)
    end
  end
  return copies[value] or value
end

---@return gk.Snapshot
local function take_snapshot(layer, ...)
  local snapshot = { arguments = table.pack(...), reads = {}, buffers = {}, modes = {} }
  snapshot.devices = { cpu = true, [gk.device()] = true }
  local copies = {}
  for i = 1, snapshot.arguments.n do
    snapshot.arguments[i] = own_copy(snapshot, snapshot.arguments[i], "argument " .. i, copies)
  end
  local places, survey = tree.survey(layer)
  for _, place in ipairs(places) do
    check.tensor(place.layer.name, tostring(place.key), place.value)
    note_read(snapshot, place)
  end
  for member in pairs(survey.names) do
    if tree.is_layer(member) then
      snapshot.modes[member] = rawget(member, "training")
    end
  end
  for _, buffer in ipairs(tree.buffers(survey)) do
    if buffer.is_persistent and gk.type(buffer.value) == "tensor" then
      buffer.value = buffer.value:clone()
      table.insert(snapshot.buffers, buffer)
    end
  end
  snapshot.generators = rewinding.store_generators(snapshot.devices)
  return snapshot
end

local function check_unchanged(self, snapshot)
  for _, read in ipairs(snapshot.reads) do
    if read.layer and not rawequal(tree.field(read.layer, read.key), read.value) then
      check.fail(self.name, "backward needs %s, which has been replaced since forward", read.name)
    elseif internal.tensor_version(read.value) ~= read.version then
      local format = "backward needs %s, which has been written to in place since forward"
      check.fail(self.name, format, read.name)
    end
  end
end

-- ---- Going back, and returning ----

---What a second run must leave as it was.
---@class gk.Present
---@field generators gk.Generators
---@field buffers table<gk.Buffer, any> the values of the snapshot's
---@field modes table<gk.Module, boolean>
---@field thread thread
---@field is_recording boolean

---@type gk.Present[] of the second runs under way, the latest last
local away = {}

---@return gk.Present
local function note_present(snapshot)
  local present = { buffers = {}, modes = {}, thread = (coroutine.running()) }
  present.generators = rewinding.store_generators(snapshot.devices)
  present.is_recording = internal.is_recording()
  for _, buffer in ipairs(snapshot.buffers) do
    present.buffers[buffer] = tree.field(buffer.layer, buffer.key)
  end
  for layer in pairs(snapshot.modes) do
    present.modes[layer] = layer.training
  end
  return present
end

local function go_back(snapshot)
  rewinding.restore_generators(snapshot.generators)
  for _, buffer in ipairs(snapshot.buffers) do
    tree.set_buffer(buffer.layer, buffer.key, buffer.value:clone())
  end
  for layer, mode in pairs(snapshot.modes) do
    rawset(layer, "training", mode)
  end
end

---It can start again if it is interrupted, and does nothing once it has finished.
---@param present gk.Present
local function return_to(present)
  for i = #away, 1, -1 do
    if away[i] == present then
      for layer, mode in pairs(present.modes) do
        rawset(layer, "training", mode)
      end
      for buffer, value in pairs(present.buffers) do
        tree.set_buffer(buffer.layer, buffer.key, value)
      end
      rewinding.restore_generators(present.generators)
      table.remove(away, i)
    end
  end
end

internal.load("cancelled").on(function()
  for i = #away, 1, -1 do
    local present = away[i]
    if present.is_recording then -- so the device has run nothing, and has stored no state
      present.generators = { lua = present.generators.lua }
    end
    if coroutine.status(present.thread) ~= "suspended" then
      return_to(present)
    end
  end
end)

-- ---- The two passes ----

-- The keys of a ctx. Any other is looked up in the inner layer's, as a plain call leaves that.
local SNAPSHOT, INNER = {}, {}

local Ctx = {}

function Ctx:__index(key)
  local inner = rawget(self, INNER)
  if type(inner) == "table" or dropped.is_stand_in(inner) then
    return inner[key]
  end
end

local function with_own_ctx(snapshot, y, inner, ...)
  return y, setmetatable({ [SNAPSHOT] = snapshot, [INNER] = inner }, Ctx), ...
end

---@param ... any the arguments of the layer's forward
---@return any y
---@return any ctx
---@return any ... its further results
function Recompute:forward(...)
  if calls.mode() == "drop" then
    return self.layer:forward(...)
  end
  local snapshot = take_snapshot(self.layer, ...)
  local function rewind()
    rewinding.restore_generators(snapshot.generators)
    for _, buffer in ipairs(snapshot.buffers) do
      tree.field(buffer.layer, buffer.key):copy_(buffer.value)
    end
  end
  return with_own_ctx(snapshot, gk.scope(plain.run, self.layer, rewind, ...))
end

local function run_again(layer, snapshot)
  local present, arguments = note_present(snapshot), snapshot.arguments
  return calls.finally(function()
    return_to(present)
  end, function()
    table.insert(away, present)
    go_back(snapshot)
    return (select(2, layer:forward(table.unpack(arguments, 1, arguments.n))))
  end)
end

local function both_passes(layer, snapshot, ...)
  return layer:backward(run_again(layer, snapshot), ...)
end

---@param ctx table
---@param ... any dy, and whatever else the layer's backward takes
---@return any ... what that returns
function Recompute:backward(ctx, ...)
  if type(ctx) ~= "table" or not rawget(ctx, SNAPSHOT) then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  end
  check_unchanged(self, ctx[SNAPSHOT])
  return gk.scope(both_passes, self.layer, ctx[SNAPSHOT], ...)
end

return Recompute
