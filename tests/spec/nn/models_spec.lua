-- The two passes of a gk.models decoder: results, gradients, layouts, the loss and replaced layers.
local gk = require("gk")
local mock = require("support.mock")
local models = require("support.models")
local reference = require("support.model_reference")
local scratch = require("support.scratch")
local support = require("support")
local close, refuses = support.close, support.refuses
local L, nn = gk.layout, gk.nn

local function random_ids(batch, length)
  return gk.randint(50, { batch, length })
end

local function gradients(model, run)
  model:zero_grad()
  run()
  local copies = {}
  for _, p in ipairs(model:parameters()) do
    copies[p.name] = p.grad:clone()
  end
  return copies
end

local function assert_same_gradients(got, want)
  assert.is_not_nil(next(want))
  for name, grad in pairs(want) do
    local floor = grad:abs():max():item() + 1e-3
    close(got[name], grad, { element = 1e-4, l2 = 1e-4, floor = floor })
  end
end

local function step(model, ids, options, dy)
  return gradients(model, function()
    local y, ctx = model:forward(ids, options)
    model:backward(ctx, dy or gk.ones_like(y))
  end)
end

local function peak_of(fn)
  local before = support.live_bytes()
  gk.reset_peak()
  fn()
  return gk.memory().peak - before
end

