"""Plans in words, for the terminal and for the page."""

from collections.abc import Callable, Iterator, Mapping

from dsx.planning.planner_client import Json
from dsx.units import format_bytes, format_count, format_seconds

MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries")


def describe_job(plans: Json) -> str:
    cluster, rows = plans["cluster"], format_count(plans["global_batch"], "row")
    length = f" of {plans['tokens']:,} tokens" if plans["tokens"] else ""
    return (
        f"{plans['parameters']:,} parameters, {rows}{length} a step, on "
        f"{cluster['ranks']:,} x {cluster['name']} with "
        f"{format_bytes(plans['memory_budget'])} each"
    )


def describe_batch(layout: Json) -> str:
    count = format_count(layout["micro_batches"], "micro-batch", "micro-batches")
    return (
        f"{format_count(layout['data_ranks'], 'data rank')} x {count} x "
        f"{format_count(layout['micro_batch'], 'row')}"
    )


def describe_rate(layout: Json) -> str:
    unit = "tokens" if layout["tokens_per_second"] else "rows"
    rate = layout[f"{unit}_per_second"]
    return f"{rate:,.0f} {unit}/s" if rate >= 100 else f"{rate:.3g} {unit}/s"


def _list_parts(parts: Mapping[str, float], write: Callable[[float], str]) -> str:
    """The largest first."""
    ordered = sorted(parts.items(), key=lambda part: -part[1])
    return ", ".join(f"{k.replace('_', ' ')} {write(v)}" for k, v in ordered if v)


def describe_time(layout: Json) -> str:
    shares = {
        key.replace("products", "matmuls"): round(seconds / layout["step_time"], 2)
        for key, seconds in layout["time"].items()
    }
    return _list_parts(shares, "{:.0%}".format)


def describe_traffic(layout: Json) -> str:
    return _list_parts(layout["traffic"], format_bytes) or "none"


def describe_closeness(plans: Json) -> Iterator[str]:
    """Nothing, unless the planner cannot tell the first layouts apart."""
    count = sum(layout["close_to_fastest"] for layout in plans["layouts"])
    if count > 1:
        yield (
            f"The first {count} are within {plans['error']:.0%} of the fastest, which "
            "is the planner's own error, so the simplest comes first."
        )


def describe_plans(plans: Json) -> Iterator[str]:
    yield describe_job(plans)
    if plans["layouts"]:
        yield "These are predictions. Memory and traffic are one rank's, at most."
    yield from describe_closeness(plans)
    for number, layout in enumerate(plans["layouts"], start=1):
        memory = layout["memory"]
        kinds = ", ".join(f"{k} {format_bytes(memory[k])}" for k in MEMORY_KINDS)
        yield ""
        yield f"{number}. {layout['line']}"
        yield f"   batch    {describe_batch(layout)}"
        yield (
            f"   step     {format_seconds(layout['step_time'])}, "
            f"{describe_rate(layout)}, MFU {layout['utilisation']:.0%}"
        )
        yield f"   time     {describe_time(layout)}"
        yield f"   memory   {format_bytes(memory['total'])}: {kinds}"
        if layout["offloaded"]:
            yield f"   offloads {', '.join(layout['offloaded'])}"
        yield f"   traffic  {describe_traffic(layout)}"
    if plans["layouts"] and "shortage" in plans:
        yield ""
        yield plans["shortage"][0].upper() + plans["shortage"][1:]
