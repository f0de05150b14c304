---@meta _
-- GroupNorm.

---@class gk
local gk = {}

---@class gk.GroupNormOptions
---@field eps? number 1e-5 by default
---@field act? string "silu" or "swish" in any letter case, or ""
---@field format? "nhwc"|"nchw" whether the channels are the last axis (the default) or the second
---@field algo? "auto"|"one_pass"|"two_pass" how often a GPU reads x

---GroupNorm: normalises each of n_groups runs of channels, over all pixels of a sample.
---x and the result are [N, ..., C] or [N, C, ...]; weight and bias are [C].
---Backward gives dx, dweight and dbias.
---```lua
---gk.group_norm(gk.tensor({ { 1, 3, 9, 5 } }), 2, nil, nil, { eps = 0 }):totable() --> { { -1, 1, 1, -1 } }
---```
---@class gk.group_norm: gk.BuiltinOp
---@overload fun(x: gk.Tensor, n_groups: integer, weight?: gk.Tensor, bias?: gk.Tensor, options?: gk.GroupNormOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, n_groups: integer, weight?: gk.Tensor, bias?: gk.Tensor, options?: gk.GroupNormOptions): gk.Tensor, gk.Ctx
gk.group_norm = {}
