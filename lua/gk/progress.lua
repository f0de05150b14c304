-- gk.progress: a progress bar, on one line of the standard error that it redraws and then clears.
local _, internal = ...
local check = internal.load("check")
local units = internal.load("units")

local SECONDS_PER_DRAW = 0.1
local MOST_OUTER = 3 -- of the bars around one, to name on its line
local LEAST_BAR, MOST_BAR = 10, 40 -- columns
local EIGHTHS = { [0] = "", "▏", "▎", "▍", "▌", "▋", "▊", "▉" }

-- Wrapping is off while the line is written, since a line that wraps cannot be redrawn, and nobody
-- knows how wide a terminal sets each character.
local CLEAR, NO_WRAP, WRAP = "\r\27[K", "\27[?7l", "\27[?7h"

---@class gk.ProgressOptions
---@field label? string shown before the bar
---@field unit? string what is counted, such as "tokens"; "bytes" are shown as KiB, MiB and so on
---@field initial? integer done before the start, as in a resumed run: 0
---@field log_every? number with no terminal, seconds between plain lines; by default there are none

local OPTIONS = {
  label = { check.string, "" },
  unit = { check.string, "" },
  initial = { check.size, 0 },
  log_every = { check.non_negative },
}

---A progress bar. It closes when it is full, or when its loop or its `<close>` variable ends.
---@class gk.Progress
---@field done integer the count so far
---@field total? integer the count at which it is full
---@field package _state gk.ProgressState
local Progress = { __name = "gk.Progress" }
Progress.__index = Progress

---@class gk.ProgressState: gk.ProgressOptions
---@field note string
---@field started number
---@field due number the time from which the next update is shown
---@field mode "bar"|"log"|"silent"
---@field outer? gk.Progress the bar that was open when this one began
---@field is_iterating? boolean
---@field is_closed? boolean

---The bar that owns the line. It is held weakly, so one that is dropped unclosed goes in the end.
---@type { bar: gk.Progress? }
local innermost = setmetatable({}, { __mode = "v" })

local any_bar = check.reader("a progress bar", function(value)
  return getmetatable(value) == Progress
end)

-- ---- The line ----

---"30/100 steps"
---@param bar gk.Progress
---@return string
local function count_text(bar)
  local unit = bar._state.unit
  local write = unit == "bytes" and units.bytes or tostring
  local text = write(bar.done) .. (bar.total and "/" .. write(bar.total) or "")
  return (unit == "" or unit == "bytes") and text or text .. " " .. unit
end

---The time left or else the time spent, and the rate.
---@param bar gk.Progress
---@return string
local function pace_text(bar)
  local state = bar._state
  local count, seconds = bar.done - state.initial, internal.wall_clock() - state.started
  if count <= 0 or seconds <= 0 then
    return units.clock(seconds)
  end
  local rate = count / seconds
  local time = bar.total and bar.done < bar.total and (bar.total - bar.done) / rate
  local speed = state.unit == "bytes" and units.bytes(rate) .. "/s"
    or rate < 1 and units.seconds(1 / rate) .. " each"
    or units.figure(rate) .. "/s"
  return ("%s  %s"):format(time and units.clock(time) .. " left" or units.clock(seconds), speed)
end

---@param share number from 0 to 1
---@param columns integer
---@return string
local function gauge(share, columns)
  local eighths = math.floor(8 * share * columns)
  local full = ("█"):rep(math.floor(eighths / 8)) .. EIGHTHS[eighths % 8]
  return "|" .. full .. (" "):rep(columns - math.ceil(eighths / 8)) .. "|"
end

