"""A real drafter on real text, one request at a time: its acceptance, and the speed that it gives.

    python benchmark/bench_drafters.py --model-path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --enable-deterministic-inference --speculative-algorithm NGRAM --only edit

The model must have a ChatML template, as SmolLM2 and Qwen do. With --always-draft the draft length
stays at its most, even where that does not pay.
"""

import argparse
from types import SimpleNamespace

from bench_speculation import serve
from workloads import EVEN

from deepseek_det.config.files import model_folder
from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.engine.core import Core
from deepseek_det.engine.startup import start_core
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import Request
from deepseek_det.tokenizer.tokenizer import Tokenizer

LETTER = """Dear Ms. Okafor, thank you for you letter of the third of March. We has looked into the
delay of your order, and found that the parcel was held at the border for two weeks because a form
were missing. The form has now been sent, and the parcel should reach you by the end of next week.
We are sorry for the trouble that this has cause, and we have returned the cost of the postage to
your account. Please write to us again if the parcel have not arrived by then.""".replace("\n", " ")
PROMPTS = {
    "edit": f"Copy this letter word for word, and correct only its grammar.\n\n{LETTER}",
    "explain": "Explain why the sky is blue, and why sunsets are red.",
    "code": "Write a Python function that merges two sorted lists, and explain it.",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--temperature", type=float, nargs="+", default=[0.0])
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--always-draft", action="store_true")
    options = parser.parse_args()
    if not options.speculative_algorithm:
        parser.error("give --speculative-algorithm")
    core, ready = start_core(from_namespace(options))
    args = ready.args
    plain_core = Core(
        args.replace(speculative_algorithm=None), core.pipeline.runner, ready.max_total_tokens
    )
    if options.always_draft:
        core.pipeline.speculator.budget = SimpleNamespace(
            choose=lambda requests: args.most_drafts, observe=lambda *seen: None
        )
    tokenizer = Tokenizer(model_folder(args.model_path))
    print("| prompt | temperature | tokens | accepted drafts | plain, tokens/s | speed-up |")
    print("|---" + "|--:" * 5 + "|")
    for name in options.only:
        chat = f"<|im_start|>user\n{PROMPTS[name]}<|im_end|>\n<|im_start|>assistant\n"
        for temperature in options.temperature:
            params = SamplingParams(
                max_new_tokens=options.output_len,
                temperature=temperature,
                stop_token_ids=ready.eos_token_ids,
            )
            requests = [Request(1, tokenizer.encode(chat), params)]
            run, plain = (serve(own, requests, EVEN["single"]) for own in (core, plain_core))
            if args.enable_deterministic_inference and run.answers != plain.answers:
                raise SystemExit("speculation changed an answer")
            print(
                f"| {name} | {temperature} | {len(run.answers[1])} | {run.accepted} of "
                f"{run.proposed} | {plain.speed:.1f} | {run.speed / plain.speed:.2f}× |",
                flush=True,
            )


if __name__ == "__main__":
    main()
