"""raymx report"""

import argparse

from raymx.report.page import write_report


def run(options: argparse.Namespace) -> None:
    print(write_report(options.run))
