-- What PyTorch asks of an op: a plain call, a forward pass, and later its gradients.
--
-- Each function takes its arguments from `arguments()` and gives its result to `deliver`, both of
-- native/module.c. It does so inside a scope, so that Lua keeps none of PyTorch's memory.
local gk = require("gk")
local internal = debug.getregistry()["gk.internal"]
local check = internal.load("check")
local protocol = internal.load("protocol")

---@type function, function
local arguments, deliver = rawget(_G, "arguments"), rawget(_G, "deliver")
rawset(_G, "arguments", nil)
rawset(_G, "deliver", nil)

local calls = {}
local pairing

---Takes what pairing.lua returns.
function calls.start()
  pairing = arguments()
  package.loaded["gk_torch.pairing"] = pairing
end

-- ---- Scripts ----

---Runs an expression or a chunk, with `...` as its own. No scope frees what it makes.
local function evaluate(name, source, ...)
  source = source:gsub("^\u{FEFF}", ""):gsub("^#![^\n]*", "")
  local chunk, message = load("return " .. source, name, "t")
  if not chunk then
    chunk, message = load(source, name, "t")
  end
  return (chunk or error(message, 0))(...)
end

local function evaluate_with(finish, ...)
  local result = evaluate(...)
  if finish then
    result = finish(result)
  end
  deliver(result)
end

---Delivers what a script gives, or what a function makes of that.
function calls.evaluate()
  evaluate_with(arguments())
end

---A plain table with a forward and a backward counts as an op, and so does a function.
---@param op any
---@return gk.Op
function calls.as_op(op)
  if type(op) == "function" then
    return gk.op({
      forward = function(...)
        return (op(...))
      end,
      backward = function()
        error("the op is a plain function, which has no backward", 0)
      end,
    })
  elseif protocol.is_layer(protocol.reader("Op", "what the source gives", op)) then
    check.fail("Op", "the source gives a layer, which needs gk_torch.Module")
  end
  return getmetatable(op) and op or gk.op({ forward = op.forward, backward = op.backward })
end

-- ---- Calls ----

local function call_with(op, ...)
  deliver((op(...)))
end

local function call()
  call_with(arguments())
end

function calls.call()
  gk.scope(call)
end

---@class gk_torch.Record what a forward pass has left, until its token is freed
---@field op gk.Op
---@field ctx any
---@field given {n: integer} the arguments
---@field addresses integer a hash of theirs
---@field owner userdata of the tensors that the pass has made

---@type table<integer, gk_torch.Record>
local records = {}

local function forward_with(record, addresses, op, ...)
  local y, ctx = op.forward(...)
  deliver(y)
  record.op, record.ctx, record.given, record.addresses = op, ctx, table.pack(...), addresses
  return ctx, ...
end

local function forward(record)
  return forward_with(record, arguments())
end

---@param key integer
function calls.forward(key)
  local record = { op = nil, ctx = nil, given = nil, addresses = nil, owner = nil }
  record.owner = internal.own(forward, record)
  records[key] = record
end

---@param key integer
function calls.release(key)
  local record = records[key]
  records[key] = nil
  if record then
    internal.disown(record.owner)
  end
end

---Delivers a gradient, or false, for each tensor among the arguments. It delivers nothing if the
---record is gone or the arguments have moved, since the forward pass must then be repeated.
local function backward()
  local key, addresses, dy, wanted = arguments()
  local record = records[key]
  if not record or record.addresses ~= addresses then
    return
  end
  deliver(pairing.gradients(record.op, record.ctx, dy, record.given, wanted))
end

function calls.backward()
  gk.scope(backward)
end

return calls
