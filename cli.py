"""Entry point: `python cli.py` in a clone, `duelcap` once installed."""

import atexit
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def main() -> None:
    from duelcap.allocator import reduce_gc_frequency, set_spin_counts, skip_final_collection
    from duelcap.configs.credentials import hide_command_line_credentials

    hide_command_line_credentials()
    from duelcap.commands import cli

    if sys.argv[1:2] in (["train"], ["bench"]):
        set_spin_counts()
    reduce_gc_frequency()
    atexit.register(skip_final_collection)
    cli()


if __name__ == "__main__":
    if not __package__:
        # The clone is the package, whatever its directory's name, so its subpackages must not be top-level modules.
        spec = spec_from_file_location("duelcap", Path(__file__).resolve().with_name("__init__.py"))
        assert spec and spec.loader
        sys.path = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
        sys.modules["duelcap"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["duelcap"])
    main()
