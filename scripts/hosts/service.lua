-- The script of service.c. Edit it, or the file that it requires, and send "reload".
local gk = require("gk")
local encode_prompt = require("service_prompt")

local M = { max_tokens = 256, temperature = 0.7, top_p = 0.9 }

local model, tokenizer ---@type gk.Model, gk.Tokenizer

---Runs once, on the main thread. A reload keeps these weights.
---@param folder string
---@return table<string, gk.Tensor>
function M.load(folder)
  return gk.models.load(folder, { progress = false }):state()
end

---Runs in each worker, before its first request. The model gets no weights of its own.
---@param folder string
---@param state table<string, gk.Tensor> read-only
function M.start(folder, state)
  model = gk.nn.skip_init(gk.models.new, folder, { dtype = state["norm.weight"]:dtype() })
  if state["head.weight"] then -- a checkpoint may have its own head, whatever config.json says
    local vocabulary, width = table.unpack(state["head.weight"]:shape())
    model.head = gk.nn.skip_init(gk.nn.Linear, width, vocabulary, { bias = false })
  end
  model:load_state(state, { assign = true })
  tokenizer = gk.tokenizer.load(folder)
end

---@param text string
---@param emit fun(text: string) sends text to the client
function M.generate(text, emit)
  local prompt = encode_prompt(tokenizer, model.stop_tokens, text)
  -- The stream starts at the prompt, since the first token of a text may lose its space.
  local stream = tokenizer:stream({ special = false })
  for _, id in ipairs(prompt) do
    stream:push(id)
  end
  model:generate({ prompt }, {
    max_tokens = math.max(math.min(M.max_tokens, model.max_length - #prompt), 1),
    temperature = M.temperature,
    top_p = M.top_p,
    on_token = function(_, id)
      emit(stream:push(id))
    end,
  })
  emit(stream:finish())
end

return M
