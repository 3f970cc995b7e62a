"""Numbers that are ids, ids that are counts, and lists of ids with padding."""

import numpy as np
import pyarrow as pa
import pytest

from pipeline.common.errors import DataError
from pipeline.common.runtime import tf
from pipeline.common.tensors import compute_fingerprints
from pipeline.features.lists import split_lists
from tests.reading import infer_config

ROW_COUNT = 4_000
rng = np.random.default_rng(0)
NOISE = rng.logistic(size=ROW_COUNT)
ENTITIES = rng.integers(200, size=ROW_COUNT)
ENTITY_LOGITS = rng.normal(0, 1.5, 200)[ENTITIES]
COUNTS = rng.geometric(0.03, ROW_COUNT)
LONG_IDS = rng.integers(10**18, 9 * 10**18, 200)[ENTITIES]
SECONDS = 1_700_000_000 + rng.integers(10**6, size=ROW_COUNT)
DOTTED_IDS = [f"{value % 10**9 + 10**9}.{value % 10**7 + 17 * 10**8}" for value in LONG_IDS]


def infer_feature(name, values, logits=0.0, is_typed=True, **settings):
    """Return the spec of the column `name`. Unless `is_typed`, all columns are strings."""
    columns = {"click": (logits - 1 + NOISE > 0).astype(int), "other": ENTITIES % 3, name: values}
    table = pa.table(columns)
    if not is_typed:
        table = table.cast(pa.schema(dict.fromkeys(columns, pa.string())))
    return infer_config(table, time="", **settings).columns.get(name)


@pytest.mark.parametrize(
    ("name", "values", "logits", "kind"),
    [
        ("user_pseudo_id", DOTTED_IDS, 0, "hashed"),
        ("cid", DOTTED_IDS, 0, "hashed"),
        ("diagnosis_code", 250 + ENTITIES / 100, 0, "hashed"),
        ("contact", [f"+49151{value % 10**8:08}" for value in LONG_IDS], 0, "hashed"),
        ("x", 10**15 + COUNTS, np.log(COUNTS), "hashed"),
        ("account_num", 5_000 + ENTITIES, ENTITY_LOGITS, "hashed"),
        ("user", ENTITIES, ENTITIES / 100, "hashed"),
        ("user_id", COUNTS, np.log(COUNTS) - 2, "hashed"),
        ("date_key", 20240301 + ENTITIES % 28, 0, "time"),
        ("unix_seconds", SECONDS // 3600 * 3600, 0, "time"),
        ("event_seconds", SECONDS, 0, "time"),
        ("user_7d", COUNTS, np.log(COUNTS) - 2, "numeric"),
        ("seen_category", COUNTS, np.log(COUNTS) - 2, "numeric"),
        ("clicks_per_user", COUNTS, 0, "numeric"),
        ("views_by_item", COUNTS, 0, "numeric"),
        ("order_num", COUNTS, 0, "numeric"),
        ("user_affinity", ENTITIES / 200, ENTITY_LOGITS, "numeric"),
        ("x", [f"{value % 10**10}.500000000000" for value in LONG_IDS], 0, "numeric"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_type_of_untyped_digits_follows_their_name_and_values(name, values, logits, kind):
    assert infer_feature(name, values, logits, is_typed=False).kind == kind


@pytest.mark.parametrize(
    ("name", "values", "logits", "kind"),
    [
        ("x", 7 + ENTITIES / 100, 0, "hashed"),
        ("x", COUNTS, 0, "hashed"),
        ("x", COUNTS, np.log(COUNTS) - 2, "numeric"),
        ("x", rng.random(ROW_COUNT), 0, "numeric"),
        ("price", 7 + ENTITIES / 100, 0, "numeric"),
        ("x", SECONDS, 0, "time"),
    ],
)
def test_a_string_column_is_a_quantity_only_with_other_evidence(name, values, logits, kind):
    assert infer_feature(name, values.astype(str), logits).kind == kind
    assert infer_feature(name, values, logits).kind != "hashed"


@pytest.mark.parametrize(
    "values",
    [
        LONG_IDS.astype(np.float64),
        (LONG_IDS % 10**9).astype(np.float32),
        [str(float(value)) for value in LONG_IDS],
        [f"{value:.5E}" for value in LONG_IDS // 10**6],
    ],
    ids=["float64", "float32", "printed float64", "spreadsheet"],
)
def test_ids_that_have_lost_digits_are_rejected_unless_declared(values):
    with pytest.raises(DataError) as raised:
        infer_feature("user_id", values)
    assert raised.value.column == "user_id"
    assert infer_feature("user_id", values, columns={"user_id": {"kind": "hashed"}})


def test_exact_ids_in_floats_are_accepted_and_rounded_row_ids_are_dropped():
    assert infer_feature("user_id", (LONG_IDS % 10**15).astype(np.float64)).kind == "hashed"
    assert infer_feature("row_id", rng.random(ROW_COUNT).round(4) * 1e19) is None


def infer_list_feature(pad_list):
    """Return the spec of a column of histories, each of which `pad_list` has rewritten."""
    list_rng = np.random.default_rng(1)
    lists = [list_rng.integers(1, 201, list_rng.integers(2, 15)).tolist() for _ in range(500)]
    columns = {"click": NOISE[:500] > 1, "item_id": ENTITIES[:500] + 1}
    table = pa.table(columns | {"hist_item_id": [pad_list(items) for items in lists]})
    return infer_config(table).columns["hist_item_id"]


@pytest.mark.parametrize(
    ("pad_list", "padding_value"),
    [
        (lambda items: items + [0] * (150 - len(items)), "0"),
        (lambda items: [0] * (20 - len(items)) + items, "0"),
        (lambda items: items + [0] * (-len(items) % 8), "0"),
        (lambda items: items + [-100] * (20 - len(items)), "-100"),
        (lambda items: [*map(str, items), *["<pad>"] * (20 - len(items))], "<pad>"),
        (lambda items: str([*map(float, items), *[0.0] * (20 - len(items))]), "0"),
        (lambda items: items, None),
        (lambda items: [item if item % 3 else 0 for item in items], None),
        (lambda items: sorted(1 if item % 2 else item for item in items), None),
    ],
)
def test_padding_is_recognized_by_its_position(pad_list, padding_value):
    feature = infer_list_feature(pad_list)
    assert (feature.kind, feature.padding_value) == ("history", padding_value)


def test_the_graph_ignores_padding():
    feature = infer_list_feature(lambda items: items + [0] * (20 - len(items)))
    items = split_lists(["x"], feature, tf.constant(["5|10|0|0", "0|0", "7"]))
    assert items.segment_ids.numpy().tolist() == [0, 0, 2]
    np.testing.assert_array_equal(items.ids, compute_fingerprints(["5", "10", "7"]))
