-- A search's neighbours, as text for a person or as CSV.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")
local source = dofile(here .. "/source.lua")

local report = {}

---@class hash.Side the queries, or the rows that were found. Each has a place in the arrays below
---@field name string of their file
---@field rows integer[] in that file, from 1
---@field lines? integer[] by row, for a table
---@field lists? hash.Lists

---@class hash.Result
---@field queries hash.Side
---@field found hash.Side
---@field places gk.Tensor [Q, k] in `found`, from 0, nearest first
---@field distances gk.Tensor [Q, k]
---@field separator string between a row's labels

---@param side hash.Side
---@param separator string
---@return string[] places such as "row 3 (line 4)"
---@return string[] labels with two spaces before each
---@return integer width of the longest place
local function describe(side, separator)
  local places, labels, width = {}, {}, 0
  for i, row in ipairs(side.rows) do
    local text = side.lists and source.shown(table.concat(side.lists[i], separator)) or ""
    places[i], labels[i] = source.row(row, side.lines), text ~= "" and "  " .. text or ""
    width = math.max(width, #places[i])
  end
  return places, labels, width
end

---@param result hash.Result
function report.print(result)
  local queries, query_labels = describe(result.queries, result.separator)
  local found, labels, width = describe(result.found, result.separator)
  local form = ("  distance %%2d  %%-%ds%%s"):format(width)
  local has_lines = result.queries.lines or result.found.lines
  print(
    "rows count from 1" .. (has_lines and ", below any header; lines are those of the file" or "")
  )
  local all_places, all_distances = result.places:to("cpu"), result.distances:to("cpu")
  for i, query in ipairs(queries) do
    local lines = { ("\nquery %s%s"):format(query, query_labels[i]) }
    local places, distances = all_places[i]:totable(), all_distances[i]:totable()
    for rank, place in ipairs(places) do
      lines[rank + 1] = form:format(distances[rank], found[place + 1], labels[place + 1])
    end
    print(table.concat(lines, "\n"))
  end
  print()
end

---A side's columns of the CSV.
---@param side hash.Side
---@param prefix string
---@param separator string
---@param columns (string|gk.CsvColumn)[] gets their descriptions
---@return gk.Tensor values i64 [#side.rows, 1 to 3]
local function tabulate(side, prefix, separator, columns)
  local lines, ids, texts, id_of = {}, {}, {}, {}
  for i, row in ipairs(side.rows) do
    local text = side.lists and table.concat(side.lists[i], separator):gsub("%z", "?") or ""
    if not id_of[text] then
      id_of[text], texts[#texts + 1] = #texts, text
    end
    lines[i], ids[i] = side.lines and side.lines[row], id_of[text]
  end
  local values = { side.rows }
  table.insert(columns, prefix .. "row")
  if side.lines then
    values[#values + 1], columns[#columns + 1] = lines, prefix .. "line"
  end
  if side.lists then
    values[#values + 1], columns[#columns + 1] = ids, { name = prefix .. "label", labels = texts }
  end
  return gk.tensor(values, { dtype = "i64" }):transpose(1, 2)
end

---Fails now if report.save would fail later, or would replace a table that it did not write. The
---training's table is not on the command line, so it cannot be told from any other.
---@param path string
function report.check_save(path)
  console.check_writable("--out", path)
  local old <close> = io.open(path, "rb")
  local start = old and old:read(32)
  if start and not start:find("query_row", 1, true) then
    console.fail("--out %s holds no earlier search; remove it, or name another file", path)
  end
end

---One row for each neighbour of each query.
---@param path string
---@param result hash.Result
function report.save(path, result)
  local count, columns = result.places:size(2), {}
  local each = gk.arange(result.places:numel())
  local queries = tabulate(result.queries, "query_", result.separator, columns)
  table.move({ "rank", "distance" }, 1, 2, #columns + 1, columns)
  local found = tabulate(result.found, "", result.separator, columns)
  local parts = {
    queries:index_select(1, each // count),
    (each % count + 1):reshape({ -1, 1 }),
    result.distances:to("i64"):reshape({ -1, 1 }),
    found:index_select(1, result.places:reshape({ -1 })),
  }
  gk.csv.save(path, gk.cat(parts, 2), { columns = columns })
end

return report
