"""DeepSpeed's folder of checkpoints: one for each tag, and `latest` names the last."""

import os
import secrets

from dsx.checkpoint import coordination
from dsx.checkpoint.folder import LATEST, Permissions, create, make_path, read_latest
from dsx.distributed.ranks import Ranks
from dsx.state.remote.urls import Location, Url


def locate_folder(ranks: Ranks, path: object, caller: str) -> Location:
    """Raises on all ranks, also if only one host lacks a protocol's package."""
    coordination.run_step(ranks, caller, lambda: str(make_path(path, caller)))
    return make_path(path, caller)


def mark_latest(ranks: Ranks, folder: Location, tag: str) -> None:
    def write() -> None:
        if ranks.index == 0:
            # Another job may be doing the same.
            draft = folder / f".{LATEST}.{secrets.token_hex(8)}.partial"
            if isinstance(draft, Url):
                draft.write_bytes(tag.encode())
                draft.replace(draft.parent / LATEST)
                return
            with create(draft, Permissions.find([folder / LATEST])) as file:
                file.write(tag.encode())
                os.fsync(file)
            draft.replace(draft.parent / LATEST)

    coordination.run_step(ranks, "engine.save_checkpoint", write)


def find_checkpoint(ranks: Ranks, folder: Location, tag: object) -> Location | None:
    """That of `tag`, or else the latest, as rank 0 sees it. None if there is none."""

    def look() -> str | None:
        if ranks.index > 0 or (tag is None and not (folder / LATEST).is_file()):
            return None
        return read_latest(folder) if tag is None else str(tag)

    found = coordination.run_step(ranks, "engine.load_checkpoint", look)[0]
    return None if found is None else folder / found
