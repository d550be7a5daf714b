"""No split of a batch or a model changes the size of a loss or a gradient."""

import functools
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    clipped_step_on_both,
    get_rank,
)
from ranked import check_layouts, on_ranks, step_all

build_llama = functools.partial(models.build, "llama")
build_tied = functools.partial(models.build, "llama", tie_word_embeddings=True)


def take(batch, rows):
    return {key: tensor[rows] for key, tensor in batch.items()}


def llama_loss(step):
    return lambda model, rank: model(**models.batch("llama", 2, 6, step + rank)).loss


@pytest.mark.full
@on_ranks(2)
def test_samples_of_2_and_10_targets_give_the_mean_over_12():
    batch = models.batch("llama", 2, 11)
    batch["labels"][0, 3:] = -100
    samples = [take(batch, [0]), take(batch, [1])]

    def check(model, oracle):
        expected = oracle(**batch).loss
        expected.backward()
        own = samples[get_rank()]
        # Accumulated, which both ranks do alike, and then one for each rank.
        for micro_batches in (samples, [own]):
            loss = dsx.forward_backward(model, micro_batches)
            torch.testing.assert_close(loss, expected)
            assert_gradients_match(model, oracle)
            model.zero_grad()
        (2 * model(**own, num_items_in_batch=12).loss).backward()
        assert_gradients_match(model, oracle)

    check_layouts(build_llama, [{"zero": 3}], check)


@pytest.mark.full
@on_ranks(2)
def test_a_sequence_whose_first_shard_has_no_targets():
    batch = models.batch("llama", 2, 7)
    # The first target follows from the last token before the cut.
    batch["labels"][:, :4] = -100
    late = {**batch, "labels": batch["labels"].clone()}
    late["labels"][:, 4] = -100

    def check(model, oracle):
        for each in (batch, late):
            backward_on_both(model, oracle, lambda m, _, each=each: m(**each).loss)
            assert_gradients_match(model, oracle)
            with torch.no_grad():
                torch.testing.assert_close(model(**each).loss, oracle(**each).loss)

    check_layouts(build_llama, [{"sp": 2}, {"sp": 2, "sp_mode": "ring"}], check)


@pytest.mark.full
@on_ranks(4)
def test_tensor_ranks_are_not_counted_as_data_ranks():
    def build():
        model = build_llama()
        torch.nn.init.zeros_(model.lm_head.weight)
        return model

    def check(model, oracle):
        index, count = dsx.data_shard(model)
        assert (index, count) == (get_rank() // 2, 2)
        batch = models.batch("llama", 4, 6)
        loss = dsx.forward_backward(model, [take(batch, slice(index, None, count))])
        assert loss.item() == pytest.approx(math.log(models.VOCABULARY))
        oracle(**batch).loss.backward()
        assert_gradients_match(model, oracle)

    check_layouts(build, [{"tp": 2}], check)


@on_ranks(2)
def test_expert_gradients_do_not_grow_with_the_expert_ranks():
    def build():
        torch.manual_seed(0)
        return dsx.nn.MoE(features=16, hidden=8, experts=4, top_k=2)

    x = torch.randn(2, 9, 16, generator=torch.Generator().manual_seed(0))

    def check(model, oracle):
        backward_on_both(model, oracle, lambda m, rank: m(x[rank])[0].square().sum())
        assert_gradients_match(model, oracle)

    check_layouts(build, [{"ep": 1}, {"ep": 2}], check)


@pytest.mark.full
@on_ranks(2)
def test_stock_clipping_sees_all_shards_and_stages_and_a_tied_weight_once():
    def check(model, oracle):
        backward_on_both(model, oracle, llama_loss(0))
        assert clip_grad_norm_(oracle.parameters(), math.inf) > 0.01
        optimizers = [torch.optim.SGD(m.parameters(), lr=10) for m in (model, oracle)]
        clipped_step_on_both(model, oracle, *optimizers, max_norm=0.01)
        assert_gradients_match(model, oracle)

    layouts = [{"zero": zero} for zero in range(4)] + [{"pp": 2}, {"tp": 2}, {"sp": 2}]
    check_layouts(build_tied, layouts, check)
    build = functools.partial(models.build, "mixtral", tie_word_embeddings=True)
    check_layouts(build, [{"ep": 2}], check)


@pytest.mark.full
@on_ranks(2)
def test_a_tied_head_stays_tied_in_a_pipeline_and_from_the_meta_device(tmp_path):
    folder = tmp_path / str(get_rank())
    build_tied().save_pretrained(folder)

    def check(model, oracle):
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, oracle)]
        for step in range(3):
            backward_on_both(model, oracle, llama_loss(step))
            assert_gradients_match(model, oracle)
            step_all(*optimizers)
        assert_weights_match(model, oracle)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        # The first stage and the last each hold a copy.
        copies = [None, None]
        torch.distributed.all_gather_object(copies, model.lm_head.weight.piece.tolist())
        assert copies[0] == copies[1] != []

    check_layouts(build_tied, [{"pp": 2}], check)
    oracle = build_tied()
    with torch.device("meta"):
        model = type(oracle)(oracle.config)
    check(dsx.compile(model, pp=2, weights=folder), oracle)
