---@meta _
-- Making tensors, their views and their copies.

---@class gk
local gk = {}

---@alias gk.Operand gk.Tensor|number|boolean

---@alias gk.Axes integer|integer[]

---@class gk.TensorOptions
---@field dtype? gk.Dtype
---@field device? string

---A strided view of shared storage. Axes and positions count from 1.
---@class gk.Tensor
---@field [integer|gk.Ranges] gk.Tensor
---@operator add(gk.Operand): gk.Tensor
---@operator sub(gk.Operand): gk.Tensor
---@operator mul(gk.Operand): gk.Tensor
---@operator div(gk.Operand): gk.Tensor
---@operator idiv(gk.Operand): gk.Tensor
---@operator mod(gk.Operand): gk.Tensor
---@operator pow(gk.Operand): gk.Tensor
---@operator band(gk.Operand): gk.Tensor
---@operator bor(gk.Operand): gk.Tensor
---@operator bxor(gk.Operand): gk.Tensor
---@operator shl(gk.Operand): gk.Tensor
---@operator shr(gk.Operand): gk.Tensor
---@operator unm: gk.Tensor
---@operator bnot: gk.Tensor
---@operator len: integer
local Tensor = {}

---A tensor of these values; f32 unless told.
---```lua
---gk.tensor({ { 1, 2, 3 }, { 4, 5, 6 } }, { dtype = "bf16" }):shape() --> { 2, 3 }
---```
---@param values number|boolean|table
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.tensor(values, options) end

---A tensor of zeros.
---@param shape integer[]
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.zeros(shape, options) end

---A tensor of ones.
---@param shape integer[]
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.ones(shape, options) end

---A tensor of one value.
---@param shape integer[]
---@param value number|boolean
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.full(shape, value, options) end

---A tensor whose elements are not yet written.
---@param shape integer[]
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.empty(shape, options) end

---gk.zeros with the shape of x and, unless told, its dtype and device.
---@param x gk.Tensor
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.zeros_like(x, options) end

---gk.ones with the shape of x and, unless told, its dtype and device.
---@param x gk.Tensor
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.ones_like(x, options) end

---gk.full with the shape of x and, unless told, its dtype and device.
---@param x gk.Tensor
---@param value number|boolean
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.full_like(x, value, options) end

---gk.empty with the shape of x and, unless told, its dtype and device.
---@param x gk.Tensor
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.empty_like(x, options) end

---gk.rand with the shape of x and, unless told, its dtype and device.
---@param x gk.Tensor
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.rand_like(x, options) end

---gk.randn with the shape of x and, unless told, its dtype and device.
---@param x gk.Tensor
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.randn_like(x, options) end

---0 to count - 1, or from first in steps up to last, which is left out; i64 for integers.
---```lua
---gk.arange(2, 10, 4):totable() --> { 2, 6 }
---```
---@param count integer
---@param options? gk.TensorOptions
---@return gk.Tensor
---@overload fun(first: number, last: number, step?: number, options?: gk.TensorOptions): gk.Tensor
function gk.arange(count, options) end

---Evenly spaced numbers from first to last, both included.
---```lua
---gk.linspace(0, 1, 3):totable() --> { 0, 0.5, 1 }
---```
---@param first number
---@param last number
---@param count integer
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.linspace(first, last, count, options) end

---A matrix with 1 on its diagonal; square unless told.
---@param rows integer
---@param columns? integer
---@param options? gk.TensorOptions
---@return gk.Tensor
---@overload fun(rows: integer, options: gk.TensorOptions): gk.Tensor
function gk.eye(rows, columns, options) end

---Uniform numbers from 0 up to 1.
---@param shape integer[]
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.rand(shape, options) end

---Standard normal numbers.
---@param shape integer[]
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.randn(shape, options) end

---Uniform integers from 0 to high - 1; i64 unless told.
---@param high integer
---@param shape integer[]
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.randint(high, shape, options) end

---0 to count - 1 in a random order; i64 unless told.
---@param count integer
---@param options? gk.TensorOptions
---@return gk.Tensor
function gk.randperm(count, options) end

---Draws positions from 0 along the last axis, in proportion to the weights.
---```lua
---gk.multinomial(gk.tensor({ 0, 3, 0 }), 1):totable() --> { 1 }
---```
---@param weights gk.Tensor
---@param count integer
---@param options? { replacement?: boolean }
---@return gk.Tensor
function gk.multinomial(weights, count, options) end

---gk.multinomial of this tensor.
---@param count integer
---@param options? { replacement?: boolean }
---@return gk.Tensor
function Tensor:multinomial(count, options) end

