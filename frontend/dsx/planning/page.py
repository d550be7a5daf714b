"""One HTML page about a plan. It has no scripts, and loads nothing."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from dsx.errors import Error
from dsx.planning import figures, text
from dsx.planning.planner_client import Json
from dsx.units import format_bytes, format_seconds

# Of a phase's IR, beyond which its middle is left out.
_MOST_CHARACTERS = 600_000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _paragraph(words: str, keys: Iterable[str] = ()) -> str:
    legend = (
        f' <span><i class="key {k}"></i>{k.replace("_", " ")}</span>' for k in keys
    )
    return f"<p>{escape(words)}{''.join(legend)}</p>"


def _scroll(content: str) -> str:
    return f'<div class="scroll">{content}</div>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def write(cells: Sequence[object], tag: str) -> str:
        return "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)

    body = "".join(f"<tr>{write(row, 'td')}</tr>" for row in rows)
    return _scroll(f"<table><tr>{write(heads, 'th')}</tr>{body}</table>")


def _fold(title: str, content: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{content}</details>"


def _list_layouts(plans: Json) -> str:
    heads = ("Layout", "Step", "Rate", "Utilisation", "Memory")
    rows = [
        (
            layout["line"],
            format_seconds(layout["step_time"]),
            text.describe_rate(layout),
            f"{layout['utilisation']:.0%}",
            format_bytes(layout["memory"]["total"]),
        )
        for layout in plans["layouts"]
    ]
    return _table(heads, rows)


def _pick_functions(details: Json, place: Json) -> list[Json]:
    """Each of a place's functions as its last call runs it."""
    called = (details["functions"][call[0]] for call in place["calls"])
    return list({function["name"]: function for function in called}.values())


def _list_collectives(details: Json) -> str:
    counts = collections.Counter[tuple[str, ...]]()
    for place in details["places"]:
        calls = collections.Counter(call[0] for call in place["calls"])
        for number, count in calls.items():
            function = details["functions"][number]
            for _, _, action, axis, size, source in function["transfers"]:
                key = (function["name"], action, axis, format_bytes(size), source)
                counts[key] += count
    heads = ("In", "Collective", "Over", "Size", "Source", "Times a step")
    rows = ((*key, count) for key, count in counts.items())
    return _fold(f"{len(counts):,} collectives", _table(heads, rows))


def _shorten(ir: str) -> str:
    if len(ir) <= _MOST_CHARACTERS:
        return ir
    head = ir[: _MOST_CHARACTERS // 2].rpartition("\n")[0]
    tail = ir[-_MOST_CHARACTERS // 2 :].partition("\n")[2]
    left_out = ir.count("\n") - head.count("\n") - tail.count("\n") - 1
    return f"{head}\n\n// {left_out:,} lines left out; --dump-dir writes all\n\n{tail}"


def _list_phases(dump_dir: Path) -> Iterator[str]:
    for path in sorted(dump_dir.glob("[0-9][0-9]-*.mlir")):
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
        # The tables of locations are as long as the ops, and the source is above.
        ir = "\n".join(
            line.rpartition(" loc(#loc")[0] or line
            for line in lines
            if not line.startswith("#loc")
        )
        yield _fold(path.stem, f"<pre>{escape(_shorten(ir))}</pre>")


def _list_sections(title: str, plans: Json, dump_dir: Path) -> Iterator[str]:
    layout, details = plans["layouts"][0], plans["details"]
    places = details["places"]
    yield f"<h1>{escape(title)}</h1>"
    yield _paragraph(f"{text.describe_job(plans)}. All figures are predictions.")
    if "shortage" in plans:
        yield f'<p class="warning">{escape(plans["shortage"])}</p>'
    yield from map(_paragraph, text.describe_closeness(plans))
    yield _list_layouts(plans)

    yield f"<h2>The mesh{' of the first' * (len(plans['layouts']) > 1)}</h2>"
    axes = " x ".join(f"{name} {size}" for name, size in layout["mesh"]) or "One rank"
    yield _paragraph(
        f"{axes}; {text.describe_batch(layout)}. Ranks of one shade share a batch, "
        f"and gaps part the hosts. A rank sends: {text.describe_traffic(layout)}."
    )
    yield _scroll(figures.draw_mesh(plans))

    yield "<h2>Each rank's step</h2>"
    kinds = {each["name"].rstrip("0123456789"): 0 for each in details["functions"]}
    yield _paragraph(f"Time: {text.describe_time(layout)}.", [*kinds, "update"])
    yield _scroll(figures.draw_step(plans))

    peak = max(places, key=lambda place: place["memory"]["total"])
    where = f" on pipeline rank {places.index(peak)}" * (len(places) > 1)
    yield f"<h2>Memory{where}</h2>"
    yield _paragraph("In use; what is freed stays reserved.", text.MEMORY_KINDS)
    yield _scroll(figures.draw_memory(plans, peak))

    yield "<h2>Inside the calls</h2>"
    yield _paragraph("Point at a box to see what it is.", ["waiting", "transfer"])
    for number, place in enumerate(places):
        if functions := _pick_functions(details, place):
            drawing = _scroll(figures.draw_functions(functions))
            yield (
                drawing if place is peak else _fold(f"Pipeline rank {number}", drawing)
            )

    yield "<h2>Modules and collectives</h2>"
    usage = "\n".join(details["usage"])
    yield _fold("Modules, for one micro-batch", f"<pre>{escape(usage)}</pre>")
    yield _list_collectives(details)
    yield from (_paragraph(f"Remark: {remark}") for remark in layout["remarks"])
    yield "<h2>The IR after each phase</h2>"
    yield from _list_phases(dump_dir)


def write_page(path: Path, title: str, plans: Json, dump_dir: Path) -> None:
    """About the first layout, whose phases lie in `dump_dir`."""
    style = Path(__file__).with_suffix(".css").read_text()
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}: a dsx plan</title>",
        f"<style>{style}</style></head><body>",
        *_list_sections(title, plans, dump_dir),
        "</body></html>\n",
    ]
    try:
        path.write_text("\n".join(parts), encoding="utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
