"""The consolidation and the protection in Hugging Face's Trainer. It needs the extra ``[huggingface]``."""

import inspect
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from avalanche_subspace.core.checks import check_counts
from avalanche_subspace.core.data.outputs import IGNORED_LABEL
from avalanche_subspace.core.isolation import evaluation_mode, private_randomness
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.curvature.curvature import Curvature
from avalanche_subspace.hosts.pytorch import Handle
from avalanche_subspace.methods.consolidation import Consolidation, Outcome
from avalanche_subspace.methods.protection import Protection

__all__ = ["ConsolidationCallback", "ProtectionCallback", "own_text"]

# Trainer tells a callback neither when nor from where it resumes, but it does restore the optimiser's state.
_STATE_KEY = "protection"
_WRITTEN_AT_ONCE = 32
# It stands where a chat template puts the words of the user.
_MARK = "\ue000"
# The name depends on the model and on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class _Callback(TrainerCallback):
    _METHOD: ClassVar[Any]

    def __init__(self, keep: Iterable[Any] | Curvature, **settings: Any) -> None:
        self._METHOD(torch.nn.Identity(), **settings)  # Refuses a wrong setting at once.
        self._keep, self._settings = keep, settings
        self._method: Any = None
        self._handle: Handle | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._detach()
        model, optimizer = parts["model"], parts["optimizer"]
        is_new = self._method is None or self._method.weights.model is not Weights(model).model
        method = self._METHOD(model, **self._settings) if is_new else self._method
        self._handle = method.attach(optimizer)
        if state.global_step:
            if _STATE_KEY not in optimizer.state:
                raise ValueError(
                    "This checkpoint holds no protection: it was saved without the callback, or with "
                    "save_only_model. Measuring now would protect the weights as they have already moved."
                )
            method.load_state_dict(optimizer.state[_STATE_KEY])
        elif is_new:
            method.remember(self._keep)
        self._method = method
        self.on_step_end(args, state, control, **parts)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        parts["optimizer"].state[_STATE_KEY] = self._method.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._detach()

    def _detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()


class ConsolidationCallback(_Callback):
    """Fine-tune with ``Consolidation``, keeping what the model does on ``keep``.

    The curvature is measured when training first begins, and is saved in Trainer's checkpoints. When training
    ends, the training data is consolidated. That moves the weights, so save the model afterwards. Give the
    same callback to the next task's Trainer.

    Args:
        keep: batches of what the model should keep, such as those of ``own_text``, or their ``Curvature``.
        **settings: those of ``Consolidation``.

    Attributes:
        outcome: what ``consolidate`` returned, once training has ended.

    Examples:
        >>> callback = ConsolidationCallback(own_text(language_model, tokenizer, samples=4, length=8))
        >>> _ = Trainer(language_model, arguments, train_dataset=sentences, callbacks=[callback]).train()
        >>> callback.outcome.loss < callback.outcome.loss_before
        True
    """

    _METHOD = Consolidation
    outcome: Outcome | None = None

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        try:
            self.outcome = self._method.consolidate(parts["train_dataloader"])
        finally:
            self._detach()


class ProtectionCallback(_Callback):
    """Fine-tune with ``Protection``. The arguments are as for ``ConsolidationCallback``.

    Examples:
        >>> callback = ProtectionCallback(own_text(language_model, tokenizer, samples=4, length=8))
        >>> _ = Trainer(language_model, arguments, train_dataset=sentences, callbacks=[callback]).train()
        >>> callback.protection.free_share < 1
        True
    """

    _METHOD = Protection

    @property
    def protection(self) -> Protection | None:
        """The ``Protection``, once training has begun. Call its ``remember`` between two tasks."""
        return self._method


