-- The text that train_lm.lua learns from: a user's file, or the project's own docs and sources.
local gk = require("gk")

local corpus = {}

---@class lm.Corpus
---@field name string
---@field train gk.Tensor u8, on the default device
---@field held_out gk.Tensor the last tenth
---@field entropy number of the bytes' frequencies, in nats
---@field hash string tells one text from another

local LEAST_BYTES = 1000
local BYTES_PER_COPY = 65536

-- Standard Lua cannot list a folder, so the files are named here. Any that has gone is passed over.
-- They end with C, as most of them are, so that the held-out part is like the rest.
local PROJECT_FILES = {
  { "%s.md", "README" },
  { "docs/%s.md", "tutorial tensors runtime modules moe files cli" },
  { "docs/ops/%s.md", "elementwise indexing matmul routing rowwise" },
  { "scripts/%s.lua", "train_lm lm/batches lm/checkpoint lm/cli lm/model lm/sample lm/step" },
  { "lua/gk/%s.lua", "capture check gradcheck op optim state text time" },
  { "lua/gk/nn/%s.lua", "common embedding grouped_linear linear module moe sequential" },
  { "core/include/gk/%s.h", "context elementwise files groups optim products routing tensor" },
  { "kernels/cuda/%s.cu", "copy device elementwise experts groups norm reduce softmax sort topk" },
  { "kernels/cpu/%s.c", "copy elementwise experts groups indexing matmul norm reduce softmax" },
  { "lua/bind/%s.c", "args binding elementwise groups handle json load protocol runtime save" },
  { "lua/bind/%s.c", "scope table tensor" },
  { "core/io/%s.c", "file json npy reader safetensors save shards transfer types" },
  { "core/runtime/%s.c", "allocator backward check context device graph memory op saved shape" },
  { "core/runtime/%s.c", "tensor timer view" },
  { "core/ops/%s.c", "binary cat copy cross_entropy dispatch fill gather group matmul moe norm" },
  { "core/ops/%s.c", "optim random reduce route scatter softmax topk unary" },
}

---@return string? bytes
---@return string? problem
local function read_file(path)
  local file, problem = io.open(path, "rb")
  if not file then
    return nil, problem
  end
  local bytes, cause = file:read("a")
  file:close()
  return bytes, cause and path .. ": " .. cause
end

local function read_project(root)
  local parts = {}
  for _, group in ipairs(PROJECT_FILES) do
    for name in group[2]:gmatch("%S+") do
      parts[#parts + 1] = read_file(root .. "/" .. group[1]:format(name))
    end
  end
  if #parts == 0 or not read_file(root .. "/CMakeLists.txt") then
    error(("gk's docs and sources are not in %s; name a text file"):format(root))
  end
  return table.concat(parts)
end

local function entropy_of(counts, total)
  local entropy = 0
  for byte = 0, 255 do
    local share = (counts[byte] or 0) / total
    entropy = share > 0 and entropy - share * math.log(share) or entropy
  end
  return entropy
end

---Goes piece by piece, since a byte in a Lua array takes 16.
---@return gk.Tensor bytes
---@return number entropy
---@return string hash
local function digest(text)
  local bytes, counts, hash = gk.empty({ #text }, { dtype = "u8" }), {}, 0
  for first = 1, #text, BYTES_PER_COPY do
    local piece = { text:byte(first, first + BYTES_PER_COPY - 1) }
    bytes:narrow(1, first, #piece):copy_(piece)
    for _, byte in ipairs(piece) do
      counts[byte], hash = (counts[byte] or 0) + 1, hash * 257 + byte + 1
    end
  end
  return bytes, entropy_of(counts, #text), ("%016x"):format(hash)
end

---@param path string? of any file; nil for the project's own text
---@param root string the project's folder
---@return lm.Corpus
function corpus.read(path, root)
  local name = path or "gk's docs and sources"
  local text = path and assert(read_file(path)) or read_project(root)
  if #text < LEAST_BYTES then
    local size = #text == 0 and "is empty" or ("has only %d bytes"):format(#text)
    error(("%s %s; training needs at least %d bytes"):format(name, size, LEAST_BYTES))
  end
  local bytes, entropy, hash = digest(text)
  local kept = math.ceil(#text * 0.9)
  return {
    name = name,
    train = bytes:narrow(1, 1, kept),
    held_out = bytes:narrow(1, kept + 1, #text - kept),
    entropy = entropy,
    hash = hash,
  }
end

return corpus
