-- scripts/evaluate.lua, run as a user runs it: by the real program, from another folder.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")
local text = require("support.text")

local TEXT =
  "The keeper lit the lamp.\nHe wrote </s> in a book,\nand slept until the größte gull cried."

local function row_of(name, out)
  local density, loss, perplexity, speed =
    out:match("\n" .. name .. " +(%S+)%% +(%S+) +(%S+) +(%d+)")
  assert(density, out)
  return tonumber(density), tonumber(loss), tonumber(perplexity), tonumber(speed)
end

support.on_each_device("evaluate.lua", function(device)
  local path = scratch.folder_per_test()

  local function evaluate(...)
    return text.output_of(text.run("evaluate", path(), device, { "m", "t", "--dtype=f32", ... }))
  end

  it("gives each pattern's loss over sequences that begin with the start token", function()
    local model = gk.models.load(text.write_model(path("m")), { dtype = "f32" })
    scratch.write(path("t"), TEXT)
    local flags = { "--context=20", "--batch=3", "--pattern=causal, sink_window:3:1" }
    local out = evaluate("--plot=p.svg", table.unpack(flags))
    assert.matches(("^%d tokens in sequences of 20"):format(#TEXT), out)
    for name, left in pairs({ causal = 20, ["sinks:3:1"] = 2 }) do
      local function layout_for(ids)
        return gk.layout.sink_window({ rows = #ids - 1, left = left, sinks = 1 })
      end
      local ids = text.ids(TEXT:sub(1, 20))
      local sum, density = text.loss_sum(model, ids, 2, layout_for(ids)), layout_for(ids):density()
      for first = 20, #TEXT - 1, 19 do
        ids = text.ids(TEXT:sub(first, first + 19))
        sum = sum + text.loss_sum(model, ids, 3, layout_for(ids))
      end
      local got_density, loss, perplexity, speed = row_of(name, out)
      assert.near(100 * density, got_density, 0.06)
      assert.near(sum / #TEXT, loss, 1e-4)
      assert.near(sum / #TEXT, math.log(perplexity), 1e-4)
      assert.is_true(speed > 0)
      assert.matches(name, out:match("position(.*)"), 1, true)
      assert.matches(name, scratch.read(path("p.svg")), 1, true)
    end
  end)

  it("quantises the weights that the flags name, and tells their size", function()
    local config = { hidden_size = 32, intermediate_size = 32 }
    scratch.write(path("t"), TEXT)
    text.write_model(path("m"), { config = config })
    for format, targets in pairs({ fp8 = { "blocks", "head" }, mxfp4 = { "out", "mlp.up" } }) do
      local model = gk.models.load(path("m"), { quantize = format, targets = targets })
      local out = evaluate("--quantize", format, "--quantize-targets", table.concat(targets, ", "))
      assert.matches("\n0.1 MB of weights in f32 and " .. format .. "\n", out)
      local _, loss = row_of("causal", out)
      assert.near(text.loss_sum(model, text.ids(TEXT), 2) / #TEXT, loss, 1e-4)
    end
    local function refuses(message, ...)
      text.assert_refused(message, text.run("evaluate", path(), device, { "m", "t", ... }))
    end
    refuses("--quantize must be one of fp8, mxfp4, none", "--quantize=int4")
    refuses("--quantize-targets needs --quantize", "--quantize-targets=head")
    refuses("--fp8-activations is for FP8 weights", "--quantize=mxfp4", "--fp8-activations")
  end)

  it("reads a file from Windows like a clean one, and no more of it than --tokens", function()
    text.write_model(path("m"))
    scratch.write(path("t"), TEXT:sub(1, 60))
    local _, want = row_of("causal", evaluate())
    scratch.write(path("t"), "\u{FEFF}" .. TEXT:gsub("\n", "\r\n") .. ("€"):rep(20000) .. "\xFF")
    assert.equal(want, (select(2, row_of("causal", evaluate("--tokens=60")))))
  end)
end)

describe("evaluate.lua", function()
  local path = scratch.folder_per_test()

  it("has help", function()
    local out = text.output_of(text.run("evaluate", path(), "cpu", { "-h" }))
    assert.matches("^usage: .*%-%-context.*window:N", out)
  end)

  it("refuses a wrong request before it reads any weight", function()
    local function refuses(message, bytes, ...)
      scratch.write(path("t"), bytes)
      text.assert_refused(message, text.run("evaluate", path(), "cpu", { "m", ... }))
    end
    text.write_model(path("m"), { tokenizer = {} })
    scratch.write(path("m/model.safetensors"), "damaged")
    refuses("TEXT_FILE is missing", TEXT)
    refuses("cannot read none: No such file", TEXT, "none")
    refuses("cannot read m: Is a directory", TEXT, "m")
    refuses("t is empty", "\u{FEFF}\r\n", "t")
    refuses("t has only one token", "a", "t")
    refuses("t is UTF-16; save it as UTF-8", "\xFF\xFEa\0b\0", "t")
    refuses("t has zero bytes", "a\0b\0", "t")
    refuses("t is not UTF-8: line 2 has the byte 0xE9", "a\ncaf\xE9 b", "t")
    refuses("--context is 129, but the model takes at most 128", TEXT, "t", "--context=129")
    refuses('with sizes from 1, got "causal,window:0"', TEXT, "t", "--pattern=causal,window:0")
    refuses("--plot names a file that cannot be written", TEXT, "t", "--plot=no/p.svg")
  end)
end)
