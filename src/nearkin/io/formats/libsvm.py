"""Reading LIBSVM's sparse format: a label on each line, and then pairs such as ``3:0.5``."""

import io
import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from scipy import sparse

from nearkin._utils.arrays import SparseRows
from nearkin.io.batches import Batch
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.source import Source, cause_of

LABEL = "label"

_BATCH_CHARACTERS = 1 << 22  # Of text that is parsed at once.
# Digits must match in only one way, or a line that fails takes exponential time.
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_LABEL = rf"{_NUMBER}|(?:[A-Za-z][\w-]*|[0-9]+(?:,[0-9]+)+)(?=\s)"  # Or a word, or several labels.
_LINE = re.compile(rf"(?:(?P<label>{_LABEL})(?:\s+|$))?(?:(?:qid|[0-9]+):{_NUMBER}(?:\s+|$))*")
_TIMES = re.compile(r"\S+(?:\s+(?:[01]?[0-9]|2[0-4]):[0-5][0-9])+|\S+\s+[0-9]{1,2}:[0-5][0-9]")
_INDEX_ZERO = re.compile(r"(?m)^(?:[^#\n]*[ \t])?0:")


def looks_like_libsvm(lines: list[str], is_expected: bool) -> bool:
    """Tell whether every line is a label followed by ``index:value`` pairs.

    A line may lack either part. Unless LIBSVM `is_expected`, at least one line must have both.
    """
    lines = [text for line in lines if (text := line.partition("#")[0].strip())]
    matches = [_LINE.fullmatch(line) for line in lines]
    if not lines or not all(matches):
        return False
    has_both = any(match and match["label"] and ":" in match[0] for match in matches)
    # A number and a time of day, as in "3 12:30", are two columns.
    are_times = all(map(_TIMES.fullmatch, lines))
    return is_expected or (has_both and not are_times)


def _first_index(source: Source, dialect: Dialect) -> int:
    """Tell whether columns count from 1, as LIBSVM has it, or from 0, as scikit-learn writes."""
    remembered = dialect.remembered.first_index
    if remembered == 0:
        return 0
    with source.open_text() as file:
        blocks = iter(lambda: "".join(file.readlines(_BATCH_CHARACTERS)), "")
        has_zero = any(_INDEX_ZERO.search(block) for block in blocks)
    if has_zero and remembered == 1:
        raise ValueError(
            f"{source.name} counts its columns from 0, and the file that it is compared with "
            "counts from 1; write both in one way."
        )
    return 0 if has_zero else 1


def _parse(rows: list[str], first_index: int) -> SparseRows:
    from sklearn.datasets import load_svmlight_file  # Slow to import, and seldom needed.

    content = "".join(f"0 {row}\n" for row in rows).encode()
    matrix, _ = load_svmlight_file(io.BytesIO(content), zero_based=first_index == 0)
    if not np.isfinite(matrix.data).all():
        raise ValueError("a value is not finite")
    return sparse.csr_array(matrix)


def _matrix(rows: list[str], numbers: list[int], first_index: int, source: str) -> SparseRows:
    """Parse rows of pairs as a sparse matrix.

    scikit-learn's error does not say which row is wrong, so that row is found by bisection.
    """
    try:
        return _parse(rows, first_index)
    except (ValueError, OverflowError) as error:
        if len(rows) > 1:
            half = len(rows) // 2
            _matrix(rows[:half], numbers[:half], first_index, source)
            _matrix(rows[half:], numbers[half:], first_index, source)
        raise ValueError(
            f"Line {numbers[0]} of {source} is not in LIBSVM's format ({cause_of(error)})."
        ) from None


def read_libsvm(source: Source, dialect: Dialect, expected: Collection[str]) -> Iterator[Batch]:
    """Read the labels and the pairs as two columns of text, and the pairs as a sparse matrix."""
    first_index = _first_index(source, dialect)
    file_format = FileFormat("LIBSVM", source.encoding, first_index=first_index)
    n_lines = 0
    n_rows = 0
    with source.open_text() as file:
        while lines := file.readlines(_BATCH_CHARACTERS):
            labels = []
            rows = []
            numbers = []
            for number, line in enumerate(lines, n_lines + 1):
                if line.partition("#")[0].strip():
                    first = line.split(maxsplit=1)[0]
                    label = "" if ":" in first else first
                    labels.append(label)
                    rows.append(line.strip().removeprefix(label).lstrip())
                    numbers.append(number)
            n_lines += len(lines)
            n_rows += len(rows)
            if rows:
                cells = pa.table({"features": rows, LABEL: labels})
                matrix = _matrix(rows, numbers, first_index, source.name)
                yield Batch(cells, np.array(numbers, np.int64), file_format, matrix=matrix)
    if not n_rows:
        raise ValueError(f"{source.name} is empty.")


def with_width(matrix: SparseRows, n_columns: int) -> SparseRows:
    """Give sparse rows `n_columns` columns, by adding empty ones or dropping the last ones."""
    if matrix.shape[1] > n_columns:
        return matrix[:, :n_columns]
    parts = matrix.data, matrix.indices, matrix.indptr
    return sparse.csr_array(parts, (matrix.shape[0], n_columns))
