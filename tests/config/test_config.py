import pytest

from pipeline.common.errors import ConfigError
from pipeline.config.loader import load_config
from pipeline.config.sections import ModelSettings, TrainingSettings


@pytest.mark.parametrize(
    ("text", "setting", "message_terms"),
    [
        ('lable = "y"', None, ["'lable'", "'label'"]),
        ("[training]\nepoch = 3", "training", ["'epoch'", "'epochs'"]),
        ('[columns]\na = { kind = "index" }', "columns.a", ["index", "size"]),
        (
            '[columns]\na = { kind = "numeric", separator = "|" }',
            "columns.a",
            ["separator", "kind"],
        ),
        ("negative_keep_rate = 0", "negative_keep_rate", ["greater than 0"]),
        ('label = "a"\n[columns]\na = {}', None, ["'a'", "label"]),
        ('ignore = ["a"]\n[columns]\na = {}', None, ["'a'", "ignore"]),
        ("label = ", None, ["TOML"]),
    ],
)
def test_invalid_config_raises_an_error_with_the_file_and_setting(
    write_file, text, setting, message_terms
):
    path = write_file(text, "c.toml")
    with pytest.raises(ConfigError) as raised:
        load_config(path)
    assert raised.value.setting == setting
    location, _, reason = str(raised.value).partition(": ")
    assert location == str(path)
    for term in message_terms:
        assert term in reason


def test_flags_override_the_file_key_by_key(tmp_path):
    (tmp_path / "c.toml").write_text('\ufefflabel = "a"\r\n[training]\r\nseed = 1\r\nepochs = 2')
    config = load_config(tmp_path / "c.toml", label="b", group=None, training={"seed": 5})
    assert (config.label, config.training.seed, config.training.epochs) == ("b", 5, 2)


def test_replace_returns_a_copy_and_leaves_defaults_implicit():
    original = TrainingSettings(seed=3)
    changed = original.replace(epochs=2)
    assert changed.get_explicit_settings() == {"seed": 3, "epochs": 2}
    assert original.epochs is None


@pytest.mark.parametrize("changes", [{"embedding_dim": 0}, {"variant": "dcn"}, {"min_count": None}])
def test_replace_validates_fields(changes):
    with pytest.raises(ConfigError) as raised:
        ModelSettings().replace(**changes)
    assert [raised.value.setting] == list(changes)


def test_replace_rejects_an_unknown_key():
    with pytest.raises(ConfigError, match="'embeding_dim'"):
        ModelSettings().replace(embeding_dim=4)


def test_replace_validates_constraints_between_fields():
    config = load_config({"columns": {"price": {}}})
    with pytest.raises(ConfigError, match="'price'"):
        config.replace(ignore=["price"])
