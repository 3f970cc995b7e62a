import copy
import html
import itertools
import json
import os
import re
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest

import pipeline
from pipeline.common.checks import Check, CheckResult
from pipeline.common.statistics import WeightedLabels
from pipeline.config.model_card import BaselineComparison, FeatureInteraction, ModelCard
from pipeline.evaluation.metrics import compute_binary_metrics
from pipeline.evaluation.report.page import render_report
from pipeline.evaluation.report.plots import Axis
from pipeline.evaluation.summary import describe_negative_sampling, get_feature_type_name
from pipeline.export.model_version import ModelVersion
from pipeline.io.demo import DEMO_CONFIG, generate_demo_log
from tests.serving.servers import start_server

SPECIAL_NAMES = [
    "<script>document.title='x'</script>",
    '"><img src=x>',
    "</pre></title>&amp;{{ 7 * 7 }}",
    "it's $(echo a) `echo b` \\n !!",
    "用户 编号😀",
    "a\nEND\r\tb\u202e\xa0",
    "long" * 100,
    "class",
]


@pytest.fixture
def card(demo_export):
    return read_card(demo_export)


def read_card(export):
    return ModelCard.model_validate_json((export / "1/assets.extra/model.json").read_bytes())


def replace_fields(model, **changes):
    """Return a validated copy of the pydantic `model` with `changes` applied."""
    return type(model)(**dict(model) | changes)


def extract_text(page, section=None):
    """Return the visible text of `page`, or of its section with the id `section`."""
    if section:
        page = re.search(f'<section id="{section}">.*?</section>', page, re.S)[0]
    spaced = re.sub("</(td|dt)>|<small>", " ", page)
    return " ".join(html.unescape(re.sub("<[^>]*>", "", spaced)).split())


def extract_examples(page, language):
    examples = re.findall(f'<pre class="{language}">(.*?)</pre>', page, re.S)
    return [html.unescape(example) for example in examples]


def rename_features(card, names):
    """Return a copy of `card` with the features `names`, which also fill every other text field."""
    source_names = dict(zip(names, itertools.cycle(card.columns), strict=False))
    card = copy.deepcopy(card)
    card.config = card.config.replace(
        columns={name: card.config.columns[source] for name, source in source_names.items()},
        label=f"{names[2]} label",
        positive=names[0],
        group=names[1],
        weight=f"{names[6]} weight",
    )
    card.columns = {
        name: replace_fields(card.columns[source], reason=name)
        for name, source in source_names.items()
    }
    card.calibration = {card.config.label: card.calibration["click"]}
    card.left_out = {name: name for name in names[:8]}
    card.pairs = [FeatureInteraction(columns=(name, names[6]), strength=1) for name in names[:8]]
    card.files[0].name = names[1] + names[6]
    card.valid.gauc = 0.6
    return card


def make_comparison(auc=0, relative_logloss=0, paired_rows=1234):
    return BaselineComparison(
        live_version=6,
        paired_rows=paired_rows,
        auc=auc,
        auc_standard_error=0.001,
        relative_logloss=relative_logloss,
        relative_logloss_standard_error=0.001,
    )


def make_metrics(positive_rate, scores, negative_keep_rate=1):
    """Return the metrics of `scores`, of which the first `positive_rate` are of positives."""
    labels = np.arange(len(scores)) < positive_rate * len(scores)
    weights = np.where(labels, 1, 1 / negative_keep_rate)
    targets = WeightedLabels(labels, weights, None, negative_keep_rate)
    return compute_binary_metrics(targets, np.array(scores))


