"""A real checkpoint that recites scripts, in V4.1's chat format.

Its layer adds nothing, so each token follows from the one before. Each piece of a script is a
token, and the template ends the prompt with a token that names the script and the turn.
"""

import json
import shutil

import tokenizers
import torch
from safetensors.torch import load_file, save_file

from deepseek_det.chat.parsers.call_formats import ParsedCall
from deepseek_det.chat.parsers.elements import V41_FORMAT
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from tests.chat.test_templates import SOURCES

CUT = "§"  # in an answer, where a token ends
TURN = (
    "{%- set task = (messages | tojson).split('Script ')[1:] or ['none.'] -%}"
    "{%- set turn = messages | selectattr('role', 'equalto', 'assistant') | list | length -%}"
    "{{- '[' ~ task[0].split('.')[0] ~ ' ' ~ turn ~ ']' if add_generation_prompt -}}"
)


def calling(thought, name, /, **arguments):
    call = ParsedCall(name, json.dumps(arguments))
    return f"<think>{thought}{CUT}</think>\n\n{V41_FORMAT.write([call])}"


def write_scripted(folder, tokenizer_folder, scripts):
    """`scripts` maps a name to its answers. A chat picks one with the words `Script NAME.`"""
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    settings = json.loads((tokenizer_folder / "tokenizer_config.json").read_text())
    end = settings["eos_token"]
    following = {}
    for name, answers in scripts.items():
        for turn, answer in enumerate(answers):
            pieces = [f"[{name} {turn}]", *answer.split(CUT)]
            for piece, successor in zip(pieces, [*pieces[1:], end], strict=True):
                assert following.setdefault(piece, successor) == successor, piece
    backend.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in following])
    config = CONFIGS["llama"] | {
        "vocab_size": backend.get_vocab_size(),
        "num_hidden_layers": 1,
        "max_position_embeddings": 2**16,
        "tie_word_embeddings": False,
        "eos_token_id": backend.token_to_id(end),
    }
    write_checkpoint(folder, config)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: torch.full_like(old, "norm" in name) for name, old in tensors.items()}
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, 0] = 1  # any other token is followed by the end
    tensors["lm_head.weight"][backend.token_to_id(end), 0] = 10
    for column, (piece, successor) in enumerate(following.items(), 1):
        embedding[backend.token_to_id(piece)] = torch.eye(embedding.shape[1])[column]
        tensors["lm_head.weight"][backend.token_to_id(successor), column] = 10
    save_file(tensors, folder / "model.safetensors")
    backend.save(str(folder / "tokenizer.json"))
    shutil.copy(tokenizer_folder / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(SOURCES["DeepSeek-V4.1-Flash"] + TURN)
    return folder
