import numpy as np

from fusedpool.replay.config import Config
from fusedpool.replay.plot import draw
from fusedpool.replay.report import run_replay
from fusedpool.replay.trace import Trace, burst


def lines(figure):
    return {line.get_label().split(":")[0]: line for axes in figure.axes for line in axes.lines}


def test_a_long_timeline_is_thinned_without_losing_a_peak():
    config = Config(model="swa", page_size=4, window=8, window_tokens=80, decode_reserve=False)
    report, timeline = run_replay(burst("8x8x2000"), config, keep_timeline=True)
    drawn = {name: line.get_ydata() for name, line in lines(draw((report, timeline))).items()}
    assert len(drawn["window"]) < report.steps * 0.8
    assert {name: drawn[name].max() for name in ("full", "window")} == report.peak_usage
    assert drawn["running"].max() == report.peak_running
    assert drawn[f"{report.retractions} in all"][-1] == report.retractions > 0


def test_idle_time_is_drawn_empty():
    trace = Trace("two", np.array([0.0, 1000.0]), np.array([8, 8]), np.array([1000, 1000]))
    report, timeline = run_replay(trace, Config(), keep_timeline=True)
    seconds, running = lines(draw((report, timeline)))["running"].get_data()
    assert running[np.searchsorted(seconds, [10, 500, 1010])].tolist() == [1, 0, 1]


def test_two_replays_stand_side_by_side_on_one_scale():
    options = {"model": "swa", "page_size": 4, "window": 8, "window_tokens": 80}
    configs = [Config(decode_reserve=on, **options) for on in (False, True)]
    runs = [run_replay(burst("8x8x200"), config, keep_timeline=True) for config in configs]
    *_, without, with_reserve = draw(*runs).axes
    assert without.lines[0].get_ydata()[-1] == runs[0][0].retractions > with_reserve.lines[0].get_ydata()[-1]
    assert (without.get_ylim(), without.get_xlim()) == (with_reserve.get_ylim(), with_reserve.get_xlim())
    assert without.get_xlim()[1] == max(report.modelled_seconds for report, _ in runs)
