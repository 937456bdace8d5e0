"""TRL's GRPO on rollouts from the engine, with a sampler-trainer gap of exactly 0.

    pip install '.[trl]'
    python examples/trl_grpo.py [--url http://127.0.0.1:30000]

SmolLM2 learns to answer a sum with a number instead of a sentence: the reward is the share of
digits among an answer's characters. A LoRA adapter is trained.
"""

import argparse
import tempfile
from contextlib import ExitStack
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig

from deepseek_det import Engine
from deepseek_det_patches.trl import GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def digit_share(completions: list[str], **columns: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


class Progress(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        if "reward" in logs:
            reward = logs["reward"]
            gap = logs["sampling/gap"]
            print(f"step {state.global_step}: reward {reward:.3f}, gap {gap:g}", flush=True)


def train(engine: Engine | str, steps: int, device: str, output: str) -> None:
    prompts = [f"Q: What is {a} plus {b}?\nA:" for a in range(2, 10) for b in range(2, 10)]
    config = GRPOConfig(
        output,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=6,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        use_cpu=device == "cpu",
        bf16=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        MODEL,
        digit_share,
        config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Progress()],
        engine=engine,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", help="of a deterministic server; default: an engine in process")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    with ExitStack() as stack:
        engine = args.url or stack.enter_context(
            Engine(
                MODEL,
                enable_deterministic_inference=True,
                device=args.device,
                dtype="float32" if args.device == "cpu" else "bfloat16",
                max_total_tokens=4096,
            )
        )
        train(engine, args.steps, args.device, stack.enter_context(tempfile.TemporaryDirectory()))


if __name__ == "__main__":
    main()
