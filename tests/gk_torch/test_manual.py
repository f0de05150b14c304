"""Each page's examples are one script, which must run."""

import re
from pathlib import Path

import transformers
from test_layers import new_model

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    return names


def test_the_way_from_apex_and_blksprs():
    names = run_page("apex_blksprs.md")
    assert names["q"].grad.abs().sum() > 0 and names["norm"].weight.grad.abs().sum() > 0


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_model("qwen3_moe", "eager", "cpu").save_pretrained("Qwen3-30B-A3B")
    names = run_page("gk_torch.md")
    assert isinstance(names["model"], transformers.Qwen3MoeForCausalLM)
    assert all(names[name].grad.abs().sum() > 0 for name in ("x", "q"))
