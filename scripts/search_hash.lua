-- Finds the nearest rows in an index of learn_hash.lua, by the Hamming distance of their codes.
local gk = require("gk")
local here = arg[0]:match("^(.*)/") or "."
local command = dofile(here .. "/hash/command.lua")
local data = dofile(here .. "/hash/data.lua")
local encoder = dofile(here .. "/hash/encoder.lua")
local fail = dofile(here .. "/lib/console.lua").fail
local flags = dofile(here .. "/lib/flags.lua")
local index = dofile(here .. "/hash/index.lua")
local labels = dofile(here .. "/hash/labels.lua")
local report = dofile(here .. "/hash/report.lua")
local retrieval = dofile(here .. "/hash/retrieval.lua")
local scaling = dofile(here .. "/hash/scaling.lua")
local source = dofile(here .. "/hash/source.lua")

local USAGE = [=[
usage: gk [--device NAME] scripts/search_hash.lua INDEX [QUERIES [LABELS]] [flags]

INDEX comes from learn_hash.lua. QUERIES is a CSV table, an npz file or an npy file of new rows,
which search every row of the index. With no QUERIES, the rows that were held out of the training
search the others. If the queries have labels, the search is scored too.

  --count N     the neighbours of each query (default 5)
  --out FILE    gets them as CSV, in place of the listing. It replaces only an earlier search
  -h, --help    print this

  --labels NAMES    the columns or the array with the labels (default: as in the training, if any)
  --features NAMES  the array, or the columns in the training's order (default: as in the training)
]=] .. data.HELP

local MOST_NEIGHBOURS = 1 << 24 -- of all the queries together

---@class hash.SearchSettings: hash.DataSettings
---@field count integer
---@field out? string

---@class hash.Search
---@field side hash.Side the queries
---@field codes gk.Tensor theirs
---@field labels? gk.Tensor theirs, in the index's numbering
---@field scored gk.Tensor the queries that rank every stored row
---@field stored gk.Tensor the rows of the index that they search, in random order

---@param count integer
---@param noun string
---@return string
local function counted(count, noun)
  return ("%d %s%s"):format(count, noun, count == 1 and "" or "s")
end

---@param queries integer
---@param stored integer
---@param settings hash.SearchSettings
local function check_size(queries, stored, settings)
  if queries * math.min(settings.count, stored) > MOST_NEIGHBOURS then
    local form = "%d queries with --count %d are more than %d neighbours"
    fail(form, queries, settings.count, MOST_NEIGHBOURS)
  end
end

---@param it hash.Index
---@param rows gk.Tensor
---@return hash.Side
local function side_of(it, rows)
  return {
    name = it.description.source,
    rows = (rows + 1):totable(),
    lines = it.lines and it.lines:totable(),
    lists = labels.as_lists(it.labels:index_select(1, rows), it.description.label_names),
  }
end

