"""Run trials in forked processes, so that a crash or an endless loop in XLA costs one entry and not the sweep."""

import multiprocessing
import signal
from collections import deque
from multiprocessing.connection import wait

from .outcomes import Outcome, Status, describe

WALL_SECONDS_PER_CPU_SECOND = 10  # a deadlock uses no CPU time


def run_all(function, tasks, jobs, cpu_seconds):
    """Yield each task with the outcome of `function(*task)`.

    XLA must not have started in this process.
    """
    waiting = deque(tasks)
    running = {}

    def start():
        ours, theirs = multiprocessing.Pipe()
        arguments = (function, theirs, ours, cpu_seconds)
        process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        return ours, process

    idle = []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                pipe, process = idle.pop() if idle else start()
                running[pipe] = process, waiting.popleft()
                pipe.send(running[pipe][1])
            for pipe in wait(running):
                process, task = running.pop(pipe)
                try:
                    outcome = pipe.recv()
                    idle.append((pipe, process))
                except EOFError:
                    process.join()
                    timed_out = -process.exitcode in (signal.SIGPROF, signal.SIGALRM)
                    detail = "timed out" if timed_out else f"crashed with status {process.exitcode}"
                    outcome = Outcome(Status.ERROR, detail)
                yield task, outcome
    finally:
        for process in [process for _, process in idle] + [process for process, _ in running.values()]:
            process.kill()


def _serve(function, pipe, parent_end, cpu_seconds):
    parent_end.close()
    while True:
        task = pipe.recv()
        # Neither signal has a handler, so they end the process even while it is inside XLA.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.alarm(cpu_seconds * WALL_SECONDS_PER_CPU_SECOND)
        try:
            outcome = function(*task)
        except Exception as error:
            outcome = Outcome(Status.ERROR, f"in the sweep itself: {describe(error)}")
        signal.alarm(0)
        pipe.send(outcome)
