-- scripts/train_lm.lua, run as a user runs it: by the real program, from another folder.
local gk = require("gk")
local launch = require("support.launch")
local lfs = require("lfs")
local scratch = require("support.scratch")
local support = require("support")

local SCRIPT = lfs.currentdir() .. "/scripts/train_lm.lua"
local CHECKPOINT = "train_lm.safetensors"

local function run(folder, device, ...)
  local before = "cd " .. scratch.quote(folder) .. " &&"
  return scratch.run_gk({ "--device", device, SCRIPT, ... }, before)
end

local function output_of(result)
  assert.same({ "", 0 }, { result.err, result.status })
  return result.out
end

local function number_after(label, out)
  return assert(tonumber(out:match(label .. " +([%d.]+)")), out)
end

-- Text with bytes that must not reach a terminal.
local function write_text(path)
  return scratch.write(path, ("the quick \27[31m brown fox \xFF\0 größe\r\n"):rep(40))
end

support.on_each_device("train_lm.lua", function(device)
  local path = scratch.folder_per_test()

  local function train(...)
    return output_of(run(path(), device, ...))
  end

  it("beats the unigram entropy of the project's own text", function()
    local out = train("--steps", "60")
    assert.is_true(number_after("sources:", out) > 300000, "files have left the list")
    assert.is_true(number_after("held%-out loss", out) < number_after("unigram entropy", out) - 0.4)
    assert.matches("step +60/60 +loss [%d.]+ .* %d+ tokens/s +0:00 left\n", out)
    assert.matches("ran on the " .. gk.info().path .. " path", out, 1, true)
    assert.same({ CHECKPOINT }, scratch.list(path()))
  end)

  it("resumes to the very state of an unbroken run, which a new run sets aside", function()
    local text = write_text(path("it's %s.txt"))
    local unbroken = train(text, "--steps=6", "--no-capture", "--pattern=strided")
    local begun = train(text, "--steps", "2", "--pattern", "strided")
    assert.matches("step 6 will be kept as " .. CHECKPOINT .. ".old", begun)
    local resumed = train("--resume", "--steps", "6", text)
    assert.matches("pattern +strided.*resuming from step 2\n", resumed)
    assert.equal(number_after("6/6 +loss", unbroken), number_after("6/6 +loss", resumed))
    assert.equal(unbroken:match("held%-out loss.*"), resumed:match("held%-out loss.*"))
    local state = gk.load(path(CHECKPOINT))
    for name, tensor in pairs((gk.load(path(CHECKPOINT .. ".old")))) do
      assert.equal(0, tensor:ne(state[name]):sum():item(), name)
    end
    assert.is_truthy(utf8.len(resumed))
    assert.is_nil(resumed:find("[\0-\8\11-\31]"))
  end)

  for _, pattern in ipairs({ "topk", "moba", "nsa" }) do
    it("resumes and samples with the pattern " .. pattern, function()
      local text = write_text(path("text"))
      local function begin(...)
        return train(text, "--pattern", pattern, "--width=16", "--blocks=1", "--batch=2", ...)
      end
      local unbroken = begin("--steps=5", "--checkpoint=unbroken", "--no-capture")
      begin("--steps=2")
      local resumed = train(text, "--resume", "--steps=5")
      assert.matches("pattern +" .. pattern .. ".*resuming from step 2\n", resumed)
      assert.equal(
        unbroken:match("training loss.*"),
        assert(resumed:match("training loss.*sample:.+"))
      )
      assert.is_true(scratch.read(path("unbroken")) == scratch.read(path(CHECKPOINT)))

      local other = run(path(), device, text, "--resume", "--steps=5", "--pattern=causal")
      if pattern == "nsa" then
        assert.matches("its pattern is nsa, not causal, and ", other.err, 1, true)
      else
        assert.matches("which was trained on another pattern", output_of(other), 1, true)
      end
    end)
  end

  it("takes a fixed pattern with other sizes, and resumes with it", function()
    local text = write_text(path("text"))
    train(text, "--pattern=sinks:8:2", "--width=16", "--blocks=1", "--batch=2", "--steps=1")
    local out = train(text, "--resume", "--steps=2")
    assert.matches(
      "sinks:8:2: in sequences of %d+, a byte sees the last 8 bytes, and the first 2",
      out
    )
  end)

  it("takes its sizes from flags, and on resuming from the checkpoint", function()
    local text = write_text(path("text"))
    local function begin(name, steps)
      local model = { "--width=24", "--blocks=1", "--heads=4", "--kv-heads=2", "--head-size=8" }
      local rest = { "--experts=3", "--hidden=16", "--top-k=1", "--batch=2", "--context=5" }
      return train(
        text,
        "--checkpoint",
        name,
        steps,
        table.unpack(table.move(rest, 1, 5, 6, model))
      )
    end
    local unbroken = begin("unbroken", "--steps=4")
    assert.matches("1 blocks of 4 heads and 3 experts, 1 for each byte", unbroken, 1, true)
    assert.matches("in sequences of 5,", unbroken, 1, true)
    local tensors = gk.load(path("unbroken"))
    assert.same({ (4 + 2 * 2) * 8, 24 }, tensors["model.blocks.1.attention.qkv.weight"]:shape())
    assert.equal(3 * 24 * 16, tensors["model.blocks.1.experts.down"]:numel())
    begin(CHECKPOINT, "--steps=2")
    local resumed = train(text, "--resume", "--steps=4", "--width=24")
    assert.is_true(scratch.read(path("unbroken")) == scratch.read(path(CHECKPOINT)))
    assert.equal(unbroken:match("training loss.*"), resumed:match("training loss.*"))

    local other = run(path(), device, text, "--resume", "--top-k=2")
    assert.matches("--top-k is 2, but the model in " .. CHECKPOINT .. " has 1", other.err, 1, true)
    local longer = train(text, "--resume", "--steps=5", "--context=9")
    assert.matches("sequences of 9,.*trained on another context\n", longer)
  end)

  it("plots the loss of every step, also from a checkpoint that has no sizes or losses", function()
    local text = write_text(path("text"))
    local out = train(text, "--steps=3", "--plot", "loss.svg")
    local tensors, metadata = gk.load(path(CHECKPOINT))
    local losses = tensors.losses:totable()
    assert.near(number_after("3/3 +loss", out), losses[3], 5.1e-5)
    local labels = { title = "training loss", x_label = "steps", y_label = "nats per byte" }
    assert.matches(gk.plot(losses, labels):picture({ width = 80 }), out, 1, true)
    assert.equal(gk.plot(losses, labels):svg(), scratch.read(path("loss.svg")))

    tensors.losses = nil
    local old = { program = "train_lm", version = "1", step = "3", text_hash = metadata.text_hash }
    gk.save(path("old"), tensors, { metadata = old })
    train(text, "--steps=5", "--resume")
    train(text, "--steps=5", "--resume", "--checkpoint=old", "--plot=loss.svg")
    local later = gk.load(path(CHECKPOINT)).losses:narrow(1, 4, 2)
    assert.equal(gk.plot({ x = { 4, 5 }, y = later }, labels):svg(), scratch.read(path("loss.svg")))
  end)

  it("says when a resumed run has no steps left, or another text or pattern", function()
    train(write_text(path("a.txt")), "--steps", "1", "--checkpoint", "mine")
    scratch.write(path("b.txt"), ("ab"):rep(500))
    local out =
      train("b.txt", "--steps", "1", "--checkpoint", "mine", "--resume", "--pattern=sinks")
    assert.matches("trained on another text and another pattern.*No steps are left", out)
    assert.near(math.log(2), number_after("unigram entropy", out), 1e-4)
  end)
end)

