from pymoe.terminal.display import table


def test_wide_and_combining_characters_are_aligned():
    rows = [("通义千问", 1), ("cafe\u0301", 22), ("", "")]
    assert table(("model", "n"), rows) == "model     n\n通义千问  1\ncafe\u0301      22\n"


def test_cells_stay_whole_and_plain(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    name = "[bold]:smile: " * 50
    assert table(("", ""), [(name, "\x1b[2J\n")]).split("\n")[1:] == [f"{name}  ?[2J?"]
