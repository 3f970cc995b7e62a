from pipeline.common import console


def test_control_characters_are_escaped_in_the_header_and_the_rows_of_a_table(capsys):
    console.print_table(["a\x1b[2J"], [["b\x9b"]])
    assert capsys.readouterr().out.split() == ["a\\x1b[2J", "b\\x9b"]
