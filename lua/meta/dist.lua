---@meta _
-- The collectives.

---@class gk.dist
local dist = {}

---@class gk.BroadcastOptions
---@field root? integer the rank that sends; 0 by default

---@class gk.AllReduceOptions
---@field reduce? "sum"|"mean"|"max"|"min"

---This process's rank, from 0.
---@return integer
function dist.rank() end

---The number of ranks.
---@return integer
function dist.size() end

---This process's rank among those of its machine.
---@return integer
function dist.local_rank() end

---A rank's part of `count` things, as narrow takes it. The first ranks get what is left over.
---```lua
---gk.arange(4):narrow(1, gk.dist.share(4)):totable() --> { 0, 1, 2, 3 }
---```
---@param count integer
---@param rank? integer this one by default
---@return integer first from 1
---@return integer length
function dist.share(count, rank) end

---What moves a device's tensors. All ranks must call it.
---@param device? string
---@return "nccl"|"mpi"|"local" name
---@return string? why a GPU's tensors go through host memory
function dist.transport(device) end

---Returns once every rank has called it and has finished its queued work.
function dist.barrier() end

---The root's x, on every rank. All ranks give a tensor of one shape and dtype.
---@param x gk.Tensor
---@param options? gk.BroadcastOptions
---@return gk.Tensor
function dist.broadcast(x, options) end

---Overwrites x with the root's.
---@param x gk.Tensor
---@param options? gk.BroadcastOptions
---@return gk.Tensor x
function dist.broadcast_(x, options) end

---The sum, or another reduction, of the ranks' x.
---@param x gk.Tensor
---@param options? gk.AllReduceOptions
---@return gk.Tensor
function dist.all_reduce(x, options) end

---Reduces a tensor in place, or a list of them in a few large buffers.
---@generic T: gk.Tensor|gk.Tensor[]
---@param x T
---@param options? gk.AllReduceOptions
---@return T x
function dist.all_reduce_(x, options) end

---Joins the ranks' x along the first axis, whose sizes may differ.
---@param x gk.Tensor
---@return gk.Tensor y
---@return integer[] counts the rows from each rank
function dist.all_gather(x) end

---Sends the next counts[r + 1] rows of x to each rank r.
---@param x gk.Tensor
---@param counts integer[]
---@return gk.Tensor y the rows that arrive, in the order of their senders
---@return integer[] counts the rows from each rank
function dist.all_to_all(x, counts) end
