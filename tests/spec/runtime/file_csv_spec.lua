local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local refuses = support.refuses

local function utf16(order, text)
  return (
    ("\u{FEFF}" .. text):gsub(utf8.charpattern, function(character)
      return string.pack(order .. "I2", utf8.codepoint(character))
    end)
  )
end

support.on_each_device("gk.csv", function(device)
  local path = scratch.folder_per_test()

  local function load(text, options)
    return gk.csv.load(scratch.write(path("t.csv"), text), options)
  end

  -- The table as text: the names if there are any, then the rows, with labels in place of codes.
  local function shown(text, options)
    options = options or {}
    options.dtype = options.dtype or "f64"
    local x, columns = load(text, options)
    local lines = support.array(#x, function(row)
      return table.concat(
        support.array(#columns, function(i)
          local value, labels = x[row][i]:item(), columns[i].labels
          local form = math.type(value) == "float" and "%.15g" or "%d"
          return value ~= value and "nan" or labels and labels[value + 1] or form:format(value)
        end),
        " "
      )
    end)
    local names = support.array(#columns, function(i)
      return columns[i].name
    end)
    return (names[1] and table.concat(names, " ") .. ": " or "") .. table.concat(lines, " / ")
  end

  it("gives a matrix, and a description of each column", function()
    local x, columns = load("size,kind\n1.5,pear\n2,apple\n3,pear\n")
    assert.same({ "f32", device }, { x:dtype(), (x:device():match("%a+")) })
    assert.same({ { 1.5, 1 }, { 2, 0 }, { 3, 1 } }, x:totable())
    local kind = { name = "kind", position = 2, labels = { "apple", "pear" } }
    assert.same({ { name = "size", position = 1 }, kind }, columns)
    assert.same({ 0, 2 }, load("a,b\n", { header = true }):shape())
  end)

  it("gives each row's line on request", function()
    local text = 'Fruit\r\n\r\nsize,kind\r\n1,pear\r\n\r\n2,"red\napple"\r\n3,pear\r\n'
    assert.same({ 4, 6, 8 }, select(3, load(text, { lines = true })))
    assert.same({}, select(3, load(text, { lines = true, rows = 0 })))
    assert.equal(2, select("#", load(text)))
  end)

  it("reads one table alike, however it was saved", function()
    local clean = "x,price,kind\n0.25,1200.5,größe\n-3,,b\n7,2000,b\n"
    local german = "x;price;kind\r\n0,25;1.200,50 €;größe\r\n-3;;b\r\n7;2.000;b\r\n"
    for name, text in pairs({
      clean = clean,
      ["no last newline"] = clean:sub(1, -2),
      ["CR"] = clean:gsub("\n", "\r"),
      ["CR CR LF"] = clean:gsub("\n", "\r\r\n"),
      ["tabs"] = clean:gsub(",", "\t"),
      ["bars"] = clean:gsub(",", " | "),
      ["spaces after commas"] = clean:gsub(",", ", "),
      ["all quoted"] = clean:gsub("([^,\n]*)([,\n])", '"%1"%2'),
      ["empty columns around"] = clean:gsub("([^\n]*)\n", ",%1,,\n"),
      ["empty rows"] = "\n" .. clean:gsub("\n", "\n,,\n\n"),
      ["a title"] = "Prices\nMay, 2024\n\n" .. clean,
      ["a title with commas"] = "Prices, sizes, kinds, and more\n" .. clean,
      ["a padded title and notes"] = "Prices;;\nYear;2024;\n;;\n" .. german .. ";;\nSource: us;;\n",
      ["comments"] = "# by a script, v2\n" .. clean .. "# end\n",
      ["UTF-8 with a mark"] = "\u{FEFF}" .. german,
      ["sep="] = "\u{FEFF}sep=;\r\n" .. german,
      ["UTF-16LE"] = utf16("<", (german:gsub(";", "\t"))),
      ["UTF-16BE"] = utf16(">", clean),
      ["Excel's formats"] = 'x,price,kind\n25%,"$1,200.50 ",größe\n(3),#N/A,b\n7.0E+00,"2,000",b\n',
      ["French"] = "x;price;kind\n25\u{A0}%;1\u{202F}200,5;größe\n\u{2212}3;;b\n7;2 000;b\n",
      ["Swiss"] = "x;price;kind\n.25;1'200.50;größe\n-3;;b\n+7;2’000;b\n",
      ["Google Sheets in German"] = 'x,price,kind\n"0,25","1.200,5",größe\n-3,,b\n7,2.000,b',
      ["pandas"] = ",x,price,kind\n0,0.25,1200.5,größe\n1,-3.0,,b\n2,7.0,2000.0,b\n",
      ["write.csv2"] = '"";"x";"price";"kind"\n"1";0,25;1200,5;"größe"\n'
        .. '"2";-3;NA;"b"\n"3";7;2000;"b"\n',
      ["write.table with spaces"] = '"x" "price" "kind"\n"1" 0.25 1200.5 "größe"\n'
        .. '"2" -3 NA "b"\n"3" 7 2e+03 "b"\n',
      ["an empty row in quotes"] = '""\n' .. clean,
      ["write.table"] = '"x"\t"price"\t"kind"\n"p"\t0.25\t1200.5\tgröße\n'
        .. '"q"\t-3\tNA\tb\n"r"\t7\t2e+03\tb\n',
    }) do
      local _, got = pcall(shown, text)
      assert.equal("x price kind: 0.25 1200.5 größe / -3 nan b / 7 2000 b", got, name)
    end
  end)

  it("reads the other forms of tables and cells", function()
    for text, want in pairs({
      ["1,2,3\n4,5,6\n"] = "1 2 3 / 4 5 6",
      ["1,5;2,5\n3,5;4\n"] = "1.5 2.5 / 3.5 4",
      ["a;1,5\nb;2,5\n"] = "a 1.5 / b 2.5",
      ["1.5,a;b\n2.5,c;d\n"] = "1.5 a;b / 2.5 c;d",
      ["Title;;\n1;7;3\n"] = "1 7 3",
      ["1,,\n4,9,6\n"] = "1 nan nan / 4 9 6",
      ["# a b\n1.0e+00 2.5e+00\n3.0e+00  4.0e+00\n"] = "1 2.5 / 3 4",
      ["# a,b\n1,2\n"] = "a b: 1 2",
      [",0,1\n0,5,6\n1,7,8\n"] = "0 1: 5 6 / 7 8",
      [",size\n0,5\n1,7\n"] = "size: 5 / 7",
      [",size\n0.5,5\n"] = " size: 0.5 5",
      ['size\n1.25\n""\n\n2.500\n'] = "size: 1.25 / nan / 2.5",
      ['""\n1.5\n'] = "nan / 1.5",
      ["a,b\n1.234,1\n2.500,2\n"] = "a b: 1.234 1 / 2.5 2",
      ["1,5\n2,-7\n"] = "1 5 / 2 -7",
      ["0\n0.5\n1\n"] = "0 / 0.5 / 1",
      [",x\ncount,3.0\n25%,1.5\n"] = "x: 3 / 1.5",
      ["cat,1,2\ndog,3,4\ncat,5,6\n"] = "cat 1 2 / dog 3 4 / cat 5 6",
      ["y\n1\n-1\n1\n1\n-1\n1\n"] = "y: 1 / -1 / 1 / 1 / -1 / 1",
      ["a,b\nx,1\n\nSource: us,\n"] = "a b: x 1",
      ['n,text\n1,"a ""b"",\nc"\n'] = 'n text: 1 a "b",\nc',
      ["a,b,c\nTRUE,-Inf,NA\nfalse,NaN,EU\n"] = "a b c: 1 -inf NA / 0 nan EU",
      ["a;b\n12,34,567;0.123\n"] = "a b: 1234567 0.123",
      ["a,b\n1,240Z\n2,Fiat\n3,class 1\n"] = "a b: 1 240Z / 2 Fiat / 3 class 1",
      ["cat\ndog\ncat\n"] = "cat / dog / cat",
    }) do
      assert.equal(want, select(2, pcall(shown, text)))
    end
  end)

  it("says why a file is in doubt, and reads it with the option that it names", function()
    -- stylua: ignore
    for _, case in ipairs({
      { "a;b\n1;1.234\n", 'line 2, column 2 (b): "1.234" could have decimals or thousands',
        { decimal = "," }, "a b: 1 1234" },
      { 'a,b\n1,"1,234"\n', "give decimal", { decimal = "." }, "a b: 1 1234" },
      { "a\n1.234\n987\n", "give decimal", { decimal = "," }, "a: 1234 / 987" },
      { "a;b;c\n1.5;2,5;1.500\n", "give decimal", { decimal = ".", columns = { 3 } }, "c: 1.5" },
      { "a\n1,5\n2,25\n", '"1,5", could be one number or two', { decimal = "," }, "a: 1.5 / 2.25" },
      { "1,5\n2,25\n", "one number or two", { decimal = "," }, "1.5 / 2.25" },
      { "1,5\n2,25\n", "one number or two", { delimiter = "," }, "1 5 / 2 25" },
      { "a\n1.234\n2.500\n", "give decimal", { decimal = "," }, "a: 1234 / 2500" },
      { '"","3","7"\n"1",1,0\n"2",0,2\n', "give header", { header = true }, "3 7: 1 0 / 0 2" },
      { ",2019\nx,5\n", "give header", { header = true }, "2019: 5" },
      { "by,0.1,0.01\nsgd,5,6\n", "give header", { header = true }, "by 0.1 0.01: sgd 5 6" },
      { "0\n0.5\n2.0\n", "give header", { header = true }, "0: 0.5 / 2" },
      { "2024,,\n,,\n1,7,2\n", "line 1 could be a title", { skip = 2 }, "1 7 2" },
      { "a,b\nx,1\nTotal (kg),1\nMax,1\n", 'line 3, "Total (kg)"', { rows = 1 }, "a b: x 1" },
      { "a;b\nx;1,5\ny;2\nz;3\nRazem;6,5\n", "could be a total", { rows = 3 },
        "a b: x 1.5 / y 2 / z 3" },
      { "a,b\n1,0.333\n2,0.333\n4,0.3333\n7,1.0\n", "a total", { rows = 1 }, "a b: 1 0.333" },
      { "a,b\ncat,1\n\ndog,\n", "could be a note", { rows = 2 }, "a b: cat 1 / dog nan" },
      { "a,b\n1,2\n\n2024,\n", "could be a note", { rows = 1 }, "a b: 1 2" },
      { "a,b\n５,1\n", '"５" is not a number', { labels = { 1 } }, "a b: ５ 1" },
      { "a,b\ncat,1\nSource: us,\n", "could be a note", { rows = 1 }, "a b: cat 1" },
      { "10 200\n20 300\n", "one number or two", { delimiter = " " }, "10 200 / 20 300" },
      { "a;b,c\nd;e,f\n", 'give delimiter = "," or ";"',
        { delimiter = ";", header = true }, "a b,c: d e,f" },
      { "n\n1\r\ngr\xF6\xDFe\n", "line 3 is not UTF-8",
        { encoding = "windows-1252", labels = { 1 } }, "n: 1 / größe" },
      { utf16("<", "a\n1\n"):sub(3), "zero bytes", { encoding = "UTF-16LE" }, "a: 1" },
      { "0,1,2\n5,6,9\n", "could be values, or a header", { header = true }, "0 1 2: 5 6 9" },
      { "land,2019,2020\nx,5,6\n", "give header", { header = true }, "land 2019 2020: x 5 6" },
      { "land,2019\nx,5\n", "give header", { header = true }, "land 2019: x 5" },
      { "400,410,420\n1,5,2\n", "give header", { header = false }, "400 410 420 / 1 5 2" },
      { "kind\ncat\ndog\n", "it has no numbers", { header = true }, "kind: cat / dog" },
      { "a,b\n1,#DIV/0!\n2,3\n", '"#DIV/0!" is not a number', { missing = { "#DIV/0!" } },
        "a b: 1 nan / 2 3" },
      { "a\nx\n2\n", 'line 2, column 1 (a): "x" is not', { labels = { "a" } }, "a: x / 2" },
      { "a,b\n2024-01-02,1\n", '"2024-01-02" is not a number', { columns = { "b" } }, "b: 1" },
      { "a,b\nCHF 5,1\n", '"CHF 5" is not a number', { columns = { -1 } }, "b: 1" },
      { "a,b\nkg,cm\n1,2\n", "give skip", { skip = 2, delimiter = "," }, "1 2" },
      { "Pets,,\ncat,1,5\n", "line 1 could be a title", { skip = 1 }, "cat 1 5" },
      { 'A "B" C\na,b\n1,2\n', "line 1 has a quote", { skip = 1 }, "a b: 1 2" },
      { "a,b\nx,1\nTOTAL,1\n", "give rows = 1 to leave it out", { rows = 1 }, "a b: x 1" },
      { "a,b,c\nx,1,2\ny,,\n", "or rows = 2", { rows = 2 }, "a b c: x 1 2 / y nan nan" },
      { "a\n9007199254740993\n", 'give dtype = "i64"', { dtype = "i64" }, "a: 9007199254740993" },
      { "a\n9223372036854775808\n", "past 64 bits", { labels = { 1 } }, "a: 9223372036854775808" },
    }) do
      refuses(case[2], shown, case[1])
      assert.equal(case[4], shown(case[1], case[3]))
    end
  end)

  it("refuses what no option can mend, and wrong options", function()
    for text, case in pairs({
      ["line 5 has 1 cell, but line 1 has 2"] = { 'a,b\r\n1,"x\r\ny"\r\n\r\n3\r\n4,z\r\n' },
      ["line 2 has 3 cells, but line 1 has 2"] = { "a,b\nx,1,5\ny,2,5\n" },
      ["line 2 has a quote that is never closed"] = { 'a,b\n1,"x\n2,y\n' },
      ['"1,5" needs a decimal comma, but "2.5" in line 3'] = { "a;b\n1,5;1\n2.5;1\n" },
      ['"1,23.5" is not a number'] = { "a;b\n1;1\n1,23.5;1\n" },
      ['"?[m??m%s" is not a number'] = { "a\n1\n\27[m\u{9B}m%s\n" },
      ["save the sheet as CSV"] = { "PK\3\4 and so on" },
      ["it has only empty rows"] = { ";;\n\n" },
      ['f32 would round; give dtype = "f64"'] = { "a\n16777217\n" },
      ["too large for f32"] = { "a\n1e39\n" },
      ["too large for f64"] = { "a\n1e99999999999\n" },
      ["too large for i32"] = { "a\n2147483648\n", { dtype = "i32" } },
      ['"1.5" is not an integer'] = { "a\n3.0\n1.5\n", { dtype = "i64" } },
      ["only a float dtype can hold"] = { "a,b\n1,\n", { dtype = "i64" } },
      ['columns has "c", but the columns are "a", "b"'] = { "a,b\n1,2\n", { columns = { "c" } } },
      ["2 columns have that name"] = { "a,a\n1,2\n", { labels = { "a" } } },
      ["columns has 0, but the table has 2"] = { "1;2\n", { columns = { 0 } } },
      ["columns has column 1 twice"] = { "a\n1\n", { columns = { "a", 1 } } },
      ['got "klingon"'] = { "1\n", { encoding = "klingon" } },
      ['decimal must be "." or ",", got ";"'] = { "1\n", { decimal = ";" } },
      ["bf16"] = { "1\n", { dtype = "bf16" } },
      ["the limit for CSV is 2^20 columns"] = { ("1,"):rep(1 << 20) .. "1\n" },
    }) do
      refuses(text, load, case[1], case[2])
    end
    refuses("read it with gk.csv.load", gk.load, scratch.write(path("t.csv"), "a,b\n1,2\n3,4\n"))
    local file <close> = assert(io.open(path("huge.csv"), "w"))
    assert(file:seek("set", 1 << 30) and file:write("1") and file:flush())
    refuses("the limit for CSV is 1 GiB", gk.csv.load, path("huge.csv"))
  end)

  it("reads random numbers to the last bit, in random dialects", function()
    math.randomseed(7)
    for _ = 1, 60 do
      local decimal = ({ ".", "," })[math.random(2)]
      local delimiter = ({ ",", ";", "\t" })[math.random(3)]
      local thousands = ({ "", decimal == "." and "," or ".", "\u{A0}", "'" })[math.random(4)]
      local ending, want = ({ "\n", "\r\n", "\r" })[math.random(3)], {}
      local lines = { "Title", "", table.concat({ "a", "b", "c" }, delimiter) }
      for row = 1, 5 do
        want[row] = {}
        lines[#lines + 1] = table.concat(
          support.array(3, function(column)
            local digits = ({ 1, 2, 4, 9, 20 })[math.random(5)]
            local value = (math.random() - 0.5) * 10 ^ math.random(12)
            local text = ("%." .. digits .. "f"):format(value)
            want[row][column] = tonumber(text)
            local sign, whole, fraction = text:match("(%-?)(%d+)%.(%d+)")
            whole = whole:reverse():gsub("%d%d%d", "%0_"):reverse()
            text = sign .. whole:gsub("^_", ""):gsub("_", thousands) .. decimal .. fraction
            return text:find(delimiter, 1, true) and '"' .. text .. '"' or text
          end),
          delimiter
        )
      end
      assert.same(want, load(table.concat(lines, ending), { dtype = "f64" }):totable())
    end
  end)

  it("saves names, labels and missing values", function()
    local x = gk.tensor({ { 0.1, 1 }, { 1.125, 0 / 0 }, { 0 / 0, 0 }, { -2, 0 } })
    local columns = { "a", { name = 'b "%s"', labels = { "x,y", "z" } } }
    gk.csv.save(path("out.csv"), x, { columns = columns })
    local text = '"a","b ""%s"""\n0.1,"z"\n1.1250,""\nNaN,"x,y"\n-2,"x,y"\n'
    assert.equal(text, scratch.read(path("out.csv")))
    x, columns = load(text)
    gk.csv.save(path("out.csv"), x, { columns = columns, decimal = "," })
    assert.equal(shown(text), shown(scratch.read(path("out.csv"))))
    local two, coded = gk.tensor({ 2 }), { columns = { { labels = { "x", "y" } } } }
    refuses("x[1][1] is 2, but its column has 2 labels", gk.csv.save, path("out.csv"), two, coded)
    refuses("columns has 1 entries", gk.csv.save, path("out.csv"), x, { columns = { "a" } })
    refuses("at most 2^28 cells", gk.csv.save, path("out.csv"), gk.ones({}):expand({ 1 << 29 }))
    assert.same({ "out.csv", "t.csv" }, scratch.list(path()))
  end)

  it("saves a formula as text, and a .tsv file with tabs", function()
    local columns = { "=A1", { name = "-", labels = { "'=1", "+SUM(A1)", "@me" } } }
    gk.csv.save(path("out.tsv"), gk.tensor({ { 5, 0 }, { 6, 1 }, { 7, 2 } }), { columns = columns })
    local text = scratch.read(path("out.tsv"))
    assert.equal(('"`=A1"\t"-"\n5\t"``=1"\n6\t"`+SUM(A1)"\n7\t"@me"\n'):gsub("`", "'"), text)
    assert.equal("=A1 -: 5 '=1 / 6 +SUM(A1) / 7 @me", shown(text))
  end)

  it("loads what it has saved, to the last bit", function()
    math.randomseed(8)
    for _, dtype in ipairs({ "f32", "f64", "i64" }) do
      for _, format in ipairs({ {}, { decimal = "," }, { decimal = ",", delimiter = "," } }) do
        local values = support.array(600, function(i)
          local float = math.random(-9999, 9999) / 1000 * 10.0 ^ (i % 2 * math.random(-30, 30))
          return dtype == "i64" and math.random(0) or float
        end)
        local x = gk.tensor(values, { dtype = dtype }):reshape({ 3, 200 }):transpose(1, 2)
        gk.csv.save(path("out.csv"), x, format)
        assert.same(x:totable(), gk.csv.load(path("out.csv"), { dtype = dtype }):totable())
      end
    end
    gk.csv.save(path("out.csv"), gk.tensor({ 1.5, 2.125 }), { decimal = "," })
    assert.same({ { 1.5 }, { 2.125 } }, gk.csv.load(path("out.csv")):totable())
  end)
end)
