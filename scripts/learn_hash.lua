-- Trains an encoder from features to binary codes with gk.gather_lse, and measures retrieval.
local gk = require("gk")
local lib = (arg[0]:match("^(.*)/") or ".") .. "/lib/"
local flags = dofile(lib .. "flags.lua")
local labelled = dofile(lib .. "labelled.lua")

local USAGE = [[
usage: gk [--device NAME] scripts/learn_hash.lua [DATA | FEATURES LABELS] [flags]

DATA is a CSV table with a column of labels, or an npz file with an array of each. FEATURES is
[N, ...] and LABELS is [N], of integers, each as npy or CSV. With no files, clustered data is made.
A fifth of the rows is held out, to search the rest by Hamming distance.

  --bits N      the length of a code, from 1 to 64 (default 16)
  --steps N     training steps (default 1000)
  --seed N      for the split, the first weights and the batches (default 0)
  --out FILE    gets every row's code, in order, as i64 (default learn_hash.npy)
  -h, --help    print this

  --labels NAME     the column or array of DATA with the labels. By default it is one named label,
                    class, target or y; else the last column of text, or the last of all
  --features NAMES  the array, or the columns with commas between them (default: all the rest)
  --delimiter, --decimal, --encoding, --header, --skip, --rows
                    the options of gk.csv.load, for a table that needs them, as in --decimal ,]]

local HIDDEN, BATCH, LEARNING_RATE, NOISE = 256, 128, 4e-3, 0.4
local SPREAD = 16 -- the loss's scale times the bits, so that scores have one range at every length
local BANK, REFRESH = 65536, 10 -- the most codes that a batch meets, and the steps that they serve
local MOST_QUERIES, CHUNK_ELEMENTS, FEWEST_ROWS = 1000, 1 << 22, 5
local SAMPLE_ROWS = 1000 -- from which a column's centre and spread are taken
local WITHIN_SPREAD = 0.8 -- the share of a column's values
local FARTHEST, LEAST_DEVIATION = 3, 0.6 -- in spreads
local LEAST_F32, MOST_F32 = 1e-37, 3e38
local IS_WIDER_THAN_F32 = { f64 = true, i32 = true, i64 = true }

---@param format string
---@param ... any
local function fail(format, ...)
  error(format:format(...), 0)
end

-- ---- Flags and data ----

---@class hash.Settings: labelled.Settings
---@field bits integer
---@field steps integer
---@field seed integer
---@field out string

---@type table<string, flags.Flag>
local FLAGS = {
  bits = flags.integer(1, 64),
  steps = flags.integer(0, 1 << 40),
  seed = flags.integer(0, 1 << 40),
  labels = flags.text,
  features = flags.text,
  delimiter = flags.text,
  decimal = flags.text,
  encoding = flags.text,
  header = {
    read = function(word)
      return (word == "true" or word == "false") and word or nil
    end,
    expected = "true or false",
  },
  skip = flags.integer(0, 1 << 40),
  rows = flags.integer(0, 1 << 40),
  out = {
    read = function(word)
      return word:match("^.*%.npy$")
    end,
    expected = "a path that ends in .npy",
  },
}

