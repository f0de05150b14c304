-- The plain call, layer(x), which keeps no activations.
--
-- A script's forward collects the ctxs of its layers and ops in a table, where they would live
-- until it returns. So during a plain call each inner forward gives a stand-in for its ctx. What a
-- built-in layer has made is then freed by a scope. A script's own layer may have stored any tensor
-- anywhere, so only the garbage collector can tell what is dead, and it is run more often.
--
-- A forward that does need a ctx, as to run a backward pass of its own, must go on working. The
-- call then undoes what it can, and starts again with everything kept. All later calls of that
-- layer keep everything too.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local dropped = internal.load("nn/dropped")
local owners = internal.load("nn/owners")
local protocol = internal.load("protocol")
local rewinding = internal.load("nn/rewinding")

local plain = {}

-- ---- Collecting ----

-- The bytes of tensors that may pile up for each byte of Lua's heap. A collection takes time in
-- proportion to that heap, and a GPU fills memory much faster than a CPU.
local CPU_PACE, GPU_PACE = 4, 128

local least_live = 0 -- since the latest collection, or the start of the call

local function collect_if_due(y)
  local live = internal.live_bytes()
  if live <= least_live then
    least_live = live
    return
  end
  local pace = (live - least_live) / (1024 * collectgarbage("count"))
  if pace > CPU_PACE and collectgarbage("isrunning") then
    local is_tensor = gk.type(y) == "tensor" and not internal.is_freed(y)
    if pace > GPU_PACE or (is_tensor and y:device() or gk.device()) == "cpu" then
      collectgarbage()
      least_live = internal.live_bytes()
    end
  end
end

local MOST_NESTED = 8 -- built-in layers, past which their fields are taken to form a cycle

---Whether the forward of a layer runs none of a script's code, and so stores no tensor.
---@param layer gk.Module
---@param depth integer?
---@return boolean
function plain.is_built_in(layer, depth)
  local forward = protocol.built_in[getmetatable(layer)]
  if not forward or forward ~= layer.forward or depth == MOST_NESTED then
    return false
  end
  local order, is_parameter = layer._order, layer._is_parameter
  for i = 1, #order do
    local value = not is_parameter[order[i]] and layer[order[i]] ---@type any
    local kind = value and type(value)
    local is_stage = kind == "table" and value.forward
    if kind == "function" or is_stage and not plain.is_built_in(value, (depth or 0) + 1) then
      return false
    end
  end
  return true
end

-- ---- A forward that needs its ctxs ----

local WEAK_KEYS = { __mode = "k" }

---By coroutine, the call that is dropping ctxs. Its `user` is the layer that has needed one.
---@type table<thread, {layer: gk.Module, user: gk.Module?}>
local open_calls = setmetatable({}, WEAK_KEYS)

---By layer: "drop" once a plain call has needed no ctx, and "keep" once one has.
local habits = setmetatable({}, WEAK_KEYS)

local ADVICE = "set uses_ctx = true on the class of that forward"

---Tells the call in this coroutine, or else those that have resumed it, that a ctx was needed. The
---error that follows is not enough, since the forward may catch it.
---@param layer (gk.Module|false)?
---@return boolean whether there is such a call
local function note_use(layer)
  local own, is_noted = open_calls[coroutine.running()], false
  for thread, call in pairs(open_calls) do
    if call == own or not own and coroutine.status(thread) == "normal" then
      call.user, is_noted = call.user or layer or call.layer, true
    end
  end
  return is_noted
end

function dropped.on_use(must_fail)
  if note_use((select(2, calls.mode()))) or must_fail then
    local advice = "set uses_ctx = true on the class whose forward needs it"
    check.fail("ctx", "it has no activations, since no backward pass was to use it; %s", advice)
  end
end

---Call it before a backward pass has had any effect.
---@param ctx any
function plain.check_backward(ctx)
  if dropped.is_stand_in(ctx) or next(open_calls) and calls.mode() == "drop" then
    dropped.on_use(true)
  end
end

-- ---- Forward ----

local function built_in_forward(forward, layer, ...)
  local y, ctx = forward(layer, ...)
  return y, dropped.of_built_in(ctx)
end

---Replaces the ctx among the packed results of a script's forward, and returns them.
local function with_stand_in(results, shared, ...)
  results[2] = dropped.replace(results[2], results[1], shared, ...)
  return table.unpack(results, 1, results.n)
end

