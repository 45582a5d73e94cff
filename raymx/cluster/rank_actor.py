"""The Ray actor that hosts a rank. The script gets its main thread, as it would in a process of its own."""

from raymx.cluster.actor import Posting, report_for_duty
from raymx.kvstore.client import Client
from raymx.kvstore.rank import run_rank
from raymx.shipping import Parcel


class RankHost:
    def run(self, posting: Posting, task: Parcel) -> None:
        client = Client()
        client.start(report_for_duty(posting, client.pulse))
        run_rank(client, task)
