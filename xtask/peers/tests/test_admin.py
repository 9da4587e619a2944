"""NVFlare's own admin client, and a site's life in the federation."""

import json

import pytest
from answers import check_model

from federation import SERVER, until
from jobs import fedavg, native, write_job


def test_the_admin_client_gets_sensible_answers(federate):
    federation = federate()
    federation.start(SERVER, "site-2")
    federation.start_fedferry("site-1")
    job = federation.submit(write_job(federation.root, fedavg(sites=1), native(command=["sleep", "600"])))
    until("the job runs", lambda: [each["state"] for each in federation.status("site-1")["jobs"]] == ["started"])
    admin, kit = federation.admin, federation.kit("site-1")

    statuses = {row["client_name"]: row for row in admin.get_client_job_status()}
    assert statuses["site-1"] == {"client_name": "site-1", "app_name": "app_site-1", "job_id": job, "status": "started"}
    resources = admin.report_resources("client")
    assert "'resources': []" in resources["site-1"] and "'resources': []" in resources["site-2"]
    versions = admin.report_version("client")
    assert versions["site-1"]["version"].startswith("fedferry ") and versions["site-2"]["version"] == "2.9.0"
    tables = [part["rows"] for part in admin.do_command("sys_info client")["data"] if part["type"] == "table"]
    one, other = ({name: value for name, value in rows} for rows in tables)
    assert one["total"] == other["total"] and all(0 < float(each["percent"]) < 100 for each in [one, other])
    [environment] = admin.get_client_env(["site-1"])
    assert (environment["site_name"], environment["workspace"]) == ("site-1", str(kit))
    assert admin.show_stats(job, "client")["site-1"]["fedferry.Trainer"]["status"] == "started"

    assert admin.get_working_directory("site-1").strip() == str(kit)
    assert job in admin.ls_target("site-1", "-la")
    assert json.loads(admin.cat_target("site-1", file=f"{job}/meta.json"))["job_clients"][0]["name"] == "site-1"
    assert admin.head_target("site-1", "-n 1", "startup/fed_client.json") == "{\n"
    (kit / "innocent.txt").symlink_to("startup/client.key")
    assert "is not shown" in admin.cat_target("site-1", file="innocent.txt")

    admin.do_command("configure_site_log client site-1 DEBUG")
    assert "configure_site_log" in federation.log("site-1") and "refused sys.configure" not in federation.log("site-1")
    admin.abort_job(job)
    until("the job is gone", lambda: federation.status("site-1")["jobs"] == [])
    assert federation.finish(job)["status"] == "FINISHED:ABORTED"
    admin.shutdown("client", ["site-1"], wait=False)
    assert federation.processes["site-1"].wait(60) == 0
    assert federation.registered() == {"site-2"}


@pytest.mark.long
def test_a_site_carries_on_after_the_server_restarts(federate):
    federation = federate()
    federation.start(SERVER)
    federation.start_fedferry("site-1")
    federation.submit(write_job(federation.root, fedavg(sites=1), native(command=["sleep", "600"])))
    until("the job runs", lambda: federation.status("site-1")["jobs"])
    federation.stop(SERVER)
    federation.start(SERVER)
    until("the forgotten job is ended", lambda: federation.status("site-1")["jobs"] == [])
    check_model(federation.complete(write_job(federation.root, fedavg(sites=1), native())), gain=1)
    assert federation.log("site-1").count("registered") == 1


def test_a_site_that_cannot_join_says_where_why_and_when_next(federate, tmp_path):
    federation = federate()
    federation.start(SERVER)
    config = federation.kit("site-1") / "startup/fed_client.json"
    original = config.read_text()
    for right, wrong, words in [
        ('"ferry"', '"other"', ['registering for the project "other"', "refused"]),
        ('"identity": "localhost"', '"identity": "elsewhere"', ["the identity check failed", '"elsewhere"']),
        ('"http"', '"grpc"', ["the same scheme"]),
        ('"mtls"', '"tls"', ["the greeting failed"]),
    ]:
        assert right in original
        config.write_text(original.replace(right, wrong))
        (tmp_path / "site-1.log").unlink(missing_ok=True)
        federation.start_fedferry("site-1")
        line = until(
            "it fails", lambda: [line for line in federation.log("site-1").splitlines() if "next attempt" in line]
        )[0]
        assert all(word in line for word in [f"localhost:{federation.ports[0]}", *words]), line
        federation.stop("site-1")
    assert federation.registered() == set()
