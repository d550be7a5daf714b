"""A module that cannot be traced runs eagerly, and those it calls stay compiled."""

import copy
import ctypes
import re
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dsx
import models
from dsx.state.places import Place
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    forward_backward_on_both,
    get_rank,
    train_on_both,
)
from ranked import WIDTH, Picky, build_mlp, check_layouts, draw, on_ranks

LAYOUTS = [{}, {"zero": 3}, {"tp": 2}, {"pp": 2}]


class Stack(nn.Module):
    """Its own forward branches on its activations."""

    def __init__(self, layers=4, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(build_mlp(seed) for seed in range(layers))
        self.mixer, self.call = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4), call
        self.head = nn.Linear(WIDTH, 4 * WIDTH, bias=False)

    def encode(self, x):
        for layer in self.layers:
            x = x + self.call(layer, x)
        return x

    def forward(self, x):
        x = self.encode(x @ self.mixer.T)
        return self.head(x[(x[:, 0] >= x[:, 0].median()).tolist()])


def train(model, oracle, call=lambda model, x: model(x), steps=3):
    def compute_loss(model, rank, step):
        return call(model, draw(step, rank, rows=6 + step)).square().mean()

    train_on_both(model, oracle, compute_loss, steps, momentum=0.5)


def call_and_read(layer, x):
    """A loop with this cannot be captured."""
    return layer(x) if x.sum() != 0 else x


@on_ranks(2)
def test_children_are_compiled_and_blocks_share_a_program():
    def check(model, oracle):
        train(model, oracle)
        report = dsx.explain(model)
        # The mixer has 256 of the 2,816 products of a row, as half reach the head.
        assert report.compiled_share == pytest.approx(0.91, abs=0.02)
        assert report.graph_breaks == 1
        assert "the model's own forward (Stack)" in str(report)
        # Under pp, each stage has a program for the blocks.
        assert report.compiles <= (4 if "pp" in options else 2)
        held = report.weight_bytes / sum(p.nbytes for p in oracle.parameters())
        assert held == 1 if options == {} else held < 0.7

    for options in LAYOUTS:
        check_layouts(lambda: Stack(call=call_and_read), [options], check)


@on_ranks(2)
def test_methods_and_weights_that_the_script_uses():
    calls = [
        lambda model, x: model.encode(x),
        lambda model, x: functional.linear(model.layers[1](x), model.head.weight[3:]),
        lambda model, x: model.layers[0](model.mixer) @ x.T,
    ]
    for call in calls:
        check_layouts(Stack, LAYOUTS[1:], lambda m, o, call=call: train(m, o, call))
    model, oracle = compile_beside_eager(Stack(), zero=3)
    train(model, oracle, calls[0])
    assert dsx.explain(model).weight_bytes < sum(p.nbytes for p in oracle.parameters())
    # The first block's input takes no gradient.
    assert dsx.explain(model).compiles == 2


@on_ranks(2)
def test_eager_ops_keep_few_weights_whole():
    def apply_by_hand(layer, x):
        x = call_and_read(torch.tanh, functional.linear(x, layer[0].weight))
        return x @ layer[2].weight

    def gather(place, piece):
        wholes.append(weakref.ref((whole := plain(place, piece)).untyped_storage()))
        counts.append(sum(each() is not None for each in wholes))
        return whole

    model, oracle = compile_beside_eager(Stack(8, apply_by_hand), zero=3)
    train(model, oracle, steps=1)
    wholes, counts, plain, Place.gather = [], [], Place.gather, gather
    model(draw(get_rank())).sum().backward()
    assert len(counts) > 30
    assert max(counts) <= 3


@on_ranks(2)
def test_checkpoints_around_children():
    for reentrant in (False, True):

        def call(layer, x, reentrant=reentrant):
            return checkpoint(layer, x, use_reentrant=reentrant)

        check_layouts(lambda call=call: Stack(call=call), [{"zero": 3}], train)


@on_ranks(2)
def test_micro_batches_through_an_eager_parent():
    def list_batches(rank):
        return [(draw(rank, n, rows=4 + 2 * n), None) for n in range(2 + rank)]

    def check(model, oracle):
        for _ in range(2):
            forward_backward_on_both(
                model,
                oracle,
                list_batches,
                lambda batch: len(batch[0]) // 2 + 1,
                lambda scores, _: scores.square().mean(),
            )
            assert_gradients_match(model, oracle)

    check_layouts(Stack, LAYOUTS, check)


@on_ranks(2)
def test_ranks_that_share_a_batch_draw_alike():
    def drop(layer, x):
        return layer(functional.dropout(x, 0.5))

    torch.manual_seed(0)
    model = dsx.compile(Stack(call=drop), tp=2)
    torch.manual_seed(get_rank())
    found = [model(draw(0)).detach() for _ in range(2)]
    assert not torch.equal(*found)
    both = [None, None]
    torch.distributed.all_gather_object(both, found)
    torch.testing.assert_close(*both)


@on_ranks(2)
def test_a_model_on_the_meta_device_is_laid_out_before_it_is_whole():
    with torch.device("meta"):
        model = Stack()
    dsx.compile(model, tp=2)
    model(draw(0)).sum().backward()
    assert model.layers[3][0].weight.piece.numel() == WIDTH * WIDTH // 2
    assert dsx.explain(model).compiled_share > 0.85


class Foreign(nn.Linear):
    """As an extension does, it reads its weight's memory, and it selects rows."""

    def forward(self, x):
        first = ctypes.c_float.from_address(self.weight.data_ptr()).value
        return super().forward(x[x[:, 0] >= x[:, 0].median()]) * first


@on_ranks(2)
def test_code_that_reads_a_weights_memory():
    def build():
        model = Stack()
        model.head = Foreign(WIDTH, WIDTH)
        return model

    check_layouts(build, [{"zero": 3}], train)


