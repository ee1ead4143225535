"""A language model's loss. A short test of the model shows how to compute its extra terms."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._commands.data.layouts import IGNORED
from overspill._commands.data.sequences import Batch
from overspill._commands.steps.head import CHUNK_LOGITS, chunk_tokens
from overspill._commands.steps.loss_form import LossForm, Terms, cross_entropy

if TYPE_CHECKING:
    from overspill._library.api.engine import Engine

_Result = TypeVar("_Result")

_FORMS: weakref.WeakKeyDictionary[nn.Module, LossForm] = weakref.WeakKeyDictionary()

#: Tokens in the sample that a model is tried on, and in each of its chunks.
_SAMPLE, _CHUNK = 16, 6


def summed_loss(
    engine: Engine,
    model: Any,
    inputs: Tensor,
    targets: Tensor,
    chunk_logits: int = CHUNK_LOGITS,
    *,
    positions: Tensor | None = None,
    real: Tensor | None = None,
    own_terms: bool = True,
) -> Tensor:
    """The sum over the targets that are not ignored. `real` is False for padding.

    With `own_terms`, the model's extra terms, such as a router's loss, count once for each target.
    """
    form, text = loss_form(engine, model), model.config.get_text_config()
    form = form if own_terms else LossForm(form.body, Terms.NONE)
    tokens = chunk_tokens(text, on_cpu=inputs.is_cpu, chunk_logits=chunk_logits)
    if form.terms not in (Terms.NONE, Terms.APART):
        tokens = max(2, tokens // 5)  # The model's own cross entropy holds three fp32 copies.
    rows = max(1, chunk_logits // text.vocab_size)
    return form.loss(engine, model, Batch(inputs, targets, positions, real), tokens, rows).sum()


def loss_form(engine: Engine, model: Any) -> LossForm:
    """All ranks make the first call for a model together. It runs a few short forward passes."""
    if model not in _FORMS:
        _FORMS[model] = _FormSearch(engine, model).form()
    return _FORMS[model]


def add_router_loss(engine: Engine, model: Any, weight: float) -> None:
    """Overrides the config's weight. The config itself stays unchanged, for the export."""
    form = dataclasses.replace(loss_form(engine, model), router_loss=weight)
    if weight and form.body is None:
        raise _core.ConfigError(
            "--router-loss cannot be kept apart from this model's own loss. Leave it out, and set "
            "the weight in config.json."
        )
    if weight:  # A model without routers is refused here, and not at the first step.
        _FormSearch(engine, model).means_in(form)
    _FORMS[model] = form


def terms_ignore_padding(engine: Engine, model: Any) -> bool:
    """Whether the model's extra terms leave padding out, as a router's do and a z-loss does not."""
    search, form = _FormSearch(engine, model), loss_form(engine, model)
    if form.terms is Terms.NONE and not form.router_loss:
        return True
    plain, padded = (search.means_in(form, padding)[1] for padding in (0, _SAMPLE))
    return engine.mean(abs(padded - plain) <= 1e-4 * abs(plain)) == 1


def same_random_state() -> AbstractContextManager[None]:
    """Training goes on afterwards as if nothing had drawn a number."""
    return torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    )


@contextmanager
def _trying(model: Any) -> Iterator[None]:
    """Runs the model in training mode, where it has all its terms, with fixed dropout.

    The logits are in fp32, since a loss in bf16 would hide a small term.
    """
    modes = {module: module.training for module in model.modules()}
    projection = model.get_output_embeddings() or nn.Identity()
    widened = projection.register_forward_hook(lambda module, inputs, logits: logits.float())
    try:
        with widened, same_random_state(), torch.no_grad():
            torch.manual_seed(0)
            model.train()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _unless_it_fails(attempt: Callable[[], _Result]) -> _Result | None:
    """A model's code may raise anything, if it takes no labels or its head takes no chunks."""
    try:
        return attempt()
    except (_core.Error, torch.OutOfMemoryError):
        raise
    except Exception:
        return None


