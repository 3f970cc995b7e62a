from pipeline.config.feature_specs import FEATURE_TYPES
from pipeline.io.demo import DEMO_CONFIG, generate_demo_log
from tests.reading import infer_config, read_parsed_columns


def test_the_demo_covers_the_feature_types_and_has_no_bad_row():
    table = generate_demo_log(500)
    spec = infer_config(table, **DEMO_CONFIG)
    assert {feature.kind for feature in spec.columns.values()} == set(FEATURE_TYPES) - {
        "history",
        "vector",
    }
    assert len(read_parsed_columns(table, spec)["price"]) == 500


def test_the_seed_determines_the_rows():
    assert (
        generate_demo_log(50, seed=1)
        == generate_demo_log(50, seed=1)
        != generate_demo_log(50, seed=2)
    )
