-- The tree of a layer: where its parameters and buffers are stored, and walks over them.
local gk, internal = ...
local check = internal.load("check")
local new_links = internal.load("links")
local sharded = internal.load("sharded")

local tree = {}

local LONGEST_PATH = 1000
local WEAK_KEYS, WEAK_VALUES = { __mode = "k" }, { __mode = "v" }

---@type table<table, true>
tree.classes = setmetatable({}, WEAK_KEYS)

---@param value any
---@return boolean
function tree.is_layer(value)
  return tree.classes[getmetatable(value)] ~= nil
end

---A layer with no fields, on which `init` has not run.
---@param class table
---@return any
function tree.new_layer(class)
  return setmetatable({ _order = {}, _is_parameter = {} }, class)
end

---The layer inside a wrapper, such as a LoRA; else nil. It has the wrapper's own name in a tree, so
---wrapping a layer renames none of its parameters.
---@param layer any
---@return gk.Module?
function tree.wrapped(layer)
  local class = getmetatable(layer)
  local inner = tree.classes[class] and rawget(layer, "layer")
  return inner and class.__is_wrapper and tree.is_layer(inner) and inner or nil
end

-- ---- Parameters and buffers ----

---Each layer's parameters and buffers, by field. They lie outside the layer's own table, because
---Lua reports an assignment only to a field that the table lacks.
---@type table<gk.Module, table<any, gk.Tensor>>
tree.stores = setmetatable({}, WEAK_KEYS)

local counts = setmetatable({}, WEAK_KEYS) -- of each layer's parameters

---A layer's own field, be it a parameter or not.
---@param layer gk.Module
---@param key any
---@return any
function tree.field(layer, key)
  local value, store = rawget(layer, key), tree.stores[layer]
  if value == nil and store then
    return store[key]
  end
  return value
end

---@class gk.Traits
---@field is_frozen boolean?
---@field is_sparse boolean? an optimiser takes its gradient row by row
---@field float_type string? only of a quantised weight: the dtype that it stands for

---Those of each tensor that has been a parameter. One that has not takes over those of the tensor
---that it replaces.
---@type table<gk.Tensor, gk.Traits>
tree.traits = setmetatable({}, WEAK_KEYS)

---A quantised weight is frozen whatever its trait says, which counts again once it is widened.
---@param value any
---@return boolean
function tree.is_frozen(value)
  local traits = tree.traits[value]
  return traits ~= nil and (traits.is_frozen == true or traits.float_type ~= nil)
end

---A weight's dtype or, if it is quantised, the one that it stands for.
---@param value gk.Tensor
---@return string
function tree.float_type(value)
  return value:is_quantized() and ((tree.traits[value] or {}).float_type or "f32") or value:dtype()
end

local function is_live(value)
  return gk.type(value) == "tensor" and not internal.is_freed(value)
end

local function store_field(layer, key, value)
  local store = tree.stores[layer] or {}
  internal.hold(value, store[key])
  tree.stores[layer], store[key] = store, value
  rawset(layer, key, nil)
end

---@param layer gk.Module
---@param key any
---@param value any
function tree.set_parameter(layer, key, value)
  local old = tree.stores[layer] and tree.stores[layer][key]
  local total, traits = sharded.total_rows(old), tree.traits[old] or {}
  if gk.type(value) == "tensor" and not tree.traits[value] then
    tree.traits[value] = { is_frozen = traits.is_frozen, is_sparse = traits.is_sparse }
    if is_live(value) and value:is_quantized() then
      tree.traits[value].float_type = tree.float_type(is_live(old) and old or value)
    end
  end
  if total and gk.type(value) == "tensor" and not sharded.total_rows(value) then
    sharded.mark(value, value:shape()[1] == select(2, gk.dist.share(total)) and total or nil)
  end
  store_field(layer, key, value)
  counts[layer] = (counts[layer] or 0) + (value and 1 or 0) - (old and 1 or 0)
end

local persistence = setmetatable({}, WEAK_KEYS) -- by layer and field, whether a buffer is saved

---@param layer gk.Module
---@param key any
---@return boolean
function tree.is_buffer(layer, key)
  return persistence[layer] ~= nil and persistence[layer][key] ~= nil
end

---@param layer gk.Module
---@param key any
---@param value any
---@param is_persistent boolean? for a field that is not yet a buffer
function tree.set_buffer(layer, key, value, is_persistent)
  if is_persistent ~= nil then
    persistence[layer] = persistence[layer] or {}
    persistence[layer][key] = is_persistent
  end
  store_field(layer, key, value)
end

-- ---- Walks ----

---Calls visit(dotted name, value, container, key) on a layer's own parameters, and on the layers
---and ops in its fields, which may lie in plain tables. Such a table is visited after what is in
---it. Fields that start with "_" are private.
---@param container table
---@param prefix string
---@param visit fun(name: string, value: any, container: table, key: any)
---@param seen table<table, boolean> the plain tables met so far; true if they lead to a layer or op
---@return boolean whether anything was visited
function tree.each_member(container, prefix, visit, seen)
  if #prefix > LONGEST_PATH + 1 then -- it ends in a dot
    check.fail("Module", "a path has at most %d bytes, got %s...", LONGEST_PATH, prefix:sub(1, 60))
  end
  local is_layer, found = tree.is_layer(container), false
  for _, key in ipairs(is_layer and container._order or check.sorted_keys(container)) do
    local value, name = tree.field(container, key), tostring(key)
    local is_member = is_layer and container._is_parameter[key] and value
    if not is_member and type(value) == "table" and not name:find("^_") then
      if getmetatable(value) ~= nil then
        is_member = tree.is_layer(value) or rawget(value, "forward")
      elseif seen[value] == nil then
        seen[value] = false
        seen[value] = tree.each_member(value, prefix .. name .. ".", visit, seen)
      end
      is_member = is_member or seen[value]
    end
    if is_member then
      found = true
      visit(prefix .. name, value, container, key)
    end
  end
  return found
