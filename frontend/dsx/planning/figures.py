"""The drawings of a plan's page, as SVG. All text in them is escaped here."""

import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from dsx.planning.planner_client import Json
from dsx.planning.text import MEMORY_KINDS
from dsx.units import format_bytes, format_seconds

_LEFT, _WIDTH, _ROW = 130, 1000, 22
_COLUMNS = 500
_MOST_CELLS = 32


def _frame(height: float, label: str, shapes: Iterable[str]) -> str:
    box = f"0 0 {_LEFT + _WIDTH + 10} {height:g}"
    return (
        f'<svg viewBox="{box}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
    )


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, style: str, tip: str, text: str = "") -> str:
    shape = (
        f'<rect x="{x:.2f}" y="{y:g}" width="{width:.2f}" height="{_ROW - 3}" '
        f'class="{style}{" edged" * (width > 3)}"><title>{escape(tip)}</title></rect>'
    )
    fits = text and width > 6.2 * len(text) + 3
    return shape + (_text(x + width / 2, y + 13.5, text, "inside") if fits else "")


def _label(y: float, text: str) -> str:
    return _text(_LEFT - 8, y + 14, text, "end")


def _draw_times(y: float, seconds: float) -> Iterator[str]:
    for tick in range(5):
        style = "faint " + ("", "middle", "middle", "middle", "end")[tick]
        x = _LEFT + _WIDTH * tick / 4
        yield _text(x, y + 13, format_seconds(seconds * tick / 4), style)


def _name_ranks(place: int, count: int) -> str:
    first = place * count
    return f"rank {first}" if count == 1 else f"ranks {first}-{first + count - 1}"


def _locate(rank: int, mesh: Sequence[tuple[str, int]]) -> list[str]:
    places = []
    for name, size in reversed(mesh):
        rank, place = divmod(rank, size)
        places.append(f"{name} {place}")
    return places[::-1]


def draw_mesh(plans: Json) -> str:
    """A row for each place in the pipeline. Hosts are set apart, and the ranks that
    take one batch have one shade."""
    layout, cluster = plans["layouts"][0], plans["cluster"]
    stages = len(plans["details"]["places"])
    count, in_host = cluster["ranks"] // stages, cluster["ranks_per_host"]
    team, shown = count // layout["data_ranks"], min(count, _MOST_CELLS)
    step = min((_WIDTH - 90) / (shown + shown / in_host / 3), 60)
    shapes = []
    for stage in range(stages):
        y, x = stage * _ROW, float(_LEFT)
        shapes.append(_label(y, f"pipeline rank {stage}" if stages > 1 else "ranks"))
        for rank in range(stage * count, stage * count + shown):
            x += step / 3 if rank % in_host == 0 and rank % count else 0
            places = [f"host {rank // in_host}", *_locate(rank, layout["mesh"])]
            shade = f"batch{rank % count // team % 4}"
            tip = f"rank {rank}: {', '.join(places)}"
            shapes.append(_box(x, y, step, shade, tip, str(rank)))
            x += step
        if count > shown:
            shapes.append(_text(x + 8, y + 14, f"and {count - shown} more", "faint"))
    return _frame(stages * _ROW, "The mesh", shapes)


