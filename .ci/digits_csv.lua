-- Writes the handwritten digits as a table, with their labels as words: FOLDER FILE
local gk = require("gk")

local features = gk.load(arg[1] .. "/digits-features.npy"):to("i64")
local digits = gk.load(arg[1] .. "/digits-labels.npy"):to("i64"):reshape({ -1, 1 })
local words = { "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine" }
local values, columns = gk.cat({ features:reshape({ #digits, -1 }), digits }, 2), {}
for i = 1, values:size(2) - 1 do
  columns[i] = "pixel" .. i
end
columns[#columns + 1] = { name = "digit", labels = words }
gk.csv.save(arg[2], values, { columns = columns })
