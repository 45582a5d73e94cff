"""Which of the user's own modules travel with a pickled Model."""

import pickle
import subprocess
import sys

FILES = {
    "secret_settings.py": "PASSWORD = 'hunter2'",
    "scales.py": "FACTOR = 3",
    "late.py": "OFFSET = 1",
    "layers.py": """
import mxnet as mx
from scales import FACTOR
class Scaled(mx.gluon.Block):
    def forward(self, x):
        import late
        return x * FACTOR + late.OFFSET
""",
    "save.py": """
import pickle, late, layers, raymx, secret_settings
pickle.dump(raymx.Model(layers.Scaled()), open("model.pickle", "wb"))
""",
}


def test_a_pickled_block_holds_the_source_that_it_needs_and_no_other(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    subprocess.run([sys.executable, "save.py"], cwd=tmp_path, check=True)
    stored = (tmp_path / "model.pickle").read_bytes()
    assert b"hunter2" not in stored
    assert pickle.loads(stored).predict([[2.0]]).tolist() == [[7]]
