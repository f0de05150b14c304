---@meta _
-- matmul, ops along rows, and losses.

---@class gk
local gk = {}

---@class gk.Tensor
local Tensor = {}

---@class gk.MatmulOptions
---@field trans_a? boolean
---@field trans_b? boolean
---@field tf32? boolean lets a GPU round f32 operands to TF32, in backward too
---@field fp8? boolean allows rounding the activations to FP8 where the weight is fp8
---@field bias? gk.Tensor

---@class gk.NormOptions
---@field eps? number

---@class gk.LossOptions
---@field reduction? "mean"|"sum"|"none"
---@field ignore_index? integer
---@field label_smoothing? number

---@class gk.BinaryLossOptions
---@field reduction? "mean"|"sum"|"none"
---@field weight? gk.Tensor
---@field pos_weight? gk.Tensor

---The dense, batched product.
---[..., M, K] times [..., K, N] gives [..., M, N].
---```lua
---gk.matmul(gk.ones({ 2, 3 }), gk.ones({ 4, 3 }), { trans_b = true }):shape() --> { 2, 4 }
---```
---@class gk.matmul: gk.BuiltinOp
---@overload fun(a: gk.Tensor, b: gk.Tensor, options?: gk.MatmulOptions): gk.Tensor
---@field forward fun(a: gk.Tensor, b: gk.Tensor, options?: gk.MatmulOptions): gk.Tensor, gk.Ctx
gk.matmul = {}

---gk.matmul of this tensor.
---```lua
---gk.ones({ 2, 3 }):matmul(gk.ones({ 3, 1 })):totable() --> { { 3 }, { 3 } }
---```
---@param b gk.Tensor
---@param options? gk.MatmulOptions
---@return gk.Tensor
function Tensor:matmul(b, options) end

---Softmax along an axis; the last by default.
---```lua
---gk.softmax(gk.zeros({ 1, 2 })):totable() --> { { 0.5, 0.5 } }
---```
---@class gk.softmax: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis?: integer): gk.Tensor
---@field forward fun(x: gk.Tensor, axis?: integer): gk.Tensor, gk.Ctx
gk.softmax = {}

---gk.softmax of this tensor.
---@param axis? integer
---@return gk.Tensor
function Tensor:softmax(axis) end

---The logarithm of softmax.
---@class gk.log_softmax: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis?: integer): gk.Tensor
---@field forward fun(x: gk.Tensor, axis?: integer): gk.Tensor, gk.Ctx
gk.log_softmax = {}

---gk.log_softmax of this tensor.
---@param axis? integer
---@return gk.Tensor
function Tensor:log_softmax(axis) end

---log(sum(exp(x))) along an axis.
---@class gk.logsumexp: gk.BuiltinOp
---@overload fun(x: gk.Tensor, axis: integer): gk.Tensor
---@field forward fun(x: gk.Tensor, axis: integer): gk.Tensor, gk.Ctx
gk.logsumexp = {}

---gk.logsumexp of this tensor.
---@param axis integer
---@return gk.Tensor
function Tensor:logsumexp(axis) end

---RMSNorm over the last axis.
---x and the result are [..., D], and weight [D].
---```lua
---gk.rms_norm(gk.randn({ 3, 8 }), gk.ones({ 8 })):shape() --> { 3, 8 }
---```
---@class gk.rms_norm: gk.BuiltinOp
---@overload fun(x: gk.Tensor, weight?: gk.Tensor, options?: gk.NormOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, weight?: gk.Tensor, options?: gk.NormOptions): gk.Tensor, gk.Ctx
gk.rms_norm = {}

---LayerNorm over the last axis.
---x and the result are [..., D]; weight and bias are [D].
---```lua
---gk.layer_norm(gk.randn({ 3, 8 }), gk.ones({ 8 }), gk.zeros({ 8 })):shape() --> { 3, 8 }
---```
---@class gk.layer_norm: gk.BuiltinOp
---@overload fun(x: gk.Tensor, weight?: gk.Tensor, bias?: gk.Tensor, options?: gk.NormOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, weight?: gk.Tensor, bias?: gk.Tensor, options?: gk.NormOptions): gk.Tensor, gk.Ctx
gk.layer_norm = {}

---The f32 loss of logits against labels from 0.
---logits are [..., V] and labels [...].
---```lua
---local loss, ctx = gk.cross_entropy.forward(gk.zeros({ 1, 2 }), { 1 })
---gk.cross_entropy.backward(ctx, 1):totable() --> { { 0.5, -0.5 } }
---```
---@class gk.cross_entropy: gk.BuiltinOp
---@overload fun(logits: gk.Tensor, labels: gk.Integers, options?: gk.LossOptions): gk.Tensor
---@field forward fun(logits: gk.Tensor, labels: gk.Integers, options?: gk.LossOptions): gk.Tensor, gk.Ctx
gk.cross_entropy = {}

---The mean squared error, in f32.
---```lua
---gk.mse_loss(gk.tensor({ 1, 2 }), gk.tensor({ 1, 4 })):item() --> 2
---```
---@class gk.mse_loss: gk.BuiltinOp
---@overload fun(x: gk.Tensor, target: gk.Tensor, options?: { reduction?: "mean"|"sum"|"none" }): gk.Tensor
---@field forward fun(x: gk.Tensor, target: gk.Tensor, options?: { reduction?: "mean"|"sum"|"none" }): gk.Tensor, gk.Ctx
gk.mse_loss = {}

---The f32 loss of logits against targets from 0 to 1.
---@class gk.binary_cross_entropy_with_logits: gk.BuiltinOp
---@overload fun(x: gk.Tensor, target: gk.Tensor, options?: gk.BinaryLossOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, target: gk.Tensor, options?: gk.BinaryLossOptions): gk.Tensor, gk.Ctx
gk.binary_cross_entropy_with_logits = {}
