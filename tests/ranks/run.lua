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

local compare = dofile(here .. "/../support/compare.lua")

-- The specs' comparison, for tensors of one dtype. With no tolerance they must be equal.
function t.close(got, want, tolerance)
  assert(got:dtype() == want:dtype(), got:dtype() .. " is not " .. want:dtype())
  assert(got:to("f32"):eq(got:to("f32")):sum():item() == got:numel(), "the result has NaN")
  compare.close(got, want, tolerance or 0)
end

function t.refuses(text, fn, ...)
  local ok, problem = pcall(fn, ...)
  assert(not ok, "no error was raised")
  assert(tostring(problem):find(text, 1, true), problem)
end

for _, file in ipairs({ "collectives", "training", "models" }) do
  assert(loadfile(("%s/%s.lua"):format(here, file)))(t, here)
end
local transport = gk.dist.transport()
if gk.dist.rank() == 0 then
  print(("%d cases passed on %d ranks by %s"):format(t.passed, gk.dist.size(), transport))
end
