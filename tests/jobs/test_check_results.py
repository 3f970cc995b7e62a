"""The gate's results in JSON, on the console and in the export, and `--accept`."""

import json
from pathlib import Path

import pytest

from pipeline.common.checks import Check, CheckResult
from pipeline.evaluation.check_summary import build_check_table, describe_rejection
from tests.logs import generate_clicks, write_csv

CHECK_KEYS = {"name", "value", "threshold", "passed", "message"}
REJECTED_EXIT_CODE = 3


@pytest.fixture
def run_training(first_day_directory, live_export, run_cli, tmp_path):
    def run_on_rows(rows, *flags):
        return run_cli(
            "train_export",
            *("--train", write_csv(rows, tmp_path / "log.csv"), "--export-dir", live_export),
            *("--config", first_day_directory / "small.toml", "--json", *flags),
        )

    return run_on_rows


def read_stored_checks(version_path):
    return json.loads(Path(version_path, "assets.extra/validation.json").read_text())


def list_failed_names(checks):
    return sorted({check["name"] for check in checks if not check["passed"]})


@pytest.mark.slow
def test_a_rejected_model_is_published_once_its_failed_checks_are_accepted(run_training):
    rows = generate_clicks(day=1)
    rows.loc[rows.index % 3 > 0, "click"] = 0
    rejected = run_training(rows, "--accept", Check.TABLE_TRUNCATED)
    result = json.loads(rejected.stdout)
    assert (rejected.returncode, result["version"]) == (REJECTED_EXIT_CODE, None)
    assert all(check.keys() == CHECK_KEYS for check in result["checks"])
    assert read_stored_checks(result["path"]) == result["checks"]
    failed_names = list_failed_names(result["checks"])
    assert Check.CALIBRATION_SHIFT in failed_names
    *lines, message = rejected.stderr.splitlines()
    assert sorted({line.split()[0] for line in lines if line.endswith("FAILED")}) == failed_names

    suggested_flags = message[message.index("--accept") :].split()
    accepted = json.loads(run_training(rows, *suggested_flags).stdout)
    assert accepted["version"] == 2
    assert accepted["checks"] == read_stored_checks(accepted["path"]) == result["checks"]


@pytest.mark.slow
def test_a_rejection_before_training_prints_its_check(run_training):
    process = run_training(generate_clicks(day=1).drop(columns="price"))
    result = json.loads(process.stdout)
    assert (process.returncode, result["path"]) == (REJECTED_EXIT_CODE, None)
    assert list_failed_names(result["checks"]) == [Check.INPUT_MISSING]


@pytest.mark.parametrize("name", ["calibration", Check.EXPORT_PARITY])
def test_accept_takes_only_the_name_of_an_overridable_check(run_cli, name):
    process = run_cli("refresh", "--table", "items=items.csv", "--accept", name)
    assert process.returncode == 2 and Check.CALIBRATION_SHIFT in process.stderr


def test_the_table_has_every_failure_and_one_row_for_each_passed_check():
    results = [
        CheckResult(Check.EXPORT_PARITY, True, ""),
        CheckResult(Check.TABLE_TRUNCATED, True, "", 1, 0.8, "users"),
        CheckResult(Check.TABLE_TRUNCATED, True, "", 0.9, 0.8, "items"),
        CheckResult(Check.CALIBRATION_SHIFT, True, "", 1.1, 1.25, "click"),
        CheckResult(Check.CALIBRATION_SHIFT, False, "", 1.5, 1.25, "purchase"),
    ]
    assert build_check_table(results).rows == [
        [Check.CALIBRATION_SHIFT, "purchase", "1.5", "1.25", "FAILED"],
        [Check.EXPORT_PARITY, "-", "-", "-", "passed"],
        [Check.TABLE_TRUNCATED, "all 2", "-", "0.8", "passed"],
    ]


def test_accept_is_not_suggested_if_a_mandatory_check_failed():
    names = Check.CALIBRATION_SHIFT, Check.EXPORT_PARITY
    failures = [CheckResult(name, False, "") for name in names]
    assert "--accept" not in describe_rejection(failures, Path("refused/1"))
