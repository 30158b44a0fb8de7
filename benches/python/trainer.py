"""Checkpoints and resumes of the stock Trainer and of ours, each in a new process."""

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import parablob.transformers
import peft
import torch
import transformers

SAVES = 6
RESUMES = 3
TOOLS = {"stock": transformers.Trainer, "parablob": parablob.transformers.Trainer}


class Resumed(Exception):
    """A resume is timed up to its first step."""


class Clock(transformers.TrainerCallback):
    """Between two steps there are only the checkpoint and the fetch of one small batch.

    An `on_save` would make our Trainer wait for the folder.
    """

    def __init__(self) -> None:
        self.blocked: list[float] = []
        self.mark = self.first_step = 0.0

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.first_step = self.first_step or time.perf_counter()
        if state.global_step == SAVES:
            raise Resumed
        if self.mark:
            self.blocked.append(time.perf_counter() - self.mark)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.mark = time.perf_counter()


def model_of(name: str, tuning: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if tuning == "LoRA":
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


def train(name: str, tuning: str, tool: str, folder: str, resume: bool) -> tuple[float, float, int]:
    """The median seconds blocked, the seconds until the first step, and the peak memory."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=SAVES + resume,
        save_steps=1,
        per_device_train_batch_size=1,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (20, 128)).tolist()]
    clock = Clock()
    trainer = TOOLS[tool](
        model_of(name, tuning),
        arguments,
        train_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    start = time.perf_counter()
    with contextlib.suppress(Resumed):
        trainer.train(resume)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return statistics.median(clock.blocked or [0]), clock.first_step - start, peak


def in_a_new_process(*arguments: Any) -> tuple[float, float, int]:
    with multiprocessing.get_context("fork").Pool(1) as process:
        return process.apply(train, arguments)


def resume_time(name: str, tuning: str, tool: str, folder: str, is_warm: bool) -> float:
    """Our saves bypass the page cache and the stock ones fill it, so both are set alike first."""
    os.sync()
    for file in Path(folder, f"checkpoint-{SAVES}").iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while is_warm and opened.read(1 << 24):
                pass
    return in_a_new_process(name, tuning, tool, folder, True)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", default=Path(__file__).parent / "../../target")
    arguments = parser.parse_args()
    print("| Tuning | Trainer | Blocked, ms | Warm resume, s | Cold, s | Peak GB | On disk, GB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for tuning in ("full", "LoRA"):
        for tool in TOOLS:
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                run = (arguments.model, tuning, tool, folder)
                blocked, _, peak = in_a_new_process(*run, False)
                size = sum(file.stat().st_size for file in Path(folder).rglob("*"))
                warm, cold = (
                    statistics.median(resume_time(*run, is_warm) for _ in range(RESUMES))
                    for is_warm in (True, False)
                )
            times = f"{blocked * 1e3:.0f} | {warm:.2f} | {cold:.2f}"
            print(
                f"| {tuning} | {tool} | {times} | {peak / 1e9:.1f} | {size / 1e9:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
