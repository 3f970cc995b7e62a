"""The commands end to end: reproducibility, input formats and error messages."""

import json
import shutil

import numpy as np
import pytest

import pipeline
from pipeline.common.statistics import Estimate
from pipeline.jobs.compare import describe_difference
from tests.logs import (
    generate_clicks,
    start_command,
    train_small_model,
    wait_for_process,
    write_csv,
)

COMMANDS = ["train_export", "infer_config", "predict", "evaluate", "compare", "versions"]
BLOCK_TENSORFLOW_IMPORT = "import sys; sys.modules['tensorflow'] = None"
USER_ERROR_EXIT_CODE = 1  # argparse exits with 2


def get_training_flags(first_day_directory):
    """Return the flags that reproduce the model in `first_day_directory`."""
    log_file, config_file = first_day_directory / "day0.csv", first_day_directory / "small.toml"
    return ["--train", log_file, "--config", config_file]


def assert_same_scores(export_directory, first_day_directory):
    rows = generate_clicks(day=1)
    expected = pipeline.score(rows, first_day_directory / "model")
    assert np.array_equal(pipeline.score(rows, export_directory), expected)


@pytest.mark.slow
@pytest.mark.extended
def test_another_process_trains_the_same_model_without_tensorflow_log_output(
    first_day_directory, live_export
):
    flags = [*get_training_flags(first_day_directory), "--json", "--export-dir", live_export]
    process = wait_for_process(start_command("train_export", *flags, PYTHONHASHSEED="1"))
    result = json.loads(process.stdout)
    assert (result["version"], result["path"]) == (2, str(live_export / "2"))
    assert result["valid"]["auc"] > 0.8 and result["change"]["auc"] == 0
    assert_same_scores(live_export, first_day_directory)
    for log_fragment in ("tensorflow", "warning", "0000 "):
        assert log_fragment not in process.stderr.lower()


@pytest.mark.slow
def test_the_inferred_config_trains_the_same_model(first_day_directory, run_cli, tmp_path):
    inferred_toml = run_cli("infer_config", *get_training_flags(first_day_directory)).stdout
    assert 'price = { kind = "numeric" }' in inferred_toml
    config_file = tmp_path / "inferred.toml"
    config_file.write_text(inferred_toml)
    test_file = write_csv(generate_clicks(day=1), tmp_path / "test.csv")
    data_flags = ["--train", first_day_directory / "day0.csv", "--test", test_file]
    process = run_cli(
        "train_export", *data_flags, "--config", config_file, "--export-dir", tmp_path
    )
    assert_same_scores(tmp_path, first_day_directory)
    auc = pipeline.measure(test_file, tmp_path).metrics.auc
    assert f"test   2,000  {auc:.4f}" in process.stdout
    assert str(tmp_path / "1") in process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("input_format", ["frame", "parquet", "jsonl.gz"])
def test_every_input_format_gives_the_same_model(first_day_directory, tmp_path, input_format):
    rows = generate_clicks().iloc[:, ::-1]
    file = tmp_path / f"log.{input_format}"
    if input_format == "parquet":
        rows.assign(tags=rows["tags"].str.split("|")).to_parquet(file)
    elif input_format == "jsonl.gz":
        rows.to_json(file, orient="records", lines=True)
    train_small_model(rows if input_format == "frame" else file, tmp_path / "model")
    assert_same_scores(tmp_path / "model", first_day_directory)


@pytest.mark.slow
def test_compare_trains_the_three_variants_on_one_split(first_day_directory, run_cli):
    process = run_cli("compare", *get_training_flags(first_day_directory), "--json")
    comparison = json.loads(process.stdout)
    aucs = {name: variant["auc"] for name, variant in comparison["variants"].items()}
    card = json.loads((first_day_directory / "model/1/assets.extra/model.json").read_text())
    assert aucs["deepfm"] == pytest.approx(card["valid"]["auc"])
    assert len(set(aucs.values())) == len(comparison["differences"]) == 3
    assert comparison["differences"][0]["auc"] == pytest.approx(aucs["deepfm"] - aucs["fm"])


