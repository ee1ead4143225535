"""Opens a model in bitsandbytes' 4 bits, from plain or 4-bit files, without reading its weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from overspill._core import CheckpointError, ConfigError
from overspill._integrations.quantization.four_bit_layer import Format, Linear4bit
from overspill._integrations.quantization.method import Method
from overspill._library.api.weights import Guard, Pending, realise
from overspill._support.patches import replaced
from overspill._support.tensors import bytes_of

#: bitsandbytes' defaults, which transformers' config cannot change.
_BLOCKSIZE, _NESTED_BLOCKSIZE = 64, 256

#: A matrix's format, and functions that give its codes and its scales.
_Matrix = tuple[Format, Callable[[], Tensor], Callable[[], Tensor]]


class FourBit(Method):
    """transformers chooses the layers and finds their tensors. `finish` then converts them."""

    is_frozen = True

    def __init__(self, source: str, config: Any) -> None:
        self._source = source
        self._config = config
        self._found: dict[nn.Module, dict[str, Tensor]] = {}
        # The engine asks for a layer's codes and scales one after the other.
        self._quantized = functools.lru_cache(maxsize=1)(_quantize)

    @contextmanager
    def deferring(self) -> Iterator[dict[str, Any]]:
        from transformers.integrations.bitsandbytes import Bnb4bitDeserialize, Bnb4bitQuantize
        from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

        def plain(_: Any, tensors: dict[str, Any], model: Any, **rest: Any) -> dict[str, Any]:
            for name, tensor in tensors.items():
                self._record(model, name, {"weight": tensor})
            return tensors

        def saved(_: Any, tensors: dict[str, Any], model: Any, **rest: Any) -> dict[str, Any]:
            if len(tensors) > 1:
                self._record(model, rest["full_layer_name"], tensors)
            return {key: tensor for key, tensor in tensors.items() if key == "weight"}

        with (
            replaced(Bnb4bitQuantize, "convert", plain),
            replaced(Bnb4bitDeserialize, "convert", saved),
            # Given a device map, transformers would reserve memory for the whole model on a GPU.
            replaced(Bnb4BitHfQuantizer, "update_device_map", lambda *_: None),
        ):
            yield {"quantization_config": self._config}

    def finish(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        users = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
        for name, layer in model.named_modules():
            if not isinstance(layer, bnb.nn.Linear4bit):
                if layer in self._found:
                    raise ConfigError(
                        f"'{self._source}' holds '{name}' in 4 bits, and the model has a plain "
                        "layer there. Fix llm_int8_skip_modules in its config.json."
                    )
                continue
            if layer not in self._found or users.count(id(layer.weight)) > 1:
                raise ConfigError(
                    f"'{name}' is to have 4 bits, but it is tied or new, or '{self._source}' has "
                    "no scales for it. Add it to llm_int8_skip_modules."
                )
            tensors = self._found[layer]
            if model.hf_quantizer.pre_quantized:
                form, codes, scales = self._saved(name, tensors)
            else:
                form, codes, scales = self._plain(layer, model.hf_quantizer.quantization_config)
            if form.shape != (needed := (layer.out_features, layer.in_features)):
                raise CheckpointError(
                    f"'{self._source}' holds '{name}.weight' as {list(form.shape)}, and the model "
                    f"needs {list(needed)}. Fix the config."
                )
            unread = functools.partial(_unread, tensors["weight"].device)
            Linear4bit.adopt(
                layer, form, unread(codes, form.code_bytes, 1), unread(scales, form.scale_bytes)
            )

    def convert(self, model: Any) -> None:
        from transformers.quantizers.auto import AutoHfQuantizer

        plain = dict(model.named_modules())
        model.hf_quantizer = AutoHfQuantizer.from_config(self._config, pre_quantized=False)
        model.hf_quantizer.preprocess_model(model, dtype=model.dtype, device_map=None)
        for name, layer in model.named_modules():
            if isinstance(layer, bnb.nn.Linear4bit):
                layer.bias = plain[name].bias
                self._found[layer] = {"weight": plain[name].weight.detach()}
        model.hf_quantizer.postprocess_model(model)
        self.finish(model, {})

    def _record(self, model: Any, name: str, tensors: dict[str, Any]) -> None:
        layer = model.get_submodule(name.rpartition(".")[0])
        layer._is_hf_initialized = True
        self._found[layer] = {
            key.removeprefix("weight."): value[0] if isinstance(value, list) else value
            for key, value in tensors.items()
        }

    def _plain(self, layer: Any, config: Any) -> _Matrix:
        weight = self._found[layer]["weight"]
        if not issubclass(layer.source_cls, nn.Linear):  # GPT-2's Conv1D is stored transposed.
            weight = weight.T
        if config.bnb_4bit_quant_type not in bnb.functional.QuantState.valid_quant_types:
            raise ConfigError(
                f"bnb_4bit_quant_type is '{config.bnb_4bit_quant_type}'. Use 'nf4' or 'fp4'."
            )
        nested = _NESTED_BLOCKSIZE if config.bnb_4bit_use_double_quant else None
        form = Format(weight.shape, weight.dtype, config.bnb_4bit_quant_type, _BLOCKSIZE, nested)
        both = functools.partial(self._quantized, functools.partial(realise, weight), form)
        return form, lambda: both()[0].clone(), lambda: both()[1].clone()

    def _saved(self, name: str, tensors: dict[str, Tensor]) -> _Matrix:
        try:
            (described,) = (value for key, value in tensors.items() if "quant_state" in key)
            notes = bnb.utils.unpack_tensor_to_dict(realise(described))
            form = Format(
                torch.Size(notes["shape"]),
                getattr(torch, notes["dtype"]),
                notes["quant_type"],
                notes["blocksize"],
                notes.get("nested_blocksize"),
            )
            parts = dict(tensors)
            if form.nested_blocksize is not None:
                parts["nested_offset"] = torch.tensor(notes["nested_offset"], dtype=torch.float32)
            found = {key: (parts[key].dtype, parts[key].numel()) for key in form.parts}
            if found != form.parts or parts["weight"].nbytes != form.code_bytes:
                raise ValueError("its tensors do not match its quant_state")
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"'{self._source}' has an incomplete 4-bit weight for '{name}' ({error!r}). Copy "
                "or save the model again."
            ) from error
        return (
            form,
            lambda: bytes_of(realise(parts["weight"]).clone()).view(-1, 1),
            lambda: form.join({key: realise(parts[key]) for key in form.parts}),
        )


def _unread(device: torch.device, make: Callable[[], Tensor], *shape: int) -> Guard:
    like = torch.empty(shape, dtype=torch.uint8, device="meta")
    return Guard(Pending("a 4-bit weight", like, make=make, device=device))


def _quantize(read: Callable[[], Tensor], form: Format) -> tuple[Tensor, Tensor]:
    """On the device that transformers would use, since the quantisers' roundings may differ."""
    codes, state = bnb.functional.quantize_4bit(
        read().to("cuda" if torch.cuda.is_available() else "cpu").contiguous(),
        blocksize=form.blocksize,
        compress_statistics=form.nested_blocksize is not None,
        quant_type=form.quant_type,
    )
    return codes.cpu(), form.join(state.as_dict())
