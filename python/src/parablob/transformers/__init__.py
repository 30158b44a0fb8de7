"""Hugging Face's Trainer with our checkpoints, and models from its steps."""

from ._pretrained import from_pretrained
from ._seams import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "from_pretrained"]
