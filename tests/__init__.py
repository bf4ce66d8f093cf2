import pytest

pytest.register_assert_rewrite("tests.models.contract", "tests.models.rig", "tests.support")
