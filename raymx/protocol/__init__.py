"""All that members and their driver say to each other, with a file for each conversation.

Arrays travel beside a message, never inside it. A *generation* is one fixed set of members; a message of an earlier
one is dropped. A *ticket* names one attempt at a step, an evaluation, a snapshot or a request. Nothing is sent twice:
a new attempt has a new ticket. In a script's rounds, it is the round's number, or the rank if the store is async. A
*group* is a set of tensors in one flat buffer. A Trainer's model is group 0, and a script's groups count from 1.

A one-device script's messages are imported apart, from `one_device`, since some of their names are taken here.
"""

from raymx.protocol.blobs import *
from raymx.protocol.members import *
from raymx.protocol.ranks import *
from raymx.protocol.resumable import *
from raymx.protocol.steps import *
from raymx.protocol.store import *
from raymx.protocol.tables import *
from raymx.protocol.weights import *
