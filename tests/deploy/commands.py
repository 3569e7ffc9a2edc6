"""The command lines in deploy/, for running them without containers."""

import json
import re

import yaml

from tests.server.process import ROOT

DEPLOY = ROOT / "deploy"
ON_THIS_CPU = ("--host=127.0.0.1", "--device=cpu", "--set=kernel_dir=null")


def filled(words, **variables):
    """Fills in Compose's ${NAME} and ${NAME:...}, Kubernetes' $(NAME), and the config's mount."""
    words = [re.sub(r"\$[{(](\w+)[^})]*[})]", lambda found: str(variables[found[1]]), word) for word in words]
    return [word.replace("/etc/fmha-serve", str(DEPLOY)) for word in words]


def compose_services():
    return yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def kubernetes_containers(folder="kubernetes"):
    documents = (each for path in DEPLOY.glob(f"{folder}/*") for each in yaml.safe_load_all(path.read_text()))
    pods = [each["spec"]["template"]["spec"] for each in documents if "template" in each.get("spec", {})]
    return {
        each["name"]: each for pod in pods for each in (*pod.get("initContainers", ()), *pod["containers"])
    }


def router_entrypoint():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.search(r"^ENTRYPOINT (.*sglang_router.*)$", text, re.MULTILINE)[1])
