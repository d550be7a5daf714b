"""`from_pretrained` and `zero.Init` at ZeRO-3, beside a model that is loaded whole."""

import copy
import importlib
import io
import json
import os
import shutil
import sys
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import dsx
from dsx.hooks import pretrained, zero_stage
from dsx.state.lazy import LazyTensor
from dsx.state.meta.deferred import DeferredTensor
from dsx_hook.deepspeed import DeepSpeedFinder
from eager import get_rank, train_on_both
from launch import launch
from running import run_dsx

SIZES = {
    "vocab_size": 96,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
IDS = torch.arange(1, 13).view(2, 6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, config in {
        "plain": transformers.LlamaConfig(**SIZES),
        "tied": transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
        "other": transformers.LlamaConfig(**SIZES),
        "experts": transformers.MixtralConfig(**SIZES, num_local_experts=4),
    }.items():
        model = AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder / name, max_shard_size="12KB")
    assert len(list((folder / "plain").glob("*.safetensors"))) > 1
    model.config.save_pretrained(folder / "bin")
    torch.save(model.state_dict(), folder / "bin" / "pytorch_model.bin")
    repository = folder / "hub" / "models--someone--tiny"
    shutil.copytree(folder / "tied", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    return folder


def take_over():
    sys.meta_path.insert(0, DeepSpeedFinder())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pretrained.take_over_loading()


def load(path, zero=3, kind=AutoModelForCausalLM, **keywords):
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, DSX_OPTIONS=f"--zero {zero}"):
        return kind.from_pretrained(path, **keywords)


def list_read(model):
    return [
        name
        for name, each in model.named_parameters()
        if not isinstance(each, DeferredTensor | LazyTensor)
        or each.contents.whole is not None
    ]


def assert_same(model, stock):
    def describe(each):
        named = each.named_parameters()
        return [(n, p.shape, p.dtype, p.device, p.requires_grad) for n, p in named]

    assert describe(model) == describe(stock)
    assert (model.dtype, model.device) == (stock.dtype, stock.device)
    if model.device.type != "meta":
        for get in (nn.Module.state_dict, lambda each: dict(each.named_buffers())):
            torch.testing.assert_close(get(model), get(stock), rtol=0, atol=0)


def add_lora(model):
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config)


def resize(model):
    model.resize_token_embeddings(104)
    return model


def edit_data(model):
    for each in model.parameters():
        each.data = each.data.to(torch.bfloat16).float()
        each.data.mul_(0.5)
    return model


def load_another(model):
    zero = 0 if list_read(model) else 3
    other = load(os.path.join(model.name_or_path, "..", "other"), zero)
    model.load_state_dict(other.state_dict())
    return model


def draw_head(model):
    nn.init.normal_(model.lm_head.weight)
    return model


def share_head(model):
    head = nn.Linear(16, 96, bias=False)
    head.weight.data = model.lm_head.weight
    model.lm_head = head
    return model


