"""Numbers and arrays as text, as JSON and as Python source, and back from what users type."""

import json
import math
import re
from typing import Any

import numpy as np

from oracle.errors import OracleError
from oracle.spec.dtypes import Array, DType

#: A longer array is written by its repeating part, if it has one.
_WRITTEN_OUT = 16
_MAX_TEXT = 1 << 20
_WORDS = {
    "inf": "Infinity",
    "infinity": "Infinity",
    "nan": "NaN",
    "true": "true",
    "false": "false",
    "none": "null",
    "null": "null",
}
_TOKEN = re.compile(r"[\w.+-]+|'[^']*'|\"[^\"]*\"|,\s*(?=[\])])|[()]")


def parse_assignment(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where VALUE is a number, a word or a nested list: input=[0,-inf], reduction=sum."""
    name, equals, value = (part.strip() for part in text.lstrip("\ufeff").partition("="))
    if not (name and equals and value):
        raise OracleError(f"{text[:60]!r} is not NAME=VALUE; write it like input=[0,-inf], quoted if it has spaces")
    if len(value) > _MAX_TEXT:
        raise OracleError(f"the value of {name} is over {_MAX_TEXT:,} characters; use compare --inputs with a file")
    # For a reduction, "none" is a word and not the absence of one.
    if value.lower() == "none" and name in ("reduction", "approximate"):
        return name, "none"
    try:
        return name, json.loads(_TOKEN.sub(_as_json, value))
    except (ValueError, RecursionError):
        raise OracleError(f"cannot read {name}={value[:60]}; write a number, a word or a list like [0,-inf]") from None


def _as_json(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] in ",()":
        return {"(": "[", ")": "]"}.get(token, "")
    for number in (int, float):
        try:
            return json.dumps(number(token))
        except ValueError:
            pass
    return _WORDS.get(token.lower()) or json.dumps(token.strip("'\"").lower())


def strict(value: Any) -> Any:
    """For strict JSON: non-finite numbers become "nan", "inf" and "-inf"."""
    if isinstance(value, np.ndarray | np.generic):
        return strict(value.tolist())
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _cycle(array: Array) -> Array:
    """The shortest start of the flattened array that, repeated, gives all of it."""
    flat = np.ascontiguousarray(array).ravel()
    bits = flat.view(np.int64)
    for period in np.flatnonzero(bits[1 : len(bits) // 2 + 1] == bits[0])[:256] + 1:
        if np.array_equal(bits[period:], bits[:-period]):
            return flat[:period]
    return flat


def cycled(part: Array, shape: tuple[int, ...]) -> dict[str, Any]:
    """The compact form of an array of the `shape` that repeats the `part`."""
    cycle = _cycle(part)
    return {"shape": list(shape), **({"cycle": cycle.tolist()} if len(cycle) > 1 else {"fill": cycle[0].item()})}


def compact(array: Array) -> Any:
    """Nested lists; or, for a large array, its "shape" with a constant "fill", a "cycle", or "runs" and "lengths"."""
    if array.size == 0:
        return {"shape": list(array.shape), "fill": 0}
    if array.size > _WRITTEN_OUT and len(cycle := _cycle(array)) < array.size:
        return cycled(cycle, array.shape)
    bits = np.ascontiguousarray(array).ravel().view(np.int64)
    starts = np.flatnonzero(np.r_[True, bits[1:] != bits[:-1]])
    if _WRITTEN_OUT * len(starts) < array.size:
        lengths = np.diff(starts, append=array.size)
        return {"shape": list(array.shape), "runs": array.ravel()[starts].tolist(), "lengths": lengths.tolist()}
    return array.tolist()


def expand(value: Any) -> Any:
    """The inverse of `compact`, also after `strict`."""
    if isinstance(value, dict) and "runs" in value:
        return np.repeat(expand(value["runs"]), value["lengths"]).reshape(value["shape"])
    if isinstance(value, dict):
        return np.resize(np.array(expand(value.get("cycle", value.get("fill")))), value["shape"])
    if isinstance(value, list):
        return [expand(item) for item in value]
    return float(value) if value in ("nan", "inf", "-inf") else value


def source(value: Any) -> str:
    """Python source for a number, a nested list or a result of `compact`; the last needs NumPy as `np`."""
    if isinstance(value, dict) and "runs" in value:
        return f"np.resize(np.repeat({source(value['runs'])}, {value['lengths']}), {tuple(value['shape'])})"
    if isinstance(value, dict):
        return f"np.resize({source(value.get('cycle', value.get('fill')))}, {tuple(value['shape'])})"
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def brief(value: Any, dtype: DType | None = None, digits: int = 4) -> str:
    """For people. With a dtype, a number gets as many digits as it takes to name it in that dtype."""
    if isinstance(value, dict) and "runs" in value:
        runs = [f"{length} of {brief(x, dtype)}" for x, length in zip(value["runs"], value["lengths"], strict=True)]
        return f"{'×'.join(map(str, value['shape']))} as {brief(runs)}"
    if isinstance(value, dict):
        content = brief(value["fill"], dtype) if "fill" in value else f"{brief(value['cycle'], dtype)} repeated"
        return f"{'×'.join(map(str, value['shape']))} of {content}"
    if isinstance(value, list):
        shown = [brief(item, dtype, digits) for item in value[:6]] + [f"…{len(value)} in all"] * (len(value) > 6)
        return f"[{','.join(shown)}]"
    if not isinstance(value, float):
        return str(value)
    for precision in range(1, 18) if dtype else ():
        if dtype and float(dtype.round(short := float(f"{value:.{precision}g}"))) == value:
            value, digits = short, max(precision, 6)
            break
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def percent(share: float) -> str:
    """The `share` as a percentage, with two digits."""
    return f"{brief(float(f'{100 * share:.2g}'), digits=6)}%"
