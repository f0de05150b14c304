-- Trains an encoder from features to binary codes with gk.gather_lse, measures retrieval, and saves
-- an index for search_hash.lua.
local gk = require("gk")
local here = arg[0]:match("^(.*)/") or "."
local command = dofile(here .. "/hash/command.lua")
local data = dofile(here .. "/hash/data.lua")
local encoder = dofile(here .. "/hash/encoder.lua")
local fail = dofile(here .. "/lib/console.lua").fail
local flags = dofile(here .. "/lib/flags.lua")
local index = dofile(here .. "/hash/index.lua")
local labels = dofile(here .. "/hash/labels.lua")
local retrieval = dofile(here .. "/hash/retrieval.lua")
local scaling = dofile(here .. "/hash/scaling.lua")
local source = dofile(here .. "/hash/source.lua")

local USAGE = [[
usage: gk [--device NAME] scripts/learn_hash.lua [DATA | FEATURES LABELS] [flags]

DATA is a CSV table with a column of labels, or an npz file with an array of each. FEATURES is
[N, ...] and LABELS is [N], each as npy or CSV. Labels are whole numbers or texts, or a column of 0
and 1 for each, where a row may have several. With no files, clustered data is made.
A fifth of the rows is held out, to search the rest by Hamming distance.

  --bits N      the length of a code, from 1 to 64 (default 16)
  --steps N     training steps (default 1000)
  --seed N      for the split, the first weights and the batches (default 0)
  --held-out X  the share of the rows that is not trained on; 0 trains on all (default 0.2)
  --out FILE    gets every row's code, in order, as i64 (default learn_hash.npy)
  --index FILE  gets the index of every row, for search_hash.lua (default: as --out, with
                .index.safetensors in place of .npy)
  -h, --help    print this

  --labels NAMES    the column, one-hot columns or array of DATA with the labels. By default it is
                    named label, class, target or y; else the last column of text, or the last one
  --features NAMES  the array, or the columns (default: all the rest)
]] .. data.HELP

---@class hash.Settings: hash.DataSettings
---@field bits integer
---@field steps integer
---@field seed integer
---@field out string
---@field index? string

---@type table<string, flags.Flag>
local FLAGS = {
  bits = flags.integer(1, 64),
  steps = flags.integer(0, 1 << 40),
  seed = flags.integer(0, 1 << 40),
  ["held-out"] = flags.number(0, 0.9),
  out = command.path_flag(".npy"),
  index = command.path_flag(".safetensors"),
}

---@return hash.Features
---@return hash.Labels
local function make_clusters()
  print("No files were given, so this is made-up data: Gaussian clusters, one for each label.")
  local rows, width, classes, from = 4000, 32, 16, { name = "made-up data" }
  local ids = gk.randint(classes, { rows })
  local values = gk.randn({ classes, width }):index_select(1, ids) + gk.randn({ rows, width })
  return { values = values, from = from }, {
    lists = labels.from_values(ids:totable(), from, {}),
    from = from,
  }
end

