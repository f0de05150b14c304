-- Where a save may go, and which file a folder then stands for.
local gk = require("gk")
local lfs = require("lfs")
local scratch = require("support.scratch")
local support = require("support")

local INDEX = "model.safetensors.index.json"
local write, read = scratch.write, scratch.read

local function model(value)
  return { a = gk.ones({ 2 }), b = gk.tensor(value) }
end

describe("files", function()
  local path = scratch.folder_per_test()

  local function save_fails(name, value, options, text)
    support.refuses(text, gk.save, path(name), value, options)
  end

  describe("saved both whole and in shards", function()
    local function warnings_of(code)
      local in_folder = "cd " .. scratch.quote(path()) .. " &&"
      return scratch.run_gk({ "--device=cpu", "-e", code }, in_folder).err
    end

    for _, stem in ipairs({ "model", "weights" }) do
      it("give the last save from their folder, and all stay: " .. stem, function()
        math.randomseed(3)
        local names =
          { stem .. ".safetensors", stem .. ".safetensors.index.json", stem .. ".index.json" }
        local saved = {}
        for value = 1, 20 do
          local name = names[value == 1 and 1 or math.random(#names)]
          gk.save(path(name), model(value))
          saved[name] = value
          assert.equal(value, gk.load(path()).b:item())
          for other, last in pairs(saved) do
            assert.equal(last, gk.load(path(other)).b:item())
          end
        end
      end)
    end

    it("give the last save even if the older file's clock was ahead", function()
      gk.save(path("model.safetensors"), model(1))
      assert(lfs.touch(path("model.safetensors"), os.time() + 3600))
      gk.save(path(INDEX), model(2))
      assert.equal(2, gk.load(path()).b:item())
    end)

    it("bring a warning at the save and at the load", function()
      gk.save(path("model.safetensors"), model(1))
      local save = ("gk.save(%q, { b = gk.ones({ 1 }) })"):format(INDEX)
      assert.matches("will load the older model.safetensors", warnings_of(save), 1, true)
      assert.matches(
        INDEX .. " is read and not model.safetensors",
        warnings_of("gk.load('.')"),
        1,
        true
      )
      assert.equal("", warnings_of("gk.load('model.safetensors')"))
    end)

    it("pass over an index with no shards of its own", function()
      gk.save(path("model.safetensors"), model(1))
      assert(lfs.touch(path("model.safetensors"), os.time() - 3600))
      for _, shard in ipairs({ "model.safetensors", "model-00001-of-00001.safetensors" }) do
        write(path(INDEX), ('{"weight_map": {"b": "%s"}}'):format(shard))
        assert.equal("", warnings_of("assert(gk.load('.').a)"))
      end
    end)

    it("bring a warning if transformers would refuse their metadata", function()
      local function save(name, metadata)
        local code = "gk.save(%q, { b = gk.ones({ 1 }) }, { metadata = %s })"
        local err = warnings_of(code:format(name, metadata))
        return err:find('add format = "pt"', 1, true) ~= nil
      end
      assert.is_false(save(INDEX, "{ step = '1' }"))
      write(path("config.json"), "{}")
      for _, name in ipairs({ INDEX, "model.safetensors" }) do
        assert.is_true(save(name, "{ step = '1' }"))
        assert.is_false(save(name, "{}"))
        assert.is_false(save(name, "{ step = '1', format = 'pt' }"))
      end
      local shard = read(path(INDEX)):match('"b": "(.-)"')
      assert.equal("pt", select(2, gk.load(path(shard))).format)
    end)
  end)

  describe("under another format's ending", function()
    local function values()
      return { gk.ones({ 2 }), model(1) }
    end

    it("are refused, in any letter case", function()
      local endings = "pt pth bin gguf pkl h5 onnx csv txt json png svg gz"
      for ending in endings:gmatch("%S+") do
        for _, value in ipairs(values()) do
          save_fails("w." .. ending, value, nil, "w." .. ending)
          save_fails("w.npy." .. ending:upper(), value, { dry_run = true }, ending:upper())
        end
      end
      save_fails("w.npz", gk.ones({ 2 }), nil, "save {name = tensor} for npz")
      save_fails("w.png", gk.ones({ 2 }), nil, "use gk.png.save")
      save_fails("w.csv", model(1), nil, "use gk.csv.save")
      save_fails("w.NPY", model(1), nil, "w.NPY")
      save_fails("w.SafeTensors", gk.ones({ 2 }), nil, "w.SafeTensors")
      assert.same({}, scratch.list(path()))
    end)

    it("may be a .ckpt if they hold named tensors", function()
      save_fails("w.ckpt", gk.ones({ 2 }), nil, "w.ckpt")
      gk.save(path("w.ckpt"), { w = gk.tensor(3) })
      assert.equal(3, gk.load(path("w.ckpt")).w:item())
    end)

    it("load, and are replaced only by the format that they have", function()
      for i, value in ipairs(values()) do
        gk.save(path("w"), value)
        assert(os.rename(path("w"), path("w.pt")))
        gk.save(path("w.pt"), (gk.load(path("w.pt"))))
        save_fails("w.pt", values()[3 - i], nil, "the ending of another format, .pt")
        for _, theirs in ipairs({ "PK\3\4 and so on", "\x93", "a long {{ text" }) do
          write(path("w.pt"), theirs)
          save_fails("w.pt", value, nil, "the ending of another format, .pt")
        end
      end
    end)

    it("are refused by bench.lua before it times anything", function()
      for _, name in ipairs({ "t.csv", "t.NPY", "t.safetensors" }) do
        local result = scratch.run_gk({ "scripts/bench.lua", "--match=none", "--json", path(name) })
        assert.same({ "", {} }, { result.out, scratch.list(path()) })
        assert.matches("no other format's ending", result.err, 1, true)
      end
    end)

    it("do not include those with neutral names", function()
      assert(lfs.mkdir(path("a.pt")))
      for _, name in ipairs({
        "pt",
        "w.",
        "w.dat",
        "w.1200",
        "w.pt.old",
        "w.p",
        "w.pt pth",
        "a.pt/w",
      }) do
        for _, value in ipairs(values()) do
          gk.save(path(name), value)
          assert.equal(gk.type(value), gk.type((gk.load(path(name)))))
        end
      end
    end)
  end)

  it("are not touched by a dry run, which fails where the save would", function()
    write(path("old"), "old")
    for _, value in ipairs({ "gk.zeros({ 10000 })", "{ w = gk.zeros({ 10000 }) }" }) do
      local function dry_run(name, before)
        local code = ("gk.save(%q, %s, { dry_run = true })"):format(path(name), value)
        return scratch.run_gk({ "--device=cpu", "-e", code }, before).err
      end
      assert.same({ "", "" }, { dry_run("old"), dry_run("new") })
      assert.matches("cannot write it: File too large", dry_run("old", scratch.room_for(8)))
      assert.matches("No such file", dry_run("absent/new"))
      assert.matches("File name too long", dry_run(("n"):rep(300)))
      assert.matches("it is a folder", dry_run(nil))
    end
    assert.same({ { "old" }, "old" }, { scratch.list(path()), read(path("old")) })
  end)
end)
