"""The paths of a model version's files, relative to its directory."""

GRAPH_FILE = "saved_model.pb"
EXTRA_ASSETS_DIRECTORY = "assets.extra"
MODEL_CARD_FILE = f"{EXTRA_ASSETS_DIRECTORY}/model.json"
FEATURE_SPACE_FILE = f"{EXTRA_ASSETS_DIRECTORY}/layout.json"
REPORT_FILE = f"{EXTRA_ASSETS_DIRECTORY}/report.html"
VALIDATION_FILE = f"{EXTRA_ASSETS_DIRECTORY}/validation.json"
WARMUP_FILE = f"{EXTRA_ASSETS_DIRECTORY}/tf_serving_warmup_requests"  # TF Serving fixes this name.
