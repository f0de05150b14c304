-- Whole models in FP8 and MXFP4: reading such checkpoints, quantising while loading, and saving.
local gk = require("gk")
local lfs = require("lfs")
local models = require("support.models")
local scratch = require("support.scratch")
local support = require("support")
local close, refuses = support.close, support.refuses

local IDS = { { 3, 1, 4, 1, 5, 9, 2, 6 } }
local FP8 = { quant_method = "fp8", fmt = "e4m3", weight_block_size = { 128, 128 }, note = "kept" }
local MXFP4 = { quant_method = "mxfp4", modules_to_not_convert = { "model.layers.*.self_attn" } }

-- Every row is a multiple of 32, and no joined weight's pieces end on the edge of an FP8 block.
local UNEVEN = {
  hidden_size = 160,
  head_dim = 40,
  intermediate_size = 96,
  moe_intermediate_size = 160,
  q_lora_rank = 32,
  kv_lora_rank = 32,
  v_head_dim = 8,
  initializer_range = 0.1,
}
local EVEN = { head_dim = 64, moe_intermediate_size = 128, num_hidden_layers = 1 }

local function formats_of(model)
  local formats = {}
  for name, t in pairs(model:state()) do
    formats[name] = t:is_quantized() and t:dtype() or nil
  end
  return formats
end

local function assert_same_weights(got, want)
  local state = got:state()
  for name, t in pairs(want:state()) do
    local a, b = state[name], t
    a, b = a:is_quantized() and gk.dequantize(a) or a, b:is_quantized() and gk.dequantize(b) or b
    assert.equal(0, gk.ne(a, b):sum():item(), name)
  end
end

local function is_in_a_block(name, t)
  local is_router = name:find("%.gate%.weight$") or name:find("router")
  return name:find("layers") and #t:shape() > 1 and not is_router and not name:find("bias$")
end

