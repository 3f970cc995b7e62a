"""Report an optional dependency that is not installed."""

from importlib.util import find_spec

from pipeline.common.errors import UserError


def require_extra(extra: str, module: str, purpose: str, path: object = None) -> None:
    """Raise `UserError` unless `module`, which `extra` installs for `purpose`, can be imported."""
    if find_spec(module) is None:
        raise UserError(
            f"{f'{path}: ' if path else ''}{purpose} requires the extra `{extra}`. Install it: "
            f"pip install 'deepfm-pipeline[{extra}]', or in a clone, pip install -e '.[{extra}]'",
            path=path,
        )