support.on_each_device("a model", function(device)
  local path = scratch.folder_per_test()

  before_each(function()
    gk.seed(6)
  end)

  for _, architecture in ipairs(models.ARCHITECTURES) do
    it("gives the logits of dense ops on the checkpoint of " .. architecture, function()
      local fields = { rms_norm_eps = 0.01, rope_theta = 50, rope_parameters = {} }
      fields.sliding_window = architecture == "mixtral" and 3 or nil
      local model, ids = models.write(path(), architecture, fields), random_ids(2, 11)
      local want = gk.stack({ reference(path(), ids[1]), reference(path(), ids[2]) })
      close(model(ids), want, 1e-4)
      close(gk.models.load(path())(ids), want, 1e-4)
    end)
  end

  -- Every token takes every expert, so that no rounding can change its route.
  for _, architecture in ipairs(models.ARCHITECTURES) do
    it("follows f32 in f16, at sizes for the fastest kernels: " .. architecture, function()
      local fields = { hidden_size = 128, intermediate_size = 64, moe_intermediate_size = 32 }
      for key, value in pairs(models.config(architecture)) do
        if key:find("_experts$") then
          fields.num_experts_per_tok, fields.n_group, fields.topk_group = value, 1, 1
        elseif key:find("head_dim$") or key:find("_rank$") then
          fields[key] = 32
        end
      end
      fields.initializer_range = 0.1
      local narrow, ids = models.new(architecture, fields, { dtype = "f16" }), random_ids(2, 150)
      local wide, call = models.new(architecture, fields), { labels = ids, reduction = "sum" }
      wide:load_state(narrow:state())
      local function assert_near(got, want, name)
        local off = ((got:to("f32") - want):norm() / want:norm()):item()
        assert(off < 1e-2, ("%s is off by %g"):format(name, off))
      end
      assert_near(narrow(ids), wide(ids), "logits")
      local want = step(wide, ids, call, 1)
      for name, grad in pairs(step(narrow, ids, call, 1)) do
        assert_near(grad, want[name], name)
      end
    end)
  end

  it("has the gradients of finite differences", function()
    local fields = { num_hidden_layers = 1, hidden_size = 8, intermediate_size = 3, vocab_size = 7 }
    fields.num_local_experts, fields.tie_word_embeddings = 2, true
    local model, ids = models.new("granitemoe", fields), gk.randint(7, { 2, 4 })
    assert.is_true(gk.gradcheck(model, ids))
    assert.is_true(gk.gradcheck(model, ids, { last = true }))
    assert.is_true(gk.gradcheck(model, ids, { labels = ids }))
  end)

  it("gives the last position's logits alone, and takes arrays", function()
    local model, ids = models.new("qwen3"), random_ids(3, 5)
    close(model(ids:totable(), { last = true }), model(ids):narrow(2, 5, 1), 1e-5)
  end)

  it("gives whole ctxs to a forward that asks for them, even in a plain call", function()
    local Counting, ids = nn.Module:extend("Counting"), random_ids(2, 5)
    Counting.uses_ctx = true
    function Counting:init()
      self.model = models.new("mixtral")
    end
    function Counting:forward(given)
      return select(2, self.model:forward(given, { last = true })).blocks[2].mlp.counts, {}
    end
    assert.equal(20, Counting()(ids):sum():item())
  end)

  it("gives the pad token's embedding no gradient", function()
    for _, pad in ipairs({ 49, -1 }) do
      local grad =
        step(models.new("llama", { pad_token_id = pad }), { { 49, 3, 49 } })["embed.weight"]
      assert.equal(0, grad[50]:abs():max():item())
      assert.is_true(grad[4]:abs():max():item() > 0)
    end
  end)

  it("shows each expert layer's ctx, also under Recompute", function()
    local model, ids = models.new("glm4_moe"), random_ids(2, 5)
    local routed = select(2, model:forward(ids)).blocks[2].mlp
    assert.same({ 20, { 2, 5, 6 } }, { routed.counts:sum():item(), routed.logits:shape() })
    model.blocks[2] = nn.Recompute(model.blocks[2])
    close(select(2, model:forward(ids)).blocks[2].mlp.balance_loss, routed.balance_loss, 1e-6)
  end)

  it("adds router noise, and refuses attention dropout, only in training", function()
    local model, ids = models.new("mixtral", { router_jitter_noise = 0.3 }), random_ids(1, 4)
    local quiet = model(ids)
    assert.same(quiet:totable(), model(ids):totable())
    assert.is_false(gk.allclose(model:train()(ids), quiet))
    local block, x = model.blocks[1], gk.randn({ 1, 2, 16 })
    block.mlp.top_k = 3
    local function forward(input)
      gk.seed(1)
      return block:forward(input)
    end
    local function backward(ctx, dy)
      return block:backward(ctx, dy)
    end
    assert.is_true(gk.gradcheck(gk.op({ forward = forward, backward = backward }), x))
    model = models.new("llama", { attention_dropout = 0.1 })
    model(ids)
    refuses("attention_dropout is 0.1, which is not supported", model:train(), ids)
  end)

  describe("with labels", function()
    -- On the CPU that makes several chunks, the last one short.
    local VOCABULARY = 70001

    it("gives the loss and the gradients of cross_entropy on all the logits", function()
      local fields = { vocab_size = VOCABULARY, num_hidden_layers = 1, tie_word_embeddings = true }
      local model, ids = models.new("granitemoe", fields), random_ids(2, 65)
      local labels = gk.randint(VOCABULARY, { 2, 65 })
      labels[{ 1, { 3, 9 } }] = -100
      local logits, ctx = model:forward(ids)
      local dlosses = { mean = 2, sum = gk.tensor(0.5), none = gk.rand({ 2, 65 }) }
      for reduction, dloss in pairs(dlosses) do
        local options = { reduction = reduction, ignore_index = -100 }
        local want, loss_ctx = gk.cross_entropy.forward(logits, labels, options)
        local call = { labels = labels, reduction = reduction }
        close(model(ids, call), want, 1e-5)
        assert_same_gradients(
          step(model, ids, call, dloss),
          gradients(model, function()
            model:backward(ctx, gk.cross_entropy.backward(loss_ctx, dloss))
          end)
        )
      end
    end)

    it("gives the same where it pads the classes of a 16-bit head", function()
      local model = models.new("granitemoe", { num_hidden_layers = 1 }, { dtype = "bf16" })
      local ids, labels = random_ids(2, 70), random_ids(2, 70)
      labels[{ 1, { 3, 9 } }] = -100
      local logits, ctx = model:forward(ids)
      local loss, loss_ctx = gk.cross_entropy.forward(logits, labels, { ignore_index = -100 })
      close(model(ids, { labels = labels }), loss, 1e-4)
      local want = gradients(model, function()
        model:backward(ctx, gk.cross_entropy.backward(loss_ctx, 1))
      end)
      for _, frozen in ipairs({ "embed", "head" }) do
        model:unfreeze():freeze(frozen)
        for name, grad in pairs(step(model, ids, { labels = labels }, 1)) do
          local floor = want[name]:abs():max():item()
          close(grad, want[name], { element = 1e-2, l2 = 1e-2, floor = floor })
        end
      end
      labels[{ 2, 2 }] = 50
      refuses("holds 50, outside 0 .. 49", model, ids, { labels = labels })
    end)

    it("never holds all the logits", function()
      local model = models.new("llama", { vocab_size = VOCABULARY, num_hidden_layers = 1 })
      local ids = random_ids(device == "cpu" and 10 or 200, 64)
      model:parameters()
      local peak = peak_of(function()
        model:backward(select(2, model:forward(ids, { labels = ids })), 1)
      end)
      assert.is_true(peak < ids:numel() * VOCABULARY * 4 / 2, tostring(peak))
    end)

    it("gives 0 if none counts", function()
      assert.equal(0, models.new("llama")({ { 1, 2 } }, { labels = { { -100, -100 } } }):item())
    end)
  end)

  describe("under a #layout", function()
    it("stays inside its own, at any block size", function()
      local model, ids = models.new("gpt_oss"), random_ids(2, 19)
      for _, block in ipairs({ 1, 8, 128 }) do
        close(model(ids, { layout = L.full({ rows = 19, block = block }) }), model(ids), 1e-5)
      end
    end)

    it("gives packed documents what they get alone, from the host or the device", function()
      local model, ids = models.new("gpt_oss"), random_ids(2, 12)
      local lengths = { { 5, 7 }, { 9, 3 } }
      local positions, want = gk.zeros_like(ids), gk.empty({ 2, 12, 50 })
      for b, pair in ipairs(lengths) do
        for i, length in ipairs(pair) do
          local first = i == 1 and 1 or pair[1] + 1
          positions[b]:narrow(1, first, length):copy_(gk.arange(length))
          want[b]
            :narrow(1, first, length)
            :copy_(model(ids[b]:narrow(1, first, length):unsqueeze(1))[1])
        end
      end
      local tensor, near = gk.tensor(lengths, { dtype = "i32" }), { rows = 12, left = 9, right = 9 }
      for _, layout in ipairs({
        L.stack({ L.documents({ lengths = lengths[1] }), L.documents({ lengths = lengths[2] }) }),
        L.documents({ lengths = tensor, rows = 12, causal = false, block = 4 }),
        L.documents({ lengths = tensor, within = L.window(near) }),
      }) do
        close(model(ids, { layout = layout, per = "batch", positions = positions }), want, 1e-4)
      end
    end)

    it("takes blocks that the device has chosen for each head", function()
      local model, ids = models.new("gpt_oss"), random_ids(1, 16)
      local chosen = L.topk(gk.randn({ 4, 4, 4 }), { k = 2, per = "row", block = 4 })
      local want = step(model, ids, { layout = chosen:fetch() })
      assert_same_gradients(step(model, ids, { layout = chosen }), want)
      assert.is_false(gk.allclose(model(ids, { layout = chosen }), model(ids)))
    end)

    it("makes a step that a graph can record #graph", function()
      local code = [[
        local model = require("support.models").new("gpt_oss", { pad_token_id = 0 })
        local ids, lengths = gk.randint(50, { 2, 12 }), gk.tensor({ 5, 7 }, { dtype = "i32" })
        local documents, optimizer = gk.layout.documents, gk.optim.SGD(model:parameters())
        local fixed = documents({ lengths = { 5, 7 } })
        local function train(layout)
          local loss, ctx = model:forward(ids, { labels = ids, layout = layout })
          model:backward(ctx, 1)
          return loss
        end
        local step = gk.capture(function()
          local chosen = documents({ lengths = lengths, rows = 12, causal = true })
          local both = gk.stack({ train(fixed), train(chosen), train(nil) })
          optimizer:step()
          optimizer:zero_grad()
          return both
        end)
        local first = step():clone()
        step()
        local last = step()
        print(math.abs((last[1] - last[2]):item()) < 1e-4, gk.lt(last, first):sum():item())]]
      local setup = 'package.path = "tests/?.lua;" .. package.path'
      local result = scratch.run_gk({ "--device", device, "-e", setup, "-e", code })
      assert.same({ out = "true\t3\n", err = "", status = 0 }, result)
    end)
  end)

  describe("with other layers", function()
    it("takes one that chooses its own blocks, which refuses a caller's layout", function()
      local model, ids = models.new("llama"), random_ids(2, 40)
      local want = model(ids)
      for i, class in ipairs({ nn.MoBA, nn.TopKAttention }) do
        local layer = class(16, 4, { kv_heads = 2, block = 16, top_k = 3 })
        layer:load_state(model.blocks[i].attention:state())
        model.blocks[i].attention = i == 1 and layer or nn.Recompute(layer)
      end
      close(model(ids), want, 1e-4)
      refuses("chooses its own blocks", model, ids, { layout = L.full({ rows = 40 }) })
    end)

    it("frees nothing that a script's layer has stored", function()
      local model, ids, seen = models.new("llama", { num_hidden_layers = 3 }), random_ids(1, 4), {}
      local want, Spy = step(model, ids), nn.Module:extend("Spy")
      function Spy:init(inner)
        self.inner = inner
      end
      function Spy:forward(x, ...)
        local y, ctx = self.inner:forward(x, ...)
        table.move({ x, y }, 1, 2, #seen + 1, seen)
        return y, ctx
      end
      function Spy:backward(ctx, dy)
        seen[#seen + 1] = dy
        return self.inner:backward(ctx, dy)
      end
      model.blocks[2], model.blocks[3].mlp = Spy(model.blocks[2]), Spy(model.blocks[3].mlp)
      model(ids)
      close(step(model, ids)["embed.weight"], want["embed.weight"], 1e-6)
      assert.equal(10, #seen)
      for _, t in ipairs(seen) do
        assert.same({ 1, 4, 16 }, t:clone():shape())
      end
    end)

    it("has the same gradients under Recompute, and trains adapters alone", function()
      local model, ids = models.new("deepseek_v3"), random_ids(2, 6)
      local call = { labels = ids, layout = L.documents({ lengths = { 2, 4 } }) }
      local want = step(model, ids, call)
      for i, block in ipairs(model.blocks) do
        model.blocks[i] = nn.Recompute(block)
      end
      assert_same_gradients(step(model, ids, call), want)
      local adapted = nn.LoRA(model, { rank = 2 })
      local got = step(adapted, ids, call)
      for _, name in ipairs({ "head", "blocks.1.attention.kv_up", "blocks.2.mlp.shared.down" }) do
        local through = gk.matmul(want[name .. ".weight"], adapted:state()[name .. ".lora_a"]:t())
        assert_same_gradients(got, { [name .. ".lora_b"] = through })
      end
      assert.is_nil(got["head.weight"])
    end)
  end)

  it("needs no more memory for more blocks, in a plain call or in backward", function()
    local ids, peaks = random_ids(4, 64), {}
    for i, depth in ipairs({ 2, 8 }) do
      local model = models.new("mixtral", { num_hidden_layers = depth })
      model:parameters()
      local logits, ctx = model(ids), select(2, model:forward(ids))
      peaks[i] = {
        peak_of(function()
          model(ids)
        end),
        peak_of(function()
          model:backward(ctx, logits)
        end),
      }
    end
    assert.is_true(peaks[2][1] < 1.25 * peaks[1][1], peaks[2][1] .. " " .. peaks[1][1])
    assert.is_true(peaks[2][2] < 1.25 * peaks[1][2], peaks[2][2] .. " " .. peaks[1][2])
  end)

  it("spreads tokens over the experts of a new model, however deep", function()
    local config = models.config("qwen3_moe", { hidden_size = 64, num_hidden_layers = 24 })
    config.vocab_size, config.num_experts, config.initializer_range = 5000, 16, nil
    config.torch_dtype = "bfloat16"
    local model = gk.models.new(config)
    assert.equal("bf16", model.head.weight:dtype())
    local _, ctx = model:forward(gk.randint(5000, { 1, 256 }))
    local counts = ctx.blocks[24].mlp.counts
    assert.is_true(counts:min():item() > 32 / 4 and counts:max():item() < 32 * 2, tostring(counts))
  end)

  it("names a wrong argument", function()
    local model, ids = models.new("llama"), random_ids(2, 3)
    refuses("ids must have shape [batch, length], got [3]", model, { 1, 2, 3 })
    refuses("ids must be equally long arrays of integers", model, { { 1, 2 }, { 3 } })
    refuses("ids must be i32 or i64, got f32", model, gk.ones({ 1, 2 }))
    refuses('ids must be a tensor, got "text"', model, "text")
    refuses("50", model, { { 1, 50 } })
    refuses(
      "layout is 4 by 4, but ids have shape [2, 3]",
      model,
      ids,
      { layout = L.full({ rows = 4 }) }
    )
    refuses(
      "labels must have the shape of ids, [2, 3], got [1, 1]",
      model,
      ids,
      { labels = { { 1 } } }
    )
    refuses("last cannot go with labels", model, ids, { labels = ids, last = true })
    refuses('reduction needs labels, got "sum" alone', model, ids, { reduction = "sum" })
    refuses('unknown option "mask"', model, ids, { mask = ids })
    refuses("dy must be a tensor, got 1", model.backward, model, select(2, model:forward(ids)), 1)
    refuses("ctx must come from this layer's forward", model.backward, model, {}, 1)
  end)
end)

mock.repeat_spec("a model keeps chosen layouts on a mock GPU", "#layout", 3)
