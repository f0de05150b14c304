-- Samples for devices, memory, scopes and timing.
local common = require("misuse.samples.common")
local inputs = require("support.inputs")

local call = inputs.call
local add, given, identity = common.add, common.given, common.identity
local x = common.x

add("gk.device gk.sync", given())
add("gk.set_device gk.info gk.memory gk.reset_peak gk.trim_memory gk.rng_state", given("cpu"))
add("gk.set_memory_limit", given(2 ^ 30, "cpu"))
add("gk.scope", given(identity, x))
add("gk.capture", given(identity))
add("gk.time", given(identity, { samples = 1, warmup = 0 }))
add("gk.keep gk.type", given({ x }))
add("gk.seed", given(7))
add("gk.set_rng_state", given({ 7, 0 }, "cpu"), given(call("rng_state")))
