-- Trains a small mixture-of-experts language model that predicts the next byte of a text.
--
--   gk scripts/train_lm.lua [TEXT_FILE] [--steps N]        --help lists the other flags
--
-- Read it from the top: the model with its backward pass, the batches, a training step, the loop
-- and the results. docs/tutorial.md goes with it. Flags and files are dealt with in lm/.
local gk = require("gk")
local nn = gk.nn

local here = arg[0]:match("^(.*)/") or "."
local cli = dofile(here .. "/lm/cli.lua")
local corpus = dofile(here .. "/lm/corpus.lua")
local checkpoint = dofile(here .. "/lm/checkpoint.lua")

local BYTES = 256 -- the vocabulary
local CONTEXT = 8 -- the bytes that a prediction looks back on
local BYTE_WIDTH = 32 -- of one byte's embedding
local WIDTH, HIDDEN = 128, 128 -- multiples of 64, which suit the Hopper kernel
local BLOCKS, EXPERTS, TOP_K = 2, 8, 2
local BALANCE = 0.01 -- the weight of the loss that spreads tokens over the experts

local BATCH = 512
local PEAK_RATE, WARMUP_STEPS = 5e-3, 100
local STEPS_PER_REPORT, SECONDS_PER_SAVE = 100, 10
local MOST_HELD_OUT = 16384
local SAMPLE_BYTES, TEMPERATURE = 400, 0.7

-- ---- 1. The model ----
--
-- There is no tape. `forward` returns its result and a ctx, which holds whatever `backward` will
-- need. `backward` takes that ctx and the gradient of the result, adds to the gradients of the
-- layer's parameters, and returns the gradient of the input.

-- y = x + experts(norm(x))
local Block = nn.Module:extend("Block")

function Block:init()
  self.norm = nn.RMSNorm(WIDTH)
  self.experts = nn.MoE(WIDTH, HIDDEN, EXPERTS, { top_k = TOP_K, balance = BALANCE })
end

function Block:forward(x)
  local normed, norm = self.norm:forward(x)
  local update, experts = self.experts:forward(normed)
  return x + update, { norm = norm, experts = experts }
end

-- The same layers in reverse. x went two ways, so its gradient is a sum of two.
function Block:backward(ctx, dy)
  local dnormed = self.experts:backward(ctx.experts, dy) -- with the balance loss's gradient
  return dy + self.norm:backward(ctx.norm, dnormed)
end

-- Lays the embeddings of CONTEXT bytes side by side, and maps them to a score for each next byte.
local Model = nn.Module:extend("Model")

---@param dtype gk.Dtype of the activations. The parameters stay f32: layers cast them on the way.
function Model:init(dtype)
  self.dtype = dtype
  self.embed = nn.Embedding(BYTES, BYTE_WIDTH)
  self.mix = nn.Linear(CONTEXT * BYTE_WIDTH, WIDTH)
  self.blocks = {}
  for i = 1, BLOCKS do
    self.blocks[i] = Block()
  end
  self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, BYTES))
end

---@param bytes gk.Tensor [batch, CONTEXT]
---@return gk.Tensor logits [batch, BYTES]
---@return table ctx
function Model:forward(bytes)
  local ctx = { blocks = {} }
  local x
  x, ctx.embed = self.embed:forward(bytes)
  x, ctx.mix = self.mix:forward(x:to(self.dtype):reshape({ -1, CONTEXT * BYTE_WIDTH }))
  for i, block in ipairs(self.blocks) do
    x, ctx.blocks[i] = block:forward(x)
  end
  x, ctx.head = self.head:forward(x)
  return x, ctx
end

function Model:backward(ctx, dlogits)
  local dx = self.head:backward(ctx.head, dlogits)
  for i = #self.blocks, 1, -1 do
    dx = self.blocks[i]:backward(ctx.blocks[i], dx)
  end
  dx = self.mix:backward(ctx.mix, dx)
  -- A view has no backward pass of its own: the gradient takes the inverse view.
  self.embed:backward(ctx.embed, dx:reshape({ -1, CONTEXT, BYTE_WIDTH }))
end

-- ---- 2. The batches ----

---The CONTEXT bytes from each start, and the byte after them. Positions in tensors count from 0.
---@param text gk.Tensor [length]
---@param starts gk.Tensor [batch]
---@return gk.Tensor inputs [batch, CONTEXT]
---@return gk.Tensor targets [batch]
local function examples(text, starts)
  local positions = starts:reshape({ -1, 1 }) + gk.arange(CONTEXT)
  local inputs, targets = text:index_select(1, positions), text:index_select(1, starts + CONTEXT)
  return inputs:to("i32"), targets:to("i32")
end

-- ---- 3. One step ----

