-- Stand-ins for the ctxs of a plain call. One holds what a forward may still want to read, such as
-- numbers, scalars and a router's counts, and none of the activations.
local gk, internal = ...
local calls = internal.load("nn/calls")

local dropped = {}

-- The fields of an op's ctx that outlast it. Reading any other counts as a use of what was dropped.
local BY_PRODUCTS = { balance_loss = true, counts = true, ids = true, indices = true }
local MOST_DEPTH = 8 -- of the plain tables in a ctx

-- How far `is_stored_in` looks. It runs in every plain call, and a layer may own large tables.
local SEARCHED_DEPTH, SEARCHED_ENTRIES = 3, 64

---Is called when a script reaches for something that a stand-in lacks, and raises an error.
---@type fun()
dropped.on_use = nil

-- By stand-in: the keys that it lacks, or true for any but the by-products.
local lacks = setmetatable({}, { __mode = "k" })

local StandIn = { __name = "dropped ctx" }

local function do_nothing() end

-- After the call nothing can start again, and a printer may well look into a stand-in. So only a
-- tensor that is known to be missing is an error then.
local function doubt()
  if calls.mode() == "drop" then
    dropped.on_use()
  end
end

function StandIn:__index(key)
  local keys = lacks[self]
  if keys ~= true then
    return keys[key] and dropped.on_use()
  elseif key == "free" then
    return do_nothing
  elseif not BY_PRODUCTS[key] then
    doubt()
  end
end

function StandIn:__pairs()
  doubt()
  return next, self, nil
end

function StandIn:__len()
  doubt()
  return rawlen(self)
end

function StandIn.__tostring()
  return "ctx of a plain call"
end

local function stand_in(fields, keys)
  lacks[fields] = keys
  return setmetatable(fields, StandIn)
end

---@param value any
---@return boolean
function dropped.is_stand_in(value)
  return lacks[value] ~= nil
end

---@param ctx gk.Ctx
---@return table
function dropped.of_op(ctx)
  local fields = {}
  if not internal.is_freed(ctx) then
    for name in pairs(BY_PRODUCTS) do
      fields[name] = ctx[name]
    end
  end
  return stand_in(fields, true)
end

local function is_plain_table(value)
  return type(value) == "table" and getmetatable(value) == nil
end

local function is_activation(value)
  local kind = gk.type(value)
  return kind == "sparse" or kind == "tensor" and not internal.is_freed(value) and value:numel() > 1
end

---`value` itself if it holds no activation. The script's own tables are never changed.
local function pruned(value, depth, seen)
  if type(value) == "userdata" and internal.is_op_ctx(value) then
    return dropped.of_op(value)
  elseif not is_plain_table(value) or depth > MOST_DEPTH or seen[value] then
    return seen[value] or value
  end
  seen[value] = value
  local copy, missing, differs = {}, {}, false
  for key, item in next, value do
    if type(item) == "userdata" and is_activation(item) then
      missing[key], differs = true, true
    elseif type(item) == "userdata" or type(item) == "table" then
      copy[key] = pruned(item, depth + 1, seen)
      differs = differs or not rawequal(copy[key], item)
    else
      copy[key] = item
    end
  end
  if differs then
    seen[value] = next(missing) and stand_in(copy, missing) or copy
  end
  return seen[value]
end

---What the caller of a forward gets in the place of its ctx. A ctx that is a single tensor may be
---meant as a second result, so it stays unless the caller has it anyway.
---@param ctx any
---@param x any the input
---@param y any the result
---@return any
function dropped.replace(ctx, x, y)
  if gk.type(ctx) and (rawequal(ctx, x) or rawequal(ctx, y)) then
    return stand_in({}, true)
  end
  return ctx and pruned(ctx, 1, {})
end

---Whether a layer has a stand-in in one of its fields, as for a backward pass that takes no ctx.
---@param container table
---@param depth integer?
---@return boolean
function dropped.is_stored_in(container, depth)
  depth = depth or 1
  local count = 0
  for _, value in next, container do
    count = count + 1
    if lacks[value] then
      return true
    elseif count > SEARCHED_ENTRIES then
      break
    elseif depth < SEARCHED_DEPTH and is_plain_table(value) then
      if dropped.is_stored_in(value, depth + 1) then
        return true
      end
    end
  end
  return false
end

return dropped
