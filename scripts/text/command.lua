-- What the command lines of generate.lua, evaluate.lua and finetune.lua have in common.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")
local flags = dofile(here .. "/../lib/flags.lua")

local command = {}

---@class text.Command
---@field name string
---@field usage string
---@field flags table<string, flags.Flag>
---@field words string[] the names of the plain words, in brackets if they may be left out
---@field run fun(given: table<string, any>, ...: string) takes the flags, and the plain words

command.MOST = 0x7FFFFFFF -- for a count that only memory bounds
command.INTERRUPTED = 130 -- the status of a program that Ctrl-C has ended

command.count = flags.integer(1, command.MOST)
command.seed = flags.integer(0, 1000000000000)
command.dtype = flags.choice({ "f32", "bf16", "f16" })
command.quantize = flags.choice({ "fp8", "mxfp4", "none" })

command.QUANTIZE_HELP = [[
  --quantize FORMAT    fp8 or mxfp4 quantises the weights as they load; none widens quantised ones
  --quantize-targets A,B,...
                       parts of the names of those weights, such as blocks,head or attention,mlp
                       (default: blocks for fp8, and the experts for mxfp4)
  --fp8-activations    products with FP8 weights may round their activations too, for speed]]

---The options of gk.models.load that the flags ask for.
---@param given table<string, any>
---@return gk.ModelLoadOptions
function command.model_options(given)
  local options = { dtype = given.dtype or command.default_dtype(), fp8 = given["fp8-activations"] }
  options.quantize = given.quantize ~= "none" and given.quantize
  if given["quantize-targets"] then
    options.targets = {}
    for part in (given["quantize-targets"] .. ","):gmatch("%s*(.-)%s*,") do
      table.insert(options.targets, part)
    end
  end
  return options
end

---The type in which the default device is fastest.
---@return string
function command.default_dtype()
  return gk.device() == "cpu" and "f32" or "bf16"
end

---@param script text.Command
local function obey(script)
  local given = {}
  local words = flags.read(arg, script.flags, given)
  if not words then
    return print(script.usage)
  end
  local missing = script.words[#words + 1]
  if #words > #script.words then
    local form = 'it takes %s, but also got "%s"; put words that belong together in quotes'
    console.fail(form, table.concat(script.words, " "), words[#script.words + 1])
  elseif missing and not missing:find("^%[") then
    console.fail("%s is missing; --help says more", missing)
  elseif gk.dist.size() > 1 then
    console.fail("it runs as one process, not as %d ranks", gk.dist.size())
  elseif
    given["quantize-targets"]
    and (given.quantize or "none") == "none"
    and not given.resume
  then
    console.fail("--quantize-targets needs --quantize fp8 or --quantize mxfp4")
  end
  script.run(given, table.unpack(words))
end

---Runs a script on the program's arguments. An error ends it with one line.
---@param script text.Command
function command.main(script)
  local ok, problem = pcall(obey, script)
  if not ok then
    console.quit(script.name, console.cause(problem))
  end
end

return command
