"""Sets the planner's predictions beside runs on H100s that others have published.

Rows are numbered within their table. `--fit` finds the constants from the odd rows and
never looks at the even ones, which are the test. No GPU is needed, or used.
"""

import argparse
import functools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

import dsx
from dsx.cli.hub_models import build_model, make_batch
from dsx.planning.planner_client import Json, ask

Config = tuple[tuple[str, Any], ...]

# The preset holds the other constants. This is the share of an H100's arithmetic that
# is left under torchtitan's cap of 500 W.
CAPPED = 0.68
FITTED = {
    "matmul": "products",
    "fp8": "fp8_products",
    "attention": "attention",
    "memory": "other_kernels",
}

# In percent, around what an H100's kernels are known to reach.
BOUNDS = {
    "matmul": (61, 85),
    "fp8": (50, 80),
    "attention": (33, 65),
    "memory": (50, 92),
    "capped": (60, 100),
}


def _llama(hidden: int, mlp: int, layers: int, heads: int) -> Config:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": 128256}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    return (("model_type", "llama"), ("num_key_value_heads", 8), *sizes.items())


def _gpt(hidden: int, layers: int, heads: int) -> Config:
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": heads, "n_positions": 4096}
    sizes |= {"vocab_size": 131072, "tie_word_embeddings": False}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    floats = {k: float(v) if k.endswith("pdrop") else v for k, v in sizes.items()}
    return (("model_type", "gpt2"), *floats.items())


class Row(NamedTuple):
    name: str
    config: Config
    gpus: int
    options: Mapping[str, Any]
    length: int
    global_batch: int
    rate: float
    """As published: tokens a second, or TFLOP/s, for each GPU."""
    flops_per_token: float = 0
    """For a rate in TFLOP/s, as its publisher counts them."""
    rows: int | None = None
    memory: float | None = None
    is_capped: bool = False
    is_selective: bool = False
    hides_tp: bool = True


LLAMAS = {
    "8B": _llama(4096, 14336, 32, 32),
    "70B": _llama(8192, 28672, 80, 64),
    "405B": _llama(16384, 53248, 126, 128),
}


def _titan(
    size: str,
    gpus: int,
    batch: int,
    kilotokens: int,
    rate: float,
    memory: float,
    *,
    selective: bool = False,
    hides_tp: bool = True,
    **layout: Any,
) -> Row:
    """Its default was a micro-batch for each rank of a pipeline."""
    options = {"zero": 3, "fp8_matmul": True} | layout
    # Neither kind of recomputation works in chunks there.
    options |= {} if selective else {"recompute": "full", "memory_plan": [256, 0, 0]}
    pp = layout.get("pp", 1)
    dp = gpus // pp // layout.get("tp", 1) // layout.get("sp", 1)
    row = Row(f"Llama {size}", LLAMAS[size], gpus, options, kilotokens << 10, 0, rate)
    return row._replace(
        global_batch=batch * dp,
        rows=batch // pp,
        memory=memory,
        is_capped=True,
        is_selective=selective,
        hides_tp=hides_tp,
    )


def _megatron(
    size: str, shape: tuple[int, int, int], tp: int, pp: int, batch: int, rate: float
) -> Row:
    """Its count of FLOPs takes no credit for the causal mask."""
    hidden, layers, _ = shape
    flops = 72 * layers * hidden**2 + 12 * layers * hidden * 4096 + 6 * hidden * 131072
    options: dict[str, Any] = {"zero": 1, "tp": tp, "pp": pp}
    options |= {"schedule": "interleaved"} if pp > 1 else {}
    gpus = 48 * tp * pp
    return Row(f"GPT {size}", _gpt(*shape), gpus, options, 4096, batch, rate, flops)


TABLES = {
    "torchtitan, in tokens/s a GPU": [
        _titan("8B", 8, 2, 8, 6667, 77.0, selective=True, fp8_matmul=False),
        _titan("8B", 8, 2, 8, 8532, 76.8, selective=True),
        _titan("8B", 128, 2, 8, 6514, 62.0, selective=True, fp8_matmul=False),
        _titan("8B", 128, 2, 8, 8380, 61.8, selective=True),
        _titan("8B", 8, 1, 32, 3890, 83.9),
        _titan("8B", 8, 1, 64, 2540, 84.2, sp=2, sp_mode="ring"),
        _titan("8B", 8, 1, 256, 548, 84.5, sp=8, sp_mode="ring"),
        _titan("70B", 256, 16, 8, 829, 71.9, hides_tp=False, tp=8),
        _titan("70B", 256, 16, 8, 876, 67.6, tp=8),
        _titan("405B", 512, 32, 8, 100, 82.5, tp=8, pp=8, schedule="1f1b"),
        _titan("405B", 512, 32, 8, 128, 72.7, tp=8, pp=8, schedule="interleaved"),
    ],
    "Megatron-LM, in TFLOP/s a GPU": [
        _megatron("1.7B", (2048, 24, 16), 1, 1, 192, 409),
        _megatron("7.1B", (4096, 30, 32), 2, 1, 192, 466),
        _megatron("32B", (7168, 48, 56), 8, 1, 192, 460),
        _megatron("70B", (8192, 84, 64), 8, 2, 384, 420),
        _megatron("177B", (12288, 96, 96), 8, 6, 1152, 433),
        _megatron("462B", (18432, 112, 144), 8, 16, 3072, 460),
    ],
}


@functools.cache
def _export(config: Config) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(dict(config)))
        model, path = build_model(folder), Path(folder, "model.mlir")
        dsx.export(model, make_batch(model), path)
        return path.read_text()


