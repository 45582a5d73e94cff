"""The parsers: files as people save them, round trips, and seeded fuzzing."""

import contextlib
import gzip
import io
import random
import struct
import tracemalloc

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from raymx import InputError
from raymx.data import files, read_csv, read_idx, read_libsvm, read_recordio
from raymx.data.recordio import RecordFile
from raymx.mxnet_private.short_cuts import ImageDecoder
from tests.support.data_files import idx_bytes, png, rec_file, written

CLEAN = "größe,net weight,kind\n1.5,-20,oak\n0.25,3000,élm\n7,4.125,oak\n"
numbers = st.floats(-1e6, 1e6, allow_nan=False) | st.integers(-5, 5).map(float)
MAGIC = struct.pack("<I", 0xCED7230A)
SAVED = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";").replace(".", ",").replace("3000", "3.000"),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "title": "Trees, as measured\n\n" + CLEAN,
    "padded title": "Trees 2024,,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "quoted": "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "spaces and case": CLEAN.replace(",", " , ").replace("kind", "KIND"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no header": CLEAN.partition("\n")[2],
    "no last line end": CLEAN.strip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    table = read_csv(written(tmp_path / "table", SAVED[form]), -1 if form == "no header" else "Kind")
    assert (table.X.tolist(), table.y.tolist()) == ([[1.5, -20], [0.25, 3000], [7, 4.125]], ["oak", "élm", "oak"])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('a,b\n"1,234",1\n5,0\n', {}, "line 2, column 'a': '1,234' may hold a decimal point or a thousands separator"),
        ("a;b\n1.234;1\n5;0\n", {}, "may hold a decimal point"),
        ('a,b\n1,"two\nlines"\n\nx,y\n3,z\n4,z\n', {}, "line 5, column 'a': 'x' is not a number"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "line 3: it has 3 cells, but the table has 2 columns"),
        ("a,b\n1,2\n3,4,5,6,7\n6,7\n", {}, "line 3: it has 5 cells"),
        ("a,b\n1,2\n3,\n4,5\n", {}, "line 3, column 'b': the label '' is no number"),
        ("a,b\n1,2\n", {"label": "c"}, "no column 'c'. The choices are: 'a', 'b'"),
        ("1,2\n3,4\n", {"label": "c"}, "It has no header"),
        ("a,b\n1,2\n", {"features": ["a", "b"]}, "its label is among its features"),
        ("a,b\n", {}, "a header but no rows"),
        ("\n\n", {}, "is empty"),
        ("", {}, "is empty"),
        ("PK\x03\x04\0\0\x08", {}, "is not text"),
        ("a,b\n1,oak\n2,あ、い\n".encode("shift_jis"), {}, "line 3: this is not Windows-1252.*Save it as UTF-8"),
        ("".encode("utf-8-sig"), {}, "is empty"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(text, options, message, tmp_path, caplog):
    with pytest.raises(InputError, match=message):
        read_csv(written(tmp_path / "table", text), **options)
    assert not caplog.records


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@given(
    arrays.arrays(np.float64, st.tuples(st.integers(1, 6), st.integers(2, 5)), elements=numbers),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_any_table_of_numbers_comes_back(scratch, table, separator, has_header):
    lines = [[f"c{at}" for at in range(table.shape[1])]] * has_header + [map(repr, row) for row in table.tolist()]
    point = "," if separator == ";" else "."
    read = read_csv(written(scratch / "table", "\n".join(separator.join(line).replace(".", point) for line in lines)))
    np.testing.assert_array_equal(np.c_[read.X, read.y], table)


@given(st.lists(st.tuples(numbers, st.dictionaries(st.integers(0, 9), numbers)), min_size=1), st.booleans())
def test_any_libsvm_file_comes_back(scratch, rows, zero_based):
    lines = [
        f"{label!r} qid:3 " + " ".join(f"{at + (not zero_based)}:{value!r}" for at, value in row.items()) + " # note"
        for label, row in rows
    ]
    read = read_libsvm(written(scratch / "svm", "# title\n\n" + "\r\n".join(lines)), 10, zero_based=zero_based)
    assert read.X.toarray().tolist() == [[row.get(at, 0) for at in range(10)] for _, row in rows]
    assert read.y.tolist() == [label for label, _ in rows]


def test_libsvm_tells_its_base_and_names_a_bad_line(tmp_path):
    for text in ("1 0:5 2:6\n0\n", "1 1:5 3:6\n0\n"):
        assert read_libsvm(written(tmp_path / "svm", text)).X.toarray().tolist() == [[5, 0, 6], [0, 0, 0]]
    for line, message in {
        "1 2=3": "cannot read '2=3'",
        "1 2:nan": "finite",
        "1 2:1 2:1": "twice",
        "1 99999999999:1": "is past",
        "1 9:1": "outside 1 to 4",
    }.items():
        with pytest.raises(InputError, match=f"line 2: .*{message}"):
            read_libsvm(written(tmp_path / "svm", f"1 1:1\n{line}\n"), 4)


@given(
    st.sampled_from([(">u1", 8), (">i2", 11), (">i4", 12), (">f8", 14)]),
    arrays.array_shapes(max_dims=2, max_side=5),
    st.booleans(),
)
def test_any_idx_file_comes_back(scratch, kind, shape, zipped):
    array = np.arange(np.prod(shape)).reshape(shape).astype(kind[0])
    data = idx_bytes(array, kind[1])
    np.testing.assert_array_equal(read_idx(written(scratch / "idx", gzip.compress(data) if zipped else data)).X, array)


@given(
    st.lists(
        st.lists(st.just(MAGIC) | st.binary(min_size=1, max_size=5), min_size=1, max_size=6).map(b"".join),
        min_size=1,
        max_size=5,
    )
)
def test_records_come_back_as_mxnet_wrote_them_even_if_they_hold_the_magic_number(scratch, records):
    writer = mx.recordio.MXRecordIO(str(scratch / "rec"), "w")
    for record in records:
        writer.write(record)
    writer.close()
    file = RecordFile(scratch / "rec")
    assert [file[at] for at in range(len(file))] == records


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_idx, idx_bytes(np.zeros((5, 4), "u1"))[:-5], "truncated in record 3 of 5"),
        (read_idx, gzip.compress(idx_bytes(np.zeros((5, 4), "u1")))[:-9], "truncated gzip"),
        (read_idx, struct.pack(">HBB3I", 0, 8, 3, *[2**32 - 1] * 3), "claims the shape"),
        (read_idx, struct.pack(">HBB2I", 0, 8, 2, 2**20, 2**8), "truncated in record 0"),
        (read_recordio, MAGIC + struct.pack("<I", 2**29 - 1), "truncated in record 0"),
        (
            read_libsvm,
            gzip.compress(b"1 1:1\n" + bytes(8 * files.MOST_LINE_BYTES), 1),
            "line 2: a line may have 16 MiB",
        ),
    ],
    ids=range(6),
)
def test_absurd_sizes_are_refused_without_being_allocated(read, content, message, tmp_path):
    path = written(tmp_path / "file", content)
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * files.MOST_LINE_BYTES


