-- Reads an optimiser's list of parameters, or of groups of them, into slots. A slot is a table
-- with a parameter's name and the fields that the bindings' step reads.
local gk, internal = ...
local check = internal.load("check")
local relayout = internal.load("nn/relayout")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

---@class gk.ParameterGroup
---@field params gk.Parameter[]
---@field lr number? the optimiser's by default
---@field weight_decay number? likewise

local GROUP_FIELDS = {
  params = { check.table },
  lr = { check.non_negative },
  weight_decay = { check.non_negative },
}

-- A layer or a state has no entry 1, and would pass for an empty group that trains nothing.
local a_list = check.reader("a list such as module:parameters() gives", function(value)
  return not tree.is_layer(value) and (#value > 0 or next(value) == nil)
end)

---A plain list is one group.
local function read_groups(who, list)
  local first = check.table(who, "parameters", list)[1]
  if type(first) ~= "table" or first.params == nil or first.value ~= nil then
    return { { params = list, place = "parameters" } }
  end
  local groups = {}
  for i, given in ipairs(check.array(who, "parameters", list)) do
    local place = ("parameters[%d]"):format(i)
    local params = check.table(who, place, given).params
    a_list(who, place .. ".params", check.table(who, place .. ".params", params))
    groups[i] = check.options(who .. ": " .. place, given, GROUP_FIELDS)
    groups[i].place = place .. ".params"
  end
  return groups
end

local function check_parameter(who, place, parameter, first)
  local value = check.tensor(who, place .. ".value", parameter.value)
  unset.refuse(who, parameter.name or place, value)
  if relayout.superseded[value] and not tree.origins[parameter] then -- a layer's lists keep up
    check.fail(who, "%s.value is a weight from before a change of its layer's layout", place)
  end
  local grad = check.tensor(who, place .. ".grad", parameter.grad)
  check.float_type(who, "the dtype of " .. place .. ".value", value:dtype())
  local wanted, got = check.shape_text(value:shape()), check.shape_text(grad:shape())
  if got ~= wanted then
    check.fail(who, "%s.grad must have shape %s, got %s", place, wanted, got)
  elseif first and value:device() ~= first.value:device() then
    check.fail(
      who,
      "%s is on %s, but %s is on %s",
      first.place,
      first.value:device(),
      place,
      value:device()
    )
  end
end

---Training "all" of a quantised model would train little but its norms. A script that has frozen
---the rest, as LoRA does, knows what it leaves out.
local function warn_of_quantised(who, parameters)
  local seen = {}
  for _, parameter in ipairs(parameters) do
    local origin = tree.origins[parameter]
    for value in pairs(origin and not seen[origin] and origin.frozen or {}) do
      if not tree.traits[value].is_frozen and tree.traits[value].float_type then
        local format = "the %s has quantised weights, which will not be trained; %s"
        local advice = "use LoRA, dequantize them, or freeze them to show that this is meant"
        return check.warn(who, format, origin.root.name, advice)
      end
    end
    seen[origin or seen] = true
  end
end

---@class gk.SlotList
---@field slots table[]
---@field groups {lr: number?, weight_decay: number?}[]
---@field aliases table<string, string> a further name of a slot, and its first
---@field parameters gk.Parameter[] those of all groups

---A parameter listed twice gets one slot. A name that is missing or taken gains the position. One
---that was frozen when it was listed gets none.
---@param who string
---@param list gk.Parameter[]|gk.ParameterGroup[]
---@param no_decay (fun(parameter: gk.Parameter): any)?
---@return gk.SlotList
return function(who, list, no_decay)
  local groups, slots, parameters = read_groups(who, list), {}, {}
  local by_value, taken, aliases = {}, {}, {}
  local function add(parameter, place, group)
    check_parameter(who, place, parameter, slots[1])
    parameters[#parameters + 1] = parameter
    local earlier = by_value[parameter.value]
    if earlier and earlier.group ~= group then
      check.fail(who, "%s is in two groups: it is also %s", place, earlier.place)
    elseif not earlier or earlier.grad ~= parameter.grad then
      local name = tostring(parameter.name or #parameters)
      while taken[name] do
        name = #parameters .. "." .. name
      end
      slots[#slots + 1] = {
        name = name,
        place = place,
        group = group,
        value = gk.keep(parameter.value),
        grad = gk.keep(parameter.grad),
        no_decay = no_decay and no_decay(parameter),
        weight_decay = groups[group].weight_decay,
        sharded = sharded.total_rows(parameter.value),
      }
      taken[name], by_value[parameter.value] = true, slots[#slots]
    elseif parameter.name then
      aliases[tostring(parameter.name)] = earlier.name
    end
  end
  for number, group in ipairs(groups) do
    for i = 1, #group.params do
      local place = ("%s[%d]"):format(group.place, i)
      local parameter = check.table(who, place, group.params[i])
      if parameter.grad ~= nil or not (parameter.frozen or tree.is_frozen(parameter.value)) then
        add(parameter, place, number)
      end
    end
    group.params, group.place = nil, nil
  end
  if #slots == 0 then
    local expected = "a list such as module:parameters() gives, and not empty or all frozen"
    check.fail(who, "parameters must be %s", expected)
  end
  warn_of_quantised(who, parameters)
  return { slots = slots, groups = groups, aliases = aliases, parameters = parameters }
end
