"""Runs all of `probe`'s rules on one machine's facts. The same facts give the same findings on any machine."""

from collections.abc import Sequence

from gpucheck.diagnose.driver_rules import hardware
from gpucheck.diagnose.driver_rules.multi_gpu import communication_limits
from gpucheck.diagnose.driver_rules.order import misleading_numbers, missing_gpus
from gpucheck.diagnose.driver_rules.view import MISSING, DriverView
from gpucheck.diagnose.gpu_rules.cuda_errors import cuda_failure, failed_queries, unless_start_was_refused
from gpucheck.diagnose.gpu_rules.health import health_findings
from gpucheck.diagnose.python_rules import order
from gpucheck.diagnose.python_rules.hardware import Hardware, TargetGpu
from gpucheck.diagnose.python_rules.problem import major_minor
from gpucheck.diagnose.require_option import Requirement
from gpucheck.machine.facts import Facts
from gpucheck.report.model import Finding

# Findings that only a live run can observe. Every other finding of `probe` follows from its facts.
_RUNTIME_ONLY = """wrong-result driver-hang driver-crash timeout interrupted cupy-broken compiler-broken
    compiler-unusable missing-extra missing-bindings unsupported-device tier-not-in-compiler extra-available
    inconclusive reference-mismatch transfer-corrupt"""
RUNTIME_ONLY_CODES = frozenset(_RUNTIME_ONLY.split())


def diagnose(facts: Facts, observed: Sequence[Finding] = ()) -> list[Finding]:
    """Return the `observed` findings of a run plus those that follow from `facts`, with each cause listed once."""
    code = facts.cuda.error_code if facts.cuda else None
    found = [*observed, *(unless_start_was_refused(each, code) for each in missing_gpus(facts))]
    for device in facts.devices:
        if device.unavailable or device.name:  # one that never answered has neither
            found += filter(None, [failed_queries(device)])
        health = health_findings(device)
        errors = [each for each in facts.launch_errors if each.device == device.index and each.code != MISSING]
        found += [*(cuda_failure(device, each.code, each.text) for each in errors), *health]
        if any(each.severity == "error" for each in health):
            # The counters name the cause of whatever a launch on this GPU ran into.
            symptoms = ("cuda-error", "device-query-failed", "inconclusive", *(each.code for each in health))
            found = [
                each for each in found if each in health or each.device != device.uuid or each.code not in symptoms
            ]
    found += misleading_numbers(facts)
    found += communication_limits(facts)
    if facts.python:
        python_findings = order.diagnose(facts.python, _hardware(facts))
        if facts.python.prefix == facts.host.prefix and any(_breaks_cupy(each) for each in python_findings):
            found = [each for each in found if each.code != "cupy-broken"]
        found += python_findings
    found += filter(None, [hardware.platform_limits(facts.host)])
    return [each for position, each in enumerate(found) if each not in found[:position]]


def _breaks_cupy(found: Finding) -> bool:
    return found.severity == "error" and "cupy" in found.evidence.get("packages", ())


def unmet_frameworks(requirements: Sequence[Requirement], facts: Facts) -> list[Finding]:
    """Return a finding for each framework that `--require` names and that cannot use the GPUs."""
    found = []
    for requirement in filter(lambda each: each.is_framework, requirements):
        target = _hardware(facts)
        why = order.unusable(requirement.subject, facts.python, target) if facts.python else "no Python was read"
        if why or not target.gpus:
            found.append(requirement.unmet(why or "there is no usable GPU"))
    return found


def _hardware(facts: Facts) -> Hardware:
    """Describe the machine in the form that the Python rules take."""
    host = facts.host
    profiles = [(device, profile) for device in facts.devices if (profile := device.profile())]
    return Hardware(
        gpus=tuple(TargetGpu(profile.name, profile.capability, device.uuid) for device, profile in profiles),
        nvidia_hardware=hardware.is_present(DriverView.of(facts)),
        driver_cuda=major_minor(facts.cuda.version) if facts.cuda and profiles else None,
        jetson=host.jetson,
        in_container=bool(host.container),
        system=host.system,
        variables=host.variables,
        family=host.family,
    )
