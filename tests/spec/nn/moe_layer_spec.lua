-- gk.nn.MoE, and loading it from Hugging Face checkpoints.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")
local close, fails, noise = support.close, support.fails, support.noise
local refuses = support.refuses
local MoE = gk.nn.MoE

local WIDTH, HIDDEN, EXPERTS = 6, 5, 9

support.on_each_device("gk.nn.MoE", function(device)
  before_each(function()
    math.randomseed(3)
    gk.seed(3)
  end)

  it("has three parameters, and prints its settings", function()
    local layer = MoE(8, 6 / 2, 4, { gate = "sigmoid", balance = 0.5, dtype = "bf16" })
    local shapes = {}
    for i, p in ipairs(layer:parameters()) do
      shapes[i] = p.name .. " " .. table.concat(p.value:shape(), "x")
    end
    assert.same({ "router 4x8", "up 4x6x8", "down 4x8x3" }, shapes)
    local settings = "8, 3, 4, balance = 0.5, gate = sigmoid, top_k = 2, dtype = bf16, device = "
    assert.equal("MoE(" .. settings .. device .. ")", tostring(layer))
    assert.equal(1, MoE(8, 3, 1).top_k)
  end)

  it("is gk.moe with its experts in the input's type, and adds up f32 gradients", function()
    for _, dtype in ipairs(support.FLOAT_TYPES) do
      local options = { top_k = 3, gate = "softmax_all", balance = 2 }
      local layer = MoE(64, 64, 4, options)
      local x, dy = noise({ 2, 5, 64 }, dtype), noise({ 2, 5, 64 }, dtype)
      local router, up, down = layer.router, layer.up:to(dtype), layer.down:to(dtype)
      local want, want_ctx = gk.moe.forward(x, router, up, down, options)
      local gradients = { gk.moe.backward(want_ctx, dy) }
      local y, ctx = layer:forward(x)
      close(y, want, 0)
      assert.equal(30, ctx.counts:sum():item())
      layer:backward(ctx, dy)
      close(layer:backward(ctx, dy), gradients[1], 0)
      for i, p in ipairs(layer:parameters()) do
        assert.equal("f32", p.grad:dtype())
        close(p.grad / 2, gradients[i + 1], support.TOLERANCE[dtype])
      end
    end
  end)

  it("tells apart logits that the input's type cannot, forward and backward", function()
    for _, case in ipairs({
      { "f32", "bf16", 2 ^ -9 },
      { "f32", "f16", 2 ^ -12 },
      { "f16", "bf16", 2 ^ -9 },
      { "bf16", "f16", 2 ^ -7 },
      { "bf16", "f32", 2 ^ -7 },
    }) do
      local own, given, gap = table.unpack(case)
      local layer = MoE(8, 8, 2, { top_k = 1, balance = 2 ^ 10, dtype = own })
      layer.router:fill_(0)
      layer.router[1][1], layer.router[2][1] = 1, 1 + gap
      local y, ctx = layer:forward(gk.ones({ 1, 8 }, { dtype = given }))
      assert.equal(1, ctx.ids:item())
      -- The balance loss is 2 p, where p is the second expert's probability, about a half.
      close(layer:backward(ctx, y * 0)[1][1], 2 ^ 9 * gap, 1e-2)
      local _, drouter = gk.moe.backward(ctx, y * 0)
      assert.equal(own, drouter:dtype())
      for _, grad in ipairs({ drouter, layer:grad("router") }) do
        close(grad:to("f32"):mean(2), { -2 ^ 9, 2 ^ 9 }, 1e-4)
      end
    end
  end)

  it("has the gradients of finite differences", function()
    assert.is_true(gk.gradcheck(MoE(4, 3, 3, { top_k = 3 }), noise({ 5, 4 })))
  end)

  it("names a wrong argument", function()
    refuses("MoE: hidden must be an integer of at least 0, got 2.5", MoE, 4, 2.5, 2)
    refuses("n_experts must be an integer of at least 1, got 0", MoE, 4, 2, 0)
    refuses("top_k must be at most n_experts, 2, got 3", MoE, 4, 2, 2, { top_k = 3 })
    refuses('got "relu"', MoE, 4, 2, 2, { gate = "relu" })
    refuses('unknown option "k"', MoE, 4, 2, 2, { k = 1 })
    refuses("x must have shape [..., 4], got [2, 3]", MoE(4, 2, 2), gk.ones({ 2, 3 }))
  end)
end)

-- Each of these gives the tensors of a layer under the names of one kind of checkpoint.
local function fused(router, up, down)
  return function(layer)
    return { [router] = layer.router, [up] = layer.up, [down] = layer.down }
  end
end

local function one_by_one(block, gate, value, down)
  return function(layer)
    local tensors = { [block .. ".gate.weight"] = layer.router }
    for e = 1, EXPERTS do
      local expert = ("%s.experts.%d."):format(block, e - 1)
      tensors[expert .. gate .. ".weight"] = layer.up[e]:narrow(1, 1, HIDDEN)
      tensors[expert .. value .. ".weight"] = layer.up[e]:narrow(1, HIDDEN + 1, HIDDEN)
      tensors[expert .. down .. ".weight"] = layer.down[e]
    end
    return tensors
  end