def pickle(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
CLASSIFIER = {"kind": AutoModelForSequenceClassification, "num_labels": 3}
# The folder, from_pretrained's keywords, what the script does, and the last part of
# the name of all that may then have been read.
CASES = {
    "as it is": ("plain", {}, lambda m: m, ()),
    "tied": ("tied", {}, lambda m: m.cpu().train(), ()),
    "experts": ("experts", {"dtype": torch.bfloat16}, lambda m: m.float(), ()),
    "casts": ("tied", {}, lambda m: m.half().to("cpu", torch.float32), ()),
    "meta": ("plain", {}, lambda m: m.to("meta"), ("",)),
    "copy": ("tied", {}, copy.deepcopy, ()),
    "frozen": ("plain", {}, lambda m: m.requires_grad_(False), ()),
    "data": ("tied", {}, edit_data, ()),
    "state": ("plain", {}, load_another, ()),
    "new head": ("plain", CLASSIFIER, lambda m: m, ("score.weight",)),
    "drawn head": ("plain", {}, draw_head, (HEAD,)),
    "shared head": ("plain", {}, share_head, (HEAD,)),
    "resized": ("plain", {}, resize, (HEAD, EMBEDDING)),
    "resized and tied": ("tied", {}, resize, (EMBEDDING,)),
    "mismatched": (
        "plain",
        {"vocab_size": 100, "ignore_mismatched_sizes": True},
        lambda m: m,
        (HEAD, EMBEDDING),
    ),
    "lora": ("plain", {}, add_lora, ("_A.default.weight", "_B.default.weight")),
    "pickled": ("tied", {}, pickle, ("",)),
    "bin": ("bin", {}, lambda m: m, ("",)),
    "device map": ("plain", {"device_map": "cpu"}, lambda m: m, ()),
}


def prepare_both(saved, case):
    folder, keywords, change, readable = CASES[case]
    stock, model = (change(load(saved / folder, z, **keywords)) for z in (0, 3))
    assert len(list_read(stock)) == len(list(stock.parameters()))
    assert all(name.endswith(readable) for name in list_read(model)), list_read(model)
    return model, stock


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, one, other):
        context.save_for_backward(one, other)
        return one * other

    @staticmethod
    def backward(context, gradient):
        return tuple(gradient * each for each in reversed(context.saved_tensors))


def check_alone(saved, scratch):
    take_over()
    for case in CASES:
        assert_same(*prepare_both(saved, case))

    model, stock = prepare_both(saved, "tied")
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, stock)]
    assert not list_read(model)
    with torch.inference_mode():
        found = model.generate(IDS, max_new_tokens=3)
    assert found.equal(stock.generate(IDS, max_new_tokens=3))
    assert all(type(each) is nn.Parameter for each in model.parameters())
    for each, optimizer in zip((model, stock), optimizers, strict=True):
        each(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert_same(model, stock)

    model, stock = prepare_both(saved, "experts")
    twin, state = copy.deepcopy(model), model.state_dict()
    state[HEAD][0] = 7
    assert (model.lm_head.weight[0] == 7).all()
    assert_same(twin, stock)
    weight = model.model.embed_tokens.weight
    (Product.apply(weight, torch.tensor(2.0).expand(96, 16)) + weight).sum().backward()
    assert (weight.grad == 3).all()

    keywords = {"cache_dir": saved / "hub", "local_files_only": True}
    model = load("someone/tiny", **keywords)
    assert not list_read(model)
    assert_same(model, load(saved / "tied", 0))

    for name in ("tied", "experts"):
        own, stock = (
            shutil.copytree(saved / name, scratch / name),
            load(saved / name, 0),
        )
        model, later = load(own), load(own)
        model.save_pretrained(own, max_shard_size="12KB")
        assert_same(load(own, 0), stock)
        shutil.rmtree(own)
        assert_same(later, stock)

    model = load(own := shutil.copytree(saved / "tied", scratch / "spoilt"))
    for file in own.glob("*.safetensors"):
        file.write_bytes(file.read_bytes() + b" ")
    with pytest.raises(dsx.Error, match="written to since the model was loaded"):
        model(IDS)


def test_a_model_that_is_never_compiled_is_the_stock_one(saved, tmp_path):
    launch(1, check_alone, saved, tmp_path)


def compute_loss(model, rank, step):
    ids = IDS + 12 * rank + step
    return model(input_ids=ids, labels=ids).loss


def check_compiled(saved):
    take_over()
    for case in ("resized and tied", "lora"):
        model, stock = prepare_both(saved, case)
        before = list_read(model)
        dsx.compile(model, zero=3)
        assert list_read(model) == before
        train_on_both(model, stock, compute_loss, steps=1)

    # Each is checked before its first call, which the cases above have covered.
    for case in ("experts", "casts", "data", "state"):
        model, stock = prepare_both(saved, case)
        assert not list_read(dsx.compile(model, zero=3))
        assert_same(model, stock)

    model, stock = (load(saved / "plain", z, dtype=torch.bfloat16) for z in (3, 0))
    assert_same(dsx.compile(model, zero=3, precision="bf16"), stock.float())

    model, stock = prepare_both(saved, "tied")
    assert_same(dsx.compile(model, zero=3).half(), stock.half())

    # All ranks get rank 0's weights.
    model = load(saved / ["plain", "other"][get_rank()])
    assert_same(dsx.compile(model, zero=3), load(saved / "plain", 0))
    model, stock = prepare_both(saved, "as it is")
    for each in (model, stock)[get_rank() :]:
        each.lm_head.weight.data[3] = 1
        each.model.norm.weight.data.fill_(2)
    assert list_read(dsx.compile(model, zero=3)) == ["model.norm.weight", HEAD]
    assert_same(model, stock)

    # A model that only a compiled one's code reaches.
    class Student(nn.Linear):
        def forward(self, ids):
            return super().forward(self.teachers[0](ids).logits).square().mean()

    torch.manual_seed(0)
    oracle = Student(96, 4)
    student = copy.deepcopy(oracle)
    student.teachers, oracle.teachers = ([m] for m in prepare_both(saved, "frozen"))
    train_on_both(dsx.compile(student, zero=3), oracle, lambda m, *_: m(IDS), steps=1)


def test_a_compiled_model_reads_late_and_trains_alike(saved):
    launch(2, check_compiled, saved)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 128)
        self.scaled = nn.Parameter(torch.randn(128, 128) * 0.02)
        self.cut = nn.Parameter(torch.empty(128, 128))
        nn.init.trunc_normal_(self.cut, std=0.1, a=-0.1, b=0.1)
        self.halves = nn.Parameter(torch.ones(128, 128))
        self.halves.data[:64] = 0
        self.register_buffer("mask", torch.ones(128, 128).tril())
        self.rates = torch.linspace(0, 1, 3).tolist()

    def forward(self, x):
        return self.linear(x) @ (self.scaled + self.cut * self.halves * self.mask)


