-- A table of vectors, looked up by ids that count from 0.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")
local touched = internal.load("touched")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

---@class gk.Embedding: gk.Module
---@field weight gk.Tensor [count, width]
local Embedding = common.layer("Embedding", { inputs = 1 })

---@class gk.EmbeddingOptions
---@field sparse boolean? an optimiser steps only the rows that have a gradient, at their cost alone
---@field dtype string?
---@field device string?

---@param count integer
---@param width integer
---@param options? gk.EmbeddingOptions
function Embedding:init(count, width, options, ...)
  check.arity("Embedding", options, ...)
  local shape = { check.size(self.name, "count", count), check.size(self.name, "width", width) }
  local chosen, placement = common.options(self, options, { sparse = { check.boolean, false } })
  local weight = (unset.is_skipping() and unset.new or gk.randn)(shape, placement)
  self:add_parameter("weight", weight)
  tree.traits[weight].is_sparse = chosen.sparse
end

local function is_sparse(self)
  local traits = tree.traits[self.weight]
  return traits and traits.is_sparse
end

---@param ids gk.Tensor|table
---@return gk.Tensor y in the weight's dtype
---@return any ctx
function Embedding:forward(ids)
  local y, ctx = gk.embedding.forward(self.weight, ids)
  if not is_sparse(self) then
    return y, ctx
  end
  -- The op's backward refuses ids that have been written to, so these need no copy.
  local own_ids = gk.type(ids) and ids:to(ids:dtype())
    or gk.tensor(ids, { dtype = "i64", device = y:device() })
  return y, { lookup = ctx, ids = own_ids }
end

---Returns nothing: ids have no gradient.
---@param ctx any
---@param dy gk.Tensor
function Embedding:backward(ctx, dy)
  local grad, ids = self:grad("weight"), type(ctx) == "table" and ctx.ids
  local rows = ids and touched.of(self.weight, grad)
  gk.embedding.backward_into(ids and ctx.lookup or ctx, dy, grad)
  if rows then
    internal.mark_rows(rows.flags, ids)
    rows:settle()
  end
end

function Embedding:settings(...)
  check.arity("settings", self, ...)
  return common.settings(self.weight:shape(), { sparse = is_sparse(self) or nil }, self.weight)
end

return Embedding
