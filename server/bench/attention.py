"""`fmha-serve bench attention`: every library and the selected route, side by side, on any shape."""

import argparse
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fmha_serve.backends.registry import libraries, library_for
from fmha_serve.core.case import PAGE_SIZES, Dtype, LayerKind, LayerSpec
from fmha_serve.core.device import Device, detect_device
from fmha_serve.core.errors import ConfigError, SetupError
from fmha_serve.selector.cells import GRAMMAR, SUITES, Cell, Suite, latent_layer, random_cells
from fmha_serve.selector.costs import cache_bytes, flops
from fmha_serve.selector.defaults import first_name
from fmha_serve.selector.node import detect_card
from fmha_serve.selector.selector import Selector
from fmha_serve.server.bench.files import check_json_writable, check_plot_file, write_json

Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cells", nargs="*", metavar="CELL", help=f"{GRAMMAR} With none, the standard cells run.")
    add(
        "--layer",
        type=LayerKind,
        choices=list(LayerKind),
        default=LayerKind.GQA,
        help="(default gqa) each kind has its own standard cells, default shape and KV dtypes",
    )
    add("--heads", help="query heads / KV heads (default for gqa 32/8)")
    add("--head_size", type=_positive, help="(default 128, and 192 for an expanded mla key)")
    add("--value_size", type=_positive, help="of an expanded mla value (default 128)")
    add("--page_size", type=int, choices=PAGE_SIZES, help="(default for gqa 32)")
    add("--index_dtype", type=Dtype, choices=[Dtype.BF16, Dtype.FP8], help="of a sparse layer (default bf16)")
    add("--window", type=_positive, help="keys that a query sees (default: all)")
    add("--kv_dtype", type=Dtype, action="append", help="repeatable (default for gqa bf16, fp8 and nvfp4)")
    add("--library", choices=libraries(), action="append", help="repeatable (default: all)")
    add("--random", type=_positive, metavar="N", help="run N random shapes instead")
    add("--seed", type=int, default=0, help="for --random (default 0)")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--plot", type=Path, metavar="FILE", help="also draw them there, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    suites = [suite for suite in SUITES if suite.layer.kind is args.layer]
    cells, selector = _cells(args, suites), Selector.from_environment()
    check_json_writable(args.json)
    if args.plot:
        check_plot_file(args.plot)
    device, rows = detect_device(), []
    print(f"On {device}. > marks the selected route, and * a library that rounds queries to FP8.")
    for cell in cells:
        for kv_dtype in args.kv_dtype or suites[0].kv_dtypes:
            rows.append(_measure_row(cell, kv_dtype, device, selector, args.library or list(libraries())))
            print(_format_row(rows[-1]), flush=True)
    if args.json or args.plot:
        report = _report(device, rows)
        write_json(report, args.json)
        if args.plot:
            from fmha_serve.server.bench.plot import draw

            draw(report, args.plot)


def _report(device: Device, rows: list[Row]) -> Row:
    from fmha_serve.selector.ceiling import read_ceiling_tb_per_s

    card, ceiling = detect_card(device), read_ceiling_tb_per_s(device)
    print(f"\nThe read ceiling of {card} is {ceiling:.3f} TB/s.")
    return {"device": str(device), "card": card, "read_ceiling_tb_per_s": ceiling, "results": rows}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def _cells(args: argparse.Namespace, suites: list[Suite]) -> list[Cell]:
    default = suites[0]
    layer, page_size = _shaped(default.layer, args), args.page_size or default.page_size
    if args.random and layer.kind is not LayerKind.GQA:
        raise ConfigError(f"--random draws only gqa shapes. Name cells for --layer {layer.kind}. {GRAMMAR}")
    if args.cells:
        suites = [Suite(layer, page_size, " ".join(args.cells))]
    elif (layer, page_size) != (default.layer, default.page_size):
        raise ConfigError(f"Name a cell for that shape. {GRAMMAR}")
    elif args.random:
        suites = []
    cells = [
        Cell.parse(text, _with_index_dtype(suite.layer, args.index_dtype), suite.page_size)
        for suite in suites
        for text in suite.cells.split(" ")
    ]
    return cells + random_cells(args.random or 0, args.seed)


def _shaped(layer: LayerSpec, args: argparse.Namespace) -> LayerSpec:
    if args.heads is not None:
        heads = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", args.heads)
        if not heads or int(heads[1]) % int(heads[2]):
            raise ConfigError(
                f"--heads {args.heads}: write query heads / KV heads, "
                "where the second divides the first: 32/8"
            )
        layer = replace(layer, num_heads=int(heads[1]), num_kv_heads=int(heads[2]))
    if layer.latent and (layer.num_kv_heads > 1 or (args.head_size or 192) <= 64):
        raise ConfigError("An mla layer has one KV head, and 64 rotary channels within --head_size.")
    if args.value_size and not layer.latent:
        raise ConfigError("--value_size needs --layer mla.")
    if layer.conv_taps and layer.group_size > 1:
        raise ConfigError("A recurrent layer has a state for each head. Write --heads N/N.")
    if args.window and layer.kind is not LayerKind.GQA:
        raise ConfigError("--window needs --layer gqa.")
    if args.index_dtype and not layer.sparsity:
        raise ConfigError("--index_dtype needs --layer sparse.")
    if layer.latent:
        return latent_layer(layer.num_heads, args.head_size or 192, args.value_size or 128)
    return replace(layer, head_dim=args.head_size or layer.head_dim, window=args.window)


def _with_index_dtype(layer: LayerSpec, dtype: Dtype | None) -> LayerSpec:
    return replace(layer, sparsity=layer.sparsity and replace(layer.sparsity, index_dtype=dtype))


def _measure_row(cell: Cell, kv_dtype: Dtype, device: Device, selector: Selector, names: list[str]) -> Row:
    from fmha_serve.selector.measure import dense_time_us, measure, measure_peers

    case = cell.case(kv_dtype, device)
    try:
        selected = selector.resolve({case: [0]}).routes[0].library
    except SetupError:
        selected = None
    refused = {name: [str(refusal) for refusal in library_for(name, case).refusals(case)] for name in names}
    timed: dict[str, str] = {}  # the same kernels run once, under the selected name if they have it
    for name in names:
        if not refused[name] and (name == selected or first_name(name, case) not in timed):
            timed[first_name(name, case)] = name
    results, failures = measure(cell, case, list(timed.values()))
    results += measure_peers(cell, case, [result.library for result in results])
    measured = [
        asdict(result)
        | {
            "tb_per_s": cache_bytes(cell, case) / result.time_us / 1e6,
            "tflops": flops(cell) / result.time_us / 1e6,
        }
        for result in results
    ]
    return {
        "cell": str(cell),
        "phase": cell.phase,
        "kv_dtype": kv_dtype,
        "selected": selected,
        "libraries": measured,
        "dense_time_us": dense_time_us(cell, case),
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
    if row["dense_time_us"]:
        lines.append(f"   {'native, over all keys':<23}{row['dense_time_us']:10.1f} µs")
    lines += [f"   {name} failed: {why}" for name, why in row["failed"].items()]
    if not row["libraries"]:
        lines += [f"   {name}: {'; '.join(reasons)}" for name, reasons in row["refused"].items()]
    return "\n".join(lines)