def draw_step(plans: Json) -> str:
    """Ranks at one place in the pipeline do the same at the same time."""
    details, seconds = plans["details"], plans["layouts"][0]["step_time"]
    scale, count = _WIDTH / seconds, len(details["places"])
    shapes = []
    for number, place in enumerate(details["places"]):
        y = number * _ROW
        shapes.append(
            _label(y, _name_ranks(number, plans["cluster"]["ranks"] // count))
        )
        for function, batch, begin, end, _ in place["calls"]:
            name = details["functions"][function]["name"]
            kind = name.rstrip("0123456789")
            is_second = kind != "reduce" and int(name[len(kind) :] or 0) >= count
            tip = f"{name} of micro-batch {batch}: {format_seconds(end - begin)}"
            text = "" if kind == "reduce" else str(batch)
            x, style = _LEFT + begin * scale, kind + " second" * is_second
            shapes.append(_box(x, y, (end - begin) * scale, style, tip, text))
        update, x = place["time"]["update"], _LEFT + details["update_begin"] * scale
        tip = f"update: {format_seconds(update)}"
        shapes.append(_box(x, y, update * scale, "update", tip))
    shapes += _draw_times(count * _ROW, seconds)
    return _frame(count * _ROW + 18, "Each rank's step", shapes)


def draw_functions(functions: Sequence[Json]) -> str:
    """Each with a lane for its computation and one for its collectives."""
    seconds = max(function["seconds"] for function in functions)
    scale, y, shapes = _WIDTH / seconds, 0, []
    for function in functions:
        kind = function["name"].rstrip("0123456789")
        shapes.append(_label(y, function["name"]))
        for begin, end, module in function["work"]:
            tip = f"{module or 'communicating'}: {format_seconds(end - begin)}"
            x, width = _LEFT + begin * scale, (end - begin) * scale
            text = module if width > 7 * len(module) else module.rpartition(".")[2]
            shapes.append(_box(x, y, width, kind if module else "waiting", tip, text))
        y += _ROW * bool(function["transfers"])
        for begin, end, action, axis, size, source in function["transfers"]:
            tip = f"{action} over {axis}, {format_bytes(size)}\n{source}"
            x, width = _LEFT + begin * scale, (end - begin) * scale
            shapes.append(_box(x, y, width, "transfer", tip, axis))
        y += _ROW + 6
    return _frame(y + 14, "Inside the calls", [*shapes, *_draw_times(y - 6, seconds)])


def _sample_memory(plans: Json, place: Json) -> list[tuple[float, float]]:
    """The activations and the temporaries, where each column's sum is largest."""
    scale = _COLUMNS / plans["layouts"][0]["step_time"]
    columns = [(0.0, 0.0)] * _COLUMNS
    for function, _, begin, end, saved in place["calls"]:
        samples = plans["details"]["functions"][function]["arena"]
        step = (end - begin) / len(samples)
        for number, live in enumerate(samples):
            first = int((begin + number * step) * scale)
            last = math.ceil((begin + (number + 1) * step) * scale)
            for column in range(first, min(last, _COLUMNS)):
                found = (saved, live + place["passing"])
                columns[column] = max(columns[column], found, key=sum)
    # Saved activations stay while the rank waits for another.
    for earlier, later in zip(place["calls"], place["calls"][1:], strict=False):
        for column in range(int(earlier[3] * scale), int(later[2] * scale)):
            held = (min(earlier[4], later[4]), 0)
            columns[column] = max(columns[column], held, key=sum)
    return columns


def draw_memory(plans: Json, place: Json) -> str:
    height, memory, budget = 170, place["memory"], plans["memory_budget"]
    lines = {"peak": memory["total"]}
    if budget < 3 * memory["total"]:
        lines["budget"] = budget
    scale = (height - 10) / max(*lines.values(), 1)
    state = tuple(memory[kind] for kind in MEMORY_KINDS[:3])
    columns = [state + changing for changing in _sample_memory(plans, place)]
    shapes = []
    for count, kind in reversed(list(enumerate(MEMORY_KINDS, start=1))):
        tops = (height - sum(column[:count]) * scale for column in columns)
        steps = "".join(f"V{top:.1f}h{_WIDTH / _COLUMNS:g}" for top in tops)
        shapes.append(
            f'<path d="M{_LEFT} {height}{steps}V{height}z" class="{kind}">'
            f"<title>{kind}: at most {format_bytes(memory[kind])}</title></path>"
        )
    # Where the two are close, one label goes above the other.
    taken = math.inf
    for name, size in sorted(lines.items(), key=lambda line: line[1]):
        y = height - size * scale
        taken = min(max(y, 22) if taken == math.inf else y, taken - 13)
        shapes.append(f'<path d="M{_LEFT} {y:.1f}h{_WIDTH}" class="limit"/>')
        shapes.append(_label(taken - 10, f"{name} {format_bytes(size)}"))
    shapes += _draw_times(height, plans["layouts"][0]["step_time"])
    return _frame(height + 18, "Memory over the step", shapes)
