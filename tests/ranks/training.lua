-- Layers and optimisers on several ranks, against one process on the whole batch. Every rank
-- computes that reference for itself, from the same seed.
local t = ...
local gk = require("gk")
local dist, nn = gk.dist, gk.nn
local rank, size = dist.rank(), dist.size()

local ELEMENT, L2 = { f32 = 2e-5, bf16 = 2e-2 }, { f32 = 2e-5, bf16 = 1e-2 }

-- Each rank rounds its own part of a sum, and the parts may cancel.
local function close_sums(got, want, dtype)
  local floor = want:numel() > 0 and want:abs():max():item() / 2 or 0
  t.close(got, want, { element = ELEMENT[dtype], l2 = L2[dtype], floor = floor })
end

local function own(whole)
  return whole:narrow(1, dist.share(whole:size(1)))
end

---The same layer twice: for one process, and for the ranks.
local function twins(width, hidden, experts, options, parallel)
  gk.seed(7)
  local single = nn.MoE(width, hidden, experts, options)
  gk.seed(7)
  options.parallel = parallel
  return single, nn.MoE(width, hidden, experts, options)
end

---One pass of both, in which this rank has the tokens that `part` picks.
local function compare_pass(single, layer, x, part)
  local dtype, dy = x:dtype(), gk.randn(x:shape(), { dtype = x:dtype() })
  local want, want_ctx = single:forward(x)
  local want_dx = single:backward(want_ctx, dy)
  local y, ctx = layer:forward(part(x))
  local dx = layer:backward(ctx, part(dy) * size) -- the whole loss is the mean of the ranks'
  dist.average_gradients(layer:parameters())

  close_sums(y, part(want), dtype)
  close_sums(dx / size, part(want_dx), dtype)
  t.close(ctx.counts, want_ctx.counts)
  t.close(ctx.balance_loss, want_ctx.balance_loss, 1e-5)
  local parameters = layer:parameters()
  for i, whole in ipairs(single:parameters()) do
    local is_expert = whole.name:find("^up") or whole.name:find("^down")
    local is_part = layer.parallel == "experts" and is_expert
    close_sums(parameters[i].grad, is_part and own(whole.grad) or whole.grad, dtype)
  end
  return ctx
end

for _, parallel in ipairs({ "data", "experts" }) do
  t.case(parallel .. ": results and gradients are those of one process", function()
    for turn = 1, 12 do
      local experts, is_tiled = turn == 1 and 1 or math.random(2, 9), turn % 4 == 0
      local width = is_tiled and 64 or math.random(1, 9)
      local hidden = is_tiled and 128 or math.random(1, 9)
      local single, layer = twins(width, hidden, experts, {
        top_k = math.random(math.min(2, experts), math.min(3, experts)),
        gate = experts == 1 and "softmax"
          or ({ "softmax", "softmax_all", "sigmoid" })[turn % 3 + 1],
        balance = experts > 1 and turn % 2 * 30 or 0,
      }, parallel)
      local x = gk.randn({ math.random(2, 40), 2, width }, { dtype = is_tiled and "bf16" or "f32" })
      compare_pass(single, layer, x, own)
    end
  end)

  t.case(parallel .. ": so are those of biases and shared experts", function()
    local options = { bias = true, router_bias = true, shared = 4, swiglu_limit = 0.5, scale = 2 }
    local single, layer = twins(6, 5, 7, options, parallel)
    for _, name in ipairs({ "up_bias", "down_bias" }) do
      single[name]:copy_(gk.randn(single[name]:shape()))
      layer[name]:copy_(parallel == "experts" and own(single[name]) or single[name])
    end
    compare_pass(single, layer, gk.randn({ 23, 6 }), own)
  end)

  t.case(parallel .. ": a rank may have no tokens, and so may all", function()
    for _, tokens in ipairs({ 9, 0 }) do
      for _, dtype in ipairs({ "f32", "bf16" }) do
        local single, layer = twins(64, 64, 4, { balance = 3 }, parallel)
        compare_pass(single, layer, gk.randn({ tokens, 64 }, { dtype = dtype }), function(whole)
          return whole:narrow(1, 1, rank == size - 1 and tokens or 0)
        end)
      end
    end
  end)
end

