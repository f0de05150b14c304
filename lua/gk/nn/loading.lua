-- A layer's state, and the two ways in which all its tensors change at once: loading and moving.
local gk, internal = ...
local check = internal.load("check")
local gradients = internal.load("nn/gradients")
local masters = internal.load("masters")
local quantizing = internal.load("nn/quantizing")
local relayout = internal.load("nn/relayout")
local sharded = internal.load("sharded")
local states = internal.load("state")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

local loading = {}

local FLOATS = { f32 = true, f16 = true, bf16 = true }

---@param places gk.Place[]
---@param survey gk.Survey
---@return table<string, gk.Tensor>
function loading.state(places, survey)
  local state = {}
  for _, place in ipairs(places) do
    state[place.name] = place.value
    states.mark_layout(state, place.name, place)
    states.add_layout(state, place)
  end
  for _, buffer in ipairs(tree.buffers(survey)) do
    if buffer.is_persistent then
      state[buffer.name] = check.tensor(buffer.layer.name, tostring(buffer.key), buffer.value)
    end
  end
  return state
end

-- ---- Loading ----

local OPTIONS = {
  strict = { check.boolean, true },
  partial = { check.boolean, false },
  assign = { check.boolean, false },
}

local EVERY_NAME = setmetatable({}, {
  __index = function()
    return true
  end,
})

---A new handle on the source's memory, so that the source's owner, if it has one, shares neither a
---gradient nor being frozen. A shard is copied, or it would keep the whole tensor alive. So is a
---source that has been adopted already, since a state ties no weights.
local function adopt(source, target, taken)
  local is_shared = taken[source] or sharded.total_rows(target)
  taken[source] = true
  return is_shared and source:clone() or source:to(source:dtype())
end

---The source as the target can copy it, where either is quantised.
local function converted(source, target)
  if source:dtype() == target:dtype() or not (source:is_quantized() or target:is_quantized()) then
    return source
  end
  local values = quantizing.widened(source, "f32")
  return target:is_quantized() and gk.quantize(values, target:dtype()) or values
end

---By target, the tensor that will take its place. The other targets are written to.
local function replacements(who, targets, sources, assigns)
  local new, taken = {}, {}
  for _, name in ipairs(check.sorted_keys(sources)) do
    local target, source = targets[name], sources[name]
    unset.refuse(who, "the state's " .. name, source)
    if assigns and not new[target] and not rawequal(source, target) then
      if tree.traits[target] then
        check.float_type(who, "the dtype of " .. name, tree.float_type(source))
      end
      new[target] = adopt(source, target, taken)
    elseif unset.tensors[target] then
      local placement = { dtype = target:dtype(), device = target:device() }
      new[target] = gk.empty(target:shape(), placement):copy_(converted(source, target))
    end
  end
  return new
end

---Prepares the moves to the layouts that the state holds, and puts their weights in `targets`.
---@return gk.Relayout[]
local function prepare_layouts(who, targets, state, places, aliases)
  local layouts, changes = states.saved_layouts(who, state, places, aliases), {}
  for _, place in ipairs(places) do
    if layouts[place] then
      local change = relayout.prepare(who, place, layouts[place], place.name .. ".layout")
      states.anticipate(targets, place, change.new, change.layout)
      changes[#changes + 1] = change
    end
  end
  return changes
end

---@param layer gk.Module
---@param places gk.Place[]
---@param survey gk.Survey
---@param state table<string, gk.Tensor>
---@param options gk.LoadStateOptions?
function loading.load(layer, places, survey, state, options)
  local who = layer.name .. ":load_state"
  local chosen, rules = check.options(who, options, OPTIONS), { aliases = survey.aliases }
  rules.expected, rules.optional = {}, chosen.partial and EVERY_NAME or nil
  for _, place in ipairs(chosen.partial and {} or places) do
    rules.expected[place.name] = states.was_assigned(place)
  end
  local targets = layer:state()
  local changes = prepare_layouts(who, targets, state, places, survey.aliases)
  local sources = states.match(who, targets, state, { strict = chosen.strict }, rules)
  local new = replacements(who, targets, sources, chosen.assign)
  for _, change in ipairs(changes) do
    relayout.commit(change)
  end
  for name, source in pairs(sources) do
    if not new[targets[name]] then
      gk.scope(function()
        masters.load_value(targets[name], converted(source, targets[name]))
      end)
      unset.reached[targets[name]] = nil
    end
  end
  if next(new) then
    tree.replace(layer, function(value)
      return new[value]
    end)
  end
end

-- ---- Moving ----

local PLACEMENT = { dtype = { check.float_type }, device = { check.string } }

local function is_device(name)
  return name == "cpu" or name == "cuda" or name:find("^cuda:%d+$")
end

local a_destination = check.reader(
  "a device (cpu, cuda, cuda:N) or a dtype (f32, f16, bf16)",
  function(value)
    return type(value) == "string" and (FLOATS[value] or is_device(value))
  end
)

local function read_placement(who, first, second)
  if type(first) == "table" then
    check.arity(who, first, second)
    return check.options(who, first, PLACEMENT)
  end
  local placement = {}
  for i, name in ipairs({ a_destination(who, "the destination", first), second }) do
    local key = FLOATS[a_destination(who, "the destination", name)] and "dtype" or "device"
    if placement[key] then
      check.fail(who, "destination %d is a second %s, %s", i, key, check.describe(name))
    end
    placement[key] = name
  end
  return placement
end

---@param layer gk.Module
---@param first string|{dtype: string?, device: string?}
---@param second string?
function loading.move(layer, first, second)
  local wanted = read_placement(layer.name .. ":to", first, second)
  -- A device may have two names, and one that is absent must fail before anything has moved.
  local device = wanted.device and gk.empty({ 0 }, { device = wanted.device }):device()
  tree.replace(layer, function(value)
    local traits = tree.traits[value] or {}
    traits.float_type = traits.float_type and (wanted.dtype or traits.float_type)
    local dtype = FLOATS[value:dtype()] and wanted.dtype or value:dtype()
    local placement = { dtype = dtype, device = device or value:device() }
    if dtype == value:dtype() and placement.device == value:device() then
      return nil
    elseif unset.tensors[value] or unset.reached[value] then
      return unset.new(value:shape(), placement)
    end
    local moved, grad =
      value:to(value:is_quantized() and placement.device or placement), gradients.by_value[value]
    if grad then
      gradients.set(moved, gk.keep(grad:to(placement.device)), layer)
    end
    return moved
  end)
end

return loading
