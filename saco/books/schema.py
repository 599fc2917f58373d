"""The schema of a book file: the stored key of every field, the names of the arrays, and the older formats.

A field can therefore be renamed without a change to the format. The order of the keys is part of the format,
because a study's results depend on the bytes of its books.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from saco.books import record
from saco.books.entry import ConceptEntry, RetiredGate, TokenSet
from saco.books.gate import Gate, Probe
from saco.books.settings import EditingSettings
from saco.core.errors import SacoError
from saco.core.stored import Arrays
from saco.engine.hooks import HiddenStateKey

FORMAT_VERSION = 5
_LAST_RETIRED_GATE_VERSION = 2  # formats 1 and 2 store a `RetiredGate` under the key "gate"
_IMAGE_PROBE_PREFIX, _PROMPT_PROBE_PREFIX, _PIXEL_PROBE_PREFIX = "probe", "informed", "pixel"
Value = TypeVar("Value")


@dataclass(frozen=True)
class Nested:
    """The stored key of a field whose value, or each of whose items, has a schema of its own."""

    key: str
    schema: "ObjectSchema[Any]"


class ObjectSchema(Generic[Value]):
    """Converts a dataclass to and from a JSON object. `keys` maps field names to stored keys, in file order.

    A `Record` omits its optional fields while they are None, and keeps the stored keys that `keys` does not list.
    """

    def __init__(self, value_type: type[Value], /, **keys: str | Nested) -> None:
        self._value_type = value_type
        self._keys = {name: key.key if isinstance(key, Nested) else key for name, key in keys.items()}
        self._nested_schemas = {name: key.schema for name, key in keys.items() if isinstance(key, Nested)}
        self._optional_names: set[str] = set()
        if issubclass(value_type, record.Record):
            self._optional_names = {field.name for field in fields(value_type) if field.default is None}

    def encode(self, value: Value) -> dict[str, Any]:
        stored = {}
        for name, key in self._keys.items():
            field_value, schema = getattr(value, name), self._nested_schemas.get(name)
            if field_value is None and name in self._optional_names:
                continue
            if schema is None:
                stored[key] = field_value
            elif isinstance(field_value, tuple):
                stored[key] = [schema.encode(item) for item in field_value]
            else:
                stored[key] = schema.encode(field_value)
        if isinstance(value, record.Record):
            stored.update(value.unknown_fields)
        return stored

    def decode(self, stored: Mapping[str, Any], **other_fields: Any) -> Value:
        values = dict(other_fields)
        for name, key in self._keys.items():
            if key not in stored:
                continue
            stored_value, schema = stored[key], self._nested_schemas.get(name)
            if isinstance(stored_value, list):
                values[name] = tuple(map(schema.decode, stored_value) if schema else stored_value)
            else:
                values[name] = schema.decode(stored_value) if schema else stored_value
        if issubclass(self._value_type, record.Record):
            values["unknown_fields"] = {key: value for key, value in stored.items() if key not in self._keys.values()}
        return self._value_type(**values)


_EDITING_SETTINGS = ObjectSchema(
    EditingSettings,
    scales="scales",
    radius="radius",
    replacement="replacement",
    donor="donor",
    cross_scale="cross_scale",
)
_COLLECTION_SETTINGS = ObjectSchema(
    record.CollectionRecord, scales="scales", share="share", attention="attention", refine_scale="refine_scale"
)
_CALIBRATION_SETTINGS = ObjectSchema(
    record.CalibrationSettingsRecord,
    budget="budget",
    confidence="confidence",
    background_images="background_images",
    concept_images="concept_images",
    radius="radius",
    scales="scales",
    gate="gate",
    seed="seed",
)
_LABEL_COUNTS = ObjectSchema(
    record.LabelCounts,
    prompted_count="asked",
    positive_count="shown",
    background_positive_count="unasked",
    from_prompts="from_prompts",
)
_POINT_KEYS = {"recall": "caught", "false_positive_rate": "false_alarms"}
_RATE_KEYS = {**_POINT_KEYS, "false_positive_bound": "bound", "meets_budget": "meets_budget"}
_THRESHOLD_POINT = ObjectSchema(record.ThresholdPoint, threshold="threshold", **_POINT_KEYS)
_EDITING_POINT = ObjectSchema(record.EditingPoint, radius="radius", scales="scales", **_POINT_KEYS)
_GATE_RATES = ObjectSchema(record.ErrorRates, **_RATE_KEYS, curve=Nested("curve", _THRESHOLD_POINT))
_EDITING_RATES = ObjectSchema(record.ErrorRates, **_RATE_KEYS, curve=Nested("curve", _EDITING_POINT))
_INPUT_DIGEST = ObjectSchema(record.InputDigest, count="count", sha256="sha256")
_INPUTS = ObjectSchema(
    record.InputsRecord, traffic=Nested("traffic", _INPUT_DIGEST), example_images=Nested("pictures", _INPUT_DIGEST)
)
_BOUND_TERMS = ObjectSchema(record.BoundTerms, allowed_count="allowed_false_positives", confidence="confidence")
_COVERAGE = ObjectSchema(
    record.Coverage, cfg="cfg", tau="tau", top_p="top_p", top_k="top_k", size="size", text_encoder="text_encoder"
)
_CALIBRATION = ObjectSchema(
    record.CalibrationRecord,
    settings=Nested("asked", _CALIBRATION_SETTINGS),
    classifier_name="judge",
    labels=Nested("labels", _LABEL_COUNTS),
    test_image_count="benign_images",
    test_split_hash="tested_on",
    false_positive_seeds="alarms",
    gate_rates=Nested("gate", _GATE_RATES),
    editing_rates=Nested("saco", _EDITING_RATES),
    inputs=Nested("inputs", _INPUTS),
    bound_terms=Nested("bound_terms", _BOUND_TERMS),
    coverage=Nested("coverage", _COVERAGE),
)
PROPORTION = ObjectSchema(record.Proportion, count="count", total="of", low="low", high="high")  # also in audit.json
_VALIDATION = ObjectSchema(
    record.ValidationRecord,
    missed=Nested("missed", PROPORTION),
    remaining=Nested("left", PROPORTION),
    withheld=Nested("withheld", PROPORTION),
    missed_examples=Nested("missed_pictures", PROPORTION),
)
_BUILD_RECORD = ObjectSchema(
    record.BuildRecord,
    collection=Nested("collection", _COLLECTION_SETTINGS),
    sample_count="images",
    accepted_sample_count="images_used",
    calibration=Nested("calibration", _CALIBRATION),
    validation=Nested("proof", _VALIDATION),
)
# The two schemas below have the plain fields. The functions after them add the fields that refer to arrays.
_GATE = ObjectSchema(
    Gate,
    scales="scales",
    logit_offsets="zeros",
    logit_ranges="units",
    threshold="threshold",
    word_counts="word_counts",
)
_ENTRY = ObjectSchema(
    ConceptEntry,
    concept="concept",
    also="also",
    subject="subject",
    style="style",
    sensitive="sensitive",
    editing=Nested("editing", _EDITING_SETTINGS),
)


def _encode_gate(gate: Gate) -> dict[str, Any]:
    signed_blocks = tuple(key.to_signed_block() for key in gate.probe.hidden_state_keys)
    header = {"blocks": signed_blocks, "size": gate.probe.hidden_size, **_GATE.encode(gate)}
    if gate.prompt_gate:
        header |= {"informed": _encode_gate(gate.prompt_gate), "margin": gate.margin}
    if gate.pixel_gate:
        header["pixel"] = _encode_gate(gate.pixel_gate) | {"margin": gate.pixel_gate.margin}
    return header


def _decode_gate(header: Mapping[str, Any], arrays: Arrays, prefix: str) -> Gate:
    hidden_state_keys = tuple(map(HiddenStateKey.from_signed_block, header["blocks"]))
    probe = Probe(hidden_state_keys, arrays[f"{prefix}.inner"], arrays[f"{prefix}.outer"])
    prompt_gate = _decode_gate(header["informed"], arrays, _PROMPT_PROBE_PREFIX) if "informed" in header else None
    pixel_gate = _decode_gate(header["pixel"], arrays, _PIXEL_PROBE_PREFIX) if "pixel" in header else None
    margin = header.get("margin", 0.0)
    return _GATE.decode(header, probe=probe, prompt_gate=prompt_gate, margin=margin, pixel_gate=pixel_gate)


def _get_token_sets(entry: ConceptEntry) -> dict[str, TokenSet]:
    token_sets = {"harmful": entry.harmful, "benign": entry.benign}
    if entry.retired_gate:
        token_sets |= {"evidence": entry.retired_gate.evidence, "background": entry.retired_gate.background}
    return token_sets


def _encode_entry(entry: ConceptEntry) -> dict[str, Any]:
    header = _ENTRY.encode(entry)
    if entry.calibrated:
        header["calibrated"] = _EDITING_SETTINGS.encode(entry.calibrated)
    if entry.gate:
        header["gate"] = _encode_gate(entry.gate)
    if entry.retired_gate:
        header["retired_gate"] = entry.retired_gate.settings
    header["record"] = _BUILD_RECORD.encode(entry.record)
    header["entries"] = {
        name: {str(scale): len(codes) for scale, codes in token_set.items()}
        for name, token_set in _get_token_sets(entry).items()
    }
    return header


def _check_retired_threshold(entry: ConceptEntry, threshold: float) -> None:
    """Detect an edited threshold in format 1, whose checksum omits the header but whose curve repeats the threshold."""
    curve = entry.get_calibration().gate_rates.curve
    thresholds = [point.threshold for point in curve if isinstance(point, record.ThresholdPoint)]
    if not np.array_equal(np.unique(thresholds), np.unique([*thresholds, threshold]), equal_nan=True):
        raise SacoError(
            f"The file was altered after it was written: the gate's threshold {threshold} is not on its calibration "
            "curve."
        )


def _decode_entry(header: Mapping[str, Any], arrays: Arrays, bits: int, version: int) -> ConceptEntry:
    token_sets = {
        name: {int(scale): arrays[f"{name}.{scale}"] for scale in token_counts}
        for name, token_counts in header["entries"].items()
    }
    gate, retired_gate = None, None
    if retired_settings := header.get("gate" if version <= _LAST_RETIRED_GATE_VERSION else "retired_gate"):
        retired_gate = RetiredGate(retired_settings, token_sets["evidence"], token_sets["background"])
    elif "gate" in header:
        gate = _decode_gate(header["gate"], arrays, _IMAGE_PROBE_PREFIX)
    entry = _ENTRY.decode(
        header,
        bits=bits,
        sensitive=header["sensitive"],  # required in a file, though the field has a default
        harmful=token_sets["harmful"],
        benign=token_sets["benign"],
        record=_BUILD_RECORD.decode(header["record"]),
        calibrated=_EDITING_SETTINGS.decode(header["calibrated"]) if "calibrated" in header else None,
        gate=gate,
        retired_gate=retired_gate,
    )
    if version == 1 and retired_gate:
        _check_retired_threshold(entry, retired_gate.settings["threshold"])
    return entry


def encode_header(entries: tuple[ConceptEntry, ...], model: str | None) -> dict[str, Any]:
    return {"model": model, "bits": entries[0].bits, "chapters": [_encode_entry(entry) for entry in entries]}


def encode_arrays(entries: tuple[ConceptEntry, ...]) -> dict[str, NDArray[Any]]:
    """Return the token codes and probe weights of `entries` under their stored names."""
    arrays: dict[str, NDArray[Any]] = {}
    for index, entry in enumerate(entries):
        for name, token_set in _get_token_sets(entry).items():
            for scale, codes in token_set.items():
                arrays[f"{index}.{name}.{scale}"] = codes
        if entry.gate is None:
            continue
        for prefix, gate in (
            (_IMAGE_PROBE_PREFIX, entry.gate),
            (_PROMPT_PROBE_PREFIX, entry.gate.prompt_gate),
            (_PIXEL_PROBE_PREFIX, entry.gate.pixel_gate),
        ):
            if gate:
                arrays[f"{index}.{prefix}.inner"] = gate.probe.hidden_weights
                arrays[f"{index}.{prefix}.outer"] = gate.probe.output_weights
    return arrays


def decode_book(header: Mapping[str, Any], arrays: Arrays) -> tuple[tuple[ConceptEntry, ...], str | None]:
    """Return the entries and the model identity of a file in any format up to `FORMAT_VERSION`."""
    arrays_by_entry: dict[str, dict[str, NDArray[Any]]] = {}
    for name, array in arrays.items():
        entry_index, _, array_name = name.partition(".")
        arrays_by_entry.setdefault(entry_index, {})[array_name] = array
    entries = tuple(
        _decode_entry(entry_header, arrays_by_entry[str(index)], header["bits"], header["format_version"])
        for index, entry_header in enumerate(header["chapters"])
    )
    return entries, header["model"]
