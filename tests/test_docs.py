"""The manual's examples run as written, on generated logs, and its links resolve.

A TOML example whose first line is `# NAME.toml` is saved under that name. A command must exit with
0, or with N if its line ends in `# exit code N`.
"""

import ast
import importlib
import re
import shlex
import shutil
import sys
import tomllib
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from pyarrow import csv

import pipeline
from pipeline.config.loader import load_config
from pipeline.config.user_config import UserConfig
from pipeline.export.model_version import ModelVersion
from pipeline.io.demo import generate_demo_items, generate_demo_log
from pipeline.training import hyperparameters
from tests import manual
from tests.ads import censor_late_conversions, generate_ads
from tests.logs import REPOSITORY_ROOT, SMALL_CONFIG_TOML
from tests.serving.servers import Server, run_module, start_server

PAGES = {
    path.relative_to(REPOSITORY_ROOT).as_posix(): path.read_text()
    for path in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
}
TUTORIAL = "docs/tutorial.md"
MULTI_TASK_GUIDE = "docs/guides/multi-task.md"
SIDE_TABLES_GUIDE = "docs/guides/side-tables.md"
LOGGING_BIAS_GUIDE = "docs/guides/logging-bias.md"
PAGES_WITH_DEDICATED_TESTS = TUTORIAL, MULTI_TASK_GUIDE, SIDE_TABLES_GUIDE, LOGGING_BIAS_GUIDE

CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
COMMAND_PATTERN = re.compile(
    r"python -m ((?:pipeline|serving\.client)\b[^#\n]*)(?:# exit code (\d+))?"
)
COMMAND_MODULES = [
    "pipeline.train_export",
    "pipeline.infer_config",
    "pipeline.compare",
    "pipeline.predict",
    "pipeline.evaluate",
    "pipeline.refresh",
    "pipeline.versions",
    "serving.server",
    "serving.client",
]


class PythonExample(NamedTuple):
    code: str


class CommandExample(NamedTuple):
    arguments: list[str]  # those after `python -m`
    exit_code: int


class ConfigExample(NamedTuple):
    file_name: str
    text: str


def parse_examples(page):
    """Return the runnable examples of `page`, in order.

    Installation, Docker, curl and multi-worker commands have their own tests.
    """
    examples = []
    for language, code in CODE_BLOCK_PATTERN.findall(PAGES[page]):
        if language == "python":
            examples.append(PythonExample(code))
        elif language == "toml" and (match := re.match(r"# (\S+\.toml)\n", code)):
            examples.append(ConfigExample(match[1], code))
        elif language == "sh" and "TF_CONFIG" not in code:
            for command_line, exit_code in COMMAND_PATTERN.findall(code):
                examples.append(CommandExample(shlex.split(command_line), int(exit_code or 0)))
    return examples


def parse_last_line(stdout):
    return ast.literal_eval(stdout.splitlines()[-1])


def get_section(page, heading):
    """Return the text of `page` between `heading` and the next heading."""
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", PAGES[page], re.S | re.M)[1]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", PAGES[page]), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_relative_links(page):
    """Return each relative link of `page` as (path from the repository root, anchor)."""
    links = []
    for url in re.findall(r"\]\(([^):]+)\)", CODE_BLOCK_PATTERN.sub("", PAGES[page])):
        relative_path, _, anchor = url.partition("#")
        target = (
            (REPOSITORY_ROOT / page).parent / relative_path
            if relative_path
            else REPOSITORY_ROOT / page
        )
        links.append((target.resolve().relative_to(REPOSITORY_ROOT.resolve()).as_posix(), anchor))
    return links


@contextmanager
def serve_export_directory(export_directory, log_path):
    """Run the development server on `export_directory` itself, so that it sees new versions."""
    server = Server("local", export_directory, log_path, export_directory)
    flags = ["--port=0", f"--model_base_path={export_directory}"]
    with server.run_process([sys.executable, "-m", "serving.server", *flags]):
        server.address = server.wait_for_log(r"127\.0\.0\.1:\d+")[0]
        yield server


@pytest.fixture(scope="module")
def demo_server_address(demo_export, tmp_path_factory):
    with start_server("local", tmp_path_factory.mktemp("server"), demo_export) as server:
        yield server.address


@pytest.fixture
def export_directory(tmp_path):
    """The default export directory of an example that runs in `tmp_path`."""
    return tmp_path / "models/deepfm"


