"""Jobs that NVFlare's own worker runs on a fedferry site."""

import selectors
import socket
import socketserver
import sys
import threading

import psutil
import pytest
from answers import check_model

from federation import RELAY, SERVER, alive, free_port, until, write_json
from jobs import fedavg, native, stock, write_job

ONE_GPU = {"site-1": {"gpu": 1}}

# It ignores SIGTERM, has a child in a session of its own, and says who they are and what they see.
STUBBORN = """\
import os, signal, subprocess, time
import nvflare.client as flare

signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
flare.init()
flare.receive()
with open(os.environ["NOTES"], "a") as notes:
    print(os.getpid(), child.pid, os.environ["CUDA_VISIBLE_DEVICES"], file=notes)
time.sleep(600)
"""


@pytest.mark.parametrize("scheme", ["http", *[pytest.param(name, marks=pytest.mark.long) for name in ("grpc", "tcp")]])
def test_the_known_answer_on_each_scheme(federate, scheme):
    federation = federate(scheme=scheme)
    federation.start_fedferry("site-1")
    federation.start(SERVER, "site-2")
    check_model(federation.complete(write_job(federation.root, fedavg(), stock(external=scheme == "http"), stock())))
    log = federation.log("site-1")
    assert f"{scheme}://localhost:{federation.ports[0]}: the TCP connection failed" in log and "is done" in log


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{"security": "tls"}, {"security": "clear", "scheme": "grpc"}, {"relay": True}], ids=str
)
def test_other_ways_to_the_server(federate, settings):
    federation = federate(**settings)
    # The worker then has no link of its own to the server, and the site forwards all that it sends.
    write_json(federation.kit("site-1") / "local/comm_config.json", {"backbone_conn_gen": 1})
    federation.start(SERVER, *[RELAY] * ("relay" in settings))
    federation.start_fedferry("site-1")
    for app in [stock(), native()]:
        job = write_job(federation.root, fedavg(size=300_000, sites=1), app)
        check_model(federation.complete(job), size=300_000, gain=1)
    assert ("connected to relay-1" in federation.log("site-1")) == ("relay" in settings)


class Tunnel(socketserver.BaseRequestHandler):
    """A proxy that leads every CONNECT to the federation's server."""

    def handle(self):
        assert self.request.recv(4096).startswith(b"CONNECT localhost:")
        self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", self.server.target)) as far, selectors.DefaultSelector() as ends:
            ends.register(self.request, selectors.EVENT_READ, far)
            ends.register(far, selectors.EVENT_READ, self.request)
            while data := (ready := ends.select()[0][0]).fileobj.recv(1 << 16):
                ready.data.sendall(data)


@pytest.mark.long
def test_a_site_whose_only_way_out_is_a_proxy(federate):
    federation = federate()
    config = federation.kit("site-1") / "startup/fed_client.json"
    config.write_text(config.read_text().replace(f":{federation.ports[0]}", f":{free_port()}"))
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)
    proxy.target, proxy.daemon_threads = federation.ports[0], True
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    federation.start(SERVER)
    federation.start_fedferry("site-1", https_proxy=f"http://127.0.0.1:{proxy.server_address[1]}")
    check_model(federation.complete(write_job(federation.root, fedavg(sites=1), stock())), gain=1)
    proxy.shutdown()


def with_one_gpu(federate, *flags, **settings):
    federation = federate()
    resources = federation.resources("site-1")
    manager = "nvflare.app_common.resource_managers.list_resource_manager.ListResourceManager"
    resources["components"][0] |= {"path": manager, "args": {"resources": {"gpu": [3]}, "expiration_period": 3000}}
    write_json(federation.kit("site-1") / "local/resources.json", resources)
    federation.start(SERVER)
    federation.start_fedferry("site-1", *flags, NOTES=str(federation.root / "notes"), **settings)
    return federation


def submit(federation, app):
    return federation.submit(write_job(federation.root, fedavg(sites=1), app, resource_spec=ONE_GPU))


def check_gpu_is_back(federation):
    until("the site has reported the job", lambda: federation.status("site-1")["jobs"] == [])
    status = federation.status("site-1")
    assert (status["free"], status["leases"]) == ([{"kind": "gpu", "unit": "3", "bytes": None}], [])


def stubborn_processes(federation):
    notes = federation.root / "notes"
    *pids, gpus = until("the trainer runs", lambda: notes.exists() and notes.read_text().split())
    assert gpus == "3"
    return [psutil.Process(int(pid)) for pid in pids]


@pytest.mark.long
def test_a_job_queues_for_the_gpu_until_an_abort_frees_it(federate):
    federation = with_one_gpu(federate)
    federation.start("site-2")
    first = submit(federation, stock(script=STUBBORN, external=True))
    processes = stubborn_processes(federation)

    job = write_job(federation.root, fedavg(), stock(), stock(), resource_spec=ONE_GPU)
    second = federation.submit(job)
    history = until("it was refused", lambda: federation.admin.get_job_meta(second).get("schedule_history"))
    assert all(words in history[0] for words in ["gpu", "free: nothing", first]), history
    assert federation.admin.get_job_meta(second)["status"] == "SUBMITTED"

    stats = federation.admin.show_stats(first, "client")
    assert stats["site-1"]["ClientRunner"] == {"job_id": first, "current_tasks": ["train"]}
    federation.admin.configure_job_log(first, "DEBUG", "site-1")
    federation.admin.reset_errors(first)
    assert federation.admin.show_errors(first, "client")["site-1"] == {}
    assert "refused" not in federation.log("site-1")

    federation.admin.abort_job(first)
    assert federation.finish(first)["status"] == "FINISHED:ABORTED"
    until("the first has let go", lambda: first not in str(federation.status("site-1")["leases"]))
    assert not any(map(alive, processes))
    assert federation.finish(second)["status"] == "FINISHED:COMPLETED"
    check_gpu_is_back(federation)


