---@meta _
-- Slices and the other views that have a backward pass; stacking, flipping, padding and triangles.

---@class gk
local gk = {}

---@class gk.Tensor
local Tensor = {}

---For each leading axis, a position, which drops the axis, or {first, last, step}.
---@alias gk.Ranges (integer|integer[])[]

---A view of ranges of several axes, which include both ends; the same as x[ranges].
---```lua
---gk.slice(gk.arange(12):reshape({ 3, 4 }), { { 2, 3 }, -1 }):totable() --> { 7, 11 }
---```
---@class gk.slice: gk.BuiltinOp
---@overload fun(x: gk.Tensor, ranges: gk.Ranges): gk.Tensor
---@field forward fun(x: gk.Tensor, ranges: gk.Ranges): gk.Tensor, gk.Ctx
gk.slice = {}

---gk.slice of this tensor.
---@param ranges gk.Ranges
---@return gk.Tensor
function Tensor:slice(ranges) end

---Views of consecutive parts of an axis, the first by default: of one size, or of listed sizes.
---```lua
---gk.split(gk.arange(5), 2)[3]:totable() --> { 4 }
---```
---@class gk.split: gk.BuiltinOp
---@overload fun(x: gk.Tensor, size: integer|integer[], axis?: integer): gk.Tensor[]
---@field forward fun(x: gk.Tensor, size: integer|integer[], axis?: integer): gk.Tensor[], gk.Ctx
gk.split = {}

---gk.split of this tensor.
---@param size integer|integer[]
---@param axis? integer
---@return gk.Tensor[]
function Tensor:split(size, axis) end

---A view without these axes where their size is 1; by default, without all such axes.
---@class gk.squeeze: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axes?: gk.Axes): gk.Tensor
---@field forward fun(x: gk.Tensor, axes?: gk.Axes): gk.Tensor, gk.Ctx
gk.squeeze = {}

---gk.squeeze of this tensor.
---@param axes? gk.Axes
---@return gk.Tensor
function Tensor:squeeze(axes) end

---A view with a new axis of size 1.
---```lua
---gk.unsqueeze(gk.ones({ 3 }), 1):shape() --> { 1, 3 }
---```
---@class gk.unsqueeze: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer): gk.Tensor, gk.Ctx
gk.unsqueeze = {}

---gk.unsqueeze of this tensor.
---@param axis integer
---@return gk.Tensor
function Tensor:unsqueeze(axis) end

---A view of a matrix with its axes swapped.
---@class gk.t: gk.BuiltinOp
---@overload fun(x: gk.Tensor): gk.Tensor
---@field forward fun(x: gk.Tensor): gk.Tensor, gk.Ctx
gk.t = {}

---gk.t of this tensor.
---@return gk.Tensor
function Tensor:t() end

---Parts of one shape, joined along a new axis; the first by default.
---```lua
---gk.stack({ gk.ones({ 3 }), gk.zeros({ 3 }) }):shape() --> { 2, 3 }
---```
---@class gk.stack: gk.BuiltinOp
---@overload fun(parts: gk.Tensor[], axis?: integer): gk.Tensor
---@field forward fun(parts: gk.Tensor[], axis?: integer): gk.Tensor, gk.Ctx
gk.stack = {}

---A copy with these axes reversed.
---@class gk.flip: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axes: gk.Axes): gk.Tensor
---@field forward fun(x: gk.Tensor, axes: gk.Axes): gk.Tensor, gk.Ctx
gk.flip = {}

---gk.flip of this tensor.
---@param axes gk.Axes
---@return gk.Tensor
function Tensor:flip(axes) end

---A copy with a constant around it.
---The widths are pairs, before and after, from the last axis backwards.
---```lua
---gk.pad(gk.ones({ 2 }), { 1, 2 }):totable() --> { 0, 1, 1, 0, 0 }
---```
---@class gk.pad: gk.BuiltinOp
---@overload fun(x: gk.Tensor, widths: integer[], options?: { value?: number|boolean }): gk.Tensor
---@field forward fun(x: gk.Tensor, widths: integer[], options?: { value?: number|boolean }): gk.Tensor, gk.Ctx
gk.pad = {}

---gk.pad of this tensor.
---@param widths integer[]
---@param options? { value?: number|boolean }
---@return gk.Tensor
function Tensor:pad(widths, options) end

---The elements on and below a diagonal, and 0 elsewhere.
---@class gk.tril: gk.BuiltinOp
---@overload fun(x: gk.Tensor, diagonal?: integer): gk.Tensor
---@field forward fun(x: gk.Tensor, diagonal?: integer): gk.Tensor, gk.Ctx
gk.tril = {}

---gk.tril of this tensor.
---@param diagonal? integer
---@return gk.Tensor
function Tensor:tril(diagonal) end

---The elements on and above a diagonal, and 0 elsewhere.
---@class gk.triu: gk.BuiltinOp
---@overload fun(x: gk.Tensor, diagonal?: integer): gk.Tensor
---@field forward fun(x: gk.Tensor, diagonal?: integer): gk.Tensor, gk.Ctx
gk.triu = {}

---gk.triu of this tensor.
---@param diagonal? integer
---@return gk.Tensor
function Tensor:triu(diagonal) end
