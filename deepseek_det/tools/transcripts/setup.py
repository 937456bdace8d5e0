"""Digests of what is served.

Their definitions are part of the format, so they must never change.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from ...config.files import model_folder
from ...frontend.client import Client
from .format import Setup, digest

_SAMPLE_TEXT = "Each of 1,234.5 words' ids,\n\tin order:  naïve 确定性 🙂 x+=y;"


def weights_digest(folder: Path) -> str:
    """Of each tensor's name, type, shape and bytes, in order of name:
    how files share them out does not matter.
    """
    import torch

    from ...weights.sources import SafetensorsSource

    files = SafetensorsSource(folder).files

    def describe(name: str) -> list[object]:
        header = files[name].get_slice(name)
        tensor = files[name].get_tensor(name)
        content = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return [name, header.get_dtype(), header.get_shape(), content.hexdigest()]

    with ThreadPoolExecutor() as pool:  # hashing frees the GIL
        return digest(
            tqdm(
                pool.map(describe, sorted(files)),
                "Hashing weights",
                len(files),
                unit="tensor",
                delay=1,
            )
        )


def _tokenizer_digest(client: Client) -> str:
    """Of what it does, not of its files:
    the ids that end an answer, every token's text, and one text's ids.
    """
    tokenizer = client.tokenizer
    ends = sorted(client.ready.eos_token_ids)
    if tokenizer is None:
        return digest([ends])
    every_token = tokenizer.decode(list(range(client.ready.vocab_size)), skip_special_tokens=False)
    return digest([ends, tokenizer.eos_id, every_token, tokenizer.encode(_SAMPLE_TEXT)])


def served_setup(client: Client) -> Setup:
    args = client.args
    weights = "dummy"  # random weights follow from the fingerprint
    if args.load_format != "dummy":
        weights = weights_digest(model_folder(args.model_path, args.revision, weights=True))
    return Setup(
        client.ready.fingerprint, client.ready.fingerprint_parts, weights, _tokenizer_digest(client)
    )