end

local SPARSE = "block_sparse_moe"
local MIXTRAL = one_by_one(SPARSE, "w1", "w3", "w2")
local MLP = one_by_one("mlp", "gate_proj", "up_proj", "down_proj")
local FUSED_MLP = fused("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
local GRANITE = fused(
  SPARSE .. ".router.layer.weight",
  SPARSE .. ".input_linear.weight",
  SPARSE .. ".output_linear.weight"
)
local FUSED_GRANITE = fused(
  SPARSE .. ".router.weight",
  SPARSE .. ".experts.gate_up_proj",
  SPARSE .. ".experts.down_proj"
)

support.on_each_device("gk.nn.MoE.load", function(device)
  local path = scratch.folder_per_test()
  local source

  before_each(function()
    gk.seed(4)
    source = MoE(WIDTH, HIDDEN, EXPERTS, { dtype = "bf16" })
  end)

  local function write_config(model_type, more)
    local text = ('{"model_type": "%s"%s}'):format(model_type, more and ", " .. more or "")
    scratch.write(path("config.json"), text)
  end

  -- Layer 1 is `source`, layer 10 has other experts, and layer 0 is dense.
  local function checkpoint(naming)
    local tensors = { ["model.layers.0.mlp.down_proj.weight"] = gk.ones({ WIDTH, HIDDEN }) }
    for index, layer in pairs({ [1] = source, [10] = MoE(WIDTH, HIDDEN, EXPERTS) }) do
      for name, tensor in pairs(naming(layer)) do
        tensors[("model.layers.%d.%s"):format(index, name)] = tensor
      end
    end
    return tensors
  end

  local function load(options)
    return MoE.load(path(), "model.layers.1", options)
  end

  local function assert_is_source(layer)
    for name, tensor in pairs(source:state()) do
      close(layer[name], tensor, 0)
    end
  end

  it("reads each architecture, with its default top_k and gate", function()
    for _, case in ipairs({
      { "mixtral", MIXTRAL, 2, "softmax" },
      { "mixtral", FUSED_MLP, 2, "softmax" },
      { "qwen3_moe", MLP, 8, "softmax_all" },
      { "qwen3_moe", FUSED_MLP, 8, "softmax_all" },
      { "olmoe", MLP, 8, "softmax_all" },
      { "granitemoe", GRANITE, 2, "softmax" },
      { "granitemoe", FUSED_GRANITE, 2, "softmax" },
    }) do
      write_config(case[1])
      gk.save(path("model.safetensors"), checkpoint(case[2]))
      local layer = load()
      assert_is_source(layer)
      assert.same({ case[3], case[4] }, { layer.top_k, layer.gate })
      assert.same({ "bf16", device }, { layer.up:dtype(), layer.up:device() })
    end
  end)

  it("follows norm_topk_prob where the architecture does", function()
    gk.save(path("model.safetensors"), checkpoint(FUSED_MLP))
    for _, case in ipairs({
      { "olmoe", "true", "softmax" },
      { "qwen3_moe", "false", "softmax_all" },
      { "qwen3_moe", "null", "softmax_all" },
      { "mixtral", "false", "softmax" },
    }) do
      write_config(case[1], '"num_experts_per_tok": 3, "norm_topk_prob": ' .. case[2])
      local x = noise({ 4, WIDTH }, "bf16")
      local want = gk.moe(x, source.router, source.up, source.down, { top_k = 3, gate = case[3] })
      close(load()(x), want, 0)
    end
  end)

  it("takes a dtype and a device, outlives a scope, draws no numbers and keeps no more", function()
    write_config("olmoe")
    gk.save(path("model.safetensors"), checkpoint(MLP))
    local layer
    local random_state, before = gk.rng_state():totable(), support.live_bytes()
    gk.scope(function()
      layer = load({ dtype = "f32", device = "cpu", balance = 0.25 })
    end)
    assert.is_true(gk.memory().live - before < 8192)
    assert.same(random_state, gk.rng_state():totable())
    assert.same({ "f32", "cpu", 0.25 }, { layer.router:dtype(), layer.up:device(), layer.balance })
    assert.equal(3, #layer:parameters())
    assert_is_source(layer)
  end)

  it("never rounds the router", function()
    write_config("olmoe")
    source.router = gk.randn({ EXPERTS, WIDTH })
    gk.save(path("model.safetensors"), checkpoint(MLP))
    for _, options in ipairs({ {}, { dtype = "bf16" }, { dtype = "f16" } }) do
      local layer = load(options)
      assert.equal(options.dtype or "bf16", layer.up:dtype())
      assert.same(source.router:totable(), layer.router:totable())
    end
  end)

  it("opens only the layer's shards, and tells a lost one from a missing tensor", function()
    write_config("granitemoe")
    gk.save(path("model.safetensors.index.json"), checkpoint(GRANITE), { shard_bytes = 1 })
    local needed = {}
    for _, name in ipairs(scratch.list(path())) do
      if name:find("%.safetensors$") then
        if next((gk.load(path(name)))):find("model.layers.1.", 1, true) then
          needed[#needed + 1] = name
        else
          assert(os.remove(path(name)))
        end
      end
    end
    assert.equal(3, #needed)
    assert_is_source(MoE.load(path() .. "/", "model.layers.1."))
    for _, name in ipairs(needed) do
      assert(os.rename(path(name), path("aside")))
      fails(load, name, "No such file")
      assert(os.rename(path("aside"), path(name)))
    end
  end)

  it("reads config.json as Python writes it", function()
    gk.save(path("model.safetensors"), checkpoint(MLP))
    for _, field in ipairs({
      '"limit": [-Infinity, 0.0, Infinity, NaN, 1e999, -0.0]',
      '"longest": 1000000000000000019884624838656, "least": -1000000000000000019884624838656',
      '"num_experts_per_tok": 5, "quantization_config": {}, "quantization_config": null',
      [["pad": "\u0000", "\u0000": 1, "halves": ["\ud800", "\udc00x", "\ud800\n\ud800\u0041"] ]],
      '"deep": ' .. ("["):rep(1000) .. ("]"):rep(1000),
    }) do
      write_config("olmoe", field .. ', "num_experts_per_tok": 3')
      assert.equal(3, load().top_k)
    end
  end)

  it("names what is wrong with config.json", function()
    gk.save(path("model.safetensors"), checkpoint(MLP))
    fails(load, "config.json", "No such file")
    for _, case in ipairs({
      { "llama", nil, 'gpt_oss, granitemoe, mixtral, olmoe, qwen3_moe, got "llama"' },
      { "olmoe", '"quantization_config": {"quant_method": "awq"}', "is quantised (awq)" },
      { "olmoe", '"hidden_act": "gelu"', 'hidden_act must be one of silu, swish, got "gelu"' },
      { "olmoe", '"norm_topk_prob": "false"', 'norm_topk_prob must be true or false, got "false"' },
      { "olmoe", '"num_experts_per_tok": 0', "num_experts_per_tok must be an integer" },
      { "olmoe", '"num_experts_per_tok": 10', "is 10, but there are 9 experts" },
      { "olmoe", '"num_experts_per_tok": 18446744073709551618', "at least 1, got 1.84" },
      { "olmoe", '"num_experts_per_tok": 9223372036854775810', "at least 1, got 9.22" },
      { "olmoe", '"num_experts_per_tok": -18446744073709551614', "at least 1, got -1.84" },
      { "olmoe", '"num_experts_per_tok": NaN', "num_experts_per_tok must be an integer" },
      { "olmoe\\u0000x", nil, "model_type must be one of" },
      { "olmoe", "", "is not valid JSON" },
      { "olmoe", '"a": 1.2.3', "is not valid JSON" },
      { "olmoe", '"a": "\xFF"', "is not valid JSON" },
      { "olmoe", '"a": 1}\n{"a": 2', "(line 2, column 1)" },
      { "olmoe", '"a": 1}\0', "is not valid JSON" },
      { "olmoe", '"a": ' .. ("["):rep(100000), "past the greatest depth" },
    }) do
      write_config(case[1], case[2])
      fails(load, path(), case[3])
    end
  end)

  it("names a layer that is dense or absent, and a wrong argument", function()
    write_config("qwen3_moe")
    gk.save(path("model.safetensors"), checkpoint(MLP))
    refuses("model.layers.0 is a dense layer", MoE.load, path(), "model.layers.0")
    refuses("no tensor model.layers.7.mlp.gate.weight", MoE.load, path(), "model.layers.7")
    refuses("no tensor %s%d.mlp.gate.weight", MoE.load, path(), "%s%d")
    refuses("layer must be a string, got 1", MoE.load, path(), 1)
    refuses('unknown option "top_k"', load, { top_k = 1 })
    assert(os.remove(path("model.safetensors")))
    fails(load, path(), "safetensors")
  end)

  it("names a tensor that is missing, misshapen, quantised or left over", function()
    write_config("qwen3_moe")
    local integers = gk.zeros({ HIDDEN, WIDTH }, { dtype = "i32" })
    for _, case in ipairs({
      { MLP, "experts.8.up_proj.weight", nil, "there is no tensor" },
      { FUSED_MLP, "experts.gate_up_proj", nil, "there is no tensor" },
      { MLP, "experts.2.down_proj.weight", gk.ones({ 1, HIDDEN }), "shape [6, 5], got [1, 5]" },
      { FUSED_MLP, "gate.weight", gk.ones({ WIDTH }), "must have 2 axes, got shape [6]" },
      { MLP, "experts.0.gate_proj.weight", integers, "is quantised (i32)" },
      { MLP, "experts.0.gate_proj.weight_scale_inv", gk.ones({ 1 }), "quantised" },
      { MLP, "shared_expert.up_proj.weight", gk.ones({ 1 }), "has no place" },
    }) do
      local tensors, name = checkpoint(case[1]), "model.layers.1.mlp." .. case[2]
      tensors[name] = case[3]
      gk.save(path("model.safetensors"), tensors)
      fails(load, name, case[4])
    end
  end)
end)
