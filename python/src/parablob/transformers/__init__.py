"""Hugging Face's Trainer on a store, and models from its steps."""

from ._pretrained import from_pretrained
from ._seams import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "from_pretrained"]