t.case("experts: a rank may receive no tokens", function()
  for _, dtype in ipairs({ "f32", "bf16" }) do
    local single, layer = twins(64, 64, 6, { balance = 1 }, "experts")
    single.router:narrow(1, 1, 2):add_(0.25) -- positive tokens now choose rank 0's experts
    layer.router:copy_(single.router)
    local ctx = compare_pass(single, layer, gk.rand({ 11, 64 }, { dtype = dtype }), own)
    t.close(ctx.counts, gk.tensor({ 11, 11, 0, 0, 0, 0 }, { dtype = "i32" }))
  end
end)

t.case("experts: an error in one rank's backward is an error on all", function()
  local layer = nn.MoE(64, 64, 4, { parallel = "experts" })
  local y, ctx = layer:forward(gk.randn({ 32, 64 }))
  local is_last = rank == size - 1
  t.refuses("dy must have shape", layer.backward, layer, ctx, is_last and y:narrow(1, 1, 3) or y)
  local function gradients()
    return gk.cat({ layer:grad("router"):reshape({ -1 }), layer:grad("up"):reshape({ -1 }) }, 1)
  end
  layer:backward(ctx, y)
  local want, room = gradients(), 0
  repeat
    layer:zero_grad()
    gk.trim_memory()
    gk.empty({ room // 8 }) -- garbage, which lets gk's own second try get further
    gk.set_memory_limit(is_last and gk.memory().live + room or nil)
    local ok, problem = pcall(layer.backward, layer, ctx, y)
    gk.set_memory_limit(nil)
    assert(ok or problem:find("out of memory"), problem)
    t.close(dist.all_reduce(gk.tensor(ok and 1 or 0)), gk.tensor(ok and size or 0))
    room = room + room // 4 + 1024
  until ok
  t.close(gradients(), want)
end)

t.case("experts: the layer starts as its part of one process's, and says so", function()
  local single, layer = twins(3, 5, 7, {}, "experts")
  t.close(layer.up, own(single.up))
  t.close(layer.down, own(single.down))
  assert(
    tostring(layer):find("MoE(3, 5, 7, balance = 0, gate = softmax, parallel = experts", 1, true)
  )
  local x, options = gk.randn({ 4, 3 }), { top_k = 2, parallel = "experts" }
  t.close(gk.moe(x, layer.router, layer.up, layer.down, options), single(x), 1e-5)
end)

t.case("experts: quantised ones give the result and dx of one process, also in FP8", function()
  local single = nn.MoE(128, 128, 5)
  for _, run in ipairs({ { "mxfp4" }, { "fp8" }, { "fp8", true } }) do
    local function passes(x, part, parallel)
      local up, down = gk.quantize(part(single.up), run[1]), gk.quantize(part(single.down), run[1])
      local options = { top_k = 2, fp8 = run[2], parallel = parallel }
      local y, ctx = gk.moe.forward(x, single.router, up, down, options)
      return y, (gk.moe.backward(ctx, x))
    end
    local x = gk.randn({ 23, 128 })
    local y, dx = passes(own(x), own, "experts")
    local want_y, want_dx = passes(x, x.clone)
    t.close(y, own(want_y), run[2] and 1e-2 or 1e-5) -- a last bit may change an FP8 code
    t.close(dx, own(want_dx), 1e-5)
  end
end)

t.case("experts: each rank loads its own from a checkpoint", function()
  local single, folder = nn.MoE(4, 3, 5), os.tmpname()
  local fused = { ["experts.gate_up_proj"] = single.up, ["experts.down_proj"] = single.down }
  local tensors = { ["a.mlp.gate.weight"] = single.router, ["b.mlp.gate.weight"] = single.router }
  for name, tensor in pairs(fused) do
    tensors["a.mlp." .. name] = tensor
  end
  for e = 1, 5 do
    local name = ("b.mlp.experts.%d.%%s_proj.weight"):format(e - 1)
    tensors[name:format("gate")] = single.up[e]:narrow(1, 1, 3)
    tensors[name:format("up")], tensors[name:format("down")] =
      single.up[e]:narrow(1, 4, 3), single.down[e]
  end
  assert(os.remove(folder) and os.execute("mkdir " .. folder))
  gk.save(folder .. "/model.safetensors", tensors)
  assert(io.open(folder .. "/config.json", "w")):write('{"model_type": "mixtral"}'):close()
  for _, name in ipairs({ "a", "b" }) do
    local layer = nn.MoE.load(folder, name, { parallel = "experts" })
    t.close(layer.up, own(single.up))
    t.close(layer.down, own(single.down))
    layer:load_state(single:state())
  end
  assert(os.remove(folder .. "/model.safetensors") and os.remove(folder .. "/config.json"))
  assert(os.remove(folder))
end)

local function trainee(parallel, dtype)
  gk.seed(5)
  local experts = nn.MoE(8, 6, 5, { balance = 0.1, parallel = parallel, dtype = dtype })
  local model = nn.Sequential(nn.Linear(4, 8), experts, nn.Linear(8, 4))
  return model, gk.optim.SGD(model:parameters(), { lr = 0.5, momentum = 0.9, clip = 0.01 })
end

---Returns the loss and the gradients' norm.
local function train_step(model, optimizer, x, is_parallel)
  local y, ctx = model:forward(x)
  model:backward(ctx, (y - x) / x:numel())
  local loss = ((y - x) ^ 2):mean()
  if is_parallel then
    dist.average_gradients(model:parameters())
    dist.all_reduce_(loss, { reduce = "mean" })
  end
  optimizer:step()
  optimizer:zero_grad()
  return loss, optimizer:grad_norm()
end

local function compare_states(single, parallel, tolerance)
  local whole = dist.gather_state(parallel:state())
  assert((whole ~= nil) == (rank == 0))
  for name, want in pairs(whole and single:state() or {}) do
    t.close(whole[name], want, tolerance)
  end
end

for _, parallel in ipairs({ "data", "experts" }) do
  t.case(parallel .. ": clipped training follows one process, and the ranks stay alike", function()
    local single, single_optimizer = trainee()
    local model, optimizer = trainee(parallel)
    local x = gk.zeros({ 6 * size, 4 })
    local function step()
      return train_step(model, optimizer, own(x), true)
    end
    step = parallel == "data" and dist.transport() == "nccl" and gk.capture(step) or step
    for _ = 1, 5 do
      x:copy_(gk.randn(x:shape()))
      local want_loss, want_norm = train_step(single, single_optimizer, x)
      local loss, norm = step()
      assert(want_norm:item() > 0.01)
      t.close(loss, want_loss, 1e-5)
      t.close(norm, want_norm, 1e-5)
    end
    compare_states(single, model, 1e-5)
    compare_states(single_optimizer, optimizer, 1e-4)
    local weight = model:parameters()[1].value
    t.close(weight, dist.broadcast(weight))
  end)
end

t.case("experts: the state of one process loads into the ranks, and comes back", function()
  local single, single_optimizer = trainee(nil, "bf16")
  train_step(single, single_optimizer, gk.randn({ 9, 4 }))
  local model, optimizer = trainee("experts", "bf16")
  model:load_state(single:state())
  optimizer:load_state(single_optimizer:state())
  compare_states(single, model, 0)
  compare_states(single_optimizer, optimizer, 0)
end)

t.case("broadcast_parameters leaves each rank its experts", function()
  gk.seed(rank)
  local layer = nn.MoE(4, 4, 6, { parallel = "experts" })
  local router, up = dist.broadcast(layer.router), layer.up:clone()
  dist.broadcast_parameters(layer:parameters())
  t.close(layer.router, router)
  t.close(layer.up, up)
end)

if size > 1 then
  t.case("experts: wrong shapes and passes out of step are errors on all ranks", function()
    local single, layer = twins(4, 4, 6, {}, "experts")
    local x, options = gk.ones({ 3, 4 }), { top_k = 2, parallel = "experts" }
    local down = rank == 1 and single.down or layer.down
    local text = ("down must have shape [%d, 4, 4], got [6, 4, 4]"):format(
      select(2, dist.share(6, 1))
    )
    t.refuses(text, gk.moe, x, layer.router, layer.up, down, options)
    local contexts = { select(2, layer:forward(x)), (select(2, layer:forward(x))) }
    t.refuses("out of step", layer.backward, layer, contexts[rank == 0 and 1 or 2], x)
    t.close(layer(x), single(x), 1e-5)
  end)
end
