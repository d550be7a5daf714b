"""The settings of PyTorch under which ops on fake tensors are recorded."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch._decomp import decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor

from dsx.capture.attention import whole_attention
from dsx.capture.collectives import whole_collectives
from dsx.capture.monkeypatch import assigned, patched
from dsx.capture.recorder import Recorder
from dsx.compat import decompose_lstm_layer
from dsx.native.memory import without_collector


@contextlib.contextmanager
def without_saving_hooks(only: object = None) -> Iterator[None]:
    """All hooks on saved tensors, or the innermost that pack with `only`."""
    autograd, popped = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        if only not in (None, hooks[0]):
            break
        popped.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    caches, grad = torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
    # Autocast's cache would carry tensors between functions.
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            # A trace makes many objects that last, and would be searched often.
            without_collector(),
            # Those of a checkpoint around the model would count the trace's tensors.
            without_saving_hooks(),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            torch.autograd.set_multithreading_enabled(False),
            # Or the backward of a write through a view would use `as_strided`.
            torch.autograd.grad_mode._force_original_view_tracking(True),
            # Their fused layers keep workspaces whose sizes only they know.
            assigned(torch.backends.mkldnn, "enabled", False),
            assigned(torch.backends.cudnn, "enabled", False),
            # Fake tensors log every failure, and we recover from it or report it.
            assigned(logging.getLogger(fake_tensor.__name__), "disabled", True),
            enable_python_dispatcher(),
            patched(decompositions, "one_layer_lstm", decompose_lstm_layer),
            whole_attention(recorder),
            whole_collectives()
            if recorder.abilities.communicates
            else contextlib.nullcontext(),
            recorder.fake_mode,
            recorder,
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
