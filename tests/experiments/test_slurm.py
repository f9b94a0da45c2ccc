"""Through submitit's local executor, which runs the same job script and signals as Slurm's."""

import signal

import psutil
import pytest

from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.launch import slurm
from avalanche_subspace.experiments.launch.sweep import sweep
from tests.experiments.helpers import outcome, run, write_config
from tests.experiments.test_resume import RUN, settings, wait_for

pytest.importorskip("submitit")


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
        sweep(write_config(tmp_path, **settings(tmp_path)), OutputFolder(tmp_path / "out"), cluster="local")
        == 0
    )
    [log] = OutputFolder(tmp_path / "out").slurm_logs.glob("*.err")
    assert "resuming after experience" in log.read_text()
    assert run(tmp_path / "whole", **settings(tmp_path / "whole")) == 0
    assert outcome(tmp_path / RUN) == outcome(tmp_path / "whole" / RUN)


def test_an_unknown_parameter_is_named(tmp_path):
    with pytest.raises(UsageError, match="partiton"):
        slurm.make_executor(OutputFolder(tmp_path), {"partiton": "x"}, "local")
