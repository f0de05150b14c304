-- Every function that a script can reach, found by walking gk and its objects' metatables. A list
-- of {name, fn}, with names such as "gk.matmul.forward", "tensor.narrow" and "layout.__band".
local gk = require("gk")

local function upvalue(fn, wanted)
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    if name == wanted then
      return value
    end
  end
  error("there is no upvalue " .. wanted)
end

local list, seen = {}, {}

local function walk(name, value)
  local is_table = type(value) == "table"
  if seen[value] or not (is_table or type(value) == "function") then
    return
  end
  seen[value] = true
  if not is_table or (getmetatable(value) or {}).__call then
    list[#list + 1] = { name = name, fn = value }
  end
  local keys = {}
  for key in pairs(is_table and value or {}) do
    keys[#keys + 1] = type(key) == "string" and key or nil
  end
  table.sort(keys)
  for _, key in ipairs(keys) do
    local holds_methods = key == "__index" and type(value[key]) == "table"
    walk(holds_methods and name or name .. "." .. key, value[key])
  end
end

local t = gk.ones({ 1, 1 }, { device = "cpu" })
local layout = gk.layout.full({ rows = 1, block = 1 })
walk("gk", gk)
walk("tensor", upvalue(getmetatable(gk).__index, "internal").methods)
walk("tensor", getmetatable(t))
walk("layout", getmetatable(layout))
walk("sparse", getmetatable(gk.sparse.from_dense(t, layout)))
walk("groups", getmetatable(gk.groups(t:to("i64"), 2)))
walk("ctx", getmetatable(select(2, gk.exp.forward(t))))
walk("tokenizer", debug.getregistry()["gk.Tokenizer"])
walk("stream", debug.getregistry()["gk.TextStream"])
walk("info", getmetatable(gk.info("cpu")))
walk("plot", getmetatable(gk.plot({})))
walk("profile", getmetatable((gk.profile(os.time))))
local Progress = getmetatable(gk.progress(1))
seen[Progress.print] = true -- it prints any values, as `print` does
walk("progress", Progress)
local model = require("support.models").new("llama", { num_hidden_layers = 1 }, { device = "cpu" })
for _, layer in ipairs({ model, model.blocks[1] }) do
  local methods = {}
  for key, method in pairs(getmetatable(layer)) do
    methods[key] = key ~= "init" and not key:find("^__") and method or nil -- those are gk's to call
  end
  walk(layer.name, methods)
end
walk("op", getmetatable(gk.op({ forward = print, backward = print })))
walk("optimizer", getmetatable(gk.optim.SGD({ { value = t, grad = t:clone() } })))
return list
