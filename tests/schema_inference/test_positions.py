from dataclasses import replace

import numpy as np
import pytest

from benchmarks.positions import LogShape, generate_log
from pipeline.common.errors import ConfigError
from pipeline.schema_inference.log_sample import LogSample
from pipeline.schema_inference.positions import resolve_position
from tests.reading import read_log_and_schema
from tests.sessions import shuffle_rows

LOG, _ = generate_log(LogShape(300, item_count=30), seed=0)


@pytest.fixture
def infer_spec(tmp_path):
    def infer(source, **settings):
        return read_log_and_schema(source, tmp_path, {"label": "click", **settings})[1].spec

    return infer


def add_random_order(frame, name):
    """Return `frame` with a column that numbers each request's rows, and predicts nothing."""
    shuffled = frame.sample(frac=1, random_state=0)
    return frame.assign(**{name: shuffled.groupby("request_id").cumcount()})


@pytest.mark.parametrize("name", ["slot", "displayRank", "pos_in_feed", "c7"])
def test_a_column_that_numbers_the_rows_of_a_request_is_not_an_input(infer_spec, name):
    spec = infer_spec(shuffle_rows(LOG.rename(columns={"slot": name})))
    assert (spec.position, list(spec.inputs)) == (name, ["segment", "item_id"])


def test_an_anonymous_position_is_found_in_a_sample_of_the_log(tmp_path):
    frame = LOG.rename(columns={"slot": "c7"})
    log, schema = read_log_and_schema(frame, tmp_path, {"label": "click", "position": ""})
    rows = log.sample.filter(np.random.default_rng(0).random(len(frame)) < 0.4)
    sample = LogSample(rows, log.head, 0.4, schema.spec.replace(position=None))
    assert resolve_position(sample, ["c7"]).position == "c7"
    assert resolve_position(replace(sample, fraction=1), ["c7"]).position is None


def test_a_named_position_may_have_gaps(infer_spec):
    is_retained = (LOG["click"] == 1) | (np.random.default_rng(0).random(len(LOG)) < 0.3)
    assert infer_spec(LOG[is_retained]).position == "slot"


def test_of_two_numberings_the_one_that_clicks_follow_is_the_position(infer_spec):
    assert infer_spec(add_random_order(LOG, "rank").iloc[:, ::-1]).position == "slot"


def test_other_numbers_that_differ_within_a_request_remain_inputs(infer_spec):
    click_ranks = LOG.groupby("item_id")["click"].mean().rank(ascending=False, method="first")
    frame = LOG.assign(c1=LOG["item_id"].map(click_ranks).astype(int), retrieval_rank=LOG["slot"])
    spec = infer_spec(add_random_order(frame.drop(columns="slot"), "c2"))
    assert spec.position is None and {"c1", "c2", "retrieval_rank"} <= spec.inputs.keys()


@pytest.mark.parametrize(
    ("settings", "expected_position", "is_input"),
    [
        ({"position": ""}, "", True),
        ({"group": ""}, None, True),
        ({"columns": {"slot": {"kind": "numeric"}}}, None, True),
        ({"columns": {"slot": {"serve_as": 1}}}, None, False),
        ({"position": "slot", "columns": {"slot": {"serve_as": 1}}}, None, False),
        ({"position": "slot", "group": ""}, "slot", False),
        ({"position": "slot", "columns": {"slot": {"kind": "index", "size": 11}}}, "slot", False),
    ],
)
def test_the_config_overrides_inference(infer_spec, settings, expected_position, is_input):
    spec = infer_spec(LOG, **settings)
    assert (spec.position, "slot" in spec.inputs) == (expected_position, is_input)


def test_a_numbering_that_puts_the_positive_first_is_not_a_position(infer_spec):
    frame = LOG.assign(click=(LOG["slot"] == 1).astype(int))
    spec = infer_spec(frame)
    assert spec.position is None and "slot" in spec.ignore


@pytest.mark.parametrize(
    "settings",
    [
        {"position": "absent"},
        {"position": "segment"},
        {"position": "click"},
        {"position": "slot", "ignore": ["slot"]},
        {"position": "slot", "ignore": ["segment", "item_id"]},
    ],
)
def test_an_unusable_position_is_a_config_error(infer_spec, settings):
    with pytest.raises(ConfigError) as caught:
        infer_spec(LOG, **settings)
    assert (caught.value.setting, caught.value.column) == ("position", settings["position"])
