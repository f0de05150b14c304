local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local refuses = scratch.refusal_by("learn_hash")

local function learn(device, path, ...)
  local script = "scripts/learn_hash.lua"
  return scratch.run_gk({ "--device", device, script, "--out", path("codes.npy"), ... })
end

local function scores(result)
  assert.equal(0, result.status, result.err)
  local learned, random = result.out:match("learned +(%S+)\n +random projection +(%S+)")
  return tonumber(learned), tonumber(random)
end

support.on_each_device("scripts/learn_hash.lua", function(device)
  local path = scratch.folder_per_test()

  it("makes clusters, says so, and beats random projection on them", function()
    local result = learn(device, path, "--steps=150", "--bits", "24")
    local learned, random = scores(result)
    assert.matches("made-up data", result.out, 1, true)
    assert.is_true(learned > 0.9 and random < 0.7, result.out)
    local codes = gk.load(path("codes.npy"))
    assert.same({ "i64", { 4000 } }, { codes:dtype(), codes:shape() })
    assert.is_true(codes:min():item() >= 0 and codes:max():item() < 1 << 24)
  end)
end)

describe("scripts/learn_hash.lua on files", function()
  local path = scratch.folder_per_test()

  before_each(function()
    gk.set_device("cpu")
    gk.seed(6)
  end)

  local function on(features, labels, ...)
    gk.save(path("x.npy"), features)
    gk.save(path("y.npy"), labels)
    return learn("cpu", path, path("x.npy"), path("y.npy"), "--steps=0", ...)
  end

  it("scores 1 where the features are the labels, and chance where they say nothing", function()
    local labels = gk.arange(2000) % 4
    local one_hot = labels:reshape({ -1, 1, 1 }):eq(gk.arange(4)):to("u8")
    assert.same({ 1, 1 }, { scores(on(one_hot, labels, "--bits=64")) })
    local codes = gk.load(path("codes.npy"))
    assert.same(codes:index_select(1, labels):totable(), codes:totable())
    local learned, random = scores(on(gk.ones({ 2000, 3 }), labels))
    assert.near(0.25, learned, 0.02)
    assert.near(0.25, random, 0.02)
  end)

  it("gives the same codes from npz and CSV as from npy", function()
    local labels = gk.arange(40) % 4
    local x = (gk.randn({ 40, 2 }) + labels:reshape({ -1, 1 })):to("f64")
    scores(on(x, labels))
    local want = gk.load(path("codes.npy")):totable()
    local function same_from(...)
      os.remove(path("codes.npy"))
      scores(learn("cpu", path, "--steps=0", ...))
      assert.same(want, gk.load(path("codes.npy")):totable())
    end
    local function save_table(name, columns, options)
      gk.csv.save(path(name), gk.cat(columns, 2), options)
      return path(name)
    end
    local column = labels:reshape({ -1, 1 }):to("f64")
    local kind = { name = "kind", labels = { "ant", "bee", "cat", "dog" } }

    gk.save(path("two.npz"), { arr_0 = x, arr_1 = labels }, { compress = true })
    same_from(path("two.npz"))
    gk.save(path("three.npz"), { a = x, b = labels, c = labels })
    refuses(learn("cpu", path, path("three.npz")), "has the arrays a, b, c; name two")
    same_from(path("three.npz"), "--features=a", "--labels=c")
    refuses(learn("cpu", path, path("x.npy")), "x.npy is one array")

    same_from(save_table("last.csv", { x, column }))
    same_from(save_table("de.csv", { column, x }, { columns = { kind, "a", "b" }, decimal = "," }))
    same_from(save_table("named.csv", { column, x }, { columns = { "Class", "a", "b" } }))
    same_from(save_table("x.csv", { x }), save_table("y.csv", { column }, { columns = { kind } }))
    local wide = save_table("w.csv", { column, column, x }, { columns = { "n", kind, "a", "b" } })
    same_from(wide, "--labels=n", "--features=a,4", "--header=true", "--decimal", ".")
    refuses(learn("cpu", path, wide, "--labels=n"), 'column 2 "kind" holds text')
    local coloured = save_table("c.csv", { x, column }, { columns = { "a", "b", "\27[31mc" } })
    local printed = learn("cpu", path, "--steps=0", coloured).out
    assert.matches('the labels are column 3 "\\27[31mc"', printed, 1, true)
    refuses(
      learn("cpu", path, path("x.csv")),
      "but a label is a whole number or a text; name the labels"
    )
  end)

  it("learns whatever the columns' units, offsets and outliers", function()
    local rows = 600
    local labels = gk.arange(rows) % 4
    local x = labels:reshape({ -1, 1 }):eq(gk.arange(4)):to("f32") + 0.1 * gk.randn({ rows, 4 })
    local noise = gk.randn({ rows, 1 })
    local function mapped(dtype, fn)
      local values = x:totable()
      for _, row in ipairs(values) do
        for column, value in ipairs(row) do
          row[column] = fn(value)
        end
      end
      return gk.tensor(values, { dtype = dtype })
    end
    for name, features in pairs({
      large = gk.cat({ x, 50000 + 20000 * noise }, 2),
      tiny = gk.cat({ x * 1e-30, noise * 1e30 }, 2),
      constant = gk.cat({ x, noise * 0 + 0.1, 5 + 1e-6 * noise, noise:gt(2.7):to("f32") }, 2),
      outliers = gk.where(gk.rand(x:shape()):lt(0.003), 3e38, x),
      offset = mapped("f64", function(value)
        return 1e12 + value
      end),
      times = mapped("i64", function(value)
        return 1798000000000000000 + math.floor(value * 50)
      end),
    }) do
      local learned = scores(on(features, labels, "--steps=60"))
      assert.is_true(learned > 0.96, name .. ": " .. learned)
    end
  end)

  it("says what is wrong with them", function()
    local x, y = gk.rand({ 10, 3 }), gk.arange(10) % 2
    refuses(on(x, gk.arange(9)), path("x.npy has 10 rows, but ") .. path("y.npy has 9"))
    refuses(on(x, x), "but labels in several columns must be 0 or 1")
    refuses(on(x / 0, y), "x.npy: row 1, column 1 (counting from 1) is inf")
    refuses(on(gk.rand({ 2, 3 }), gk.arange(2)), "needs 5 rows and a column, but is [2, 3]")
    refuses(on(gk.tensor(1), y), "at least one axis")
    refuses(on(x, gk.arange(10)), "nothing to retrieve")
    local same = path("./y.npy")
    refuses(on(x, y, "--out", same), ("--out %s would overwrite the input"):format(same))
    refuses(on(x, y, "--out", path("absent/codes.npy")), "cannot write")
    refuses(learn("cpu", path, path("absent.npy"), path("y.npy")), "absent.npy")
    assert.same({ "x.npy", "y.npy" }, scratch.list(path()))
  end)

  it("says what is wrong with a flag", function()
    assert.matches("^usage: ", learn("cpu", path, "-h").out)
    refuses(learn("cpu", path, "x.npy", "y.npy", "z.npy"), "it takes two files")
    refuses(learn("cpu", path, "--bits=65"), '--bits must be a whole number from 1 to 64, got "65"')
    refuses(learn("cpu", path, "--steps"), "--steps needs a value")
    refuses(learn("cpu", path, "--out=codes"), "--out must be a path that ends in .npy")
    refuses(learn("cpu", path, "--%s"), "--%s is not a flag")
    refuses(learn("cpu", path, "--device=cpu"), "--device is a flag of gk")
  end)
end)
