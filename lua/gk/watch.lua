-- Watches the layers whose parameters an optimiser trains. The optimiser holds tensors, so one that
-- takes another's place in a layer would never be trained. Only the tree at the time of a step
-- counts: a weight may be swapped and put back in between.
local gk, internal = ...
local check = internal.load("check")
local gradients = internal.load("nn/gradients")
local tree = internal.load("nn/tree")

---@class gk.Stray a parameter that no optimiser trains
---@field name string
---@field value gk.Tensor
---@field kind "replaced"|"added"|"unfrozen"|"quantised"

---@class gk.Watch
---@field orphans table[] the slots whose tensors have left their layers
---@field changes integer how often a tree was found changed
---@field places table<gk.Tensor, gk.Place> of the tensors that it trains, where they are known
---@field aliases table<string, string> as in a survey
---@field private who string
---@field private own table<gk.Tensor, true>
---@field private slots table[]
---@field private trees table[]
---@field private clock {made: integer, stepped: integer?} in optimisers made so far
---@field private gradients_made integer? at the latest review, if that found no stray
local Watch = {}
Watch.__index = Watch

local optimizers_made = 0
local clocks = setmetatable({}, { __mode = "k" }) -- by tensor, of the latest optimiser to take it

---Whether some optimiser has the tensor, other than one whose last step came before this one.
local function is_trained(self, value)
  local clock = clocks[value]
  return self.own[value] or clock and (clock.stepped or math.huge) >= self.clock.made
end

---Calls visit on "a", "a.b" and "a.b.c" for the name "a.b.c", until it returns true.
local function any_prefix(name, visit)
  for stop in (name .. "."):gmatch("()%.") do
    if visit(name:sub(1, stop - 1)) then
      return true
    end
  end
  return false
end

---Starts on a tree as `before` has it. `covered` are the names on the way to the trained tensors.
local function add_tree(self, before, is_listed)
  local covered, others = {}, setmetatable({}, { __mode = "k" })
  for name, member in pairs(before.members) do
    if self.own[member] then
      any_prefix(name, function(prefix)
        covered[prefix] = true
      end)
    elseif gk.type(member) and not before.frozen[member] then
      others[member] = true
    end
  end
  for alias, name in pairs(before.aliases) do
    covered[alias] = covered[alias] or covered[name]
    self.aliases[alias] = self.aliases[alias] or name
  end
  for _, place in ipairs((tree.survey(before.root))) do
    self.places[place.value] = self.own[place.value] and place
  end
  local watched = { before = before, links = before.links, covered = covered }
  watched.others = is_listed and others
  table.insert(self.trees, watched)
end

---Whether the tree was handed over whole, to this optimiser or to several.
local function is_whole(self, watched)
  for value in pairs(watched.others or {}) do
    if not is_trained(self, value) then
      return false
    end
  end
  return watched.others
end

local function find_strays(self, watched, places, now, strays)
  local before, replaced, attached = watched.before, {}, nil
  local function is_replaced(name)
    return watched.covered[name] and not rawequal(now.members[name], before.members[name])
  end
  for alias, name in pairs(now.aliases) do
    replaced[name] = replaced[name] or is_replaced(alias)
  end
  for _, place in ipairs(places) do
    local value = place.value
    local is_left_out = not (now.frozen[value] or is_trained(self, value))
    local is_quantised = now.frozen[value] and not tree.traits[value].is_frozen
    if is_quantised and self.own[before.members[place.name]] then
      place.kind = "quantised"
      strays[#strays + 1] = place
    elseif is_left_out and before.frozen[value] then
      place.kind = gradients.by_value[value] and is_whole(self, watched) and "unfrozen" or nil
      strays[#strays + 1] = place.kind and place
    elseif is_left_out and not before.names[value] then
      if replaced[place.name] or any_prefix(place.name, is_replaced) then
        place.kind = "replaced"
      elseif gradients.by_value[value] and is_whole(self, watched) then
        if before.names[place.layer] then
          place.kind = "added"
        else
          attached = attached or place.name
        end
      end
      strays[#strays + 1] = place.kind and place
    end
  end
  if attached then -- such a layer may be meant to stay as it is
    local format = "%s is in a layer that was added later, and is not trained"
    check.warn(self.who, format, attached)
  end
end

local NONE = {}

---Finds the strays, and brings `orphans` up to date. Until a tree changes, it compares links.
---@return gk.Stray[]
function Watch:review()
  local is_intact = true
  for _, watched in ipairs(self.trees) do
    is_intact = is_intact and watched.links:are_intact()
  end
  if is_intact and self.gradients_made == gradients.made then
    return NONE
  end
  local strays, present, known = {}, {}, {}
  for _, watched in ipairs(self.trees) do
    local places, now = tree.survey(watched.before.root)
    find_strays(self, watched, places, now, strays)
    watched.links = now.links
    for _, value in pairs(watched.before.members) do
      known[value] = true
    end
    for _, place in ipairs(places) do
      present[place.value] = true
    end
  end
  self.orphans = {}
  for _, slot in ipairs(self.slots) do
    self.orphans[#self.orphans + 1] = known[slot.value] and not present[slot.value] and slot or nil
  end
  self.gradients_made = #strays == 0 and gradients.made or nil
  self.changes = self.changes + (is_intact and 0 or 1)
  return strays
end

---Takes the parameter `new` for `old`, whether this optimiser trains it or not.
---@param old gk.Tensor
---@param new gk.Tensor
function Watch:succeed(old, new)
  local place = self.places[old]
  self.own[new], self.own[old] = self.own[old], nil
  clocks[new], clocks[old] = clocks[new] or clocks[old], nil -- another watch may have moved it
  self.places[new], self.places[old] = place, nil
  if place then
    place.value = new
  end
  for _, watched in ipairs(self.trees) do
    tree.succeed(watched.before, old, new)
    if watched.others then
      watched.others[new], watched.others[old] = watched.others[old], nil
    end
  end
end

function Watch:note_step()
  self.clock.stepped = optimizers_made
end

---@param who string
---@param parameters gk.Parameter[] as given to the optimiser
---@param slots table[] its own entries for them
---@return gk.Watch
return function(who, parameters, slots)
  optimizers_made = optimizers_made + 1
  local self = { slots = slots, trees = {}, own = {}, places = {}, aliases = {}, changes = 0 }
  self.who, self.orphans, self.clock = who, {}, { made = optimizers_made }
  for _, slot in ipairs(slots) do
    self.own[slot.value], clocks[slot.value] = true, self.clock
  end
  local seen = {}
  for _, parameter in ipairs(parameters) do
    -- An entry that was made by hand is traced by its gradient.
    local listed = tree.origins[parameter]
    local root = listed and listed.root or gradients.givers[parameter.grad]
    if root and not seen[root] then
      seen[root] = true
      add_tree(self, listed or select(2, tree.survey(root)), listed ~= nil)
    end
  end
  return setmetatable(self, Watch)
end
