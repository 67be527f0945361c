"""Training loops as users write them, beside one device. `ranks.py` runs these on every rank."""

import copy
import random
from functools import partial

import architectures
import pytest
import shardwright
import torch
import torch.distributed as dist
import transformers
from cases import SEQUENCE, TIED
from compare import SLOW_DEVICES, Refused, assert_same_gradients, assert_same_step, assert_same_weights, pair, whole
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import models

UNTIED = partial(models.language, pad_token_id=2)
BY_ROWS = {"model.embed_tokens": "rowwise"}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def train_alike(model, reference, seed):
    dice = random.Random(seed)
    updates = [sgd(model), sgd(reference)]
    for _ in range(3):
        # The last batch of an epoch may have fewer samples than the plan has shares.
        batch = models.padded(dice.choice([1, 3, 8, 9]), dice.randint(5, 14), dice.randrange(1000))
        assert_same_step(model, reference, batch)
        for update in updates:
            update.step()
    assert_same_weights(model, reference, 1e-5)


def padded_batches_train_as_on_one_device():
    plans = [{"mesh": "dp=2", "zero": zero, "accumulate": 1 + zero % 2} for zero in range(4)]
    plans += [{"recipe": "tp", "styles": BY_ROWS, "accumulate": 2}, {"recipe": "tp", "styles": SEQUENCE}]
    for seed, options in enumerate(plans):
        family = partial(models.language, ["Llama", "Qwen2", "Mistral"][seed % 3], pad_token_id=2)
        train_alike(*pair(partial(family, tie_word_embeddings=seed % 2 == 1), **options), seed)


def padded_batches_train_as_on_one_device_on_two_axes():
    train_alike(*pair(UNTIED, mesh="dp=2,tp=2", recipe="fsdp+tp", styles=BY_ROWS, accumulate=2), seed=7)
    train_alike(*pair(TIED, mesh="rep=2,dp=2", zero=1, batch=8, accumulate=2), seed=8)


def the_pad_row_of_a_split_embedding_gets_no_gradient():
    # The second rank holds this row.
    for style in ("rowwise", "colwise(output=R)"):
        build = partial(models.language, pad_token_id=100)
        model, reference = pair(build, mesh="tp=2", styles={"model.embed_tokens": style})
        assert_same_step(model, reference, models.padded(4, 9, seed=0, pad=100))
        assert not whole(model.model.embed_tokens.weight.grad)[100].any()


def gradients_add_up_over_calls():
    model, reference = pair(TIED, mesh="dp=2", zero=1, accumulate=2)
    for seed in range(2):
        assert_same_step(model, reference, models.padded(5, 9, seed), accumulates=True)
    ids = models.padded(4, 9, seed=2)["input_ids"]
    with Refused(match="returned no loss"):
        shardwright.forward_backward(model, {"input_ids": ids})
    with Refused(match="rank 1 has another batch"):
        shardwright.forward_backward(model, models.padded(4, 9, seed=dist.get_rank()))
    with Refused(match=r"batch\['labels'\] has 3 rows, in a batch of 4"):
        shardwright.forward_backward(model, {"input_ids": ids, "labels": ids[:3]})
    assert_same_gradients(model, reference)


def a_loss_counts_by_what_it_was_divided_by():
    torch.manual_seed(0)
    x, targets = models.rows(6), torch.tensor([0, -100, -100, 1, 2, 5])
    for options in ({}, {"weight": torch.arange(1.0, 7)}, {"label_smoothing": 0.2}):
        score = partial(F.cross_entropy, **options)
        assert_same_step(*pair(partial(models.Scored, models.mlp(), score), (x, targets), mesh="dp=2"), (x, targets))

    def mixed(y, targets):
        return F.cross_entropy(y, targets) + y.square().mean()

    build = partial(models.Scored, models.mlp(), mixed)
    with Refused(match="means over different targets"):
        shardwright.forward_backward(pair(build, (x, targets), mesh="dp=2")[0], (x, targets))
    assert_same_step(*pair(build, (x, targets), mesh="tp=2"), (x, targets))


def a_summed_loss_is_right():
    torch.manual_seed(0)
    x = models.rows(6)
    with pytest.warns(UserWarning, match="is a sum over the batch"):
        model, reference = pair(partial(models.Scored, models.mlp(), torch.sum), x, accumulate=None)
    assert_same_step(model, reference, (x,))
    mean = partial(models.Scored, models.mlp(), lambda y: y.sum() / len(y))
    assert_same_step(*pair(mean, x, mesh="dp=2"), (x[:5],))


def a_compiled_loss_is_weighed_by_its_labels():
    model, reference = pair(partial(TIED, num_hidden_layers=1), mesh="dp=2", zero=2)
    model.loss_function = torch.compile(model.loss_function, backend="aot_eager")
    assert_same_step(model, reference, models.padded(4, 9, seed=1))


