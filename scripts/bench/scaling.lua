-- How time and memory grow with size. Each case runs at a usual size, as NAME/x1, and with ten
-- times the work, as NAME/x10. A line then gives the growth of the time, and of the memory that a
-- call takes beside its inputs. Neither should grow much more than ten times.
--
-- Memory is not trimmed between cases. For some milliseconds after a large trim, kernels that
-- memory bounds run up to a fifth slower, which would make their growth look smaller.
local gk = require("gk")

local CASES = dofile((arg[0]:match("(.*)/") or ".") .. "/bench/scaling_cases.lua")

---@param bench bench.Bench
---@param name string
---@param make_call fun(scale: integer): function
---@param scale integer
---@return number seconds
---@return integer bytes
local function measure(bench, name, make_call, scale)
  local call = make_call(scale)
  local before = gk.memory().live
  gk.reset_peak()
  gk.scope(call)
  local bytes = gk.memory().peak - before
  return assert(bench.time(name, call, { slow = true })), bytes
end

---@param bench bench.Bench
return function(bench)
  for _, case in ipairs(CASES) do
    local name = "scaling/" .. case[1]
    if bench.wants(name .. "/x1") then
      local time, bytes = gk.scope(measure, bench, name .. "/x1", case[2], 1)
      local more_time, more_bytes = gk.scope(measure, bench, name .. "/x10", case[2], 10)
      local format = "%s grows %.1f times in time, and from %d to %d bytes"
      print(format:format(name, more_time / time, bytes, more_bytes))
    end
  end
end
