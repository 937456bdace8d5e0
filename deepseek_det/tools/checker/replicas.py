"""Compares servers that were asked the same things."""

from collections.abc import Iterator

from ...client.weights_digest import are_comparable
from .probe import ServerProbe


def _fingerprint_difference(first: ServerProbe, other: ServerProbe) -> str | None:
    if first.info.get("fingerprint") == other.info.get("fingerprint"):
        return None
    ours, theirs = (probe.info.get("fingerprint_parts", {}) for probe in (first, other))
    found = (
        f"the fingerprint is {first.info.get('fingerprint')}, then {other.info.get('fingerprint')}"
    )
    parts = [
        f"{key}: {ours[key]}, then {theirs[key]}"
        for key in ours
        if key in theirs and ours[key] != theirs[key]
    ]
    return f"{found} ({'; '.join(parts)})" if parts else found


def _weight_differences(first: ServerProbe, other: ServerProbe) -> Iterator[str]:
    ours, theirs = (probe.info.get("weight_version") for probe in (first, other))
    if ours != theirs:
        yield f"the weight version is {ours!r}, then {theirs!r}"
    ours, theirs = (probe.info.get("weights_digest") for probe in (first, other))
    if ours and theirs and ours != theirs and are_comparable(str(ours), str(theirs)):
        yield f"the weights' digest is {ours}, then {theirs}"


def replica_differences(first: ServerProbe, other: ServerProbe) -> list[str]:
    """List how `other` differs: in its fingerprint, its weights, and the first such answer."""
    found = [_fingerprint_difference(first, other), *_weight_differences(first, other)]
    for request, ((_, ours), *_) in first.samples.items():
        if request in other.samples and (change := ours.difference(other.samples[request][0][1])):
            found.append(f"{request}: {change}")
            break
    return [line for line in found if line]


def _sample_seed(probe: ServerProbe) -> int | None:
    """Return the seed from which a server makes new samples, or None if it makes none."""
    preferred = probe.info.get("preferred_sampling_params")
    has_default_seed = isinstance(preferred, dict) and preferred.get("sampling_seed") is not None
    if not probe.is_ours or (has_default_seed and not probe.info.get("independent_samples")):
        return None
    return probe.info.get("random_seed")


def shared_samples(probes: list[ServerProbe]) -> Iterator[str]:
    """Name the replicas that would hand out the same samples, since each counts for itself."""
    owners: dict[int, str] = {}
    for probe in probes:
        seed = _sample_seed(probe)
        url = probe.remote.url
        if seed is not None and owners.setdefault(seed, url) != url:
            yield (
                f"{owners[seed]} and {url} both have --random-seed {seed}, so they would hand out "
                "the same samples to requests without a seed; give each its own"
            )
