-- gk --info: the devices, and the libraries that serve them.
local gk = require("gk")

local LIBRARIES = {
  "gk",
  "gk_lua",
  "lua",
  "edit",
  "jansson",
  "json-c",
  "minizip",
  "png",
  "csv",
  "pcre2-8",
  "utf8proc",
  "gomp",
  "omp",
  "openblas",
  "cuda",
  "cublas",
}

-- A BLAS is loaded by the first GEMM that needs it.
local function try_product(device)
  local worked, problem = pcall(function()
    local x = gk.ones({ 64, 64 }, { device = device })
    gk.matmul(x, x):sum():item()
  end)
  if not worked then
    print(("  no products on %s: %s"):format(device, problem))
  end
end

local function print_devices()
  local cpu = gk.info("cpu")
  print("\nDevices")
  print(("  cpu      %s, %d threads"):format(cpu.model, cpu.processors))
  try_product("cpu")
  for i = 0, cpu.gpus - 1 do
    local found, gpu = pcall(gk.info, "cuda:" .. i)
    local form = "%s, sm_%d, %d multiprocessors, %s kernels"
    local text = found and form:format(gpu.model, gpu.capability, gpu.processors, gpu.path)
    print(("  cuda:%-3d %s"):format(i, text or gpu))
  end
  if cpu.gpus > 0 then
    try_product("cuda")
  else
    print("  no GPU:  " .. cpu.why_no_gpu)
  end
  print("  default: " .. select(2, pcall(gk.device)))
end

local function print_libraries()
  local file, problem = io.open("/proc/self/maps")
  print("\nLibraries")
  if not file then
    return print("  " .. problem)
  end
  local maps = file:read("a")
  file:close()
  for _, name in ipairs(LIBRARIES) do
    local path = maps:match(" (/[^\n]*/lib" .. name:gsub("%-", "%%-") .. "p?[-.%d][^/\n]*)\n")
    if path then
      print(("  %-9s%s"):format(name, path))
    end
  end
end

return function()
  print_devices()
  print_libraries()
end
