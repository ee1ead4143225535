"""Estimates what PyTorch does with a language model: its arithmetic and its memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel

from overspill import _core
from overspill._models.loading import build_empty
from overspill._offload import spec_of
from overspill._parameters.units import Unit, divide
from overspill._training.job import Job
from overspill._training.loss import CHUNK_LOGITS, chunk_tokens

if TYPE_CHECKING:
    from overspill._core import _Call


class Workload:
    def __init__(self, job: Job, model: PreTrainedModel | None = None) -> None:
        model = model or build_empty(job.model_class, job.model_config, job.dtype)
        self.job = job
        self.tokens: int = job.arguments.batch_size * job.arguments.seq_len
        self._text = model.config.get_text_config()
        self._head = model.get_output_embeddings()
        chunk = chunk_tokens(self._text, on_cpu=job.on_cpu, chunk_logits=CHUNK_LOGITS)
        self._chunk = min(self.tokens, chunk)
        self._recomputes = bool(model.supports_gradient_checkpointing)
        self._units = divide(model, None)
        self._owners = [unit for unit in self._units if unit.parameters]
        self._blocks = [
            unit
            for unit in self._owners
            if unit.module is not self._head and self._matrices(unit) and len(unit.members) > 1
        ]
        self.spec = spec_of(self._owners)
        self.parameters: int = sum(parameter.numel() for parameter in model.parameters())

    def _matrices(self, unit: Unit) -> list[tuple[float, float]]:
        """The products that each token goes through: their weights, and their widths in and out."""
        chosen = getattr(self._text, "num_experts_per_tok", None)
        found = []
        for member in unit.members:
            for weight in member.parameters(recurse=False):
                if weight.dim() < 2 or isinstance(member, nn.Embedding):
                    continue
                copies = chosen if chosen and weight.dim() == 3 else 1
                each = weight.numel() / (weight.shape[0] if chosen and weight.dim() == 3 else 1)
                found.append((copies * each, copies * (weight.shape[-1] + weight.shape[-2])))
        return found

    def calls(self, scale: float = 1) -> list[_Call]:
        """Each unit's arithmetic in forward and backward, for a batch `scale` times as large."""
        owner = {p: i for i, unit in enumerate(self._owners) for p in unit.parameters.values()}
        calls = []
        for unit in self._units:
            weights = [p for member in unit.members for p in member.parameters(recurse=False)]
            if not weights:
                continue
            flops = 2 * sum(count for count, _ in self._matrices(unit))
            block = any(unit is other for other in self._blocks)
            if block:  # Causal attention looks at half of the sequence.
                flops += 2 * self.job.arguments.seq_len * self._text.hidden_size
            again = block if self._recomputes else False
            again = again or (unit.module is self._head and self._chunked)
            flops *= self.tokens * scale
            reads = not isinstance(unit.module, nn.Embedding)
            calls.append((owner[weights[0]], flops, flops * (2 + again), reads))
        return calls

    @property
    def _chunked(self) -> bool:
        return self._chunk < self.tokens

    def _has(self, *names: str) -> bool:
        return any(getattr(self._text, name, None) for name in names)

    def _attention_bytes(self) -> tuple[int, int]:
        """What grows with the length squared: kept by a block's forward, and at its peak."""
        arguments, width = self.job.arguments, self.job.dtype.itemsize
        pairs = self.tokens * arguments.seq_len
        drops = self._has("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
        # A CPU's fused kernel has no dropout. A GPU's for fp32 cannot share keys between heads.
        heads = getattr(self._text, "num_attention_heads", 0)
        shares = (getattr(self._text, "num_key_value_heads", None) or heads) != heads
        falls_back = drops if self.job.on_cpu else width == 4 and shares
        if self._text._attn_implementation != "eager" and not falls_back:
            window = getattr(self._text, "sliding_window", None) or math.inf
            masked = bool(heads) and window <= arguments.seq_len
            return masked * pairs * width, masked * pairs * (1 + 2 * width)
        # Softmax works in fp32, and its backward holds its result and two gradients.
        extra = 4 * drops + width * self._has("attn_logit_softcapping")
        scores = pairs * heads
        return scores * (4 + width + extra), scores * (12 + extra) + pairs * width

    def _logit_bytes(self) -> int:
        """A chunk's logits and their gradient, and the rows of them that are in fp32."""
        width = self.job.dtype.itemsize
        logits = self._chunk * self._text.vocab_size
        copies = 2 + self._has("final_logit_softcapping", "logits_soft_cap")
        peak = logits * width * copies + min(logits, CHUNK_LOGITS) * (4 if width == 4 else 8)
        if self._chunked and self._head is not None:
            # `gradient_bytes` counts the chunk's gradient, which is made when one copy is left.
            peak = max(peak - self._head.weight.nbytes, logits * width)
        return int(peak)

    @property
    def activation_bytes(self) -> int:
        """Each block's input, one block's insides and their gradients, and a chunk of logits."""
        width = self.job.dtype.itemsize
        insides = [sum(widths for _, widths in self._matrices(block)) for block in self._blocks]
        kept = len(insides) * self._text.hidden_size if self._recomputes else sum(insides)
        scores_kept, scores = self._attention_bytes()
        if not self._recomputes:
            scores += scores_kept * max(0, len(insides) - 1)
        linear = self.tokens * width * (kept + 2 * max(insides, default=0))
        return int(linear + scores + self._logit_bytes())

    @property
    def gradient_bytes(self) -> int:
        """Autograd holds a unit's gradient until the engine has it. Chunks add a sum in fp32."""
        sizes = [sum(p.nbytes for p in unit.parameters.values()) for unit in self._owners]
        head = [] if self._head is None else self._head.parameters()
        return int(max(*sizes, sum(p.nbytes + 4 * p.numel() * self._chunked for p in head)))

    def with_activations(self, config: _core.Config) -> _core.Config:
        """Leaves room for the estimate, and a quarter more for the allocator and CUDA itself."""
        result = _core.Config(config)
        if result.activation_memory is None:
            result.activation_memory = (
                self.activation_bytes + self.gradient_bytes
            ) * 5 // 4 + 2**30
        return result

    def forecast(
        self, config: _core.Config, machine: _core.Machine, *, clips: bool, scale: float = 1
    ) -> _core.Forecast:
        return _core.forecast(
            self.spec,
            self.with_activations(config),
            machine,
            self.job.ranks,
            self.calls(scale),
            self.job.arguments.accumulate,
            clips,
        )

    def describe(self) -> str:
        arguments = self.job.arguments
        count = self.parameters
        size = f"{count / 1e9:.3g} B" if count >= 1e9 else f"{count / 1e6:.3g} M"
        return (
            f"{arguments.model}: {size} parameters in {arguments.dtype}, on {self.job.ranks} "
            f"rank{'s' * (self.job.ranks > 1)}. In a step each takes {arguments.accumulate} x "
            f"{arguments.batch_size} x {arguments.seq_len:,} tokens."
        )
