"""Makes TRL open models with `from_pretrained`. By itself it would load them whole into RAM."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

from overspill._integrations.loading.from_pretrained import from_pretrained
from overspill._support.patches import replaced


@contextmanager
def opening_models_lazily(trainer_class: type) -> Iterator[None]:
    auto = transformers.AutoModelForCausalLM
    stock = auto.from_pretrained

    def open_lazily(name: str, architecture: Any = None, **kwargs: Any) -> Any:
        with replaced(auto, "from_pretrained", stock):  # Our own loading may call it.
            options = {"dtype": torch.float32} | kwargs
            return from_pretrained(name, model_class=architecture, **options)

    def open_teacher(name: str, **kwargs: Any) -> Any:
        return open_lazily(name, auto, **{"dtype": None} | kwargs)

    with ExitStack() as patches:
        for base in trainer_class.__mro__:
            module = sys.modules.get(base.__module__)
            if hasattr(module, "create_model_from_path"):
                patches.enter_context(replaced(module, "create_model_from_path", open_lazily))
            elif base.__module__.startswith("trl.") and _takes_a_teacher(base):
                patches.enter_context(replaced(auto, "from_pretrained", open_teacher))
        yield


def _takes_a_teacher(trainer_class: type) -> bool:
    return "teacher_model" in inspect.signature(trainer_class).parameters
