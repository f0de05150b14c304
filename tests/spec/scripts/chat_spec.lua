-- The turn marks of scripts/text/chat.lua.
local gk = require("gk")
local scratch = require("support.scratch")
local tokenizers = require("support.tokenizer")

local Chat = dofile("scripts/text/chat.lua")

local SPECIAL = {}
for mark in
  ([[<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|>
  <|start_of_role|> <|end_of_role|> <|end_of_text|> [gMASK] <sop> <|system|> <|user|> <|assistant|>
  <|start|> <|channel|> <|message|> <|end|> <|return|>]]):gmatch("%S+")
do
  SPECIAL[#SPECIAL + 1] = mark
end
-- These are not special, as in real files.
local ADDED = { "<think>", "</think>", "<｜User｜>", "<｜Assistant｜>" }
local MERGES = { { " ", "Q" }, { " ", "A" }, { " ", "[" } } -- these span parts
local TIME = os.time({ year = 2025, month = 3, day = 4 })

local function talk(...)
  local messages, roles = {}, { S = "system", Q = "user", A = "assistant" }
  for i, content in ipairs({ ... }) do
    messages[i] = { role = roles[content:match("[SQA]")], content = content }
  end
  return messages
end

describe("a conversation", function()
  local path = scratch.folder_per_test()
  local tokenizer
  before_each(function()
    tokenizers.write(path(), { special = SPECIAL, added = ADDED, merges = MERGES })
    tokenizer = gk.tokenizer.load(path())
  end)

  local function chat_of(template, options, stop_tokens)
    local folder = { path = "m", tokenizer = tokenizer, bos = "<s>", eos = "</s>" }
    folder.template, folder.stop_tokens = template, stop_tokens or {}
    options = options or {}
    options.time = TIME
    return Chat.new(folder, options)
  end

  local function assert_spells(want, ids)
    assert.equal(want, tokenizer:decode(ids))
    assert.same(tokenizer:encode(want, { special = true }), ids)
  end

  local function scored_texts(document)
    local texts = {}
    for i = 1, #document.scored, 2 do
      local first, last = document.scored[i], document.scored[i + 1]
      texts[#texts + 1] = tokenizer:decode({ table.unpack(document.ids, first, last) })
    end
    return texts
  end

  local FINAL = "<|channel|>final<|message|>"
  -- What a template has, the prompt after four messages, and the answers that are scored.
  local FAMILIES = {
    chatml = {
      "<|im_start|>",
      "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n"
        .. "A1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n",
      { "A1<|im_end|>", "A2<|im_end|>" },
    },
    llama3 = {
      "bos_token <|start_header_id|>",
      ("<s>(system)S$(user)Q1$(assistant)A1$(user)Q2$(assistant)")
        :gsub("%((%a+)%)", "<|start_header_id|>%1<|end_header_id|>\n\n")
        :gsub("%$", "<|eot_id|>"),
      { "A1<|eot_id|>", "A2<|eot_id|>" },
    },
    llama2 = {
      "bos_token [INST] <<SYS>>",
      "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ1 [/INST] A1 </s><s>[INST] Q2 [/INST]",
      { " A1 </s>", " A2 </s>" },
    },
    mistral = {
      "bos_token ' [INST] ' ' [/INST]' ' ' + message",
      "<s> [INST] S\n\nQ1 [/INST] A1</s> [INST] Q2 [/INST]",
      { " A1</s>", " A2</s>" },
    },
    granite = {
      "<|start_of_role|>",
      ("(system)S$(user)Q1$(assistant)A1$(user)Q2$(assistant)")
        :gsub("%((%a+)%)", "<|start_of_role|>%1<|end_of_role|>")
        :gsub("%$", "<|end_of_text|>\n"),
      { "A1<|end_of_text|>", "A2<|end_of_text|>" },
    },
    glm = {
      "[gMASK]<sop> <|user|>\n",
      "[gMASK]<sop><|system|>\nS<|user|>\nQ1<|assistant|>\n<think></think>\nA1<|user|>\nQ2"
        .. "<|assistant|>",
      { "\n<think></think>\nA1<|user|>", "\n<think></think>\nA2<|user|>" },
    },
    tulu = {
      "bos_token '<|user|>\\n'",
      "<s><|system|>\nS\n<|user|>\nQ1\n<|assistant|>\nA1</s>\n<|user|>\nQ2\n<|assistant|>\n",
      { "A1</s>", "A2</s>" },
    },
    deepseek = {
      "bos_token <｜User｜>",
      "<s>S<｜User｜>Q1<｜Assistant｜>A1</s><｜User｜>Q2<｜Assistant｜>",
      { "A1</s>", "A2</s>" },
    },
    harmony = {
      "<|channel|>",
      "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        .. "Knowledge cutoff: 2024-06\nCurrent date: 2025-03-04\n\nReasoning: medium\n\n"
        .. "# Valid channels: analysis, commentary, final. "
        .. "Channel must be included for every message.<|end|>"
        .. "<|start|>developer<|message|># Instructions\n\nS\n\n<|end|>"
        .. ("<|start|>user<|message|>Q1<|end|><|start|>assistant" .. FINAL .. "A1<|end|>")
        .. "<|start|>user<|message|>Q2<|end|><|start|>assistant",
      { FINAL .. "A1<|end|>", FINAL .. "A2<|return|>" },
    },
  }

  for _, name in ipairs(Chat.FORMATS) do
    it("is written and scored in the marks of " .. name, function()
      local template, prompt, answers = table.unpack(FAMILIES[name])
      for _, chat in ipairs({ chat_of(template), chat_of(nil, { format = name }) }) do
        assert_spells(prompt, chat:prompt(talk("S", "Q1", "A1", "Q2")))
        assert.same(answers, scored_texts(chat:document(talk("S", "Q1", "A1", "Q2", "A2"))))
      end
    end)

    it("keeps as text what a message spells, in " .. name, function()
      local chat = chat_of(nil, { format = name })
      local words = { "{text}", "{eos}", "%1", "\n", " ", "<", "|>", "é", table.unpack(SPECIAL) }
      table.move(ADDED, 1, name == "deepseek" and 4 or 2, #words + 1, words)
      local function marks_of(ids)
        local marks = {}
        for _, id in ipairs(ids) do
          marks[#marks + 1] = id >= 256 + #MERGES and id or nil
        end
        return marks
      end
      local plain = chat:prompt(talk("S", "Q1"))
      math.randomseed(7)
      for _ = 1, 30 do
        local noise = ""
        for _ = 1, math.random(6) do
          noise = noise .. words[math.random(#words)]
        end
        local ids = chat:prompt(talk("S", "Q" .. noise .. "1"))
        assert.same(marks_of(plain), marks_of(ids), noise)
        local want = tokenizer:decode(plain):gsub("Q1", { Q1 = "Q" .. noise .. "1" })
        assert.equal(want, tokenizer:decode(ids))
      end
    end)
  end

  it("gets no further spaces from a tokenizer that puts one before each text", function()
    local contents = tokenizers.contents({ special = SPECIAL })
    local vocab = contents.model.vocab
    vocab["▁"], vocab["Ġ"], vocab["\n"], vocab["Ċ"] = 32, nil, 10, nil
    local step =
      { type = "Metaspace", replacement = "▁", prepend_scheme = "first", split = false }
    contents.pre_tokenizer, contents.decoder = step, step
    gk.json.save(path("tokenizer.json"), contents)
    tokenizer = gk.tokenizer.load(path())
    local chat = chat_of(nil, { format = "llama2" })
    assert_spells("<s>[INST] Q [/INST] A </s><s>[INST] Q [/INST]", chat:prompt(talk("Q", "A", "Q")))
    local want = { tokenizer:id("<s>"), ("[INST] Q</s> [/INST]"):byte(1, -1) }
    assert.same(want, chat:prompt(talk("Q</s>")))
  end)

  it("has the template's default system prompt, unless it has its own", function()
    local smol = chat_of("{{ '<|im_start|>system\\nI\\'m small.<|im_end|>\\n' }}")
    local rest = "<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert_spells("<|im_start|>system\nI'm small." .. rest, smol:prompt(talk("Q")))
    assert_spells("<|im_start|>system\nS" .. rest, smol:prompt(talk("S", "Q")))
    local none = chat_of("'<|im_start|>system\\n' + content + '<|im_end|>'")
    assert_spells(rest:match("\n(.*)"), none:prompt(talk("Q")))

    local granite = chat_of("<|start_of_role|> Knowledge Cutoff Date: April 2024.")
    assert.matches("Date: March 04, 2025.\nYou are", tokenizer:decode(granite:prompt(talk("Q"))))
    local llama = chat_of("<|start_header_id|> Cutting Knowledge Date strftime_now")
    assert.matches("Date: 04 Mar 2025\n\nS<", tokenizer:decode(llama:prompt(talk(" S ", "Q"))))
  end)

  it("keeps only the thoughts of its last answer", function()
    local template, thought = "<|im_start|> </think> enable_thinking", "<think>\nhm\n</think>\n\nA"
    assert.same(
      { "A<|im_end|>", thought .. "<|im_end|>" },
      scored_texts(chat_of(template):document(talk("Q", thought, "Q", thought)))
    )
    local hasty = chat_of(template, { no_thinking = true }):prompt(talk("Q"))
    assert.matches("assistant\n<think>\n\n</think>\n\n$", tokenizer:decode(hasty))
    local eager = chat_of("'<|im_start|>assistant\\n<think>\\n' </think>")
    assert.matches("assistant\n<think>\n$", tokenizer:decode(eager:prompt(talk("Q"))))
    assert.equal("<think>\n", select(2, eager:reader()))
    assert.error_matches(function()
      chat_of("<|channel|>", { no_thinking = true })
    end, "always thinks")
  end)

  it("shows harmony's analysis as thoughts, and can learn it again", function()
    local chat = chat_of(nil, { format = "harmony" })
    local answer = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant" .. FINAL .. "Aé"
    local reader, shown = chat:reader()
    for _, id in ipairs(tokenizer:encode(answer, { special = true })) do
      shown = shown .. reader:push(id)
    end
    assert.equal("<think>\nhm\n</think>\n\nAé", shown .. reader:finish())
    assert.same({ answer .. "<|return|>" }, scored_texts(chat:document(talk("Q", shown))))
    assert.same({ tokenizer:id("<|return|>") }, chat.stop_tokens)
  end)

  it("takes its format from an end token, and refuses a base model", function()
    assert.equal("llama3", chat_of(nil, nil, { tokenizer:id("<|eot_id|>") }).format.name)
    assert.error_matches(function()
      chat_of(nil, nil, { tokenizer:id("</s>") })
    end, "m has no chat template, so it seems to be a base model")
    assert.error_matches(function()
      chat_of("<start_of_turn>")
    end, "is of no known family; %-%-format names the turn marks: chatml, ")
  end)
end)
