"""The training loss."""

from collections.abc import Mapping

from pipeline.common.runtime import tf
from pipeline.config.model_spec import ModelSpec

_MEAN_LOGIT_DAMPING = 0.95  # the fraction of the mean logit's gradient that is removed


def compute_total_loss(
    spec: ModelSpec, logits: Mapping[str, tf.Tensor], labels: tf.Tensor, weights: tf.Tensor
) -> tf.Tensor:
    """Return the weighted loss, summed over examples and tasks.

    `logits` has a `[B]` tensor for each label of `spec`. `labels` and `weights` are `[B, T]`.
    """
    losses = [
        _compute_task_loss(spec, name, logits, labels[:, task])
        for task, name in enumerate(spec.label_names)
    ]
    return tf.reduce_sum(tf.stack(losses, axis=1) * weights)


def scale_mean_logit_gradient(
    spec: ModelSpec, logits: Mapping[str, tf.Tensor], weights: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Return `logits` unchanged, but with 5% of the gradient with respect to each task's mean.

    If a whole batch is overpredicted, the frequent embedding rows of every feature each correct
    that in full, and together overshoot by a factor of F. Damping does not move the loss's minimum.
    The mean is weighted by `weights` `[B, T]` and by the curvature of the log loss.
    """
    damped_logits = {}
    for task, name in enumerate(spec.label_names):
        task_logits, task_weights = logits[name], weights[:, task]
        if spec.get_label(name).kind != "amount":
            task_weights *= tf.stop_gradient(tf.sigmoid(task_logits) * tf.sigmoid(-task_logits))
        mean_logit = tf.math.divide_no_nan(
            tf.reduce_sum(task_logits * task_weights), tf.reduce_sum(task_weights)
        )
        zero_with_gradient = mean_logit - tf.stop_gradient(mean_logit)
        damped_logits[name] = task_logits - _MEAN_LOGIT_DAMPING * zero_with_gradient
    return damped_logits


def _compute_task_loss(
    spec: ModelSpec, name: str, logits: Mapping[str, tf.Tensor], labels: tf.Tensor
) -> tf.Tensor:
    """Return the loss `[B]` of the label `name`, whose values are `labels` `[B]`."""
    task_logits, funnel = logits[name], spec.get_funnel(name)
    if spec.get_label(name).kind == "amount":
        # Half the Tweedie deviance of power 1.5. The mean minimizes it, however skewed the target.
        return 2 * tf.square(tf.sqrt(labels) * tf.exp(-task_logits / 4) - tf.exp(task_logits / 4))
    if len(funnel) == 1:
        return tf.nn.softplus(task_logits) - labels * task_logits
    # The log loss of the whole funnel, over all impressions. A negative exits at exactly one step.
    log_reach_probability, log_exit_probabilities = 0, []
    for step in funnel:
        log_exit_probabilities.append(log_reach_probability - tf.nn.softplus(logits[step]))
        log_reach_probability -= tf.nn.softplus(-logits[step])
    log_negative_probability = tf.reduce_logsumexp(log_exit_probabilities, axis=0)
    return -labels * log_reach_probability - (1 - labels) * log_negative_probability
