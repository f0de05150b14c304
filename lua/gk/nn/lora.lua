-- Low-rank adaptation: y = layer(x) + alpha / rank * x lora_a^T lora_b^T, with the layer frozen.
-- Around a Linear or a GroupedLinear, a LoRA is that adapter. Around any other layer it has no
-- parameters of its own, and puts an adapter around each such layer inside.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")
local gradients = internal.load("nn/gradients")
local GroupedLinear = internal.load("nn/grouped_linear")
local Linear = internal.load("nn/linear")
local protocol = internal.load("protocol")
local quantizing = internal.load("nn/quantizing")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

---@class gk.LoRA: gk.Module
---@field layer gk.Module
---@field rank integer
---@field alpha number
---@field lora_a gk.Tensor? [rank, in_features], after the groups if there are any
---@field lora_b gk.Tensor? [out_features, rank], likewise
local LoRA = common.wrapper("LoRA")
protocol.built_in[LoRA] = true

---@class gk.LoRAOptions
---@field rank integer? 8 by default
---@field alpha number? the rank by default
---@field dtype string? of the adapters; f32 by default
---@field targets (string[]|function)? endings of layers' names, or a test of a name and a layer

local OPTIONS = {
  rank = { check.count, 8 },
  alpha = { check.finite_positive },
  dtype = { check.float_type, "f32" },
  targets = { quantizing.targets },
}

local function is_a(layer, wanted)
  local class = tree.is_layer(layer) and getmetatable(layer)
  while class and class ~= wanted do
    class = getmetatable(class).__index
  end
  return class == wanted
end

local function is_adaptable(layer)
  return is_a(layer, Linear) or is_a(layer, GroupedLinear)
end

local function is_adapter(layer)
  return is_a(layer, LoRA) and tree.field(layer, "lora_a") ~= nil
end

-- ---- Making ----

