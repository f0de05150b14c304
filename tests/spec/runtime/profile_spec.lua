-- gk.profile: its rows, its table and its trace. No test depends on how long anything takes.
local cases = require("support.cases")
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local KIB = 1024

local function title(row)
  return row.name .. (row.backward and ".backward" or "")
end

local function by_title(profile, field)
  local found = {}
  for _, row in ipairs(profile.ops) do
    found[title(row)] = field and row[field] or row
  end
  return found
end

local function events_of(path)
  return gk.json.load(path).traceEvents
end

-- The slices of each track, by its name. Each has its `depth`, and must lie inside its parent.
local function tracks_of(path)
  local events, names, tracks = events_of(path), {}, {}
  for _, event in ipairs(events) do
    if event.name == "thread_name" then
      names[event.tid], tracks[event.args.name] = event.args.name, {}
    elseif event.ph == "X" then
      event.order = #tracks[names[event.tid]]
      table.insert(tracks[names[event.tid]], event)
    end
  end
  for _, slices in pairs(tracks) do
    table.sort(slices, function(a, b)
      return a.ts < b.ts or a.ts == b.ts and a.order < b.order
    end)
    local ends = {}
    for _, slice in ipairs(slices) do
      while ends[1] and ends[#ends] <= slice.ts do
        ends[#ends] = nil
      end
      assert.is_true(slice.dur >= 0 and slice.ts + slice.dur <= (ends[#ends] or math.huge))
      ends[#ends + 1] = slice.ts + slice.dur
      slice.depth = #ends
    end
  end
  return tracks
end

support.on_each_device("gk.profile", function(device)
  local path = scratch.folder_per_test()

  it("counts each op's calls, with backward apart, and returns the function's results", function()
    local x = gk.randn({ 64, 64 })
    local profile, first, second, third = gk.profile(function()
      local y, ctx = gk.matmul.forward(gk.exp(gk.exp(x)), x)
      return gk.matmul.backward(ctx, y), nil, 3
    end)
    assert.same({ { 64, 64 }, nil, 3 }, { first:shape(), second, third })
    assert.same({ exp = 2, matmul = 1, ["matmul.backward"] = 1 }, by_title(profile, "calls"))
    local seconds, host_seconds, share = 0, 0, 0
    for _, row in ipairs(profile.ops) do
      seconds, host_seconds = seconds + row.seconds, host_seconds + row.host_seconds
    end
    for i, row in ipairs(profile.ops) do
      assert.equal(device, row.device)
      assert.is_true(row.seconds > 0 and row.seconds <= (profile.ops[i - 1] or row).seconds)
      assert.near(row.seconds / seconds, row.share, 1e-12)
      share = share + row.share
    end
    assert.near(1, share, 1e-12)
    assert.is_true(seconds <= profile.seconds and host_seconds <= profile.seconds)
  end)

  it("gives the bytes that ops take, and leaves the user's peak alone", function()
    local x = gk.zeros({ 64 * KIB })
    gk.zeros({ 1024 * KIB }):free()
    local live, peak = support.live_bytes(), gk.memory().peak
    local kept = x + x
    local bytes = gk.memory().live - live
    local profile = gk.profile(function()
      for _ = 1, 3 do
        gk.exp(x):free()
      end
      kept:add_(x)
    end)
    local rows = by_title(profile)
    assert.is_true(bytes >= 256 * KIB)
    assert.same({ 3 * bytes, bytes }, { rows.exp.allocated, rows.exp.peak })
    assert.same({ 0, 0 }, { rows.add_.allocated, rows.add_.peak })
    assert.same({ [device] = live + 2 * bytes }, profile.peak)
    assert.equal(peak, gk.memory().peak)
  end)

  it("charges an op for the ops that it calls, and nests those in the trace", function()
    local mask = gk.ones({ 256, 256 }, { dtype = "bool" }):transpose(1, 2)
    local profile = gk.profile(function()
      gk.layout.from_mask(mask, 4)
    end)
    assert.same({ ["layout.from_mask"] = 1 }, by_title(profile, "calls"))
    profile:save_trace(path("trace.json"))
    local depths = {}
    for _, slice in ipairs(tracks_of(path("trace.json")).host) do
      depths[slice.name] = depths[slice.name] or slice.depth
    end
    assert.same({ 1, 2 }, { depths["layout.from_mask"], depths.read })
  end)

  it("sees the end of every op, forward and backward", function()
    local one, count = gk.ones({ 1 }), 0
    local profile = gk.profile(function()
      for _, case in ipairs(cases.all) do
        local setting = { dtype = case.dtypes[1] }
        if case.small and cases.has_backward(case, setting.dtype) then
          gk.scope(cases.both_passes, case, setting, cases.arguments(case, setting))
        elseif case.small then
          gk.scope(case.op, cases.arguments(case, setting))
        end
        pcall(case.small and case.op or error, one, one, one)
        count = count + 1
        gk.rng_state() -- which would count as an inner op if one before it had never ended
      end
    end)
    local calls = by_title(profile, "calls")
    assert.equal(count, calls.rng_state)
    assert.is_true(calls["moe.backward"] > 0 and calls["sparse.matmul.backward"] > 0)
    profile:save_trace(path("trace.json"))
    local tracks, outermost = tracks_of(path("trace.json")), 0
    for _, slice in ipairs(tracks.host) do
      outermost = outermost + (slice.name == "rng_state" and slice.depth == 1 and 1 or 0)
    end
    assert.equal(count, outermost)
    assert.equal(device ~= "cpu", tracks[device] ~= nil)
    assert.matches("\n%d+ others ", tostring(profile))
  end)

  it("writes a trace with the rows' times, and the live bytes", function()
    local x = gk.randn({ 128, 128 })
    local live, y = support.live_bytes(), nil
    local profile = gk.profile(function()
      y = gk.exp(x)
    end)
    profile:save_trace(path("trace.json"))
    local slices = tracks_of(path("trace.json"))[device == "cpu" and "host" or device]
    assert.same({ 1, "exp" }, { #slices, slices[1].name })
    assert.near(profile.ops[1].seconds * 1e6, slices[1].dur, 0.13) -- it is rounded to 1/8
    local counter = table.remove(events_of(path("trace.json")))
    assert.same({ "C", "memory on " .. device }, { counter.ph, counter.name })
    assert.equal(live + profile.ops[1].allocated, counter.args.bytes)
    assert.is_true(counter.args.bytes - live >= 4 * y:numel())
  end)

  it("counts more calls than a GPU keeps events for", function()
    local x = gk.zeros({ 1 })
    local profile = gk.profile(function()
      for _ = 1, 5000 do
        x:add_(x)
      end
    end)
    assert.same({ add_ = 5000 }, by_title(profile, "calls"))
    assert.is_true(profile.ops[1].seconds > 0 and profile.ops[1].seconds <= profile.seconds)
  end)

  it("stops at an error, which keeps its traceback", function()
    local function inner()
      gk.matmul(gk.ones({ 2, 3 }), gk.ones({ 2, 3 }))
    end
    local _, trace = xpcall(gk.profile, debug.traceback, function()
      inner()
    end)
    assert.matches("matmul: .*'inner'", trace)
    local thrown = {}
    local thread = coroutine.create(gk.profile)
    assert.equal(
      thrown,
      select(
        2,
        coroutine.resume(thread, function()
          error(thrown)
        end)
      )
    )
    support.refuses("yield across", coroutine.wrap(gk.profile), coroutine.yield)
    support.refuses("profiles cannot nest", gk.profile, function()
      gk.profile(print)
    end)
    support.refuses("outside 0 .. 1", gk.profile, function()
      gk.ones({ 2 }):index_select(1, gk.tensor({ 7 }, { dtype = "i32" }))
    end)
    assert.same({}, gk.profile(os.time).ops)
  end)

  it("outlives a scope, and prints", function()
    local x = gk.ones({ 4, 4 })
    local profile = gk.scope(gk.profile, function()
      gk.softmax(x)
    end)
    local text = tostring(profile)
    assert.matches("^profile of [%d.]+ %a+, with 1 call of ops\n" .. device .. ": ", text)
    assert.matches("\nop .* calls +time +share .* allocated +peak\nsoftmax .* 100%.0%% ", text)
    profile:save_trace(path("trace"))
    assert.same({ "trace" }, scratch.list(path()))
  end)

  it("refuses wrong arguments", function()
    local profile = gk.profile(os.time)
    support.refuses("profile: fn must be a function, got 3", gk.profile, 3)
    support.refuses("too many arguments", gk.profile, print, {})
    support.refuses("path must be a string, got nil", profile.save_trace, profile)
    support.refuses("self must be a profile", profile.save_trace, path("a.json"))
    support.refuses("end the name in .json", profile.save_trace, profile, path("a.safetensors"))
    support.refuses("No such file", profile.save_trace, profile, path("absent/a.json"))
    assert.same({}, scratch.list(path()))
  end)
end)

describe("a very long profile", function()
  local path = scratch.folder_per_test()

  it("counts every call, and marks where its trace stops #slow", function()
    local x = gk.zeros({ 1 }, { device = "cpu" })
    local profile = gk.profile(function()
      for _ = 1, 1000003 do
        x:add_(x)
      end
    end)
    assert.equal(1000003, profile.ops[1].calls)
    profile:save_trace(path("trace.json"))
    assert.matches('"calls left out":3}}\n]}\n$', scratch.read(path("trace.json")):sub(-200))
  end)
end)

-- It runs in a process of its own, so that it also serves the mock GPU, whose replays do nothing.
local GRAPHS = [[
  gk.set_device("cuda")
  local x, on_host = gk.ones({ 8 }), gk.ones({ 8 }, { device = "cpu" })
  local step = gk.capture(function() x:add_(gk.exp(x)) end)
  local profile = gk.profile(function()
    for _ = 1, 4 do step() end
    gk.tanh(on_host)
    x:to("cpu")
  end)
  local lines = {}
  for i, row in ipairs(profile.ops) do
    lines[i] = ("%s %s %d %s"):format(row.name, row.device, row.calls, row.seconds > 0)
  end
  table.sort(lines)
  print(table.concat(lines, ", "))
  local inside = gk.capture(function() gk.profile(os.time) end)
  inside()
  print((select(2, pcall(inside)):match("profile cannot be captured")))
]]

local function sees_graphs(before)
  local result = scratch.run_gk({ "-e", GRAPHS }, before)
  assert.equal("", result.err)
  assert.equal(
    "add_ cuda 1 true, capture cuda 1 false, exp cuda 1 true, graph cuda 3 true, "
      .. "tanh cpu 1 true, to cuda 1 true\nprofile cannot be captured\n",
    result.out
  )
end

support.on_gpu("a profile on a GPU", function()
  it("has a row for recording a graph, and one for its replays", function()
    sees_graphs()
  end)

  it("does not wait for the GPU after an op", function()
    local x = gk.randn({ 64, 64 })
    local index = gk.tensor({ 64 }, { dtype = "i32" })
    local reached_the_end = false
    support.refuses("outside 0 .. 63", gk.profile, function()
      x:index_select(1, index) -- a wait would report this
      gk.exp(x)
      reached_the_end = true
    end)
    assert.is_true(reached_the_end)
  end)
end)

local MOCK = scratch.program():gsub("gk$", "tests/libmock_gpu.so")
if os.execute("test -f " .. scratch.quote(MOCK)) then
  it("a profile on a mock GPU has rows for graphs, and puts no event into one", function()
    local form = 'LD_PRELOAD=%s ASAN_OPTIONS="$ASAN_OPTIONS:verify_asan_link_order=0"'
    sees_graphs(form:format(scratch.quote(MOCK)))
  end)
else
  pending("a profile on a mock GPU (the C tests are not built)")
end
