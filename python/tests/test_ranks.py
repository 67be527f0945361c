"""Plans and exports under torchrun. Starting PyTorch is slow, so one job runs all cases for its number of ranks."""

import functools
import os
import subprocess
import sys

import cases
import pytest
import ranks
import torch


@pytest.fixture(scope="module")
def job(tmp_path_factory, command, request):
    folder = tmp_path_factory.mktemp("ranks")
    torch.manual_seed(0)
    cases.TIED().save_pretrained(model := folder / "model")
    flags = ["plan", model, "--target=torch", "--seq=12", "-o", folder / "plan.json", "--json"]
    command(*flags, "--train", "--batch=4", "--mesh=dp=2,tp=2", "--recipe=fsdp+tp")
    command("export", folder / "plan.json", "--to=torch", "-o", folder / "exported.py")
    # Unlike the model's own tp_plan, this leaves attention whole.
    styles = ["--style=...self_attn=replicate", "--recipe=tp"]
    (folder / "report.json").write_text(command(*flags, "--mesh=tp=2", *styles))
    command("export", folder / "plan.json", "--to=transformers", "-o", folder / "tp_plan.json")
    chosen = [item.callspec.params for item in request.session.items if item.originalname == "test_on_ranks"]

    @functools.cache
    def run(count):
        results = folder / str(count)
        results.mkdir()
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        line = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *local, ranks.__file__]
        line += [params["name"] for params in chosen if params["count"] == count]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "RESULTS": str(results), "OMP_NUM_THREADS": "1"}
        # Otherwise glibc unmaps each large tensor, and much of the time goes to page faults.
        env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
        done = subprocess.run(line, env=env, check=False, capture_output=True, text=True, timeout=900, cwd=folder)
        print(done.stdout)
        return results, done

    return run


@pytest.mark.parametrize(("count", "name"), [(count, name) for count in cases.CASES for name in ranks.work(count)])
def test_on_ranks(job, count, name):
    results, done = job(count)
    for rank in range(count):
        assert (results / f"{name}.{rank}").exists(), done.stderr[-4000:]
        if fault := (results / f"{name}.{rank}").read_text():
            pytest.fail(f"on rank {rank}:\n{fault}", pytrace=False)
