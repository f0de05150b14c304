---@meta _
-- Loading and saving.

---@class gk
local gk = {}

---@class gk.LoadOptions
---@field device? string
---@field dtype? gk.Dtype for the float tensors
---@field only? string|string[] a prefix, or a list of names
---@field quantized? boolean read each pair of codes and scales as one quantised tensor
---@field strings? boolean read a vector of NumPy's strings as a Lua array of them

---@class gk.SaveOptions
---@field metadata? table<string, string>
---@field shard_bytes? integer for a path that ends in .index.json
---@field compress? boolean for a path that ends in .npz
---@field dry_run? boolean only check that the save could be made

---Reads an npy, npz or safetensors file, a shard index or a checkpoint folder.
---@param path string
---@param options? gk.LoadOptions
---@return any tensors one tensor for npy, else a table of them by name
---@return table<string, string> metadata
function gk.load(path, options) end

---@class gk.StoredEntry
---@field type "tensor"|"sparse"|"layout"|"unknown"
---@field dtype? gk.Dtype as it would load
---@field shape? integer[]
---@field stored_dtype? string as safetensors spells it

---Describes what gk.load would read, from the headers alone.
---@param path string
---@param options? {only: string|string[]?, quantized: boolean?}
---@return any entries a gk.StoredEntry for npy, else a table of them by name
---@return table<string, string> metadata
function gk.inspect(path, options) end

---Writes one tensor as npy, or a table of tensors, sparse tensors and layouts as safetensors.
---A table of tensors goes into npz if the path ends in .npz.
---@param path string
---@param tensors gk.Tensor|table<string, gk.Tensor|gk.Sparse|gk.Layout>
---@param options? gk.SaveOptions
function gk.save(path, tensors, options) end
