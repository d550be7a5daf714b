"""Trains a tiny model of each family in transformers on two ranks, against eager.

    scripts/setup timm scipy
    python bench/sweep.py --results sweep.json --table docs/models.md

Results are kept in the first file, so that a run can be stopped and continued.
"""

import argparse
import collections
import copy
import json
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import dsx
import tiny_models
import tiny_vision
from tiny_models import Family

RANKS = 2
STRATEGIES = {"zero=3": {"zero": 3}, "tp=2": {"tp": 2}, "sp=2": {"sp": 2}}
# Of the batch of each step and data rank.
LENGTHS = ((8, 11), (12, 9))
PATIENCE = 600
Result = dict[str, Any]


def _list_gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def _compare(model: torch.nn.Module, oracle: torch.nn.Module) -> str | None:
    """Each error may be 1e-4 of its gradient's norm plus 1e-6 of the global norm."""
    expected = _list_gradients(oracle)
    whole = torch.nn.utils.get_total_norm(list(expected.values()))
    with dsx.gathered(model, grads=True):
        found = _list_gradients(model)
        if names := found.keys() ^ expected.keys():
            return f"only one of the two has a gradient for {min(names)}"
        for name, wanted in expected.items():
            error = (found[name] - wanted).norm()
            if not error <= (bound := 1e-4 * wanted.norm() + 1e-6 * whole):
                return f"{name} is off by {error / bound:.2g} times the tolerance"
    return None


def _find_gathered_share(
    model: torch.nn.Module, options: dict[str, int], report: str
) -> float:
    """The most of the weights that a graph break gathers at once, or that ZeRO-3 has
    left whole."""
    units = re.findall(r"\((\d+)%\) are gathered as a unit", report)
    sizes = [(p.numel(), hasattr(p, "full_tensor")) for p in model.parameters()]
    whole = sum(n for n, is_sharded in sizes if not is_sharded) / sum(
        n for n, _ in sizes
    )
    return max([whole * ("zero" in options), *(int(each) / 100 for each in units)])


def _train(family: Family, options: dict[str, int]) -> Result:
    """Two steps of SGD, with other lengths at each step and on each data rank."""
    oracle = family.build()
    model = dsx.compile(copy.deepcopy(oracle), **options)
    own, count = dsx.data_shard(model)
    optimizer = torch.optim.SGD(oracle.parameters(), 1e-3)
    wrong = None
    for step, lengths in enumerate(LENGTHS):
        batches = [
            family.make_batch(RANKS * step + rank, lengths[rank])
            for rank in range(count)
        ]
        losses = [
            family.compute_loss(oracle, copy.deepcopy(batch)) for batch in batches
        ]
        torch.stack(losses).mean().backward()
        loss = family.compute_loss(model, batches[own])
        loss.backward()
        wrong = _compare(model, oracle) or wrong
        if not torch.allclose(loss, losses[own], rtol=1e-4, atol=1e-5):
            wrong = f"the loss is {loss:.6g}, not {losses[own]:.6g}"
        optimizer.step()
        for each in (model, oracle):
            each.zero_grad()
        # The tolerance is for equal weights, and some models magnify a step's rounding.
        with dsx.gathered(model), torch.no_grad():
            for own_weight, weight in zip(
                model.parameters(), oracle.parameters(), strict=True
            ):
                own_weight.copy_(weight)
    if wrong:
        return {"outcome": "wrong", "note": wrong}
    report = dsx.explain(model)
    kinds = re.findall(r"graph break: (.*) \((\w+)\).*\n +reason: (.*)", str(report))
    return {
        "outcome": "breaks" if report.graph_breaks else "whole",
        "modules": sorted({kind for _, kind, _ in kinds}),
        "note": kinds[0][2] if kinds else "",
        "compiles": report.compiles,
        "compiled": report.compiled_share,
        "gathered": _find_gathered_share(model, options, str(report)),
    }


def _check_eager(family: Family) -> str | None:
    """Why it cannot be the oracle, if it cannot."""
    try:
        model = family.build()
        for length in sum(LENGTHS, ()):
            family.compute_loss(model, family.make_batch(0, length)).backward()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def _run_rank(rank: int, folder: str, family: Family, names: list[str]) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    problem = _check_eager(family)
    for name in names:
        result: Result = {"outcome": "no oracle", "note": problem}
        start = time.perf_counter()
        if problem is None:
            try:
                result = _train(family, STRATEGIES[name])
            except Exception as error:
                outcome = "refused" if isinstance(error, dsx.Error) else "failed"
                result = {
                    "outcome": outcome,
                    "note": f"{type(error).__name__}: {error}",
                }
        result["seconds"] = round(time.perf_counter() - start)
        Path(folder, f"{name}.{rank}").write_text(json.dumps(result))
        # The connections may be broken.
        if result["outcome"] in ("refused", "failed"):
            return


