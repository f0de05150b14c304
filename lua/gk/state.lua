-- A state is a table of tensors by name. This matches one to the module or optimiser that loads it.
local gk, internal = ...
local check = internal.load("check")
local quantizing = internal.load("nn/quantizing")
local sharded = internal.load("sharded")

local states = {}

local MOST_LISTED = 5
local OPTIONS = { strict = { check.boolean, true } }

---The names in `have` that `lack` does not have, as text; nil if there are none.
local function names_outside(have, lack)
  local names = {}
  for _, name in ipairs(check.sorted_keys(have)) do
    names[#names + 1] = lack[name] == nil and tostring(name) or nil
  end
  local text = table.concat(names, ", ", 1, math.min(#names, MOST_LISTED))
  if #names > MOST_LISTED then
    return ("%s and %d more"):format(text, #names - MOST_LISTED)
  end
  return #names > 0 and text or nil
end

-- ---- Layouts ----
--
-- Packed blocks mean nothing without their layout, so a state has the entry "NAME.layout=DIGEST"
-- beside them. All is in that name, which outlasts casting, averaging and saving the values.
--
-- A layout that was given to a layer after its making cannot be built again by the same script. So
-- the layer's state then also holds its exported parts, as "NAME.layout.PART".

local MARK, PART = "^(.*)%.layout=%x+$", "^(.*)%.layout%.(%l+)$"
local PARTS = { shape = true, blocks = true, masks = true }
local FNV_BASIS, FNV_PRIME = 0xcbf29ce484222325, 0x100000001b3
local NUMBERS_AT_ONCE = 65536

local digests = setmetatable({}, { __mode = "k" })

---The layouts that a layer's state holds in full.
---@type table<gk.Layout, true>
states.saves_layout = setmetatable({}, { __mode = "k" })

---FNV-1a over the numbers that a file holds for the layout. Saved states depend on it.
local function digest_of(layout)
  local parts, hash = layout:export(), FNV_BASIS
  for _, part in ipairs({ parts.shape, parts.blocks, parts.masks }) do
    local flat, count = part:reshape({ part:numel() }), part:numel()
    for first = 1, count, NUMBERS_AT_ONCE do
      local numbers = flat:narrow(1, first, math.min(NUMBERS_AT_ONCE, count - first + 1)):totable()
      for i = 1, #numbers do
        hash = (hash ~ numbers[i]) * FNV_PRIME
      end
    end
  end
  return ("%016x"):format(hash)
end

local function mark_name(name, layout)
  digests[layout] = digests[layout] or gk.scope(digest_of, layout)
  return name .. ".layout=" .. digests[layout]
end

---The layout of a parameter, if it is packed blocks.
---@param place {layer: gk.Module, key: any}?
---@return gk.Layout?
function states.layout_of(place)
  local field = place and place.layer.__layouts[place.key]
  return place and field and place.layer[field]
end

---Adds the mark of the parameter's layout, if it has one.
---@param state table<string, gk.Tensor>
---@param name string
---@param place gk.Place?
function states.mark_layout(state, name, place)
  local layout = states.layout_of(place)
  if place and layout then
    local mark = gk.zeros({ 1 }, { dtype = place.value:dtype(), device = place.value:device() })
    state[mark_name(name, layout)] = gk.keep(mark)
  end
end

---Adds the parts of the parameter's layout, if it has one that is saved.
---@param state table<string, gk.Tensor>
---@param place gk.Place
function states.add_layout(state, place)
  local layout = states.layout_of(place)
  for part, t in pairs(layout and states.saves_layout[layout] and layout:export() or {}) do
    state[place.name .. ".layout." .. part] = gk.keep(t)
  end
end

---Makes a layer's state what it will be when a parameter is `value` on `layout`.
---@param state table<string, gk.Tensor>
---@param place gk.Place
---@param value gk.Tensor
---@param layout gk.Layout
function states.anticipate(state, place, value, layout)
  local old_mark = mark_name(place.name, states.layout_of(place))
  local mark = state[old_mark]
  state[old_mark] = nil
  state[place.name], state[mark_name(place.name, layout)] = value, mark
end

local function marked_name(name)
  return type(name) == "string" and name:match(MARK)
end

---@return string? name of the parameter, if this is the name of a part of its layout
---@return string? part
local function owner_of_part(name)
  local owner, part = tostring(name):match(PART)
  return PARTS[part] and owner or nil, part
end

local function import(who, name, parts)
  local on_cpu = {}
  for _, part in ipairs(check.sorted_keys(PARTS)) do
    on_cpu[part] = check.tensor(who, name .. ".layout." .. part, parts[part]):to("cpu")
  end
  local succeeded, layout = pcall(gk.layout.import, on_cpu)
  if not succeeded then
    check.fail(who, "the state's %s.layout cannot be read: %s", name, layout)
  end
  return layout
end

---The layouts that a state holds in full, with their blocks. Where its mark is that of the present
---layout, the parts are not read, and so may have been cast or averaged with the rest.
---@param who string
---@param state table<string, gk.Tensor>
---@param places gk.Place[]
---@param aliases table<string, string>
---@return table<gk.Place, gk.Layout>
function states.saved_layouts(who, state, places, aliases)
  local parts, has, layouts = {}, {}, {}
  for name, t in pairs(check.table(who, "state", state)) do
    local owner, part = owner_of_part(name)
    if owner and part then
      owner = states.first_name(owner, aliases)
      parts[owner] = parts[owner] or {}
      parts[owner][part] = t
    elseif type(name) == "string" then
      has[states.first_name(name, aliases)] = true
    end
  end
  for _, place in ipairs(places) do
    local own = parts[place.name] and has[place.name] and states.layout_of(place)
    if own then
      layouts[place] = has[mark_name(place.name, own)] and own
        or gk.scope(import, who, place.name, parts[place.name])
    end
  end
  return layouts
end

---Returns the targets without their marks and layouts, and takes those out of the sources.
local function check_layouts(who, targets, sources, rules)
  local unmarked, has_layout = {}, {}
  for name, target in pairs(targets) do
    if marked_name(name) then
      has_layout[marked_name(name)], sources[name] = true, nil
    else
      unmarked[name] = target
    end
  end
  for _, entries in ipairs({ unmarked, sources }) do
    for name in pairs(entries) do
      local owner = owner_of_part(name)
      if owner and has_layout[states.first_name(owner, rules.aliases)] then
        entries[name] = nil
      end
    end
  end
  for _, name in ipairs(check.sorted_keys(sources)) do
    if has_layout[marked_name(name)] then
      local format = "%s was saved with another layout; %sto load its blocks anyway, remove %s"
      check.fail(who, format, marked_name(name), rules.layout_advice or "", name)
    end
  end
  return unmarked
end

-- ---- Tensors with several names ----

---A dotted name with each alias along it resolved.
---@param name string
---@param aliases table<string, string>
---@return string
function states.first_name(name, aliases)
  local path = ""
  for part in name:gmatch("[^.]+") do
    path = path == "" and part or path .. "." .. part
    path = aliases[path] or path
  end
  return path
end

local function differ(a, b)
  a, b = quantizing.widened(a, "f32"), quantizing.widened(b, "f32"):to(a:device())
  return gk.where(a:eq(a), a:ne(b), b:eq(b)):sum():item() > 0 -- NaN equals NaN
end

---A copy of `sources` in which each has the name that `targets` knows it by.
local function under_first_names(who, targets, sources, aliases)
  local renamed, given_as = {}, {}
  for _, given in ipairs(check.sorted_keys(sources)) do
    local may_be_alias = type(given) == "string" and not targets[given]
    local name = may_be_alias and states.first_name(given, aliases)
    name = name and (targets[name] or marked_name(name)) and name or given
    local a, b = renamed[name], sources[given]
    if a and not rawequal(a, b) then
      local a_shape = check.shape_text(check.tensor(who, given_as[name], a):shape())
      local b_shape = check.shape_text(check.tensor(who, given, b):shape())
      if a_shape ~= b_shape or gk.scope(differ, a, b) then
        local format = "%s and %s are tied, but the state has different values for them"
        check.fail(who, format, given_as[name], given)
      end
    end
    renamed[name], given_as[name] = b, given
  end
  return renamed
end

-- ---- Matching ----

---Whether the layer was made without this parameter. Release 0.1 left those out of a state.
---@param place gk.Place?
---@return boolean
function states.was_assigned(place)
  return place ~= nil and place.layer._is_parameter[place.key] == "assigned"
end

---Replaces by a copy each source that is another name's target, as in a state whose layers were
---renumbered. It could be overwritten before it is read.
---@param targets table<string, gk.Tensor>
---@param sources table<string, gk.Tensor>
local function copy_moved(targets, sources)
  local is_target = {}
  for _, target in pairs(targets) do
    is_target[target] = true
  end
  for name, target in pairs(targets) do
    if is_target[sources[name]] and not rawequal(sources[name], target) then
      sources[name] = sources[name]:clone()
    end
  end
end

---Codes without their scales would load as wrong values. Where other names are allowed this only
---warns, since the script may have applied the scales itself.
local function report_parts(who, targets, sources, strict)
  for _, name in ipairs(check.sorted_keys(targets)) do
    local part = name .. (sources[name] and "_scale_inv" or "_blocks")
    if sources[part] and not targets[part] then
      local report = strict and check.fail or check.warn
      local format = "the state has %s, a part of a quantised weight; %s"
      return report(who, format, part, "read it with gk.load(path, {quantized = true})")
    end
  end
end

---@class gk.StateRules
---@field aliases table<string, string> a further name of a tensor or a layer, and its first
---@field expected table<string, boolean> the targets that a state may lack, with a warning
---@field optional table<string, boolean>? those that it may simply lack
---@field layout_advice string? a remedy for a mark that differs, which ends in "or "

---The source for each target, if all fit; else an error. The caller copies them, so the targets
---stay the tensors that optimisers and graphs know. A target that is sharded across the ranks gets
---its shard of a whole source.
---@param who string
---@param targets table<string, gk.Tensor> only their shapes matter
---@param sources table<string, gk.Tensor> of any dtype and device
---@param options? {strict: boolean?}
---@param rules gk.StateRules
---@return table<string, gk.Tensor>
function states.match(who, targets, sources, options, rules)
  local strict = check.options(who, options, OPTIONS).strict
  sources = under_first_names(who, targets, check.table(who, "state", sources), rules.aliases)
  targets = check_layouts(who, targets, sources, rules)
  report_parts(who, targets, sources, strict)
  for name in pairs(targets) do
    if sources[name] == nil and rules.expected[name] then
      check.warn(who, "the state lacks %s, which stays as it is", name)
    end
    if sources[name] == nil and (rules.expected[name] or (rules.optional or {})[name]) then
      targets[name] = nil
    end
  end
  local missing, unknown = names_outside(targets, sources), names_outside(sources, targets)
  if missing then
    check.fail(who, "the state lacks %s%s", missing, unknown and "; it has " .. unknown or "")
  elseif unknown and strict then
    check.fail(who, "the state also has %s; {strict = false} ignores other names", unknown)
  end
  copy_moved(targets, sources)
  local matched = {}
  for _, name in ipairs(check.sorted_keys(targets)) do
    local got = check.shape_text(check.tensor(who, name, sources[name]):shape())
    local shape, total = targets[name]:shape(), sharded.total_rows(targets[name])
    shape[1] = total or shape[1]
    local wanted = check.shape_text(shape)
    if got ~= wanted then
      check.fail(who, "%s must have shape %s, got %s", name, wanted, got)
    end
    matched[name] = total and sharded.own_shard(sources[name]) or sources[name]
  end
  return matched
end

return states
