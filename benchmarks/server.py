"""A server's recommendation as deployed, and a grid of workers and threads, under MLPerf's LoadGen.

The first form writes the server and its requests. Tune it there, and give the second form the rate that was claimed.

python -m benchmarks.server FOLDER
python -m benchmarks.server FOLDER best.env RATE
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import mlperf_loadgen as loadgen

from tests.helpers import REPOSITORY, TUNE, environment, free_port, wait_until
from tuner._host.detect import detect

SECONDS, LIMIT_MS = 20, 200
SENTENCES = re.findall(r"[A-Z][a-z][a-z ,\n]{60,250}\.", " ".join(topics.values()))[:300]
BODIES = [json.dumps({"text": " ".join(sentence.split())}) for sentence in SENTENCES]
BIN, OPENER = Path(sys.executable).parent, urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(port, index):
    headers = {"Content-Type": "application/json"}
    return OPENER.open(urllib.request.Request(f"http://127.0.0.1:{port}/embed", BODIES[index].encode(), headers)).read()


def is_warm(port):
    with contextlib.suppress(OSError), ThreadPoolExecutor(2) as pool:
        return all(pool.map(lambda index: post(port, index), range(len(BODIES))))


def p99_ms(port, rate):
    def answer(query):
        try:
            post(port, query.index)
        finally:
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query.id, 0, 0)])

    with ThreadPoolExecutor(64) as pool, tempfile.TemporaryDirectory() as logs:
        settings, log, answers = loadgen.TestSettings(), loadgen.LogSettings(), []
        settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
        settings.server_target_qps, settings.server_target_latency_ns = rate, LIMIT_MS * 10**6
        settings.min_duration_ms, settings.min_query_count = SECONDS * 1000, 100
        log.log_output.outdir, log.enable_trace = logs, False
        system = loadgen.ConstructSUT(lambda asked: answers.extend(pool.submit(answer, q) for q in asked), lambda: None)
        samples = loadgen.ConstructQSL(len(BODIES), len(BODIES), lambda _: None, lambda _: None)
        loadgen.StartTestWithLogSettings(system, samples, settings, log)
        assert not any(each.exception() for each in answers)
        summary = Path(logs, "mlperf_log_summary.txt").read_text()
    return int(re.search(r"99.00 percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e6


def check(name, command, rates, **variables):
    port = free_port()
    command = [str(word).format(port=port) for word in command]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=environment(variables), **quiet) as server:
        try:
            wait_until(lambda: is_warm(port) and is_warm(port), 600)
            print(name, *(f"p99 {p99_ms(port, rate):.0f} ms at {rate:.0f}/s;" for rate in rates), flush=True)
        finally:
            server.terminate()


folder = Path(sys.argv[1])
if len(sys.argv) == 2:
    shutil.copy(REPOSITORY / "examples/embed_server.py", folder)
    (folder / "bodies.jsonl").write_text("\n".join(BODIES))
else:
    claimed, deployed = float(sys.argv[3]), [*TUNE, "run", Path(sys.argv[2]).absolute(), "--"]
    uvicorn = [BIN / "uvicorn", "embed_server:app", "--port", "{port}"]
    gunicorn = [BIN / "gunicorn", "embed_server:app", "--worker-class", "asgi", "--bind", "127.0.0.1:{port}"]
    print(detect().describe())
    check("deployed, uvicorn:", [*deployed, *uvicorn], [0.9 * claimed])
    check("deployed, gunicorn:", [*deployed, *gunicorn], [0.9 * claimed])
    for workers, threads in ((1, 1), (1, 2), (2, 1), (2, 2)):
        name, command = f"{workers} worker(s) of {threads} thread(s):", [*uvicorn, "--workers", workers]
        check(name, command, [0.75 * claimed], OMP_NUM_THREADS=str(threads))
