---@meta _
-- Groups, and the pieces of an expert layer.

---@class gk
local gk = {}

---@class gk.Groups
---@field sizes gk.Tensor rows per group
---@field order gk.Tensor each grouped row's source row
---@field ids gk.Tensor each grouped row's id
---@field free fun(self: gk.Groups)

---@class gk.RouteOptions
---@field top_k integer
---@field gate? "softmax"|"softmax_all"|"sigmoid"

---Sorts rows by their ids, stably, on the device.
---@param ids gk.Integers
---@param n_groups integer
---@return gk.Groups
function gk.groups(ids, n_groups) end

---[..., K] as [rows, K], sorted by group.
---@class gk.group: gk.BuiltinOp
---@overload fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor
---@field forward fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor, gk.Ctx
gk.group = {}

---The inverse of gk.group.
---@class gk.ungroup: gk.BuiltinOp
---@overload fun(y: gk.Tensor, groups: gk.Groups): gk.Tensor
---@field forward fun(y: gk.Tensor, groups: gk.Groups): gk.Tensor, gk.Ctx
gk.ungroup = {}

---The weights and ids of each token's experts; forward leaves the ids in ctx.ids.
---@class gk.route: gk.BuiltinOp
---@overload fun(logits: gk.Tensor, options: gk.RouteOptions): gk.Tensor, gk.Tensor
---@field forward fun(logits: gk.Tensor, options: gk.RouteOptions): gk.Tensor, gk.Ctx
gk.route = {}

---The router's balance loss: 1 when balanced.
---@class gk.balance_loss: gk.BuiltinOp
---@overload fun(logits: gk.Tensor, ids: gk.Integers): gk.Tensor
---@field forward fun(logits: gk.Tensor, ids: gk.Integers): gk.Tensor, gk.Ctx
gk.balance_loss = {}

---A copy of each token's row for each of its experts, sorted by expert.
---@class gk.dispatch: gk.BuiltinOp
---@overload fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor
---@field forward fun(x: gk.Tensor, groups: gk.Groups): gk.Tensor, gk.Ctx
gk.dispatch = {}

---silu of the last axis's first half, times its second half.
---@class gk.swiglu: gk.BuiltinOp
---@overload fun(h: gk.Tensor): gk.Tensor
---@field forward fun(h: gk.Tensor): gk.Tensor, gk.Ctx
gk.swiglu = {}

---The weighted sum of each token's grouped rows.
---@class gk.combine: gk.BuiltinOp
---@overload fun(y: gk.Tensor, groups: gk.Groups, weights?: gk.Tensor): gk.Tensor
---@field forward fun(y: gk.Tensor, groups: gk.Groups, weights?: gk.Tensor): gk.Tensor, gk.Ctx
gk.combine = {}