class _FormSearch:
    """Finds the cheapest form that gives the model's own loss for a sample."""

    def __init__(self, engine: Engine, model: Any) -> None:
        self._engine, self._model = engine, model
        vocabulary = model.config.get_text_config().vocab_size
        ids = (3 + torch.arange(_SAMPLE + 1, device=engine.device)[None]) % vocabulary
        self._batch = Batch(ids[:, :-1], nn.functional.pad(ids[:, 1:-1], (0, 1), value=IGNORED))
        self._body: str | None = None
        self._entropy = 0.0
        #: The absolute and the relative tolerance of two losses. The latter is wide in bf16, where
        #: a GPU may route a token to other experts in each run.
        self._margin, self._share = 0.0, 1e-3 if model.dtype == torch.float32 else 0.05

    def form(self) -> LossForm:
        with self._finding_the_body():
            self._entropy = self._entropy_of(self._run(self._batch.inputs))
        wanted = _unless_it_fails(lambda: self._own_terms(self._batch.inputs))
        terms = Terms.NONE
        if wanted is not None:
            if self._gives(apart := LossForm(self._body, Terms.APART), wanted):
                return apart
            terms = Terms.DIFFERENCE
            if not self._agree(wanted, 0) and self._reads_the_first_label():
                terms, wanted = Terms.UNSHIFTED_DIFFERENCE, self._own_terms(self._batch.targets)
            terms = Terms.NONE if self._agree(wanted, 0) else terms
        chunked = LossForm(self._body, terms)
        return chunked if self._gives(chunked, wanted or 0) else LossForm(None, terms)

    def means_in(self, form: LossForm, padding: int = 0) -> list[float]:
        """The sample's mean cross entropy, and its mean of the extra terms."""
        batch, pad = self._batch, functools.partial(nn.functional.pad, pad=(0, padding))
        if padding:
            real = pad(torch.ones_like(batch.inputs, dtype=torch.bool))
            batch = Batch(pad(batch.inputs), pad(batch.targets, value=IGNORED), None, real)
        with _trying(self._model):
            sums = form.loss(self._engine, self._model, batch, _CHUNK, _SAMPLE)
        return [float(each) / self._batch.learned for each in sums]

    def _gives(self, form: LossForm, wanted: float) -> bool:
        """It checks the cross entropy too, which chunks change if the head mixes tokens."""
        entropy, terms = _unless_it_fails(lambda: self.means_in(form)) or (None, None)
        return self._agree(wanted, terms) and self._agree(self._entropy, entropy)

    def _agree(self, wanted: float, got: float | None) -> bool:
        """Whether the two are close on every rank."""
        close = got is not None and abs(got - wanted) <= self._margin + self._share * abs(wanted)
        return self._engine.mean(close) == 1

    def _run(self, ids: Tensor, **labels: Tensor) -> Any:
        with _trying(self._model):
            return self._model(input_ids=ids, use_cache=False, **labels)

    def _entropy_of(self, result: Any) -> float:
        summed = cross_entropy(result.logits, self._batch.targets, _SAMPLE)
        return float(summed) / self._batch.learned

    def _own_terms(self, labels: Tensor) -> float:
        result = self._run(self._batch.inputs, labels=labels.clone())
        known = self._entropy_of(result)
        self._margin = 8 * torch.finfo(result.loss.dtype).eps * max(1, known)
        return float(result.loss) - known

    def _reads_the_first_label(self) -> bool:
        """A model that shifts its labels gives one loss, whatever the first of them is."""
        ids = self._batch.inputs[:, :2]
        logits = self._run(ids).logits[0, 0]
        best, worst = (
            float(self._run(ids, labels=torch.stack([first, ids[0, 1]])[None]).loss)
            for first in (logits.argmax(), logits.argmin())
        )
        return self._engine.mean(worst - best > float(logits.max() - logits.min()) / 8) > 0

    @contextmanager
    def _finding_the_body(self) -> Iterator[None]:
        """Finds the outermost module that returns hidden states and does not contain the head."""
        projection = self._model.get_output_embeddings()

        def note(name: str, module: nn.Module, inputs: object, output: object) -> None:
            if hasattr(output, "last_hidden_state") and projection not in module.modules():
                self._body = name

        with ExitStack() as hooks:
            for name, module in self._model.named_modules() if projection is not None else ():
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            yield
