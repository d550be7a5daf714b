"""The keywords of `dsx.compile` that a configuration asks for."""

from typing import Any

from dsx.api.deepspeed_config.checks import Checked
from dsx.errors import Error

_ZERO = "zero_optimization."
_OFFLOADS = {"offload_optimizer": ("optimizer", 1), "offload_param": ("parameters", 3)}
_SCALE_KEYS = (
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "consecutive_hysteresis",
    "min_loss_scale",
)


def _applies(checked: Checked, name: str, least: int) -> bool:
    """Whether the stage is high enough for a key. DeepSpeed ignores it otherwise."""
    if (stage := checked.values.get(_ZERO + "stage", 0)) < least:
        checked.leave_out(_ZERO + name, f"it has no effect at ZeRO stage {stage}")
    return bool(stage >= least)


def _choose_offloading(checked: Checked) -> dict[str, Any]:
    parts, folders = [], {}
    for name, (part, least) in _OFFLOADS.items():
        block = checked.values.get(_ZERO + name, {})
        device = block.get("device", "none")
        if device == "none" or not _applies(checked, name, least):
            continue
        parts.append(part)
        if device == "nvme":
            if not block.get("nvme_path"):
                raise Error(f'`{_ZERO}{name}.device` is "nvme"; give it an `nvme_path`')
            folders[part] = block["nvme_path"]
        elif "nvme_path" in block:
            checked.leave_out(f"{_ZERO}{name}.nvme_path", 'the device is not "nvme"')
    if len(set(folders.values())) > 1:
        raise Error(
            f"`nvme_path` is both {' and '.join(folders.values())}; dsx offloads to "
            "one folder, so give both the same"
        )
    # Only a model on the CPU offloads to a disk, and its other parts are on the host.
    if folders:
        return {"offload": list(folders), "offload_dir": next(iter(folders.values()))}
    return {"offload": parts} if parts else {}


def _choose_sharding(checked: Checked) -> dict[str, Any]:
    zero = checked.values.get("zero_optimization", {})

    def asks(name: str, above: int = 0) -> bool:
        return zero.get(name, 0) > above and _applies(checked, name, 3)

    options = {"zero": zero["stage"]} if "stage" in zero else {}
    if asks("mics_shard_size"):
        options["shard_size"] = zero["mics_shard_size"]
    if asks("zero_quantized_weights"):
        options |= {"compress_weights": "int8", "host_copy": False}
    if asks("zero_quantized_nontrainable_weights"):
        options["frozen_weights"] = "int8"
    if asks("zero_hpz_partition_size", 1):
        options["host_copy"] = True
    has_loco = _ZERO + "zeropp_loco_param" in checked.values
    if asks("zero_quantized_gradients"):
        options["compress_grads"] = "loco" if has_loco else "int4"
    elif has_loco:
        checked.leave_out(_ZERO + "zeropp_loco_param", "gradients are not quantized")
    sent = checked.values.get("communication_data_type", "fp32")
    if sent == "bf16" and "compress_grads" not in options:
        options["reduce_dtype"] = sent
    elif sent != "fp32":
        why = "gradients are quantized" if sent == "bf16" else "dsx sends bf16 or fp32"
        checked.leave_out("communication_data_type", why)
    return options


def _choose_loss_scale(checked: Checked) -> dict[str, Any]:
    """Where the file says nothing of the scale, dsx's own schedule runs."""
    fp16 = checked.values["fp16"]
    given = [name for name in _SCALE_KEYS if name in fp16]
    if fp16.get("loss_scale"):
        for name in given:
            checked.leave_out(f"fp16.{name}", "the loss scale is fixed")
        return {"loss_scale": fp16["loss_scale"]}
    if not given:
        return {}
    schedule = {
        "initial": 2.0 ** fp16.get("initial_scale_power", 16),
        "window": fp16.get("loss_scale_window", 1000),
        "hysteresis": max(fp16.get("hysteresis", 2), 1),
        "consecutive": fp16.get("consecutive_hysteresis", False),
        "minimum": fp16.get("min_loss_scale", 1.0),
    }
    return {"loss_scale": schedule}


def _choose_precision(checked: Checked) -> dict[str, Any]:
    values = checked.values
    asked = {name: name for name in ("fp16", "bf16") if values.get(f"{name}.enabled")}
    if values.get("torch_autocast.enabled"):
        if "torch_autocast.dtype" not in values:
            raise Error(
                '`torch_autocast` has no `dtype`; write "bfloat16" or "float16"'
            )
        asked["torch_autocast"] = values["torch_autocast.dtype"]
    if len(set(asked.values())) > 1:
        names = " and ".join(f"`{name}.enabled`" for name in asked)
        raise Error(f"{names} ask for different precisions; enable one")
    options = {"precision": next(iter(asked.values()))} if asked else {}
    return options | _choose_loss_scale(checked) if "fp16" in asked else options


def _choose_splits(checked: Checked) -> dict[str, Any]:
    values = checked.values
    sizes = (
        values.get(f"tensor_parallel.{k}", 1) for k in ("autotp_size", "tp.tp_size")
    )
    if len(tensor := {size for size in sizes if size > 1}) > 1:
        raise Error("`tensor_parallel.autotp_size` and `tp.tp_size` differ; keep one")
    degrees = {
        "tp": max(tensor, default=1),
        "sp": values.get("sequence_parallel_size", 1),
        "pp": values.get("pipeline.stages", 1),
    }
    if values.get("expert_parallel.enabled", True):
        degrees["ep"] = values.get("expert_parallel.autoep_size", 1)
    options = {name: degree for name, degree in degrees.items() if degree > 1}
    if values.get("pipeline.activation_checkpoint_interval"):
        options["recompute"] = "full"
    return options


def choose_options(checked: Checked) -> dict[str, Any]:
    options = _choose_sharding(checked) | _choose_offloading(checked)
    return options | _choose_precision(checked) | _choose_splits(checked)
