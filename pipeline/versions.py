"""List the versions in an export directory, promote or unstage the staged one, or roll back."""

import argparse
import json
from pathlib import Path

from pipeline.cli.flags import add_export_dir_flag, add_json_flag
from pipeline.common import command, console


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.versions", description=__doc__)
    parser.add_argument("action", choices=["list", "promote", "unstage", "rollback"])
    add_export_dir_flag(parser)
    parser.add_argument(
        "--to", type=int, metavar="N", help="the version to roll back to (default: the previous)"
    )
    add_json_flag(parser)
    flags = parser.parse_args()
    if flags.action != "rollback" and flags.to is not None:
        parser.error("--to applies only to rollback")
    if flags.action != "list" and flags.json:
        parser.error("--json applies only to list")

    from pipeline.jobs.promotion import promote_staged_version
    from pipeline.registry.model_registry import ModelRegistry

    registry = ModelRegistry(flags.export_dir)
    match flags.action:
        case "rollback":
            console.print_result(f"Version {registry.roll_back(flags.to).number} is live again.")
        case "promote":
            console.print_result(f"Version {promote_staged_version(registry).number} is live.")
        case "unstage":
            registry.unstage_version()
        case "list":
            _print_versions(registry.directory, flags.json)


def _print_versions(export_directory: Path, as_json: bool) -> None:
    from pipeline.jobs.version_listing import LISTING_HEADER, list_versions

    listing = list_versions(export_directory)
    if as_json:
        print(json.dumps(listing.model_dump(mode="json")))
    elif listing.versions:
        console.print_table(LISTING_HEADER, [version.format_row() for version in listing.versions])
    else:
        console.print_result(f"There are no versions in {export_directory}.")


if __name__ == "__main__":
    command.run_command(main)
