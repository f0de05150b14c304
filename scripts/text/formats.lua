-- The turn marks of each family of chat models. A folder's chat template is Jinja, which is never
-- run: its text only tells the family, and which of the family's variants it is.

---In the strings, {text} is a message, {bos} and {eos} are the tokenizer's start and end tokens,
---and {date FORMAT} is the day as os.date writes it.
---@class text.Format
---@field name string for --format
---@field sign string in a chat template of this family, and of none after it in the list
---@field marks string[] the tokens that it is written with
---@field ends? string[] tokens that end an answer, beside the model's. The first one tells a chat
---model from a base model
---@field start? string before the first turn; a template decides whether it is {bos}
---@field preface? string after that, in every conversation
---@field system string
---@field default_system? string
---@field user string
---@field system_in_user? boolean the system prompt is a part of the first user's turn
---@field opening string of the assistant's turn
---@field answer string the rest of that turn, which the model writes
---@field after? string between an answer and the next turn
---@field last_answer? string for the end of a conversation; {thoughts} are the model's reasoning
---@field thoughtful_answer? string the same, if there are thoughts
---@field cue? string after the opening, when the model is to answer
---@field no_thinking? {cue: string?, user: string?} what changes if it is to answer at once
---@field trims? table<string, boolean> the roles whose messages lose the spaces around them
---@field has_channels? boolean
---@field adapt? fun(format: text.Format, template: string) makes it the template's variant

---@param text string
---@param part string
---@return boolean
local function has(text, part)
  return text:find(part, 1, true) ~= nil
end

local ALL_ROLES = { system = true, user = true, assistant = true }

local GRANITE_SYSTEM = "Knowledge Cutoff Date: April 2024.\nToday's Date: {date %B %d, %Y}.\n"
  .. "You are Granite, developed by IBM. You are a helpful AI assistant."

local HARMONY_SYSTEM = "You are ChatGPT, a large language model trained by OpenAI.\n"
  .. "Knowledge cutoff: 2024-06\nCurrent date: {date %Y-%m-%d}\n\nReasoning: medium\n\n"
  .. "# Valid channels: analysis, commentary, final. Channel must be included for every message."

