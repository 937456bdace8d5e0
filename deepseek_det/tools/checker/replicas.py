"""Compares servers that were asked the same things."""

from .probe import Probe


def _fingerprint_difference(first: Probe, other: Probe) -> str | None:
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


def replica_differences(first: Probe, other: Probe) -> list[str]:
    """What sets `other` apart: its fingerprint, its weight version,
    and the first answer that differs.
    """
    found = [_fingerprint_difference(first, other)]
    versions = [probe.info.get("weight_version") for probe in (first, other)]
    if versions[0] != versions[1]:
        found.append(f"the weight version is {versions[0]!r}, then {versions[1]!r}")
    shared = [request for request in first.samples if request in other.samples]
    pairs = (
        (request, first.samples[request][0][1], other.samples[request][0][1]) for request in shared
    )
    found.append(
        next(
            (
                f"{name}: {ours.difference(theirs)}"
                for name, ours, theirs in pairs
                if ours != theirs
            ),
            None,
        )
    )
    return [line for line in found if line]