launch.describe("train_lm.lua on several ranks", function()
  local path = scratch.folder_per_test()

  local function start(ranks, name, ...)
    local words = { "--device", "cpu", SCRIPT, path("text"), "--checkpoint", path(name), ... }
    return ranks == 1 and scratch.run_gk(words) or launch.run_gk(ranks, words)
  end

  it("has the losses and the state of one process, and resumes on any number", function()
    write_text(path("text"))
    local alone = output_of(start(1, "alone", "--steps=4"))
    output_of(start(3, "shared", "--steps=1", "--parallel=experts"))
    output_of(start(1, "shared", "--steps=2", "--resume"))
    output_of(start(3, "shared", "--steps=3", "--resume", "--parallel=data"))
    local shared = output_of(start(2, "shared", "--steps=4", "--resume", "--parallel=experts"))
    assert.matches("ranks +2, which divide the experts; transport: mpi\n", shared)
    assert.equal(1, select(2, shared:gsub("held%-out loss", "")))
    for _, label in ipairs({ "4/4 +loss", "balance", "held%-out loss" }) do
      assert.near(number_after(label, alone), number_after(label, shared), 2e-4)
    end
    local state = gk.load(path("shared"), { device = "cpu" })
    for name, want in pairs((gk.load(path("alone"), { device = "cpu" }))) do
      support.close(state[name], want, { element = 1e-3, l2 = 1e-4 }, name)
    end
  end)

  it("ends all ranks if it lacks --parallel, or if rank 0 cannot save", function()
    write_text(path("text"))
    local unasked, unsaved = start(2, "run"), start(2, "absent/run", "--parallel=data")
    assert.same({ 1, 1 }, { unasked.status, unsaved.status })
    assert.matches("2 ranks need --parallel", unasked.err, 1, true)
    assert.matches("train_lm: rank 0: cannot save to", unsaved.err, 1, true)
  end)
end)

