"""The defaults of embedding rows that no training row has used."""

import numpy as np
import pyarrow as pa

from pipeline.models.parameters import EMBEDDING_PARAMETERS
from pipeline.training.train_state import TrainState
from tests.logs import SECONDS_PER_DAY, START_TIMESTAMP


def test_an_unseen_weekday_and_hour_get_the_mean_of_the_seen_ones(fit_feature):
    # Three rows of Monday at 00:00 and one of Tuesday at 01:00. The trend ends at the latter.
    last_time = START_TIMESTAMP + SECONDS_PER_DAY + 3600
    times = [START_TIMESTAMP] * 3 + [last_time]
    feature = fit_feature(times, pa.int64(), kind="time")
    frequencies = np.count_nonzero(feature.compute_weights(times), axis=0)
    table = np.full((len(frequencies), 1), 100, np.float32)
    # The rows in use are those of two hours, two weekdays and the trend, in that order.
    used_rows = np.flatnonzero(frequencies)
    table[used_rows, 0] = [4, 8, 20, 40] + [0] * (len(used_rows) - 4)
    state = TrainState(dict.fromkeys(EMBEDDING_PARAMETERS, table), {}, frequencies)

    parameters = state.replace_untrained_rows(feature.feature_space).parameters

    weights = feature.compute_weights([last_time, last_time + SECONDS_PER_DAY + 3600])
    for name in EMBEDDING_PARAMETERS:
        actual = weights @ parameters[name][:, 0] * np.sqrt(3)
        np.testing.assert_allclose(actual, [8 + 40, (3 * 4 + 8) / 4 + (3 * 20 + 40) / 4], 1e-6)