@pytest.mark.slow
def test_exported_report_shows_the_metrics_in_the_model_card(demo_export, card):
    page = (demo_export / "1/assets.extra/report.html").read_text("utf-8")
    assert page == render_report(card, ModelVersion(demo_export / "1").read_check_results())
    page = render_report(card)
    order = ["quality", "calibration", "training", "importance", "features", "serving"]
    assert re.findall(r'<section id="(\w+)"', page) == order

    valid, quality = card.valid, extract_text(page, "quality")
    low, high = valid.auc_interval
    assert f"AUC {valid.auc:.4f} 95% interval: {low:.4f} to {high:.4f}" in quality
    assert (
        f"Log loss {valid.logloss:.4f} Normalized entropy: {valid.relative_logloss:.3f}" in quality
    )
    assert "also trained on them" in quality and describe_negative_sampling(1) in quality
    assert f"calibration ratio of {valid.mean_over_observed:.3f}" in extract_text(
        page, "calibration"
    )
    lifts = [
        f"{decile.observed_rate / valid.observed_rate:.2f}" for decile in reversed(valid.deciles)
    ]
    assert re.findall("<title>([0-9.]+)×", page) == lifts
    assert f"epoch {card.settings.epochs:g}" in extract_text(page, "training")
    for name, column in card.columns.items():
        assert f"{name} {column.importance:.4f}" in extract_text(page, "importance")
        feature = card.config.columns[name]
        type_text = f"{get_feature_type_name(feature)} {feature.describe_type()}"
        assert f"{name} {type_text} {column.reason} {column.distinct:,}" in extract_text(
            page, "features"
        )
    for pair in card.pairs:
        assert f"{' × '.join(pair.columns)} {pair.strength:.4f}" in extract_text(page, "importance")


@pytest.mark.slow
@pytest.mark.parametrize("version", [0, 7])
def test_report_shows_failed_checks_first_and_whether_they_were_accepted(card, version):
    results = [
        CheckResult(Check.EXPORT_PARITY, True, "the export matches"),
        CheckResult(Check.CALIBRATION_SHIFT, False, "'<b>' has doubled", 2.0, 1.25),
    ]
    text = extract_text(render_report(replace_fields(card, version=version), results), "gate")
    assert re.search(
        r"1 of 2 checks failed.*calibration_shift 2 1.25 '<b>' has doubled.*export_parity - - the",
        text,
    )
    assert ("--accept" in text) == bool(version)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"change": make_comparison(auc=0.0019)}, "+0.0019 ± 0.0020 (not significant)"),
        ({"change": make_comparison(auc=0.0021)}, "+0.0021 ± 0.0020 (significantly better)"),
        ({"change": make_comparison(auc=-0.01)}, "-0.0100 ± 0.0020 (significantly worse)"),
        (
            {"change": make_comparison(relative_logloss=0.01)},
            "entropy by +0.0100 ± 0.0020 (significantly worse",
        ),
        ({"change": make_comparison(paired_rows=0)}, "compares their recorded metrics"),
        ({"version": 0}, "The gate rejected this model"),
        ({"test": make_metrics(0.5, [0.9] * 50 + [0.1] * 50)}, "On 100 test rows"),
        ({"test": make_metrics(0, [0.1, 0.2])}, "On 2,000 validation rows"),
        ({"valid": make_metrics(0, [0.1, 0.2])}, "all of one class"),
        (
            {"valid": make_metrics(0.5, [0.5] * 100)},
            "does not rank significantly better than random",
        ),
        ({"valid": make_metrics(0.5, [0.5] * 100)}, "fewer than ten bins"),
        ({"valid": make_metrics(0.002, [0.0025] * 2000)}, "0.25% and the observed rate is 0.2%,"),
        ({"valid": make_metrics(0.002, [0.0025] * 2000)}, "is within sampling error"),
        ({"valid": make_metrics(0.002, [0.0025] * 200_000)}, "25.0% too high"),
        ({"valid": make_metrics(0.5, [0.1] * 100, 0.1)}, "keep rate of 0.1"),
    ],
)
def test_report_interprets_the_metrics(card, fields, expected_text):
    assert expected_text in extract_text(render_report(replace_fields(card, **fields)))


@pytest.mark.slow
def test_report_of_an_mlp_with_one_evaluation_and_no_important_feature(card):
    card.config = card.config.replace(model=card.config.model.replace(variant="deep"))
    card.pairs = []
    card.curve = card.curve[:1]
    card.held_out = False
    card.settings.epochs = card.curve[0].epochs
    for column in card.columns.values():
        column.importance = 0
    text = extract_text(render_report(card))
    assert "no pairwise interactions" in text and "No single feature" in text
    assert "at the last evaluation" in text
    assert "also trained on them" not in text


