import pytest

from pipeline.common.errors import DataError
from pipeline.io.readers import streams
from tests.reading import read_text_columns


def test_json_keys_may_be_absent_nested_or_of_mixed_type(write_file):
    path = write_file(
        '{"id": 1234567890123456789, "user": {"age": 7.0}}\n\n{"id": 0.5}\n{"id": "007"}'
    )
    assert read_text_columns(path) == {
        "id": ["1234567890123456789", "0.5", "007"],
        "user.age": ["7", None, None],
    }


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ('{"a": 1}\n{"a": 2', 2, "JSON"),
        ('{"a": 1}\n[2]', 2, "JSON"),
        ('{"a": 1, "a": 2}', 1, "key 'a'"),
        ('[{"a": 1}]', None, "JSON Lines"),
    ],
)
def test_invalid_json_is_rejected_with_its_line(write_file, text, line, message):
    with pytest.raises(DataError, match=message) as raised:
        read_text_columns(write_file(text))
    assert raised.value.line == line


def test_an_invalid_byte_matters_only_in_a_requested_key(write_file):
    path = write_file(b'{"a": 1, "b": ["x"]}\n{"a": 2, "b": ["\xff"]}\n')
    assert read_text_columns(path, columns=["a"]) == {"a": ["1", "2"]}
    with pytest.raises(DataError) as raised:
        read_text_columns(path)
    assert (raised.value.line, raised.value.column) == (2, "b")


def test_a_key_may_first_appear_in_a_later_block(write_file, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_CHARACTERS", 4)
    assert read_text_columns(write_file('{"a": 1}\n{"a": 1, "b": 2}\n')) == {
        "a": ["1", "1"],
        "b": [None, "2"],
    }
