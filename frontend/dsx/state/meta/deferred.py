"""The tensor class of a model that is loaded or built for ZeRO-3, until `dsx.compile`.

To the script it is a plain tensor. Moves, casts, copies and initialisers only change
its recipe. Any other use reads the values and turns the very object into a plain
tensor, so a model that is never compiled ends up as if it had been loaded at once.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.state import boxes
from dsx.state.lazy import Contents, LazyTensor, SourcedTensor, replace_tensor
from dsx.state.meta.recipes import Recipe, make_constant, make_draw
from dsx.state.sharded import PartialTensor, WrapperTensor, get_whole

aten = torch.ops.aten

# Attributes and functions that need no values.
_DESCRIPTIONS = frozenset(
    """shape dtype device layout ndim itemsize nbytes requires_grad requires_grad_ grad
    grad_fn is_leaf retains_grad is_cpu is_cuda is_xpu is_mps is_xla is_meta is_sparse
    is_nested is_quantized is_mkldnn _version size dim ndimension numel nelement stride
    storage_offset element_size is_contiguous is_floating_point is_complex is_inference
    get_device __len__ _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
# Those whose ops may only extend the recipe.
_EXTENSIONS = frozenset(
    """to cpu cuda type float double half bfloat16 contiguous clone copy_ zero_ fill_
    normal_ uniform_ add add_ sub sub_ mul mul_ div div_ clamp_ erfinv_""".split()  # noqa: SIM905
)
_POINTWISE = ("add", "sub", "mul", "div", "clamp", "erfinv")
# A loop of edits would otherwise nest without end.
_MOST_DEPTH = 32
_CAN_ASSIGN = aten._has_compatible_shallow_copy_type.default
_SAME_STRIDES = (None, torch.preserve_format, torch.contiguous_format)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


class DeferredTensor(SourcedTensor):
    def __new__(cls, *description: Any) -> Self:
        with torch.inference_mode(False):
            return super().__new__(cls, *description)

    @classmethod
    def follow(cls, recipe: Recipe, shape: Sequence[int], device: torch.device) -> Self:
        watch_assignments()
        return cls(Contents(recipe, was_plain=True), shape, recipe.dtype, device)

    @property
    def recipe(self) -> Recipe | None:
        """None once it or an alias has been read."""
        source, is_unread = self.contents.source, self.contents.whole is None
        return source if is_unread and isinstance(source, Recipe) else None

    def _make_alias(self) -> "DeferredTensor":
        return DeferredTensor(self.contents, self.shape, self.dtype, self.device)

    def get_whole(self) -> Tensor:
        contents = self.contents
        # Otherwise dsx.compile has widened the parameter that this is an alias of.
        if contents.whole is not None and contents.whole.dtype == self.dtype:
            return contents.whole
        with _unobserved():
            whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            contents.source(boxes.list_boxes(whole, None))
        if contents.whole is not None:
            contents = self.contents = Contents(contents.source)
        contents.whole = whole
        return whole

    def _become(self, values: Tensor) -> None:
        with _unobserved():
            is_parameter = isinstance(self, nn.Parameter)
            new = nn.Parameter(values, False) if is_parameter else values.data
            # An `autograd.Function` takes its inputs' edges before any hook sees them.
            has_edge = self.requires_grad and self._use_count() > 1
            replace_tensor(self, new)
            if has_edge:
                # `new` has become the tensor that the edge leads to.
                new.register_hook(functools.partial(torch.autograd.backward, self))
        if type(self) in (Tensor, nn.Parameter):
            del vars(self)["_is_param"]

    def settle(self) -> None:
        """Makes it a plain tensor."""
        self._become(self.get_whole())

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name == "__get__" or (name == "__set__" and len(tensors) == 1):
            name = getattr(func.__self__, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIPTIONS:
                return func(*args, **kwargs)
            takes_all = name == "__getitem__" and args[1] is ...
            if name == "detach" or (takes_all and not args[0].requires_grad):
                return (*args, *kwargs.values())[0]._make_alias()
            is_recorded = torch.is_grad_enabled() and any(
                each.requires_grad for each in tensors
            )
            is_initializer = getattr(func, "__module__", "") == nn.init.__name__
            is_ours = all(type(x) in (cls, Tensor, nn.Parameter) for x in tensors)
            if is_ours and (
                is_initializer or (name in _EXTENSIONS and not is_recorded)
            ):
                result = func(*args, **kwargs)
                for each in tensors:
                    if isinstance(each, cls) and each.recipe is None:
                        each.settle()
                return result
        if not any(isinstance(each, cls) for each in tensors):
            # It is in a container that only the function looks into.
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        for each in tensors:
            if isinstance(each, cls):
                each.settle()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        with torch._C.DisableTorchFunction():
            if op is _CAN_ASSIGN:
                return _prepare_assignment(*args)
            if isinstance(first, cls) and (recipe := first.recipe) is not None:
                result = first._extend(recipe, op, args[1:], kwargs)
                if result is not None:
                    return result
            args, kwargs = tree_map_only(cls, cls.get_whole, (args, kwargs))
            return op(*args, **kwargs)

    def _extend(self, recipe: Recipe, op: Any, rest: Any, kwargs: Any) -> Tensor | None:
        """The op's result, if that takes no values."""
        name = op._opname
        if recipe.depth > _MOST_DEPTH:
            return None
        if op in (aten._to_copy.default, aten.clone.default):
            return self._copy(recipe, **kwargs)
        if name == "copy_":
            self._overwrite(rest[0])
            return self
        operands = tree_leaves((rest, kwargs))
        are_numbers = all(isinstance(each, int | float | None) for each in operands)
        if not (are_numbers and self.is_floating_point()):
            return None
        if name in _POINTWISE:
            write = getattr(aten, f"{name}_")
            return self._copy(recipe.then(write, *rest, **kwargs))
        if name in ("normal_", "uniform_"):
            return self if self.draw(op, *rest, **kwargs) else None
        if name in ("zero_", "fill_"):
            value = rest[0] if rest else 0
            self.contents.source = make_constant(value, self.dtype, recipe.may_draw)
        elif name.removesuffix("_") in _POINTWISE:
            self.contents.source = recipe.then(op, *rest, **kwargs)
        else:
            return None
        return self

    def _copy(
        self,
        recipe: Recipe,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        **others: Any,
    ) -> Tensor | None:
        if others.get("memory_format") not in _SAME_STRIDES or others.get("pin_memory"):
            return None
        # This gives the device its index, and raises if there is none such.
        empty = torch.empty(0, dtype=dtype or self.dtype, device=device or self.device)
        if empty.is_meta:
            return empty.new_empty(self.shape)
        return DeferredTensor.follow(recipe.cast(empty.dtype), self.shape, empty.device)

    def _overwrite(self, values: Tensor) -> None:
        is_alike = isinstance(values, DeferredTensor) and values.shape == self.shape
        if is_alike and (recipe := getattr(values, "recipe", None)) is not None:
            self.contents.source = recipe.cast(self.dtype)
            return
        with _unobserved():
            whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        self.contents.whole = whole.copy_(values)

    def draw(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
        """For a function that overwrites a tensor, each element by itself. Returns
        whether that has become its recipe."""
        if (recipe := self.recipe) is None or not recipe.may_draw:
            return False
        with _unobserved():
            self.contents.source = make_draw(self, function, *args, **kwargs)
        return True

    @property
    def data(self) -> Tensor:
        return self._make_alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value)}")
        if isinstance(value, DeferredTensor):
            value = value._make_alias() if value.recipe else value.get_whole()
        if not isinstance(value, DeferredTensor):
            self._become(value)
            return
        with _unobserved():
            replace_tensor(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if (recipe := self.recipe) is None:
            self.settle()
            return self.__deepcopy__(memo)
        copy = DeferredTensor.follow(recipe, self.shape, self.device)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copy, self.requires_grad)
        copy.contents = memo.setdefault(id(self.contents), copy.contents)
        return copy.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.settle()
        return self.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        self.settle()
        return repr(self)


