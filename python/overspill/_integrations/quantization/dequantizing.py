"""Opens FP8 and MXFP4 files with transformers' own dequantisation, put off until offload."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from overspill import _private
from overspill._core import CheckpointError, ConfigError
from overspill._integrations.quantization.method import Method, forget_quantization
from overspill._library.api.weights import Guard, deferred
from overspill._support.patches import replaced

_UNPACK_MXFP4 = "convert_moe_packed_tensors"
_OF_QUANTIZATION = ("scale_inv", "activation_scale", "input_scale")


class Dequantizing(Method):
    def __init__(self, source: str, settings: dict[str, Any]) -> None:
        self._source = source
        self._settings = settings

    @contextmanager
    def deferring(self) -> Iterator[dict[str, Any]]:
        _private.require("transformers.integrations")
        from transformers.integrations import finegrained_fp8, mxfp4
        from transformers.quantizers.auto import AutoQuantizationConfig

        try:
            config = AutoQuantizationConfig.from_dict(self._settings | {"dequantize": True})
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"transformers cannot dequantise '{self._source}': {str(error).rstrip('.')}. Open "
                "the model's plain weights."
            ) from error
        with (
            _deferring(finegrained_fp8.Fp8Dequantize, "_dequantize_one"),
            _deferring(mxfp4, _UNPACK_MXFP4),
        ):
            yield {"quantization_config": config}

    def finish(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        forget_quantization(model.config)
        # Older transformers keep the conversions, whose reverse would quantise an export again.
        vars(model).pop("_weight_conversions", None)
        for parameter in model.parameters():
            # A dequantised weight is named after the deferred function. One that was only cast
            # keeps its name in the file.
            key = parameter.backing.name if isinstance(parameter, Guard) else ""
            if key == _UNPACK_MXFP4:  # Older transformers give bf16, whatever the dtype.
                parameter.data = parameter.data.to(model.config.dtype)
            if key in stored and stored[key].itemsize == 1 and parameter.itemsize > 1:
                raise CheckpointError(
                    f"'{self._source}' holds '{key}' as {stored[key].dtype}, without scales that "
                    "transformers can read, such as a weight_scale_inv. Open the model's plain "
                    "weights."
                )

    def dequantized(self, unused: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        from transformers.integrations import finegrained_fp8

        dequantize = finegrained_fp8.Fp8Dequantize(None)._dequantize_one
        result = {k: t for k, t in unused.items() if not k.endswith(_OF_QUANTIZATION)}
        for key, scales in unused.items():
            if (name := re.sub(r"_scale_inv$", "", key)) != key and name in result:
                result[name] = deferred(dequantize, result[name], scales).to(dtype)
        return result


def _deferring(owner: Any, name: str) -> Any:
    function = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kw: deferred(function, *args, **kw))
