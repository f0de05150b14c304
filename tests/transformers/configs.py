"""Random small config.json files. An option is often left out, so that its default is tested."""

import random
from collections.abc import Callable
from typing import Any

Config = dict[str, Any]

ABSENT = object()
SWITCH = (ABSENT, True, False)
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
SCALINGS = (
    {},
    {},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN},
    {"type": "yarn", **YARN},
    {"rope_type": "yarn", "factor": 2.0},
    {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, **YARN},
    {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **YARN},
)


def draw(rng: random.Random, **choices: tuple[Any, ...]) -> Config:
    drawn = {name: rng.choice(values) for name, values in choices.items()}
    return {name: value for name, value in drawn.items() if value is not ABSENT}


def rope(rng: random.Random) -> Config:
    """In the fields of transformers 4, or in those of 5."""
    scaling, base = dict(rng.choice(SCALINGS)), draw(rng, rope_theta=(ABSENT, 100.0, 500000))
    if rng.random() < 0.5:
        return base | draw(rng, rope_scaling=(scaling,) if scaling else (ABSENT, None))
    return {"rope_parameters": (scaling or {"rope_type": "default"}) | base}


def common(rng: random.Random) -> Config:
    heads = rng.choice([2, 4, 6])
    return rope(rng) | draw(
        rng,
        vocab_size=(37, 64),
        hidden_size=(heads * 8, heads * 12),
        intermediate_size=(10, 32),
        num_hidden_layers=(1, 3, 4),
        num_attention_heads=(heads,),
        num_key_value_heads=(1, 2, heads),
        head_dim=(ABSENT, 8, 20),
        max_position_embeddings=(ABSENT, 64),
        rms_norm_eps=(ABSENT, 0.01),
        tie_word_embeddings=SWITCH,
        attention_bias=SWITCH,
        pad_token_id=(ABSENT, None, 0, -1),
    )


def experts(rng: random.Random, *count_names: str) -> Config:
    return {rng.choice(count_names): rng.choice([9, 12])} | draw(
        rng, num_experts_per_tok=(ABSENT, 1, 3)
    )


def layer_types(rng: random.Random, config: Config) -> list[str]:
    return rng.choices(["full_attention", "sliding_attention"], k=config["num_hidden_layers"])


def llama(rng: random.Random, config: Config) -> Config:
    if rng.random() < 0.3:
        del config["num_key_value_heads"]
    return draw(rng, mlp_bias=SWITCH, hidden_act=(ABSENT, "swish"))


def qwen3(rng: random.Random, config: Config) -> Config:
    own = draw(rng, use_sliding_window=(*SWITCH, True), sliding_window=(5, 9))
    types = layer_types(rng, config) if own.get("use_sliding_window") else None
    return own | draw(rng, max_window_layers=(ABSENT, 0, 1), layer_types=(ABSENT, types))


def qwen3_moe(rng: random.Random, _: Config) -> Config:
    return experts(rng, "num_experts", "num_local_experts") | draw(
        rng,
        moe_intermediate_size=(6, 16),
        norm_topk_prob=SWITCH,
        decoder_sparse_step=(ABSENT, 2),
        mlp_only_layers=(ABSENT, None, [], [1], [0, 3]),
        use_sliding_window=SWITCH,
        sliding_window=(None, 7, 7),
    )


def mixtral(rng: random.Random, config: Config) -> Config:
    if "yarn" in str(config):  # which fails in transformers without this
        config.setdefault("head_dim", 8)
    return experts(rng, "num_local_experts", "num_experts") | draw(
        rng, sliding_window=(ABSENT, None, 1, 6), router_jitter_noise=(ABSENT, 0.1)
    )


def olmoe(rng: random.Random, config: Config) -> Config:
    config.pop("head_dim", None)  # its norms have the usual size whatever this says
    return experts(rng, "num_experts", "num_local_experts") | draw(
        rng, norm_topk_prob=SWITCH, clip_qkv=(ABSENT, None, 0.8), attention_dropout=(ABSENT, 0.1)
    )


def granitemoe(rng: random.Random, _: Config) -> Config:
    return experts(rng, "num_local_experts") | draw(
        rng,
        attention_multiplier=(ABSENT, 0.1),
        embedding_multiplier=(ABSENT, 12.0),
        residual_multiplier=(ABSENT, 0.22),
        logits_scaling=(ABSENT, 6.0),
    )


def grouped_experts(rng: random.Random) -> Config:
    groups = rng.choice([1, 3, 4])
    return draw(
        rng,
        n_routed_experts=(12, 24),
        num_experts_per_tok=(1, 3),
        n_group=(groups,),
        topk_group=(1, min(2, groups)),
        moe_intermediate_size=(6, 16),
        n_shared_experts=(ABSENT, 2),
        first_k_dense_replace=(ABSENT, 0, 0, 2),
        norm_topk_prob=SWITCH,
        routed_scaling_factor=(ABSENT, 1.7),
    )


def glm4_moe(rng: random.Random, config: Config) -> Config:
    if "yarn" not in str(config) and rng.random() < 0.5:
        config["head_dim"] = 10  # half of which is odd
    return grouped_experts(rng) | draw(
        rng, use_qk_norm=SWITCH, partial_rotary_factor=(ABSENT, 0.5, 1.0)
    )


def deepseek_v3(rng: random.Random, config: Config) -> Config:
    config.pop("head_dim", None)
    return grouped_experts(rng) | draw(
        rng,
        num_key_value_heads=(config["num_attention_heads"],),
        q_lora_rank=(None, 12),
        kv_lora_rank=(8, 20),
        qk_nope_head_dim=(6, 16),
        qk_rope_head_dim=(4, 8),
        v_head_dim=(5, 16),
        rope_interleave=(*SWITCH, None),
    )


def gpt_oss(rng: random.Random, config: Config) -> Config:
    return experts(rng, "num_local_experts", "num_experts") | draw(
        rng,
        sliding_window=(ABSENT, 4, 8),
        layer_types=(ABSENT, layer_types(rng, config)),
        swiglu_limit=(ABSENT, 0.9),
        swiglu_alpha=(ABSENT, 1.2),
    )


ARCHITECTURES: dict[str, Callable[[random.Random, Config], Config]] = {
    own.__name__: own
    for own in (llama, qwen3, qwen3_moe, mixtral, olmoe, granitemoe, glm4_moe, deepseek_v3, gpt_oss)
}


def random_config(architecture: str, rng: random.Random) -> Config:
    config = common(rng)
    own = ARCHITECTURES[architecture](rng, config)
    return {"model_type": architecture} | config | own
