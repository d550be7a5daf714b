"""Times one script of TRL's SFT under `dsx run`, FSDP2 and DeepSpeed. dsx, with and
without the peers' matmul library, and one peer stay alive together, and take single
steps in a shuffled order.

python bench/sft.py --peers fsdp2
"""

import argparse
import ctypes.util
import os
import random
import sys
import tempfile
import time
from statistics import median, quantiles
from typing import Any

from revisions import start, take_step
from variants import RANKS, WARM_UP_STEPS
from workloads import WORKLOADS

WORKLOAD = WORKLOADS["padded"]
_ZERO3 = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
OURS = ("dsx", "dsx-mkl")
# The Trainer's arguments. That for dsx is the script for FSDP2, unchanged.
SYSTEMS: dict[str, dict[str, Any]] = {
    **{name: {"fsdp": True} for name in OURS},
    "fsdp2": {"fsdp": True},
    "fsdp2-compiled": {"fsdp": True, "torch_compile": True},
    "deepspeed": {"deepspeed": _ZERO3 | {"zero_optimization": {"stage": 3}}},
}


def _let_peers_shard_cpus() -> None:
    """Accelerate starts FSDP2 and DeepSpeed only where it finds GPUs."""
    import accelerate

    os.environ |= {"ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}
    found = "gloo", accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._prepare_backend = lambda *_: found


def _list_samples(model: Any, steps: int) -> list[dict[str, list[int]]]:
    batches = (WORKLOAD.batch(model, s, r) for s in range(steps) for r in range(RANKS))
    return [
        {key: batch[key][row, :length].tolist() for key in ("input_ids", "labels")}
        for batch in batches
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]


def serve(system: str, steps: int, folder: str) -> None:
    """Takes a step for each line of input, and prints its seconds and its loss."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if system not in OURS:
        _let_peers_shard_cpus()
    import datasets
    import tokenizers
    import torch
    import transformers
    import trl

    if system == "dsx-mkl":
        torch.backends.mkldnn.set_flags(False)

    class Turns(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            sys.stdin.readline()
            self.start = time.perf_counter()

        def on_log(self, *_: Any, logs: Any, **__: Any) -> None:
            if "loss" in logs:
                took = time.perf_counter() - self.start
                print(took, logs["loss"], file=answers, flush=True)

    # First, or DeepSpeed would draw other weights.
    model = WORKLOAD.build()
    config = trl.SFTConfig(
        folder,
        per_device_train_batch_size=WORKLOAD.rows,
        max_steps=steps,
        train_sampling_strategy="sequential",
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        **SYSTEMS[system],
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=datasets.Dataset.from_list(_list_samples(model, steps)),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
        ),
        callbacks=[Turns()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def _start(system: str, steps: int, folder: str) -> Any:
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
    if system in OURS:
        variables["DSX_OPTIONS"] = ""
    elif tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        variables["LD_PRELOAD"] = tcmalloc
    serving = "--serve", system, str(steps), folder
    return start([sys.executable, __file__, *serving], variables)


def compare(peer: str, turns: int, folder: str) -> None:
    systems = *OURS, peer
    jobs = {name: _start(name, WARM_UP_STEPS + turns, folder) for name in systems}
    times: dict[str, list[float]] = {name: [] for name in systems}
    for turn in range(WARM_UP_STEPS + turns):
        steps = {n: take_step(jobs[n]) for n in random.sample(systems, len(systems))}
        losses = [loss for _, loss in steps.values()]
        if max(losses) > 1.001 * min(losses):
            sys.exit(f"the losses differ: {steps}")
        for name, (took, _) in steps.items() if turn >= WARM_UP_STEPS else ():
            times[name].append(took)
    for rank in (rank for job in jobs.values() for rank in job):
        rank.wait()
    theirs = times.pop(peer)
    for name, ours in times.items():
        low, middle, high = quantiles(b / a for a, b in zip(ours, theirs, strict=True))
        print(
            f"{peer}: {median(theirs):.3f} s beside {median(ours):.3f} s of {name}; "
            f"the ratio is {middle:.2f} (quartiles {low:.2f} to {high:.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers = [name for name in SYSTEMS if name not in OURS]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return serve(given.serve[0], int(given.serve[1]), given.serve[2])
    with tempfile.TemporaryDirectory() as folder:
        for peer in given.peers:
            compare(peer, given.turns, folder)


if __name__ == "__main__":
    main()
