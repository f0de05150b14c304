-- Cuts sequences out of a text that lies on the device. Positions in tensors count from 0.
local gk = require("gk")

local batches = {}

---@class lm.Batch
---@field inputs gk.Tensor [count, length]
---@field targets gk.Tensor the token after each input
---@field weight number? on several ranks: this one's sequences over the mean rank's

---@return lm.Batch
local function starting_at(text, starts, length)
  local tokens = text:index_select(1, starts:reshape({ -1, 1 }) + gk.arange(length + 1))
  return {
    inputs = tokens:narrow(2, 1, length):to("i32"),
    targets = tokens:narrow(2, 2, length):to("i32"),
  }
end

---Sequences from anywhere, drawn on the device: a replayed graph gets new ones. All ranks draw the
---same `count`, and each keeps its share.
---@param text gk.Tensor longer than `length`
---@param count integer
---@param length integer
---@return lm.Batch
function batches.random(text, count, length)
  local starts = gk.randint(#text - length, { count }):narrow(1, gk.dist.share(count))
  local batch = starting_at(text, starts, length)
  batch.weight = gk.dist.size() > 1 and #starts * gk.dist.size() / count or nil
  return batch
end

---Evenly spaced sequences that do not overlap: as many as fit, up to `most`.
---@param text gk.Tensor longer than `length`
---@param most integer
---@param length integer
---@return lm.Batch
function batches.spread(text, most, length)
  local count = math.min(most, math.floor((#text - 1) / length))
  return starting_at(text, gk.arange(count) * math.floor((#text - 1) / count), length)
end

return batches
