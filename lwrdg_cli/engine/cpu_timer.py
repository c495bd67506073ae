"""A CPU timer that excludes JIT compilation. Imports no numba."""

import time
from dataclasses import dataclass, field


@dataclass
class CpuTimer:
    """The process's CPU time, minus the time that a thread spends between `pause` and `resume`."""

    pause_starts: list[float] = field(default_factory=list)  # nested; numba compiles on one thread at a time
    paused_seconds: float = 0.0

    def pause(self) -> None:
        """Start excluding the calling thread's CPU time. Calls may nest."""
        self.pause_starts.append(time.thread_time())

    def resume(self) -> None:
        """End the innermost pause."""
        start = self.pause_starts.pop()
        if not self.pause_starts:
            self.paused_seconds += time.thread_time() - start

    def read(self) -> float:
        """Return the CPU seconds outside pauses."""
        return time.process_time() - self.paused_seconds


cpu_timer = CpuTimer()
