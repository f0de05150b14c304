-- Runs an op's backward pass, and finds the argument that each gradient is for.
local gk = require("gk")
local internal = debug.getregistry()["gk.internal"]
local check = internal.load("check")

local pairing = {}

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

---Gives each input the first gradient that is left and has its form. Named arguments come in
---alphabetical order, but an op may give their gradients in another.
---@return table<gk_torch.Input, any>?
local function by_form(floats, grads)
  local paired, left = {}, table.move(grads, 1, #grads, 1, {})
  for _, input in ipairs(floats) do
    for i, grad in ipairs(left) do
      if form_of(grad) == form_of(input.value) then
        paired[input] = table.remove(left, i)
        break
      end
    end
  end
  return #left == 0 and paired or nil
end

---Gives the nth of `owners` the nth result, or gives nil if a result does not fit.
---@return table<gk_torch.Input, any>?
local function by_position(owners, results)
  local paired = {}
  for i = 1, results.n do
    if results[i] then
      local fits = owners[i] and IS_TENSOR[gk.type(results[i])]
      if not fits or form_of(results[i]) ~= form_of(owners[i].value) then
        return nil
      end
      paired[owners[i]] = results[i]
    end
  end
  return paired
end

---Where gradients are left out, the results may stand for the float tensors or for all arguments.
local function with_gaps(floats, results)
  local arguments = {}
  for _, input in ipairs(floats) do
    if not input.option and not input.is_listed then
      arguments[input.position] = input
    end
  end
  local of_floats, of_arguments = by_position(floats, results), by_position(arguments, results)
  for input, grad in pairs(of_arguments and of_floats or {}) do
    if of_arguments and not rawequal(of_arguments[input], grad) then
      return results.n > #floats and of_arguments or results.n == #floats and of_floats or nil
    end
  end
  return of_floats or of_arguments
end

---Sets the inputs' gradients, and fails if one that is wanted is missing.
---@param inputs gk_torch.Input[]
---@param ... any what a backward pass has returned
function pairing.assign(inputs, ...)
  local floats, grads = {}, {}
  for _, input in ipairs(inputs) do
    floats[#floats + 1] = IS_FLOAT[input.value:dtype()] and input or nil
  end
  each_tensor({ ... }, nil, function(grad)
    grads[#grads + 1] = grad
  end)
  local paired = #grads == #floats and by_form(floats, grads) or with_gaps(floats, table.pack(...))
  if not paired then
    local format = "it must give a gradient of the same shape, or nil, for each of %s, but gave %s"
    local function shapes(list, field)
      local texts = {}
      for i, item in ipairs(list) do
        texts[i] = check.shape_text((field and item[field] or item):shape())
      end
      return "{" .. table.concat(texts, ", ") .. "}"
    end
    check.fail("backward", format, shapes(floats, "value"), shapes(grads))
  end
  for _, input in ipairs(floats) do
    input.grad = paired and paired[input]
    if input.is_wanted and not input.grad then
      local name = input.option or ("argument " .. input.position)
      check.fail("backward", "%s requires a gradient, but the op gave it none", name)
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
    return op.find_gradients(ctx, dy, inputs)
  end
  local names = op.backward_into and internal.gradient_names(ctx)
  local owners = names and find_owners(names, inputs)
  if not owners then
    return pairing.assign(inputs, op.backward(ctx, dy))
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

---A gradient, or false, for each tensor among the arguments. That of a sparse tensor is its blocks.
---@param op gk.Op
---@param ctx any
---@param dy any
---@param given {n: integer} the arguments
---@param wanted boolean[] for each tensor
---@return (gk.Tensor|false)[]
function pairing.gradients(op, ctx, dy, given, wanted)
  local inputs, grads = inputs_in(given, wanted), {}
  find_gradients(op, ctx, dy, inputs)
  for i, input in ipairs(inputs) do
    local grad = input.is_wanted and input.grad
    grads[i] = gk.type(grad) == "sparse" and input.grad:blocks() or grad or false
  end
  return grads
end

return setmetatable(pairing, {}) -- which makes it cross as a handle