---Learns from a random batch. Nothing here waits for the GPU, and all that changes from step to
---step (the random numbers, the learning rate) lives on the device, so it can be captured.
---@return gk.Tensor loss
---@return gk.Tensor balance of the last block: 1 if its experts share the tokens evenly
local function train_step(model, optimizer, text)
  local inputs, targets = examples(text, gk.randint(#text - CONTEXT, { BATCH }))
  local logits, ctx = model:forward(inputs)
  local loss, loss_ctx = gk.cross_entropy.forward(logits, targets)
  model:backward(ctx, gk.cross_entropy.backward(loss_ctx, 1))
  optimizer:step()
  optimizer:zero_grad()
  return loss, ctx.blocks[BLOCKS].experts.balance_loss
end

---Rises, then falls as 1/sqrt(step). It ignores the length of the run, so a run can be extended.
local function learning_rate(step)
  return PEAK_RATE * math.min(step / WARMUP_STEPS, math.sqrt(WARMUP_STEPS / step))
end

-- ---- 4. The loop ----

---@param run lm.Run
---@param text gk.Tensor
---@param flags lm.Flags
local function train(run, text, flags)
  -- The scope frees a step's tensors as soon as it ends, but for those that it returns.
  local function step()
    return gk.scope(train_step, run.model, run.optimizer, text)
  end
  -- On a GPU, its kernels are recorded once, and from then on launched as one graph.
  step = flags.no_capture and step or gk.capture(step)

  local loss, balance
  local function train_until(last)
    while run.step < last do
      run.step = run.step + 1
      run.optimizer:set_lr(learning_rate(run.step))
      loss, balance = step()
    end
    loss, balance = loss:item(), balance:item() -- the only wait for the GPU
  end

  local saved_at = os.time()
  while run.step < flags.steps do
    local count = math.min(STEPS_PER_REPORT - run.step % STEPS_PER_REPORT, flags.steps - run.step)
    local seconds = gk.time(function()
      train_until(run.step + count)
    end, { samples = 1, warmup = 0 })
    cli.say(
      "step %5d/%d   loss %.4f   balance %.2f   %8.0f tokens/s   %s left",
      run.step,
      flags.steps,
      loss,
      balance,
      count * BATCH / seconds,
      cli.duration((flags.steps - run.step) * seconds / count)
    )
    if run.step == flags.steps or os.time() - saved_at >= SECONDS_PER_SAVE then
      cli.try(checkpoint.save, flags.checkpoint, run)
      saved_at = os.time()
    end
  end
end

-- ---- 5. The results. With no backward pass to come, a plain call gives the result alone. ----

---The mean loss over evenly spaced examples.
---@return number
local function evaluate(model, text)
  local available = #text - CONTEXT
  local count = math.min(available, MOST_HELD_OUT)
  local inputs, targets = examples(text, gk.idiv(gk.arange(count) * available, count))
  return gk.cross_entropy(model(inputs), targets):item()
end

---Continues the first bytes of `text`.
---@return string
local function sample(model, text)
  local bytes = text:narrow(1, 1, CONTEXT):totable()
  for _ = 1, SAMPLE_BYTES do
    local context = { table.unpack(bytes, #bytes - CONTEXT + 1) }
    local scores = model(gk.tensor({ context }, { dtype = "i32" })):to("f32") / TEMPERATURE
    -- The highest score after Gumbel noise is a draw from the softmax of the scores.
    local noise = -gk.log(-gk.log(gk.rand({ BYTES })))
    bytes[#bytes + 1] = (scores + noise):argmax():item()
  end
  return string.char(table.unpack(bytes))
end

-- ---- 6. The experiment ----

local flags = cli.parse(arg)
local text = cli.try(corpus.read, flags.text_file, here .. "/..")
local info = gk.info()

gk.seed(flags.seed)
local model = Model(info.device == "cpu" and "f32" or "bf16")
local optimizer = gk.optim.AdamW(model:parameters(), {
  clip = 1,
  weight_decay = 0.1,
  no_decay = function(parameter)
    return #parameter.value:shape() < 2 -- biases and norms
  end,
})

local run = { model = model, optimizer = optimizer, step = 0, text_hash = text.hash }
local start = cli.try(flags.resume and checkpoint.resume or checkpoint.begin, flags.checkpoint, run)

cli.say("device      %s (%s), %s kernels, %s", info.device, info.model, info.path, model.dtype)
cli.say("text        %s: %d bytes, and %d held out", text.name, #text.train, #text.held_out)
cli.say("model       %d blocks of %d experts, %d for each byte", BLOCKS, EXPERTS, TOP_K)
cli.say("checkpoint  %s: %s\n", flags.checkpoint, start)

if run.step < flags.steps then
  train(run, text.train, flags)
  cli.say("\nThe experts ran on the %s path.", gk.info().last_path)
  cli.say("Saved %s. To go on, add: --resume --steps %d", flags.checkpoint, 2 * run.step)
else
  cli.say("No steps are left; a higher --steps than %d trains on.", run.step)
end

local held_out_loss = gk.scope(evaluate, model, text.held_out)
cli.say("\nheld-out loss    %.4f nats per byte", held_out_loss)
cli.say("unigram entropy  %.4f: what byte frequencies alone achieve", text.entropy)
if held_out_loss > text.entropy then
  cli.say("The model has not beaten that. It needs more steps or, if it has memorised, more text.")
end
cli.say("\nA sample:\n%s", cli.printable(gk.scope(sample, model, text.held_out)))
