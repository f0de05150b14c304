-- Running a spec's GPU tests on tests/mock/gpu.c, whose kernels are the CPU's.
local assert = require("luassert")
local busted = require("busted")
local scratch = require("support.scratch")

local mock = {}

local LIBRARY = scratch.program():gsub("gk$", "tests/libmock_gpu.so")

---Declares a test that runs the calling file's GPU tests again, but for those tagged #graph.
---@param title string
---@param filter string a pattern for their names
---@param least integer how many must pass
---@param has_graphs boolean? runs those too, on a mock that replays what it has recorded
function mock.repeat_spec(title, filter, least, has_graphs)
  local file, quote = debug.getinfo(2, "S").source:sub(2), scratch.quote
  if not os.execute("test -f " .. quote(LIBRARY)) then
    return busted.pending(title .. " (the C tests are not built)")
  end
  busted.it(title, function()
    local command = "ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 "
      .. (has_graphs and "MOCK_GRAPHS=1 " or "")
      .. 'LD_PRELOAD="$LD_PRELOAD "%s '
      .. "%s %s -o TAP --tags=cuda --filter=%s %s 2>&1"
      .. (has_graphs and "" or " --exclude-tags=graph")
    local program, runner = quote(_G.arg[-1]), quote(_G.arg[0])
    local pipe =
      assert(io.popen(command:format(quote(LIBRARY), program, runner, quote(filter), quote(file))))
    local report = pipe:read("a")
    assert(pipe:close(), report)
    assert.matches(("\nok %d "):format(least), "\n" .. report)
  end)
end

return mock
