"""Trains one small language model under each lossy option, and compares the losses.

torchrun --standalone --nproc-per-node 2 convergence.py [--chart FILE.svg]
"""

import argparse
import importlib
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers

import dsx

STEPS, WARM_UP, LAST = 500, 100, 50
ROWS, LENGTH = 16, 64


class Run(NamedTuple):
    options: Mapping[str, Any] = {}
    most_excess: float = 0.0
    """How far the last losses may be from the baseline's."""
    optimizer: str = "AdamW"
    settings: Mapping[str, Any] = {}

    @property
    def baseline(self) -> str:
        return "Lamb" if "Lamb" in self.optimizer else "AdamW"


_INT8_WEIGHTS = {"zero": 3, "compress_weights": "int8"}
_LOCAL_STEPS = {"local_step_scaler": 100, "local_step_clipper": 4}
RUNS = {
    "AdamW": Run(),
    "fp8_comm": Run({"zero": 3, "fp8_comm": True}, 0.02),
    "fp8_matmul": Run({"fp8_matmul": True}, 0.02),
    "int8": Run(_INT8_WEIGHTS | {"compress_grads": "int8"}, 0.02),
    "loco": Run(_INT8_WEIGHTS | {"compress_grads": "loco"}, 0.02),
    "int4": Run(_INT8_WEIGHTS | {"compress_grads": "int4"}, 0.05),
    "state_bits": Run({"zero": 3}, 0.01, settings={"state_bits": 8}),
    "decentralized": Run({"averaging": "decentralized"}, 0.05),
    "shift_one": Run({"averaging": "shift_one"}, 0.05),
    "QAdam": Run({}, 0.05, "QAdam", {"warmup_steps": WARM_UP}),
    "OneBitAdam": Run({}, 0.05, "OneBitAdam", {"freeze_step": WARM_UP}),
    "ZeroOneAdam": Run(
        {}, 0.05, "ZeroOneAdam", {"var_freeze_step": WARM_UP} | _LOCAL_STEPS
    ),
    "Lamb": Run(optimizer="Lamb"),
    "OneBitLamb": Run({}, 0.05, "OneBitLamb", {"freeze_step": WARM_UP}),
}
RATES = {"AdamW": 2e-3, "Lamb": 1e-2}
COMMON = {"betas": (0.9, 0.95), "eps": 1e-5, "weight_decay": 0.0, "max_grad_norm": 1.0}


def scale_rate(step: int) -> float:
    return min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def train(run: Run, windows: torch.Tensor) -> list[float]:
    """Each step's loss, over the batches of all ranks."""
    torch.manual_seed(0)
    hf: Any = transformers
    config = hf.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = dsx.compile(hf.LlamaForCausalLM(config), **run.options)
    optimizer = getattr(dsx.optim, run.optimizer)(
        model.parameters(), lr=RATES[run.baseline], **COMMON, **run.settings
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, scale_rate)
    sampler = torch.Generator().manual_seed(dsx.data_shard(model)[0])
    losses = []
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (ROWS,), generator=sampler)]
        losses.append(
            float(dsx.forward_backward(model, [{"input_ids": batch, "labels": batch}]))
        )
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return losses


def judge(name: str, curves: dict[str, list[float]]) -> bool:
    """Prints a row. A baseline must halve its loss, and the others end near theirs."""
    run, last = RUNS[name], mean(curves[name][-LAST:])
    if name == run.baseline:
        holds, change = last <= curves[name][0] / 2, f"from {curves[name][0]:.3f}"
    else:
        excess = last / mean(curves[run.baseline][-LAST:]) - 1
        holds, change = abs(excess) <= run.most_excess, f"{excess:+.1%}"
    print(
        f"| {name} | {last:.4f} | {change}{'' if holds else ', FAILED'} |", flush=True
    )
    return holds


def draw(curves: dict[str, list[float]], path: Path) -> None:
    plots = importlib.import_module("matplotlib.pyplot")
    plots.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, panels = plots.subplots(1, 3, figsize=(11, 3.6), sharey=True)
    for name, losses in curves.items():
        run = RUNS[name]
        means = torch.tensor(losses).view(-1, 10).mean(1).tolist()
        places = [2] if run.baseline == "Lamb" else [0, 1]
        if name != run.baseline and run.baseline == "AdamW":
            places = [int(run.optimizer != "AdamW" or "averaging" in run.options)]
        style = {"color": "black", "linewidth": 2.5} if name == run.baseline else {}
        for place in places:
            panels[place].plot(range(10, STEPS + 1, 10), means, label=name, **style)
    for panel in panels:
        panel.set(xlabel="Step", ylim=(1, 3))
        panel.legend(frameon=False)
    panels[0].set_ylabel("Loss, mean of 10 steps")
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--chart", type=Path, help="needs matplotlib")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    chosen = {*args.only, *(RUNS[name].baseline for name in args.only)}
    text = "\n".join(topics.values()).encode()
    windows = torch.tensor(list(text)).unfold(0, LENGTH, 1)
    curves, verdicts = {}, []
    for name in filter(chosen.__contains__, RUNS):
        curves[name] = train(RUNS[name], windows)
        if dist.get_rank() == 0:
            verdicts.append(judge(name, curves))
    if args.chart and dist.get_rank() == 0:
        draw(curves, args.chart)
    dist.destroy_process_group()
    if not all(verdicts):
        sys.exit("Some losses are out of bounds.")


if __name__ == "__main__":
    main()
