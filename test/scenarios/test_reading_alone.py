"""What a script does under `if rank == 0:` sees what it would with whole weights."""

import copy
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dsx
import models
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    compile_beside_eager,
    get_rank,
)
from launch import launch, launch_script
from ranked import build_mlp, check_layouts, draw, on_ranks, square_loss, step_all


def read_alone(layouts, folder):
    def look(model, optimizer, path):
        torch.save([model.state_dict(), optimizer.state_dict()["state"]], path)
        model.eval()
        with torch.no_grad():
            scores = model(draw(7)), model[0](draw(8))
        model.train()
        halves = {k: v.half().cpu().tolist() for k, v in model.state_dict().items()}
        return torch.load(path), scores, halves, copy.deepcopy(model.state_dict())

    def log(model):
        gradients = [p.grad for p in model.parameters()]
        norms = [(g.norm(), (g**2).sum(), g.abs().max(), g[0]) for g in gradients]
        total = torch.nn.utils.get_total_norm(gradients)
        return (
            [[x.clone() for x in each] for each in norms],
            total,
            model[0].weight.norm(),
        )

    def check(model, oracle):
        optimizer = kind(model.parameters(), 0.1, momentum=0.9)
        reference = torch.optim.SGD(oracle.parameters(), 0.1, momentum=0.9)
        # The first is before the model's first call. Peers then go on to the next step.
        for step in range(3):
            if get_rank() == step // 2:
                found = look(model, optimizer, folder / "found")
                assert_close(
                    found, look(oracle, reference, folder / "own"), atol=1e-3, rtol=0
                )
            backward_on_both(model, oracle, square_loss(step))
            if get_rank() == 0:
                assert_close(log(model), log(oracle))
            optimizer.step()
            if get_rank() == 0:
                assert model[0].weight.grad.norm() > 0
            optimizer.zero_grad(set_to_none=step == 1)
            step_all(reference)
        if get_rank() == 0:
            look(model, optimizer, folder / "found")
        dist.barrier()
        assert_weights_match(model, oracle)

    for number, options in enumerate(layouts):
        kind = (torch.optim.SGD, dsx.optim.SGD)[number % 2]
        check_layouts(build_mlp, [options], check)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"zero": 3}, {"zero": 1}, {"tp": 2}, {"pp": 2}, {}]),
        pytest.param(
            4,
            [
                {"zero": 2, "transport": "gloo"},
                {"zero": 3, "shard_size": 2},
                {"tp": 2, "zero": 3},
                {"pp": 2},
                {"pp": 2, "tp": 2},
            ],
            marks=pytest.mark.full,
        ),
    ],
    ids=["two ranks", "meshes"],
)
def test_saving_evaluating_and_logging(ranks, layouts, tmp_path):
    launch(ranks, read_alone, layouts, tmp_path)


@on_ranks(2)
def test_a_read_that_cannot_be_exact_raises_and_spares_the_file(tmp_path):
    model, path = dsx.compile(build_mlp(), zero=3), tmp_path / "best.pt"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    square_loss(0)(model, get_rank()).backward()
    if get_rank() == 0:
        torch.save(model.state_dict(), path)
        best = {key: value.clone() for key, value in model.state_dict().items()}
        whole = {key: value.full_tensor() for key, value in best.items()}
    optimizer.step()
    if get_rank() == 0:
        with pytest.raises(dsx.Error, match=r"no longer has its piece.*full_tensor"):
            torch.save(best, path)
        assert_close(torch.load(path), build_mlp().state_dict())
        assert_close(whole, dict(build_mlp().state_dict()))
    dist.barrier()


@on_ranks(2)
def test_a_write_that_one_rank_makes_alone_is_refused():
    for is_first in (True, False):
        model = dsx.compile(build_mlp(), zero=3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        square_loss(0)(model, get_rank()).backward()
        with pytest.raises(dsx.Error, match=r"(?s)out of step.*write"):  # noqa: PT012
            if not is_first:
                torch.nn.utils.clip_grad_value_(model.parameters(), 1)
            if get_rank() == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()


_SAVES_AT_EXIT = """
import os, torch, transformers, dsx

def build():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)

def main(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    tokens = torch.arange(16).view(2, 8)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    if os.environ["RANK"] == "0":
        model.save_pretrained(folder)
        torch.save(optimizer.state_dict(), f"{folder}/optimizer.pt")
        torch.save(model.generate(tokens, max_new_tokens=2), f"{folder}/tokens.pt")

main(dsx.compile(build(), zero=3), os.environ["FOLDER"] + "/found")
if os.environ["RANK"] == "0":
    main(build(), os.environ["FOLDER"] + "/wanted")
else:
    torch.distributed.destroy_process_group()
"""

_OPENS = """
import sys, torch, safetensors.torch

def read(name):
    folder = f"{sys.argv[1]}/{name}"
    state = torch.load(f"{folder}/optimizer.pt")["state"]
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    return weights, state, torch.load(f"{folder}/tokens.pt")

torch.testing.assert_close(read("found"), read("wanted"))
assert "dsx" not in sys.modules
"""


@pytest.mark.full
def test_peers_serve_while_they_wait_to_exit(tmp_path):
    results = launch_script(2, _SAVES_AT_EXIT, FOLDER=str(tmp_path))
    assert [each.returncode for each in results] == [0, 0]
    subprocess.run([sys.executable, "-c", _OPENS, tmp_path], check=True)


@on_ranks(2)
def test_one_rank_reads_an_output_that_is_in_pieces():
    batch = models.batch("llama", 2, 6)
    for options in ({"tp": 2}, {"sp": 2}):
        model, oracle = compile_beside_eager(models.build("llama"), **options)
        output, wanted = model(**batch), oracle(**batch)
        if get_rank() == 0:
            torch.testing.assert_close(output.logits.mean(1), wanted.logits.mean(1))
        for each in (output, wanted):
            each.loss.backward()
        assert_gradients_match(model, oracle)
        torch.testing.assert_close(output.logits + 0, wanted.logits)

        output = model(**batch)
        if get_rank() == 0:
            with pytest.raises(dsx.Error, match="keep what the model returns"):
                output.logits.sum()
        del output
        torch.distributed.barrier()


@on_ranks(2)
def test_a_reader_whose_peer_does_not_answer_raises(tmp_path):
    model, done = dsx.compile(build_mlp(), zero=3, timeout=3), tmp_path / "done"
    model(draw(0)).sum().backward()
    if get_rank() == 0:
        with pytest.raises(dsx.Error, match="rank 1"):
            model[0].weight.norm().item()
        done.touch()
    while not done.exists():
        time.sleep(0.1)


@on_ranks(2)
def test_a_peer_answers_while_it_compiles_the_next_model():
    model, oracle = compile_beside_eager(build_mlp(), zero=3, timeout=30)
    backward_on_both(model, oracle, square_loss(0))
    if get_rank() == 0:
        torch.testing.assert_close(model[0].weight.full_tensor(), oracle[0].weight)
    model, oracle = compile_beside_eager(build_mlp(1), zero=3, timeout=30)
    backward_on_both(model, oracle, square_loss(0))
    assert_gradients_match(model, oracle)
