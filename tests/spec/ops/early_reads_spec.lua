-- Runs support/early_reads.lua. It needs a process without guards on memory, whose fills would come
-- between the kernels and keep them from starting early.
local scratch = require("support.scratch")
local support = require("support")

support.on_gpu("a recorded kernel waits for what the one before it writes:", function()
  for _, case in ipairs({
    "weight",
    "quantized_weight",
    "pages",
    "appended_key",
    "experts_input",
    "whole_block",
  }) do
    it(case, function()
      local arguments = { "--device", "cuda", "tests/support/early_reads.lua", case }
      local result = scratch.run_gk(arguments, "GK_MEMORY_CHECK=")
      assert.same({ "", 0 }, { result.err, result.status })
    end)
  end
end)
