---@meta _
-- The hashing loss, and binary codes.

---@class gk
local gk = {}

---@class gk.GatherLseOptions
---@field scale? number multiplies the scores; 1 by default
---@field use_count? boolean average over the positives instead of summing; true by default
---@field label_sets? boolean the labels are bit masks, [X] or [X, W], and a positive shares a bit

---A loss for each row that pulls it toward the codes with its label, and away from the others.
---x is [X, K, 2], codes [Y], the labels [X] and [Y], and the result f32 [X]. Backward gives dx.
---```lua
---local x = gk.zeros({ 2, 8, 2 })
---gk.gather_lse(x, { 5, 200, 7 }, { 0, 1 }, { 0, 1, 0 }):shape() --> { 2 }
---```
---@class gk.gather_lse: gk.BuiltinOp
---@overload fun(x: gk.Tensor, codes: gk.Tensor|table, x_labels: gk.Tensor|table, code_labels: gk.Tensor|table, options?: gk.GatherLseOptions): gk.Tensor
---@field forward fun(x: gk.Tensor, codes: gk.Tensor|table, x_labels: gk.Tensor|table, code_labels: gk.Tensor|table, options?: gk.GatherLseOptions): gk.Tensor, gk.Ctx
gk.gather_lse = {}

---An i64 code for each [K, 2] of x. A bit is set where its second value is the greater.
---```lua
---gk.pack_codes(gk.tensor({ { 0, 1 }, { 1, 0 }, { 2, 3 } })):item() --> 5
---```
---@param x gk.Tensor
---@return gk.Tensor codes
function gk.pack_codes(x) end

---[..., bits, 2], with 1 for the state that each bit has and 0 for the other.
---```lua
---gk.unpack_codes({ 2 }, 2):totable() --> { { { 1, 0 }, { 0, 1 } } }
---```
---@param codes gk.Tensor|table
---@param bits integer
---@param options? {dtype: string?}
---@return gk.Tensor
function gk.unpack_codes(codes, bits, options) end

---The k codes nearest to each query by Hamming distance. A tie goes to the lower index.
---```lua
---select(2, gk.hamming_topk({ 7 }, { 0, 3, 7 }, 2)):totable() --> { { 2, 1 } }
---```
---@param queries gk.Tensor|table
---@param codes gk.Tensor|table
---@param k integer
---@param options? {bits: integer?} how many of the lowest bits count
---@return gk.Tensor distances
---@return gk.Tensor indices
function gk.hamming_topk(queries, codes, k, options) end
