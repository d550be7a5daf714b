"""`dsx merge`: a checkpoint's weights as safetensors, for `from_pretrained`."""

import argparse
import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from tqdm import tqdm

from dsx.checkpoint import hooks, quantized
from dsx.checkpoint.folder import MANIFEST, Permissions, make_path
from dsx.checkpoint.values import StoredTensor
from dsx.errors import Error
from dsx.native import memory, runtime
from dsx.state.meta import recorder
from dsx.state.parameters import list_state
from dsx.state.remote.urls import Location, Url, is_taken
from dsx.units import list_names

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def _parse_size(text: str) -> int:
    # A bare K, M, G or T counts in thousands.
    size = runtime.parse_bytes(re.sub(r"(?i)(?<=[kmgti])$", "B", text.strip()))
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or 1GiB")
    return size


def declare(commands: Any) -> None:
    summary = "write a checkpoint's weights as safetensors, for from_pretrained"
    parser = commands.add_parser("merge", help=summary, description=summary)
    parser.add_argument("checkpoint", help="a folder or URL that dsx.save wrote")
    parser.add_argument("-o", "--output", required=True, help="a folder or URL")
    parser.add_argument(
        "--max-shard-size",
        type=_parse_size,
        default="5GB",
        metavar="SIZE",
        help="of one file, and about the memory needed; default: 5GB",
    )
    parser.add_argument(
        "--no-config",
        action="store_true",
        help="write only the tensors, for load_state_dict, as suits a wrapped model",
    )
    parser.set_defaults(run=_run)


def _cut_shards(tensors: Mapping[str, StoredTensor], most: int) -> dict[str, list[str]]:
    """The names in each file. A tensor that is too large has one to itself."""
    shards: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > most:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": names
        for number, names in enumerate(shards, 1)
    }


def _list_entries(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the model's `state_dict`, with a tied tensor under its first name."""
    state = hooks.apply(quantized.list_saved(tree), tree["modules"], tree.get("hooks"))
    firsts = dict[str, str]()
    return {
        name: value
        for name, value in state.items()
        if not isinstance(value, StoredTensor)
        or firsts.setdefault(value.key, name) == name
    }


def _list_expected(config: dict[str, Any]) -> Collection[str] | None:
    """The tensors that `from_pretrained` looks for, if transformers can say."""
    try:
        import transformers

        kind = getattr(transformers, config["architectures"][0])
        with recorder.paused(), torch.device("meta"):
            model = kind(kind.config_class.from_dict(config))
    except Exception:  # It is not installed, or the class is not one of its own.
        return None
    return dict(list_state(model))


def _check_configuration(tree: Mapping[str, Any], checkpoint: Location) -> None:
    """`from_pretrained` gives random values to what it does not find under the names
    that the configuration implies."""
    if "config.json" not in tree["files"]:
        return
    names = {*tree["model"], *tree["tied"], *tree.get("left_out", ())}
    # Earlier releases did not note the package, so the names must tell.
    package = tree.get("package")
    fits = package is not None
    if any(".base_layer." in name for name in names):
        fits = False
    elif tree.get("package", "transformers") == "transformers":
        expected = _list_expected(json.loads(tree["files"]["config.json"]))
        fits = fits if expected is None else names.issuperset(expected)
    if not fits:
        raise Error(
            f"from_pretrained may not find the tensors of {checkpoint} under the "
            "names that its config.json implies, as when a model is wrapped or has "
            f"adapters; the first is `{min(names, default='')}`. dsx.load it into the "
            "model without dsx.compile, and call save_pretrained on the transformers "
            "model inside; for peft, on `model.merge_and_unload()`. For "
            "load_state_dict, pass --no-config"
        )


def _list_configurations(tree: Mapping[str, Any], output: Location) -> dict[str, bytes]:
    """Those that `output` lacks."""
    lacking = {}
    for name in tree["files"].keys() & {"config.json", "generation_config.json"}:
        file, text = output / name, tree["files"][name].encode()
        if not is_taken(file):
            lacking[name] = text
        elif not file.is_file() or file.read_bytes() != text:
            raise Error(f"{output} already has another {name}; name another folder")
    return lacking


def _publish(draft: Path, output: Path, source: Permissions | None) -> None:
    """Replaces no file, and opens none to those who cannot read the `source`."""
    files, made = sorted(draft.iterdir()), []
    try:
        for file in files:
            (output / file.name).touch(exist_ok=False)
            made.append(output / file.name)
        for file, place in zip(files, made, strict=True):
            if source is not None:
                source._replace(mode=source.mode & place.stat().st_mode).apply(file)
            file.replace(place)
    except OSError:
        for place in made:
            place.unlink()
        raise


def _upload(draft: Path, output: Url) -> None:
    """By their names, the file that `from_pretrained` looks for comes last."""
    made: list[Url] = []
    try:
        for file in sorted(draft.iterdir()):
            if (place := output / file.name).exists():
                raise Error(f"{output} already has {file.name}; name another folder")
            made.append(place)
            with file.open("rb") as source, place.open("wb") as target:
                shutil.copyfileobj(source, target)
    except BaseException:
        for place in made:
            with contextlib.suppress(Error):
                place.unlink(missing_ok=True)
        raise


def _write(folder: Path, tensors: Mapping[str, StoredTensor], most: int) -> None:
    shards = _cut_shards(tensors, most)
    for file, names in tqdm(shards.items(), unit="file", disable=None, leave=False):
        safetensors.torch.save_file(
            {name: tensors[name].read() for name in names},
            folder / file,
            {"format": "pt"},
        )
        memory.release_freed()
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(t.nbytes for t in tensors.values())},
            "weight_map": {n: file for file, names in shards.items() for n in names},
        }
        text = json.dumps(index, indent=2)
        (folder / "model.safetensors.index.json").write_text(text + "\n")