@pytest.mark.parametrize("read", [read_csv, read_libsvm, read_idx, read_recordio])
def test_fuzzed_files_are_read_or_refused_and_nothing_else(read, tmp_path):
    rec_file(tmp_path, [png(np.ones(3))] * 12)
    whole = {
        read_csv: ("Title\n" + CLEAN).encode(),
        read_libsvm: b"1 qid:1 0:1.5 7:2e3 # c\n-1 3:4\n0\n",
        read_idx: idx_bytes(np.arange(12, dtype="u1").reshape(3, 2, 2)),
        read_recordio: (tmp_path / "rows.rec").read_bytes(),
    }[read]
    dice = random.Random(0)
    readable = 0
    for _ in range(500):
        data = bytearray(whole)
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(data) + 1)
            data[at : at + dice.choice([0, 1, 1, 1, 9])] = dice.choice(
                [b"", b'"', b",", b";", b"\n", b":", b"\0", b"\xff", dice.randbytes(1)]
            )
        with contextlib.suppress(InputError):
            readable += len(read(written(tmp_path / "fuzzed", bytes(data)))) > 0
    assert 10 < readable < 490


@pytest.mark.parametrize("form", ["jpeg", "png", "bmp"])
def test_images_decode_as_in_mxnet_whatever_came_before(form):
    decoder = ImageDecoder()
    for height, width in [(5, 7), (90, 60), (8, 8)]:
        pixels = np.random.RandomState(0).randint(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), form)
        np.testing.assert_array_equal(decoder.decode(file.getvalue()), mx.image.imdecode(file.getvalue()).asnumpy())
        for length in range(0, len(file.getvalue()) - 8, 13 * width):
            with pytest.raises((ValueError, mx.MXNetError)):
                decoder.decode(file.getvalue()[:length])
