-- What the REPL does with its entries. Its keys are tested on a terminal, in c/repl_test.c.
local lfs = require("lfs")
local scratch = require("support.scratch")

-- Feeds the lines to `gk -i`. Returns its output without the prompts, and its errors.
local function session(lines)
  local result = scratch.run_gk({ "--device=cpu", "-i" }, nil, table.concat(lines, "\n") .. "\n")
  assert.equal(0, result.status, result.err)
  local out = ("\n" .. result.out):gsub("\n>[> ]*", "\n")
  return out:sub(2, -2), result.err
end

local function answers(lines, expected)
  assert.same({ expected, "" }, { session(lines) })
end

local function has(text, ...)
  for _, part in ipairs({ ... }) do
    assert.matches(part, text, 1, true)
  end
end

describe("the REPL", function()
  it("prints expressions, and keeps the first value in _", function()
    answers({ "1, nil, 'a'", "x = 5", "print(7)", "nil", "_ + 1" }, "1\tnil\ta\n7\nnil\n2\n")
    answers({ "local _, y = 1, 2", "y * 10", "_" }, "20\n20\n")
  end)

  it("waits for the rest of a statement, expression, string or comment", function()
    answers({ "if true then", "print(1)", "end", "2 *", "3 -- six" }, "1\n6\n")
    answers({ "#[[a", "", "b]]", "--[[", "]] 5" }, "4\n5\n")
    has(select(2, session({ "do print(1)" })), "ends inside an entry")
  end)

  it("keeps top-level locals as variables, apart from the globals", function()
    answers(
      { "local a, b <const>, c = 1, 2", "c = 3", "a, b, c, _G.a, _G.c" },
      "1\t2\t3\tnil\tnil\n"
    )
    answers({ "local k <const> = 4", "k" }, "4\n")
    answers({ "local n = 0", "local function f() n = n + 1 end", "n = 10", "f()", "n" }, "11\n")
    answers({ "local n = 1", "function f() return n end", "local n = n + 1", "n, f()" }, "2\t1\n")
    answers({ "local s = 'for' return s -- while", "s" }, "for\nfor\n")
    assert.equal("3\n", (session({ "local n = 0 repeat n = n + 1 until assert(n < 3) == 0", "n" })))
    answers({ "do local a = 1 end for b = 1, 2 do end", "a, b" }, "nil\tnil\n")
  end)

  it("keeps more locals than one function may have", function()
    local lines = {}
    for i = 1, 300 do
      lines[i] = ("local v%d = %d"):format(i, i)
    end
    lines[301] = "v1 + v300"
    answers(lines, "301\n")
  end)

  it("reports errors, with the user's frames only, and goes on", function()
    local out, err = session({ "local a = 1", "x = = 1", "error('100%s')", "a" })
    assert.equal("1\n", out)
    assert.equal("stdin:1: unexpected symbol near '='\nstdin:1: 100%s\n", err)
    err = select(2, session({ "function f()", "error('deep')", "end f()" }))
    has(err, "stdin:2: deep\nstack traceback:", "'f'")
    assert.is_nil(err:find("cli/"))
    err = select(2, session({ "setmetatable({}, { __tostring = function() error('ugly') end })" }))
    has(err, "ugly")
  end)

  it("reports a wrong argument at the entry, also where gk is written in Lua", function()
    local _, err = session({ "gk.profile(5)" })
    assert.equal("stdin:1: profile: fn must be a function, got 5\n", err)
  end)

  it("works after its globals are overwritten", function()
    answers({ "load, type, table, pairs, gk = nil", "local a = { 1 }", "a" }, "{ 1 }\n")
  end)

  it("writes out tables", function()
    local mixed = "{ 1, 'a\\n', z = {}, b = { true }, [5] = 0, ['a b'] = '\\xff' }"
    answers({ mixed }, '{ 1, "a\\n", [5] = 0, ["a b"] = "\\255", b = { true }, z = {} }\n')
    answers({ "t = { { { { { 1 } } } } } t.t = t", "t" }, "{ { { { {...} } } }, t = <cycle> }\n")
    local long = session({ "t = {} for i = 1, 1e4 do t[i] = i end", "t" })
    has(long, "{\n  1, 2, 3,", "100,", "... (9900 more)")
  end)

  it("shows tensors and layouts, in full or by their first line", function()
    local gk = require("gk")
    local make = "gk.ones({ 2, 2 }, { device = 'cpu' })"
    local tensor = tostring(gk.ones({ 2, 2 }, { device = "cpu" }))
    local layout = tostring(gk.layout.causal({ rows = 64, block = 4 }))
    answers({ make }, tensor .. "\n")
    answers({ "{ w = " .. make .. " }" }, "{\n  w = " .. tensor:gsub("\n", "\n  ") .. ",\n}\n")
    local out = session({ "gk.layout.causal({ rows = 64, block = 4 })", "{ _ }" })
    has(out, layout .. "\n{")
    has(out:sub(#layout), layout:match("[^\n]*"))
    assert.is_true(#out < #layout + 200)
  end)
end)

describe("a bare word", function()
  it("asks for help", function()
    answers({ "help" }, (session({ "help()" })))
    answers({ " help gk.nn.Linear" }, (session({ "help(gk.nn.Linear)" })))
    answers({ "help = 3", "help" }, "3\n")
  end)

  it("leaves, unless it is a variable", function()
    for word, status in pairs({ exit = 0, ["quit()"] = 0, [" exit( 7 );"] = 7 }) do
      local result = scratch.run_gk({ "--device=cpu", "-i" }, nil, "1\n" .. word .. "\n2\n")
      assert.same({ out = "> 1\n> ", err = "", status = status }, result)
    end
    answers({ "local exit = 5", "exit", "quit = 6", "quit" }, "5\n6\n")
  end)
end)

describe("a name with no value", function()
  local START = "local x, layer, notes = gk.ones({ 2, 2 }), gk.nn.Linear(2, 2), { colour = 1 }"

  -- One session for all. Each entry's errors end at a mark.
  local function advice_for(entries)
    local lines, found = { START }, {}
    for _, entry in ipairs(entries) do
      table.move({ entry, "do io.stderr:write('@') end" }, 1, 2, #lines + 1, lines)
    end
    for said in select(2, session(lines)):gmatch("(.-)@") do
      found[#found + 1] = said:match("Did you mean (.-)%?\n$") or said:match("gk has no %a+") or ""
    end
    return found
  end

  local function advises(expected)
    local entries, got = {}, {}
    for entry in pairs(expected) do
      entries[#entries + 1] = entry
    end
    for i, advice in ipairs(advice_for(entries)) do
      got[entries[i]] = advice
    end
    assert.same(expected, got)
  end

  it("gets the names that are spelt nearly so", function()
    advises({
      ["gk.matmull(x, x)"] = "gk.matmul",
      ["gk.sofmtax"] = "gk.softmax",
      ["help(gk.atention)"] = "gk.attention",
      ["gk.nn.linear(2, 2)"] = "gk.nn.Linear",
      ["gk.layuot.causal({})"] = "gk.layout",
      ["gk.layout.casual({})"] = "gk.layout.causal",
      ["gk.layernorm(x)"] = "gk.layer_norm",
      ["gk.exp.forwrad(x)"] = "gk.exp.forward",
      ["x:reshap({ 4 })"] = "x:reshape",
      ["(x + 1):trasnpose(1, 2)"] = ":transpose",
      ["layer.wieght:sum()"] = "layer.weight",
      ["layer:paramters()"] = "layer:parameters",
      ["notes.color + 1"] = "notes.colour",
      ["pritn(1)"] = "print",
      ["lyaer(x)"] = "layer",
      ["(function(t) return t:numle() end)(x)"] = ":numel",
    })
    has(session({ "help('gmmm')" }), "Did you mean gk.gmm?")
  end)

  it("gets its place in gk, or gk's word for PyTorch's", function()
    advises({
      ["randn({ 2 })"] = "gk.randn",
      ["nn.Linear(2, 2)"] = "gk.nn",
      ["gk.Linear(2, 2)"] = "gk.nn.Linear",
      ["gk.nn.AdamW()"] = "gk.optim.AdamW",
      ["torch.ones({ 2 })"] = "gk",
      ["gk.manual_seed(0)"] = "gk.seed",
      ["gk.optim.Adam()"] = "gk.optim.AdamW",
      ["x:view({ 4 })"] = "x:reshape",
      ["x.T"] = "x:t()",
      ["x:cuda()"] = 'x:to("cuda")',
      ["layer:state_dict()"] = "layer:state",
      ["x.shape[1]"] = ":shape()",
      ["x:backward()"] = "gk has no automatic",
    })
  end)

  it("gets nothing far-fetched", function()
    advises({
      ["gk.frobnicate()"] = "",
      ["y"] = "",
      ["notes.view()"] = "",
      ["notes.matmul()"] = "",
      ["('text'):reshape({ 1 })"] = "",
      ["gk.exp()"] = "",
      ["error('pritn')"] = "",
      ["setmetatable({}, { __index = function(_, k) assert(k == 'abcd') end }).abcd()"] = "",
    })
  end)
end)

describe("help", function()
  local function help(code)
    return (session({ "help(" .. code .. ")" }))
  end

  it("gives an op's signature, shapes, example and options", function()
    local page = help("gk.gmm")
    has(page, "gk.gmm(\n  x: gk.Tensor,", "[G, K, N]", "Example:\n  local", "trans_b?: boolean")
    assert.equal(page, help("gk.gmm.backward"))
    assert.equal(page, help("'gmm'"))
  end)

  it("knows functions, methods, classes, objects, modules and types", function()
    has(help(""), "Ctrl-D")
    has(help("gk.exp"), "gk.exp(x: gk.Tensor): gk.Tensor\n\ne to the power x")
    has(help("gk.ones({ 1 }).reshape"), "gk.Tensor:reshape(shape: integer[]): gk.Tensor")
    has(help("gk.layout.window"), "left: integer", "rows: integer")
    has(help("gk.layout.full({ rows = 2, block = 2 })"), "gk.Layout\n", "density")
    has(help("gk.time"), "The median duration", "warmup?: integer")
    has(help("gk.nn.Linear(2, 2)"), "gk.nn.Linear(\n  in_features: integer,", "parameters")
    has(help("gk.nn.Linear"), "y = x weight^T + bias")
    has(help("gk.nn.Linear(2, 2).forward"), "gk.nn.Linear:forward(x: gk.Tensor)")
    has(help("gk.nn.MoE.load"), "gk.nn.MoE.load(")
    has(help("gk.optim.AdamW"), "gk.optim.AdamW(", "lr")
    has(help("gk.plot"), "gk.plot(", "log_y?: boolean")
    has(help("gk.plot({})"), "gk.Plot\n", "save_svg")
    has(help("gk.nn"), "GroupedLinear")
    has(help("gk.nn.Module"), "\n  add_buffer")
    assert.is_nil(help("gk.nn.Module"):find("\n  _"))
    assert.same({ help(""), help("") }, { help("help"), (help("'exit'")) })
    has(help("'Dtype'"), '"bf16"')
    has(help("print"), "no help for this function")
    has(help("gk.absent"), "no help for this nil")
    has(help("'%s'"), 'no help for "%s"')
  end)

  it("has a page of the right name for every public function", function()
    local out = session({
      "for _, module in ipairs({ 'gk', 'gk.sparse', 'gk.layout', 'gk.optim', 'gk.dist' }) do",
      "  for key, value in pairs(load('return ' .. module)()) do",
      "    if type(value) ~= 'string' then io.write('@', module, '.', key, ' ') help(value) end",
      "  end",
      "end",
    })
    local count = 0
    for name, page in out:gmatch("@(%S+) ([%w_.]*)") do
      assert.equal(name, page)
      count = count + 1
    end
    assert.is_true(count > 150)
  end)

  it("has a line on every public name of the modules and the built-in objects", function()
    local pages, checked = {}, 0
    for line in scratch.run_gk({ "tests/interface/list.lua", "lua" }).out:gmatch("[^\n]+") do
      local owner, key = line:match("^([%w_.]+)[.:]([%w_]+)")
      -- The members of layers' classes and the operators are left out.
      if not owner:find("^gk%.nn%.") and not key:find("^_") and owner ~= "Ctx" then
        pages[owner] = pages[owner] or help(("%q"):format(owner))
        assert(pages[owner]:find("\n  " .. key .. "  +%S"), line .. " needs a summary")
        checked = checked + 1
      end
    end
    assert.is_true(checked > 350)
    for line in pages.gk:gmatch("[^\n]+") do
      assert.is_true(#line <= 100, line)
    end
    assert.matches("\n  zeros +a tensor of zeros\n", pages.gk)
    assert.matches("\n  exp +e to the power x\n", pages.Sparse)
  end)

  it("declares gk.nn to editors with the parameters that each layer takes", function()
    local declared, count = scratch.read("lua/meta/nn.lua"), 0
    local function packed(text)
      return (text:gsub("%s", ""))
    end
    for name in scratch.read("lua/gk/nn/init.lua"):gmatch('([%w_]+) = "nn/') do
      local field = assert(declared:match("@field " .. name .. " ([^\n]*)"), name)
      local page = help("'gk.nn." .. name .. "'")
      assert.equal(page, help("gk.nn." .. name))
      assert.equal(packed(page:match("^gk%.nn%.[%w_]+(%b())")), packed(field:match("%b()") or "()"))
      count = count + 1
    end
    assert.is_true(count >= 9)
  end)

  it("has examples that run, and give what their comments say", function()
    local count = 0
    for name in lfs.dir("lua/meta") do
      local source = name:find("%.lua$") and scratch.read("lua/meta/" .. name) or ""
      for example in source:gmatch("\n%-%-%-```lua(\n.-\n)%-%-%-```") do
        local code =
          example:gsub("\n%-%-%-", "\n"):gsub("\n([^\n]*) %-%-> ([^\n]*)", "\nsame(%2, %1)")
        local globals = setmetatable({ gk = require("gk"), same = assert.same }, { __index = _G })
        assert(load(code, "=an example in " .. name .. ":" .. code, "t", globals))()
        count = count + 1
      end
    end
    assert.is_true(count >= 20)
  end)
end)
