-- Runs the cases of this folder on every rank of a job, and has rank 0 print what has passed. The
-- first failure ends the job.
--
--   mpirun -n 3 gk tests/ranks/run.lua
local gk = require("gk")

local here = arg[0]:match("^(.*)/") or "."
local t = { passed = 0 }

function t.case(name, body)
  math.randomseed(1)
  gk.seed(1)
  local ok, problem = xpcall(gk.scope, debug.traceback, body)
  assert(ok, ("%s: %s"):format(name, problem))
  gk.dist.barrier()
  t.passed = t.passed + 1
end

-- No element may be further from its twin than `tolerance` times the largest wanted one.
function t.close(got, want, tolerance)
  local shapes = { table.concat(got:shape(), ", "), table.concat(want:shape(), ", ") }
  assert(shapes[1] == shapes[2], ("the shape is [%s], not [%s]"):format(shapes[1], shapes[2]))
  assert(got:dtype() == want:dtype(), got:dtype() .. " is not " .. want:dtype())
  if want:numel() == 0 then
    return
  end
  local a, b = got:to({ device = "cpu", dtype = "f32" }), want:to({ device = "cpu", dtype = "f32" })
  local distance, largest = (a - b):abs():max():item(), b:abs():max():item()
  assert(distance <= (tolerance or 0) * largest, ("off by %g of %g"):format(distance, largest))
end

function t.refuses(text, fn, ...)
  local ok, problem = pcall(fn, ...)
  assert(not ok, "no error was raised")
  assert(tostring(problem):find(text, 1, true), problem)
end

for _, file in ipairs({ "collectives", "training" }) do
  assert(loadfile(("%s/%s.lua"):format(here, file)))(t)
end
local transport = gk.dist.transport()
if gk.dist.rank() == 0 then
  print(("%d cases passed on %d ranks by %s"):format(t.passed, gk.dist.size(), transport))
end
