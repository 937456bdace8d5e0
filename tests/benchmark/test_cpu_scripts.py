import gc

from tests.helpers import child_environment


def test_the_scheduler_benchmark_keeps_its_batch_full(run, monkeypatch):
    for name in ("freeze", "set_threshold"):  # this process is not the script's own
        monkeypatch.setattr(gc, name, lambda *_: None)
    output = run(
        "bench_scheduler.py", "--running", 5, 20, "--waiting", 30, "--steps", 40, "--rounds", 3
    )
    assert "| 5 | 30 | 5 |" in output and "| 20 | 30 | 20 |" in output


def test_the_cpu_benchmark_times_both_sides(run, checkpoint, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    flags = "--dtypes float32 --requests 2 --input-len 3 --output-len 3 --threads 1"
    output = run("bench_cpu.py", "--model-path", checkpoint("llama"), *flags.split())
    assert "| float32 | ours |" in output and output.endswith("| 1.00× | 1.00× |\n")
