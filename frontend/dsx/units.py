"""Amounts and lists as people read them."""

from collections.abc import Collection, Sequence

from dsx.native import runtime

format_bytes = runtime.format_bytes


def format_seconds(seconds: float) -> str:
    if seconds >= 999.5:
        return f"{seconds:.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def format_count(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def list_names(names: Collection[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(f"`{name}`" for name in sorted(names)[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def name_ranks(ranks: Sequence[int]) -> str:
    """The first few, for a message."""
    more = f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
