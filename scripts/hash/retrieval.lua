-- How good a search is. A stored row is relevant to a query if the two share a label.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local in_chunks = dofile(here .. "/chunks.lua")

local retrieval = {}

retrieval.MOST_QUERIES = 1000 -- that are scored by a ranking of every stored row

---@class hash.Rows
---@field codes gk.Tensor i64 [N]
---@field labels gk.Tensor from labels.as_ids or labels.as_sets; queries have the stored rows' form

---@param all hash.Rows
---@param rows gk.Tensor
---@return hash.Rows
function retrieval.select(all, rows)
  return { codes = all.codes:index_select(1, rows), labels = all.labels:index_select(1, rows) }
end

---@param wanted gk.Tensor the queries' labels
---@param stored gk.Tensor the stored rows' labels
---@param found gk.Tensor [Q, k] stored rows
---@return gk.Tensor relevant bool [Q, k]
function retrieval.is_relevant(wanted, stored, found)
  local are_sets, relevant = #stored:shape() == 2, gk.zeros(found:shape(), { dtype = "bool" })
  for i, part in ipairs(wanted:reshape({ #wanted, -1, 1 }):transpose(1, 2)) do
    local theirs = (are_sets and stored:transpose(1, 2)[i] or stored):index_select(1, found)
    relevant = relevant | (are_sets and (theirs & part):ne(0) or theirs:eq(part))
  end
  return relevant
end

---Each query ranks all the stored rows, and ties fall in their order. A query with nothing relevant
---does not count.
---@param queries hash.Rows
---@param stored hash.Rows
---@return number? mean nil if no query counts
---@return integer counted
function retrieval.mean_average_precision(queries, stored)
  local count = #stored.codes
  local precisions = in_chunks(gk.arange(#queries.codes), count, function(rows)
    local chunk = retrieval.select(queries, rows)
    local _, order = gk.hamming_topk(chunk.codes, stored.codes, count)
    local relevant = retrieval.is_relevant(chunk.labels, stored.labels, order)
    local totals = relevant:sum(2)
    -- top-k of booleans lists the places of the true ones first, in order.
    local is_hit, places = relevant:topk(totals:max():item() --[[@as integer]])
    local precision = (gk.arange(places:size(2)) + 1) / (places + 1)
    return gk.where(is_hit, precision, 0):sum(2) / gk.maximum(totals, 1)
  end)
  local counted = precisions:gt(0):sum():item() --[[@as integer]]
  return counted > 0 and precisions:sum():item() / counted or nil, counted
end

return retrieval
