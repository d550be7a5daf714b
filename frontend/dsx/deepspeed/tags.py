"""DeepSpeed's folder of checkpoints: one for each tag, and `latest` names the last."""

import os
import secrets
from pathlib import Path

from dsx.checkpoint import coordination
from dsx.checkpoint.folder import MANIFEST, Permissions, create
from dsx.distributed.ranks import Ranks
from dsx.errors import Error

_LATEST = "latest"


def mark_latest(ranks: Ranks, folder: Path, tag: str) -> None:
    def write() -> None:
        if ranks.index == 0:
            # Another job may be doing the same.
            draft = folder / f".{_LATEST}.{secrets.token_hex(8)}.partial"
            with create(draft, Permissions.find([folder / _LATEST])) as file:
                file.write(tag.encode())
                os.fsync(file)
            draft.replace(folder / _LATEST)

    coordination.run_step(ranks, "engine.save_checkpoint", write)


def find_checkpoint(ranks: Ranks, folder: Path, tag: object) -> Path | None:
    """That of `tag`, or else the latest, as rank 0 sees it. None if there is none."""

    def look() -> str | None:
        latest = folder / _LATEST
        if ranks.index > 0 or (tag is None and not latest.is_file()):
            return None
        path = folder / (latest.read_text().strip() if tag is None else str(tag))
        if any(path.glob("*_model_states.pt")) and not (path / MANIFEST).exists():
            raise Error(
                f"DeepSpeed wrote {path}, and dsx does not read its format. Convert "
                "it with its zero_to_fp32.py, and give the weights to load_state_dict"
            )
        return str(path)

    found = coordination.run_step(ranks, "engine.load_checkpoint", look)[0]
    return None if found is None else Path(found)
