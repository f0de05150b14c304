-- internal.start_read, with which generate reads tokens a step behind. links_spec.lua shows that it
-- does not wait for later work.
local gk = require("gk")
local mock = require("support.mock")
local support = require("support")

local start_read, refuses = require("support.internal").start_read, support.refuses

support.on_each_device("a pending read", function(device)
  it("gives the values at its start as a flat array, as often as asked", function()
    for _, dtype in ipairs({ "i64", "i32", "u8" }) do
      local t = gk.arange(6, { dtype = dtype }):reshape({ 2, 3 })
      local read <close> = start_read(t:transpose(1, 2))
      t:fill_(9)
      t:free()
      assert.same({ 0, 3, 1, 4, 2, 5 }, read:wait())
      assert.same({ 0, 3, 1, 4, 2, 5 }, read:wait())
    end
    assert.same({}, start_read(gk.arange(0)):wait())
    assert.same(gk.arange(3000):totable(), start_read(gk.arange(3000)):wait())
  end)

  -- The mock GPU would run out of pinned memory if these took any of their own.
  it("follows a loop a step behind, whether the handles are closed or not", function()
    local t = gk.arange(2)
    local behind = start_read(t)
    for step = 1, 300 do
      t:add_(1)
      local ahead = start_read(t)
      assert.same({ step - 1, step }, behind:wait())
      behind = ahead
    end
  end)

  it("can be closed, dropped or left by an error before its wait", function()
    for i = 1, 30 do
      start_read(gk.arange(4))
      assert.is_false(pcall(function()
        local _ <close> = start_read(gk.arange(4))
        error("stop")
      end))
      local closed = start_read(gk.arange(4))
      closed:free()
      refuses("freed", closed.wait, closed)
      assert.same({ i, i + 1 }, start_read(gk.arange(i, i + 2)):wait())
    end
  end)

  it("raises the fault of an earlier kernel, once", function()
    local table, ids = gk.zeros({ 3, 2 }), gk.arange(4)
    refuses("holds 3, outside 0 .. 2", function()
      gk.embedding(table, ids)
      start_read(ids):wait()
    end)
    assert.same({ 0, 1, 2, 3 }, start_read(ids):wait())
  end)

  it("takes only integers", function()
    refuses("start_read: t must be", start_read, gk.zeros({ 2 }))
  end)

  if device ~= "cpu" then
    it("neither starts nor waits while a graph is recorded", function()
      local t = gk.arange(2)
      local function capture(fn)
        local calls = 0
        local step = gk.capture(function()
          calls = calls + 1
          return calls > 1 and fn() -- the first call is not recorded
        end)
        step()
        step()
      end
      refuses("start_read cannot be captured", capture, function()
        start_read(t)
      end)
      local read <close> = start_read(t)
      refuses("wait cannot be captured", capture, function()
        read:wait()
      end)
      assert.same({ 0, 1 }, read:wait())
    end)
  end
end)

describe("pending reads", function()
  mock.repeat_spec("work on a mock GPU", "a pending read", 6)
end)
