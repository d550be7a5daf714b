"""DeepSpeed's folder of checkpoints: one for each tag, and `latest` names the last."""

import os
import secrets
from pathlib import Path

from dsx.checkpoint import coordination
from dsx.checkpoint.folder import LATEST, Permissions, create, follow_latest
from dsx.distributed.ranks import Ranks


def mark_latest(ranks: Ranks, folder: Path, tag: str) -> None:
    def write() -> None:
        if ranks.index == 0:
            # Another job may be doing the same.
            draft = folder / f".{LATEST}.{secrets.token_hex(8)}.partial"
            with create(draft, Permissions.find([folder / LATEST])) as file:
                file.write(tag.encode())
                os.fsync(file)
            draft.replace(folder / LATEST)

    coordination.run_step(ranks, "engine.save_checkpoint", write)


def find_checkpoint(ranks: Ranks, folder: Path, tag: object) -> Path | None:
    """That of `tag`, or else the latest, as rank 0 sees it. None if there is none."""

    def look() -> str | None:
        if ranks.index > 0 or (tag is None and not (folder / LATEST).is_file()):
            return None
        return str(follow_latest(folder) if tag is None else folder / str(tag))

    found = coordination.run_step(ranks, "engine.load_checkpoint", look)[0]
    return None if found is None else Path(found)
