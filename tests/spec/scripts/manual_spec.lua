-- Runs the Lua examples of the README and docs/. A page's examples are one script, in order. What
-- they say that they print, after `-->` or in a text block that follows, must be printed. It also
-- checks that each link leads to a file, and to a heading in it.
local gk = require("gk")
local launch = require("support.launch")
local lfs = require("lfs")
local models = require("support.models")
local scratch = require("support.scratch")
local support = require("support")
local tokenizer = require("support.tokenizer")

local function pages(folder, found)
  for _, name in ipairs(scratch.list(folder)) do
    local path = folder .. "/" .. name
    if lfs.attributes(path, "mode") == "directory" then
      pages(path, found)
    elseif name:find("%.md$") and path ~= "docs/performance.md" then
      found[#found + 1] = path
    end
  end
  return found
end

-- The fenced blocks of a page: {language, the number of the fence's line, text}.
local function blocks_of(page)
  local blocks, open, number = {}, nil, 0
  for line in page:gmatch("([^\n]*)\n?") do
    number = number + 1
    local language = line:match("^%s*```+%s*(%S*)")
    if language and open then
      blocks[#blocks + 1], open = open, nil
    elseif language then
      open = { language = language:lower(), line = number, text = "" }
    elseif open then
      open.text = open.text .. line .. "\n"
    end
  end
  assert(not open, "a block is not closed")
  return blocks
end

-- The script, with each line where the page has it, and the texts that it should print.
local function script_of(blocks)
  local script, claims = "", {}
  for i, block in ipairs(blocks) do
    if block.language == "lua" then
      script = script .. ("\n"):rep(block.line - select(2, script:gsub("\n", ""))) .. block.text
      for claim in block.text:gmatch("%-%->([^\n]*)") do
        claims[#claims + 1] = claim
      end
    elseif block.language == "text" and i > 1 and blocks[i - 1].language == "lua" then
      claims[#claims + 1] = block.text
    elseif block.language == "" and load(block.text) then
      error(("the block at line %d is Lua, but is not marked so"):format(block.line))
    end
  end
  return script, claims
end

local function assert_printed(result, claims)
  assert.same({ status = 0, err = "" }, { status = result.status, err = result.err })
  local function squeezed(text)
    return (text:gsub("%s+", " "):gsub("([{,]) ", "%1"):match("^ ?(.-) ?$"))
  end
  local out, position = squeezed(result.out), 0
  for _, claim in ipairs(claims) do
    position = select(2, out:find(squeezed(claim), position + 1, true))
    assert(position, ("the page promises\n%s\nbut prints\n%s"):format(claim, result.out))
  end
end

local function prose_of(page)
  return (page:gsub("```.-```", ""))
end

-- The anchors that GitHub gives a page's headings.
local function anchors_of(page)
  local anchors = {}
  for heading in ("\n" .. prose_of(page)):gmatch("\n#+ ([^\n]*)") do
    anchors[heading:lower():gsub("[^%w_ -]", ""):gsub(" ", "-")] = true
  end
  return anchors
end

local function broken_links(name)
  local broken = {}
  for link in prose_of(scratch.read(name)):gsub("`[^`\n]*`", ""):gmatch("%]%(([^):]*)%)") do
    local file, anchor = link:match("^([^#]*)#?(.*)")
    file = file == "" and name or name:gsub("[^/]*$", "") .. file
    if not (lfs.attributes(file) and (anchor == "" or anchors_of(scratch.read(file))[anchor])) then
      broken[#broken + 1] = link
    end
  end
  return broken
end

-- Otherwise a name that the page never defines would pass as an argument that is left out.
local STRICT = [[setmetatable(_G, {__index = function(_, k) error(k .. " is not defined", 2) end})]]

-- Small stand-ins for the reader's own files, which the examples open by these names.
local function write_files(path)
  local tensors, prefix = {}, "model.layers.1.mlp."
  for name, shape in pairs({
    ["gate.weight"] = { 8, 16 },
    ["experts.gate_up_proj"] = { 8, 8, 16 },
    ["experts.down_proj"] = { 8, 16, 4 },
  }) do
    tensors[prefix .. name] = gk.ones(shape, { device = "cpu" })
  end
  for _, folder in ipairs({ "checkpoint-folder", "Qwen3-30B-A3B" }) do
    assert(lfs.mkdir(path(folder)))
    gk.save(path(folder .. "/model.safetensors"), tensors)
    scratch.write(path(folder .. "/config.json"), '{"model_type": "qwen3_moe"}')
  end
  for _, folder in ipairs({ "smol", "SmolLM2-135M-Instruct" }) do
    models.write(path(folder), "llama", { vocab_size = 300 }, { device = "cpu" })
    tokenizer.write(path(folder))
  end
  gk.save(path("model.safetensors"), tensors)
  scratch.write(path("config.json"), "{}") -- so a save that transformers would refuse warns
  gk.save(path("x.npy"), tensors[prefix .. "gate.weight"])
end

describe("the manual", function()
  local path = scratch.folder_per_test()

  local function run(page, device, launcher)
    local script, claims = script_of(blocks_of(page))
    local arguments = { "--device", device, "-e", STRICT, "page" }
    local before = ("cd %s && %s"):format(scratch.quote(path()), launcher or "")
    scratch.write(path("page"), script)
    assert_printed(scratch.run_gk(arguments, before), claims)
  end

  local examples, parallel = {}, {}
  for _, name in ipairs(pages("docs", { "README.md" })) do
    local page = scratch.read(name)
    if script_of(blocks_of(page)) ~= "" then
      examples[#examples + 1] = { name = name, page = page }
      parallel[#parallel + 1] = page:find("```lua\n%-%- mpirun") and examples[#examples] or nil
    end
  end

  it("has its examples found", function()
    assert.equal("README.md", examples[1].name)
    assert.is_true(#examples >= 20 and #parallel >= 1)
  end)

  support.on_each_device("has examples that run", function(device)
    for _, example in ipairs(examples) do
      it("in " .. example.name, function()
        write_files(path)
        run(example.page, device)
      end)
    end
  end)

  launch.describe("has examples that run on two ranks", function()
    for _, example in ipairs(parallel) do
      it("in " .. example.name, function()
        run(example.page, "cpu", launch.prefix(2))
      end)
    end
  end)

  it("shows the answers that the REPL gives", function()
    local entries, answers = "", {}
    for line in blocks_of(scratch.read("docs/repl.md"))[1].text:gmatch("[^\n]+") do
      local entry = line:match("^>+ (.*)")
      entries = entries .. (entry and entry .. "\n" or "")
      answers[#answers + 1] = not entry and line or nil
    end
    assert.is_true(#answers > 0)
    assert_printed(scratch.run_gk({ "--device", "cpu", "-i" }, nil, entries), answers)
  end)

  for _, name in ipairs(pages("docs", { "README.md", "docs/performance.md" })) do
    it("has no broken link in " .. name, function()
      assert.same({}, broken_links(name))
    end)
  end

  it("would find a broken link", function()
    local page = "# A `b`, c\n[1](#a-b-c) [2](#d) [3](a.md#a-b-c) [4](b.md) [5](https://e.f)"
    assert.same({ "#d", "b.md" }, broken_links(scratch.write(path("a.md"), page)))
  end)

  it("would fail on a wrong example", function()
    for page, complaint in pairs({
      ["Text.\n\n```lua\ngk.rms_norm(gk.ones({2}), weight)\n```"] = "page:4: weight is not defined",
      ["```lua\nprint(1) --> 1\nprint(1) --> 2\n```"] = "promises\n 2",
      ["```lua\nprint(1)\n```\n```text\n3\n```"] = "promises\n3",
      ["```\nprint(1)\n```"] = "not marked",
    }) do
      local ok, failure = pcall(run, page, "cpu")
      assert.is_false(ok)
      assert.matches(complaint, failure.message or failure, 1, true)
    end
  end)
end)
