"""Start a server. The steps run cheapest first, so that a mistake costs the least time."""

from fmha_serve.config.settings import Settings
from fmha_serve.engine.deployment import plan_deployment
from fmha_serve.engine.kernel_setup import open_kernels
from fmha_serve.server.listener import listen, report_address
from fmha_serve.server.route_table import format_route_table


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C. Call it from the main thread."""
    with listen(settings.host, settings.port) as listener:
        if settings.report_addr is not None:
            report_address(listener, settings.report_addr)
        deployment = plan_deployment(settings)
        print(format_route_table(deployment), flush=True)
        kernels = open_kernels(deployment)

        # These imports take seconds, which none of the errors above should wait for.
        from fmha_serve.engine.engine import Engine
        from fmha_serve.engine.text import load_codec
        from fmha_serve.server.service import Service

        codec = load_codec(settings)
        Service(settings, Engine(deployment, kernels), codec).run(listener)
