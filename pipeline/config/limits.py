"""Size limits, set well above real use. The readers enforce them, as does the graph for lists."""

MAX_COLUMNS = 2_000  # in one input
MAX_VALUE_BYTES = 1_000_000  # of one value's text
MAX_LIST_LENGTH = 10_000  # items in a list, or components in a vector
MAX_INDEX_SIZE = 100_000_000  # the `size` of a feature
MAX_SERVED_KEYS = 5_000_000  # distinct keys in a side table that is exported
MAX_TABLE_ROWS = 50_000_000  # rows in a side table
MAX_COUNTER_KEYS = 2_000_000  # in one counter; beyond that, rare and idle keys are evicted

VALID_FRACTION = 0.1  # of the training rows, held out for validation if there is no `--valid`
