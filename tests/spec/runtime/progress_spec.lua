-- gk.progress away from a terminal. What it draws on one is tested in c/repl_test.c.
local gk = require("gk")
local launch = require("support.launch")
local scratch = require("support.scratch")
local support = require("support")

local function run(code)
  local result = scratch.run_gk({ "--device=cpu", "-e", code })
  assert.equal(0, result.status, result.err)
  return result.out, result.err
end

describe("gk.progress", function()
  it("counts a loop, from where a run has left off", function()
    local out = run([[
      for i, bar in gk.progress(5, { initial = 2 }) do io.write(i, ":", bar.done, " ") end
      for i in gk.progress(0) do io.write("never") end
      for i in gk.progress() do io.write(i, " ") if i == 2 then break end end
    ]])
    assert.equal("3:2 4:3 5:4 1 2 ", out)
  end)

  it("writes nothing but what is printed through it", function()
    assert.same({ "a\t1\n100%s\n", "" }, {
      run([[
        local bar <close> = gk.progress(3, { label = "work" })
        bar:advance() bar:print("a", 1) bar:update(3) bar:print("100%s")
      ]]),
    })
  end)

  it("logs plain lines if asked, and a last one however it ends", function()
    local _, err = run([[
      local bar = gk.progress(4, { label = "a%s\27[2J", unit = "steps", log_every = 0 })
      bar:advance(1, "loss\n2") bar:update(3) bar:advance() bar:advance() bar:close()
      pcall(function()
        for i in gk.progress(9, { log_every = 1e6 }) do assert(i < 3) end
      end)
      local file <close> = gk.progress(nil, { unit = "bytes", log_every = 1e6 })
      file:advance(3 << 20)
    ]])
    local pace = "  %d+:%d%d[^\n]-"
    local expected = {
      "a%%s%?%[2J    0%%  0/4 steps" .. pace,
      "a%%s%?%[2J   25%%  1/4 steps" .. pace .. " left .-  loss%?2",
      "a%%s%?%[2J   75%%  3/4 steps" .. pace .. "  loss%?2",
      "a%%s%?%[2J  100%%  4/4 steps" .. pace,
      "  0%%  0/9" .. pace,
      " 22%%  2/9" .. pace,
      "0 B" .. pace,
      "3.00 MiB" .. pace,
    }
    local count = 0
    for line in err:gmatch("[^\n]+") do
      count = count + 1
      assert.matches("^" .. expected[count] .. "$", line)
    end
    assert.equal(#expected, count)
  end)

  it("names the bars around an inner one", function()
    local _, err = run([[
      for _ in gk.progress(2, { label = "epoch", log_every = 1e6 }) do
        for _ in gk.progress(1, { label = "batch", log_every = 1e6 }) do end
      end
    ]])
    assert.matches("\nepoch  1/2  batch  100%%  1/1 [^\n]*\nepoch  100%%", err)
  end)

  it("names a wrong argument", function()
    local bar = gk.progress(2, { initial = 2 })
    support.refuses("progress: total must be an integer of at least 0, got -1", gk.progress, -1)
    support.refuses("at most the total of 1, got 2", gk.progress, 1, { initial = 2 })
    support.refuses("label must be a string, got 3", gk.progress, 1, { label = 3 })
    support.refuses("update: done must be an integer of at least 0", bar.update, bar, 0 / 0)
    support.refuses(
      "advance: count must be an integer of at least 0, got 0.5",
      bar.advance,
      bar,
      0.5
    )
    support.refuses("set_note: note must be a string, got nil", bar.set_note, bar)
    support.refuses("self must be a progress bar, got 1", bar.update, 1)
    support.refuses("too many arguments", bar.close, bar, 1)
    bar:advance(math.maxinteger)
    assert.equal(math.maxinteger, bar.done)
  end)
end)

launch.describe("gk.progress on several ranks", function()
  it("lets rank 0 speak for all", function()
    local code = [[
      local turns = 0
      for i, bar in gk.progress(2, { log_every = 1e6 }) do turns = turns + 1 bar:print(i) end
      assert(turns == 2)
    ]]
    local result = launch.run_gk(2, { "--device=cpu", "-e", code })
    assert.same({ 0, "1\n2\n" }, { result.status, result.out })
    assert.equal(2, select(2, result.err:gsub("%d/2", "")))
  end)
end)
