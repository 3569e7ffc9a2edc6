"""`fmha-serve bench attention`: every library and the selected route, side by side, on any shape."""

import argparse
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.core.case import PAGE_SIZES, Dtype, LayerSpec
from fmha_serve.core.device import Device, detect_device
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.selector.cells import GRAMMAR, Cell, random_cells, standard_cells
from fmha_serve.selector.node import detect_card
from fmha_serve.selector.selector import Selector
from fmha_serve.server.bench_files import check_file, check_plot_file

Row = dict[str, Any]

DEFAULT_KV_DTYPES = (Dtype.BF16, Dtype.FP8, Dtype.NVFP4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cells", nargs="*", metavar="CELL", help=f"{GRAMMAR} With none, the standard cells run.")
    add("--heads", default="32/8", help="query heads / KV heads (default 32/8)")
    add("--head_size", type=_positive, default=128, help="(default 128)")
    add("--page_size", type=int, choices=PAGE_SIZES, default=32, help="(default 32)")
    add("--window", type=_positive, help="keys that a query sees (default: all)")
    add("--kv_dtype", type=Dtype, action="append", help="repeatable (default bf16, fp8 and nvfp4)")
    add("--library", choices=libraries(), action="append", help="repeatable (default: all)")
    add("--random", type=_positive, metavar="N", help="run N random shapes instead")
    add("--seed", type=int, default=0, help="for --random (default 0)")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--plot", type=Path, metavar="FILE", help="also draw them there, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    cells, selector = _cells(args), Selector.from_environment()
    if args.json:
        check_file("--json", args.json)
    if args.plot:
        check_plot_file(args.plot)
    device, rows = detect_device(), []
    print(f"On {device}. > marks the selected route, and * a library that rounds queries to FP8.")
    for cell in cells:
        for kv_dtype in args.kv_dtype or DEFAULT_KV_DTYPES:
            rows.append(_measure_row(cell, kv_dtype, device, selector, args.library or list(libraries())))
            print(_format_row(rows[-1]), flush=True)
    if args.json or args.plot:
        report = json.dumps(_report(device, rows), indent=1)
        if args.json:
            args.json.write_text(report)
        if args.plot:
            from fmha_serve.server.plot import draw

            draw(json.loads(report), args.plot)


def _report(device: Device, rows: list[Row]) -> Row:
    from fmha_serve.selector.ceiling import read_ceiling_tb_per_s

    card, ceiling = detect_card(device), read_ceiling_tb_per_s(device)
    print(f"\nThe read ceiling of {card} is {ceiling:.3f} TB/s.")
    return {"device": str(device), "card": card, "read_ceiling_tb_per_s": ceiling, "results": rows}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def _cells(args: argparse.Namespace) -> list[Cell]:
    heads = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", args.heads)
    if not heads or int(heads[1]) % int(heads[2]):
        raise ConfigError(
            f"--heads {args.heads}: write query heads / KV heads, where the second divides the first: 32/8"
        )
    layer = LayerSpec(int(heads[1]), int(heads[2]), args.head_size, window=args.window)
    if not args.cells and (layer, args.page_size) != (LayerSpec(32, 8, 128), 32):
        raise ConfigError(f"Name a cell for that shape. {GRAMMAR}")
    cells = [Cell.parse(text, layer, args.page_size) for text in args.cells]
    return cells + (random_cells(args.random, args.seed) if args.random else []) or standard_cells()


def _measure_row(cell: Cell, kv_dtype: Dtype, device: Device, selector: Selector, names: list[str]) -> Row:
    from fmha_serve.selector.measure import cache_bytes, measure, measure_cudnn

    case = cell.case(kv_dtype, device)
    try:
        selected = selector.resolve({case: [0]}).routes[0].library
    except SetupError:
        selected = None
    refused = {name: [str(refusal) for refusal in library_for(name, case).refusals(case)] for name in names}
    results, failures = measure(cell, case, [name for name in names if not refused[name]])
    if peer := measure_cudnn(cell, case):
        results.append(peer)
    measured = [
        asdict(result)
        | {
            "tb_per_s": cache_bytes(cell, case) / result.time_us / 1e6,
            "tflops": cell.flops / result.time_us / 1e6,
        }
        for result in results
    ]
    return {
        "cell": str(cell),
        "phase": cell.phase,
        "kv_dtype": kv_dtype,
        "selected": selected,
        "libraries": measured,
        "failed": failures,
        "refused": {name: reasons for name, reasons in refused.items() if reasons},
    }


def _format_row(row: Row) -> str:
    lines = [f"\n{row['cell']} ({row['phase']}, {row['kv_dtype']})"]
    for result in row["libraries"]:
        name = result["library"] + "*" * result["rounds_queries"]
        lines.append(
            f" {'>' if result['library'] == row['selected'] else ' '} {name:<23}{result['time_us']:10.1f} µs"
            f"{result['tb_per_s']:8.3f} TB/s{result['tflops']:8.1f} TFLOP/s   error {result['error']:.4f}"
        )
    lines += [f"   {name} failed: {why}" for name, why in row["failed"].items()]
    if not row["libraries"]:
        lines += [f"   {name}: {'; '.join(reasons)}" for name, reasons in row["refused"].items()]
    return "\n".join(lines)
