-- Putting back what a forward has changed, so that it can run again as if for the first time.
local gk, internal = ...
local dropped = internal.load("nn/dropped")
local protocol = internal.load("protocol")
local tree = internal.load("nn/tree")

local rewinding = {}

-- ---- Generators ----

local random = math.random

---@class gk.Generators the states of the devices' generators, and that of math.random
---@field [integer] gk.Tensor
---@field lua string?

---The states stay on their devices, so that nothing waits and a graph can hold them.
---@param devices table<string, true>
---@return gk.Generators
function rewinding.store_generators(devices)
  local generators = { lua = internal.swap_random_state(random) }
  for device in pairs(internal.is_recording() and { [gk.device()] = true } or devices) do
    generators[#generators + 1] = gk.empty({ 2 }, { dtype = "i64", device = device })
    internal.store_rng_state(generators[#generators])
  end
  return generators
end

---@param generators gk.Generators
function rewinding.restore_generators(generators)
  internal.swap_random_state(random, generators.lua)
  for _, state in ipairs(generators) do
    internal.restore_rng_state(state)
  end
end

-- ---- What a forward can reach ----
--
-- That is its arguments, the fields of layers and classes, and the upvalues of the script's
-- functions among those, which include the globals. The search has limits, or it would cover the
-- whole program and its data.

local MOST_STEPS = 4 -- from the latest layer or class
local MOST_ENTRIES = 1024 -- of a table; a larger one is passed over
local MOST_COPIED = 2 ^ 14 -- elements of a tensor

---@class gk.Reach
---@field tables table<table, table> a copy of each one's entries
---@field upvalues table<function, table> likewise, by position
---@field tensors table<gk.Tensor, true>
---@field stand_ins table<userdata, true>

---A copy of a table's entries, with a layer's parameters and buffers; nil if it has too many.
local function entries_of(container, most)
  local entries, count = {}, 0
  for _, holder in ipairs({ container, tree.stores[container] }) do
    for key, value in next, holder do
      entries[key], count = value, count + 1
      if count > most then
        return nil
      end
    end
  end
  if tree.is_layer(container) then
    entries._order, entries._is_parameter = nil, nil
  end
  return entries
end

---The upvalues of one of the script's own functions.
local function upvalues_of(fn)
  local info, values = debug and debug.getinfo(fn, "Su"), {}
  if not info or info.what == "C" or info.source:find("^@gk/") then
    return nil
  end
  for i = 1, info.nups do
    values[i] = table.pack(select(2, debug.getupvalue(fn, i)))
  end
  return values
end

---@param ... any where to start
---@return gk.Reach
function rewinding.reach(...)
  local reach = { tables = {}, upvalues = {}, tensors = {}, stand_ins = {} }
  -- By table or function, the steps that were left when it was searched.
  local searched = { [gk] = math.huge, [package or gk] = math.huge }
  searched[internal.load("nn/module")] = math.huge
  local function visit(value, steps)
    local kind = type(value)
    if dropped.is_stand_in(value) then
      reach.stand_ins[value] = true
    elseif gk.type(value) == "tensor" then
      reach.tensors[value] = not internal.is_freed(value) or nil
    elseif kind == "table" or kind == "function" then
      value = protocol.bodies[value] or value
      steps = (tree.is_layer(value) or tree.classes[value]) and MOST_STEPS or steps
      if steps <= (searched[value] or 0) or protocol.built_in[value] then
        return
      end
      searched[value] = steps
      if kind == "table" then
        reach.tables[value] = entries_of(value, MOST_ENTRIES)
        for key, item in next, reach.tables[value] or {} do
          visit(key, steps - 1)
          visit(item, steps - 1)
        end
        visit(getmetatable(value), steps - 1)
      else
        reach.upvalues[value] = upvalues_of(value)
        for _, upvalue in ipairs(reach.upvalues[value] or {}) do
          visit(upvalue[1], steps - 1)
        end
      end
    end
  end
  for i = 1, select("#", ...) do
    visit(select(i, ...), MOST_STEPS)
  end
  return reach
end

-- ---- Marks ----

---@class gk.Mark a point to come back to. Closing it frees its copies.
---@field generators gk.Generators
---@field tables table<table, table>?
---@field upvalues table<function, table>?
---@field tensors table<gk.Tensor, {version: integer, copy: gk.Tensor?}>
local Mark = {}
Mark.__index = Mark

---Notes the generators and, if it is given, all that a forward can reach.
---@param x any the forward's input
---@param reach gk.Reach?
---@return gk.Mark
function rewinding.mark(x, reach)
  local mark = setmetatable({ generators = {}, tensors = {} }, Mark)
  -- A recording repeats a call that has run, and its graph is better off without the copies.
  local is_recording = internal.is_recording()
  if is_recording and not reach then
    return mark
  end
  local devices = { cpu = true, [gk.device()] = true }
  if gk.type(x) == "tensor" and not (dropped.is_stand_in(x) or internal.is_freed(x)) then
    devices[x:device()] = true
  end
  for t in pairs(reach and reach.tensors or {}) do
    local copy = not is_recording and t:numel() <= MOST_COPIED and gk.keep(t:clone()) or nil
    mark.tensors[t] = { version = internal.tensor_version(t), copy = copy }
  end
  mark.generators = gk.keep(rewinding.store_generators(devices))
  -- If the forward can yield, other coroutines may make changes that are not its to undo.
  if reach and not coroutine.isyieldable() then
    mark.tables, mark.upvalues = reach.tables, reach.upvalues
  end
  return mark
end

local function assign(layer, key, value)
  layer[key] = value
end

local function restore_table(container, before)
  local now = assert(entries_of(container, math.huge))
  local set = tree.is_layer(container) and assign or rawset
  for _, entries in ipairs({ now, before }) do
    for key in next, entries do
      if not rawequal(now[key], before[key]) then
        set(container, key, before[key])
      end
    end
  end
end

---Puts back what was noted.
---@return string? what has been changed beyond repair, in which case nothing is put back
function Mark:rewind()
  local written = {}
  for t, noted in pairs(self.tensors) do
    if internal.is_freed(t) then
      return "freed a tensor"
    elseif internal.tensor_version(t) ~= noted.version then
      if not noted.copy then
        return ("written to a tensor of %d elements"):format(t:numel())
      end
      written[t] = noted.copy
    end
  end
  for t, copy in pairs(written) do
    t:copy_(copy)
  end
  for container, before in pairs(self.tables or {}) do
    restore_table(container, before)
  end
  for fn, values in pairs(self.upvalues or {}) do
    for i, value in ipairs(values) do
      debug.setupvalue(fn, i, value[1])
    end
  end
  rewinding.restore_generators(self.generators)
end

function Mark:__close()
  for _, state in ipairs(self.generators) do
    state:free()
  end
  for _, noted in pairs(self.tensors) do
    local _ <close> = noted.copy
  end
end

return rewinding
