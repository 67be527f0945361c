"""transformers' Trainer and accelerate, beside one device. `ranks.py` runs these on every rank."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from cases import TIED
from compare import Refused, assert_same_step, assert_same_weights, pair, whole
from loops import sgd
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import models


def collate(rows):
    length = max(len(row["input_ids"]) for row in rows)
    fills = {"input_ids": 2, "attention_mask": 0, "labels": -100}
    return {
        key: torch.stack([F.pad(row[key], (0, length - len(row[key])), value=fill) for row in rows])
        for key, fill in fills.items()
    }


def the_trainer_trains_evaluates_saves_and_resumes():
    from shardwright.trainer import Trainer

    rows = [{key: value[0] for key, value in models.padded(1, 5 + seed, seed).items()} for seed in range(7)]
    for name, options, per_device in [("dp", {"mesh": "dp=2", "zero": 3}, 1), ("tp", {"recipe": "tp"}, 2)]:
        sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": 2, "max_steps": 3}
        rates = {"learning_rate": 1e-2, "lr_scheduler_type": "linear", "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        args = transformers.TrainingArguments(name, save_steps=1, **sizes, **rates, **quiet)
        model, reference = pair(TIED, accumulate=2, **options)
        seen = []
        trainer = Trainer(model, args, lambda rows, seen=seen: seen.append(collate(rows)) or seen[-1], rows, rows)
        mean = trainer.train().training_loss

        # The loader reads one batch ahead, and an epoch's last is short.
        assert [len(batch["labels"]) for batch in seen[:3]] == [4, 3, 4]
        update = torch.optim.AdamW(reference.parameters(), eps=1e-4, weight_decay=0)
        losses = []
        for step, batch in enumerate(seen[:3]):
            update.param_groups[0]["lr"] = 1e-2 * (1 - step / 3)
            losses.append(reference(**batch).loss)
            losses[-1].backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            update.step()
            update.zero_grad()
        assert mean == pytest.approx(sum(losses).item() / 3, rel=1e-4)
        assert_same_weights(model, reference, 1e-4)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(reference(**collate(rows)).loss.item(), rel=1e-3)
        assert trainer.predict(rows).predictions.shape == (7, 11, 120)
        assert_same_weights(type(reference).from_pretrained(f"{name}/checkpoint-3"), reference, 1e-4)

        resumed, _ = pair(TIED, accumulate=2, **options)
        Trainer(resumed, args, collate, rows).train(f"{name}/checkpoint-1")
        assert_same_weights(resumed, reference, 1e-4)
    with Refused(match="shardwright.trainer.Trainer"):
        transformers.Trainer(model, args, collate, rows).train()


def the_trainer_smooths_labels_and_resumes_with_an_unused_weight():
    from shardwright.trainer import Trainer

    def with_a_spare_head():
        model = TIED()
        model.spare = nn.Linear(2, 2)
        return model

    batch = models.padded(4, 9, seed=1)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(4)]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments("smooth", label_smoothing_factor=0.1, max_steps=2, save_steps=1, **quiet)
    model, reference = pair(with_a_spare_head, batch, mesh="dp=2")
    plain = transformers.Trainer(reference, args)
    expected = plain.compute_loss(reference, dict(batch))
    trainer = Trainer(model, args, collate, rows)
    assert_close(trainer.training_step(model, dict(batch)), expected.detach())

    resumed, _ = pair(with_a_spare_head, batch, mesh="dp=2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
        Trainer(resumed, args, collate, rows).train("smooth/checkpoint-1")
    assert any("has no `spare.weight`" in str(warning.message) for warning in caught) == (dist.get_rank() == 0)
    assert_close(*([whole(weight) for weight in one.parameters()] for one in (resumed, model)))


def accelerate_steps_the_optimizer():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, reference = pair(TIED, mesh="dp=2", zero=2)
    with Refused(match="prepare the optimizer, but not the model"):
        accelerator.prepare(model)
    update = accelerator.prepare(sgd(model))
    assert_same_step(model, reference, models.padded(4, 9, seed=0))
    update.step()
    sgd(reference).step()
    assert_same_weights(model, reference, 1e-5)


ON_TWO = [
    the_trainer_trains_evaluates_saves_and_resumes,
    the_trainer_smooths_labels_and_resumes_with_an_unused_weight,
    accelerate_steps_the_optimizer,
]
