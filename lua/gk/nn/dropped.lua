-- What a plain call gives in the place of a ctx. An op's ctx, or an activation in a script's table,
-- is replaced by a stand-in, which reports any use of it. Numbers, scalars and by-products such as
-- a router's counts stay, since a forward may well read those.
local gk, internal = ...
local is_plain_table = internal.load("check").is_plain_table

local dropped = {}

-- The fields of an op's ctx that outlast it. Reading any other counts as a use of what was dropped.
local BY_PRODUCTS = { balance_loss = true, counts = true, ids = true, indices = true, lse = true }
local MOST_DEPTH = 8 -- of the plain tables in a ctx

-- How far `is_stored_in` looks. It runs in every plain call, and a layer may own large tables.
local SEARCHED_DEPTH, SEARCHED_ENTRIES = 3, 64

local OPERATORS = "add sub mul div mod pow unm idiv band bor bxor bnot shl shr len newindex pairs"

---Notes that a script has reached for what was dropped. If a plain call is under way, or the use
---`must_fail`, it raises an error.
---@type fun(must_fail: boolean)
dropped.on_use = nil

-- ---- Stand-ins ----

local StandIn = getmetatable(internal.stand_in())

local by_products = setmetatable({}, { __mode = "k" }) -- by stand-in, if it has any

local function do_nothing() end

local function use()
  dropped.on_use(true)
end

for operator in OPERATORS:gmatch("%S+") do
  StandIn["__" .. operator] = use
end

StandIn.__close = do_nothing

function StandIn:__index(key)
  if key == "free" then
    return do_nothing
  elseif gk.type(self) or not BY_PRODUCTS[key] then
    use()
  end
  local t = by_products[self] and by_products[self][key]
  return t and t:to(t:dtype()) -- a new handle, as a ctx gives, which the reader may free
end

function StandIn.__eq()
  dropped.on_use(false)
  return false
end

function StandIn:__tostring()
  dropped.on_use(false)
  return gk.type(self) and "dropped tensor" or "dropped ctx"
end

---@param value any
---@return boolean
function dropped.is_stand_in(value)
  return getmetatable(value) == StandIn
end

---Whether an error is that of a binding which was given a stand-in.
---@param failure any
---@return boolean
function dropped.is_blamed(failure)
  return type(failure) == "string"
    and (failure:find("got a dropped ctx") or failure:find("got a dropped tensor")) ~= nil
end

---The stand-in for the ctx of a built-in op or layer.
---@param ctx gk.Ctx|table
---@return userdata
function dropped.of_built_in(ctx)
  local stand_in = internal.stand_in()
  ctx = type(ctx) == "table" and rawget(ctx, "routed") or ctx -- an MoE with shared experts
  if type(ctx) == "userdata" and not internal.is_freed(ctx) then
    local fields
    for name in next, BY_PRODUCTS do
      local t = ctx[name]
      if t then
        fields = fields or {}
        fields[name] = gk.keep(t) -- a scope cannot see that the stand-in has it
      end
    end
    by_products[stand_in] = fields
  end
  return stand_in
end

-- ---- The ctx of a script's forward ----

---A stand-in for an op's ctx or an activation; else the value itself.
local function replace_handle(value)
  if internal.is_op_ctx(value) then
    return dropped.of_built_in(value)
  end
  local kind = gk.type(value)
  local is_large = kind == "tensor" and not internal.is_freed(value) and value:numel() > 1
  return (is_large or kind == "sparse") and internal.stand_in(kind) or value
end

---A table itself if it holds no activation, and else a copy: the script's own is never changed.
local function pruned(container, depth, seen)
  seen[container] = container
  local copy
  for key, item in next, container do
    local new
    if type(item) == "userdata" then
      new = getmetatable(item) ~= StandIn and replace_handle(item)
    elseif is_plain_table(item) then
      new = seen[item] or depth < MOST_DEPTH and pruned(item, depth + 1, seen)
    end
    if new and not rawequal(new, item) then
      if not copy then
        copy = {}
        for other_key, other in next, container do
          copy[other_key] = other
        end
      end
      copy[key] = new
    end
  end
  seen[container] = copy or container
  return seen[container]
end

---What the caller of a script's forward gets in the place of its ctx. A ctx that is a single tensor
---may be meant as a second result, so it stays unless the caller has it anyway.
---@param ctx any
---@param y any the result
---@param shared table<table, table> tables that others have too, each under itself. They stay, as
---a copy would free nothing and would part with the original at the next write
---@param ... any the arguments
---@return any
function dropped.replace(ctx, y, shared, ...)
  if type(ctx) == "userdata" and getmetatable(ctx) ~= StandIn then
    local is_second = gk.type(ctx) and not (rawequal(ctx, y) or rawequal(ctx, (...)))
    return is_second and ctx or replace_handle(ctx)
  elseif not is_plain_table(ctx) then
    return ctx
  end
  for i = 1, select("#", ...) do
    local argument = select(i, ...)
    if type(argument) == "table" then
      shared[argument] = argument
    end
  end
  return shared[ctx] or pruned(ctx, 1, shared)
end

---Whether a layer has a stand-in in one of its fields, as for a backward pass that takes no ctx.
---@param container table
---@param met table<table, table> gains the tables that were searched, each under itself
---@param depth integer
---@return boolean
function dropped.is_stored_in(container, met, depth)
  local count = 0
  for key, value in next, container do
    local kind = type(value)
    count = count + 1
    if kind == "userdata" and getmetatable(value) == StandIn then
      return true
    elseif count > SEARCHED_ENTRIES then
      break
    elseif kind == "table" and key ~= "_order" and key ~= "_is_parameter" then
      if depth < SEARCHED_DEPTH and getmetatable(value) == nil then
        met[value] = value
        if dropped.is_stored_in(value, met, depth + 1) then
          return true
        end
      end
    end
  end
  return false
end

return dropped
