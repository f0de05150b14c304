-- Loads the cases in tests/cases, and runs one. A case is a valid call of an op. The cases feed
-- tests/spec/ops/cases_spec.lua, the misuse tests, the allocation test and the sanitizer's tour.
-- This file needs only gk, not busted.
--
-- Each file in tests/cases returns a function, which declares its cases with calls such as
--
--   case("softmax log_softmax", { randn({ 3, 4, 5 }), 2 }, { small = true })
--
-- that is, the names of one or more ops in gk, their arguments, and options. A tensor among the
-- arguments is a recipe from support.inputs. The options are:
--
--   dtypes     the case runs once in each of these; by default in f32, f16 and bf16
--   reference  a function of the arguments that gives the expected result by other means. It runs
--              on the CPU, in f32 or integers; support.references has some
--   small      the case is tiny, so the misuse tests mutate its arguments and the allocation test
--              fails its allocations, in its first dtype. Every op needs such a case
--   gradcheck  whether the spec checks the gradients by finite differences; by default, if small
--   large      the case exists to fill a GPU, so on the CPU the spec tags it slow
--   into       for each gradient, whether backward_into gets a buffer or skips it. By default
--              all get one, but the tour then leaves out backward_into for a large case
--   slack      for an op that rounds intermediate results: {element, l2} multiply the two bounds of
--              support.close. With cancels = true, an element's error is measured against the
--              largest element and not its own row, which may be a small difference of large terms
--   run        a function to call in place of an op, for kernels that no op launches. The name is
--              then only a title
--   family     the name that selects the case in the tour; by default the file's name
--   tour       false keeps the case out of the tour
local gk = require("gk")
local inputs = require("support.inputs")

local cases = {}

local OPTIONS = "dtypes reference small gradcheck large into slack run family tour"
local FOLDER = select(2, ...):gsub("support/cases%.lua$", "cases")

local function file_names()
  local names = {}
  local listing = assert(io.popen("ls '" .. FOLDER:gsub("'", [['\'']]) .. "'"))
  for line in listing:lines() do
    names[#names + 1] = line:match("^(.*)%.lua$")
  end
  assert(listing:close() and #names > 0, "there are no cases in " .. FOLDER)
  table.sort(names)
  return names
end

local function last_index(list)
  local last = 0
  for index in pairs(list) do
    last = math.max(last, index)
  end
  return last
end

local function new_case(file, name, arguments, options)
  local case = { file = file, name = name, family = file, dtypes = inputs.FLOATS }
  for key, value in pairs(options) do
    assert((" " .. OPTIONS .. " "):find(" " .. key .. " ", 1, true), "a case has no option " .. key)
    case[key] = value
  end
  if case.gradcheck == nil then
    case.gradcheck = case.small
  end
  case.op = case.run or assert(inputs.field(name), "there is no op " .. name)
  case.arguments = table.pack(table.unpack(arguments, 1, last_index(arguments)))
  case.title = ("%s(%s)"):format(name, inputs.describe(case.arguments):sub(2, -2))
  return case
end

-- Every case, with one op each, in the order of the files and of the calls in them.
cases.all = {}
for _, file in ipairs(file_names()) do
  dofile(("%s/%s.lua"):format(FOLDER, file))(function(names, arguments, options)
    for name in names:gmatch("%S+") do
      table.insert(cases.all, new_case(file, name, arguments, options or {}))
    end
  end)
end

-- ---- Running a case ----

-- New arguments for a case, unpacked. The setting is that of inputs.build.
function cases.arguments(case, setting)
  return table.unpack(inputs.build(case.arguments, setting), 1, case.arguments.n)
end

local function is_float(dtype)
  return dtype == "f32" or dtype == "f16" or dtype == "bf16"
end

function cases.has_backward(case, dtype)
  return type(case.op) == "table" and is_float(dtype)
end

-- Copies a result through any tables, with fn(t, value) for each tensor or sparse tensor in it. t
-- is the tensor itself, or the sparse tensor's blocks.
local function map(value, fn)
  local kind = gk.type(value)
  if kind == "tensor" or kind == "sparse" then
    return fn(kind == "sparse" and value:blocks() or value, value)
  elseif kind == "groups" then
    return map({ value.sizes, value.order, value.ids }, fn)
  end
  local copy = {}
  for i = 1, last_index(value) do
    copy[i] = value[i] and map(value[i], fn)
  end
  return copy
end

-- The tensors in a result, in order. A quantised one counts as its codes and its scales.
function cases.tensors(value)
  local list = {}
  map(value, function(t)
    for _, part in ipairs(t:is_quantized() and { t:parts() } or { t }) do
      list[#list + 1] = part
    end
  end)
  return list
end

-- Runs forward, and backward with a random dy. Returns {y, ctx, dy, gradients}.
function cases.both_passes(case, setting, ...)
  local y, ctx = case.op.forward(...)
  local dy = map(y, function(t, value)
    local noise = inputs.build(inputs.randn(t:shape()), setting):to(t:dtype())
    return gk.type(value) == "sparse" and gk.sparse.new(noise, value:layout()) or noise
  end)
  return { y = y, ctx = ctx, dy = dy, gradients = { case.op.backward(ctx, dy) } }
end

-- Runs backward_into after cases.both_passes, on f32 buffers that start as copies of the gradients,
-- and so should end as twice the gradients. Returns the buffers, with false for a skipped gradient.
function cases.accumulate(case, passes)
  local buffers = map(passes.gradients, function(t)
    return t:to("f32"):clone()
  end)
  for i, is_wanted in ipairs(case.into or {}) do
    buffers[i] = is_wanted and buffers[i]
  end
  case.op.backward_into(passes.ctx, passes.dy, table.unpack(buffers, 1, last_index(buffers)))
  return buffers
end

return cases
