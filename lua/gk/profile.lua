-- gk.profile: where a function's time and memory go, op by op.
local _, internal = ...
local check = internal.load("check")
local units = internal.load("units")

local MOST_ROWS = 25 -- that are printed; one more line sums up the rest

---All calls of one op, in one pass and on one device. The ops that it calls are part of it.
---@class gk.ProfileRow
---@field name string such as "matmul" or "sparse.softmax"
---@field backward boolean whether these are calls of its backward pass
---@field device string where it ran
---@field calls integer how often it was called
---@field seconds number by the device's clock
---@field share number of the seconds of all rows, from 0 to 1
---@field host_seconds number that the caller spent in it; for a GPU, to queue the work or to wait
---@field allocated integer bytes that all calls took, for results and temporaries
---@field peak integer the most by which one call raised the live bytes

---What gk.profile has measured. It prints as a table.
---@class gk.Profile
---@field seconds number from the start of the function until all its work was done
---@field ops gk.ProfileRow[] the slowest first
---@field peak table<string, integer> the most live bytes, for each device that ran an op
local Profile = { __name = "gk.Profile" }
Profile.__index = Profile

---@type table<gk.Profile, userdata> the core's record of each call
local records = setmetatable({}, { __mode = "k" })

local any_profile = check.reader("a profile", function(value)
  return records[value]
end)

---Writes the calls as a trace that Perfetto opens. The format is Chrome's trace-event JSON.
---@param path string
function Profile:save_trace(path, ...)
  local who = "profile.save_trace"
  check.arity(who, path, ...)
  local saved, problem = pcall(internal.save_trace, records[any_profile(who, "self", self)], path)
  if not saved then -- raised again, at the caller's line
    check.fail(who, "%s", (tostring(problem):gsub("^.-profile%.save_trace: ", "")))
  end
end

-- ---- Printing ----

---@param rows gk.ProfileRow[]
---@param first integer
---@return gk.ProfileRow total of the rows from `first` on
local function total_of(rows, first)
  local total = { calls = 0, seconds = 0, share = 0, host_seconds = 0, allocated = 0 }
  local peak = 0
  for i = first, #rows do
    for key, sum in pairs(total) do
      total[key] = sum + rows[i][key]
    end
    peak = math.max(peak, rows[i].peak)
  end
  total.name, total.device, total.peak = ("%d others"):format(#rows - first + 1), "", peak
  return total
end

---@param row gk.ProfileRow
---@return table<string, string> cells by the title of their column
local function cells_of(row)
  return {
    op = row.name .. (row.backward and ".backward" or ""),
    device = row.device,
    calls = tostring(row.calls),
    time = units.seconds(row.seconds),
    share = ("%.1f%%"):format(100 * row.share),
    ["per call"] = units.seconds(row.seconds / row.calls),
    host = units.seconds(row.host_seconds),
    allocated = units.bytes(row.allocated),
    peak = units.bytes(row.peak),
  }
end

---@param rows gk.ProfileRow[]
---@param titles string[] the first column is set to the left, and the others to the right
---@return string[] lines
local function tabulate(rows, titles)
  local cells, lines = {}, {}
  for i = 1, math.min(#rows, MOST_ROWS + 1) do
    cells[i] = cells_of(i > MOST_ROWS and #rows > i and total_of(rows, i) or rows[i])
  end
  for column, title in ipairs(titles) do
    local width = #title
    for _, row in ipairs(cells) do
      width = math.max(width, #row[title])
    end
    for i = 0, #cells do
      local cell = i == 0 and title or cells[i][title]
      local padding = (" "):rep(width - #cell)
      lines[i + 1] = column == 1 and cell .. padding or lines[i + 1] .. "  " .. padding .. cell
    end
  end
  return lines
end

function Profile:__tostring()
  local lines, has_gpu = {}, false
  for i, device in ipairs(check.sorted_keys(self.peak)) do
    local seconds = 0
    for _, row in ipairs(self.ops) do
      seconds = seconds + (row.device == device and row.seconds or 0)
    end
    local form = "%s: %s in ops, and a peak of %s"
    lines[i] = form:format(device, units.seconds(seconds), units.bytes(self.peak[device]))
    has_gpu = has_gpu or device ~= "cpu"
  end
  local calls = total_of(self.ops, 1).calls
  local head = "profile of %s, with %d call%s of ops"
  table.insert(lines, 1, head:format(units.seconds(self.seconds), calls, calls == 1 and "" or "s"))
  if calls > 0 then
    local titles = has_gpu
        and { "op", "device", "calls", "time", "share", "per call", "host", "allocated", "peak" }
      or { "op", "calls", "time", "share", "per call", "allocated", "peak" }
    lines[#lines + 1] = table.concat(tabulate(self.ops, titles), "\n")
  end
  return table.concat(lines, "\n")
end

-- ---- Measuring ----

local callable = check.reader("a function", function(value)
  local metatable = getmetatable(value)
  return type(value) == "function" or type(metatable) == "table" and metatable.__call
end)

local function finish(record, profile, ...)
  local seconds = 0
  for _, row in ipairs(profile.ops) do
    seconds = seconds + row.seconds
  end
  for _, row in ipairs(profile.ops) do
    row.share = seconds > 0 and row.seconds / seconds or 0
  end
  records[profile] = record
  return setmetatable(profile, Profile), ...
end

---Calls `fn` once, and gives the time and memory of each op in it.
---A replay of a captured function is the one op "graph": profile the function itself to see inside.
---```lua
---local x = gk.randn({ 256, 256 })
---local profile = gk.profile(function() gk.softmax(gk.matmul(x, x)) end)
---print(profile)
---profile:save_trace("trace.json")
---```
---@param fn function
---@return gk.Profile profile
---@return any ... the results of `fn`
return function(fn, ...)
  check.arity("profile", fn, ...)
  return finish(internal.profile(callable("profile", "fn", fn)))
end
