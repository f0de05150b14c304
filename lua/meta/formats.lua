---@meta _
-- Tables, JSON and pictures. The parts of gk.json that write are in lua/gk/json.lua.

---@class gk
---@field csv gk.csv
---@field json gk.json
---@field png gk.png

---Tables of numbers and labels, as spreadsheets save them.
---@class gk.csv
local csv = {}

---@class gk.CsvLoadOptions
---@field columns? (string|integer)[] the ones to load, by name or by position in the file
---@field labels? (string|integer)[] columns to read as labels, whatever they hold
---@field missing? string[] the texts for no value, in place of NA and its kin
---@field dtype? "f32"|"f64"|"i32"|"i64" f32 by default
---@field device? string
---@field delimiter? string
---@field decimal? "."|","
---@field encoding? string as iconv names it, such as "windows-1252"; UTF-8 by default
---@field header? boolean
---@field skip? integer the lines above the table and its header
---@field rows? integer the most rows of values to read
---@field lines? boolean also give the line of the file at which each row starts

---@class gk.CsvColumn
---@field name? string if the file has a header
---@field position? integer in the file, from 1
---@field labels? string[] for a column of labels: code k stands for labels[k + 1]

---Reads a table as one matrix. Labels become codes from 0, and missing values NaN. It finds the
---delimiter, the decimal mark and the header, or fails with the option that settles them.
---@param path string
---@param options? gk.CsvLoadOptions
---@return gk.Tensor values [rows, columns]
---@return gk.CsvColumn[] columns
---@return integer[] lines if the option asks for them
function csv.load(path, options) end

---@class gk.CsvSaveOptions
---@field columns? (string|gk.CsvColumn)[] names for a header, or the columns of gk.csv.load
---@field delimiter? string "," by default, or ";" beside a decimal comma
---@field decimal? "."|","

---Writes a matrix, or a vector as one column.
---@param path string
---@param x gk.Tensor
---@param options? gk.CsvSaveOptions
function csv.save(path, x, options) end

---@class gk.json
---@field null userdata stands for JSON's null. Like any value but nil and false, it counts as true
local json = {}

---@class gk.JsonReadOptions
---@field omit_null? boolean leave out the members of objects that are null, so that they read as nil

---The value of a JSON text.
---```lua
---gk.json.decode('{"sizes": [1, 2.5]}').sizes[2] --> 2.5
---```
---@param text string
---@param options? gk.JsonReadOptions
---@return any
function json.decode(text, options) end

---The value of a JSON file.
---@param path string
---@param options? gk.JsonReadOptions
---@return any
function json.load(path, options) end

---Pictures of tensors and sparse tensors.
---@class gk.png
local png = {}

---@class gk.PngOptions
---@field mode? "heatmap"|"hwc"|"chw" a heat map, unless x is [height, width, 3 or 4]
---@field min? number the value at one end of the colours
---@field max? number the value at the other
---@field colormap? "sequential"|"diverging"|"gray" diverging if the values have both signs
---@field size? integer the most pixels along a side; 1024 for a heat map, an image's own otherwise
---@field reduce? "absmax"|"mean" what a pixel shows of several elements

---Draws matrices as heat maps, or images as they are. Leading axes become panels. Absent elements
---are gray, NaN is magenta, infinity red and its negative cyan.
---@param path string
---@param x gk.Tensor|gk.Sparse
---@param options? gk.PngOptions
---@return number min the value at one end of the colours
---@return number max the value at the other
function png.save(path, x, options) end
