"""The jobs behind the commands and the Python API. Each one calls the stages in order."""

import sys
from importlib.util import find_spec

from pipeline.common.errors import UserError

# The client's distribution ships this package too, without the dependencies of training.
if "tensorflow" not in sys.modules and not find_spec("tensorflow"):
    raise UserError(
        "TensorFlow is not installed, and only the client works without it. "
        "Install deepfm-pipeline: in a clone, `pip install -e .`"
    )
