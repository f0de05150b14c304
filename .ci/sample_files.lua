-- gk .ci/sample_files.lua FILE...
-- Checks files that NumPy and safetensors wrote. Each holds {{0, 1, 2}, {3, 4, 5}} unless it is
-- listed here, and those named refuse-CAUSE must get a message that names the file and the cause.
local gk = require("gk")

local MATRIX = "2x3: 0 1 2 3 4 5"
local EXPECTED = {
  ["empty-0x3.npy"] = "0x3: ",
  ["scalar-7.npy"] = ": 7",
  ["mixed.safetensors"] = {
    empty = "0x3: ",
    scalar = ": 7",
    matrix = MATRIX,
    mask = "2x3: 0 0 0 1 1 1",
    ["größe/层.0"] = MATRIX,
  },
}

---@param t gk.Tensor
---@param want string
local function check_tensor(t, want)
  local values = {}
  for i, value in ipairs(t:to("f64"):reshape({ t:numel() }):totable()) do
    values[i] = ("%.17g"):format(value)
  end
  local got = table.concat(t:shape(), "x") .. ": " .. table.concat(values, " ")
  assert(got == want, ("got %s, not %s"):format(got, want))
end

---@param path string
local function check_file(path)
  local name = path:match("[^/]*$")
  local cause = name:match("^refuse%-(%a+)")
  local want = EXPECTED[name] or MATRIX
  if cause then
    local loaded, message = pcall(gk.load, path)
    assert(not loaded, "it was loaded")
    local _, path_end = tostring(message):find(path, 1, true)
    assert(path_end and tostring(message):find(cause, path_end, true), message)
  elseif type(want) == "table" then
    local tensors = gk.load(path)
    for key, text in pairs(want) do
      check_tensor(assert(tensors[key], key .. " is missing"), text)
    end
  else
    check_tensor(gk.load(path), want)
  end
end

local failed = 0
for _, path in ipairs(arg) do
  local ok, message = pcall(check_file, path)
  if not ok then
    failed = failed + 1
    print(("FAIL %s: %s"):format(path, message))
  end
end
print(("files: %d passed, %d failed"):format(#arg - failed, failed))
os.exit(failed == 0 and #arg > 0)
