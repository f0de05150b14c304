-- Layers whose weights are quantised: quantize and dequantize, freezing, states, moving and LoRA.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")
local close, refuses = support.close, support.refuses
local nn = gk.nn

local function dtypes_of(layer)
  local dtypes = {}
  for name, t in pairs(layer:state()) do
    dtypes[name] = t:dtype()
  end
  return dtypes
end

local function names_of(parameters)
  return support.array(#parameters, function(i)
    return parameters[i].name
  end)
end

local function mlp(options)
  return nn.Sequential(nn.Linear(32, 64, options), gk.gelu, nn.Linear(64, 32, options))
end

-- Each makes a layer, and gives the further arguments of its forward.
local LAYERS = {
  Linear = function()
    return nn.Linear(32, 200)
  end,
  GroupedLinear = function()
    return nn.GroupedLinear(32, 40, 3, { act = "silu" }), { 4, 0, 6 }
  end,
  SwiGLU = function()
    return nn.SwiGLU(32, 160, { bias = true })
  end,
  MoE = function()
    return nn.MoE(32, 96, 3, { bias = true, shared = 32 })
  end,
  Attention = function()
    return nn.Attention(32, 4, { kv_heads = 2, qk_norm = "head" })
  end,
  LatentAttention = function()
    local sizes = { q_rank = 32, kv_rank = 32, head_size = 12, rotary_size = 4, value_size = 8 }
    return nn.LatentAttention(32, 4, sizes)
  end,
  LoRA = function()
    local layer = nn.LoRA(nn.GroupedLinear(32, 40, 2, { act = "gelu" }), { rank = 2 })
    layer.lora_b:copy_(gk.randn_like(layer.lora_b))
    return layer, { 3, 7 }
  end,
  Recompute = function()
    return nn.Recompute(mlp())
  end,
}

