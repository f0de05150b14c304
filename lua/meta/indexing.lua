---@meta _
-- Joining tensors, picking and placing by index, and sorting.

---@class gk
local gk = {}

---@class gk.Tensor
local Tensor = {}

---The parts, joined along an axis.
---```lua
---gk.cat({ gk.ones({ 2, 3 }), gk.zeros({ 2, 1 }) }, 2):shape() --> { 2, 4 }
---```
---@class gk.cat: gk.BuiltinOp
---@overload fun(parts: gk.Tensor[], axis: integer): gk.Tensor
---@field forward fun(parts: gk.Tensor[], axis: integer): gk.Tensor, gk.Ctx
gk.cat = {}

---The rows of a [V, D] weight, for ids from 0.
---ids of shape [...] give [..., D].
---```lua
---local x = gk.tensor({ { 1, 2 }, { 3, 4 } })
---gk.embedding(x, { 1, 1, 0 }):totable() --> { { 3, 4 }, { 3, 4 }, { 1, 2 } }
---```
---@class gk.embedding: gk.BuiltinOp
---@overload fun(weight: gk.Tensor, ids: gk.Integers): gk.Tensor
---@field forward fun(weight: gk.Tensor, ids: gk.Integers): gk.Tensor, gk.Ctx
gk.embedding = {}

---One element along an axis for each of the index's.
---```lua
---local x = gk.tensor({ { 1, 2 }, { 3, 4 } })
---gk.gather(x, 2, { { 1 }, { 0 } }):totable() --> { { 2 }, { 3 } }
---```
---@class gk.gather: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer, index: gk.Integers): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer, index: gk.Integers): gk.Tensor, gk.Ctx
gk.gather = {}

---gk.gather of this tensor.
---@param axis integer
---@param index gk.Integers
---@return gk.Tensor
function Tensor:gather(axis, index) end

---Whole slices along an axis.
---```lua
---local x = gk.tensor({ { 1, 2 }, { 3, 4 } })
---gk.index_select(x, 2, { 1 }):totable() --> { { 2 }, { 4 } }
---```
---@class gk.index_select: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer, index: gk.Integers): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer, index: gk.Integers): gk.Tensor, gk.Ctx
gk.index_select = {}

---gk.index_select of this tensor.
---@param axis integer
---@param index gk.Integers
---@return gk.Tensor
function Tensor:index_select(axis, index) end

---The k largest values along an axis (the last by default), and their positions from 0.
---```lua
---local values, positions = gk.topk(gk.tensor({ 5, 9, 7 }), 2)
---positions:totable() --> { 1, 2 }
---```
---@class gk.topk: gk.BuiltinOp
---@overload fun(x: gk.Tensor, k: integer, axis?: integer): gk.Tensor, gk.Tensor
---@field forward fun(x: gk.Tensor, k: integer, axis?: integer): gk.Tensor, gk.Ctx
gk.topk = {}

---gk.topk of this tensor.
---@param k integer
---@param axis? integer
---@return gk.Tensor
---@return gk.Tensor
function Tensor:topk(k, axis) end

---A stable sort along an axis (the last by default), and the positions from 0.
---```lua
---local values, positions = gk.sort(gk.tensor({ 9, 5, 7 }))
---positions:totable() --> { 1, 2, 0 }
---```
---@class gk.sort: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis?: integer, options?: { descending?: boolean }): gk.Tensor, gk.Tensor
---@field forward fun(x: gk.Tensor, axis?: integer, options?: { descending?: boolean }): gk.Tensor, gk.Ctx
gk.sort = {}

---gk.sort of this tensor.
---@param axis? integer
---@param options? { descending?: boolean }
---@return gk.Tensor
---@return gk.Tensor
function Tensor:sort(axis, options) end

---A copy of x with the source written where the index points along an axis.
---```lua
---gk.scatter(gk.zeros({ 3 }), 1, { 2 }, 7):totable() --> { 0, 0, 7 }
---```
---@class gk.scatter: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer, index: gk.Integers, source: gk.Operand): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer, index: gk.Integers, source: gk.Operand): gk.Tensor, gk.Ctx
gk.scatter = {}

---gk.scatter of this tensor.
---@param axis integer
---@param index gk.Integers
---@param source gk.Operand
---@return gk.Tensor
function Tensor:scatter(axis, index, source) end

---A copy of x with the source added where the index points along an axis.
---```lua
---gk.scatter_add(gk.zeros({ 3 }), 1, { 2, 0, 2 }, 1):totable() --> { 1, 0, 2 }
---```
---@class gk.scatter_add: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer, index: gk.Integers, source: gk.Operand): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer, index: gk.Integers, source: gk.Operand): gk.Tensor, gk.Ctx
gk.scatter_add = {}

---gk.scatter_add of this tensor.
---@param axis integer
---@param index gk.Integers
---@param source gk.Operand
---@return gk.Tensor
function Tensor:scatter_add(axis, index, source) end

---A copy of x with the source's slices added to those that the index names.
---@class gk.index_add: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer, index: gk.Integers, source: gk.Tensor): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer, index: gk.Integers, source: gk.Tensor): gk.Tensor, gk.Ctx
gk.index_add = {}

---gk.index_add of this tensor.
---@param axis integer
---@param index gk.Integers
---@param source gk.Tensor
---@return gk.Tensor
function Tensor:index_add(axis, index, source) end

---Overwrites the slices that the index names with the source's.
---@param axis integer
---@param index gk.Integers
---@param source gk.Tensor
---@return gk.Tensor self
function Tensor:index_copy_(axis, index, source) end

---[..., classes], with 1 at each id from 0; i64 unless told.
---```lua
---gk.one_hot({ 1, 0 }, 3):totable() --> { { 0, 1, 0 }, { 1, 0, 0 } }
---```
---@param ids gk.Integers
---@param classes? integer
---@param options? { dtype?: gk.Dtype }
---@return gk.Tensor
function gk.one_hot(ids, classes, options) end

---gk.one_hot of this tensor.
---@param classes? integer
---@param options? { dtype?: gk.Dtype }
---@return gk.Tensor
function Tensor:one_hot(classes, options) end

---The positions, from 0, of the elements that are not 0: one row for each.
---```lua
---gk.nonzero(gk.eye(2)):totable() --> { { 0, 0 }, { 1, 1 } }
---```
---@param x gk.Tensor
---@return gk.Tensor
function gk.nonzero(x) end

---gk.nonzero of this tensor.
---@return gk.Tensor
function Tensor:nonzero() end
