local gk = require("gk")
local support = require("support")

local nn, close, noise, refuses = gk.nn, support.close, support.noise, support.refuses
local names = support.parameter_names

-- As after some training.
local function disturbed(layer)
  for _, p in ipairs(layer:parameters()) do
    p.value:copy_(noise(p.value:shape()) / 2)
  end
  return layer
end

local function causal(rows)
  return gk.layout.causal({ rows = rows, block = 16 })
end

-- Each is a layer and the arguments of its forward.
local function cases()
  return {
    { nn.Linear(4, 3), noise({ 2, 3, 4 }) },
    { nn.GroupedLinear(4, 3, 3), noise({ 5, 4 }), { 2, 0, 3 } },
    { nn.GroupedLinear(4, 3, 3, { act = "gelu" }), noise({ 5, 4 }), { 2, 0, 3 } },
    { nn.Attention(8, 2, { kv_heads = 1, bias = true }), noise({ 1, 5, 8 }), causal(5) },
    {
      nn.Sequential(nn.Linear(4, 4), gk.tanh, nn.RMSNorm(4), nn.GroupedLinear(4, 2, 2)),
      noise({ 5, 4 }),
      { 1, 4 },
    },
  }
end

support.on_each_device("LoRA", function()
  before_each(function()
    math.randomseed(5)
    gk.seed(5)
  end)

  it("adds alpha / rank times x lora_a^T lora_b^T", function()
    local layer = nn.LoRA(nn.Linear(2, 2, { bias = false }), { rank = 1, alpha = 3 })
    layer:load_state({
      weight = gk.tensor({ { 1, 0 }, { 0, 1 } }),
      lora_a = gk.tensor({ { 1, 2 } }),
      lora_b = gk.tensor({ { 1 }, { -2 } }),
    })
    assert.same({ 1 + 15, 2 - 30 }, layer(gk.tensor({ 1, 2 })):totable())
    assert.same({ { 4, 6 }, { -6, -11 } }, layer:merge().weight:totable())
  end)

  it("starts as the layer, has the gradients of finite differences, and merges", function()
    for _, case in ipairs(cases()) do
      local base = case[1]
      local text, before = tostring(base:freeze()), base(table.unpack(case, 2))
      local layer = nn.LoRA(base:unfreeze(), { rank = 2, alpha = 5 })
      close(layer(table.unpack(case, 2)), before)
      for _, name in ipairs(names(layer)) do
        assert.matches("lora_[ab]$", name)
      end
      assert.is_true(gk.gradcheck(disturbed(layer), table.unpack(case, 2)))
      assert.is_true(gk.gradcheck(layer:unfreeze(), table.unpack(case, 2)))
      local tuned = layer:freeze()(table.unpack(case, 2))
      assert.is_true((tuned - before):abs():max():item() > 0.05)
      assert.equal(base, layer:merge())
      assert.equal(text, tostring(base))
      close(base(table.unpack(case, 2)), tuned)
      close(layer:merge()(table.unpack(case, 2)), tuned)
    end
  end)

  it("renames no parameter, so that a base checkpoint loads around the adapters", function()
    local saved = nn.Attention(8, 2)
    local layer = nn.skip_init(function()
      return nn.LoRA(nn.Attention(8, 2), { targets = { "qkv" } })
    end)
    assert.same({ "qkv.lora_a", "qkv.lora_b" }, names(layer))
    refuses("qkv.lora_a", layer.load_state, layer, saved:state())
    refuses("weight has no values", layer.merge, layer)
    layer:load_state(saved:state(), { partial = true, assign = true })
    assert.same({ "qkv.lora_a", "qkv.lora_b" }, names(layer))
    local x = noise({ 1, 3, 8 })
    close(layer(x, causal(3)), saved(x, causal(3)))
  end)

  it("decodes through Attention's adapters", function()
    local layer, x = disturbed(nn.LoRA(nn.Attention(8, 2))), noise({ 1, 4, 8 })
    local cache = layer:cache(1, 4)
    layer:decode(x:narrow(2, 1, 3), causal(4), cache)
    close(layer:decode(x:narrow(2, 4, 1), causal(4), cache), layer(x, causal(4)):narrow(2, 4, 1))
  end)

  it("trains f32 adapters on a bf16 layer, which stays as it is", function()
    local base, x = nn.Linear(16, 16, { dtype = "bf16" }), noise({ 64, 16 }, "bf16")
    local target = base(x) + gk.matmul(x:narrow(2, 1, 1), noise({ 1, 16 }, "bf16"))
    local weight, layer = base.weight:totable(), nn.LoRA(base, { rank = 2 })
    local optimizer = gk.optim.AdamW(layer:parameters(), { lr = 0.03 })
    local function loss(model)
      return ((model(x) - target):to("f32") ^ 2):mean():item()
    end
    local first = loss(layer)
    local step = gk.capture(function()
      gk.scope(function()
        local y, ctx = layer:forward(x)
        layer:backward(ctx, y - target)
        optimizer:step()
        optimizer:zero_grad()
      end)
    end)
    for _ = 1, 100 do
      step()
    end
    assert.same(weight, base.weight:totable())
    assert.same({ "f32", "bf16" }, { layer.lora_a:dtype(), layer:merge().weight:dtype() })
    assert.is_true(loss(base) < first / 100)
  end)

  it("adapts a shared layer once, and merges without changing a tied table", function()
    local shared = nn.Linear(2, 2)
    local model = nn.Sequential(nn.Embedding(3, 2), shared, shared, nn.Linear(2, 3))
    model[4].weight = model[1].weight
    local table_before, layer = model[1].weight:totable(), disturbed(nn.LoRA(model))
    assert.same({ "2.lora_a", "2.lora_b", "4.lora_a", "4.lora_b" }, names(layer))
    local tuned = layer({ 0, 2 })
    close(layer:merge()({ 0, 2 }), tuned)
    assert.same(table_before, model[1].weight:totable())
    assert.is_true(rawequal(model[2], shared) and rawequal(model[3], shared))
  end)

  it("may be added in several rounds, and around or inside Recompute", function()
    local model = nn.Sequential(nn.Recompute(nn.Linear(2, 2)), nn.Linear(2, 2))
    nn.LoRA(model, { targets = { "1" }, rank = 1 })
    local layer = nn.LoRA(model, {
      targets = function(name)
        return name == "2"
      end,
    })
    assert.same({ "1.lora_a", "1.lora_b", "2.lora_a", "2.lora_b" }, names(layer))
    assert.is_true(gk.gradcheck(disturbed(layer), noise({ 3, 2 })))
    assert.is_nil(layer:merge():state()["1.lora_a"])
  end)

  it("explains wrong arguments, and then leaves the layer alone", function()
    local model = nn.Sequential(nn.Linear(2, 2))
    refuses("rank must be an integer of at least 1, got 0", nn.LoRA, model, { rank = 0 })
    refuses("layer must be a layer, got a table", nn.LoRA, nn.Linear)
    refuses("the RMSNorm has no Linear or GroupedLinear", nn.LoRA, nn.RMSNorm(2))
    refuses('GroupedLinear, got "q_proj"', nn.LoRA, model, { targets = { "1", "q_proj" } })
    assert.same({ "1.weight", "1.bias" }, names(model))
    refuses("no Linear or GroupedLinear to adapt", nn.LoRA, nn.LoRA(model[1]))
  end)
end)
