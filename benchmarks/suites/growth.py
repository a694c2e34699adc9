"""What one more event costs a run or a thread that is already old, as CPU time of the whole process.

- **A turn** appends 700 bytes to a thread's messages, and its step does not read them.
- **A signal** is `client.signal` and the `resume_workflow` that takes it. **cold** does both in a new process, which is
  already connected. Its memory is the most that Python allocates meanwhile.
- **A function** on a worker makes one task call for each signal, and the figure is the mean of its last hundred.
  **cold** continues as new after every hundred, and gets each timed signal in a new process, without a worker.
- **An answer** is `client.answer` alone. Continuing the run then walks all its open gates.
- **Listing** reads each checkpoint's transition.
"""

from benchmarks.harness import Workload
from benchmarks.suites.core import entry


def ours(function, **options):
    return {"waypost": entry("waypost_growth", function, **options)}


def warm_and_cold(kind):
    return ours("signal", kind=kind) | {"waypost-cold": entry("waypost_growth", "cold_signal", kind=kind)}


WORKLOADS = [
    Workload("old-thread", "A turn after {size:,} turns", [100, 5_000], ours("turn")),
    Workload("old-loop", "A signal after {size:,} laps", [200, 20_000], warm_and_cold("loop")),
    Workload("old-cycle", "A signal after {size:,} visits", [200, 20_000], warm_and_cold("cycle")),
    Workload(
        "old-function",
        "A signal to a function that has had {size:,}",
        [100, 2_000],
        ours("signals_on_worker") | {"waypost-cold": entry("waypost_growth", "cold_signal", kind="function")},
    ),
    Workload("many-gates", "An answer among {size:,} gates", [200, 10_000], ours("answer")),
    Workload("checkpoints", "Listing the checkpoints of {size:,} laps", [400, 4_000], ours("listing")),
]
