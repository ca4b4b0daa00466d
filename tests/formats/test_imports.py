"""transformers' template module, imported without its package."""

import sys
from pathlib import Path

import transformers

from thinkcap.formats.imports import chat_template_utils


def test_its_folders_may_be_paths_as_in_vllms_workers(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.utils.chat_template_utils", raising=False)
    folders = [Path(each) for each in transformers.__path__]
    monkeypatch.setattr(transformers.__spec__, "submodule_search_locations", folders)
    assert hasattr(chat_template_utils.__wrapped__(), "render_jinja_template")
