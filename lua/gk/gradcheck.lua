-- gk.gradcheck: compares a backward pass with central differences of the forward pass.
--
-- With a fixed, uneven dy, backward should give the gradient of sum(y * dy). That sum is taken in
-- Lua's doubles, so the only noise is the rounding of y, which the tolerance allows for.
local gk, internal = ...
local check = internal.load("check")
local protocol = internal.load("protocol")

local WHO = "gradcheck"
local MOST_PROBES = 256 -- elements per tensor
local MOST_DEPTH, MOST_TABLES = 16, 10000 -- of the plain tables in a value
local GOLDEN = (math.sqrt(5) - 1) / 2 -- its multiples spread evenly, without touching any generator

local SHRINKS = 5 -- how often the step may be quartered, to get past a kink or a sharp bend

local PRECISION = {
  f32 = { unit = 2 ^ -24, tolerance = 2e-3, step = 2 ^ -7 },
  f16 = { unit = 2 ^ -11, tolerance = 2e-2, step = 2 ^ -4 },
  bf16 = { unit = 2 ^ -8, tolerance = 5e-2, step = 2 ^ -3 },
}
PRECISION.f64 = PRECISION.f32

local function is_float(value)
  local kind = gk.type(value)
  return (kind == "tensor" or kind == "sparse") and PRECISION[value:dtype()] ~= nil
end

---The tensor that holds a value's elements: for a sparse tensor, its blocks.
local function stored(value)
  return gk.type(value) == "sparse" and value:blocks() or value
end

---A value of the kind of `like`, with the elements of `t`.
local function in_kind_of(like, t)
  return gk.type(like) == "sparse" and gk.sparse.new(t, like:layout()) or t
end

---Returns the result of `fn`, with the tensors put back as they were, even if it fails.
local function restoring(tensors, fn)
  local originals = {}
  for i, t in ipairs(tensors) do
    originals[i] = t:clone()
  end
  local ok, result = pcall(fn)
  for i, t in ipairs(tensors) do
    t:copy_(originals[i])
  end
  if not ok then
    error(result, 0)
  end
  return result
end

local function elements(t)
  return t:reshape({ t:numel() }):totable()
end

---A copy of `value`, through any plain tables, with fn(tensor, path) for each float tensor.
local function map_floats(whole, name, fn)
  local tables = 0
  local function map(value, path, depth)
    if not check.is_plain_table(value) then
      return is_float(value) and fn(value, path) or value
    end
    tables = tables + 1
    if depth > MOST_DEPTH or tables > MOST_TABLES then
      check.fail(WHO, "%s must have at most %d tables, %d deep", name, MOST_TABLES, MOST_DEPTH)
    end
    local copy = {}
    for _, key in ipairs(check.sorted_keys(value)) do
      local step = type(key) == "string" and "." .. key or ("[%s]"):format(key)
      copy[key] = map(value[key], path .. step, depth + 1)
    end
    return copy
  end
  return map(whole, name, 1)
end

