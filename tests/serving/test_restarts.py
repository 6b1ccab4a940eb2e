import re
from types import SimpleNamespace

from serving.hardware import Gpu
from serving.placement import Placement
from serving.replica import StartFailed
from serving.restarts import STABLE_S, Restarts


class Puppet:
    """A replica whose process does what the test says."""

    name = "replica 1"

    def __init__(self, gpu="a"):
        self.launch = SimpleNamespace(placement=Placement((Gpu(gpu, gpu, ""),)))
        self.process = SimpleNamespace(exit_code=1)
        self.starts, self.outcome = 0, "healthy"

    def restart(self):
        self.starts, self.process.exit_code = self.starts + 1, None

    def has_started(self):
        if self.outcome == "fails":
            raise StartFailed("it failed")
        return self.outcome == "healthy"

    def stop_if_weights_changed(self):
        return False

    def exit_report(self, keep_as):
        return "it died"


def test_the_delay_doubles_up_to_a_limit_and_starts_over_after_a_stable_run():
    said, replica = [], Puppet()
    restarts = Restarts([replica], SimpleNamespace(say=said.append))

    def delays():
        return list(map(int, re.findall(r"in (\d+) s", " ".join(said))))

    replica.outcome = "fails"
    for now_s in range(200):
        restarts.step(now_s)
    assert delays() == [1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert replica.starts == 8

    replica.outcome = "healthy"
    for now_s, served_s, delay_s in [(1000, 5, 60), (2000, STABLE_S, 1)]:
        restarts.step(now_s)
        restarts.step(now_s)
        assert said[-1] == "Replica 1 is back"
        replica.process.exit_code = 1
        restarts.step(now_s + served_s)
        assert delays()[-1] == delay_s


def test_replicas_on_one_gpu_restart_one_after_the_other():
    replicas = [Puppet("a"), Puppet("a"), Puppet("b")]
    restarts = Restarts(replicas, SimpleNamespace(say=print))
    for replica in replicas:
        replica.outcome = "loading"
    for now_s in range(10):
        restarts.step(now_s)
    assert [replica.starts for replica in replicas] == [1, 0, 1]
    replicas[0].outcome = "healthy"
    restarts.step(10)
    assert [replica.starts for replica in replicas] == [1, 1, 1]