---@param it hash.Index
---@param settings hash.SearchSettings
---@return hash.Search
local function held_out_search(it, settings)
  local count = it.description.held_out
  data.refuse_flags(settings, "a file of queries")
  if count == 0 then
    fail("no row was held out of the training, so name a file of queries")
  end
  check_size(count, #it.order - count, settings)
  local rows, shuffled_places = it.order:narrow(1, 1, count):sort()
  local _, places = shuffled_places:sort()
  local search = retrieval.select(it, rows) --[[@as hash.Search]]
  search.side = side_of(it, rows)
  search.scored = places:narrow(1, 1, math.min(count, retrieval.MOST_QUERIES)) -- the training's
  search.stored = it.order:narrow(1, count + 1, #it.order - count)
  return search
end

---@param it hash.Index
---@param settings hash.SearchSettings
---@return hash.Search
local function new_search(it, settings)
  local features, given = data.load(settings, it.description.schema)
  local count, numbered = #features.values, nil
  check_size(count, #it.order, settings)
  if given then
    data.announce(given, settings)
    local number = #it.labels:shape() == 2 and labels.as_sets or labels.as_ids
    numbered = number(given.lists, it.description.label_names)
  end
  local scored = math.min(count, retrieval.MOST_QUERIES)
  return {
    side = {
      name = features.from.name,
      rows = (gk.arange(count) + 1):totable(),
      lines = features.from.lines,
      lists = given and given.lists,
    },
    codes = encoder.encode(
      encoder.from_state(it.encoder),
      scaling.apply(it.scaling, features.values)
    ),
    labels = numbered,
    scored = gk.arange(scored) * count // scored,
    stored = it.order,
  }
end

---Scores the queries that have a label.
---@param it hash.Index
---@param search hash.Search
---@param found gk.Tensor [Q, k] rows of the index
local function print_scores(it, search, found)
  local labelled = 0
  for _, list in ipairs(search.side.lists) do
    labelled = labelled + math.min(#list, 1)
  end
  local unknown = labels.find_unknown(search.side.lists, it.description.label_names)
  if unknown[1] then
    print(("the index lacks %s: %s"):format(counted(#unknown, "label"), source.listed(unknown)))
  end
  local mean, ranked = retrieval.mean_average_precision(
    retrieval.select(search, search.scored),
    retrieval.select(it, search.stored)
  )
  if not mean then
    return print("no query shares a label with a row that it searches, so there are no scores")
  end
  local hits, count = retrieval.is_relevant(search.labels, it.labels, found):sum(1), found:size(2)
  print(("scores of %s with a label"):format(counted(labelled, "row")))
  for _, k in ipairs({ 1, count > 1 and count or nil }) do
    local precision = hits:narrow(1, 1, k):sum():item() / (k * labelled)
    print(("  %-22s  %.4f"):format("precision at " .. k, precision))
  end
  local which = ranked < labelled and ("  (of %s)"):format(counted(ranked, "row")) or ""
  print(("  mean average precision  %.4f%s"):format(mean, which))
end

---@param it hash.Index
---@param search hash.Search
---@param found gk.Tensor [Q, k] rows of the index
---@param distances gk.Tensor
---@return hash.Result
local function result_of(it, search, found, distances)
  local is_found = gk.zeros_like(it.codes):scatter(1, found:reshape({ -1 }), 1)
  return {
    queries = search.side,
    found = side_of(it, is_found:nonzero():reshape({ -1 })),
    places = (is_found:cumsum(1) - 1):index_select(1, found),
    distances = distances,
    separator = it.description.schema.separator or "|",
  }
end

---@param settings hash.SearchSettings
local function search_hash(settings)
  if #settings.files == 0 or #settings.files > 3 then
    fail("it takes an index and up to two files of queries, but got %d files", #settings.files)
  elseif settings.out then
    command.protect_inputs("--out", settings.out, settings.files)
    report.check_save(settings.out)
  end
  local it = index.load(table.remove(settings.files, 1))
  local search = (settings.files[1] and new_search or held_out_search)(it, settings)
  local queries, count = #search.codes, math.min(settings.count, #search.stored)
  local form = "%s of %s, among %s of %s, by %d-bit codes"
  local kind = counted(queries, settings.files[1] and "row" or "held-out row")
  local about = it.description
  print(
    source.shown(
      form:format(kind, search.side.name, counted(#search.stored, "row"), about.source, about.bits)
    )
  )

  local stored = search.stored:sort() -- so that a tie goes to the earlier row
  local distances, places = gk.hamming_topk(search.codes, it.codes:index_select(1, stored), count)
  local found = stored:index_select(1, places)
  local result = result_of(it, search, found, distances)
  if settings.out then
    report.save(settings.out, result)
    print(
      source.shown(("saved %s of each to %s"):format(counted(count, "neighbour"), settings.out))
    )
  else
    report.print(result)
  end
  if search.labels then
    print_scores(it, search, found)
  end
end

command.main({
  name = "search_hash",
  usage = USAGE,
  flags = {
    { count = flags.integer(1, MOST_NEIGHBOURS), out = command.path_flag(".csv", ".tsv") },
    data.FLAGS,
  },
  defaults = { count = 5 },
  run = search_hash,
})
