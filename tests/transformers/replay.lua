-- Checks gk.models, on the default device, against what compare.py has recorded from transformers.
local gk = require("gk")

local IGNORED = -100

---Returns the largest difference.
local function assert_close(what, got, want, tolerance)
  local off = (got - want):abs():max():item()
  assert(off < tolerance, ("%s are off by %.3g"):format(what, off))
  return off
end

---transformers' tokens include the one that ended a real model's text.
local function check_greedy(model, want, has_stops)
  local options = { max_tokens = want.greedy:size(2), temperature = 0 }
  options.stop = not has_stops and {} or nil
  for i, got in ipairs(model:generate(want.ids, options)) do
    local ids = want.greedy[i]:totable()
    for _, stop in ipairs(options.stop or model.stop_tokens) do
      ids[#ids] = ids[#ids] ~= stop and ids[#ids] or nil
    end
    local a, b = table.concat(got, " "), table.concat(ids, " ")
    assert(a == b, ("the greedy tokens are %s, not %s"):format(a, b))
  end
end

local function check_step(model, want, case)
  local labels = want.ids[{ {}, { 2, -1 } }]:pad({ 0, 1 }, { value = IGNORED })
  local optimizer = gk.optim.SGD(model:parameters(), { lr = case.rate })
  local loss, ctx = model:forward(want.ids, { labels = labels })
  assert_close("the losses", loss, want.loss, case.tolerance)
  model:backward(ctx, 1)
  optimizer:step()
  assert_close(
    "the logits after a step",
    model(want.ids),
    want.logits_after_step,
    10 * case.tolerance
  )
end

local function check(case)
  local want, model = gk.load(case.want), gk.models.load(case.folder, { dtype = "f32" })
  local off = assert_close("the logits", model(want.ids), want.logits, case.tolerance)
  check_greedy(model, want, not case.saved)
  if case.saved then
    check_step(model, want, case)
    model:save(case.saved, { shard_bytes = want.ids[1][1]:item() % 2 == 0 and 30000 or nil })
  else
    print(("%s: the logits are within %.2g, and the text is the same"):format(case.folder, off))
  end
end

local cases, failed = gk.json.load(arg[1]), 0
for _, case in ipairs(cases) do
  local succeeded, why = pcall(check, case)
  if not succeeded then
    local config = gk.json.encode(gk.json.load(case.folder .. "/config.json"))
    failed = failed + 1
    print(("FAIL %s: %s\n  %s"):format(case.folder, why, config))
  end
  gk.trim_memory()
end
print(("gk agrees with transformers on %d of %d checkpoints"):format(#cases - failed, #cases))
os.exit(failed == 0, true)
