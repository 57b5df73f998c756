import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import trustme
import yaml

from harness.chart import CHART_DIRECTORY, get_container, render_chart, run_helm
from harness.fleet import API_TOKEN, FleetApiClient, write_config
from harness.servers import ManagedProcess, find_program, find_unused_port
from harness.waiting import wait_until
from tests.conftest import call_or_skip
from tests.deploy.conftest import is_url_healthy, run_program

MONITOR_TOKEN = "token-for-monitoring"
MULTI_QUEUE_CONFIG = "task_types: [{name: a, queue: gpu}, {name: b, queue: Odd_one.x}, {name: c}]"
ALL_FEATURES_VALUES = {
    "config": MULTI_QUEUE_CONFIG,
    "files": {"handlers.py": "def f(task): ..."},
    "env": [{"name": "A", "value": "b"}],
    "serviceAccountName": "own",
    "workerDefaults": {"secrets": ["keys"], "minReplicas": 1},
    "workers": {"gpu": {"concurrency": 4, "minReplicas": 0, "nodeSelector": {"gpu": "yes"}}},
    "flower": {"enabled": True},
    "ingress": {"enabled": True, "host": "cortex.example.com", "tlsSecret": "tls"},
    "networkPolicy": {"enabled": True, "from": [{"namespaceSelector": {}}]},
    "monitoring": {"serviceMonitor": True, "rules": True, "dashboard": True, "labels": {"a": "b"}},
}
SANDBOX_VALUES = {"workers": {"code": {"sandbox": True, "workspaceClaim": "work"}}}
VALUE_SETS = [{}, {"autoscaling": {"mode": "none"}}, ALL_FEATURES_VALUES]


@pytest.fixture(autouse=True)
def _helm():
    call_or_skip(lambda: find_program("helm"))


@pytest.mark.parametrize("values", VALUE_SETS)
def test_chart_passes_helm_lint(values):
    result = run_helm(
        "lint", "--strict", "--kube-version", "1.32.0", CHART_DIRECTORY, values=values
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"config": ""}, "config"),
        ({"config": "a: ["}, "not YAML"),
        ({"workers": {"gpu": {"concurency": 1}}}, "concurency"),
        ({"networkPolicy": {"enabled": True}}, "networkPolicy.from"),
    ],
)
def test_invalid_values_are_rejected(values, expected_message):
    with pytest.raises(AssertionError, match=expected_message):
        render_chart(**values)


def test_each_queue_has_workers_that_keda_scales_on_its_demand():
    manifests = render_chart(**ALL_FEATURES_VALUES, autoscaling={"mode": "keda"})
    scaled_object_spec = manifests["ScaledObject", "cortex-worker-gpu"]["spec"]
    gpu, api = (manifests["Deployment", f"cortex-{name}"] for name in ("worker-gpu", "api"))

    assert (
        sum(kind == "ScaledObject" for kind, _ in manifests) == 3 and "replicas" not in gpu["spec"]
    )
    assert scaled_object_spec["minReplicaCount"] == 0
    assert scaled_object_spec["triggers"][0]["metadata"] == {
        "url": "http://cortex-api.default.svc:8080/v1/scaling?queue=gpu",
        "valueLocation": "demand",
        "targetValue": "4",
        "activationTargetValue": "0",
        "authMode": "bearer",
    }
    name = scaled_object_spec["triggers"][0]["authenticationRef"]["name"]
    assert (
        manifests["TriggerAuthentication", name]["spec"]["secretTargetRef"][0]["parameter"]
        == "token"
    )
    assert get_container(gpu)["envFrom"] and not get_container(api)["envFrom"]
    assert "TOKEN" not in json.dumps(get_container(gpu))
    assert json.loads(manifests["ConfigMap", "cortex-dashboard"]["data"]["cortex.json"])["panels"]