---@type text.Format[]
return {
  {
    name = "chatml",
    sign = "<|im_start|>",
    marks = { "<|im_start|>", "<|im_end|>" },
    ends = { "<|im_end|>" },
    system = "<|im_start|>system\n{text}<|im_end|>\n",
    user = "<|im_start|>user\n{text}<|im_end|>\n",
    opening = "<|im_start|>assistant\n",
    answer = "{text}<|im_end|>",
    after = "\n",
    adapt = function(format, template)
      format.default_system = template:match("<|im_start|>system\n([^{}<+~]+)<|im_end|>")
      if has(template, "</think>") then -- Qwen3
        format.last_answer = "<think>\n{thoughts}\n</think>\n\n{text}<|im_end|>"
        format.cue = has(template, "assistant\n<think>\n") and "<think>\n" or nil
        format.no_thinking = has(template, "enable_thinking")
            and { cue = "<think>\n\n</think>\n\n" }
          or nil
      end
    end,
  },
  {
    name = "llama3",
    sign = "<|start_header_id|>",
    marks = { "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>" },
    ends = { "<|eot_id|>" },
    start = "{bos}",
    system = "<|start_header_id|>system<|end_header_id|>\n\n{text}<|eot_id|>",
    user = "<|start_header_id|>user<|end_header_id|>\n\n{text}<|eot_id|>",
    opening = "<|start_header_id|>assistant<|end_header_id|>\n\n",
    answer = "{text}<|eot_id|>",
    trims = ALL_ROLES,
    adapt = function(format, template)
      if has(template, "Cutting Knowledge Date") then -- from Llama 3.1 on
        local today = has(template, "strftime_now") and "{date %d %b %Y}" or "26 Jul 2024"
        local dates = "Cutting Knowledge Date: December 2023\nToday Date: " .. today .. "\n\n"
        format.system = format.system:gsub("{text}", { ["{text}"] = dates .. "{text}" })
        format.default_system = ""
      end
    end,
  },
  {
    name = "llama2",
    sign = "<<SYS>>",
    marks = {},
    system = "<<SYS>>\n{text}\n<</SYS>>\n\n",
    system_in_user = true,
    user = "{bos}[INST] {text} [/INST]",
    opening = "",
    answer = " {text} {eos}",
    trims = { user = true, assistant = true },
    adapt = function(format)
      format.start = "" -- each of the user's turns has the start token
    end,
  },
  {
    name = "mistral",
    sign = "[INST]",
    marks = {},
    start = "{bos}",
    system = "{text}\n\n",
    system_in_user = true,
    user = " [INST] {text} [/INST]",
    opening = "",
    answer = " {text}{eos}",
    adapt = function(format, template) -- each release has its spaces elsewhere
      local before = template:match("['\"]( ?%[INST%] ?)['\"]") or " [INST] "
      format.user = before .. "{text}" .. (template:match("['\"]( ?%[/INST%])") or " [/INST]")
      format.answer = (template:find("['\"] ['\"] *%+ *message") and " " or "") .. "{text}{eos}"
    end,
  },
  {
    name = "granite",
    sign = "<|start_of_role|>",
    marks = { "<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>" },
    system = "<|start_of_role|>system<|end_of_role|>{text}<|end_of_text|>\n",
    user = "<|start_of_role|>user<|end_of_role|>{text}<|end_of_text|>\n",
    opening = "<|start_of_role|>assistant<|end_of_role|>",
    answer = "{text}<|end_of_text|>",
    after = "\n",
    adapt = function(format, template)
      format.default_system = has(template, "Cutoff Date: April 2024") and GRANITE_SYSTEM or nil
    end,
  },
  {
    name = "glm",
    sign = "[gMASK]<sop>",
    marks = { "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>" },
    ends = { "<|user|>", "<|observation|>" },
    preface = "[gMASK]<sop>",
    system = "<|system|>\n{text}",
    user = "<|user|>\n{text}",
    opening = "<|assistant|>",
    answer = "\n<think></think>\n{text}<|user|>", -- the next turn's mark ends it
    last_answer = "\n<think>{thoughts}</think>\n{text}<|user|>",
    no_thinking = { user = "<|user|>\n{text}/nothink", cue = "\n<think></think>" },
    trims = { assistant = true },
  },
  {
    name = "tulu",
    sign = "<|user|>\n",
    marks = {},
    start = "{bos}",
    system = "<|system|>\n{text}\n",
    user = "<|user|>\n{text}\n",
    opening = "<|assistant|>\n",
    answer = "{text}{eos}",
    after = "\n",
    adapt = function(format, template)
      if has(template, "<|user|>\n' + message['content'] + eos_token") then -- Zephyr, TinyLlama
        format.system, format.user = "<|system|>\n{text}{eos}\n", "<|user|>\n{text}{eos}\n"
      end
    end,
  },
  {
    name = "deepseek",
    sign = "<｜User｜>",
    marks = { "<｜User｜>", "<｜Assistant｜>" },
    start = "{bos}",
    system = "{text}",
    user = "<｜User｜>{text}",
    opening = "<｜Assistant｜>",
    answer = "{text}{eos}",
    adapt = function(format, template)
      if has(template, "{{'</think>'}}") then -- V3.1
        format.opening = "<｜Assistant｜></think>"
      elseif has(template, "<｜Assistant｜><think>\n") then -- R1
        format.cue = "<think>\n"
        format.thoughtful_answer = "<think>\n{thoughts}\n</think>\n\n{text}{eos}"
      end
    end,
  },
  {
    name = "harmony",
    sign = "<|channel|>",
    marks = { "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>" },
    ends = { "<|return|>", "<|call|>" },
    preface = "<|start|>system<|message|>" .. HARMONY_SYSTEM .. "<|end|>",
    system = "<|start|>developer<|message|># Instructions\n\n{text}\n\n<|end|>",
    user = "<|start|>user<|message|>{text}<|end|>",
    opening = "<|start|>assistant",
    answer = "<|channel|>final<|message|>{text}<|end|>",
    last_answer = "<|channel|>final<|message|>{text}<|return|>",
    thoughtful_answer = "<|channel|>analysis<|message|>{thoughts}<|end|>"
      .. "<|start|>assistant<|channel|>final<|message|>{text}<|return|>",
    has_channels = true,
  },
}
