import json
import re
import shutil
import subprocess
import sys
from contextlib import closing

from harness.fleet import FleetApiClient, write_config
from harness.servers import RedisServer
from harness.waiting import wait_until
from tests.deploy.conftest import ROOT, run_program


def test_the_dockerfile_passes_hadolint():
    result = run_program("hadolint", ROOT / "docker/Dockerfile")
    assert result.returncode == 0, result.stdout


def test_compose_file_has_no_default_password_and_runs_a_session(
    containers, tmp_path, model, postgres
):
    shutil.copytree(ROOT / "docker", "docker", ignore=shutil.ignore_patterns("*.env"))
    command = ("docker-compose", "--file", "docker/compose.yaml", "config", "--format", "json")
    assert "run docker/make-env" in run_program(*command).stderr
    subprocess.run(["docker/make-env"], check=True)
    services = json.loads(run_program(*command).stdout)["services"]
    assert {
        port["host_ip"] for service in services.values() for port in service.get("ports", ())
    } == {"127.0.0.1"}
    write_config(tmp_path, model)
    redis = containers.enter_context(
        closing(RedisServer(*services["redis"]["command"][1:], "--dir", tmp_path))
    )
    database_address = postgres.create_database().partition("@")[2]

    def start_service(name):
        variables = {
            key: re.sub("postgres:5432/cortex", database_address, value).replace(
                "redis:6379", f"127.0.0.1:{redis.port}"
            )
            for key, value in services[name]["environment"].items()
        }
        return containers.start_container(services[name]["command"], variables)

    def is_healthy(name):
        script = containers.localize_argument(services[name]["healthcheck"]["test"][-1])
        return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0

    assert start_service("migrate").wait(60) == 0
    for name in ("api", "worker", "flower"):
        assert not is_healthy(name)
        start_service(name)
    wait_until(lambda: all(map(is_healthy, ("api", "worker", "flower"))), 90)
    token = services["api"]["environment"]["CORTEX_API_TOKENS"].partition(":")[0]
    with FleetApiClient(f"http://127.0.0.1:{containers.ports[8080]}", token) as api:
        assert api.wait_for_session(api.submit_session())["status"] == "completed"
