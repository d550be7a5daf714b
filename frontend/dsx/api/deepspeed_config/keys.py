"""Every key of a configuration, and what becomes of it.

A `Kind` marks a key that is honoured, and a dict a block of keys.
"""

import dataclasses
from typing import Any

from dsx.api.deepspeed_config.values import (
    ANY,
    COUNT,
    FLAG,
    NUMBER,
    TEXT,
    Kind,
    choice,
    whole,
)


@dataclasses.dataclass(frozen=True)
class Unneeded:
    """A key or a block that changes no result. It is reported, unless its value is
    `neutral`, which is what dsx does anyway."""

    reason: str
    neutral: Any = None


@dataclasses.dataclass(frozen=True)
class Refused:
    """It is an error, unless its value is `neutral`, or it is a block that is off."""

    remedy: str
    neutral: Any = False


Block = dict[str, "Kind | Unneeded | Refused | Block"]

_TRAFFIC = Unneeded("dsx plans buckets, prefetching and overlap itself")
_MEMORY = Unneeded("dsx plans memory itself; see `memory_budget`")
_STAGING = Unneeded("dsx stages offloaded state itself")
_INTERNAL = Unneeded("it steers a part of DeepSpeed that dsx does not have")
_SAVING = Unneeded("dsx's checkpoints are whole under any layout")
_SPLITTING = Unneeded("dsx finds how to split a model from its graph")
_REPORTING = Unneeded("dsx.metrics and dsx.explain have the figures", False)
_IN_FP32 = Unneeded("dsx sums gradients in fp32", "fp32")
_MASTERS = Unneeded("master weights and optimizer state are in fp32", False)
_ABSENT = Refused("dsx has no such feature; remove it")


def _all(treatment: Unneeded | Refused, names: str) -> Block:
    return dict.fromkeys(names.split(), treatment)


_OFFLOAD: Block = {
    "device": choice("none", "cpu", "nvme"),
    "nvme_path": TEXT,
    **_all(_STAGING, "pin_memory buffer_count buffer_size max_in_cpu fast_init"),
    **_all(_STAGING, "pipeline_read pipeline_write super_offload cpuadam_cores_perc"),
    "ratio": Unneeded("dsx offloads all of it", 1),
}

ZERO: Block = {
    "stage": whole(0, 3),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    "mics_shard_size": whole(-1),
    "zero_hpz_partition_size": whole(0),
    "zero_quantized_weights": FLAG,
    "zero_quantized_gradients": FLAG,
    "zeropp_loco_param": {
        "err_beta": Refused("dsx's is 0.8; write that", 0.8),
        "reset_T": Unneeded("dsx's running mean of errors is never reset"),
    },
    "zero_quantized_nontrainable_weights": FLAG,
    "zenflow": _ABSENT,
    **_all(_STAGING, "reflow cpu_offload_use_pin_memory"),
    **_all(
        _TRAFFIC,
        """contiguous_gradients reduce_scatter reduce_bucket_size overlap_comm
        allgather_partitions allgather_bucket_size use_multi_rank_bucket_allreduce
        round_robin_gradients parameter_alignment mics_hierarchical_params_gather
        stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params
        stage3_allgather_sequential stage3_module_granularity_threshold leaf_module""",
    ),
    **_all(
        _MEMORY,
        """sub_group_size stage3_max_live_parameters stage3_max_reuse_distance
        stage3_param_persistence_threshold stage3_model_persistence_threshold
        memory_efficient_linear retain_gpu_grad_partition_until_step""",
    ),
    **_all(
        _SAVING,
        """stage3_gather_16bit_weights_on_model_save load_from_fp32_weights
        elastic_checkpoint pipeline_loading_checkpoint""",
    ),
    **_all(
        _INTERNAL,
        """ignore_unused_parameters legacy_stage1 override_module_apply
        log_trace_cache_warnings enable_sanity_checks compute_grad_norm
        save_muon_momentum_buffer_in_memory""",
    ),
}

_FILES: Block = {"enabled": FLAG, "output_path": TEXT, "job_name": TEXT}

