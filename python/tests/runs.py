"""Small runs of other people's trainers, each with or without parablob.

    python runs.py KIND FOLDER stock|ours [KILL_AT] [during]

A run resumes if it can, and leaves its last weights in FOLDER/final.pt.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import parablob
import torch

WORDS = 32


def tokenizer():
    import tokenizers
    import transformers

    words = ["<pad>", "<eos>", "<mask>", *(f"w{at}" for at in range(WORDS - 3))]
    model = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>")
    )
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", eos_token="<eos>", mask_token="<mask>"
    )


def language_model(kind="Llama", **settings):
    import transformers

    transformers.set_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, attention_dropout=0.1, tie_word_embeddings=True, eos_token_id=1, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model):
    import peft

    config = peft.LoraConfig(
        r=2, lora_dropout=0.1, task_type="CAUSAL_LM", target_modules=["q_proj"]
    )
    return peft.get_peft_model(model, config)


def sentences(count=20):
    words = torch.randint(3, WORDS, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in words.tolist()]


def trainer(cls, folder, model=None, arguments=None, callbacks=(), collator=None, **settings):
    import transformers

    defaults = {"max_steps": 12, "save_steps": 2, "per_device_train_batch_size": 4}
    defaults |= {"learning_rate": 0.01, "report_to": [], "disable_tqdm": True, "use_cpu": True}
    args = (arguments or transformers.TrainingArguments)(str(folder), **defaults | settings)
    data = [sentences(), sentences(4)]
    if arguments:
        import datasets

        data = [datasets.Dataset.from_list(each).remove_columns("labels") for each in data]
    return cls(
        model=model or language_model(),
        args=args,
        train_dataset=data[0],
        eval_dataset=data[1],
        processing_class=tokenizer(),
        data_collator=collator,
        callbacks=list(callbacks),
    )


def __getattr__(name):
    """The class is made on demand, since most of these runs do not import transformers."""
    if name != "StoreTrainer":
        raise AttributeError(name)
    cls = globals()[name] = type(name, (parablob.transformers.Trainer,), {"store_options": {}})
    return cls


class Stop(Exception):
    pass


def hook(**methods):
    import transformers

    return type(
        "Hook",
        (transformers.TrainerCallback,),
        {name: staticmethod(each) for name, each in methods.items()},
    )()


def weights(trainer):
    return dict(trainer.model.state_dict())


def stopped(make, cls, folder, step, resume=True):
    def stop(args, state, control, **_):
        if state.global_step == step:
            raise Stop

    made = make(cls, folder)
    made.add_callback(hook(on_step_begin=stop))
    try:
        made.train(resume)
    except Stop:
        return
    raise AssertionError(f"the run never reached step {step}")


def trained(make, cls, folder, resume=None):
    made = make(cls, folder)
    made.train(resume)
    return made


def steps(folder):
    """Of a run of either kind."""
    if os.path.isdir(store := f"{folder}/checkpoints"):
        return parablob.Store(store).steps()
    return sorted(int(each.name[11:]) for each in Path(folder).glob("checkpoint-*"))


def shard(model):
    """accelerate applies FSDP only on accelerators, so we do, and keep it from adding DDP."""
    import accelerate
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    accelerate.PartialState(cpu=True)
    accelerate.Accelerator.prepare_model = lambda self, model, *_, **__: model
    return fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


def hugging_face(kind, folder, ours, after_step):
    import transformers

    class Killer(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            after_step(state.global_step)

    cls, model, settings = transformers.Trainer, language_model(), {}
    if kind == "sft":
        import trl

        cls, settings = trl.SFTTrainer, {"arguments": trl.SFTConfig, "bf16": False}
    if kind == "fsdp":
        model, settings = shard(model), {"save_strategy": "steps" if ours else "no"}
    if ours:
        cls = type("Ours", (parablob.transformers.TrainerMixin, cls), {})
    model = with_lora(model) if kind == "lora" else model
    trainer(cls, folder, model, callbacks=[Killer()], **settings).train(ours)
    return model


def regression():
    random.seed(0)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()]
    data = torch.utils.data.DataLoader(torch.randn(40, 4), 4, shuffle=True)
    return torch.nn.Sequential(*layers), data


def accelerated(kind, folder, ours, after_step):
    import accelerate

    settings = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    model, loader = regression()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    average = torch.optim.swa_utils.AveragedModel(model)
    wrapped, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    loader = parablob.Resumable(loader)
    accelerator.register_for_checkpointing(average, loader)
    with parablob.Store(folder + "/checkpoints") as store:
        step = (ours and parablob.accelerate.load_state(accelerator, store)) or 0
        while step < 12:
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(wrapped(batch).square().mean())
                optimizer.step()
                scheduler.step()
                average.update_parameters(model)
                step += 1
                if ours and step % 2 == 0:
                    parablob.accelerate.save_state(accelerator, store, step)
                after_step(step)
    return torch.nn.ModuleList([model, average])


def lit(kind, folder, ours, after_step):
    package = __import__(kind.removesuffix("-epochs"))
    every = None if kind.endswith("-epochs") else 2
    model, loader = regression()

    class Module(package.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.model = model

        def on_train_batch_start(self, *_):
            after_step(self.global_step)

        def training_step(self, batch):
            self.log("loss", loss := self.model(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    saver = parablob.lightning.StoreCheckpoint(
        folder + "/checkpoints", every_n_train_steps=every, monitor="loss", keep_last=2
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    loader = torch.utils.data.DataLoader(loader.dataset, 10, shuffle=True)
    package.Trainer(
        max_epochs=3,
        accelerator="cpu",
        callbacks=[saver] * ours,
        enable_checkpointing=ours,
        **quiet,
    ).fit(
        Module(),
        parablob.Resumable(loader) if ours and every else loader,
        ckpt_path=saver.resume_path(),
    )
    return model


def main(kind, folder, tool, kill_at=-1, when="after"):
    def after_step(step):
        if step == int(kill_at):
            while when == "after" and not steps(folder):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    run = lit if "lightning" in kind else accelerated if kind == "accelerate" else hugging_face
    weights = run(kind, folder, tool == "ours", after_step).state_dict()
    whole = {name: getattr(each, "full_tensor", each.clone)() for name, each in weights.items()}
    if os.environ.get("RANK", "0") == "0":
        os.makedirs(folder, exist_ok=True)
        torch.save(whole, folder + "/final.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
