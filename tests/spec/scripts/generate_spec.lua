-- scripts/generate.lua, run as a user runs it: by the real program, from another folder.
local gk = require("gk")
local scratch = require("support.scratch")
local support = require("support")
local text = require("support.text")

local SPECIAL = { "<s>", "</s>", "<|im_start|>", "<|im_end|>" }
local CHATML = { ["tokenizer_config.json"] = { chat_template = "<|im_start|>" } }

-- Successors by which a model recites these bytes, and then the token `last`.
local function recital(bytes, last, successors)
  successors = successors or {}
  for i = 1, #bytes do
    successors[bytes:byte(i)] = bytes:byte(i + 1) or last
  end
  return successors
end

support.on_each_device("generate.lua", function(device)
  local path = scratch.folder_per_test()

  local function generate(words)
    return text.output_of(text.run("generate", path(), device, words))
  end

  it("gives the greedy text of the whole logits, under any pattern", function()
    local model = gk.models.load(text.write_model(path("it's %s")), { dtype = "f32" })
    local tokenizer, texts = gk.tokenizer.load(path("it's %s")), {}
    for i, window in ipairs({ 100, 3 }) do
      local ids = text.ids("-a </s> b")
      for _ = 1, 12 do
        local layout = gk.layout.window({ rows = #ids, left = window - 1, right = 0 })
        local logits = model(gk.tensor({ ids }, { dtype = "i32" }), { layout = layout })
        ids[#ids + 1] = logits[1][#ids]:argmax():item()
      end
      texts[i] = tokenizer:decode({ table.unpack(ids, 11) }, { special = false }) .. "\n"
      local pattern = window == 3 and "--pattern=window:3" or "--pattern=causal"
      local words = { "it's %s", "--dtype=f32", "--max-tokens=12", pattern, "--", "-a </s> b" }
      assert.equal(texts[i], generate(words))
    end
    assert.are_not.equal(texts[1], texts[2])
  end)

  it("takes a configuration whose start and end tokens the tokenizer lacks", function()
    local config = { bos_token_id = -1, eos_token_id = 271 }
    text.write_model(path("m"), { config = config, tokenizer = {} })
    local new = gk.models.load(path("m")):generate({ { 97 } }, { max_tokens = 1, temperature = 0 })
    local want = gk.tokenizer.load(path("m")):decode(new[1]) .. "\n"
    assert.equal(want, generate({ "m", "a", "--dtype=f32", "--max-tokens=1" }))
  end)

  it("quantises a model on request, and keeps a quantised one so", function()
    text.write_model(path("m"), { config = { hidden_size = 32, intermediate_size = 32 } })
    local model = gk.models.load(path("m"), { quantize = "mxfp4" })
    model:save(path("q"))
    local new = model:generate({ text.ids("ab") }, { max_tokens = 12, temperature = 0 })[1]
    local want = gk.tokenizer.load(path("m")):decode(new, { special = false }) .. "\n"
    local function written(folder, ...)
      return generate({ folder, "ab", "--dtype=f32", "--max-tokens=12", ... })
    end
    assert.same({ want, want }, { written("m", "--quantize=mxfp4"), written("q") })
    assert.are_not.equal(want, written("m"))
  end)

  it("writes whole characters, and stops at each end token", function()
    local successors = recital("a€b", text.END, recital("cd", 260, recital("ef", text.TURN_END)))
    local files = {
      ["generation_config.json"] = { eos_token_id = { text.END, 260 } },
      ["tokenizer_config.json"] = { eos_token = { content = "<|im_end|>" } },
    }
    text.write_model(path("m"), { successors = successors, files = files })
    for prompt, rest in pairs({ a = "€b\n", c = "d\n", e = "f\n" }) do
      assert.equal(rest, generate({ "m", prompt }))
    end
    local cut = text.run("generate", path(), device, { "m", "a", "--max-tokens", "2" })
    assert.equal("\u{FFFD}\n", cut.out)
    assert.matches("2 tokens after 2, .*stopped by %-%-max%-tokens", cut.err)
  end)

  it("puts one start token before the prompt, if the model has one", function()
    local wants_one = { ["tokenizer_config.json"] = { add_bos_token = true, bos_token = "<s>" } }
    local cases = { { 2 }, { 3, "<s>" }, { 3, nil, wants_one }, { 3, "<s>", wants_one } }
    for i, case in ipairs(cases) do
      local tokenizer = { special = SPECIAL, start = case[2] }
      text.write_model(path("m" .. i), { tokenizer = tokenizer, files = case[3] })
      scratch.write(path("prompt"), "\u{FEFF}a\r\n")
      local words = { "m" .. i, "--prompt-file", "prompt", "--max-tokens=1" }
      assert.matches("after " .. case[1] .. ",", text.run("generate", path(), device, words).err)
    end
  end)

  it("samples as the flags or the folder say, and repeats a seed", function()
    local function sample(...)
      return generate({ "m", "a", "--max-tokens=20", "--dtype=f32", ... })
    end
    text.write_model(path("m"))
    local greedy, drawn = sample(), sample("--seed=1")
    assert.are_not.equal(greedy, drawn)
    assert.equal(drawn, sample("--seed=1", "--temperature=1"))
    assert.are_not.equal(drawn, sample("--seed=2"))
    assert.same({ greedy, greedy }, { sample("--top-k=1"), sample("--top-p=0.001") })
    local warm = sample("--seed=1", "--temperature=3", "--top-k=5")
    gk.json.save(path("m/generation_config.json"), { do_sample = true, temperature = 3, top_k = 5 })
    assert.same({ warm, greedy }, { sample("--seed=1"), sample("--temperature=0") })
    assert.equal(drawn, sample("--seed=1", "--temperature=1", "--top-k=0"))
  end)

  it("holds a conversation until the input ends, or the model's length does", function()
    text.write_model(path("m"), { successors = recital("\nok", text.TURN_END), files = CHATML })
    local words = { "m", "--chat", "--system", "S", "one", input = "\r\n<|im_end|>\r\nthree" }
    local result = text.run("generate", path(), device, words)
    assert.equal("ok\nok\nok\n", text.output_of(result))
    -- The system's turn has 11 tokens, a user's 8 and its text, and an answer 11 and then 4.
    assert.matches("after 33,.*after 66,.*after 94,", result.err)
    result = text.run("generate", path(), device, { "m", "--chat", input = ("hello\n"):rep(9) })
    assert.same({ 1, ("ok\n"):rep(4) }, { result.status, result.out }, result.err)
    assert.matches("has 136 tokens, which leaves no room in the model's length of 128", result.err)
  end)

  it("ends a conversation at Ctrl-C", function()
    text.write_model(path("m"), { successors = recital("\nok", text.TURN_END), files = CHATML })
    local out, status = text.interrupt("generate", path(), device, { "m", "--chat", "Q" }, "^%[")
    assert.matches("^ok\n%b[]\n$", out)
    assert.equal(130, status)
  end)

  it("ends an endless text at Ctrl-C", function()
    local config = { max_position_embeddings = 100000 }
    text.write_model(path("m"), { successors = recital("a\n", ("a"):byte()), config = config })
    local words = { "m", "a", "--max-tokens=90000" }
    local out, status = text.interrupt("generate", path(), device, words, "a")
    assert.is_true(tonumber(out:match("\n%[(%d+) tokens after 2, [^\n]*\n$")) < 90000)
    assert.equal(130, status)
  end)
end)

describe("generate.lua", function()
  local path = scratch.folder_per_test()

  it("has help", function()
    local out = text.output_of(text.run("generate", path(), "cpu", { "--help" }))
    assert.matches("^usage: .*%-%-top%-p.*harmony.*window:N", out)
  end)

  it("ends at the first Ctrl-C while it reads a long prompt", function()
    local config = { max_position_embeddings = 30000, num_hidden_layers = 50 }
    text.write_model(path("m"), { config = config })
    local words = { "m", ("a"):rep(20000), before = "timeout --foreground -s INT 1" }
    local result = text.run("generate", path(), "cpu", words)
    assert.same({ 124, "" }, { result.status, result.out })
  end)

  it("refuses a wrong request before it reads any weight", function()
    local function refuses(message, ...)
      text.assert_refused(message, text.run("generate", path(), "cpu", { ... }))
    end
    text.write_model(path("m"))
    scratch.write(path("m/model.safetensors"), "damaged")
    refuses("model.safetensors", "m", "a")
    refuses("FOLDER is missing")
    refuses("PROMPT is missing", "m")
    refuses('but also got "b"; put words that belong together in quotes', "m", "a", "b")
    refuses("there is no folder org/%s?; gk downloads nothing", "org/%s\27", "a")
    refuses("m/config.json is a file; name the model's folder", "m/config.json", "a")
    refuses(". has no config.json", ".", "a")
    refuses('--top-p must be a number from 0 to 1, got "2"', "m", "a", "--top-p=2")
    refuses("--pattern must be one of causal, window:N, sinks:N:M", "m", "a", "--pattern=nsa")
    refuses("- a %s is not a flag; text that starts with - goes last, after --", "m", "- a %s")
    refuses('--chat takes no value, got "no"', "m", "--chat=no")
    refuses("--system is for a conversation; add --chat", "m", "a", "--system=S")
    refuses("PROMPT is not UTF-8: line 1 has the byte 0xE9", "m", "caf\xE9")
    refuses("2 tokens and 127 more pass the model's length of 128", "m", "a", "--max-tokens=127")
    refuses("m has no chat template, so it seems to be a base model", "m", "--chat")
    refuses("llama3 needs the token <|start_header_id|>", "m", "--chat", "--format=llama3")
    os.remove(path("m/tokenizer.json"))
    refuses("m has no tokenizer.json", "m", "a")
  end)
end)
