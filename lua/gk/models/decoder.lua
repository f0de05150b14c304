-- The decoder that every architecture is: embeddings, blocks, a norm and a head.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local common = internal.load("nn/common")
local guards = internal.load("guards")
local layouts = internal.load("models/layouts")
local loss = internal.load("models/loss")
local scopes = internal.load("models/scopes")
local tree = internal.load("nn/tree")

---A language model, as gk.models.load and gk.models.new give it.
---@class gk.Model: gk.Module
---@field embed gk.Embedding
---@field blocks (gk.Block|any)[]
---@field norm gk.RMSNorm
---@field head gk.Linear
---@field windows (integer|false)[] for each block, the keys that a query sees, its own included
---@field config table config.json, with gk.json.null for its nulls
---@field vocabulary integer
---@field max_length integer
---@field stop_tokens integer[]
---@field embedding_scale number
---@field logit_scale number
---@field pad_token integer? its embedding gets no gradient from the lookup
---@field attention_dropout number
---@field _folder string|false that it came from
---@field _parallel string?
---@field _naming integer? which of its architecture's namings its quantised experts came under
---@field _declared string? quantization.summary of the checkpoint that it came from
local Decoder = gk.nn.Module:extend("Decoder")

---@class gk.ModelCall
---@field layout gk.Layout? is intersected with each block's own
---@field per ("head"|"batch"|"kv_head")? as for gk.attention
---@field positions gk.Integers? as for gk.rotary
---@field last boolean? gives only the last position's logits
---@field labels gk.Integers? the token that each position should predict, or -100; gives the loss
---@field reduction ("mean"|"sum"|"none")? of that loss

---@param parts table its fields
function Decoder:init(parts)
  self.training = false
  for _, key in ipairs({ "embed", "blocks", "norm", "head" }) do -- the order of the parameters
    self[key] = parts[key]
  end
  for _, key in ipairs(check.sorted_keys(parts)) do
    self[key] = parts[key]
  end
end

-- ---- A call's arguments ----

---A tensor as it is, or nested arrays as one.
---@type gk.Reader
local function matrix(who, name, value)
  local t = value
  if type(value) == "table" then
    local succeeded, made = pcall(gk.tensor, value, { dtype = "i64", device = "cpu" })
    t = succeeded and made or check.fail(who, "%s must be equally long arrays of integers", name)
  end
  if #check.tensor(who, name, t):shape() ~= 2 then
    check.fail(who, "%s must have shape [batch, length], got %s", name, check.shape_text(t:shape()))
  elseif t:dtype() ~= "i64" and t:dtype() ~= "i32" then
    check.fail(who, "%s must be i32 or i64, got %s", name, t:dtype())
  end
  return t
end

local CALL_OPTIONS = {
  layout = { check.optional_layout },
  per = { check.choice("head", "batch", "kv_head") },
  positions = { check.any },
  last = { check.boolean, false },
  labels = { matrix },
  reduction = { check.choice("mean", "sum", "none") },
}

local function read_call(self, ids, options)
  local who, call = self.name, check.options(self.name, options, CALL_OPTIONS)
  local shape, length = check.shape_text(ids:shape()), ids:size(2)
  local sizes = call.layout and call.layout:shape()
  if sizes and (sizes[2] ~= length or sizes[3] ~= length) then
    check.fail(who, "layout is %d by %d, but ids have shape %s", sizes[2], sizes[3], shape)
  elseif call.labels and check.shape_text(call.labels:shape()) ~= shape then
    local got = check.shape_text(call.labels:shape())
    check.fail(who, "labels must have the shape of ids, %s, got %s", shape, got)
  elseif call.last and (call.labels or length == 0) then
    check.fail(who, "last cannot go with %s", call.labels and "labels" or "ids of shape " .. shape)
  elseif call.reduction and not call.labels then
    check.fail(who, 'reduction needs labels, got "%s" alone', call.reduction)
  elseif self.training and self.attention_dropout > 0 then
    local format = "attention_dropout is %s, which is not supported; set it to 0, or call eval()"
    check.fail(who, format, self.attention_dropout)
  end
  return call
end

-- ---- The two passes ----

local function times(t, factor)
  return factor == 1 and t or t * factor
end

---Arrays go to the lookup as they are, since it knows its device.
local function embed(self, given, ids, ctx)
  local x
  x, ctx.embed = self.embed:forward(given)
  if self.pad_token and self:needs_ctx() then
    ctx.is_trained = gk.ne(ids:to(x:device()), self.pad_token):to(x:dtype()):unsqueeze(3)
  end
  return times(x, self.embedding_scale)
end

---In a plain call, a built-in block saves nothing, and its ctx is a stand-in. If only the last
---position is wanted of it, its mlp is spared the others.
local function through_block(self, block, is_built_in, is_last_only, x, layout, options)
  if self:needs_ctx() or not is_built_in or tree.wrapped(block) then
    return block:forward(x, layout, options)
  end
  local y = calls.run(false, "unsaved", block.forward, block, x, layout, options, is_last_only)
  return y, internal.stand_in()
end

local function through_head(self, x, call, ctx)
  if call.last then
    ctx.shape, x = x:shape(), x:narrow(2, x:size(2), 1)
  end
  x, ctx.norm = self.norm:forward(x)
  x = times(x, self.logit_scale)
  if call.labels then
    local labels = call.labels:to(x:device())
    x, ctx.loss = loss.forward(self.head, x, labels, self.vocabulary, call.reduction or "mean")
  else
    x, ctx.head = self.head:forward(x)
  end
  return x
