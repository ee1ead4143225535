"""The private names of PyTorch and transformers that the package needs, and a check for them.

Without the check, a name that has gone would be an AttributeError in the middle of a run. Or it
would be an override or a flag that nothing uses, with no error at all.

This check takes the place of upper bounds on versions. With a bound, pip would replace a newer
PyTorch that works, and that the user may have built for their GPUs.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil

from overspill._core import ConfigError

#: The oldest and the newest version that the tests have passed on.
TRIED = {
    "torch": ("2.11", "2.16"),
    "transformers": ("5.17", "5.27"),
    "accelerate": ("1.15", "1.16"),
    "lightning": ("2.6.6", "2.6.6"),
}

#: By the part of a library that has them. "A().b" is an attribute of a new A. "b in A" is a flag
#: that module A sets or reads on objects, which only its source shows.
NAMES = {
    "torch": (
        "torch._C.DispatchKey",
        "torch._C.TensorBase",
        "torch._C._are_functorch_transforms_active",
        "torch._C._autograd._get_current_graph_task_keep_graph",
        "torch._C._autograd._get_data_attr",
        "torch._C._autograd._top_saved_tensors_default_hooks",
        "torch._C._cuda_getCurrentRawStream",
        "torch._C._current_autograd_node",
        "torch._C._current_graph_task_id",
        "torch._C._disabled_torch_function_impl",
        "torch._C._dynamo.eval_frame._FrameAction",
        "torch._C._dynamo.eval_frame._FrameExecStrategy",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "torch._C._dynamo.eval_frame.set_code_exec_strategy",
        "torch._C._dynamo.eval_frame.set_eval_frame",
        "torch._C._is_fwd_grad_enabled",
        "torch._C._set_storage_data_ptr_access_error_msg",
        "torch._C._set_throw_on_mutable_data_ptr",
        "torch._C._storage_Use_Count",
        "torch._C._storage_address",
        "torch._C._swap_tensor_impl",
        "torch._ops.OpOverload",
        "torch.Tensor._backward_hooks",
        "torch.Tensor._base",
        "torch.Tensor._make_wrapper_subclass",
        "torch.Tensor._post_accumulate_grad_hooks",
        "torch.Tensor._use_count",
        "torch.Tensor._version",
        "torch.UntypedStorage._cdata",
        "torch.autograd.Variable._execution_engine.queue_callback",
        "torch.autograd._engine_run_backward",
        "torch._C._autograd._get_sequence_nr",
        "torch.autograd._is_checkpoint_valid",
        "torch.autograd.graph.Node._sequence_nr",
        "torch.distributed.distributed_c10d._get_default_store",
        "torch.nn.Module._compiled_call_impl",
        "torch.nn.Module._save_to_state_dict",
        "torch.nn.Module()._backward_hooks",
        "torch.nn.Module()._backward_pre_hooks",
        "torch.nn.Module()._buffers",
        "torch.nn.Module()._forward_hooks",
        "torch.nn.Module()._forward_pre_hooks",
        "torch.nn.Module()._modules",
        "torch.nn.Module()._non_persistent_buffers_set",
        "torch.nn.Module()._parameters",
        "torch.ops.aten._to_copy",
        "torch.ops.aten.mm.default._op",
        "torch.ops.aten.mm.default._schema",
        "torch.overrides._get_current_function_mode_stack",
        "torch.overrides._pop_mode",
        "torch.overrides._push_mode",
        "torch.utils._python_dispatch._disable_current_modes",
        "torch.utils._python_dispatch._get_current_dispatch_mode_stack",
        "torch.utils._python_dispatch._pop_mode",
        "torch.utils._python_dispatch._push_mode",
        "torch.optim.Optimizer.profile_hook_step",
        "torch.utils._python_dispatch.TorchDispatchMode",
        "torch.utils._pytree.tree_leaves",
        "_is_param in torch.nn.parameter",
        "_opt_called in torch.optim.lr_scheduler",
        "_step_supports_amp_scaling in torch.amp.grad_scaler",
        "_wrapped_by_lr_sched in torch.optim.lr_scheduler",
    ),
    "torch._dynamo": (
        "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint",
        "_orig_mod in torch._dynamo.eval_frame",
        "_torchdynamo_disable in torch._dynamo.eval_frame",
        "_torchdynamo_orig_backend in torch._dynamo.convert_frame",
        "_torchdynamo_orig_callable in torch._dynamo.eval_frame",
    ),
    "transformers": (
        "transformers.PreTrainedConfig._attn_implementation",
        "transformers.PreTrainedConfig._experts_implementation",
        "transformers.PreTrainedModel._from_config",
        "transformers.PreTrainedModel._keep_in_fp32_modules",
        "transformers.PreTrainedModel._keep_in_fp32_modules_strict",
        "transformers.PreTrainedModel._keys_to_ignore_on_save",
        "transformers.PreTrainedModel._load_pretrained_model",
        "transformers.PreTrainedModel._tied_weights_keys",
        "transformers.conversion_mapping.get_model_conversion_mapping",
        "transformers.core_model_loading.WeightTransform.add_tensor",
        "transformers.core_model_loading.revert_weight_conversion",
        "_from_model_config in transformers.generation.configuration_utils",
        "_weight_conversions in transformers.core_model_loading",
        "_is_hf_initialized in transformers.modeling_utils",
    ),
    "transformers.integrations": (
        "transformers.integrations.finegrained_fp8.Fp8Dequantize._dequantize_one",
    ),
    "transformers.trainer": (
        "transformers.Trainer._get_output_dir",
        "transformers.Trainer._has_mixed_mesh_grads",
        "transformers.Trainer._load_best_model",
        "transformers.Trainer._load_from_checkpoint",
        "transformers.Trainer._load_optimizer_and_scheduler",
        "transformers.Trainer._move_model_to_device",
        "transformers.Trainer._prepare_inputs",
        "transformers.Trainer._push_from_checkpoint",
        "transformers.Trainer._save",
        "transformers.Trainer._save_checkpoint",
        "transformers.Trainer._save_optimizer_and_scheduler",
        "transformers.Trainer._save_rng_state",
        "transformers.trainer.rotate_checkpoints",
    ),
    "accelerate": (
        "_custom_objects in accelerate.accelerator",
        "_load_model_state_pre_hook in accelerate.accelerator",
        "_optimizers in accelerate.accelerator",
        "_save_model_state_pre_hook in accelerate.accelerator",
        "_schedulers in accelerate.accelerator",
        "self._models in accelerate.accelerator",
    ),
    "lightning": (
        "lightning.pytorch.strategies.DDPStrategy._configure_launcher",
        "_accelerator_connector in lightning.pytorch.trainer.trainer",
        "_layer_sync in lightning.pytorch.strategies.parallel",
    ),
}

#: Names that the package uses only where the library has them.
OPTIONAL = (
    "torch.UntypedStorage._swap_data_ptr_",
    "_is_fsdp_managed_module",
    "_checkpoint_wrapped_module",
    "_buffered_inputs",  # These two are TRL's.
    "_current_train_step_time",
)


def _exists(name: str) -> bool:
    flag, _, module = name.partition(" in ")
    path, _, attribute = name.partition("().")
    try:
        if module:
            return flag in inspect.getsource(importlib.import_module(module))
        found = pkgutil.resolve_name(path)
        return not attribute or hasattr(found(), attribute)
    except (AttributeError, ImportError):
        return "._cuda_" in name and pkgutil.resolve_name("torch.version.cuda") is None
    except OSError:  # Installed without its source, so there is no telling.
        return True


@functools.cache
def require(part: str) -> None:
    """Imports that part of a library, and refuses it if one of its names has gone."""
    library = part.partition(".")[0]
    version = importlib.import_module(library).__version__
    importlib.import_module(part)  # So that a missing dependency is reported as such.
    if missing := [name for name in NAMES[part] if not _exists(name)]:
        oldest, newest = TRIED[library]
        raise ConfigError(
            f"{library} {version} has no {', '.join(missing)}, which Overspill needs. It supports "
            f"{library} {oldest} to {newest}: install one of those, or a newer Overspill."
        )