def _plan(row: Row, constants: Mapping[str, float], **more: Any) -> Json:
    lines = ["base: h100", "streams: 2"]
    lines += [f"efficiency.{k}: {v}" for k, v in constants.items() if k in FITTED]
    if row.is_capped:
        share = constants.get("capped", CAPPED)
        lines += ["memory: 90 GiB", "memory_bandwidth: 2.4 TB/s"]
        lines += [f"bf16: {989 * share} TFLOP/s", f"fp8: {1979 * share} TFLOP/s"]
    lines += [] if row.hides_tp else ["host_link.overlap: 0"]
    with tempfile.NamedTemporaryFile("w") as cluster:
        print(*lines, sep="\n", file=cluster, flush=True)
        return ask(
            _export(row.config),
            f"{row.gpus}x{cluster.name}",
            {"precision": "bf16", **row.options, **more},
            searches=False,
            tokens=row.length,
            global_batch=row.global_batch,
            micro_batch_rows=row.rows,
        )


def _ask_for_level(level: int) -> dict[str, Any]:
    return {"memory_budget": "90GiB", "memory_plan": [level, 0, 0]}


@functools.cache
def _find_selective_level() -> int:
    """torchtitan recomputes every second matmul of a layer: those of the keys, of
    attention's output and of one side of the MLP. This level recomputes as much."""
    row = next(iter(TABLES.values()))[0]
    wanted = 2 * 32 * 4096 * (1024 + 4096 + 14336) * (row.rows or 1) * row.length
    low, high = 0, 255
    while high - low > 1:
        middle = (low + high) // 2
        found = _plan(row, {}, **_ask_for_level(middle))["layouts"][0]
        low, high = (
            (middle, high) if found["recomputed_flops"] < wanted else (low, middle)
        )
    return high


def predict(row: Row, constants: Mapping[str, float]) -> tuple[float, Json]:
    """The rate in the row's own unit, and the layout."""
    more = _ask_for_level(_find_selective_level()) if row.is_selective else {}
    # A pipeline's micro-batch that was not published is taken to be the fastest.
    sizes = (1, 2) if row.rows is None and row.options["pp"] > 1 else (row.rows,)
    tried = (_plan(row._replace(rows=rows), constants, **more) for rows in sizes)
    layout = min((p["layouts"][0] for p in tried), key=lambda each: each["step_time"])
    tokens = layout["tokens_per_second"] / row.gpus
    return tokens * (row.flops_per_token / 1e12 or 1), layout


def _improve(rows: list[Row], constants: dict[str, float]) -> dict[str, float]:
    """Tries all values for the least sum of errors, taking each kind of time as
    inversely proportional to its constant, and idle time as a fixed share."""
    grid = torch.cartesian_prod(
        *(torch.arange(low, high + 1, 2) / 100 for low, high in BOUNDS.values())
    )
    slower = torch.tensor(list(constants.values())) / grid
    errors, sums = [], torch.zeros(len(grid))
    for row in rows:
        rate, layout = predict(row, constants)
        time = layout["time"]
        shares = torch.tensor([time[kind] for kind in FITTED.values()])
        shares /= sum(time.values()) - time["idle"]
        arithmetic = slower[:, :3] @ shares[:3] * (slower[:, 4] if row.is_capped else 1)
        fitted = arithmetic + slower[:, 3] * shares[3]
        sums += (rate / row.rate / (1 - shares.sum() + fitted)).log().abs()
        errors.append(f"{rate / row.rate - 1:+.1%}")
    print(constants, *errors, flush=True)
    best = (round(value, 2) for value in grid[sums.argmin()].tolist())
    return dict(zip(constants, best, strict=True))


def fit() -> None:
    rows = [row for table in TABLES.values() for row in table[::2]]
    constants = {name: sum(bounds) / 200 for name, bounds in BOUNDS.items()}
    for _ in range(3):
        constants = _improve(rows, constants)
    print(constants)


def _describe(row: Row, layout: Json) -> str:
    options = {k: v for k, v in row.options.items() if v not in (False, 1) or v is True}
    words = [f"zero {row.options['zero']}"]
    words += [f"{k} {options[k]}" for k in ("tp", "sp", "pp") if k in options]
    words += [options[k] for k in ("sp_mode", "schedule", "recompute") if k in options]
    words += ["selective"] * row.is_selective + ["fp8"] * ("fp8_matmul" in options)
    words += ["no overlap"] * (not row.hides_tp)
    batch = f"{layout['micro_batches']} x {layout['micro_batch']} x {row.length >> 10}k"
    return f"{row.name} | {row.gpus} | {', '.join(words)} | {batch}"


def report() -> list[float]:
    """Prints the tables, and returns the errors of the even rows."""
    errors = []
    for title, table in TABLES.items():
        print(f"\n## {title}\n")
        print(
            "| | Model | GPUs | Layout | Batch | Published | Predicted | Error", end=""
        )
        print(" | Published GiB | Predicted GiB |\n" + "|---" * 10 + "|")
        for number, row in enumerate(table, start=1):
            rate, layout = predict(row, {})
            error = rate / row.rate - 1
            errors += [abs(error)] * (number % 2 == 0)
            print(
                f"| {number} | {_describe(row, layout)} | {row.rate:,} | {rate:,.0f} "
                f"| {error:+.1%} | {row.memory or ''} "
                f"| {layout['memory']['total'] / 2**30:.1f} |",
                flush=True,
            )
    print(f"\nEven rows: median error {median(errors):.1%}, at most {max(errors):.1%}")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print the best constants")
    fit() if parser.parse_args().fit else report()
