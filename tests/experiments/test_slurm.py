"""Tests of ``--slurm`` through submitit's local executor, which runs the same job script as on Slurm."""

import signal
from unittest.mock import Mock

import psutil
import pytest

from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch import slurm
from avalanche_subspace.experiments.launch.sweep import sweep
from avalanche_subspace.experiments.request import Request
from tests.experiments.helpers import outcome, run, write_config
from tests.experiments.test_resume import RUN, settings, wait_for

pytest.importorskip("submitit")


@pytest.mark.slow
def test_a_pre_empted_job_is_requeued_and_resumes(tmp_path, monkeypatch):
    import submitit

    as_completed = submitit.helpers.as_completed

    def pre_empting(jobs, **options):
        wait_for((tmp_path / RUN / "checkpoint.pt").exists)
        [task] = psutil.Process(int(jobs[0].job_id)).children()
        task.send_signal(signal.SIGUSR2)
        return as_completed(jobs, **options)

    monkeypatch.setattr(submitit.helpers, "as_completed", pre_empting)
    assert (
        sweep(Request(write_config(tmp_path, **settings(tmp_path)), tmp_path / "out", cluster="local")) == []
    )
    [log] = OutputFolder(tmp_path / "out").slurm_logs.glob("*.err")
    assert "resuming after experience" in log.read_text()
    assert run(tmp_path / "whole", **settings(tmp_path / "whole")) == 0
    assert outcome(tmp_path / RUN) == outcome(tmp_path / "whole" / RUN)


def test_an_unknown_parameter_is_named(tmp_path):
    with pytest.raises(UsageError, match="partiton"):
        slurm.make_executor(OutputFolder(tmp_path), {"partiton": "x"}, "local")


def test_a_long_sweep_is_sent_as_several_arrays(monkeypatch):
    sizes = []

    def submit_array(executor, arguments):
        sizes.append(len(arguments))
        return [Mock(job_id=f"{len(sizes)}_{i}", result=lambda a=a: a) for i, a in enumerate(arguments)]

    monkeypatch.setattr(slurm, "_submit_array", submit_array)
    monkeypatch.setattr("submitit.helpers.as_completed", lambda jobs, **_: reversed(jobs))
    outcomes = dict(slurm.submit_each(Mock(), [(index,) for index in range(1002)]))
    assert (sizes, outcomes) == ([1000, 2], {index: (index,) for index in range(1002)})
