"""A model that is built on the meta device gets its values a piece at a time."""

import resource

import pytest
import safetensors.torch
import torch
from torch import nn

import dsx
import models
from eager import assert_gradients_match, backward_on_both, get_rank
from launch import launch


def build_on_meta(name, **settings):
    plain = models.build(name, **settings)
    with torch.device("meta"):
        return type(plain)(plain.config).train()


def check_step(name, model, oracle):
    backward_on_both(model, oracle, lambda m, r: m(**models.batch(name, 2, 6, r)).loss)
    assert_gradients_match(model, oracle)


def read_state(model):
    with dsx.gathered(model):
        named = [*model.named_parameters(), *model.named_buffers()]
        return {name: tensor.detach().clone() for name, tensor in named}


def train_from_files(folder, name, layouts):
    for options in layouts:
        model, oracle = build_on_meta(name), models.build(name)
        dsx.compile(model, weights=folder, **options)
        check_step(name, model, oracle)
        expected = dict(oracle.named_parameters()) | dict(oracle.named_buffers())
        # After a forward, batch statistics are each rank's own until the next.
        with torch.no_grad():
            model.eval()(**models.batch(name, 2, 6, 0))
        torch.testing.assert_close(read_state(model), expected)


def test_files_give_tied_weights(tmp_path):
    models.build("gpt2").save_pretrained(tmp_path, max_shard_size="4KB")
    launch(2, train_from_files, tmp_path, "gpt2", [{"zero": 3}])


@pytest.mark.full
@pytest.mark.parametrize("name", models.MAIN + models.OTHERS + models.MOE)
def test_files_give_every_model_its_weights_and_buffers(tmp_path, name):
    models.build(name).save_pretrained(tmp_path)
    layouts = [{"ep": 2, "zero": 3} if name in models.MOE else {"zero": 3}]
    layouts += [{}, {"pp": 2}, {"tp": 2}] if name in ("gpt2", "phi3") else []
    launch(2, train_from_files, tmp_path, name, layouts)


def draw_state(name, options):
    torch.manual_seed(get_rank())
    model = dsx.compile(build_on_meta(name), **options)
    with torch.no_grad():
        model.eval()(**models.batch(name, 2, 6))
    return read_state(model)


@pytest.mark.parametrize(
    "name",
    ["llama"]
    + [
        pytest.param(name, marks=pytest.mark.full)
        for name in ("gpt2", "bert", "t5", "vit", "resnet", "mixtral")
    ],
)
def test_initialisers_give_the_same_under_any_layout(name):
    (alone,) = launch(1, draw_state, name, {})
    for state in launch(2, draw_state, name, {"zero": 3}):
        torch.testing.assert_close(state, alone, rtol=0, atol=0)
    plain = models.build(name)
    plain = type(plain)(plain.config)
    for key, buffer in plain.named_buffers():
        assert alone[key].equal(buffer), key
    for key, weight in plain.named_parameters():
        if weight.numel() >= 128 or not weight.std():
            spread = weight.std().item()
            assert alone[key].std().item() == pytest.approx(spread, rel=0.4), key
            assert abs(alone[key].mean() - weight.mean()) <= 0.5 * spread, key


def test_equal_layers_get_different_values():
    model = dsx.compile(nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in "ab")))
    model(torch.ones(2, 4))
    assert not model[0].weight.equal(model[1].weight)


class Scaled(nn.Module):
    """Nothing sets `scale` on the meta device."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.empty(4))
        if not self.scale.is_meta:
            nn.init.ones_(self.scale)

    def forward(self, x):
        return self.layer(x) * self.scale


def make_blank():
    with torch.device("meta"):
        return Scaled()


def lack_an_initialiser(path):
    rows, plain = torch.ones(2, 4), dsx.compile(Scaled())
    dsx.save(path, plain)
    model = dsx.compile(make_blank(), zero=3)
    for problem in ("leave `scale` unset", "build the model anew"):
        with pytest.raises(dsx.Error, match=problem):
            model(rows)
    model = dsx.compile(make_blank(), zero=3)
    dsx.load(path, model)
    assert model(rows).equal(plain(rows))


def test_a_parameter_that_nothing_sets_is_refused_until_it_is_loaded(tmp_path):
    launch(2, lack_an_initialiser, tmp_path / "run")


def test_files_that_do_not_fit_are_refused(tmp_path):
    state, file = Scaled().state_dict(), tmp_path / "model.safetensors"

    def check(problem, model=None):
        with pytest.raises(dsx.Error, match=problem):
            dsx.compile(model or make_blank(), weights=tmp_path)

    check(r"has no \.safetensors file")
    file.write_bytes(b"not safetensors")
    check("cannot read")
    safetensors.torch.save_file(state | {"scale": torch.ones(5)}, file)
    check(r"`scale` is \[5\] in the files")
    safetensors.torch.save_file({"scale": state["scale"]}, file)
    check("the files lack `layer.bias`, `layer.weight`")
    check("has a model with values", Scaled())


def build_layers(count, width):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def measure_start(weights):
    with torch.device("meta"):
        small, large = build_layers(2, 64), build_layers(48, 2048)
    dsx.compile(small, zero=3)(torch.ones(2, 64))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with torch.no_grad():
        dsx.compile(large, zero=3, bucket_mb=16, weights=weights)(torch.ones(2, 2048))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@pytest.mark.full
def test_no_rank_holds_the_whole(tmp_path):
    """The model has 768 MiB, of which a quarter is a rank's own."""
    file = tmp_path / "model.safetensors"
    safetensors.torch.save_file(build_layers(48, 2048).state_dict(), file)
    for weights in (None, file):
        assert max(launch(4, measure_start, weights)) < 768 / 2
