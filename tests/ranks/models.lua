-- Whole models with their experts divided among the ranks, against one process. The ranks must
-- share the folder for temporary files.
local t, here = ...
local gk = require("gk")
local models = dofile(here .. "/../support/models.lua")
local dist = gk.dist

local last = gk.tensor(dist.local_rank(), { dtype = "i64", device = "cpu" })
if dist.all_reduce(last, { reduce = "max" }):item() < dist.size() - 1 then
  return dist.rank() == 0 and print("skipped the models: the ranks are on several machines")
end

local DIVIDED = { parallel = "experts" }

local function assert_same_state(got, want)
  local state = got:state()
  for name, whole in pairs(want:state()) do
    local is_divided = name:find("mlp%.up[^.]*$") or name:find("mlp%.down[^.]*$")
    t.close(state[name], is_divided and whole:narrow(1, dist.share(#whole)) or whole)
  end
end

---A new folder's path, which rank 0 chooses and, when the result is closed, removes.
local function shared_folder()
  local name = dist.rank() == 0 and os.tmpname() or ""
  local bytes = gk.tensor({ name:byte(1, -1) }, { dtype = "i64", device = "cpu" })
  name = string.char(table.unpack(dist.all_gather(bytes):totable()))
  local function remove()
    if dist.rank() == 0 then
      for _, file in ipairs({ "/config.json", "/model.safetensors", "" }) do
        os.remove(name .. "-model" .. file)
      end
      os.remove(name)
    end
  end
  return name .. "-model", name, setmetatable({}, { __close = remove })
end

-- By expert, fused and rearranged; and with fewer experts than ranks.
for _, case in ipairs({
  { "glm4_moe" },
  { "gpt_oss" },
  { "granitemoe", { num_local_experts = 1, num_experts_per_tok = 1 } },
}) do
  t.case("a divided " .. case[1] .. " is drawn, saved, loaded and run as a whole one", function()
    local folder, file, removal = shared_folder()
    local _ <close> = removal
    local whole, divided = models.new(case[1], case[2]), models.new(case[1], case[2], DIVIDED)
    assert_same_state(divided, whole)
    divided:save(folder)
    local stored = gk.models.load(folder):state()
    for name, want in pairs(whole:state()) do
      t.close(stored[name], want)
    end
    local loaded, ids = gk.models.load(folder, DIVIDED), gk.randint(50, { 2, 5 })
    assert_same_state(loaded, whole)
    t.close(loaded(ids), whole(ids), 1e-4)
    local prompts, options =
      { { 1, 2, 3 }, { 4 }, { 5, 6 } }, { max_tokens = 8, seed = 1, max_batch = 2 }
    t.close(
      gk.tensor(loaded:generate(prompts, options)),
      gk.tensor(whole:generate(prompts, options))
    )
    t.refuses(dist.rank() == 0 and "not a folder" or "failed on rank 0", loaded.save, loaded, file)
  end)
end

for _, case in ipairs({ { "qwen3_moe", "fp8" }, { "gpt_oss", "fp8" }, { "gpt_oss", "mxfp4" } }) do
  t.case(("a divided %s in %s is saved, loaded and run"):format(case[1], case[2]), function()
    local folder, _, removal = shared_folder()
    local _ <close> = removal
    local fields, ids = { hidden_size = 32, intermediate_size = 32 }, { { 1, 2, 3, 4, 5 } }
    local whole = models.new(case[1], fields):quantize(case[2])
    models.new(case[1], fields, DIVIDED):quantize(case[2]):save(folder)
    t.close(gk.models.load(folder)(ids), whole(ids), 1e-6)
    local loaded = gk.models.load(folder, DIVIDED)
    dist.broadcast_parameters(loaded:parameters())
    t.close(loaded(ids), whole(ids), 1e-4)
    local gathered = dist.gather_state(loaded:state())
    if gathered then
      t.close(gk.dequantize(gathered["blocks.1.mlp.up"]), gk.dequantize(whole.blocks[1].mlp.up))
    end
    loaded:load_state(whole:state())
    t.close(loaded(ids), whole(ids), 1e-4)
    dist.barrier()
  end)
end

t.case("the ranks agree to widen experts whose blocks are not a checkpoint's", function()
  local folder, _, removal = shared_folder()
  local _ <close> = removal
  local model, ids = models.new("mixtral", {}, DIVIDED), { { 1, 2, 3, 4, 5 } }
  local mlp = model.blocks[1].mlp
  local codes, scales = mlp:quantize("fp8").up:parts()
  scales = scales:expand({ scales:size(1), codes:size(2), scales:size(3) }):clone()
  mlp.up = gk.quantized(codes, scales, "fp8_rows")
  model:save(folder)
  assert(gk.models.load(folder).blocks[1].mlp.up:is_quantized())
  dist.barrier()
  if dist.rank() == 0 then
    scales[1][2]:mul_(2)
  end
  mlp.up = gk.quantized(codes, scales, "fp8_rows")
  model:save(folder)
  local saved = gk.models.load(folder)
  assert(not saved.blocks[1].mlp.up:is_quantized())
  t.close(saved(ids), model(ids), 1e-4)
  dist.barrier()
end)

t.case("a rank reads only its own experts", function()
  local folder, _, removal = shared_folder()
  local _ <close> = removal
  local function bytes_read()
    local file <close> = assert(io.open("/proc/self/io"))
    return tonumber(file:read("a"):match("rchar: (%d+)"))
  end
  local fields = { intermediate_size = 1024, num_local_experts = 4 * dist.size() }
  local own = 2 * 4 * 3 * 16 * 1024 * 4
  for _, architecture in ipairs({ "mixtral", "granitemoe" }) do
    models.write(folder, architecture, fields, DIVIDED)
    local before = bytes_read()
    gk.models.load(folder, DIVIDED)
    local count = bytes_read() - before
    assert(count > own and count < 1.2 * own, ("it read %d bytes for %d"):format(count, own))
    dist.barrier()
  end
end)
