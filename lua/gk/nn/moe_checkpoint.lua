-- Reads one expert layer from a Hugging Face checkpoint, in the form that gk.moe takes.
local gk, internal = ...
local check = internal.load("check")

local WHO = "MoE.load"

---How a checkpoint names an expert block's tensors. An architecture may have several: transformers
---5 fuses the experts in memory, and saves them so with save_original_format=False.
---@class gk.MoENaming
---@field block string inside the layer; the other names are inside the block
---@field router string
---@field up string all experts in one tensor
---@field down string
---@field each string[]? the gate, value and down matrices of an expert that is stored by itself

---@return gk.MoENaming
local function naming(block, router, each)
  local up, down = "experts.gate_up_proj", "experts.down_proj"
  return { block = block, router = router, up = up, down = down, each = each }
end

local MLP = naming("mlp", "gate.weight", { "gate_proj", "up_proj", "down_proj" })
local MIXTRAL = naming("block_sparse_moe", "gate.weight", { "w1", "w3", "w2" })
local GRANITE = {
  block = "block_sparse_moe",
  router = "router.layer.weight",
  up = "input_linear.weight",
  down = "output_linear.weight",
}

-- By model_type. `top_k` is the default of num_experts_per_tok. Those that do not always
-- renormalise the chosen experts' weights have norm_topk_prob, which is false by default.
local ARCHITECTURES = {
  granitemoe = { GRANITE, naming(GRANITE.block, "router.weight"), top_k = 2, renormalises = true },
  mixtral = { MIXTRAL, MLP, top_k = 2, renormalises = true },
  olmoe = { MLP, top_k = 8 },
  qwen3_moe = { MLP, top_k = 8 },
}

local QUANTISATION_KEYS = { "quantization_config", "compression_config", "quantization" }

local known_architecture = check.choice(table.unpack(check.sorted_keys(ARCHITECTURES)))
local swiglu_activation = check.choice("silu", "swish")

---Raises a reader's error as this function's own, at the caller's line.
local function relay(succeeded, result)
  if not succeeded then
    check.fail(WHO, "%s", tostring(result):gsub("^json%.", ""):gsub("^load: ", ""))
  end
  return result
end

-- ---- config.json ----

local function refuse_quantised(path, config)
  for _, key in ipairs(QUANTISATION_KEYS) do
    if config[key] then
      local method = type(config[key]) == "table" and config[key].quant_method or key
      check.fail(WHO, "%s: the checkpoint is quantised (%s); use a float one", path, method)
    end
  end
end

---@return gk.MoENaming[] namings
---@return integer top_k
---@return string gate
local function read_config(folder)
  local path = folder .. "/config.json"
  local config = check.table(WHO, path, relay(pcall(gk.json.load, path, { omit_null = true })))
  local function field(reader, key, default)
    return reader(WHO, path .. ": " .. key, config[key] == nil and default or config[key])
  end
  local architecture = ARCHITECTURES[field(known_architecture, "model_type")]
  refuse_quantised(path, config)
  field(swiglu_activation, "hidden_act", "silu")
  local renormalises = architecture.renormalises
    or config.norm_topk_prob ~= nil and field(check.boolean, "norm_topk_prob")
  local top_k = field(check.count, "num_experts_per_tok", architecture.top_k)
  return architecture, top_k, renormalises and "softmax" or "softmax_all"
end

-- ---- Finding the block ----

local function has_tensor(folder, name)
  return relay(pcall(gk.inspect, folder, { only = { name } }))[name] ~= nil
end

---The naming whose router the layer has, and what its block's names start with.
---@return gk.MoENaming
---@return string
local function find_block(folder, layer, namings)
  local routers = {}
  for i, names in ipairs(namings) do
    local prefix = layer .. "." .. names.block .. "."
    routers[i] = prefix .. names.router
    if has_tensor(folder, routers[i]) then
      return names, prefix
    end
  end
  if has_tensor(folder, layer .. ".mlp.down_proj.weight") then
    check.fail(WHO, "%s: %s is a dense layer, with no experts", folder, layer)
  end
  return check.fail(WHO, "%s: there is no tensor %s", folder, table.concat(routers, " or "))
end

-- ---- The block's tensors, which wait on the CPU until they are taken ----

---@class gk.StoredBlock
---@field folder string
---@field prefix string
---@field tensors table<string, gk.Tensor> those not yet taken, by full name
local Block = {}
Block.__index = Block

