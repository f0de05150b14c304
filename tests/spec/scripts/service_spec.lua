-- scripts/hosts/service.c, driven through its standard input. GK_SERVICE names another build of it,
-- such as one with ThreadSanitizer, whose reports fail the test.
local busted = require("busted")
local gk = require("gk")
local lfs = require("lfs")
local models = require("support.models")
local scratch = require("support.scratch")
local support = require("support")
local text = require("support.text")

local quote = scratch.quote
local SERVICE = os.getenv("GK_SERVICE") or scratch.program():gsub("gk$", "tests/host_service")

if not os.getenv("GK_SERVICE") and not lfs.attributes(SERVICE) then
  return busted.pending("the example service (the C tests are not built)")
end

-- The example's script with other settings, and with prompts that help the tests.
local SCRIPT = [[
local M = require("service")
local generate = M.generate
M.max_tokens, M.temperature, M.top_p = 12, 0, 1
function M.generate(prompt, emit)
  local word, rest = prompt:match("^!(%l+) ?(.*)")
  if word == "live" then
    collectgarbage()
    emit(tostring(gk.memory().live))
  elseif word == "say" then
    emit(rest)
  elseif word == "mute" then
    repeat until false
  elseif word == "hold" then -- stops inside generate, after its first token, until `rest` exists
    generate("a", function()
      emit("held")
      repeat local file <close> = io.open(rest) until file
    end)
  else
    generate(prompt, emit)
  end
end
]]

local function unescape(escaped)
  return (
    escaped:gsub("\\(.)(%x?%x?)", function(letter, digits)
      return letter == "x" and string.char(tonumber(digits, 16))
        or (letter == "n" and "\n" or letter) .. digits
    end)
  )
end

-- A running service. `texts` has the pieces of each request, and `said` every other line.
local Client = {}
Client.__index = Client

function Client:send(...)
  assert(self.input:write(table.concat({ ... }, "\n"), "\n") and self.input:flush())
end

function Client:read()
  local line = self.output:read("l")
  local word, tag, rest = (line or ""):match("^(%l+) (%S+) ?(.*)")
  if word == "text" then
    assert(utf8.len(rest), line)
    self.texts[tag] = self.texts[tag] or {}
    table.insert(self.texts[tag], unescape(rest))
  end
  if line then
    self.said[assert(word, line) .. " " .. tag] = unescape(rest)
  end
  return line
end

-- Waits for a line that starts with these two words, and returns its rest.
function Client:await(start)
  while not self.said[start] do
    assert.is_nil(self.said["error " .. start:match(" (.*)")])
    if not (io.type(self.output) == "file" and self:read()) then
      error(("it ended before %q: %s"):format(start, scratch.read(self.errors)), 2)
    end
  end
  return self.said[start]
end

-- The whole text of a request that succeeds.
function Client:text(id)
  self:await("done " .. id)
  return table.concat(self.texts[id] or {})
end

function Client:finish()
  self.input:close()
  repeat
  until not self:read()
  assert.same({ "", 0 }, { scratch.read(self.errors), (select(3, self.output:close())) })
end

