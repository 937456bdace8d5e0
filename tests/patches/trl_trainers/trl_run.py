"""Short TRL runs."""

import trl
from datasets import Dataset
from transformers import PreTrainedTokenizerFast

from deepseek_det_patches import trl as ours
from tests.patches.trainers import load


def even_share(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def make_trainer(folder, engine, output, kind="GRPO", device="cpu", options=None, **settings):
    defaults = {
        "max_steps": 3,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 5,
        "temperature": 0.8,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
    }
    prompts = Dataset.from_dict({"prompt": ["a", "one two", "three four five", "six"] * 4})
    return getattr(ours, f"{kind}Trainer")(
        load(folder),
        even_share,
        getattr(trl, f"{kind}Config")(str(output), **defaults | settings),
        train_dataset=prompts,
        eval_dataset=prompts.select(range(2)),
        processing_class=PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left"),
        engine=engine,
        **options or {},
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
