"""Builds each job's request from its rule, so that a rule states its inputs and parameters once.

Each job gets one more input, the file that holds its request. Snakemake is told to force the jobs that are stale, and
is given mtimes under which it reruns no other.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from snakemake.io import ancient
from snakemake.iocontainers import Wildcards
from snakemake.settings.types import RerunTrigger
from snakemake_interface_storage_plugins.io import Mtime

from saco.core.digests import SCRATCH_DIRECTORY, hash_text
from saco.core.files import write_text
from saco.study.config.cache_keys import build_cache_key
from saco.study.execution.records import Digests, JobRequest
from saco.study.execution.staleness import StalenessChecker

REQUEST_INPUT = "request"  # the input that this module adds to every rule
UPSTREAM_INPUT = "upstream"  # inputs that are not an argument, because the stage finds them through its parameters
CHECK_FILE = SCRATCH_DIRECTORY / "checks" / "{run}"
# Rule parameters that the stage function is not called with.
JOB_PARAMETERS = ("stage", "version", "caption", "seed", "loads_models")
# Rule parameters that are not in the cache key. The last three are directories that a stage writes to.
NON_KEY_PARAMETERS = ("stage", "caption", "seed", "loads_models", "cache", "checkpoints", "results_dir")


def write_request(path: Path, request: JobRequest) -> None:
    write_text(path, request.model_dump_json(), durable=False)


def _resolve_paths(entry: Any, wildcards: Any) -> Any:
    """Return the path or list of paths that a rule's input or output `entry` has for `wildcards`."""
    if callable(entry):
        files = entry(wildcards)
        return [Path(file) for file in files] if isinstance(files, list) else Path(files)
    if isinstance(entry, list):
        return [_resolve_paths(item, wildcards) for item in entry]
    return Path(str(entry).format_map(dict(wildcards.items())))


