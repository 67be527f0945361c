"""The JAX export, on four host devices."""

import ast

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shardwright
import torch

import models


def load(plan):
    exec(plan.export("jax"), names := {})
    return names


def llama(params, ids, read):
    """The tiny Llama of `models.language`. `read` constrains what a module reads."""

    def linear(name, x):
        return read(name, x) @ params[f"{name}.weight"].T

    def norm(name, x):
        return read(name, x) * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * params[f"{name}.weight"]

    angles = jnp.arange(ids.shape[1])[:, None, None] * jnp.tile(10000.0 ** (-jnp.arange(8) / 8), 2)

    def rotated(x):
        return x * jnp.cos(angles) + jnp.concatenate([-x[..., 8:], x[..., :8]], -1) * jnp.sin(angles)

    x = params["model.embed_tokens.weight"][read("model.embed_tokens", ids)]
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (linear(f"{layer}.self_attn.{name}_proj", h).reshape(*ids.shape, -1, 16) for name in "qkv")
        h = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear(f"{layer}.self_attn.o_proj", h.reshape(*ids.shape, -1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        h = jax.nn.silu(linear(f"{layer}.mlp.gate_proj", h)) * linear(f"{layer}.mlp.up_proj", h)
        x += linear(f"{layer}.mlp.down_proj", h)
    return linear("lm_head", norm("model.norm", x))


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "dp=2,tp=2", "recipe": "fsdp+tp"},
        {"mesh": "dp=2,tp=2@0,2,1,3", "recipe": "tp", "zero": 1, "target": "native"},
    ],
)
def test_jax_runs_a_llama_under_the_rules(options):
    torch.manual_seed(0)
    model, ids = models.language(), models.tokens()
    plan = shardwright.plan(model, train=True, batch=4, seq=12, accumulate=1, **options)
    rules = load(plan)
    mesh, sharding = rules["make_mesh"](), rules["sharding"]
    assert [device.id for device in mesh.devices.flat] == ([0, 2, 1, 3] if "@" in options["mesh"] else [0, 1, 2, 3])

    params = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    params = jax.device_put(params, rules["shardings"](mesh, params))
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in params.values()) == plan.report["parameter_bytes"]

    def loss(params, ids):
        logits = llama(
            params,
            ids,
            lambda name, x: jax.lax.with_sharding_constraint(x, sharding(mesh, name, rules["MODULE_INPUTS"])),
        )
        return jnp.square(logits).mean(), logits

    states = rules["shardings"](mesh, params, rules["OPTIMIZER_STATE"])
    step = jax.jit(jax.grad(loss, has_aux=True), out_shardings=(states, None))
    gradients, logits = step(params, jax.device_put(ids.numpy(), sharding(mesh, "input_ids", rules["INPUTS"])))
    moments = 2 * sum(leaf.addressable_shards[0].data.nbytes for leaf in gradients.values())
    assert moments == pytest.approx(plan.report["training"]["optimizer_bytes"], rel=0.01)

    (expected := model(ids).logits).square().mean().backward()
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-4, err_msg=name)


def test_a_tree_is_named_by_its_keys_and_an_unknown_leaf_is_an_error():
    rules = load(shardwright.plan(models.language(), mesh="dp=2,tp=2", recipe="tp", batch=2))
    mesh = rules["make_mesh"]()
    found = rules["shardings"](mesh, {"model": {"layers": [{"mlp": {"down_proj": {"weight": 0}}}]}})
    assert jax.tree.leaves(found)[0].spec == jax.P(None, "tp")
    with pytest.raises(KeyError, match="no rule for 'kernel'"):
        rules["shardings"](mesh, {"kernel": 0})
    with pytest.raises(ValueError, match="for 4 devices, and there are 2"):
        rules["make_mesh"](jax.devices()[:2])


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_names_stay_text(to):
    model = type(models.HOSTILE, (models.Hostile,), {})()
    styles = {"parts.x*": "colwise", "parts.[*]": "rowwise", "parts.other": "replicate@tp"}
    plan = shardwright.plan(model, models.rows(), mesh="dp=2,tp=2", styles=styles, train=True, zero=1)
    tree = ast.parse(plan.export(to))
    assert not any(isinstance(node, ast.Name) and node.id == "SystemExit" for node in ast.walk(tree))
    exec(compile(tree, to, "exec"), names := {})
    assert names["MODEL"] == models.HOSTILE
    if to == "jax":
        specs = [names["sharding"](names["make_mesh"](), name).spec for name, _ in model.named_parameters()]
        assert specs[::2] == [jax.P("tp", None), jax.P(None, "tp"), jax.P(None, None)]
