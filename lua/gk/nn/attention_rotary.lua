-- The rotary positions of an attention layer: its settings, and turning queries and keys by them.
local gk, internal = ...
local check = internal.load("check")
local scaling = internal.load("rotary/scaling")

local rotary = {}

---@class gk.RotarySettings
---@field base number?
---@field features integer?
---@field interleaved boolean?
---@field scaling gk.RotaryScaling? as for gk.rotary_frequencies

---@class gk.RotaryState
---@field base number?
---@field features integer?
---@field interleaved boolean?
---@field rule string? if it is not the default one
---@field scale number? that the rule gives

local OPTIONS = {
  base = { scaling.a_base },
  features = { check.count },
  interleaved = { check.boolean },
  scaling = { check.any },
}

---Sets `layer.rotary`. The default rule needs no table, since gk.rotary computes its frequencies
---from the base.
---@param layer gk.Attention
---@param size integer of what will be turned
---@param given true|gk.RotarySettings
---@param device string?
function rotary.add(layer, size, given, device)
  local own = check.options(layer.name, given ~= true and given or nil, OPTIONS)
  local scaled = scaling.apply(layer.name, size, own.scaling, own)
  layer.rotary = { base = scaled.base, features = scaled.features, interleaved = own.interleaved }
  if scaled.rule ~= "default" then
    layer.rotary.rule, layer.rotary.scale = scaled.rule, scaled.scale
    local frequencies = gk.tensor(scaled.frequencies, { dtype = "f64", device = device })
    layer:add_buffer("frequencies", frequencies, { persistent = false })
  end
end

---The table is a buffer that no state holds, so adopting a state's tensors leaves it behind.
local function frequencies_for(layer, x)
  local frequencies = layer.frequencies
  if frequencies and frequencies:device() ~= x:device() then
    frequencies = gk.keep(frequencies:to(x:device()))
    layer.frequencies = frequencies
  end
  return frequencies
end

---The options of gk.rotary that are the same in every call.
---@param layer gk.Attention
---@param x gk.Tensor on the device that they are for
---@return table
function rotary.settings(layer, x)
  local own = layer.rotary --[[@as gk.RotaryState]]
  local frequencies = frequencies_for(layer, x)
  return {
    base = not frequencies and own.base or nil,
    frequencies = frequencies,
    scale = own.scale,
    features = own.features,
    interleaved = own.interleaved,
  }
end

---The transpose is the inverse rotation at the same scale, and gk.rotary's inverse divides by it.
local function options_for(layer, x, call, is_transposed)
  local options = rotary.settings(layer, x)
  options.offset, options.positions, options.inverse = call.offset, call.positions, is_transposed
  options.scale = options.scale and (is_transposed and 1 / options.scale or options.scale)
  return options
end

---Writes the rotation of x, or its transpose, to `target`, which may be x.
---@param layer gk.Attention
---@param target gk.Tensor
---@param x gk.Tensor
---@param call gk.AttentionCall
---@param is_transposed boolean
function rotary.rotate(layer, target, x, call, is_transposed)
  internal.rotary_into(target, x, options_for(layer, x, call, is_transposed))
end

---The rotation of norm(x) in one pass, where all features turn.
---@param layer gk.Attention
---@param norm gk.RMSNorm
---@param x gk.Tensor
---@param call gk.AttentionCall
---@return gk.Tensor
function rotary.after_norm(layer, norm, x, call)
  return internal.normed_rotary(x, norm.weight, norm.eps, options_for(layer, x, call, false))
end

return rotary
