"""RecordIO files as people pack them."""

import io

import mxnet as mx
import numpy as np
import pytest
from PIL import Image

import raymx
from raymx.data import read_recordio
from tests.support import nets
from tests.support.oracle import assert_same_bits

PIXELS = np.random.RandomState(0).randint(256, size=(12, 4, 4, 3), dtype=np.uint8)
CLASSES = np.arange(12) % 3
LABEL_FORMS = {
    "in the header": lambda row: float(CLASSES[row]),
    "a list of one": lambda row: [CLASSES[row]],
    "both": lambda row: [CLASSES[row]] if row % 2 else float(CLASSES[row]),
}


def pack(path, label_of, index_records=()):
    writer = mx.recordio.MXRecordIO(str(path), "w")
    for row, pixels in enumerate(PIXELS):
        if row in index_records:
            writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, [row, row + 4], 0, 0), b""))
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, label_of(row), 100 + row, 0), file.getvalue()))
    writer.close()
    return path


def trained_on(*data, net=None):
    net = net or mx.sym.SoftmaxOutput(nets.logits(data=mx.sym.var("data") / 255), name="softmax")
    return nets.local(net).fit(*data, num_epoch=2, batch_size=6, shuffle=False).model


@pytest.mark.parametrize("index_records", [(), (0, 5)], ids=["pictures only", "with an index"])
@pytest.mark.parametrize("form", LABEL_FORMS)
def test_each_form_of_one_label(form, index_records, tmp_path):
    rows = read_recordio(pack(tmp_path / "rows.rec", LABEL_FORMS[form], index_records))
    assert len(rows) == 12
    assert_same_bits(trained_on(rows), trained_on(PIXELS.transpose(0, 3, 1, 2), CLASSES))


def test_several_labels_and_those_of_a_list_file_as_image_record_iter_gives_them(tmp_path):
    path = pack(tmp_path / "rows.rec", lambda row: [row, -row])
    listed = tmp_path / "rows.lst"
    listed.write_text("".join(f"{100 + row}\t{row / 2}\t7\tmy picture {row}.png\n" for row in reversed(range(12))))
    for options in ({}, {"path_imglist": str(listed)}):
        batch = next(
            mx.io.ImageRecordIter(path_imgrec=str(path), data_shape=(3, 4, 4), batch_size=12, label_width=2, **options)
        )
        data, labels = read_recordio(path, **options).take(np.arange(12), 0)
        np.testing.assert_array_equal(data[0], batch.data[0].asnumpy())
        np.testing.assert_array_equal(labels[0], batch.label[0].asnumpy())


@pytest.mark.parametrize(
    ("text", "message"), [("100\t1\ta.png\n", "no line for the id 101"), ("\n100 1 a.png", "line 2")]
)
def test_a_list_file_that_does_not_fit(text, message, tmp_path):
    (tmp_path / "rows.lst").write_text(text)
    with pytest.raises(raymx.InputError, match=message):
        read_recordio(pack(tmp_path / "rows.rec", float), path_imglist=tmp_path / "rows.lst")
