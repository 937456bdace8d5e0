"""--config gives the flags of a YAML file, however it was saved."""

import pytest

from deepseek_det import StartupError
from deepseek_det.config.config_file import with_config
from deepseek_det.config.launch_flags import sort_flags
from deepseek_det.config.server_args import ServerArgs, parse_args

TEXT = """\
# As SGLang's docs write it, and as people do.
model-path: m
tensor_parallel_size: 4
port: 8000
weight-version: 1.10
chunked-prefill-size: -1
enable-deterministic-inference: true
enable-metrics: false
revision:
cuda-graph-bs: [1, 2]
preferred-sampling-params: {sampling_seed: 7}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    path = tmp_path / "flags.yaml"
    path.write_text(TEXT, encoding, newline="\r\n")
    flags = sort_flags(with_config(["--port", "9000", "--config", str(path)]))
    assert not flags.refused and len(flags.ignored) == 1
    assert parse_args(flags.argv) == ServerArgs(
        "m",
        tp_size=4,
        port=9000,
        weight_version="1.10",
        chunked_prefill_size=-1,
        enable_deterministic_inference=True,
        preferred_sampling_params={"sampling_seed": 7},
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp-size: 2\ntp_size: 4", "line 2 repeats 'tp_size'"),
        ("--tp-size 8", "a line such as"),
        ("port: 1\napi-key: secret: a", "line 2: mapping values"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_keys(tmp_path, text, cause):
    path = tmp_path / "flags.yaml"
    if text:
        path.write_text(text)
    with pytest.raises(StartupError, match=cause) as raised:
        with_config([f"--config={path}"])
    assert "secret" not in str(raised.value)


def test_a_key_that_was_left_empty_is_refused(tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text("model: m\napi-key:\n")
    with pytest.raises(StartupError, match="--api-key: .* not empty"):
        parse_args(with_config(["--config", str(path)]))
