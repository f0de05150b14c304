---@meta gk
-- Declarations of the C bindings, for editors and the type checker: the module and its runtime.

---@alias gk.Dtype "f32"|"f16"|"bf16"|"f64"|"i32"|"i64"|"u8"|"bool"|gk.QuantizedDtype
---@alias gk.Integers gk.Tensor|table an integer tensor, or nested arrays of integers

---What a forward pass keeps for its backward pass.
---@class gk.Ctx
---@field free fun(self: gk.Ctx)
---@field [string] gk.Tensor by-products, such as ids

---Backward gives one gradient per float argument; backward_into adds them to buffers instead.
---@class gk.BuiltinOp
---@field backward fun(ctx: gk.Ctx, dy: gk.Tensor|gk.Tensor[]|gk.Sparse|number, ...): ...
---@field backward_into fun(ctx: gk.Ctx, dy: gk.Tensor|gk.Tensor[]|gk.Sparse|number, ...: gk.Tensor|false?): ...

---@class gk.Info
---@field version string
---@field device string
---@field model string
---@field path "hopper"|"portable"|"cpu"
---@field last_path? string
---@field processors integer
---@field capability? integer
---@field gpus integer
---@field why_no_gpu? string

---@class gk
---@field version string such as "0.2.0"
---@field time fun(fn: function, options?: gk.TimeOptions): number
---@field profile fun(fn: function): gk.Profile, ...
---@field progress fun(total?: integer, options?: gk.ProgressOptions): gk.Progress, nil, nil, gk.Progress
---@field plot fun(series: gk.PlotValues|gk.PlotSeries|(gk.PlotValues|gk.PlotSeries)[], options?: gk.PlotOptions): gk.Plot
---@field capture fun(fn: function): function
---@field gradcheck function
---@field op fun(definition: table): gk.Op an op of your own, from a forward and a backward function
---@field dist gk.dist
---@field models gk.models
---@field nn gk.nn layers, and the class from which to make your own
---@field optim gk.optim optimisers
local gk = {}

---The default device.
---@return string
function gk.device() end

---Sets the default device: "cpu", "cuda" or "cuda:N".
---@param device string
function gk.set_device(device) end

---Waits for all devices, and raises the first wrong value that a kernel has met.
function gk.sync() end

---Describes a device and the kernels that it runs.
---@param device? string
---@return gk.Info
function gk.info(device) end

---A device's bytes.
---@param device? string
---@return { live: integer, peak: integer, reserved: integer, limit: integer }
function gk.memory(device) end

---Sets the peak to the live bytes.
---@param device? string
function gk.reset_peak(device) end

---Caps the live bytes; nil lifts the cap.
---@param bytes? integer
---@param device? string
function gk.set_memory_limit(bytes, device) end

---Collects garbage, and gives cached memory back to the device.
---@param device? string
function gk.trim_memory(device) end

---Calls `fn`, then frees what it made, except its results.
---```lua
---local total = gk.scope(function()
---  return gk.ones({ 1000 }):sum()
---end)
---total:item() --> 1000
---```
---@param fn function
---@param ... any
---@return any ...
function gk.scope(fn, ...) end

---Exempts its arguments from every scope.
---@param ... any
---@return any ...
function gk.keep(...) end

---The kind of one of gk's objects, or nil.
---@param value any
---@return string?
function gk.type(value) end

return gk
