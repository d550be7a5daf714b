"""A diffusion model under Accelerate, with an EMA and the hooks that save both."""

import diffusers
import torch
from accelerate import Accelerator
from common import SAVED, STEPS, parse, write_log
from diffusers.training_utils import EMAModel

flags, log = parse(), {}
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
kind = diffusers.UNet2DModel
model = kind(
    sample_size=8,
    layers_per_block=1,
    block_out_channels=(16, 32),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
average = EMAModel(model.parameters(), model_cls=kind, model_config=model.config)
schedule = diffusers.DDPMScheduler(100)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def save_models(models, weights, folder):
    if accelerator.is_main_process:
        average.save_pretrained(f"{folder}/average")
        for each in models:
            each.save_pretrained(f"{folder}/unet")
            weights.pop()


def load_models(models, folder):
    average.load_state_dict(
        EMAModel.from_pretrained(f"{folder}/average", kind).state_dict()
    )
    while models:
        models.pop().load_state_dict(
            kind.from_pretrained(f"{folder}/unet").state_dict()
        )


accelerator.register_save_state_pre_hook(
    lambda models, *rest: save_models(map(accelerator.unwrap_model, models), *rest)
)
accelerator.register_load_state_pre_hook(load_models)
model, optimizer = accelerator.prepare(model, optimizer)
unet = accelerator.unwrap_model(model)
if flags.resume:
    accelerator.load_state(flags.folder / "state")

for step in range(SAVED * flags.resume, STEPS):
    torch.manual_seed(10 * step + accelerator.process_index)
    images, noise = torch.randn(2, 2, 3, 8, 8)
    times = torch.randint(100, (2,))
    with accelerator.accumulate(model):
        found = model(schedule.add_noise(images, noise, times), times).sample
        loss = torch.nn.functional.mse_loss(found, noise)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    average.step(model.parameters())
    log[f"loss {step}"] = loss.item()
    if step + 1 == SAVED and accelerator.is_main_process:
        accelerator.save_state(flags.folder / "state")

average.copy_to(unet.parameters())
with torch.no_grad():
    log["average"] = unet(images, times).sample.square().mean().item()
accelerator.wait_for_everyone()
if accelerator.is_main_process:
    diffusers.DDPMPipeline(unet, schedule).save_pretrained(flags.folder / "final")
write_log(flags.folder, log)
accelerator.end_training()
