-- The index that learn_hash.lua saves, and search_hash.lua on it.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local refuses = scratch.refusal_by("%a+_hash")

local FIXTURE = "tests/fixtures/hash_index_v1.safetensors"
local KINDS = { "ant", "bee", "cat" }

local function run(script, device, ...)
  return scratch.run_gk({ "--device", device, ("scripts/%s_hash.lua"):format(script), ... })
end

local function output(result)
  assert.same({ 0, "" }, { result.status, result.err })
  return result.out
end

local function score(out, name)
  return tonumber(out:match("\n  " .. name .. " +(%S+)"))
end

-- Row i, from 1, lies near the centre of kind i % 3. Its second feature has a large offset.
local function features_of(i)
  return i % 3 + (i * 7 % 11) / 32, 1e12 + (i % 3 == 1 and 8 or 0) + i * 5 % 13 / 8
end

-- A table's text: the header, if any, and a line from fn(i, a, b, kind) for each row.
local function table_of(header, rows, fn)
  local lines = { header }
  for i = 1, rows do
    local a, b = features_of(i)
    lines[#lines + 1] = fn(i, ("%.5f"):format(a), ("%.4f"):format(b), KINDS[i % 3 + 1])
  end
  return table.concat(lines, "\n") .. "\n"
end

local function plain_row(_, ...)
  return table.concat({ ... }, ",")
end

local PLAIN = table_of("a,b,kind", 30, plain_row)

-- Gives functions that work in a folder of each test's own.
local function in_folder(device)
  local path = scratch.folder_per_test()
  local function write(name, text)
    return scratch.write(path(name), text)
  end
  local function learn(...)
    return run("learn", device, "--steps=0", "--bits=64", "--out", path("codes.npy"), ...)
  end
  local function search(...)
    return run("search", device, path("codes.index.safetensors"), ...)
  end
  -- The columns of --out by name, with labels as texts; and what was printed.
  local function found(...)
    local out = output(search("--out", path("found.csv"), ...))
    local texts = {}
    for name in scratch.read(path("found.csv")):match("[^\n]*"):gmatch("[%a_]*label") do
      texts[#texts + 1] = name
    end
    local x, columns = gk.csv.load(path("found.csv"), { labels = texts, rows = 1 << 20 })
    local named = {}
    for i, column in ipairs(columns) do
      named[column.name] = x:transpose(1, 2)[i]:totable()
      for row, value in ipairs(column.labels and named[column.name] or {}) do
        named[column.name][row] = column.labels[value + 1] or ""
      end
    end
    return named, out
  end
  return path, write, learn, search, found
end

support.on_each_device("scripts/search_hash.lua", function(device)
  local path, write, learn, _, found = in_folder(device)

  it(
    "searches the held-out rows among the others, on either device, with the training's score",
    function()
      local trained = output(learn(write("t.csv", PLAIN), "--bits=3"))
      local got, out = found("--count=99")
      assert.is_true(score(trained, "learned") < 1)
      assert.equal(score(trained, "learned"), score(out, "mean average precision"))
      assert.equal(6 * 24, #got.row)
      local codes, is_query, hits = gk.load(path("codes.npy")):totable(), {}, 0
      for _, row in ipairs(got.query_row) do
        is_query[row] = true
      end
      for i, row in ipairs(got.row) do
        local differs = codes[row] ~ codes[got.query_row[i]]
        assert.equal((differs & 1) + (differs >> 1 & 1) + (differs >> 2), got.distance[i])
        assert.same({ row + 1, KINDS[row % 3 + 1] }, { got.line[i], got.label[i], is_query[row] })
        assert.is_true(
          got.rank[i] == 1 or got.distance[i - 1] * 99 + got.row[i - 1] < got.distance[i] * 99 + row
        )
        hits = hits + (got.rank[i] == 1 and got.label[i] == got.query_label[i] and 1 or 0)
      end
      assert.near(hits / 6, score(out, "precision at 1"), 1e-4)
      assert.equal(
        out,
        output(
          run(
            "search",
            "cpu",
            path("codes.index.safetensors"),
            "--count=99",
            "--out",
            path("found.csv")
          )
        )
      )
    end
  )

  it("learns sets of labels, and counts a shared one as relevant", function()
    -- 70 labels take two words. The kind's label is one of the last three.
    local x, y = {}, {}
    for i = 1, 67 do
      x[i], y[i] =
        { features_of(i) }, support.array(70, function(label)
          return (label == i or label == 68 + i % 3) and 1 or 0
        end)
    end
    gk.save(
      path("t.npz"),
      { x = gk.tensor(x, { dtype = "f64" }), y = gk.tensor(y, { dtype = "u8" }) }
    )
    local trained = output(learn(path("t.npz"), "--steps=30", "--bits=8"))
    assert.matches("sets of 70 labels, and 0 rows have none", trained)
    assert.equal(1, score(trained, "learned"))
    local got, out = found(path("t.npz"), "--count=67")
    assert.equal("0|68", got.query_label[1])
    for i, row in ipairs(got.row) do
      assert.equal(("%d|%d"):format(row - 1, 67 + row % 3), got.label[i])
    end
    local on_cpu = output(run("search", "cpu", path("codes.index.safetensors"), path("t.npz")))
    assert.equal(1, score(on_cpu, "precision at 5"))
    assert.near((22 * 22 * 2 + 23 * 23) / 67 ^ 2, score(out, "precision at 67"), 1e-4)
  end)

  -- Never write the fixture anew: a new version gets a file of its own.
  it("opens an index of version 1, which a CPU made", function()
    local queries = write("q.csv", "b,a\n1000000000008.5,1.1\n1000000000000.5,2.2\n")
    assert.equal("2 rows of " .. queries .. [[, among 30 rows of insects.csv, by 4-bit codes
rows count from 1, below any header; lines are those of the file

query row 1 (line 2)
  distance  0  row 1 (line 2)  bee
  distance  0  row 4 (line 5)  bee

query row 2 (line 3)
  distance  0  row 2 (line 3)  cat
  distance  0  row 5 (line 6)  cat

]], output(run("search", device, FIXTURE, queries, "--count=2")))
  end)
end)

describe("scripts/search_hash.lua on files", function()
  local path, write, learn, search, found = in_folder("cpu")

  before_each(function()
    gk.set_device("cpu")
  end)

  local function features(rows)
    return gk.tensor(
      support.array(rows, function(i)
        return { features_of(i) }
      end),
      { dtype = "f64" }
    )
  end

  -- An npy file of strings of three letters.
  local function strings(name, texts)
    local header = ("{'descr': '<U3', 'fortran_order': False, 'shape': (%d,), }\n"):format(#texts)
    return write(
      name,
      "\x93NUMPY\1\0" .. ("<s2"):pack(header) .. table.concat(texts):gsub(".", "%0\0\0\0")
    )
  end

  it("gives a row the code that it had in training, however the queries are saved", function()
    assert.matches(
      "30 to train on, 0 held-out",
      output(learn(write("t.csv", PLAIN), "--held-out=0")),
      1,
      true
    )
    refuses(search(), "no row was held out")
    local want = found(path("t.csv"), "--count=30")
    local codes = gk.load(path("codes.npy"))
    assert.same(gk.hamming_topk(codes, codes, 30):reshape({ -1 }):totable(), want.distance)
    assert.is_true(want.distance[10] > 0)
    gk.save(path("x.npy"), features(30))
    gk.save(path("x.npz"), { anything = features(30) })
    local german = table_of("Funde\n\nkind;Datum;b;a", 30, function(_, a, b, kind)
      return (table.concat({ kind, "2024-05-01", b, a }, ";"):gsub("%.", ","))
    end)
    local from_r = table_of('"","b","a"', 30, function(i, a, b)
      return ('"%d",%s,%s'):format(i, b, a)
    end)
    local kinds = support.array(30, function(i)
      return KINDS[i % 3 + 1]
    end)
    for _, case in ipairs({
      { write("de.csv", "\u{FEFF}" .. german:gsub("\n", "\r\n")), line = 4, label = "bee" },
      { write("r.csv", from_r), line = 2 },
      { write("bare.csv", table_of(nil, 30, plain_row)), line = 1, label = "bee" },
      {
        write("named.csv", table_of("p,q,r", 30, plain_row)),
        "--features=p:q",
        "--labels=-1",
        line = 2,
        label = "bee",
      },
      { path("x.npy"), strings("y.npy", kinds), label = "bee" },
      { path("x.npz") },
    }) do
      local got, out = found("--count=30", table.unpack(case))
      assert.same({ want.row, want.distance }, { got.row, got.distance }, case[1])
      assert.same(
        { case.line, case.label },
        { (got.query_line or {})[1], (got.query_label or {})[1] }
      )
      assert.equal(case.label ~= nil, score(out, "mean average precision") ~= nil)
    end
    gk.save(path("one.npy"), features(2)[2])
    assert.same({ 2 }, found(path("one.npy"), "--count=1").row)
    refuses(search(path("named.csv")), 'lacks 2 of the index\'s columns: "a", "b"')
    gk.save(path("wide.npy"), gk.ones({ 4, 3 }))
    refuses(search(path("wide.npy")), "has 3 features a row, but the index has 2")
    refuses(search(write("none.csv", "a,b\n")), "has no queries")
    refuses(
      search(write("gap.csv", "b,a\n1,2\n\n3,\n5,6\n")),
      'row 2 (line 4), column 2 "a" is missing'
    )
  end)

  it("knows a label however it is written", function()
    local ids = (gk.arange(30) + 1) % 3
    gk.save(path("x.npy"), features(30))
    gk.save(path("ids.npy"), ids)
    gk.save(path("floats.npy"), ids:to("f32"))
    gk.save(path("hot.npy"), gk.one_hot(ids, 3, { dtype = "f32" }))
    gk.csv.save(path("hot.csv"), gk.one_hot(ids, 3), { columns = { "p", "q", "r" } })
    local floats = write(
      "floats.csv",
      table_of("a,b,y", 30, function(i, a, b)
        return (i % 2 == 0 and "%s,%s,%.1f" or "%s,%s,%.18e"):format(a, b, i % 3)
      end)
    )
    output(learn(path("x.npy"), path("hot.npy")))
    local want = score(output(search(path("x.npy"), path("ids.npy"))), "mean average precision")
    assert.is_true(want > 0.9)
    for _, files in ipairs({
      { path("x.npy"), path("floats.npy") },
      { path("x.npy"), path("hot.csv") },
      { floats },
    }) do
      assert.equal(want, score(output(search(table.unpack(files))), "mean average precision"))
    end
    local out = output(search(write("t.csv", PLAIN)))
    assert.matches('lacks 3 labels: "bee", "cat", "ant"\nno query shares a label', out)
    local slip = learn(write("t.csv", (PLAIN:gsub("bee", "Bee.", 1))))
    assert.same(
      { 0, 'learn_hash: warning: "Bee." and "bee" count as two labels\n' },
      { slip.status, slip.err }
    )
  end)

  it("takes one-hot and multi-hot columns, and several labels in a cell", function()
    local function dummies(header, extra)
      return write(
        "t.csv",
        table_of(header, 30, function(i, a, b)
          local hot = { "False", "False", "False" }
          hot[i % 3 + 1] = "True"
          return plain_row(i, a, b, table.concat(hot, ",") .. (extra and "," .. i % 2 or ""))
        end)
      )
    end
    assert.matches("30 rows of 2 features", output(learn(dummies("a,b,ant,bee,cat"))))
    local got = found(write("q.csv", "cat,b,a\nTrue,1000000000000.5,2.2\nFalse,1,1\n"), "--count=1")
    assert.same({ { "cat", "" }, "cat" }, { got.query_label, got.label[1] })

    assert.matches(
      "if all are labels, give --labels 3:6",
      output(learn(dummies("a,b,ant,bee,cat,odd", true))),
      1,
      true
    )
    local want = score(output(learn(path("t.csv"), "--labels=ant:odd")), "learned")
    for separator, form in pairs({ ["|"] = "%s | %s", [","] = [["['%s', '%s']"]] }) do
      write(
        "t.csv",
        table_of("id,a,b,tags", 30, function(i, a, b, kind)
          return plain_row(i, i .. ".png", a, b, i % 2 == 1 and form:format("odd", kind) or kind)
        end)
      )
      local out = output(learn(path("t.csv"), "--ignore=id", "--label-separator", separator))
      assert.equal(want, score(out, "learned"))
      assert.equal("bee" .. separator .. "odd", found(path("t.csv"), "--count=1").label[1])
    end
    gk.save(
      path("t.npz"),
      { x = gk.ones({ 257, 2 }), y = gk.eye(257) + gk.eye(257):cumsum(1):eq(0) }
    )
    refuses(learn(path("t.npz")), "there may be 256 different ones, not 257")
  end)

  it("names the row and column of a value that is missing", function()
    local function with(text)
      return write("t.csv", "Title\n\n" .. PLAIN:gsub("\n[^\n]*", function(line)
        return line:find("^\n2%.09375") and "\n" .. text
      end, 2))
    end
    refuses(learn(with("NA,1,cat")), 'row 2 (line 5), column 1 "a" is missing or NaN')
    refuses(learn(with("1,-inf,cat")), 'row 2 (line 5), column 2 "b" is -inf')
    refuses(learn(with("1,1,")), 'row 2 (line 5), column 3 "kind" has no label')
    refuses(learn(with("1,1,NA")), 'column 3 "kind" is "NA", which counts as no label')
    output(learn(path("t.csv"), "--missing="))
    refuses(
      learn(with("1,#DIV/0!,cat")),
      'line 5, column 2 (b): "#DIV/0!" is not a number; name the column in --labels or --ignore'
    )
    gk.save(path("t.npz"), { x = features(5), y = gk.tensor({ 0, 1, 0 / 0, 1, 0 }) })
    refuses(learn(path("t.npz")), 'array "y": row 3, column 1 (counting from 1) is NaN')
  end)

  it("prints labels as text, and keeps them in the CSV", function()
    local label = "=%s\27[2J\u{9B}\u{202E}\n猫"
    output(learn(write("t.csv", (PLAIN:gsub("bee", { bee = '"' .. label .. '"' })))))
    assert.matches("query row 1 (line 2)  =%s?[2J???猫\n", output(search(path("t.csv"))), 1, true)
    local got = found(path("t.csv"), "--count=1")
    assert.same({ label, 4 }, { got.label[1], got.query_line[2] })
    assert.matches([["'=%s]], scratch.read(path("found.csv")), 1, true)
  end)

  it("refuses a later, damaged or foreign index, and training leaves it alone", function()
    local index, bytes = path("codes.index.safetensors"), scratch.read(FIXTURE)
    refuses(search(), "cannot read " .. index)
    for text, contents in pairs({
      ["an index of version 2, which needs a later gk"] = bytes:gsub(
        '"version":"1"',
        '"version":"2"'
      ),
      ["is not an index of learn_hash.lua, or is damaged"] = bytes:sub(1, -9),
      ["is not an index of learn_hash.lua\n"] = scratch.read(
        "tests/fixtures/sparse_v1.safetensors"
      ),
    }) do
      scratch.write(index, contents)
      refuses(search(), text)
      refuses(learn(write("t.csv", PLAIN)), "name another file with --index")
      assert.equal(contents, scratch.read(index))
    end
    math.randomseed(3)
    local header = 8 + ("<I8"):unpack(bytes)
    for _, at in ipairs({
      bytes:find("bee"),
      #bytes,
      math.random(header + 1, #bytes),
      math.random(header + 1, #bytes),
    }) do
      scratch.write(
        index,
        bytes:sub(1, at - 1) .. string.char(bytes:byte(at) ~ 1) .. bytes:sub(at + 1)
      )
      refuses(search(), "do not match its checksum")
    end
  end)

  it("finds out first that it cannot write, and overwrites no input", function()
    local result =
      learn(write("t.csv", PLAIN), "--steps=9", "--index", path("absent/i.safetensors"))
    refuses(result, "cannot write")
    assert.is_nil(result.out:find("step"))
    gk.save(path("t.safetensors"), { x = features(30), y = gk.arange(30) % 3 })
    refuses(
      learn(path("t.safetensors"), "--index", path("./t.safetensors")),
      "would overwrite the input"
    )
    refuses(
      run("search", "cpu", FIXTURE, path("t.csv"), "--out", path("./t.csv")),
      "would overwrite the input"
    )
    refuses(run("search", "cpu", FIXTURE, "--out", path("absent/f.csv")), "cannot be written")
    assert.same({ "t.csv", "t.safetensors" }, scratch.list(path()))
  end)

  it("replaces an earlier search, but not the training's table", function()
    output(learn(write("t.csv", PLAIN)))
    refuses(search("--out", path("t.csv")), "--out " .. path("t.csv") .. " holds no earlier search")
    assert.equal(PLAIN, scratch.read(path("t.csv")))
    write("found.csv", "")
    assert.same({ 6, 12 }, { #found("--count=1").row, #found("--count=2").row })
  end)

  it("warns of a feature that counts the rows", function()
    local numbered = table_of("Unnamed: 0,a,b,kind", 30, function(i, ...)
      return plain_row(i, i - 1, ...)
    end)
    local result = learn(write("t.csv", numbered))
    assert.equal(0, result.status)
    assert.matches('column 1 "Unnamed: 0" counts the rows; --ignore 1 ', result.err, 1, true)
    output(learn(path("t.csv"), "--ignore=1"))
  end)

  it("finds a column whose name is a number", function()
    write("t.csv", table_of("400,410,0", 30, plain_row))
    local out = output(learn(path("t.csv"), "--header=true", "--ignore=400", "--labels=0"))
    assert.matches('column 3 "0"\n30 rows of 1 features', out)
  end)

  it("names the flag or file at fault, and ignores no flag", function()
    gk.save(path("t.npz"), { x = features(30), y = gk.arange(30) % 3 })
    refuses(learn(path("t.npz"), "--labels=z"), '--labels has "z", which is no array of')
    refuses(learn(path("t.npz"), "--rows=9"), "--rows is for a table, but none was given")
    refuses(learn("--labels=kind"), 'none was given; leave out --labels "kind"')
    refuses(learn(write("t.csv", PLAIN), "kind"), "cannot read kind")
    refuses(learn(path("t.csv"), "--decimal=x"), '--decimal must be "." or ",", got "x"')
    refuses(learn(path("t.csv"), "--delimiter=x"), ": --delimiter must be a tab")
    refuses(learn(write("t.data", PLAIN)), "a table's name ends in .csv, .tsv or .txt")
    output(learn(write("t.txt", (PLAIN:gsub(",", "\t"))), [[--delimiter=\t]]))
  end)

  it("says how to save an array of objects", function()
    gk.save(path("x.npy"), features(5))
    local objects = scratch.read(strings("y.npy", { "ant" })):gsub("'<U3'", "'|O' ")
    refuses(learn(path("x.npy"), write("y.npy", objects)), "save texts with .astype(str)")
  end)

  it("says what is wrong with its command line", function()
    assert.matches("^usage: ", output(search("-h")))
    refuses(run("search", "cpu"), "it takes an index")
    refuses(run("search", "cpu", FIXTURE, "--labels=kind"), "--labels is for a file of queries")
    refuses(
      run("search", "cpu", FIXTURE, write("t.csv", PLAIN), "--labels=k"),
      'its columns are "a", "b", "kind"'
    )
    gk.save(path("many.npy"), gk.zeros({ (1 << 24) // 30 + 1, 2 }))
    refuses(
      run("search", "cpu", FIXTURE, path("many.npy"), "--count=30"),
      "more than 16777216 neighbours"
    )
  end)
end)
