-- Prints what host.c prints, by way of a layer, which is a part of gk that is written in Lua.
local gk = require("gk")

local x = gk.tensor({ { 1, 2, 3 } }, { dtype = "f32" })
local layer = gk.nn.Linear(3, 1, { bias = false })
layer.weight:copy_(x)
print(("%s %g"):format(gk.info().version, layer:forward(x):item()))
