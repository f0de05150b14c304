-- gk.models.load and model:save, and MoE.load on whole models.
local gk = require("gk")
local lfs = require("lfs")
local models = require("support.models")
local scratch = require("support.scratch")
local support = require("support")
local close, fails, refuses = support.close, support.fails, support.refuses
local nn, null = gk.nn, gk.json.null

local IDS = { { 3, 1, 4, 1, 5, 9, 2, 6 } }
local EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

local function assert_same_state(got, want)
  local function values(layer)
    local tables = {}
    for name, t in pairs(layer:state()) do
      tables[name] = t:totable()
    end
    return tables
  end
  assert.same(values(want), values(got))
end

support.on_each_device("a model's folder", function(device)
  local path = scratch.folder_per_test()

  local function load(options)
    return gk.models.load(path(), options)
  end

  local function change_tensors(change)
    local tensors = gk.load(path())
    change(tensors)
    gk.save(path("model.safetensors"), tensors)
  end

  local function config_of(folder)
    return gk.json.load(folder .. "/config.json")
  end

  describe("loads", function()
    it("in the stored dtype or another, with routers unrounded, and draws no numbers", function()
      local model = models.new("glm4_moe", nil, { dtype = "bf16" })
      model.blocks[2].mlp.router = gk.randn({ 6, 16 })
      model:save(path())
      local before = gk.rng_state():totable()
      local loaded = load()
      assert.same(before, gk.rng_state():totable())
      assert_same_state(loaded, model)
      for dtype, again in pairs({ bf16 = loaded, f16 = load({ dtype = "f16" }) }) do
        local mlp = again.blocks[2].mlp
        assert.same({ dtype, device }, { mlp.up:dtype(), mlp.up:device() })
        assert.same({ "f32", "f32" }, { mlp.router:dtype(), mlp.choice_bias:dtype() })
        assert.same(model.blocks[2].mlp.router:totable(), mlp.router:totable())
        assert.equal(dtype, again(IDS):dtype())
      end
    end)

    it("inside a scope, with little more memory than the weights", function()
      local fields = { hidden_size = 128, intermediate_size = 240, num_local_experts = 32 }
      models.write(path(), "gpt_oss", fields, { dtype = "bf16" })
      local before, model = support.live_bytes(), nil
      gk.reset_peak()
      gk.scope(function()
        model = load({ dtype = "f32" })
      end)
      local peak, bytes = gk.memory().peak - before, 0
      for _, t in pairs(model:state()) do
        bytes = bytes + 4 * t:numel()
      end
      assert.is_true(peak < 1.15 * bytes, peak .. " " .. bytes)
      assert.same({ 1, 8, 50 }, model(IDS):shape())
    end)

    it("experts that transformers 5 has fused", function()
      local model = models.write(path(), "mixtral")
      change_tensors(function(tensors)
        for name in pairs(gk.inspect(path())) do
          tensors[name] = not name:find("block_sparse_moe") and tensors[name] or nil
        end
        for i, block in ipairs(model.blocks) do
          local prefix = ("model.layers.%d.mlp."):format(i - 1)
          tensors[prefix .. "gate.weight"] = block.mlp.router
          tensors[prefix .. "experts.gate_up_proj"] = block.mlp.up
          tensors[prefix .. "experts.down_proj"] = block.mlp.down
        end
      end)
      assert_same_state(load(), model)
    end)

    it("the experts of one layer, with the rules of their architecture", function()
      for _, architecture in ipairs({ "deepseek_v3", "glm4_moe", "gpt_oss" }) do
        local want, x = models.write(path(), architecture).blocks[2].mlp, gk.randn({ 9, 16 })
        local layer = nn.MoE.load(path(), "model.layers.1")
        assert_same_state(layer, want)
        close(layer(x), want(x), 0)
      end
    end)

    it("past old rotary frequencies and the layers that predict further tokens", function()
      local model = models.write(path(), "deepseek_v3")
      change_tensors(function(tensors)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = gk.ones({ 2 })
        tensors["model.layers.2.eh_proj.weight"] = gk.ones({ 16, 32 })
      end)
      assert_same_state(load(), model)
    end)

    it("a tied head whichever of the two is stored, unless they differ", function()
      local model = models.write(path(), "llama", { tie_word_embeddings = true })
      local weight = model.embed.weight
      assert.is_nil(gk.inspect(path())[HEAD])
      for _, stored in ipairs({ { weight }, { weight, weight }, { nil, weight } }) do
        change_tensors(function(tensors)
          tensors[EMBEDDING], tensors[HEAD] = stored[1], stored[2]
        end)
        local loaded = load()
        assert.equal(loaded.embed.weight, loaded.head.weight)
        assert_same_state(loaded, model)
      end
      change_tensors(function(tensors)
        tensors[EMBEDDING], tensors[HEAD] = weight, weight:clone()
        tensors[HEAD][{ 50, 16 }] = 77
      end)
      local code = ("print(gk.models.load(%q).head.weight[{50, 16}]:item())"):format(path())
      local result = scratch.run_gk({ "-e", code })
      assert.equal("77.0\n", result.out)
      assert.matches("lm_head.weight has other values", result.err, 1, true)
    end)

    it("the stop tokens of generation_config.json, or else of config.json", function()
      assert.same({}, models.write(path(), "llama").stop_tokens)
      models.write(path(), "llama", { eos_token_id = 7 })
      for text, want in pairs({
        ["{}"] = { 7 },
        ['{"eos_token_id": null}'] = { 7 },
        ['\u{FEFF}{"eos_token_id": [4, 5]}\r\n'] = { 4, 5 },
      }) do
        scratch.write(path("generation_config.json"), text)
        assert.same(want, load().stop_tokens)
      end
      scratch.write(path("generation_config.json"), '{"eos_token_id": "end"}')
      fails(load, 'generation_config.json: eos_token_id must be an integer', '"end"')
    end)

    it("with a field's default if it is absent, but none if it is null", function()
      local function built(architecture, key, value, fields)
        local config = models.config(architecture, fields)
        config[key] = value
        return gk.models.new(config)
      end
      assert.equal(1536, built("deepseek_v3", "q_lora_rank", nil).blocks[1].attention.q_rank)
      assert.is_nil(built("deepseek_v3", "q_lora_rank", null).blocks[1].attention.q_rank)
      assert.equal("sigmoid", built("glm4_moe", "norm_topk_prob", nil).blocks[2].mlp.gate)
      assert.equal("sigmoid_all", built("glm4_moe", "norm_topk_prob", null).blocks[2].mlp.gate)
      local sliding = { use_sliding_window = true, max_window_layers = 1 }
      assert.same({ false, 4096 }, built("qwen3", "sliding_window", nil, sliding).windows)
      assert.same({ false, false }, built("qwen3", "sliding_window", null, sliding).windows)
      local old = { experts_per_token = 3 }
      assert.equal(4, built("gpt_oss", "num_experts_per_tok", nil, old).blocks[1].mlp.top_k)
    end)

    it("a rotary part of an odd size, rounded up at the same frequencies", function()
      local model = models.new("glm4_moe", { head_dim = 6, rope_theta = 8 })
      local rotary = model.blocks[1].attention.rotary
      assert.equal(4, rotary.features)
      assert.near(8 ^ (-2 / 3), rotary.base ^ (-2 / 4), 1e-12)
    end)

    it("past fields that change nothing in transformers", function()
      for _, case in ipairs({
        { "llama", { sliding_window = 2, use_sliding_window = false } },
        { "llama", { rope_scaling = { rope_type = "default", factor = 2 } } },
        { "llama", { eos_token_id = -1 } },
        { "qwen3", { max_window_layers = -1 } },
      }) do
        local model = models.new(case[1], case[2])
        close(model(IDS), models.new(case[1])(IDS), 0)
        assert.same({}, model.stop_tokens)
      end
      local yarn = { rope_type = "yarn", factor = 4, attn_factor = 0.5 }
      gk.json.save(path("config.json"), models.config("qwen3", { rope_scaling = yarn }))
      local code = 'print(("%%.4f"):format(gk.models.new(%q).blocks[1].attention.rotary.scale))'
      local result = scratch.run_gk({ "-e", code:format(path()) })
      assert.equal("1.1386\n", result.out)
      assert.matches("attn_factor is ignored", result.err, 1, true)
    end)
  end)

  describe("is refused by name", function()
    it("for a field that would change the result", function()
      local yarn = { rope_type = "yarn", factor = 2 }
      for _, case in ipairs({
        { "llama", { model_type = "gemma3" }, 'qwen3, qwen3_moe, got "gemma3"' },
        { "llama", { quantization_config = { quant_method = "awq" } }, "is quantised (awq)" },
        { "llama", { hidden_act = "gelu" }, 'hidden_act must be one of silu, swish, got "gelu"' },
        { "llama", { rope_scaling = { type = "dynamic" } }, "rope_scaling: type must be one of" },
        { "llama", { rope_parameters = { mrope_section = {} } }, 'no field "mrope_section"' },
        { "llama", { rope_scaling = yarn, partial_rotary_factor = 0.5 }, "partial_rotary_factor" },
        { "llama", { sliding_window = 8 }, "a llama model cannot have a sliding_window, got 8" },
        { "llama", { is_causal = false }, "is_causal must be true" },
        { "llama", { per_layer_config = { ["0"] = {} } }, "per_layer_config" },
        { "llama", { num_key_value_heads = 3 }, "num_key_value_heads must divide" },
        { "llama", { head_dim = 512 }, "up to 256 features (head_dim), got 512" },
        { "llama", { hidden_size = "16" }, "hidden_size must be an integer" },
        { "llama", { num_hidden_layers = 1e9 }, "num_hidden_layers must be at most" },
        { "qwen3", { layer_types = { "full_attention" } }, "must have 2 entries, got 1" },
        { "qwen3", { layer_types = { "full_attention", "sliding_attention" } }, "layer_types[2]" },
        { "gpt_oss", { layer_types = { "full_attention", "chunked" } }, 'got "chunked"' },
        { "mixtral", { num_experts_per_tok = 4 }, "is 4, but there are 3 experts" },
        { "deepseek_v3", { scoring_func = "softmax" }, "scoring_func must be one of sigmoid" },
        { "deepseek_v3", { topk_method = "greedy" }, "topk_method must be one of noaux_tc" },
        { "deepseek_v3", { moe_layer_freq = 2 }, "moe_layer_freq must be 1, got 2" },
        { "glm4_moe", { n_group = 4 }, "n_group must divide the 6 experts, got 4" },
        { "glm4_moe", { num_experts_per_tok = 5 }, "is 5, but topk_group = 2 leaves 4 experts" },
        { "glm4_moe", { topk_group = 4 }, "topk_group must be at most n_group, 3, got 4" },
      }) do
        models.write(path(), case[1])
        gk.json.save(path("config.json"), models.config(case[1], case[2]))
        fails(load, "models.load: " .. path("config.json"), case[3])
      end
    end)

    it("for a tensor that is missing, left over or misshapen, before any is read", function()
      local last = "model.layers.1.mlp.experts.4.down_proj.weight"
      for _, case in ipairs({
        { last, nil, "there is no tensor " .. last },
        { HEAD, nil, "there is no tensor lm_head.weight" },
        { "model.layers.1.mlp.gate.weight", nil, "no tensor model.layers.1.mlp.gate.weight" },
        { last, gk.ones({ 8, 16 }), last .. " must have shape [16, 8], got [8, 16]" },
        { last, gk.ones({ 16, 8 }, { dtype = "u8" }), last .. " is quantised (u8)" },
        { last .. "_scale_inv", gk.ones({ 1 }), "is the scale of a quantised weight" },
        { "model.layers.0.self_attn.q_proj.bias", gk.ones({ 16 }), "q_proj.bias has no place" },
        { "model.layers.2.input_layernorm.weight", gk.ones({ 16 }), "layers.2.input_layernorm" },
      }) do
        models.write(path(), "qwen3_moe", { vocab_size = 20000 })
        change_tensors(function(tensors)
          tensors[case[1]] = case[2]
        end)
        local before = support.live_bytes()
        gk.reset_peak()
        fails(load, path(), case[3])
        assert.is_true(gk.memory().peak - before < 20000 * 16)
      end
    end)

    it("for a path that is no folder", function()
      models.write(path(), "llama")
      refuses('there is no folder "Qwen/Qwen3-0.6B"', gk.models.load, "Qwen/Qwen3-0.6B")
      refuses('there is no folder ""', gk.models.load, "")
      refuses(path("config.json") .. " is a file; name", gk.models.new, path("config.json"))
    end)

    it("for a file that is absent or cut short", function()
      fails(load, "models.load: " .. path("config.json"), "No such file")
      models.write(path(), "llama")
      scratch.write(path("model.safetensors"), scratch.read(path("model.safetensors")):sub(1, -9))
      fails(load, "models.load: " .. path("model.safetensors"))
      os.remove(path("model.safetensors"))
      fails(load, "the folder has no safetensors file")
    end)
  end)

  describe("is saved", function()
    it("with its parents, the tokenizer's files, and config.json as it was", function()
      models.write(path(), "qwen3_moe", { mlp_only_layers = {}, rope_theta = 12.0, extra = {} })
      scratch.write(path("blob"), "\0\xFF%s\r\n")
      assert(lfs.link(path("blob"), path("tokenizer.model"), true))
      scratch.write(path("chat_template.jinja"), "")
      local target = path("a b/100%d/é")
      load({ dtype = "bf16" }):save(target .. "/")
      local names = { "chat_template.jinja", "config.json", "model.safetensors", "tokenizer.model" }
      assert.same(names, scratch.list(target))
      assert.equal("\0\xFF%s\r\n", scratch.read(target .. "/tokenizer.model"))
      assert.same({ format = "pt" }, select(2, gk.inspect(target)))
      local text = scratch.read(target .. "/config.json")
      assert.equal(scratch.read(path("config.json")):gsub("float32", "bfloat16"), text)
      for _, line in ipairs({ ": [],", '"extra": {}', ": 12.0", ": null", '"torch_dtype": "bf' }) do
        assert.matches(line, text, 1, true)
      end
      models.write(path(), "llama", { dtype = "bfloat16" }, { dtype = "f16" })
      assert.same({ "float16" }, { config_of(path()).dtype, config_of(path()).torch_dtype })
    end)

    it("with the fields that transformers 4 reads, beside those of 5", function()
      local linear = { rope_type = "linear", factor = 2 }
      for architecture, case in pairs({
        llama = { { rope_type = "linear", factor = 2 }, { rope_scaling = linear } },
        glm4_moe = { { partial_rotary_factor = 0.25 }, { partial_rotary_factor = 0.25 } },
        gpt_oss = { {}, { rope_scaling = { rope_type = "default" } } },
      }) do
        case[1].rope_theta = 7
        local model = models.write(path(), architecture, { rope_parameters = case[1] })
        local config = config_of(path())
        assert.same({ 7, case[1] }, { config.rope_theta, config.rope_parameters })
        assert.same(case[2].rope_scaling, config.rope_scaling)
        assert.same(case[2].partial_rotary_factor, config.partial_rotary_factor)
        close(load()(IDS), model(IDS), 0)
      end
      models.write(path(), "qwen3_moe", { num_experts = null, num_local_experts = 3 })
      assert.equal(3, config_of(path()).num_experts)
    end)

    it("with the model's own stop tokens, whatever the folder held", function()
      scratch.write(path("generation_config.json"), '{"eos_token_id": 9, "top_k": 5}')
      local model = models.write(path(), "llama", { eos_token_id = 7 })
      assert.same({ eos_token_id = { 7 }, top_k = 5 }, gk.json.load(path("generation_config.json")))
      for _, ids in ipairs({ { 4, 5 }, {} }) do
        model.stop_tokens = ids
        model:save(path("new"))
        assert.same(ids, gk.models.load(path("new")).stop_tokens)
      end
    end)

    it("with a warning if the tokenizer's folder has gone", function()
      models.write(path("a"), "llama")
      local code = "local m = gk.models.load(%q); assert(os.rename(%q, %q)); m:save(%q)"
      local result = scratch.run_gk({ "-e", code:format(path("a"), path("a"), path("b"), path()) })
      assert.equal(0, result.status)
      assert.matches(path("a") .. " is gone, so its tokenizer", result.err, 1, true)
    end)

    it("over its source, whole or in shards, and leaves no other version", function()
      models.write(path(), "olmoe")
      scratch.write(path("tokenizer.json"), "{}")
      for _, shard_bytes in ipairs({ 20000, 9000, 9000, 1e9, 20000 }) do
        local model = load()
        model.norm.weight:add_(1)
        model:save(path(), { shard_bytes = shard_bytes })
        assert_same_state(load(), model)
        local names = scratch.list(path())
        local shards = tonumber(names[2]:match("%-of%-(%d+)"))
        assert.same({ shard_bytes < 1e9, 3 + (shards or 0) }, { shards ~= nil, #names })
        assert.equal("{}", scratch.read(path("tokenizer.json")))
      end
    end)

    it("so that a killed or failed save leaves the old model", function()
      local model = models.write(path(), "llama", { vocab_size = 4000 })
      local code = [[local model = gk.models.load(%q)
        model.norm.weight:fill_(0)
        model:save(%q, { shard_bytes = %d })]]
      for _, shard_bytes in ipairs({ 1 << 30, 20000 }) do
        local arguments = { "-e", code:format(path(), path(), shard_bytes) }
        assert.equal(scratch.KILLED, scratch.run_gk(arguments, scratch.killed_after(100)).status)
        assert_same_state(load(), model)
        local failed = scratch.run_gk(arguments, scratch.room_for(100))
        assert.matches("save: .*File too large", failed.err)
        assert_same_state(load(), model)
      end
      model:save(path())
      assert.same({ "config.json", "model.safetensors" }, scratch.list(path()))
    end)

    it("of which a save in another dtype that fails early leaves no trace", function()
      models.write(path(), "llama", { vocab_size = 4000 })
      local code = ("gk.models.load(%q, { dtype = 'f16' }):save(%q)"):format(path(), path())
      local failed = scratch.run_gk({ "-e", code }, scratch.room_for(8))
      assert.matches("save: .*File too large", failed.err)
      assert.same({ "config.json", "model.safetensors" }, scratch.list(path()))
    end)

    it("whose outline skip_init gives with no memory for the weights", function()
      models.new("mixtral", { tie_word_embeddings = true, vocab_size = 20000 }):save(path())
      gk.trim_memory()
      gk.reset_peak()
      local before, outline = gk.memory().live, nn.skip_init(gk.models.new, path())
      assert.is_true(gk.memory().peak - before < 20000 * 16)
      assert.equal(256, outline.max_length)
      assert.is_true(rawequal(outline.head.weight, outline.embed.weight))
    end)

    it("with adapters merged, one at a time, and the model unchanged", function()
      local fields = { tie_word_embeddings = true, num_hidden_layers = 12, hidden_size = 64 }
      fields.intermediate_size = 256
      local model = models.new("llama", fields)
      model.blocks[1] = nn.Recompute(model.blocks[1])
      local adapted = nn.LoRA(model, { rank = 2, alpha = 3 })
      for _, p in ipairs(adapted:parameters()) do
        p.value:copy_(gk.randn_like(p.value) * 0.05)
      end
      local want, before = adapted(IDS), support.live_bytes()
      gk.reset_peak()
      adapted:save(path())
      assert.is_true(gk.memory().peak - before < 12 * 3 * 64 * 256 * 4 / 3)
      close(load()(IDS), want, 1e-4)
      close(adapted(IDS), want, 0)
      assert.is_false(config_of(path()).tie_word_embeddings)
    end)

    it("only as the model that config.json describes", function()
      local Own = nn.SwiGLU:extend("SwiGLU")
      for _, case in ipairs({
        { "attention", nn.MoBA(16, 4, { kv_heads = 2 }), "blocks.2.attention is MoBA(16, 4" },
        { "attention", nn.Attention(16, 4, { kv_heads = 2, softcap = 5 }), "softcap = 5" },
        { "mlp", nn.SwiGLU(16, 13), "blocks.2.mlp" },
        { "mlp", Own(16, 12), "blocks.2.mlp is SwiGLU" },
        { "extra", nn.Linear(2, 2), "blocks.2.extra has no place in a llama checkpoint" },
        { "mlp_norm", nil, "blocks.2.mlp_norm is missing" },
        { "residual_scale", 0.5, "blocks.2 is Block(residual_scale = 0.5)" },
      }) do
        local model = models.new("llama")
        model.blocks[2][case[1]] = case[2]
        refuses(case[3], model.save, model, path("new"))
      end
      local model = models.new("llama", { rope_scaling = { type = "linear", factor = 2 } })
      model.config.rope_scaling.factor = 8
      refuses("blocks.1.attention has other rotary frequencies", model.save, model, path("new"))
      model = models.new("mixtral")
      model.blocks[1].owner = model
      refuses("blocks.1.owner has no place", model.save, model, path("new"))
      model.blocks[1].owner = nil
      model.windows[1], model.windows[2] = 3, 3
      refuses("windows[1] is 3", model.save, model, path("new"))
      model.blocks[2], model.blocks[1].mlp.top_k, model.blocks[1].mlp.balance = nil, 1, 0.1
      refuses("top_k = 1", model.save, model, path("new"))
      assert.same({}, scratch.list(path()))
      local config = model.config
      config.sliding_window, config.num_hidden_layers, config.num_experts_per_tok = 3, 1, 1
      model:save(path())
      close(load()(IDS), model(IDS), 0)
    end)

    it("or tried beforehand, and a file in the way is named", function()
      local model = models.new("llama")
      model:save(path("new"), { dry_run = true })
      assert.same({}, scratch.list(path("new")))
      scratch.write(path("file"), "")
      refuses("save: " .. path("file") .. ": it is not a folder", model.save, model, path("file"))
      refuses("Not a directory", model.save, model, path("file/inside"), { dry_run = true })
      refuses("the path is empty", model.save, model, "")
    end)
  end)
end)
