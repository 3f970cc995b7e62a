"""Train DeepFM on a log, and publish it as the next version in an export directory."""

import argparse
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli.flags import (
    add_data_flags,
    add_json_flag,
    add_publishing_flags,
    resolve_data_flags,
)
from pipeline.cli.rejection import report_rejection
from pipeline.common import command, console
from pipeline.config.loader import DEFAULT_EXPORT_DIR
from pipeline.export.paths import REPORT_FILE
from serving import DEFAULT_MODEL, get_staged_model_name

if TYPE_CHECKING:
    from pipeline.jobs.options import Published

_JSON_CARD_FIELDS = {"valid", "test", "held_out", "validated_version", "change", "settings", "run"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.train_export", description=__doc__)
    add_data_flags(parser)
    add_publishing_flags(parser)
    parser.add_argument(
        "--warm-start", action="store_true", help="continue from the live version on new rows"
    )
    add_json_flag(parser)
    flags = parser.parse_args()
    inputs, config = resolve_data_flags(flags)

    from pipeline.jobs.options import RunOptions, parse_accepted_checks
    from pipeline.jobs.train import train_and_publish

    options = RunOptions(
        export_dir=flags.export_dir,
        temp_dir=flags.temp_dir,
        warm_start=flags.warm_start,
        force=flags.force,
        keep_versions=flags.keep_versions,
        stage=flags.stage,
        accept=parse_accepted_checks(flags.accept),
    )
    with report_rejection(flags.json):
        published = train_and_publish(inputs, config, options)
    if flags.json:
        _print_json(published, flags.stage)
    elif not published.is_new:
        console.print_result(
            f"Nothing changed. Version {published.version} stays live: {published.path}"
        )
    else:
        _print_summary(published, flags.export_dir, flags.stage)


def _print_json(published: Published, stage: bool) -> None:
    """Print the result of `--json`: the version, its checks and the main fields of its card."""
    result = published.to_json(stage) | {"rows": published.rows and published.rows.model_dump()}
    if published.card:
        result |= published.card.model_dump(mode="json", include=_JSON_CARD_FIELDS)
    print(json.dumps(result))


def _print_summary(published: Published, export_dir: Path, stage: bool) -> None:
    """Print the metrics and the commands that serve and call the model, on the chief only."""
    from pipeline.evaluation.summary import show_card, show_published

    if not published.card:
        return
    show_card(published.card)
    console.print_result()
    show_published(published.version, published.path, export_dir)
    if export_dir == DEFAULT_EXPORT_DIR:
        serve_command = "docker compose up, or python -m serving.server"
    else:
        serve_command = f"python -m serving.server --model_base_path {shlex.quote(str(export_dir))}"
    model_flag = f" --model {get_staged_model_name(DEFAULT_MODEL)}" if stage else ""
    console.print_result(f"Report:   {published.path / REPORT_FILE}")
    console.print_result(f"Serve it: {serve_command}")
    console.print_result(f"Call it:  python -m serving.client{model_flag}")


if __name__ == "__main__":
    command.run_command(main)
