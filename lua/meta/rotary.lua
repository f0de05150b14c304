---@meta _
-- Rotary positions.

---@class gk
local gk = {}

---@class gk.RotaryOptions
---@field axis? integer along which the positions run; -2 by default
---@field base? number 10000 by default
---@field features? integer how many are rotated; all by default
---@field frequencies? gk.Tensor f64 or f32, [features / 2], in radians per position; in place of base
---@field scale? number multiplies the rotated features; 1 by default
---@field interleaved? boolean pairs are neighbours, not half the features apart
---@field inverse? boolean undoes the op
---@field offset? integer is added to every position
---@field positions? gk.Integers [S] or [B, S], in place of 0 .. S - 1

---Rotates pairs of features by angles that grow with the position.
---x is [..., S, D], and the first position is 0.
---```lua
---gk.rotary(gk.tensor({ { 1, 2 } })):totable() --> { { 1, 2 } }
---```
---@class gk.rotary: gk.BuiltinOp
---@overload fun(x: gk.Tensor, options?: gk.RotaryOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, options?: gk.RotaryOptions): gk.Tensor, gk.Ctx
gk.rotary = {}

---The frequencies and the scale for gk.rotary under a linear, Llama 3 or YaRN rule.
---`scaling` has the fields of a checkpoint's rope_parameters or rope_scaling.
---```lua
---gk.rotary_frequencies(2, { rope_type = "linear", factor = 4 }):totable() --> { 0.25 }
---```
---@param head_size integer
---@param scaling? gk.RotaryScaling
---@param options? {base: number?, features: integer?, device: string?}
---@return gk.Tensor frequencies f64, one for each rotated pair
---@return number scale
function gk.rotary_frequencies(head_size, scaling, options) end
