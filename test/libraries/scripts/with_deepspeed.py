"""DeepSpeed's own loop at ZeRO-3: a pretrained model under a new head."""

from pathlib import Path

import deepspeed
import deepspeed.comm as dist
import torch
from common import SAVED, STEPS, WORDS, make_llama, parse, write_log
from deepspeed.accelerator import get_accelerator
from deepspeed.compression.helper import recursive_getattr
from deepspeed.moe.layer import MoE  # noqa: F401
from deepspeed.runtime.utils import see_memory_usage
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import RepeatingLoader, logger, safe_get_full_grad
from transformers import AutoModel
from transformers.integrations import HfDeepSpeedConfig

CONFIG = str(Path(__file__).with_suffix(".json"))


class Predictor(torch.nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, tokens):
        states = self.body(tokens[:, :-1], use_cache=False).last_hidden_state
        logits = deepspeed.checkpointing.checkpoint(self.head, states)
        return torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:])


def measure(weight):
    is_away = hasattr(weight, "ds_id") and weight.ds_status != ZeroParamStatus.AVAILABLE
    with deepspeed.zero.GatheredParameters([weight], enabled=is_away):
        return weight.norm().item()


flags = parse()
deepspeed.init_distributed(get_accelerator().communication_backend_name())
if dist.get_rank() == 0:
    make_llama(kind="LlamaModel").save_pretrained(flags.folder / "start")
dist.barrier()

settings = HfDeepSpeedConfig(CONFIG)
body = AutoModel.from_pretrained(flags.folder / "start")
with deepspeed.zero.Init(config_dict_or_path=CONFIG):
    head = torch.nn.Linear(32, WORDS, bias=False)
draws = torch.Generator().manual_seed(0)
start = torch.randn(WORDS, 32, generator=draws)
with deepspeed.zero.GatheredParameters(head.weight, modifier_rank=0):
    if dist.get_rank() == 0:
        head.weight.data.copy_(start / 5)
model = Predictor(body, head).train()
see_memory_usage("before initialize", force=True)

engine, _, loader, _ = deepspeed.initialize(
    model=model,
    model_parameters=model.parameters(),
    training_data=list(torch.randint(3, WORDS, (16, 9), generator=draws)),
    config=CONFIG,
)
batches, log = RepeatingLoader(loader), {}
if flags.resume:
    _, state = engine.load_checkpoint(flags.folder / "saved")
    for _ in range(state["batches"]):
        next(batches)

norm = recursive_getattr(model, "body.norm.weight")
while engine.global_steps < STEPS:
    step = engine.global_steps + 1
    loss = engine(next(batches).to(engine.device))
    engine.backward(loss)
    if not engine.is_gradient_accumulation_boundary():
        engine.step()
        continue
    log[f"gradient {step}"] = safe_get_full_grad(norm).norm().item()
    engine.step()
    loss = loss.detach()
    dist.all_reduce(loss, op=dist.ReduceOp.SUM)
    log[f"loss {step}"] = loss.item() / dist.get_world_size()
    with deepspeed.zero.GatheredParameters(norm, modifier_rank=0):
        if dist.get_rank() == 0:
            norm.data.clamp_(max=0.98)
    log[f"head {step}"] = measure(head.weight)
    if step == SAVED:
        engine.save_checkpoint(
            flags.folder / "saved", client_state={"batches": 2 * step}
        )
        engine.tput_timer.update_epoch_count()
logger.info("trained with release %s", deepspeed.__version__)
write_log(flags.folder, log)