end

---@class gk.Place where a parameter is
---@field name string
---@field value any a tensor, unless something else was assigned
---@field layer gk.Module
---@field key any

---@class gk.Survey how a tree was at one time. It keeps only the root alive.
---@field root gk.Module
---@field members table<string, any> parameters, layers, ops and the tables around them, by name
---@field names table<any, string> the first name of each; "" for the root
---@field aliases table<string, string> the first name for each further one
---@field frozen table<gk.Tensor, true>
---@field links gk.Links

---The name of a member in a tree, given the one that each_member has for it.
local function name_in_tree(name, container, key)
  local is_wrapped = key == "layer" and tree.wrapped(container)
  return is_wrapped and name:sub(1, -#".layer" - 1) or name, is_wrapped
end

local function prefix_of(name)
  return name == "" and name or name .. "."
end

---@param root gk.Module
---@return gk.Place[] places a tensor or layer that is reached twice counts once
---@return gk.Survey
function tree.survey(root)
  local members, names = setmetatable({}, WEAK_VALUES), setmetatable({ [root] = "" }, WEAK_KEYS)
  local places, aliases, links, seen = {}, {}, new_links(), {}
  local frozen = setmetatable({}, WEAK_KEYS)
  local function visit(path, value, container, key)
    local name, is_wrapped = name_in_tree(path, container, key)
    local is_parameter = tree.is_layer(container) and container._is_parameter[key]
    links:add(rawget(container, key) == nil and tree.stores[container] or container, key)
    if math.type(key) == "integer" and rawget(container, key + 1) == nil then
      links:add(container, key + 1) -- where a list grows
    end
    if not is_wrapped then
      members[name] = value
    end
    if names[value] then
      aliases[name] = names[value]
      return
    end
    names[value] = name
    if is_parameter then
      places[#places + 1] = { name = name, value = value, layer = container, key = key }
      if tree.traits[value] then
        links:add(tree.traits[value], "is_frozen")
        frozen[value] = tree.is_frozen(value) or nil
      end
    elseif tree.is_layer(value) then
      links:add(counts, value)
      tree.each_member(value, is_wrapped and prefix_of(name) or name .. ".", visit, seen)
    end
  end
  links:add(counts, root)
  tree.each_member(root, "", visit, seen)
  local survey = { root = root, members = members, names = names, aliases = aliases, links = links }
  survey.frozen = frozen
  return places, survey
end

---Makes a survey read as if the parameter `new` had always been where `old` was.
---@param survey gk.Survey
---@param old gk.Tensor
---@param new gk.Tensor
function tree.succeed(survey, old, new)
  if not survey.names[old] then
    return
  end
  for name, member in pairs(survey.members) do
    survey.members[name] = rawequal(member, old) and new or member
  end
  survey.names[new], survey.names[old] = survey.names[old], nil
  survey.frozen[new] = survey.frozen[old]
  survey.links:succeed(old, new)
end

---@class gk.Buffer: gk.Place
---@field is_persistent boolean

---The buffers of a tree that has just been surveyed, in the order of their names.
---@param survey gk.Survey
---@return gk.Buffer[]
function tree.buffers(survey)
  local buffers = {}
  for layer, name in pairs(survey.names) do
    for key, is_persistent in pairs(persistence[layer] or {}) do
      local buffer = { name = prefix_of(name) .. key, layer = layer, key = key }
      buffer.value, buffer.is_persistent = tree.stores[layer][key], is_persistent
      buffers[#buffers + 1] = buffer.value and buffer or nil
    end
  end
  table.sort(buffers, function(a, b)
    return a.name < b.name
  end)
  return buffers
end

---Every field in a tree that holds a layer, in order, and each before those inside it.
---@param root gk.Module
---@return {name: string, layer: gk.Module, container: table, key: any}[]
function tree.mounts(root)
  local mounts, seen = {}, { [root] = true }
  local function visit(path, value, container, key)
    if tree.is_layer(value) then
      local name = name_in_tree(path, container, key)
      mounts[#mounts + 1] = { name = name, layer = value, container = container, key = key }
      if not seen[value] then
        seen[value] = true
        tree.each_member(value, prefix_of(name), visit, seen)
      end
    end
  end
  tree.each_member(root, "", visit, seen)
  return mounts
end

---Assigns change(t) in the place of each parameter and buffer t, unless it is nil or false. Tied
---tensors stay tied. It holds no tensor that it has replaced, so their memory can serve the next.
---@param root gk.Module
---@param change fun(t: gk.Tensor): gk.Tensor|false|nil
function tree.replace(root, change)
  local layers, fields, order = { root }, {}, {}
  for i, mount in ipairs(tree.mounts(root)) do
    layers[i + 1] = mount.layer
  end
  for _, layer in ipairs(layers) do
    for _, key in ipairs(tree.stores[layer] and layer._order or {}) do
      local value = tree.stores[layer][key]
      if gk.type(value) == "tensor" then
        order[#order + 1] = not fields[value] and value or nil
        fields[value] = fields[value] or {}
        table.insert(fields[value], { layer = layer, key = key })
      end
    end
  end
  for i, value in ipairs(order) do
    local new = change(value)
    for _, field in ipairs(new and fields[value] or {}) do
      field.layer[field.key] = new
    end
    order[i], fields[value] = false, nil
  end
end

---The survey that an entry of `parameters()` was made from.
---@type table<gk.Parameter, gk.Survey>
tree.origins = setmetatable({}, WEAK_KEYS)

return tree
