-- A mixture of SwiGLU experts, each token going to a few of them: gk.moe with its parameters.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local common = internal.load("nn/common")
local sharded = internal.load("sharded")
local unset = internal.load("nn/unset")

---@class gk.MoE: gk.Module
---@field router gk.Tensor [n_experts, width]
---@field up gk.Tensor [n_experts, 2 hidden, width], with the gates' rows first
---@field down gk.Tensor [n_experts, width, hidden]
---@field top_k integer
---@field gate string
---@field balance number backward adds this many times the gradient of the balance loss
---@field parallel ("data"|"experts")? with "experts", up and down hold only this rank's
local MoE = common.layer("MoE", { inputs = 1 })

---@class gk.MoELoadOptions
---@field balance number?
---@field parallel ("data"|"experts")? what the ranks divide among them
---@field dtype string?
---@field device string?

---@class gk.MoEOptions: gk.MoELoadOptions
---@field top_k integer? 2 by default, or 1 if there is one expert
---@field gate ("softmax"|"softmax_all"|"sigmoid")?

local parallel_kind = check.choice(table.unpack(internal.parallel_kinds))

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

---@param width integer
---@param hidden integer
---@param n_experts integer
---@param options? gk.MoEOptions
function MoE:init(width, hidden, n_experts, options, ...)
  check.arity("MoE", options, ...)
  width, hidden = check.size(self.name, "width", width), check.size(self.name, "hidden", hidden)
  local experts = check.count(self.name, "n_experts", n_experts)
  local chosen, placement = common.options(self, options, {
    top_k = { check.count, math.min(2, experts) },
    gate = { check.choice(table.unpack(internal.gates)), "softmax" },
    balance = { check.non_negative, 0 },
    parallel = { parallel_kind },
  })
  if chosen.top_k > experts then
    check.fail(self.name, "top_k must be at most n_experts, %d, got %d", experts, chosen.top_k)
  end
  self.top_k, self.gate, self.balance = chosen.top_k, chosen.gate, chosen.balance
  self.parallel = chosen.parallel
  local draw = chosen.parallel == "experts" and own_uniform or common.uniform
  self:add_parameter("router", common.uniform({ experts, width }, width, placement))
  self:add_parameter("up", draw({ experts, 2 * hidden, width }, width, placement))
  self:add_parameter("down", draw({ experts, width, hidden }, hidden, placement))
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
  local stored = gk.scope(internal.load("nn/moe_checkpoint"), folder, layer, chosen)
  chosen.top_k, chosen.gate = stored.top_k, stored.gate
  -- With a width of 0, no time or memory goes on first values.
  local moe = MoE(0, 0, stored.router:size(1), chosen)
  for _, name in ipairs({ "router", "up", "down" }) do
    moe:add_parameter(name, sharded.mark(stored[name], sharded.total_rows(moe[name])))
  end
  return moe
end

local function routing_options(self)
  return { top_k = self.top_k, gate = self.gate, balance = self.balance, parallel = self.parallel }
end

---@param x gk.Tensor [..., width]
---@return gk.Tensor y like x
---@return gk.Ctx ctx with ids, counts and balance_loss
function MoE:forward(x)
  common.check_input(self, x, self.router:size(2))
  local up, down = self:cast("up", x), self:cast("down", x)
  -- The op alone stores no hidden rows. Ranks must agree on which of the two they call.
  local is_unsaved = calls.mode() == "unsaved" and not self.parallel
  local op = is_unsaved and gk.moe or gk.moe.forward
  return op(x, self.router, up, down, routing_options(self))
end

---@param ctx gk.Ctx
---@param dy gk.Tensor
---@return gk.Tensor dx
function MoE:backward(ctx, dy)
  return (
    gk.moe.backward_into(ctx, dy, nil, self:grad("router"), self:grad("up"), self:grad("down"))
  )
end

function MoE:settings(...)
  check.arity("settings", self, ...)
  local sizes = { self.down:size(2), self.down:size(3), self.router:size(1) }
  return common.settings(sizes, routing_options(self), self.down)
end

return MoE
