"""transformers' `Trainer`, for a model that `shardwright.parallelize` has split."""

from __future__ import annotations

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from ._applied import applied_to, from_first_rank
from ._checkpoint import load_pretrained, save_pretrained
from ._errors import refusal
from ._step import clip_grad_norm_, step
from ._versions import require

__all__ = ["Trainer"]

# The arguments whose work is the plan's, or would undo it, each with what to do instead.
_REFUSED = {
    "fsdp": "the plan shards the model",
    "deepspeed": "the plan shards the model",
    "parallelism_config": "the plan has the mesh",
    "fp16": 'plan with dtype="bf16"',
    "fp16_full_eval": "the plan has the type",
    "bf16_full_eval": "the plan has the type",
    "torch_compile": "call compile() on each layer",
    "eval_use_gather_object": "every rank evaluates every sample",
    "auto_find_batch_size": "the plan has the micro-batches",
}
_OPTIMIZER = "optimizer"
_SCHEDULER = "scheduler.pt"


class Trainer(transformers.Trainer):
    """Takes the arguments of transformers' own, and trains, evaluates, saves and resumes under the model's plan.

    A step has `per_device_train_batch_size` times `gradient_accumulation_steps` samples for each rank, with the ranks
    along `tp` counted as one. The plan decides how many micro-batches that makes, and the type to compute in.
    """

    def __init__(self, model: torch.nn.Module, args: Any = None, *others: Any, **options: Any) -> None:
        require("transformers", "shardwright.trainer")
        applied = applied_to(model)
        if args is None:
            args = transformers.TrainingArguments(use_cpu=applied.mesh.device_type == "cpu")
        for name, instead in _REFUSED.items():
            if getattr(args, name, None):
                raise refusal(f"the training argument {name} conflicts with a plan", f"drop it; {instead}")
        if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
            raise refusal("batch_rebalance deals samples to ranks, which the plan does", "use another strategy")
        if args.optim == "adafactor":
            raise refusal("transformers' Adafactor cannot update sharded weights", 'use optim="adamw_torch"')
        args = copy.copy(args)
        args.per_device_train_batch_size *= args.gradient_accumulation_steps * applied.replicas
        args.gradient_accumulation_steps = 1
        super().__init__(model, args, *others, **options)
        if self.compute_loss_func is not None:
            raise refusal("compute_loss_func is not supported under a plan", "override compute_loss, and return a mean")

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # The model is left as it is, and every rank loads whole batches.
        self.accelerator.prepare_model = lambda model, *_, **__: model
        self.accelerator.prepare_data_loader = self._prepare_loader
        self.accelerator.clip_grad_norm_ = lambda _, max_norm: clip_grad_norm_(self.model, max_norm)
        self.accelerator.gather = lambda whole: whole

    def _prepare_loader(self, loader: Any, **_: Any) -> Any:
        seeding = {"use_seedable_sampler": self.accelerator.use_seedable_sampler, "data_seed": self.args.data_seed}
        return prepare_data_loader(loader, num_processes=1, process_index=0, dispatch_batches=False, **seeding)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """`parallelize` has done so."""

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(self._train_batch_size)

    def floating_point_ops(self, inputs: Any) -> int:
        """A rank's share, since the ranks' counts are added up."""
        return int(super().floating_point_ops(inputs)) // int(self.args.world_size)

    def _get_num_items_in_batch(self, *_: Any) -> None:
        """So that losses are means, which `forward_backward` weighs."""

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        # A collator may draw random numbers, and each rank seeds its workers differently.
        batch = from_first_rank(inputs)
        return step(model, batch, functools.partial(self.compute_loss, model)).to(self.args.device)

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *others: Any, **options: Any) -> Any:
        return super().prediction_step(model, from_first_rank(inputs), *others, **options)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        save_pretrained(self.model, folder)
        if self.args.should_save:
            torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._save(output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_pretrained(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        load_pretrained(self.model, self.state.best_model_checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        checkpoint.save(state, checkpoint_id=Path(output_dir, _OPTIMIZER))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        # As in transformers, a checkpoint of the model alone starts a new optimizer.
        if folder is None or not Path(folder, _SCHEDULER).exists():
            return
        if not Path(folder, _OPTIMIZER).is_dir():
            raise refusal(
                f"the optimizer in {folder} was not saved under a plan",
                "load its weights with shardwright.load_pretrained, and train without resuming",
            )
        state = get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        # A weight that never had a gradient was saved with no state.
        stored = checkpoint.FileSystemReader(Path(folder, _OPTIMIZER)).read_metadata().state_dict_metadata
        updated = {key.removeprefix("state.").rpartition(".")[0] for key in stored}
        wanted = {**state, "state": {name: own for name, own in state["state"].items() if name in updated}}
        checkpoint.load(wanted, checkpoint_id=Path(folder, _OPTIMIZER))
        state = {**wanted, "state": {**state["state"], **wanted["state"]}}
        set_optimizer_state_dict(self.model, self.optimizer.optimizer, state)
        self.lr_scheduler.load_state_dict(torch.load(Path(folder, _SCHEDULER), weights_only=True))
