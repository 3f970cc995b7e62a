"""Every file of the training state is verified before it is used."""

import numpy as np
import pytest

from pipeline.common.errors import ArtifactError
from pipeline.export.checksums import CHECKSUMS_FILE, verify_checksum, write_checksums
from pipeline.registry.lineage_files import copy_state_file
from tests.logs import generate_clicks, train_small_model

# The test vector of FIPS 180-2.
SHA256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def flip_bit(path, bit_index):
    contents = bytearray(path.read_bytes())
    contents[bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(contents)


def test_checksums_have_the_format_of_sha256sum_and_can_be_rewritten(write_file, tmp_path):
    write_file("abc", "a.bin")
    write_checksums(tmp_path)
    write_checksums(tmp_path)
    assert (tmp_path / CHECKSUMS_FILE).read_text() == f"{SHA256_OF_ABC}  a.bin\n"


@pytest.mark.parametrize("name", ["a.bin", CHECKSUMS_FILE])
def test_any_flipped_bit_is_detected(write_file, tmp_path, name):
    path = write_file(np.random.default_rng(0).bytes(20), "a.bin")
    write_checksums(tmp_path)
    for bit_index in range(8 * (tmp_path / name).stat().st_size):
        flip_bit(tmp_path / name, bit_index)
        with pytest.raises(ArtifactError):
            verify_checksum(path)
        flip_bit(tmp_path / name, bit_index)
    verify_checksum(path)


def test_a_corrupt_file_is_not_copied_into_a_new_version(write_file, tmp_path):
    path = write_file("abc", "state/a.bin")
    write_checksums(path.parent)
    flip_bit(path, 0)
    with pytest.raises(ArtifactError):
        copy_state_file(str(path), str(tmp_path / "a.bin"))


@pytest.mark.slow
def test_a_warm_start_names_whichever_state_file_is_corrupt(live_export):
    paths = [path for path in (live_export / "state/1").iterdir() if path.name != CHECKSUMS_FILE]
    assert {"learned.npz", "lineage.json", "trusted.parquet"} < {path.name for path in paths}
    for path in paths:
        bit_index = 8 * path.stat().st_size // 3
        flip_bit(path, bit_index)
        with pytest.raises(ArtifactError) as caught:
            train_small_model(generate_clicks(300, day=1), live_export, warm_start=True)
        assert caught.value.path == str(path)
        flip_bit(path, bit_index)