describe("train_lm.lua", function()
  local path = scratch.folder_per_test()

  local function refuses(message, ...)
    local result = run(path(), "cpu", ...)
    assert.same({ "", 1 }, { result.out, result.status })
    assert.matches("^train_lm: [^\n]*\n$", result.err)
    assert.matches(message, result.err, 1, true)
  end

  it("prints its help, and refuses wrong flags", function()
    assert.matches("^usage: .*%-%-steps N.*\n  strided ", output_of(run(path(), "cpu", "--help")))
    refuses("--step is not a flag", "--step", "3")
    refuses("--steps needs a value", "--steps", "--resume")
    refuses("--checkpoint needs a value", "--checkpoint")
    refuses("cannot end in .npy", "--checkpoint", "a.npy")
    refuses("cannot end in .json", "--checkpoint", "a.json")
    refuses('got "?[2J"', "--pattern", "\27[2J")
    refuses('got "2.5"', "--steps", "2.5")
    refuses('got "-1"', "--steps=-1")
    refuses('got "%d"', "--seed", "%d")
    refuses(
      '--pattern must be one of window, causal, sinks, strided, chunks, topk, moba, nsa, got "%s"',
      "--pattern=%s"
    )
    refuses('--parallel must be data or experts, got "both"', "--parallel", "both")
    refuses("put it before the script's name", "--device", "cpu")
    refuses('got "a" and "b"', "a", "b")
    refuses('--width must be a whole number from 1 to 1048576, got "0"', "--width=0")
    refuses("--kv-heads must divide the 2 heads, got 3", "--kv-heads=3")
    refuses("--head-size must be even", "--head-size=7")
    refuses("--top-k must be at most the 8 experts, got 9", "--top-k=9")
    refuses("less than the 1440 bytes", "--context=1440", scratch.write(path("t"), ("ab"):rep(800)))
    refuses('must name a file that ends in .svg, got "a.png"', "--plot=a.png")
    refuses("cannot be written: absent/a.svg: No such file", "--plot=absent/a.svg")
  end)

  it("names a text that is missing, empty, tiny or a folder", function()
    refuses("absent.txt: No such file", "absent.txt")
    refuses("empty is empty", scratch.write(path("empty"), ""))
    refuses("has only 5 bytes; training needs at least 1000", scratch.write(path("tiny"), "hello"))
    refuses("Is a directory", path())
  end)

  it("keeps its last checkpoint through kills and a full disk, and one leftover at most", function()
    local text = write_text(path("text"))
    local function start(before, name, ...)
      local words = { "--device", "cpu", SCRIPT, text, "--checkpoint", path(name), ... }
      return scratch.run_gk(words, before)
    end
    output_of(start(nil, "run", "--steps=1"))
    local saved = scratch.read(path("run"))
    local function is_intact(leftovers)
      assert.is_true(saved == scratch.read(path("run")))
      assert.equal(2 + leftovers, #scratch.list(path()))
    end

    for _, flag in ipairs({ "--seed=1", "--resume" }) do -- a new run, and a resumed one
      for _, blocks in ipairs({ 1, 5000 }) do -- in the header, and in the data
        local killed = start(scratch.killed_after(blocks), "run", "--steps=2", flag)
        assert.equal(scratch.KILLED, killed.status)
        is_intact(1)
      end
      local full = start(scratch.room_for(5000), "run", "--steps=2", flag)
      assert.equal(1, full.status)
      assert.matches("^train_lm: save: [^\n]*cannot write it: File too large\n$", full.err)
      is_intact(0)
    end

    local resumed = output_of(start(nil, "run", "--steps=3", "--resume"))
    local unbroken = output_of(start(nil, "unbroken", "--steps=3"))
    assert.matches("resuming from step 1\n", resumed)
    assert.equal(number_after("3/3 +loss", unbroken), number_after("3/3 +loss", resumed))
    assert.is_true(scratch.read(path("unbroken")) == scratch.read(path("run")))
  end)

  it("resumes only if it can save, unless no steps are left", function()
    local words = { "--device=cpu", SCRIPT, write_text(path("text")), "--checkpoint", path("run") }
    local function start(before, ...)
      return scratch.run_gk(
        table.move({ ... }, 1, select("#", ...), 6, { table.unpack(words) }),
        before
      )
    end
    output_of(start(nil, "--steps=1"))
    local full = start(scratch.room_for(8), "--steps=2", "--resume")
    assert.same({ "", 1 }, { full.out, full.status })
    assert.matches("cannot write it", full.err)
    output_of(start(scratch.room_for(8), "--steps=1", "--resume"))

    assert(os.rename(path("run"), path("run.pt")))
    words[5] = path("run.pt")
    assert.matches("resuming from step 1\n.*Saved", output_of(start(nil, "--steps=2", "--resume")))
  end)

  it("stops before training if it cannot use the checkpoint, and harms no file", function()
    local text = write_text(path("text"))
    local bytes = scratch.read(text)
    refuses("there is no checkpoint " .. CHECKPOINT, text, "--resume")
    refuses("cannot save to absent/run: No such file", text, "--checkpoint", "absent/run")
    refuses("run.Pt has the ending of another format", text, "--checkpoint", "run.Pt")
    refuses("text is not a checkpoint of train_lm", text, "--checkpoint", "text")
    local tensors = { ["model.w"] = gk.ones({ 1 }, { device = "cpu" }) }
    gk.save(path("theirs"), tensors)
    refuses("theirs is not a checkpoint of train_lm", text, "--checkpoint", "theirs")
    local metadata = { program = "train_lm", version = "1", step = "1" }
    gk.save(path("older"), tensors, { metadata = metadata })
    refuses("older holds another model", text, "--checkpoint", "older", "--resume")
    gk.save(path("later"), tensors, { metadata = { program = "train_lm", version = "2" } })
    for _, flag in ipairs({ "--resume", "--steps=1" }) do
      refuses('later is a checkpoint of version "2"', text, "--checkpoint", "later", flag)
    end
    metadata.width = "wide"
    gk.save(path("older"), tensors, { metadata = metadata })
    refuses('older is damaged: its width is "wide"', text, "--checkpoint", "older", "--resume")
    assert.same({ "later", "older", "text", "theirs" }, scratch.list(path()))
    assert.equal(bytes, scratch.read(text))
  end)
end)