def _run(arguments: argparse.Namespace) -> None:
    from dsx.checkpoint.reader import Reader

    output = make_path(arguments.output, "dsx merge")
    try:
        reader = Reader(path := make_path(arguments.checkpoint, "dsx merge"))
        names = [MANIFEST, *(file.name for file in reader.files)]
        permissions = Permissions.find(path / name for name in names)
        tree = reader.get_tree("shared")
        if arguments.no_config:
            tree["files"] = {}
        _check_configuration(tree, path)
        if left_out := tree.get("left_out"):
            raise Error(
                f"{path} was saved with frozen=False, and lacks "
                f"{list_names(left_out)}; dsx.load it into the model, and save that"
            )
        if isinstance(output, Path):
            output.mkdir(parents=True, exist_ok=True)
        for file in output.iterdir():
            if _WEIGHTS.fullmatch(file.name):
                raise Error(f"{output} already has {file.name}; name another folder")
        configurations, entries = (
            _list_configurations(tree, output),
            _list_entries(tree),
        )
        tensors = {k: v for k, v in entries.items() if isinstance(v, StoredTensor)}
        # So that a failure leaves no model that lacks a part.
        beside = output if isinstance(output, Path) else None
        with tempfile.TemporaryDirectory(dir=beside, prefix=".") as draft:
            _write(Path(draft), tensors, arguments.max_shard_size)
            for name, text in configurations.items():
                Path(draft, name).write_bytes(text)
            if isinstance(output, Url):
                _upload(Path(draft), output)
            else:
                _publish(Path(draft), output, permissions)
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot merge into {output}: {error}") from None
    count = sum(tensor.numel() for tensor in tensors.values())
    print(f"Wrote {output}: {len(tensors)} tensors, {count:,} elements")
    if others := entries.keys() - tensors.keys():
        print(f"It lacks {list_names(others)}, since safetensors holds only tensors")
