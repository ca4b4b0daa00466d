import pytest

from thinkcap.client.progress import progress_bar


def count(capsys, terminal, monkeypatch, **options):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("prompts", 1000, **options) as advance:
        print("the caller's own")
        for _ in range(1000 - options.get("done", 0)):
            advance()
    out, err = capsys.readouterr()
    assert out == "the caller's own\n"
    return err


def test_a_log_gets_a_line_for_each_percent(capsys, monkeypatch):
    assert count(capsys, False, monkeypatch, done=975) == "980/1000 prompts\n990/1000 prompts\n1000/1000 prompts\n"


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    err = count(capsys, True, monkeypatch)
    assert ("1000/1000" in err, err.count("\n")) == (True, 1)


@pytest.mark.parametrize("terminal", [False, True])
def test_it_can_be_hidden(capsys, monkeypatch, terminal):
    assert count(capsys, terminal, monkeypatch, shown=False) == ""


def test_with_no_total_a_log_gets_fewer_lines_as_the_count_grows(capsys):
    with progress_bar("prompts", None, done=975) as advance:
        for _ in range(250):
            advance()
    assert capsys.readouterr().err.split(" prompts\n") == ["980/?", "990/?", "1000/?", "1100/?", "1200/?", ""]
