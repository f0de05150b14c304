-- scripts/bench_cpu_decode.lua, on a tiny model.
local models = require("support.models")
local scratch = require("support.scratch")

local SCRIPT = "scripts/bench_cpu_decode.lua"

describe("bench_cpu_decode.lua", function()
  local path = scratch.folder_per_test()

  it("counts the head but not the embeddings, and measures the read bandwidth", function()
    models.write(path("a model"), "qwen3_moe", { vocab_size = 50000, tie_word_embeddings = false })
    local result =
      scratch.run_gk({ SCRIPT, path("a model"), "--prompt=4", "--tokens=9", "--samples=1" })
    assert.matches("prompt of 4\n.*decoding 9 more\n +1%.6 MB", result.out)
    assert.is_true(tonumber(result.out:match("(%S+) GB/s +read bandwidth")) > 0)
  end)

  it("asks for its folder", function()
    assert.matches("give one FOLDER", scratch.run_gk({ SCRIPT }).err)
  end)
end)
