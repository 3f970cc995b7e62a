"""Write a seeded click log of any length, one chunk at a time. Its label column is `label`."""

import argparse
from collections.abc import Iterable, Iterator
from itertools import batched, chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

CHUNK_ROWS = 50_000
CRITEO_NUMERIC_FEATURES = [f"I{number}" for number in range(1, 14)]
# The cardinality of each categorical feature, to the order of magnitude of Criteo's public log.
CRITEO_CARDINALITIES = {
    f"C{number}": cardinality
    for number, cardinality in enumerate(
        [1500, 600, 10**7, 2 * 10**6, 300, 24, 12_000, 600, 3, 90_000, 6000, 8 * 10**6, 3000]
        + [27, 15_000, 5 * 10**6, 10, 6000, 2000, 4, 7 * 10**6, 18, 15, 300_000, 100, 150_000],
        start=1,
    )
}
WIDE_NUMERIC_FEATURES = [f"count_{number}" for number in range(20)]
WIDE_MULTI_VALUED_FEATURES = [f"list_{number}" for number in range(4)]
NONLINEAR_FEATURES = [f"x{number}" for number in range(12)]

_CHUNKS_PER_ROW_GROUP = 20
_ZIPF_EXPONENT = 1.1
_HEX_DIGITS_BY_BYTE = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
_SECONDS_PER_DAY = 86_400
_START_TIMESTAMP = 19_723 * _SECONDS_PER_DAY  # 2024-01-01 00:00 UTC
_CATEGORY_COUNT = 50  # in the sequence log, an item's category is its id modulo this
_ITEMS_PER_CATEGORY = 400


def generate_criteo_log(
    row_count: int, seed: int = 0, id_pool_size: int | None = None
) -> Iterator[pa.Table]:
    """Yield chunks with 13 count features and 26 Zipf-distributed categorical features.

    With `id_pool_size`, the ids of that many rows are reshuffled and reused, so that a longer log,
    or one with another `seed`, has no new id.
    """
    rng = np.random.default_rng(seed)
    if id_pool_size is None:
        for chunk_size in _split_row_count(row_count):
            yield _build_criteo_chunk(rng, _sample_criteo_ids(rng, chunk_size))
        return
    id_pool = _sample_criteo_ids(np.random.default_rng(0), id_pool_size)
    for pass_size in _split_row_count(row_count, id_pool_size):
        for ids in id_pool:
            rng.shuffle(ids)
        for start in range(0, pass_size, CHUNK_ROWS):
            end = min(start + CHUNK_ROWS, pass_size)
            yield _build_criteo_chunk(rng, [ids[start:end] for ids in id_pool])


def generate_wide_log(row_count: int, seed: int = 0) -> Iterator[pa.Table]:
    """Yield chunks with 20 counts, 80 ids, and 4 lists of 1 to 100 ids separated by `|`."""
    rng = np.random.default_rng(seed)
    for chunk_size in _split_row_count(row_count):
        columns, logits = _sample_counts(rng, chunk_size, WIDE_NUMERIC_FEATURES)
        id_columns = [
            _hash_ids(_sample_zipf(rng, chunk_size, 10 ** (1 + salt % 4)), salt)
            for salt in range(80)
        ]
        columns |= {f"id_{number}": _format_hex(ids) for number, ids in enumerate(id_columns)}
        logits += _compute_id_logits(id_columns[:24])
        for salt, name in enumerate(WIDE_MULTI_VALUED_FEATURES, start=len(id_columns)):
            lengths = rng.integers(1, 101, chunk_size)
            offsets = np.append(0, lengths.cumsum())
            ids = _hash_ids(_sample_zipf(rng, offsets[-1], 50_000), salt)
            columns[name] = pc.binary_join(pa.ListArray.from_arrays(offsets, _format_hex(ids)), "|")
            logits += 0.5 * np.add.reduceat(_compute_effects(ids), offsets[:-1]) / lengths
        yield _add_labels(rng, logits, columns)


def generate_drifting_log(row_count: int, day: int, seed: int = 0) -> Iterator[pa.Table]:
    """Yield `day` of a time-ordered log with ad turnover, new users and drifting site effects."""
    rng = np.random.default_rng([seed, day])
    for start in range(0, row_count, CHUNK_ROWS):
        time_in_days = day + np.arange(start, min(start + CHUNK_ROWS, row_count)) / row_count
        chunk_size = len(time_in_days)
        users = _hash_ids(_sample_zipf(rng, chunk_size, 50_000 + 5000 * day), 0)
        ad_age_in_days = rng.exponential(2, chunk_size)
        ads = _hash_ids(((time_in_days - ad_age_in_days + 1000) * 300).astype(np.uint32), 1)
        sites = _hash_ids(_sample_zipf(rng, chunk_size, 500), 2)
        devices = _hash_ids(_sample_zipf(rng, chunk_size, 8), 3)
        counts, logits = _sample_counts(rng, chunk_size, ["clicks_7d", "price"])
        logits += _compute_id_logits([users, ads, sites, devices]) + _compute_effects(ads)
        cosine_term = np.cos(time_in_days / 8) * _compute_effects(sites, 2)
        sine_term = np.sin(time_in_days / 8) * _compute_effects(sites, 3)
        logits += cosine_term + sine_term

        timestamps = _START_TIMESTAMP + (time_in_days * _SECONDS_PER_DAY).astype(np.int64)
        id_columns = {"user_id": users, "ad_id": ads, "site_id": sites, "device": devices}
        columns = {"timestamp": pa.array(timestamps)} | counts
        columns |= {name: _format_hex(ids) for name, ids in id_columns.items()}
        yield _add_labels(rng, logits, columns)