support.on_each_device("a layer with quantised weights", function(device)
  local path = scratch.folder_per_test()
  before_each(function()
    gk.seed(21)
  end)

  for name, make in pairs(LAYERS) do
    for _, format in ipairs({ "fp8", "mxfp4" }) do
      it(("gives what its widened twin gives, as a %s in %s"):format(name, format), function()
        local layer, sizes = make()
        local twin, x = make(), gk.randn(sizes and { 10, 32 } or { 2, 5, 32 })
        twin:load_state(layer:quantize(format):state())
        local y, ctx = layer:forward(x, sizes)
        local want, twin_ctx = twin:forward(x, sizes)
        local dy, grads = gk.randn_like(y), {}
        close(y, want)
        close(layer(x, sizes), want)
        close(layer:backward(ctx, dy), twin:backward(twin_ctx, dy))
        for _, parameter in ipairs(twin:parameters()) do
          grads[parameter.name] = parameter.grad
        end
        for _, parameter in ipairs(layer:parameters()) do
          close(parameter.grad, grads[parameter.name])
        end
        assert.matches("quantised: [%l]+ %(" .. format, tostring(layer))
      end)
    end
  end

  it("takes the weights that targets picks, by parts of their names or by a test", function()
    local function quantised(targets)
      local layer = nn.Sequential(nn.MoE(32, 32, 2, { shared = 32 }), nn.Linear(32, 4))
      local names = {}
      for _, parameter in
        ipairs(layer:quantize("fp8", { targets = targets }):parameters({ all = true }))
      do
        names[#names + 1] = parameter.value:is_quantized() and parameter.name or nil
      end
      return table.concat(names, " ")
    end
    assert.equal("1.up 1.down 1.shared.up.weight 1.shared.down.weight 2.weight", quantised())
    assert.equal("1.down 1.shared.down.weight 2.weight", quantised({ "down", "2" }))
    assert.equal("1.shared.up.weight", quantised({ "shared.up" }))
    assert.equal(
      "1.up",
      quantised(function(name, layer)
        return layer.router and name:find("up$")
      end)
    )
  end)

  it("refuses a wrong request, and changes nothing", function()
    local layer = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 32))
    local function refused(text, ...)
      local before = dtypes_of(layer)
      refuses(text, layer.quantize, layer, ...)
      assert.same(before, dtypes_of(layer))
    end
    refused('format must be one of fp8, mxfp4, got "int4"', "int4")
    refused("a multiple of 32, but 2.weight has shape [32, 8]", "mxfp4")
    refused("targets[2] must be part of the name of a weight", "fp8", { targets = { "1", "wei" } })
    refused("that targets picks", "fp8", { targets = {} })
    layer[2]:quantize("fp8")
    layer[1]:quantize("mxfp4")
    refused("1.weight is in mxfp4 already", "fp8")
    refuses("the RMSNorm has no weight of a Linear", nn.Module.quantize, nn.RMSNorm(4), "fp8")
    refuses("weight has no values", nn.Module.quantize, nn.skip_init(nn.Linear, 4, 4), "fp8")
  end)

  it("refuses a quantised input by name, with or without a bias", function()
    local x = gk.quantize(gk.randn({ 10, 32 }), "fp8_rows")
    for _, bias in ipairs({ true, false }) do
      local layer = nn.Linear(32, 4, { bias = bias }):quantize("fp8")
      refuses("Linear: x is quantised (fp8_rows): dequantize it first", layer, x)
      refuses("Linear: x is quantised (fp8_rows)", layer.cast, layer, "weight", x)
    end
  end)

  it("leaves the field fp8 to a script while the weights are plain", function()
    for _, name in ipairs({ "Linear", "GroupedLinear", "MoE" }) do
      local layer, sizes = LAYERS[name]()
      local x = gk.randn({ 10, 32 })
      local want, text = layer(x, sizes), tostring(layer)
      layer.fp8 = "e4m3"
      close(layer(x, sizes), want, 0)
      assert.equal(text, tostring(layer))
    end
  end)

  it("keeps ties among its matrices, and leaves an embedding its own weight", function()
    local layer = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    layer[2].weight, layer[3].weight = layer[1].weight, layer[1].weight
    layer:quantize("fp8")
    assert.same({ "f32", "fp8" }, { layer[1].weight:dtype(), layer[2].weight:dtype() })
    assert.is_true(rawequal(layer[2].weight, layer[3].weight))
  end)

  it("trains only the rest, until it is widened", function()
    local layer = mlp()
    layer:freeze("3.weight"):quantize("fp8")
    assert.same({ "1.bias", "3.bias" }, names_of(layer:parameters()))
    assert.is_true(layer:is_frozen("1.weight"))
    refuses("1.weight is quantised, and cannot be trained", layer.unfreeze, layer, "1.weight")
    refuses("1.weight is quantised", layer.unfreeze, layer, function(parameter)
      return parameter.name:find("weight")
    end)
    assert.same({ "1.weight", "1.bias", "3.bias" }, names_of(layer:dequantize():parameters()))
    assert.same({ "1.bias", "3.bias" }, names_of(layer:quantize("fp8"):unfreeze():parameters()))
    assert.equal(4, #layer:dequantize():parameters())
  end)

  it("stays quantised under another dtype, which it then stands for, and moves", function()
    local layer = nn.Attention(32, 2, { bias = true }):quantize("mxfp4")
    local weight = layer.qkv.weight
    assert.is_true(rawequal(weight, layer:to("bf16").qkv.weight))
    assert.equal("bf16", layer:cache(1, 4).keys:dtype())
    local want = "Linear(32, 32, bias = true, dtype = bf16, device = cpu) quantised: weight (mxfp4)"
    assert.equal(want, tostring(layer:to("cpu").out))
    assert.equal(want .. " frozen", tostring(layer.out:freeze()))
    local widened = layer:to(device):dequantize().qkv.weight
    assert.same({ "bf16", device }, { widened:dtype(), widened:device() })
    assert.same(gk.dequantize(weight):totable(), widened:totable())
  end)

  it("saves its state, which loads into a layer of any format", function()
    local layer, x = mlp(), gk.randn({ 3, 32 })
    layer[1]:quantize("fp8")
    layer[3]:quantize("mxfp4")
    gk.save(path("state.safetensors"), layer:state())
    local state = gk.load(path("state.safetensors"), { quantized = true })
    local alike, adopting, widening = mlp(), nn.skip_init(mlp), nn.skip_init(mlp)
    alike[1]:quantize("fp8")
    alike[3]:quantize("mxfp4")
    alike:load_state(state)
    adopting:load_state(state, { assign = true })
    for _, other in ipairs({ alike, adopting }) do
      assert.equal(tostring(layer), tostring(other))
      assert.same(layer(x):totable(), other(x):totable())
    end
    widening:load_state(state)
    assert.same(gk.dequantize(layer[3].weight):totable(), widening[3].weight:totable())
    local plain = mlp()
    alike:load_state(plain:state())
    close(gk.dequantize(alike[1].weight), gk.dequantize(gk.quantize(plain[1].weight, "fp8")))
    local parts = gk.load(path("state.safetensors"))
    refuses("{quantized = true}", plain.load_state, plain, parts, { partial = true })
  end)

  it("warns of scales in a state that may have other names, and loads it", function()
    local result = scratch.run_gk({
      "-e",
      [[
      local layer, ones = gk.nn.Linear(2, 2, { bias = false }), gk.ones({ 2, 2 })
      layer:load_state({ weight = ones, weight_blocks = ones }, { strict = false })
      layer:load_state({ weight = ones * 2, weight_scale_inv = ones }, { strict = false })
      assert(layer.weight:sum():item() == 8)]],
    })
    assert.equal(0, result.status)
    assert.matches("^[^\n]* the state has weight_scale_inv, a part of[^\n]*\n$", result.err)
  end)

  it("trains adapters, and merges them into widened weights", function()
    local tuned = nn.LoRA(mlp():quantize("mxfp4"), { rank = 4, targets = { "1" } })
    local optimizer = gk.optim.AdamW(tuned:parameters(), { lr = 0.03 })
    local x, losses = gk.randn({ 4, 32 }), {}
    for step = 1, 20 do
      local y, ctx = tuned:forward(x)
      losses[step] = (y ^ 2):mean():item()
      tuned:backward(ctx, y)
      optimizer:step()
      optimizer:zero_grad()
    end
    assert.is_true(losses[20] < losses[1] / 2)
    local want, merged = tuned(x), tuned:merge()
    close(merged(x), want)
    assert.same({ "f32", "mxfp4" }, { merged[1].weight:dtype(), merged[3].weight:dtype() })
    assert.is_true(merged:is_frozen())
  end)

  it("passes on the permission to round its activations", function()
    for _, name in ipairs({ "Linear", "GroupedLinear", "MoE" }) do
      local layer, sizes = LAYERS[name]()
      local x = gk.randn({ 300, 32 }, { dtype = "bf16" })
      sizes = sizes and { 100, 0, 200 }
      local exact = layer:to("bf16"):quantize("fp8")(x, sizes):to("f32")
      local rounded = layer:quantize("fp8", { fp8 = true })(x, sizes):to("f32")
      local off = math.sqrt(((rounded - exact) ^ 2):sum():item() / (exact ^ 2):sum():item())
      assert.is_true(off < 0.08 and (off > 0 or device ~= "cpu"), name .. " is off by " .. off)
      assert.matches("fp8 = true", tostring(layer))
      assert.same(exact:totable(), layer:quantize("fp8", { fp8 = false })(x, sizes):totable())
    end
  end)
end)

describe("an optimiser", function()
  it("refuses a step once a weight that it trains is quantised, unless that is frozen", function()
    local layer = mlp()
    local optimizer = gk.optim.SGD(layer:parameters(), { lr = 0.1 })
    layer:quantize("fp8", { targets = { "3" } })
    refuses("3.weight was quantised after the parameters were listed", optimizer.step, optimizer)
    layer = mlp()
    optimizer = gk.optim.SGD(layer:parameters(), { lr = 0.1 })
    layer:freeze("3.weight"):quantize("fp8", { targets = { "3" } })
    assert.has_no.errors(function()
      optimizer:step()
    end)
  end)

  it("warns of quantised weights, unless they were frozen on purpose", function()
    local function errors_of(code)
      local make = "local l = gk.nn.Linear(4, 4):quantize('fp8'); gk.optim.SGD(%s:parameters())"
      return scratch.run_gk({ "-e", make:format(code) }).err
    end
    assert.matches("the Linear has quantised weights, which will not be trained", errors_of("l"))
    assert.equal("", errors_of("l:freeze('weight')") .. errors_of("gk.nn.LoRA(l)"))
  end)
end)