---The float tensors in `value`, in order.
local function floats_in(value)
  local list = {}
  map_floats(value, "a result", function(t)
    list[#list + 1] = t
  end)
  return list
end

-- ---- The function that is differentiated ----

---A dy of the form of y, and for each of its tensors the elements, each ±0.5 .. 1.5 in 64ths.
local function make_dy(y)
  local weights, count = {}, 0
  local dy = map_floats(y, "a result", function(result)
    local t, values = stored(result), {}
    for i = 1, t:numel() do
      count = count + 1
      local spread = math.floor(count * count * GOLDEN % 1 * 128) / 64
      values[i] = spread < 1 and -0.5 - spread or spread - 0.5
    end
    weights[#weights + 1] = values
    local flat = gk.tensor(values, { dtype = t:dtype(), device = t:device() })
    return in_kind_of(result, flat:reshape(t:shape()))
  end)
  if #weights == 0 then
    check.fail(
      WHO,
      "forward must return a float tensor or a list of them, got %s",
      check.describe(y)
    )
  end
  return dy, weights
end

---Each result's elements and rounding unit, with one element of `t` moved by `step`. `at` is where
---that element landed once rounded.
local function evaluate_moved(problem, t, index, step)
  local cell = t
  for _, position in ipairs(index) do
    cell = cell[position]
  end
  return restoring({ cell }, function()
    cell:fill_(cell:item() + step)
    local results = { at = cell:item() }
    for i, y in ipairs(floats_in((problem.forward()))) do
      results[i] = { unit = PRECISION[y:dtype()].unit, values = elements(stored(y)) }
    end
    return results
  end)
end

---The slope of sum(y * dy) along one element, and how far the rounding of y may have moved it.
local function slope(problem, t, index, step)
  local above = gk.scope(evaluate_moved, problem, t, index, step)
  local below = gk.scope(evaluate_moved, problem, t, index, -step)
  local rise, variance, coarsest = 0, 0, 0
  for i, weights in ipairs(problem.weights) do
    for j, weight in ipairs(weights) do
      local a, b = above[i].values[j], below[i].values[j]
      local rounding = (above[i].unit * weight) ^ 2 * (a * a + b * b)
      if a ~= b then
        rise, variance = rise + (a - b) * weight, variance + rounding
      elseif rounding < math.huge then
        coarsest = math.max(coarsest, rounding)
      end
    end
  end
  -- If no result moved, rounding may have hidden the change in any one of them.
  local run = above.at - below.at
  return rise / run, 2 * math.sqrt(variance > 0 and variance or coarsest) / run
end

-- ---- Comparing ----

---The index, from 1 on each axis, of the element at `position` in row-major order.
local function unravel(position, shape)
  local index, rest = {}, position - 1
  for axis = #shape, 1, -1 do
    index[axis], rest = rest % shape[axis] + 1, math.floor(rest / shape[axis])
  end
  return index
end

---Every position or, of a large tensor, one from each of MOST_PROBES runs, and the last.
local function positions(count)
  local list, run = {}, math.max(count / MOST_PROBES, 1)
  for i = 0, math.min(count, MOST_PROBES) - 1 do
    list[i + 1] = math.floor(i * run) + math.floor(i * GOLDEN % 1 * math.floor(run)) + 1
  end
  list[#list + 1] = count > MOST_PROBES and count or nil
  return list
end

local function root_mean_square(values)
  local sum = 0
  for _, value in ipairs(values) do
    sum = sum + (math.abs(value) < math.huge and value * value or 0)
  end
  return math.sqrt(sum / #values)
end

---Nil if finite differences bear out `claimed`; else the slope that they give. A smaller step is
---noisier, so it is believed only where it contradicts the larger ones.
local function refute(problem, t, index, at, claimed, typical)
  local precision = PRECISION[t:dtype()]
  local allowed = precision.tolerance * math.max(math.abs(claimed), typical)
  local best, best_noise = 0 / 0, 0
  for shrinks = 0, SHRINKS do
    local step = precision.step * math.max(math.abs(at), 1) / 4 ^ shrinks
    local measured, noise = slope(problem, t, index, step)
    if noise < math.huge and (best ~= best or math.abs(measured - best) > noise + best_noise) then
      best, best_noise = measured, noise
    end
    if math.abs(best - claimed) <= allowed + best_noise and allowed < math.huge then
      return nil
    end
  end
  return best
end

local function check_values(problem, input)
  local t, claimed = input.value, elements(input.grad)
  local values, typical = elements(t), root_mean_square(claimed)
  for _, position in ipairs(positions(#claimed)) do
    local index, at = unravel(position, t:shape()), values[position]
    local measured = math.abs(at) < math.huge
      and refute(problem, t, index, at, claimed[position], typical)
    if measured then
      local format =
        "the gradient of %s is wrong at %s: backward gives %.6g, finite differences %.6g"
      local place = check.shape_text(index)
        .. (gk.type(input.argument) == "sparse" and " of its blocks" or "")
      check.fail(WHO, format, input.name, place, claimed[position], measured)
    end
  end
end

local function form_text(t)
  local kind = gk.type(t) == "sparse" and "sparse " or ""
  return ("%s%s %s on %s"):format(kind, t:dtype(), check.shape_text(t:shape()), t:device())
end

---Named arguments come in alphabetical order, but an op may give their gradients in another. Where
---that shows in their forms, this moves the first gradient that fits to position `i`.
local function bring_forward(inputs, grads, i)
  local owner, wanted = inputs[i].name:match("^(.*)%.[^.]*$"), form_text(inputs[i].argument)
  for j = i, owner and #grads or 0 do
    if inputs[j].name:match("^(.*)%.[^.]*$") == owner and form_text(grads[j]) == wanted then
      return table.insert(grads, i, table.remove(grads, j))
    end
  end
end

---Pairs each float argument with its gradient. Nil results, as for numbers, are passed over.
local function match_gradients(inputs, returned)
  local grads = floats_in(returned)
  if #grads ~= #inputs then
    local names = {}
    for i, input in ipairs(inputs) do
      names[i] = input.name
    end
    local format = "backward must give %d gradient(s), for %s, but gave %d"
    check.fail(WHO, format, #inputs, table.concat(names, ", "), #grads)
  end
  for i, input in ipairs(inputs) do
    bring_forward(inputs, grads, i)
    local argument, grad = input.argument, grads[i]
    local wanted, got = form_text(argument), form_text(grad)
    if got ~= wanted then
      check.fail(WHO, "the gradient of %s must be %s, got %s", input.name, wanted, got)
    elseif gk.type(grad) == "sparse" and grad:layout() ~= argument:layout() then
      check.fail(WHO, "the gradient of %s must have that argument's layout", input.name)
    end
    input.grad = stored(grad)
  end
end

---Runs backward. What it adds to a layer's gradients joins `inputs`, and is then taken out again.
local function run_backward(op, ctx, dy, inputs)
  local parameters = protocol.is_layer(op) and op:parameters() or {}
  local buffers = {}
  for i, parameter in ipairs(parameters) do
    buffers[i] = parameter.grad
  end
  restoring(buffers, function()
    for _, buffer in ipairs(buffers) do
      buffer:fill_(0)
    end
    match_gradients(inputs, { protocol.backward(op, ctx, dy) })
    for _, p in ipairs(parameters) do
      table.insert(
        inputs,
        { name = "parameter " .. p.name, value = p.value, grad = p.grad:clone() }
      )
    end
  end)
end

---Raises an error that names the first wrong element, or returns true.
---@param op gk.Op|gk.Module a layer's parameters are checked too
---@param ... any the arguments of forward; they are not changed
---@return true
return function(op, ...)
  protocol.reader(WHO, "op", op)
  local arguments, inputs, holders = table.pack(...), {}, {}
  for i = 1, arguments.n do
    arguments[i] = map_floats(arguments[i], "argument " .. i, function(t, name)
      local value = stored(t):clone()
      local argument = in_kind_of(t, value)
      inputs[#inputs + 1] = { name = name, value = value, argument = argument }
      holders[argument] = value
      return argument
    end)
  end
  local problem, device = {}, inputs[1] and inputs[1].value:device()
  local rng_state = gk.rng_state(device)
  function problem.forward() -- a sparse tensor is immutable, so it is made anew from its holder
    gk.set_rng_state(rng_state, device) -- each run must draw the same numbers, as for dropout
    local current = {}
    for i = 1, arguments.n do
      current[i] = map_floats(arguments[i], "an argument", function(argument)
        return in_kind_of(argument, holders[argument])
      end)
    end
    return protocol.forward(op, table.unpack(current, 1, arguments.n))
  end
  local y, ctx = problem.forward()
  local dy
  dy, problem.weights = make_dy(y)
  run_backward(op, ctx, dy, inputs)
  if #inputs == 0 then
    check.fail(WHO, "no argument is a float tensor, so there is nothing to check")
  end
  for _, input in ipairs(inputs) do
    check_values(problem, input)
  end
  return true
end
