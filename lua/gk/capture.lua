-- gk.capture: a function whose work on the GPU is recorded once and then replayed as one graph.
local gk, internal = ...
local check = internal.load("check")
local guards = internal.load("guards")

---Returns `step`, each call of which is one run of `fn`. The first is ordinary, so that lasting
---state is made outside the graph. The second records, and the rest replay.
---@param fn fun(): ...
---@return function step
return function(fn, ...)
  check.arity("capture", fn, ...)
  internal.check_capture(fn)
  local warm, cpu_runs = false, 0
  local recording ---@type gk.Recording?

  local function warmed(...)
    warm = true
    return ...
  end

  return function(...)
    if select("#", ...) > 0 then
      error("capture: step takes no arguments; feed it by copy_ into tensors that fn reads", 2)
    end
    -- Inside another recording, the work of fn becomes part of that graph.
    if internal.is_recording() then
      return fn()
    elseif not recording and gk.device() == "cpu" then
      cpu_runs = cpu_runs + 1
      if cpu_runs == 2 then
        return internal.rehearse(fn)
      end
      return fn()
    elseif not warm then
      return warmed(fn())
    elseif not recording then
      recording = gk.keep(guards.record(fn))
    elseif not recording.is_current() then -- the next call records again
      recording = nil
      return fn()
    end
    recording.replay()
    return table.unpack(recording.results, 1, recording.results.n)
  end
end
