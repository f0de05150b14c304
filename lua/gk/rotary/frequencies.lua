-- gk.rotary_frequencies: a scaling rule as the options `frequencies` and `scale` of gk.rotary.
local gk, internal = ...
local check = internal.load("check")
local scaling = internal.load("rotary/scaling")

local WHO = "rotary_frequencies"
local MOST_HEAD_SIZE = 1 << 16 -- the table is made in Lua

local OPTIONS = {
  base = { scaling.a_base },
  features = { check.count },
  device = { check.string },
}

---@param head_size integer
---@param fields? gk.RotaryScaling
---@param options? {base: number?, features: integer?, device: string?}
---@return gk.Tensor frequencies f64
---@return number scale
return function(head_size, fields, options, ...)
  check.arity(WHO, options, ...)
  head_size = check.count(WHO, "head_size", head_size)
  if head_size > MOST_HEAD_SIZE then
    check.fail(WHO, "head_size must be at most %d, got %d", MOST_HEAD_SIZE, head_size)
  end
  local chosen = check.options(WHO, options, OPTIONS)
  local scaled = scaling.apply(WHO, head_size, fields, chosen)
  return gk.tensor(scaled.frequencies, { dtype = "f64", device = chosen.device }), scaled.scale
end
