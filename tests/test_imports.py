"""import-linter checks the layers. This checks the modules within them."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_circle_of_imports():
    """Those for type checkers and those inside functions count too."""
    graph = grimp.build_graph("gputensor", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "gputensor.core.device" in imports["gputensor.core.tensor"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
