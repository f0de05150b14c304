-- The network from scaled features to binary codes, and its training with gk.gather_lse.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local in_chunks = dofile(here .. "/chunks.lua")

local encoder = {}

local HIDDEN, BATCH, LEARNING_RATE, NOISE = 256, 128, 4e-3, 0.4
local SPREAD = 16 -- the loss's scale times the bits, so that scores have one range at every length
local BANK, REFRESH = 65536, 10 -- the most codes that a batch meets, and the steps that they serve

---@param width integer of the features
---@param bits integer
---@param hidden? integer
---@return gk.Module network gives two values for each bit
function encoder.new(width, bits, hidden)
  local nn = gk.nn
  hidden = hidden or HIDDEN
  return nn.Sequential(nn.Linear(width, hidden), gk.gelu, nn.Linear(hidden, 2 * bits), gk.tanh)
end

---@param state table<string, gk.Tensor> of a network from encoder.new
---@return gk.Module network
function encoder.from_state(state)
  local first, last = state["1.weight"], state["3.weight"]
  local network = encoder.new(first:size(2), #last // 2, #first)
  network:load_state(state)
  return network
end

---@param network gk.Module|function
---@param features gk.Tensor
---@return gk.Tensor codes
function encoder.encode(network, features)
  return in_chunks(features, HIDDEN, function(x)
    return gk.pack_codes(network(x):reshape({ #x, -1, 2 }))
  end)
end

---Each bit is the side of a random plane through the mean.
---@param features gk.Tensor
---@param bits integer
---@return gk.Tensor codes
function encoder.project_randomly(features, bits)
  local planes = gk.randn({ features:size(2), 2 * bits })
  return encoder.encode(function(x)
    return gk.matmul(x, planes)
  end, features)
end

---Each batch is pulled toward the network's own recent codes for rows that share a label with it.
---@param network gk.Module
---@param features gk.Tensor
---@param labels gk.Tensor i64: [N], or [N, W] of label sets
---@param settings {bits: integer, steps: integer}
function encoder.train(network, features, labels, settings)
  local bits = settings.bits
  local optimizer = gk.optim.AdamW(network:parameters(), { lr = LEARNING_RATE })
  local bank_size = math.min(#features, BANK)
  local bank = gk.zeros({ bank_size }, { dtype = "i64" })
  local bank_labels = labels:narrow(1, 1, bank_size):clone()
  local dy = gk.full({ BATCH }, 1 / BATCH)

  local function refresh_bank()
    local rows = bank_size < #features and gk.randint(#features, { BANK }) or gk.arange(bank_size)
    bank:copy_(encoder.encode(network, features:index_select(1, rows)))
    bank_labels:copy_(labels:index_select(1, rows))
  end
  local take_step = gk.capture(function()
    local rows = gk.randint(#features, { BATCH })
    local x = features:index_select(1, rows)
    local values, network_ctx = network:forward(x + NOISE * gk.randn(x:shape()))
    ---@cast values gk.Tensor
    local loss, ctx = gk.gather_lse.forward(
      values:reshape({ BATCH, bits, 2 }),
      bank,
      labels:index_select(1, rows),
      bank_labels,
      { scale = SPREAD / bits, label_sets = #labels:shape() == 2 or nil }
    )
    network:backward(network_ctx, gk.gather_lse.backward(ctx, dy):reshape(values:shape()))
    optimizer:step()
    optimizer:zero_grad()
    return loss:mean()
  end)

  for step, bar in gk.progress(settings.steps, { unit = "steps" }) do
    gk.scope(function()
      if (step - 1) % REFRESH == 0 then
        refresh_bank()
      end
      optimizer:set_lr(LEARNING_RATE * (1 - (step - 1) / settings.steps))
      local loss = take_step()
      if step == 1 or step % math.max(settings.steps // 5, 1) == 0 then
        bar:print(("step %6d  loss %.4f"):format(step, loss:item()))
      end
    end)
  end
end

return encoder
