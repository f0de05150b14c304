-- The checkpoint of finetune.lua: one safetensors file in the output folder, with all that an exact
-- resumption needs beside the source model and the data. docs/finetuning.md specifies it.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")
local fail = console.fail

local checkpoint = {}

---@class text.Run
---@field model gk.Model
---@field optimizer gk.Optimizer
---@field settings table<string, any> by flag: all that changes the result
---@field identity table<string, string> of the data, the held-out data and the source model
---@field step integer the steps taken, which also give the position in the data
---@field losses number[] of each of them

-- It does not end in .safetensors, since some loaders take all such files for the model.
checkpoint.NAME = "finetune.ckpt"

local VERSION = "1"
local SAMPLES = 16

local function first_elements(t)
  local flat = (t:is_quantized() and t:parts() or t):reshape({ -1 })
  return flat:narrow(1, 1, math.min(#flat, SAMPLES)):to("f32"):clone()
end

---Tells one model from another, by some elements of every weight.
---@param model gk.Module
---@return string
function checkpoint.fingerprint(model)
  local samples, hash = {}, 0
  for i, parameter in ipairs(model:parameters({ all = true })) do
    samples[i] = gk.scope(first_elements, parameter.value)
  end
  for _, value in ipairs(gk.cat(samples, 1):totable()) do
    hash = hash * 1000003 + string.unpack("i4", string.pack("f", value))
  end
  return ("%016x"):format(hash)
end

---Of the model, only what is trained.
---@param run text.Run
---@return table<string, gk.Tensor>
local function gather(run)
  local tensors = { rng = gk.rng_state(), losses = gk.tensor(run.losses, { device = "cpu" }) }
  for _, parameter in ipairs(run.model:parameters()) do
    tensors["model." .. parameter.name] = parameter.value
  end
  for name, tensor in pairs(run.optimizer:state()) do
    tensors["optimizer." .. name] = tensor
  end
  return tensors
end

---@param run text.Run
---@return table<string, string>
local function metadata_of(run)
  return {
    program = "finetune",
    version = VERSION,
    step = tostring(run.step),
    settings = gk.json.encode(run.settings),
    identity = gk.json.encode(run.identity),
  }
end

---Fails now, not after the training, if the disk has no room for a checkpoint and the model.
---@param path string
---@param run text.Run
function checkpoint.check(path, run)
  local tensors = gather(run)
  for _, parameter in ipairs(run.model:parameters({ all = true })) do
    tensors["result." .. parameter.name] = parameter.value
  end
  gk.save(path, tensors, { metadata = metadata_of(run), dry_run = true })
end

---The old file stays whole until the new one is.
---@param path string
---@param run text.Run
function checkpoint.save(path, run)
  gk.save(path, gather(run), { metadata = metadata_of(run) })
end

---All but the tensors.
---@param path string
---@return {step: integer, settings: table, identity: table}
function checkpoint.describe(path)
  local _, metadata = gk.inspect(path, { only = {} })
  if metadata.program ~= "finetune" then
    fail("%s is not a checkpoint of finetune.lua", path)
  elseif metadata.version ~= VERSION then
    local form = '%s is a checkpoint of version "%s", and this script knows only version %s'
    fail(form, path, metadata.version, VERSION)
  end
  local saved = { step = math.tointeger(tonumber(metadata.step or "")) }
  for _, key in ipairs({ "settings", "identity" }) do
    local ok, value = pcall(gk.json.decode, metadata[key])
    saved[key] = ok and type(value) == "table" and value or fail("%s has damaged %s", path, key)
  end
  return saved.step and saved.step > 0 and saved or fail("%s has no step", path)
end

local function part_of(path, prefix)
  local state = {}
  for name, tensor in pairs((gk.load(path, { only = prefix, device = "cpu" }))) do
    state[name:sub(#prefix + 1)] = tensor
  end
  return state
end

---@param path string
---@param run text.Run
function checkpoint.resume(path, run)
  local trained = part_of(path, "model.")
  for _, parameter in ipairs(run.model:parameters()) do
    if not trained[parameter.name] then
      fail("%s lacks the parameter %s", path, parameter.name)
    end
  end
  run.model:load_state(trained, { partial = true })
  run.optimizer:load_state(part_of(path, "optimizer."))
  local rest = gk.load(path, { only = { "rng", "losses" }, device = "cpu" })
  local step, shape = checkpoint.describe(path).step, rest.losses:shape()
  if #shape ~= 1 or shape[1] ~= step then
    fail("%s is at step %d, but its losses have shape [%s]", path, step, table.concat(shape, ", "))
  end
  gk.set_rng_state(rest.rng)
  run.step, run.losses = step, rest.losses:totable()
end

return checkpoint
