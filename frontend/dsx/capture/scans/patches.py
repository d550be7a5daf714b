"""Puts dsx's recurrent layers in the place of those of transformers' models.

Each model has its own copy of a function, and releases change them. So a copy is
replaced only if it has been seen to compute the same, on a small example.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dsx.capture.modes import without_listeners
from dsx.capture.monkeypatch import patched
from dsx.capture.scans import layers

Function = Callable[..., Any]


class _Substitute(NamedTuple):
    function: Function
    # That of the kernels that transformers prefers on a GPU, if it is installed.
    package: str
    # The arguments by their names. A list stands for a tensor of that shape.
    example: dict[str, Any]


_DELTA = {
    **{name: [2, 5, 2, 4] for name in ("query", "key", "value")},
    **{"g": [2, 5, 2], "beta": [2, 5, 2], "initial_state": [2, 2, 4, 4]},
    **{"output_final_state": True, "use_qk_l2norm_in_kernel": True},
}
_MAMBA2 = {
    **{"hidden_states": [2, 5, 4, 3], "dt": [2, 5, 4], "A": [4], "B": [2, 5, 2, 6]},
    **{"C": [2, 5, 2, 6], "chunk_size": 4, "D": [4], "dt_bias": [4]},
    **{"initial_states": [2, 4, 3, 6], "dt_softplus": True, "dt_limit": (0.2, 0.4)},
    "return_final_states": True,
}
_FUSED_MAMBA2 = dict.fromkeys(
    ("zxbcdt", "conv1d_weight", "conv1d_bias", "dt_bias", "A", "D", "chunk_size")
)
_MAMBA = {
    **{"hidden_states": [2, 3, 5], "dt": [2, 3, 5], "A": [3, 4], "B": [2, 4, 5]},
    **{"C": [2, 4, 5], "D": [3], "z": [2, 3, 5], "delta_bias": [3]},
    **{"delta_softplus": True, "return_last_state": True},
}
_CONVOLUTION = {
    **{"hidden_states": [2, 3, 5], "weight": [3, 4], "bias": [3]},
    "activation": "silu",
}
_SUBSTITUTES = {
    "torch_chunk_gated_delta_rule": _Substitute(layers.delta_rule, "fla", _DELTA),
    "chunk_kimi_delta_attention": _Substitute(
        layers.delta_rule, "fla", _DELTA | {"g": [2, 5, 2, 4]}
    ),
    "mamba2_chunk_scan": _Substitute(layers.mamba2, "mamba_ssm", _MAMBA2),
    "mamba2_split_conv1d_scan_combined": _Substitute(
        layers.fused_mamba2, "mamba_ssm", _FUSED_MAMBA2
    ),
    "mamba_selective_scan": _Substitute(layers.mamba, "mamba_ssm", _MAMBA),
    "causal_conv1d_fn": _Substitute(layers.convolution, "causal_conv1d", _CONVOLUTION),
}


def _list_arguments(function: Function) -> list[tuple[str, Any]]:
    arguments = inspect.signature(function).parameters.values()
    return [(a.name, a.default) for a in arguments if a.kind < a.VAR_POSITIONAL]


def _find_plain(function: Any) -> Function | None:
    """Less transformers' wrappers, which choose among kernels. None if the script has
    put anything of its own there."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    library = sys.modules["transformers"].__path__[0]
    is_own = inspect.isfunction(function) and function.__code__.co_filename.startswith(
        library
    )
    return inspect.unwrap(function) if is_own else None


@functools.cache
def _is_alike(name: str, function: Function) -> bool:
    substitute, original = _SUBSTITUTES[name], _find_plain(function)
    if original is None:
        return False
    theirs, ours = map(_list_arguments, (original, substitute.function))
    if ours and theirs != ours[: len(theirs)]:
        return False
    generator = torch.Generator().manual_seed(0)
    with without_listeners(), torch.autocast("cpu", enabled=False):
        given = {
            key: -torch.rand(value, generator=generator, dtype=torch.float32)
            if isinstance(value, list)
            else value
            for key, value in substitute.example.items()
        }
        try:
            found, expected = substitute.function(**given), original(**given)
            torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
        # Another release may fail on the example in any way.
        except Exception:
            return False
    return True


@functools.lru_cache(maxsize=1)
def _list_places(imported: int) -> list[tuple[Any, str]]:
    """While so many modules are `imported`."""
    return [
        (module, name)
        for path, module in list(sys.modules.items())
        if path.startswith("transformers.models.") and ".modeling_" in path
        for name in _SUBSTITUTES.keys() & vars(module).keys()
    ]


@functools.cache
def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _call(
    substitute: _Substitute,
    original: Function,
    is_active: Callable[[], bool],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = NotImplemented
    if is_active():
        first = (*args, *kwargs.values())[0]
        if not (_is_installed(substitute.package) and first.is_cuda):
            result = substitute.function(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


def list_scan_patches(is_active: Callable[[], bool]) -> Iterator[Any]:
    for module, name in _list_places(len(sys.modules)):
        original = vars(module)[name]
        if not isinstance(original, functools.partial) and _is_alike(name, original):
            call = functools.partial(_call, _SUBSTITUTES[name], original, is_active)
            yield patched(module, name, call)
