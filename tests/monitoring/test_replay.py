"""The benchmark that replays a logged run."""

import numpy as np
import pytest

from benchmarks import replay


@pytest.mark.slow
def test_a_spike_that_a_fixed_limit_lets_through(tmp_path, capsys):
    norms = np.full(300, 0.2)
    norms[[200, 250]] = 0.9, np.nan
    rows = [f"{norm},x,{step},3.0" for step, norm in enumerate(norms, 1)]
    path = tmp_path / "run.csv"
    path.write_text("\r\n".join(["Norm,note, step ,loss", *rows, ",,,"]), "utf-8-sig")
    replay.main([str(path), "--plot", str(tmp_path / "plot.png")])
    out = capsys.readouterr().out
    assert "| `clip_by_global_norm(1.0)` | 0 (0.0%) | 0 | 2 |" in out
    assert "| `clip_by_global_norm(0.2)` | 1 (0.3%) | 1 | 1 |" in out
    assert "| `zclip()` | 1 (0.3%) | 1 | 1 |" in out
    assert "| `skip_bad_steps(...)` | 2 (0.7%) | 2 | 0 |" in out
    assert "step 1 of the file" in out
    assert "300 steps, 1 not finite, 2 incidents" in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1 must name the columns"),
        (b"step;loss;norm\n0;1;1", "line 1 .* commas"),
        (b"step,loss,norm\n", "no row"),
        (b"step,loss,norm\n0,1,1\n1,1", "line 3: the norm '' is no number"),
        (b"step,loss,norm\n0,1,5,0,3", "line 2 has more values"),
        (b"step,loss,norm\n0,1,-1", "line 2: the norm '-1' is negative"),
        (b"step,loss,norm\n0,1,1\n10,1,1", "line 3: step 10 follows step 0"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, cause, tmp_path):
    (path := tmp_path / "run.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        replay.read(path)
