from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mini_transformer.storage.files import write_atomic


def test_many_writers_of_one_file_do_not_trip_each_other():
    """As torchrun's processes all write the note of a Hub dataset's revision."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_atomic, [Path("note")] * 200, ["revision"] * 200))
    assert [path.read_text() for path in Path().iterdir()] == ["revision"]
