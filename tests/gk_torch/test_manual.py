"""The manual's examples are one script, which must run."""

import re
from pathlib import Path

import transformers
from test_layers import new_model

PAGE = Path(__file__).parents[2] / "docs" / "gk_torch.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_model("qwen3_moe", "eager", "cpu").save_pretrained("Qwen3-30B-A3B")
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
    assert isinstance(names["model"], transformers.Qwen3MoeForCausalLM)
    assert all(names[name].grad.abs().sum() > 0 for name in ("x", "q"))
