local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")

local run = scratch.run_gk

local function succeeds(result, out)
  assert.same({ out = out, err = "", status = 0 }, result)
end

local function fails(result, ...)
  assert.equal(1, result.status, result.err)
  for _, text in ipairs({ ... }) do
    assert.matches(text, result.err, 1, true)
  end
end

describe("the gk program", function()
  local path = scratch.folder_per_test()

  it("lets a script put off one Ctrl-C, but not the next", function()
    local code = [[
      local interrupt = require("gk.interrupt")
      interrupt.defer()
      for _ = 1, 2 do
        print(interrupt.is_pending())
        io.stdout:flush()
        io.popen("kill -INT $PPID"):close()
      end
      print("still here")]]
    local result = run({ "-e", code }, "exec env --default-signal=INT")
    assert.same({ out = "false\ntrue\n", err = "", status = 2 }, result)
  end)

  it("gives a script its arguments as arg and as ...", function()
    local script = scratch.write(path("a b.lua"), "print(arg[-1], arg[0], #arg, arg[2], ...)")
    local result = run({ "--device", "cpu", script, "--help", "it's %s", "" })
    succeeds(result, ("cpu\t%s\t3\tit's %%s\t--help\tit's %%s\t\n"):format(script))
  end)

  it("runs each -e in order, then the script", function()
    local script = scratch.write(path("s.lua"), "print(x)")
    succeeds(run({ "-e", "x = 2", "-ex = x * 10", script }), "20\n")
  end)

  it("skips a byte order mark and a #! line, wherever the source comes from", function()
    for _, start in ipairs({ "\u{FEFF}", "#!/bin/gk\r\n", "\u{FEFF}#!/bin/gk\n" }) do
      local code = start .. "print(7)\r\n"
      succeeds(run({ scratch.write(path("s.lua"), code) }), "7\n")
      succeeds(run({ "-e", code }), "7\n")
      succeeds(run({ "-" }, nil, code), "7\n")
      succeeds(run({ "-e", "" }, "LUA_INIT=" .. scratch.quote(code)), "7\n")
      local typed = run({ "-i" }, nil, code)
      assert.same({ "7", "" }, { typed.out:match("%d+"), typed.err })
    end
  end)

  it("has one module as the global and for require, in any folder", function()
    local code = "print(gk == require('gk'), gk.tensor({ 4, 5 })[2]:item())"
    succeeds(run({ "-e", code }, "cd / && LUA_CPATH=nowhere"), "true\t5.0\n")
  end)

  it("finds a module beside the script, unless package.path has one", function()
    local script = scratch.write(path("s?;.lua"), "print((require('near')), (require('both')))")
    scratch.write(path("near.lua"), "return 'beside'")
    scratch.write(path("both.lua"), "return 'beside'")
    scratch.write(path("both.other"), "return 'path'")
    local before = "cd / && LUA_PATH=" .. scratch.quote(path("?.other"))
    succeeds(run({ script }, before), "beside\tpath\n")
    fails(run({ scratch.write(script, "require('absent')") }), path("absent/init.lua"))
  end)

  it("takes the word after -- as the script", function()
    scratch.write(path("-e"), "print(...)")
    succeeds(run({ "--", "-e", "--" }, "cd " .. scratch.quote(path()) .. " &&"), "--\n")
  end)

  it("reads scripts with a #! line, a byte order mark or CRLF", function()
    local script = scratch.write(path("s.lua"), "\xEF\xBB\xBF#!/usr/bin/env gk\r\nprint(1)\r\n")
    succeeds(run({ script }), "1\n")
  end)

  it("runs its input if it has nothing else to do, or is told to by -", function()
    succeeds(run({}, nil, "print(#arg)"), "0\n")
    succeeds(run({ "-e", "x = 1", "-", "-a" }, nil, "print(x, arg[0], ...)"), "1\t-\t-a\n")
    succeeds(run({ "-e", "print(io.read())" }, nil, "data"), "data\n")
    fails(run({}, nil, "error('piped')"), "stdin:1: piped", "stack traceback:")
    fails(run({ "-" }, nil, "x ="), "stdin:1:")
    fails(run({ "--", "-" }, nil, "print(1)"), "cannot open -")
  end)

  it("requires modules with -l, in order with -e", function()
    scratch.write(path("m-2.lua"), "return x")
    local search = "LUA_PATH_5_4=" .. scratch.quote(path("?.lua"))
    succeeds(run({ "-ex = 3", "-l", "m-2", "-lg=m-2", "-eprint(m, g)" }, search), "3\t3\n")
    fails(run({ "-l", "absent", "-e", "" }), "module 'absent' not found")
    fails(run({ "-E", "-l", "m-2", "-e", "" }, search), "module 'm-2' not found")
  end)

  it("runs LUA_INIT first, unless it has -E", function()
    local file = "LUA_INIT=@" .. scratch.quote(scratch.write(path("init.lua"), "x = #arg"))
    succeeds(run({ "-eprint(x)" }, "LUA_INIT='x = type(gk)'"), "table\n")
    succeeds(run({ "-eprint(x)" }, file), "1\n")
    succeeds(run({ "-eprint(x)" }, file .. " LUA_INIT_5_4=x=54"), "54\n")
    succeeds(run({ "-E", "-eprint(x)" }, file), "nil\n")
    fails(run({ "-e", "" }, "LUA_INIT='error(\"early\")'"), "LUA_INIT:1: early")
  end)

  it("shows warnings from -W on", function()
    local result = run({ "-ewarn('before')", "-W", "-ewarn('after')" })
    assert.same({ out = "", err = "Lua warning: after\n", status = 0 }, result)
  end)

  it("enters the REPL after the script with -i", function()
    succeeds(run({ "-i", scratch.write(path("s.lua"), "x = 4") }, nil, "x + 1\n"), "> 5\n> \n")
  end)

  it("reports its devices and libraries", function()
    local out, info = run({ "--info" }).out, gk.info()
    for _, part in ipairs({ gk.info("cpu").model, info.why_no_gpu or "cuda:0", "libopenblas" }) do
      assert.matches(part, out, 1, true)
    end
  end)

  it("prints its version and its help", function()
    assert.matches("^gk " .. gk.version .. " %(Lua 5%.4%.%d+%)\n$", run({ "--version" }).out)
    succeeds(run({ "-v", "-eprint(1)" }), run({ "-v" }, nil, "error()").out .. "1\n")
    local help = run({ "--help" })
    assert.matches("--device NAME", help.out, 1, true)
    succeeds(run({ "-h" }), help.out)
  end)

  it("refuses a wrong command line before it runs anything", function()
    fails(run({ "-l" }), "-l needs a value")
    fails(run({ "--devices=cpu" }), "--devices=cpu is not an option")
    fails(run({ "--device" }), "--device needs a value")
    fails(run({ path("absent.lua") }), "absent.lua", "No such file")
    local result = run({ "-e", "print(1)", "--device", "tpu" })
    fails(result, 'got "tpu"')
    assert.equal("", result.out)
  end)

  it("lets --device overrule GK_DEVICE, and explains a missing GPU", function()
    succeeds(run({ "--device=cpu", "-e", "print(gk.device())" }, "GK_DEVICE=cuda:15"), "cpu\n")
    fails(run({ "--device", "cuda:15", "-e", "" }), "cuda:15 is not available")
  end)

  it("does not look for the GPU driver until a tensor needs it", function()
    local result = run({ "-e", "print(1)" }, "LD_DEBUG=libs")
    assert.matches("libgk", result.err)
    assert.is_nil(result.err:find("libcuda", 1, true))
  end)

  it("reports an error with a traceback, and stops", function()
    local script = scratch.write(path("s.lua"), "local function inner() error('100%s') end inner()")
    fails(run({ script }), "s.lua:1: 100%s", "stack traceback:", "'inner'")
    fails(run({ "-e", "x = = 1" }), "(command line):1:")
    local object = "error(setmetatable({}, { __tostring = function() return 'mine' end }))"
    local result = run({ "-e", object, "-e", "print(2)" })
    fails(result, "gk: mine", "stack traceback:")
    assert.equal("", result.out)
  end)

  it("passes on the status of os.exit", function()
    assert.equal(7, run({ "-e", "os.exit(7)" }).status)
    assert.equal(1, run({ "-e", "os.exit(false, true)" }).status)
    succeeds(run({ "-e", "io.write('x') os.exit()" }), "x")
  end)

  it("fails if the closing sync does, however the script ends", function()
    for _, ending in ipairs({ "", "os.exit()", "os.exit(0)", "os.exit(true, true)" }) do
      fails(run({ "-e", "function gk.sync() error('late fault') end " .. ending }), "late fault")
    end
  end)

  it("fails if its output is lost", function()
    local full = "ulimit -f 1; trap '' XFSZ; exec >" .. scratch.quote(path("out")) .. ";"
    fails(run({ "-e", "io.write(('x'):rep(2000))" }, full), "cannot write to standard output")
  end)
end)

support.on_gpu("the gk program", function(device)
  it("reports a fault that the script left pending", function()
    local code = "gk.embedding(gk.zeros({ 2, 2 }), gk.tensor({ 9 }, { dtype = 'i64' })) print(1)"
    local result = run({ "--device", device, "-e", code })
    fails(result, "holds 9")
    assert.equal("1\n", result.out)
  end)
end)
