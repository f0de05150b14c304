-- Tiny models with tokenizers, and runs of the scripts that take them.
local assert = require("luassert")
local gk = require("gk")
local lfs = require("lfs")
local scratch = require("support.scratch")
local tokenizers = require("support.tokenizer")

local text = {}

local SCRIPTS = lfs.currentdir() .. "/scripts/"

-- A byte's id is its value, and these follow.
text.START, text.END, text.TURN, text.TURN_END = 256, 257, 258, 259
local SPECIAL = { "<s>", "</s>", "<|im_start|>", "<|im_end|>" }

-- Makes each token's successor the likeliest by far, whatever came before it.
local function plant(model, successors)
  local rows = gk.randn(model.embed.weight:shape())
  model.embed.weight:copy_(rows / (rows ^ 2):mean(2):sqrt():reshape({ -1, 1 }))
  model.head.weight:fill_(0)
  for id, successor in pairs(successors) do
    model.head.weight[successor + 1]:add_(model.embed.weight[id + 1])
  end
  for _, parameter in ipairs(model.blocks[1]:parameters()) do
    parameter.value:fill_(0)
  end
end

-- Writes a Llama of random weights. Options: `config` has other fields, `tokenizer` is as for
-- support.tokenizer, `files` are JSON values by name, and `successors` are ids by id.
function text.write_model(folder, options)
  options = options or {}
  local config = {
    model_type = "llama",
    vocab_size = 272,
    hidden_size = options.successors and 64 or 16,
    intermediate_size = 24,
    num_hidden_layers = options.successors and 1 or 2,
    num_attention_heads = 2,
    max_position_embeddings = 128,
    tie_word_embeddings = not options.successors,
    eos_token_id = text.END,
  }
  for key, value in pairs(options.config or {}) do
    config[key] = value
  end
  gk.seed(options.seed or 1)
  local model = gk.models.new(config, { dtype = "f32" })
  if options.successors then
    plant(model, options.successors)
  else
    for _, parameter in ipairs(model:parameters()) do -- large, so that the context matters
      local shape = parameter.value:shape()
      parameter.value:copy_(#shape > 1 and 0.3 * gk.randn(shape) or gk.ones(shape))
    end
  end
  model:save(folder)
  tokenizers.write(folder, options.tokenizer or { special = SPECIAL, start = "<s>" })
  for name, value in pairs(options.files or {}) do
    gk.json.save(folder .. "/" .. name, value)
  end
  return folder
end

-- The ids of a text, after the start token.
function text.ids(bytes)
  return { text.START, bytes:byte(1, -1) }
end

-- The sum of the losses of ids[first] onwards, from the whole logits of one sequence.
function text.loss_sum(model, ids, first, layout)
  local inputs = gk.tensor({ { table.unpack(ids, 1, #ids - 1) } }, { dtype = "i32" })
  local scores, sum = model(inputs, { layout = layout })[1]:log_softmax():totable(), 0
  for i = first, #ids do
    sum = sum - scores[i - 1][ids[i] + 1]
  end
  return sum
end

-- Runs a script from `folder`. `words` may have the fields `input`, and `before` for shell text.
function text.run(script, folder, device, words)
  local before = ("cd %s && %s"):format(scratch.quote(folder), words.before or "")
  local arguments = { "--device", device, SCRIPTS .. script .. ".lua", table.unpack(words) }
  return scratch.run_gk(arguments, before, words.input)
end

function text.output_of(result)
  assert.equal(0, result.status, result.err)
  return result.out
end

-- The run ended with one line that has `message`, and with no other output.
function text.assert_refused(message, result)
  assert.matches(message, result.err, 1, true)
  assert.matches("^%a+: [^\n]*\n$", result.err)
  assert.same({ 1, "" }, { result.status, result.out })
end

-- The shell's words that start a script.
function text.command(script, device)
  local program, file = scratch.quote(scratch.program()), scratch.quote(SCRIPTS .. script .. ".lua")
  return ("%s --device %s %s"):format(program, device, file)
end

-- Runs a script whose input stays open, and sends it Ctrl-C once a line of its output, errors
-- included, matches `pattern`. Returns all that output, and the status.
function text.interrupt(script, folder, device, words, pattern)
  local command = { text.command(script, device) }
  for i, word in ipairs(words) do
    command[i + 1] = scratch.quote(word)
  end
  local form = "cd %s && mkfifo input && echo $$ && exec %s 0<>input 2>&1"
  local pipe = io.popen(form:format(scratch.quote(folder), table.concat(command, " ")))
  local process, lines = pipe:read("l"), {}
  repeat
    lines[#lines + 1] = pipe:read("L") or error("it has ended: " .. table.concat(lines))
  until lines[#lines]:find(pattern)
  os.execute("sleep 0.1; kill -INT " .. process)
  local out = table.concat(lines) .. pipe:read("a")
  return out, select(3, pipe:close())
end

return text