support.on_each_device("a quantised model", function(device)
  local path = scratch.folder_per_test()

  local function load(folder, options)
    return gk.models.load(path(folder), support.merged({ dtype = "f32" }, options))
  end

  local function weights_in(folder)
    return scratch.read(path(folder .. "/model.safetensors"))
  end

  local function declared_in(folder)
    return gk.json.load(path(folder .. "/config.json")).quantization_config
  end

  local function write(folder, tensors, declared)
    local config = gk.json.load(path("float/config.json"))
    config.quantization_config = declared
    lfs.mkdir(path(folder))
    gk.json.save(path(folder .. "/config.json"), config)
    gk.save(path(folder .. "/model.safetensors"), tensors, { metadata = { format = "pt" } })
  end

  ---Quantises the folder "float" tensor by tensor, as publishers do, into "stored", and writes the
  ---same values as floats into "widened". Neither passes through gk.models.
  local function publish(declared, picks)
    local stored, widened = gk.load(path("float")), gk.load(path("float"))
    for name, t in pairs(stored) do
      if (picks or is_in_a_block)(name, t) then
        local is_turned = declared.quant_method == "mxfp4" and name:find("_proj$")
        stored[name] = gk.quantize(is_turned and t:transpose(2, 3) or t, declared.quant_method)
        widened[name] = gk.dequantize(stored[name])
        widened[name] = is_turned and widened[name]:transpose(2, 3) or widened[name]
      end
    end
    write("stored", stored, declared)
    write("widened", widened)
    return stored
  end

  for _, case in ipairs({
    { "qwen3_moe", FP8, EVEN, "fp8" },
    { "qwen3_moe", FP8, UNEVEN, "fp8_rows" },
    { "deepseek_v3", FP8, UNEVEN, "fp8_rows" },
    { "granitemoe", FP8, UNEVEN, "fp8" },
    { "gpt_oss", FP8, UNEVEN, "fp8_rows" },
    { "gpt_oss", MXFP4, UNEVEN, "mxfp4" },
    { "glm4_moe", MXFP4, UNEVEN, "mxfp4" },
  }) do
    local architecture, declared, sizes, held_as = table.unpack(case)
    it(
      ("holds a %s as %s, and writes the same bytes again"):format(architecture, held_as),
      function()
        models.write(path("float"), architecture, sizes)
        publish(declared)
        local model, widened = load("stored"), load("widened")
        local mlp = model.blocks[#model.blocks].mlp
        assert.same({ held_as, device }, { mlp.up:dtype(), mlp.up:device() })
        assert.equal(declared.quant_method, mlp.down:dtype())
        assert_same_weights(model, widened)
        close(model(IDS), widened(IDS), 1e-4)
        local options = { max_tokens = 4, temperature = 0 }
        assert.same(widened:generate(IDS, options), model:generate(IDS, options))
        model:save(path("saved"))
        assert.is_true(weights_in("stored") == weights_in("saved"))
        assert.same(declared, declared_in("saved"))

        local plain = load("stored", { quantize = false })
        plain:save(path("plain"))
        assert.is_true(weights_in("widened") == weights_in("plain"))
        assert.is_nil(declared_in("plain"))

        local all = { targets = { "blocks" } }
        load("float", support.merged(all, { quantize = declared.quant_method })):save(path("early"))
        load("float"):quantize(declared.quant_method, all):save(path("late"))
        assert.is_true(weights_in("stored") == weights_in("early"))
        assert.is_true(weights_in("stored") == weights_in("late"))

        local layer =
          gk.nn.MoE.load(path("stored"), "model.layers." .. #model.blocks - 1, { dtype = "f32" })
        assert.equal(held_as, layer.up:dtype())
        assert_same_weights(layer, mlp)
      end
    )
  end

  it("covers what each format usually does, and declares the rest", function()
    models.write(path("float"), "glm4_moe", UNEVEN)
    local experts = { ["blocks.2.mlp.up"] = "mxfp4", ["blocks.2.mlp.down"] = "mxfp4" }
    assert.same(experts, formats_of(load("float", { quantize = "mxfp4" })))
    local dense = gk.models.new(models.config("llama", UNEVEN), { quantize = "mxfp4" })
    local formats = formats_of(dense)
    assert.equal("mxfp4", formats["blocks.1.mlp.up.weight"])
    assert.is_nil(formats["blocks.1.attention.qkv.weight"])
    load("float", { quantize = "fp8" }):save(path("saved"))
    assert.same({
      quant_method = "fp8",
      fmt = "e4m3",
      activation_scheme = "dynamic",
      weight_block_size = { 128, 128 },
      modules_to_not_convert = { "lm_head", "model.embed_tokens", "model.layers.1.mlp.gate" },
    }, declared_in("saved"))
    assert.same(formats_of(load("saved")), formats_of(gk.models.new(path("saved"))))
  end)

  it("takes a tied head on request, and two formats at once", function()
    models.write(path("float"), "gpt_oss", support.merged(UNEVEN, { tie_word_embeddings = true }))
    load("float", { quantize = "mxfp4" }):save(path("a"))
    refuses("blocks.1.mlp.up is in mxfp4 already", load, "a", { quantize = "fp8" })
    local model = load("a", { quantize = "fp8", targets = { "attention", "head" } })
    assert.same({ "f32", "fp8" }, { model.embed.weight:dtype(), model.head.weight:dtype() })
    model:save(path("b"), { shard_bytes = 30000 })
    assert.same(formats_of(model), formats_of(load("b")))
    assert.same(model(IDS):totable(), load("b")(IDS):totable())
    local ids = gk.randint(50, { 1, 130 })
    local function loss_of(m)
      return m:to("bf16")(ids, { labels = ids })
    end
    close(loss_of(model), loss_of(load("b", { quantize = false })), 0.02)
  end)

  it("keeps scales of 16 bits, and experts that are fused", function()
    models.write(path("float"), "granitemoe", UNEVEN)
    local tensors = {}
    for name, t in pairs(publish(FP8)) do
      name = name:gsub("input_linear%.weight", "experts.gate_up_proj")
      tensors[name
        :gsub("output_linear%.weight", "experts.down_proj")
        :gsub("router%.layer", "router")] =
        t
    end
    write("stored", tensors, FP8)
    local bytes = weights_in("stored") -- the upper half of an f32 is a bf16
    local length = string.unpack("<I8", bytes)
    local header, data, names, at = gk.json.decode(bytes:sub(9, 8 + length)), {}, {}, 0
    for name, entry in pairs(header) do
      names[#names + 1] = entry.dtype and name or nil
    end
    for i, name in ipairs(names) do
      local entry = header[name]
      data[i] = bytes:sub(9 + length + entry.data_offsets[1], 8 + length + entry.data_offsets[2])
      if name:find("_scale_inv$") then
        entry.dtype, data[i] = "BF16", data[i]:gsub("..(..)", "%1")
      end
      entry.data_offsets, at = { at, at + #data[i] }, at + #data[i]
    end
    scratch.write(
      path("stored/model.safetensors"),
      string.pack("<s8", gk.json.encode(header)) .. table.concat(data)
    )
    local model = load("stored")
    model:save(path("saved"))
    assert.same(gk.inspect(path("stored")), (gk.inspect(path("saved"))))
    assert_same_weights(load("saved"), model)
    model.blocks[1].mlp:load_state(load("float").blocks[1].mlp:state())
    model:save(path("saved"))
    assert_same_weights(load("saved"), model)
  end)

  it("widens a joined weight whose pieces are not all quantised, and an embedding", function()
    models.write(path("float"), "llama", UNEVEN)
    publish(FP8, function(name, t)
      return #t:shape() == 2 and not name:find("0.self_attn.k_proj")
    end)
    local code = "m = gk.models.load(%q, {dtype = 'f32'}); m:save(%q)"
    local result =
      scratch.run_gk({ "--device", device, "-e", code:format(path("stored"), path("saved")) })
    assert.matches("k_proj.weight are one weight, but are not quantised alike", result.err)
    local model = load("saved")
    local formats = formats_of(model)
    assert.is_nil(formats["embed.weight"] or formats["blocks.1.attention.qkv.weight"])
    assert.same(
      { "fp8", "fp8_rows" },
      { formats["head.weight"], formats["blocks.2.attention.qkv.weight"] }
    )
    assert_same_weights(model, load("widened"))
  end)

  it("never holds more than one weight widened", function()
    local sizes = { hidden_size = 128, intermediate_size = 128, num_hidden_layers = 12 }
    local config = models.config("mixtral", support.merged(sizes, { num_local_experts = 4 }))
    local function check(make, source, options)
      local before = support.live_bytes()
      gk.reset_peak()
      local model, bytes = make(source, options), 0
      for _, t in pairs(model:state()) do
        bytes = bytes + t:nbytes()
      end
      assert.is_true(gk.memory().peak - before < 1.25 * bytes + 4 * model.blocks[1].mlp.up:numel())
      return model
    end
    check(gk.models.new, config, { quantize = "fp8" }):save(path("stored"))
    check(load, "stored"):dequantize():save(path("float"))
    check(load, "float", { quantize = "mxfp4" })
  end)

  it("decodes with the ops of a float model, and no more", function()
    for architecture, format in pairs({ gpt_oss = "mxfp4", glm4_moe = "fp8" }) do
      local function calls_of(options)
        local model, calls = gk.models.new(models.config(architecture, UNEVEN), options), {}
        local profile = gk.profile(function()
          model:generate(IDS, { max_tokens = 6, temperature = 0 })
        end)
        for _, op in ipairs(profile.ops) do
          calls[op.name] = op.calls
        end
        return calls
      end
      local want = calls_of({ dtype = "bf16" })
      assert.is_true(want.fused_linear > 0)
      assert.same(want, calls_of({ dtype = "bf16", quantize = format, fp8 = true }))
    end
  end)

  it("trains adapters as the widened model does, and saves them merged", function()
    models.write(path("float"), "qwen3_moe", UNEVEN)
    publish(FP8)
    local function tuned(folder)
      gk.seed(1)
      local lora = gk.nn.LoRA(load(folder), { targets = { "qkv" } })
      local optimizer = gk.optim.SGD(lora:parameters(), { lr = 0.1 })
      local _, ctx = lora:forward(IDS, { labels = IDS })
      lora:backward(ctx, 1)
      optimizer:step()
      return lora
    end
    local lora = tuned("stored")
    close(lora(IDS), tuned("widened")(IDS), 1e-4)
    lora:save(path("saved"))
    local saved = load("saved")
    close(saved(IDS), lora(IDS), 1e-4)
    assert.same(formats_of(lora:merge()), formats_of(saved))
    assert.equal("model.layers.0.self_attn.k_proj", declared_in("saved").modules_to_not_convert[4])
  end)

  it("warns of a save that transformers would misread", function()
    for _, case in ipairs({
      { "gpt_oss", "mxfp4", false },
      { "gpt_oss", "fp8", true },
      { "granitemoe", "fp8", true },
      { "mixtral", "mxfp4", true },
      { "mixtral", "fp8", false },
      { "mixtral", "fp8", true, targets = "{'mlp.down'}" },
      { "llama", "fp8", true, hidden = 160 },
      { "llama", "fp8", false, hidden = 256 },
    }) do
      local sizes = { hidden_size = 32, intermediate_size = case.hidden or 32 }
      models.write(path("float"), case[1], sizes)
      local code = "gk.models.load(%q, {quantize = %q, targets = %s}):save(%q)"
      local result =
        scratch.run_gk({ "-e", code:format(path("float"), case[2], case.targets, path("saved")) })
      assert.same(
        { 0, case[3] },
        { result.status, result.err:find("transformers may misread") ~= nil }
      )
    end
  end)

  it("saves widened the weights whose blocks are not a checkpoint's", function()
    for _, architecture in ipairs({ "mixtral", "gpt_oss" }) do
      models.write(path("float"), architecture, UNEVEN)
      local by_layer, reloaded = load("float"), load("float", { quantize = "fp8" })
      by_layer.blocks[1]:quantize("fp8")
      reloaded.blocks[1]:load_state(load("float").blocks[1]:state())
      for _, model in ipairs({ by_layer, reloaded }) do
        local want = formats_of(model)
        want["blocks.1.attention.qkv.weight"], want["blocks.1.mlp.up"] = nil, nil
        model:save(path("saved"))
        assert.same(want, formats_of(load("saved")))
        assert_same_weights(load("saved"), model)
      end
    end
    local code = "m = gk.models.load(%q); m.blocks[2]:quantize('fp8'); m:save(%q, {dry_run = true})"
    local result = scratch.run_gk({ "-e", code:format(path("float"), path("saved")) })
    assert.matches("layers.1.self_attn.q_proj.weight has other blocks than", result.err)
  end)

  it("cannot be made without values", function()
    local config, options = models.config("llama"), { quantize = "fp8" }
    refuses("there are no values to quantise", gk.nn.skip_init, gk.models.new, config, options)
  end)

  it("refuses any other quantisation by name", function()
    models.write(path("float"), "llama", UNEVEN)
    local stored = publish(FP8)
    for text, declared in pairs({
      ["(gptq)"] = { quant_method = "gptq", bits = 4 },
      ["(compressed-tensors)"] = { quant_method = "compressed-tensors" },
      ["(bitsandbytes)"] = { load_in_4bit = true },
      ["weight_block_size must be [128,128], got [1,32]"] = { weight_block_size = { 1, 32 } },
      ["weight_block_size must be [128,128], got null"] = { weight_block_size = gk.json.null },
      ['activation_scheme must be "dynamic", got "static"'] = { activation_scheme = "static" },
      ['fmt must be "e4m3", got "e5m2"'] = { fmt = "e5m2" },
    }) do
      write("other", stored, text:find("must") and support.merged(FP8, declared) or declared)
      refuses(text, load, "other")
    end
    local name = "model.layers.1.mlp.down_proj.weight"
    local function refused(text, change)
      write("other", support.merged(stored, change), FP8)
      refuses(text, load, "other")
    end
    refused(name .. "_scale_inv must have shape [2, 1], got [160, 1]", {
      [name] = gk.quantize(gk.dequantize(stored[name]), "fp8_rows"),
    })
    refused(
      "input_scale is the scale of",
      { ["model.layers.1.mlp.down_proj.input_scale"] = gk.ones({}) }
    )
    local bytes = weights_in("stored")
    for text, edit in pairs({
      ["there is no tensor " .. name .. "_scale_inv"] = {
        name .. "_scale_inv",
        name .. "_scale_one",
      },
      ["is quantised (e5m2)"] = { "F8_E4M3", "F8_E5M2" },
    }) do
      scratch.write(path("other/model.safetensors"), (bytes:gsub(table.unpack(edit))))
      refuses(text, load, "other")
    end
    refuses(
      'quantize must be fp8, mxfp4 or false, got "int8"',
      load,
      "float",
      { quantize = "int8" }
    )
    refuses("so it needs quantize", load, "float", { targets = { "head" } })
  end)
end)
