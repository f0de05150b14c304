-- Which rows of a row-sparse gradient may be other than 0. The gradient is an ordinary tensor, with
-- a flag for each row beside it on the device. An optimiser and zero_grad visit only flagged rows.
--
-- An Embedding flags the rows that it adds to. Anything else may write to the gradient too, as a
-- tied Linear or an all-reduce does. The count of writes shows that, and then all rows are flagged.
-- That costs one pass over the table and changes no result, since a step skips rows of zeros.
local gk, internal = ...
local gradients = internal.load("nn/gradients")
local guards = internal.load("guards")
local tree = internal.load("nn/tree")

local touched = {}

---@class gk.RowFlags
---@field grad gk.Tensor
---@field flags gk.Tensor
---@field private version integer? of the gradient, when the flags were last known to cover it
local RowFlags = {}
RowFlags.__index = RowFlags

---@return boolean
function RowFlags:are_current()
  return self.version == internal.tensor_version(self.grad)
end

---Notes that the flags cover all writes so far.
function RowFlags:settle()
  self.version = internal.tensor_version(self.grad)
end

function RowFlags:forget()
  self.version = nil
end

function RowFlags:update()
  if not self:are_current() then
    self.flags:fill_(true)
    self:settle()
  end
end

local by_gradient = setmetatable({}, { __mode = "k" })

---The flags of a parameter's gradient, brought up to date; nil unless it is row-sparse.
---@param value gk.Tensor
---@param grad gk.Tensor?
---@return gk.RowFlags?
function touched.of(value, grad)
  local traits = tree.traits[value]
  if not (grad and traits and traits.is_sparse and rawequal(grad, gradients.by_value[value])) then
    return nil
  elseif not by_gradient[grad] then
    local flags = gk.keep(gk.empty({ grad:size(1) }, { dtype = "bool", device = grad:device() }))
    by_gradient[grad] = setmetatable({ grad = grad, flags = flags }, RowFlags)
  end
  local rows = by_gradient[grad]
  guards.row_flags(rows)
  rows:update()
  return rows
end

---Zeroes the gradients of a list of parameters.
---@param parameters {value: gk.Tensor, grad: gk.Tensor?}[]
function touched.zero_grad(parameters)
  local dense = {}
  for _, parameter in ipairs(parameters) do
    local rows = touched.of(parameter.value, parameter.grad)
    if rows then
      internal.zero_rows(rows.grad, rows.flags)
      rows:settle()
    elseif parameter.grad then
      dense[#dense + 1] = parameter
    end
  end
  internal.zero_grad(dense)
end

return touched
