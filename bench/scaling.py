"""Measures how capture and dsx-opt grow with a model's depth.

Each figure is the least of some runs, each in a process of its own: CPU time, which
other work on the machine disturbs less than the clock, and peak resident memory.
--instructions counts dsx-opt's instructions under Valgrind, which no cache sways.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# Found without importing dsx: a child's peak memory starts from its parent's.
DSX_OPT = Path(__file__).parents[1] / "frontend" / "dsx" / "bin" / "dsx-opt"
ROWS, LENGTH = 8, 512
LAYOUTS = {
    "ZeRO-3": "--zero3 --dp=8",
    "with pp=4": "--zero3 --dp=8 --pp=4",
    "with tp=2": "--zero3 --dp=8 --tp=2",
    "with a budget": "--zero3 --dp=8 --memory-budget={whole}MiB",
    "with all three": "--zero3 --dp=8 --pp=4 --tp=2 --memory-budget={half}MiB",
}
# For the logits and temporaries, and too little for a layer to save everything.
FIXED_MIB, LAYER_MIB = 150, 10


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def capture(layers: int, path: Path) -> Cost:
    """What dsx.export takes beyond the imports and the model."""
    import torch
    import transformers

    import dsx

    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=layers,
        num_attention_heads=4,
        vocab_size=2048,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        tokens = torch.zeros(ROWS, LENGTH, dtype=torch.long)
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF)
    dsx.export(model, {"input_ids": tokens, "labels": tokens}, path)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before.ru_maxrss
    return Cost(time.process_time() - start, grown * 1024 / 1e6)


def measure_capture(layers: int, path: Path) -> Cost:
    command = [sys.executable, __file__, "--capture", str(path), f"--layers={layers}"]
    return Cost(*json.loads(subprocess.check_output(command).splitlines()[-1]))


def list_flags(layers: int, path: Path, layout: str) -> list[str]:
    room = LAYER_MIB * layers
    flags = layout.format(whole=FIXED_MIB + room, half=(FIXED_MIB + room) // 2).split()
    sizes = f"--batch-sizes={ROWS},{LENGTH}"
    return [*flags, sizes, "--emit=program", "-o", f"{path}.dsx"]


def measure_compile(layers: int, path: Path, layout: str) -> Cost:
    flags = list_flags(layers, path, layout)
    _, status, usage = os.wait4(subprocess.Popen([DSX_OPT, path, *flags]).pid, 0)
    if status != 0:
        sys.exit(f"dsx-opt failed on {layers} layers with {' '.join(flags)}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def measure(layers: int, runs: int) -> dict[str, Cost]:
    costs: dict[str, list[Cost]] = {name: [] for name in ("Capture", *LAYOUTS)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlir")
        for _ in range(runs):
            costs["Capture"].append(measure_capture(layers, path))
            for name, layout in LAYOUTS.items():
                costs[name].append(measure_compile(layers, path, layout))
    return {
        name: Cost(min(c.seconds for c in each), min(c.megabytes for c in each))
        for name, each in costs.items()
    }


def count_instructions(layers: int) -> dict[str, int]:
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "model.mlir"), Path(folder, "log")
        measure_capture(layers, path)
        tool = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--log-file={log}"]
        tool.append(f"--cachegrind-out-file={folder}/counts")
        for name, layout in LAYOUTS.items():
            flags = list_flags(layers, path, layout)
            subprocess.run([*tool, DSX_OPT, path, *flags], check=True)
            (count,) = re.findall(r"I\s+refs:\s+([\d,]+)", log.read_text())
            counts[name] = int(count.replace(",", ""))
    return counts


def compare_instructions(few: int, many: int) -> None:
    small, large = count_instructions(few), count_instructions(many)
    print(f"| | Billions of instructions, {few} layers | {many} | Ratio |")
    print("|---" * 4 + "|")
    for name, count in small.items():
        more = large[name]
        print(f"| {name} | {count / 1e9:.1f} | {more / 1e9:.1f} | {more / count:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="and ten times as many")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--instructions", action="store_true", help="in place of time")
    parser.add_argument("--capture", type=Path, help="only export, to this file")
    args = parser.parse_args()
    if args.capture:
        print(json.dumps(capture(args.layers, args.capture)))
        return
    few, many = args.layers, 10 * args.layers
    if args.instructions:
        compare_instructions(few, many)
        return
    small, large = measure(few, args.runs), measure(many, args.runs)
    print(f"| | Seconds, {few} layers | {many} | Ratio | MB, {few} | {many} | Ratio |")
    print("|---" * 7 + "|")
    for name, (seconds, megabytes) in small.items():
        slower, larger = large[name]
        print(
            f"| {name} | {seconds:.2f} | {slower:.2f} | {slower / seconds:.1f} "
            f"| {megabytes:.0f} | {larger:.0f} | {larger / megabytes:.1f} |"
        )


if __name__ == "__main__":
    main()
