"""On-policy REINFORCE in which the sampler and the trainer agree on every log-prob, bit for bit.

    python examples/on_policy_rl.py [--model FOLDER_OR_REPOSITORY] [--steps 8]

The reward is the share of an answer's tokens whose id is even.
Without --model, a small random DeepSeek V3 learns it.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from deepseek_det import Engine
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from deepseek_det_patches import patch_model, token_logprobs

PROMPT = [11, 22, 33, 44]
ANSWERS = 64
LENGTH = 8
TEMPERATURE = 0.7


def train(model_path: str | Path, steps: int, learning_rate: float, device: str) -> None:
    # The optimizer keeps float32 weights, and both sides compute with them rounded to bfloat16.
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32).to(device).train()
    patch = patch_model(model, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    flags = {
        "enable_deterministic_inference": True,
        "dtype": "bfloat16",
        "device": device,
        "max_total_tokens": 4096,
    }
    with Engine(model_path, **flags) as engine:
        if engine.fingerprint != patch.fingerprint:
            raise SystemExit(
                f"the engine's numerics differ from the trainer's: {patch.fingerprint_parts}"
            )
        for step in range(steps):
            settings = {"temperature": TEMPERATURE, "max_new_tokens": LENGTH, "ignore_eos": True}
            seeded = [
                settings | {"sampling_seed": step * ANSWERS + index} for index in range(ANSWERS)
            ]
            results = engine.generate(
                input_ids=[PROMPT] * ANSWERS, sampling_params=seeded, return_logprob=True
            )
            ids = torch.tensor([PROMPT + result["output_ids"] for result in results], device=device)
            scored = [result["meta_info"]["output_token_logprobs"] for result in results]
            sampled = torch.tensor(
                [[entry[0] for entry in entries] for entries in scored], device=device
            )

            engine.release_memory_occupation()  # the trainer may use the KV pool's memory
            answers = ids[:, -LENGTH:]
            logits = model(ids[:, :-1], logits_to_keep=LENGTH, use_cache=False).logits
            logprobs = token_logprobs(logits, answers, TEMPERATURE)
            rewards = (answers % 2 == 0).float().mean(1)
            (-(rewards - rewards.mean()) * logprobs.sum(1)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.empty_cache()

            engine.update_weights_from_tensor(model.state_dict(), weight_version=str(step + 1))
            engine.resume_memory_occupation()
            gap = (logprobs.detach() - sampled).abs().max()
            print(
                f"step {step}: reward {rewards.mean():.3f}, largest sampler-trainer gap {gap:g}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--learning-rate", type=float, help="default: 1e-5, or 3e-3 for the random model"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model_path = args.model or write_checkpoint(Path(folder), CONFIGS["v3"])
        train(
            model_path,
            args.steps,
            args.learning_rate or (1e-5 if args.model else 3e-3),
            args.device,
        )


if __name__ == "__main__":
    main()
