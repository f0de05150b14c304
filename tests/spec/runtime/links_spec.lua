-- A failure of NCCL ends the job with its cause, wherever a rank is waiting. The GPUs and NCCL are
-- those of tests/mock/gpu.c.
local launch = require("support.launch")
local scratch = require("support.scratch")

local MOCK = scratch.program():gsub("gk$", "tests/libmock_gpu.so")
if not os.execute("test -f " .. scratch.quote(MOCK)) then
  return pending("a failed link (the C tests are not built)")
end

local START = "local dist, x = gk.dist, gk.ones({ 4 }) "
local START_READ = "local start_read = dofile('tests/support/internal.lua').start_read "
local CAUSE = "the link between the GPUs has failed; NCCL reports: a network error "
  .. "(the cable is 100% out)"

-- Shell text that runs a program on the mock, with a mode for each rank. Memory must be cached:
-- freeing it waits for the stream.
local function mocked(modes)
  local form = [[modes=(%s); export MOCK_NCCL=${modes[${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-0}}]}
    export GK_TRANSPORT=nccl GK_NCCL_LIBRARY=$0 LD_PRELOAD=$0 GK_DEVICE= GK_MEMORY_CHECK=guards
    ASAN_OPTIONS+=:verify_asan_link_order=0 exec "$@"]]
  local script = form:format(table.concat(modes, " "))
  return ("bash -c %s %s"):format(scratch.quote(script), scratch.quote(MOCK))
end

local function run(code, ...)
  local modes = { ... }
  local before = #modes > 1 and launch.prefix(#modes) or "timeout 60"
  return scratch.run_gk({ "-e", START .. code }, before .. " " .. mocked(modes))
end

local function ends_with(result, text)
  assert.equal(1, result.status, result.err)
  assert.matches(text, result.err, 1, true)
  assert.equal("", result.out)
end

describe("a failed link", function()
  local path = scratch.folder_per_test()

  it("does not hold up a read that started before the stream stuck", function()
    local code = "local read = start_read(gk.arange(3)) dist.all_reduce_(x) "
      .. "start_read(gk.arange(3)) print(table.unpack(read:wait())) os.exit(3)"
    local result = run(START_READ .. code, "silent")
    assert.same({ 3, "0\t1\t2\n" }, { result.status, result.out })
  end)

  for wait, code in pairs({
    ["a sync"] = "gk.sync()",
    ["a read"] = "x:sum():item()",
    ["a read a step behind"] = START_READ .. "start_read(x:to('i64')):wait()",
    ["the generator's state"] = "gk.rng_state()",
    ["a save"] = "gk.save(FILE, { x = x })",
    ["a barrier"] = "dist.barrier()",
  }) do
    it("ends " .. wait .. ", even if NCCL cannot abort", function()
      local source = ("FILE = %q dist.all_reduce_(x) print(pcall(function() %s end))"):format(
        path("x.safetensors"),
        code
      )
      local result = run(source .. " os.exit(3)", "stubborn")
      assert.equal(3, result.status, result.err)
      assert.matches(CAUSE, result.out, 1, true)
    end)
  end

  for wait, code in pairs({
    ["the timer"] = "print(gk.time(function() dist.all_reduce_(x) end))",
    ["a full queue"] = "dist.broadcast_(x) for _ = 1, 200 do x:fill_(1) end print(x)",
    ["a full queue, inside NCCL"] = "while true do dist.all_gather(x) end",
    ["freeing memory"] = "dist.all_to_all(x, { 4 }):free() gk.trim_memory() print(x)",
    ["replays"] = "dist.transport() local step = gk.capture(function() dist.all_reduce_(x) end) "
      .. "while true do step() end",
    ["the last sync"] = "dist.all_reduce_(x)",
    ["a script that catches it"] = "dist.all_reduce_(x) pcall(gk.sync) os.exit(0, true)",
  }) do
    it("ends " .. wait, function()
      ends_with(run(code, "broken"), CAUSE)
    end)
  end

  it("lets the state close", function()
    local result = run("dist.all_reduce_(x) os.exit(3, true)", "broken")
    assert.same({ status = 3, out = "", err = "" }, result)
  end)

  it("is final, also where a call has reported it", function()
    local result = run("assert(not pcall(dist.all_reduce_, x)) print(x)", "refuses")
    ends_with(result, "read: the link between the GPUs has failed; NCCL reports: a system error")
  end)
end)

launch.describe("a link between two ranks", function()
  it("joins a GPU of each, and lets them end in peace", function()
    local code = "for _ = 1, 50 do dist.all_reduce_(x) end print(dist.rank(), x:device(), "
      .. "(dist.transport()))"
    local result = run(code, "sound", "sound")
    assert.equal(0, result.status, result.err)
    assert.matches("0\tcuda\tnccl\n", result.out)
    assert.matches("1\tcuda:1\tnccl\n", result.out)
  end)

  it("ends the job though only one rank hears of its failure", function()
    for _, own in ipairs({ "gk.sync()", "dist.all_reduce_(x)", "" }) do
      local code = "dist.all_reduce_(x) if dist.rank() == 0 then gk.sync() else %s end"
      local result = run(code:format(own), "silent", "broken")
      ends_with(result, CAUSE)
      assert.matches("gk: rank 1: ", result.err)
    end
  end)

  it("ends the job if one rank cannot set it up while the other waits", function()
    ends_with(run("dist.all_reduce_(x)", "no-peer", "no-start"), "NCCL reports: a system error")
  end)

  it("lets the job go on if no rank can set it up", function()
    local code = "assert(not pcall(dist.all_reduce_, x)) "
      .. "print(dist.all_reduce(x:to('cpu')):sum():item())"
    local result = run(code, "no-start", "no-start")
    assert.same({ 0, "8.0\n8.0\n" }, { result.status, result.out })
  end)
end)