def test_the_gpu_comes_back_after_a_crash(federate):
    federation = with_one_gpu(federate)
    job = submit(federation, stock(script=STUBBORN, external=True))
    processes = stubborn_processes(federation)
    [worker] = [child for child in federation.processes["site-1"].children() if "-m" in child.cmdline()]
    worker.kill()
    assert federation.finish(job)["status"] == "FINISHED:EXECUTION_EXCEPTION"
    assert not any(map(alive, processes))
    check_gpu_is_back(federation)
    assert "worker was killed by signal 9" in federation.log("site-1")

    job = submit(federation, native(command=["sh", "-c", "exit 7"]))
    assert federation.finish(job)["status"] == "FINISHED:EXECUTION_EXCEPTION"
    check_gpu_is_back(federation)


@pytest.mark.long
def test_a_killed_site_ends_its_worker_and_tells_the_server(federate):
    federation = with_one_gpu(federate)
    job = submit(federation, stock(script=STUBBORN, external=True))
    processes = [*stubborn_processes(federation), *federation.processes["site-1"].children()]
    federation.processes["site-1"].kill()
    federation.processes["site-1"].wait()
    federation.start_fedferry("site-1")
    assert federation.finish(job)["status"] == "FINISHED:ABNORMAL"
    assert not any(map(alive, processes)) and federation.log("site-1").count("registered") == 1
    check_gpu_is_back(federation)
    assert federation.finish(submit(federation, native()))["status"] == "FINISHED:COMPLETED"


@pytest.mark.long
def test_the_gpu_comes_back_after_each_kind_of_failed_start(federate, tmp_path):
    python = tmp_path / "python"
    federation = with_one_gpu(federate, "--start-within", "2", python=str(python))

    def run(app, script=None):
        if script:
            python.write_text(f"#!/bin/sh\n{script}\n")
            python.chmod(0o755)
        meta = federation.finish(submit(federation, app))
        check_gpu_is_back(federation)
        return meta

    assert "NVFlare is not installed" in str(run(stock())["job_deploy_detail"])
    bare = f'exec {sys.executable} -I -S "$@"'
    assert f"NVFlare is not installed for {python}" in str(run(stock(), bare)["job_deploy_detail"])
    assert run(native(command=["./missing"]))["status"] == "FINISHED:FAILED_TO_RUN"
    assert run(stock(), "echo no driver; exit 1")["status"] == "FINISHED:ABNORMAL"
    assert run(stock(), '[ "$1" = -c ] && echo 2.9.0 || sleep 600')["status"] == "FINISHED:ABNORMAL"
    causes = ["NVFlare is not installed", "cannot start the trainer", "no driver", "did not start within 2s"]
    assert [cause for cause in causes if cause not in federation.log("site-1")] == []


def test_the_site_s_policy_and_privacy_scopes_hold(federate):
    federation = federate()
    local = federation.kit("site-1") / "local"
    blocker = {"path": "nvflare.app_common.filters.dxo_blocker.DXOBlocker", "args": {"data_kinds": ["WEIGHTS"]}}
    scopes = [{"name": "open"}, {"name": "closed", "task_result_filters": [blocker]}]
    write_json(local / "privacy.json", {"scopes": scopes, "default_scope": "open"})
    federation.start(SERVER)
    federation.start_fedferry("site-1")

    def run(app, **meta):
        return federation.finish(federation.submit(write_job(federation.root, fedavg(sites=1), app, **meta)))

    assert 'scope "other" is not allowed' in run(stock(), scope="other")["job_deploy_detail"][1]
    assert "cannot apply the filter" in run(native(), scope="closed")["job_deploy_detail"][1]
    blocked = run(stock(), scope="closed")
    assert blocked["status"] == "FINISHED:EXECUTION_EXCEPTION"
    assert "WEIGHTS is blocked" in (federation.kit("site-1") / blocked["job_id"] / "log.txt").read_text()

    rights = {"submit_job": "any", "operate": "any", "byoc": "o:elsewhere"}
    write_json(local / "authorization.json", {"format_version": "1.0", "permissions": {"project_admin": rights}})
    federation.admin.restart("client", ["site-1"], wait=False)
    until("the site is back", lambda: federation.log("site-1").count("registered") == 2)
    assert "lacks the right byoc" in run(stock())["job_deploy_detail"][1]


RAISES = """\
import os, sys
import nvflare.client as flare

sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))  # NVFlare's threads would hold it for 40 s
flare.init()
flare.receive()
raise KeyError(os.environ.get("CUDA_VISIBLE_DEVICES", "all GPUs"))
"""


def test_a_script_that_raises_is_counted_and_its_error_log_reaches_the_submitter(federate):
    federation = with_one_gpu(federate)
    for external in [False, True]:
        app = stock(script=RAISES, external=external)
        job = federation.submit(write_job(federation.root, fedavg(sites=1), app))
        federation.finish(job)
        until("it has ended at the site", lambda job=job: job in str(federation.status("site-1")["ended"]))
        ended = federation.status("site-1")["ended"][0]
        assert ended["name"] == "known-answer" and "KeyError at train.py, line 7" in ended["error"], ended
        log = until("the server has its log", lambda job=job: error_log(federation, job))
        # A job that asks for no GPUs sees them all.
        assert external or "KeyError: 'all GPUs'" in log
    assert federation.log("site-1").count("with no lease") == 2


def error_log(federation, job):
    stored = next(federation.root.rglob(f"{job}/ERRORLOG_site-1"), None)
    return stored and stored.read_text()
