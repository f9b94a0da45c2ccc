"""The protection in Hugging Face's Trainer. It needs the extra ``[huggingface]``."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from avalanche_subspace._checks import check_counts
from avalanche_subspace._isolation import frozen, private_randomness
from avalanche_subspace._progress import with_progress
from avalanche_subspace._weights import Weights
from avalanche_subspace.curvature.kronecker.curvature import Curvature
from avalanche_subspace.steps.attaching import Handle
from avalanche_subspace.steps.protection import Protection

__all__ = ["ProtectionCallback", "own_text"]

# Trainer tells a callback neither when nor from where it resumes, but it does restore the optimiser's state.
_STATE_KEY = "protection"
_WRITTEN_AT_ONCE = 32
# The name depends on the model and on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class ProtectionCallback(TrainerCallback):
    """Fine-tune with ``Protection``, keeping what the model does on ``keep``.

    The curvature is measured when training first begins, and is saved in Trainer's checkpoints.

    Args:
        keep: batches of what the model should keep, such as those of ``own_text``, or their ``Curvature``.
        **settings: those of ``Protection``.

    Attributes:
        protection: the ``Protection``, once training has begun. Call its ``remember`` between two tasks.

    Examples:
        >>> callback = ProtectionCallback(own_text(language_model, tokenizer, samples=4, length=8))
        >>> _ = Trainer(language_model, arguments, train_dataset=sentences, callbacks=[callback]).train()
        >>> callback.protection.free_share < 1
        True
    """

    def __init__(self, keep: Iterable[Any] | Curvature, **settings: Any) -> None:
        Protection(torch.nn.Identity(), **settings)  # Refuses a wrong setting at once.
        self._keep, self._settings = keep, settings
        self.protection: Protection | None = None
        self._handle: Handle | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.on_train_end(args, state, control)
        model, optimizer = parts["model"], parts["optimizer"]
        is_new = self.protection is None or self.protection.weights.model is not Weights(model).model
        protection = (
            Protection(model, **self._settings) if self.protection is None or is_new else self.protection
        )
        self._handle = protection.attach(optimizer)
        if state.global_step:
            if _STATE_KEY not in optimizer.state:
                raise ValueError(
                    "This checkpoint holds no protection: it was saved without the callback, or with "
                    "save_only_model. Measuring now would protect the weights as they have already moved."
                )
            protection.load_state_dict(optimizer.state[_STATE_KEY])
        elif is_new:
            protection.remember(self._keep)
        self.protection, optimizer.state[_STATE_KEY] = protection, protection.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._handle is not None:
            self._handle.remove()


@torch.no_grad()
def own_text(
    model: Any, tokenizer: Any, *, samples: int = 64, length: int = 128, batch_size: int = 4, seed: int = 0
) -> list[dict[str, Tensor]]:
    """Batches that a causal language model writes itself, for when its training data is not at hand.

    They are drawn from its unchanged distribution, and have ``input_ids`` and ``labels``.

    Args:
        model: the model, before it is fine-tuned.
        tokenizer: its tokenizer, which gives the token that starts a text.
        samples: the number of texts.
        length: the tokens in each.
        batch_size: the texts in a batch.
        seed: the same seed gives the same texts. The global random state is left as it was.

    Examples:
        >>> [batch["input_ids"].shape for batch in own_text(language_model, tokenizer, samples=4, length=8)]
        [torch.Size([4, 8])]
    """
    check_counts(samples=samples, length=length, batch_size=batch_size)
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if first is None or not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(
            "own_text needs a causal language model, and a tokenizer with a first or a last token"
        )
    if length > (limit := getattr(model.config, "max_position_embeddings", length)):
        raise ValueError(f"length={length} is more than the model's {limit} positions")
    texts = []
    with frozen(model), private_randomness(seed):
        for starts in torch.full((samples, 1), first, device=model.device).split(_WRITTEN_AT_ONCE):
            tokens, cache = [starts], dict[str, object]()
            for _ in with_progress(range(length - 1), "Writing"):
                output = model(input_ids=tokens[-1], use_cache=True, **cache)
                tokens.append(torch.multinomial(output.logits[:, -1].float().softmax(dim=1), 1))
                if not (cache := {name: output[name] for name in _CACHE_NAMES if name in output}):
                    raise ValueError(f"own_text needs a model that returns one of {', '.join(_CACHE_NAMES)}")
            texts.append(torch.cat(tokens, dim=1).cpu())
    return [{"input_ids": batch, "labels": batch} for batch in torch.cat(texts).split(batch_size)]
