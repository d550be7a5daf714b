"""What the tests of the planner share."""

from pathlib import Path

import torch
import transformers

EXAMPLE = Path(__file__).parents[1] / "examples" / "model.mlir"
_CPUS = """
ranks_per_host: 2
memory: 1 GiB
fp32: 50 GFLOP/s
memory_bandwidth: 10 GB/s
op_overhead: 1 us
"""


def write_cluster(folder, bandwidth="5 GB/s"):
    path = Path(folder, f"cpus at {bandwidth.replace('/', '')}.yaml")
    path.write_text(f"{_CPUS}host_link:\n  bandwidth: {bandwidth}\n")
    return path


def configure_llama(hidden=64, layers=5, mlp=128, heads=4, words=128, **more):
    return transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        vocab_size=words,
        use_cache=False,
        **more,
    )


def build_llama(**sizes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(configure_llama(**sizes))


def draw_batch(seed, rows=2, length=24):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(128, (rows, length), generator=generator)
    return {"input_ids": tokens, "labels": tokens}