KEYS: Block = {
    "train_batch_size": COUNT,
    "train_micro_batch_size_per_gpu": COUNT,
    "gradient_accumulation_steps": COUNT,
    "gradient_clipping": NUMBER,
    "steps_per_print": whole(0),
    "dataloader_drop_last": FLAG,
    # What `params` may hold depends on the type.
    "optimizer": {"type": TEXT, "params": ANY, "legacy_fusion": _INTERNAL},
    "scheduler": {"type": TEXT, "params": ANY},
    "zero_optimization": ZERO,
    "fp16": {
        "enabled": FLAG,
        "loss_scale": NUMBER,
        "initial_scale_power": whole(0, 64),
        "loss_scale_window": COUNT,
        "hysteresis": whole(0),
        "consecutive_hysteresis": FLAG,
        "min_loss_scale": NUMBER,
        "auto_cast": Unneeded("inputs may have any floating-point type"),
        "fp16_master_weights_and_grads": _MASTERS,
    },
    "bf16": {
        "enabled": FLAG,
        **_all(_INTERNAL, "immediate_grad_update"),
        "check_grad_overflow": Unneeded("dsx skips steps under fp16 alone", False),
        **_all(_MASTERS, "bf16_master_weights_and_grads bf16_optimizer_states"),
    },
    "torch_autocast": {
        "enabled": FLAG,
        "dtype": choice("bf16", "fp16", bfloat16="bf16", float16="fp16", half="fp16"),
        "lower_precision_safe_modules": Unneeded("all matmuls are in 16 bits"),
    },
    "data_types": {
        "grad_accum_dtype": _IN_FP32,
        **_all(_MASTERS, "param_dtype buffer_dtype keep_in_fp32_modules"),
    },
    "tensor_parallel": {
        "autotp_size": whole(0),
        "tp": {"tp_size": COUNT, **_all(_SPLITTING, "tp_grain_size")},
        **_all(
            _SPLITTING,
            """dtype tp_overlap_comm preset_model partition_config keep_module_on_host
            vocab_parallel_lm_head vocab_parallel_embedding vocab_parallel_ce_backend
            injection_policy_tuple kernel_inject replace_with_kernel_inject""",
        ),
    },
    "sequence_parallel_size": COUNT,
    "data_parallel_size": COUNT,
    "expert_parallel": {
        "enabled": FLAG,
        "autoep_size": COUNT,
        **_all(
            _SPLITTING,
            """preset_model moe_layer_pattern expert_pattern router_pattern expert_w1
            expert_w2 expert_w3 num_experts_attr top_k_attr has_shared_experts
            shared_experts_pattern shared_experts_gate_pattern use_grouped_mm
            expert_tensor_parallel_size validate_folding_routing async_split_plan
            disable_triton_grouped_mm combine_impl row_weighting_impl gate_up_impl
            overlap_weight_grad deferred_dw_flush_period deferred_dw_rows_per_expert
            comm_backend comm_num_sm comm_qp_margin comm_max_tokens_per_rank
            skip_recompute_combine""",
        ),
        **_all(
            Refused("dsx routes as the model's code does; set it there", "auto"),
            """top_k route_norm route_scale score_apply score_func num_expert_groups
            num_limited_groups routed_scaling_factor expert_activation""",
        ),
    },
    "pipeline": {
        "stages": COUNT,
        "activation_checkpoint_interval": whole(0),
        **_all(
            _SPLITTING,
            "partition seed_layers pipe_partitioned grad_partitioned use_reentrant",
        ),
    },
    "tensorboard": _FILES,
    "csv_monitor": _FILES,
    "wandb": {"enabled": FLAG, "project": TEXT, "group": TEXT, "team": TEXT},
    "comet": {
        "enabled": FLAG,
        "samples_log_interval": whole(0),
        "online": FLAG,
        **dict.fromkeys(("project", "workspace", "api_key", "mode"), TEXT),
        **dict.fromkeys(("experiment_name", "experiment_key"), TEXT),
    },
    "checkpoint": {
        "use_node_local_storage": Refused("all hosts must share the folder"),
        **_all(
            _SAVING,
            """tag_validation load_universal universal_skip_expert_fp32 parallel_write
            writer checkpoint_serialization""",
        ),
    },
    "activation_checkpointing": Unneeded(
        "dsx follows the model's own checkpointing; see `recompute` and `offload`"
    ),
    "aio": _STAGING,
    "compile": Unneeded("dsx always compiles"),
    "hybrid_engine": Unneeded("the model generates as it is"),
    "communication_data_type": choice("fp32", "bf16", "fp16", bfp16="bf16"),
    "seq_parallel_communication_data_type": _IN_FP32,
    "fp32_allreduce": Unneeded(_IN_FP32.reason, True),
    "prescale_gradients": Unneeded(_IN_FP32.reason, False),
    "gradient_predivide_factor": Unneeded(_IN_FP32.reason, 1),
    **_all(_TRAFFIC, "disable_allgather allgather_size sparse_gradients"),
    **_all(
        _REPORTING,
        """wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger
        timers""",
    ),
    **_all(
        _INTERNAL,
        """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer vocabulary_size
        graph_harvesting use_data_before_expert_parallelism log_level
        disable_python_gc""",
    ),
    "amp": Refused("dsx does not use Apex; enable `bf16` or `fp16` instead"),
    "gradient_allreduce_op": Refused(
        "dsx averages gradients; multiply the loss by the number of data ranks", "mean"
    ),
    "managed_gradient_accumulation": Refused(
        "remove it, and call engine.set_gradient_accumulation_boundary", True
    ),
    "deterministic_mode": Refused(
        "remove it, pass reproducible=True, and train with engine.train_batch"
    ),
    "elasticity": Refused("set the batch size, and resume on any number of ranks"),
    **_all(
        _ABSENT,
        """autotuning compression_training curriculum_learning data_efficiency
        datastates eigenvalue nebula progressive_layer_drop quantization
        quantize_training sparse_attention weight_quantization""",
    ),
}