def masked_mean(model, batch, least=0):
    labels = batch["labels"][:, 1:]
    scores = model(batch["input_ids"]).logits[:, :-1].log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return -(scores[..., 0] * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=least)


def a_loss_of_ones_own_is_right_or_refused():
    from shardwright._step import step

    model, reference = pair(TIED, mesh="dp=2", zero=1)
    batch = models.padded(4, 9, seed=1)
    batch["labels"][2:] = -100

    def builtin(finish):
        return lambda model, batch: finish(model(**batch).loss)

    for loss_of in (builtin(torch.mean), builtin(torch.sum), masked_mean, partial(masked_mean, least=1)):
        model.zero_grad()
        reference.zero_grad()
        (expected := loss_of(reference, batch)).backward()
        assert_close(step(model, batch, partial(loss_of, model)), expected.detach())
        assert_same_gradients(model, reference)
    for finish, says in [(torch.sqrt, "ends in `Sqrt`"), (lambda loss: torch.stack([loss]).mean(), "of other losses")]:
        with Refused(match=says):
            step(model, batch, partial(builtin(finish), model))

    x, targets = models.rows(4), torch.tensor([0, 0, 1, 2])
    score = partial(F.cross_entropy, ignore_index=0)
    model, _ = pair(partial(models.Scored, models.mlp(), score), (x, targets), mesh="dp=2")
    model.score = torch.compile(score, backend="aot_eager")
    with Refused(match="cannot count the loss's targets"):
        shardwright.forward_backward(model, (x, targets))


def a_failed_step_leaves_no_gradients_behind():
    model, reference = pair(TIED, mesh="dp=2", zero=1, accumulate=2)
    calls = []

    def fail_in_the_second_micro_batch(*_):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_pre_hook(fail_in_the_second_micro_batch)
    with pytest.raises(torch.OutOfMemoryError):
        shardwright.forward_backward(model, models.padded(4, 9, seed=0))
    assert_same_step(model, reference, models.padded(4, 9, seed=1))


def a_packed_row_is_not_cut():
    from shardwright._batches import part_of, size_of

    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": [5] * length} for length in (4, 3, 5)])
    assert part_of(batch, slice(0, 1), size_of(batch), "cpu")["cu_seq_lens_q"].tolist() == [0, 4, 7, 12]
    (part,) = part_of({"labels": [{"boxes": torch.ones(2, 4)}] * 2}, slice(1, 2), 2, "meta")["labels"]
    assert part["boxes"].is_meta and part["boxes"].shape == (2, 4)


def an_optimizer_that_came_too_early_is_refused():
    for recipe in ("ddp", "tp"):
        model = TIED()
        early = sgd(model)
        shardwright.parallelize(model, shardwright.plan(model, train=True, batch=4, seq=12, recipe=recipe))
        with Refused(match="make it after shardwright.parallelize"):
            early.step()
        sgd(model).step()


def micro_batches_deals_out_a_dict():
    model, _ = pair(TIED, mesh="dp=2", accumulate=2)
    batch = transformers.BatchEncoding({**models.padded(4, 9, seed=0), "use_cache": False})
    for index, part in enumerate(shardwright.micro_batches(model, batch)):
        row = 2 * index + dist.get_rank()
        assert torch.equal(part["labels"], batch["labels"][row : row + 1]) and part["use_cache"] is False
    assert index == 1


def a_forward_pass_with_no_backward_changes_nothing():
    batch = models.padded(4, 9, seed=0)
    for options in ({"mesh": "dp=2", "zero": 1, "accumulate": 2}, {"recipe": "tp"}, {"recipe": "fsdp"}):
        model, reference = pair(TIED, **options)
        model(**batch)
        for part in shardwright.micro_batches(model, batch):
            model(**part)
            break
        updates = [sgd(model), sgd(reference)]
        for _ in range(2):
            assert_same_step(model, reference, batch)
            # Weights that stayed gathered from here would miss the update.
            model(**batch)
            for update in updates:
                update.step()
        assert_same_weights(model, reference, 1e-5)
        # Nor does a backward pass need `micro_batches`.
        for one in (model, reference):
            one.zero_grad()
            one(**batch).loss.backward()
        assert_same_gradients(model, reference)


def compiled_layers_pass_gradients_on():
    for styles in (BY_ROWS, {**SEQUENCE, "model.embed_tokens": "rowwise(output=S1)"}):
        model, reference = pair(UNTIED, recipe="tp", styles=styles)
        model.model.layers[0].compile(backend="aot_eager")
        assert_same_step(model, reference, models.padded(4, 12, seed=0))
        torch.compiler.reset()


def a_decoder_with_its_own_config_is_recomputed():
    (t5,) = (one for one in architectures.ALL if one.name.startswith("T5"))
    assert_same_step(*pair(t5.build, t5.batch(16), mesh="tp=2", recompute="full"), t5.batch(7))


