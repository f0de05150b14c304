local scratch = require("support.scratch")

describe("the reports of the benchmark", function()
  local path = scratch.folder_per_test()

  -- Speed-ups of 0.5 and 8 in one family and 3 in another. A case and a family have no peer.
  local OURS = [[{"gmm/a": 10, "gmm/b": 1, "gmm/alone": 1, "<new>/a": 2, "moe/alone": 1}]]
  local PEERS = [[{"gmm/a": {"x": 5, "y": 9}, "gmm/b": {"x": 8, "limit: copy": 1},
                   "<new>/a": {"x": 6}}]]

  local function run(script, ours, peers)
    local files = { scratch.write(path("gk.json"), ours), scratch.write(path("peers.json"), peers) }
    local command = "python3 -B scripts/%s.py %s %s 2>&1"
    local pipe = io.popen(command:format(script, scratch.quote(files[1]), scratch.quote(files[2])))
    return pipe:read("a"), select(3, pipe:close())
  end

  it("tabulates each case against its fastest peer", function()
    local out, status = run("compare", OURS, PEERS)
    assert.equal(0, status)
    assert.matches("| a | 10.0 | x | 5.0 | 0.50x |\n| b | 1.0 | x | 8.0 | 8.00x |", out, 1, true)
    assert.matches("| alone | 1.0 | none |", out, 1, true)
    assert.matches("**2.00x**", out, 1, true)
  end)

  it("draws each family's mean and range at their places on the axis", function()
    local svg, status = run("chart", OURS, PEERS)
    assert.equal(0, status)
    local function place(label)
      return assert(svg:match('<text x="([%d.]+)"[^>]*>' .. label .. "<"))
    end
    assert.matches("&lt;new&gt;<.*>3%.00x<.*>grouped GEMM<.*>2%.00x<", svg)
    assert.matches(('d="M%s %%d+H%s"'):format(place("0%.5x"), place("8x")), svg)
    assert.matches(('<circle cx="%s"'):format(place("2x")), svg)
    assert.matches(('d="M%s [^>]*stroke%%-width'):format(place("1x")), svg)
    assert.not_matches("expert layer", svg)
  end)

  it("keeps other work out of a mean, and whole models off the chart", function()
    local ours = [[{"moe/qwen3/fwd": 1, "moe/mixtral/fwd": 1, "model/a": 1}]]
    local peers = [[{"moe/qwen3/fwd": {"x": 3}, "moe/mixtral/fwd": {"x": 5}, "model/a": {"x": 7}}]]
    local svg = run("chart", ours, peers)
    assert.matches(">expert layer, wide experts<.*>5%.00x<.*>expert layer<.*>3%.00x<", svg)
    assert.not_matches("7%.00x", svg)
    assert.matches("### model\n.*7%.00x", (run("compare", ours, peers)))
  end)

  it("marks a row only if a stored time is the fastest", function()
    local function chart(stored)
      return (run("chart", OURS, ([[{"gmm/a": {"x": 5, "y (stored)": %d}}]]):format(stored)))
    end
    assert.matches(">grouped GEMM%*<.*", chart(4))
    assert.matches(">%* against a stored time", chart(4))
    assert.not_matches("%*", chart(6))
  end)

  it("refuses files that are swapped, or have no case in common", function()
    local swapped = path("gk.json") .. " is not what scripts/bench.lua writes\n"
    assert.same({ swapped, 1 }, { run("chart", PEERS, OURS) })
    assert.same({ "no case is in both files\n", 1 }, { run("chart", OURS, "{}") })
  end)
end)
