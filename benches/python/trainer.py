"""Ten checkpoints and a resume of the stock Trainer and of ours, each in a new process."""

import argparse
import multiprocessing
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

SAVES = 10
TOOLS = {"stock": transformers.Trainer, "parablob": parablob.transformers.Trainer}


class Clock(transformers.TrainerCallback):
    """Between two steps there are only the checkpoint and the fetch of one small batch.

    An `on_save` would make our Trainer wait for the folder.
    """

    def __init__(self) -> None:
        self.blocked: list[float] = []
        self.mark = self.first_step = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.first_step = self.first_step or time.perf_counter()
        if self.mark:
            self.blocked.append(time.perf_counter() - self.mark)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.mark = time.perf_counter()


def model_of(name: str, tuning: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if tuning == "half the layers frozen":
        model.model.layers[: len(model.model.layers) // 2].requires_grad_(False)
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
    trainer.train(resume)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return statistics.median(clock.blocked or [0]), clock.first_step - start, peak


def in_a_new_process(*arguments: Any) -> tuple[float, float, int]:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(train, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", default=Path(__file__).parent / "../../target")
    arguments = parser.parse_args()
    print("| Tuning | Trainer | Blocked, ms | Resume, s | Peak GB | On disk, GB |")
    print("|---|---|--:|--:|--:|--:|")
    for tuning in ("full", "half the layers frozen", "LoRA"):
        for tool in TOOLS:
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                blocked, _, peak = in_a_new_process(arguments.model, tuning, tool, folder, False)
                size = sum(file.stat().st_size for file in Path(folder).rglob("*"))
                _, resume, _ = in_a_new_process(arguments.model, tuning, tool, folder, True)
            figures = f"{blocked * 1e3:.0f} | {resume:.2f} | {peak / 1e9:.1f} | {size / 1e9:.2f}"
            print(f"| {tuning} | {tool} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