def test_only_sandbox_queue_gets_the_sandbox_profile_and_volume():
    manifests = render_chart(**SANDBOX_VALUES)
    unconfined_names = [
        name for (_, name), manifest in manifests.items() if "Unconfined" in str(manifest)
    ]

    assert unconfined_names == [
        name for (_, name), manifest in manifests.items() if "claimName" in str(manifest)
    ]
    assert unconfined_names == ["cortex-worker-code"]


def test_a_changed_config_restarts_the_pods():
    first, second = (
        render_chart(config=text)["Deployment", "cortex-api"] for text in ("a: 1", "a: 2")
    )
    assert first["spec"]["template"]["metadata"] != second["spec"]["template"]["metadata"]


def test_migrate_hook_applies_the_schedules_of_a_rollback():
    manifests = render_chart()
    for kind in ("ConfigMap", "Job"):
        hooks = manifests[kind, "cortex-migrate"]["metadata"]["annotations"]["helm.sh/hook"]
        assert "pre-rollback" in hooks.split(",")


def test_rendered_manifests_run_a_session(containers, tmp_path, model, database_url, redis):
    config_text = write_config(tmp_path, model).read_text()
    manifests = render_chart(
        config=config_text, flower={"enabled": True}, autoscaling={"mode": "keda"}
    )
    (tmp_path / "cortex.yaml").write_text(
        manifests["ConfigMap", "cortex-config"]["data"]["cortex.yaml"]
    )
    secret = {
        "CORTEX_DATABASE_URL": database_url,
        "CORTEX_REDIS_URL": redis.url,
        "MONITOR_TOKEN": MONITOR_TOKEN,
    }
    secret |= {"CORTEX_API_TOKENS": f"{API_TOKEN}:read,write", "FLOWER_BASIC_AUTH": "a:b"}

    def start_container(container):
        variables = {}
        for env_entry in container["env"]:
            if not (source := env_entry.get("valueFrom", {}).get("secretKeyRef")):
                variables[env_entry["name"]] = re.sub(
                    r"\$\((\w+)\)", lambda match: variables[match[1]], env_entry["value"]
                )
            elif not source["optional"]:
                variables[env_entry["name"]] = secret[source["key"]]
        return containers.start_container(container["args"], variables)

    assert start_container(get_container(manifests["Job", "cortex-migrate"])).wait(60) == 0
    pod_containers = [
        get_container(manifest) for (kind, _), manifest in manifests.items() if kind == "Deployment"
    ]
    processes = {
        pod_container["args"][0]: start_container(pod_container) for pod_container in pod_containers
    }
    for pod_container in pod_containers:
        port = containers.ports[pod_container["ports"][0]["containerPort"]]
        for probe in (pod_container[name] for name in pod_container if name.endswith("Probe")):
            url = f"http://127.0.0.1:{port}{probe['httpGet']['path']}"
            wait_until(lambda url=url: is_url_healthy(url), 90)
    base_url = f"http://127.0.0.1:{containers.ports[8080]}"
    trigger = manifests["ScaledObject", "cortex-worker-default"]["spec"]["triggers"][0]["metadata"]
    with FleetApiClient(base_url) as api, FleetApiClient(base_url, MONITOR_TOKEN) as monitor:
        assert api.wait_for_session(api.submit_session())["status"] == "completed"
        scaling = monitor.get(base_url + httpx.URL(trigger["url"]).raw_path.decode())
        assert scaling.json()[trigger["valueLocation"]] == 0
        assert monitor.get(f"{base_url}/metrics").is_success
        assert monitor.get("/sessions").status_code == 403
    processes["worker"].terminate()
    assert processes["worker"].wait(60) == 0


def _build_schemaless_crd(group, version, kind):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version_spec = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [version_spec]},
    }


