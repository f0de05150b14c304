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

-- ---- Pairing gradients with arguments ----

---@class gk_torch.Input a tensor or a sparse tensor among the arguments
---@field value any
---@field position integer of the argument that it is, or lies in
---@field option string? its key, if it lies in a table of options
---@field is_listed boolean it lies in an array
---@field is_wanted boolean
---@field grad any

local IS_FLOAT = { f64 = true, f32 = true, f16 = true, bf16 = true }
local IS_TENSOR = { tensor = true, sparse = true }

---Calls visit(tensor, key) in the order of `flatten` in values.py, and of gk.gradcheck.
local function each_tensor(value, key, visit)
  if type(value) == "table" and not getmetatable(value) then
    for _, inner in ipairs(check.sorted_keys(value)) do
      each_tensor(value[inner], inner, visit)
    end
  elseif type(value) == "userdata" and IS_TENSOR[gk.type(value)] then
    visit(value, key)
  end
end

---@param given {n: integer}
---@param wanted boolean[]
---@return gk_torch.Input[]
local function inputs_in(given, wanted)
  local inputs, position = {}, 0
  local function add(value, key)
    local option = type(key) == "string" and key or nil
    inputs[#inputs + 1] = {
      value = value,
      position = position,
      option = option,
      is_listed = key ~= nil and not option,
      is_wanted = wanted[#inputs + 1],
    }
  end
  for i = 1, given.n do
    position = i
    each_tensor(given[i], nil, add)
  end
  return inputs
end

local function form_of(t)
  return gk.type(t) .. check.shape_text(t:shape())
end

---Gives each float input the first gradient that is left and has its shape.
---@param inputs gk_torch.Input[]
---@param ... any what a backward pass has returned
local function pair_in_order(inputs, ...)
  local grads = {}
  each_tensor({ ... }, nil, function(grad)
    grads[#grads + 1] = grad
  end)
  for _, input in ipairs(inputs) do
    for i, grad in ipairs(IS_FLOAT[input.value:dtype()] and grads or {}) do
      if form_of(grad) == form_of(input.value) then
        input.grad = table.remove(grads, i)
        break
      end
    end
  end
  for _, input in ipairs(inputs) do
    if input.is_wanted and not input.grad then
      local format = "%s requires a gradient, but there is none of its shape %s"
      check.fail(
        "backward",
        format,
        input.option or ("argument " .. input.position),
        check.shape_text(input.value:shape())
      )
    end
  end
end

---A built-in op names its gradients, and can skip those that are not wanted.
---@param names (string|false)[]
---@param inputs gk_torch.Input[]
---@return table<integer, gk_torch.Input>? owners by the position of the gradient
local function find_owners(names, inputs)
  local options, positional, owners = {}, {}, {}
  for _, input in ipairs(inputs) do
    if input.is_listed then
      return nil
    elseif input.option then
      options[input.option] = input
    elseif IS_FLOAT[input.value:dtype()] then
      positional[#positional + 1] = input
    end
  end
  for i, name in ipairs(names) do
    owners[i] = name and (options[name] or table.remove(positional, 1)) or nil
  end
  return owners
end

---@param inputs gk_torch.Input[]
local function find_gradients(op, ctx, dy, inputs)
  if op.find_gradients then
    return op.find_gradients(ctx, dy, inputs, pair_in_order)
  end
  local names = op.backward_into and internal.gradient_names(ctx)
  local owners = names and find_owners(names, inputs)
  if not owners then
    return pair_in_order(inputs, op.backward(ctx, dy))
  end
  local requests = {}
  for i = 1, #names do
    if not (owners[i] and owners[i].is_wanted) then
      requests[i] = false
    end
  end
  local grads = { op.backward_into(ctx, dy, table.unpack(requests, 1, #names)) }
  for i, input in pairs(owners) do
    input.grad = grads[i]
  end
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
---@field first integer the count of handles before the pass
---@field last integer and after it

---@type table<integer, gk_torch.Record>
local records = {}

---What a function has captured, which a scope would not look for.
local function upvalues_of(fn)
  local values = {}
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    values[i] = name ~= "_ENV" and value or nil
  end
  return values
end

local function forward_with(record, addresses, op, ...)
  local y, ctx = op.forward(...)
  deliver(y)
  record.op, record.ctx, record.given, record.addresses = op, ctx, table.pack(...), addresses
  return ctx, type(ctx) == "function" and upvalues_of(ctx), ...
end

local function forward(record)
  return forward_with(record, arguments())
end

---@param key integer
function calls.forward(key)
  local first = internal.handle_count()
  local record = { op = nil, ctx = nil, given = nil, addresses = 0, first = first, last = 0 }
  gk.scope(forward, record)
  records[key], record.last = record, internal.handle_count()
end

---@param key integer
function calls.release(key)
  local record = records[key]
  records[key] = nil
  if record then
    internal.free_between(record.first, record.last)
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
  local inputs, grads = inputs_in(record.given, wanted), {}
  find_gradients(record.op, record.ctx, dy, inputs)
  for i, input in ipairs(inputs) do
    local grad = input.is_wanted and input.grad
    grads[i] = gk.type(grad) == "sparse" and input.grad:blocks() or grad or false
  end
  deliver(grads)
end

function calls.backward()
  gk.scope(backward)
end

return calls