@pytest.mark.parametrize("values", [[0], [0.7], [0, 0.0021], [0.4381, 0.4382], [0, 1], [0, 137]])
def test_axis_encloses_its_values_and_has_distinct_tick_labels(values):
    axis = Axis.from_values("", values)
    assert all(0 <= axis.to_percent(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) == len(set(map(axis.format_tick, axis.ticks))) <= 7


@pytest.mark.slow
def test_names_from_the_data_are_escaped(card):
    page = render_report(rename_features(card, SPECIAL_NAMES))
    plain = render_report(rename_features(card, list("abcdefgh")))
    assert re.findall(r"</?\w+", page) == re.findall(r"</?\w+", plain)
    assert page.replace("\n", "").isprintable()
    for name in (*SPECIAL_NAMES[:5], r"a\nEND\r\tb\u202e\xa0"):
        assert name in extract_text(page, "features")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_report_loads_no_resources_and_does_not_overflow_a_phone_screen(card, tmp_path):
    card.test, card.change = card.valid, make_comparison()
    wide_card = rename_features(
        card, SPECIAL_NAMES + [f"column {number}" for number in range(1992)]
    )
    # The Content-Security-Policy is removed, because it would hide an attempt to load a resource.
    pages = [
        re.sub("<meta http-equiv[^>]*>", "", render_report(variant))
        for variant in (card, wide_card)
    ]
    faulty = '<img src="/faulty.png"><p style="width: 900px">This shows that the test can fail.'
    # A headless window cannot be as narrow as a phone, but a frame can.
    harness = "".join(
        f'<iframe width="340" srcdoc="{html.escape(page)}"></iframe>' for page in (*pages, faulty)
    )
    harness += """<script>onload = () => document.body.textContent = JSON.stringify(
        Array.from(frames).map(({document: {documentElement: root}, performance}) => [
            root.scrollWidth > root.clientWidth, performance.getEntriesByType("resource").length
        ]))</script>"""
    dom = load_in_browser(f'<meta charset="utf-8">{harness}', tmp_path)
    assert json.loads(extract_text(dom)) == [[False, 0], [False, 0], [True, 1]]


def load_in_browser(page, profile_directory):
    """Return the DOM of `page`. It is served over HTTP, because file requests are not recorded."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode() if self.path == "/" else b"")

    flags = ["--headless", "--dump-dom", "--disable-gpu", "--disable-quic", "--no-first-run"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        command = ["chromium", *flags, f"--user-data-dir={profile_directory}", address]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        server.shutdown()
    return process.stdout


@pytest.fixture(scope="module")
def special_names_export(tmp_path_factory):
    """The demo's features under names that need escaping, a `serve_as` one and a retired input."""
    log, export_directory = generate_demo_log(600), tmp_path_factory.mktemp("special_names")
    log = log.rename_columns(["click", *SPECIAL_NAMES]).append_column("slot", log["gender"])
    columns = dict(zip(SPECIAL_NAMES, DEMO_CONFIG["columns"].values(), strict=True))
    config = {
        "columns": columns | {"slot": {"kind": "index", "size": 3, "serve_as": 0}},
        "retired": {"old_feature": {"kind": "numeric"}},
        "model": {"embedding_dim": 4, "hidden_units": [8]},
        "training": {"epochs": 1, "penalty": 1},
    }
    pipeline.train(log, "click", config=config, export_dir=export_directory)
    return export_directory


@pytest.mark.slow
def test_python_examples_run_against_a_server(special_names_export, tmp_path, capsys):
    examples = extract_examples(render_report(read_card(special_names_export)), "python")
    with start_server("local", tmp_path, special_names_export) as server:
        for example in examples:
            exec(example.replace("localhost:8500", server.address), scope := {})
            scope["client"].close()
    predicted, ranked = (line.strip("[]").split() for line in capsys.readouterr().out.splitlines())
    assert len(ranked) == 2 and float(ranked[0]) == pytest.approx(float(*predicted), abs=1e-5)
    assert "slot" not in "".join(examples)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_curl_examples_run_against_tf_serving(special_names_export, tmp_path):
    with start_server("real", tmp_path, special_names_export) as server:
        responses = [
            subprocess.check_output(
                ["sh", "-c", example.replace("localhost:8501", f"localhost:{server.rest_port}")],
                env=os.environ | {"no_proxy": "localhost"},
                timeout=60,
            )
            for example in extract_examples(render_report(read_card(special_names_export)), "curl")
        ]
    predicted, ranked = (json.loads(response)["outputs"] for response in responses)
    assert len(ranked) == 2 and ranked[:1] == pytest.approx(predicted, abs=1e-5)


@pytest.mark.slow
def test_rank_example_is_omitted_without_context_features(card):
    features = {
        name: feature.replace(context=False) for name, feature in card.config.columns.items()
    }
    card.config = card.config.replace(columns=features)
    assert "rank" not in extract_text(render_report(card), "serving")
