-- Makes the calls that record.py has recorded, on the default device, and compares results and
-- gradients with PyTorch's. Each call runs twice: on contiguous tensors, and on strided views.
local gk = require("gk")

-- Rounding to the dtype, and a few roundings in f32 before that.
local TOLERANCE = { f32 = 4e-6, f16 = 2 ^ -10, bf16 = 2 ^ -7 }

local function contiguous(dtype, shape, values)
  return gk.tensor(values, { dtype = dtype }):reshape(shape)
end

-- The axes lie in reverse order, with gaps, and start on an odd element.
local function strided(dtype, shape, values)
  local sizes, order = { [#shape + 1] = 2 }, {}
  for axis = 1, #shape do
    order[axis] = #shape + 1 - axis
    sizes[order[axis]] = shape[axis]
  end
  table.insert(order, 1, #shape + 1)
  local view = gk.ones(sizes, { dtype = dtype }):permute(order)[2]
  return view:copy_(contiguous(dtype, shape, values))
end

local function tensors_in(value, list)
  for i = 1, gk.type(value) and 0 or 8 + #value do
    if value[i] then
      tensors_in(value[i], list)
    end
  end
  list[#list + 1] = gk.type(value) and value
  return list
end

local function flat(t)
  return t:reshape({ t:numel() }):totable()
end

local function compare(what, got, want, dtype)
  local shape, wanted_shape = table.concat(got:shape(), " "), table.concat(want:shape(), " ")
  assert(shape == wanted_shape, ("%s has shape [%s], not [%s]"):format(what, shape, wanted_shape))
  dtype = want:dtype() == "f64" and dtype or want:dtype()
  assert(got:dtype() == dtype, ("%s is %s, not %s"):format(what, got:dtype(), dtype))
  local values, wanted, largest = flat(got), flat(want), 0
  local rounded = flat(want:to(dtype))
  for _, value in ipairs(TOLERANCE[dtype] and wanted or {}) do
    largest = math.abs(value) < math.huge and math.max(largest, math.abs(value)) or largest
  end
  for i, value in ipairs(values) do
    local agrees = value == rounded[i] or value ~= value and wanted[i] ~= wanted[i]
    if not agrees and TOLERANCE[dtype] and math.abs(wanted[i]) < math.huge then
      local bound = TOLERANCE[dtype] * math.abs(wanted[i]) + TOLERANCE.f32 * math.max(largest, 1)
      agrees = math.abs(value - wanted[i]) <= bound
    end
    assert(agrees, ("%s[%d] is %s, not %s"):format(what, i, value, wanted[i]))
  end
end

local function compare_all(what, got, want, dtype)
  got = tensors_in(got, {})
  assert(#got == #want, ("%d tensors in the %s, not %d"):format(#got, what, #want))
  for i, t in ipairs(got) do
    compare(("%s %d"):format(what, i), t, want[i], dtype)
  end
end

local function replay(call)
  local first = type(call.arguments[1]) ~= "number" and tensors_in(call.arguments[1], {})[1]
  local dtype = first and first:dtype()
  local op = gk[call.name] or first[call.name]
  local is_loss = call.name:find("loss") or call.name:find("entropy")
  local results = { op(table.unpack(call.arguments, 1, call.count)) }
  compare_all("result", results, call.results, is_loss and "f32" or dtype)
  if call.gradients then
    local y, ctx = op.forward(table.unpack(call.arguments, 1, call.count))
    local dy = gk.type(y) and call.dy[1] or call.dy
    compare_all("gradient", { op.backward(ctx, dy) }, call.gradients, dtype)
  end
end

local calls, failures = 0, 0
assert(loadfile(arg[1]))(function(make_call)
  for layout, tensor in pairs({ contiguous = contiguous, strided = strided }) do
    gk.scope(function()
      local call = make_call(tensor)
      local ok, message = pcall(replay, call)
      calls, failures = calls + 1, failures + (ok and 0 or 1)
      if not ok then
        local line = debug.getinfo(make_call, "S").linedefined
        print(("line %d, %s, %s: %s"):format(line, call.name, layout, message))
      end
    end)
  end
end)
print(("%d of %d calls agree with PyTorch on %s"):format(calls - failures, calls, gk.device()))
os.exit(calls > 0 and failures == 0)
