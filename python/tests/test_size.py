import pickle

import pytest
import shardwright

LOAD = {"cluster": "h100", "input_len": 4000, "output_len": 1000}


def test_a_deployment_meets_its_limits_and_opens_as_it_was_saved(tmp_path):
    deployment = shardwright.size("llama-3.1-70b", **LOAD, rate=20, ttft=2, tpot="30ms", disaggregate=False)
    assert deployment.best["requests_per_second"] >= 20
    assert deployment.best["tpot_seconds"] <= 0.03
    assert deployment.best in deployment.frontier
    assert deployment.export().endswith(deployment.report["command"])

    deployment.save(tmp_path / "plan.json")
    assert shardwright.Deployment.load(tmp_path / "plan.json").report == deployment.report
    assert repr(pickle.loads(pickle.dumps(deployment))) == repr(deployment)


def test_a_config_is_sized_and_its_command_asks_for_the_checkpoint():
    import transformers

    deployment = shardwright.size(transformers.Qwen3Config(), **LOAD, target="sglang")
    assert "sglang.launch_server" in deployment.export("sglang")
    assert "${MODEL:?}" in pickle.loads(pickle.dumps(deployment)).export()


def test_errors_have_their_kinds():
    with pytest.raises(shardwright.NoFitError, match="the least time per token"):
        shardwright.size("llama-3.1-70b", **LOAD, tpot=1e-5)
    with pytest.raises(shardwright.BadInputError, match="has no unit"):
        shardwright.size("llama-3.1-70b", **LOAD, tpot="30")
