"""What becomes of each key of a DeepSpeed JSON. DeepSpeed gets only those that are passed here.

ZeRO's options go by the names that DeepSpeed's parser resolves their other spellings to.
tests/invariants/test_deepspeed_options.py fails if DeepSpeed reads a key that is in no list.
"""

AS_TRAINER_SETTING = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "gradient_clipping": "grad_clip_norm",
}
SECTIONS = ("optimizer", "scheduler")
"""These become the trainer's settings too."""
REDUCE_TYPE = "communication_data_type"
"""It becomes `reduce_precision`."""
PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}

_DATA_PARALLEL = "To split layers or samples, use fsdp's tensor_parallel or workers_per_sample."
REFUSED = {
    "amp": "Set precision in the trainer's config.",
    "torch_autocast": "Set precision in the trainer's config.",
    "quantization": "Set precision in the trainer's config.",
    "fp8": "Set precision to bf16 or fp16 in the trainer's config.",
    "tensor_parallel": _DATA_PARALLEL,
    "expert_parallel": _DATA_PARALLEL,
    "pipeline": _DATA_PARALLEL,
    "sequence_parallel_size": _DATA_PARALLEL,
}
PASSED = {
    # These only report, or set up the process.
    *("steps_per_print", "dump_state", "wall_clock_breakdown", "memory_breakdown", "log_level"),
    *("timers", "comms_logger", "flops_profiler", "tensorboard", "wandb", "csv_monitor", "comet"),
    *("disable_python_gc", "deterministic_mode"),
}
INERT = {
    # itw loads the data, accumulates, keeps fp32 weights and writes the checkpoints.
    *("data_efficiency", "dataloader_drop_last", "managed_gradient_accumulation", "data_types"),
    *("checkpoint", "datastates_ckpt", "zero_allow_untested_optimizer"),
    "zero_force_ds_cpu_optimizer",
    # itw scales the gradients, and refuses their sum.
    *("prescale_gradients", "gradient_predivide_factor", "gradient_allreduce_op"),
    # For parts of DeepSpeed that itw never calls.
    *("activation_checkpointing", "aio", "autotuning", "compile", "hybrid_engine"),
    *("seq_parallel_communication_data_type", "use_data_before_expert_parallelism"),
    *("weight_quantization", "vocabulary_size", "disable_allgather"),
}

ZERO_PASSED = {
    *("stage", "contiguous_gradients", "reduce_scatter", "reduce_bucket_size", "overlap_comm"),
    *("use_multi_rank_bucket_allreduce", "allgather_bucket_size", "round_robin_gradients"),
    *("parameter_alignment", "sub_group_size", "prefetch_bucket_size", "max_live_parameters"),
    *("param_persistence_threshold", "model_persistence_threshold", "max_reuse_distance"),
    *("module_granularity_threshold", "use_all_reduce_for_fetch_params", "allgather_sequential"),
    *("zero_hpz_partition_size", "memory_efficient_linear", "log_trace_cache_warnings"),
    *("enable_sanity_checks", "leaf_module.classes", "leaf_module.names"),
    *("leaf_module.name_suffixes", "offload_optimizer.device", "offload_optimizer.pin_memory"),
    *("offload_param.device", "offload_param.pin_memory"),
}
ZERO_INERT = {
    # itw decides these itself.
    *("compute_grad_norm", "ignore_unused_parameters"),
    # For DeepSpeed's own checkpoints, model building, 16-bit weights and Muon.
    *("load_from_fp32_weights", "elastic_checkpoint", "pipeline_loading_checkpoint"),
    *("gather_16bit_weights_on_model_save", "override_module_apply"),
    *("retain_gpu_grad_partition_until_step", "save_muon_momentum_buffer_in_memory"),
    # DeepSpeed accepts these and reads them nowhere.
    *("allgather_partitions", "cpu_offload_use_pin_memory"),
    # For kinds of offload that are refused.
    *(f"offload_param.{key}" for key in ("nvme_path", "buffer_count", "buffer_size", "max_in_cpu")),
    *(f"offload_optimizer.{key}" for key in ("nvme_path", "buffer_count", "fast_init")),
    *(f"offload_optimizer.{key}" for key in ("pipeline_read", "pipeline_write")),
    "offload_optimizer.cpuadam_cores_perc",
}
NO_NVME = (
    "DeepSpeed then keeps those weights in files between steps, where your optimizer and itw's "
    "checkpoints cannot reach them, and the optimizer's state would stay in memory anyway. Offload "
    "to cpu, or shard over more workers."
)
_ROUNDS = "it rounds what workers send, so the result would depend on their number"
_OWN_OPTIMIZER = "it steps with DeepSpeed's own optimizer, and not with yours"
ZERO_REFUSED = {
    "zero_quantized_weights": (3, _ROUNDS),
    "zero_quantized_nontrainable_weights": (3, _ROUNDS),
    "zero_quantized_gradients": (3, _ROUNDS),
    "zenflow": (1, _OWN_OPTIMIZER),
    "reflow": (3, _OWN_OPTIMIZER),
    "offload_optimizer.ratio": (3, _OWN_OPTIMIZER),
    "offload_optimizer.super_offload": (3, _OWN_OPTIMIZER),
    "legacy_stage1": (1, "DeepSpeed has removed that implementation"),
}
"""The stage from which each takes effect, and the reason. Its default value is not refused."""
