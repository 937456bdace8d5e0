"""Builds the replies of /model_info and /server_info."""

from typing import Any

from ..version import __version__
from .client import Client


def _identity(client: Client, load: dict[str, Any]) -> dict[str, Any]:
    """Return what both routes say. A weight update changes the path and the version."""
    return {
        "model_path": load["model_path"],
        "load_format": load["load_format"],
        "weight_version": load["weight_version"],
        "served_model_name": client.args.model_name,
        "tokenizer_path": client.args.tokenizer_path or client.args.model_path,
        "fingerprint": client.ready.fingerprint,
        "preferred_sampling_params": client.builder.preferred or None,
    }


def by_dp_rank(load: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the load once for each attention group, with its own counts for the sums."""
    common = {name: value for name, value in load.items() if name != "dp_ranks"}
    return [common | counts for counts in load.get("dp_ranks", [{}])]


async def model_info(client: Client) -> dict[str, Any]:
    weights = client.weights
    digest = await weights.digest_if_quick()
    return {
        **_identity(client, await client.load()),
        "weights_digest": digest if weights is client.weights else None,
        "model_type": client.ready.model_type,
        "architectures": [client.ready.architecture],
        "vocab_size": client.ready.vocab_size,
        "is_generation": True,
        "has_image_understanding": False,
        "has_audio_understanding": False,
    }


async def server_info(client: Client) -> dict[str, Any]:
    load = await client.load()
    return {
        **dict(client.ready.args),
        **_identity(client, load),
        "random_seed": client.builder.random_seed,
        "max_total_num_tokens": client.ready.max_total_tokens,
        "max_req_input_len": client.builder.longest,
        "version": __version__,
        "fingerprint_parts": client.ready.fingerprint_parts,
        "internal_states": by_dp_rank(load),
    }