def generate_nonlinear_log(row_count: int, seed: int = 0) -> Iterator[pa.Table]:
    """Yield 12 numeric features with labels from a random MLP, so that model capacity matters."""
    kernel_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    feature_count = len(NONLINEAR_FEATURES)
    kernels = [
        kernel_rng.normal(0, 2 / fan_in**0.5, (fan_in, fan_out))
        for fan_in, fan_out in pairwise([feature_count, 64, 64, 64, 1])
    ]
    for chunk_size in _split_row_count(row_count):
        values = rng.standard_normal((chunk_size, feature_count)).round(3)
        activations = values
        for kernel in kernels[:-1]:
            activations = np.tanh(activations @ kernel)
        columns = dict(zip(NONLINEAR_FEATURES, map(pa.array, values.T), strict=True))
        yield _add_labels(rng, 2 * (activations @ kernels[-1])[:, 0], columns)


def generate_sequence_log(
    row_count: int, seed: int = 0, sequence_length: int = 50
) -> Iterator[pa.Table]:
    """Yield a user, a candidate item and a sequence of items from that user's three categories.

    Clicks depend on the fraction of the sequence in the candidate's category. Item ids are integers
    from 1 to 20,049.
    """
    rng = np.random.default_rng(seed)
    for chunk_size in _split_row_count(row_count):
        shape = chunk_size, sequence_length
        users = _sample_zipf(rng, chunk_size, 50_000)
        categories = (_hash_ids(users, 0)[:, None] + rng.integers(3, size=shape)) % _CATEGORY_COUNT
        sequence_ranks = _sample_zipf(rng, chunk_size * sequence_length, _ITEMS_PER_CATEGORY)
        sequences = _compute_item_ids(sequence_ranks.reshape(shape), categories)
        item_ranks = _sample_zipf(rng, chunk_size, _ITEMS_PER_CATEGORY)
        items = _compute_item_ids(item_ranks, rng.integers(_CATEGORY_COUNT, size=chunk_size))
        match_fraction = (sequences % _CATEGORY_COUNT == items[:, None] % _CATEGORY_COUNT).mean(1)
        sequence_lists = pa.ListArray.from_arrays(
            np.arange(chunk_size + 1) * sequence_length, pa.array(sequences.ravel()).cast("string")
        )
        columns = {
            "user_id": users,
            "item_id": items,
            "hist_item_id": pc.binary_join(sequence_lists, "|"),
        }
        logits = 6 * match_fraction + _compute_effects(items.astype(np.uint32)) - 1.5
        yield _add_labels(rng, logits, columns)


def write_log(path: Path, chunks: Iterable[pa.Table]) -> Path:
    """Write `chunks` to `path` as CSV, unless an earlier run completed it. Return `path`."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + ".partial")
    options = csv.WriteOptions(include_header=False, quoting_style="none")
    with partial_path.open("wb") as file:
        for index, chunk in enumerate(chunks):
            if index == 0:
                file.write(",".join(chunk.column_names).encode() + b"\n")
            csv.write_csv(chunk, file, options)
    partial_path.rename(path)
    return path


def write_parquet_log(path: Path, chunks: Iterable[pa.Table]) -> Path:
    """Like `write_log`, but as Parquet with Arrow's default encoding and row group size."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(path.name + ".partial")
    row_groups = map(pa.concat_tables, batched(chunks, _CHUNKS_PER_ROW_GROUP, strict=False))
    first_row_group = next(row_groups)
    with parquet.ParquetWriter(partial_path, first_row_group.schema) as writer:
        for row_group in chain([first_row_group], row_groups):
            writer.write(row_group)
    partial_path.rename(path)
    return path


def _split_row_count(row_count: int, max_size: int = CHUNK_ROWS) -> Iterator[int]:
    """Return chunk sizes of at most `max_size` that sum to `row_count`."""
    return (min(max_size, row_count - start) for start in range(0, row_count, max_size))