@pytest.fixture
def cluster(tmp_path):
    """Start a Kubernetes API server that runs no pods; yield an environment with its KUBECONFIG."""
    etcd, apiserver = (
        call_or_skip(lambda name=name: find_program(name)) for name in ("etcd", "kube-apiserver")
    )
    etcd_client_url, etcd_peer_url = (f"http://127.0.0.1:{find_unused_port()}" for _ in range(2))
    port, authority = find_unused_port(), trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path("ca.pem")
    authority.private_key_pem.write_to_path("accounts.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("tls.pem")
    Path("tokens.csv").write_text(f"{API_TOKEN},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "clusters": [{"name": "c", "cluster": server}],
        "users": [{"name": "c", "user": {"token": API_TOKEN}}],
    }
    Path("kubeconfig").write_text(yaml.safe_dump(config))
    commands = [
        [
            etcd,
            "--listen-client-urls",
            etcd_client_url,
            "--advertise-client-urls",
            etcd_client_url,
            "--listen-peer-urls",
            etcd_peer_url,
        ],
        [
            *(apiserver, f"--etcd-servers={etcd_client_url}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
            *(
                "--tls-cert-file=tls.pem",
                "--tls-private-key-file=tls.pem",
                "--token-auth-file=tokens.csv",
            ),
            *("--service-account-key-file=accounts.pem", "--service-account-issuer=cortex"),
            "--service-account-signing-key-file=accounts.pem",
        ],
    ]
    environment = os.environ | {"KUBECONFIG": str(tmp_path / "kubeconfig"), "HOME": str(tmp_path)}
    with ExitStack() as stack:
        for index, command in enumerate(commands):
            stack.callback(ManagedProcess(command, f"cluster-{index}.log").kill_group)
        wait_until(
            lambda: run_program("kubectl", "get", "--raw=/readyz", env=environment).returncode == 0,
            120,
        )
        yield environment


def test_chart_installs_under_the_restricted_profile_and_strict_validation(cluster):
    """KEDA's CRDs accept any spec here, unless KEDA_CRDS names a directory with the real CRDs."""

    def run_kubectl(*arguments, input=None):
        result = run_program("kubectl", *arguments, env=cluster, input=input)
        assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
        return result.stdout

    def define_crds(group, version, *kinds):
        run_kubectl(
            "apply",
            "-f-",
            input=yaml.safe_dump_all(_build_schemaless_crd(group, version, kind) for kind in kinds),
        )

    def install_chart(values):
        result = run_helm(
            "upgrade",
            "--install",
            "cortex",
            CHART_DIRECTORY,
            "--no-hooks",
            values=values,
            env=cluster,
        )
        assert result.returncode == 0, result.stderr
        manifest_yaml = subprocess.check_output(
            [find_program("helm"), "get", "manifest", "cortex"], env=cluster, text=True
        )
        hooks = subprocess.check_output(
            [find_program("helm"), "get", "hooks", "cortex"], env=cluster, text=True
        )
        strict_flags = (
            "--server-side",
            "--force-conflicts",
            "--dry-run=server",
            "--validate=strict",
        )
        run_kubectl("apply", *strict_flags, "-f-", input=manifest_yaml + hooks)

    wait_until(lambda: "default" in run_kubectl("get", "namespaces"))
    run_kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    for values in VALUE_SETS[1::-1]:
        install_chart(values)
    assert "cortex-worker-default" in run_kubectl("get", "horizontalpodautoscalers")
    define_crds("monitoring.coreos.com", "v1", "ServiceMonitor", "PrometheusRule")
    if crd_directory := os.environ.get("KEDA_CRDS"):
        run_kubectl("apply", "--server-side", "-f", crd_directory)
    else:
        define_crds("keda.sh", "v1alpha1", "ScaledObject", "TriggerAuthentication")
    run_kubectl("wait", "--for=condition=Established", "--all", "customresourcedefinitions")
    install_chart(ALL_FEATURES_VALUES)

    assert "cortex-worker-gpu" in run_kubectl("get", "scaledobjects")
    assert not run_kubectl("get", "horizontalpodautoscalers")
    run_kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn-")
    install_chart(SANDBOX_VALUES)
