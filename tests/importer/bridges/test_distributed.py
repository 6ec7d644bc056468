import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

WORKER = Path(__file__).with_name("data_parallel_process.py")


def test_a_data_parallel_step_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["PYTHONPATH"] = str(WORKER.parents[2])
    settings = {"env": environment, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as cleanup:
        outputs = {}
        for number in range(2):
            process = subprocess.Popen([sys.executable, WORKER, address, str(number)], **settings)
            cleanup.callback(process.kill)  # if one fails, the other would wait for it
            outputs[threads.submit(process.communicate, timeout=600)] = number, process
        for finished in as_completed(outputs):
            (number, process), (output, _) = outputs[finished], finished.result()
            assert process.returncode == 0, output
            assert f"process {number} ran on 2 of 4 devices" in output
