import pyarrow as pa
import pytest

from pipeline.evaluation.slicing import SliceSpec


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("n", ["10", "2", "2.0", None], ["10", "2", "2", "(missing)"]),
        ("n", [*map(str, range(101))], ["under 10"] * 10 + ["10 to under 20"]),
        ("day", ["2024-03-02", "2024-03-01"], ["2024-03-02", "2024-03-01"]),
        ("at", [str(1_704_067_200 + 86_400 * n) for n in range(101)], ["before 2024-01-11"]),
        ("shop_id", ["98", "99", "99", *map(str, range(90))], ["(other)", "99"]),
        ("new", ["true", "false"], ["true", "false"]),
        ("blank", [None], ["(missing)"]),
    ],
)
def test_slices_follow_the_inferred_column_type(name, values, expected):
    column = pa.array(values, pa.string())
    slice_spec = SliceSpec.from_sample(name, column, None)
    slice_indices = slice_spec.assign_slices(column.dictionary_encode())
    assert [slice_spec.names[index] for index in slice_indices[: len(expected)]] == expected
