-- Layouts that the values of a tensor choose. These functions read the options and work out the
-- shape. The core does the rest, on the tensor's device.
local gk, internal = ...

local check = internal.load("check")
local block_size = internal.load("layout/block_size")

local documents_on_host = internal.layout.documents
local chosen = {}

local a_layout = check.reader("a layout", function(value)
  return gk.type(value) == "layout"
end)

---The options of the shape, added to a function's own.
---@param own table<string, {[1]: gk.Reader, [2]: any}>
---@return table<string, {[1]: gk.Reader, [2]: any}>
local function with_shape(own)
  own.block, own.rows, own.cols = { block_size }, { check.size }, { check.size }
  own.within = { a_layout }
  return own
end

local SELECT_OPTIONS = with_shape({})
local TOPK_OPTIONS = with_shape({
  k = { check.size },
  density = { check.share },
  per = { check.choice("entry", "row"), "entry" },
})

---@param who string
---@param name string
---@param value any a tensor, or nested arrays
---@param dtype string for arrays
---@return gk.Tensor
---@return integer[] sizes with a batch
local function read_grid(who, name, value, dtype)
  if type(value) == "table" then
    value = gk.tensor(value, { dtype = dtype, device = "cpu" })
  end
  local shape = check.tensor(who, name, value):shape()
  if #shape ~= 2 and #shape ~= 3 then
    check.fail(who, "%s must have 2 or 3 axes, got shape %s", name, check.shape_text(shape))
  end
  return value, #shape == 3 and shape or { 1, shape[1], shape[2] }
end

---What the options say of the shape, and then what `within` does.
---@param o table
---@param batch integer of the source
---@return {batch: integer, rows: integer?, cols: integer?, block: integer}
local function shape_from(o, batch)
  local outer = o.within and o.within:shape() or {}
  return {
    batch = batch == 1 and outer[1] or batch,
    rows = o.rows or outer[2],
    cols = o.cols or outer[3],
    block = o.block or o.within and o.within:block() or internal.default_block,
  }
end

---The blocks that each block row lists. -1 means none, and a repeat counts once.
---@param indices gk.Tensor|table block columns from 0: [R, n] or [B, R, n]
---@param options gk.SelectOptions?
---@return gk.Layout
function chosen.select(indices, options, ...)
  local who = "layout.select"
  check.arity(who, options, ...)
  local o = check.options(who, options, SELECT_OPTIONS)
  local source, sizes = read_grid(who, "indices", indices, "i64")
  local shape = shape_from(o, sizes[1])
  shape.rows = shape.rows or sizes[2] * shape.block
  return internal.select_blocks(source, shape, o.within)
end

---Keeps the `k` blocks with the highest scores, or a share, in each batch entry or block row.
---@param scores gk.Tensor|table one per block: [R, C] or [B, R, C]
---@param options gk.TopkLayoutOptions
---@return gk.Layout
function chosen.topk(scores, options, ...)
  local who = "layout.topk"
  check.arity(who, options, ...)
  local o = check.options(who, options, TOPK_OPTIONS)
  if (o.k == nil) == (o.density == nil) then
    check.fail(who, "give one of k and density")
  end
  local source, sizes = read_grid(who, "scores", scores, "f64")
  local shape = shape_from(o, sizes[1])
  shape.rows = shape.rows or sizes[2] * shape.block
  shape.cols = shape.cols or sizes[3] * shape.block
  local rivals = o.per == "row" and sizes[3] or sizes[2] * sizes[3]
  local k = o.k or math.floor(o.density * rivals + 0.5)
  return internal["topk_per_" .. o.per](source, shape, o.within, k)
end

local DOCUMENTS_OPTIONS =
  with_shape({ lengths = { check.any }, batch = { check.size }, causal = { check.boolean } })

---@param layout gk.Layout
---@return string
local function describe(layout)
  return ("%s in blocks of %d"):format(check.shape_text(layout:shape()), layout:block())
end

---@param within gk.Layout
---@param layout gk.Layout
---@return boolean
local function fits(within, layout)
  local a, b = within:shape(), layout:shape()
  local is_alike = a[2] == b[2] and a[3] == b[3] and within:block() == layout:block()
  return is_alike and (a[1] == 1 or a[1] == b[1])
end

---The row and the column lie in one document. With `causal`, `within` or a batch of lengths, a
---tensor of lengths stays on its device.
---@param options gk.DocumentsOptions
---@return gk.Layout
function chosen.documents(options, ...)
  local who = "layout.documents"
  check.arity(who, options, ...)
  local o = check.options(who, options, DOCUMENTS_OPTIONS)
  local lengths = o.lengths
  local is_tensor = gk.type(lengths) == "tensor"
  local is_batch = is_tensor and #lengths:shape() > 1
  local shape = shape_from(o, o.batch or is_batch and lengths:size(1) or 1)
  if is_batch and not shape.rows then
    local sizes = check.shape_text(lengths:shape())
    check.fail(who, "rows must be given with lengths of shape %s", sizes)
  end
  local stays = is_tensor and (o.causal ~= nil or o.within) and lengths:dtype():find("^i[36]")
  if is_batch or stays and shape.rows then
    return internal.documents_from_tensor(lengths, shape, o.within, o.causal)
  end
  local layout = documents_on_host({
    lengths = lengths,
    batch = shape.batch,
    rows = shape.rows,
    cols = shape.cols,
    block = shape.block,
  })
  local size, within = layout:shape(), o.within
  if o.causal then
    local causal = internal.layout.causal({ rows = size[2], cols = size[3], block = shape.block })
    layout = layout & causal
  end
  if within and not fits(within, layout) then
    check.fail(who, "within is %s, but the layout is %s", describe(within), describe(layout))
  end
  return within and layout & within or layout
end

return chosen
