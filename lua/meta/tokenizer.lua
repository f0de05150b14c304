---@meta _
-- Text to token ids and back.

---@class gk
---@field tokenizer gk.tokenizer

---Text to token ids and back, by a model's tokenizer.json.
---@class gk.tokenizer
local tokenizer = {}

---Reads a BPE tokenizer. A step or a field that gk lacks is refused by name.
---@param path string a tokenizer.json, or its folder
---@return gk.Tokenizer
function tokenizer.load(path) end

---A vocabulary, and the rules that cut a text into it. `#tokenizer` is its highest id plus 1.
---@class gk.Tokenizer
---@operator len: integer
local Tokenizer = {}

---@class gk.EncodeOptions
---@field special? boolean whether a special token's spelling becomes that token; false by default
---@field added? boolean false makes plain text of every added token, special or not

---The ids of a text, with no start or end token added.
---@param text string UTF-8
---@param options? gk.EncodeOptions
---@return integer[] ids
function Tokenizer:encode(text, options) end

---@class gk.DecodeOptions
---@field special? boolean false leaves special tokens out

---The text of some ids. One that has no token gives no text.
---@param ids integer[]
---@param options? gk.DecodeOptions
---@return string
function Tokenizer:decode(ids, options) end

---Makes a stream, which decodes ids one at a time.
---@param options? gk.DecodeOptions
---@return gk.TextStream
function Tokenizer:stream(options) end

---A token's id, or nil.
---@param token string as the file spells it
---@return integer?
function Tokenizer:id(token) end

---An id's token as the file spells it, or nil.
---@param id integer
---@return string?
function Tokenizer:token(id) end

---The ids that the file puts before and after one text, such as a start token.
---@return integer[] before
---@return integer[] after
function Tokenizer:template() end

---Frees it now. Its streams go on working.
function Tokenizer:free() end

---Decodes ids as they come. Its pieces join to the text that `decode` gives.
---@class gk.TextStream
local TextStream = {}

---Takes an id, and gives the new text in whole characters, which may be "".
---@param id integer
---@return string
function TextStream:push(id) end

---Gives the text that was held back, and starts afresh.
---@return string
function TextStream:finish() end

---Frees it now.
function TextStream:free() end