def _prepare_assignment(target: Tensor, value: Tensor) -> bool:
    """Whether `target.data = value` may be. PyTorch asks this just before a plain
    `target` takes the storage of `value`, which must then have one."""
    if isinstance(value, WrapperTensor) and not isinstance(target, WrapperTensor):
        if isinstance(value, PartialTensor) and value.holding.is_state:
            raise Error(
                f"a plain tensor cannot share the memory of `{value.place.name}`, "
                "which is sharded; assign its `.clone()`"
            )
        with _unobserved():
            is_lazy = isinstance(value, DeferredTensor | LazyTensor)
            whole = (
                cast(Any, value).get_whole() if is_lazy else get_whole(value.clone())
            )
            torch._functionalize_unsafe_set(value, whole)
    with torch._C.DisableTorchFunction():
        return bool(_CAN_ASSIGN.decompose(target, value))


@functools.cache
def watch_assignments() -> torch.library.Library:
    """The kernels last as long as the result. No other hook sees the value."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(_CAN_ASSIGN, _prepare_assignment, key)
    return library


def has_deferred(model: nn.Module) -> bool:
    tensors = (*model.parameters(), *model.buffers())
    return any(isinstance(each, DeferredTensor) for each in tensors)


def settle_all(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, DeferredTensor):
            tensor.settle()


def adopt(model: nn.Module, ranks: Ranks) -> None:
    """For `dsx.compile`, on all ranks. A parameter that all of them would give the same
    values stays unread. The others become plain, so that they can follow rank 0."""
    named = dict(model.named_parameters())
    with ranks.sharing_errors():
        settle_all(model.buffers())
    deferred = {n: p for n, p in named.items() if isinstance(p, DeferredTensor)}
    users = collections.Counter(id(each.contents) for each in deferred.values())
    recipes = {
        name: recipe
        for name, each in deferred.items()
        if (recipe := each.recipe) is not None and users[id(each.contents)] == 1
    }
    labels = {name: recipe.label for name, recipe in recipes.items()}
    offers = ranks.exchange(labels, "the parameters that are not read yet")
    distinct = {id(offer): offer for offer in offers}.values()
    agreed = [n for n in labels if all(o.get(n) == labels[n] for o in distinct)]
    if agreed:
        seeds = [seed for name in sorted(agreed) for seed in recipes[name].seeds]
        values = ranks.exchange([each.value for each in seeds], "the seeds")[0]
        for seed, value in zip(seeds, values, strict=True):
            seed.value = value
    with ranks.sharing_errors(), _unobserved():
        for each in map(deferred.pop, agreed):
            lazy = LazyTensor(each.contents, each.shape, each.dtype, each.device)
            replace_tensor(each, lazy)
        settle_all(deferred.values())
