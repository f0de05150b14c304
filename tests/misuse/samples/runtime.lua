-- Samples for devices, memory, scopes, timing, profiles and plots.
local common = require("misuse.samples.common")
local inputs = require("support.inputs")

local call = inputs.call
local add, given, identity = common.add, common.given, common.identity
local add_under, x = common.add_under, common.x

add("gk.device gk.sync", given())
add("gk.set_device gk.info gk.memory gk.reset_peak gk.trim_memory gk.rng_state", given("cpu"))
add("gk.set_memory_limit", given(2 ^ 30, "cpu"))
add("gk.scope", given(identity, x))
add("gk.capture", given(identity))
add("gk.time", given(identity, { samples = 1, warmup = 0 }))
add("gk.profile", given(identity))
add("gk.progress", given(3, { label = "work", unit = "steps", initial = 3 }))
local bar = call("progress", 3)
add("progress.update progress.advance", given(bar, 1, "note"))
add("progress.set_note", given(bar, "note"))
add_under("progress", "close __call __close __gc __tostring", given(bar))

local series = { { y = { 1, 2 }, x = { 1, 3 }, label = "a" }, common.row }
local plot, profile = call("plot", series), call("profile", identity)
add("gk.plot", given(series, { title = "loss", log_y = true }), given(common.row))
add("plot.picture", given(plot, { width = 40, height = 5, ascii = true }))
add("plot.svg", given(plot, { width = 300, height = 200 }))
add("plot.__tostring", given(plot))
add("plot.save_svg", function(folder)
  return plot(), folder .. "/plot.svg"
end)
add("profile.__tostring", given(profile))
add("profile.save_trace", function(folder)
  return profile(), folder .. "/trace.json"
end)

add("gk.keep gk.type", given({ x }))
add("gk.seed", given(7))
add("gk.set_rng_state", given({ 7, 0 }, "cpu"), given(call("rng_state")))