end

-- Each stage has its own scope. A GPU would idle while one scope's many layers were checked.
local function forward(self, given, ids, call)
  local ctx, is_own = {}, scopes.is_built_in(self.embed)
  local x = scopes.call(is_own, function()
    return embed(self, given, ids, ctx), ctx
  end)
  local by_block = layouts.of_blocks(self, ids:size(2), call.layout)
  local options = { positions = call.positions, per = call.per }
  x, ctx.blocks, is_own = scopes.chain(
    self.blocks,
    1,
    x,
    is_own,
    function(block, i, input, is_built_in)
      local is_last_only = call.last and i == #self.blocks
      return through_block(self, block, is_built_in, is_last_only, input, by_block[i], options)
    end
  )
  local is_scoped = scopes.is_built_in(self.norm) and scopes.is_built_in(self.head)
  local y = scopes.call(is_scoped, function()
    return through_head(self, x, call, ctx), ctx
  end)
  if is_own and is_scoped then
    x:free()
  end
  return y, ctx
end

---The logits of the next token at each position or, with `labels`, their loss.
---@param ids gk.Integers [batch, length], from 0
---@param options? gk.ModelCall
---@return gk.Tensor result [batch, length, vocabulary], or the loss in f32
---@return table ctx whose `blocks[i].mlp` is the ctx of that layer
function Decoder:forward(ids, options, ...)
  check.arity(self.name, options, ...)
  local tensor = matrix(self.name, "ids", ids)
  local call = read_call(self, tensor, options)
  return forward(self, ids, tensor, call)
end

local function backward(self, ctx, dy)
  local dx = ctx.loss and loss.backward(self.head, ctx.loss, dy) or self.head:backward(ctx.head, dy)
  dx = self.norm:backward(ctx.norm, times(dx, self.logit_scale))
  if ctx.shape then
    dx = dx:pad({ 0, 0, ctx.shape[2] - 1, 0 })
  end
  dx = scopes.chain(self.blocks, -1, dx, false, function(block, i, grad)
    return (block:backward(ctx.blocks[i], grad))
  end)
  dx = times(dx, self.embedding_scale)
  self.embed:backward(ctx.embed, ctx.is_trained and dx * ctx.is_trained or dx)
end

---Adds to the parameters' gradients. It returns nothing, since ids have none.
---@param ctx table
---@param dy gk.Tensor|number the gradient of the logits, or of the loss
function Decoder:backward(ctx, dy)
  if type(ctx) ~= "table" or type(ctx.blocks) ~= "table" then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  elseif not (ctx.loss and type(dy) == "number") then
    check.tensor(self.name, "dy", dy)
  end
  scopes.call(scopes.is_built_in(self), backward, self, ctx, dy)
end

scopes.parts[Decoder.forward] = function(self)
  return { self.embed, self.norm, self.head, table.unpack(self.blocks) }
end

-- ---- The rest ----

local PAGED_OPTIONS = {
  layout = CALL_OPTIONS.layout,
  per = { check.choice("head", "kv_head") },
  last = CALL_OPTIONS.last,
}

---Runs the step that a paged cache has reserved, with `advance`, and gives its tokens' logits.
---@param ids gk.Integers [rows, count]
---@param cache gk.PagedCache with a layer for each block, and the model's `windows`
---@param options? {layout: gk.Layout?, per: ("head"|"kv_head")?, last: boolean?}
---@return gk.Tensor logits [rows, count, vocabulary]
function Decoder:decode_paged(ids, cache, options, ...)
  local who, paged = "decode_paged", internal.load("models/paged")
  check.arity(who, options, ...)
  guards.layer(internal.check_module(who, "self", self))
  local call = check.options(who, options, PAGED_OPTIONS)
  paged.check_step(who, self, matrix(who, "ids", ids), cache)
  local _ <close> = internal.paged_cache.undo_on_error(cache)
  return paged.pass(self, cache, call)(ids)
end

---Continues each prompt, and returns an array of the new ids for each.
---@param prompts integer[][] of any lengths
---@param options? gk.GenerateOptions
---@return integer[][]
function Decoder:generate(prompts, options, ...)
  check.arity("generate", options, ...)
  internal.check_module("generate", "self", self)
  return internal.load("models/generate")(self, prompts, options)
end

---Writes a folder that gk.models.load and transformers read. Adapters are saved merged.
---@param folder string it is created if need be
---@param options? gk.ModelSaveOptions
function Decoder:save(folder, options, ...)
  check.arity("save", options, ...)
  internal.load("models/save")(internal.check_module("save", "self", self), folder, options)
end

function Decoder:__quantizer(who, format)
  local c = internal.load("models/config").copy(who, check.table(who, "config", self.config))
  return internal.load("models/quantization").quantizer(self, c, format)
end

function Decoder:settings(...)
  check.arity("settings", self, ...)
  return common.settings({ tostring(self.config.model_type) }, {
    embedding_scale = self.embedding_scale ~= 1 and self.embedding_scale or nil,
    logit_scale = self.logit_scale ~= 1 and self.logit_scale or nil,
  })
end

return Decoder
