-- gk.models: whole language models, from the folders that Hugging Face's transformers saves.
--
-- config.lua reads config.json, and a file in architectures/ says what its fields mean. From those,
-- build.lua makes a decoder.lua of block.lua's, and mapping.lua pairs its tensors with a
-- checkpoint's, for load.lua and save.lua. metadata.lua writes a folder's other files.
-- quantization.lua says which weights are quantised, and codes.lua joins and cuts those.
local gk, internal = ...
local check = internal.load("check")
local configs = internal.load("models/config")
local quantizing = internal.load("nn/quantizing")

---Whole language models, from Hugging Face folders.
---@class gk.models
local models = {}

---@class gk.ModelOptions
---@field dtype string? by default that of the stored weights, or for `new` the configuration's
---@field device string?
---@field parallel ("data"|"experts")? what the ranks divide among them, as for gk.nn.MoE
---@field quantize (gk.Format|false)? quantises the weights as they come; false widens them all
---@field targets gk.Targets? which weights, as for `quantize` of a layer
---@field fp8 boolean? lets the products with FP8 weights round their activations to FP8 too

---@class gk.ModelLoadOptions: gk.ModelOptions
---@field progress boolean? false shows no bar, even on a terminal

local a_format = check.reader("fp8, mxfp4 or false", function(value)
  return value == false or value == "fp8" or value == "mxfp4"
end)

local function read_options(who, options, known)
  known.dtype, known.device = { check.float_type }, { check.string, gk.device() }
  known.parallel = { check.choice(table.unpack(internal.parallel_kinds)) }
  known.quantize, known.targets, known.fp8 = { a_format }, { quantizing.targets }, { check.boolean }
  local chosen = check.options(who, options, known)
  if chosen.targets and not chosen.quantize then
    check.fail(who, "targets picks the weights to quantise, so it needs quantize")
  end
  return chosen
end

---Reads a model from a folder with config.json and safetensors, tensor by tensor.
---@param folder string
---@param options? gk.ModelLoadOptions
---@return gk.Model
function models.load(folder, options, ...)
  local who = "models.load"
  check.arity(who, options, ...)
  check.string(who, "folder", folder)
  local chosen = read_options(who, options, { progress = { check.boolean, true } })
  return gk.scope(internal.load("models/load").model, configs.load(who, folder), chosen)
end

local a_source = check.reader("a folder or a table", function(value)
  return type(value) == "string" or type(value) == "table"
end)

---Makes a model with random weights, from a folder's config.json or a table of its fields.
---@param config string|table
---@param options? gk.ModelOptions
---@return gk.Model
function models.new(config, options, ...)
  local who = "models.new"
  check.arity(who, options, ...)
  local read = type(a_source(who, "config", config)) == "string" and configs.load or configs.copy
  local chosen = read_options(who, options, {})
  return gk.scope(internal.load("models/random"), read(who, config), chosen)
end

return models
