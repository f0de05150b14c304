-- A mixture of SwiGLU experts, each token going to a few of them: gk.moe with its parameters.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local common = internal.load("nn/common")
local fused = internal.load("nn/fused")
local sharded = internal.load("sharded")
local tree = internal.load("nn/tree")
local unset = internal.load("nn/unset")

---@class gk.MoE: gk.Module
---@field router gk.Tensor [n_experts, width]
---@field up gk.Tensor [n_experts, 2 hidden, width], with the gates' rows first
---@field down gk.Tensor [n_experts, width, hidden]
---@field top_k integer
---@field gate string
---@field balance number backward adds this many times the gradient of the balance loss
---@field parallel ("data"|"experts")? with "experts", up and down hold only this rank's
---@field router_bias gk.Tensor? [n_experts]
---@field choice_bias gk.Tensor? [n_experts], a buffer
---@field up_bias gk.Tensor? [n_experts, 2 hidden]
---@field down_bias gk.Tensor? [n_experts, width]
---@field shared gk.Module? the shared experts
---@field fp8 boolean? as for gk.moe
---@field tf32 boolean? likewise
---@field _uses table<string, true> the optional fields that it was made with. A subclass may have
---its own use for the other names
local MoE = common.layer("MoE", { inputs = 1, matrices = { "up", "down" } })

---@class gk.MoELoadOptions
---@field balance number?
---@field parallel ("data"|"experts")? what the ranks divide among them
---@field dtype string?
---@field device string?

---@class gk.MoEOptions: gk.MoELoadOptions
---@field top_k integer? 2 by default, or 1 if there is one expert
---@field gate gk.Gate?
---@field scale number? multiplies the routing weights
---@field expert_groups integer? as for gk.route
---@field top_groups integer? as for gk.route
---@field choice_bias boolean? adds a buffer that shifts the scores, for choosing only
---@field router_bias boolean?
---@field bias boolean? of the experts' two projections
---@field swiglu_alpha number? as for gk.experts, like the next two
---@field swiglu_limit number?
---@field swiglu_shift number?
---@field shared integer? the hidden size of a dense SwiGLU that every token passes too
---@field tf32 boolean? as for gk.moe, in the shared experts too

local parallel_kind = check.choice(table.unpack(internal.parallel_kinds))

-- Options that go to gk.moe as they are, if they are given.
local RULES = {
  scale = check.finite_positive,
  expert_groups = check.count,
  top_groups = check.count,
  swiglu_alpha = check.finite_positive,
  swiglu_limit = check.positive,
  swiglu_shift = check.finite,
}

-- The generator makes four numbers at a time, so draws of four experts continue each other.
local EXPERTS_PER_DRAW = 4

---This rank's rows of what common.uniform would give, with no room needed for the others'.
local function own_uniform(shape, fan_in, placement)
  local first, length = gk.dist.share(shape[1])
  if unset.is_skipping() then
    return sharded.mark(unset.new({ length, shape[2], shape[3] }, placement), shape[1])
  end
  local own = gk.empty({ length, shape[2], shape[3] }, placement)
  for at = 1, shape[1], EXPERTS_PER_DRAW do
    local count = math.min(EXPERTS_PER_DRAW, shape[1] - at + 1)
    local from, to = math.max(at, first), math.min(at + count, first + length)
    gk.scope(function()
      local drawn = common.uniform({ count, shape[2], shape[3] }, fan_in, placement)
      if from < to then
        own:narrow(1, from - first + 1, to - from):copy_(drawn:narrow(1, from - at + 1, to - from))
      end
    end)
  end
  return sharded.mark(own, shape[1])
end

---Under skip_init, reading `self.up` would give it memory.
local function add_biases(self, chosen, placement)
  local up, down = tree.field(self, "up"), tree.field(self, "down")
  local experts, total = tree.field(self, "router"):size(1), sharded.total_rows(up)
  local function add(name, shape, total_rows)
    self:add_parameter(name, sharded.mark(gk.zeros(shape, placement), total_rows))
    self._uses[name] = true
  end
  if chosen.router_bias then
    add("router_bias", { experts })
  end
  if chosen.bias then
    add("up_bias", { up:size(1), up:size(2) }, total)
    add("down_bias", { down:size(1), down:size(2) }, total)
  end
  if chosen.choice_bias then
    self:add_buffer("choice_bias", gk.zeros({ experts }, { device = placement.device }))
    self._uses.choice_bias = true
  end
end

---The router itself knows which groups will do.
local function check_groups(self, experts, chosen)
  local logits <close> = gk.empty({ 0, experts }, { device = "cpu" })
  local rules = { expert_groups = chosen.expert_groups, top_groups = chosen.top_groups }
  rules.top_k = chosen.top_k
  local succeeded, failure = pcall(gk.route, logits, rules)
  if not succeeded then
    check.fail(self.name, "%s", tostring(failure):gsub("^.-route: ", ""))
  end
end