local function own_forward(forward, layer, ...)
  local mode, fields = not layer.uses_ctx and "drop" or nil, {}
  local results = table.pack(calls.run(layer, mode, forward, layer, ...))
  if dropped.is_stored_in(layer, fields, 1) and mode then
    note_use(layer)
  end
  if layer.backward == protocol.no_backward then -- so its second result is no ctx
    return table.unpack(results, 1, results.n)
  end
  return with_stand_in(results, fields, ...)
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
  if not mode then
    return owners.note(layer, (...), calls.run(layer, nil, forward, layer, ...))
  elseif rawequal(caller, layer) then -- a call of the parent class's, or that of `plain.call`
    return forward(layer, ...)
  elseif mode ~= "drop" then
    return calls.run(layer, mode, forward, layer, ...)
  elseif plain.is_built_in(layer) then
    return collected(calls.run(layer, "inside", gk.scope, built_in_forward, forward, layer, ...))
  end
  return collected(own_forward(forward, layer, ...))
end

---The same for the forward of a gk.op.
---@param forward function
---@return any ...
function plain.op_forward(forward, ...)
  if not next(open_calls) or calls.mode() ~= "drop" then
    return forward(...)
  end
  return collected(with_stand_in(table.pack(forward(...)), {}, ...))
end

---The bindings call this on the results of a built-in op's forward.
local function replace_op_ctx(y, ctx)
  if calls.mode() ~= "drop" then
    return ctx
  end
  local stand_in = dropped.of_built_in(ctx)
  ctx:free()
  collect_if_due(y)
  internal.note_forward(y, stand_in)
  return stand_in
end

-- ---- Whole calls ----

local function set_call(thread, call)
  open_calls[thread] = call
  internal.on_forward(next(open_calls) and replace_op_ctx or nil)
end

internal.load("cancelled").on(function()
  set_call(coroutine.running(), nil)
end)

local function forward_of(layer, ...)
  return layer:forward(...)
end

---@return table results as of pcall, packed
---@return gk.Module? user the layer that has needed a ctx
local function try_dropping(layer, ...)
  local thread, call = coroutine.running(), { layer = layer }
  local outer_call = open_calls[thread]
  local function close_call()
    set_call(thread, outer_call)
  end
  local results = calls.finally(close_call, function(...)
    open_calls[thread], least_live = call, internal.live_bytes()
    internal.on_forward(replace_op_ctx)
    return table.pack(calls.try(false, "drop", forward_of, layer, ...))
  end, ...)
  return results, call.user or not results[1] and dropped.is_blamed(results[2]) and layer or nil
end

local function unpack_or_raise(results)
  if not results[1] then
    error(results[2], 0)
  end
  return table.unpack(results, 2, results.n)
end

local function keep_from_now_on(layer, user)
  habits[layer] = "keep"
  local effect = "so the call starts again, which may repeat side effects, and keeps activations"
  check.warn(user.name, "a forward uses or stores a ctx, %s; %s", effect, ADVICE)
end

---Calls layer:forward(...) with the ctxs dropped, and returns all its results.
---@param layer gk.Module
---@param rewind fun() is called before the forward starts again
---@return any ...
function plain.run(layer, rewind, ...)
  if habits[layer] ~= "keep" then
    local results, user = try_dropping(layer, ...)
    if not user then
      return unpack_or_raise(results)
    end
    rewind()
    keep_from_now_on(layer, user)
  end
  return with_stand_in(table.pack(layer:forward(...)), {}, ...)
end

local function has_new_stand_in(before, ...)
  for stand_in in pairs(rewinding.reach(...).stand_ins) do
    if not before.stand_ins[stand_in] then
      return true
    end
  end
  return false
end

---A layer's first call is where most such forwards show themselves. So that one alone pays for
---noting all that the forward can reach, and for searching it afterwards for a stored ctx.
local function call_dropping(layer, ...)
  local reach = not habits[layer] and rewinding.reach(layer, ...) or nil
  local mark <close> = rewinding.mark((...), reach)
  local results, user = try_dropping(layer, ...)
  if results[1] and not user then
    local y = results[2]
    local has_escaped = dropped.is_stand_in(y) or reach and has_new_stand_in(reach, layer, y, ...)
    habits[layer], user = "drop", has_escaped and layer or nil
  end
  if not user then
    return (unpack_or_raise(results))
  end
  local damage = mark:rewind()
  if damage then
    habits[layer] = "keep"
    local format = "a forward uses or stores a ctx, and the call cannot start again, having %s; %s"
    check.fail(user.name, format, damage, ADVICE)
  end
  keep_from_now_on(layer, user)
  return (layer:forward(...))
end

local function result_of(layer, ...)
  return (layer:forward(...))
end

---layer(...)
---@param layer gk.Module
---@return any y
function plain.call(layer, ...)
  if plain.is_built_in(layer) then
    return calls.run(layer, "unsaved", gk.scope, result_of, layer, ...)
  elseif habits[layer] == "keep" or calls.mode() == "drop" then
    return (layer:forward(...))
  end
  return call_dropping(layer, ...)
end

return plain
