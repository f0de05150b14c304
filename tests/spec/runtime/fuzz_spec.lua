-- A few seeded inputs for each target of tests/fuzz/lua. tests/fuzz/run.sh tries many more.
local scratch = require("support.scratch")

local RUN = "tests/fuzz/lua/run.lua"
local USUAL_COUNT, COUNTS = 12, { service = 4, state = 50, weights = 30, config = 30 }

describe("fuzzing", function()
  local listed = scratch.run_gk({ RUN })
  assert.matches("config\n", listed.out)
  for target in listed.out:gmatch("%S+") do
    it("finds no fault in the reader of " .. target, function()
      local count = COUNTS[target] or USUAL_COUNT
      local result = scratch.run_gk({ RUN, target, "1", tostring(count) })
      assert.equal(0, result.status, result.out .. result.err)
      local accepted, refused = result.out:match("(%d+) accepted, (%d+) refused")
      assert.equal(count, accepted + refused)
    end)
  end
end)
