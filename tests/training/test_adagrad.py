import numpy as np
import pytest

from pipeline.common.runtime import tf
from pipeline.training.optimizers.adagrad import INITIAL_ACCUMULATOR, RowWiseAdagrad


def load_single_row(table, weight, accumulator, decay):
    """Give `table` one row, whose embedding and first-order weight have the same state."""
    arrays = np.float32([[weight]]), np.float32([accumulator]), np.float32([decay])
    table.load_rows(*({"vectors": array, "linear": array} for array in arrays))


def update_row(table, index, embedding_gradient, linear_gradient, lookup_count=1.0):
    indices = tf.constant([index])
    gradients = [tf.constant([embedding_gradient]), tf.constant([linear_gradient])]
    table.apply_gradients(
        indices, table.gather_rows(indices), gradients, tf.constant([[lookup_count]])
    )


def test_only_the_used_rows_change_and_by_the_proximal_adagrad_rule():
    table = RowWiseAdagrad(embedding_dim=2, task_count=1, learning_rates=[0.5, 0.25])
    ones = np.ones(3, np.float32)
    table.load_rows(
        {"vectors": np.ones((3, 2), np.float32), "linear": np.full((3, 1), 2, np.float32)},
        accumulators={"vectors": ones, "linear": 7 * ones},
        decay_per_lookup={"vectors": 2 * ones, "linear": 0 * ones},
    )
    update_row(table, 1, [0.0, 4.0], [3.0], lookup_count=3.0)
    # Embedding: accumulator 1 + 8, step size 0.5 / 3, divided by 1 + 6 / 6.
    # First-order weight: accumulator 7 + 9, step size 0.25 / 4.
    parameters = table.get_parameters()
    np.testing.assert_allclose(parameters["vectors"], [[1, 1], [1 / 2, 1 / 6], [1, 1]], 1e-6)
    np.testing.assert_allclose(parameters["linear"].ravel(), [2, 2 - 3 / 16, 2], 1e-6)
    assert table.get_accumulators()["vectors"].tolist() == [1, 9, 1]


@pytest.mark.parametrize(("accumulator", "step_size"), [(INITIAL_ACCUMULATOR, 0.05), (3, 0.5)])
def test_the_learning_rate_warms_up_only_in_an_untrained_table(accumulator, step_size):
    table = RowWiseAdagrad(1, 1, learning_rates=[1, 1], warmup_steps=10)
    load_single_row(table, 0, accumulator, decay=0)
    # This gradient brings the accumulator to 4, so the full step size is 0.5.
    gradient = (4 - accumulator) ** 0.5
    update_row(table, 0, [gradient], [gradient])
    assert -table.get_parameters()["linear"].item() / gradient == pytest.approx(step_size, rel=1e-6)


@pytest.mark.parametrize(("accumulator", "embedding"), [(INITIAL_ACCUMULATOR, 1 / 1.4), (4, 0.5)])
def test_the_l2_coefficient_warms_up_only_for_untrained_embeddings(accumulator, embedding):
    table = RowWiseAdagrad(1, 1, learning_rates=[accumulator**0.5] * 2, l2_warmup_steps=4)
    load_single_row(table, 1, accumulator, decay=1)
    update_row(table, 0, [0.0], [0.0])
    # The step size is 1, and the first of four steps applies 0.2 + 0.8 / 4 of the coefficient.
    parameters = table.get_parameters()
    actual = [parameters["vectors"].item(), parameters["linear"].item()]
    np.testing.assert_allclose(actual, [embedding, 0.5], 1e-6)
