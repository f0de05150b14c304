-- Launches the kernels of every case in tests/cases, forward and backward, and reads every result.
-- It waits for the device once for each family. The specs wait thousands of times, which is too
-- slow under a sanitizer.
--
--   gk tests/sanitizer/tour.lua [FAMILY ...]
package.path = (arg[0]:match("^(.*)/") or ".") .. "/../?.lua;" .. package.path
local cases = require("support.cases")
local gk = require("gk")

local function results_of(case, dtype)
  local setting = { dtype = dtype }
  if not cases.has_backward(case, dtype) then
    return { case.op(cases.arguments(case, setting)) }
  end
  local passes = cases.both_passes(case, setting, cases.arguments(case, setting))
  local buffers = (case.into or not case.large) and cases.accumulate(case, passes) or nil
  return { passes.y, passes.gradients, buffers }
end

local function visit(name, family)
  local sums, titles = {}, {}
  for _, case in ipairs(family) do
    for _, dtype in ipairs(case.dtypes) do
      for _, result in ipairs(cases.tensors(results_of(case, dtype))) do
        sums[#sums + 1] = result:to("f32"):sum():reshape({ 1 })
        titles[#sums] = case.title .. " in " .. dtype
      end
    end
  end
  for i, sum in ipairs(gk.cat(sums, 1):totable()) do
    assert(sum == sum, titles[i] .. " gave a NaN")
  end
  print(("%-24s%4d results"):format(name, #sums))
end

local families, names = {}, {}
for _, case in ipairs(cases.all) do
  if case.tour ~= false then
    names[#names + 1] = not families[case.family] and case.family or nil
    families[case.family] = families[case.family] or {}
    table.insert(families[case.family], case)
  end
end
table.sort(names)

for _, name in ipairs(#arg > 0 and arg or names) do
  local complaint = "there is no family %s; the families are %s"
  assert(families[name], complaint:format(name, table.concat(names, ", ")))
  gk.scope(visit, name, families[name])
end