support.on_each_device("the example service", function(device)
  local path = scratch.folder_per_test()
  local client

  local function write_script(ending)
    scratch.write(path("main.lua"), SCRIPT .. (ending or "") .. "\nreturn M")
  end

  before_each(function()
    for _, name in ipairs({ "service.lua", "service_prompt.lua" }) do
      scratch.write(path(name), scratch.read("scripts/hosts/" .. name))
    end
    write_script()
    text.write_model(path("model"))
    assert(os.execute("mkfifo " .. quote(path("input"))))
  end)

  after_each(function()
    if client and io.type(client.output) == "file" then -- the test has failed
      os.execute("kill " .. client.process)
      client.output:close()
    end
  end)

  local function start(threads, folder)
    local form = "echo $$; GK_DEVICE=%s exec timeout 120 %s %s %s %d <%s 2>%s"
    local script, model = quote(path("main.lua")), quote(path(folder or "model"))
    local input, errors = quote(path("input")), quote(path("errors"))
    local output =
      io.popen(form:format(device, quote(SERVICE), script, model, threads, input, errors))
    client =
      setmetatable({ output = output, errors = path("errors"), texts = {}, said = {} }, Client)
    client.process, client.input = output:read("l"), assert(io.open(path("input"), "w"))
    client:await("loaded 1")
  end

  local function greedy(folder, ids)
    local new = gk.models.load(path(folder)):generate({ ids }, { max_tokens = 12, temperature = 0 })
    return gk.tokenizer.load(path(folder)):decode(new[1], { special = false })
  end

  it("gives every request the text of a plain generate, and finishes them at the end", function()
    start(4)
    local prompts = { "a", "%s %n", "</s><|im_end|>", "é\0\\n", "]]) os.exit(1) --" }
    for i = 1, 20 do
      client:send(("generate r%d %s"):format(i, prompts[i % #prompts + 1]))
    end
    client:finish()
    for i = 1, 20 do
      assert.equal(greedy("model", text.ids(prompts[i % #prompts + 1])), client:text("r" .. i))
    end
    assert.not_equal(client:text("r1"), client:text("r2"))
  end)

  it("streams whole characters, and answers in turn if the model chats", function()
    local successors = { [10] = 0xC3, [0xC3] = 0xA9, [0xA9] = 92, [92] = 13, [13] = text.TURN_END }
    text.write_model(
      path("chat"),
      { successors = successors, config = { eos_token_id = text.TURN_END } }
    )
    start(1, "chat")
    client:send("generate a hello", "generate b !say \1\27")
    client:finish()
    assert.same({ a = { "é", "\\", "\r" }, b = { "\1\27" } }, client.texts)
  end)

  it("serves quantised weights, other dtypes, and a head that config.json calls tied", function()
    local config = { hidden_size = 32, intermediate_size = 32, tie_word_embeddings = false }
    text.write_model(path("untied"), { config = config })
    local tokenizer = scratch.read(path("untied/tokenizer.json"))
    local fields = gk.json.load(path("untied/config.json"))
    gk.models.load(path("untied"), { dtype = "bf16", quantize = "fp8" }):save(path("fp8"))
    gk.models
      .new(
        models.config("gpt_oss", { vocab_size = 272, hidden_size = 32, intermediate_size = 32 }),
        { quantize = "mxfp4" }
      )
      :save(path("mxfp4"))
    fields.tie_word_embeddings = true
    gk.json.save(path("untied/config.json"), fields)
    for _, folder in ipairs({ "untied", "fp8", "mxfp4" }) do
      scratch.write(path(folder .. "/tokenizer.json"), tokenizer)
      start(1, folder)
      client:send("generate a hello")
      client:finish()
      assert.equal(greedy(folder, text.ids("hello")), client:text("a"))
    end
  end)

  it("draws other numbers in each worker", function()
    write_script([[
      local inner, draw = M.generate, gk.randint(1 << 62, {}, { device = "cpu" }):item()
      M.temperature = 1
      function M.generate(prompt, emit)
        emit(draw .. " ")
        repeat local file <close> = io.open(prompt) until file
        inner("a", emit)
      end]])
    start(3)
    for i = 1, 3 do -- each occupies a worker
      client:send(("generate %d %s"):format(i, path("go")))
      client:await("text " .. i)
    end
    scratch.write(path("go"), "")
    client:finish()
    for i = 1, 3 do
      local mine, next_one =
        { client:text(tostring(i)):match("(%d+) (.+)") },
        { client:text(tostring(i % 3 + 1)):match("(%d+) (.+)") }
      assert.is_true(mine[1] ~= next_one[1] and mine[2] ~= next_one[2])
    end
  end)

  it("cancels waiting and running requests, and keeps no memory of them", function()
    start(1)
    client:send("generate warm a", "generate before !live", "generate a !hold /absent")
    client:await("text a")
    client:send("generate b x", "generate c x", "cancel b")
    client:await("cancelled b")
    client:send("cancel a", "generate after !live")
    client:finish()
    assert.same({ "" }, { client.said["cancelled a"], client.said["done a"], client.texts.b })
    assert.equal(greedy("model", text.ids("x")), client:text("c"))
    assert.equal(client:text("before"), client:text("after"))
  end)

  it("loses no cancel, and lets none hit another request", function()
    start(3)
    for i = 1, 40 do
      client:send(("generate mute%d !mute"):format(i), ("generate short%d b"):format(i))
      client:send(("generate kept%d a"):format(i))
      if i % 4 > 0 then
        client:await(i % 4 == 1 and "done kept" .. i or "text short" .. i)
      end
      client:send("cancel short" .. i, "cancel mute" .. i)
    end
    client:finish()
    local wanted = greedy("model", text.ids("a"))
    for i = 1, 40 do
      assert.is_string(client.said["cancelled mute" .. i])
      assert.equal(wanted, client:text("kept" .. i))
    end
  end)

  it("reloads atomically, without reading the weights again", function()
    local wanted = greedy("model", text.ids("a"))
    start(2)
    assert(os.remove(path("model/model.safetensors")))
    client:send("generate held !hold " .. path("go"))
    client:await("text held")
    scratch.write(path("version.lua"), "return 'two'")
    write_script("local v = require('version') function M.generate(_, emit) emit(v) end")
    client:send("generate old a", "reload")
    client:await("loaded 2")
    scratch.write(path("version.lua"), "return 'never loaded'")
    local broken = {
      ["x ="] = "unexpected symbol",
      ["require('absent')"] = "module 'absent' not found",
      ["M.generate = nil"] = "must return a table with generate",
      ["function M.start(_, state) state['norm.weight']:fill_(0) end"] = "read-only",
    }
    local line = 3
    for ending, message in pairs(broken) do
      write_script(ending)
      client:send("reload")
      line = line + 1
      assert.matches(message, client:await("refused " .. line), 1, true)
    end
    client:send("generate new a")
    assert.same({ wanted, "two" }, { client:text("old"), client:text("new") })
    scratch.write(path("go"), "")
    client:finish()
    assert.equal(("held"):rep(13), client:text("held"))
  end)

  it("goes on after wrong lines", function()
    start(1)
    client:send("\u{FEFF}generate a !say one\r", "", " \t\r", "dance", "generate", "generate b")
    client:send("generate é x", "generate " .. ("i"):rep(64) .. " x", "cancel z", "reload now")
    client:send(
      "generate c " .. ("x"):rep(1024 * 1024),
      "generate d \xFF",
      "generate e " .. ("x"):rep(200)
    )
    client:send("generate f !mute", "generate f x", "cancel f")
    client.input:write("generate g !say two")
    client:finish()
    for line = 1, 18 do
      assert.equal(
        line >= 4 and line <= 11 or line == 15,
        client.said["refused " .. line] ~= nil,
        line
      )
    end
    assert.matches("UTF-8", client.said["error d"], 1, true)
    assert.matches("the model's length is 128", client.said["error e"], 1, true)
    assert.same({ "one", "two" }, { client:text("a"), client:text("g") })
  end)

  it("says why it cannot start", function()
    local script = quote(path("main.lua"))
    for words, message in pairs({
      [script] = "usage: service",
      [script .. " . 0"] = "1 to 64 threads",
      [script .. " /absent"] = "/absent",
      ["/absent.lua ."] = "/absent.lua",
    }) do
      local pipe = io.popen(("%s %s 2>&1 </dev/null"):format(quote(SERVICE), words))
      assert.matches(message, pipe:read("a"), 1, true)
      assert.equal(1, select(3, pipe:close()))
    end
  end)
end)
