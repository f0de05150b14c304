---@meta _
-- Fused attention.

---@class gk
local gk = {}

---@class gk.AttentionOptions
---@field scale? number of the scores; 1 / sqrt(D) by default
---@field softcap? number c turns a scaled score s into c tanh(s / c)
---@field bias? gk.Sparse on the layout, added after the scale and the cap
---@field relative_bias? gk.Tensor [H, n] or [1, n]: a bias for each distance from query to key
---@field relative_first? integer the distance of its first column; -((n - 1) // 2) by default
---@field sinks? gk.Tensor [H]: one more score for each head, which has no value
---@field per? "head"|"batch"|"kv_head" what the layout's entries stand for

---softmax(scale q k^T + bias) v over the layout's present elements, with no scores stored.
---q is [B, H, Sq, D], k is [B, Hkv, Sk, D] and v [B, Hkv, Sk, Dv]. The layout is Sq by Sk, or nil
---for every key. `ctx.lse` is each query's log-sum-exp. Backward takes dy or {dy, dlse}, and gives
---dq, dk, dv, dbias; then dsinks and drelative_bias, as far as the last that is given.
---```lua
---local q, kv = gk.randn({ 1, 4, 32, 8 }), gk.randn({ 1, 2, 32, 8 })
---local layout = gk.layout.causal({ rows = 32, block = 16 })
---gk.attention(q, kv, kv, layout):shape() --> { 1, 4, 32, 8 }
---```
---@class gk.attention: gk.BuiltinOp
---@overload fun(q: gk.Tensor, k: gk.Tensor, v: gk.Tensor, layout?: gk.Layout, options?: gk.AttentionOptions): gk.Tensor
---@field forward fun(q: gk.Tensor, k: gk.Tensor, v: gk.Tensor, layout?: gk.Layout, options?: gk.AttentionOptions): gk.Tensor, gk.Ctx
gk.attention = {}

---@class gk.SelectedAttentionOptions
---@field block? integer a power of two from 16 to 128; 64 by default
---@field causal? boolean query i sees no key past i + Sk - Sq; true by default
---@field scale? number of the scores; 1 / sqrt(D) by default

---Attention in which each token sees its own blocks of keys.
---q, k, v and `ctx.lse` are as for gk.attention. `indices` is [B, Hkv, Sq, n]: block numbers from
---0, or -1 for none. Backward takes dy or {dy, dlse}, and gives dq, dk, dv.
---```lua
---local q, kv = gk.randn({ 1, 4, 32, 8 }), gk.randn({ 1, 1, 32, 8 })
---local indices = gk.zeros({ 1, 1, 32, 1 }, { dtype = "i32" })
---gk.selected_attention(q, kv, kv, indices, { block = 16 }):shape() --> { 1, 4, 32, 8 }
---```
---@class gk.selected_attention: gk.BuiltinOp
---@overload fun(q: gk.Tensor, k: gk.Tensor, v: gk.Tensor, indices: gk.Tensor, options?: gk.SelectedAttentionOptions): gk.Tensor
---@field forward fun(q: gk.Tensor, k: gk.Tensor, v: gk.Tensor, indices: gk.Tensor, options?: gk.SelectedAttentionOptions): gk.Tensor, gk.Ctx
gk.selected_attention = {}

---@class gk.Rotation
---@field base? number 10000 by default
---@field features? integer how many are rotated; all by default
---@field frequencies? gk.Tensor f64 or f32, [features / 2], in place of base
---@field scale? number multiplies the rotated features; 1 by default
---@field interleaved? boolean pairs are neighbours, not half the features apart

---@class gk.PagedAttentionOptions
---@field k? gk.Tensor [B, Hkv, Sq, D]: the keys of q's positions, which are written to the pool first
---@field v? gk.Tensor [B, Hkv, Sq, Dv]: their values
---@field q_norm? gk.Tensor [D]: the weight of an RMSNorm over each head of q
---@field k_norm? gk.Tensor the same for k
---@field eps? number of those norms; 1e-5 by default
---@field rotary? boolean|gk.Rotation rotates q and k by their positions, after the norms
---@field scale? number of the scores; 1 / sqrt(D) by default
---@field softcap? number c turns a scaled score s into c tanh(s / c)
---@field sinks? gk.Tensor [H]: one more score for each head, which has no value
---@field window? integer how many keys a query sees, with its own
---@field layout? gk.Layout of the whole sequence, with a row for each position
---@field per? "head"|"kv_head" what the layout's entries stand for
---@field blocks? gk.Tensor [B, Hkv, Sq, n]: the blocks of keys that a query sees, or -1 for none
---@field block? integer their size, a power of two from 16 to 128; 64 by default

---Causal attention of each sequence's last positions on a paged KV cache.
---The lengths and the page table are read on the device, so one graph serves every step.
---```lua
---local q, pool = gk.randn({ 1, 4, 1, 8 }), gk.randn({ 3, 2, 16, 8 })
---gk.paged_attention(q, pool, pool, { { 2, 0 } }, { 20 }):shape() --> { 1, 4, 1, 8 }
---```
---@param q gk.Tensor [B, H, Sq, D]
---@param keys gk.Tensor [P, Hkv, page, D]
---@param values gk.Tensor [P, Hkv, page, Dv]
---@param pages gk.Integers [B, n]: each sequence's pages, from 0
---@param lengths gk.Integers [B]: its positions, with those of q
---@param options? gk.PagedAttentionOptions
---@return gk.Tensor y [B, H, Sq, Dv]
function gk.paged_attention(q, keys, values, pages, lengths, options) end

---Attention over all keys, from the results and the LSEs of disjoint sets of them.
---Each of ys is [..., Dv] and each of lses [...]. `ctx.lse` is the merged one. Backward takes dy
---or {dy, dlse}, and gives two lists.
---```lua
---local ys = { gk.tensor({ { 1 } }), gk.tensor({ { 3 } }) }
---gk.merge_attention(ys, { gk.zeros({ 1 }), gk.zeros({ 1 }) }):totable() --> { { 2 } }
---```
---@class gk.merge_attention: gk.BuiltinOp
---@overload fun(ys: gk.Tensor[], lses: gk.Tensor[]): gk.Tensor
---@field forward fun(ys: gk.Tensor[], lses: gk.Tensor[]): gk.Tensor, gk.Ctx
gk.merge_attention = {}
