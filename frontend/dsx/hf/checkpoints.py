"""The Trainer's checkpoints: transformers' files, with one of dsx in a subfolder."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from dsx.checkpoint import coordination, draft
from dsx.checkpoint.folder import MANIFEST, follow_latest
from dsx.checkpoint.foreign.load import is_foreign
from dsx.errors import Error
from dsx.model.engine import Engine
from dsx.model.state_dicts import is_saving_alone
from dsx.model.whole_parameters import gathered_on_host, list_saved

SUBFOLDER = "dsx"

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# The Trainer writes this last.
_STATE = "trainer_state.json"


def write_whole(engine: Engine, write: Callable[[], None]) -> None:
    """Calls `write` on rank 0 while that holds the weights, and waits for it."""
    if is_saving_alone(engine):
        return write()
    work = write if engine.ranks.index == 0 else lambda: None
    with gathered_on_host(engine, list_saved(engine.model)):
        coordination.run_step(engine.ranks, "Trainer.save_model", work, slow=True)


def find_state(checkpoint: str) -> Path | None:
    """What `dsx.load` reads. There is none with `save_only_model`, or from
    transformers' own Trainer under DDP."""
    folder = Path(checkpoint, SUBFOLDER)
    if (folder / MANIFEST).exists() or any(folder.glob("*.dsxdata")):
        return folder
    return folder.parent if is_foreign(follow_latest(folder.parent)) else None


def disown(engine: Engine, checkpoint: Path, replaces_state: bool) -> None:
    """Before a save over an earlier run's, so that the two are never taken for one."""

    def remove() -> None:
        if engine.ranks.index == 0:
            (checkpoint / _STATE).unlink(missing_ok=True)
            if not replaces_state:
                draft.discard(checkpoint / SUBFOLDER)

    coordination.run_step(engine.ranks, "Trainer.train", remove, slow=True)


def _is_complete(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / _STATE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def find_last(engine: Engine, output_dir: str) -> str:
    """The latest checkpoint whose save came to its end, as rank 0 sees it."""

    def look() -> str | None:
        if engine.ranks.index > 0:
            return None
        steps = {
            int(found[1]): folder
            for folder in Path(output_dir).glob("checkpoint-*")
            if (found := _CHECKPOINT.fullmatch(folder.name)) and _is_complete(folder)
        }
        if not steps:
            raise Error(
                f"{output_dir} has no complete checkpoint; leave "
                "`resume_from_checkpoint` out to start anew"
            )
        return str(steps[max(steps)])

    return coordination.run_step(engine.ranks, "Trainer.train", look)[0]
