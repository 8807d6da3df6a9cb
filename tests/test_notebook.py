"""What a notebook and a shell ask of the package."""

import asyncio

import voirdire


def test_a_cell_runs_inside_a_loop_then_displays_and_gives_rows(tmp_path, server):
    import pandas

    async def run_cell():
        voirdire.init(tmp_path)
        return voirdire.calibrate(tmp_path, **server.options)

    result = asyncio.run(run_cell())
    page = result._repr_html_()
    assert "Can this judge be trusted?" in page
    assert "<script" not in page
    frame = pandas.DataFrame(result.rows()).set_index("criterion")
    assert frame.loc["C1", "fn"] == result.criteria["C1"].fn


def test_the_shell_completes_commands_options_and_choices(cli, monkeypatch):
    def list_completions(line):
        monkeypatch.setenv("_VOIRDIRE_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
        return cli().out.split()

    assert list_completions("voirdire re") == ["review", "report"]
    assert list_completions("voirdire agree x.csv --judge-") == ["--judge-column"]
    assert list_completions("voirdire report run --format j") == ["junit", "json"]