def weights_that_come_later_are_refused():
    model, reference = pair(TIED, recipe="tp")
    attention = model.model.layers[0].self_attn
    with Refused(match="`model.layers.0.self_attn.q_proj` adds weights"):
        attention.q_proj = nn.Sequential(attention.q_proj, nn.Linear(64, 64))
    with Refused(match="`model.layers.0.self_attn.gain` adds weights"):
        attention.gain = nn.Parameter(torch.ones(1))
    with Refused(match="`model.norm.weight` adds weights"):
        model.model.norm.weight = nn.Parameter(torch.ones(64))
    model.tie_weights()
    attention.o_proj = nn.Sequential(attention.o_proj)
    assert_same_step(model, reference, batch := models.padded(4, 9, seed=0))

    def adapted():
        model = TIED().requires_grad_(False)
        mlp = model.model.layers[0].mlp
        mlp.up_proj = nn.Sequential(mlp.up_proj, nn.Linear(96, 96))
        return model

    assert_same_step(*pair(adapted, batch, mesh="dp=2", zero=3), batch)


def a_part_of_the_heads_is_never_returned():
    eager = partial(TIED, attn_implementation="eager")
    ids = models.padded(4, 12, seed=0)["input_ids"]
    model, reference = pair(eager, recipe="tp")
    with pytest.raises(ValueError, match="output_attentions would give only this rank's part"):
        model(ids, output_attentions=True)
    assert_close(*(one(ids, output_hidden_states=True).hidden_states for one in (model, reference)))
    example = {"input_ids": ids, "output_attentions": True}
    model, reference = pair(
        partial(eager, num_key_value_heads=4), example, mesh="tp=2", cluster=SLOW_DEVICES, dtype="f32"
    )
    assert_close(model(**example).attentions, reference(**example).attentions)


def a_traced_model_generates_at_any_length():
    torch.manual_seed(0)
    reference = models.language("Phi3", num_key_value_heads=4, pad_token_id=2, eos_token_id=1).eval()
    prompt = models.tokens(2, 7)
    expected = reference.generate(prompt, max_new_tokens=4, do_sample=False)
    for cluster in (None, SLOW_DEVICES):
        plan = shardwright.plan(reference, models.tokens(2, 16), mesh="tp=2", cluster=cluster)
        model = shardwright.parallelize(copy.deepcopy(reference), plan)
        assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), expected)


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Linear(8, 6)
        self.register_buffer("shift", torch.rand(8))

    def forward(self, x):
        return self.last(self.norm(self.first(x)) + self.shift)


def buffers_keep_their_precision_under_bf16():
    torch.manual_seed(0)
    x = models.rows(16)
    with pytest.warns(UserWarning, match="mixes the samples"):
        model, reference = pair(lambda: models.Scored(Buffered()), x, dtype="bf16")
    assert_same_step(model, reference, (x,), tolerance=0.02)
    assert_close(model.model.norm.running_var, reference.model.norm.running_var, atol=1e-3, rtol=0)
    served = shardwright.parallelize(
        copy.deepcopy(reference).eval(), shardwright.plan(reference, x, dtype="bf16", mesh="tp=2")
    )
    assert_close(served(x), reference.eval()(x), atol=0.05, rtol=0)


def each_layer_is_sharded_before_the_next_is_cast():
    model = TIED().to(torch.bfloat16)
    first, second = model.model.layers
    seen = []

    def look(module, _name, _weight):
        if module is second.self_attn.q_proj and not seen:
            seen.append((first.mlp.up_proj.weight.to_local().shape, second.mlp.up_proj.weight.dtype))

    plan = shardwright.plan(model, train=True, batch=4, seq=12, mesh="dp=2,tp=2", recipe="fsdp+tp")
    with nn.modules.module.register_module_parameter_registration_hook(look):
        shardwright.parallelize(model, plan)
    assert seen == [((24, 64), torch.bfloat16)]


ON_TWO = [
    padded_batches_train_as_on_one_device,
    the_pad_row_of_a_split_embedding_gets_no_gradient,
    gradients_add_up_over_calls,
    a_loss_counts_by_what_it_was_divided_by,
    a_summed_loss_is_right,
    a_compiled_loss_is_weighed_by_its_labels,
    a_loss_of_ones_own_is_right_or_refused,
    a_failed_step_leaves_no_gradients_behind,
    a_packed_row_is_not_cut,
    an_optimizer_that_came_too_early_is_refused,
    micro_batches_deals_out_a_dict,
    a_forward_pass_with_no_backward_changes_nothing,
    compiled_layers_pass_gradients_on,
    a_decoder_with_its_own_config_is_recomputed,
    weights_that_come_later_are_refused,
    a_part_of_the_heads_is_never_returned,
    a_traced_model_generates_at_any_length,
    buffers_keep_their_precision_under_bf16,
]
ON_FOUR = [padded_batches_train_as_on_one_device_on_two_axes, each_layer_is_sharded_before_the_next_is_cast]