@pytest.fixture
def run_example(run_cli, capfd, monkeypatch, tmp_path):
    """A function that runs one example in `tmp_path` and returns its stdout.

    Pipeline commands run in this process, because importing TensorFlow would dominate their time.
    """
    monkeypatch.chdir(tmp_path)

    def run_example(example, server_address=""):
        match example:
            case PythonExample(code):
                exec(code.replace("localhost:8500", server_address), {})
                return capfd.readouterr().out
            case ConfigExample(file_name, text):
                (tmp_path / file_name).write_text(text)
                return ""
            case CommandExample([*arguments, ">", file_name], exit_code):
                stdout = run_example(CommandExample(arguments, exit_code), server_address)
                (tmp_path / file_name).write_text(stdout)
                return ""
            case CommandExample(["serving.client", *flags]):
                flags = ["--server", server_address, *flags]
                process = run_module("serving.client", *flags, cwd=tmp_path)
            case CommandExample([module, *flags]):
                process = run_cli(module.removeprefix("pipeline."), *flags)
        assert process.returncode == example.exit_code, f"{example}\n{process.stderr}"
        return process.stdout

    return run_example


@pytest.mark.slow
def test_tutorial_runs_from_start_to_end(run_example, export_directory, tmp_path):
    generate, train, call, retrain, evaluate, reject, roll_back, list_versions = parse_examples(
        TUTORIAL
    )
    run_example(generate)
    run_example(train)
    assert (export_directory / "1/assets.extra/report.html").is_file()

    with serve_export_directory(export_directory, tmp_path / "server.log") as server:
        first_scores = parse_last_line(run_example(call, server.address))
        cheap_score, expensive_score, oov_score = first_scores
        assert cheap_score > expensive_score and 0 < oov_score < 1

        run_example(retrain)
        server.wait_for_version(2)
        run_example(evaluate)

        run_example(reject)
        assert (export_directory / "refused/1").is_dir()
        assert ModelVersion.from_path(export_directory).number == 2

        run_example(roll_back)
        run_example(list_versions)
        server.wait_for_version(1)
        assert parse_last_line(run_example(call, server.address)) == first_scores


@pytest.mark.slow
@pytest.mark.extended
def test_multi_task_guide_ranks_by_expected_revenue(run_example, export_directory, tmp_path):
    impressions = generate_ads(range(6), 10_000)
    log = censor_late_conversions(impressions).drop(columns=["like", "bid"])
    log.to_csv(tmp_path / "impressions.csv", index=False)
    impressions[["ad", "bid"]].drop_duplicates().to_csv(tmp_path / "ads.csv", index=False)
    save_config, train, call = parse_examples(MULTI_TASK_GUIDE)
    run_example(save_config)
    run_example(train)
    with serve_export_directory(export_directory, tmp_path / "server.log") as server:
        served_revenues = parse_last_line(run_example(call, server.address))

    true_means = impressions.groupby("ad")[["PURCHASE", "ORDER_VALUE"]].mean()
    assert next(iter(served_revenues)) == true_means["ORDER_VALUE"].idxmax()
    assert set(served_revenues) <= set(true_means["ORDER_VALUE"].nlargest(4).index)

    for ad, served_revenue in served_revenues.items():
        ad_rows = log[log["ad"] == ad]
        request = ad_rows[:1].assign(site="s1", shown="2024-01-07 12:00")
        expected_revenue = pipeline.score(request, output="order_value")[0]
        assert served_revenue == pytest.approx(expected_revenue, rel=1e-5)

        # Averaging the predictions over the ad's impressions cancels the fitted site and hour
        # effects, which leaves the sampling error of the ad's mean revenue. One impression earns
        # Bernoulli(p) * value * lognormal(sigma = 0.8), with relative variance
        # exp(sigma^2) / p - 1. The mean is over the n impressions whose 2-day attribution window
        # has elapsed (4 of 6 days) and that the gate does not hold out (95%).
        purchase_rate, true_revenue = true_means.loc[ad]
        labelled_row_count = len(ad_rows) * 4 / 6 * 0.95
        relative_standard_error = np.sqrt((np.exp(0.8**2) / purchase_rate - 1) / labelled_row_count)
        mean_prediction = pipeline.score(ad_rows, output="order_value").mean()
        assert mean_prediction == pytest.approx(true_revenue, rel=3 * relative_standard_error)


