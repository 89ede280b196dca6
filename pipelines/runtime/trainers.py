"""Lightning, set up the same way for every stage."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, Dataset

from scadapter.configs.errors import UserError
from scadapter.pipelines.runtime import stopping
from scadapter.pipelines.runtime.context import Context


class Trainer(lightning.Trainer):
    """Progress, logs, checkpoints, precision and signals are ours, so Lightning's are off."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        if "strategy" not in options:
            options["devices"] = [device.index] if device.type == "cuda" else 1
            options["plugins"] = [LightningEnvironment()]  # Or it would read SLURM's variables.
        super().__init__(
            accelerator=device.type,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            inference_mode=False,
            **options,
        )
        # Its SIGTERM handler starts a collective in the middle of a step, and has no switch.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class _Mapped[Item](Dataset[Any]):
    def __init__(self, items: Sequence[Item], load: Callable[[Item], Any]) -> None:
        self.items, self.load = items, load

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.load(self.items[index])
        except UserError as error:  # Raised in a worker, it would come wrapped in a traceback.
            return error


class BatchLoader:
    """`load(item)` for each item in order, in worker processes. Each result is a batch."""

    def __init__[Item](
        self, context: Context, items: Sequence[Item], load: Callable[[Item], Any]
    ) -> None:
        self._loader = DataLoader(
            _Mapped(items, load),
            batch_size=None,
            collate_fn=lambda batch: batch,
            num_workers=context.workers,
            worker_init_fn=stopping.shield_worker,
            multiprocessing_context="fork" if context.workers else None,
            pin_memory=context.dist.device.type == "cuda",
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if isinstance(batch, UserError):
                raise batch
            yield batch


class Predictor(lightning.LightningModule):
    """Runs frozen models over batches. A signal ends it between two of them."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self._results: list[Any] = []

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        stopping.check()

    def on_predict_batch_end(self, outputs: Any, *_: Any, **__: Any) -> None:
        self._results.append(outputs)

    def over[Item](self, items: Sequence[Item], load: Callable[[Item], Any]) -> list[Any]:
        """`predict_step` of each loaded item."""
        self._results = []
        if items:  # Lightning's own collecting would search every byte of a result for tensors.
            loader = BatchLoader(self.context, items, load)
            Trainer(self.context.dist.device).predict(self, loader, return_predictions=False)
        return self._results