@torch.no_grad()
def own_text(
    model: Any,
    tokenizer: Any,
    *,
    prompts: Sequence[str | list[dict[str, str]]] | None = None,
    samples: int = 64,
    length: int = 128,
    batch_size: int = 4,
    seed: int = 0,
) -> list[dict[str, Tensor]]:
    """Batches that a causal language model writes itself, for when its training data is not at hand.

    They are drawn from its unchanged distribution, and have ``input_ids`` and ``labels``. If the tokenizer
    has a chat template, the texts go through it. Without prompts, the model then writes the user's turn too.

    Args:
        model: the model, before it is fine-tuned.
        tokenizer: its tokenizer, which gives the token that starts a text.
        prompts: texts or conversations to go on from, which are used in turn. Only the answers have labels.
        samples: the number of texts.
        length: one more than the tokens that the model writes in each.
        batch_size: the texts in a batch.
        seed: the same seed gives the same texts. The global random state is left as it was.

    Examples:
        >>> [batch["input_ids"].shape for batch in own_text(language_model, tokenizer, samples=4, length=8)]
        [torch.Size([4, 8])]
    """
    check_counts(samples=samples, length=length, batch_size=batch_size)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError("own_text needs a causal language model")
    openings = list(islice(cycle(_openings(tokenizer, prompts)), samples))
    longest = max(map(len, openings)) + length - 1
    if longest > (limit := getattr(model.config, "max_position_embeddings", longest)):
        raise ValueError(
            f"length={length} and the prompt make {longest} tokens, more than the model's {limit} positions"
        )
    texts = []
    with evaluation_mode(model), private_randomness(seed):
        for first in range(0, samples, _WRITTEN_AT_ONCE):
            some = openings[first : first + _WRITTEN_AT_ONCE]
            for opening, written in zip(some, _written(model, some, length - 1), strict=True):
                if prompts and len(ends := (written == tokenizer.eos_token_id).nonzero()):
                    written = written[: ends[0, 0] + 1]
                tokens = torch.cat([opening, written])
                texts.append(
                    (
                        tokens,
                        torch.cat([torch.full_like(opening, IGNORED_LABEL), written]) if prompts else tokens,
                    )
                )
    return [_padded(texts[first : first + batch_size]) for first in range(0, samples, batch_size)]


def _openings(tokenizer: Any, prompts: Sequence[Any] | None) -> list[Tensor]:
    if prompts is not None and (isinstance(prompts, str) or not len(prompts)):
        raise ValueError("prompts must be a list with at least one text or conversation")
    if getattr(tokenizer, "chat_template", None):
        chats = [
            [{"role": "user", "content": each}] if isinstance(each, str) else each
            for each in prompts or [_MARK]
        ]
        texts = [
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats
        ]
        rows = tokenizer(
            [text.partition(_MARK)[0].rstrip(" ") if not prompts else text for text in texts],
            add_special_tokens=False,
        )["input_ids"]
    else:
        rows = tokenizer(list(prompts))["input_ids"] if prompts else [[]]
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if first is None and not all(rows):
        raise ValueError("own_text needs prompts, or a tokenizer with a first or a last token")
    return [torch.tensor(row or [first]) for row in rows]


def _written(model: Any, openings: list[Tensor], count: int) -> Tensor:
    mask = pad_sequence([torch.ones_like(each) for each in openings], True, padding_side="left").to(
        model.device
    )
    tokens, is_padded = [pad_sequence(openings, True, padding_side="left").to(mask)], not mask.all()
    given: dict[str, Any] = {}
    for _ in with_progress(range(count), "Writing"):
        if is_padded:
            given["attention_mask"] = mask
            if (
                "position_ids"
                in inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
            ):
                given["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens[-1].shape[1] :]
        output = model(input_ids=tokens[-1], use_cache=True, **given)
        tokens.append(torch.multinomial(output.logits[:, -1].float().softmax(dim=1), 1).to(mask))
        mask = torch.cat([mask, torch.ones_like(tokens[-1])], dim=1)
        if not (given := {name: output[name] for name in _CACHE_NAMES if name in output}):
            raise ValueError(f"own_text needs a model that returns one of {', '.join(_CACHE_NAMES)}")
    return torch.cat(tokens, dim=1)[:, tokens[0].shape[1] :].cpu()


def _padded(texts: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """On the right, where a causal model needs no mask."""
    tokens, labels = zip(*texts, strict=True)
    return {
        "input_ids": pad_sequence(list(tokens), True),
        "labels": pad_sequence(list(labels), True, IGNORED_LABEL),
    }