def run_family(family: Family, names: list[str]) -> dict[str, Result]:
    """Of the ranks' results, the worse counts."""
    context, results = multiprocessing.get_context("forkserver"), dict[str, Result]()
    while left := [name for name in names if name not in results]:
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                context.Process(target=_run_rank, args=(i, folder, family, left))
                for i in range(RANKS)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(PATIENCE)
                process.kill()
            for name in left:
                found = [
                    json.loads(p.read_text())
                    for p in sorted(Path(folder).glob(f"{name}.*"))
                ]
                if len(found) == RANKS:
                    order = [
                        "failed",
                        "wrong",
                        "refused",
                        "no oracle",
                        "breaks",
                        "whole",
                    ]
                    results[name] = min(found, key=lambda r: order.index(r["outcome"]))
                elif name == left[0]:
                    results[name] = {"outcome": "failed", "note": "a rank died or hung"}
    return results


def _describe_cell(result: Result | None) -> str:
    if result is None:
        return "not run"
    if result["outcome"] == "breaks":
        return "eager: " + ", ".join(f"`{kind}`" for kind in result["modules"])
    return "yes" if result["outcome"] == "whole" else result["outcome"]


def write_table(results: dict[str, dict[str, Result]], path: Path) -> None:
    """Replaces what follows the heading "Results"."""
    head = "| " + " | ".join(f"`{name}`" for name in STRATEGIES) + " |"
    rule = "|---" * (len(STRATEGIES) + 1) + "|"
    lines = [
        f"For the other families, with transformers {transformers.__version__}:",
        "",
        f"| Families {head}",
        rule,
    ]
    rows = {
        "Run in eager PyTorch": ("whole", "breaks", "wrong", "refused", "failed"),
        "Match": ("whole", "breaks"),
        "Match with no graph break": ("whole",),
        "Refused with a `dsx.Error`": ("refused",),
        "Failed otherwise": ("failed",),
        "Wrong": ("wrong",),
    }
    counts = [
        collections.Counter(
            each[name]["outcome"] for each in results.values() if name in each
        )
        for name in STRATEGIES
    ]
    for title, outcomes in rows.items():
        cells = [str(sum(count[each] for each in outcomes)) for count in counts]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    shares = [
        max(each.get(name, {}).get("gathered", 0) for each in results.values())
        for name in STRATEGIES
    ]
    cells = [f"{share:.0%}" for share in shares]
    lines.append(f"| Most weights whole for a graph break | {' | '.join(cells)} |")
    lines += ["", f"| Family {head}", rule]
    for key, own in results.items():
        task, family = key.split()
        title = f"`{family}`" + ("" if task == "CausalLM" else f" ({task})")
        cells = [_describe_cell(own.get(name)) for name in STRATEGIES]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    start = path.read_text().partition("## Results")[0] if path.exists() else ""
    path.write_text(start + "## Results\n\n" + "\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "families", nargs="*", help="run these anew; by default, all that are missing"
    )
    parser.add_argument("--strategy", action="append", choices=list(STRATEGIES))
    parser.add_argument("--task", help="only its families; ImageTextToText needs this")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--table", type=Path, help="a Markdown file to update")
    given = parser.parse_args()
    multiprocessing.set_forkserver_preload(
        [
            "torch._dynamo",
            "transformers.modeling_utils",
            "transformers.generation.utils",
            "dsx",
            "tiny_vision",
        ]
    )
    results = json.loads(given.results.read_text()) if given.results.exists() else {}
    tabled = tiny_models.list_families()
    is_chosen = given.task or given.families
    for family in tabled + (tiny_vision.list_families() if is_chosen else []):
        if given.task not in (None, family.task):
            continue
        key = f"{family.task} {family.name}"
        own = results.setdefault(key, {})
        names = given.strategy or list(STRATEGIES)
        if given.families:
            names = names if family.name in given.families else []
        else:
            names = [name for name in names if name not in own]
        for name, result in run_family(family, names).items():
            own[name] = result
            note = " ".join(result["note"].split())[:400]
            took = f"{result.get('seconds', PATIENCE)} s"
            print(key, name, took, _describe_cell(result), note, flush=True)
            given.results.write_text(json.dumps(results))
    if given.table:
        keys = (f"{family.task} {family.name}" for family in tabled)
        write_table({key: results[key] for key in keys if key in results}, given.table)


if __name__ == "__main__":
    main()
