-- A decoder's pass over the next tokens of the sequences in a paged cache. A plain block is four
-- ops: three for its attention, and one for its experts.
local gk, internal = ...
local Attention = internal.load("nn/attention")
local attention = internal.load("nn/attention_paged")
local Block = internal.load("models/block")
local check = internal.load("check")
local Decoder = internal.load("models/decoder")
local fused = internal.load("nn/fused")
local scopes = internal.load("models/scopes")

local paged = {}

local function behaves_as(class, layer)
  return layer.forward == class.forward
    and layer.decode == class.decode
    and layer.cache == class.cache
end

---What keeps a model off a paged cache, if anything does.
---@param model gk.Model
---@return string?
function paged.obstacle(model)
  for i, outer in ipairs(model.blocks) do
    local block = scopes.unwrapped(outer)
    if not behaves_as(Block, block) then
      return ("blocks[%d] is a script's own"):format(i)
    end
    local layer = scopes.unwrapped(block.attention)
    local why = not behaves_as(Attention, layer) and "is a script's own"
      or attention.obstacle(layer)
    if why then
      return ("blocks[%d].attention %s"):format(i, why)
    end
  end
  return model.forward ~= Decoder.forward and "its forward is a script's own" or nil
end

---How a cache's layers differ from a model's, if they do.
---@param model gk.Model
---@param cache gk.PagedCache
---@return string?
function paged.mismatch(model, cache)
  local pools = cache._pool_of
  if #pools ~= #model.blocks then
    return ("the cache has %d layers, but the model has %d"):format(#pools, #model.blocks)
  end
  for i, pool in ipairs(pools) do
    if pool.window ~= (model.windows[i] or nil) then
      local format = "windows[%d] is %s in the cache, but %s in the model"
      return format:format(i, pool.window or false, model.windows[i] or false)
    end
  end
end

---Refuses what does not fit, before the lengths advance.
---@param who string
---@param model gk.Model
---@param ids gk.Tensor
---@param cache any
function paged.check_step(who, model, ids, cache)
  local step = attention.a_cache(who, "cache", cache)._step
  if paged.obstacle(model) then
    check.fail(who, "the model cannot use a paged cache, since %s", paged.obstacle(model))
  elseif paged.mismatch(model, cache) then
    check.fail(who, "%s", paged.mismatch(model, cache))
  elseif step and (ids:size(1) ~= #step.counts or ids:size(2) ~= step.count) then
    local format = "ids must have shape [%d, %d], as the step was reserved, got %s"
    check.fail(who, format, #step.counts, step.count, check.shape_text(ids:shape()))
  end
end

local function last_of(x)
  return x:size(2) == 1 and x or x:narrow(2, x:size(2), 1)
end

local function block_pass(block, like, place)
  place.norm, place.scale = block.attention_norm, block.residual_scale
  local attend = attention.stage(scopes.unwrapped(block.attention), like, place)
  local mlp = fused.stage(block.mlp, like:dtype(), block.mlp_norm, block.residual_scale)
  return function(x, is_last_only)
    local h = attend(x, x)
    h = is_last_only and last_of(h) or h
    return mlp(h, h)
  end
end

---The scale comes before the head, and may pass only a linear one with no bias.
local function head_pass(model, dtype)
  local head = scopes.unwrapped(model.head)
  local is_linear = head.forward == gk.nn.Linear.forward and not head.bias
  if model.logit_scale == 1 or is_linear then
    return fused.stage(model.head, dtype, model.norm, model.logit_scale)
  end
  return function(x)
    return model.head(model.norm(x) * model.logit_scale)
  end
end

---Makes the function from a step's ids to its logits. That looks at each layer once, in its first
---call, so later ones cost the host little.
---@param model gk.Model with no obstacle
---@param cache gk.PagedCache
---@param call {layout: gk.Layout?, per: string?, last: boolean?}
---@return fun(ids: gk.Integers): gk.Tensor
function paged.pass(model, cache, call)
  local blocks, passes, built_in, head = { table.unpack(model.blocks) }, {}, {}, nil
  for i, block in ipairs(blocks) do
    built_in[i] = scopes.is_built_in(block)
  end
  local function through(block, i, x)
    local place = not passes[i]
      and { cache = cache, index = i, layout = call.layout, per = call.per }
    passes[i] = passes[i] or block_pass(scopes.unwrapped(block), x, place)
    return passes[i](x, call.last and i == #blocks)
  end
  local function pass(ids)
    local x = model.embed(ids)
    x = model.embedding_scale == 1 and x or x * model.embedding_scale
    cache:advance()
    x = scopes.chain(blocks, 1, x, false, through, built_in)
    head = head or head_pass(model, x:dtype())
    return head(call.last and last_of(x) or x)
  end
  return scopes.is_built_in(model) and function(ids)
    return gk.scope(pass, ids)
  end or pass
end

return paged
