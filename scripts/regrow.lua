-- Dynamic sparse training: as it learns, a SparseLinear prunes weak blocks and regrows others.
local gk = require("gk")
local here = arg[0]:match("^(.*)/") or "."
local console = dofile(here .. "/lib/console.lua")
local flags = dofile(here .. "/lib/flags.lua")
local fail = console.fail

local USAGE = [[
usage: gk [--device NAME] scripts/regrow.lua [flags]

A SparseLinear learns to imitate a teacher whose blocks form a ring. It starts with as many blocks,
in random places. At each update it drops those with the smallest weights, grows as many new ones,
and draws its layout.

  --blocks N       along each side of the weight (default 16)
  --block N        the side of a block: a power of two up to 128 (default 16)
  --steps N        of training (default 600)
  --every N        steps between two updates; the last quarter has none (default 50)
  --drop SHARE     of the blocks, at first; it falls along a cosine to 0 (default 0.5)
  --grow RULE      gradient, where that is largest, as in RigL (the default); or random, as in SET
  --seed N         (default 0)
  --svg FILE.svg   save the layouts side by side
  -h, --help       print this]]

local BATCH, LEARNING_RATE = 256, 5e-3

-- ---- Flags ----

---@class regrow.Settings
---@field blocks integer
---@field block integer
---@field steps integer
---@field every integer
---@field drop number
---@field grow "gradient"|"random"
---@field seed integer
---@field svg? string

---@type table<string, flags.Flag>
local FLAGS = {
  blocks = flags.integer(4, 256),
  block = flags.block_size,
  steps = flags.integer(1, 0x7FFFFFFF),
  every = flags.integer(1, 0x7FFFFFFF),
  drop = {
    read = function(word)
      local share = tonumber(word)
      return share and share >= 0 and share <= 1 and share or nil
    end,
    expected = "a number from 0 to 1",
  },
  grow = {
    read = function(word)
      return (word == "gradient" or word == "random") and word or nil
    end,
    expected = "gradient or random",
  },
  seed = flags.integer(0, 0x7FFFFFFF),
  svg = flags.svg_name,
}

---@param words string[]
---@return regrow.Settings? settings nil if help was asked for
local function read_settings(words)
  local settings = { blocks = 16, block = 16, steps = 600, every = 50, drop = 0.5 }
  settings.grow, settings.seed = "gradient", 0
  local plain = flags.read(words, FLAGS, settings)
  if plain and plain[1] then
    fail('it takes only flags, got "%s"; --help lists them', plain[1])
  end
  return plain and settings
end

-- ---- Pruning and regrowing ----

---@param matrix gk.Tensor [..., rows, cols], in whole blocks
---@param block integer
---@return gk.Tensor scores [rows / block, cols / block]: each block's sum of squares
local function block_scores(matrix, block)
  local shape = { -1, block, matrix:size(-1) // block, block }
  return (matrix * matrix):reshape(shape):sum(4):sum(2)
end

---The layer's layout without its `count` weakest blocks, and with the `count` best absent ones.
---@param layer gk.SparseLinear
---@param growth gk.Tensor a score of at least 0 for each block
---@param count integer
---@return gk.Layout
local function next_layout(layer, growth, count)
  local layout = layer.layout
  local block, is_present = layout:block(), layout:to_blocks()[1]
  local strength = block_scores(layer:sparse_weight():to_dense(), block)
  local kept = gk.layout.topk(gk.where(is_present, strength, -1), {
    block = block,
    k = layout:count() - count,
  })
  return kept | gk.layout.topk(gk.where(is_present, -1, growth), { block = block, k = count })
end

---@param layer gk.SparseLinear
---@param x gk.Tensor the latest input
---@param dy gk.Tensor the gradient of its result
---@param rule "gradient"|"random"
---@return gk.Tensor scores one for each block, present or not
local function growth_scores(layer, x, dy, rule)
  local block = layer.layout:block()
  if rule == "random" then
    return gk.rand({ dy:size(2) // block, x:size(2) // block })
  end
  -- The gradient of a dense weight takes one GEMM, and only at an update.
  return block_scores(gk.matmul(dy, x, { trans_a = true }), block)
end

-- ---- Training ----

---@param settings regrow.Settings
---@return gk.Layout
local function ring(settings)
  local blocks = settings.blocks
  return gk.layout.from_function(function(row, col)
    local middle = (blocks + 1) / 2
    local radius = math.sqrt((row - middle) ^ 2 + (col - middle) ^ 2) / blocks
    return radius > 0.33 and radius < 0.45
  end, { rows = blocks * settings.block, block = settings.block })
end

---The number of blocks to replace after a step; 0 at most steps.
---@param settings regrow.Settings
---@param step integer
---@param layout gk.Layout
---@return integer
local function blocks_to_replace(settings, step, layout)
  local progress = step / (0.75 * settings.steps)
  if step % settings.every ~= 0 or progress >= 1 then
    return 0
  end
  local share = settings.drop * (1 + math.cos(math.pi * progress)) / 2
  local absent = settings.blocks * settings.blocks - layout:count()
  return math.min(math.ceil(share * layout:count()), absent)
end

---@param settings regrow.Settings
---@return gk.Layout[] layouts all that the student has had
local function train(settings)
  gk.seed(settings.seed)
  local block, width, target = settings.block, settings.blocks * settings.block, ring(settings)
  local teacher = gk.nn.SparseLinear(target, { bias = false })
  local first = gk.layout.random({ rows = width, block = block, density = target:density() })
  local student, layouts = gk.nn.SparseLinear(first, { bias = false }), { first }
  local optimizer = gk.optim.AdamW(student:parameters(), { lr = LEARNING_RATE })
  local rate = gk.optim.cosine_schedule(LEARNING_RATE, settings.steps)
  local test_x = gk.randn({ BATCH, width })
  local test_y = teacher(test_x)

  local function report(step)
    local loss = gk.mse_loss(student(test_x), test_y):item() / (test_y * test_y):mean():item()
    local found = (student.layout & target):count()
    local format = "step %d: relative loss %.4f, with %d of the teacher's %d blocks"
    print(format:format(step, loss, found, target:count()))
  end
  local function draw(step)
    report(step)
    print(student.layout:picture({ height = math.min(settings.blocks, 32) }) .. "\n")
  end
  local function learn(step)
    local x = gk.randn({ BATCH, width })
    local y, ctx = student:forward(x)
    local dy = (y - teacher(x)) / BATCH
    student:backward(ctx, dy)
    optimizer:set_lr(rate(step - 1))
    optimizer:step()
    optimizer:zero_grad()
    local count = blocks_to_replace(settings, step, student.layout)
    if count > 0 then
      student:set_layout(next_layout(student, growth_scores(student, x, dy, settings.grow), count))
      layouts[#layouts + 1] = student.layout
      draw(step)
    end
  end

  gk.scope(draw, 0)
  for step = 1, settings.steps do
    gk.scope(learn, step)
  end
  gk.scope(report, settings.steps)
  return layouts
end

---@param settings regrow.Settings
local function run(settings)
  if settings.svg then -- appending finds out now, and without harm, whether it can be written
    local file, why = io.open(settings.svg, "a")
    if not file then
      return fail("cannot write %s", why)
    end
    file:close()
  end
  local layouts = train(settings)
  if settings.svg then
    gk.layout.stack(layouts):save_svg(settings.svg, { entries = #layouts })
  end
end

local ok, message = pcall(function()
  local settings = read_settings(arg)
  if settings then
    run(settings)
  else
    print(USAGE)
  end
end)
if not ok then
  console.quit("regrow", console.cause(message))
end
