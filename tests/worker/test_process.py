"""What the rest of a program notices of the hook: its threads, signal handlers, ranks, children and memory."""

import glob

import pytest

from tests.helpers import needs_two_cpus
from tests.worker.programs import result, start

pytestmark = pytest.mark.thorough

# It counts the runs of the backend, so that no test passes with the hook switched off.
THREADS = """
import logging, random, threading, time, warnings

model, activation, x = network(), nn.Sequential(nn.Tanh()), torch.randn(16, 2, 4, 4)
done, drawn, faults = threading.Event(), [], []
want = model[4].forward(model[3].forward(model[0].forward(x).relu().flatten(1)))
logging.basicConfig()
warnings.simplefilter("always")

def work():
    torch.set_grad_enabled(False)
    while not done.wait(0.01):
        drawn.append((random.getrandbits(64), torch.randint(2**62, ()).item()))
        logging.getLogger("orders").error("an order failed")
        print("an order was printed", file=sys.stderr)
        try:
            assert activation(x).equal(x.tanh()) and not torch.compiler.is_compiling()
            assert not began.is_set() or (model(x) - want).norm() < 0.05 * want.norm()
        except Exception as error:
            faults.append(repr(error))

random.seed(1), torch.manual_seed(1)
began, thread = threading.Event(), threading.Thread(target=work)
threading.Timer(1, began.set).start(), thread.start()
for rows in (16, 12):
    model(x[:rows])
done.set(), thread.join()
random.seed(1), torch.manual_seed(1)
in_order = drawn == [(random.getrandbits(64), torch.randint(2**62, ()).item()) for _ in drawn]
print(json.dumps([len(drawn), in_order, faults[:3], uses(model) > 0]))
"""


@pytest.mark.parametrize(
    ("backend", "dtype"), [("openvino", "fp32"), ("compile", "fp32"), ("traced", "fp32"), ("ipex_traced", "fp32")]
)
def test_another_thread_draws_logs_and_computes_as_ever_while_a_model_is_prepared(backend, dtype):
    (rounds, in_order, faults, was_fast), said = result(start(THREADS, TUNE_BACKEND=backend, TUNE_DTYPE=dtype))
    assert (in_order, faults, was_fast) == (True, [], True), said
    assert said.count("an order failed") == said.count("an order was printed") == rounds > 10


SIGNALS = """
import random, signal
at_any_speed()

def stop(*_):
    global has_fired
    has_fired = True
    raise RuntimeError("time is up")

signal.signal(signal.SIGALRM, stop)
model, x, stopped, threads = network(), torch.randn(256, 2, 4, 4), 0, torch.get_num_threads()
for delay in (0.3, 3.0, 0, *[random.uniform(0.0005, 0.004) for _ in range(500)]):
    try:
        has_fired = False
        signal.setitimer(signal.ITIMER_REAL, delay)
        # Without a timer, it waits for the conversion, which goes on by itself once it has been interrupted.
        while model(x) is not None and not (has_fired if delay else uses(model)):
            pass
    except RuntimeError as error:
        stopped += str(error) == "time is up"
is_as_it_was = signal.getsignal(signal.SIGALRM) is stop and torch.get_num_threads() == threads
print(json.dumps([stopped, is_as_it_was, uses(model) > 0]))
"""


@needs_two_cpus
def test_an_exception_from_a_signal_handler_always_gets_out():
    assert result(start(SIGNALS, TUNE_BACKEND="openvino"))[0] == [502, True, True]


RANKS = """
import torch.distributed as dist

class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, x):
        total = x.mean()
        dist.all_reduce(total)
        return self.body(x), total

rank, model = int(sys.argv[1]), Summing()
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
totals = [model(torch.full((2 + rank * step, 2, 4, 4), float(step)))[1].item() for step in range(4)]
print(json.dumps([totals, uses(model) > 0]))
"""


def test_a_collective_runs_once_a_call_though_only_one_rank_meets_new_shapes(tmp_path):
    ranks = [
        start(RANKS, str(rank), tmp_path / "meeting", TUNE_CHANNELS_LAST="true", GLOO_SOCKET_IFNAME="lo")
        for rank in (0, 1)
    ]
    assert [result(rank)[0] for rank in ranks] == [[[0, 2, 4, 6], True]] * 2


CHILDREN = """
import multiprocessing, os, subprocess

def has_it():
    return "libjemalloc" in open("/proc/self/maps").read()

def child_has_it(**options):
    return b"libjemalloc" in subprocess.check_output(["cat", "/proc/self/maps"], **options)

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        own = [has_it(), pool.apply(has_it), child_has_it(env=os.environ | {"LOCAL_RANK": "0"})]
    print(json.dumps([own, child_has_it(), os.system("grep -q libjemalloc /proc/self/maps") == 0]))
"""


def test_the_allocator_reaches_the_programs_workers_and_ranks_and_no_other_child():
    library = next(iter(glob.glob("/usr/lib/*/libjemalloc.so.2")), None) or pytest.skip("jemalloc is not installed")
    assert result(start(CHILDREN, LD_PRELOAD=library))[0] == [[True, True, True], False, False]


DROPPED = """
import gc, signal, weakref

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20

sizes, weights = [], []
for _ in range(5):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2048, 5000), nn.ReLU()).eval()
    model(torch.randn(4, 2048))
    assert uses(model)
    weights.append(weakref.ref(model[0].weight))
    del model
    gc.collect()
    sizes.append(resident())
# A runtime that went with its last model must not take the stack for signals along.
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
print(json.dumps([sum(each() is not None for each in weights), sizes[-1] - sizes[1]]))
"""


@pytest.mark.parametrize("backend", ["packed", "traced", "compile", "openvino"])
def test_a_dropped_model_is_freed(backend):
    (alive, grown), _ = result(start(DROPPED, TUNE_BACKEND=backend))
    assert alive == 0 and grown < 80
