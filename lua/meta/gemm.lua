---@meta _
-- The grouped GEMMs.

---@class gk
local gk = {}

---@alias gk.Activation "relu"|"sigmoid"|"silu"|"gelu"
---@alias gk.Problem gk.Tensor[] a [M, K], b [N, K] and perhaps a bias [N]

---@class gk.GmmOptions
---@field trans_b? boolean w is [G, N, K]
---@field bias? gk.Tensor [G, N]
---@field act? gk.Activation
---@field fp8? boolean allows rounding the activations to FP8 where the weight is fp8
---@field tf32? boolean lets a GPU round f32 operands to TF32, in backward too

---@class gk.GroupGemmOptions
---@field act? gk.Activation
---@field concat? boolean one [M, sum of N] result in the place of a list
---@field tf32? boolean lets a GPU round f32 operands to TF32, in backward too

---@class gk.ExpertsOptions
---@field up_bias? gk.Tensor [E, 2H]
---@field down_bias? gk.Tensor [E, D]
---@field swiglu_alpha? number gk.swiglu's alpha
---@field swiglu_limit? number gk.swiglu's limit
---@field swiglu_shift? number gk.swiglu's shift
---@field fp8? boolean allows rounding the activations to FP8 where the weight is fp8
---@field tf32? boolean lets a GPU round f32 operands to TF32, in backward too

---The steps around a layer. They have no backward pass.
---@class gk.BlockOptions
---@field norm? gk.Tensor the weight of an RMSNorm of x
---@field eps? number of the norm; 1e-5 by default
---@field residual? gk.Tensor added to the result
---@field residual_scale? number multiplies the layer's result before that

---@class gk.FusedLinearOptions: gk.BlockOptions
---@field bias? gk.Tensor one for each row of the weight
---@field swiglu? boolean the weight is [2 out, in], with the gates' rows first
---@field fp8? boolean allows rounding the activations to FP8 where the weight is fp8

---@class gk.MoeOptions: gk.RouteOptions, gk.ExpertsOptions, gk.BlockOptions
---@field router_bias? gk.Tensor [E]
---@field balance? number backward adds this many times the gradient of the balance loss
---@field parallel? "data"|"experts" what the ranks divide among them

---Each group's rows of x [rows, K], times its matrix of w [G, K, N].
---sizes [G] counts the rows of each group, in order. The result is [rows, N].
---```lua
---local x, w = gk.randn({ 5, 8 }), gk.randn({ 3, 8, 4 })
---local y, ctx = gk.gmm.forward(x, w, { 2, 0, 3 })
---y:shape() --> { 5, 4 }
---local dx, dw = gk.gmm.backward(ctx, gk.ones({ 5, 4 }))
---dw:shape() --> { 3, 8, 4 }
---```
---@class gk.gmm: gk.BuiltinOp
---@overload fun(x: gk.Tensor, w: gk.Tensor, sizes: gk.Integers|gk.Groups, options?: gk.GmmOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, w: gk.Tensor, sizes: gk.Integers|gk.Groups, options?: gk.GmmOptions): gk.Tensor, gk.Ctx
gk.gmm = {}

---act(a b^T + bias) of unrelated problems, in one launch.
---Each has a [M, K], b [N, K] and perhaps a bias [N], and gives [M, N].
---```lua
---local first = { gk.randn({ 2, 8 }), gk.randn({ 3, 8 }) }
---local second = { gk.randn({ 5, 4 }), gk.randn({ 6, 4 }), gk.zeros({ 6 }) }
---gk.group_gemm({ first, second }, { act = "relu" })[2]:shape() --> { 5, 6 }
---```
---@class gk.group_gemm
---@overload fun(problems: gk.Problem[], options?: gk.GroupGemmOptions): gk.Tensor[]|gk.Tensor
---@field forward fun(problems: gk.Problem[], options?: gk.GroupGemmOptions): gk.Tensor[]|gk.Tensor, gk.Ctx
---@field backward fun(ctx: gk.Ctx, dy: gk.Tensor[]|gk.Tensor): gk.Problem[]
---@field backward_into fun(ctx: gk.Ctx, dy: gk.Tensor[]|gk.Tensor, buffers: table[]): gk.Problem[]
gk.group_gemm = {}

---A linear layer with a norm before it and a residual after it, for inference.
---x is [..., in] and weight [out, in]. Up to 8 rows of 16 bits take one kernel.
---```lua
---local x, weight = gk.ones({ 1, 8 }), gk.ones({ 2, 8 })
---gk.fused_linear(x, weight, { residual = gk.ones({ 1, 2 }) }):totable() --> { { 9, 9 } }
---```
---@param x gk.Tensor
---@param weight gk.Tensor
---@param options? gk.FusedLinearOptions
---@return gk.Tensor
function gk.fused_linear(x, weight, options) end

---SwiGLU experts under your own routing; an id of -1 means no expert.
---x and the result are [..., D], ids and weights [..., top_k], up [E, 2H, D] and down [E, D, H].
---```lua
---local up, down = gk.randn({ 4, 32, 8 }), gk.randn({ 4, 8, 16 })
---local ids, weights = { { 3, 0 }, { 1, -1 } }, gk.ones({ 2, 2 })
---gk.experts(gk.randn({ 2, 8 }), ids, weights, up, down):shape() --> { 2, 8 }
---```
---@class gk.experts: gk.BuiltinOp
---@overload fun(x: gk.Tensor, ids: gk.Integers, weights: gk.Tensor, up: gk.Tensor, down: gk.Tensor, options?: gk.ExpertsOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, ids: gk.Integers, weights: gk.Tensor, up: gk.Tensor, down: gk.Tensor, options?: gk.ExpertsOptions): gk.Tensor, gk.Ctx
gk.experts = {}

---A layer of routed SwiGLU experts; forward leaves ids, counts, balance_loss and logits in ctx.
---x and the result are [..., D], router [E, D], up [E, 2H, D] and down [E, D, H].
---```lua
---local router = gk.randn({ 4, 8 })
---local up, down = gk.randn({ 4, 32, 8 }), gk.randn({ 4, 8, 16 })
---gk.moe(gk.randn({ 5, 8 }), router, up, down, { top_k = 2 }):shape() --> { 5, 8 }
---```
---@class gk.moe: gk.BuiltinOp
---@overload fun(x: gk.Tensor, router: gk.Tensor, up: gk.Tensor, down: gk.Tensor, options: gk.MoeOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, router: gk.Tensor, up: gk.Tensor, down: gk.Tensor, options: gk.MoeOptions): gk.Tensor, gk.Ctx
gk.moe = {}
