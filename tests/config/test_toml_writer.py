import tomllib

from pipeline.config.loader import load_config
from pipeline.config.toml_writer import to_toml


def test_default_settings_are_omitted():
    config = load_config({"label": "y", "columns": {"price": {"kind": "numeric"}}})
    assert to_toml(config) == 'label = "y"\n\n[columns]\nprice = { kind = "numeric" }\n'


def test_any_name_and_separator_round_trips():
    names = ["User ID", "emp.var.rate", "城市", "007", 'a "b"\n', "true"]
    columns = {name: {"kind": "multi", "separator": "\x02"} for name in names}
    config = load_config({"columns": columns, "data": {"separator": "\t"}, "positive": True})
    assert load_config(tomllib.loads(to_toml(config))) == config
