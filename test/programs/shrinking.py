"""Makes a failing case smaller, for as long as it still fails."""

from programs.drawing import AXES, count_data_ranks

# Options that mean nothing without another.
_FOLLOWERS = {
    "pp": ("schedule",),
    "sp": ("sp_mode",),
    "zero": ("shard_size",),
    "offload": ("offload_dir",),
    "memory_budget": ("offload_dir",),
}


def _omit(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


def _drop_option(case, name):
    options = _omit(case["options"], name, *_FOLLOWERS.get(name, ()))
    ranks = case["ranks"] // (case["options"][name] if name in AXES else 1)
    return {**case, "options": options, "ranks": ranks}


def _keep_data_ranks(case, count):
    options = _omit(case["options"], "shard_size", "ep")
    if "ep" in case["options"] and count > 1:
        options["ep"] = count
    return {
        **case,
        "ranks": case["ranks"] // count_data_ranks(case) * count,
        "options": options,
        "steps": [{**s, "shapes": s["shapes"][:count]} for s in case["steps"]],
    }


def _replace(case, key, index, *items):
    return {**case, key: [*case[key][:index], *items, *case[key][index + 1 :]]}


def list_smaller(case):
    """Cases that lack one thing of this one, the largest things first."""
    for key, least in (("steps", 1), ("blocks", 0)):
        if len(case[key]) > least:
            yield from (_replace(case, key, i) for i in range(len(case[key])))
    for count in range(1, min(3, count_data_ranks(case))):
        yield _keep_data_ranks(case, count)
    yield from (_drop_option(case, name) for name in case["options"])
    yield from ({**case, "model": _omit(case["model"], name)} for name in case["model"])
    for key in ("blocks", "steps"):
        for index, item in enumerate(case[key]):
            for name in _omit(item, "kind", "shapes"):
                # The other loops need as many micro-batches on each rank.
                if name != "loop" or len({*map(len, item["shapes"])}) == 1:
                    yield _replace(case, key, index, _omit(item, name))
    for index, step in enumerate(case["steps"]):
        fewer = [own[:1] for own in step["shapes"]]
        plain = [[(2, 4, 3)] * len(own) for own in step["shapes"]]
        for shapes in (fewer, plain):
            if shapes != step["shapes"]:
                yield _replace(case, "steps", index, {**step, "shapes": shapes})


def shrink(case, fails):
    """Goes through the smaller cases once, and keeps each for which `fails` holds."""
    tried = 0
    while smaller := list(list_smaller(case))[tried:]:
        if fails(smaller[0]):
            case = smaller[0]
        else:
            tried += 1
    return case
