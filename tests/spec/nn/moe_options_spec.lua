-- gk.nn.SwiGLU, and the options that gk.nn.MoE has for today's models.
local gemm = require("support.gemm")
local gk = require("gk")
local support = require("support")

local case, close, fails, nn = gemm.case, support.close, support.fails, gk.nn

local function full_layer()
  local layer = nn.MoE(4, 3, 6, {
    gate = "sigmoid",
    scale = 2.5,
    expert_groups = 3,
    top_groups = 2,
    choice_bias = true,
    router_bias = true,
    bias = true,
    swiglu_alpha = 1.702,
    swiglu_limit = 7,
    swiglu_shift = 1,
    shared = 5,
  })
  layer.choice_bias:copy_(gk.tensor({ 3, 0, 9, 6, 12, 15 }))
  for _, name in ipairs({ "router_bias", "up_bias", "down_bias" }) do
    layer[name]:copy_(gk.randn(layer[name]:shape()))
  end
  return layer
end

support.on_each_device("gk.nn.SwiGLU", function()
  case("is down(silu(gate) value), with its gradients", function()
    local layer, x = nn.SwiGLU(4, 3, { bias = true }), gk.randn({ 2, 5, 4 })
    local h = layer.up(x)
    close(layer(x), layer.down(h:narrow(3, 1, 3):silu() * h:narrow(3, 4, 3)))
    assert.is_true(gk.gradcheck(layer, x))
    assert.equal(2, #nn.SwiGLU(4, 3):parameters())
  end)
end)

support.on_each_device("gk.nn.MoE with every option", function()
  case("is gk.moe plus the shared experts", function()
    local layer, x = full_layer(), gk.randn({ 7, 4 })
    local options = { top_k = 2, gate = "sigmoid", scale = 2.5, expert_groups = 3, top_groups = 2 }
    options.swiglu_alpha, options.swiglu_limit, options.swiglu_shift = 1.702, 7, 1
    for _, name in ipairs({ "router_bias", "choice_bias", "up_bias", "down_bias" }) do
      options[name] = layer[name]
    end
    local want, want_ctx = gk.moe.forward(x, layer.router, layer.up, layer.down, options)
    local y, ctx = layer:forward(x)
    close(y, want + layer.shared(x))
    close(layer(x), y, 0)
    for _, name in ipairs({ "ids", "counts", "balance_loss", "logits" }) do
      close(ctx[name], want_ctx[name], 0)
    end
    close(select(2, nn.Recompute(layer):forward(x)).counts, ctx.counts, 0)
    assert.is_true(gk.gradcheck(layer, x))
  end)

  case("trains a z-loss through ctx.logits", function()
    local Penalised = nn.Module:extend("Penalised")
    Penalised.uses_ctx = true
    function Penalised:init()
      self.experts = full_layer()
    end
    function Penalised:forward(x)
      local y, experts = self.experts:forward(x)
      local z, lse = gk.logsumexp.forward(experts.logits, 2)
      return y + (z * z):unsqueeze(2), { experts = experts, z = z, lse = lse }
    end
    function Penalised:backward(ctx, dy)
      local dlogits = gk.logsumexp.backward(ctx.lse, 2 * ctx.z * dy:sum(2))
      return self.experts:backward(ctx.experts, { dy, dlogits })
    end
    assert.is_true(gk.gradcheck(Penalised(), gk.randn({ 5, 4 })))
  end)

  case("stores the choice's bias, and does not train it", function()
    local layer, names = full_layer(), {}
    for i, parameter in ipairs(layer:parameters()) do
      names[i] = parameter.name
    end
    local want = "router up down router_bias up_bias down_bias shared.up.weight shared.down.weight"
    assert.equal(want, table.concat(names, " "))
    assert.equal(layer.choice_bias, layer:state().choice_bias)
    assert.matches("bias = true, choice_bias = true, expert_groups = 3", tostring(layer), 1, true)
  end)

  case("ignores such fields of a layer that was made without them", function()
    local layer, x = nn.MoE(4, 3, 6), gk.randn({ 7, 4 })
    local want = layer(x)
    layer.scale, layer.shared = 3, nn.Linear(4, 4)
    close(layer(x), want, 0)
  end)

  case("refuses groups that do not fit", function()
    fails(function()
      nn.MoE(4, 3, 6, { expert_groups = 4, top_groups = 2 })
    end, "MoE: expert_groups must be from 1 to 64 and divide the 6 experts, got 4")
  end)
end)
