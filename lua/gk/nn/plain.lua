-- The plain call, layer(x), which keeps no activations.
--
-- A script's forward collects the ctxs of its layers and ops in a table, where they would live
-- until it returns. So during a plain call each inner forward gives a stand-in for its ctx. What a
-- built-in layer has made is then freed by a scope. A script's own layer may have stored any tensor
-- anywhere, so only the garbage collector can tell what is dead, and it is run more often.
--
-- A forward that does need a ctx, as to run a backward pass of its own, must go on working. The
-- call then starts again with everything kept, as do all later calls of that layer.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local dropped = internal.load("nn/dropped")
local protocol = internal.load("protocol")
local tree = internal.load("nn/tree")

local plain = {}

-- ---- Collecting ----

-- The bytes of tensors that may pile up for each byte of Lua's heap. A collection takes time in
-- proportion to that heap, and a GPU fills memory much faster than a CPU.
local CPU_PACE, GPU_PACE = 4, 128

local least_live = 0 -- since the latest collection, or the start of the call

local function collect_if_due(y)
  local live = internal.live_bytes()
  least_live = math.min(least_live, live)
  if live > least_live and collectgarbage("isrunning") then
    local is_tensor = gk.type(y) == "tensor" and not internal.is_freed(y)
    local pace = (is_tensor and y:device() or gk.device()) == "cpu" and CPU_PACE or GPU_PACE
    if live - least_live > pace * 1024 * collectgarbage("count") then
      collectgarbage()
      least_live = internal.live_bytes()
    end
  end
end

---Whether the forward of a layer runs none of a script's code, and so stores no tensor.
---@param layer gk.Module
---@return boolean
function plain.is_built_in(layer)
  local forward = protocol.built_in[getmetatable(layer)]
  if not forward or forward ~= layer.forward then
    return false
  end
  for _, value in next, layer do
    local is_stage = type(value) == "table" and value.forward ~= nil
    if type(value) == "function" or is_stage and not plain.is_built_in(value) then
      return false
    end
  end
  return true
end

-- ---- A forward that needs its ctxs ----

local users = setmetatable({}, { __mode = "k" }) -- by coroutine, the layer that has used a ctx
local keepers = setmetatable({}, { __mode = "k" }) -- the layers whose plain calls keep everything

local function note_use(layer)
  users[coroutine.running()] = layer
end

function dropped.on_use()
  local mode, layer = calls.mode()
  if mode == "drop" then
    note_use(layer or true)
  end
  local advice = "set uses_ctx = true on the class whose forward needs it"
  check.fail("ctx", "it has no activations, since no backward pass was to use it; %s", advice)
end

---Call it before a backward pass has had any effect.
---@param ctx any
function plain.check_backward(ctx)
  if dropped.is_stand_in(ctx) or calls.mode() == "drop" then
    dropped.on_use()
  end
end

---Whether the error may be that of a function which was given a stand-in.
local function blames_stand_in(failure)
  return type(failure) == "string" and (failure:find("got a table") or failure:find("dropped ctx"))
end

-- ---- Forward ----

local function with_stand_in(x, ...)
  local results = table.pack(...)
  results[2] = dropped.replace(results[2], x, results[1])
  return table.unpack(results, 1, results.n)
end

local function forward_and_drop(forward, layer, x, ...)
  return with_stand_in(x, forward(layer, x, ...))
end

local function after_own_forward(layer, x, ...)
  if not layer.uses_ctx and dropped.is_stored_in(layer) then
    note_use(layer)
  end
  if layer.backward == protocol.no_backward then -- so its second result is no ctx
    return ...
  end
  return with_stand_in(x, ...)
end

local function collected(...)
  collect_if_due((...))
  return ...
end

---Runs the function that a class has defined as its forward.
---@param forward function
---@param layer gk.Module
---@return any ...
function plain.forward(forward, layer, ...)
  local mode, caller = calls.mode()
  if mode ~= "drop" or rawequal(caller, layer) then -- the latter is a call of the parent class's
    return calls.run(layer, mode, forward, layer, ...)
  elseif plain.is_built_in(layer) then
    return collected(calls.run(layer, nil, gk.scope, forward_and_drop, forward, layer, ...))
  end
  mode = not layer.uses_ctx and mode or nil
  return collected(after_own_forward(layer, (...), calls.run(layer, mode, forward, layer, ...)))
end

---The same for the forward of a gk.op.
---@param forward function
---@return any ...
function plain.op_forward(forward, ...)
  if calls.mode() ~= "drop" then
    return forward(...)
  end
  return collected(with_stand_in((...), forward(...)))
end

---The bindings call this on the results of a built-in op's forward.
local function replace_op_ctx(y, ctx)
  if calls.mode() ~= "drop" then
    return ctx
  end
  local stand_in = dropped.of_op(ctx)
  ctx:free()
  collect_if_due(y)
  internal.note_forward(y, stand_in)
  return stand_in
end

-- ---- Whole calls ----

local dropping_calls = 0 -- in all coroutines

local function forward_of(layer, ...)
  return layer:forward(...)
end

local function try_dropping(layer, ...)
  local thread = coroutine.running()
  local outer_user = users[thread]
  users[thread], least_live, dropping_calls = nil, internal.live_bytes(), dropping_calls + 1
  internal.on_forward(replace_op_ctx)
  local results = table.pack(calls.try(false, "drop", forward_of, layer, ...))
  dropping_calls = dropping_calls - 1
  internal.on_forward(dropping_calls > 0 and replace_op_ctx or nil)
  local user = users[thread] or not results[1] and blames_stand_in(results[2]) and layer
  users[thread] = outer_user
  return results, user
end

---Calls layer:forward(...) with the ctxs dropped, and returns its results.
---@param layer gk.Module
---@param rewind fun()? is called before the forward starts again
---@return any ...
function plain.run(layer, rewind, ...)
  if calls.mode() == "drop" then
    return layer:forward(...)
  elseif not keepers[layer] then
    local results, user = try_dropping(layer, ...)
    if not user then
      return table.unpack(results[1] and results or error(results[2], 0), 2, results.n)
    elseif rewind then
      rewind()
    end
    results = table.pack(layer:forward(...))
    keepers[layer] = true
    check.warn(
      tree.is_layer(user) and user.name or layer.name,
      "a forward uses or stores a ctx, so the call ran again and now keeps its activations; %s",
      "set uses_ctx = true on the class of that forward"
    )
    return with_stand_in((...), table.unpack(results, 1, results.n))
  end
  return with_stand_in((...), layer:forward(...))
end

local function result_of(layer, ...)
  return (layer:forward(...))
end

---layer(...)
---@param layer gk.Module
---@return any y
function plain.call(layer, ...)
  if plain.is_built_in(layer) then
    return calls.run(false, "unsaved", gk.scope, result_of, layer, ...)
  end
  return (plain.run(layer, nil, ...))
end

return plain
