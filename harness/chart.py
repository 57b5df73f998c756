"""Renders the Helm chart."""

import subprocess
from pathlib import Path

import yaml

from harness.servers import find_program

CHART_DIRECTORY = Path(__file__).parents[1] / "helm/cortex"
REQUIRED_VALUES = {"image": {"repository": "example.com/cortex"}, "config": "agent: {}"}


def run_helm(*arguments, values, **options):
    command = [find_program("helm"), *map(str, arguments), "--values", "-"]
    values_yaml = yaml.safe_dump(REQUIRED_VALUES | values)
    return subprocess.run(command, input=values_yaml, capture_output=True, text=True, **options)


def render_chart(**values):
    """Render the chart with `values`, and return the manifests keyed by (kind, name)."""
    result = run_helm(
        "template", "cortex", CHART_DIRECTORY, "--kube-version", "1.32.0", values=values
    )
    assert result.returncode == 0, result.stderr
    manifests = filter(None, yaml.safe_load_all(result.stdout))
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}


def get_container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]
