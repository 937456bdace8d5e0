import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deepseek_det.cache.manager import CacheManager


def ints(values):
    return np.array(values, np.int32)


def hold(cache, tokens):
    """Cache `tokens`, as a request would. Returns the held node, and every token's slot."""
    node, slots = cache.acquire(ints(tokens))
    fresh = cache.allocate(len(tokens) - len(slots))
    return cache.share(node, ints(tokens[len(slots) :]), fresh) or node, [*slots, *fresh]


def put(cache, tokens):
    node, slots = hold(cache, tokens)
    cache.release(node)
    return slots


def find(cache, tokens):
    node, slots = cache.acquire(ints(tokens))
    cache.release(node)
    return list(slots)


def test_the_longest_prefix_is_found_at_any_token():
    cache = CacheManager(10)
    first = put(cache, [1, 2, 3, 4])
    second = put(cache, [1, 2, 7])
    assert second[:2] == first[:2] and second[2] not in first
    for tokens, slots in [
        ([], []),
        ([2], []),
        ([1], first[:1]),
        ([1, 2, 3, 9], first[:3]),
        ([1, 2, 7, 7], second),
    ]:
        assert find(cache, tokens) == slots


def test_eviction_takes_the_end_of_the_least_recently_used_and_spares_what_is_held():
    cache = CacheManager(9)
    held = hold(cache, [1, 1, 1])[1]
    used = put(cache, [2, 2, 2])
    unused = put(cache, [3, 3, 3])
    find(cache, [2, 2, 2])
    assert cache.available == 6
    assert sorted(cache.allocate(2)) == sorted(unused[1:])
    assert sorted(cache.allocate(4)) == sorted(unused[:1] + used)
    cache.flush()
    assert (cache.available, find(cache, [1, 1, 1]), find(cache, [2])) == (0, held, [])


def test_slots_stay_the_callers_if_the_cache_is_off_or_has_that_token():
    cache = CacheManager(4)
    put(cache, [1, 2])
    for refusing in (cache, CacheManager(4, shares_prefixes=False)):
        assert refusing.share(refusing.tree.root, ints([1]), refusing.allocate(1)) is None


def test_pages_are_shared_whole_and_only_under_their_own_salt():
    cache = CacheManager(40, page_size=4)
    tokens = ints(range(10))
    slots = cache.allocate(10)
    cache.release(cache.share(cache.tree.root, tokens, slots, "tenant"))
    for salt, asked, length in (("tenant", 10, 8), ("tenant", 7, 4), ("", 10, 0), ("other", 10, 0)):
        node, found = cache.acquire(tokens[:asked], salt)
        cache.release(node)
        assert list(found) == list(slots[:length])
    cache.free(slots[8:])
    assert cache.leaked() == 0


def test_the_audit_sees_slots_that_are_lost_or_owned_twice():
    cache = CacheManager(4)
    slots = cache.allocate(3)
    assert cache.leaked() == 3
    cache.free(slots)
    assert cache.leaked() == 0
    cache.allocate(2)
    cache.free(slots[[0, 0]])
    assert cache.leaked() == 4


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=6), st.integers(0, 2)), max_size=30))
def test_a_slot_is_found_only_under_the_tokens_that_it_was_stored_for(visits):
    cache = CacheManager(18)
    contents = {}
    holders = []
    for tokens, others in visits:
        while len(holders) > others:
            cache.release(holders.pop(0)[0])
        prefixes = [tokens[: index + 1] for index in range(len(tokens))]
        hits = find(cache, tokens)
        assert [contents[slot] for slot in hits] == prefixes[: len(hits)]
        node, slots = hold(cache, tokens)
        contents.update(zip(slots, prefixes, strict=True))
        holders.append((node, tokens, slots))
        assert all(find(cache, tokens) == slots for _, tokens, slots in holders)
        assert cache.available == 18 - len({slot for *_, slots in holders for slot in slots})
    for node, *_ in holders:
        cache.release(node)
    assert cache.leaked() == 0
    cache.flush()
    assert not cache.tree.root.children and sorted(cache.allocate(18)) == list(range(1, 19))
