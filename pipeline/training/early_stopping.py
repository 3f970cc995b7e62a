"""Training with periodic validation, until the validation loss stops improving."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.common import console
from pipeline.common.errors import ConfigError
from pipeline.common.logging import get_logger
from pipeline.config.model_card import ValidationPoint
from pipeline.models.parameters import NamedArrays
from pipeline.training.checkpoints import Checkpoint, TrainingProgress
from pipeline.training.hyperparameters import LOW_SIGNAL_RATE_SCALE
from pipeline.training.input.data_loader import TrainingDataLoader
from pipeline.training.loop import DEFAULT_RECENCY, ThroughputCounter, TrainingLoop
from pipeline.training.train_state import TrainState
from pipeline.training.trainer import Trainer

logger = get_logger(__name__)

# The smallest decrease in loss that counts as an improvement, as a fraction of the model's gain
# over the constant model, or of the remaining loss if that is smaller.
_MIN_IMPROVEMENT_FRACTION = 0.01
# A loss that exceeds the best one by this many minimum improvements indicates overfitting.
_OVERFITTING_FACTOR = 2


def train_with_early_stopping(
    trainer: Trainer,
    initial_state: TrainState,
    data_loader: TrainingDataLoader,
    validate: Callable[[NamedArrays, float], ValidationPoint],
    checkpoint: Checkpoint | None,
) -> tuple[TrainingProgress, ThroughputCounter]:
    """Train until the validation loss stops improving, or up to the epoch limit.

    If a weak signal is overfitted at once, training restarts with lower learning rates.

    Args:
        trainer: Its variables are overwritten.
        initial_state: The state to start from.
        data_loader: The training examples.
        validate: Evaluates averaged weights, given the number of epochs so far.
        checkpoint: Where to resume from, and to save progress to.
    """
    hyperparameters, loop = trainer.hyperparameters, TrainingLoop(trainer, data_loader)

    def start_training(learning_rate_scale: float) -> TrainingProgress:
        learning_rates = hyperparameters.learning_rates.scale_interactions(learning_rate_scale)
        trainer.load_state(initial_state, hyperparameters.l2_coefficient, learning_rates)
        return TrainingProgress(learning_rate_scale)

    progress = start_training(hyperparameters.learning_rate_scale)
    if checkpoint:
        progress = checkpoint.restore_progress(trainer) or progress
    progress = _train_until_stopped(trainer, loop, progress, validate, checkpoint)
    best = progress.get_best_point(hyperparameters.early_stopping)
    if progress.learning_rate_scale == 1 and hyperparameters.needs_lower_learning_rates(best):
        logger.info(
            f"The validation loss was lowest at epoch {best.epochs:.3g}, with a normalized entropy "
            f"of {best.relative_logloss:.3f}. Restarting with lower learning rates."
        )
        progress = start_training(LOW_SIGNAL_RATE_SCALE)
        progress = _train_until_stopped(trainer, loop, progress, validate, checkpoint)
    return progress, loop.throughput


def _train_until_stopped(
    trainer: Trainer,
    loop: TrainingLoop,
    progress: TrainingProgress,
    validate: Callable[[NamedArrays, float], ValidationPoint],
    checkpoint: Checkpoint | None,
) -> TrainingProgress:
    """Continue `loop`, which runs `trainer`, from `progress` until early stopping ends it."""
    hyperparameters = trainer.hyperparameters
    early_stopping = hyperparameters.early_stopping
    validations_per_epoch = 2 if early_stopping else 1
    with console.show_progress("Training", hyperparameters.max_epochs) as update_progress_bar:
        for interval_count in loop.run_intervals(progress.interval_count):
            epochs = interval_count / loop.intervals_per_epoch
            weights = loop.update_average(
                progress.average_weights, DEFAULT_RECENCY / interval_count
            )
            progress = replace(progress, interval_count=interval_count, average_weights=weights)
            phase = interval_count * validations_per_epoch % loop.intervals_per_epoch
            # Before the end of the first epoch, some rows have not been trained on at all.
            if epochs >= 1 and phase < validations_per_epoch:
                point = validate(weights, epochs)
                _raise_if_diverged(point, hyperparameters.l2_coefficient)
                progress = replace(progress, curve=[*progress.curve, point])
                if point is progress.get_best_point(early_stopping):
                    progress = replace(
                        progress, best_weights=weights, best_accumulators=trainer.get_accumulators()
                    )
                trainer.set_l2_coefficient(
                    hyperparameters.compute_l2_coefficient(point.relative_logloss)
                )
                update_progress_bar(epochs, f"epoch {epochs:.1f}, validation AUC {point.auc:.4f}")
                should_stop = early_stopping and _has_stopped_improving(
                    progress.curve, hyperparameters.early_stopping_epochs
                )
                if should_stop or epochs >= hyperparameters.max_epochs:
                    break
            if checkpoint:
                checkpoint.save_if_due(progress, trainer)
    return progress


def _raise_if_diverged(point: ValidationPoint, l2_coefficient: float) -> None:
    if not np.isfinite(point.logloss):
        raise ConfigError(
            f"training diverged: the validation loss is {point.logloss} at epoch "
            f"{point.epochs:.3g}. Increase training.penalty (currently {l2_coefficient:g}).",
            setting="training.penalty",
        )


def _has_stopped_improving(curve: list[ValidationPoint], window_epochs: float) -> bool:
    """Return whether `curve` has not improved in the last `window_epochs`, or is overfitting."""
    best, last = min(curve, key=lambda point: point.logloss), curve[-1]
    constant_model_loss = best.logloss / best.relative_logloss
    gain = np.clip(constant_model_loss - best.logloss, 0, best.logloss)
    min_improvement = _MIN_IMPROVEMENT_FRACTION * gain

    window_start = last.epochs - window_epochs
    earlier_losses = [point.logloss for point in curve if point.epochs <= window_start]
    has_plateaued = min(earlier_losses, default=np.inf) - best.logloss <= min_improvement

    overfitting_loss = best.logloss + _OVERFITTING_FACTOR * min_improvement
    is_overfitting = last.logloss > overfitting_loss > best.logloss
    return bool(has_plateaued or (is_overfitting and last.epochs >= best.epochs + 1))