---@param width integer
---@param hidden integer
---@param n_experts integer
---@param options? gk.MoEOptions
function MoE:init(width, hidden, n_experts, options, ...)
  check.arity("MoE", options, ...)
  width, hidden = check.size(self.name, "width", width), check.size(self.name, "hidden", hidden)
  local experts = check.count(self.name, "n_experts", n_experts)
  local known = {
    top_k = { check.count, math.min(2, experts) },
    gate = { check.choice(table.unpack(internal.gates)), "softmax" },
    balance = { check.non_negative, 0 },
    parallel = { parallel_kind },
    router_bias = { check.boolean },
    choice_bias = { check.boolean },
    bias = { check.boolean },
    shared = { check.count },
    tf32 = { check.boolean },
  }
  for name, reader in pairs(RULES) do
    known[name] = { reader }
  end
  local chosen, placement = common.options(self, options, known)
  if chosen.top_k > experts then
    check.fail(self.name, "top_k must be at most n_experts, %d, got %d", experts, chosen.top_k)
  elseif chosen.expert_groups or chosen.top_groups then
    check_groups(self, experts, chosen)
  end
  self.top_k, self.gate, self.balance = chosen.top_k, chosen.gate, chosen.balance
  self.parallel, self.tf32, self._uses = chosen.parallel, chosen.tf32, {}
  for name in pairs(RULES) do
    if chosen[name] then
      self[name], self._uses[name] = chosen[name], true
    end
  end
  local draw = chosen.parallel == "experts" and own_uniform or common.uniform
  self:add_parameter("router", common.uniform({ experts, width }, width, placement))
  self:add_parameter("up", draw({ experts, 2 * hidden, width }, width, placement))
  self:add_parameter("down", draw({ experts, width, hidden }, hidden, placement))
  add_biases(self, chosen, placement)
  if chosen.shared then
    local dense = { dtype = placement.dtype, device = placement.device, tf32 = chosen.tf32 }
    self.shared, self._uses.shared = gk.nn.SwiGLU(width, chosen.shared, dense), true
  end
end

---Reads the experts of one layer from a Hugging Face checkpoint.
---@param folder string
---@param layer string such as "model.layers.1"
---@param options? gk.MoELoadOptions the dtype is the checkpoint's by default
---@return gk.MoE
function MoE.load(folder, layer, options, ...)
  check.arity("MoE.load", options, ...)
  local who = "MoE.load"
  check.string(who, "folder", folder)
  check.string(who, "layer", layer)
  local chosen = check.options(who, options, {
    balance = { check.non_negative },
    parallel = { parallel_kind },
    dtype = { check.float_type },
    device = { check.string, gk.device() },
  })
  return internal.load("models/load").experts(folder, layer, chosen)
end

local function options_of(self)
  local options =
    { top_k = self.top_k, gate = self.gate, balance = self.balance, parallel = self.parallel }
  options.fp8, options.tf32 = common.fp8(self, self.down), common.tf32(self)
  for name in pairs(self._uses or {}) do
    options[name] = self[name]
  end
  return options
end

-- With shared experts the ctx is a table, which has the fields of gk.moe's too.
local SharedCtx = {
  __index = function(ctx, key)
    return key ~= "free" and ctx.routed[key] or nil
  end,
}

---@param x gk.Tensor [..., width]
---@return gk.Tensor y like x
---@return gk.Ctx ctx with ids, counts, balance_loss and logits
function MoE:forward(x)
  common.check_input(self, x, self.router:size(2))
  local up, down, options = self:cast("up", x), self:cast("down", x), options_of(self)
  local shared = options.shared
  options.shared = nil
  -- The op alone stores no hidden rows. Ranks must agree on which of the two they call.
  local is_unsaved = calls.mode() == "unsaved" and not self.parallel
  local op = is_unsaved and gk.moe or gk.moe.forward
  local y, routed = op(x, self.router, up, down, options)
  if not shared then
    return y, routed
  end
  local more, shared_ctx = shared:forward(x)
  y:add_(more)
  return y, routed and setmetatable({ routed = routed, shared = shared_ctx }, SharedCtx)
end

---@param ctx gk.Ctx
---@param dy gk.Tensor|gk.Tensor[] or an array of it and the gradient of ctx.logits
---@return gk.Tensor dx
function MoE:backward(ctx, dy)
  local uses, has_shared = self._uses or {}, getmetatable(ctx) == SharedCtx
  local dx = gk.moe.backward_into(
    has_shared and ctx.routed or ctx,
    dy,
    nil,
    self:grad("router"),
    self:grad("up"),
    self:grad("down"),
    uses.down_bias and self:grad("down_bias"),
    uses.router_bias and self:grad("router_bias"),
    uses.up_bias and self:grad("up_bias")
  )
  if has_shared then
    dx:add_(self.shared:backward(ctx.shared, type(dy) == "table" and dy[1] or dy))
  end
  return dx
end

-- In decoding, the shared experts add their result to that of the routed ones.
fused.makers[MoE] = function(self, dtype, norm, scale)
  local router, up, down, options = self.router, self.up, self.down, options_of(self)
  if self.parallel or unset.tensors[router] or not fused.are_in(dtype, up, down) then
    return nil
  end
  local shared = options.shared and fused.stage(options.shared, dtype, norm, scale)
  options.shared = nil
  local routed = fused.stage_of_op(function(x, all)
    return gk.moe(x, router, up, down, all)
  end, options, norm, scale)
  return shared and function(x, residual)
    return shared(x, routed(x, residual))
  end or routed
end

function MoE:settings(...)
  check.arity("settings", self, ...)
  local sizes = { self.down:size(2), self.down:size(3), self.router:size(1) }
  local options = options_of(self)
  options.bias = options.up_bias and true
  options.router_bias = options.router_bias and true
  options.choice_bias = options.choice_bias and true
  options.up_bias, options.down_bias, options.shared = nil, nil, nil
  return common.settings(sizes, options, self.down)
end

return MoE
