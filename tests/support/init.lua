-- What the specs share: devices, dtypes, tolerances and assertions.
local assert = require("luassert")
local busted = require("busted")
local compare = require("support.compare")
local gk = require("gk")

local support = {}

support.FLOAT_TYPES = { "f32", "f16", "bf16" }
support.TOLERANCE = compare.TOLERANCE
support.close, support.numbers = compare.close, compare.numbers

local function describe_on(device, title, body)
  busted.describe(("%s #%s"):format(title, device), function()
    busted.before_each(function()
      gk.set_device(device)
    end)
    busted.after_each(function()
      gk.sync() -- reports a damaged guard in the test that damaged it
    end)
    body(device)
  end)
end

-- Declares tests that need a GPU. Without one they are reported as skipped or, with
-- GK_REQUIRE_GPU=1, as failed.
function support.on_gpu(title, body)
  local info = gk.info()
  if info.gpus > 0 then
    describe_on("cuda", title, body)
  elseif os.getenv("GK_REQUIRE_GPU") == "1" then
    busted.it(title .. " #cuda", function()
      busted.fail("GK_REQUIRE_GPU=1, but there is no GPU: " .. info.why_no_gpu)
    end)
  else
    busted.pending(("%s #cuda (%s)"):format(title, info.why_no_gpu))
  end
end

-- Declares the same tests once per device, which is the default device while they run.
function support.on_each_device(title, body)
  describe_on("cpu", title, body)
  support.on_gpu(title, body)
end

-- Asserts that `fn`, or the sync after it, raises an error that contains each of the given texts.
function support.fails(fn, ...)
  local ok, message = pcall(function()
    fn()
    gk.sync()
  end)
  assert.is_false(ok, "no error was raised")
  for _, text in ipairs({ ... }) do
    assert.matches(text, tostring(message), 1, true)
  end
end

-- Asserts that fn(...) raises an error that contains `text`.
function support.refuses(text, fn, ...)
  local arguments = table.pack(...)
  support.fails(function()
    fn(table.unpack(arguments, 1, arguments.n))
  end, text)
end

-- Calls `work`, and raises an error after so many instructions, from a hook as Ctrl-C does. Returns
-- whether that, or another error, has cut it short.
function support.is_interrupted(instructions, work)
  return not pcall(function()
    debug.sethook(function()
      debug.sethook()
      error("interrupted")
    end, "", instructions)
    work()
    debug.sethook()
  end)
end

-- The live bytes of the default device, once the garbage is gone.
function support.live_bytes()
  gk.trim_memory()
  return gk.memory().live
end

-- A tensor of numbers in -1 .. 1 from Lua's generator, exact in every float type.
function support.noise(shape, dtype)
  local count, values = 1, {}
  for _, size in ipairs(shape) do
    count = count * size
  end
  for i = 1, count do
    values[i] = math.random(-128, 128) / 128
  end
  return gk.tensor(values, { dtype = dtype }):reshape(shape)
end

-- One of the arguments, by Lua's generator.
function support.pick(...)
  return (select(math.random(select("#", ...)), ...))
end

-- Adds noise to a layer's parameters, so that none keeps a first value such as 0 or 1.
function support.disturbed(layer)
  for _, parameter in ipairs(layer:parameters()) do
    parameter.value:add_(support.noise(parameter.value:shape(), parameter.value:dtype()) / 4)
  end
  return layer
end

function support.parameter_names(layer, options)
  local names = {}
  for i, parameter in ipairs(layer:parameters(options)) do
    names[i] = parameter.name
  end
  return names
end

---@param count integer
---@param fn fun(i: integer): any
---@return any[] values fn(1) to fn(count)
function support.array(count, fn)
  local values = {}
  for i = 1, count do
    values[i] = fn(i)
  end
  return values
end

---@param fields table
---@param more? table
---@return table both a new table, in which `more` wins
function support.merged(fields, more)
  local both = {}
  for _, part in ipairs({ fields, more }) do
    for key, value in pairs(part) do
      both[key] = value
    end
  end
  return both
end

return support
