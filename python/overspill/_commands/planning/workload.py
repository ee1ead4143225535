"""Estimates what PyTorch does with a language model: its arithmetic and its memory."""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import Any

from overspill import _core
from overspill._commands.jobs.building import chosen_units, empty_model, parameter_count
from overspill._commands.jobs.job import AnyJob
from overspill._commands.steps.head import CHUNK_LOGITS, chunk_tokens
from overspill._integrations.models.arithmetic import Arithmetic, Usage
from overspill._integrations.models.division import ALLOCATOR_MARGIN, room_for_trainer, units_for
from overspill._integrations.models.hints import turns_on, with_workload
from overspill._integrations.models.row_attention import (
    can_attend_by_rows,
    gains_by_rows,
    has_fused_kernel,
    keys_in_a_band,
    window_in,
)
from overspill._integrations.models.sizes import hidden_size, largest
from overspill._integrations.models.slices import choose_slice
from overspill._integrations.models.towers import beside_the_text
from overspill._library.api.settings import changed
from overspill._library.api.weights import Unit, divide, spec_of

#: As in the planner: moved activations pass through room for this many blocks' on the device.
_BLOCKS_IN_THE_WINDOW = 3
#: The last norm's input and output, and the output's gradient in chunks and joined.
_STATES_AT_THE_HEAD = 4


