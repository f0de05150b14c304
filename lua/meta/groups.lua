---@meta _
-- Groups, and the steps of an expert layer.

---@class gk
local gk = {}

---@class gk.Groups
---@field sizes gk.Tensor rows per group
---@field order gk.Tensor each grouped row's source row
---@field ids gk.Tensor each grouped row's id
---@field free fun(self: gk.Groups) lets go of its tensors now

---@alias gk.Gate "softmax"|"softmax_all"|"sigmoid"|"sigmoid_all"

---@class gk.RouteOptions
---@field top_k integer
---@field gate? gk.Gate
---@field choice_bias? gk.Tensor [E]; added to the scores, for choosing only
---@field expert_groups? integer the experts form this many equal runs
---@field top_groups? integer a token chooses within this many of those
---@field scale? number multiplies the weights

---@class gk.SwigluOptions
---@field alpha? number the gate g becomes g sigmoid(alpha g)
---@field limit? number first clamps the gate from above, and the value on both sides
---@field shift? number is added to the clamped value

---Sorts rows by their ids, stably, on the device.
---```lua
---local groups = gk.groups({ 1, 0, 1 }, 2)
---groups.sizes:totable() --> { 1, 2 }
---groups.order:totable() --> { 1, 0, 2 }
---```
---@param ids gk.Integers
---@param n_groups integer
---@return gk.Groups
function gk.groups(ids, n_groups) end

---[..., K] as [rows, K], sorted by group.
---```lua
---local groups = gk.groups({ 1, 0, 1 }, 2)
---gk.group(gk.tensor({ { 7 }, { 8 }, { 9 } }), groups):totable() --> { { 8 }, { 7 }, { 9 } }
---```
---@class gk.group: gk.BuiltinOp
---@overload fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor
---@field forward fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor, gk.Ctx
gk.group = {}

---The inverse of gk.group.
---[rows, N] becomes [..., N].
---```lua
---local groups = gk.groups({ 1, 0, 1 }, 2)
---gk.ungroup(gk.tensor({ { 8 }, { 7 }, { 9 } }), groups):totable() --> { { 7 }, { 8 }, { 9 } }
---```
---@class gk.ungroup: gk.BuiltinOp
---@overload fun(y: gk.Tensor, groups: gk.Groups): gk.Tensor
---@field forward fun(y: gk.Tensor, groups: gk.Groups): gk.Tensor, gk.Ctx
gk.ungroup = {}

---The weights and ids of each token's experts; forward leaves the ids in ctx.ids.
---logits are [..., E], and both results [..., top_k].
---```lua
---local weights, ids = gk.route(gk.tensor({ { 0, 3, 1 } }), { top_k = 2 })
---ids:totable() --> { { 1, 2 } }
---```
---@class gk.route: gk.BuiltinOp
---@overload fun(logits: gk.Tensor, options: gk.RouteOptions): gk.Tensor, gk.Tensor
---@field forward fun(logits: gk.Tensor, options: gk.RouteOptions): gk.Tensor, gk.Ctx
gk.route = {}

---The router's balance loss: 1 when balanced.
---logits are [..., E] and ids [..., top_k]. An id of -1 counts nowhere.
---```lua
---gk.balance_loss(gk.zeros({ 2, 2 }), { { 0 }, { 1 } }):item() --> 1
---```
---@class gk.balance_loss: gk.BuiltinOp
---@overload fun(logits: gk.Tensor, ids: gk.Integers): gk.Tensor
---@field forward fun(logits: gk.Tensor, ids: gk.Integers): gk.Tensor, gk.Ctx
gk.balance_loss = {}

---A copy of each token's row for each of its experts, sorted by expert.
---[..., D] becomes [rows, D].
---```lua
---local groups = gk.groups({ { 0, 1 }, { 2, 0 } }, 3)
---gk.dispatch(gk.randn({ 2, 8 }), groups):shape() --> { 4, 8 }
---```
---@class gk.dispatch: gk.BuiltinOp
---@overload fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor
---@field forward fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor, gk.Ctx
gk.dispatch = {}

---silu of the last axis's first half, times its second half.
---[..., 2H] becomes [..., H].
---```lua
---gk.swiglu(gk.randn({ 3, 8 })):shape() --> { 3, 4 }
---```
---@class gk.swiglu: gk.BuiltinOp
---@overload fun(h: gk.Tensor, options?: gk.SwigluOptions): gk.Tensor
---@field forward fun(h: gk.Tensor, options?: gk.SwigluOptions): gk.Tensor, gk.Ctx
gk.swiglu = {}

---The weighted sum of each token's grouped rows.
---y is [rows, D], weights [..., top_k] and the result [..., D].
---```lua
---local groups = gk.groups({ { 0, 1 }, { 2, 0 } }, 3)
---gk.combine(gk.randn({ 4, 8 }), groups, gk.ones({ 2, 2 })):shape() --> { 2, 8 }
---```
---@class gk.combine: gk.BuiltinOp
---@overload fun(y: gk.Tensor, groups: gk.Groups, weights?: gk.Tensor): gk.Tensor
---@field forward fun(y: gk.Tensor, groups: gk.Groups, weights?: gk.Tensor): gk.Tensor, gk.Ctx
gk.combine = {}