class Normalizing(nn.Linear):
    """Its first batch sets its weight."""

    is_ready = False

    def forward(self, x):
        if x.sum() != 0 and not self.is_ready:
            self.is_ready = True
            self.weight.data.div_(x.std())
        return super().forward(x)


@on_ranks(2)
def test_all_ranks_keep_the_first_ones_edit_of_a_parameter():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(Normalizing(WIDTH, WIDTH), nn.Tanh(), build_mlp())

    for options in LAYOUTS[:2]:
        model, oracles = dsx.compile(build(), **options), [build(), build()]
        found = model(3 ** get_rank() * draw(0))
        wanted = [oracle(3**rank * draw(0)) for rank, oracle in enumerate(oracles)]
        torch.testing.assert_close(found, wanted[get_rank()])
        for each in (found, *wanted):
            each.sum().backward()
        for first, second in zip(*(o.parameters() for o in oracles), strict=True):
            first.grad.lerp_(second.grad, 0.5)
        assert_gradients_match(model, oracles[0])
        assert_weights_match(model, oracles[0])


@on_ranks(2)
def test_a_first_call_that_cannot_be_taken_back(tmp_path):
    def log(layer, x):
        with open(tmp_path / f"log{get_rank()}", "a") as file:
            file.write("." * x.requires_grad)
        return layer(x)

    for number, options in enumerate(LAYOUTS[1:], 1):
        model, oracle = compile_beside_eager(Stack(call=log), **options)
        oracle.call = lambda layer, x: layer(x)
        train(model, oracle)
        assert len((tmp_path / f"log{get_rank()}").read_text()) == 12 * number
        assert dsx.explain(model).weight_bytes < sum(
            p.nbytes for p in oracle.parameters()
        )


@on_ranks(2)
def test_a_sparse_embedding_keeps_its_sparse_gradient():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, WIDTH, sparse=True), build_mlp())

    def check(model, oracle):
        for either in (model, oracle):
            own = [get_rank()] if either is model else [0, 1]
            either(
                torch.tensor([[1, 2 + rank] for rank in own])
            ).square().mean().backward()
            torch.optim.SparseAdam(either[0].parameters(), 0.1).step()
        assert_weights_match(model, oracle)

    check_layouts(build, LAYOUTS[:2], check)


@pytest.mark.full
@on_ranks(2)
def test_sequences_and_experts_are_split_in_children_and_one_rank_reads_them():
    def draw_tokens(seed):
        return models.batch("mixtral", 2, 8, seed)["input_ids"]

    for options, sign in (({"sp": 2}, "sp"), ({"ep": 2, "zero": 3}, "ep")):
        plain = Picky(lambda x: x[: int(x.isfinite().all(-1).sum())])
        model, oracle = compile_beside_eager(plain, **options)
        backward_on_both(model, oracle, lambda m, rank: m(draw_tokens(rank)))
        assert_gradients_match(model, oracle)
        report = dsx.explain(model)
        assert report.compiled_share > 0.9
        assert re.search(rf"all.to.all.*{sign}", str(report)), str(report)
        if get_rank() == 0:
            with torch.no_grad():
                torch.testing.assert_close(
                    *(m(draw_tokens(5)) for m in (model, oracle))
                )
            torch.testing.assert_close(
                copy.deepcopy(model.state_dict()), oracle.state_dict()
            )
        torch.distributed.barrier()


@on_ranks(2)
def test_a_comm_hook_averages_eager_gradients_too():
    def add_up(bucket):
        torch.distributed.all_reduce(bucket.gradients)

    model, oracle = compile_beside_eager(Stack(), comm_hook=add_up)
    model(draw(get_rank())).sum().backward()
    for rank in range(2):
        oracle(draw(rank)).sum().backward()
    assert_gradients_match(model, oracle)


class Continuing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.build("llama")
        self.inner.config.use_cache = True

    def forward(self, input_ids):
        first = self.inner.model(input_ids)
        keys = first.past_key_values.layers[0].keys
        return keys.square().mean() * first.last_hidden_state.max().item()


def test_a_parent_reads_a_cache_that_it_has_not_asked_for():
    model, oracle = compile_beside_eager(Continuing())
    tokens = models.batch("llama", 2, 8)["input_ids"]
    backward_on_both(model, oracle, lambda each, _: each(tokens))
    assert_gradients_match(model, oracle)


class Clipping(nn.Module):
    """It clips weights of no effect, whose bucket a backward is yet to read."""

    def __init__(self, seed):
        super().__init__()
        self.first, _, self.second = build_mlp(seed)

    def forward(self, x):
        x = self.second(functional.pad(self.first(x).tanh()[:, 1:], (1, 0)))
        limits = torch.tensor([0.01] + [9] * (WIDTH - 1))
        self.second.weight.data.clamp_(max=limits)
        return x


@on_ranks(2)
def test_an_edit_of_a_parameter_leaves_its_neighbours_backward_alone():
    def build():
        return nn.Sequential(Clipping(0), Clipping(1))

    check_layouts(build, LAYOUTS[1:3], train)


class Rereading(nn.Linear):
    def forward(self, x, reads):
        x = super().forward(x)
        return x[(x[:, 0] > -9).tolist()] if reads else x


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Rereading(WIDTH, WIDTH)

    def forward(self, x):
        return self.inner(self.inner(x * x.max().item(), False), True)


@on_ranks(1)
def test_a_rehearsal_ends_if_a_child_breaks_at_its_second_call():
    model, oracle = compile_beside_eager(Twice())
    forward_backward_on_both(
        model, oracle, lambda _: [(draw(0), None)], lambda _: 4, lambda y, _: y.mean()
    )
    assert_gradients_match(model, oracle)