class RuleReader:
    """`workflow` and `rules` are the Snakefile's objects of those names."""

    def __init__(self, workflow: Any, rules: Any, results_dir: Path) -> None:
        self._workflow = workflow
        self._rules = rules
        self._results_dir = results_dir
        self._stage_rules: dict[str, Any] = {}  # by the name in our Snakefile, which a `use rule` does not change
        self._request_inputs: dict[tuple[str, ...], list[str]] = {}  # by rule name and wildcard values
        self._built_requests: dict[tuple[str, ...], JobRequest] = {}  # by rule name and wildcards
        self.requests: dict[str, JobRequest] = {}  # by request file

    def register_stage_rules(self, versions: Mapping[str, object]) -> None:
        """Give each rule that has a `stage` parameter its `request` input, and its entry of `versions` as `version`."""
        for name, proxy in self._rules._rules.items():
            rule = proxy.rule
            if "stage" not in rule.params.keys():  # noqa: SIM118 (a Namedlist iterates over its values)
                continue
            self._stage_rules[name] = proxy
            if rule.input.get(REQUEST_INPUT):
                continue  # Snakemake reads a module again for each `use rule`, and keeps the earlier rules
            if versions[name] is not None:
                rule.set_params(version=versions[name])
            rule.input_modifier = rule.input_modifier or rule.output_modifier  # unset if the rule declares no input
            rule.set_input(**{REQUEST_INPUT: self._create_input_function(name)})

    def create_checker(self) -> StalenessChecker:
        """Return a checker with empty caches, which sees the files as they are now."""
        compare_settings = set(self._workflow.rerun_triggers) != {RerunTrigger.MTIME}
        return StalenessChecker(self._results_dir, compare_settings)

    # This is lazy because Snakemake sets its rerun triggers only after it has read the Snakefile.
    @cached_property
    def checker(self) -> StalenessChecker:
        return self.create_checker()

    def get_requests(self, jobs: Iterable[Any]) -> dict[str, JobRequest]:
        """Return the requests of Snakemake's `jobs`, by request file."""
        files = (str(file) for job in jobs for file in job.input.get(REQUEST_INPUT, ()))
        return {file: self.requests[file] for file in files if file in self.requests}

    def find_producer_request(self, output: Path) -> JobRequest | None:
        """Return the request of the job that writes `output` under the current config, or None if no rule matches."""
        for name, proxy in self._stage_rules.items():
            for pattern in proxy.rule.output:
                if match := pattern.match(str(output)):
                    return self._get_request(name, Wildcards(fromdict=match.groupdict()))
        return None

    @cached_property
    def required_files(self) -> set[Path] | None:
        """The run's target files and all that they depend on. None if a target is a rule or the check itself."""
        dag = self._workflow.dag
        pending = [Path(file) for file in dag.targetfiles]
        if dag.targetrules or not pending or any(path.parent == CHECK_FILE.parent for path in pending):
            return None
        files = set()
        while pending:
            path = pending.pop()
            if path not in files and (request := self.find_producer_request(path)):
                pending += request.inputs
            files.add(path)
        return files

    def _get_request(self, rule_name: str, wildcards: Any) -> JobRequest:
        key = (rule_name, *sorted(map(str, wildcards.items())))
        if key not in self._built_requests:
            self._built_requests[key] = self._build_request(rule_name, wildcards)
        return self._built_requests[key]

    def _build_settings(self, values: Mapping[str, Any], inputs: Iterable[Path]) -> tuple[dict[str, Any], Digests]:
        """Return the cache key of a job's `values`, and the digests of the files in it that are not `inputs`."""
        input_paths = set(inputs)
        external_digests: Digests = {}

        def describe_file(path: Path) -> str:
            if path in input_paths:
                return self.checker.records.get_relative_name(path)
            digest = external_digests[str(path)] = self.checker.get_digest(path)
            return digest + path.suffix.lower() if path.is_file() else digest  # the suffix selects the file's parser

        settings = {
            name: build_cache_key(value, describe_file)
            for name, value in values.items()
            if name not in NON_KEY_PARAMETERS
        }
        return settings, external_digests

    def _build_request(self, rule_name: str, wildcards: Any) -> JobRequest:
        rule = self._stage_rules[rule_name]
        values = {name: value(wildcards) if callable(value) else value for name, value in rule.params.items()}
        inputs: list[Path] = []
        for name, entry in rule.input.items():
            if name == REQUEST_INPUT:
                continue
            paths = _resolve_paths(entry, wildcards)
            inputs += paths if isinstance(paths, list) else [paths]
            if name != UPSTREAM_INPUT:
                values[name] = paths
        outputs = _resolve_paths(list(rule.output), wildcards)
        arguments = {name: value for name, value in values.items() if name not in JOB_PARAMETERS}
        arguments["out"] = outputs[0] if len(outputs) == 1 else outputs
        settings, external_digests = self._build_settings(values, inputs)
        return JobRequest(
            rule=rule_name,
            wildcards=dict(wildcards.items()),
            stage=values["stage"],
            arguments=to_jsonable_python(arguments),
            results_dir=self._results_dir,
            settings=settings,
            external_digests=external_digests,
            inputs=list(dict.fromkeys(inputs)),
            outputs=outputs,
            is_recorded="version" in values,
            seed=values.get("seed", 0),
        )

    def _schedule_if_stale(self, request: JobRequest) -> bool:
        """Return whether the job is stale. A target such as `all` requires every result, not only the final ones."""
        dag = self._workflow.dag
        require_outputs = any(not rule.output for rule in dag.targetrules)
        if not self.checker.is_up_to_date(request, require_outputs):
            dag.forcefiles.update(map(str, request.outputs))
            return True
        for path in request.outputs:
            if request.is_recorded and path.exists():
                mtime = self.checker.compute_ordered_mtime(self.checker.records.get_relative_name(path))
                self._workflow.iocache.mtime[str(path)] = Mtime(local=mtime)
        return False

    def _register_request(self, request: JobRequest) -> str:
        # One directory per request, because Snakemake lists each directory once and would miss a later file.
        request_hash = hash_text(request.model_dump_json())[:16]
        path = SCRATCH_DIRECTORY / "jobs" / f"{request.rule}-{request_hash}" / "request.json"
        if self._workflow.dryrun:
            self._workflow.iocache.exists_local[str(path)] = True
            self._workflow.iocache.mtime[str(path)] = Mtime(local=0)
        elif not path.exists():
            write_request(path, request)
        self.requests[str(path)] = request
        return str(path)

    @cached_property
    def _check_outputs(self) -> list[str]:
        """The output of this run's `check` job."""
        if RerunTrigger.INPUT in self._workflow.rerun_triggers:
            return []  # under that trigger, each run's new check file would count as a changed input
        return [str(CHECK_FILE).format(run=secrets.token_hex(4))]

    def _create_input_function(self, rule_name: str) -> Callable[[Any], list[str]]:
        return lambda wildcards: self._get_request_input(rule_name, wildcards)

    def _get_request_input(self, rule_name: str, wildcards: Any) -> list[str]:
        """Return the job's request file. A stale job that loads a model also depends on the `check` job."""
        key = (rule_name, *wildcards)
        if key not in self._request_inputs:
            request = self._get_request(rule_name, wildcards)
            is_stale = self._workflow.is_main_process and self._schedule_if_stale(request)
            files = [ancient(self._register_request(request))]
            if is_stale and self._stage_rules[rule_name].params.loads_models:
                files += self._check_outputs
            self._request_inputs[key] = files
        return self._request_inputs[key]