---@param words string[]
---@return hash.Settings? settings nil if help was asked for
local function read_settings(words)
  local settings = { bits = 16, steps = 1000, seed = 0, out = "learn_hash.npy" }
  settings.files = flags.read(words, FLAGS, settings)
  if not settings.files then
    return nil
  elseif #settings.files > 2 then
    fail("it takes two files, features and labels, or one, or none, but got %d", #settings.files)
  end
  settings.header = settings.header and settings.header == "true"
  return settings
end

---@param path string
---@param array any
local function check_array(path, array)
  if gk.type(array) ~= "tensor" or #array:shape() == 0 then
    fail("%s must be an npy file with at least one axis, or a CSV table", path)
  end
end

---@param settings hash.Settings
---@return gk.Tensor features [N, D], in the dtype of the file
---@return gk.Tensor labels i64 [N]
local function load_data(settings)
  local features, labels = labelled.load(settings)
  local features_path, labels_path = settings.files[1], settings.files[2]
  if not labels_path then
    features_path, labels_path = features_path .. " (features)", features_path .. " (labels)"
  end
  check_array(features_path, features)
  check_array(labels_path, labels)
  local rows = features:size(1)
  if labels:size(1) ~= rows then
    fail("%s has %d rows, but %s has %d", features_path, rows, labels_path, labels:size(1))
  elseif rows < FEWEST_ROWS or features:numel() == 0 then
    local shape = table.concat(features:shape(), ", ")
    fail("%s needs %d rows and a column, but is [%s]", features_path, FEWEST_ROWS, shape)
  elseif labels:numel() ~= rows or labels:dtype():find("f") then
    local shape = table.concat(labels:shape(), ", ")
    fail("%s must hold one integer a row, but is %s [%s]", labels_path, labels:dtype(), shape)
  end
  features = features:reshape({ rows, -1 })
  local largest = features:to("f32"):abs():max():item()
  if largest ~= largest or largest == math.huge then
    fail("%s holds NaN, infinite or huge values, or has missing ones", features_path)
  end
  return features, labels:to("i64"):reshape({ rows })
end

---Finds out before training whether the codes can be saved. An input is known by its contents,
---since a file has many names.
---@param settings hash.Settings
---@param rows integer
local function check_output(settings, rows)
  local old <close> = io.open(settings.out, "rb")
  for _, path in ipairs(old and settings.files or {}) do
    local input <close> = assert(io.open(path, "rb"))
    if old and old:seek("set") and old:read(1 << 20) == input:read(1 << 20) then
      fail("--out would overwrite the input %s", path)
    end
  end
  local codes = gk.zeros({ rows }, { dtype = "i64" })
  local can_save, why = pcall(gk.save, settings.out, codes, { dry_run = true })
  if not can_save then
    fail("cannot write %s", tostring(why):gsub("^save: ", ""))
  end
end

---@return gk.Tensor features
---@return gk.Tensor labels
local function make_clusters()
  local rows, width, classes = 4000, 32, 16
  local labels = gk.randint(classes, { rows })
  return gk.randn({ classes, width }):index_select(1, labels) + gk.randn({ rows, width }), labels
end

---@param rows gk.Tensor
---@param length integer
---@param fn fun(rows: gk.Tensor, first: integer): gk.Tensor
---@return gk.Tensor results of fn on each run of `length` rows, joined
local function in_chunks(rows, length, fn)
  local parts = {}
  for first = 1, #rows, length do
    local chunk = rows:narrow(1, first, math.min(length, #rows - first + 1))
    parts[#parts + 1] = gk.scope(fn, chunk, first)
  end
  return gk.cat(parts, 1)
end

-- ---- Scaling each column by itself, so that units, offsets and outliers do not matter ----

---@param values number[] which it sorts
---@param share number below 1
---@return number? quantile nil if there are no values
local function quantile(values, share)
  table.sort(values)
  return values[math.floor(#values * share) + 1]
end

---A column's centre is its median, and its spread the distance from there that most values stay
---within. Values at the centre do not count, so a column that is mostly 0 is not blown up.
---@param sample gk.Tensor [rows, D]
---@return number[] centres
---@return number[] spreads
local function measure_columns(sample)
  local centres, spreads = {}, {}
  for column, values in ipairs(sample:transpose(1, 2):totable()) do
    local centre, distances = quantile(values, 0.5), {}
    for _, value in ipairs(values) do
      distances[#distances + 1] = value ~= centre and math.abs(value - centre) or nil
    end
    centres[column], spreads[column] = centre, quantile(distances, WITHIN_SPREAD) or LEAST_F32
  end
  return centres, spreads
end

---(x - centres) / spreads, as f32. For a dtype that is wider, Lua does the arithmetic, since a cast
---would round away the digits that follow a large offset.
---@param x gk.Tensor
---@param centres number[]
---@param spreads number[]
---@return gk.Tensor
local function rescale(x, centres, spreads)
  if x:dtype() == "f32" then
    return (x - gk.tensor(centres)) / gk.clamp(gk.tensor(spreads), LEAST_F32, MOST_F32)
  end
  local rows = x:totable()
  for _, row in ipairs(rows) do
    for column, value in ipairs(row) do
      row[column] = (value - centres[column]) / spreads[column]
    end
  end
  return gk.tensor(rows)
end

---Cuts off the outliers, then divides by the deviation of what is left, where that is not small.
---@param features gk.Tensor
---@param training gk.Tensor row numbers, in random order
---@return gk.Tensor
local function standardise(features, training)
  features = IS_WIDER_THAN_F32[features:dtype()] and features or features:to("f32")
  local sample = features:index_select(1, training:narrow(1, 1, math.min(#training, SAMPLE_ROWS)))
  local centres, spreads = measure_columns(sample)
  local scaled = in_chunks(features, math.max(CHUNK_ELEMENTS // features:size(2), 1), function(x)
    return gk.clamp(rescale(x, centres, spreads), -FARTHEST, FARTHEST)
  end)
  local centred = scaled - scaled:index_select(1, training):mean(1)
  local deviation = (centred:index_select(1, training) ^ 2):mean(1):sqrt()
  return centred / gk.maximum(deviation, LEAST_DEVIATION)
end

-- ---- Training ----

---@param encoder gk.Module|function gives two values for each bit
---@param features gk.Tensor
---@return gk.Tensor codes
local function encode(encoder, features)
  return in_chunks(features, CHUNK_ELEMENTS // HIDDEN, function(x)
    return gk.pack_codes(encoder(x):reshape({ #x, -1, 2 }))
  end)
end

---Each batch is pulled toward the encoder's own recent codes for rows with its labels.
---@param features gk.Tensor
---@param labels gk.Tensor
---@param settings hash.Settings
---@return gk.Module encoder
local function train(features, labels, settings)
  local nn, bits = gk.nn, settings.bits
  local encoder = nn.Sequential(
    nn.Linear(features:size(2), HIDDEN),
    gk.gelu,
    nn.Linear(HIDDEN, 2 * bits),
    gk.tanh
  )
  local optimizer = gk.optim.AdamW(encoder:parameters(), { lr = LEARNING_RATE })
  local bank_size = math.min(#features, BANK)
  local bank = gk.zeros({ bank_size }, { dtype = "i64" })
  local bank_labels = bank:clone()
  local dy = gk.full({ BATCH }, 1 / BATCH)

  local function refresh_bank()
    local rows = bank_size < #features and gk.randint(#features, { BANK }) or gk.arange(bank_size)
    bank:copy_(encode(encoder, features:index_select(1, rows)))
    bank_labels:copy_(labels:index_select(1, rows))
  end
  local take_step = gk.capture(function()
    local rows = gk.randint(#features, { BATCH })
    local x = features:index_select(1, rows)
    local values, encoder_ctx = encoder:forward(x + NOISE * gk.randn(x:shape()))
    local loss, ctx = gk.gather_lse.forward(
      values:reshape({ BATCH, bits, 2 }),
      bank,
      labels:index_select(1, rows),
      bank_labels,
      { scale = SPREAD / bits }
    )
    encoder:backward(encoder_ctx, gk.gather_lse.backward(ctx, dy):reshape(values:shape()))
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
  return encoder
end

---Each bit is the side of a random plane through the mean.
---@param features gk.Tensor
---@param bits integer
---@return gk.Tensor codes
local function project_randomly(features, bits)
  local planes = gk.randn({ features:size(2), 2 * bits })
  return encode(function(x)
    return gk.matmul(x, planes)
  end, features)
end

-- ---- Retrieval ----

---Each query ranks all the stored rows, and those with its label are the relevant ones. Ties fall
---in the order of `stored`. A query with nothing relevant does not count.
---@param codes gk.Tensor
---@param labels gk.Tensor
---@param queries gk.Tensor row numbers
---@param stored gk.Tensor row numbers
---@return number
local function mean_average_precision(codes, labels, queries, stored)
  local count = #stored
  local stored_codes, stored_labels = codes:index_select(1, stored), labels:index_select(1, stored)
  local precisions = in_chunks(queries, math.max(CHUNK_ELEMENTS // count, 1), function(rows)
    local _, order = gk.hamming_topk(codes:index_select(1, rows), stored_codes, count)
    local wanted = labels:index_select(1, rows):reshape({ -1, 1 })
    local relevant = stored_labels:index_select(1, order):eq(wanted)
    local totals = relevant:sum(2)
    -- top-k of booleans lists the places of the true ones first, in order.
    local is_hit, places = relevant:topk(totals:max():item() --[[@as integer]])
    local precision = (gk.arange(places:size(2)) + 1) / (places + 1)
    return gk.where(is_hit, precision, 0):sum(2) / gk.maximum(totals, 1)
  end)
  local counted = precisions:gt(0):sum():item()
  if counted == 0 then
    fail("no held-out row has the label of a training row, so there is nothing to retrieve")
  end
  return precisions:sum():item() / counted
end

---@param settings hash.Settings
local function learn_hash(settings)
  gk.seed(settings.seed)
  local features, labels
  if settings.files[1] then
    features, labels = load_data(settings)
  else
    print("No files were given, so this is made-up data: Gaussian clusters, one for each label.")
    features, labels = make_clusters()
  end
  check_output(settings, #features)
  local rows, held_out = #features, #features // 5
  local _, shuffled = gk.rand({ rows }):topk(rows)
  local training = shuffled:narrow(1, held_out + 1, rows - held_out)
  local queries = shuffled:narrow(1, 1, math.min(held_out, MOST_QUERIES))
  local sizes = "%d rows of %d features on %s: %d to train on, %d held-out queries"
  print(sizes:format(rows, features:size(2), features:device(), #training, #queries))

  features = gk.scope(standardise, features, training)
  local baseline =
    mean_average_precision(project_randomly(features, settings.bits), labels, queries, training)
  local encoder =
    train(features:index_select(1, training), labels:index_select(1, training), settings)
  local codes = encode(encoder, features)
  local learned = mean_average_precision(codes, labels, queries, training)
  print(("mean average precision with %d bits"):format(settings.bits))
  print(("  learned            %.4f"):format(learned))
  print(("  random projection  %.4f"):format(baseline))
  gk.save(settings.out, codes)
  print(("saved %d codes to %s"):format(rows, settings.out))
end

io.stdout:setvbuf("line")
local finished, problem = pcall(function()
  local settings = read_settings(arg)
  if not settings then
    return print(USAGE)
  end
  learn_hash(settings)
end)
if not finished then
  local text = tostring(problem):gsub("^[^:]*%.lua:%d+: ", ""):gsub("%c", "?")
  io.stderr:write("learn_hash: ", text, "\n")
  os.exit(1, true)
end
