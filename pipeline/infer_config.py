"""Print, as TOML, the config that training would infer from a log."""

import argparse

from pipeline.cli.flags import add_data_flags, resolve_data_flags
from pipeline.common import command


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.infer_config", description=__doc__)
    add_data_flags(parser)
    flags = parser.parse_args()
    inputs, config = resolve_data_flags(flags)

    from pipeline.common.cluster import Cluster
    from pipeline.common.temp_directories import create_temp_directory
    from pipeline.config.toml_writer import to_toml
    from pipeline.datasets.sources import read_log
    from pipeline.jobs.schema import infer_schema

    with create_temp_directory(flags.temp_dir) as temp_directory:
        log = read_log(inputs.train, config, temp_directory, Cluster())
        schema = infer_schema(log, inputs, config)
    print(to_toml(schema.spec), end="")


if __name__ == "__main__":
    command.run_command(main)