local function ends_in(name, ending)
  return name == ending or name:sub(-#ending - 1) == "." .. ending
end

---The mounts of the layers to adapt. One that is picked under any name is adapted under all.
local function find_targets(who, root, targets)
  local mounts, picked, is_used = tree.mounts(root), {}, {}
  local endings = type(targets) == "table" and check.array(who, "targets", targets) or {}
  for _, mount in ipairs(mounts) do
    if is_adaptable(mount.layer) and not is_adapter(mount.container) then
      local is_picked = not targets
        or type(targets) == "function" and targets(mount.name, mount.layer)
      for i, ending in ipairs(endings) do
        if ends_in(mount.name, check.string(who, ("targets[%d]"):format(i), ending)) then
          is_picked, is_used[i] = true, true
        end
      end
      picked[mount.layer] = picked[mount.layer] or is_picked
    end
  end
  for i, ending in ipairs(endings) do
    if not is_used[i] then
      local format = "targets[%d] must end the name of a Linear or a GroupedLinear, got %s"
      check.fail(who, format, i, check.describe(ending))
    end
  end
  local found = {}
  for _, mount in ipairs(mounts) do
    found[#found + 1] = picked[mount.layer] and not is_adapter(mount.container) and mount or nil
  end
  if #found == 0 then
    check.fail(who, "the %s has no Linear or GroupedLinear to adapt", root.name)
  end
  return found
end

---Adapters that the layer has already stay as they are.
local function freeze_base(layer)
  for _, place in ipairs((tree.survey(layer))) do
    if not is_adapter(place.layer) then
      gradients.set_frozen(check.tensor(place.layer.name, tostring(place.key), place.value), true)
    end
  end
end

local function add_adapter(self, dtype)
  local weight = check.tensor(self.name, "weight", tree.field(self.layer, "weight"))
  local a_shape, b_shape = weight:shape(), weight:shape()
  local inputs, placement = a_shape[#a_shape], { dtype = dtype, device = weight:device() }
  a_shape[#a_shape - 1], b_shape[#b_shape] = self.rank, self.rank
  -- Even under skip_init, since the checkpoint that follows is the base model's.
  self:add_parameter("lora_a", common.draw_uniform(a_shape, inputs, placement))
  self:add_parameter("lora_b", gk.zeros(b_shape, placement))
end

---@param layer gk.Module a Linear, a GroupedLinear, or a layer with some inside
---@param options? gk.LoRAOptions
function LoRA:init(layer, options, ...)
  check.arity("LoRA", options, ...)
  common.a_layer(self.name, "layer", layer)
  local chosen = check.options(self.name, options, OPTIONS)
  self.rank, self.alpha = chosen.rank, chosen.alpha or chosen.rank
  self.layer = layer
  if is_adaptable(layer) then
    if chosen.targets then
      check.fail(self.name, "targets picks layers inside another, but layer is a %s", layer.name)
    end
    add_adapter(self, chosen.dtype)
    freeze_base(layer)
    return
  end
  -- Whatever can fail comes before the first change to the layer.
  local mounts, adapters = find_targets(self.name, layer, chosen.targets), {}
  for _, mount in ipairs(mounts) do
    if not adapters[mount.layer] then
      local adapter = tree.new_layer(LoRA)
      adapter.rank, adapter.alpha = self.rank, self.alpha
      adapter.layer = mount.layer
      add_adapter(adapter, chosen.dtype)
      adapters[mount.layer] = adapter
    end
  end
  freeze_base(layer)
  for _, mount in ipairs(mounts) do
    mount.container[mount.key] = adapters[mount.layer]
  end
end

-- ---- The two passes ----

---x times the transpose of a parameter, by group if there are `sizes`.
local function project(layer, name, x, sizes, bias)
  local weight = layer:cast(name, x)
  local options = { trans_b = true, bias = bias, fp8 = common.fp8(layer, weight) }
  options.tf32 = common.tf32(layer)
  if #weight:shape() == 3 then
    return gk.gmm.forward(x, weight, sizes, options)
  end
  return gk.matmul.forward(x, weight, options)
end

---@param x gk.Tensor
---@param ... any the further arguments of the layer's forward
---@return gk.Tensor y
---@return any ctx
function LoRA:forward(x, ...)
  local base = self.layer --[[@as gk.GroupedLinear]]
  if not is_adapter(self) then
    return base:forward(x, ...)
  end
  local sizes, ctx = ..., { layer = self, scale = self.alpha / self.rank }
  local y, low, update
  ctx.act = is_a(base, GroupedLinear) and base.act
  if ctx.act then -- the update comes before the activation, so that cannot be fused
    check.arity(base.name, ...)
    unset.check(base)
    common.check_input(base, x, base.weight:size(3))
    y, ctx.base = project(base, "weight", x, sizes, base.bias)
  else
    y, ctx.base = base:forward(x, ...)
  end
  low, ctx.a = project(self, "lora_a", x, sizes)
  update, ctx.b = project(self, "lora_b", ctx.scale == 1 and low or low * ctx.scale, sizes)
  y = update:add_(y)
  if ctx.act then
    y, ctx.activation = gk[ctx.act].forward(y)
  end
  return y, ctx
end

---@param ctx any
---@param dy gk.Tensor
---@return any ... dx, or whatever the layer's backward returns
function LoRA:backward(ctx, dy, ...)
  local base = self.layer
  if not is_adapter(self) then
    return base:backward(ctx, dy, ...)
  elseif type(ctx) ~= "table" or ctx.layer ~= self then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  end
  local product = is_a(base, GroupedLinear) and gk.gmm or gk.matmul
  local dx
  if ctx.act then
    dy = gk[ctx.act].backward(ctx.activation, dy)
    dx = gk.gmm.backward_into(ctx.base, dy, nil, base:grad("weight"), base:grad("bias"))
  else
    dx = base:backward(ctx.base, dy)
  end
  return gk.scope(function()
    local dlow = product.backward_into(ctx.b, dy, nil, self:grad("lora_b"))
    dlow = ctx.scale == 1 and dlow or dlow:mul_(ctx.scale)
    return product.backward_into(ctx.a, dlow, nil, self:grad("lora_a")):add_(dx)
  end)
end

-- ---- Merging ----

---In f32, with one rounding at the end. A quantised weight is widened for good: most of an update
---is smaller than the step between two codes, and would be lost.
local function merged_weight(adapter)
  local weight = adapter.layer.weight
  local sum = gk.matmul(adapter.lora_b:to("f32"), adapter.lora_a:to("f32"))
  sum:mul_(adapter.alpha / adapter.rank):add_(quantizing.widened(weight, "f32"))
  return sum:to(tree.float_type(weight))
end

internal.merged_weight = merged_weight -- for saving a model with its adapters in place

---The weight is a new tensor, so a layer that it was tied to keeps the old one. The adapter adds
---nothing from then on, in case some other layer still has it.
local function merge_one(adapter)
  adapter.layer.weight = gk.scope(merged_weight, adapter)
  adapter.lora_a, adapter.lora_b = nil, nil
end

---Adds each adapter's product to its layer's weight, takes the adapters out, and returns the layer
---that this one was put around. Its parameters stay frozen.
---@return gk.Module
function LoRA:merge(...)
  check.arity("merge", self, ...)
  if not is_a(self, LoRA) then
    check.fail("merge", "self must be a LoRA (call it with a colon), got %s", check.describe(self))
  end
  local mounts = tree.mounts(self)
  table.insert(mounts, 1, { layer = self })
  for _, mount in ipairs(mounts) do
    if is_adapter(mount.layer) then
      unset.check(mount.layer.layer)
    end
  end
  for i = #mounts, 1, -1 do -- the inner ones first
    local mount = mounts[i]
    if is_adapter(mount.layer) then
      merge_one(mount.layer)
    end
    if mount.container and is_a(mount.layer, LoRA) then
      mount.container[mount.key] = mount.layer.layer
    end
  end
  return self.layer
end

function LoRA:settings(...)
  check.arity("settings", self, ...)
  local text = ("rank = %d, alpha = %g"):format(self.rank, self.alpha)
  return is_adapter(self) and text .. ", dtype = " .. self.lora_a:dtype() or text
end

return LoRA