def build_in_init(seed):
    torch.manual_seed(seed)
    with dsx.deepspeed.zero.Init():
        model = nn.Sequential(Block(), Block()).to("cpu")
        assert type(torch.zeros(128, 128)) is torch.Tensor
    model[1].linear.weight.data.normal_(3, 0.5).div_(100)
    assert list_read(model) == [
        f"{n}.{name}" for n in "01" for name in ("halves", "linear.bias")
    ]
    return model


def check_init():
    oracle = build_in_init(0)
    first, second = oracle
    assert first.scaled.std().item() == pytest.approx(0.02, rel=0.05)
    assert not first.scaled.equal(second.scaled)
    assert 0.09 < first.cut.abs().max() <= 0.1
    assert first.linear.weight.max().item() == pytest.approx(128**-0.5, rel=0.01)
    assert second.linear.weight.mean().item() == pytest.approx(0.03, rel=0.01)
    assert first.halves.sum() == 64 * 128

    model = dsx.compile(build_in_init(get_rank()), zero=3)
    assert len(list_read(model)) == 4
    x = torch.linspace(-1, 1, 256).view(2, 128)
    train_on_both(model, oracle, lambda m, *_: m(x).square().mean(), steps=1)

    with torch.device("meta"):
        layer = nn.Linear(4, 4)
    plain = nn.Parameter(torch.zeros(4, 4))
    plain.data = dsx.compile(layer, zero=3).weight.data
    assert plain.equal(layer.weight)

    # This one is never compiled.
    weight = build_in_init(get_rank())[0].scaled
    with dsx.deepspeed.zero.GatheredParameters(weight, modifier_rank=1):
        if dist.get_rank() == 1:
            weight.data.fill_(5)
    assert (weight == 5).all()


def test_init_draws_late_what_rank_0_would():
    launch(2, check_init)


