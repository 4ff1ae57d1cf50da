"""Parquet's INT96 times, as Spark, Hive and Impala write them.

They have nanoseconds and reach far beyond the year 9999. Arrow's times have 64 bits, and by default it reads
INT96 as nanoseconds, which silently wrap around outside the years 1677 to 2262.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dsir.compiled.jit import Integers
from dsir.corpus.stored import Damaged
from dsir.corpus.table import column_of

log = logging.getLogger(__name__)

_MOST_MICROSECONDS = np.iinfo(np.int64).max // 1000  # that nanoseconds can hold


def with_exact_times(
    file: pq.ParquetFile, columns: Sequence[str] | None, reopen: Callable[..., pq.ParquetFile]
) -> pq.ParquetFile:
    """The file, opened so that the INT96 times in `columns` (None is all) keep their values.

    That is in microseconds, unless a time has finer digits and all fit in nanoseconds. `reopen` takes
    ParquetFile's options. A file that has such columns has them read twice more, to find out.
    """
    leaves = [
        number
        for number, leaf in enumerate(map(file.schema.column, range(len(file.schema))))
        if leaf.physical_type == "INT96" and (columns is None or column_of(leaf.path, columns))
    ]
    if not leaves:
        return file
    coarse = reopen(metadata=file.metadata, coerce_int96_timestamp_unit="us")
    has_far_times = False
    has_nanoseconds = False
    has_negative_times = False
    for group in range(file.num_row_groups):
        with suppress(pa.ArrowException, OSError):  # reading the group's rows will report its damage
            for micro, nano in zip(_times(coarse, group, leaves), _times(file, group, leaves), strict=True):
                is_far = np.abs(micro) >= _MOST_MICROSECONDS
                differs = nano != micro * 1000  # both wrap around alike
                # Older versions of Arrow wrote a negative time of day before 1970. Only nanoseconds read
                # that rightly; in microseconds it lands 584 years later, on no whole microsecond.
                is_negative = is_far & differs & (micro > 0) & (micro <= 2 * _MOST_MICROSECONDS)
                has_far_times |= bool((is_far & ~is_negative).any())
                has_nanoseconds |= bool(differs.any())
                has_negative_times |= bool(is_negative.any())
    if has_far_times and has_negative_times:
        raise Damaged(
            "its INT96 times before 1970 are malformed, and cannot be read beside those after 2262.",
            "Write the file again without INT96",
        )
    if has_far_times and has_nanoseconds:
        log.warning("Times outside the years 1677 to 2262 leave no room for nanoseconds, which are dropped.")
    return file if has_nanoseconds and not has_far_times else coarse


def _times(file: pq.ParquetFile, group: int, leaves: Sequence[int]) -> Iterator[Integers]:
    table = file.reader.read_row_group(group, column_indices=leaves, use_threads=False)
    for column in table.columns:
        yield from _leaf_values(column.combine_chunks())


def _leaf_values(array: pa.Array) -> Iterator[Integers]:
    if pa.types.is_timestamp(array.type):
        yield array.drop_null().cast(pa.int64()).to_numpy()
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _leaf_values(child)
    elif pa.types.is_nested(array.type):  # a list or a map
        yield from _leaf_values(array.values)