class Workload:
    def __init__(
        self,
        job: AnyJob,
        model: Any = None,
        *,
        packs_rows: bool = False,
        own_attention: bool = False,
    ) -> None:
        model = model or empty_model(job)
        self.job, self._packs_rows = job, packs_rows or job.options.packing == "whole"
        self.choice = chosen_units(job, model)
        self._text = model.config.get_text_config()
        if not (largest(self._text, "vocab_size") and hidden_size(self._text)):
            raise _core.ConfigError(
                f"'{job.options.model}' has no single vocabulary and width, so its activations "
                "cannot be estimated. Offload it from Python, and print the engine's plan."
            )
        self._head = model.get_output_embeddings()
        # To train some rows of a table, PEFT copies all of it, and takes that copy's gradient.
        tables = (m.original_module for m in model.modules() if hasattr(m, "token_adapter"))
        self._table_copies = 2 * max((table.weight.nbytes for table in tables), default=0)
        self._longest_chunk = chunk_tokens(self._text, on_cpu=job.on_cpu, chunk_logits=CHUNK_LOGITS)
        own_attention = own_attention or bool(job.options.attention)
        self._may_take_rows = not own_attention and can_attend_by_rows(model)
        self._fused_by_rows = has_fused_kernel(model)
        self.usage = Usage(
            recomputes_blocks=bool(model.supports_gradient_checkpointing),
            updates_after_backward=job.options.max_grad_norm > 0,
            idle=beside_the_text(model),
        )
        # The activations decide how the model is divided, and do not depend on that themselves.
        blocks = divide(model, self.choice)
        self.arithmetic = Arithmetic(model, blocks, self.usage)
        self._block_gradient = _largest_gradient(blocks)
        automatic = changed(job.config, device_memory="auto", activation_memory="auto")
        room, self._automatic_room = (
            room_for_trainer(blocks, config, job.ranks, job.machine)
            for config in (job.config, automatic)
        )
        self._set_batch(job.options.batch_size, job.options.seq_len, room)
        reserved = self._bytes_beside_gradients()
        self.usage = dataclasses.replace(self.usage, activation_bytes=reserved)
        units = units_for(model, self.choice, job.config, job.ranks, job.machine, reserved)
        self._owners = [unit for unit in units if unit.parameters]
        self.arithmetic = Arithmetic(model, units, self.usage)
        self.spec = spec_of(self._owners)
        self.parameters: int = parameter_count(model)
        self._trained = sum(p.numel() for p in model.parameters() if p.requires_grad)

    def _set_batch(self, batch_size: int, seq_len: int, room: float) -> None:
        self.tokens = batch_size * seq_len
        self._chunk = min(self.tokens, self._longest_chunk)
        by_rows = self._may_take_rows and gains_by_rows(
            self._text, seq_len, packs_rows=self._packs_rows, fused=self._fused_by_rows
        )
        flash = "flash" in str(self._text._attn_implementation)
        self._use(
            seq_len=seq_len,
            recomputed_head=self._head if self._chunked else None,
            tokens=self.tokens,
            attends_by_rows=by_rows,
            masks_attention=self._packs_rows and not (by_rows or flash),
        )

        def need(size: int) -> float:
            self._use(slice_tokens=size)
            return self._bytes_beside_gradients()

        size = self.job.config.slice_tokens or choose_slice(self.tokens, need, room)
        self._use(slice_tokens=size if size < self.tokens else 0)

    def _use(self, **changes: Any) -> None:
        self.usage = self.arithmetic.usage = dataclasses.replace(self.usage, **changes)

    def with_batch(self, batch_size: int, seq_len: int) -> Workload:
        """A copy that estimates the memory of another micro-batch, with automatic budgets."""
        other = copy.copy(self)
        other.arithmetic = copy.copy(self.arithmetic)
        other._set_batch(batch_size, seq_len, self._automatic_room)
        return other

    @property
    def _planned(self) -> tuple[int, int]:
        """The settings `tokens` and `accumulate`, which may differ from the job's own batch."""
        return self.job.config.tokens or self.tokens, self.job.config.accumulate or 1

    @property
    def planned_tokens(self) -> int:
        """Each rank's tokens in the step that is planned for and predicted."""
        return math.prod(self._planned)

    @property
    def _chunked(self) -> bool:
        return self._chunk < self.tokens

    def _has(self, *names: str) -> bool:
        return bool(largest(self._text, *names))

    def _attention_bytes(self) -> tuple[int, int]:
        """The bytes that grow with the length squared: those that a block keeps, and its peak."""
        seq_len, width = self.usage.seq_len, self.job.dtype.itemsize
        pairs = self.tokens * seq_len
        drops = self._has("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
        # A CPU's fused kernel has no dropout. A GPU's for fp32 cannot share keys between heads.
        heads = largest(self._text, "num_attention_heads", "num_query_heads")
        shares = (largest(self._text, "num_key_value_heads", "num_kv_heads") or heads) != heads
        falls_back = drops if self.job.on_cpu else width == 4 and shares
        if self.usage.attends_by_rows and self._fused_by_rows and not falls_back:
            # Each shape of band has a mask, and a row's first and last band may have new shapes.
            window = window_in(self._text)
            keys = min(seq_len, keys_in_a_band(window)) if window < seq_len else 0
            return 0, int(width * keys * (self.tokens if self._packs_rows else 2 * keys))
        if self._text._attn_implementation != "eager" and not falls_back:
            window = largest(self._text, "sliding_window") or math.inf
            masked = bool(heads) and (window <= seq_len or self._packs_rows)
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
        head = getattr(self._head, "original_module", self._head)  # Inside PEFT's wrapper.
        if self._chunked and head is not None and head.weight.requires_grad:
            # `gradient_bytes` counts the chunk's gradient, which is made when one copy is left.
            peak = max(peak - head.weight.nbytes, logits * width)
        return int(peak)

    @property
    def kept_bytes(self) -> int:
        """The part of `activation_bytes` that may leave the device."""
        return self.arithmetic.kept_bytes(self.tokens)

    @property
    def activation_bytes(self) -> int:
        """Each block's input, one block's activations and gradients, and a chunk of logits."""
        blocks = self.arithmetic.blocks()
        scores_kept, scores = self._attention_bytes()
        if not self.usage.recomputes_blocks:
            scores += scores_kept * max(0, len(blocks) - 1)
        size = self.usage.slice_tokens
        block = self.arithmetic.block_bytes(self.tokens, size, on_cpu=self.job.on_cpu)
        # A 4-bit matrix is expanded for each use, from a copy of its codes.
        packed = (p.weights / p.chance for each in blocks for p in each if p.packed)
        expanded = max(packed, default=0) * (self.job.dtype.itemsize + 0.5)
        block, logits = block + scores + expanded, self._logit_bytes()
        if not (size and self.usage.recomputes_blocks):
            return int(self.kept_bytes + block + logits)
        state = self.tokens * hidden_size(self._text) * self.job.dtype.itemsize
        return int(self.kept_bytes + max(block, logits + _STATES_AT_THE_HEAD * state))

    @property
    def gradient_bytes(self) -> int:
        """Autograd holds a unit's gradient until the engine has it. Some are summed in fp32."""
        sums = self.arithmetic.sum_bytes(self.usage.slice_tokens)
        sizes = _largest_gradient(self._owners), self._table_copies, sums
        head = [p for p in self._head.parameters() if p.requires_grad] if self._head else []
        return int(max(*sizes, sum(p.nbytes + 4 * p.numel() * self._chunked for p in head)))

    @property
    def working_bytes(self) -> int:
        """PyTorch's device memory less `kept_bytes`, plus a margin for the allocator and CUDA."""
        return _with_margin(self.activation_bytes - self.kept_bytes + self.gradient_bytes)

    def _bytes_beside_gradients(self) -> int:
        """The least that activations take of the device: the window, unless all of them stay."""
        share = _BLOCKS_IN_THE_WINDOW / max(_BLOCKS_IN_THE_WINDOW, len(self.arithmetic.blocks()))
        staying = self.kept_bytes * (1 if self.job.config.activations == "device" else share)
        # The slices' sums are gone by the time that the block's gradient is whole.
        sums = max(0, self.arithmetic.sum_bytes(self.usage.slice_tokens) - self._block_gradient)
        return _with_margin(self.activation_bytes - self.kept_bytes + sums) + int(staying)

    def given_to(self, config: _core.Config) -> _core.Config:
        """The settings with this workload, as `train` hands them to the engine."""
        return with_workload(config, self.arithmetic, self.working_bytes)

    def forecast(
        self, config: _core.Config, machine: _core.Machine, *, clips: bool, scale: float = 1
    ) -> _core.Forecast:
        """A step on `machine`, under the plan that `train` would make there with these flags."""
        tokens, accumulate = self._planned
        assumed = machine
        if self.job.machine is None:
            assumed = _core.assumed_machine(config, machine.fabric_bandwidth)
        return _core.forecast(
            self.spec,
            config,
            machine,
            self.job.ranks,
            self.arithmetic.calls(tokens * scale, self.tokens),
            accumulate,
            clips,
            assumed,
            self.working_bytes,
            turns_on(self.arithmetic, self.tokens, on_cpu=self.job.on_cpu),
        )

    def describe(self) -> str:
        options = self.job.options
        size, held = _count(self.parameters), options.quantize or options.dtype
        if options.lora_rank:
            held += f", of which {_count(self._trained)} are trained"
        tokens, accumulate = self._planned
        differs = (tokens, accumulate) != (self.tokens, options.accumulate)
        hinted = f" The settings plan and predict for {accumulate} x {tokens:,}." * differs
        return (
            f"{options.model}: {size} parameters in {held}, on {self.job.ranks} "
            f"rank{'s' * (self.job.ranks > 1)}. In a step each takes {options.accumulate} x "
            f"{options.batch_size} x {options.seq_len:,} tokens.{hinted}"
        )

    def note_on_slices(self) -> list[str]:
        size = self.usage.slice_tokens
        return [f"MLPs and norms run in slices of at most {size:,} tokens."] * bool(size)


def _largest_gradient(units: list[Unit]) -> int:
    return max(sum(p.nbytes for p in u.parameters.values() if p.requires_grad) for u in units)


def _with_margin(size: int) -> int:
    return int(size * ALLOCATOR_MARGIN) + 2**30


def _count(count: int) -> str:
    return f"{count / 1e9:.3g} B" if count >= 1e9 else f"{count / 1e6:.3g} M"
