"""Renders GPUs and their checks. One GPU fits on a screen, and identical ones share a table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from gpucheck.machine.facts import Facts
from gpucheck.machine.model import DeviceFacts
from gpucheck.machine.node_model import NodeFacts
from gpucheck.report.model import Check, Device
from gpucheck.report.terminal.node import node_rows
from gpucheck.report.terminal.parts import figure_label, figure_text, labelled, status_of, table, text
from gpucheck.util import words

_COLUMNS = 8


def _outcome(check: Check) -> Text:
    return Text.assemble(status_of(check.status), ": ", text(check.summary or check.reason or ""))


def _unjudged_note(devices: Sequence[Device]) -> list[Text]:
    """Return a note that names the GPUs whose speed was not judged, since a table has no room for summaries."""
    shared = [str(device.index) for device in devices if not all(check.judged for check in device.checks)]
    return [text(f"Speed was not judged on GPU {', '.join(shared)}, which may be shared.")] if shared else []


def check_results(devices: Sequence[Device], node: NodeFacts | None = None) -> list[RenderableType]:
    """Return the checks' outcomes, in full for one GPU and as a table for several, and then the node's state."""
    if len(devices) == 1:
        (device,) = devices
        checks = labelled({**{check.name: _outcome(check) for check in device.checks}, **node_rows(node)})
        return [text(f"GPU {device.index}  {device.name or 'unknown'}", "bold"), checks]
    has_speeds = any(_figures(check) for device in devices for check in device.checks)
    grids = _by_check(devices) if len(devices[0].checks) > 1 or has_speeds else [_by_gpu(devices)]
    notes = {**_reasons(devices), **node_rows(node)}
    return [*grids, *_unjudged_note(devices), *([text(""), labelled(notes)] if any(notes.values()) else [])]


def _figures(check: Check) -> dict[str, float]:
    """Return a check's speeds, judged or not. Of the copies to peers, that is the slowest."""
    figures = check.model_copy(update={"metrics": {**check.metrics, "judged": True}}).speeds
    if peers := check.metrics.get("peers"):
        return {"slowest_gb_s": min(each["gb_s"] for each in peers)}
    return figures | {f"{name}_gb_s": speed for name, speed in check.metrics.get("bus_gb_s", {}).items()}


def _by_check(devices: Sequence[Device]) -> Iterator[RenderableType]:
    """Yield tables with a column for each GPU, and under each check a row for each of its speeds."""
    for first in range(0, len(devices), _COLUMNS):
        part = devices[first : first + _COLUMNS]
        indices = [str(device.index) for device in part]
        grid = table("GPU", *indices, right=indices)
        grid.padding, grid.columns[0].no_wrap = (0, 1, 0, 0), True
        for name in dict.fromkeys(check.name for device in part for check in device.checks):
            row = [next((check for check in device.checks if check.name == name), None) for device in part]
            grid.add_row(text(name), *map(_cell, row))
            figures = [_figures(check) if check else {} for check in row]
            for figure in dict.fromkeys(figure for each in figures for figure in each):
                label = figure_label(f"{name} {figure}").removeprefix(name)
                cells = (text(figure_text(each[figure]) if figure in each else "") for each in figures)
                grid.add_row(text(f" {label}", "dim"), *cells)
        yield grid


def _cell(check: Check | None) -> Text:
    return text("") if check is None else text("skip") if check.status == "skipped" else status_of(check.status)


def _reasons(devices: Sequence[Device]) -> dict[str, object]:
    """Return, for each check that was skipped or did not run, each reason once, with its GPUs unless it is all's."""
    gpus: dict[str, dict[tuple[str, str | None], list[str]]] = defaultdict(lambda: defaultdict(list))
    for device in devices:
        for check in device.checks:
            if check.status in ("skipped", "not_run"):
                gpus[check.name][check.status.replace("_", " "), check.reason].append(str(device.index))
    return {
        name: "\n".join(
            f"{status}{'' if len(own) == len(devices) else ' on GPU ' + ', '.join(own)}: {reason}"
            for (status, reason), own in reasons.items()
        )
        for name, reasons in gpus.items()
    }


def _by_gpu(devices: Sequence[Device]) -> RenderableType:
    grid = table("GPU", "name", "PCI", *(check.name for check in devices[0].checks))
    for device in devices:
        cells = (
            text(each or "?")
            for each in (str(device.index), device.name, (device.pci_address or "").removeprefix("0000:"))
        )
        grid.add_row(*cells, *(status_of(check.status) for check in device.checks))
    return grid


def probed_gpus(
    devices: Sequence[Device], facts: Facts, node: NodeFacts | None = None
) -> Iterator[list[RenderableType]]:
    """Yield what `probe` found, with one block of hardware facts for each GPU model."""
    if len(devices) > 1:
        yield check_results(devices)
    models = {(each.name, each.memory_bytes, each.sm_count): each for each in reversed(facts.devices) if each.name}
    for each in reversed(models.values()):
        record = next((device for device in devices if device.index == each.index), None)
        rows = _hardware(each, record.tier if record else None)
        if len(devices) == 1 and record and record.checks:
            board = {"serial": record.serial, "part": record.part_number}
            rows = {"Board": ", ".join(f"{name} {value}" for name, value in board.items() if value), **rows}
            rows = {"Identity": f"{each.uuid}, PCI {each.pci_address}", **rows, "Test": _outcome(record.checks[0])}
        if each is next(iter(models.values())):  # the last block, to spare the screen a heading
            rows |= node_rows(node)
        yield [text(f"GPU {each.index}  {each.name}" if len(devices) == 1 else each.name, "bold"), labelled(rows)]


def _hardware(device: DeviceFacts, tier: str | None) -> dict[str, object]:
    def line(*parts: tuple[str, Any]) -> str:
        return ", ".join(template.format(value) for template, value in parts if value)

    def size(nbytes: int | None) -> str | None:
        return words.size(nbytes) if nbytes else None

    def features(state: bool | None) -> str:
        return ", ".join(name for name, present in device.features.items() if present is state)

    def unavailable(status: str) -> str:
        return ", ".join(name for name, why in unread.items() if why.status == status)

    unread = {**device.unavailable, **(device.nvml.unavailable if device.nvml else {})}
    return {
        "Compute": line(
            ("capability {}", device.capability),
            ("tier {}", tier),
            ("{} SMs", device.sm_count),
            ("{:,} MHz", (device.sm_clock_khz or 0) // 1000),
        ),
        "Memory": line(
            ("{}", size(device.memory_bytes)),
            ("{:,.0f} GB/s in theory", device.theoretical_bandwidth_gb_s),
            ("{} of L2", size(device.l2_bytes)),
            ("ECC {}", device.nvml and {"enabled": "on", "disabled": "off"}.get(device.nvml.ecc_mode or "")),
        ),
        "A block": line(
            ("{:,} threads", device.max_threads_per_block),
            ("warps of {}", device.warp_size),
            ("{} shared", size(device.max_shared_bytes_per_block or device.shared_bytes_per_block)),
            ("{:,} registers", device.registers_per_block),
        ),
        "Features": features(True),
        "Lacks": features(False),
        "Not reported": unavailable("not_supported"),
        "Query failed": unavailable("failed"),
    }
