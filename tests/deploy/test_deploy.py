import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fmha_serve.server.cli import main
from tests.deploy.commands import DEPLOY, ON_THIS_CPU, compose_services, filled, kubernetes_containers
from tests.server.process import serving, write_config

PROMQL_WORDS = {"sum", "by", "rate", "histogram_quantile", "label_values", "instance"}


@pytest.mark.parametrize("folder", ["kubernetes", "multi-node"])
def test_the_init_container_passes_only_what_can_be_served(tmp_path, capsys, folder):
    model = write_config(tmp_path, num_attention_heads=16, head_dim=128, max_position_embeddings=8192)
    words = [*filled(kubernetes_containers(folder)["check"]["args"], MODEL=model), "--sm", "90"]
    assert main(words) == 0
    assert "native" in capsys.readouterr().out
    assert main([*words, "--tool_parser", "unheard_of"]) == 2
    assert "unheard_of" in capsys.readouterr().err


def test_compose_and_kubernetes_run_the_same_commands():
    services, containers = compose_services(), kubernetes_containers()
    for service, container in (("download", "download"), ("warm", "warm"), ("replica-0", "server")):
        assert filled(services[service]["command"], MODEL="m") == filled(
            containers[container]["args"], MODEL="m"
        )


def test_a_replica_answers_its_probes_and_has_all_that_the_dashboard_names(tmp_path):
    container = kubernetes_containers()["server"]
    model = write_config(tmp_path / "model", max_position_embeddings=8192)
    flags = [*filled(container["args"], MODEL=model)[2:], *ON_THIS_CPU, "--load_format=dummy"]
    with serving(tmp_path, model, *flags, api_key="key") as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            path = container[probe]["httpGet"]["path"]
            assert server.http.get(path, headers={"Authorization": ""}).status_code == 200
        families = text_string_to_metric_families(server.http.get("/prometheus/metrics").text)
    labels_of = {sample.name: set(sample.labels) for family in families for sample in family.samples}

    dashboard = json.loads((DEPLOY / "grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    targets.append({"expr": dashboard["templating"]["list"][1]["query"], "legendFormat": ""})
    for target in targets:
        words = set(re.findall(r"(?<![$\w])[a-z]\w+", target["expr"]))
        words |= set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        metrics = words & labels_of.keys()
        assert metrics, target
        assert words - metrics - PROMQL_WORDS <= set.intersection(*(labels_of[name] for name in metrics)), (
            target
        )
