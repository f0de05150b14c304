-- Which layers returned a ctx, so that another's backward can refuse it. A ctx is any value and is
-- left as it is. One that no layer has returned, or that has no identity, passes.
local _, internal = ...
local check = internal.load("check")
local tree = internal.load("nn/tree")

local owners = {}

local WEAK = { __mode = "kv" }
local HAS_IDENTITY = { table = true, userdata = true, ["function"] = true }

-- By ctx: the set of layers that returned it, and at 1 the first. The others passed it on.
local returned_by = setmetatable({}, { __mode = "k" })

-- By layer, the set of that layer alone. Most ctxs have one owner, and share it.
local alone = setmetatable({}, { __mode = "k" })

---Notes the results of a layer's forward, and returns them.
---@param layer gk.Module
---@param x any its input, which says nothing about the layer if it serves as the ctx
---@param ... any y, the ctx, and any more
---@return any ...
function owners.note(layer, x, ...)
  local _, ctx = ...
  local layers = returned_by[ctx]
  if layers and not layers[layer] then
    local more = setmetatable({ [layer] = true }, WEAK)
    for key, value in next, layers do
      more[key] = value
    end
    returned_by[ctx] = more
  elseif not layers and HAS_IDENTITY[type(ctx)] and not rawequal(ctx, x) then
    alone[layer] = alone[layer] or setmetatable({ layer, [layer] = true }, WEAK)
    returned_by[ctx] = alone[layer]
  end
  return ...
end

---Whether one layer is inside the other, or both have the very same parameters.
local function are_related(a, b)
  local a_places, a_survey = tree.survey(a)
  local b_places, b_survey = tree.survey(b)
  local is_same = #a_places == #b_places and #a_places > 0
  for i, place in ipairs(a_places) do
    is_same = is_same and rawequal(place.value, b_places[i].value)
  end
  return is_same or a_survey.names[b] or b_survey.names[a]
end

---@param layer gk.Module
---@param ctx any
function owners.check(layer, ctx)
  local layers = returned_by[ctx]
  if not layers or layers[layer] or layers[1] and are_related(layer, layers[1]) then
    return
  end
  -- A layer with no parameters adds to no gradient, and may well need nothing but the ctx.
  local report = #tree.survey(layer) > 0 and check.fail or check.warn
  local other = layers[1] and layers[1].name or "layer"
  report(layer.name, "ctx must come from this layer's forward, got that of another %s", other)
end

return owners
