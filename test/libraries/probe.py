"""Runs a script, and notes beside its log what dsx has made of its models.

Usage: probe.py SCRIPT FOLDER [ARGUMENTS]
"""

import json
import os
import runpy
import sys
from pathlib import Path

sys.argv.pop(0)
sys.path.insert(0, str(Path(sys.argv[0]).parent))
kept = runpy.run_path(sys.argv[0], run_name="__main__")

import dsx  # noqa: E402
from dsx.model.engine import list_engines  # noqa: E402


def describe(engine):
    parameters, report = list(engine.model.parameters()), dsx.explain(engine.model)
    held = sum(getattr(each, "piece", each).numel() for each in parameters)
    return {
        "held": held / sum(each.numel() for each in parameters),
        "compiles": report.compiles,
        "in_waves": engine.waves.pipelined,
        "report": str(report),
    }


models = [describe(engine) for engine in list_engines()]
if os.environ["RANK"] == "0":
    Path(sys.argv[1], "models.json").write_text(json.dumps(models))
