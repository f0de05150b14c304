---@meta _
-- Ops along the rows of sparse tensors, and gather and scatter.

---@class gk.sparse
local sparse = {}

---@class gk.SparseSoftmaxOptions
---@field scale? number

---@class gk.ScatterOptions
---@field reduce? "sum"|"none"

---Integer sparse tensors on one layout. Along an axis with none, an element's own position serves.
---@class gk.SparseIndices
---@field batch? gk.Sparse
---@field row? gk.Sparse
---@field col? gk.Sparse

---The softmax of each row's present elements.
---```lua
---local layout = gk.layout.causal({ rows = 4, block = 2 })
---local s = gk.sparse.from_dense(gk.ones({ 4, 4 }), layout)
---gk.sparse.softmax(s):to_dense()[1][2]:totable() --> { 0.5, 0.5, 0, 0 }
---```
---@class gk.sparse.softmax: gk.BuiltinOp
---@overload fun(s: gk.Sparse, options?: gk.SparseSoftmaxOptions): gk.Sparse
---@field forward fun(s: gk.Sparse, options?: gk.SparseSoftmaxOptions): gk.Sparse, gk.Ctx
sparse.softmax = {}

---@class gk.SparseRowReduction: gk.BuiltinOp
---@overload fun(s: gk.Sparse): gk.Tensor
---@field forward fun(s: gk.Sparse): gk.Tensor, gk.Ctx

---Each row's sum, as [batch, rows].
---```lua
---local layout = gk.layout.causal({ rows = 4, block = 2 })
---local s = gk.sparse.from_dense(gk.ones({ 4, 4 }), layout)
---gk.sparse.row_sum(s):totable() --> { { 1, 2, 3, 4 } }
---```
---@type gk.SparseRowReduction
sparse.row_sum = nil

---Each row's maximum, as [batch, rows]; -inf where nothing is present.
---@type gk.SparseRowReduction
sparse.row_max = nil

---The sum of all elements.
---@type gk.SparseRowReduction
sparse.sum = nil

---@class gk.SparseRowOp: gk.BuiltinOp
---@overload fun(s: gk.Sparse, v: gk.Tensor): gk.Sparse
---@field forward fun(s: gk.Sparse, v: gk.Tensor): gk.Sparse, gk.Ctx

---s[b][i][j] + v[b][i]
---@type gk.SparseRowOp
sparse.row_add = nil

---s[b][i][j] - v[b][i]
---@type gk.SparseRowOp
sparse.row_sub = nil

---s[b][i][j] * v[b][i]
---@type gk.SparseRowOp
sparse.row_mul = nil

---s[b][i][j] / v[b][i]
---@type gk.SparseRowOp
sparse.row_div = nil

---@class gk.SparseBroadcastOp: gk.BuiltinOp
---@overload fun(x: gk.Tensor, y: gk.Tensor, layout: gk.Layout): gk.Sparse
---@field forward fun(x: gk.Tensor, y: gk.Tensor, layout: gk.Layout): gk.Sparse, gk.Ctx

---x[b][i] + y[b][j] on the layout.
---@type gk.SparseBroadcastOp
sparse.broadcast_add = nil

---x[b][i] - y[b][j] on the layout.
---@type gk.SparseBroadcastOp
sparse.broadcast_sub = nil

---The elements of s that the indices point at, on the indices' layout.
---@class gk.sparse.gather: gk.BuiltinOp
---@overload fun(s: gk.Sparse, axis: integer, index: gk.Sparse): gk.Sparse
---@overload fun(s: gk.Sparse, indices: gk.SparseIndices): gk.Sparse
---@field forward fun(s: gk.Sparse, ...): gk.Sparse, gk.Ctx
sparse.gather = {}

---The elements of s, sent to where the indices point on `to`.
---@class gk.sparse.scatter: gk.BuiltinOp
---@overload fun(s: gk.Sparse, axis: integer, index: gk.Sparse, to: gk.Layout, options?: gk.ScatterOptions): gk.Sparse
---@overload fun(s: gk.Sparse, indices: gk.SparseIndices, to: gk.Layout, options?: gk.ScatterOptions): gk.Sparse
---@field forward fun(s: gk.Sparse, ...): gk.Sparse, gk.Ctx
sparse.scatter = {}
