"""`python -m fmha_serve` is the `fmha-serve` command."""

from fmha_serve.server.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
