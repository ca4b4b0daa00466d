import pytest

pytest.register_assert_rewrite("support.live_gateway", "support.same_replies")
