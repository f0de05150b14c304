---@meta _
-- The grouped products.

---@class gk
local gk = {}

---@alias gk.Activation "relu"|"sigmoid"|"silu"|"gelu"
---@alias gk.Problem gk.Tensor[] a [M, K], b [N, K] and perhaps a bias [N]

---@class gk.GmmOptions
---@field trans_b? boolean w is [G, N, K]
---@field bias? gk.Tensor [G, N]
---@field act? gk.Activation

---@class gk.GroupGemmOptions
---@field act? gk.Activation
---@field concat? boolean one [M, sum of N] result in the place of a list

---@class gk.MoeOptions: gk.RouteOptions
---@field balance? number backward adds this many times the gradient of the balance loss

---Each group's rows of x [rows, K], times its matrix of w [G, K, N].
---@class gk.gmm: gk.BuiltinOp
---@overload fun(x: gk.Tensor, w: gk.Tensor, sizes: gk.Integers|gk.Groups, options?: gk.GmmOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, w: gk.Tensor, sizes: gk.Integers|gk.Groups, options?: gk.GmmOptions): gk.Tensor, gk.Ctx
gk.gmm = {}

---act(a b^T + bias) of unrelated problems, in one launch.
---@class gk.group_gemm
---@overload fun(problems: gk.Problem[], options?: gk.GroupGemmOptions): gk.Tensor[]|gk.Tensor
---@field forward fun(problems: gk.Problem[], options?: gk.GroupGemmOptions): gk.Tensor[]|gk.Tensor, gk.Ctx
---@field backward fun(ctx: gk.Ctx, dy: gk.Tensor[]|gk.Tensor): gk.Problem[]
---@field backward_into fun(ctx: gk.Ctx, dy: gk.Tensor[]|gk.Tensor, buffers: table[]): gk.Problem[]
gk.group_gemm = {}

---A layer of routed SwiGLU experts; forward leaves ids, counts and balance_loss in ctx.
---@class gk.moe: gk.BuiltinOp
---@overload fun(x: gk.Tensor, router: gk.Tensor, up: gk.Tensor, down: gk.Tensor, options: gk.MoeOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, router: gk.Tensor, up: gk.Tensor, down: gk.Tensor, options: gk.MoeOptions): gk.Tensor, gk.Ctx
gk.moe = {}
