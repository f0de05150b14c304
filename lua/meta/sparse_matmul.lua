---@meta _
-- Block-sparse products.

---@class gk.sparse
local sparse = {}

---@class gk.SparseMatmulOptions
---@field layout? gk.Layout the elements of the product to compute
---@field trans_a? boolean
---@field trans_b? boolean

---The result is sparse if a layout is given or both operands are sparse, else dense.
---@class gk.sparse.matmul: gk.BuiltinOp
---@overload fun(a: gk.Tensor|gk.Sparse, b: gk.Tensor|gk.Sparse, options?: gk.SparseMatmulOptions): any
---@field forward fun(a: gk.Tensor|gk.Sparse, b: gk.Tensor|gk.Sparse, options?: gk.SparseMatmulOptions): any, gk.Ctx
sparse.matmul = {}
