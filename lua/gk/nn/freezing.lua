-- Frozen parameters, which have no gradient. Like a gradient, being frozen belongs to a tensor, so
-- tied weights freeze together.
local gk, internal = ...
local check = internal.load("check")
local states = internal.load("state")

local freezing = {}

local a_choice = check.reader("a name, a function or nil", function(value)
  return value == nil or type(value) == "string" or type(value) == "function"
end)

---The tensors at or under a dotted name.
local function named(who, survey, given)
  local name, found = states.first_name(given, survey.aliases), {}
  for path, member in pairs(survey.members) do
    if gk.type(member) and (path == name or path:sub(1, #name + 1) == name .. ".") then
      found[member] = true
    end
  end
  if not (next(found) or survey.members[name]) then
    check.fail(who, "which must name a parameter or a layer, got %s", check.describe(given))
  end
  return found
end

---The parameters that `which` picks, in order.
---@param who string
---@param places gk.Place[]
---@param survey gk.Survey
---@param which string|(fun(parameter: {name: string, value: gk.Tensor}): any)|nil
---@return gk.Tensor[]
function freezing.pick(who, places, survey, which)
  local found = type(a_choice(who, "which", which)) == "string" and named(who, survey, which)
  local picked = {}
  for _, place in ipairs(places) do
    local is_picked = which == nil or found and found[place.value]
    if
      is_picked or type(which) == "function" and which({ name = place.name, value = place.value })
    then
      picked[#picked + 1] = place.value
    end
  end
  return picked
end

-- ---- What layer:grad gives for a frozen parameter ----
--
-- A backward pass that knows nothing of freezing must work all the same. So this takes the writes
-- that a gradient would take, and discards them. The bindings know it by `__frozen`, and skip it.

local VIEWS = "narrow permute reshape select slice squeeze t transpose unsqueeze view"

local Discard = { __frozen = true }

freezing.NO_GRADIENT = setmetatable({}, Discard)

local function discard()
  return freezing.NO_GRADIENT
end

local is_view = {}
for name in VIEWS:gmatch("%S+") do
  is_view[name] = true
end

function Discard.__index(_, key)
  if type(key) ~= "string" then
    return freezing.NO_GRADIENT
  elseif key:find("_$") or is_view[key] then
    return discard
  end
  return check.fail("grad", "the parameter is frozen, so it has no gradient and no %s", key)
end

function Discard.__newindex() end

-- For grad:copy_(grad + more).
Discard.__add, Discard.__sub = discard, discard

function Discard.__tostring()
  return "no gradient (frozen)"
end

return freezing