@pytest.mark.parametrize(
    ("auc_delta", "verdict"),
    [(0.001, "not significant"), (0.01, "DeepFM ranks"), (-0.01, "FM alone ranks")],
)
def test_the_verdict_names_a_variant_only_if_the_interval_excludes_zero(auc_delta, verdict):
    estimate = Estimate(auc_delta, np.array([0.002]))
    assert verdict in describe_difference(("deepfm", "fm"), estimate, estimate).verdict


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_tensorflow(command):
    process = wait_for_process(start_command(command, "--help", before=BLOCK_TENSORFLOW_IMPORT))
    assert process.returncode == 0 and f"python -m pipeline.{command}" in process.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("train_export --config {0}/typo.toml --export-dir {0}/new", "'label'"),
        ("train_export --train {0}/day0.csv --label clik --export-dir {0}/new", "mean 'click'"),
        ("compare --train {0}/day0.csv --label clik", "mean 'click'"),
        ("predict --model {0}/live --data {0}/day0.csv --out {0}/x.xlsx", ".csv or .parquet"),
        ("evaluate --model {0} --data {0}/day0.csv", "no model in {0}"),
    ],
)
def test_a_user_error_is_reported_before_tensorflow_is_imported(
    first_day_directory, live_export, tmp_path, command_line, expected_text
):
    shutil.copy(first_day_directory / "day0.csv", tmp_path)
    (tmp_path / "typo.toml").write_text("lable = 'click'")
    arguments = [argument.format(tmp_path) for argument in command_line.split()]
    process = wait_for_process(start_command(*arguments, before=BLOCK_TENSORFLOW_IMPORT))
    assert process.returncode == USER_ERROR_EXIT_CODE
    (message,) = process.stderr.splitlines()
    assert expected_text.format(tmp_path) in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "exit_code", "expected_names"),
    [
        ("train_export --train absent.csv", 1, ["absent.csv"]),
        ("train_export --valid day0.csv", 1, ["--train"]),
        ("train_export --train day0.csv --test day0.csv", 1, ["day0.csv", "--train"]),
        ("train_export --train day0.csv --export-dir day0.csv", 1, ["day0.csv", "--export-dir"]),
        ("train_export --train day0.csv --export-dir live/1", 1, ["live/1", "--export-dir"]),
        ("train_export --train day0.csv --temp-dir day0.csv/x", 1, ["day0.csv/x", "--temp-dir"]),
        ("train_export --feature-index absent", 1, ["absent"]),
        ("train_export --seed -1", 1, ["training.seed"]),
        ("train_export --keep-versions 0", 2, ["--keep-versions", "1 or more"]),
        ("evaluate --data day0.csv --negative-keep-rate 2", 2, ["--negative-keep-rate", "most 1"]),
        ("predict --model live --data day0.csv --out day0.csv", 1, ["day0.csv", "input file"]),
        ("predict --model live --data day0.csv --out x.csv --keep usr", 1, ["'usr'", "'user'"]),
        (
            "predict --model live --data day0.csv --out x.csv --keep probability",
            1,
            ["--keep", "probability"],
        ),
        ("versions list --to 1", 2, ["--to", "rollback"]),
    ],
)
def test_an_invalid_flag_is_named_in_the_error(
    first_day_directory,
    live_export,
    run_cli,
    monkeypatch,
    tmp_path,
    command_line,
    exit_code,
    expected_names,
):
    shutil.copy(first_day_directory / "day0.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    process = run_cli(*command_line.split())
    assert (process.returncode, process.stdout) == (exit_code, "")
    message = process.stderr.splitlines()[-1]
    assert all(name in message for name in expected_names), message


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["saved_model.pb", "variables/variables.index", "assets.extra/layout.json"]
)
def test_a_corrupt_version_is_named_in_the_error(first_day_directory, live_export, run_cli, file):
    (live_export / "1" / file).write_text("corrupt")
    log_file = first_day_directory / "day0.csv"
    process = run_cli("evaluate", "--model", live_export, "--data", log_file)
    assert process.returncode == USER_ERROR_EXIT_CODE
    (message,) = process.stderr.splitlines()
    assert message.startswith(f"error: {live_export / '1'}")
