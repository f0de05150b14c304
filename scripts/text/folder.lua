-- A model's folder, as Hugging Face's client leaves it. Opening one reads all but the weights, so
-- that a script can refuse a wrong request before it waits for those.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local fail = dofile(here .. "/../lib/console.lua").fail
local files = dofile(here .. "/files.lua")

---@class text.Folder
---@field path string
---@field tokenizer gk.Tokenizer
---@field start integer[] the ids before every text
---@field bos string? the spelling of the start token
---@field eos string? and of the end token
---@field stop_tokens integer[] the tokenizer's end token, and the model's
---@field max_length integer
---@field is_quantized boolean whether config.json says so
---@field generation table generation_config.json
---@field template string? the chat template
local Folder = {}
Folder.__index = Folder

---@return table
local function read_settings(path)
  local settings = files.exists(path) and gk.json.load(path, { omit_null = true }) or {}
  return type(settings) == "table" and settings or fail("%s must hold a JSON object", path)
end

---A token in tokenizer_config.json is its spelling, or an object with that.
---@return string?
local function spelling(token)
  token = type(token) == "table" and token.content or token
  return type(token) == "string" and token or nil
end

---@return string?
local function read_template(path, settings)
  if files.exists(path .. "/chat_template.jinja") then
    return files.read_text(path .. "/chat_template.jinja")
  end
  local template = settings.chat_template
  for _, entry in ipairs(type(template) == "table" and template or {}) do
    template = type(entry) == "table" and entry.name == "default" and entry.template or template
  end
  return type(template) == "string" and template or nil
end

---A configuration may give -1 for none, or an id that the tokenizer lacks.
---@param tokenizer gk.Tokenizer
---@param id integer?
---@return string?
local function token_of(tokenizer, id)
  return id and id >= 0 and id < #tokenizer and tokenizer:token(id) or nil
end

local function check_is_model(path)
  if not files.exists(path) then
    fail("there is no folder %s; gk downloads nothing, so fetch the model first", path)
  elseif not files.exists(path .. "/.") then
    fail("%s is a file; name the model's folder, which has config.json", path)
  end
  for _, name in ipairs({ "config.json", "tokenizer.json" }) do
    if not files.exists(path .. "/" .. name) then
      fail("%s has no %s, which a model's folder needs", path, name)
    end
  end
end

---@param path string
---@return text.Folder
function Folder.open(path)
  check_is_model(path)
  local outline = gk.nn.skip_init(gk.models.new, path)
  local tokenizer = gk.tokenizer.load(path)
  local settings = read_settings(path .. "/tokenizer_config.json")
  local bos, eos = spelling(settings.bos_token), spelling(settings.eos_token)
  local start = tokenizer:template()
  if #start == 0 and settings.add_bos_token == true and bos then
    start = { tokenizer:id(bos) }
  end
  local stop_tokens = { table.unpack(outline.stop_tokens) }
  if eos and tokenizer:id(eos) then
    table.insert(stop_tokens, 1, tokenizer:id(eos))
  end
  local bos_id = start[1] or math.tointeger(outline.config.bos_token_id)
  return setmetatable({
    path = path,
    tokenizer = tokenizer,
    start = start,
    bos = bos or token_of(tokenizer, bos_id),
    eos = eos or token_of(tokenizer, stop_tokens[1]),
    stop_tokens = stop_tokens,
    max_length = outline.max_length,
    is_quantized = (outline.config.quantization_config or gk.json.null) ~= gk.json.null,
    generation = read_settings(path .. "/generation_config.json"),
    template = read_template(path, settings),
  }, Folder)
end

---The ids of plain text, after the start token if the model has one.
---@param text string
---@return integer[]
function Folder:encode(text)
  local ids = self.tokenizer:encode(text)
  return table.move(ids, 1, #ids, #self.start + 1, { table.unpack(self.start) })
end

---The value of --context.
---@param given integer?
---@param default integer which the model may shorten
---@return integer
function Folder:context(given, default)
  if given and given > self.max_length then
    fail("--context is %d, but the model takes at most %d tokens", given, self.max_length)
  elseif given and given <= #self.start then
    fail("--context is %d, which leaves no room after the start token", given)
  end
  return given or math.min(default, self.max_length)
end

---@param options gk.ModelLoadOptions
---@return gk.Model model
---@return string weights their size and formats, such as "1385.6 MB of weights in bf16 and fp8"
function Folder:load(options)
  local model, bytes, formats = gk.models.load(self.path, options), 0, {}
  for _, t in pairs(model:state()) do
    bytes = bytes + t:nbytes()
    formats[t:dtype():gsub("_rows$", "")] = true
  end
  if options.fp8 and not formats.fp8 then
    fail("--fp8-activations is for FP8 weights, and the model has none; add --quantize fp8")
  end
  local names = { options.dtype }
  for _, format in ipairs({ "fp8", "mxfp4" }) do
    names[#names + 1] = formats[format] and format or nil
  end
  return model, ("%.1f MB of weights in %s"):format(bytes / 1e6, table.concat(names, " and "))
end

return Folder
