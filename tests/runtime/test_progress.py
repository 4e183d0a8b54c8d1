from nnunet_mlm.runtime.progress import track_progress


def test_a_redirected_log_gets_the_start_and_the_remaining_time(caplog, monkeypatch):
    times = iter([0, 20, 40, 60, 80])
    monkeypatch.setattr("nnunet_mlm.runtime.progress.monotonic", lambda: next(times))
    assert list(track_progress("abcd", "Labeling")) == [*"abcd"]
    assert caplog.messages == ["Labeling: 0/4", "Labeling: 2/4, 0:00:40 left"]
