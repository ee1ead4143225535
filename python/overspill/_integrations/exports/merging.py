"""Rebuilds the adapted model of a checkpoint with no engine, so that an export can merge it."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill._core import ConfigError
from overspill._integrations.exports.base_files import write_files
from overspill._integrations.loading.configs import class_of, config_at, saved_class
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.loading.origin import Origin, adopt
from overspill._integrations.models import adapters
from overspill._library.api.files import ADAPTER_CONFIG
from overspill._library.api.weights import become, joined, realise

_GROUP = re.compile(r"(?<=\bexperts)\.groups\.\d+")
_SCALES = re.compile(r"\.scales_(nf4|fp4)$")


def run_of(shared: dict[str, Any]) -> dict[str, Any]:
    """What `train` keeps in a checkpoint, such as its flags. It is empty for another trainer's."""
    extra = shared["extra"]
    return extra if isinstance(extra, dict) and {"flags", "sequences"} <= extra.keys() else {}


def adapted_model(
    shared: dict[str, Any], sources: Mapping[str, Tensor], origin: Origin, *, trusted: bool
) -> Any:
    """`sources` are the checkpoint's tensors. Only the adapter's are read."""
    try:
        import peft
    except ImportError as error:
        raise _cannot(f"that needs PEFT: {error}") from error
    files = shared["export"]["files"]
    if [name for name in files if name.endswith(ADAPTER_CONFIG)] != [ADAPTER_CONFIG]:
        raise _cannot("it has other adapters than 'default'")
    if shared["adapters"] not in (None, "not merged"):
        raise _cannot(f"its adapters are {shared['adapters']} already")
    config = peft.PeftConfig.from_peft_type(**json.loads(files[ADAPTER_CONFIG]))
    if config.peft_type != "LORA":
        raise _cannot("its adapter is not LoRA")
    base = _empty_base(shared, config.base_model_name_or_path, trusted=trusted)
    adopt(base, origin)
    # The weights will be replaced, so no initialisation may read the base, as PiSSA's would.
    config.init_lora_weights, config.base_model_name_or_path = True, None
    with torch.device("meta"):
        model = peft.get_peft_model(base, config)
    _fill(base, _by_path(sources))
    return model


def _cannot(cause: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint cannot be merged, since {cause}. Add --no-merge, or load it and call "
        "Engine.export with merge=True."
    )


def _by_path(sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By their names in the base. Release 0.2.0 saved large stacks of experts in groups."""
    parts: dict[str, list[Tensor]] = {}
    for name, tensor in sources.items():
        parts.setdefault(_GROUP.sub("", adapters.path_in_base(name)), []).append(tensor)
    return {path: joined(path, each) if each[1:] else each[0] for path, each in parts.items()}


def _empty_base(shared: dict[str, Any], name: str | None, *, trusted: bool) -> Any:
    import transformers

    files, run = shared["export"].get("base_configs"), run_of(shared)
    with tempfile.TemporaryDirectory() as folder:
        # Releases up to 0.2.0 saved the base's name with an adapter, and `train` also its config.
        source = folder if files else name
        write_files(Path(folder), files or {"config.json": run.get("config", "").encode()})
        has_config = files or (run.get("config") and not trusted)
        if not (has_config or source):
            raise _cannot("it does not name its base")
        config = config_at(folder if has_config else str(source), trust_remote_code=trusted)
        # Without the model's code, transformers would silently build a class of its own.
        if hasattr(config, "auto_map") and (files or not saved_class(config)) and not trusted:
            raise ConfigError(
                "The model comes with its own code, which a merge would run. If you trust that "
                "code, pass --trust-remote-code. Otherwise add --no-merge."
            )
        model_class = class_of(config, trust_remote_code=trusted)
        if run and not files:
            model_class = transformers.AutoModelForCausalLM
        model = build_plain(model_class, config, torch.float32, trust_remote_code=trusted)
        with suppress(OSError, ValueError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return model


def _fill(base: Any, tensors: dict[str, Tensor]) -> None:
    """Puts the checkpoint's tensors into the empty model, and refuses any that do not fit."""
    own, state = adapters.adapters_parameters(base), base.state_dict(keep_vars=True)
    for path in [path for path in tensors if _SCALES.search(path)]:
        _dequantize(base, path, tensors)
    if unknown := tensors.keys() - state.keys():
        raise _cannot(f"its base's config gives the model no '{min(unknown)}'")
    filled = {id(state[path]) for path in tensors}  # A tied weight has only one name there.
    for path, tensor in state.items():
        if id(tensor) not in filled or tensors.get(path, tensor).shape != tensor.shape:
            raise _cannot(f"it has no '{path}' of the shape that its base's config gives")
    for path, value in tensors.items():
        if isinstance(tensor := state[path], nn.Parameter):
            become(tensor.requires_grad_(False), realise(value) if id(tensor) in own else value)
        else:
            owner, _, name = path.rpartition(".")
            setattr(base.get_submodule(owner), name, value)


def _dequantize(base: Any, scales: str, tensors: dict[str, Tensor]) -> None:
    """Replaces one 4-bit layer's codes and scales in `tensors` by its plain weight."""
    from overspill._integrations.quantization.four_bit_layer import unread_matrix

    owner, _, quant_type = scales.rpartition(".scales_")
    # The model's dtype is that of its first float, as in `plain_state`. Adapters may be fp32.
    known = (tensors[path] for path, _ in base.named_parameters() if path in tensors)
    dtype = next(tensor.dtype for tensor in known if tensor.is_floating_point())
    stored = tensors[f"{owner}.weight"], tensors.pop(scales), quant_type
    tensors[f"{owner}.weight"] = unread_matrix(base.get_submodule(owner), *stored, dtype)
