local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local refuses = scratch.refusal_by("prune")

support.on_each_device("scripts/prune.lua", function(device)
  local path = scratch.folder_per_test()

  local function prune(tensors, ...)
    gk.save(path("w.safetensors"), tensors)
    return scratch.run_gk({ "--device", device, "scripts/prune.lua", path("w.safetensors"), ... })
  end

  -- Blocks of 16 with the values 1, 2, 2 and 4, so that their squares add up to 25.
  local function checkpoint()
    local levels = gk.tensor({ 1, -2, 2, 4 }):reshape({ 2, 1, 2, 1 })
    return {
      ["up.weight"] = levels:expand({ 2, 16, 2, 16 }):reshape({ 32, 32 }),
      ["up.bias"] = gk.ones({ 4096 }),
      ["gate.weight"] = gk.ones({ 5, 19 }, { dtype = "f16" }),
      ["embed_tokens.weight"] = gk.ones({ 100, 32 }),
      ids = gk.zeros({ 64, 64 }, { dtype = "i32" }),
    }
  end

  it("plots both errors against the density", function()
    local result = prune(checkpoint(), "--block=16", "--densities=1,0.25", "--plot", path("a.svg"))
    assert.same({ 0, "" }, { result.status, result.err })
    local svg = scratch.read(path("a.svg"))
    assert.matches("<title>up.weight</title>.*>50<.*>weight<.*>output<", svg)
    assert.equal(4, select(2, svg:gsub("<circle", "")))
    refuses(prune(checkpoint(), "--plot=a.png"), 'a name that ends in .svg, got "a.png"')
  end)

  it("keeps the largest blocks of the largest matrix that is not an embedding", function()
    local result = prune(checkpoint(), "--block=16", "--densities", "1,0.75,0.25,0", "--dtype=f32")
    assert.equal(0, result.status, result.err)
    assert.matches("^up.weight: 32 x 32, in blocks of 16\n", result.out)
    local rows = {}
    for blocks, weight, output, size in
      result.out:gmatch("\n +[%d.]+ +(%d+) +(%S+)%% +(%S+)%% +(%S+)")
    do
      rows[#rows + 1] = { blocks, weight, size }
      assert.near(tonumber(weight), tonumber(output), 10)
    end
    assert.same({
      { "4", "0.0", "4.1" },
      { "3", "20.0", "3.1" },
      { "1", "60.0", "1.0" },
      { "0", "100.0", "0.0" },
    }, rows)
  end)

  it("takes a tensor's name, and ragged sizes", function()
    local result = prune(checkpoint(), "gate.weight", "--block", "4", "--rows", "3")
    assert.equal(0, result.status, result.err)
    assert.matches("^gate.weight: 5 x 19, in blocks of 4\n3 random rows", result.out)
  end)

  it("says what is wrong with a checkpoint or a name", function()
    local matrices = "its matrices are up.weight, gate.weight, embed_tokens.weight"
    refuses(prune(checkpoint(), "down\27.weight"), '"down?.weight" is not in ' .. path())
    refuses(prune(checkpoint(), "up.bias"), "is not a float tensor with 2 axes; " .. matrices)
    refuses(prune({ bias = gk.ones({ 4 }) }), "holds no float tensor with 2 axes")
    refuses(prune({ w = gk.zeros({ 4, 4 }) }), '"w" is all zeros')
    refuses(prune({ w = gk.full({ 4, 4 }, 0 / 0) }), '"w" holds NaN')
    refuses(scratch.run_gk({ "scripts/prune.lua", path("absent") }), path("absent"))
  end)
end)

describe("the flags of scripts/prune.lua", function()
  it("prints its help", function()
    assert.matches("^usage: ", scratch.run_gk({ "--device=cpu", "scripts/prune.lua", "-h" }).out)
  end)

  for text, words in pairs({
    ["it takes a checkpoint"] = {},
    ['--block must be a power of two from 1 to 128, got "12"'] = { "w", "--block", "12" },
    ["--densities must be numbers from 0 to 1"] = { "w", "--densities", "0.5,50" },
    ["--dtype must be f32, f16 or bf16"] = { "w", "--dtype=i32" },
    ["--rows needs a value"] = { "w", "--rows" },
    ["-x is not a flag"] = { "w", "-x" },
    ["--device is a flag of gk"] = { "w", "--device", "cpu" },
  }) do
    it("refuses with: " .. text, function()
      local result = scratch.run_gk({ "--device=cpu", "scripts/prune.lua", table.unpack(words) })
      assert.equal(1, result.status)
      assert.matches("prune: " .. text, result.err, 1, true)
    end)
  end
end)
