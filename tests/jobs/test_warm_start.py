"""Warm starts: vocabulary growth and eviction, corrections, fixed settings, unusable state."""

import json
import shutil

import pytest

import pipeline
from pipeline.common.errors import ArtifactError, ConfigError
from pipeline.export.model_version import ModelVersion
from pipeline.export.paths import REPORT_FILE
from pipeline.registry.model_registry import ModelRegistry
from pipeline.registry.state import read_trained_model
from tests.logs import generate_clicks, train_small_model, write_csv

pytestmark = pytest.mark.slow

OLD_ITEMS = range(20)
NEW_ITEMS = range(20, 60)


def compute_item_effect(model_path, items):
    """Return the mean score of the odd `items`, which are clicked more, minus that of the even."""
    rows = generate_clicks(500, day=9, items=items).assign(price=20)
    scores = pipeline.score(rows, model_path)
    is_odd = rows["item"].str[-1].astype(int) % 2 == 1
    return scores[is_odd].mean() - scores[~is_odd].mean()


def test_a_warm_start_retains_old_ids_and_fits_new_ones(live_export):
    # There is no [model] section, so the architecture comes from the live version.
    config = {"training": {"epochs": 2, "batch_size": 128}}
    rows = generate_clicks(3000, day=1, items=NEW_ITEMS)
    card = pipeline.train(rows, export_dir=live_export, config=config, warm_start=True).card
    first, second = live_export / "1", live_export / "2"
    assert (
        compute_item_effect(second, OLD_ITEMS) > 0.8 * compute_item_effect(first, OLD_ITEMS) > 0.3
    )
    assert compute_item_effect(second, NEW_ITEMS) > 0.3 > abs(compute_item_effect(first, NEW_ITEMS))
    item_card = card.columns["item"]
    assert item_card.known == 60 and 600 <= item_card.buckets <= 700
    assert (card.warm_started_from, card.settings.embedding_dim, len(card.files)) == (1, 4, 2)

    ModelRegistry(live_export).roll_back()
    rows = generate_clicks(day=2, items=range(60, 70))
    card = train_small_model(rows, live_export, warm_start=True).card
    assert (card.version, card.warm_started_from, card.columns["item"].known) == (3, 1, 30)


@pytest.mark.extended
def test_ids_absent_for_forget_after_runs_are_evicted(live_export):
    config = {"training": {"forget_after": 2}}
    vocabulary_sizes = []
    for day in (1, 2):
        rows = generate_clicks(day=day, items=range(10))
        card = train_small_model(rows, live_export, config, warm_start=True).card
        vocabulary_sizes.append(card.columns["item"].known)
    assert vocabulary_sizes == [20, 10]


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        ({"model": {"embedding_dim": 8}}, "model.embedding_dim"),
        ({"model": {"variant": "fm"}}, "model.variant"),
        ({"columns": {"price": {"kind": "hashed"}}}, "columns.price.kind"),
        ({"negative_keep_rate": 0.5}, "negative_keep_rate"),
    ],
)
def test_a_warm_start_rejects_a_setting_that_invalidates_the_weights(live_export, config, setting):
    with pytest.raises(ConfigError, match="version 1") as caught:
        train_small_model(generate_clicks(300), live_export, config, warm_start=True, force=True)
    assert caught.value.setting == setting


def test_corrupt_or_missing_training_state_is_an_artifact_error(live_export):
    state_file = live_export / "state/1/learned.npz"
    state_file.write_bytes(b"PK\3\4")
    with pytest.raises(ArtifactError, match="corrupt") as caught:
        train_small_model(generate_clicks(300), live_export, warm_start=True)
    assert caught.value.path == str(state_file)

    shutil.rmtree(live_export / "state")
    with pytest.raises(ArtifactError) as caught:
        train_small_model(generate_clicks(300), live_export, warm_start=True)
    assert (caught.value.path, caught.value.setting) == (str(state_file), "--warm-start")


def test_corrected_labels_are_learned_in_one_pass_and_nothing_is_counted_twice(tmp_path):
    rows = generate_clicks(8000)
    is_lost = (rows["item"] == "i1") & (rows.index % 5 > 0)
    first = train_small_model(rows.assign(click=rows["click"] * ~is_lost), tmp_path)
    second = train_small_model(rows, tmp_path, warm_start=True)
    assert 0.85 * rows["click"][is_lost].sum() < second.rows.corrected == second.card.train_rows
    assert (second.card.validated_version, second.card.valid) == (1, first.card.valid)
    assert second.card.rows.describe_counts() in (second.path / REPORT_FILE).read_text()

    # Items 1 and 3 have the same true rate.
    test_rows = generate_clicks(500, day=9)
    first_gap, second_gap = (
        pipeline.score(test_rows.assign(item="i3"), version.path).mean()
        - pipeline.score(test_rows.assign(item="i1"), version.path).mean()
        for version in (first, second)
    )
    assert abs(second_gap) < first_gap / 2
    first_counts, second_counts = (
        read_trained_model(ModelVersion(version.path)).value_counts["item"][1].tolist()
        for version in (first, second)
    )
    assert first_counts == second_counts


def test_a_few_new_rows_are_published_once_and_reported(live_export, run_cli, tmp_path):
    log_file = write_csv(generate_clicks(4, day=1).assign(click=0), tmp_path / "few.csv")
    flags = ["--train", log_file, "--export-dir", live_export, "--warm-start", "--json"]
    first, second = (json.loads(run_cli("train_export", *flags).stdout) for _ in range(2))
    assert (first["version"], first["is_new"], first["rows"]["new"]) == (2, True, 4)
    assert (second["version"], second["is_new"], second["rows"]["skipped"]) == (2, False, 4)
    test_rows = generate_clicks(500, day=9)
    before, after = (pipeline.score(test_rows, live_export / number).mean() for number in "12")
    assert after == pytest.approx(before, rel=0.02)
