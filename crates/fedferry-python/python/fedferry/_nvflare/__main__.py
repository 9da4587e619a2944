"""Runs a script that NVFlare would run within its worker."""

import json
import logging
import os
import runpy
import sys
import traceback

# The site answers the task with TASK_ABORTED after this status, and with EXECUTION_EXCEPTION after any other.
RAISED = 70


def main() -> None:
    sys.argv, folders = json.loads(os.environ.pop("FEDFERRY_SCRIPT"))
    sys.path += folders
    # For any Python that the script starts, as in the worker.
    os.environ["PYTHONPATH"] += os.pathsep + folders[0]
    # Such scripts count on the worker having set up logging.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s - %(name)s - %(levelname)s - %(message)s")
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except ImportError:
        raise
    except Exception:
        traceback.print_exc()
        sys.exit(RAISED)


if __name__ == "__main__":
    main()