def _sample_zipf(rng: np.random.Generator, sample_size: int, cardinality: int) -> np.ndarray:
    """Return `sample_size` Zipf-distributed ranks from 1 to `cardinality`."""
    # Inverting the CDF of a bounded power law is far faster than NumPy's rejection sampler.
    power = 1 - _ZIPF_EXPONENT
    quantiles = rng.random(sample_size)
    return ((1 + quantiles * ((cardinality + 1) ** power - 1)) ** (1 / power)).astype(np.uint32)


def _sample_criteo_ids(rng: np.random.Generator, row_count: int) -> list[np.ndarray]:
    return [
        _hash_ids(_sample_zipf(rng, row_count, cardinality), salt)
        for salt, cardinality in enumerate(CRITEO_CARDINALITIES.values())
    ]


def _compute_item_ids(ranks: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """Return the 1-based id of the item with each 1-based rank in each 0-based category."""
    return _CATEGORY_COUNT * ranks + categories - (_CATEGORY_COUNT - 1)


def _hash_ids(ids: np.ndarray, salt: int) -> np.ndarray:
    """Return a bijective 32-bit hash of `ids`, which differs for each `salt`."""
    hashes = (ids + np.uint32(salt * 0x9E3779B9 % 2**32)) * np.uint32(0x85EBCA6B)
    hashes = (hashes ^ (hashes >> 15)) * np.uint32(0xC2B2AE35)
    return hashes ^ (hashes >> 16)


def _compute_effects(ids: np.ndarray, salt: int = 0) -> np.ndarray:
    """Return a fixed weight in [-1, 1) for each of `ids`, by hashing instead of a lookup table."""
    return _hash_ids(ids, salt).view(np.int32).astype(np.float32) / 2**31


def _compute_id_logits(id_columns: list[np.ndarray]) -> np.ndarray:
    """Return the first-order effects of `id_columns`, plus interactions of the first six pairs."""
    pairs = zip(id_columns[0:12:2], id_columns[1:12:2], strict=True)
    interactions = sum(
        _compute_effects(first, 1) * _compute_effects(second, 1) for first, second in pairs
    )
    return 0.35 * sum(map(_compute_effects, id_columns)) + interactions


def _format_hex(ids: np.ndarray) -> pa.Array:
    """Return each of the 32-bit `ids` as 8 hexadecimal digits."""
    digits = _HEX_DIGITS_BY_BYTE.take(ids.view(np.uint8))
    offsets = np.arange(0, 8 * len(ids) + 1, 8, dtype=np.int32)
    return pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets), pa.py_buffer(digits))


def _sample_counts(
    rng: np.random.Generator, row_count: int, names: list[str]
) -> tuple[dict[str, pa.Array], np.ndarray]:
    """Return log-normal count columns with missing values, and their logits, bias included."""
    columns = {}
    logits = np.full(row_count, -1.5, np.float32)
    for index, name in enumerate(names):
        z_scores = rng.standard_normal(row_count, np.float32)
        is_missing = rng.random(row_count, np.float32) < 0.15 * (index % 4)
        counts = np.exp(1.5 * z_scores + index % 5).astype(np.int32)
        columns[name] = pa.array(counts, mask=is_missing)
        logits += (-1) ** index * 0.15 * z_scores * ~is_missing
    return columns, logits


def _build_criteo_chunk(rng: np.random.Generator, id_columns: list[np.ndarray]) -> pa.Table:
    columns, logits = _sample_counts(rng, len(id_columns[0]), CRITEO_NUMERIC_FEATURES)
    columns |= dict(zip(CRITEO_CARDINALITIES, map(_format_hex, id_columns), strict=True))
    return _add_labels(rng, logits + _compute_id_logits(id_columns), columns)


def _add_labels(
    rng: np.random.Generator, logits: np.ndarray, columns: dict[str, pa.Array]
) -> pa.Table:
    """Return `columns` as a table, preceded by Bernoulli labels sampled from `logits`."""
    is_clicked = rng.random(len(logits)) < 1 / (1 + np.exp(-logits))
    return pa.table({"label": is_clicked.astype(np.int8)} | columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["criteo", "wide", "daily"])
    parser.add_argument("out", type=Path, help="a CSV file that does not exist yet")
    parser.add_argument("--rows", type=int, default=1_000_000, help="for daily: per day")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--id-rows", type=int, help="criteo: reuse the ids of this many rows")
    parser.add_argument("--days", type=int, default=7, help="daily: the number of days")
    flags = parser.parse_args()
    if flags.out.exists():
        parser.error(f"{flags.out} exists")
    chunks_by_shape = {
        "criteo": generate_criteo_log(flags.rows, flags.seed, flags.id_rows),
        "wide": generate_wide_log(flags.rows, flags.seed),
        "daily": chain.from_iterable(
            generate_drifting_log(flags.rows, day, flags.seed) for day in range(flags.days)
        ),
    }
    write_log(flags.out, chunks_by_shape[flags.shape])


if __name__ == "__main__":
    main()
