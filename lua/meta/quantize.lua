---@meta _
-- Quantised weights.

---@class gk
local gk = {}

---@class gk.Tensor
local Tensor = {}

---@alias gk.QuantizedDtype "fp8"|"fp8_rows"|"mxfp4"

---Rounds w [..., out, in] to codes of 8 or 4 bits, with a scale for each block.
---A block is 128 by 128 in "fp8", 1 by 128 in "fp8_rows", and 1 by 32 in "mxfp4".
---```lua
---gk.quantize(gk.ones({ 4, 128 }), "mxfp4"):dtype() --> "mxfp4"
---```
---@param w gk.Tensor f32, f16 or bf16
---@param format gk.QuantizedDtype
---@return gk.Tensor q
function gk.quantize(w, format) end

---The elements of a quantised tensor, as floats; f32 unless told.
---```lua
---gk.dequantize(gk.quantize(gk.tensor({ { 448, 17 } }), "fp8")):totable() --> { { 448, 16 } }
---```
---@param q gk.Tensor
---@param options? {dtype: gk.Dtype?}
---@return gk.Tensor w
function gk.dequantize(q, options) end

---A quantised tensor from copies of the two arrays that a checkpoint has.
---```lua
---local codes = gk.tensor({ { 0x38, 0xC0 } }, { dtype = "u8" })
---gk.dequantize(gk.quantized(codes, gk.tensor({ { 3 } }), "fp8")):totable() --> { { 3, -6 } }
---```
---@param codes gk.Tensor u8 [..., out, in], or [..., out, in / 32, 16] for "mxfp4"
---@param scales gk.Tensor one for each block: floats, or u8 for "mxfp4"
---@param format gk.QuantizedDtype
---@return gk.Tensor q
function gk.quantized(codes, scales, format) end

---Copies of a quantised tensor's codes and scales, as gk.quantized takes them.
---@return gk.Tensor codes
---@return gk.Tensor scales
function Tensor:parts() end

---Whether the dtype is one of gk.quantize's formats.
---@return boolean
function Tensor:is_quantized() end
