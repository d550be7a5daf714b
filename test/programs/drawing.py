"""Draws a case from a seed. A case is a Python literal, and so its own reproducer."""

import random

from programs.layers import LAYERS
from programs.network import BLOCK_SETTINGS, LONGEST, MODEL_SETTINGS, writes_buffers

AXES = ("pp", "sp", "tp")
SCHEDULES = ("1f1b", "gpipe", "interleaved", "zb", "zbv")
OFFLOADS = ("optimizer", "parameters", "activations")
KINDS = [*LAYERS, "mlp", "attention", "ops", "ops"]
LOOPS = ("plain", "two_forwards", "forward_backward")
STEP_SETTINGS = (
    ("loop", LOOPS),
    ("evaluates", (False,) * 11 + (True,)),
    ("no_sync", (False, False, True)),
    ("update", (None, "stock", "compiled", "compiled")),
    ("keeps_gradients", (False, False, False, True)),
    ("lacks_targets", (False, False, False, True)),
    ("uses_other_outputs", (False, False, False, True)),
    # Each of these makes another graph, under the layout that the first one fixed.
    ("skips_block", (None,) * 21 + (0, 1, 2)),
    ("freezes_or_thaws_block", (None,) * 27 + (0, 1, 2)),
    ("in_eval_mode", (False,) * 19 + (True,)),
)


def count_data_ranks(case):
    ranks = case["ranks"]
    for axis in AXES:
        ranks //= case["options"].get(axis, 1)
    return ranks


def _draw(rng, table):
    """Leaves out those at their plainest value."""
    drawn = {name: rng.choice(values) for name, values in table}
    return {name: drawn[name] for name, values in table if drawn[name] != values[0]}


def _draw_block(rng, kind):
    settings = _draw(rng, LAYERS[kind].SETTINGS) | _draw(rng, BLOCK_SETTINGS)
    return {"kind": kind, **settings}


def _list_divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def _draw_options(rng, ranks, axes):
    options, dp = {}, ranks
    while dp > 1 and rng.random() < 0.62:
        axis, factor = rng.choice(axes), rng.choice([*_list_divisors(dp)[1:], 2, 2])
        if dp % factor == 0:
            options[axis] = options.get(axis, 1) * factor
            dp //= factor
    options["zero"] = rng.choice((0, 1, 2, 3, 3))
    if options["zero"] and dp > 1 and rng.random() < 0.3:
        options["shard_size"] = rng.choice(_list_divisors(dp))
    if rng.random() < 0.35:
        options["ep"] = rng.choice(_list_divisors(options.get("shard_size", dp))[-2:])
    if "pp" in options:
        options["schedule"] = rng.choice(SCHEDULES)
    if "sp" in options:
        options["sp_mode"] = rng.choice(("ulysses", "ring"))
    options["recompute"] = rng.choice(("auto", "auto", "none", "full"))
    options["bucket_mb"] = rng.choice((None, 1e-5, 5e-4, 3e-3))
    options["transport"] = rng.choice(("auto", "shm", "gloo"))
    if rng.random() < 0.25:
        options["offload"] = rng.sample(OFFLOADS, rng.randint(1, 3))
    # Too little is refused with the least that would do, which the case then gets.
    options["memory_budget"] = rng.choice((None, None, None, 2**12, 2**16, 2**30))
    if "offload" in options or (options["memory_budget"] and rng.random() < 0.5):
        options["offload_dir"] = True
    plain = {"zero": 0, "ep": 1, "recompute": "auto", "transport": "auto"}
    return {name: v for name, v in options.items() if v != plain.get(name)}


def _draw_step(rng, loops, data_ranks, has_buffers, shortest):
    step = _draw(rng, STEP_SETTINGS[1:])
    if (loop := rng.choice(loops)) != "plain":
        step["loop"] = loop
    count = rng.choice((1, 2, 2, 3, 5) if "loop" in step else (1, 1, 2))
    uneven = step.get("loop") == "forward_backward" and not has_buffers
    lengths = rng.choice((range(shortest, 8), range(4, 14), (3, 16, LONGEST - 1)))

    def draw_shapes():
        own = rng.randint(1, count) if uneven and rng.random() < 0.3 else count
        return [(rng.randint(1, 4), *rng.sample(lengths, 2)) for _ in range(own)]

    # For each data rank and micro-batch: rows, length, and the length of the source.
    return {**step, "shapes": [draw_shapes() for _ in range(data_ranks)]}


def _leave_out_what_is_refused(case):
    for name in ("schedule", "input_gradient"):
        case["model"].pop(name, None)
    for block in filter(writes_buffers, case["blocks"]):
        block["over"] = "group"


def make_twin(case):
    """The same steps of a reproducible case, on one rank and without its layout."""
    kept = case["options"].keys() & {"reproducible", "precision"}
    options = {name: case["options"][name] for name in sorted(kept)}
    return {**case, "ranks": 1, "options": options, "is_twin": True}


def draw_case(seed, ranks=None):
    rng = random.Random(seed)
    ranks = ranks or rng.choice((1, 2, 2, 2, 2, 3, 4, 4, 4))
    # Drawn apart, so that the rest of a seed's case does not depend on them.
    apart = random.Random(f"reproducible {seed}")
    is_reproducible, detects = apart.random() < 0.2, apart.random() < 0.15
    options = _draw_options(rng, ranks, AXES[:1] if is_reproducible else AXES)
    if is_reproducible:
        options["reproducible"] = True
        options.pop("ep", None)
    if detects:
        options["detect_anomaly"] = True
    kinds = rng.choices(KINDS, k=rng.randint(1, 3))
    # Nearly always something for each option to split.
    if rng.random() < 0.97:
        kinds += ["attention"] * ("sp" in options or "tp" in options)
        kinds += ["experts"] * ("ep" in options)
        two_each = options.get("schedule") in ("interleaved", "zbv")
        kinds += ["mlp"] * (options.get("pp", 0) * (1 + two_each) // 2 - 1)
    rng.shuffle(kinds)
    case = {
        "seed": seed,
        "ranks": ranks,
        "options": options,
        "model": _draw(rng, MODEL_SETTINGS),
        "blocks": [_draw_block(rng, kind) for kind in kinds],
    }
    # Rounding would change an expert or a branch, and so everything.
    if rng.random() < 0.2 and not {"experts", "break"}.intersection(kinds):
        options["precision"] = rng.choice(("bf16", "fp16"))
    if is_reproducible:
        _leave_out_what_is_refused(case)
    has_buffers = any(map(writes_buffers, case["blocks"]))
    # Most keep to one graph, since a capture takes longer than all else.
    loops = rng.choice((LOOPS, LOOPS[:1], LOOPS[:2], LOOPS[2:], LOOPS[2:]))
    loops = LOOPS[2:] if is_reproducible else loops
    data_ranks = count_data_ranks(case)
    # A batch norm needs two values, and a shifted loss two tokens.
    shortest = 2 if has_buffers or case["model"].get("loss") == "shifted" else 1
    steps = [
        _draw_step(rng, loops, data_ranks, has_buffers, shortest) for _ in range(3)
    ]
    steps[-1].pop("evaluates", None)
    for step in steps:
        if is_reproducible and step.get("update"):
            step["update"] = "compiled"
    return {**case, "steps": steps}