---@param numbered gk.Tensor
---@param names string[]
local function remark_on_labels(numbered, names)
  if #numbered:shape() == 2 then
    local bare = #numbered - numbered:ne(0):any(2):sum():item()
    print(("the rows have sets of %d labels, and %d rows have none"):format(#names, bare))
  end
  local first, second = labels.find_lookalikes(names)
  if first and second then
    local form = "learn_hash: warning: %s and %s count as two labels\n"
    io.stderr:write(form:format(source.quoted(first), source.quoted(second)))
  end
end

---A saved index or id gives the labels away if the table is sorted by them, and flatters the score.
---@param features hash.Features
local function remark_on_row_numbers(features)
  local columns = features.from.columns
  if not columns or #features.values < 2 then
    return
  end
  local x = features.values:to("f32")
  local counts = (x:narrow(1, 2, #x - 1) - x:narrow(1, 1, #x - 1)):eq(1):all(1)
  for i, is_count in ipairs(counts:totable()) do
    if is_count then
      local form = "learn_hash: warning: %s counts the rows; --ignore %d leaves it out\n"
      io.stderr:write(form:format(source.column(columns[i]), columns[i].position))
    end
  end
end

---All of the index but what training gives. Its codes are 0.
---@param settings hash.Settings
---@return hash.Index
---@return gk.Tensor features scaled
local function prepare(settings)
  local features, given
  if settings.files[1] then
    features, given = data.load(settings)
    data.announce(given, settings)
  else
    data.refuse_flags(settings, "a file of data")
    features, given = make_clusters()
  end
  if not settings.features then
    remark_on_row_numbers(features)
  end
  local rows, lines = #features.values, features.from.lines
  local held_out = math.floor(rows * settings["held-out"] + 1e-6) -- 0.29 is a little less in binary
  local numbered, names = labels.number(given.lists, given.from)
  remark_on_labels(numbered, names)
  local _, order = gk.rand({ rows }):topk(rows)
  local scaled, by =
    gk.scope(scaling.fit, features.values, order:narrow(1, held_out + 1, rows - held_out))
  return {
    description = {
      source = source.shown(features.from.name:gsub('^[^"]*/', "")),
      bits = settings.bits,
      held_out = held_out,
      label_names = gk.json.array(names),
      schema = data.schema(features, given, settings),
    },
    encoder = {},
    scaling = by,
    codes = gk.zeros({ rows }, { dtype = "i64" }),
    labels = numbered,
    order = order,
    lines = lines and gk.tensor(lines, { dtype = "i64" }),
  },
    scaled
end

---Finds out before training whether the codes and the index can be saved.
---@param settings hash.Settings
---@param it hash.Index
local function check_outputs(settings, it)
  command.protect_inputs("--out", settings.out, settings.files)
  command.protect_inputs("--index", settings.index, settings.files)
  local can_save, why = pcall(gk.save, settings.out, it.codes, { dry_run = true })
  if not can_save then
    fail("cannot write %s", tostring(why):gsub("^save: ", ""))
  end
  index.check_save(settings.index, it)
end

---@param settings hash.Settings
local function learn_hash(settings)
  if #settings.files > 2 then
    fail("it takes two files, features and labels, or one, or none, but got %d", #settings.files)
  end
  settings.index = settings.index or settings.out:sub(1, -#".npy" - 1) .. ".index.safetensors"
  gk.seed(settings.seed)
  local it, features = prepare(settings)
  local rows, width, held_out = #features, features:size(2), it.description.held_out
  local training = it.order:narrow(1, held_out + 1, rows - held_out)
  local queries = it.order:narrow(1, 1, math.min(held_out, retrieval.MOST_QUERIES))
  local function score(codes)
    local all = { codes = codes, labels = it.labels }
    return retrieval.mean_average_precision(
      retrieval.select(all, queries),
      retrieval.select(all, training)
    ) or fail(
      "no held-out row has the label of a training row, so there is nothing to retrieve; "
        .. "check that the labels are no ids or file names, or give --held-out 0"
    )
  end

  local projected = encoder.project_randomly(features, settings.bits)
  local network = encoder.new(width, settings.bits)
  it.encoder = network:state()
  check_outputs(settings, it)
  local sizes = "%d rows of %d features on %s: %d to train on, %d held-out queries"
  print(sizes:format(rows, width, features:device(), #training, #queries))
  local baseline = held_out > 0 and score(projected)
  encoder.train(
    network,
    features:index_select(1, training),
    it.labels:index_select(1, training),
    settings
  )
  it.encoder, it.codes = network:state(), encoder.encode(network, features)
  if baseline then
    print(("mean average precision with %d bits"):format(settings.bits))
    print(("  learned            %.4f"):format(score(it.codes)))
    print(("  random projection  %.4f"):format(baseline))
  end
  gk.save(settings.out, it.codes)
  print(("saved %d codes to %s"):format(rows, settings.out))
  index.save(settings.index, it)
  print(("saved the index to %s"):format(settings.index))
end

command.main({
  name = "learn_hash",
  usage = USAGE,
  flags = { FLAGS, data.FLAGS },
  defaults = { bits = 16, steps = 1000, seed = 0, ["held-out"] = 0.2, out = "learn_hash.npy" },
  run = learn_hash,
})
