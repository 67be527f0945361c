"""What the package makes of its host: GPUs, which are mocked, and the versions of other packages."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import shardwright
import torch
import torch.distributed as dist
from shardwright import _versions

import models


class MeshAskedFor(Exception):
    pass


@pytest.fixture
def host(monkeypatch):
    """Rank 1 of 2 under torchrun, on a host with four GPUs that the script has already touched."""
    calls = []
    gpu = SimpleNamespace(name="NVIDIA A100-SXM4-40GB", total_memory=40 << 30)
    cuda = {"is_available": True, "is_initialized": True, "device_count": 4, "current_device": 0}
    for name, value in {**cuda, "get_device_properties": gpu}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(dist, "init_process_group", calls.append)
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)

    def make_mesh(device_type, *_, **__):
        calls.append(device_type)
        raise MeshAskedFor

    monkeypatch.setattr(dist.device_mesh, "init_device_mesh", make_mesh)

    def join(backends):
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        monkeypatch.setattr(dist, "get_rank", lambda: 1)
        monkeypatch.setattr(dist, "get_backend_config", lambda: backends)

    def run(device_type=None, **options):
        """What was planned for; and the GPU, the back end and the mesh's device that were then asked for."""
        model = models.language()
        plan = shardwright.plan(model, **options)
        calls.clear()
        with pytest.raises(MeshAskedFor):
            shardwright.parallelize(model, plan, device_type)
        return planned_for(plan), *calls

    return SimpleNamespace(join=join, run=run)


def planned_for(plan):
    cluster = re.search(r'PLANNED_FOR = "([^,]*)', plan.export("torch"))[1]
    return "CPU" if "CPU" in cluster else cluster


def test_the_local_gpus_are_planned_for_and_used(host):
    assert host.run() == host.run(mesh="tp=2") == ("2 x A100-SXM4-40GB", 1, "nccl", "cuda")
    assert host.run(cluster="h100:2") == ("2 x H100", 1, "nccl", "cuda")
    assert host.run(ranks=2) == ("CPU", "gloo", "cpu")
    assert host.run("cpu")[1:] == ("gloo", "cpu")


def test_a_group_that_exists_decides(host):
    host.join("cpu:gloo,cuda:gloo")
    assert host.run() == ("CPU", "cpu")
    assert host.run(cluster="h100:2") == ("2 x H100", "cpu")
    host.join("cuda:nccl")
    assert host.run() == ("2 x A100-SXM4-40GB", 1, "cuda")
    assert host.run(ranks=2) == ("CPU", 1, "cuda")
    with pytest.raises(shardwright.BadInputError, match="no back end for the CPU"):
        host.run("cpu")


def test_a_gpu_that_the_script_chose_is_kept(host, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert host.run()[1:] == ("nccl", "cuda")


def test_without_a_local_rank_the_rank_picks_the_gpu(host, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK")
    monkeypatch.setenv("RANK", "6")
    assert host.run()[1] == 2
    host.join("cuda:nccl")
    assert host.run()[1] == 1


def test_too_few_gpus_mean_cpus(host, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(UserWarning, match="2 processes and GPUs for 1"):
        assert host.run() == ("CPU", "gloo", "cpu")


def test_outside_a_job_every_gpu_is_planned_for(host, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    assert planned_for(shardwright.plan("llama-3.1-8b")) == "4 x A100-SXM4-40GB"
    with pytest.raises(shardwright.NoFitError, match="33.5 GiB"):
        shardwright.plan("llama-3.1-70b", mesh="tp=2")


def test_old_versions_are_named(monkeypatch):
    declared = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert all(f'"{name}>={major}.{minor}"' in declared for name, (major, minor) in _versions.OLDEST.items())
    model = models.language()
    plan = shardwright.plan(model, mesh="tp=2", recipe="tp")
    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(shardwright.BadInputError, match="needs torch 2.7 or later, and this is 2.6.0"):
        shardwright.parallelize(model, plan)
    with pytest.warns(UserWarning, match="a tp_plan needs transformers 5.21 or later"):
        plan.export("transformers")
