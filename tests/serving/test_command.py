import json
import subprocess
import sys

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pipeline
from pipeline.common.errors import ConfigError
from serving.client.__main__ import main
from tests.logs import REPOSITORY_ROOT
from tests.serving.servers import run_module

pytestmark = pytest.mark.slow


@pytest.fixture
def run_client(get_server, demo_export, monkeypatch, capsys):
    """A function that runs the client command in this process, and returns its output."""

    def run_client(*flags, export=demo_export):
        server = get_server("local")
        server.serve_export(export)
        monkeypatch.setattr(sys, "argv", ["client", "--server", server.address, *map(str, flags)])
        capsys.readouterr()
        main()
        return capsys.readouterr()

    return run_client


@pytest.mark.parametrize("module", ["serving.client", "serving.server"])
def test_help_does_not_load_tensorflow(module):
    command = [sys.executable, "-X", "importtime", "-m", module, "--help"]
    process = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True
    )
    assert "--model" in process.stdout
    assert "tensorflow" not in process.stderr


def test_without_rows_the_command_scores_demo_rows_and_logs_one_line(get_server, demo_export):
    server = get_server("local")
    server.serve_export(demo_export)
    process = run_module("serving.client", "--server", server.address)
    [log_line] = process.stderr.splitlines()
    assert "demo rows" in log_line
    header, *rows = (line.split() for line in process.stdout.splitlines())
    assert header[-1] == "probability"
    assert [0 < float(row[-1]) < 1 for row in rows] == [True] * 5


def test_row_flag_takes_an_object_or_a_list(run_client, demo_rows_and_scores):
    frame, expected = demo_rows_and_scores
    rows = json.loads(frame.head(2).to_json(orient="records", date_format="iso"))
    for row_flag, row_count in ((rows[0], 1), (rows, 2)):
        output = run_client("--row", json.dumps(row_flag)).out.split()
        assert_allclose(list(map(float, output)), expected[:row_count], atol=1e-5)


def test_data_flag_writes_predictions_with_passthrough_columns(
    run_client, demo_rows_and_scores, tmp_path
):
    frame, expected = demo_rows_and_scores
    frame.to_csv(tmp_path / "in.csv", index=False)
    run_client("--data", tmp_path / "in.csv", "--out", tmp_path / "out.csv", "--keep", "item_id")
    written = pd.read_csv(tmp_path / "out.csv")
    assert list(written.item_id) == list(frame.item_id)
    assert_allclose(written.probability, expected, atol=1e-5)


def test_invalid_flags_are_rejected(run_client):
    with pytest.raises(ConfigError) as error:
        run_client("--row", "{price: 1}")
    assert error.value.setting == "--row"
    with pytest.raises(SystemExit) as error:
        run_client("--data", "in.csv")
    assert error.value.code == 2


def test_without_rows_a_non_demo_model_scores_a_row_of_missing_values(run_client, shop_export):
    output = run_client(export=shop_export)
    row = json.loads(output.err.splitlines()[-1])
    assert row == {"User ID": None, "item-id": None, "tags": None, "price": None}
    expected = pipeline.score(pd.DataFrame([row]), model=shop_export)
    assert_allclose(float(output.out), expected, atol=1e-5)
