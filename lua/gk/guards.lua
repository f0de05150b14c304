-- What a graph takes for granted. A replay runs no Lua, so while gk.capture records, layers and
-- optimisers note here what they used. That is checked before each replay.
local _, internal = ...
local new_links = internal.load("links")
local tree = internal.load("nn/tree")

local guards = {}

local open -- of the recording that is under way
local epoch = 0
local noted_for = setmetatable({}, { __mode = "k" }) -- by graph

internal.load("cancelled").on(function()
  for rows in pairs(open and open.row_flags or {}) do
    rows:forget()
  end
  open = nil
end)

---Puts every graph so far out of date. It is for a change to tensors that a graph may have reached
---in ways that are not noted here, such as a layer's field.
function guards.invalidate_all()
  epoch = epoch + 1
end

---Notes that the graph uses a layer's tensors.
---@param layer gk.Module
function guards.layer(layer)
  if open and not open.assigned[layer] then
    open.assigned[layer] = {}
    table.insert(open.layers, layer)
  end
end

---Notes that a parameter or buffer is about to be assigned. A replay cannot repeat that, so the
---graph is good only if the tensor is put back.
---@param layer gk.Module
---@param key any
function guards.assignment(layer, key)
  guards.layer(layer)
  if open and tree.stores[layer] and not open.assigned[layer][key] then
    open.assigned[layer][key] = true
    open.originals:add(tree.stores[layer], key)
  end
end

---Notes that the graph is good while revise(subject) gives what it has just given.
---@param subject any
---@param revise fun(subject: any): any
---@param revision any
function guards.revision(subject, revise, revision)
  if open then
    open.revisions[subject] = { revise, revision }
  end
end

---Frees the graphs that have noted a subject's revision, since they would keep its old tensors.
---@param subject any
function guards.free_graphs(subject)
  for graph, noted in pairs(noted_for) do
    if noted.revisions[subject] then
      noted.is_freed = true
      local _ <close> = graph
    end
  end
end

---Notes that the graph relies on the flags of a row-sparse gradient. They are brought up to date
---before each replay, and a replay's own writes to the gradient do not count against them.
---@param rows gk.RowFlags
function guards.row_flags(rows)
  if open then
    open.row_flags[rows] = true
  end
end

---Calls fn(subject) now or, in a recording, before each replay. It is for the host's mirror of what
---the graph does on the device.
---@param fn function
---@param subject any
function guards.each_run(fn, subject)
  if internal.is_recording() then
    table.insert(open.mirrors, { fn, subject })
  else
    fn(subject)
  end
end

local function make_check(noted)
  local all_links, surveyed, recorded_in = { noted.originals }, {}, epoch
  for _, layer in ipairs(noted.layers) do
    if not surveyed[layer] then
      local _, survey = tree.survey(layer)
      table.insert(all_links, survey.links)
      for member in pairs(survey.names) do
        surveyed[member] = true
      end
      for _, buffer in ipairs(tree.buffers(survey)) do
        survey.links:add(tree.stores[buffer.layer], buffer.key)
      end
    end
  end
  return function()
    for _, links in ipairs(all_links) do
      if not links:are_intact() then
        return false
      end
    end
    for subject, noted_revision in pairs(noted.revisions) do
      if noted_revision[1](subject) ~= noted_revision[2] then
        return false
      end
    end
    return epoch == recorded_in and not noted.is_freed
  end
end

---The same check for anything else that holds on to a layer's tensors.
---@param layer gk.Module
---@return fun(): boolean is_current
function guards.watch(layer)
  return make_check({ layers = { layer }, originals = new_links(), revisions = {} })
end

local function make_replay(noted, graph)
  local ends_current = {}
  for rows in pairs(noted.row_flags) do
    ends_current[rows] = rows:are_current()
  end
  local is_first = true -- the recording has seen to the flags
  return function()
    for _, mirror in ipairs(noted.mirrors) do
      mirror[1](mirror[2])
    end
    for rows in pairs(is_first and {} or ends_current) do
      rows:update()
    end
    is_first = false
    internal.replay(graph)
    for rows, is_current in pairs(ends_current) do
      if is_current then
        rows:settle()
      end
    end
  end
end

---@class gk.Recording
---@field graph userdata
---@field results table
---@field is_current fun(): boolean whether the graph is still good
---@field replay fun()

---Records fn as a graph.
---@param fn function
---@param device string? the default one by default
---@return gk.Recording
function guards.record(fn, device)
  local noted = { layers = {}, assigned = {}, originals = new_links(), revisions = {} }
  noted.row_flags, noted.mirrors = {}, {}
  open = noted
  local results = table.pack(pcall(internal.record, fn, device))
  open = nil
  if not results[1] then
    for rows in pairs(noted.row_flags) do
      rows:forget() -- what was recorded has not run
    end
    error(results[2], 0)
  end
  noted_for[results[2]] = noted
  return {
    graph = results[2],
    results = table.pack(table.unpack(results, 3, results.n)),
    is_current = make_check(noted),
    replay = make_replay(noted, results[2]),
  }
end

return guards