def check_settings(saved):
    import accelerate
    from transformers.integrations import deepspeed as integration

    from dsx.accelerate import plugins
    from dsx.hooks import transformers as trainer_hooks

    take_over()
    # It has been imported with the real DeepSpeed or none.
    importlib.reload(integration)
    trainer_hooks.take_over_arguments()
    zero_stage.watch_arguments()
    zero_stage.watch_plugins()
    zero_stage.watch_configurations()

    def is_deferred(make, flags="", **variables):
        zero_stage._asked.clear()
        plugins._launched_with.clear()
        with mock.patch.dict(os.environ, DSX_OPTIONS=flags, **variables):
            plugins.take_from_environment()
            _kept = make()
            return not list_read(AutoModelForCausalLM.from_pretrained(saved / "tied"))

    def arguments(**keywords):
        return lambda: transformers.TrainingArguments(saved / "out", **keywords)

    two, three = ({"zero_optimization": {"stage": n}} for n in (2, 3))
    (saved / "three.json").write_text(json.dumps(three))
    assert not is_deferred(arguments())
    assert not is_deferred(arguments(deepspeed=two))
    assert is_deferred(arguments(deepspeed=two), "--zero 3")
    assert is_deferred(arguments(deepspeed=str(saved / "three.json")))
    assert not is_deferred(arguments(deepspeed=three), "--zero 2")
    assert is_deferred(arguments(fsdp=True))
    assert is_deferred(lambda: accelerate.DeepSpeedPlugin(zero_stage=3))
    assert not is_deferred(lambda: accelerate.DeepSpeedPlugin(zero_stage=2))
    assert is_deferred(
        lambda: accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    )
    assert is_deferred(dict, ACCELERATE_USE_FSDP="true")
    for stage in "23":
        launched = {"ACCELERATE_DEEPSPEED_ZERO_STAGE": stage}
        found = is_deferred(dict, ACCELERATE_USE_DEEPSPEED="true", **launched)
        assert found == (stage == "3")

    kept = integration.HfDeepSpeedConfig(three)
    assert kept.is_zero3()
    assert integration.deepspeed_config() == three
    model = AutoModelForCausalLM.from_pretrained(saved / "tied")
    assert not list_read(model)
    assert_same(model, load(saved / "tied", 0))
    config = transformers.LlamaConfig(**SIZES | {"intermediate_size": 512})
    model = AutoModelForCausalLM.from_config(config)
    assert not any("mlp" in name for name in list_read(model))
    drawn = model.model.layers[0].mlp.up_proj.weight
    assert drawn.std().item() == pytest.approx(0.2, rel=0.05)
    del kept
    assert "model.layers.0.mlp.up_proj.weight" in list_read(
        AutoModelForCausalLM.from_config(config)
    )


def test_the_stage_is_known_from_the_scripts_settings(saved):
    launch(1, check_settings, saved)


@pytest.mark.full
@pytest.mark.parametrize("drawn", [False, True])
def test_a_rank_holds_less_than_half_of_a_large_model(tmp_path, drawn):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 20}
    config = transformers.LlamaConfig(vocab_size=4096, num_attention_heads=8, **sizes)
    model, tokens = AutoModelForCausalLM.from_config(config), torch.arange(8)[None]
    size = sum(each.nbytes for each in model.parameters())
    assert size > 1e9
    with torch.no_grad():
        loss = model(tokens, labels=tokens).loss.item()
    model.save_pretrained(path := tmp_path / "model", max_shard_size="400MB")
    del model
    words = "with_large_model.py", tmp_path, f"--model={path}", *["--drawn"] * drawn
    try:
        log, _ = run_dsx("--zero 3", *words, ranks=4)
    finally:
        shutil.rmtree(path)
    print(f"of {size} bytes: {log}")
    assert log["loss"] == pytest.approx(loss, rel=0.15 if drawn else 1e-5)
    assert log["loading"] < size / 20
    assert size / 4 < log["forward"] < size / 2
