---@meta _
-- Fused attention.

---@class gk
local gk = {}

---@class gk.AttentionOptions
---@field scale? number of the scores; 1 / sqrt(D) by default
---@field bias? gk.Sparse on the layout, added after scaling
---@field per? "head"|"batch" what the layout's entries stand for, if it has neither 1 nor B H

---softmax(scale q k^T + bias) v over the layout's present elements, with no scores stored.
---q is [B, H, Sq, D], k and v are [B, Hkv, Sk, D], and the layout is Sq by Sk.
---Backward gives dq, dk, dv and dbias.
---```lua
---local q, kv = gk.randn({ 1, 4, 32, 8 }), gk.randn({ 1, 2, 32, 8 })
---local layout = gk.layout.causal({ rows = 32, block = 16 })
---gk.attention(q, kv, kv, layout):shape() --> { 1, 4, 32, 8 }
---```
---@class gk.attention: gk.BuiltinOp
---@overload fun(q: gk.Tensor, k: gk.Tensor, v: gk.Tensor, layout: gk.Layout, options?: gk.AttentionOptions): gk.Tensor
---@field forward fun(q: gk.Tensor, k: gk.Tensor, v: gk.Tensor, layout: gk.Layout, options?: gk.AttentionOptions): gk.Tensor, gk.Ctx
gk.attention = {}
