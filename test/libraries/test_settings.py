"""What a script has set in a library reaches dsx, or is refused."""

import datetime
import os

import pytest
import torch
from torch.utils.data import DataLoader

import dsx
from dsx.model.engine import get_engine
from launch import launch

SCALER = {"scale": 8.0, "_growth_tracker": 0}
ROWS = torch.ones(4, 2)


def with_flags(flags, function, *arguments):
    """Set in the rank, since the server that forks the ranks must not be hooked."""
    os.environ["DSX_OPTIONS"] = flags
    function(*arguments)


def fit(folder, strategy, resume=None, epochs=1):
    import lightning

    from dsx.lightning.connectors import hook_connectors

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, rows, number):
            return self.layer(rows).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    hook_connectors()
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=strategy, default_root_dir=folder, max_epochs=epochs
    )
    trainer.fit(model := Module(), DataLoader(ROWS.repeat(3, 1)), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return get_engine(model, "")


def resume_lightning(folder):
    first = fit(folder, "ddp").parameters.loss_scale.get_state()
    resumed = fit(folder, "ddp", folder / "last.ckpt", epochs=2)
    straight = fit(folder, "ddp", epochs=2)
    states = [each.parameters.loss_scale.get_state() for each in (resumed, straight)]
    assert states[0] == states[1] != first
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(folder / "last.ckpt")["Precision"])
    assert scaler.get_scale() == states[0]["value"]


@pytest.mark.full
def test_lightnings_checkpoints_keep_the_loss_scale(tmp_path):
    launch(1, with_flags, "--precision fp16", resume_lightning, tmp_path)


def use_strategies(folder):
    from lightning.pytorch.plugins import TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
    from torch.distributed.fsdp import MixedPrecision

    class Noting(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            saved.append(os.path.basename(path))

    saved, hours = [], datetime.timedelta(hours=2)
    own = DDPStrategy(broadcast_buffers=False, timeout=hours, checkpoint_io=Noting())
    options = fit(folder, own).options
    assert (options.broadcast_buffers, options.timeout) == (False, 7200)
    assert saved[-1] == "last.ckpt"
    own = FSDPStrategy(mixed_precision=MixedPrecision(torch.bfloat16), timeout=hours)
    options = fit(folder, own).options
    assert (options.zero, options.precision, options.timeout) == (3, "bf16", 7200)
    with pytest.raises(dsx.Error, match="communication hooks do not apply"):
        fit(folder, DDPStrategy(ddp_comm_hook=print))


@pytest.mark.full
def test_the_settings_of_lightnings_strategies(tmp_path):
    launch(1, with_flags, "", use_strategies, tmp_path)


def use_accelerate(folder):
    from accelerate import utils

    from dsx.accelerate.accelerator import Accelerator

    patience = utils.InitProcessGroupKwargs(timeout=datetime.timedelta(hours=2))
    accelerator = Accelerator(cpu=True, kwargs_handlers=[patience])
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    assert get_engine(model, "").options.timeout == 7200
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    torch.save(SCALER, folder / "scaler.pt")
    accelerator.load_state(folder)
    model(ROWS)
    assert get_engine(model, "").parameters.loss_scale.value == 8
    hook = utils.DDPCommunicationHookType.BF16
    handler = utils.DistributedDataParallelKwargs(comm_hook=hook)
    with pytest.raises(dsx.Error, match="communication hooks do not apply"):
        Accelerator(cpu=True, kwargs_handlers=[handler])


@pytest.mark.full
def test_accelerates_handlers_and_its_saved_scaler(tmp_path):
    launch(1, with_flags, "--precision fp16", use_accelerate, tmp_path)


def resume_stock_trainer(folder):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).mean()}

    def train(kind, steps, resume=None):
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, use_cpu=True
        )
        trainer = kind(Model(2, 2), arguments, train_dataset=[{"rows": ROWS}] * 16)
        trainer.train(resume)
        return trainer.model

    train(transformers.Trainer, 1)
    torch.save(SCALER, folder / "checkpoint-1/scaler.pt")
    model = train(dsx.hf.Trainer, 2, str(folder / "checkpoint-1"))
    state = get_engine(model, "").parameters.loss_scale.get_state()
    assert (state["value"], state["clean"]) == (8, 1)


@pytest.mark.full
def test_the_trainer_resumes_a_stock_run_in_fp16(tmp_path):
    launch(1, with_flags, "--precision fp16", resume_stock_trainer, tmp_path)


def call_dense_model():
    with pytest.raises(dsx.Error, match=r"--ep 2 finds nothing to split.*drop --ep"):
        dsx.compile(torch.nn.Linear(2, 2))(ROWS)
    dense, mixture = map(dsx.compile, (torch.nn.Linear(2, 2), dsx.nn.MoE(2, 4, 4, 2)))
    mixture(dense(ROWS))
    assert [get_engine(each, "").options.ep for each in (dense, mixture)] == [1, 2]


def test_the_flag_ep_is_for_the_models_that_have_experts():
    launch(2, with_flags, "--ep 2", call_dense_model)


def save_with_safetensors(file):
    from safetensors.torch import load_file, load_model, save_model

    from dsx.hooks import safetensors
    from dsx.state.sharded import ShardedTensor

    safetensors.take_over()
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    model[2].weight = model[0].weight
    dsx.compile(model, zero=3)(ROWS)
    gather, gathered = ShardedTensor.full_tensor, []
    ShardedTensor.full_tensor = lambda x, *a, **k: (
        gathered.append(x) or gather(x, *a, **k)
    )
    save_model(model, file := f"{file}{os.environ['RANK']}")
    assert len(gathered) <= 2
    assert load_model(model, file) == (set(), [])
    assert len(gathered) <= 2
    expected = {f"{n}.weight": model[n].weight.full_tensor() for n in (0, 1)}
    torch.testing.assert_close(load_file(file), expected)


def test_safetensors_gathers_each_tensor_once(tmp_path):
    launch(2, save_with_safetensors, tmp_path / "file")


def trigger_on_the_second_rank_and_save(folder):
    from dsx.accelerate.accelerator import Accelerator

    accelerator = Accelerator(cpu=True)
    assert not accelerator.check_trigger()
    if os.environ["RANK"] == "1":
        accelerator.set_trigger()
    assert accelerator.check_trigger()
    os.chdir(folder)
    with pytest.raises(dsx.Error, match="the folder of save_state cannot be a URL"):
        accelerator.save_state("memory://run")
    assert not os.listdir()


def test_any_rank_may_set_accelerates_trigger_and_no_url_becomes_a_folder(tmp_path):
    launch(2, with_flags, "--tp 2", trigger_on_the_second_rank_and_save, tmp_path)


def test_a_checkpoint_loads_through_the_wrapper_of_torch_compile(tmp_path):
    saved, other = (dsx.compile(torch.nn.Linear(2, 2)) for _ in range(2))
    dsx.save(tmp_path, torch.compiler.disable(saved))
    dsx.load(tmp_path, torch.compiler.disable(other))
    assert other.weight.equal(saved.weight)
