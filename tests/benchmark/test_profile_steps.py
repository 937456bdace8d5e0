from benchmark.profile_steps import charges


def test_a_long_kernel_is_not_taken_for_idle_time_when_a_short_one_ends_beside_it():
    spans = [(0, 2, "route"), (1, 700, "up"), (690, 695, "side"), (691, 1000, "down")]
    times, calls = charges([*spans, (1010, 1020, "join")])
    assert +times == {
        "up after route": 698,
        "down after side": 300,
        "idle": 10,
        "join after down": 10,
    }
    assert calls["side after up"] == 1