@pytest.mark.slow
def test_side_tables_guide_retrieves_and_refreshes(run_example, export_directory, tmp_path):
    csv.write_csv(
        generate_demo_log(3000).select(["click", "user_id", "item_id"]), tmp_path / "shown.csv"
    )
    csv.write_csv(generate_demo_items()[:190], tmp_path / "items.csv")
    csv.write_csv(generate_demo_items(), tmp_path / "items-today.csv")
    train, call, refresh = parse_examples(SIDE_TABLES_GUIDE)
    run_example(train)
    with serve_export_directory(export_directory, tmp_path / "server.log") as server:
        top_ids = parse_last_line(run_example(call, server.address))
    run_example(refresh)

    stars = generate_demo_items().to_pandas().set_index("item_id")["stars"]
    assert len(top_ids) == 3 and stars[top_ids].mean() > stars.mean()
    assert ModelVersion.from_path(export_directory).card.tables["items"].keys == 200


@pytest.mark.slow
def test_logging_bias_guide_serves_the_unsampled_rate_without_the_position(run_example, tmp_path):
    rng = np.random.default_rng(0)
    log = generate_demo_log(20_000).select(["click", "user_id", "item_id"]).to_pandas()
    log["slot"] = rng.integers(5, size=len(log))
    log["click"] *= rng.random(len(log)) < 1 / (1 + log["slot"])
    is_retained = (log["click"] == 1) | (rng.random(len(log)) < 0.1)
    log[is_retained].to_csv(tmp_path / "sampled.csv", index=False)
    for example in parse_examples(LOGGING_BIAS_GUIDE):
        run_example(example)

    scores = pipeline.score(log.drop(columns="slot"))
    np.testing.assert_array_equal(pipeline.score(log), scores)
    # The error is that of the count of retained negatives: about sqrt(0.9 / count).
    tolerance = 3 * np.sqrt(0.9 / (is_retained & (log["click"] == 0)).sum())
    assert scores.mean() == pytest.approx(log["click"].mean(), rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if parse_examples(page) and page not in PAGES_WITH_DEDICATED_TESTS],
)
def test_page_examples_run(
    page, run_example, demo_server_address, demo_export, export_directory, tmp_path, monkeypatch
):
    # Examples without a config would train for up to 2,000 steps.
    monkeypatch.setattr(hyperparameters, "_MAX_EPOCHS", 2)
    monkeypatch.setattr(hyperparameters, "_MIN_STEP_LIMIT", 0)
    (tmp_path / "logs").mkdir()
    for seed, file_name in enumerate(["clicks.csv", "day2.csv", "logs/today.csv", "day3.csv"]):
        csv.write_csv(generate_demo_log(6000, seed), tmp_path / file_name)
    (tmp_path / "model.toml").write_text('label = "click"' + SMALL_CONFIG_TOML)
    for version in "123":
        shutil.copytree(demo_export / "1", export_directory / version)
    for example in parse_examples(page):
        run_example(example, demo_server_address)


def test_config_examples_are_valid():
    config_texts = [
        code
        for text in PAGES.values()
        for language, code in CODE_BLOCK_PATTERN.findall(text)
        if language == "toml"
    ]
    assert len(config_texts) >= 3
    for config_text in config_texts:
        assert load_config(tomllib.loads(config_text)) != UserConfig()


def test_every_config_key_is_documented():
    assert manual.render_settings_page() == manual.CONFIGURATION_PAGE.read_text(), (
        "The key tables are out of date. Run `python -m tests.manual`."
    )
    for config_class in manual.SECTIONS.values():
        for key, field in config_class.model_fields.items():
            assert field.description or f"`[{key}" in "".join(manual.SECTIONS), key


@pytest.mark.parametrize("module", COMMAND_MODULES)
def test_help_and_manual_list_the_same_flags(module, monkeypatch, capsys):
    def find_flags(text):
        return set(re.findall(r"--[a-z][-\w]+", text))

    monkeypatch.setattr(sys, "argv", [module, "--help"])
    with pytest.raises(SystemExit):
        importlib.import_module(f"{module}.__main__" if "serving" in module else module).main()
    usage = capsys.readouterr().out.partition("\n\n")[0]

    commands_page = "docs/reference/commands.md"
    documentation = re.search(rf"^\| `{module}` .*", PAGES[commands_page], re.M)[0]
    if "the data flags" in documentation:
        documentation += get_section(commands_page, "Data flags")
    if "client options" in documentation:
        documentation += get_section("docs/reference/python-api.md", "Client options")
    assert find_flags(usage) == find_flags(documentation)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in list_relative_links(page):
        assert (REPOSITORY_ROOT / target).exists(), f"{page} links to the missing file {target}"
        assert not anchor or anchor in list_anchors(target), f"{target} has no anchor #{anchor}"


def test_readme_links_to_every_page():
    linked_pages = {target for target, _ in list_relative_links("README.md")}
    assert PAGES.keys() - linked_pages == {"README.md"}