local function joined(...)
  local parts = {}
  for _, part in ipairs({ ... }) do
    parts[#parts + 1] = part ~= "" and part or nil
  end
  return table.concat(parts, "  ")
end

---The bar's label, after the labels and counts of the open bars around it.
---@param bar gk.Progress
---@return string
local function title(bar)
  local text, outer = bar._state.label or "", bar._state.outer
  for _ = 1, MOST_OUTER do
    if not outer then
      break
    end
    local state = outer._state
    text = state.is_closed and text or joined(state.label, count_text(outer), text)
    outer = state.outer
  end
  return text
end

---@param bar gk.Progress
---@param columns integer? with none, the line has no gauge
---@return string
local function line_of(bar, columns)
  local share = bar.total and (bar.done < bar.total and bar.done / bar.total or 1)
  local head = joined(title(bar), share and ("%3d%%"):format(math.floor(100 * share + 1e-9)) or "")
  local tail = joined(count_text(bar), pace_text(bar), bar._state.note)
  if not columns then
    return joined(head, tail)
  end
  -- In steps of 10 columns, so that the gauge keeps its length while the figures change theirs.
  local room = columns - 1 - utf8.len(head .. tail) - #" || " - 1
  local length = math.min(room - room % LEAST_BAR, MOST_BAR)
  head = share and length >= LEAST_BAR and head .. " " .. gauge(share, length) or head
  return units.clipped(joined(head, tail), math.max(columns - 1, 3))
end

---@param bar gk.Progress
local function show(bar)
  local state = bar._state
  if state.mode == "bar" then
    io.stdout:flush()
    io.stderr:write(CLEAR .. NO_WRAP .. line_of(bar, internal.status_columns() or 80) .. WRAP)
  elseif state.mode == "log" then
    io.stdout:flush()
    io.stderr:write(line_of(bar) .. "\n")
  end
  local pause = state.mode == "log" and state.log_every or SECONDS_PER_DRAW
  state.due = internal.wall_clock() + pause
end

-- ---- Methods ----

---Takes the bar off the screen. Later updates are counted, but not shown.
function Progress:close(...)
  check.arity("progress.close", self, ...)
  local state = any_bar("progress.close", "self", self)._state
  if state.is_closed then
    return
  end
  state.is_closed = true
  if state.mode == "bar" then
    io.stderr:write(CLEAR)
  elseif state.mode == "log" then
    show(self)
  end
  while innermost.bar and innermost.bar._state.is_closed do
    innermost.bar = innermost.bar._state.outer
  end
  if state.mode == "bar" and innermost.bar and innermost.bar._state.mode == "bar" then
    show(innermost.bar)
  end
end

local function move_to(bar, who, done, note)
  local state = bar._state
  state.note = note ~= nil and units.printable(check.string(who, "note", note)) or state.note
  bar.done = done
  if bar.total and done >= bar.total then
    bar:close()
  elseif state.mode ~= "silent" and not state.is_closed and internal.wall_clock() >= state.due then
    show(bar)
  end
end

---Sets the count. The line is redrawn ten times a second at most, so any loop may call it.
---@param done integer
---@param note? string shown after the figures, until another replaces it
function Progress:update(done, note, ...)
  local who = "progress.update"
  check.arity(who, note, ...)
  move_to(any_bar(who, "self", self), who, check.size(who, "done", done), note)
end

---Adds to the count.
---@param count? integer 1
---@param note? string
function Progress:advance(count, note, ...)
  local who = "progress.advance"
  check.arity(who, note, ...)
  local room = math.maxinteger - any_bar(who, "self", self).done
  count = count == nil and 1 or check.size(who, "count", count)
  move_to(self, who, self.done + math.min(count, room), note)
end

---Sets the text after the figures, such as the latest loss.
---@param note string
function Progress:set_note(note, ...)
  local who = "progress.set_note"
  check.arity(who, note, ...)
  move_to(any_bar(who, "self", self), who, self.done, check.string(who, "note", note))
end

---Prints as `print` does, but above the bar. Under mpirun only rank 0 prints.
---@param ... any
function Progress:print(...)
  any_bar("progress.print", "self", self)
  if not internal.is_first_rank() then
    return
  end
  local drawn = innermost.bar and innermost.bar._state.mode == "bar" and innermost.bar
  if drawn then
    io.stderr:write(CLEAR)
  end
  print(...)
  if drawn then
    show(drawn)
  end
end

-- A turn of the loop is done when the next is asked for.
function Progress:__call()
  if self._state.is_iterating then
    self:advance()
  end
  self._state.is_iterating = true
  if not self._state.is_closed then
    return self.done + 1, self
  end
end

function Progress:__close()
  self:close()
end

-- A bar that was never closed must not stay on the line that the shell's prompt takes.
function Progress:__gc()
  if self._state.mode == "bar" then
    self:close()
  end
end

function Progress:__tostring()
  return "progress: " .. joined(self._state.label, count_text(self))
end

-- A host may have taken the standard streams away from its scripts.
local function choose_mode(options)
  if not (io and io.stderr and io.stdout and internal.is_first_rank()) then
    return "silent"
  end
  return internal.status_columns() and "bar" or options.log_every and "log" or "silent"
end

---A progress bar on the standard error, if that is a terminal. Under mpirun only rank 0 shows it.
---Loop over it, or keep it and call its `update` or `advance`.
---```lua
---for step, bar in gk.progress(1000, { label = "training" }) do
---  bar:set_note("loss " .. 1 / step)
---end
---```
---@param total? integer nil if it is not known
---@param options? gk.ProgressOptions
---@return gk.Progress bar
---@return nil
---@return nil
---@return gk.Progress closing by which a `for` loop closes the bar, however it ends
return function(total, options, ...)
  local who = "progress"
  check.arity(who, options, ...)
  total = total ~= nil and check.size(who, "total", total) or nil
  local state = check.options(who, options, OPTIONS)
  if total and state.initial > total then
    check.fail(who, "initial must be at most the total of %d, got %d", total, state.initial)
  end
  state.label, state.unit = units.printable(state.label), units.printable(state.unit)
  state.note, state.started, state.mode = "", internal.wall_clock(), choose_mode(state)
  state.is_closed, state.outer = state.initial == total, innermost.bar
  local bar = setmetatable({ done = state.initial, total = total, _state = state }, Progress)
  if not state.is_closed and state.mode ~= "silent" then
    innermost.bar = bar
    show(bar)
  end
  return bar, nil, nil, bar
end
