-- Kills a save before each of its renames and removals in turn, by tests/mock/killer.c.
local busted = require("busted")
local gk = require("gk")
local lfs = require("lfs")
local scratch = require("support.scratch")
local text = require("support.text")

local KILLER, SIGKILL = scratch.program():gsub("gk$", "tests/libmock_killer.so"), 9

if not lfs.attributes(KILLER) then
  return busted.pending("kills during a save (the C tests are not built)")
end

local function killed_at(call)
  local form = "exec env ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 "
    .. "LD_PRELOAD=%s GK_TEST_KILL_AT=%d"
  return form:format(scratch.quote(KILLER), call)
end

describe("a kill at any point", function()
  local path = scratch.folder_per_test()
  local SMALL = { num_hidden_layers = 1 }

  local function contents(folder)
    local files = {}
    for i, name in ipairs(scratch.list(path(folder))) do
      files[i] = name .. scratch.read(path(folder .. "/" .. name))
    end
    return table.concat(files)
  end

  for _, flag in ipairs({ "--recompute", "--lora=2" }) do
    it("of finetune.lua " .. flag .. " leaves a run that ends as an unbroken one", function()
      text.write_model(path("m"), { config = SMALL })
      scratch.write(path("story"), "The keeper lit the lamp, and read his letters twice.")
      local function run(out, before, ...)
        local words = { "m", "story", "--steps=2", "--save-every=0", flag, "--out=" .. out, ... }
        words.before = before
        return text.run("finetune", path(), "cpu", words)
      end
      text.output_of(run("whole"))
      local call = 1
      while run(call, killed_at(call)).status == SIGKILL do
        local resume = lfs.attributes(path(call .. "/finetune.ckpt")) and "--resume" or nil
        text.output_of(run(call, nil, resume))
        assert.is_true(contents("whole") == contents(call), "killed at call " .. call)
        call = call + 1
      end
      assert.is_true(call > 7 and contents("whole") == contents(call))
    end)
  end

  it("of a save over another model leaves the old, the new, or a warning", function()
    local old = text.write_model(path("old"), { config = SMALL })
    local config = { num_hidden_layers = 1, rope_theta = 7 }
    local new = text.write_model(path("new"), { config = config, seed = 2 })
    local function run(code, before)
      return scratch.run_gk({ "--device=cpu", "-e", code }, before)
    end
    local function loaded(folder)
      return run(("print(gk.models.load(%q)({ { 1, 2, 3 } }):sum():item())"):format(folder))
    end
    local want, seen = { [loaded(old).out] = "old", [loaded(new).out] = "new" }, {}
    local save = ("gk.models.load(%q):save(%q, { shard_bytes = 20000 })"):format(new, path("out"))
    for call = 1, math.huge do
      gk.models.load(old):save(path("out"), { shard_bytes = 20000 })
      assert.equal(5, #scratch.list(path("out"))) -- with two shards, and no leftover
      local is_killed = run(save, killed_at(call)).status == SIGKILL
      local result = loaded(path("out"))
      text.output_of(result)
      local warns = result.err:find("a save did not finish", 1, true)
      seen[want[result.out] or warns and "warning" or "mixture"] = true
      if not is_killed then
        assert.same({ "new", "" }, { want[result.out], result.err })
        break
      end
    end
    assert.same({ old = true, new = true, warning = true }, seen)
  end)
end)