---@param name string inside the block
---@param rank integer
---@return gk.Tensor
function Block:find(name, rank)
  local t = self.tensors[self.prefix .. name]
  if not t then
    check.fail(WHO, "%s: there is no tensor %s%s", self.folder, self.prefix, name)
  end
  local place = self.folder .. ": " .. self.prefix .. name
  if not t:dtype():find("f%d") then
    check.fail(WHO, "%s is quantised (%s); use a float checkpoint", place, t:dtype())
  elseif #t:shape() ~= rank then
    check.fail(WHO, "%s must have %d axes, got shape %s", place, rank, check.shape_text(t:shape()))
  end
  return t
end

---Removes a tensor of this shape from the block.
---@param name string
---@param shape integer[]
---@return gk.Tensor
function Block:take(name, shape)
  local t = self:find(name, #shape)
  local got, wanted = check.shape_text(t:shape()), check.shape_text(shape)
  if got ~= wanted then
    check.fail(
      WHO,
      "%s: %s must have shape %s, got %s",
      self.folder,
      self.prefix .. name,
      wanted,
      got
    )
  end
  self.tensors[self.prefix .. name] = nil
  return t
end

---A scale or a bias that was passed over would make the results silently wrong.
function Block:refuse_the_rest()
  local name = check.sorted_keys(self.tensors)[1]
  if name then
    local cause = name:find("scale") and "is the scale of a quantised weight"
      or "has no place in MoE"
    check.fail(WHO, "%s: %s %s", self.folder, name, cause)
  end
end

---The experts to keep are `own.length` from `own.first` on.
local function take_fused(block, names, experts, width, placement, own)
  local hidden = block:find(names.down, 3):size(3)
  local up = block:take(names.up, { experts, 2 * hidden, width })
  local function kept(t)
    if own.length == experts then
      return t:to(placement)
    end
    local part = t:narrow(1, own.first, own.length)
    local copy = gk.empty(part:shape(), placement)
    copy:copy_(part)
    return copy
  end
  return kept(up), kept(block:take(names.down, { experts, width, hidden }))
end

local function take_each(block, names, experts, width, placement, own)
  local function name(expert, part)
    return ("experts.%d.%s.weight"):format(expert - 1, names.each[part])
  end
  local hidden = block:find(name(1, 1), 2):size(1)
  local up = gk.empty({ own.length, 2 * hidden, width }, placement)
  local down = gk.empty({ own.length, width, hidden }, placement)
  local shapes = { { hidden, width }, { hidden, width }, { width, hidden } }
  for e = 1, experts do
    local at = e - own.first + 1
    for part, shape in ipairs(shapes) do
      local source = block:take(name(e, part), shape)
      if at >= 1 and at <= own.length then
        local target = part == 3 and down[at] or up[at]:narrow(1, (part - 1) * hidden + 1, hidden)
        target:copy_(source)
      end
      source:free()
    end
  end
  return up, down
end

---The dtype of the experts: a router may be kept in a wider one.
local function stored_dtype(block)
  local largest
  for _, name in ipairs(check.sorted_keys(block.tensors)) do
    local t = block.tensors[name]
    largest = largest and largest:numel() >= t:numel() and largest or t
  end
  return largest and largest:dtype()
end

---@param folder string
---@param layer string
---@param options {dtype: string?, device: string, parallel: string?}
---@return {router: gk.Tensor, up: gk.Tensor, down: gk.Tensor, top_k: integer, gate: string}
return function(folder, layer, options)
  local namings, top_k, gate = read_config(folder)
  local names, prefix = find_block(folder, layer:gsub("%.$", ""), namings)
  local tensors = relay(pcall(gk.load, folder, { only = prefix, device = "cpu" }))
  local block = setmetatable({ folder = folder, prefix = prefix, tensors = tensors }, Block)

  local router = block:take(names.router, block:find(names.router, 2):shape())
  local experts, width = table.unpack(router:shape())
  if top_k > experts then
    check.fail(
      WHO,
      "%s: num_experts_per_tok is %d, but there are %d experts",
      folder,
      top_k,
      experts
    )
  end
  local placement = { dtype = options.dtype or stored_dtype(block), device = options.device }
  local is_fused = not names.each or tensors[prefix .. names.up] or tensors[prefix .. names.down]
  local own = { first = 1, length = experts }
  if options.parallel == "experts" then
    own.first, own.length = gk.dist.share(experts)
  end
  local take = is_fused and take_fused or take_each
  local up, down = take(block, names, experts, width, placement, own)
  block:refuse_the_rest()
  -- Rounding the router would send some tokens to other experts.
  placement.dtype = router:dtype() == placement.dtype and placement.dtype or "f32"
  return { router = router:to(placement), up = up, down = down, top_k = top_k, gate = gate }
end
