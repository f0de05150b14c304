-- GroupNorm of images, with an optional SiLU: gk.group_norm with a weight and a bias of its own.
local gk, internal = ...
local check = internal.load("check")
local common = internal.load("nn/common")

local ACTIVATIONS = { [""] = "", silu = "silu", swish = "silu" }
local activation = check.reader('"silu", "swish" or ""', function(value)
  return type(value) == "string" and ACTIVATIONS[value:lower()]
end)

---@class gk.GroupNormLayerOptions: gk.GroupNormOptions
---@field affine? boolean whether there are a weight and a bias; true by default
---@field dtype? string
---@field device? string

---@class gk.GroupNorm: gk.Module
---@field weight gk.Tensor? [channels]
---@field bias gk.Tensor? [channels]
---@field n_groups integer
---@field channels integer
---@field eps number
---@field act string
---@field format string
---@field algo string
local GroupNorm =
  common.layer("GroupNorm", { inputs = 1, optional = { weight = true, bias = true } })

---@param n_groups integer
---@param channels integer
---@param options? gk.GroupNormLayerOptions
function GroupNorm:init(n_groups, channels, options, ...)
  check.arity("GroupNorm", options, ...)
  self.n_groups = check.count(self.name, "n_groups", n_groups)
  self.channels = check.size(self.name, "channels", channels)
  if self.channels % self.n_groups ~= 0 then
    check.fail(self.name, "n_groups must divide the %d channels, got %d", channels, n_groups)
  end
  local chosen, placement = common.options(self, options, {
    eps = { check.non_negative, 1e-5 },
    affine = { check.boolean, true },
    act = { activation, "" },
    format = { check.choice("nhwc", "nchw"), "nhwc" },
    algo = { check.choice("auto", "one_pass", "two_pass"), "auto" },
  })
  self.eps, self.format, self.algo = chosen.eps, chosen.format, chosen.algo
  self.act = ACTIVATIONS[chosen.act:lower()]
  if chosen.affine then
    self:add_parameter("weight", gk.ones({ self.channels }, placement))
    self:add_parameter("bias", gk.zeros({ self.channels }, placement))
  end
end

---@param x gk.Tensor
---@return gk.Tensor y
---@return any ctx
function GroupNorm:forward(x)
  local shape, planar = check.tensor(self.name, "x", x):shape(), self.format == "nchw"
  if #shape < 2 or shape[planar and 2 or #shape] ~= self.channels then
    local form = (planar and "[N, %d, ...]" or "[N, ..., %d]"):format(self.channels)
    check.fail(self.name, "x must have shape %s, got %s", form, check.shape_text(shape))
  end
  local options = { eps = self.eps, act = self.act, format = self.format, algo = self.algo }
  return gk.group_norm.forward(x, self.n_groups, self.weight, self.bias, options)
end

---@param ctx any
---@param dy gk.Tensor
---@return gk.Tensor dx
function GroupNorm:backward(ctx, dy)
  return (gk.group_norm.backward_into(ctx, dy, nil, self:grad("weight"), self:grad("bias")))
end

function GroupNorm:settings(...)
  check.arity("settings", self, ...)
  return common.settings({ self.n_groups, self.channels }, {
    eps = self.eps,
    affine = self.weight ~= nil,
    act = self.act ~= "" and self.act or nil,
    format = self.format,
    algo = self.algo ~= "auto" and self.algo or nil,
  }, self.weight)
end

return GroupNorm
