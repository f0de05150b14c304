-- Valid arguments for every function in misuse.functions. A sample is a function that takes a
-- scratch folder and makes new arguments. An op's samples are its small cases in tests/cases, which
-- also serve its methods and its backward pass. Those of all other functions are in this folder.
local cases = require("support.cases")
local common = require("misuse.samples.common")
local gk = require("gk")
local inputs = require("support.inputs")

local SAMPLES, identity = common.SAMPLES, common.identity
local backward_arguments = common.backward_arguments

for _, case in ipairs(cases.all) do
  if case.small then
    local name = "gk." .. case.name
    SAMPLES[name] = SAMPLES[name] or {}
    table.insert(SAMPLES[name], function()
      return cases.arguments(case, { dtype = case.dtypes[1] })
    end)
  end
end

for part in ("runtime tensors layouts dist files tokenizer nn models"):gmatch("%S+") do
  require("misuse.samples." .. part)
end

-- ---- Looking up ----

local function zeros_like(gradient)
  if gk.type(gradient) then
    return gk.zeros((gk.type(gradient) == "sparse" and gradient:blocks() or gradient):shape())
  end
  local buffers = {}
  for key, item in pairs(gradient) do
    buffers[key] = zeros_like(item)
  end
  return buffers
end

local function for_backward(op, sample, with_buffers)
  return function()
    local saved, dy = backward_arguments(op.forward, sample())
    local buffers = with_buffers and zeros_like({ op.backward(saved, dy) }) or {}
    return saved, dy, table.unpack(buffers, 1, with_buffers and 4 or 0)
  end
end

-- A method or an operator of these types takes the samples of the op with its name.
local OPS_OF = { tensor = "gk.", sparse = "gk.sparse." }

-- Applies `change` to a value or, if it is a plain table, to everything in it, with its key.
local function changed(value, change, own_key)
  if type(value) ~= "table" or getmetatable(value) then
    return change(value, own_key)
  end
  for key, item in pairs(value) do
    value[key] = changed(item, change, key)
  end
  return value
end

-- The samples of a function, or nil. `change`, if given, replaces each argument, or for a backward
-- pass each of forward's.
return function(name, change)
  local owner, key = name:match("^(.*)%.(.-)$")
  local op = OPS_OF[owner] and OPS_OF[owner] .. key:gsub("^__unm$", "neg"):gsub("^__", "")
  local is_backward = not SAMPLES[name] and key:find("^backward")
  local found = SAMPLES[name] or SAMPLES[op] or (is_backward or key == "forward") and SAMPLES[owner]
  local list = {}
  for i, plain in ipairs(found or {}) do
    local function sample(folder)
      local arguments = changed(table.pack(plain(folder)), change or identity)
      return table.unpack(arguments, 1, arguments.n)
    end
    local passes = is_backward and inputs.field(owner:match("^gk%.(.*)"))
    list[i] = passes and for_backward(passes, sample, key ~= "backward") or sample
  end
  return list[1] and list
end
