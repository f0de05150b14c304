-- gk.dist: the core's collectives, and what training on several ranks builds on them.
local gk, internal = ...
local check = internal.load("check")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")

---One script on several ranks, as `mpirun -n N gk script.lua` starts it. Ranks count from 0, and
---with no launcher there is one. All ranks must make the same collective calls in the same order.
---@class gk.dist
local dist = internal.collectives()

---Calls visit(tensor, parameter) once on each distinct `field` of the parameters.
---@return gk.Survey[] origins the trees that they were listed from, in order
local function each_distinct(who, parameters, field, visit)
  local seen, origins = {}, {}
  for i = 1, #check.table(who, "parameters", parameters) do
    local place = ("parameters[%d]"):format(i)
    local parameter = check.table(who, place, parameters[i])
    local is_absent = field == "grad" and tree.is_frozen(parameter.value)
    local t = not is_absent and check.tensor(who, place .. "." .. field, parameter[field])
    local origin = tree.origins[parameter]
    if origin and not seen[origin] then
      seen[origin], origins[#origins + 1] = true, origin
      if not origin.links:are_intact() then
        check.warn(who, "the %s has changed since its parameters were listed", origin.root.name)
      end
    end
    if t and not seen[t] then
      seen[t] = true
      visit(t, parameter)
    end
  end
  if #parameters == 0 then
    check.fail(who, "parameters must be a list such as module:parameters() gives, and not empty")
  end
  return origins
end

---Makes each gradient that of the mean of the ranks' losses. Call it once before each step.
---@param parameters gk.Parameter[]
function dist.average_gradients(parameters, ...)
  check.arity("dist.average_gradients", parameters, ...)
  local replicas, shards = {}, {}
  each_distinct("dist.average_gradients", parameters, "grad", function(grad, parameter)
    table.insert(sharded.total_rows(parameter.value) and shards or replicas, grad)
  end)
  dist.all_reduce_(replicas, { reduce = "mean" })
  -- An expert's gradient already holds the sum over all ranks' tokens.
  for _, grad in ipairs(dist.size() > 1 and shards or {}) do
    grad:mul_(1 / dist.size())
  end
end

---Gives every rank the values that rank 0 has, except for those that are sharded across the ranks.
---That includes what the list leaves out of its layer's state: frozen parameters, and persistent
---buffers.
---@param parameters gk.Parameter[]
function dist.broadcast_parameters(parameters, ...)
  check.arity("dist.broadcast_parameters", parameters, ...)
  local sent = {}
  local function send(value)
    if not (sent[value] or sharded.total_rows(value)) then
      sent[value] = true
      dist.broadcast_(value)
    end
  end
  for _, origin in ipairs(each_distinct("dist.broadcast_parameters", parameters, "value", send)) do
    local places, survey = tree.survey(origin.root)
    for _, place in ipairs(places) do
      if origin.frozen[place.value] then
        send(place.value)
      end
    end
    for _, buffer in ipairs(tree.buffers(survey)) do
      if buffer.is_persistent then
        send(check.tensor(buffer.layer.name, tostring(buffer.key), buffer.value))
      end
    end
  end
end

local function gather_rows(shard)
  local counts = {}
  for rank = 1, dist.size() do
    counts[rank] = rank == 1 and shard:size(1) or 0
  end
  return (dist.all_to_all(shard:to("cpu"), counts))
end

---The state of a layer or an optimiser as one process would have it, for saving. Rank 0 gets it,
---with the sharded tensors joined on the CPU, and the others get nil.
---@param state table<string, gk.Tensor>
---@return table<string, gk.Tensor>?
function dist.gather_state(state, ...)
  check.arity("dist.gather_state", state, ...)
  local who, whole = "dist.gather_state", {}
  for _, name in ipairs(check.sorted_keys(check.table(who, "state", state))) do
    local t = check.tensor(who, tostring(name), state[name])
    whole[name] = sharded.total_rows(t) and gk.scope(sharded.by_parts, t, gather_rows) or t
  end
  return dist.rank() == 0 and whole or nil
end

return dist