---@class gk.SampleOptions
---@field temperature? number divides the logits; 1 by default, and 0 takes the first of the largest
---@field top_k? integer then keeps so many of the likeliest tokens; 0, the default, means all
---@field top_p? number then the fewest of those whose share reaches this; 1 by default
---@field seeds? gk.Tensor i64, one for each row, in place of the device's generator
---@field positions? gk.Tensor i32 or i64, one for each row: which of its seed's draws it gets

---Draws a token from each row of logits, with a temperature, top-k and top-p.
---A row with a NaN or with no finite maximum gives -1.
---```lua
---gk.sample(gk.tensor({ { 0, 3, 1 } }), { temperature = 0 }):totable() --> { 1 }
---```
---@param logits gk.Tensor [..., vocabulary]
---@param options? gk.SampleOptions
---@return gk.Tensor ids i64 [...], from 0
function gk.sample(logits, options) end

---Sets each element to 0 with probability p, and scales the others by 1 / (1 - p).
---@class gk.dropout: gk.BuiltinOp
---@overload fun(x: gk.Tensor, p: number, options?: { training?: boolean }): gk.Tensor
---@field forward fun(x: gk.Tensor, p: number, options?: { training?: boolean }): gk.Tensor, gk.Ctx
gk.dropout = {}

---gk.dropout of this tensor.
---@param p number
---@param options? { training?: boolean }
---@return gk.Tensor
function Tensor:dropout(p, options) end

---Restarts every device's generator.
---@param seed integer
function gk.seed(seed) end

---A generator's seed and position.
---@param device? string
---@return gk.Tensor
function gk.rng_state(device) end

---Restores what gk.rng_state gave.
---@param state gk.Integers
---@param device? string
function gk.set_rng_state(state, device) end

---A contiguous copy in another dtype.
---@class gk.cast: gk.BuiltinOp
---@overload fun(x: gk.Tensor, dtype: gk.Dtype): gk.Tensor
---@field forward fun(x: gk.Tensor, dtype: gk.Dtype): gk.Tensor, gk.Ctx
gk.cast = {}

---gk.cast of this tensor.
---@param dtype gk.Dtype
---@return gk.Tensor
function Tensor:cast(dtype) end

---All sizes.
---@return integer[]
function Tensor:shape() end

---The size of one axis.
---@param axis integer
---@return integer
function Tensor:size(axis) end

---The number of elements.
---@return integer
function Tensor:numel() end

---The bytes that a contiguous copy takes, with the scales of a quantised tensor.
---@return integer
function Tensor:nbytes() end

---The elements' type, or the format of a quantised tensor.
---@return gk.Dtype
function Tensor:dtype() end

---The device's name.
---@return string
function Tensor:device() end

---The only element: a number or a boolean.
---@return any
function Tensor:item() end

---Nested arrays, or a lone value if there are no axes.
---@return any
function Tensor:totable() end

---On this device or in this dtype; the same storage if nothing changes.
---@param target string|gk.TensorOptions
---@param dtype? gk.Dtype
---@return gk.Tensor
function Tensor:to(target, dtype) end

---A contiguous copy.
---@return gk.Tensor
function Tensor:clone() end

---The same storage if it is contiguous, else a copy.
---@return gk.Tensor
function Tensor:contiguous() end

---Writes `source`, broadcast and converted.
---@param source gk.Operand|table
---@return gk.Tensor self
function Tensor:copy_(source) end

---Sets every element.
---@param value number|boolean
---@return gk.Tensor self
function Tensor:fill_(value) end

---Lets go of the storage now.
function Tensor:free() end

---A view of a range of one axis.
---```lua
---gk.arange(5):narrow(1, 2, 3):totable() --> { 1, 2, 3 }
---```
---@param axis integer
---@param first integer
---@param length integer
---@return gk.Tensor
function Tensor:narrow(axis, first, length) end

---A view with two axes swapped.
---@param a integer
---@param b integer
---@return gk.Tensor
function Tensor:transpose(a, b) end

---A view with the axes in this order.
---@param order integer[]
---@return gk.Tensor
function Tensor:permute(order) end

---A view where the strides allow, else a copy; one size may be -1.
---```lua
---gk.arange(6):reshape({ 2, -1 }):shape() --> { 2, 3 }
---```
---@param shape integer[]
---@return gk.Tensor
function Tensor:reshape(shape) end

---A view broadcast to this shape.
---@param shape integer[]
---@return gk.Tensor
function Tensor:expand(shape) end
